"""The way to one namespace's devices, addresses, routes, rules, neighbours and sysctls."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from typing import Self

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink_socket import NetlinkSocket
from l3agent.dataplane.linux.sysctls import Sysctls
from l3agent.dataplane.linux.writer import Writer
from l3agent.model.namespace_id import NamespaceId

FAMILY = {4: socket.AF_INET, 6: socket.AF_INET6}
VERSION = {int(socket.AF_INET): 4, int(socket.AF_INET6): 6}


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
