"""The kernel's own answer to where a packet goes."""

import errno
import socket
import struct
from typing import NamedTuple

from l3agent.dataplane.linux import rules
from l3agent.dataplane.linux.netlink import FAMILY, Netlink
from l3agent.dataplane.linux.netlink_socket import address, attribute, attributes, number
from l3agent.model.values import IP, Cidr

_RTM_GETROUTE = 26
_RTMSG = struct.Struct("=BBBBBBBBI")
_DST, _SRC, _IIF, _OIF, _GATEWAY, _MULTIPATH, _TABLE, _MARK = 1, 2, 3, 4, 5, 9, 15, 16
_LOOKUP_TABLE, _FIB_MATCH = 0x1000, 0x2000
_UNICAST, _LOCAL, _BROADCAST, _ANYCAST = 1, 2, 3, 4
_TABLE_NAMES = {254: "main", 255: "local"}
_REFUSALS = {
    errno.ENETUNREACH: "no route",
    errno.EHOSTUNREACH: "no route",
    errno.EXDEV: "the reverse path filter refuses this source on this device",
    errno.EACCES: "a route or rule prohibits it",
    errno.EINVAL: "a blackhole route, or a source or destination that cannot be routed from this device",
}


class Refused(Exception):
    """The kernel would not route the packet."""


class RoutingDecision(NamedTuple):
    local: bool
    table: int
    prefix: str
    ifindex: int
    gateway: IP | None
    multipath: bool

    @property
    def table_name(self) -> str:
        return _TABLE_NAMES.get(self.table, str(self.table))


def look_up(
    netlink: Netlink, destination: IP, source: IP | None = None, incoming: int = 0, mark: int = 0
) -> RoutingDecision:
    bits = len(destination.packed) * 8
    selectors = attribute(_DST, destination.packed) + attribute(_MARK, mark)
    if source:
        selectors += attribute(_SRC, source.packed) + attribute(_IIF, incoming)

    def ask(flags: int) -> bytes:
        header = _RTMSG.pack(FAMILY[destination.version], bits, bits if source else 0, 0, 0, 0, 0, 0, flags)
        try:
            reply = netlink.get(_RTM_GETROUTE, header + selectors)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            raise Refused(_REFUSALS[error.errno]) from None
        if reply is None:
            raise Refused("no route")
        return reply

    # IPv6 always names the table, and refuses the flag.
    table_flag = _LOOKUP_TABLE if destination.version == 4 else 0
    chosen = ask(table_flag)
    kind, values = chosen[7], attributes(chosen, _RTMSG.size)
    if kind not in (_UNICAST, _LOCAL, _BROADCAST, _ANYCAST):
        raise Refused("no route")
    entry = ask(table_flag | _FIB_MATCH)
    described = attributes(entry, _RTMSG.size)
    return RoutingDecision(
        kind != _UNICAST,
        number(values.get(_TABLE)),
        f"{address(described[_DST])}/{entry[1]}" if _DST in described else "default",
        number(values.get(_OIF)),
        IP.from_bytes(values[_GATEWAY]) if _GATEWAY in values else None,
        _MULTIPATH in described,
    )


def rule_for(
    netlink: Netlink, table: int, source: IP, destination: IP, incoming: str, mark: int
) -> str | None:
    """The kernel names only the table. The rule is the first that leads this packet there."""
    for rule in rules.read(netlink):
        if (
            (rule.version, rule.table) == (source.version, table)
            and rule.incoming in (None, incoming)
            and rule.mark in (None, mark)
            and (rule.source is None or Cidr(rule.source).holds(source))
            and (rule.destination is None or Cidr(rule.destination).holds(destination))
        ):
            selectors = f"from {rule.source or 'all'}" + (
                f" to {rule.destination}" if rule.destination else ""
            )
            selectors += f" iif {rule.incoming}" if rule.incoming else ""
            selectors += f" fwmark {rule.mark:#x}" if rule.mark else ""
            return f"{rule.priority}: {selectors} lookup {_TABLE_NAMES.get(table, table)}"
    return None


def forwards(version: int, device: str) -> bool:
    """In the namespace that this thread has entered."""
    where = f"ipv4/conf/{device}" if FAMILY[version] == socket.AF_INET else "ipv6/conf/all"
    with open(f"/proc/sys/net/{where}/forwarding") as file:
        return file.read().strip() != "0"
