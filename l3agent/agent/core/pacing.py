"""What goes first, and when to try again."""

import enum
import logging
from collections.abc import Callable

from l3agent.agent.core.clock import Loop, Timer
from l3agent.errors import L3AgentError, one_line

LOG = logging.getLogger(__name__)

_FIRST_RETRY = 0.25


class Priority(enum.IntEnum):
    NOTIFIED = 0
    REPAIR = 1
    SYNC = 2
    BACKGROUND = 3


def back_off(loop: Loop, failures: int, longest: float) -> float:
    """Jittered, so that the agents of a cloud do not return all at once."""
    return min(_FIRST_RETRY * 2.0 ** min(failures - 1, 20), longest) * loop.random.uniform(0.75, 1)


class Retries:
    """For one recurring task: a failure is logged once, and `again` is called after a growing wait."""

    def __init__(
        self, loop: Loop, task: str, again: Callable[[], object] = lambda: None, longest: float = 4
    ) -> None:
        self._loop, self._task, self._longest = loop, task, longest
        self.timer = Timer(loop, again)
        self.failures, self._logged = 0, ""

    def failed(self, error: Exception) -> None:
        if one_line(error) != self._logged:
            trace = None if isinstance(error, L3AgentError) else error
            LOG.warning("%s will try again: %s", self._task, one_line(error), exc_info=trace)
        self.failures, self._logged = self.failures + 1, one_line(error)
        self.timer.no_later_than(back_off(self._loop, self.failures, self._longest))

    def succeeded(self) -> None:
        self.failures, self._logged = 0, ""
