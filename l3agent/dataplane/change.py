"""One step of a plan. Applying, dry runs and drift reports all use the same steps."""

import dataclasses
from collections.abc import Callable
from typing import Literal

Action = Literal["add", "change", "remove"]


@dataclasses.dataclass(frozen=True, slots=True)
class Change:
    """Planning writes nothing. `run` does, on a thread that has entered the namespace."""

    action: Action
    kind: str
    what: str
    run: Callable[[], object]


def nothing() -> None:
    """The `run` of a change that another step of the plan carries out, such as one transaction."""
