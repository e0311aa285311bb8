"""The one netlink socket, for routing and for netfilter.

pyroute2 does not decode the replies: every restart and drift check reads everything, and decoding all the
attributes takes over ten times as long as picking out the few that count.
"""

import contextlib
import errno
import os
import random
import socket
import struct
import time
from collections.abc import Container, Iterator
from typing import NamedTuple

import pyroute2.netlink

from l3agent.dataplane.linux.netns import Entered, high_socket
from l3agent.errors import DataplaneError

# The kernel names the writer's socket in its events. Others have a pid or a negative number as their name.
OWN_PORT, OWN_PORT_MASK = 0x6C000000, 0xFF000000
SOL_NETLINK = 270

_GET_STRICT_CHECK, _SO_NETNS_COOKIE = 12, 71
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_NESTED, _ATTRIBUTE_TYPE_MASK = 0x8000, 0x3FFF
_ENDINGS = (pyroute2.netlink.NLMSG_ERROR, pyroute2.netlink.NLMSG_DONE)
# The kernel's answers to a filter that nothing can match.
_NOTHING_THERE = (errno.ENOENT, errno.ENODEV, errno.EAFNOSUPPORT)
# New devices get their addresses and carriers for some seconds, and each of those interrupts a dump.
_DUMP_TIMEOUT = 20


def attribute(kind: int, value: bytes | int) -> bytes:
    data = struct.pack("=I", value) if isinstance(value, int) else value
    return _ATTRIBUTE.pack(len(data) + 4, kind) + data + bytes(-len(data) % 4)


def nested(kind: int, *members: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(members))


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    found, end, unpack = {}, len(data), _ATTRIBUTE.unpack_from
    while offset < end:
        length, kind = unpack(data, offset)
        found[kind & _ATTRIBUTE_TYPE_MASK] = data[offset + 4 : offset + length]
        offset += (length + 3) & ~3
    return found


def number(data: bytes | None) -> int:
    return int(struct.unpack_from("=I", data)[0]) if data else 0


def text(data: bytes | None) -> str:
    return data.rstrip(b"\0").decode(errors="replace") if data else ""


def address(data: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(data) == 4 else socket.AF_INET6, data)


class Notification(NamedTuple):
    kind: int
    # The socket whose request caused it, or 0.
    sender: int
    payload: bytes


def notifications(datagram: bytes) -> Iterator[Notification]:
    while datagram:
        yield (first := notification(datagram))
        datagram = datagram[(_HEADER.size + len(first.payload) + 3) & ~3 :]


def notification(datagram: bytes) -> Notification:
    length, kind, _, _, sender = _HEADER.unpack_from(datagram)
    return Notification(kind, sender, datagram[_HEADER.size : length])


class NetlinkSocket:
    """It works on the namespace in which it was made, and keeps that alive until it is closed."""

    def __init__(self, inside: Entered, protocol: int) -> None:
        inside.verify()
        self._socket = high_socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._socket.setsockopt(SOL_NETLINK, _GET_STRICT_CHECK, 1)
        self._sequence = 0
        self._bind()

    def _bind(self) -> None:
        while True:
            try:
                return self._socket.bind((OWN_PORT | random.getrandbits(24), 0))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise

    @property
    def receiver(self) -> socket.socket:
        """For what the kernel sends unasked."""
        return self._socket

    def cookie(self) -> int | None:
        """A number that no other namespace ever has. Linux before 5.14 has none."""
        with contextlib.suppress(OSError):
            return int.from_bytes(self._socket.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8), "little")
        return None

    def _exchange(
        self, kind: int, flags: int, body: bytes, harmless: Container[int] = ()
    ) -> Iterator[tuple[int, bytes | None]]:
        """The flags and payload of each reply. The last has no payload."""
        self._sequence += 1
        flags |= pyroute2.netlink.NLM_F_REQUEST
        self._socket.send(_HEADER.pack(len(body) + _HEADER.size, kind, flags, self._sequence, 0) + body)
        while True:
            data, offset = self._socket.recv(65536), 0
            while offset < len(data):
                length, reply_kind, reply_flags, sequence, _ = _HEADER.unpack_from(data, offset)
                payload = data[offset + _HEADER.size : offset + length]
                offset += (length + 3) & ~3
                if sequence != self._sequence:
                    continue
                if reply_kind in _ENDINGS:
                    code = -struct.unpack_from("=i", payload)[0]
                    if code and code not in harmless:
                        raise OSError(code, os.strerror(code))
                    yield reply_flags, None
                    return
                yield reply_flags, payload

    def request(self, kind: int, body: bytes, flags: int = 0) -> bytes:
        """Returns the answer, if there is one, once the kernel has acknowledged the request."""
        return b"".join(
            payload or b"" for _, payload in self._exchange(kind, flags | pyroute2.netlink.NLM_F_ACK, body)
        )

    def get(self, kind: int, body: bytes) -> bytes | None:
        return next(self._exchange(kind, 0, body, _NOTHING_THERE))[1]

    def stream(self, kind: int, body: bytes) -> Iterator[bytes]:
        """A dump of what never stands still. Read it to the end before the next request."""
        return (payload for _, payload in self._exchange(kind, pyroute2.netlink.NLM_F_DUMP, body) if payload)

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        """It is read again if the kernel's state changed meanwhile."""
        began = time.monotonic()
        while True:
            replies = list(self._exchange(kind, pyroute2.netlink.NLM_F_DUMP, body, _NOTHING_THERE))
            if not any(flags & pyroute2.netlink.NLM_F_DUMP_INTR for flags, _ in replies):
                return [payload for _, payload in replies if payload]
            if (waited := time.monotonic() - began) > _DUMP_TIMEOUT:
                raise DataplaneError("the kernel's state kept changing while it was read")
            time.sleep(min(waited, 0.1))

    def close(self) -> None:
        self._socket.close()
