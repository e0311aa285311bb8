"""NDP proxy: chosen IPv6 addresses behind a router can be reached from its external network."""

from collections.abc import Iterable
from typing import ClassVar

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.features.feature import Feature
from l3agent.model.components import ComponentType
from l3agent.model.parsing import AgentObject, PortObject, VersionedObject
from l3agent.model.router import Port, Router
from l3agent.model.values import IP, Cidr, Text, Value, merged
from l3agent.routers import interfaces
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls
from l3agent.rpc.transport import pushes_of
from l3agent.state.feature_table import FilterChain, NamedSet, TablePart
from l3agent.state.namespace import FipLink, Namespace
from l3agent.state.nat import GATEWAY_DEVICES
from l3agent.state.network import Hop, ProxiedAddress, Route, device_name


class NdpProxy(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "NDPProxy"
    resource_version: ClassVar[str] = "1.0"

    id: Text
    router_id: Text
    port_id: Text
    ip_address: IP

    def __post_init__(self) -> None:
        if self.ip_address.version != 6:
            raise ValueError(f"ip_address {self.ip_address} is not an IPv6 address")


class PublishedAddress(Value, frozen=True):
    """An NDP proxy. For a DVR router, with the host of its port."""

    ip_address: IP
    host: str | None
    host_has_external: bool


PublishedAddresses = tuple[PublishedAddress, ...]


def _with_proxy_ndp(wanted: Namespace, devices: Iterable[str], value: int | None) -> Namespace:
    """Set `proxy_ndp` on the devices. With None it is left as it is."""
    names = {f"net/ipv6/conf/{device}/proxy_ndp" for device in ("all", *devices)}
    sysctls = ((name, value if name in names else old) for name, old in wanted.sysctls)
    return replace(wanted, sysctls=tuple((name, new) for name, new in sysctls if new is not None))


def _proxied(device: str, addresses: list[IP] | None) -> tuple[ProxiedAddress, ...] | None:
    return None if addresses is None else tuple(ProxiedAddress(device, ip) for ip in sorted(set(addresses)))


def _subnets_in_scope(inner: Iterable[Port], gateway: Port) -> tuple[Cidr, ...]:
    in_scope = (port for port in inner if port.scope(6) == gateway.scope(6))
    return merged(address for port in in_scope for address in port.addresses if address.version == 6)


def table_part(subnets: Iterable[Cidr], published: Iterable[IP]) -> TablePart:
    """From outside, only the published addresses of these subnets can be reached."""
    rule = f"iifname {GATEWAY_DEVICES} ip6 daddr @ndp_subnets ip6 daddr != @ndp_published drop"
    networks = tuple((subnet.network.removesuffix("/128"), "") for subnet in subnets)
    return TablePart(
        "filter of the NDP proxies",
        (FilterChain("drop_unpublished", (rule,), "forward", -15),),
        (
            NamedSet("ndp_subnets", "ipv6_addr", networks, interval=True),
            NamedSet("ndp_published", "ipv6_addr", tuple((str(address), "") for address in published)),
        ),
    )


class NdpProxyFeature(Feature[PublishedAddresses]):
    name = "ndp_proxy"
    extensions = ("ndp_proxy",)
    topics = (pushes_of(NdpProxy),)
    saved_as = PublishedAddresses

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: PublishedAddresses | None
    ) -> PublishedAddresses:
        proxies = calls.pull_all(NdpProxy, router_id=[router.id]) if router.enable_ndp_proxy else ()
        hosts: dict[str, str | None] = {}
        external: set[str | None] = set()
        if proxies and router.distributed:
            ports = calls.pull_all(PortObject, id=sorted({proxy.port_id for proxy in proxies}))
            hosts = {port.id: port.host for port in ports}
            if names := sorted(filter(None, set(hosts.values()))):
                agents = calls.pull_all(AgentObject, host=names, agent_type=[constants.AGENT_TYPE_L3])
                external = {agent.host for agent in agents if agent.has_fip_namespaces}
        return tuple(
            PublishedAddress(proxy.ip_address, hosts.get(proxy.port_id), hosts.get(proxy.port_id) in external)
            for proxy in proxies
        )

    def size(self, data: PublishedAddresses) -> int:
        return len(data)

    def extend(
        self, wanted: Namespace, component: RouterComponent, data: PublishedAddresses | None
    ) -> Namespace:
        router, agent_gateway = component.info.router, component.info.agent_gateway
        if not router.enable_ndp_proxy or not router.gw_port:
            return wanted
        if wanted.fip_link and agent_gateway:
            here = None if data is None else [p.ip_address for p in data if p.host == self.host.name]
            return replace(wanted, fip_link=self._on_fip_link(wanted.fip_link, agent_gateway, here))
        if not wanted.nat.gateway:
            return wanted
        here = None if data is None else sorted(p.ip_address for p in data if not p.host_has_external)
        inner = router.snat_interfaces if router.distributed else router.interfaces
        part = table_part(_subnets_in_scope(inner, router.gw_port), here or ())
        wanted = wanted.with_table(self.name, [part], provisional=here is None)
        if not interfaces.carries_ipv6(router.gw_port):
            return wanted
        device = device_name("qg", router.gw_port.id)
        wanted = _with_proxy_ndp(wanted, [device], None if here is None else int(bool(here)))
        return replace(wanted, layout=replace(wanted.layout, ndp_proxies=_proxied(device, here)))

    def _on_fip_link(self, link: FipLink, agent_gateway: Port, addresses: list[IP] | None) -> FipLink:
        proxies = _proxied(device_name("fg", agent_gateway.id), addresses)
        inbound = (Route(proxy.ip.with_length(), (Hop(link.peer, to_peer=True),)) for proxy in proxies or ())
        routes = interfaces.merge_routes({}, link.layout.routes, inbound)
        return replace(link, layout=replace(link.layout, routes=routes, ndp_proxies=proxies))

    def extend_fip_namespace(self, wanted: Namespace) -> Namespace:
        return _with_proxy_ndp(wanted, (port.device for port in wanted.ports), 1)
