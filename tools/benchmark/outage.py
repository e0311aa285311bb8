"""What traffic suffers when a host goes silent, and when it returns."""

import contextlib
import dataclasses
import datetime
import itertools
import random
import time
from collections.abc import Callable, Sequence

from lab import fabric
from lab.api import Api
from lab.traffic import Pinger, Stream
from lab.waiting import BUSY_SERVER_DEADLINE, LabError, wait_for

_PATIENCE = 75
# A longer silence than this is no steady traffic.
_PAUSE = 1.0
# The longest of the contenders' timers. A cut that always came at the same point of it would favour someone.
_ADVERT_INTERVAL = 2.0
# TCP doubles its wait each time, so it may be silent for as long again as the network was.
_TCP_PATIENCE = 30


class _Unsteady(LabError):
    """The traffic through some router did not come to flow."""


@dataclasses.dataclass(frozen=True)
class Harm:
    # The longest silence of any pinger, in seconds.
    gap: float
    lost_pings: int
    stream_survived: bool
    # Pingers that had no answers when the wait was given up. If there are any, the gap is a lower bound.
    silent: int


def _silences(pinger: Pinger, since: float, until: float) -> list[float]:
    times = [since, *(arrival for arrival in pinger.answers(since) if arrival <= until), until]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def _moves(stream: Stream) -> bool:
    goal = stream.exchanges + 2
    with contextlib.suppress(LabError):
        wait_for(lambda: stream.error or stream.exchanges >= goal, "the stream", _TCP_PATIENCE)
    return stream.exchanges >= goal and not stream.error


def note(event: str) -> None:
    """For finding it in the logs."""
    print(f"  {datetime.datetime.now().time().isoformat('milliseconds')} {event}", flush=True)


@dataclasses.dataclass(frozen=True)
class Outage:
    api: Api
    pingers: Sequence[Pinger]
    open_stream: Callable[[], Stream]
    active_hosts: Callable[[], set[str]]
    steady_seconds: float

    def _wait_steady(self, seconds: float) -> None:
        """Wait until each pinger has had answers for so long, counted from now at the earliest."""
        began = time.time()

        def steady() -> bool:
            now = time.time()
            since = now - seconds
            return since >= began and all(max(_silences(each, since, now)) < _PAUSE for each in self.pingers)

        try:
            wait_for(steady, f"{seconds:.0f} s of traffic through every router", _PATIENCE, step=0.25)
        except LabError as error:
            raise _Unsteady(error) from None

    def _ports_rest(self) -> bool:
        """The server binds ports anew after a failover, which can stop the traffic a second time."""
        before = self.api.port_revisions()
        self._wait_steady(self.steady_seconds / 2)
        return self.api.port_revisions() == before

    def _harm(self, stream: Stream, since: float) -> Harm:
        with contextlib.suppress(_Unsteady):
            self._wait_steady(self.steady_seconds)
            wait_for(self._ports_rest, "the ports to rest", BUSY_SERVER_DEADLINE, step=0.01)
        survived = _moves(stream)
        # From before the event, so that a silence that began with it is whole.
        since, until = since - _PAUSE, time.time()
        gap = max(max(_silences(pinger, since, until)) for pinger in self.pingers)
        lost = sum(pinger.unanswered(since, until - _PAUSE) for pinger in self.pingers)
        return Harm(gap, lost, survived, sum(not pinger.answers(until - _PAUSE) for pinger in self.pingers))

    def lose_and_regain(self, host: str) -> tuple[Harm, Harm]:
        """The harm of the loss, and of the return. If the loss breaks the stream, the return has another."""
        with contextlib.ExitStack() as streams:
            stream = streams.enter_context(self.open_stream())
            stream.check()
            self._wait_steady(_ADVERT_INTERVAL * (1 + random.random()))
            if (active := self.active_hosts()) != {host}:
                raise LabError(f"the routers should all be active on {host}, but are on {sorted(active)}")
            began = time.time()
            with fabric.host_silenced(host):
                note(f"{host} is lost")
                loss = self._harm(stream, began)
                if loss.silent or host in self.active_hosts():
                    raise LabError(f"some routers did not fail over from {host}")
                if not loss.stream_survived:
                    stream = streams.enter_context(self.open_stream())
                    stream.check()
                began = time.time()
            note(f"{host} is back")
            return loss, self._harm(stream, began)
