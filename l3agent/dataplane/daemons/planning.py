"""Keeping one daemon's trouble from the others."""

from collections.abc import Callable

from l3agent.dataplane.change import Change
from l3agent.errors import DataplaneError


def guarded(what: str, plan: Callable[[], list[Change]]) -> list[Change]:
    """A daemon that cannot even be planned becomes one step that fails."""
    try:
        return plan()
    except DataplaneError as error:
        failure = error

    def fail() -> None:
        raise failure

    return [Change("add", "daemon", what, fail)]
