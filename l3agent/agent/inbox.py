"""Turns the server's notifications into fetches. A classic one stands for both components of its routers."""

import dataclasses
import datetime
import functools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, cast

from msgspec.structs import replace

from l3agent.agent.core import Core, Part
from l3agent.agent.fetch_queue import FetchRequest
from l3agent.agent.sync import SMALL_BATCH, Sync
from l3agent.agent.tracker import Priority, TrackedComponent
from l3agent.errors import MalformedInput
from l3agent.features.feature import Feature
from l3agent.loop import Retries, Timer
from l3agent.model import agent_modes
from l3agent.model.component_protocol import RPC_NAMESPACE, RPC_VERSION
from l3agent.model.components import QUERIED_TYPES, ComponentKey, ComponentType
from l3agent.model.parsing import MAX_ROUTERS, parse, parse_list
from l3agent.model.router import ArpUpdate, RouterInfo, parse_router_id
from l3agent.model.values import Uuid
from l3agent.rpc.transport import AGENT_TOPIC, NETWORK_TOPIC, Cast, Endpoint, Message, Reading, Topic

# For this many seconds it outranks what the server answers. Then the server is asked, in case of a rollback.
HOLD = 15.0
# How far a message's time may be from this host's, for its content to count as new.
_MAX_AGE = 5.0
# Seconds of quiet before each further fetch. Many router updates change nothing for a host, so they get one.
AFTER_ROUTER_UPDATE, AFTER_PUSH = (2.0,), (0.5, 4.0)
# A server that is slow to answer is slow to commit.
_ANSWERS_PER_COMMIT, _LONGEST_WAIT = 3, 30.0
# On a busy host, a router gives way for so many seconds after a notification that changed nothing.
_GIVES_WAY = 60.0
P = ParamSpec("P")
# A host waits so many times as long as the answer took, so that many hosts cannot swamp a slow server.
_PAUSE_PER_ANSWER = 10
LOG = logging.getLogger(__name__)
_Handler = Callable[[Any, Message], object]


class Casts(Part):
    """Applies casts that hold a resource's new state.

    A fetch that is ahead of the commit must not undo one.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._features = {feature.name: feature for feature in core.features}
        # By resource, oldest first, each with the end of its hold.
        self._held: dict[str, tuple[Cast, float]] = {}
        self._started_at = core.loop.wall_time()

    def _concerned(self, news: Cast) -> list[ComponentKey]:
        return list(dict.fromkeys(key for id_ in news.concerns for key in self._tracker.referring_to(id_)))

    def is_recent(self, sent_at: float | None) -> bool:
        """Whether a message can be trusted to be the latest. A stream queue repeats old ones at a start."""
        if sent_at is None:
            return False
        return sent_at >= self._started_at and abs(self._loop.wall_time() - sent_at) <= _MAX_AGE

    def committed(self, resource_id: str) -> None:
        """The server has committed a change to the resource, so its answers count again."""
        if held := self._held.get(resource_id):
            self._held[resource_id] = held[0], min(held[1], self._loop.now())

    def outranks_answers_for(self, component: TrackedComponent) -> bool:
        held = (news for news, until in self._held.values() if until > self._loop.now())
        return any(not component.references.isdisjoint(news.concerns) for news in held)

    def hear(self, news: Cast, request_id: str | None) -> None:
        self._held.pop(news.resource_id, None)
        self._held[news.resource_id] = news, self._loop.now() + HOLD
        Timer(self._loop, lambda: self._verify(news)).start(HOLD)
        for slot in filter(None, map(self._tracker.slot_of, self._concerned(news))):
            assert slot.component
            self._tracker.revise(slot, self._revised(slot.component, news), request_id)

    def applied_to(self, component: TrackedComponent, fetch_began: float) -> TrackedComponent:
        for news, until in self._held.values():
            if fetch_began < until and not component.references.isdisjoint(news.concerns):
                component = self._revised(component, news)
        return component

    def _revised(self, component: TrackedComponent, news: Cast) -> TrackedComponent:
        feature, info = self._features[news.feature], component.info
        if (old := info.features.get(feature.name)) is None:
            return component
        new = feature.revise(info.router, old, news.content)
        return dataclasses.replace(
            component,
            info=replace(info, features=info.features | {feature.name: new}),
            references=component.references.union(feature.refers_to(info.router, new)),
            size=component.size + feature.size(new) - feature.size(old),
        )

    def _verify(self, news: Cast) -> None:
        # A later message has its own timer.
        if self._held.get(news.resource_id, (news,))[0] is news:
            self._queue.put(self._concerned(news), FetchRequest(Priority.SYNC, in_full=True))
        oldest = min((fetch.began for fetch in self._queue.in_flight), default=self._loop.now())
        self._held = {id_: held for id_, held in self._held.items() if held[1] > oldest}


@dataclasses.dataclass
class _Unexplained:
    timer: Timer
    messages: int = 0
    delays: Sequence[float] = ()
    in_full: bool = False


def _notified_part(info: RouterInfo) -> object:
    """The part of a router that changes only with a message, unlike statuses and bindings."""
    router = info.router
    ports = filter(None, (*router.all_interfaces, *router.snat_interfaces, router.gw_port))
    return (
        (router.name, router.enable_snat, router.external_gateway_info, frozenset(router.routes)),
        {(port.id, port.fixed_ips) for port in ports},
        {(ip.id, ip.fixed_ip_address, ip.qos_policy_id) for ip in router.floating_ips},
        {name: set(data) if isinstance(data, tuple) else data for name, data in info.features.items()},
    )


class Rechecks(Part):
    """Fetches again where a message may have come before the server's commit.

    A stock server sends some messages from inside a transaction, and we fetch faster than it commits. Each
    message should show as a change in one fetch. A router with more messages than changes is fetched once
    more when they have stopped. So a change that was seen costs nothing, and a burst costs one fetch.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.unexplained: dict[ComponentKey, _Unexplained] = {}

    def expect_change(self, keys: Iterable[ComponentKey], delays: Sequence[float], *, in_full: bool) -> None:
        for key in filter(self._tracker.slot_of, keys):
            if key not in self.unexplained:
                self.unexplained[key] = _Unexplained(Timer(self._loop, functools.partial(self._recheck, key)))
            entry = self.unexplained[key]
            entry.messages, entry.in_full = entry.messages + 1, entry.in_full or in_full
            entry.delays = max(entry.delays, delays, key=len)
            entry.timer.start(delays[0])

    def answered(self, key: ComponentKey, before: RouterInfo | None, now: RouterInfo, seconds: float) -> None:
        if entry := self.unexplained.get(key):
            if before is None or _notified_part(before) != _notified_part(now):
                entry.messages -= 1
            if entry.messages:
                entry.timer.start(max(entry.delays[0], min(_ANSWERS_PER_COMMIT * seconds, _LONGEST_WAIT)))
            else:
                self.unexplained.pop(key).timer.cancel()

    def _recheck(self, key: ComponentKey) -> None:
        entry = self.unexplained[key]
        if not self._tracker.slot_of(key):
            del self.unexplained[key]
        elif self._queue.is_fetching(key):
            entry.timer.start(entry.delays[0])
        else:
            self._queue.put([key], FetchRequest(Priority.SYNC, in_full=entry.in_full, only_for_news=True))
            entry.delays = entry.delays[1:]
            if not entry.delays:
                del self.unexplained[key]


def _posted(
    method: Callable[Concatenate["NotificationInbox", P], None],
) -> Callable[Concatenate["NotificationInbox", P], None]:
    @functools.wraps(method)
    def post(self: "NotificationInbox", /, *arguments: P.args, **keywords: P.kwargs) -> None:
        self._loop.post(lambda: method(self, *arguments, **keywords))

    return post


def _request_id(context: Any) -> str | None:
    request_id = context.get("request_id") if isinstance(context, dict) else None
    return request_id if isinstance(request_id, str) else None


def _sent_at(context: Any) -> float | None:
    """When the request that caused a message began, by the server's clock. Neutron writes it in UTC."""
    try:
        return datetime.datetime.fromisoformat(context["timestamp"]).replace(tzinfo=datetime.UTC).timestamp()
    except (LookupError, TypeError, ValueError):
        return None


def _router_ids(raw: object) -> list[str]:
    found = []
    for item in parse_list(raw, "router ids", MAX_ROUTERS):
        try:
            found.append(parse_router_id(item if isinstance(item, dict) else {"id": item}))
        except MalformedInput as error:
            LOG.warning("Ignored one router of a notification: %s", error)
    return found


def _id_in(raw: object, key: str) -> str:
    found: str = parse(parse(raw, Message, "its argument").get(key), cast(Any, Uuid), key)
    return found


def _tolerant(handlers: Mapping[str, _Handler]) -> dict[str, _Handler]:
    """Wrap the handlers, so that a malformed message is logged and ignored."""

    def handle(name: str, context: Any, message: Message) -> None:
        try:
            handlers[name](context, message)
        except MalformedInput as error:
            LOG.warning("Ignored a notification %s: %s", name, error)

    return {name: functools.partial(handle, name) for name in handlers}


class NotificationInbox(Part):
    """Takes in notifications. The listener's thread parses each, and the loop acts on it."""

    def __init__(self, core: Core, sync: Sync, rechecks: Rechecks, casts: Casts) -> None:
        super().__init__(core)
        self._sync, self._rechecks, self._casts = sync, rechecks, casts

    def _keys(self, types: Sequence[ComponentType], router_ids: list[str]) -> list[ComponentKey]:
        if len(types) == 1:
            self._sync.protocol_sign(has_plugin=True)
        return [ComponentKey(router_id, queried) for router_id in router_ids for queried in types]

    @_posted
    def updated(self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None) -> None:
        keys = self._keys(types, router_ids)
        for key in keys:
            slot, request = self._tracker.slot_of(key), FetchRequest(Priority.NOTIFIED, request_id=request_id)
            in_vain_at = slot.named_in_vain_at if slot else None
            if self._queue.in_flight and in_vain_at and self._loop.wall_time() < in_vain_at + _GIVES_WAY:
                request = FetchRequest(
                    Priority.REPAIR, request_id=request_id, largest_batch=SMALL_BATCH, only_for_news=True
                )
            self._queue.put([key], request)
        # The plugin's messages name one component, and follow the commit.
        if len(types) > 1:
            self._rechecks.expect_change(keys, AFTER_ROUTER_UPDATE, in_full=False)

    @_posted
    def removed(self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None) -> None:
        """Fetch the routers that this host has. Nothing is deleted until the server agrees."""
        ours = [
            key for key in self._keys(types, router_ids) if self._tracker.holds(key) or key in self._queue
        ]
        self._queue.put(ours, FetchRequest(Priority.NOTIFIED, request_id=request_id))
        for key in ours:
            self._queue.supersede(key)

    @_posted
    def touched(self, resource_id: str, request_id: str | None, may_be_early: bool = False) -> None:
        self._queue.touch(resource_id, request_id)
        if may_be_early:
            self._rechecks.expect_change(self._tracker.referring_to(resource_id), AFTER_PUSH, in_full=True)
        else:
            self._casts.committed(resource_id)

    @_posted
    def cast_received(self, news: Cast, request_id: str | None, sent_at: float | None) -> None:
        if self._casts.is_recent(sent_at):
            return self._casts.hear(news, request_id)
        for resource_id in news.concerns:
            self.touched(resource_id, request_id, may_be_early=True)

    @_posted
    def neighbour_changed(self, update: ArpUpdate, present: bool) -> None:
        for fetch in self._queue.in_flight:
            if ComponentKey(update.router_id, ComponentType.DISTRIBUTED) in fetch.requests:
                fetch.arp_updates.append((update, present))
        self._tracker.change_neighbour(update, present)

    @_posted
    def agent_changed(self) -> None:
        for observer in self._core.observers:
            observer.agent_updated()

    def endpoints(self, topics: Iterable[Topic]) -> dict[str, list[Endpoint]]:
        """The agent's RPC methods, with those of the features' topics, by the name of their topic."""

        def routers(
            notify: Callable[..., None], types: Sequence[ComponentType], ids: Callable[[Message], object]
        ) -> _Handler:
            return lambda context, message: notify(types, _router_ids(ids(message)), _request_id(context))

        def arp(present: bool) -> _Handler:
            return lambda _, m: self.neighbour_changed(
                parse(m.get("payload"), ArpUpdate, "ARP update"), present
            )

        classic: dict[str, _Handler] = {
            "routers_updated": routers(self.updated, QUERIED_TYPES, lambda m: m.get("routers") or []),
            "router_added_to_agent": routers(self.updated, QUERIED_TYPES, lambda m: m.get("payload")),
            "router_removed_from_agent": routers(
                self.removed, QUERIED_TYPES, lambda m: [_id_in(m.get("payload"), "router_id")]
            ),
            "router_deleted": routers(self.removed, QUERIED_TYPES, lambda m: [m.get("router_id")]),
            "agent_updated": lambda *_: self.agent_changed(),
            "add_arp_entry": arp(present=True),
            "del_arp_entry": arp(present=False),
            "fipnamespace_delete_on_ext_net": lambda c, m: self.touched(
                _id_in(m, "ext_net_id"), _request_id(c)
            ),
            "network_update": lambda c, m: self.touched(_id_in(m.get("network"), "id"), _request_id(c)),
        }
        typed = {
            f"{kind}_routers_{event}": routers(notify, [kind], lambda m: m.get("router_ids"))
            for kind in QUERIED_TYPES
            for event, notify in (("updated", self.updated), ("removed", self.removed))
        }
        stock = Endpoint("1.4", _tolerant(classic))
        found = {
            AGENT_TOPIC: [stock, Endpoint(RPC_VERSION, _tolerant(typed), RPC_NAMESPACE)],
            NETWORK_TOPIC: [stock],
        }
        for topic in topics:
            casts = {name: functools.partial(self._hear, topic, read) for name, read in topic.methods.items()}
            found.setdefault(topic.name, []).append(
                Endpoint(topic.version, {**_tolerant(casts), **topic.queries})
            )
        return found

    def _hear(self, topic: Topic, read: Reading, context: Any, message: Message) -> None:
        if isinstance(news := read(message), Cast):
            return self.cast_received(news, _request_id(context), _sent_at(context))
        for resource_id in news:
            self.touched(resource_id, _request_id(context), topic.may_be_early)


class Polling(Part):
    """Polls for one feature's changes that no message tells of, and has their routers fetched."""

    def __init__(self, core: Core, casts: Casts, feature: Feature[Any]) -> None:
        super().__init__(core)
        self._casts, self._feature = casts, feature
        self._resync_interval = core.settings.resync_interval or math.inf
        self._interval = feature.poll_interval or math.inf
        self._timer = Timer(core.loop, self.start)
        self._failures = Retries(core.loop, f"Polling for the {feature.name}")
        self._answered_at = -math.inf
        self._has_warned = False

    def _is_due(self) -> bool:
        is_network_host = agent_modes.takes_scheduled(self._tracker.host.mode)
        if self._core.has_plugin:
            return is_network_host and self._loop.now() - self._answered_at >= self._resync_interval
        return is_network_host or bool(self._tracker.routers)

    def start(self) -> None:
        if not self._is_due():
            return self._timer.start(self._interval)
        began = self._loop.now()
        self._loop.submit(
            functools.partial(self._feature.poll, self._api),
            functools.partial(self._answered, began),
            functools.partial(self._failed, began),
        )

    def _answered(self, began: float, answer: object) -> None:
        self._failures.succeeded()
        self._answered_at = self._loop.now()
        outdated = [
            component.key
            for component in self._tracker.confirmed()
            if (data := component.info.features.get(self._feature.name)) is not None
            and self._feature.is_outdated(component.info.router, data, answer)
            and not self._casts.outranks_answers_for(component)
        ]
        self._queue.put(outdated, FetchRequest(Priority.REPAIR, in_full=True, only_for_news=True))
        pause = self._pause(began)
        if pause > self._interval and not self._core.has_plugin and not self._has_warned:
            self._has_warned = True
            LOG.warning(
                "The server is slow to poll, so a change to the %s can take %d s: run the server plugin",
                self._feature.name,
                pause,
            )

    def _failed(self, began: float, error: Exception) -> None:
        self._failures.failed(error)
        self._pause(began)

    def _pause(self, began: float) -> float:
        """Set the timer for the next poll, and return its seconds."""
        seconds = max(
            self._interval, min(_PAUSE_PER_ANSWER * (self._loop.now() - began), self._resync_interval)
        )
        self._timer.start(seconds)
        return seconds
