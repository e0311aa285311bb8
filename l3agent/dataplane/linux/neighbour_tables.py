"""The ARP and NDP tables, which all namespaces of a host share. Reading them needs no privilege."""

import contextlib
import struct
from pathlib import Path

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import VERSION, Netlink
from l3agent.dataplane.linux.netlink_socket import attributes, number
from l3agent.state.diagnostics import HOST_NEIGHBOUR_LIMIT, NeighbourTable

_RTM_GETNEIGHTBL = 66
_THRESH3, _CONFIG, _STATS = 4, 5, 7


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


def read() -> list[NeighbourTable]:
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
