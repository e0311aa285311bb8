"""Addresses. Every permanent address on one of our devices is ours."""

import errno
import functools
import socket
import struct
from collections.abc import Collection, Iterable
from typing import NamedTuple

from l3agent.dataplane.linux.links import Links
from l3agent.dataplane.linux.netlink import VERSION, Netlink, address, attributes
from l3agent.model.values import IP, Cidr
from l3agent.state.namespace import Change
from l3agent.state.network import Address

_RTM_GETADDR = 22
_IFADDRMSG = struct.Struct("=BBBBI")
_ADDRESS, _LOCAL = 1, 2
_NODAD, _DADFAILED, _PERMANENT = 0x02, 0x08, 0x80


class KernelAddress(NamedTuple):
    ifindex: int
    cidr: str
    flags: int

    @property
    def is_permanent(self) -> bool:
        return bool(self.flags & _PERMANENT)

    @property
    def is_routable_v6(self) -> bool:
        return ":" in self.cidr and not self.cidr.startswith(("fe80:", "::1/"))

    @property
    def is_duplicate(self) -> bool:
        return ":" in self.cidr and bool(self.flags & _DADFAILED)


def parse(message: bytes) -> KernelAddress:
    _, length, flags, _, index = _IFADDRMSG.unpack_from(message)
    values = attributes(message, _IFADDRMSG.size)
    return KernelAddress(index, f"{address(values.get(_LOCAL) or values[_ADDRESS])}/{length}", flags)


def read(netlink: Netlink, ifindex: int = 0) -> list[KernelAddress]:
    messages = netlink.dump(_RTM_GETADDR, _IFADDRMSG.pack(0, 0, 0, 0, ifindex))
    return [parse(message) for message in messages if message[0] in VERSION]


def _add(netlink: Netlink, links: Links, wanted: Address, virtual: bool) -> None:
    cidr = wanted.cidr
    options: dict[str, object] = {}
    if cidr.version == 6:
        options["flags"] = _NODAD
    elif cidr.length != 31 and not virtual:
        options["broadcast"] = str(cidr.last)
    index = links[wanted.device].ifindex
    netlink.write.addr("replace", index=index, address=str(cidr.ip), prefixlen=cidr.length, **options)


def _delete(netlink: Netlink, present: KernelAddress) -> None:
    cidr = Cidr(present.cidr)
    netlink.write.addr("del", index=present.ifindex, address=str(cidr.ip), prefixlen=cidr.length)


def plan(
    netlink: Netlink,
    links: Links,
    present: Collection[KernelAddress],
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
        if not item.is_duplicate and (device, item.cidr) in missing:
            del missing[device, item.cidr]
        elif item.is_permanent:
            run = functools.partial(_delete, netlink, item)
            # IPv6 refuses a second prefix length for one address. IPv4 drops a device's routes with its last.
            group = early if ":" in item.cidr else late
            # A gateway's link-local address serves only a router that has IPv6.
            is_unused = (
                device.startswith("qg-")
                and item.cidr.startswith("fe80:")
                and not any(each.is_routable_v6 for each in present)
            )
            what = f"{item.cidr} dev {device}"
            group.append(Change("remove", "address", what, run, effect="unused" if is_unused else None))
    additions = []
    for new in missing.values():
        # keepalived may add a virtual address before we do, and gives it no broadcast address.
        virtual = leave is not None and new.device != leave.device
        run = functools.partial(_add, netlink, links, new, virtual)
        additions.append(Change("add", "address", str(new), run, new.device, new.cidr.ip.with_length()))
    return early + additions + late


def holds(address: IP, probe: socket.socket | None = None) -> bool:
    """Whether the namespace of `probe`, or else this thread's, has the IPv4 address.

    Unlike `bind`, this option is refused for a foreign address even under `ip_nonlocal_bind`.
    """
    if probe is None:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as own:
            return holds(address, own)
    try:
        probe.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, address.packed)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        return False
    return True
