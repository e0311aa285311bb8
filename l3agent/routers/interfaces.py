"""Ports, addresses, routes and sysctls that all components derive in the same way."""

from collections.abc import Iterable, Mapping

from neutron_lib import constants

from l3agent.model.host import HostSettings
from l3agent.model.router import ExtraRoute, Port
from l3agent.model.values import DEFAULT_ROUTE, IP, Cidr, Version
from l3agent.state import network
from l3agent.state.network import (
    EXIT_TABLE,
    LAST_PRIORITY,
    MAIN_TABLE,
    Address,
    Hop,
    Route,
    Rule,
    device_name,
)

Devices = Mapping[str, Port]


def devices(prefix: str, ports: Iterable[Port | None]) -> dict[str, Port]:
    """Ports by device name, in an order that does not depend on the server's."""
    present = sorted((port for port in ports if port), key=lambda port: port.id)
    return {device_name(prefix, port.id): port for port in present}


def carries_ipv6(port: Port) -> bool:
    """The kernel takes IPv6, and its sysctls, off a device with a smaller MTU."""
    return not port.mtu or port.mtu >= constants.IPV6_MIN_MTU


def plugs(ports: Devices) -> tuple[network.PluggedPort, ...]:
    return tuple(
        network.PluggedPort(device, port.id, port.network_id, port.mac_address, port.mtu or None)
        for device, port in ports.items()
    )


def addresses(ports: Devices) -> list[Address]:
    found = []
    for device, port in ports.items():
        cidrs = [*port.addresses, port.mac_address.link_local.with_length(64)]
        found += [Address(device, cidr) for cidr in cidrs if cidr.version == 4 or carries_ipv6(port)]
    return found


def sysctls(ports: Devices) -> dict[str, int]:
    values = {
        "net/ipv4/ip_forward": 1,
        "net/ipv4/conf/all/arp_ignore": 1,
        "net/ipv4/conf/all/arp_announce": 2,
        "net/ipv4/conf/all/promote_secondaries": 1,
        "net/netfilter/nf_conntrack_tcp_be_liberal": 1,
        "net/ipv6/conf/all/forwarding": 1,
        # Neutron hands out unique addresses, and DVR repeats them on purpose.
        "net/ipv6/conf/default/accept_dad": 0,
    }
    for device, port in ports.items():
        values[f"net/ipv4/conf/{device}/forwarding"] = 1
        if carries_ipv6(port):
            values[f"net/ipv6/conf/{device}/forwarding"] = 1
    return values


def gateways(port: Port, host: HostSettings) -> dict[Version, IP]:
    """The upstream next hop of each family. Of several subnets, the last one counts, as in stock."""
    found = {s.cidr.version: s.gateway_ip for s in port.subnets if s.gateway_ip and not s.is_placeholder}
    if host.ipv6_gateway:
        found.setdefault(6, host.ipv6_gateway)
    if not carries_ipv6(port):
        found.pop(6, None)
    return found


def default_routes(device: str, port: Port, host: HostSettings, table: int = MAIN_TABLE) -> list[Route]:
    return [
        Route(DEFAULT_ROUTE[version], (Hop(device, gateway),), table)
        for version, gateway in gateways(port, host).items()
    ]


def own_exit_rules(versions: Iterable[Version]) -> list[Rule]:
    """The way out for what a DVR namespace sends itself, such as "fragmentation needed", if no other fits."""
    return [Rule(version, EXIT_TABLE, LAST_PRIORITY, incoming="lo") for version in versions]


def on_link_routes(device: str, port: Port, host: HostSettings, *, ipv6: bool = True) -> list[Route]:
    """Routes to the network's other subnets, and to a gateway that lies outside its own."""
    ipv6 = ipv6 and carries_ipv6(port)
    others = [s.cidr.network for s in port.extra_subnets if ipv6 or s.cidr.version == 4]
    outside = [
        gateway.with_length()
        for gateway in gateways(port, host).values()
        if not gateway.is_link_local_v6 and not any(cidr.holds(gateway) for cidr in port.addresses)
    ]
    return [Route(cidr, (Hop(device),)) for cidr in [*others, *outside] if cidr != "::/64"]


def extra_routes(
    extra: Iterable[ExtraRoute], ports: Devices, on_link: Iterable[Route] = (), table: int = MAIN_TABLE
) -> list[Route]:
    """The routes whose next hop can be reached from these ports. A repeated destination is ECMP."""
    own = [address for address in addresses(ports) if not address.cidr.ip.is_link_local_v6]
    reachable = [(address.cidr, address.device) for address in own]
    reachable += [(route.destination, route.hops[0].device) for route in on_link]
    local = {address.cidr.ip for address in own}
    hops: dict[Cidr, dict[IP, Hop]] = {}
    for route in extra:
        device = next((device for cidr, device in reachable if cidr.holds(route.nexthop)), None)
        if device and route.nexthop not in local:
            hops.setdefault(route.network, {})[route.nexthop] = Hop(device, route.nexthop)
    return [Route(cidr, tuple(by_ip[ip] for ip in sorted(by_ip)), table) for cidr, by_ip in hops.items()]


def merge_routes(ports: Devices, *groups: Iterable[Route]) -> tuple[Route, ...]:
    """One route per destination and table: the later wins, and none displaces a connected subnet."""
    connected = {(MAIN_TABLE, cidr.network) for port in ports.values() for cidr in port.addresses}
    merged = {(route.table, route.destination): route for group in groups for route in group}
    return tuple(merged[key] for key in sorted(merged) if key not in connected)
