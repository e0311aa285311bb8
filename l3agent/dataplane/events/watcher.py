"""The thread that waits for events, and the news that the service collects from it."""

import collections
import heapq
import itertools
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator

from l3agent.dataplane.linux.descriptors import lifted
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.dataplane import Events
from l3agent.threads import WatchedThreads

LOG = logging.getLogger(__name__)

# Events come in bursts, and each turn of this thread interrupts a pass.
_REST = 0.01
_MOST_PER_TURN = 2000

Callback = Callable[[], object]


def queued(receiver: socket.socket) -> Iterator[tuple[bytes, list[tuple[int, int, bytes]]] | None]:
    """The datagrams that wait, each with its ancillary data. None stands where the kernel dropped some."""
    for _ in range(_MOST_PER_TURN):
        try:
            yield receiver.recvmsg(16384, 32, socket.MSG_DONTWAIT)[:2]
        except BlockingIOError:
            return
        except OSError:
            yield None


class EventWatcher:
    """Callbacks run on its thread, under `lock`. Other threads hold that too, except for `post` and `poll`.

    Make it in the host's namespace.
    """

    def __init__(self, threads: WatchedThreads) -> None:
        self.lock = threading.Condition()
        # Cursors of an earlier process lie below this one's, so they get everything.
        self._cursor = time.monotonic_ns() // 1000
        # The latest news of each namespace, with its cursor.
        self.ha_roles: dict[NamespaceId, tuple[int, bool]] = {}
        self.dirty: dict[NamespaceId, tuple[int, str | None]] = {}
        self.finished: dict[NamespaceId, int] = {}
        # They run after each turn, when all that was waiting has been read.
        self.after_turn: list[Callback] = []
        self._readers: dict[int, Callback] = {}
        self._processes: dict[int, Callback] = {}
        self._posted: collections.deque[Callback] = collections.deque()
        self._timers: list[tuple[float, int, Callback]] = []
        self._serials = itertools.count()
        self._closed = False
        self._epoll, self._wake = select.epoll(), os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.add_reader(self._wake, lambda: os.eventfd_read(self._wake))
        self._thread = threads.start("The event watcher", self._run)

    def add_reader(self, descriptor: int, read: Callback) -> None:
        self._readers[descriptor] = read
        self._epoll.register(descriptor, select.EPOLLIN)

    def remove_reader(self, descriptor: int) -> None:
        self._epoll.unregister(descriptor)
        del self._readers[descriptor]

    def on_exit(self, pid: int, ended: Callback) -> None:
        """A process has one callback, the latest. Any thread may call this."""

        def read() -> None:
            self.remove_reader(handle)
            os.close(handle)
            self._processes.pop(pid)()

        with self.lock:
            if pid not in self._processes and not self._closed:
                try:
                    handle = lifted(os.pidfd_open(pid))
                except ProcessLookupError:
                    return self.post(ended)
                self.add_reader(handle, read)
            self._processes[pid] = ended

    def post(self, callback: Callback) -> None:
        self._posted.append(callback)
        self.wake()

    def later(self, delay: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._serials), callback))
        self.wake()

    def wake(self) -> None:
        if not self._closed:
            os.eventfd_write(self._wake, 1)

    def stamp(self) -> int:
        """The cursor for one piece of news. The pollers wake once the lock is free."""
        self._cursor += 1
        self.lock.notify_all()
        return self._cursor

    def mark_dirty(self, name: NamespaceId, program: str | None = None) -> None:
        """Any thread may call this."""
        with self.lock:
            self.dirty[name] = self.stamp(), program

    def poll(self, cursor: int, timeout: float) -> Events:
        with self.lock:
            self.lock.wait_for(lambda: self._cursor != cursor or self._closed, timeout)
            since = cursor if cursor <= self._cursor else 0
            return Events(
                self._cursor,
                {name: primary for name, (at, primary) in self.ha_roles.items() if at > since},
                {name: program for name, (at, program) in self.dirty.items() if at > since},
                tuple(name for name, at in self.finished.items() if at > since),
            )

    def _run(self) -> None:
        while not self._closed:
            self._epoll.poll(max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None)
            with self.lock:
                # Asked again under the lock, so that all events of a pass that has ended are in this turn.
                for descriptor, _ in self._epoll.poll(0):
                    if descriptor in self._readers:
                        self._call(self._readers[descriptor])
                while self._posted:
                    self._call(self._posted.popleft())
                while self._timers and self._timers[0][0] <= time.monotonic():
                    self._call(heapq.heappop(self._timers)[2])
                for callback in self.after_turn:
                    self._call(callback)
            time.sleep(_REST)

    def _call(self, callback: Callback) -> None:
        try:
            callback()
        except Exception:
            LOG.exception("An event could not be handled")

    def stop(self) -> None:
        with self.lock:
            self.wake()
            self._closed = True
            self.lock.notify_all()
        self._thread.join()

    def close(self) -> None:
        """It closes the descriptors that are still registered."""
        while self._readers:
            os.close(self._readers.popitem()[0])
        self._epoll.close()
