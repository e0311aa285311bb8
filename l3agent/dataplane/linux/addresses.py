"""Addresses. Every permanent address on one of our devices is ours."""

import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from l3agent.dataplane.change import Change
from l3agent.dataplane.linux.links import Links
from l3agent.dataplane.linux.netlink import VERSION, Netlink, address, attributes
from l3agent.model.values import IP, Cidr
from l3agent.state.network import Address

_RTM_GETADDR = 22
_IFADDRMSG = struct.Struct("=BBBBI")
_ADDRESS, _LOCAL = 1, 2
_NODAD, _DADFAILED, _PERMANENT = 0x02, 0x08, 0x80


class KernelAddress(NamedTuple):
    ifindex: int
    cidr: str
    flags: int


def read(netlink: Netlink, ifindex: int = 0) -> list[KernelAddress]:
    found = []
    for message in netlink.dump(_RTM_GETADDR, _IFADDRMSG.pack(0, 0, 0, 0, ifindex)):
        family, length, flags, _, index = _IFADDRMSG.unpack_from(message)
        if family in VERSION:
            values = attributes(message, _IFADDRMSG.size)
            found.append(
                KernelAddress(index, f"{address(values.get(_LOCAL) or values[_ADDRESS])}/{length}", flags)
            )
    return found


def _add(netlink: Netlink, links: Links, wanted: Address, virtual: bool) -> None:
    cidr = wanted.cidr
    options: dict[str, object] = {}
    if cidr.version == 6:
        options["flags"] = _NODAD
    elif cidr.length != 31 and not virtual:
        options["broadcast"] = str(IP.from_bytes((cidr.ip.number | (1 << cidr.host_bits) - 1).to_bytes(4)))
    index = links[wanted.device].ifindex
    netlink.write.addr("replace", index=index, address=str(cidr.ip), prefixlen=cidr.length, **options)


def _delete(netlink: Netlink, present: KernelAddress) -> None:
    cidr = Cidr(present.cidr)
    netlink.write.addr("del", index=present.ifindex, address=str(cidr.ip), prefixlen=cidr.length)


def plan(
    netlink: Netlink,
    links: Links,
    present: Iterable[KernelAddress],
    wanted: Iterable[Address],
    leave: Address | None = None,
) -> list[Change]:
    """`links` are the devices whose addresses are ours. `leave` is keepalived's alone."""
    names = links.names()
    missing = {(item.device, str(item.cidr)): item for item in wanted}
    early: list[Change] = []
    late: list[Change] = []
    for item in present:
        device = names.get(item.ifindex)
        if device is None or (leave and (device, item.cidr) == (leave.device, leave.cidr)):
            continue
        failed = ":" in item.cidr and item.flags & _DADFAILED
        if not failed and (device, item.cidr) in missing:
            del missing[device, item.cidr]
        elif item.flags & _PERMANENT:
            run = functools.partial(_delete, netlink, item)
            # IPv6 refuses a second prefix length for one address. IPv4 drops a device's routes with its last.
            group = early if ":" in item.cidr else late
            group.append(Change("remove", "address", f"{item.cidr} dev {device}", run))
    additions = []
    for new in missing.values():
        # keepalived may add a virtual address before we do, and gives it no broadcast address.
        virtual = leave is not None and new.device != leave.device
        additions.append(
            Change(
                "add",
                "address",
                str(new),
                functools.partial(_add, netlink, links, new, virtual),
                new.device,
                new.cidr.ip.with_length(),
            )
        )
    return early + additions + late
