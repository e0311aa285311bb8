"""The namespace that has a router's gateway port: that of a legacy router, or the `snat-` of DVR."""

from collections.abc import Sequence

from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import FloatingIP, Port, Router
from l3agent.model.router_info import RouterInfo
from l3agent.routers import ha, interfaces, nat
from l3agent.state.namespace import Namespace
from l3agent.state.network import Address, Layout


def associated_floating_ips(router: Router) -> list[FloatingIP]:
    """The floating IPs that lead somewhere. Without a gateway there are none."""
    floating_ips = [ip for ip in router.floating_ips if ip.fixed_ip_address and router.gw_port]
    return sorted(floating_ips, key=lambda ip: ip.floating_ip_address)


def namespace(
    info: RouterInfo,
    host: HostSettings,
    *,
    name: NamespaceId,
    component: ComponentType,
    inner: dict[str, Port],
    floating_ips: Sequence[FloatingIP],
    extra_sysctls: dict[str, int],
) -> Namespace:
    router, gateway = info.router, info.router.gw_port
    serves_guests = component is ComponentType.LEGACY
    outer = interfaces.devices("qg", [gateway])
    external = next(iter(outer), None)
    ports = inner | outer
    addresses, sysctls = interfaces.addresses(ports), interfaces.sysctls(ports) | extra_sysctls
    on_link, defaults, next_hops = [], [], []
    learns_default = False
    if gateway and external:
        addresses += [Address(external, ip.floating_ip_address.with_length()) for ip in floating_ips]
        on_link = interfaces.on_link_routes(external, gateway, host)
        defaults = interfaces.default_routes(external, gateway, host)
        gateways = interfaces.gateways(gateway, host)
        next_hops = [Address(external, ip.with_length()) for ip in gateways.values()]
        if interfaces.carries_ipv6(gateway):
            learns_default = 6 not in gateways
            sysctls[f"net/ipv6/conf/{external}/accept_ra"] = 2 if learns_default else 0
            # An address that Neutron did not hand out would let a standby speak.
            sysctls[f"net/ipv6/conf/{external}/autoconf"] = 0
            sysctls[f"net/ipv6/conf/{external}/proxy_ndp"] = 0
    sysctls["net/ipv6/conf/all/proxy_ndp"] = 0
    routes = interfaces.merge_routes(
        ports, on_link, defaults, interfaces.extra_routes(router.routes, ports, on_link)
    )
    plain = Namespace(
        name=name,
        component=component,
        ports=interfaces.plugs(ports),
        sysctls=tuple(sysctls.items()),
        layout=Layout(tuple(dict.fromkeys(addresses)), routes),
        nat=nat.for_gateway(
            info,
            host,
            inner=inner,
            external=external,
            floating_ips=floating_ips,
            metadata=serves_guests,
            ha=router.ha,
            learns_default=learns_default,
        ),
    )
    return ha.with_vrrp(plain, router, next_hops) if router.ha else plain
