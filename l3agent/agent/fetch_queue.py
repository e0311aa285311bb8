"""Which components are to be fetched, in which order and batches."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Iterable, Mapping

from l3agent.agent.tracker import Priority, Tracker
from l3agent.errors import ServerTimeout, ServerUnreachable
from l3agent.loop import Loop, Timer, back_off
from l3agent.model import agent_modes
from l3agent.model.components import ComponentKey, ComponentType
from l3agent.model.router import ArpUpdate

# An outage looks like a run of timeouts, and must not leave the next sync with tiny batches.
_SMALLEST_COMMON_BATCH = 8
_LONGEST_WAIT_TO_SPLIT, _LONGEST_WAIT_FOR_SERVER, _LONGEST_WAIT_FOR_ROUTER = 0.25, 4, 60


@dataclasses.dataclass(frozen=True)
class FetchRequest:
    priority: Priority
    # Fetch also what notifications keep current, such as neighbours.
    in_full: bool = False
    # The agent is not ready until this has had an answer, good or bad.
    awaited: bool = False
    # Another router's reply led to it. Routers that its own reply adds are not followed up.
    related: bool = False
    request_id: str | None = None
    # Halved by each failure of its batch, which isolates a bad router.
    largest_batch: float = math.inf
    failures: int = 0
    timeouts: int = 0
    # An answer that is the same as the last is not worth a pass.
    only_for_news: bool = False
    # It lacks a feature's data, and its last fetch needed these topics.
    topics: frozenset[str] = frozenset()

    def merged(self, other: "FetchRequest") -> "FetchRequest":
        return FetchRequest(
            min(self.priority, other.priority),
            self.in_full or other.in_full,
            self.awaited or other.awaited,
            self.related and other.related,
            other.request_id or self.request_id,
            min(self.largest_batch, other.largest_batch),
            max(self.failures, other.failures),
            max(self.timeouts, other.timeouts),
            self.only_for_news and other.only_for_news,
            self.topics | other.topics,
        )


@dataclasses.dataclass(eq=False)
class FetchInFlight:
    """A batch that is being fetched, and what has happened since it began."""

    serial: int
    priority: Priority
    requests: dict[ComponentKey, FetchRequest]
    began: float = 0
    # A later fetch has answered for these, or will: this one's answer must not bring them back.
    superseded: set[ComponentKey] = dataclasses.field(default_factory=set)
    arp_updates: list[tuple[ArpUpdate, bool]] = dataclasses.field(default_factory=list)
    touched: set[str] = dataclasses.field(default_factory=set)
    # The silent topics that it alone may call.
    tries: set[str] = dataclasses.field(default_factory=set)

    @property
    def size(self) -> int:
        return len({key.router_id for key in self.requests})


class FetchQueue:
    def __init__(self, loop: Loop, tracker: Tracker, batch_size: int) -> None:
        self._loop, self._tracker = loop, tracker
        self._largest = self._size = self._ceiling = batch_size
        # Each waiting component is either ready, or has a timer.
        self._waiting: dict[ComponentKey, FetchRequest] = {}
        self._ready: dict[Priority, dict[ComponentKey, None]] = {priority: {} for priority in Priority}
        self._timers: dict[ComponentKey, Timer] = {}
        self._awaited: set[ComponentKey] = set()
        self._serials = itertools.count(1)
        self.in_flight: list[FetchInFlight] = []

    def __len__(self) -> int:
        """Count the components to fetch, without those that wait their turn in a slow resync."""
        waiting = sum(key not in self._timers or r.failures > 0 for key, r in self._waiting.items())
        return waiting + sum(len(fetch.requests) for fetch in self.in_flight)

    def __contains__(self, key: ComponentKey) -> bool:
        return key in self._waiting or self.is_fetching(key)

    def is_fetching(self, key: ComponentKey) -> bool:
        return any(key in fetch.requests for fetch in self.in_flight)

    def awaits_answers(self) -> bool:
        flying = (request for fetch in self.in_flight for request in fetch.requests.values())
        return bool(self._awaited) or any(request.awaited for request in flying)

    def _is_possible(self, key: ComponentKey) -> bool:
        """Whether to ask about it: the host's mode allows it, or something is here to be removed."""
        distributed = key.type is ComponentType.DISTRIBUTED
        rule = agent_modes.takes_distributed if distributed else agent_modes.takes_scheduled
        return rule(self._tracker.host.mode) or self._tracker.holds(key) or key in self._tracker.fetch_errors

    def put(self, keys: Iterable[ComponentKey], request: FetchRequest, delay: float = 0) -> None:
        """Queue the components. A burst of notifications for one becomes one request."""
        self.put_at(keys, request, self._loop.now() + delay if delay else None)

    def put_at(self, keys: Iterable[ComponentKey], request: FetchRequest, due: float | None) -> None:
        for key in filter(self._is_possible, keys):
            merged, earlier = request, self._waiting.get(key)
            was_ready = earlier is not None and key not in self._timers
            if earlier:
                merged = earlier.merged(request)
                if merged.priority is not earlier.priority:
                    self._ready[earlier.priority].pop(key, None)
            # This one may overtake a fetch in flight, so it must learn all that that one would have.
            if not merged.in_full and any(
                key in f.requests and f.requests[key].in_full for f in self.in_flight
            ):
                merged = dataclasses.replace(merged, in_full=True)
            self._waiting[key] = merged
            if merged.awaited:
                self._awaited.add(key)
            if was_ready or due is None:
                self._make_ready(key)
            else:
                timer = Timer(self._loop, functools.partial(self._make_ready, key))
                self._timers.setdefault(key, timer).by(due)

    def _make_ready(self, key: ComponentKey) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        self._ready[self._waiting[key].priority][key] = None

    def touch(self, resource_id: str, request_id: str | None = None) -> None:
        """Fetch the components that refer to a resource, and those that turn out to."""
        for fetch in self.in_flight:
            fetch.touched.add(resource_id)
        keys = self._tracker.referring_to(resource_id)
        self.put(keys, FetchRequest(Priority.NOTIFIED, in_full=True, request_id=request_id))

    def supersede(self, key: ComponentKey, before: float = math.inf) -> None:
        for fetch in self.in_flight:
            if fetch.serial < before and key in fetch.requests:
                fetch.superseded.add(key)

    def take(self, allowed: Container[Priority]) -> FetchInFlight | None:
        """Begin a batch. A notification overtakes a sync in flight, but not a fetch as urgent."""
        for priority, ready in self._ready.items():
            if ready and priority in allowed:
                ahead = {
                    key for fetch in self.in_flight if fetch.priority <= priority for key in fetch.requests
                }
                if due := {key: self._waiting[key] for key in ready if key not in ahead}:
                    return self._begin(priority, due)
        return None

    def _begin(self, priority: Priority, due: dict[ComponentKey, FetchRequest]) -> FetchInFlight:
        largest = min(due.values(), key=lambda request: request.failures).largest_batch
        alike = [key for key, request in due.items() if request.largest_batch == largest]
        ids = set(list(dict.fromkeys(key.router_id for key in alike))[: int(min(self._size, largest))])
        requests = {key: self._waiting.pop(key) for key in alike if key.router_id in ids}
        for key in requests:
            del self._ready[priority][key]
            self._awaited.discard(key)
        self.in_flight.append(FetchInFlight(next(self._serials), priority, requests, self._loop.now()))
        return self.in_flight[-1]

    def allow_large_batches(self) -> None:
        self._ceiling = self._largest

    def finish(
        self,
        fetch: FetchInFlight,
        failures: Mapping[ComponentKey, Exception],
        lacking_features: Container[ComponentKey],
        needed_topics: Iterable[str],
        *,
        whole: bool,
    ) -> None:
        """Queue what failed again. With `whole`, the failure was the batch's, not single routers'."""
        self.in_flight.remove(fetch)
        count = fetch.size
        if any(isinstance(e, ServerTimeout) and key not in lacking_features for key, e in failures.items()):
            if count > _SMALLEST_COMMON_BATCH:
                self._size = max(min(self._size, count // 2), _SMALLEST_COMMON_BATCH)
                self._ceiling = max(self._size, min(self._ceiling, count * 3 // 4))
        elif not failures and count >= self._size:
            self._size = min(self._size + max(self._size // 8, 1), self._ceiling)
        # One wait for all: those that failed together are tried together.
        attempts = 1 + max((fetch.requests[key].failures for key in failures), default=0)
        due = functools.cache(lambda longest: self._loop.now() + back_off(self._loop, attempts, longest))
        for key, error in failures.items():
            if key not in fetch.superseded:
                again, longest = (
                    _retry_features(fetch.requests[key], frozenset(needed_topics))
                    if key in lacking_features
                    else _retry(fetch.requests[key], error, count if whole else 1)
                )
                self.put_at([key], again, due(longest))


def _retry_features(request: FetchRequest, topics: frozenset[str]) -> tuple[FetchRequest, float]:
    """The next request, and its longest delay, for a router that lacks only a feature's data."""
    again = FetchRequest(
        Priority.BACKGROUND, in_full=True, failures=request.failures + 1, only_for_news=True, topics=topics
    )
    is_first = request.priority is not Priority.BACKGROUND
    return again, _LONGEST_WAIT_FOR_SERVER if is_first else _LONGEST_WAIT_FOR_ROUTER


def _retry(request: FetchRequest, error: Exception, batch: int) -> tuple[FetchRequest, float]:
    """The next request, and the longest that it may be put off."""
    again = dataclasses.replace(request, in_full=True, failures=request.failures + 1)
    timed_out = isinstance(error, ServerTimeout)
    if isinstance(error, ServerUnreachable) and not timed_out:
        return again, _LONGEST_WAIT_FOR_SERVER
    if batch > 1:
        return dataclasses.replace(again, largest_batch=(batch + 1) // 2), _LONGEST_WAIT_TO_SPLIT
    again = dataclasses.replace(
        again,
        largest_batch=1,
        awaited=request.awaited and timed_out,
        timeouts=request.timeouts + timed_out,
        # A router that keeps failing must not hold up the notified ones.
        priority=max(request.priority, Priority.SYNC),
    )
    return again, _LONGEST_WAIT_FOR_SERVER if timed_out else _LONGEST_WAIT_FOR_ROUTER
