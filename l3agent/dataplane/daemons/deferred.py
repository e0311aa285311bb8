"""Work that waits for its moment, on one background thread."""

import threading
import time
from collections.abc import Callable

from l3agent.dataplane.linux import netns
from l3agent.errors import one_line


class DeferredWork:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[str, tuple[float, bool, Callable[[], None]]] = {}
        self._running: str | None = None
        self._failures: dict[str, str] = {}
        self._thread: threading.Thread | None = None
        self._hurry = False

    def schedule(self, key: str, delay: float, job: Callable[[], None], *, may_hurry: bool = False) -> None:
        """A job that is already waiting under this key keeps its time."""
        with self._changed:
            self._jobs.setdefault(key, (time.monotonic() + delay, may_hurry, job))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="daemons", daemon=True)
                # The caller may be in a router's namespace, which the thread and its children would pin.
                with netns.scratch():
                    self._thread.start()
            self._changed.notify_all()

    def cancel(self, key: str) -> None:
        with self._changed:
            self._jobs.pop(key, None)
            self._changed.notify_all()

    def pending(self, key: str) -> bool:
        with self._changed:
            return key in self._jobs or key == self._running

    def wait(self) -> None:
        with self._changed:
            self._hurry = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._thread is None)
            self._hurry = False

    def take_failures(self) -> list[str]:
        with self._changed:
            failures, self._failures = self._failures, {}
        return list(failures.values())

    def _next(self) -> tuple[str, Callable[[], None]] | None:
        with self._changed:
            self._running = None
            while self._jobs:
                due, key = min(
                    (0 if may_hurry and self._hurry else due, key)
                    for key, (due, may_hurry, _) in self._jobs.items()
                )
                if due <= time.monotonic():
                    self._running = key
                    self._failures.pop(key, None)
                    return key, self._jobs.pop(key)[2]
                self._changed.wait(due - time.monotonic())
            self._thread = None
            self._changed.notify_all()
            return None

    def _work(self) -> None:
        while step := self._next():
            try:
                step[1]()
            except Exception as error:
                with self._changed:
                    self._failures[step[0]] = f"{step[0]}: {one_line(error)}"
