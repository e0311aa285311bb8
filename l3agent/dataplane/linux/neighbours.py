"""Permanent and proxy neighbour entries, and the tables that hold them. Those on our devices are ours."""

import contextlib
import errno
import functools
import struct
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.links import Links
from l3agent.dataplane.linux.netlink import FAMILY, VERSION, Netlink, address, attribute, attributes, number
from l3agent.errors import DataplaneError
from l3agent.model.values import IP, Mac
from l3agent.state.diagnostics import HOST_NEIGHBOUR_LIMIT, NeighbourTable
from l3agent.state.namespace import Change
from l3agent.state.network import NeighbourEntry, ProxiedAddress

_RTM_GETNEIGH = 30
_NDMSG = struct.Struct("=BxxxiHBB")
_ALL = bytes(_NDMSG.size)
_DST, _LLADDR, _IFINDEX = 1, 2, 8
_PERMANENT, _PROXY, _INCOMPLETE, _FAILED = 0x80, 0x08, 0x01, 0x20
_REACHABLE, _NOARP, _USE = 0x02, 0x40, 0x01
# Device index and address.
Key = tuple[int, str]
_RTM_GETNEIGHTBL = 66
_THRESH3, _CONFIG, _STATS = 4, 5, 7


def _parse(messages: Iterable[bytes]) -> dict[Key, str]:
    found = {}
    for message in messages:
        _, index, state, flags, _ = _NDMSG.unpack_from(message)
        if flags & _PROXY or state & _PERMANENT:
            values = attributes(message, _NDMSG.size)
            found[index, address(values[_DST])] = values.get(_LLADDR, b"").hex(":")
    return found


def read(netlink: Netlink, ifindex: int = 0) -> dict[Key, str]:
    return _parse(netlink.dump(_RTM_GETNEIGH, _ALL + (attribute(_IFINDEX, ifindex) if ifindex else b"")))


def read_known(netlink: Netlink) -> list[tuple[int, IP, Mac]]:
    """The IPv4 neighbours whose MAC the kernel has, each with its device's index."""
    found = []
    for message in netlink.dump(_RTM_GETNEIGH, _NDMSG.pack(FAMILY[4], 0, 0, 0, 0)):
        _, index, state, _, _ = _NDMSG.unpack_from(message)
        values = attributes(message, _NDMSG.size)
        if len(mac := values.get(_LLADDR, b"")) == 6 and not (state & _NOARP or mac[0] & 1):
            found.append((index, IP.from_bytes(values[_DST]), Mac(mac.hex(":"))))
    return found


def read_proxies(netlink: Netlink, version: int = 6) -> set[Key]:
    return set(_parse(netlink.dump(_RTM_GETNEIGH, _NDMSG.pack(FAMILY[version], 0, 0, _PROXY, 0))))


def _get(netlink: Netlink, ifindex: int, ip: IP) -> tuple[int, str]:
    """An entry's state and MAC. This walks no table."""
    message = netlink.get(
        _RTM_GETNEIGH, _NDMSG.pack(FAMILY[ip.version], ifindex, 0, 0, 0) + attribute(_DST, ip.packed)
    )
    if message is None:
        return 0, ""
    return _NDMSG.unpack_from(message)[2], attributes(message, _NDMSG.size).get(_LLADDR, b"").hex(":")


def is_unanswered(netlink: Netlink, ifindex: int, ip: IP) -> bool:
    """Whether the kernel has wanted its MAC, and has none."""
    return bool(_get(netlink, ifindex, ip)[0] & (_INCOMPLETE | _FAILED))


def is_reachable(netlink: Netlink, ifindex: int, ip: IP) -> bool:
    """Whether it has answered within the last half minute or so."""
    return bool(_get(netlink, ifindex, ip)[0] & _REACHABLE)


def resolve_anew(netlink: Netlink, ifindex: int, ip: IP) -> None:
    """Have the kernel ask for its MAC now. With a stale entry, it would wait for seconds."""
    with contextlib.suppress(FileNotFoundError):
        _write(netlink, "del", ifindex, ip)
    _write(netlink, "replace", ifindex, ip, flags=_USE)


def _write(netlink: Netlink, command: str, ifindex: int, ip: str, **options: Any) -> None:
    try:
        netlink.write.neigh(command, family=FAMILY[6 if ":" in ip else 4], ifindex=ifindex, dst=ip, **options)
    except OSError as error:
        if error.errno == errno.ENOBUFS:
            raise DataplaneError("the neighbour table is full", "raise the host's gc_thresh3") from error
        raise


def _set(netlink: Netlink, links: Links, device: str, ip: str, **options: Any) -> None:
    _write(netlink, "replace", links[device].ifindex, str(ip), state=_PERMANENT, **options)


def plan(
    netlink: Netlink,
    links: Links,
    present: dict[Key, str],
    wanted: Iterable[NeighbourEntry],
    incomplete: Container[str] = (),
) -> tuple[list[Change], list[Change]]:
    """Additions, and removals."""
    unwanted, additions = dict(present), []
    indexes = {name: link.ifindex for name, link in links.items()}
    for entry in wanted:
        mac = unwanted.pop((indexes.get(entry.device, 0), entry.ip), None)
        if mac is None or (mac != entry.mac and mac not in entry.alternatives):
            run = functools.partial(_set, netlink, links, entry.device, entry.ip, lladdr=str(entry.mac))
            additions.append(
                Change(
                    "add" if mac is None else "change",
                    "neighbour",
                    str(entry),
                    run,
                    entry.device,
                    entry.ip.with_length(),
                )
            )
    names = links.names()
    removals = [
        Change(
            "remove",
            "neighbour",
            f"{ip} lladdr {mac} dev {names[index]}",
            functools.partial(_write, netlink, "del", index, ip),
        )
        for (index, ip), mac in unwanted.items()
        if index in names and names[index] not in incomplete
    ]
    return additions, removals


def plan_proxies(
    netlink: Netlink, links: Links, present: set[Key], wanted: Iterable[ProxiedAddress]
) -> list[Change]:
    unwanted, changes = set(present), []
    for entry in wanted:
        key = (links[entry.device].ifindex if entry.device in links else 0, str(entry.ip))
        if key not in present:
            run = functools.partial(_set, netlink, links, entry.device, entry.ip, flags=_PROXY)
            changes.append(Change("add", "NDP proxy", str(entry), run, entry.device, entry.ip.with_length()))
        unwanted.discard(key)
    names = links.names()
    for index, ip in sorted(unwanted):
        if index in names:
            run = functools.partial(_write, netlink, "del", index, ip, flags=_PROXY)
            changes.append(Change("remove", "NDP proxy", f"{ip} dev {names[index]}", run))
    return changes


def make_room() -> None:
    """Raise the limits of both tables. An entry takes memory only while it exists.

    Only the machine's first network namespace has these sysctls. Where they cannot be written, the agent's
    start and `doctor` say that the table is small.
    """
    # From the second limit on, the kernel hurries to drop what is unused.
    limits = {"gc_thresh3": HOST_NEIGHBOUR_LIMIT, "gc_thresh2": HOST_NEIGHBOUR_LIMIT // 4}
    for family in ("ipv4", "ipv6"):
        for name, least in limits.items():
            path = Path(f"/proc/sys/net/{family}/neigh/default/{name}")
            with contextlib.suppress(OSError):
                if int(path.read_text()) < least:
                    path.write_text(str(least))


def read_tables() -> list[NeighbourTable]:
    with Netlink(netns.HOST) as netlink:
        replies = [
            (message[0], attributes(message, 4)) for message in netlink.dump(_RTM_GETNEIGHTBL, bytes(4))
        ]
    return [
        NeighbourTable(
            VERSION[family],
            number(values[_CONFIG][4:]),
            number(values[_THRESH3]),
            struct.unpack_from("=11Q", values[_STATS])[10],
        )
        for family, values in replies
        if family in VERSION and _CONFIG in values
    ]
