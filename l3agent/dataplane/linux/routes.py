"""Routes. Ours are the `static` ones of the main table, and what is in our own tables."""

import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from l3agent.dataplane.linux import sysctls
from l3agent.dataplane.linux.links import Links
from l3agent.dataplane.linux.netlink import FAMILY, VERSION, Netlink, address, attribute, attributes, number
from l3agent.model.values import Cidr
from l3agent.state.namespace import Change
from l3agent.state.network import EXIT_TABLE, FIRST_PRIORITY, MAIN_TABLE, Address, Route

_RTM_GETROUTE = 26
_RTMSG = struct.Struct("=BBBBBBBBI")
_NEXT_HOP = struct.Struct("=HBBi")
_DST, _OIF, _GATEWAY, _PRIORITY, _SOURCE, _MULTIPATH, _TABLE = 1, 4, 5, 6, 7, 9, 15
_KERNEL, _BOOT, _STATIC = 2, 3, 4
UNICAST = 1
_SCOPE_UNIVERSE, _SCOPE_LINK, _SCOPE_ANY = 0, 253, 255
_DEFAULT_METRIC = {4: 0, 6: 1024}


class KernelRoute(NamedTuple):
    table: int
    destination: str
    metric: int
    protocol: int
    type: int
    # Device index, and gateway or "".
    hops: frozenset[tuple[int, str]]
    source: str | None = None

    @property
    def is_ours(self) -> bool:
        if self.table == MAIN_TABLE:
            return self.protocol == _STATIC
        return is_our_table(self.table) and self.protocol in (_STATIC, _BOOT)


def is_our_table(table: int) -> bool:
    return table == EXIT_TABLE or table >= FIRST_PRIORITY


def _hop(index: int, values: dict[int, bytes]) -> tuple[int, str]:
    return index, address(values[_GATEWAY]) if _GATEWAY in values else ""


def _multipath(data: bytes) -> list[tuple[int, str]]:
    hops, offset = [], 0
    while offset < len(data):
        length, _, _, index = _NEXT_HOP.unpack_from(data, offset)
        hops.append(_hop(index, attributes(data[offset + _NEXT_HOP.size : offset + length])))
        offset += length
    return hops


def parse(message: bytes) -> KernelRoute | None:
    """Of the routes that the kernel makes itself, only the connected subnets' count."""
    family, length, _, _, short_table, protocol, _, kind, _ = _RTMSG.unpack_from(message)
    if (protocol == _KERNEL and short_table != MAIN_TABLE) or family not in VERSION:
        return None
    values = attributes(message, _RTMSG.size)
    first = address(values.get(_DST) or bytes(4 if VERSION[family] == 4 else 16))
    several = values.get(_MULTIPATH)
    hops = _multipath(several) if several else [_hop(number(values.get(_OIF)), values)]
    table, metric = number(values[_TABLE]), number(values.get(_PRIORITY))
    source = address(values[_SOURCE]) if _SOURCE in values else None
    return KernelRoute(table, f"{first}/{length}", metric, protocol, kind, frozenset(hops), source)


def requests(*, table: int = 0, ifindex: int = 0, protocol: int = 0) -> list[tuple[int, bytes]]:
    """A dump for each family. A kernel without IPv6 would answer that one with all the others' routes."""
    filters = (attribute(_TABLE, table) if table else b"") + (attribute(_OIF, ifindex) if ifindex else b"")
    families = (FAMILY[version] for version in ((4, 6) if sysctls.has_ipv6() else (4,)))
    return [
        (_RTM_GETROUTE, _RTMSG.pack(family, 0, 0, 0, 0, protocol, 0, 0, 0) + filters) for family in families
    ]


def read(netlink: Netlink, **filters: int) -> list[KernelRoute]:
    messages = (message for request in requests(**filters) for message in netlink.dump(*request))
    return list(filter(None, map(parse, messages)))


def _replace(netlink: Netlink, links: Links, route: Route) -> None:
    hops: list[dict[str, object]] = []
    for hop in route.hops:
        hops.append({"oif": links[hop.device].ifindex} | ({"gateway": str(hop.via)} if hop.via else {}))
    netlink.write.route(
        "replace",
        family=FAMILY[route.destination.version],
        dst=str(route.destination),
        table=route.table,
        proto=_STATIC,
        scope=_SCOPE_UNIVERSE if route.hops[0].via else _SCOPE_LINK,
        **({"prefsrc": str(route.source)} if route.source else {}),
        **({"multipath": hops} if len(hops) > 1 else hops[0]),
    )


def _delete(netlink: Netlink, route: KernelRoute) -> None:
    netlink.write.route(
        "del",
        family=FAMILY[Cidr(route.destination).version],
        dst=route.destination,
        table=route.table,
        priority=route.metric,
        proto=route.protocol,
        type=route.type,
        scope=_SCOPE_ANY,
    )


def removal(netlink: Netlink, names: dict[int, str], route: KernelRoute, *, is_used: bool = True) -> Change:
    hops = (
        f"{f'via {via} ' if via else ''}dev {names.get(index, index)}" for index, via in sorted(route.hops)
    )
    table = "" if route.table == MAIN_TABLE else f" table {route.table}"
    what = f"{route.destination} {', '.join(hops)}{table}"
    return Change(
        "remove",
        "route",
        what,
        functools.partial(_delete, netlink, route),
        effect=None if is_used else "unused",
    )


def _connect(netlink: Netlink, ifindex: int, cidr: Cidr) -> None:
    source = {"prefsrc": str(cidr.ip), "scope": _SCOPE_LINK} if cidr.version == 4 else {"priority": 256}
    family = FAMILY[cidr.version]
    netlink.write.route("append", family=family, dst=str(cidr.network), oif=ifindex, proto=_KERNEL, **source)


def restore_connected(
    netlink: Netlink, links: Links, present: Iterable[KernelRoute], addresses: Iterable[Address]
) -> list[Change]:
    """Plan the subnets' routes that somebody has deleted. The kernel adds each only once."""
    connected = {(r.destination, index) for r in present if r.protocol == _KERNEL for index, _ in r.hops}
    changes = []
    for item in addresses:
        link = links.get(item.device)
        if link and link.up and item.cidr.host_bits and (item.cidr.network, link.ifindex) not in connected:
            connected.add((item.cidr.network, link.ifindex))
            run = functools.partial(_connect, netlink, link.ifindex, item.cidr)
            changes.append(
                Change(
                    "add",
                    "route",
                    f"{item.cidr.network} dev {item.device}",
                    run,
                    item.device,
                    item.cidr.network,
                )
            )
    return changes


def plan(
    netlink: Netlink,
    links: Links,
    present: Iterable[KernelRoute],
    wanted: Iterable[Route],
    *,
    routes_ipv6: bool = True,
) -> tuple[list[Change], list[Change]]:
    """Additions, and removals. Whatever sits in a wanted route's place is replaced, whoever put it there."""
    unwanted: dict[tuple[int, str, int], KernelRoute] = {}
    names, additions = links.names(), []
    for each in (each for each in present if each.protocol != _KERNEL):
        # keepalived can add a second route in one place. The first is in force, and goes so that one is left.
        if (twin := unwanted.get(place := (each.table, each.destination, each.metric))) and twin.is_ours:
            additions.append(removal(netlink, names, twin))
        unwanted[place] = each
    # A gateway must be on-link before a route can go through it.
    for route in sorted(wanted, key=lambda route: route.hops[0].via is not None):
        key = (route.table, str(route.destination), _DEFAULT_METRIC[route.destination.version])
        found = unwanted.pop(key, None)
        hops = frozenset(
            (links[h.device].ifindex if h.device in links else 0, str(h.via or "")) for h in route.hops
        )
        if (
            found is None
            or (found.hops, found.type, found.source) != (hops, UNICAST, route.source)
            or not found.is_ours
        ):
            run = functools.partial(_replace, netlink, links, route)
            additions.append(
                Change(
                    "change" if found else "add",
                    "route",
                    str(route),
                    run,
                    route.hops[0].device,
                    route.destination,
                )
            )
    return additions, [
        removal(netlink, names, route, is_used=routes_ipv6 or ":" not in route.destination)
        for route in unwanted.values()
        if route.is_ours
    ]
