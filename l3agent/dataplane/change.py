"""One step of a plan. Applying, dry runs and drift reports all use the same steps."""

import dataclasses
from collections.abc import Callable

from l3agent.model.values import Cidr
from l3agent.state.outcome import Action, Difference, Effect, ObjectType


@dataclasses.dataclass(frozen=True, slots=True)
class Change:
    """Planning writes nothing. `run` does, on a thread that has entered the namespace."""

    action: Action
    kind: ObjectType
    what: str
    run: Callable[[], object]
    device: str | None = None
    prefix: Cidr | None = None
    feature: str | None = None
    effect: Effect | None = None

    @property
    def difference(self) -> Difference:
        return Difference(
            self.action, self.kind, self.what, self.device, self.prefix, self.feature, self.effect
        )


def nothing() -> None:
    """The `run` of a change that another step of the plan carries out, such as one transaction."""
