"""The namespace that has a router's gateway port, a legacy router's or `snat-`, and its VRRP."""

from collections.abc import Sequence

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.errors import MalformedInput
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP, Port, Router, RouterInfo
from l3agent.model.values import Cidr, merged
from l3agent.routers import interfaces, nat
from l3agent.state.namespace import Namespace
from l3agent.state.network import Address, Layout, Vrrp

_RESERVED = (Cidr("169.254.169.0/24"), Cidr(constants.DVR_FIP_LL_CIDR))


def primary_address(port: Port, vr_id: int) -> Cidr:
    """The address that VRRP advertises. A stock member of the same group must arrive at the same one."""
    taken = [*_RESERVED, *(subnet.cidr for subnet in port.subnets)]
    for third in range(256):
        block = Cidr(f"169.254.{third}.0/24")
        if not any(cidr.holds(block.ip) or block.holds(cidr.ip) for cidr in taken):
            return Cidr(f"169.254.{third}.{vr_id}/24")
    raise MalformedInput("the HA subnet leaves no /24 of 169.254.0.0/16 for the primary address")


def _routes_ipv6(router: Router, plain: Namespace) -> bool:
    subnets = (
        subnet
        for port in (*router.interfaces, *router.snat_interfaces, router.gw_port)
        if port
        for subnet in port.subnets
    )
    return any(subnet.cidr.version == 6 for subnet in subnets) or any(
        route.destination.version == 6 for route in plain.layout.routes
    )


def with_vrrp(plain: Namespace, router: Router, gateways: list[Address]) -> Namespace:
    """Nothing but the addresses and routes depends on the role, so promotion needs no agent."""
    port = router.ha_interface
    own = [cidr.ip for cidr in port.addresses if cidr.version == 4] if port else []
    if port is None or not own:
        raise MalformedInput(f"router {router.id}: `_ha_interface` has no IPv4 address")
    if not router.ha_vr_id:
        raise MalformedInput(f"router {router.id}: an HA router needs `ha_vr_id` from 1 to 255")
    ha_ports = interfaces.devices("ha", [port])
    sysctls = dict(plain.sysctls) | {
        "net/ipv4/ip_nonlocal_bind": 1,
        # All members have the same MACs, so only the primary may have the link-local addresses.
        "net/ipv6/conf/all/addr_gen_mode": 1,
        "net/ipv6/conf/default/addr_gen_mode": 1,
    }
    primary, addresses = primary_address(port, router.ha_vr_id), plain.layout.addresses
    if not _routes_ipv6(router, plain):
        # At a promotion, a link-local address makes multicast for every router on the external network.
        addresses = tuple(
            one for one in addresses if one.cidr.version == 4 or not one.device.startswith("qg-")
        )
    boundary = replace(
        plain.nat.boundary,
        ha_networks=merged(cidr for cidr in (*port.addresses, primary) if cidr.version == 4),
    )
    return replace(
        plain,
        nat=replace(plain.nat, boundary=boundary),
        ports=plain.ports + interfaces.plugs(ha_ports),
        sysctls=tuple(sysctls.items()),
        layout=replace(plain.layout, addresses=tuple(interfaces.addresses(ha_ports)), routes=()),
        vrrp=Vrrp(
            device=next(iter(ha_ports)),
            own_address=own[0],
            vr_id=router.ha_vr_id,
            priority=router.priority,
            primary_address=primary,
            may_start=port.status == constants.PORT_STATUS_ACTIVE,
            addresses=addresses,
            routes=plain.layout.routes,
            gateways=tuple(gateways),
            distributed_addresses=tuple(
                cidr.ip for port in router.interfaces if router.distributed for cidr in port.addresses
            ),
        ),
    )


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
    return with_vrrp(plain, router, next_hops) if router.ha else plain
