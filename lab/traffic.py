"""Traffic that runs in the background while something else is done, and counts its losses."""

import contextlib
import itertools
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Self

from lab import probes
from lab.namespaces import Netns
from lab.waiting import wait_for

# Traffic that nobody stops ends by itself.
_LONGEST_RUN = 3600


class _Background:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._end = time.monotonic() + _LONGEST_RUN

    def _run(self) -> None:
        raise NotImplementedError

    @property
    def _wanted(self) -> bool:
        return not self._stopping.is_set() and time.monotonic() < self._end

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Pinger(_Background):
    """Pings from its creation until it is stopped. A late answer is not a lost one."""

    def __init__(self, source: Netns, address: str, interval: float = 0.01) -> None:
        super().__init__()
        self.address = address
        self._interval = interval
        self._socket = probes.echo_socket(source, address)
        self._socket.setsockopt(socket.SOL_SOCKET, probes.SO_RCVBUFFORCE, 1 << 22)
        self._sent_at: list[float] = []
        self._answered: dict[int, float] = {}
        self._thread.start()

    def _run(self) -> None:
        with self._socket:
            while self._wanted:
                request = probes.echo_request(self.address, struct.pack("!I", len(self._sent_at)))
                self._sent_at.append(time.time())
                with contextlib.suppress(OSError):
                    self._socket.sendto(request, socket.MSG_DONTWAIT, (self.address, 0))
                next_request = time.monotonic() + self._interval
                while (left := next_request - time.monotonic()) > 0:
                    self._receive(left)
            while self.sent - 1 not in self._answered and self._receive(5):
                pass
            while self.lost and self._receive(0.5):
                pass

    def _receive(self, timeout: float) -> bool:
        if not select.select([self._socket], [], [], timeout)[0]:
            return False
        with contextlib.suppress(OSError):
            self._answered.setdefault(struct.unpack("!8xI", self._socket.recv(128))[0], time.time())
        return True

    @property
    def sent(self) -> int:
        return len(self._sent_at)

    @property
    def lost(self) -> int:
        """Final once stopped; before that it includes requests under way."""
        return self.sent - len(self._answered)

    def answers(self, since: float) -> list[float]:
        """The Unix times at which answers have arrived, from `since` on."""
        return [arrival for arrival in list(self._answered.values()) if arrival >= since]

    def unanswered(self, since: float, until: float) -> int:
        """How many of the requests that left between these Unix times have had no answer."""
        sent = enumerate(self._sent_at[:])
        return sum(since <= left < until and number not in self._answered for number, left in sent)

    def _lost_runs(self) -> list[list[int]]:
        runs = itertools.groupby(range(self.sent), self._answered.__contains__)
        return [list(run) for answered, run in runs if not answered]

    def losses(self) -> list[int]:
        """For each run of lost requests, how many they are."""
        return list(map(len, self._lost_runs()))

    def gaps(self) -> list[tuple[float, float]]:
        """For each run of lost requests: when it began (Unix time) and how many seconds it lasted."""
        times = [(self._sent_at[run[0]], self._sent_at[run[-1]]) for run in self._lost_runs()]
        return [(first, last - first + self._interval) for first, last in times]

    @property
    def longest_gap(self) -> float:
        return max((seconds for _, seconds in self.gaps()), default=0)


class Stream(_Background):
    """One TCP connection whose ends take turns to send, from its creation until it is stopped."""

    def __init__(self, source: Netns, target: Netns, address: str, interval: float = 0.1) -> None:
        super().__init__()
        self._interval = interval
        self.exchanges = 0
        self.error: OSError | None = None
        with probes.listener(target, address) as server:
            self._client = source.socket(probes.family(address), socket.SOCK_STREAM)
            server.settimeout(30)
            self._client.settimeout(30)
            self._client.connect((address, server.getsockname()[1]))
            self._server, peer = server.accept()
        self.source_seen: str = peer[0]
        self._thread.start()

    def _run(self) -> None:
        with self._client, self._server:
            try:
                while self._wanted:
                    self._pass(self._client, self._server)
                    self._pass(self._server, self._client)
                    self.exchanges += 1
                    self._stopping.wait(self._interval)
            except OSError as error:
                self.error = error

    def _pass(self, sender: socket.socket, receiver: socket.socket) -> None:
        sender.sendall(b".")
        while self._wanted:
            ready = select.select([sender, receiver], [], [], 0.5)[0]
            if ready and not ready[0].recv(1):
                raise ConnectionError("closed")
            if ready:
                return

    def check(self) -> None:
        """Wait until more data has crossed in both directions; raise if the connection is broken."""
        goal = self.exchanges + 2
        wait_for(lambda: self.error or self.exchanges >= goal, "the TCP stream to move")
        if self.error:
            raise self.error


class Poller(_Background):
    """Repeats a probe from its creation until it is stopped."""

    def __init__(self, probe: Callable[[], object], interval: float = 0.1) -> None:
        super().__init__()
        self._probe = probe
        self._interval = interval
        self.results: list[object] = []
        self._thread.start()

    def _run(self) -> None:
        while self._wanted:
            self.results.append(self._probe())
            self._stopping.wait(self._interval)
