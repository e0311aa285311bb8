"""The pairs of prefixes that a feature keeps from NAT, and the connections that a change of them outdates."""

import contextlib
from collections.abc import Collection, Iterable, Mapping

from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.conntrack import DESTINATION_NAT, SOURCE_NAT, Connection
from l3agent.dataplane.nftables.netfilter_socket import NetfilterSocket
from l3agent.dataplane.nftables.table import Table
from l3agent.model.router import PrefixPair
from l3agent.model.values import IP

SET = "untranslated_pairs"
# Each prefix as its first and last address. Unlike intervals, these may overlap.
TYPE = " . ".join(["ipv4_addr"] * 4)


def record(table: Table, pairs: Iterable[PrefixPair]) -> None:
    ends = ((pair.local.ip, pair.local.last, pair.peer.ip, pair.peer.last) for pair in pairs)
    table.add_set(SET, TYPE, dict.fromkeys(map(" . ".join, ends), ""))


def recorded(tables: Mapping[str, Table], names: Iterable[str]) -> set[str]:
    return {key for name in names if name in tables for key in tables[name].elements.get(SET, ())}


class Pairs:
    def __init__(self, elements: Iterable[str]) -> None:
        self._peers: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for element in elements:
            # Another program may have written it.
            with contextlib.suppress(ValueError):
                first, last, peer_first, peer_last = (IP(text).number for text in element.split(" . "))
                self._peers.setdefault((first, last), []).append((peer_first, peer_last))

    def hold(self, connection: Connection) -> bool:
        ends = IP(connection.original.source).number, IP(connection.reply.source).number
        return any(
            peer_first <= peer <= peer_last
            for local, peer in (ends, ends[::-1])
            for (first, last), peers in self._peers.items()
            if first <= local <= last
            for peer_first, peer_last in peers
        )


def sweep(netlink: NetfilterSocket, changed: Collection[str], current: Collection[str]) -> None:
    """In a changed pair, a connection goes if it is translated and must not be, or the reverse."""
    if not changed or not conntrack.count(netlink):
        return
    touched, now = Pairs(changed), Pairs(current)
    for connection in list(filter(touched.hold, conntrack.everything(netlink))):
        if bool(connection.status & (SOURCE_NAT | DESTINATION_NAT)) == now.hold(connection):
            conntrack.delete(netlink, connection)
