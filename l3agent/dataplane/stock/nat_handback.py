"""Gives a namespace back to the stock agent. It works from the kernel alone."""

import re
import socket
from collections.abc import Iterator

from pyroute2 import IPRoute

from l3agent.dataplane.nftables import conntrack, listing, rules, stale
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.nftables.table import (
    DEFAULT_SOURCE,
    FLOATING_SOURCES,
    FLOATING_TARGETS,
    HAIRPIN_SOURCE,
    NAME,
    STOCK_MARKS,
    TABLE,
)
from l3agent.dataplane.stock import iptables
from l3agent.dataplane.stock.iptables import PREFIX
from l3agent.dataplane.stock.nat_takeover import SCOPE_MASK, scope_mark
from l3agent.model.values import IP, Cidr, Version
from l3agent.state.nat import GATEWAY_DEVICES
from l3agent.state.network import MAIN_TABLE

_CHAIN = "hand_back"
_SCOPE_SET = re.compile(r"ipv([46])_scope_([0-9]+)")
_DEVICE_MARK = re.compile(rf"{PREFIX}scope -i (\S+) -j MARK --set-xmark (0x[0-9a-f]+)/")


def _scopes(ours: listing.Listing) -> list[tuple[str, Version, int]]:
    matches = (_SCOPE_SET.fullmatch(name) for name, devices in ours.table.elements.items() if devices)
    return [(match[0], 4 if match[1] == "4" else 6, int(match[2])) for match in matches if match]


def prepare(session: Session) -> None:
    """Mark the packets that the stock agent's filter would drop while its rules are being loaded.

    It commits the filter before the rules that set the marks, and our connections have no marks to restore.
    Only packets that it would drop are touched, so a mark that is foreseen wrongly does no harm.
    """
    ours = listing.read_all(session).get(NAME)
    if ours is None or not _scopes(ours):
        return
    lines = [f"meta nfproto ipv4 oifname {GATEWAY_DEVICES} accept"] if DEFAULT_SOURCE in ours.sets else []
    for name, version, number in _scopes(ours):
        towards = f"meta nfproto ipv{version} oifname @{name}"
        mark = f"meta mark set meta mark & {0xFFFFFFFF ^ SCOPE_MASK:#x} | {scope_mark(number):#x}"
        lines.append(f"{towards} meta mark & {SCOPE_MASK:#x} == 0 {mark}")
        unmarked_reply = f"ct direction reply ct mark & {SCOPE_MASK:#x} == 0"
        lines.append(
            f'{towards} oifname != {GATEWAY_DEVICES} oifname != "rfp-*" iifname != @{name} '
            f"ct status & dnat == 0 {unmarked_reply} {mark}"
        )
    commands = [
        *([f"flush set {TABLE} {STOCK_MARKS}"] if STOCK_MARKS in ours.sets else []),
        f"add chain {TABLE} {_CHAIN} {{ type filter hook forward priority -5; }}",
        f"flush chain {TABLE} {_CHAIN}",
        *(f"add rule {TABLE} {_CHAIN} {line}" for line in lines),
    ]
    session.apply("\n".join(commands))


def _stock_rules(session: Session) -> dict[tuple[Version, str], list[str]]:
    found: dict[tuple[Version, str], list[str]] = {}
    for backend in iptables.in_legacy(session.inside) + iptables.in_nft(session.socket):
        for name, table in iptables.save(session.inside, backend).items():
            found.setdefault((backend.version, name), []).extend(
                r for r in table.rules if r.startswith(PREFIX)
            )
    return found


def _filtered_ports(listed: dict[str, listing.Listing]) -> list[str]:
    return [key.strip('"') for one in listed.values() for key in one.table.elements.get("filtered_ports", ())]


def has_firewall(session: Session) -> bool:
    return bool(_filtered_ports(listing.read_all(session)))


def snat_connections(session: Session) -> int | None:
    """How many open connections have a source port that NAT chose. None if the namespace has no SNAT."""
    ours = listing.read_all(session).get(NAME)
    if ours is None or DEFAULT_SOURCE not in ours.sets:
        return None
    connections = conntrack.everything(session.socket) if conntrack.count(session.socket) else ()
    return sum(
        bool(each.status & conntrack.SOURCE_NAT)
        and each.reply.destination_port != each.original.source_port
        and not each.is_closed
        for each in connections
    )


def stock_is_ready(session: Session, *, filters: bool = True) -> bool:
    """Whether the stock agent has loaded a rule of each kind that our table has.

    It loads all rules of one kind together. Which ones there are may have changed since we stopped.
    `filters` is false where it applies no firewall group.
    """
    stock = _stock_rules(session)
    listed = listing.read_all(session)
    ours = listed.get(NAME)
    if not stock or ours is None:
        return bool(stock)
    # Which table has a set depends on the namespace's format.
    elements = {name: found for one in listed.values() for name, found in one.table.elements.items()}
    has = elements.get
    needs: list[tuple[object, Version, str, str]] = [
        ("untracked" in ours.hooks, 4, "raw", "--notrack"),
        ("input" in ours.hooks, 4, "nat", "-j REDIRECT"),
        ("input" in ours.hooks and (6, "filter") in stock, 6, "nat", "-j REDIRECT"),
        (has(HAIRPIN_SOURCE), 4, "nat", "--ctstate DNAT -j SNAT"),
        (has(FLOATING_SOURCES), 4, "nat", f"{PREFIX}float-snat -s"),
        (any(map(has, rules.FORWARDING_MAPS)), 4, "nat", f"{PREFIX}pf-"),
        (any(name.startswith("helper_") for name in elements), 4, "raw", "--helper"),
        (has("ndp_subnets"), 6, "filter", f"-j {PREFIX}NDP"),
        (has(stale.UNTRANSLATED_SET) and has(HAIRPIN_SOURCE), 4, "nat", "--pol ipsec"),
        # Its jumps to a group's default drop come last.
        *(
            (filters, version, "filter", f"-i {device} -j {PREFIX}fwaas-defau")
            for device in _filtered_ports(listed)
            for version in {4, *(version for version, _ in stock)}
        ),
        *((True, version, "mangle", f"{PREFIX}scope -i") for _, version, _ in _scopes(ours)),
    ]
    return all(
        any(text in rule for rule in stock.get((version, table), ()))
        for needed, version, table, text in needs
        if needed
    )


def _routed_marks(marks: dict[str, int]) -> list[tuple[Cidr, int]]:
    """The stock agent's mark for each network behind an inner device, longest prefix first."""
    inner = {
        index: marks[name]
        for index, name in socket.if_nameindex()
        if name in marks and name[:3] in ("qr-", "sg-")
    }
    with IPRoute() as netlink:
        routes = list(netlink.get_routes(family=socket.AF_INET, table=MAIN_TABLE))
    found = [
        (Cidr(f"{route.get('dst')}/{route['dst_len']}"), inner[route.get("oif")])
        for route in routes
        if route["dst_len"] and route.get("oif") in inner
    ]
    return sorted(found, key=lambda item: -item[0].length)


def _mark_connections(session: Session) -> None:
    """The stock filter lets an answer into another scope only if its connection has that scope's mark."""
    mangle = _stock_rules(session).get((4, "mangle"), [])
    marks = {match[1]: int(match[2], 16) for match in map(_DEVICE_MARK.match, mangle) if match}
    if len(set(marks.values())) < 2:
        return
    networks = _routed_marks(marks)

    def mark_of(address: str) -> int | None:
        return next((mark for network, mark in networks if network.holds(IP(address))), None)

    for connection in list(conntrack.everything(session.socket)):
        mark = mark_of(connection.original.source)
        if mark is None or connection.status & conntrack.DESTINATION_NAT:
            continue
        crosses = mark_of(connection.reply.source) not in (None, mark)
        if (crosses or connection.status & conntrack.SOURCE_NAT) and connection.mark & SCOPE_MASK != mark:
            conntrack.set_mark(session.socket, connection, mark, SCOPE_MASK)


def finish(session: Session) -> None:
    if tables := session.socket.our_tables():
        if conntrack.count(session.socket):
            _mark_connections(session)
        session.apply("\n".join(f"delete table inet {name}" for name in tables))


def floating_ips(session: Session) -> dict[str, str]:
    """The fixed address of each floating IP in our table."""
    ours = listing.read_all(session).get(NAME)
    return ours.table.elements.get(FLOATING_TARGETS, {}) if ours else {}


def consequences(session: Session, *, is_dvr: bool) -> Iterator[str]:
    """What the stock agent will do to a namespace that a hand-back cannot prevent."""
    if has_firewall(session):
        if is_dvr:
            yield "the stock agent does not filter DVR routers, so its ports will be open"
        if (count := snat_connections(session)) is not None:
            yield (
                "the stock agent forgets all connections as it loads the firewall, "
                f"which will reset those through SNAT ({count} now)"
            )
