"""One step of a plan. Applying, dry runs and drift reports all use the same steps."""

import dataclasses
from collections.abc import Callable, Iterable

from l3agent.model.values import Cidr
from l3agent.state.namespace import Action, Difference, Effect, FeatureObject, ObjectType


@dataclasses.dataclass(frozen=True, slots=True)
class Change:
    """One write that a plan has found to be needed.

    `run` makes it, on a thread that has entered the namespace.
    """

    action: Action
    kind: ObjectType | FeatureObject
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


def carry_out(changes: Iterable[Change]) -> None:
    for change in changes:
        change.run()
