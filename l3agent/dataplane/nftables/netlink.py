"""A bare netfilter netlink socket. pyroute2 takes longer to open one than a whole drift check may last."""

import errno
import os
import socket
import struct
from collections.abc import Iterator

from l3agent.dataplane.nftables.table import NAME
from l3agent.errors import DataplaneError

_NETLINK_NETFILTER = 12
_SO_NETNS_COOKIE = 71
_REQUEST, _ACK, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_NESTED = 0x8000
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")

_NFTABLES = 10 << 8
_GET_TABLE, _GET_CHAIN, _GET_GENERATION = _NFTABLES | 1, _NFTABLES | 4, _NFTABLES | 16
_INET = 1
_TABLE_NAME, _TABLE_FLAGS = 1, 2
_CHAIN_NAME = 3
_GENERATION_ID = 1


def attribute(kind: int, payload: bytes) -> bytes:
    return _ATTRIBUTE.pack(len(payload) + 4, kind) + payload + bytes(-len(payload) % 4)


def nested(kind: int, *members: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(members))


def attributes(data: bytes) -> dict[int, bytes]:
    found, offset = {}, 0
    while offset < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        found[kind & 0x3FFF] = data[offset + 4 : offset + length]
        offset += (length + 3) & ~3
    return found


class Socket:
    def __init__(self) -> None:
        try:
            self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        except OSError as error:
            if error.errno != errno.EPROTONOSUPPORT:
                raise
            raise DataplaneError("the kernel lacks nftables: load the nf_tables module") from None

    def close(self) -> None:
        self._socket.close()

    def _exchange(self, kind: int, flags: int, family: int, body: bytes) -> Iterator[bytes]:
        header = _HEADER.pack(_HEADER.size + 4 + len(body), kind, _REQUEST | flags, 0, 0)
        self._socket.send(header + bytes([family, 0, 0, 0]) + body)
        while True:
            data, offset = self._socket.recv(32768), 0
            while offset < len(data):
                length, answer, *_ = _HEADER.unpack_from(data, offset)
                if answer in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", data, offset + _HEADER.size)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield data[offset + _HEADER.size + 4 : offset + length]
                offset += (length + 3) & ~3

    def request(self, kind: int, family: int, body: bytes = b"") -> dict[int, bytes]:
        return attributes(b"".join(self._exchange(kind, _ACK, family, body)))

    def dump(self, kind: int, family: int, body: bytes = b"") -> Iterator[dict[int, bytes]]:
        """Read it to the end before the next request."""
        return map(attributes, self._exchange(kind, _DUMP, family, body))

    def cookie(self) -> int | None:
        """A number that no other namespace ever has. Linux before 5.14 has none."""
        try:
            return int.from_bytes(self._socket.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8), "little")
        except OSError:
            return None

    def generation(self) -> int:
        """Goes up by one with each transaction in this namespace, whoever makes it."""
        return int.from_bytes(self.request(_GET_GENERATION, 0)[_GENERATION_ID])

    def table_flags(self) -> int | None:
        """None if our table is missing. Not every libnftables lists the flags."""
        try:
            answer = self.request(_GET_TABLE, _INET, attribute(_TABLE_NAME, NAME.encode() + b"\0"))
        except FileNotFoundError:
            return None
        return int.from_bytes(answer[_TABLE_FLAGS])

    def chain_names(self, family: int) -> list[bytes]:
        return [chain[_CHAIN_NAME] for chain in self.dump(_GET_CHAIN, family)]
