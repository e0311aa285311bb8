"""The way to one namespace's devices, addresses, routes, rules, neighbours and sysctls."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from typing import Any, Self

import pyroute2.netlink
from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.fibmsg import FR_ACT_TO_TBL, fibmsg
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink_socket import NetlinkSocket
from l3agent.dataplane.linux.sysctls import Sysctls
from l3agent.model.components import NamespaceId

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
        defaults = {"family": _family(address), "proto": _STATIC, "scope": 0, "type": _UNICAST}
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
    """Its socket works from any thread. Its sysctls need a thread that is in the namespace."""

    def __init__(self, inside: netns.Entered) -> None:
        self._namespace = inside.name
        self._socket = NetlinkSocket(inside, socket.NETLINK_ROUTE)
        self.write = Writer(self._socket)
        self.sysctls = Sysctls(inside)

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
        self.sysctls = Sysctls(netns.HOST)

    def entered(self) -> contextlib.AbstractContextManager[netns.Entered]:
        return contextlib.nullcontext(netns.HOST)

    def get(self, kind: int, body: bytes) -> None:
        return None

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        return []

    def close(self) -> None:
        pass


def open_each(names: Iterable[NamespaceId]) -> Iterator[tuple[NamespaceId, Netlink]]:
    """Without those that are gone by their turn, as other threads remove namespaces."""
    for name in names:
        try:
            netlink = Netlink.open(name)
        except OSError:
            if netns.exists(name):
                raise
            continue
        with netlink:
            yield name, netlink
