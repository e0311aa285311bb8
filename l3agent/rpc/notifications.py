"""What the server tells the agent. Every classic message becomes one of the per-component ones."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from l3agent.errors import MalformedInput
from l3agent.model import objects
from l3agent.model.neighbours import ArpUpdate, parse_arp_update
from l3agent.model.parsing import MAX_ROUTERS, parse, parse_list
from l3agent.model.router import parse_router_id
from l3agent.model.router_info import Side
from l3agent.model.values import Uuid, Value
from l3agent.rpc.transport import COMPONENTS_NAMESPACE, COMPONENTS_VERSION

LOG = logging.getLogger(__name__)


class Inbox(Protocol):
    """Each method only takes note, and returns at once."""

    def updated(self, sides: Iterable[Side], router_ids: list[str], request_id: str | None) -> None: ...

    def removed(self, sides: Iterable[Side], router_ids: list[str], request_id: str | None) -> None: ...

    def touched(self, resource_id: str, request_id: str | None) -> None:
        """Something that routers refer to has changed: a network, a floating IP or a QoS policy."""

    def neighbour_changed(self, update: ArpUpdate, present: bool) -> None: ...

    def agent_changed(self) -> None: ...


class _RouterRemoved(Value, frozen=True):
    router_id: Uuid


class _Network(Value, frozen=True):
    id: Uuid


def _handler(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def handle(self: object, context: Any, **arguments: Any) -> None:
        request_id = context.get("request_id") if isinstance(context, dict) else None
        try:
            method(self, request_id if isinstance(request_id, str) else None, **arguments)
        except MalformedInput as error:
            LOG.warning("Ignored a notification %s: %s", method.__name__, error)

    return handle


def _router_ids(raw: object) -> list[str]:
    found = []
    for item in parse_list(raw, "router ids", MAX_ROUTERS):
        try:
            found.append(parse_router_id(item if isinstance(item, dict) else {"id": item}))
        except MalformedInput as error:
            LOG.warning("Ignored one router of a notification: %s", error)
    return found


class Endpoint:
    namespace: str | None = None
    version: str

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox


class ComponentEndpoint(Endpoint):
    namespace, version = COMPONENTS_NAMESPACE, COMPONENTS_VERSION

    @_handler
    def centralized_routers_updated(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.updated([Side.CENTRALIZED], _router_ids(router_ids), request_id)

    @_handler
    def centralized_routers_removed(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.removed([Side.CENTRALIZED], _router_ids(router_ids), request_id)

    @_handler
    def distributed_routers_updated(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.updated([Side.DISTRIBUTED], _router_ids(router_ids), request_id)

    @_handler
    def distributed_routers_removed(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.removed([Side.DISTRIBUTED], _router_ids(router_ids), request_id)


class ClassicEndpoint(Endpoint):
    """A classic message does not say which component it means, so it stands for both."""

    version = "1.4"

    @_handler
    def routers_updated(self, request_id: str | None, routers: object) -> None:
        self._inbox.updated(Side, _router_ids(routers or []), request_id)

    @_handler
    def router_added_to_agent(self, request_id: str | None, payload: object) -> None:
        self._inbox.updated(Side, _router_ids(payload), request_id)

    @_handler
    def router_removed_from_agent(self, request_id: str | None, payload: object) -> None:
        self._inbox.removed(Side, [parse(payload, _RouterRemoved, "payload").router_id], request_id)

    @_handler
    def router_deleted(self, request_id: str | None, router_id: object) -> None:
        self._inbox.removed(Side, _router_ids([router_id]), request_id)

    @_handler
    def agent_updated(self, request_id: str | None, payload: object) -> None:
        self._inbox.agent_changed()

    @_handler
    def add_arp_entry(self, request_id: str | None, payload: object) -> None:
        self._inbox.neighbour_changed(parse_arp_update(payload), present=True)

    @_handler
    def del_arp_entry(self, request_id: str | None, payload: object) -> None:
        self._inbox.neighbour_changed(parse_arp_update(payload), present=False)

    @_handler
    def fipnamespace_delete_on_ext_net(self, request_id: str | None, ext_net_id: object) -> None:
        self._inbox.touched(parse({"id": ext_net_id}, _Network, "ext_net_id").id, request_id)

    @_handler
    def network_update(self, request_id: str | None, network: object = None, **_: object) -> None:
        self._inbox.touched(parse(network, _Network, "network").id, request_id)


class PushEndpoint(Endpoint):
    """A push only says whom to fetch, so its order and its loss do not matter."""

    version = "1.1"

    @_handler
    def push(self, request_id: str | None, resource_list: object, event_type: object) -> None:
        for pushed in objects.parse_objects(resource_list, objects.Pushed):
            self._inbox.touched(pushed.router_id or pushed.floatingip_id or pushed.id, request_id)
