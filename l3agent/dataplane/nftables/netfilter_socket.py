"""Questions to nftables and conntrack that need no libnftables."""

import errno
import socket
from collections.abc import Iterator

from pyroute2.netlink import NETLINK_NETFILTER

from l3agent.dataplane.linux.netlink_socket import NetlinkSocket, attributes, text
from l3agent.dataplane.linux.netns import Entered
from l3agent.dataplane.nftables.table import is_ours
from l3agent.errors import DataplaneError
from l3agent.state.usage import Count

# Each message starts with its family, a version and a resource id.
HEADER_SIZE = 4
_NFTABLES = 10 << 8
NEW_GENERATION = _NFTABLES | 15
_GET_TABLE, _GET_CHAIN, _GET_GENERATION = _NFTABLES | 1, _NFTABLES | 4, _NFTABLES | 16
_GET_OBJECT = _NFTABLES | 19
_OBJECT_TABLE, _OBJECT_NAME, _OBJECT_TYPE, _OBJECT_DATA = 1, 2, 3, 4
_COUNTER, _BYTES, _PACKETS = 1, 1, 2
INET, NETDEV = 1, 5
_TABLE_NAME, _TABLE_FLAGS = 1, 2
_CHAIN_TABLE, _CHAIN_NAME, _CHAIN_USE = 1, 3, 6
GENERATION_ID, GENERATION_PROGRAM = 1, 3


def _header(family: int) -> bytes:
    return bytes([family]).ljust(HEADER_SIZE, b"\0")


class NetfilterSocket:
    def __init__(self, inside: Entered) -> None:
        try:
            self._socket = NetlinkSocket(inside, NETLINK_NETFILTER)
        except OSError as error:
            if error.errno != errno.EPROTONOSUPPORT:
                raise
            raise DataplaneError("the kernel lacks nftables", "load the nf_tables module") from None
        self.cookie, self.close = self._socket.cookie, self._socket.close

    def request(self, kind: int, family: int, body: bytes = b"") -> dict[int, bytes]:
        return attributes(self._socket.request(kind, _header(family) + body), HEADER_SIZE)

    def dump(self, kind: int, family: int, body: bytes = b"") -> Iterator[dict[int, bytes]]:
        """Read it to the end before the next request."""
        return (attributes(reply, HEADER_SIZE) for reply in self._socket.stream(kind, _header(family) + body))

    def generation(self) -> int:
        """Goes up by one with each transaction in this namespace, whoever makes it."""
        return int.from_bytes(self.request(_GET_GENERATION, 0)[GENERATION_ID])

    def tables(self, family: int) -> dict[str, int]:
        """With their flags, which not every libnftables lists."""
        return {text(t[_TABLE_NAME]): int.from_bytes(t[_TABLE_FLAGS]) for t in self.dump(_GET_TABLE, family)}

    def our_tables(self) -> dict[str, int]:
        return {name: flags for name, flags in self.tables(INET).items() if is_ours(name)}

    def has_iptables(self) -> bool:
        """Whether there is a table of the families that iptables-nft uses."""
        return any(list(self.dump(_GET_TABLE, family)) for family in (socket.AF_INET, socket.AF_INET6))

    def chain_names(self, family: int) -> list[bytes]:
        return [chain[_CHAIN_NAME] for chain in self.dump(_GET_CHAIN, family)]

    def rule_count(self, table: str) -> int:
        """About how many rules an `inet` table has. Each jump counts twice."""
        chains = self.dump(_GET_CHAIN, INET)
        return sum(
            int.from_bytes(chain[_CHAIN_USE]) for chain in chains if text(chain[_CHAIN_TABLE]) == table
        )

    def counters(self) -> dict[str, Count]:
        """Those of our tables, by name."""
        found = {}
        for item in self.dump(_GET_OBJECT, INET):
            if int.from_bytes(item[_OBJECT_TYPE]) == _COUNTER and is_ours(text(item[_OBJECT_TABLE])):
                values = attributes(item[_OBJECT_DATA])
                found[text(item[_OBJECT_NAME])] = Count(
                    int.from_bytes(values[_BYTES]), int.from_bytes(values[_PACKETS])
                )
        return found
