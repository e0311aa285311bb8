"""Hands batches from the fetch queue to workers, and their answers to the tracker."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from l3agent.agent.core import Core, Part
from l3agent.agent.fetch_queue import FetchInFlight, FetchRequest
from l3agent.agent.fetcher import Fetcher, FetchOrder, FetchResult
from l3agent.agent.inbox import Casts, Rechecks
from l3agent.agent.sync import Sync
from l3agent.agent.tracker import Priority, TrackedComponent, with_neighbour
from l3agent.errors import (
    L3AgentError,
    MalformedInput,
    ServerError,
    ServerTimeout,
    ServerUnreachable,
    one_line,
)
from l3agent.features import registry
from l3agent.loop import Timer
from l3agent.model import agent_modes
from l3agent.model.components import ComponentKey, ComponentType, NamespaceId
from l3agent.model.router import Neighbour, RouterInfo
from l3agent.rpc.transport import L3_TOPIC, carrying

_TIME_TO_BIND = 5.0
LOG = logging.getLogger(__name__)
# The rest are kept for notifications.
_MOST_FETCHES, _MOST_UNNOTIFIED = 4, 2


class MissingNeighbours(Part):
    """Keeps a neighbour that a stock server's reply lacks, until a later reply agrees.

    That server lists only bound ports. A port is unbound for a moment at each step of a migration, and no
    message follows its binding. A port that is really gone has its own message, so the wait costs nothing.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        # By subnet and entry, the time from which a fetch that lacks it is believed.
        self.doubts: dict[ComponentKey, dict[tuple[str, Neighbour], float]] = {}

    def kept_in(self, answer: RouterInfo, key: ComponentKey, fetch: FetchInFlight) -> RouterInfo:
        before = self._tracker.info(key)
        if before is None or before.neighbours == answer.neighbours:
            if fetch.requests[key].in_full:
                self.doubts.pop(key, None)
            return answer
        earlier, doubts, neighbours = self.doubts.pop(key, {}), {}, dict(answer.neighbours)
        deadline = self._loop.now() + _TIME_TO_BIND
        for subnet, listed in answer.neighbours.items():
            addresses = {entry.ip_address for entry in listed}
            missing = [e for e in before.neighbours.get(subnet, ()) if e.ip_address not in addresses]
            kept = [e for e in missing if fetch.began < earlier.get((subnet, e), deadline)]
            doubts.update({(subnet, e): earlier.get((subnet, e), deadline) for e in kept})
            neighbours[subnet] = (*listed, *kept)
        if doubts:
            self.doubts[key] = doubts
            if doubts.keys() - earlier.keys():
                Timer(self._loop, functools.partial(self._ask_again, key)).by(deadline)
        return replace(answer, neighbours=neighbours)

    def _ask_again(self, key: ComponentKey) -> None:
        if not self._tracker.slot_of(key):
            self.doubts.pop(key, None)
        elif key in self.doubts:
            self._queue.put([key], FetchRequest(Priority.SYNC, in_full=True))


class FetchScheduler(Part):
    def __init__(self, core: Core, sync: Sync, rechecks: Rechecks, casts: Casts) -> None:
        super().__init__(core)
        self._sync, self._rechecks, self._casts = sync, rechecks, casts
        self._fetcher = Fetcher(core.api, core.settings.host, core.features)
        self._keep_raw = bool(registry.third_party(core.settings.host))
        self._missing_neighbours = MissingNeighbours(core)
        self._logged: dict[ComponentKey, tuple[str, bool]] = {}
        self._postponed: set[ComponentKey] = set()
        # The HA routers whose port counts as unwired, until the server has marked those down.
        self._held: set[ComponentKey] = set()
        # The features' topics whose last call timed out. Each is tried by one background fetch at a time.
        self._silent_topics: dict[str, ServerTimeout] = {}

    def advance(self, *, hold_vrrp: bool) -> None:
        if self._held and not hold_vrrp:
            self._queue.put(sorted(self._held), FetchRequest(Priority.NOTIFIED, in_full=True))
            self._held.clear()
        while self._core.has_plugin is not None:
            # One that waits for a silent topic may take minutes, and costs the server nothing.
            working = [fetch for fetch in self._queue.in_flight if not fetch.tries]
            if len(working) >= _MOST_FETCHES:
                return
            unnotified = [fetch.priority for fetch in working if fetch.priority is not Priority.NOTIFIED]
            allowed = {Priority.NOTIFIED} if len(unnotified) >= _MOST_UNNOTIFIED else set(Priority)
            # In a flood, a second batch of routers that give way would leave the listener no time.
            if Priority.REPAIR in unnotified:
                allowed.discard(Priority.REPAIR)
            fetch = self._queue.take(allowed)
            if fetch is None:
                return
            self._loop.submit(
                functools.partial(self._fetcher.fetch, self._order(fetch, hold_vrrp)),
                functools.partial(self._fetched, fetch),
                functools.partial(self._failed, fetch),
            )

    def _order(self, fetch: FetchInFlight, hold_vrrp: bool) -> FetchOrder:
        requests = fetch.requests
        known = {key: info for key in requests if (info := self._tracker.info(key))}
        if fetch.priority is Priority.BACKGROUND:
            needed = {topic for request in requests.values() for topic in request.topics}
            taken = {topic for other in self._queue.in_flight for topic in other.tries}
            fetch.tries = needed.intersection(self._silent_topics) - taken
        return FetchOrder(
            list(requests),
            bool(self._core.has_plugin),
            {key for key, request in requests.items() if request.in_full},
            known,
            self._related_routers(requests, known),
            {key for key, request in requests.items() if request.awaited and not request.related},
            hold_vrrp,
            self._core.rpc_timeout * 2 ** min(max(request.timeouts for request in requests.values()), 10),
            next((request.request_id for request in requests.values() if request.request_id), None),
            {topic: error for topic, error in self._silent_topics.items() if topic not in fetch.tries},
        )

    def _related_routers(
        self, keys: Iterable[ComponentKey], known: Mapping[ComponentKey, RouterInfo]
    ) -> dict[ComponentKey, list[str]]:
        @functools.cache
        def scheduled(*references: str) -> list[str]:
            found = (key for reference in references for key in self._tracker.referring_to(reference))
            return [key.router_id for key in found if key.type is ComponentType.CENTRALIZED]

        @functools.cache
        def with_extra_routes() -> list[str]:
            scheduled = (c for c in self._tracker.confirmed() if c.key.type is ComponentType.CENTRALIZED)
            return [component.router_id for component in scheduled if component.info.router.routes]

        # One whose networks are unknown is of use here only to a router that has a route through it.
        return {
            key: scheduled(*(port.network_id for port in known[key].router.all_interfaces))
            if key in known
            else with_extra_routes()
            for key in keys
            if key.type is ComponentType.DISTRIBUTED and agent_modes.takes_scheduled(self._tracker.host.mode)
        }

    def _failed(self, fetch: FetchInFlight, error: Exception) -> None:
        LOG.error("A fetch failed unexpectedly", exc_info=error)
        failures = {key: [L3AgentError(one_line(error))] for key in fetch.requests}
        self._fetched(fetch, FetchResult(failures=failures, batch_failed=True))

    def _fetched(self, fetch: FetchInFlight, result: FetchResult) -> None:
        with carrying(next((r.request_id for r in fetch.requests.values() if r.request_id), None)):
            self._note_errors(fetch, result)
        self._accept(fetch, result)
        self._held |= result.held
        first_errors = {key: errors[0] for key, errors in result.failures.items()}
        self._queue.finish(
            fetch, first_errors, result.lacking_features, result.needed_topics, whole=result.batch_failed
        )
        absent = {key for key, answer in result.answers.items() if answer is None}
        for router_id in {key.router_id for key in absent | fetch.superseded}:
            self._forget_if_gone(router_id)
        for topic, error in result.topics.items():
            if isinstance(error, ServerTimeout) and topic != L3_TOPIC:
                self._silent_topics[topic] = error
            else:
                self._silent_topics.pop(topic, None)
        self._postponed |= result.postponed
        if self._postponed and not self._queue.awaits_answers():
            self._queue.put(
                sorted(self._postponed), FetchRequest(Priority.SYNC, in_full=True, awaited=True, related=True)
            )
            self._postponed.clear()
        if result.fell_back:
            self._sync.protocol_sign(has_plugin=False)
        for observer in self._core.observers:
            observer.fetched(self._loop.now() - fetch.began, len(result.failures))

    def _forget_if_gone(self, router_id: str) -> None:
        """A fetch can teach the features of a router that has just been removed, or is never built."""
        is_here = any(slot.component or slot.unanswered for slot in self._tracker.slots_of(router_id))
        if not is_here and not any(ComponentKey(router_id, kind) in self._queue for kind in ComponentType):
            for feature in self._core.features:
                feature.forget(NamespaceId.qrouter(router_id))
                feature.forget(NamespaceId.snat(router_id))

    def _note_errors(self, fetch: FetchInFlight, result: FetchResult) -> None:
        """Record the errors. A new one is logged once, however many components share it."""
        texts, alone = self._tracker.fetch_errors, fetch.size == 1
        news: dict[str, tuple[L3AgentError, set[str]]] = {}
        for key in (key for key in fetch.requests if key not in fetch.superseded):
            if key not in result.failures:
                texts.pop(key, None)
                self._logged.pop(key, None)
                continue
            error = result.failures[key][0]
            texts[key] = one_line(error)
            # When a batch's error turns out to be one router's, that router is named.
            line = texts[key], alone and isinstance(error, ServerError)
            if self._logged.get(key) != line:
                self._logged[key] = line
                news.setdefault(texts[key], (error, set()))[1].add(key.router_id)
        for text, (error, ids) in news.items():
            whom = f"router {next(iter(ids))}" if len(ids) == 1 else f"{len(ids)} routers"
            if isinstance(error, MalformedInput):
                LOG.error("Keeping the last good state of %s: %s", whom, text)
            else:
                level = logging.WARNING if isinstance(error, ServerUnreachable) else logging.ERROR
                LOG.log(level, "Will fetch %s again: %s", whom, text)

    def _accept(self, fetch: FetchInFlight, result: FetchResult) -> None:
        # Absences first: a router that changes its type frees its namespace before it takes it again.
        for key, answer in sorted(result.answers.items(), key=lambda item: item[1] is not None):
            if key not in fetch.superseded:
                self._queue.supersede(key, before=fetch.serial)
                if answer:
                    self._track(key, answer, fetch)
                else:
                    self._tracker.remove(key, fetch.priority, fetch.requests[key].request_id)
        if not all(request.related for request in fetch.requests.values()):
            unasked = (
                ComponentKey(router_id, ComponentType.DISTRIBUTED) for router_id in sorted(result.unasked)
            )
            unknown = [key for key in unasked if not self._tracker.slot_of(key) and key not in self._queue]
            self._queue.put(unknown, FetchRequest(fetch.priority, related=True))

    def _track(self, key: ComponentKey, answer: TrackedComponent, fetch: FetchInFlight) -> None:
        info, raw = answer.info, answer.raw if self._keep_raw else None
        for update, present in fetch.arp_updates:
            info = with_neighbour(info, update, present)
        if not self._core.has_plugin:
            info = self._missing_neighbours.kept_in(info, key, fetch)
        component = dataclasses.replace(
            answer, info=info, raw=raw, serial=fetch.serial, fetched_at=self._loop.wall_time()
        )
        component = self._casts.applied_to(component, fetch.began)
        self._rechecks.answered(key, self._tracker.info(key), info, self._loop.now() - fetch.began)
        request = fetch.requests[key]
        if displaced := self._tracker.update(
            component, fetch.priority, request.request_id, only_for_news=request.only_for_news
        ):
            self._queue.put([displaced], FetchRequest(fetch.priority))
        if not answer.references.isdisjoint(fetch.touched):
            self._queue.put([key], FetchRequest(Priority.NOTIFIED, in_full=True))
