"""The part of a DVR router that is on every host with one of its ports."""

import zlib
from collections.abc import Iterator
from typing import ClassVar

from msgspec.structs import replace

from l3agent.model import agent_modes
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP, Port, Router
from l3agent.model.values import DEFAULT_ROUTE, IP, Cidr, Mac
from l3agent.routers import gateway, interfaces, nat
from l3agent.routers.component import RouterComponent
from l3agent.state.namespace import FipLink, Namespace
from l3agent.state.nat import NatAndScopes
from l3agent.state.network import (
    EXIT_TABLE,
    FIRST_PRIORITY,
    TO_SNAT_MARK,
    TO_SNAT_PRIORITY,
    Address,
    Hop,
    Layout,
    NeighbourEntry,
    ProxiedAddress,
    Route,
    Rule,
    device_name,
)

FAST_EXIT_PRIORITY = 80000


def table_index(address: Cidr) -> int:
    """The stock agent's number for the table, and the rule, that belong to an address."""
    if address.version == 4:
        index = address.ip.number
    else:
        high, low = divmod(zlib.crc32(address.encode()), 2**30)
        index = high ^ low
    return index if index >= FIRST_PRIORITY else index + 2**30 - 1


def external_network(router: Router, host: HostSettings) -> str | None:
    """The network whose `fip-` namespace the router uses on this host."""
    return router.gw_port.network_id if router.gw_port and agent_modes.has_fip_namespaces(host.mode) else None


def _snat_neighbours(router: Router) -> dict[str, tuple[IP, Port]]:
    """The centralized component's address and port on each subnet, by subnet id."""
    ports = router.snat_interfaces if router.gw_port else ()
    return {subnet: (cidr.ip, port) for port in ports for subnet, cidr in port.addresses_by_subnet()}


def _snat_routes(router: Router, ports: dict[str, Port]) -> Iterator[tuple[Cidr, Route]]:
    """The ports' addresses, each with the default route to `snat-` in the table of that address."""
    snat = _snat_neighbours(router)
    for device, port in ports.items():
        for subnet, cidr in port.addresses_by_subnet():
            if subnet in snat and (cidr.version == 4 or interfaces.carries_ipv6(port)):
                yield (
                    cidr,
                    Route(DEFAULT_ROUTE[cidr.version], (Hop(device, snat[subnet][0]),), table_index(cidr)),
                )


def with_marked_to_snat(wanted: Namespace, router: Router) -> Namespace:
    """Add the routes and the rules that send packets with TO_SNAT_MARK to `snat-`. A feature marks them."""
    ports = interfaces.devices("qr", router.interfaces)
    routes = {(route.hops[0].device, cidr.version): route for cidr, route in _snat_routes(router, ports)}
    layout = replace(wanted.layout, routes=interfaces.merge_routes({}, wanted.layout.routes, routes.values()))
    return replace(wanted, layout=layout).with_rules(
        Rule(version, route.table, TO_SNAT_PRIORITY, incoming=device, mark=TO_SNAT_MARK)
        for (device, version), route in routes.items()
    )


def with_ipv6_through_snat(wanted: Namespace) -> Namespace:
    """Drop the default route into `fip-`, so that IPv6 takes the SNAT redirect."""
    routes = tuple(route for route in wanted.layout.routes if not route.hops[0].to_peer)
    return replace(wanted, layout=replace(wanted.layout, routes=routes))


class DistributedDvrComponent(RouterComponent, frozen=True):
    """Builds `qrouter-` and its link to `fip-`."""

    type: ClassVar[ComponentType] = ComponentType.DISTRIBUTED

    # The /31 of the veth pair into `fip-`.
    link: Cidr | None = None

    @property
    def _router(self) -> Router:
        return self.info.router

    @property
    def holder(self) -> Port | None:
        return self.info.agent_gateway

    def held_floating_ips(self) -> list[FloatingIP]:
        return self.translated_floating_ips()

    def translated_floating_ips(self) -> list[FloatingIP]:
        if not external_network(self._router, self.host):
            return []
        here = (
            ip
            for ip in gateway.associated_floating_ips(self._router)
            if self.host.name in (ip.host, ip.dest_host)
        )
        return [ip for ip in here if not ip.dvr_snat_bound]

    def reported_floating_ips(self) -> list[FloatingIP]:
        """The floating IPs of ports that are here. A migration's target only stands ready."""
        return [ip for ip in self.translated_floating_ips() if ip.host == self.host.name]

    def _exits_fast(self, port: Port) -> bool:
        """A subnet in the gateway's own scope needs no SNAT, so it leaves by this host."""
        gateway = self._router.gw_port
        if not gateway or not external_network(self._router, self.host):
            return False
        ipv4_only = all(subnet.cidr.version == 4 for subnet in port.subnets)
        return ipv4_only and port.scope(4) is not None and port.scope(4) == gateway.scope(4)

    def _snat_redirects(self, ports: dict[str, Port]) -> tuple[list[Route], list[Rule]]:
        routes, rules = [], []
        for cidr, route in _snat_routes(self._router, ports):
            index, device = route.table, route.hops[0].device
            if not self._exits_fast(ports[device]):
                routes.append(route)
                rules.append(Rule(cidr.version, index, index, cidr))
                # A network behind another router on this subnet takes the same way out.
                behind = {r.network for r in self._router.routes if cidr.holds(r.nexthop)}
                rules += [Rule(cidr.version, index, index, n, device) for n in sorted(behind) if n.length]
        return routes, rules

    def neighbours(self) -> tuple[list[NeighbourEntry], list[str]]:
        """The permanent entries, and the devices whose neighbours are not all known."""
        snat = _snat_neighbours(self._router)
        found, incomplete = [], []
        for device, port in interfaces.devices("qr", self._router.interfaces).items():
            macs: dict[IP, tuple[Mac, ...]] = {}
            for subnet, cidr in port.addresses_by_subnet():
                if cidr.version == 6 and not interfaces.carries_ipv6(port):
                    continue
                if subnet not in self.info.neighbours:
                    incomplete.append(device)
                for entry in self.info.neighbours.get(subnet, ()):
                    macs[entry.ip_address] = (entry.mac_address, *macs.get(entry.ip_address, ()))
                if subnet in snat:
                    macs[snat[subnet][0]] = (snat[subnet][1].mac_address,)
            ipv6 = interfaces.carries_ipv6(port)
            found += [
                NeighbourEntry(device, ip, all_[0], all_[1:])
                for ip, all_ in macs.items()
                if ipv6 or ip.version == 4
            ]
        return found, incomplete

    def _fip_link(self, ports: dict[str, Port], agent_gateway: Port, link: Cidr) -> tuple[Layout, FipLink]:
        """The way out, as seen from `qrouter-` and from `fip-`."""
        router, host = self._router, self.host
        near, far = device_name("rfp", router.id), device_name("fpr", router.id)
        near_ip, far_ip = link.ip, IP.from_bytes((link.ip.number + 1).to_bytes(4))
        outer = interfaces.devices("fg", [agent_gateway])
        (external,) = outer
        table = table_index(far_ip.with_length(31))
        translated = self.translated_floating_ips()
        routable = [cidr for port in ports.values() if self._exits_fast(port) for cidr in port.addresses]
        fast = [cidr.network for cidr in routable]
        fixed = {ip.fixed_ip_address.with_length() for ip in translated if ip.fixed_ip_address}
        # Without an IPv6 gateway here, IPv6 takes the SNAT redirect, where one may have been learnt.
        ipv6 = 6 in interfaces.gateways(agent_gateway, host)

        # NAT gives an ICMP error the floating IP. Without NAT, it must not leave from the link's address.
        source = routable[0].ip if routable else None
        near_routes = [Route(DEFAULT_ROUTE[4], (Hop(near, far_ip),), EXIT_TABLE, source)]
        near_rules = [Rule(4, EXIT_TABLE, source=source) for source in sorted(fixed)]
        near_rules += [Rule(4, EXIT_TABLE, FAST_EXIT_PRIORITY, subnet) for subnet in fast]
        near_rules += interfaces.own_exit_rules([4])
        far_rules = [Rule(4, table, table, incoming=far)]
        if ipv6:
            near_routes.append(Route(DEFAULT_ROUTE[6], (Hop(near, to_peer=True),)))
            far_rules.append(Rule(6, table, table, incoming=far))

        inbound = [*(ip.floating_ip_address.with_length() for ip in translated), *fast]
        on_link = interfaces.on_link_routes(external, agent_gateway, host)
        far_routes = interfaces.merge_routes(
            outer,
            interfaces.default_routes(external, agent_gateway, host, table),
            interfaces.extra_routes(router.routes, outer, on_link, table),
            [Route(cidr, (Hop(far, near_ip),)) for cidr in inbound],
        )
        return (
            Layout(
                (Address(near, near_ip.with_length(31)),),
                tuple(near_routes),
                tuple(near_rules),
                (NeighbourEntry(near, far_ip),),
            ),
            FipLink(
                namespace=NamespaceId.fip(agent_gateway.network_id),
                device=near,
                peer=far,
                mtu=agent_gateway.mtu or None,
                layout=Layout(
                    (Address(far, far_ip.with_length(31)),),
                    far_routes,
                    tuple(far_rules),
                    (NeighbourEntry(far, near_ip),),
                ),
                announced=tuple(
                    ProxiedAddress(external, ip.floating_ip_address) for ip in self.reported_floating_ips()
                ),
            ),
        )

    def namespace(self) -> Namespace:
        router, host = self._router, self.host
        ports = interfaces.devices("qr", router.interfaces)
        has_exit = external_network(router, host) is not None
        exit_layout, fip_link = Layout(), None
        if has_exit and self.info.agent_gateway and self.link:
            exit_layout, fip_link = self._fip_link(ports, self.info.agent_gateway, self.link)
        redirect_routes, redirect_rules = self._snat_redirects(ports)
        neighbours, incomplete = self.neighbours()
        sysctls = interfaces.sysctls(ports)
        # The redirect sends a packet back out of its own port, which would draw an ICMP redirect.
        sysctls |= {f"net/ipv4/conf/{device}/send_redirects": 0 for device in ("all", *ports)}
        return Namespace(
            name=NamespaceId.qrouter(router.id),
            component=self.type,
            ports=interfaces.plugs(ports),
            sysctls=tuple(sysctls.items()),
            layout=Layout(
                (*interfaces.addresses(ports), *exit_layout.addresses),
                interfaces.merge_routes(
                    ports, redirect_routes, exit_layout.routes, interfaces.extra_routes(router.routes, ports)
                ),
                (*redirect_rules, *exit_layout.rules),
                (*neighbours, *exit_layout.neighbours),
                tuple(incomplete),
            ),
            nat=nat.for_distributed(
                self.info,
                host,
                inner=ports,
                external=device_name("rfp", router.id) if has_exit else None,
                floating_ips=self.translated_floating_ips(),
            ),
            fip_link=fip_link,
            fip_link_unknown=has_exit and fip_link is None,
        )


def shared_fip_namespace(agent_gateway: Port, host: HostSettings) -> Namespace:
    """The common part. Each router's own rules and routes there are in its `FipLink`."""
    ports = interfaces.devices("fg", [agent_gateway])
    (device,) = ports
    sysctls = interfaces.sysctls(ports) | {
        "net/ipv4/ip_nonlocal_bind": 1,
        f"net/ipv4/conf/{device}/proxy_arp": 1,
        f"net/ipv4/neigh/{device}/proxy_delay": 1,
        "net/ipv6/conf/all/proxy_ndp": 0,
    }
    if interfaces.carries_ipv6(agent_gateway):
        sysctls[f"net/ipv6/conf/{device}/proxy_ndp"] = 0
    return Namespace(
        name=NamespaceId.fip(agent_gateway.network_id),
        component=None,
        ports=interfaces.plugs(ports),
        sysctls=tuple(sysctls.items()),
        layout=Layout(
            tuple(interfaces.addresses(ports)),
            interfaces.merge_routes(
                ports,
                interfaces.on_link_routes(device, agent_gateway, host),
                interfaces.default_routes(device, agent_gateway, host, EXIT_TABLE),
            ),
            tuple(interfaces.own_exit_rules(interfaces.gateways(agent_gateway, host))),
        ),
        # It only routes.
        nat=NatAndScopes(tracked=False),
    )
