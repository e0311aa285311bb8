"""The prefixes that a feature keeps from NAT, as its table records them for the next pass."""

import bisect
import re
import zlib
from collections.abc import Iterable, Mapping

from l3agent.dataplane.nftables.conntrack import Connection
from l3agent.dataplane.nftables.table import Table
from l3agent.model.values import IP
from l3agent.state.feature_table import PrefixSets

SET = "untranslated_pairs"
# A number, and a prefix's first and last address. The local prefixes of one `PrefixSets` have an even number
# that is made of all its prefixes, and its peer's have the next.
TYPE = "mark . ipv4_addr . ipv4_addr"
_ADDRESS = r"[0-9]{1,3}(\.[0-9]{1,3}){3}"
ELEMENT = re.compile(rf"[0-9]+ \. {_ADDRESS} \. {_ADDRESS}")


def record(table: Table, untranslated: Iterable[PrefixSets]) -> None:
    elements = (
        f"{zlib.crc32(repr(sets).encode()) & ~1 | side} . {prefix.ip} . {prefix.last}"
        for sets in untranslated
        for side, prefixes in enumerate((sets.local, sets.peer))
        for prefix in prefixes
    )
    table.add_set(SET, TYPE, dict.fromkeys(elements, ""))


def recorded(tables: Mapping[str, Table], names: Iterable[str]) -> set[str]:
    return {key for name in names if name in tables for key in tables[name].elements.get(SET, ())}


class Pairs:
    """Tells whether a connection is between the two sides of any of the recorded sets."""

    def __init__(self, elements: Iterable[str]) -> None:
        self._ranges: dict[int, list[tuple[int, int]]] = {}
        for element in filter(ELEMENT.fullmatch, elements):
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
