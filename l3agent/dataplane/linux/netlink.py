"""The two ways into one namespace's rtnetlink.

pyroute2 encodes the writes. It does not decode the reads: every restart and drift check reads everything,
and decoding all the attributes takes over ten times as long as picking out the few that count.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.sysctls import Sysctls
from l3agent.errors import DataplaneError

_SOL_NETLINK, _NETLINK_GET_STRICT_CHK = 270, 12
_REQUEST, _ACK, _DUMP_INTERRUPTED, _DUMP = 0x1, 0x4, 0x10, 0x300
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_ATTRIBUTE_TYPE_MASK = 0x3FFF
_DUMP_ATTEMPTS = 10
# The kernel's answers to a filter that nothing can match.
_NOTHING_THERE = (errno.ENOENT, errno.ENODEV, errno.EAFNOSUPPORT)

FAMILY = {4: socket.AF_INET, 6: socket.AF_INET6}
VERSION = {int(socket.AF_INET): 4, int(socket.AF_INET6): 6}


def attribute(kind: int, value: bytes | int) -> bytes:
    data = struct.pack("=I", value) if isinstance(value, int) else value
    return _ATTRIBUTE.pack(len(data) + 4, kind) + data + bytes(-len(data) % 4)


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


class Netlink:
    """Without a name, it is for the namespace of the thread that makes it. Lent sysctls stay open."""

    def __init__(self, namespace: str | None = None, lent_sysctls: Sysctls | None = None) -> None:
        self._namespace = namespace
        with self.entered():
            self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.setsockopt(_SOL_NETLINK, _NETLINK_GET_STRICT_CHK, 1)
        self._sequence = 0
        self._own_sysctls = Sysctls()
        self.sysctls = lent_sysctls or self._own_sysctls

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return netns.entered(self._namespace) if self._namespace else contextlib.nullcontext()

    @property
    def write(self) -> Any:
        from l3agent.dataplane.linux.writer import Writer

        return Writer(self._acknowledged)

    def _send(self, kind: int, flags: int, body: bytes) -> None:
        self._sequence += 1
        self._socket.send(_HEADER.pack(len(body) + 16, kind, _REQUEST | flags, self._sequence, 0) + body)

    def _acknowledged(self, kind: int, flags: int, body: bytes) -> int:
        self._send(kind, flags | _ACK, body)
        while True:
            data = self._socket.recv(65536)
            _, reply_kind, _, sequence, _ = _HEADER.unpack_from(data)
            if (reply_kind, sequence) == (_ERROR, self._sequence):
                return -int(struct.unpack_from("=i", data, _HEADER.size)[0])

    def _replies(self, kind: int, flags: int, body: bytes) -> Iterator[tuple[int, bytes]]:
        self._send(kind, flags, body)
        while True:
            data, offset = self._socket.recv(65536), 0
            while offset < len(data):
                length, reply_kind, reply_flags, sequence, _ = _HEADER.unpack_from(data, offset)
                payload = data[offset + 16 : offset + length]
                offset += (length + 3) & ~3
                if sequence != self._sequence:
                    continue
                if reply_kind in (_ERROR, _DONE):
                    code = -struct.unpack_from("=i", payload)[0]
                    if code and code not in _NOTHING_THERE:
                        raise OSError(code, f"netlink request {kind}: {os.strerror(code)}")
                    return
                yield reply_flags, payload

    def get(self, kind: int, body: bytes) -> bytes | None:
        return next((payload for _, payload in self._replies(kind, 0, body)), None)

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        for _ in range(_DUMP_ATTEMPTS):
            replies = list(self._replies(kind, _DUMP, body))
            if not any(flags & _DUMP_INTERRUPTED for flags, _ in replies):
                return [payload for _, payload in replies]
        raise DataplaneError("the kernel's state kept changing while it was read")

    def close(self) -> None:
        self._socket.close()
        self._own_sysctls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


class NoNamespace(Netlink):
    """What a dry run reads in place of a namespace that would be new."""

    def __init__(self) -> None:
        self._namespace = None
        self.sysctls = Sysctls()

    def _replies(self, kind: int, flags: int, body: bytes) -> Iterator[tuple[int, bytes]]:
        return iter(())

    def close(self) -> None:
        pass
