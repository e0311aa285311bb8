"""Netlink: the one socket for routing and for netfilter, and the way to a namespace's kernel objects.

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
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple, Self

import pyroute2.netlink
from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.fibmsg import FR_ACT_TO_TBL, fibmsg
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netns import Entered, high_socket
from l3agent.dataplane.linux.sysctls import Sysctls
from l3agent.errors import DataplaneError
from l3agent.model.components import NamespaceId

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
_FLAGS = {
    "add": pyroute2.netlink.NLM_F_CREATE | pyroute2.netlink.NLM_F_EXCL,
    "append": pyroute2.netlink.NLM_F_CREATE | pyroute2.netlink.NLM_F_APPEND,
    "replace": pyroute2.netlink.NLM_F_CREATE | pyroute2.netlink.NLM_F_REPLACE,
    "set": 0,
    "del": 0,
}
_HEADER_SIZE = 16
_MAIN_TABLE, _STATIC, _UNICAST = 254, 4, 1
FAMILY = {4: socket.AF_INET, 6: socket.AF_INET6}
VERSION = {int(socket.AF_INET): 4, int(socket.AF_INET6): 6}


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
    """A socket on the namespace in which it was made, which it keeps alive until it is closed."""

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
        """The socket itself, for what the kernel sends unasked."""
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
        """Read a whole dump, and again if the kernel's state changed meanwhile."""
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


def _family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _attrs(prefix: str, values: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f"{prefix}_{name.upper()}", value) for name, value in values.items()]


class Writer:
    """Writes to rtnetlink, with the commands and keywords of pyroute2's `IPRoute` that we use.

    pyroute2 encodes the messages. `IPRoute` itself would add an event loop for each namespace, and take
    several times as long to sort out a call's keywords as the encoding takes.
    """

    def __init__(self, netlink_socket: NetlinkSocket) -> None:
        self._socket = netlink_socket

    def _send(self, command: str, new: int, message: Any, **fields: object) -> None:
        message.update(fields)
        message.encode()
        # The type that deletes follows the one that adds.
        kind = new + 1 if command == "del" else new
        self._socket.request(kind, bytes(message.data[_HEADER_SIZE:]), _FLAGS[command])

    def link(
        self,
        command: str,
        *,
        index: int = 0,
        state: str | None = None,
        kind: str | None = None,
        peer: dict[str, Any] | None = None,
        **values: Any,
    ) -> None:
        own = _attrs("IFLA", {name: values.pop(name) for name in list(values) if name.startswith("br_")})
        if peer:
            own.append(("VETH_INFO_PEER", {"attrs": _attrs("IFLA", peer)}))
        if kind:
            values["linkinfo"] = {"attrs": _attrs("IFLA_INFO", {"kind": kind, "data": {"attrs": own}})}
        flags, change = IFF_UP if state == "up" else 0, IFF_UP if state else 0
        attrs = _attrs("IFLA", values)
        self._send(
            command, rtnl.RTM_NEWLINK, ifinfmsg(), index=index, flags=flags, change=change, attrs=attrs
        )

    def addr(self, command: str, *, index: int, address: str, prefixlen: int, **values: Any) -> None:
        attrs = _attrs("IFA", {"local": address, "address": address, **values})
        fields = {"family": _family(address), "index": index, "prefixlen": prefixlen}
        self._send(command, rtnl.RTM_NEWADDR, ifaddrmsg(), attrs=attrs, **fields)

    def route(self, command: str, *, dst: str, table: int = _MAIN_TABLE, **values: Any) -> None:
        address, _, length = dst.partition("/")
        defaults = {"family": _family(address), "proto": _STATIC, "scope": 0, "type": _UNICAST, "flags": 0}
        fields = {name: values.pop(name, default) for name, default in defaults.items()}
        if "multipath" in values:
            values["multipath"] = [
                {"oif": hop["oif"], "attrs": [("RTA_GATEWAY", hop["gateway"])] if "gateway" in hop else []}
                for hop in values["multipath"]
            ]
        attrs = _attrs("RTA", {"dst": address, "table": table, **values})
        self._send(command, rtnl.RTM_NEWROUTE, rtmsg(), dst_len=int(length), attrs=attrs, **fields)

    def rule(self, command: str, *, family: int, src_len: int = 0, dst_len: int = 0, **values: Any) -> None:
        fields = {"family": family, "src_len": src_len, "dst_len": dst_len, "action": FR_ACT_TO_TBL}
        self._send(command, rtnl.RTM_NEWRULE, fibmsg(), attrs=_attrs("FRA", values), **fields)

    def neigh(
        self, command: str, *, family: int, ifindex: int, state: int = 0, flags: int = 0, **values: Any
    ) -> None:
        fields = {"family": family, "ifindex": ifindex, "state": state, "flags": flags}
        self._send(command, rtnl.RTM_NEWNEIGH, ndmsg(), attrs=_attrs("NDA", values), **fields)


class Netlink:
    """One namespace's rtnetlink, for any thread, and its sysctls, for a thread that has entered it."""

    def __init__(self, inside: netns.Entered) -> None:
        self._namespace = inside.name
        self._socket = NetlinkSocket(inside, socket.NETLINK_ROUTE)
        self.write = Writer(self._socket)
        self.sysctls = Sysctls(inside)
        self._dumps: dict[tuple[int, bytes], list[bytes]] = {}

    @classmethod
    def open(cls, namespace: str) -> Self:
        with netns.entered(namespace) as inside:
            return cls(inside)

    def entered(self) -> contextlib.AbstractContextManager[netns.Entered]:
        inside = netns.Entered(self._namespace)
        return contextlib.nullcontext(inside) if inside.is_current else netns.entered(self._namespace)

    def get(self, kind: int, body: bytes) -> bytes | None:
        return self._socket.get(kind, body)

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        return self._socket.dump(kind, body)

    def recall(self, kind: int, body: bytes) -> list[bytes]:
        """A dump that is made only the first time."""
        if (kind, body) not in self._dumps:
            self._dumps[kind, body] = self.dump(kind, body)
        return self._dumps[kind, body]

    def close(self) -> None:
        self._socket.close()
        self.sysctls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class NoNamespace(Netlink):
    """What a dry run reads in place of a namespace that would be new."""

    def __init__(self) -> None:
        self.sysctls, self._dumps = Sysctls(netns.HOST), {}

    def entered(self) -> contextlib.AbstractContextManager[netns.Entered]:
        return contextlib.nullcontext(netns.HOST)

    def get(self, kind: int, body: bytes) -> None:
        return None

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        return []

    def close(self) -> None:
        pass


def open_each(names: Iterable[NamespaceId]) -> Iterator[tuple[NamespaceId, Netlink]]:
    """Open each namespace in turn, and skip those that another thread has removed meanwhile."""
    for name in names:
        try:
            netlink = Netlink.open(name)
        except OSError:
            if netns.exists(name):
                raise
            continue
        with netlink:
            yield name, netlink
