"""The loop on a real clock, and the long-lived threads whose death must not go unnoticed."""

import concurrent.futures
import contextlib
import functools
import logging
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from l3agent.errors import L3AgentError
from l3agent.loop import Loop

LOG = logging.getLogger(__name__)
T = TypeVar("T")
# Never reached: each part bounds the work that it has in flight. Threads start only when needed.
_WORKERS = 64
# Callbacks between two looks at the timers, so that a flood of messages starves nothing.
_BURST = 1000
_ANSWER_TIMEOUT = 10


class WatchedThreads:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def start(self, name: str, run: Callable[[], object]) -> threading.Thread:
        """`run` returns only when its owner is closed."""
        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def ended(self) -> list[str]:
        return [thread.name for thread in self._threads if not thread.is_alive()]


class ThreadedLoop(Loop):
    """The loop on a real clock: one thread runs the callbacks, and a pool does the work."""

    def __init__(self, threads: WatchedThreads, on_fault: Callable[[], object]) -> None:
        """If a callback raises, the state cannot be trusted. The loop then ends, and calls `on_fault`."""
        super().__init__(random.Random())
        self._threads, self._on_fault = threads, on_fault
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._workers = concurrent.futures.ThreadPoolExecutor(_WORKERS, "Worker")
        self._waits: dict[concurrent.futures.Future[None], Callable[[], bool]] = {}
        self._is_closed = False
        self._ended: Future[None] = Future()

    def now(self) -> float:
        return time.monotonic()

    def wall_time(self) -> float:
        return time.time()

    def post(self, callback: Callable[[], object]) -> None:
        self._posted.put(callback)

    def submit(
        self, work: Callable[[], T], done: Callable[[T], object], failed: Callable[[Exception], object]
    ) -> None:
        def run() -> None:
            try:
                self.post(functools.partial(done, work()))
            except BaseException as error:
                self.post(
                    functools.partial(failed, error if isinstance(error, Exception) else RuntimeError(error))
                )

        self._workers.submit(run)

    def call(self, function: Callable[[], T]) -> Future[T]:
        if self._is_closed:
            raise L3AgentError("the agent is stopping")
        return super().call(function)

    def result_of(self, future: Future[T]) -> T:
        """Wait for a future that the loop is to complete. Raises if the loop ends without that."""
        either: list[Future[Any]] = [future, self._ended]
        concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        if not future.done():
            raise L3AgentError("the agent is stopping")
        return future.result()

    def ask(self, question: Callable[[], T]) -> T:
        """Run a function on the loop and wait for its result. Only other threads may call this."""
        try:
            return self.call(question).result(_ANSWER_TIMEOUT)
        except TimeoutError:
            raise L3AgentError(
                f"the agent is stuck: its loop has not answered for {_ANSWER_TIMEOUT} s"
            ) from None

    def when(self, condition: Callable[[], bool]) -> concurrent.futures.Future[None]:
        """For other threads: a future that is done once the condition, which runs on the loop, holds."""
        reached: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.post(lambda: self._waits.update({reached: condition}))
        return reached

    def start(self, advance: Callable[[], None]) -> threading.Thread:
        return self._threads.start("The loop", lambda: self._run(advance))

    def close(self) -> None:
        """Work in flight ends by itself, and its results are dropped."""
        self._is_closed = True
        self.post(lambda: None)

    def _run(self, advance: Callable[[], None]) -> None:
        try:
            while not self._is_closed:
                self._turn(advance)
        except BaseException:
            LOG.exception("The agent's loop met an unexpected error, so the agent ends")
            self._on_fault()
        self._ended.set_result(None)
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _arrivals(self, timeout: float | None) -> Iterator[Callable[[], object]]:
        """The callbacks that other threads have posted. It waits up to `timeout` for the first."""
        with contextlib.suppress(queue.Empty):
            yield self._posted.get(timeout=timeout)
            for _ in range(_BURST):
                yield self._posted.get_nowait()

    def _run_callback(self, callback: Callable[[], object]) -> None:
        callback()

    def _turn(self, advance: Callable[[], None]) -> None:
        due = self.next_timer()
        for callback in self._arrivals(None if due is None else max(due - self.now(), 0)):
            self._run_callback(callback)
        for callback in self.due_timers():
            self._run_callback(callback)
        advance()
        for reached in [reached for reached, condition in self._waits.items() if condition()]:
            del self._waits[reached]
            reached.set_result(None)
