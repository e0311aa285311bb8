"""The further calls that turn a router of a reply into all that its component needs."""

import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from l3agent.errors import L3AgentError, ServerError, ServerUnreachable
from l3agent.model import objects
from l3agent.model.router import Neighbour, Port, Router
from l3agent.model.router_info import ComponentType, HostSettings, PublishedAddress, RouterInfo
from l3agent.routers.distributed import external_network
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import NotSaved

T = TypeVar("T")


class AgentGateways:
    """Asking creates the port, so the fetches in flight share one request for each network."""

    def __init__(self, server: PluginApi) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[float, Port]] = {}

    def get(self, network_id: str, not_before: float) -> Port:
        with self._lock:
            answered, port = self._latest.get(network_id, (0, None))
            if port is None or answered < not_before:
                port = self._server.agent_gateway(network_id)
                if port is None or port.network_id != network_id:
                    raise ServerError(f"the server gave no agent gateway port on network {network_id}")
                self._latest[network_id] = time.monotonic(), port
            return port


def policy_ids(router: Router, host: HostSettings) -> list[str]:
    ids = set()
    if "fip_qos" in host.extensions:
        ids |= {ip.qos_policy_id for ip in (*router.floating_ips, *router.forwarding_ips)}
    if "gateway_ip_qos" in host.extensions and router.external_gateway_info:
        ids.add(router.external_gateway_info.qos_policy_id)
    return sorted(filter(None, ids))


class Details:
    """For one batch: what several of its routers need is asked for once."""

    def __init__(
        self, server: PluginApi, host: HostSettings, gateways: AgentGateways, router_ids: list[str]
    ) -> None:
        self._server, self._host, self._gateways, self._router_ids = server, host, gateways, router_ids
        self._began = time.monotonic()
        self._answers: dict[Hashable, Any] = {}
        self._away: ServerUnreachable | None = None

    def _once(self, key: Hashable, ask: Callable[[], T]) -> T:
        if key not in self._answers:
            try:
                # One timeout is enough to learn that the server has gone.
                self._answers[key] = self._away or ask()
            except L3AgentError as error:
                self._answers[key] = error
                self._away = error if isinstance(error, ServerUnreachable) else None
        if isinstance(self._answers[key], L3AgentError):
            raise self._answers[key]
        answer: T = self._answers[key]
        return answer

    def gather(
        self, router: Router, kind: ComponentType, before: RouterInfo | None, deep: bool
    ) -> tuple[RouterInfo, list[L3AgentError]]:
        """A call that fails leaves its part as it was, or unknown, and the rest goes ahead."""
        troubles: list[L3AgentError] = []

        def attempt(ask: Callable[[], T], otherwise: T | None) -> T | None:
            try:
                return ask()
            except L3AgentError as error:
                troubles.append(error)
                return otherwise

        def part(name: str, needed: object, ask: Callable[[Router], tuple[Any, ...]]) -> Any:
            return attempt(lambda: ask(router), getattr(before, name, None)) if needed else ()

        extensions, distributed = self._host.extensions, kind is ComponentType.DISTRIBUTED
        agent_gateway, neighbours = None, {}
        if distributed:
            if network := external_network(router, self._host):
                agent_gateway = router.agent_gateway or attempt(lambda: self.agent_gateway(network), None)
            for subnet in {s for port in router.interfaces for s, _ in port.addresses_by_subnet()}:
                known = before.neighbours.get(subnet) if before else None
                if router.neighbours is not None:
                    known = router.neighbours.get(subnet, ())
                elif deep or known is None:
                    known = attempt(functools.partial(self._neighbours, subnet), known)
                if known is not None:
                    neighbours[subnet] = known
        has_helpers = "conntrack_helper" in extensions and not distributed
        helpers = before.conntrack_helpers if before and not deep else None
        facts = RouterInfo(
            router,
            agent_gateway,
            neighbours,
            part(
                "port_forwardings",
                "port_forwarding" in extensions and router.forwarding_ips and not distributed,
                self._forwardings,
            ),
            part("qos_policies", policy_ids(router, self._host), self._policies),
            part("conntrack_helpers", has_helpers, self._helpers) if helpers is None else helpers,
            part("ndp_proxies", "ndp_proxy" in extensions and router.enable_ndp_proxy, self._proxies),
        )
        return facts, troubles

    def agent_gateway(self, network_id: str) -> Port:
        return self._once(("gateway", network_id), lambda: self._gateways.get(network_id, self._began))

    def _neighbours(self, subnet_id: str) -> tuple[Neighbour, ...]:
        return self._once(("neighbours", subnet_id), lambda: self._server.neighbours(subnet_id))

    def _pull(self, name: str, kind: type[T], **filters: list[str]) -> tuple[T, ...]:
        return self._once((name, str(filters)), lambda: self._server.pull_all(name, kind, **filters))

    def _forwardings(self, router: Router) -> tuple[objects.PortForwarding, ...]:
        ids = [ip.id for ip in router.forwarding_ips]
        return self._pull("PortForwarding", objects.PortForwarding, floatingip_id=ids)

    def _policies(self, router: Router) -> tuple[objects.QosPolicy, ...]:
        policies = (
            self._once(("policy", policy_id), functools.partial(self._server.qos_policy, policy_id))
            for policy_id in policy_ids(router, self._host)
        )
        return tuple(filter(None, policies))

    def _helpers(self, router: Router) -> tuple[objects.ConntrackHelper, ...]:
        try:
            found = self._pull("ConntrackHelper", objects.ConntrackHelper, router_id=self._router_ids)
        except (NotSaved, ServerUnreachable):
            raise
        except L3AgentError:
            # Another router's object may be the bad one.
            found = self._pull("ConntrackHelper", objects.ConntrackHelper, router_id=[router.id])
        return tuple(helper for helper in found if helper.router_id == router.id)

    def _proxies(self, router: Router) -> tuple[PublishedAddress, ...]:
        proxies = self._pull("NDPProxy", objects.NdpProxy, router_id=[router.id])
        hosts: dict[str, str | None] = {}
        external: set[str | None] = set()
        if proxies and router.distributed:
            ports = self._pull("Port", objects.BoundPort, id=sorted({proxy.port_id for proxy in proxies}))
            hosts = {port.id: port.host for port in ports}
            if names := sorted(filter(None, set(hosts.values()))):
                agents = self._pull("Agent", objects.AgentObject, host=names, agent_type=["L3 agent"])
                external = {agent.host for agent in agents if agent.mode in ("dvr", "dvr_snat")}
        return tuple(
            PublishedAddress(proxy.ip_address, hosts.get(proxy.port_id), hosts.get(proxy.port_id) in external)
            for proxy in proxies
        )
