"""Leads a DVR router's filtered east-west traffic through `snat-`.

A distributed component routes only what its own host's VMs send, so it sees one direction of a connection
between hosts. The centralized component then sees both, and can filter with state.
"""

from collections.abc import Collection

from l3agent.model.router import Router
from l3agent.model.values import IP, Version
from l3agent.state.feature_table import FilterChain, NamedSet, TablePart
from l3agent.state.namespace import Namespace
from l3agent.state.network import TO_SNAT_MARK

# A metadata request gets its own mark afterwards.
_BEFORE_OTHER_MARKS = -170
_FAMILIES: dict[Version, str] = {4: "ip", 6: "ip6"}

# For the filter: what is on its way to `snat-` is judged there.
LEFT_TO_SNAT = tuple(
    f'iifname "qr-*" rt {ip} nexthop @snat_ipv{version} accept' for version, ip in _FAMILIES.items()
)


def table_part(wanted: Namespace, router: Router, filtered: Collection[str]) -> TablePart:
    """The chain that marks what passes between two interfaces, if either is among the `filtered` devices."""
    behind = [cidr for cidr, device in wanted.destinations if device in filtered]
    next_hops: set[IP] = {address.ip for port in router.snat_interfaces for address in port.addresses}
    mark = f'fib daddr oifname "qr-*" meta mark set {TO_SNAT_MARK:#x}'
    rules, sets = [f"iifname @filtered_ports {mark}"], []
    for version, ip in _FAMILIES.items():
        family = f"ipv{version}"
        rules.append(f'iifname "qr-*" {ip} daddr @filtered_{family} {mark}')
        sets.append(NamedSet.of_prefixes(f"filtered_{family}", version, behind))
        sets.append(
            NamedSet.of(
                f"snat_{family}", f"{family}_addr", (a for a in sorted(next_hops) if a.version == version)
            )
        )
    chain = FilterChain("mark_east_west", tuple(rules), "prerouting", _BEFORE_OTHER_MARKS)
    return TablePart("east-west traffic", (chain,), tuple(sets))
