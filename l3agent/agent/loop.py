"""The loop on a real clock: one thread runs the callbacks, and a pool does the work."""

import concurrent.futures
import functools
import logging
import queue
import random
import time
from collections.abc import Callable
from typing import TypeVar

from l3agent.agent.core.clock import Loop
from l3agent.errors import L3AgentError
from l3agent.threads import WatchedThreads

LOG = logging.getLogger(__name__)

T = TypeVar("T")

# Never reached: each part bounds the work that it has in flight. Threads start only when needed.
_WORKERS = 64
# Callbacks between two looks at the timers, so that a flood of messages starves nothing.
_BURST = 1000
_ANSWER_PATIENCE = 10


class ThreadedLoop(Loop):
    def __init__(self, threads: WatchedThreads, on_fault: Callable[[], object]) -> None:
        """If a callback raises, the state cannot be trusted. The loop then ends, and calls `on_fault`."""
        super().__init__(random.Random())
        self._threads, self._on_fault = threads, on_fault
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._workers = concurrent.futures.ThreadPoolExecutor(_WORKERS, "Worker")
        self._waits: dict[concurrent.futures.Future[None], Callable[[], bool]] = {}
        self._running = False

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

    def ask(self, question: Callable[[], T]) -> T:
        """For other threads: run a function on the loop, and return its result."""
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            try:
                answer.set_result(question())
            except Exception as error:
                answer.set_exception(error)

        self.post(run)
        try:
            return answer.result(_ANSWER_PATIENCE)
        except TimeoutError:
            raise L3AgentError(
                f"the agent is stuck: its loop has not answered for {_ANSWER_PATIENCE} s"
            ) from None

    def when(self, condition: Callable[[], bool]) -> concurrent.futures.Future[None]:
        """For other threads: a future that is done once the condition, which runs on the loop, holds."""
        reached: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.post(lambda: self._waits.update({reached: condition}))
        return reached

    def start(self, advance: Callable[[], None]) -> None:
        self._running = True
        self._threads.start("The loop", lambda: self._run(advance))

    def close(self) -> None:
        """Work in flight ends by itself, and its results are dropped."""
        self._running = False
        self.post(lambda: None)

    def _run(self, advance: Callable[[], None]) -> None:
        try:
            while self._running:
                self._turn(advance)
        except Exception:
            LOG.exception("The agent's loop met an unexpected error, so the agent ends")
            self._on_fault()
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _turn(self, advance: Callable[[], None]) -> None:
        due = self.next_timer()
        timeout = None if due is None else max(due - self.now(), 0)
        for _ in range(_BURST):
            try:
                callback = self._posted.get(timeout=timeout)
            except queue.Empty:
                break
            callback()
            timeout = 0
        for callback in self.due_timers():
            callback()
        advance()
        for reached in [reached for reached, condition in self._waits.items() if condition()]:
            del self._waits[reached]
            reached.set_result(None)
