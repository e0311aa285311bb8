"""The loop as the agent's parts see it: the time, timers, and a way to have work done."""

import abc
import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Loop(abc.ABC):
    """Callbacks run one at a time, so their state needs no lock. Only `post` is for other threads."""

    def __init__(self, chance: random.Random) -> None:
        self.random = chance
        self._timers: list[tuple[float, int, Timer]] = []
        self._serials = itertools.count()

    @abc.abstractmethod
    def now(self) -> float:
        """Monotonic seconds."""

    @abc.abstractmethod
    def wall_time(self) -> float: ...

    @abc.abstractmethod
    def post(self, callback: Callable[[], object]) -> None: ...

    @abc.abstractmethod
    def submit(
        self, work: Callable[[], T], done: Callable[[T], object], failed: Callable[[Exception], object]
    ) -> None:
        """Have a worker run `work`, which must not touch the agent's state. Then one callback follows."""

    def schedule(self, due: float, timer: "Timer") -> int:
        heapq.heappush(self._timers, (due, serial := next(self._serials), timer))
        return serial

    def next_timer(self) -> float | None:
        while self._timers and self._timers[0][1] != self._timers[0][2].serial:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def due_timers(self) -> Iterator[Callable[[], object]]:
        now = self.now()
        while (due := self.next_timer()) is not None and due <= now:
            timer = heapq.heappop(self._timers)[2]
            timer.cancel()
            yield timer.callback


class Timer:
    """It fires once for each time that it is started. Starting it again moves it."""

    __slots__ = ("_due", "_loop", "callback", "serial")

    def __init__(self, loop: Loop, callback: Callable[[], object] = lambda: None) -> None:
        """Without a callback it only wakes the loop."""
        self._loop, self.callback = loop, callback
        self._due = math.inf
        self.serial: int | None = None

    @property
    def is_running(self) -> bool:
        return self.serial is not None

    def start(self, delay: float) -> None:
        self.cancel()
        self.no_later_than(delay)

    def no_later_than(self, delay: float) -> None:
        self.by(self._loop.now() + delay)

    def by(self, due: float) -> None:
        """Timers with one due time fire in one turn of the loop."""
        if due < self._due:
            self._due, self.serial = due, self._loop.schedule(due, self)

    def cancel(self) -> None:
        self._due, self.serial = math.inf, None
