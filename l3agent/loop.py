"""The loop that the service and the dataplane each run on: its clock, timers, workers and retries."""

import abc
import heapq
import itertools
import logging
import math
import random
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from l3agent.errors import L3AgentError, one_line

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RETRY = 0.25


class Loop(abc.ABC):
    """Runs callbacks one at a time, so their state needs no lock. Other threads use `post` and `call`."""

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

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run a function on the loop, from any thread."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        self.post(run)
        return result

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
    """Calls back once for each time that it is started. Starting it again moves it."""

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


def back_off(loop: Loop, failures: int, longest: float) -> float:
    """Seconds until the next try. They are jittered, so that the agents of a cloud do not return at once."""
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

    def submit(
        self,
        work: Callable[[], T],
        done: Callable[[T], object] = lambda _: None,
        interval: float | None = None,
    ) -> None:
        """Have a worker try once. With an `interval`, `again` is also called that long after a success."""

        def succeeded(result: T) -> None:
            self.succeeded()
            if interval is not None:
                self.timer.start(interval)
            done(result)

        self._loop.submit(work, succeeded, self.failed)
