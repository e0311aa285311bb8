"""Network devices."""

import functools
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from l3agent.dataplane.linux.netlink import Netlink, attribute, attributes, number, text
from l3agent.errors import DataplaneError
from l3agent.state.namespace import Change

_GET_QDISC, _QDISC_KIND = 38, 1
_QDISC = struct.Struct("=4xiIII")
_RTM_GETLINK = 18
_IFINFOMSG = struct.Struct("=BxHiII")
_ADDRESS, _IFNAME, _MTU, _LINK, _MASTER, _LINKINFO, _IFALIAS, _EXT_MASK = 1, 3, 4, 5, 10, 18, 20, 29
_INFO_KIND = 1
_REQUEST = _IFINFOMSG.pack(0, 0, 0, 0, 0) + attribute(_EXT_MASK, 8)  # 8: leave out statistics
_IFF_UP = 1
# A device group that nobody else has reason to use.
_DOOMED_GROUP = 0x6C336167


class Link(NamedTuple):
    ifindex: int
    name: str
    mac: str
    mtu: int
    up: bool
    kind: str
    peer: int
    master: int
    alias: str

    def is_set_like(self, other: "Link") -> bool:
        return (self.name, self.mac, self.mtu, self.up) == (other.name, other.mac, other.mtu, other.up)


class Links(dict[str, Link]):
    """A namespace's devices, by name."""

    def __missing__(self, name: str) -> Link:
        raise DataplaneError(f"device {name} is missing")

    def names(self) -> dict[int, str]:
        return {link.ifindex: name for name, link in self.items()}


def parse(message: bytes) -> Link:
    _, _, index, flags, _ = _IFINFOMSG.unpack_from(message)
    found = attributes(message, _IFINFOMSG.size)
    return Link(
        index,
        text(found[_IFNAME]),
        found.get(_ADDRESS, b"").hex(":"),
        number(found.get(_MTU)),
        bool(flags & _IFF_UP),
        text(attributes(found.get(_LINKINFO, b"")).get(_INFO_KIND)),
        number(found.get(_LINK)),
        number(found.get(_MASTER)),
        text(found.get(_IFALIAS)),
    )


def read_all(netlink: Netlink, master: int = 0) -> Links:
    request = _REQUEST + (attribute(_MASTER, master) if master else b"")
    return Links((link.name, link) for link in map(parse, netlink.dump(_RTM_GETLINK, request)))


def read(netlink: Netlink, name: str) -> Link | None:
    message = netlink.get(_RTM_GETLINK, _REQUEST + attribute(_IFNAME, name.encode() + b"\0"))
    return parse(message) if message else None


def read_index(netlink: Netlink, ifindex: int) -> Link | None:
    message = netlink.get(_RTM_GETLINK, _IFINFOMSG.pack(0, 0, ifindex, 0, 0))
    return parse(message) if message else None


def read_some(netlink: Netlink, names: Iterable[str]) -> Links:
    return Links((link.name, link) for name in names if (link := read(netlink, name)))


def plan(netlink: Netlink, link: Link, *, mac: str | None, mtu: int | None, up: bool = True) -> list[Change]:
    """Set a device that exists."""
    settings: dict[str, str | int] = {}
    if mac and link.mac != mac:
        settings["address"] = mac
    if mtu and link.mtu != mtu:
        settings["mtu"] = mtu
    if up and not link.up:
        settings["state"] = "up"
    if not settings:
        return []
    what = " ".join([link.name, *(f"{key} {value}" for key, value in settings.items())])
    return [Change("change", "device", what, functools.partial(update, netlink, link, **settings), link.name)]


def update(netlink: Netlink, link: Link, **settings: Any) -> None:
    netlink.write.link("set", index=link.ifindex, **settings)


def delete(netlink: Netlink, doomed: list[Link]) -> None:
    """Each deletion waits for the kernel's readers to finish, so several go as one group."""
    if len(doomed) == 1:
        netlink.write.link("del", index=doomed[0].ifindex)
    elif doomed:
        for link in doomed:
            update(netlink, link, group=_DOOMED_GROUP)
        netlink.write.link("del", group=_DOOMED_GROUP)


def added_qdiscs(netlink: Netlink) -> Iterator[tuple[int, str, int, int]]:
    """The qdiscs that a program has added, each with its device's index, its kind, handle and parent."""
    for message in netlink.dump(_GET_QDISC, bytes(_QDISC.size)):
        index, handle, parent, _ = _QDISC.unpack_from(message)
        if handle:
            yield index, attributes(message, _QDISC.size)[_QDISC_KIND].rstrip(b"\0").decode(), handle, parent
