"""Which components are to be fetched, in which order and batches. The caller holds the agent's lock."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Iterable
from typing import NamedTuple

from l3agent.agent.pacing import Priority, back_off
from l3agent.errors import ServerTimeout, ServerUnreachable
from l3agent.model.neighbours import ArpUpdate
from l3agent.model.router_info import Side

# An outage looks like a run of timeouts, and must not leave the next sync with tiny batches.
_SMALLEST_COMMON_BATCH = 8
_LONGEST_WAIT_TO_SPLIT, _LONGEST_WAIT_FOR_SERVER, _LONGEST_WAIT_FOR_ROUTER = 0.25, 4, 60


class Key(NamedTuple):
    router_id: str
    side: Side


@dataclasses.dataclass
class Request:
    priority: Priority
    due: float = 0
    # Fetch also what notifications keep current, such as neighbours.
    deep: bool = False
    # The agent is not ready until this has had an answer, good or bad.
    awaited: bool = False
    # It may be here only for another router's sake. Routers that its reply adds are not followed up.
    related: bool = False
    request_id: str | None = None
    # The size of the batches that it may be in: halved by each failure, which isolates a bad router.
    company: float = math.inf
    failures: int = 0
    timeouts: int = 0

    def merged(self, other: "Request") -> "Request":
        return Request(
            min(self.priority, other.priority),
            min(self.due, other.due),
            self.deep or other.deep,
            self.awaited or other.awaited,
            self.related and other.related,
            other.request_id or self.request_id,
            min(self.company, other.company),
            max(self.failures, other.failures),
            max(self.timeouts, other.timeouts),
        )


@dataclasses.dataclass(eq=False)
class Ticket:
    """A fetch in flight, and what has happened since it began."""

    serial: int
    requests: dict[Key, Request]
    # A later fetch has answered for these, or will: this one's answer must not bring them back.
    superseded: set[Key] = dataclasses.field(default_factory=set)
    arp_updates: list[tuple[ArpUpdate, bool]] = dataclasses.field(default_factory=list)
    touched: set[str] = dataclasses.field(default_factory=set)

    def router_ids(self, side: Side | None = None) -> list[str]:
        return list(dict.fromkeys(key.router_id for key in self.requests if side in (None, key.side)))


class FetchQueue:
    def __init__(self, batch_size: int) -> None:
        self._largest = self._size = self._ceiling = batch_size
        self._waiting: dict[Key, Request] = {}
        self._serials = itertools.count(1)
        self.in_flight: list[Ticket] = []

    def __len__(self) -> int:
        now = time.monotonic()
        return sum(r.due <= now or r.failures > 0 for r in self._waiting.values()) + sum(
            len(ticket.requests) for ticket in self.in_flight
        )

    def __contains__(self, key: Key) -> bool:
        return key in self._waiting or any(key in ticket.requests for ticket in self.in_flight)

    def awaits_answers(self) -> bool:
        flying = (request for ticket in self.in_flight for request in ticket.requests.values())
        return any(request.awaited for request in itertools.chain(self._waiting.values(), flying))

    def put(self, keys: Iterable[Key], request: Request) -> None:
        """A burst of notifications for one component becomes one request."""
        for key in keys:
            merged = self._waiting[key].merged(request) if key in self._waiting else request
            # This one may overtake a fetch in flight, so it must learn all that that one would have.
            deep = any(key in ticket.requests and ticket.requests[key].deep for ticket in self.in_flight)
            self._waiting[key] = dataclasses.replace(merged, deep=merged.deep or deep)

    def distrust(self, key: Key, before: float = math.inf) -> None:
        for ticket in self.in_flight:
            if ticket.serial < before and key in ticket.requests:
                ticket.superseded.add(key)

    def _available(self, lowest: Priority) -> dict[Key, Request]:
        """A notification overtakes a sync that is in flight, but not a fetch as urgent as itself."""
        flying = {key: r.priority for ticket in self.in_flight for key, r in ticket.requests.items()}
        return {
            key: request
            for key, request in self._waiting.items()
            if request.priority <= lowest and request.priority < flying.get(key, math.inf)
        }

    def next_due(self, lowest: Priority) -> float | None:
        return min((request.due for request in self._available(lowest).values()), default=None)

    def take(self, lowest: Priority = Priority.BACKGROUND) -> Ticket | None:
        now = time.monotonic()
        due = {key: request for key, request in self._available(lowest).items() if request.due <= now}
        if not due:
            return None
        first = min(due.values(), key=lambda request: (request.priority, request.failures))
        alike = [key for key, r in due.items() if (r.priority, r.company) == (first.priority, first.company)]
        ids = set(list(dict.fromkeys(key.router_id for key in alike))[: int(min(self._size, first.company))])
        ticket = Ticket(next(self._serials), {k: self._waiting.pop(k) for k in alike if k.router_id in ids})
        self.in_flight.append(ticket)
        return ticket

    def allow_large_batches(self) -> None:
        self._ceiling = self._largest

    def finish(self, ticket: Ticket, failures: dict[Key, Exception], *, whole: bool) -> None:
        """Queue what failed again. With `whole`, the failure was the batch's, not single routers'."""
        self.in_flight.remove(ticket)
        count = len(ticket.router_ids())
        if any(isinstance(error, ServerTimeout) for error in failures.values()):
            if count > _SMALLEST_COMMON_BATCH:
                self._size = max(min(self._size, count // 2), _SMALLEST_COMMON_BATCH)
                self._ceiling = max(self._size, min(self._ceiling, count * 3 // 4))
        elif not failures and count >= self._size:
            self._size = min(self._size + max(self._size // 8, 1), self._ceiling)
        # One wait for all: those that failed together are tried together.
        attempts = 1 + max((ticket.requests[key].failures for key in failures), default=0)
        wait = back_off(attempts, _LONGEST_WAIT_FOR_ROUTER)
        now, jitter = time.monotonic(), random.uniform(0.75, 1)
        for key, error in failures.items():
            if key not in ticket.superseded:
                again, longest = _retry(ticket.requests[key], error, count if whole else 1)
                again.due = now + min(wait, longest * jitter)
                self.put([key], again)


def _retry(request: Request, error: Exception, batch: int) -> tuple[Request, float]:
    """The next request, and the longest that it may be put off."""
    again = dataclasses.replace(request, deep=True, failures=request.failures + 1)
    timed_out = isinstance(error, ServerTimeout)
    if isinstance(error, ServerUnreachable) and not timed_out:
        return again, _LONGEST_WAIT_FOR_SERVER
    if batch > 1:
        again.company = (batch + 1) // 2
        return again, _LONGEST_WAIT_TO_SPLIT
    again.company, again.awaited = 1, request.awaited and timed_out
    again.timeouts += timed_out
    # A router that keeps failing must not hold up the notified ones.
    again.priority = max(request.priority, Priority.SYNC)
    return again, _LONGEST_WAIT_FOR_SERVER if timed_out else _LONGEST_WAIT_FOR_ROUTER
