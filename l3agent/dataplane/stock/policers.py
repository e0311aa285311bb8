"""Finds and removes the stock agent's rate limits: `u32` filters under an ingress or an HTB qdisc."""

import socket
import struct
from typing import NamedTuple

from pyroute2 import IPRoute

from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.netlink_socket import attributes
from l3agent.dataplane.linux.netns import Entered

_GET_QDISC = 38
_QDISC = struct.Struct("=4xiIII")
_KIND = 1
_ROOT, _INGRESS = 0xFFFFFFFF, 0xFFFFFFF1
_STOCK_QDISCS = {(b"htb\0", _ROOT): "htb", (b"ingress\0", _INGRESS): "ingress"}
_STOCK_PRIORITY = 1
_IPV4 = 0x0800


class Policers(NamedTuple):
    device: str
    ifindex: int
    qdisc: str
    handle: int
    # The qdisc holds nothing else, so it can go too.
    alone: bool


def find(inside: Entered, netlink: Netlink) -> list[Policers]:
    """This runs for every router at every start, so `IPRoute` is opened only if there is something to see."""
    inside.verify()
    found = []
    for message in netlink.dump(_GET_QDISC, bytes(_QDISC.size)):
        index, handle, parent, _ = _QDISC.unpack_from(message)
        if not (qdisc := _STOCK_QDISCS.get((attributes(message, _QDISC.size)[_KIND], parent))):
            continue
        device = socket.if_indextoname(index)
        if not device.startswith(("qg-", "rfp-")):
            continue
        with IPRoute() as route:
            filters = list(route.get_filters(index=index, parent=handle))
            classes = list(route.get_classes(index=index)) if qdisc == "htb" else []
        stock = [
            item for item in filters if item.get("kind") == "u32" and item["info"] >> 16 == _STOCK_PRIORITY
        ]
        if stock and not classes:
            found.append(Policers(device, index, qdisc, handle, len(stock) == len(filters)))
    return found


def remove(inside: Entered, policers: Policers) -> None:
    inside.verify()
    with IPRoute() as route:
        if policers.alone:
            parent = _ROOT if policers.qdisc == "htb" else _INGRESS
            route.tc("del", index=policers.ifindex, handle=policers.handle, parent=parent)
        else:
            info = _STOCK_PRIORITY << 16 | socket.htons(_IPV4)
            route.tc("del-filter", index=policers.ifindex, parent=policers.handle, info=info)
