"""Turns the server's notifications into fetches. A classic one stands for both components of its routers."""

import datetime
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, cast

from l3agent.agent.core.announcements import Announcements
from l3agent.agent.core.fetch_queue import FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.rechecks import AFTER_PUSH, AFTER_ROUTER_UPDATE, Rechecks
from l3agent.agent.core.sync import Sync
from l3agent.agent.core.tracker import Tracker
from l3agent.errors import MalformedInput
from l3agent.loop import Loop
from l3agent.model.component_protocol import RPC_NAMESPACE, RPC_VERSION
from l3agent.model.components import QUERIED_TYPES, ComponentKey, ComponentType
from l3agent.model.neighbours import ArpUpdate
from l3agent.model.parsing import MAX_ROUTERS, parse_list
from l3agent.model.router import parse_router_id
from l3agent.model.values import Uuid
from l3agent.rpc.notifications import AGENT_TOPIC, NETWORK_TOPIC, Endpoint, Message
from l3agent.rpc.topics import Announcement, Reading, Topic

P = ParamSpec("P")
LOG = logging.getLogger(__name__)
_Handler = Callable[[Any, Message], object]


def _posted(
    method: Callable[Concatenate["NotificationInbox", P], None],
) -> Callable[Concatenate["NotificationInbox", P], None]:
    @functools.wraps(method)
    def post(self: "NotificationInbox", /, *arguments: P.args, **keywords: P.kwargs) -> None:
        self.loop.post(lambda: method(self, *arguments, **keywords))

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


class NotificationInbox:
    """The listener's thread parses each message, and calls a method that then runs on the loop."""

    def __init__(
        self,
        loop: Loop,
        tracker: Tracker,
        queue: FetchQueue,
        sync: Sync,
        rechecks: Rechecks,
        announcements: Announcements,
    ) -> None:
        self._rechecks, self._announcements = rechecks, announcements
        self.loop, self._tracker, self._queue, self._sync = loop, tracker, queue, sync

    def _keys(self, types: Sequence[ComponentType], router_ids: list[str]) -> list[ComponentKey]:
        if len(types) == 1:
            self._sync.protocol_sign(has_plugin=True)
        return [ComponentKey(router_id, queried) for router_id in router_ids for queried in types]

    @_posted
    def updated(self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None) -> None:
        keys = self._keys(types, router_ids)
        self._queue.put(keys, FetchRequest(Priority.NOTIFIED, request_id=request_id))
        # The plugin's messages name one component, and follow the commit.
        if len(types) > 1:
            self._rechecks.expect_change(keys, AFTER_ROUTER_UPDATE, deep=False)

    @_posted
    def removed(self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None) -> None:
        """A hint: the server is asked before anything is deleted. Most do not concern this host."""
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
            self._rechecks.expect_change(self._tracker.referring_to(resource_id), AFTER_PUSH, deep=True)
        else:
            self._announcements.committed(resource_id)

    @_posted
    def announced(self, announcement: Announcement, request_id: str | None, sent_at: float | None) -> None:
        if self._announcements.is_recent(sent_at):
            return self._announcements.hear(announcement, request_id)
        for resource_id in announcement.concerns:
            self.touched(resource_id, request_id, may_be_early=True)

    @_posted
    def neighbour_changed(self, update: ArpUpdate, present: bool) -> None:
        for fetch in self._queue.in_flight:
            if ComponentKey(update.router_id, ComponentType.DISTRIBUTED) in fetch.requests:
                fetch.arp_updates.append((update, present))
        self._tracker.change_neighbour(update, present)

    @_posted
    def agent_changed(self) -> None:
        self._sync.request_full()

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
        if isinstance(news := read(message), Announcement):
            return self.announced(news, _request_id(context), _sent_at(context))
        for resource_id in news:
            self.touched(resource_id, _request_id(context), topic.may_be_early)
