"""Runs the passes of a batch side by side, on one thread.

A pass is a generator. It yields a future whenever it has to wait, for the switch, a daemon or another pass,
and the others go on meanwhile. With None it only lets them have a turn. It must not yield inside a namespace.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from l3agent.model.namespace_id import NamespaceId

Steps = Generator[Future[Any] | None, None, None]


def waiting_for(futures: Iterable[Future[Any] | None]) -> Steps:
    yield from (future for future in futures if future and not future.done())


class Interleaving:
    def __init__(self, passes: Iterable[Steps], before_waiting: Callable[[], None]) -> None:
        self._waiting: dict[Steps, Future[Any] | None] = dict.fromkeys(passes)
        self._before_waiting = before_waiting

    def run(self, patience: float | None = None) -> bool:
        """Returns whether all have ended. It gives up once it has been idle for `patience` seconds in all."""
        try:
            while self._waiting:
                if self._advance():
                    continue
                self._before_waiting()
                began, futures = time.monotonic(), set(filter(None, self._waiting.values()))
                if not concurrent.futures.wait(futures, patience, concurrent.futures.FIRST_COMPLETED).done:
                    return False
                patience = patience and max(patience - (time.monotonic() - began), 0)
        except BaseException:
            for steps in self._waiting:
                steps.close()
            raise
        return True

    def _advance(self) -> bool:
        ready = [steps for steps, future in self._waiting.items() if future is None or future.done()]
        for steps in ready:
            try:
                self._waiting[steps] = next(steps)
            except StopIteration:
                del self._waiting[steps]
        return bool(ready)


class Turns:
    """One piece of work at a time in each namespace, in the order of their arrival."""

    def __init__(self) -> None:
        # Hold it to take several turns at once. Then no two takers can wait for each other.
        self.lock = threading.RLock()
        self._last: dict[NamespaceId, Future[None]] = {}

    def last(self, name: NamespaceId) -> Future[None] | None:
        """It is done when all the work that has been asked for so far is."""
        return self._last.get(name)

    def take(self, name: NamespaceId) -> tuple[Future[None] | None, Future[None]]:
        """What to wait for, and what to complete when the work is done."""

        def forget(done: Future[None]) -> None:
            with self.lock:
                if self._last.get(name) is done:
                    del self._last[name]

        with self.lock:
            before, self._last[name] = self._last.get(name), Future()
            self._last[name].add_done_callback(forget)
            return before, self._last[name]

    @contextlib.contextmanager
    def holding(self, name: NamespaceId) -> Iterator[None]:
        before, own = self.take(name)
        try:
            if before:
                before.result()
            yield
        finally:
            own.set_result(None)

    def wait_for_all(self) -> None:
        with self.lock:
            futures = list(self._last.values())
        concurrent.futures.wait(futures)


class SharedLock:
    """Many may share it, or one may have it alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharers)
            yield
