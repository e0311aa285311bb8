"""Long-lived threads, whose death must not go unnoticed."""

import threading
from collections.abc import Callable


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
