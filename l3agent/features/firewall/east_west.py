"""Leads a DVR router's filtered east-west traffic through `snat-`.

A distributed component routes only what its own host's VMs send, so it sees one direction of a connection
between hosts. The centralized component then sees both, and can filter with state.
"""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from l3agent.model.router import Router
from l3agent.model.values import IP, merged
from l3agent.routers import distributed, interfaces
from l3agent.state.feature_table import FilterChain, NamedSet, TablePart
from l3agent.state.namespace import Namespace
from l3agent.state.network import EAST_WEST_PRIORITY, Route, Rule

# A metadata request gets its own mark afterwards.
_MARK, _BEFORE_OTHER_MARKS = 0xFEED, -170
_FAMILIES = {4: "ip", 6: "ip6"}

# For the filter: what is on its way to `snat-` is judged there.
LEFT_TO_SNAT = tuple(
    f'iifname "qr-*" rt {ip} nexthop @snat_ipv{version} accept' for version, ip in _FAMILIES.items()
)


def _redirects(router: Router) -> Iterator[Route]:
    """One route to `snat-` for each interface and family."""
    ports = interfaces.devices("qr", router.interfaces)
    found = {
        (route.hops[0].device, cidr.version): route for cidr, route in distributed.snat_routes(router, ports)
    }
    yield from found.values()


def with_rules(wanted: Namespace, router: Router) -> Namespace:
    """Add the routes and the rules that send marked packets to `snat-`. The firewall's table marks them."""
    routes = list(_redirects(router))
    rules = (
        Rule(
            route.destination.version,
            route.table,
            EAST_WEST_PRIORITY,
            incoming=route.hops[0].device,
            mark=_MARK,
        )
        for route in routes
    )
    layout = replace(
        wanted.layout,
        routes=interfaces.merge_routes({}, wanted.layout.routes, routes),
        rules=(*wanted.layout.rules, *rules),
    )
    return replace(wanted, layout=layout)


def table_part(wanted: Namespace, router: Router, filtered: Collection[str]) -> TablePart:
    """The chain that marks what passes between two interfaces, if either is among the `filtered` devices."""
    behind = merged(cidr for cidr, device in wanted.destinations if device in filtered)
    next_hops: set[IP] = {address.ip for port in router.snat_interfaces for address in port.addresses}
    mark = f'fib daddr oifname "qr-*" meta mark set {_MARK:#x}'
    rules, sets = [f"iifname @filtered_ports {mark}"], []
    for version, ip in _FAMILIES.items():
        family = f"ipv{version}"
        rules.append(f'iifname "qr-*" {ip} daddr @filtered_{family} {mark}')
        prefixes = (cidr if cidr.host_bits else cidr.ip for cidr in behind if cidr.version == version)
        sets.append(NamedSet.of(f"filtered_{family}", f"{family}_addr", prefixes, interval=True))
        sets.append(
            NamedSet.of(
                f"snat_{family}", f"{family}_addr", (a for a in sorted(next_hops) if a.version == version)
            )
        )
    chain = FilterChain("mark_east_west", tuple(rules), "prerouting", _BEFORE_OTHER_MARKS)
    return TablePart("east-west traffic", (chain,), tuple(sets))
