"""In a flood of notifications, tells the routers that keep being named from the quiet ones."""

import collections

from l3agent.agent.core.clock import Loop
from l3agent.model.components import ComponentKey

# So many notifications in a second are a flood. Below it, nothing waits.
_FLOOD = 50
# A router counts as quiet after between one and two of these.
_MEMORY = 10.0
_GATHERING = 1.0


class Chatter:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._times: collections.deque[float] = collections.deque(maxlen=_FLOOD)
        self._period = 0.0
        self._named: set[ComponentKey] = set()
        self._named_before: set[ComponentKey] = set()

    def hear(self, keys: list[ComponentKey]) -> tuple[list[ComponentKey], list[ComponentKey]]:
        """The quiet ones, and those that are to wait until `due`."""
        now = self._loop.now()
        if (period := now // _MEMORY) != self._period:
            self._named_before = self._named if period == self._period + 1 else set()
            self._named, self._period = set(), period
        self._times.append(now)
        is_flood = len(self._times) == _FLOOD and now - self._times[0] < 1
        quiet: list[ComponentKey] = []
        noisy: list[ComponentKey] = []
        for key in keys:
            (noisy if is_flood and (key in self._named or key in self._named_before) else quiet).append(key)
        self._named.update(keys)
        return quiet, noisy

    def due(self) -> float:
        """The same for all that are heard within a second, so that they share their fetches."""
        return (self._loop.now() // _GATHERING + 1) * _GATHERING
