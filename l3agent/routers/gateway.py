"""The piece that owns a router's gateway port: a legacy router is one, and so is the SNAT of DVR."""

from collections.abc import Callable, Sequence
from typing import Literal

from l3agent.model.router import FloatingIP, Port, Router
from l3agent.model.router_info import HostSettings, PublishedAddress, RouterInfo
from l3agent.routers import ha, interfaces, nat
from l3agent.state.namespace import Namespace
from l3agent.state.network import Address, Layout, ProxiedAddress


def associated(router: Router) -> list[FloatingIP]:
    """The floating IPs that lead somewhere. Without a gateway there are none."""
    floating_ips = [ip for ip in router.floating_ips if ip.fixed_ip_address and router.gw_port]
    return sorted(floating_ips, key=lambda ip: ip.floating_ip_address)


def forwarding(facts: RouterInfo, host: HostSettings) -> list[FloatingIP]:
    """The floating IPs that port forwardings use."""
    if "port_forwarding" not in host.extensions or not facts.router.gw_port:
        return []
    return sorted(facts.router.forwarding_ips, key=lambda ip: ip.floating_ip_address)


def ndp_proxies(
    facts: RouterInfo, host: HostSettings, device: str, belongs_here: Callable[[PublishedAddress], bool]
) -> tuple[ProxiedAddress, ...] | None:
    if "ndp_proxy" not in host.extensions or not facts.router.enable_ndp_proxy:
        return ()
    if facts.ndp_proxies is None:
        return None
    addresses = {proxy.ip_address for proxy in facts.ndp_proxies if belongs_here(proxy)}
    return tuple(ProxiedAddress(device, address) for address in sorted(addresses))


def namespace(
    facts: RouterInfo,
    host: HostSettings,
    *,
    name: str,
    flavour: Literal["legacy", "centralized"],
    inner: dict[str, Port],
    floating_ips: Sequence[FloatingIP],
    extra_sysctls: dict[str, int],
    proxies_here: Callable[[PublishedAddress], bool],
) -> Namespace:
    router, gateway = facts.router, facts.router.gw_port
    serves_guests = flavour == "legacy"
    outer = interfaces.devices("qg", [gateway])
    external = next(iter(outer), None)
    ports = inner | outer
    addresses, sysctls = interfaces.addresses(ports), interfaces.sysctls(ports) | extra_sysctls
    on_link, defaults, next_hops = [], [], []
    proxies: tuple[ProxiedAddress, ...] | None = ()
    learns_default = False
    if gateway and external:
        public = [*floating_ips, *forwarding(facts, host)]
        addresses += [Address(external, ip.floating_ip_address.with_length()) for ip in public]
        on_link = interfaces.on_link_routes(external, gateway, host)
        defaults = interfaces.default_routes(external, gateway, host)
        gateways = interfaces.gateways(gateway, host)
        next_hops = [Address(external, ip.with_length()) for ip in gateways.values()]
        if interfaces.carries_ipv6(gateway):
            learns_default = 6 not in gateways
            proxies = ndp_proxies(facts, host, external, proxies_here)
            sysctls[f"net/ipv6/conf/{external}/accept_ra"] = 2 if learns_default else 0
            # An address that Neutron did not hand out would let a standby speak.
            sysctls[f"net/ipv6/conf/{external}/autoconf"] = 0
            if proxies is not None:
                sysctls[f"net/ipv6/conf/{external}/proxy_ndp"] = int(bool(proxies))
    if proxies is not None:
        sysctls["net/ipv6/conf/all/proxy_ndp"] = int(bool(proxies))
    routes = interfaces.merge_routes(
        ports, on_link, defaults, interfaces.extra_routes(router.routes, ports, on_link)
    )
    plain = Namespace(
        name=name,
        flavour=flavour,
        ports=interfaces.plugs(ports),
        sysctls=tuple(sysctls.items()),
        layout=Layout(tuple(dict.fromkeys(addresses)), routes, ndp_proxies=proxies),
        firewall=nat.for_gateway(
            facts,
            host,
            inner=inner,
            external=external,
            floating_ips=floating_ips,
            metadata=serves_guests,
            ha=router.ha,
            learns_default=learns_default,
        ),
        adverts=interfaces.adverts(inner) if serves_guests else (),
        metadata_proxy=serves_guests and host.metadata_proxy,
    )
    return ha.with_vrrp(plain, router, next_hops) if router.ha else plain
