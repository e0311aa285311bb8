"""Decides what a component announces, and how its port behaves on an announced network. No I/O."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from l3agent.features.announcements.state import Announcement, Announcements, Holder
from l3agent.model.host import HostSettings
from l3agent.model.router import CloudPort, Port, Router
from l3agent.model.values import Cidr, LeftOut, Version
from l3agent.routers import interfaces
from l3agent.routers.component import RouterComponent
from l3agent.state.namespace import FipLink, Namespace
from l3agent.state.network import MAIN_TABLE, Address, Hop, Route, device_name


def _through_gateways(routes: Iterable[Route], device: str, versions: set[Version]) -> tuple[Route, ...]:
    """The routes without those to the device's subnets. Only each next hop stays on-link."""
    kept = [r for r in routes if r.hops != (Hop(device),) or r.destination.version not in versions]
    next_hops = (
        Route(hop.via.with_length(), (Hop(device),), route.table)
        for route in kept
        for hop in route.hops
        if hop.device == device and hop.via and hop.via.version in versions and not hop.via.is_link_local_v6
    )
    return interfaces.merge_routes({}, kept, next_hops)


def with_only_gateway_on_link(wanted: Namespace, device: str) -> Namespace:
    """No gratuitous ARP crosses a fabric, so a neighbour's entry would lead to its old host after a move."""
    defaults = [r for r in wanted.routes if not r.destination.length and r.hops[0].device == device]
    versions = {route.destination.version for route in wanted.routes if _leaves(route, device)}

    def narrowed(item: Address) -> Address:
        is_wide = item.device == device and item.cidr.version in versions
        return (
            Address(device, item.cidr.ip.with_length())
            if is_wide and not item.cidr.ip.is_link_local_v6
            else item
        )

    addresses = tuple(map(narrowed, (wanted.vrrp or wanted.layout).addresses))
    # With no subnet to go by, the kernel could take a floating IP as the source of the router's own packets.
    own = next((a.cidr.ip for a in addresses if a.device == device and a.cidr.version == 4), None)
    routes = tuple(
        replace(route, source=own) if route in defaults and route.destination.version == 4 else route
        for route in _through_gateways(wanted.routes, device, versions)
    )
    if wanted.vrrp:
        return replace(
            wanted, vrrp=replace(wanted.vrrp, addresses=addresses, routes=routes, checks_by_arp=True)
        )
    return replace(wanted, layout=replace(wanted.layout, addresses=addresses, routes=routes))


def _leaves(route: Route, device: str) -> bool:
    return any(hop.device == device and hop.via for hop in route.hops)


def scoped_subnets(router: Router) -> Iterator[tuple[Port, str, Cidr]]:
    """The subnets in the external network's address scope: each with its interface, id and gateway.

    Two unset scopes are no match. The router must be the subnet's gateway, because any tenant can plug a port
    of a shared network into a router.
    """
    for port in router.interfaces if router.gw_port else ():
        gateways = {subnet.id: subnet.gateway_ip for subnet in port.subnets}
        for subnet, own in port.addresses_by_subnet():
            scope = port.scope(own.version)
            if scope and router.gw_port and scope == router.gw_port.scope(own.version):
                yield from [(port, subnet, own)] if gateways.get(subnet) == own.ip else ()


def _floating_ips(component: RouterComponent) -> Iterator[Announcement]:
    for ip in component.reported_floating_ips():
        yield Announcement(ip.floating_ip_address.with_length(), "floating IP", ip.id, ip.fixed_ip_address)


def _with_announcements(
    wanted: Namespace, port: Port, device: str, host: HostSettings, found: Iterable[Announcement]
) -> Namespace:
    gateways, holders, left_out = interfaces.gateways(port, host), [], []
    own = [*(cidr.ip for cidr in port.addresses), port.mac_address.link_local]
    by_prefix = {item.prefix: item for item in found}
    for version in (4, 6):
        items = tuple(item for item in by_prefix.values() if item.prefix.version == version)
        address = next((ip for ip in own if ip.version == version), None)
        if address and version in gateways:
            holders.append(Holder(address, gateways[version], items))
        else:
            reason = f"it is not announced, because {device} has no IPv{version} gateway"
            left_out += [LeftOut(item.kind, item.id, reason) for item in items]
    place = wanted.fip_link.namespace if wanted.fip_link else wanted.name
    return wanted.with_state(Announcements(port.network_id, place, device, tuple(holders))).leaving_out(
        left_out
    )


def for_gateway(wanted: Namespace, component: RouterComponent, gateway: Port) -> Namespace:
    router, device = component.info.router, device_name("qg", gateway.id)
    held = {address.cidr for address in wanted.addresses}
    subnets = {cidr.network for cidr in held if cidr.host_bits}
    forwarded = (
        Announcement(ip.floating_ip_address.with_length(), "floating IP", ip.id)
        for ip in router.forwarding_ips
    )
    found = [
        *(Announcement(own.ip.with_length(), "gateway", gateway.id) for own in gateway.addresses),
        *_floating_ips(component),
        *(item for item in forwarded if item.prefix in held),
        *(
            Announcement(own.network, "subnet", subnet, own.ip)
            for _, subnet, own in scoped_subnets(router)
            if own.network in subnets
        ),
    ]
    return _with_announcements(
        with_only_gateway_on_link(wanted, device), gateway, device, component.host, found
    )


def _vms(wanted: Namespace, link: FipLink, router: Router, ports: Iterable[CloudPort]) -> list[Announcement]:
    """The VMs here whose own packets leave by `fip-`. NDP proxies choose the IPv6 addresses by themselves."""
    exits_fast = {route.destination for route in link.layout.routes if route.table == MAIN_TABLE}
    has_ipv6 = not router.enable_ndp_proxy and any(route.hops[0].to_peer for route in wanted.layout.routes)
    subnets = {
        subnet
        for _, subnet, own in scoped_subnets(router)
        if (has_ipv6 if own.version == 6 else own.network in exits_fast)
    }
    return [
        Announcement(fixed.ip_address.with_length(), "VM", port.id, fixed.ip_address)
        for port in ports
        for fixed in port.fixed_ips
        if fixed.subnet_id in subnets
    ]


def for_fip_link(
    wanted: Namespace,
    component: RouterComponent,
    link: FipLink,
    agent_gateway: Port,
    ports: Iterable[CloudPort],
) -> Namespace:
    device, host = device_name("fg", agent_gateway.id), component.host
    vms = _vms(wanted, link, component.info.router, ports)
    inbound = [Route(vm.prefix, (Hop(link.peer, to_peer=True),)) for vm in vms if vm.prefix.version == 6]
    routes = _through_gateways(
        [*link.layout.routes, *inbound], device, {*interfaces.gateways(agent_gateway, host)}
    )
    wanted = replace(wanted, fip_link=replace(link, layout=replace(link.layout, routes=routes)))
    return _with_announcements(wanted, agent_gateway, device, host, [*_floating_ips(component), *vms])
