"""The sockets of one piece of work in a namespace, and their closing."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

from l3agent.dataplane.linux.netns import Entered
from l3agent.dataplane.nftables.library import Context
from l3agent.dataplane.nftables.netfilter_socket import NetfilterSocket
from l3agent.threads import WatchedThreads

# After a transaction the kernel frees its leftovers an RCU grace period later. Until then, closing any
# netfilter socket of that namespace blocks, and holds up the next transaction.
_GRACE_SECONDS = 0.08
_MAX_WAITING = 96
# So many rules take long enough to list that other routers would notice.
_MANY_RULES = 400


class Session:
    def __init__(self, inside: Entered) -> None:
        self.inside = inside
        # First, because libnftables ends the process if it cannot open its own socket.
        self.socket = NetfilterSocket(inside)
        self.wrote = False
        self._context: Context | None = None

    @property
    def nft(self) -> Context:
        self.inside.verify()
        if self._context is None:
            self._context = Context()
        return self._context

    def has_many_rules(self, table: str) -> bool:
        """Whether a table of ours is to be listed in a process of its own."""
        return self.socket.rule_count(table) > _MANY_RULES

    def apply(self, commands: str) -> None:
        self.wrote = True
        self.nft.apply(commands)

    def close(self) -> None:
        if self._context:
            self._context.close()
        self.socket.close()


class Sessions:
    """Make it outside the routers' namespaces: its thread stays where it was started."""

    def __init__(self, threads: WatchedThreads) -> None:
        self._waiting: queue.Queue[tuple[float, Callable[[], None]] | None] = queue.Queue(_MAX_WAITING)
        self._busy_until: dict[str, float] = {}
        self._closing = threading.Event()
        self._thread = threads.start("The closer of netfilter sockets", self._close_when_due)

    @contextlib.contextmanager
    def open(self, inside: Entered) -> Iterator[Session]:
        session, name = Session(inside), inside.name
        try:
            yield session
        finally:
            now = time.monotonic()
            if session.wrote:
                self._busy_until[name] = now + _GRACE_SECONDS
            due = self._busy_until.get(name, now)
            if due > now and not self._closing.is_set():
                self._waiting.put((due, session.close))
            else:
                session.close()

    def forget(self, name: str) -> None:
        self._busy_until.pop(name, None)

    def _close_when_due(self) -> None:
        while item := self._waiting.get():
            due, close = item
            self._closing.wait(due - time.monotonic())
            close()

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._waiting.put(None)
            self._thread.join()
