"""Ends the connections whose translation the rules no longer give.

NAT is decided at a connection's first packet. So the transaction that changes a translation also notes its
address in a set, which goes only once the connections have been checked: a crash between loses nothing.
"""

import bisect
import itertools
import re
import zlib
from collections.abc import Collection, Iterable, Mapping

from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.conntrack import ANSWERED, DESTINATION_NAT, EXPECTED, SOURCE_NAT, Connection
from l3agent.dataplane.nftables.difference import differing
from l3agent.dataplane.nftables.rules import FORWARDING_MAPS, PROTOCOLS
from l3agent.dataplane.nftables.session import NetfilterSocket
from l3agent.dataplane.nftables.table import (
    DEFAULT_SOURCE,
    FLOATING_SOURCES,
    FLOATING_TARGETS,
    HAIRPIN_SOURCE,
    Table,
)
from l3agent.model.values import IP
from l3agent.state.feature_table import PrefixSets
from l3agent.state.nat import Forwarding, NatAndScopes

UNTRANSLATED_SET = "untranslated_pairs"
# A number, and a prefix's first and last address. The local prefixes of one `PrefixSets` have an even number
# that is made of all its prefixes, and its peer's have the next.
_PAIR_TYPE = "mark . ipv4_addr . ipv4_addr"
_ADDRESS = r"[0-9]{1,3}(\.[0-9]{1,3}){3}"
_PAIR = re.compile(rf"[0-9]+ \. {_ADDRESS} \. {_ADDRESS}")
# External addresses whose translation changed, and inner ones that now have one; and `untranslated` pairs
# that have come or gone.
ADDRESSES, SOURCES, PAIRS = MARKERS = "stale_addresses", "stale_sources", "stale_pairs"
ANY_SOURCE = "0.0.0.0"
_IPV4 = re.compile(r"[0-9]{1,3}(\.[0-9]{1,3}){3}")
_NAT_CHAINS = ("source_nat", "destination_nat")
# Each filtered dump walks the host's whole table, so one plain dump is better for many addresses,
# and for few connections.
_MAX_FILTERED, _FEW_CONNECTIONS = 4, 1000
_NAT = SOURCE_NAT | DESTINATION_NAT
# These break if their addresses change. So they keep any translation that still works.
_STREAMS = {PROTOCOLS[name] for name in ("tcp", "sctp", "dccp")}


def record_untranslated(table: Table, untranslated: Iterable[PrefixSets]) -> None:
    elements = (
        f"{zlib.crc32(repr(sets).encode()) & ~1 | side} . {prefix.ip} . {prefix.last}"
        for sets in untranslated
        for side, prefixes in enumerate((sets.local, sets.peer))
        for prefix in prefixes
    )
    table.add_set(UNTRANSLATED_SET, _PAIR_TYPE, dict.fromkeys(elements, ""))


def recorded_untranslated(tables: Mapping[str, Table], names: Iterable[str]) -> set[str]:
    return {
        key for name in names if name in tables for key in tables[name].elements.get(UNTRANSLATED_SET, ())
    }


class _Pairs:
    """Tells whether a connection is between the two sides of any of the recorded sets."""

    def __init__(self, elements: Iterable[str]) -> None:
        self._ranges: dict[int, list[tuple[int, int]]] = {}
        for element in filter(_PAIR.fullmatch, elements):
            number, first, last = element.split(" . ")
            self._ranges.setdefault(int(number), []).append((IP(first).number, IP(last).number))
        for ranges in self._ranges.values():
            ranges.sort()

    def _has(self, side: int, address: int) -> bool:
        ranges = self._ranges.get(side, [])
        place = bisect.bisect(ranges, address, key=lambda each: each[0])
        return place > 0 and address <= ranges[place - 1][1]

    def hold(self, connection: Connection) -> bool:
        source, destination = IP(connection.original.source).number, IP(connection.reply.source).number
        return any(self._has(side, source) and self._has(side ^ 1, destination) for side in self._ranges)


def _changed(have: Table, want: Table, name: str) -> tuple[dict[str, str], dict[str, str]]:
    return differing(have.elements.get(name, {}), want.elements.get(name, {}))


def mark(have: Table, want: Table, *, repairing: bool, tracking: bool) -> None:
    """Add to `want` the markers that `have` still holds, and those for the step between the two."""
    addresses, sources = set(have.elements.get(ADDRESSES, ())), set(have.elements.get(SOURCES, ()))
    old_targets, new_targets = _changed(have, want, FLOATING_TARGETS)
    old_sources, new_sources = _changed(have, want, FLOATING_SOURCES)
    addresses.update(old_targets, old_sources.values())
    for name in (DEFAULT_SOURCE, HAIRPIN_SOURCE):
        addresses.update(_changed(have, want, name)[0].values())
    for name in FORWARDING_MAPS:
        addresses.update(key.partition(" ")[0] for key in itertools.chain(*_changed(have, want, name)))

    # Connections that began while a translation was missing would stay without it.
    if tracking:
        sources.update(new_sources)
        addresses.update(new_targets)
        rules_differ = any(have.chains.get(name) != want.chains.get(name) for name in _NAT_CHAINS)
        if (repairing and rules_differ) or _changed(have, want, DEFAULT_SOURCE)[1]:
            sources.add(ANY_SOURCE)

    for name, marked in ((ADDRESSES, addresses), (SOURCES, sources)):
        if valid := sorted(filter(_IPV4.fullmatch, marked)):
            want.add_set(name, "ipv4_addr", dict.fromkeys(valid, ""))


def mark_pairs(have: Table, want: Table, changed: set[str], *, tracking: bool) -> None:
    if marked := {*have.elements.get(PAIRS, ()), *(changed if tracking else ())}:
        want.add_set(
            PAIRS,
            _PAIR_TYPE,
            dict.fromkeys(sorted(filter(_PAIR.fullmatch, marked)), ""),
        )


class Translations:
    """What the NAT rules would do to a connection that began now."""

    def __init__(self, wanted: NatAndScopes, exempt: Iterable[str] = ()) -> None:
        self._exempt = _Pairs(exempt)
        routed = wanted.routed_devices
        self._inner = [
            (range(item.cidr.network.ip.number, item.cidr.last.number + 1), item.device in routed)
            for item in wanted.inner_addresses
        ]
        self._targets: dict[str, str] = {ip.address: ip.fixed for ip in reversed(wanted.floating)}
        self._gateway, self._fixed = wanted.gateway, set(self._targets.values())
        self._forwardings: dict[tuple[str, int], list[Forwarding]] = {}
        for item in wanted.forwardings or ():
            self._forwardings.setdefault((item.address, PROTOCOLS[item.protocol]), []).append(item)

    def _is_default_source(self, address: str) -> bool:
        return self._gateway is not None and self._gateway.snat and self._gateway.address == address

    def would_translate(self, connection: Connection) -> bool:
        """Whether the connection would get NAT. If in doubt, yes."""
        asked = connection.original
        if asked.destination in self._targets or (asked.destination, asked.protocol) in self._forwardings:
            return True
        source, destination = IP(asked.source).number, IP(asked.destination).number
        if any(destination in subnet for subnet, _ in self._inner) or self._exempt.hold(connection):
            return False
        in_external_scope = any(source in subnet for subnet, is_routed in self._inner if is_routed)
        return asked.source in self._fixed or bool(
            self._gateway and self._gateway.snat and not in_external_scope
        )

    def contradicts_exemptions(self, connection: Connection) -> bool:
        """Whether it has source NAT and is now exempt, or the reverse. One to a floating IP is neither."""
        if connection.status & _NAT:
            return not connection.status & DESTINATION_NAT and self._exempt.hold(connection)
        return self.would_translate(connection)

    def has_better_source(self, connection: Connection) -> bool:
        """Whether it has the default SNAT, and its sender has since got a floating IP."""
        is_default = connection.status & _NAT == SOURCE_NAT and self._is_default_source(
            connection.reply.destination
        )
        return is_default and connection.original.source in self._fixed

    def keep_destination(self, connection: Connection) -> bool:
        asked, answering = connection.original, connection.reply
        if asked.destination in self._targets:
            return self._targets[asked.destination] == answering.source
        port = asked.destination_port
        for item in self._forwardings.get((asked.destination, asked.protocol), ()):
            if item.first <= port <= item.last:
                return (item.target, item.port_for(port)) == (answering.source, answering.source_port)
        # A helper, such as FTP's, lets the far end connect back through the default SNAT.
        return bool(connection.status & EXPECTED) and self._is_default_source(asked.destination)

    def keep_source(self, connection: Connection) -> bool:
        address = connection.reply.destination
        if address in self._targets:
            return self._targets[address] == connection.original.source
        if connection.status & DESTINATION_NAT and self._gateway and self._gateway.address == address:
            return True
        if connection.status & EXPECTED and any(address == forwarded for forwarded, _ in self._forwardings):
            return True
        return self._is_default_source(address)


def _candidates(
    netlink: NetfilterSocket, count: int, addresses: Collection[str], sources: Collection[str]
) -> Iterable[Connection]:
    if max(len(addresses), len(sources)) > _MAX_FILTERED or count < _FEW_CONNECTIONS:
        yield from conntrack.everything(netlink)
        return
    for address in addresses:
        yield from conntrack.with_address(netlink, "destination", address)
        yield from conntrack.with_address(netlink, "reply destination", address)
    for address in sources:
        if address == ANY_SOURCE:
            yield from conntrack.without_status(netlink, _NAT)
        else:
            yield from conntrack.with_address(netlink, "source", address)


def sweep(
    netlink: NetfilterSocket,
    wanted: NatAndScopes,
    addresses: Collection[str],
    sources: Collection[str] = (),
    exempt: Iterable[str] = (),
) -> None:
    """`exempt` are the `untranslated` pairs."""
    if not (count := conntrack.count(netlink)):
        return
    now = Translations(wanted, exempt)

    def is_stale(connection: Connection) -> bool:
        if connection.original.destination in addresses and not now.keep_destination(connection):
            return True
        if connection.reply.destination in addresses and not now.keep_source(connection):
            return True
        if ANY_SOURCE not in sources and connection.original.source not in sources:
            return False
        if connection.original.protocol in _STREAMS:
            return not connection.status & (_NAT | ANSWERED)
        # An entry without NAT still lets its answers through a filter that keeps state.
        return (
            now.has_better_source(connection) if connection.status & _NAT else now.would_translate(connection)
        )

    for connection in list(filter(is_stale, _candidates(netlink, count, addresses, sources))):
        conntrack.delete(netlink, connection)


def sweep_pairs(
    netlink: NetfilterSocket, wanted: NatAndScopes, changed: Collection[str], exempt: Iterable[str]
) -> None:
    """End the connections that were begun before `untranslated` prefixes came or went."""
    if changed and conntrack.count(netlink):
        touched = filter(_Pairs(changed).hold, conntrack.everything(netlink))
        for connection in list(filter(Translations(wanted, exempt).contradicts_exemptions, touched)):
            conntrack.delete(netlink, connection)
