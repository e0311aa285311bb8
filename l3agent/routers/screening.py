"""Takes out of a router what Neutron accepts, and Linux would refuse or the router would not survive.

The components decide from what is left, so one odd route or subnet costs nothing but itself.
"""

from collections.abc import Iterator

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.model.router import ExtraRoute, FloatingIP, Neighbour, Port, Router, RouterInfo
from l3agent.model.values import IP, Cidr, Label, LeftOut, read_cidr
from l3agent.routers import gateway as ha
from l3agent.routers import interfaces

# For each address or rule that it adds, the kernel walks all those of the namespace.
MAX_FLOATING_IPS = 5000
_MIN_MTU = 68

_NO_HOSTS = {
    Cidr("0.0.0.0/8"): "reserved for hosts without an address",
    Cidr("127.0.0.0/8"): "for loopback",
    Cidr("224.0.0.0/4"): "for multicast",
    Cidr("255.255.255.255/32"): "for broadcast",
    Cidr("::/127"): "unspecified or for loopback",
    Cidr("::ffff:0:0/96"): "an IPv4 address in IPv6's form",
    Cidr("ff00::/8"): "for multicast",
}
_LINK_LOCAL, _MULTICAST_6 = Cidr("fe80::/10"), Cidr("ff00::/8")
# Most addresses begin otherwise, and a subnet can have many thousands.
_SUSPECT = ("0.", "127.", "22", "23", "255.", "::", "ff")


def _why_no_host(address: IP) -> str | None:
    if address.startswith(_SUSPECT):
        return next((f"{address} is {use}" for cidr, use in _NO_HOSTS.items() if cidr.holds(address)), None)
    return None


def _vrrp_networks(router: Router) -> list[Cidr]:
    port = router.ha_interface if router.ha else None
    return [*port.addresses, ha.primary_address(port, 0)] if port else []


def _why_no_address(address: Cidr, port: Port, router: Router) -> str | None:
    if _LINK_LOCAL.holds(address.ip):
        return f"{address.ip} is link-local"
    if any(cidr.holds(address.ip) for cidr in _vrrp_networks(router)):
        return f"{address.ip} is in a range that the router's VRRP uses"
    if address.version == 6 and not interfaces.carries_ipv6(port):
        return f"IPv6 needs an MTU of {constants.IPV6_MIN_MTU}, and the network's is {port.mtu}"
    return _why_no_host(address.ip)


def _why_no_interface(port: Port) -> str | None:
    if port.mac_address.packed[0] & 1:
        return f"{port.mac_address} is a multicast address"
    return f"the network's MTU of {port.mtu} is too small for IP" if 0 < (port.mtu or 0) < _MIN_MTU else None


class _Screening:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.left_out: list[LeftOut] = []
        self._lost_subnets: set[str] = set()

    def _passes(self, kind: str, id_: str, why_invalid: str | None) -> bool:
        if why_invalid:
            self.left_out.append(LeftOut(kind, str(id_), why_invalid))
        return not why_invalid

    def interfaces(self) -> Iterator[Port]:
        for port in self._router.all_interfaces:
            if not self._passes("interface", port.id, _why_no_interface(port)):
                self._lost_subnets.update(subnet for subnet, _ in port.addresses_by_subnet())
                continue
            for subnet, address in port.addresses_by_subnet():
                if not self._passes("subnet", subnet, _why_no_address(address, port, self._router)):
                    self._lost_subnets.add(subnet)
            yield self._without_lost_subnets(port)

    def snat_interfaces(self) -> Iterator[Port]:
        usable = (port for port in self._router.snat_interfaces if not _why_no_interface(port))
        return map(self._without_lost_subnets, usable)

    def _without_lost_subnets(self, port: Port) -> Port:
        if not self._lost_subnets:
            return port
        return replace(
            port,
            fixed_ips=tuple(ip for ip in port.fixed_ips if ip.subnet_id not in self._lost_subnets),
            subnets=tuple(subnet for subnet in port.subnets if subnet.id not in self._lost_subnets),
        )

    def routes(self, screened: Router) -> Iterator[ExtraRoute]:
        if not screened.routes:
            return
        check = _RouteCheck(screened)
        for route in screened.routes:
            cidr = read_cidr(route.destination)
            why_invalid = check.why_invalid(cidr, route.nexthop) if cidr else "its destination is no CIDR"
            if self._passes("route", f"{route.destination} via {route.nexthop}", why_invalid) and cidr:
                yield ExtraRoute(Label(cidr.network), route.nexthop)

    def floating_ips(self) -> tuple[FloatingIP, ...]:
        found = self._router.floating_ips
        if len(found) <= MAX_FLOATING_IPS:
            return found
        # Those that work go on working.
        ranked = sorted(found, key=lambda ip: (ip.status != constants.FLOATINGIP_STATUS_ACTIVE, ip.id))
        for ip in ranked[MAX_FLOATING_IPS:]:
            self._passes("floating IP", ip.id, f"a router can have {MAX_FLOATING_IPS} on one host")
        return tuple(ranked[:MAX_FLOATING_IPS])

    def neighbours(self, subnet: str, found: tuple[Neighbour, ...]) -> tuple[Neighbour, ...]:
        if subnet in self._lost_subnets:
            return ()
        odd = (entry for entry in found if entry.ip_address.startswith(_SUSPECT))
        lost = {
            entry
            for entry in odd
            if not self._passes(
                "address pair", f"{entry.ip_address} at {entry.mac_address}", _why_no_host(entry.ip_address)
            )
        }
        return tuple(entry for entry in found if entry not in lost) if lost else found


class _RouteCheck:
    """Judges extra routes by the whole router. Each namespace takes those whose next hop it reaches."""

    def __init__(self, router: Router) -> None:
        gateway = [router.gw_port] if router.gw_port else []
        addresses = interfaces.addresses(interfaces.devices("qr", [*router.interfaces, *gateway]))
        self._connected = [item.cidr for item in addresses if not item.cidr.ip.is_link_local_v6]
        self._reachable = self._connected + [s.cidr for port in gateway for s in port.extra_subnets]
        self._networks = {cidr.network for cidr in self._connected}
        ports = (*router.interfaces, *router.snat_interfaces, *gateway)
        self._own = {cidr.ip for port in ports for cidr in port.addresses}
        self._own.update(ip.floating_ip_address for ip in (*router.floating_ips, *router.forwarding_ips))
        self._reserved = [_LINK_LOCAL, _MULTICAST_6, *_vrrp_networks(router)]
        self._distributed = router.distributed

    def why_invalid(self, destination: Cidr, nexthop: IP) -> str | None:
        if destination.version != nexthop.version:
            return f"its next hop is not an IPv{destination.version} address"
        if destination.network in self._networks:
            return "it would cut off a subnet of the router"
        is_fip_link = destination.host_bits <= 1 and Cidr(constants.DVR_FIP_LL_CIDR).holds(destination.ip)
        if any(cidr.covers(destination) for cidr in self._reserved) or (is_fip_link and self._distributed):
            return "the router needs that range for itself"
        if nexthop in self._own:
            return "its next hop is the router itself"
        subnets = [cidr for cidr in self._reachable if cidr.holds(nexthop)]
        if not subnets:
            return "its next hop is on no subnet that the router serves"
        # In IPv6 the first address is Neutron's default for a gateway.
        for subnet in (subnet for subnet in subnets if subnet.host_bits > 1 and subnet.version == 4):
            if nexthop == subnet.network.ip:
                return "its next hop is the subnet's own address"
            if nexthop == subnet.last:
                return "its next hop is the subnet's broadcast address"
        return _why_no_host(nexthop)


def screen(info: RouterInfo) -> tuple[RouterInfo, list[LeftOut]]:
    screening = _Screening(info.router)
    router = replace(
        info.router,
        all_interfaces=tuple(screening.interfaces()),
        snat_interfaces=tuple(screening.snat_interfaces()),
        floating_ips=screening.floating_ips(),
    )
    router = replace(router, routes=tuple(screening.routes(router)))
    neighbours = {subnet: screening.neighbours(subnet, found) for subnet, found in info.neighbours.items()}
    return replace(info, router=router, neighbours=neighbours), screening.left_out
