"""The RPC methods of the server, stock and per-component, and of other agents, with parsed replies."""

import datetime
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from neutron_lib import constants

from l3agent.errors import L3AgentError, ServerUnreachable
from l3agent.model.component_protocol import RPC_NAMESPACE, RPC_VERSION
from l3agent.model.components import ComponentType
from l3agent.model.parsing import (
    MAX_NEIGHBOURS,
    MAX_ROUTERS,
    VersionedObject,
    parse,
    parse_list,
    parse_objects,
    plain,
)
from l3agent.model.router import CloudPort, Neighbour, Port, parse_subnet_ports
from l3agent.model.values import IP, Label, Text, Uuid, Value
from l3agent.rpc.transport import Method, Transport, UnknownHost, Unsupported
from l3agent.state.handover import Fitness, Peer, Rejection

V = TypeVar("V", bound=VersionedObject)
_OBJECTS_TOPIC = "q-plugin"
T = TypeVar("T")
# By topic, the error of a call that got no answer.
SilentTopics = Mapping[str, ServerUnreachable]
# A topic of its own, because a handover would hold up the notifications.
HA_TOPIC, HA_VERSION = "l3agent_ha", "1.0"
# It adds the commands of `AgentApi.ask`.
COMMANDS_VERSION = "1.1"
# The commands that only read and probe. Agents of every mode listen on it.
DIAGNOSIS_TOPIC = "l3agent_diagnosis"
_LISTING_SECONDS, _HANDOVER_SECONDS = 10, 60


class SyncReply(Value, frozen=True):
    """Routers as the server sent them: each is parsed alone, so that a bad one harms no other."""

    routers: list[Any]
    # The plugin lists a router only if this host has the component that was asked for.
    from_plugin: bool


def _component_method(name: str) -> Method:
    return Method(name, RPC_VERSION, namespace=RPC_NAMESPACE)


class PluginApi:
    """The server's methods. It holds no state, so any thread may call it."""

    def __init__(self, transport: Transport, host: str) -> None:
        self.transport, self.host = transport, host

    def call(self, method: Method, timeout: float | None = None, /, **arguments: Any) -> Any:
        """Call any method, and return its reply as it came."""
        return self.transport.call(method, arguments, timeout)

    def has_plugin(self) -> bool:
        """Whether the server runs our plugin. Asking so leaves no traceback in a stock log."""
        return RPC_NAMESPACE in self.service_plugins()

    def service_plugins(self) -> list[str]:
        reply = self.call(Method("get_service_plugin_list", "1.3"))
        return parse(reply, list[Text], "get_service_plugin_list")

    def _ids(self, method: Method, **arguments: Any) -> list[str]:
        reply = parse_list(self.call(method, host=self.host, **arguments), method.name, MAX_ROUTERS)
        return parse(reply, list[Uuid], method.name)

    def component_ids(self, *, schedule: bool) -> dict[ComponentType, list[str]] | None:
        """The ids of this host's components. None if a stock worker of a mixed pool answered."""
        try:
            centralized = self._ids(_component_method("get_centralized_router_ids"), auto_schedule=schedule)
            distributed = self._ids(_component_method("get_distributed_router_ids"))
        except Unsupported:
            return None
        return {ComponentType.CENTRALIZED: centralized, ComponentType.DISTRIBUTED: distributed}

    def schedule_and_list(self) -> list[str]:
        """The stock list. It also schedules unhosted routers to this host."""
        return self._ids(Method("get_router_ids", "1.9"))

    def sync_classic(self, ids: list[str] | None, timeout: float | None = None) -> SyncReply:
        """Describe routers, or with None all. The reply may hold more than were asked for."""
        reply = self.call(Method("sync_routers"), timeout, host=self.host, router_ids=ids)
        return SyncReply(parse_list(reply, "sync_routers", MAX_ROUTERS), from_plugin=False)

    def routers_for_preflight(self) -> list[Any]:
        """All of the host's routers. A new host, whose agent has never run, has none."""
        try:
            return self.sync_classic(None).routers
        except UnknownHost:
            return []

    def sync_components(
        self, queried: ComponentType, ids: list[str], timeout: float | None = None
    ) -> SyncReply:
        """If a stock worker refuses the plugin's query, the classic one is made."""
        method = _component_method(f"sync_{queried}_routers")
        try:
            reply = self.call(method, timeout, host=self.host, router_ids=ids)
        except Unsupported:
            return self.sync_classic(ids, timeout)
        return SyncReply(parse_list(reply, method.name, MAX_ROUTERS), from_plugin=True)

    def neighbours(self, subnet_id: str) -> tuple[Neighbour, ...]:
        reply = self.call(Method("get_ports_by_subnet", "1.2"), host=self.host, subnet_id=subnet_id)
        return parse_subnet_ports(reply, subnet_id)

    def ports(self, **filters: Any) -> list[CloudPort]:
        """The metadata agent's call. It takes the filters of the REST API."""
        reply = self.call(Method("get_ports", topic=_OBJECTS_TOPIC), filters=filters)
        return parse(parse_list(reply, "get_ports", MAX_NEIGHBOURS), list[CloudPort], "ports")

    def agent_gateway(self, network_id: str) -> Port | None:
        """The server creates the port if there is none."""
        reply = self.call(Method("get_agent_gateway_port", "1.2"), host=self.host, network_id=network_id)
        return None if reply is None else parse(reply, Port, f"agent gateway port on network {network_id}")

    def delete_agent_gateway(self, network_id: str) -> None:
        self.call(Method("delete_agent_gateway_port", "1.7"), host=self.host, network_id=network_id)

    def release_agent_gateways(self) -> None:
        """The plugin deletes those that no router needs."""
        self.call(_component_method("release_agent_gateway_ports"), host=self.host)

    def pull_all(self, kind: type[V], **filters: Any) -> tuple[V, ...]:
        method, version = Method("bulk_pull", "1.1", _OBJECTS_TOPIC), kind.resource_version
        reply = self.call(method, resource_type=kind.resource_type, version=version, filter_kwargs=filters)
        return parse_objects(reply, kind)

    def pull(self, kind: type[V], resource_id: str) -> V | None:
        method, version = Method("pull", "1.1", _OBJECTS_TOPIC), kind.resource_version
        reply = self.call(method, resource_type=kind.resource_type, version=version, resource_id=resource_id)
        return None if reply is None else parse_objects([reply], kind)[0]

    def report_state(self, state: dict[str, Any]) -> Any:
        """`new`, `alive` or `revived`; None if the server discarded the report."""
        now = datetime.datetime.now(datetime.UTC).strftime(constants.ISO8601_TIME_FORMAT)
        method = Method("report_state", topic="q-reports-plugin")
        return self.call(method, agent_state={"agent_state": state}, time=now)

    def report_floating_ips(self, router_id: str, statuses: dict[str, str]) -> None:
        self.call(Method("update_floatingip_statuses", "1.1"), router_id=router_id, fip_statuses=statuses)

    def report_ha_states(self, states: dict[str, str]) -> None:
        """A call, where stock casts: the server's workers could take two casts in either order."""
        self.call(Method("update_ha_routers_states", "1.5"), host=self.host, states=states)

    def rewire_ha_ports(self) -> None:
        """After a reboot, have the L2 agent wire the HA ports again before VRRP starts on them."""
        if self.call(Method("get_host_ha_router_count", "1.11"), host=self.host):
            self.call(Method("update_all_ha_network_port_statuses", "1.10"), host=self.host)


class BatchCalls:
    """The calls that follow one batch's `sync_routers`. What several of its routers need is asked for once.

    It is also the transport of its `api`, which calls no topic again that has been silent once.
    """

    def __init__(self, api: PluginApi, router_ids: list[str], silent: SilentTopics | None = None) -> None:
        self.api, self.router_ids = PluginApi(self, api.host), router_ids
        self._transport = api.transport
        self._answers: dict[Hashable, Any] = {}
        self._silent = dict(silent or {})
        # For each topic that was called: why it gave no answer, or None if it gave one.
        self.topics: dict[str, ServerUnreachable | None] = {}
        # The topics that were needed, whether or not they were called.
        self.needed: set[str] = set()

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        # One agent's silence says nothing of the others on its topic.
        if method.is_for_agents:
            return self._transport.call(method, arguments, timeout)
        self.needed.add(method.topic)
        if error := self._silent.get(method.topic):
            raise type(error)(str(error))
        self.topics[method.topic] = None
        try:
            return self._transport.call(method, arguments, timeout)
        except ServerUnreachable as error:
            self.topics[method.topic] = self._silent[method.topic] = error
            raise

    def once(self, key: Hashable, ask: Callable[[], T]) -> T:
        """The answer, or the error, of the batch's first `ask` with this key."""
        if key not in self._answers:
            try:
                self._answers[key] = ask()
            except L3AgentError as error:
                self._answers[key] = error
        if isinstance(self._answers[key], L3AgentError):
            raise self._answers[key]
        answer: T = self._answers[key]
        return answer

    def pull_all(self, kind: type[V], **filters: list[str]) -> tuple[V, ...]:
        return self.once((kind, str(filters)), lambda: self.api.pull_all(kind, **filters))

    def pull(self, kind: type[V], resource_id: str) -> V | None:
        return self.once((kind, resource_id), lambda: self.api.pull(kind, resource_id))


class HaMemberInfo(Value, frozen=True):
    router_id: Uuid
    name: Label | None
    # As in `l3agent status`.
    ha_state: Text
    port: Peer
    fitness: Fitness = Fitness()
    host_is_drained: bool = False


class Reached(Value, frozen=True):
    """Who has answered a router."""

    # By ARP or NDP.
    gateways: list[IP]
    guests: list[IP]
    pinged_guests: list[IP]


class AgentApi:
    def __init__(self, transport: Transport, host: str, topic: str = HA_TOPIC) -> None:
        self._transport, self._host, self._topic = transport, host, topic

    def _call(self, name: str, timeout: float, **arguments: object) -> object:
        return self._transport.call(
            Method(name, HA_VERSION, HA_TOPIC, server=self._host), plain(arguments), timeout
        )

    def ask(self, command: str, timeout: float = _LISTING_SECONDS, **arguments: object) -> Any:
        """Give the agent a command, as its control socket would take it."""
        method = Method(command, COMMANDS_VERSION, self._topic, server=self._host)
        try:
            reply = self._transport.call(method, plain(arguments), timeout)
        except Unsupported:
            raise L3AgentError(f"the l3agent on {self._host} is older than this command") from None
        except ServerUnreachable as error:
            remedy = (
                "name a network host as `openstack network agent list` does, and see that l3agent runs there"
            )
            raise type(error)(f"no l3agent answers on {self._host} ({error})", remedy) from None
        reply = parse(reply, dict[str, Any], f"the answer of {self._host}")
        if "result" not in reply:
            raise L3AgentError(f"{self._host}: {reply.get('error')}")
        return reply["result"]

    def members(self) -> list[HaMemberInfo]:
        reply = self._call("list_members", _LISTING_SECONDS)
        return parse(reply, list[HaMemberInfo], f"the HA routers of {self._host}")

    def hand_over(self, successors: dict[str, Peer]) -> dict[str, Rejection]:
        """Have the agent move routers. Returns the rejections. Both are by router id."""
        reply = self._call("hand_over", _HANDOVER_SECONDS, successors=successors)
        return parse(reply, dict[str, Rejection], f"the answer of {self._host}")
