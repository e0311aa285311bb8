"""The ARP and NDP tables, which all namespaces of a host share. Reading them needs no privilege."""

import struct

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import VERSION, Netlink
from l3agent.dataplane.linux.netlink_socket import attributes, number
from l3agent.state.diagnostics import NeighbourTable

_RTM_GETNEIGHTBL = 66
_THRESH3, _CONFIG, _STATS = 4, 5, 7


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
