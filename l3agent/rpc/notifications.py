"""What the server tells the agent. Every classic message becomes one of the per-component ones."""

import contextlib
import datetime
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from l3agent.errors import MalformedInput
from l3agent.model.component_protocol import RPC_NAMESPACE, RPC_VERSION
from l3agent.model.components import QUERIED_TYPES, ComponentType
from l3agent.model.neighbours import ArpUpdate, parse_arp_update
from l3agent.model.parsing import MAX_ROUTERS, parse, parse_list
from l3agent.model.router import parse_router_id
from l3agent.model.values import Uuid, Value
from l3agent.rpc.topics import Announcement, Reading, Topic

LOG = logging.getLogger(__name__)


# neutron-lib has these too, in a module that imports all of its API definitions: a third of our start.
AGENT_TOPIC, _NETWORK_TOPIC = "l3_agent", "q-agent-notifier-network-update"


class Inbox(Protocol):
    """Each method only takes note, and returns at once."""

    def updated(
        self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None
    ) -> None: ...

    def removed(
        self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None
    ) -> None: ...

    def touched(self, resource_id: str, request_id: str | None, may_be_early: bool = False) -> None:
        """Something that routers refer to has changed, such as a network."""

    def announced(
        self, announcement: Announcement, request_id: str | None, sent_at: float | None
    ) -> None: ...

    def neighbour_changed(self, update: ArpUpdate, present: bool) -> None: ...

    def agent_changed(self) -> None: ...


class _RouterRemoved(Value, frozen=True):
    router_id: Uuid


class _Network(Value, frozen=True):
    id: Uuid


def _request_id(context: Any) -> str | None:
    request_id = context.get("request_id") if isinstance(context, dict) else None
    return request_id if isinstance(request_id, str) else None


def _sent_at(context: Any) -> float | None:
    """When the request that caused a message began, by the server's clock. Neutron writes it in UTC."""
    try:
        return datetime.datetime.fromisoformat(context["timestamp"]).replace(tzinfo=datetime.UTC).timestamp()
    except (LookupError, TypeError, ValueError):
        return None


@contextlib.contextmanager
def _ignoring_malformed(method: str) -> Iterator[None]:
    try:
        yield
    except MalformedInput as error:
        LOG.warning("Ignored a notification %s: %s", method, error)


def _handler(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def handle(self: object, context: Any, **arguments: Any) -> None:
        with _ignoring_malformed(method.__name__):
            method(self, _request_id(context), **arguments)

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


class _InboxEndpoint(Endpoint):
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox


class ComponentEndpoint(_InboxEndpoint):
    namespace, version = RPC_NAMESPACE, RPC_VERSION

    @_handler
    def centralized_routers_updated(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.updated([ComponentType.CENTRALIZED], _router_ids(router_ids), request_id)

    @_handler
    def centralized_routers_removed(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.removed([ComponentType.CENTRALIZED], _router_ids(router_ids), request_id)

    @_handler
    def distributed_routers_updated(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.updated([ComponentType.DISTRIBUTED], _router_ids(router_ids), request_id)

    @_handler
    def distributed_routers_removed(self, request_id: str | None, router_ids: object) -> None:
        self._inbox.removed([ComponentType.DISTRIBUTED], _router_ids(router_ids), request_id)


class ClassicEndpoint(_InboxEndpoint):
    """A classic message does not say which component it means, so it stands for both."""

    version = "1.4"

    @_handler
    def routers_updated(self, request_id: str | None, routers: object) -> None:
        self._inbox.updated(QUERIED_TYPES, _router_ids(routers or []), request_id)

    @_handler
    def router_added_to_agent(self, request_id: str | None, payload: object) -> None:
        self._inbox.updated(QUERIED_TYPES, _router_ids(payload), request_id)

    @_handler
    def router_removed_from_agent(self, request_id: str | None, payload: object) -> None:
        self._inbox.removed(QUERIED_TYPES, [parse(payload, _RouterRemoved, "payload").router_id], request_id)

    @_handler
    def router_deleted(self, request_id: str | None, router_id: object) -> None:
        self._inbox.removed(QUERIED_TYPES, _router_ids([router_id]), request_id)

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


class TopicEndpoint(_InboxEndpoint):
    """For one of a feature's topics."""

    def __init__(self, inbox: Inbox, topic: Topic) -> None:
        super().__init__(inbox)
        self.version, self._may_be_early = topic.version, topic.may_be_early
        for name, read in topic.methods.items():
            setattr(self, name, functools.partial(self._hear, name, read))
        for name, answer in topic.queries.items():
            setattr(self, name, functools.partial(self._answer, answer))

    @staticmethod
    def _answer(answer: Callable[[dict[str, Any]], object], context: Any, /, **arguments: Any) -> object:
        return answer(arguments)

    def _hear(self, name: str, read: Reading, context: Any, /, **arguments: Any) -> None:
        with _ignoring_malformed(name):
            if isinstance(news := read(arguments), Announcement):
                return self._inbox.announced(news, _request_id(context), _sent_at(context))
            for resource_id in news:
                self._inbox.touched(resource_id, _request_id(context), self._may_be_early)


def endpoints(inbox: Inbox, topics: Iterable[Topic]) -> dict[str, list[Endpoint]]:
    """By the name of their topic."""
    found: dict[str, list[Endpoint]] = {
        AGENT_TOPIC: [ClassicEndpoint(inbox), ComponentEndpoint(inbox)],
        _NETWORK_TOPIC: [ClassicEndpoint(inbox)],
    }
    for topic in topics:
        found.setdefault(topic.name, []).append(TopicEndpoint(inbox, topic))
    return found
