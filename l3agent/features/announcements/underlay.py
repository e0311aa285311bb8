"""How the host is wired to its announced networks, and the filter that keeps tenants from a routed host."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from l3agent.dataplane.linux import addresses, links, neighbours, netns, routes
from l3agent.dataplane.linux.links import Link
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.routes import KernelRoute
from l3agent.dataplane.nftables.session import INET, Session, Sessions
from l3agent.model.values import IP, Cidr, merged
from l3agent.state.namespace import Action, Change
from l3agent.state.network import MAIN_TABLE

TABLE = "l3agent-underlay"
_HANDLES = re.compile(r" # handle \d+")
_NOT_UNDERLAY = (Cidr("127.0.0.0/8"), Cidr("::1/128"), Cidr("fe80::/10"))


class Wiring(NamedTuple):
    # By name, those of `announced_networks` that exist.
    devices: dict[str, Link]
    # The host's subnets on those of them that are on a rack's segment.
    segments: dict[str, tuple[Cidr, ...]]
    # The others. The host routes between them and its uplinks.
    routed: tuple[str, ...]
    # Its addresses on all other devices.
    own: tuple[Cidr, ...]
    default_routes: tuple[KernelRoute, ...]
    uplinks: tuple[Link, ...]
    proxies: set[neighbours.Key]


def read_proxies(netlink: Netlink) -> set[neighbours.Key]:
    return neighbours.read_proxies(netlink, 4) | neighbours.read_proxies(netlink, 6)


def read_wiring(names: Collection[str], gateways: Collection[IP]) -> Wiring:
    """A device is on a rack's segment if the host has an address there, and answers for no gateway."""
    with Netlink(netns.HOST) as netlink:
        devices, proxies = links.read_some(netlink, names), read_proxies(netlink)
        held = [(item.ifindex, Cidr(item.cidr)) for item in addresses.read(netlink)]
        defaults = tuple(
            route
            for route in routes.read(netlink, table=MAIN_TABLE)
            if route.destination.endswith("/0") and route.type == routes.UNICAST
        )
        exits = sorted({index for route in defaults for index, _ in route.hops if index})
        uplinks = tuple(filter(None, (links.read_index(netlink, index) for index in exits)))
    by_index = devices.names()
    held = [item for item in held if not any(special.holds(item[1].ip) for special in _NOT_UNDERLAY)]
    as_gateway = {index for index, cidr in held if cidr.ip in gateways}
    as_gateway |= {index for index, address in proxies if address in gateways}
    segments = {
        name: merged(cidr for index, cidr in held if index == link.ifindex)
        for name, link in devices.items()
        if link.ifindex in dict(held).keys() - as_gateway
    }
    return Wiring(
        dict(devices),
        segments,
        tuple(sorted(set(names) - segments.keys())),
        tuple(cidr for index, cidr in held if index not in by_index),
        defaults,
        uplinks,
        proxies,
    )


def _set(items: Iterable[object]) -> str:
    return f"{{ {', '.join(map(str, items))} }}"


def script(wiring: Wiring, underlay: Iterable[Cidr]) -> str:
    """The table. A host that routes for no tenant has none."""
    if not wiring.routed:
        return ""
    devices, closed = _set(f'"{name}"' for name in wiring.routed), merged([*underlay, *wiring.own])
    forward = [f"iifname {devices} oifname {devices} accept"]
    for version, header in ((4, "ip"), (6, "ip6")):
        if prefixes := [prefix for prefix in closed if prefix.version == version]:
            forward.append(f"iifname {devices} {header} daddr {_set(prefixes)} drop")
    if uplinks := [f'"{link.name}"' for link in wiring.uplinks if '"' not in link.name]:
        # After a withdrawal the fabric still sends here for a moment, and would get its packets back.
        forward.append(f"iifname {_set(uplinks)} oifname {_set(uplinks)} drop")
    chains = {
        # Tenants' connections must not fill the host's own table.
        "prerouting priority -300": [f"iifname {devices} notrack", f"fib daddr oifname {devices} notrack"],
        "input priority -10": [
            f"iifname {devices} icmpv6 type {{ 135, 136 }} accept",
            f"iifname {devices} drop",
        ],
        "forward priority -10": forward,
    }
    body = "".join(
        f"chain {hook.split()[0]} {{\ntype filter hook {hook};\n"
        + "".join(f"{rule}\n" for rule in rules)
        + "}\n"
        for hook, rules in chains.items()
    )
    return f"table inet {TABLE} {{\n{body}}}\n"


def _listing(session: Session, *, apart: bool) -> str:
    if TABLE not in session.socket.tables(INET):
        return ""
    return _HANDLES.sub("", session.nft.list_as_text(f"table inet {TABLE}", large=apart))


@functools.lru_cache(1)
def as_listed(wanted: str) -> str:
    """How this host's nftables lists the table. It raises if the kernel does not take it."""
    with netns.scratch() as inside, contextlib.closing(Session(inside)) as session:
        session.apply(wanted)
        return _listing(session, apart=False)


def plan(sessions: Sessions, wanted: str) -> list[Change]:
    def write() -> None:
        with sessions.open(netns.HOST) as session:
            session.apply(f"table inet {TABLE}\ndelete table inet {TABLE}\n{wanted}")

    with sessions.open(netns.HOST) as session:
        # Other programs' rules on the host could crash libnftables.
        present = _listing(session, apart=True)
    if present == (wanted and as_listed(wanted)):
        return []
    action: Action = "remove" if not wanted else "change" if present else "add"
    return [Change(action, "nft table", f"{TABLE} on the host", write)]
