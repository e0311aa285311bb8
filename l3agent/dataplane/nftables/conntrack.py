"""Lists the tracked connections of a namespace, and deletes and marks those of IPv4."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

from l3agent.dataplane.linux.netlink import attribute, attributes, nested
from l3agent.dataplane.nftables.session import NetfilterSocket
from l3agent.model.values import IP

EXPECTED, ANSWERED, SOURCE_NAT, DESTINATION_NAT = 1 << 0, 1 << 1, 1 << 4, 1 << 5

_CONNTRACK = 1 << 8
_UPDATE, _GET, DELETE = _CONNTRACK | 0, _CONNTRACK | 1, _CONNTRACK | 2
_GET_STATISTICS, _ENTRIES = _CONNTRACK | 5, 1
_ORIGINAL, _REPLY, STATUS, _MARK, _ID, _ZONE = 1, 2, 3, 8, 12, 18
_PROTOCOL_INFO, _TIMESTAMP, _START, _STOP = 4, 20, 1, 2
_TCP_INFO = _TCP_STATE = 1
_TIME_WAIT, _CLOSE = b"\7", b"\x08"
_MARK_MASK, _FILTER, _STATUS_MASK = 21, 25, 26
_ADDRESSES, _PROTOCOL = 1, 2
# The numbers of the two addresses in a tuple are also their bits in a filter.
_SOURCE, _DESTINATION, _SOURCE_6, _DESTINATION_6 = 1, 2, 3, 4
_PROTOCOL_NUMBER, _SOURCE_PORT, _DESTINATION_PORT, _ICMP_ID = 1, 2, 3, 4

End = Literal["source", "destination", "reply destination"]
_ENDS = {
    "source": (_ORIGINAL, _SOURCE),
    "destination": (_ORIGINAL, _DESTINATION),
    "reply destination": (_REPLY, _DESTINATION),
}


class Flow(NamedTuple):
    source: IP
    destination: IP
    protocol: int
    source_port: int
    destination_port: int


class Connection(NamedTuple):
    original: Flow
    reply: Flow
    status: int
    mark: int
    # The attributes that name it to the kernel.
    key: bytes
    # As the kernel sent them. They are seldom needed.
    protocol_info: bytes = b""

    @property
    def is_closed(self) -> bool:
        tcp = attributes(attributes(self.protocol_info).get(_TCP_INFO, b""))
        return tcp.get(_TCP_STATE) in (_TIME_WAIT, _CLOSE)


def _flow(data: bytes) -> Flow:
    parts = attributes(data)
    addresses, protocol = attributes(parts[_ADDRESSES]), attributes(parts[_PROTOCOL])
    echo_id = protocol.get(_ICMP_ID, b"")
    return Flow(
        IP.from_bytes(addresses.get(_SOURCE) or addresses[_SOURCE_6]),
        IP.from_bytes(addresses.get(_DESTINATION) or addresses[_DESTINATION_6]),
        protocol[_PROTOCOL_NUMBER][0],
        int.from_bytes(protocol.get(_SOURCE_PORT, echo_id)),
        int.from_bytes(protocol.get(_DESTINATION_PORT, echo_id)),
    )


def _dump(netlink: NetfilterSocket, selection: bytes, family: int = socket.AF_INET) -> Iterator[Connection]:
    for entry in netlink.dump(_GET, family, selection):
        key = nested(_ORIGINAL, entry[_ORIGINAL])
        key += b"".join(attribute(kind, entry[kind]) for kind in (_ID, _ZONE) if kind in entry)
        status, mark = int.from_bytes(entry[STATUS]), int.from_bytes(entry.get(_MARK, b""))
        yield Connection(
            _flow(entry[_ORIGINAL]), _flow(entry[_REPLY]), status, mark, key, entry.get(_PROTOCOL_INFO, b"")
        )


def flows_and_times(entry: dict[int, bytes]) -> tuple[Flow, Flow, float | None, float | None]:
    """An event's original and reply direction, and when the connection began and ended, if that is known."""
    times = attributes(entry.get(_TIMESTAMP, b""))
    start, stop = (int.from_bytes(times.get(key, b"")) / 1e9 or None for key in (_START, _STOP))
    return _flow(entry[_ORIGINAL]), _flow(entry[_REPLY]), start, stop


def count_and_limit() -> tuple[int, int]:
    """For the namespace that this thread has entered. The limit holds for each namespace on its own."""
    return _sysctl("count"), _sysctl("max")


def _sysctl(name: str) -> int:
    try:
        with open(f"/proc/sys/net/netfilter/nf_conntrack_{name}", "rb", buffering=0) as file:
            return int(file.read(32))
    except FileNotFoundError:
        return 0


def count(netlink: NetfilterSocket) -> int:
    """Ask before a dump, which walks the table of the whole host however few entries this namespace has.

    To find the sysctl, the kernel would go through all namespaces.
    """
    return int.from_bytes(netlink.request(_GET_STATISTICS, socket.AF_UNSPEC)[_ENTRIES])


def everything(netlink: NetfilterSocket, family: int = socket.AF_INET) -> Iterator[Connection]:
    return _dump(netlink, b"", family)


def _selection(end: End, address: str) -> bytes:
    direction, field = _ENDS[end]
    value = nested(direction, nested(_ADDRESSES, attribute(field, socket.inet_aton(address))))
    return value + nested(_FILTER, attribute(direction, struct.pack("=I", field)))


def with_address(netlink: NetfilterSocket, end: End, address: str) -> Iterator[Connection]:
    """Old kernels ignore this filter and the next ones, so callers check what they get."""
    return _dump(netlink, _selection(end, address))


def entries_with_address(netlink: NetfilterSocket, end: End, address: str) -> Iterator[dict[int, bytes]]:
    """The same in the form of events."""
    return netlink.dump(_GET, socket.AF_INET, _selection(end, address))


def without_status(netlink: NetfilterSocket, bits: int) -> Iterator[Connection]:
    return _dump(netlink, attribute(STATUS, bytes(4)) + attribute(_STATUS_MASK, bits.to_bytes(4)))


def delete(netlink: NetfilterSocket, connection: Connection) -> None:
    with contextlib.suppress(FileNotFoundError):
        netlink.request(DELETE, socket.AF_INET, connection.key)


def set_mark(netlink: NetfilterSocket, connection: Connection, mark: int, mask: int) -> None:
    value = attribute(_MARK, mark.to_bytes(4)) + attribute(_MARK_MASK, mask.to_bytes(4))
    with contextlib.suppress(FileNotFoundError):
        netlink.request(_UPDATE, socket.AF_INET, connection.key + value)
