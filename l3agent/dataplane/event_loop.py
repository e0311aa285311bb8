"""The dataplane's loop. Beside what any loop does, it waits for descriptors and for the ends of processes."""

import contextlib
import logging
import os
import select
import socket
from collections.abc import Callable, Iterator

from l3agent.dataplane.linux.netns import lifted
from l3agent.errors import L3AgentError, one_line
from l3agent.threads import ThreadedLoop, WatchedThreads

LOG = logging.getLogger(__name__)

# Kernel events come in bursts, and each turn that reads them interrupts a pass.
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


class EventLoop(ThreadedLoop):
    """A threaded loop that also waits for descriptors. Make it in the host's namespace."""

    def __init__(self, threads: WatchedThreads, on_fault: Callback) -> None:
        super().__init__(threads, on_fault)
        self._readers: dict[int, Callback] = {}
        self._processes: dict[int, tuple[int, Callback]] = {}
        self._epoll, self._rest_until = select.epoll(), 0.0
        self._wake = open(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "r+b", buffering=0)  # noqa: SIM115
        self._epoll.register(self._wake, select.EPOLLIN)

    def post(self, callback: Callback) -> None:
        super().post(callback)
        # The loop may have been closed.
        with contextlib.suppress(ValueError):
            os.eventfd_write(self._wake.fileno(), 1)

    def add_reader(self, descriptor: int, read: Callback) -> None:
        """Call `read` on the loop whenever the descriptor has data. Any thread may ask for that."""
        self._readers[descriptor] = read
        self._epoll.register(descriptor, select.EPOLLIN)

    def remove_reader(self, descriptor: int) -> None:
        self._epoll.unregister(descriptor)
        del self._readers[descriptor]

    def on_exit(self, pid: int, ended: Callback) -> None:
        """Call back when a process ends. A process has one callback, the latest."""

        def read() -> None:
            self.remove_reader(handle)
            os.close(handle)
            self._processes.pop(pid)[1]()

        if pid in self._processes:
            handle = self._processes[pid][0]
        else:
            try:
                handle = lifted(os.pidfd_open(pid))
            except ProcessLookupError:
                return self.post(ended)
            self.add_reader(handle, read)
        self._processes[pid] = handle, ended

    def _arrivals(self, timeout: float | None) -> Iterator[Callback]:
        """Descriptors are read last, so a pass that has ended in this turn has had all its events."""
        if self._posted.empty():
            self._epoll.poll(timeout)
        yield from super()._arrivals(max(self._rest_until - self.now(), 0))
        self._wake.read(8)
        for descriptor, _ in self._epoll.poll(0):
            if descriptor in self._readers:
                self._rest_until = self.now() + _REST
                yield self._readers[descriptor]

    def _run_callback(self, callback: Callback) -> None:
        """Trouble with the host, such as a lack of descriptors, costs only this callback."""
        try:
            callback()
        except (OSError, L3AgentError) as error:
            LOG.error("An event could not be handled: %s", one_line(error))

    def release(self) -> None:
        """Close its descriptors, once its thread and its work have ended."""
        for handle, _ in self._processes.values():
            os.close(handle)
        self._epoll.close()
        self._wake.close()
