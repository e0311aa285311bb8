"""The Neutron server's methods, with the stock and the per-component protocol behind one interface."""

import datetime
from typing import Any, TypeVar

from l3agent.model import objects
from l3agent.model.neighbours import parse_subnet_ports
from l3agent.model.parsing import MAX_ROUTERS, parse, parse_list
from l3agent.model.router import Neighbour, Port, parse_port
from l3agent.model.router_info import Side
from l3agent.model.values import Text, Uuid, Value
from l3agent.rpc.transport import COMPONENTS_NAMESPACE, COMPONENTS_VERSION, Method, Transport, Unsupported

T = TypeVar("T")

_OBJECTS_TOPIC = "q-plugin"


class _Capabilities(Value, frozen=True):
    version: Text


class SyncReply(Value, frozen=True):
    """Routers as the server sent them: each is parsed alone, so that a bad one harms no other."""

    routers: list[Any]
    # From the plugin: it lists a router only if this host has the component that was asked for.
    vouched: bool


def _component_method(name: str) -> Method:
    return Method(name, COMPONENTS_VERSION, namespace=COMPONENTS_NAMESPACE)


class PluginApi:
    def __init__(self, transport: Transport, host: str) -> None:
        self._transport = transport
        self._host = host
        # None until the server has answered.
        self.has_plugin: bool | None = None

    def _call(self, method: Method, timeout: float | None = None, **arguments: Any) -> Any:
        return self._transport.call(method, arguments, timeout)

    def detect_plugin(self) -> bool:
        """A refusal means that there is none. Silence means nothing, and is raised."""
        try:
            reply = self._call(_component_method("get_capabilities"))
        except Unsupported:
            self.has_plugin = False
        else:
            self.has_plugin = parse(reply, _Capabilities, "capabilities").version.startswith("1.")
        return self.has_plugin

    def lists_plugin(self) -> bool:
        """It leaves no traceback in a stock server's log, but misses the plugin of our first release."""
        reply = self._call(Method("get_service_plugin_list", "1.3"))
        return COMPONENTS_NAMESPACE in parse(reply, list[Text], "get_service_plugin_list")

    def _ids(self, method: Method, **arguments: Any) -> list[str]:
        reply = parse_list(self._call(method, host=self._host, **arguments), method.name, MAX_ROUTERS)
        return parse(reply, list[Uuid], method.name)

    def component_ids(self, *, schedule: bool) -> dict[Side, list[str]] | None:
        """None if this call reached a stock worker, as any call can in a mixed pool."""
        try:
            centralized = self._ids(_component_method("get_centralized_router_ids"), auto_schedule=schedule)
            distributed = self._ids(_component_method("get_distributed_router_ids"))
        except Unsupported:
            return None
        return {Side.CENTRALIZED: centralized, Side.DISTRIBUTED: distributed}

    def schedule_and_list(self) -> list[str]:
        """The stock list. It also schedules unhosted routers to this host."""
        return self._ids(Method("get_router_ids", "1.9"))

    def sync_classic(self, ids: list[str] | None, timeout: float | None = None) -> SyncReply:
        """None asks for all. The reply may hold more routers than were asked for."""
        reply = self._call(Method("sync_routers"), timeout, host=self._host, router_ids=ids)
        return SyncReply(parse_list(reply, "sync_routers", MAX_ROUTERS), vouched=False)

    def sync(self, side: Side, ids: list[str], timeout: float | None = None) -> SyncReply:
        if self.has_plugin:
            method = _component_method(f"sync_{side}_routers")
            try:
                reply = self._call(method, timeout, host=self._host, router_ids=ids)
            except Unsupported:
                pass
            else:
                return SyncReply(parse_list(reply, method.name, MAX_ROUTERS), vouched=True)
        return self.sync_classic(ids, timeout)

    def neighbours(self, subnet_id: str) -> tuple[Neighbour, ...]:
        reply = self._call(Method("get_ports_by_subnet", "1.2"), host=self._host, subnet_id=subnet_id)
        return parse_subnet_ports(reply, subnet_id)

    def agent_gateway(self, network_id: str) -> Port | None:
        """The server creates the port if there is none."""
        reply = self._call(Method("get_agent_gateway_port", "1.2"), host=self._host, network_id=network_id)
        return None if reply is None else parse_port(reply, f"agent gateway port on network {network_id}")

    def release_agent_gateways(self) -> None:
        self._call(_component_method("release_agent_gateway_ports"), host=self._host)

    def pull_all(self, name: str, kind: type[T], **filters: Any) -> tuple[T, ...]:
        method = Method("bulk_pull", "1.1", _OBJECTS_TOPIC)
        reply = self._call(method, resource_type=name, version=objects.VERSIONS[name], filter_kwargs=filters)
        return objects.parse_objects(reply, kind)

    def qos_policy(self, policy_id: str) -> objects.QosPolicy | None:
        method = Method("pull", "1.1", _OBJECTS_TOPIC)
        version = objects.VERSIONS["QosPolicy"]
        reply = self._call(method, resource_type="QosPolicy", version=version, resource_id=policy_id)
        return None if reply is None else objects.parse_objects([reply], objects.QosPolicy)[0]

    def report_state(self, state: dict[str, Any], timeout: float | None) -> Any:
        """`new`, `alive` or `revived`; None if the server discarded the report."""
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")
        method = Method("report_state", topic="q-reports-plugin")
        return self._call(method, timeout, agent_state={"agent_state": state}, time=now)

    def report_floating_ips(self, router_id: str, statuses: dict[str, str]) -> None:
        self._call(Method("update_floatingip_statuses", "1.1"), router_id=router_id, fip_statuses=statuses)

    def report_ha_states(self, states: dict[str, str]) -> None:
        """A call, where stock casts: the server's workers could take two casts in either order."""
        self._call(Method("update_ha_routers_states", "1.5"), host=self._host, states=states)

    def rewire_ha_ports(self) -> None:
        """After a reboot, have the L2 agent wire the HA ports again before VRRP starts on them."""
        if self._call(Method("get_host_ha_router_count", "1.11"), host=self._host):
            self._call(Method("update_all_ha_network_port_statuses", "1.10"), host=self._host)
