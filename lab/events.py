"""A record of what changes in a network namespace."""

import contextlib
import socket
from typing import Self

from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.marshal import MarshalRtnl

from lab.namespaces import Netns

_SO_RCVBUFFORCE = 33
_GROUPS = rtnl.RTMGRP_LINK | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV4_ROUTE | rtnl.RTMGRP_IPV4_RULE
_SUBJECTS = ("IFLA_IFNAME", "IFA_ADDRESS", "RTA_DST", "FRA_SRC")


class Changes:
    """Changes of links and of IPv4 addresses, routes and rules, from its creation on."""

    def __init__(self, netns: Netns) -> None:
        self._socket = netns.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 24)
        self._socket.bind((0, _GROUPS))
        self._seen: list[tuple[str, str | None]] = []

    def seen(self) -> list[tuple[str, str | None]]:
        """Pairs such as ("RTM_DELADDR", "192.0.2.1")."""
        with contextlib.suppress(BlockingIOError):
            while data := self._socket.recv(1 << 16, socket.MSG_DONTWAIT):
                for message in MarshalRtnl().parse(data):
                    subject = next(filter(None, map(message.get_attr, _SUBJECTS)), None)
                    self._seen.append((message["event"], subject))
        return self._seen

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._socket.close()
