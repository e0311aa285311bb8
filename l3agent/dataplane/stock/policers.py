"""Finds and removes the stock agent's rate limits: `u32` filters under an ingress or an HTB qdisc."""

import socket
import struct
from typing import NamedTuple

from pyroute2 import IPRoute

from l3agent.dataplane.nftables.netlink import attributes

_GET_QDISC = 38
_DUMP_REQUEST = 0x301
_DONE = 3
_HEADER = struct.Struct("=IHHII")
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


def _stock_qdiscs() -> list[tuple[int, str, int]]:
    """By hand, because this runs for every router at every start, and nearly always finds nothing."""
    found: list[tuple[int, str, int]] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(_HEADER.pack(_HEADER.size + _QDISC.size, _GET_QDISC, _DUMP_REQUEST, 0, 0) + bytes(20))
        while True:
            data, offset = netlink.recv(32768), 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind <= _DONE:
                    return found
                index, handle, parent, _ = _QDISC.unpack_from(data, offset + _HEADER.size)
                name = attributes(data[offset + _HEADER.size + _QDISC.size : offset + length])[_KIND]
                if qdisc := _STOCK_QDISCS.get((name, parent)):
                    found.append((index, qdisc, handle))
                offset += (length + 3) & ~3


def find() -> list[Policers]:
    found = []
    for index, qdisc, handle in _stock_qdiscs():
        device = socket.if_indextoname(index)
        if not device.startswith(("qg-", "rfp-")):
            continue
        with IPRoute() as netlink:
            filters = list(netlink.get_filters(index=index, parent=handle))
            classes = list(netlink.get_classes(index=index)) if qdisc == "htb" else []
        stock = [
            item for item in filters if item.get("kind") == "u32" and item["info"] >> 16 == _STOCK_PRIORITY
        ]
        if stock and not classes:
            found.append(Policers(device, index, qdisc, handle, len(stock) == len(filters)))
    return found


def remove(policers: Policers) -> None:
    with IPRoute() as netlink:
        if policers.alone:
            parent = _ROOT if policers.qdisc == "htb" else _INGRESS
            netlink.tc("del", index=policers.ifindex, handle=policers.handle, parent=parent)
        else:
            info = _STOCK_PRIORITY << 16 | socket.htons(_IPV4)
            netlink.tc("del-filter", index=policers.ifindex, parent=policers.handle, info=info)
