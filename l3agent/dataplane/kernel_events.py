"""The events that may mean drift: the kernel's in our namespaces, and those at the ports' other ends."""

import contextlib
import ctypes
import functools
import logging
import os
import socket
import struct
from collections.abc import Callable, Hashable

from pyroute2.netlink import NETLINK_NETFILTER, rtnl

from l3agent import files
from l3agent.dataplane.drift import DriftDetector, Expected
from l3agent.dataplane.event_loop import EventLoop, queued
from l3agent.dataplane.linux import addresses, links, netns, packet_filter
from l3agent.dataplane.linux.netlink import (
    OWN_PORT,
    OWN_PORT_MASK,
    SOL_NETLINK,
    Netlink,
    NetlinkSocket,
    Notification,
    attribute,
    attributes,
    notification,
    number,
    text,
)
from l3agent.dataplane.linux.packet_filter import AND, DROP, IF_EQUAL, KEEP, LOAD_BYTE, LOAD_HALF, LOAD_WORD
from l3agent.dataplane.nftables import session
from l3agent.dataplane.ports.driver import InterfaceDriver
from l3agent.model.components import NamespaceId
from l3agent.state.network import MAIN_TABLE, outer_name

LOG = logging.getLogger(__name__)
_LISTEN_ALL_NSID, _SO_RCVBUFFORCE, _BUFFER = 8, 33, 16 << 20
_NSID, _NSID_FD, _ANY_NSID = 1, 3, 0xFFFFFFFF
_IPV6_RULE_GROUP, NFTABLES_GROUP = 1 << 18, 1 << 6
_GROUPS = (rtnl.RTMGRP_LINK | rtnl.RTMGRP_NEIGH | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR) | (
    rtnl.RTMGRP_IPV4_ROUTE | rtnl.RTMGRP_IPV6_ROUTE | rtnl.RTMGRP_IPV4_RULE | _IPV6_RULE_GROUP
)
_LINKS, _ADDRESSES = (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK), (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR)
_ROUTES_AND_RULES = (rtnl.RTM_NEWROUTE, rtnl.RTM_DELROUTE, rtnl.RTM_NEWRULE, rtnl.RTM_DELRULE)
# Routes and rules have a header of one size, and one number for the attribute with their table.
_ROUTE_HEADER, _ROUTE_DEVICE, _TABLE = 12, 4, 15
_KIND_AT, _SENDER_AT, _FAMILY_AT = 4, 12, 16
# Events of devices and IPv6 addresses have no sender. Of the rest, the kernel's and our own are dropped.
_FOREIGN_WRITES = [
    (LOAD_HALF, 0, 0, _KIND_AT),
    (IF_EQUAL, 10, 0, socket.htons(rtnl.RTM_NEWLINK)),
    (IF_EQUAL, 9, 0, socket.htons(rtnl.RTM_DELLINK)),
    (IF_EQUAL, 1, 0, socket.htons(rtnl.RTM_NEWADDR)),
    (IF_EQUAL, 0, 2, socket.htons(rtnl.RTM_DELADDR)),
    (LOAD_BYTE, 0, 0, _FAMILY_AT),
    (IF_EQUAL, 5, 0, socket.AF_INET6),
    (LOAD_WORD, 0, 0, _SENDER_AT),
    (IF_EQUAL, 2, 0, 0),
    (AND, 0, 0, socket.htonl(OWN_PORT_MASK)),
    (IF_EQUAL, 0, 1, socket.htonl(OWN_PORT)),
    DROP,
    KEEP,
]
_ENDS_OF_TRANSACTIONS = [
    (LOAD_HALF, 0, 0, _KIND_AT),
    (IF_EQUAL, 0, 1, socket.htons(session.NEW_GENERATION)),
    KEEP,
    DROP,
]
_IN_DELETE, _INOTIFY_EVENT = 0x200, struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


def listener(protocol: int, groups: int) -> socket.socket:
    made = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    with contextlib.suppress(PermissionError):
        made.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
    made.bind((0, groups))
    return made


def program_of(sender: int) -> str | None:
    """A program's first socket is named after its process."""
    if sender >= 1 << 31:
        return None
    with contextlib.suppress(OSError):
        if name := files.read(f"/proc/{sender}/comm"):
            return f"{name.strip()} (process {sender})"
    return f"Process {sender}"


class KernelEvents:
    """The kernel's events in our namespaces.

    Two sockets hear all of them. A socket in each would keep its namespace alive, and the kernel goes through
    all the host's listeners for each event.
    """

    def __init__(self, loop: EventLoop, drift: DriftDetector) -> None:
        self._loop, self._drift = loop, drift
        self._names: dict[int, NamespaceId] = {}
        # The sockets hear each namespace that has an id in theirs. In a new one, only ours will.
        with netns.scratch() as inside:
            self._ids = NetlinkSocket(inside, socket.NETLINK_ROUTE)
            self._sockets = (
                listener(socket.NETLINK_ROUTE, _GROUPS),
                listener(NETLINK_NETFILTER, NFTABLES_GROUP),
            )
        try:
            self._listen(self._sockets[0], _FOREIGN_WRITES, self._network_changed)
            self._listen(self._sockets[1], _ENDS_OF_TRANSACTIONS, self._nftables_changed)
        except PermissionError:
            LOG.warning("Most drift waits for drift_check_interval: the dataplane lacks CAP_NET_BROADCAST")
        self._directory = _libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK)
        if self._directory < 0:
            LOG.warning(
                "A deleted namespace waits for drift_check_interval: raise fs.inotify.max_user_instances"
            )
        else:
            loop.add_reader(self._directory, self._names_deleted)

    def _listen(
        self,
        receiver: socket.socket,
        steps: list[packet_filter.Step],
        handle: Callable[[NamespaceId, Notification], None],
    ) -> None:
        def read() -> None:
            for event in queued(receiver):
                if event is None:
                    self._drift.events_lost()
                elif event[1] and (name := self._names.get(number(event[1][0][2]))):
                    handle(name, notification(event[0]))

        packet_filter.attach(receiver, steps)
        receiver.setsockopt(SOL_NETLINK, _LISTEN_ALL_NSID, 1)
        self._loop.add_reader(receiver.fileno(), read)

    def watch(self, name: NamespaceId) -> None:
        """Listen in a namespace, for one thread at a time.

        The id of a namespace that has gone passes to the next one.
        """
        with netns.descriptor(netns.path(name)) as target:
            subject = bytes(4) + attribute(_NSID_FD, target)
            with contextlib.suppress(FileExistsError):
                self._ids.request(rtnl.RTM_NEWNSID, subject + attribute(_NSID, _ANY_NSID))
            given = number(attributes(self._ids.request(rtnl.RTM_GETNSID, subject), 4)[_NSID])
        if self._names.get(given) != name:
            self._names[given] = name
            _libc.inotify_add_watch(self._directory, netns.DIRECTORY.encode(), _IN_DELETE)

    def _names_deleted(self) -> None:
        events, offset = os.read(self._directory, 65536), 0
        while offset < len(events):
            start = offset + _INOTIFY_EVENT.size
            offset = start + _INOTIFY_EVENT.unpack_from(events, offset)[-1]
            for name in NamespaceId.among([text(events[start:offset])]):
                self._drift.add(name, "name", functools.partial(_is_gone, name))

    def _nftables_changed(self, name: NamespaceId, event: Notification) -> None:
        values = attributes(event.payload, session.HEADER_SIZE)
        generation = int.from_bytes(values[session.GENERATION_ID])
        program = text(values.get(session.GENERATION_PROGRAM))
        self._drift.add(name, "nftables", lambda was: generation > (was.nftables_generation or 0), program)

    def _network_changed(self, name: NamespaceId, event: Notification) -> None:
        kind, payload = event.kind, event.payload
        # Devices, addresses and neighbours all have the device's index here.
        about: Hashable = (name, "device", index := number(payload[4:8]))
        if kind in _ROUTES_AND_RULES:
            values = attributes(payload, _ROUTE_HEADER)
            table = number(values.get(_TABLE))
            about = (
                (name, "device", number(values.get(_ROUTE_DEVICE)))
                if table == MAIN_TABLE
                else (name, "table", table)
            )

        def link_differs(expected: Expected) -> bool:
            was = expected.links.get((name, index))
            return was is not None and (kind == rtnl.RTM_DELLINK or not links.parse(payload).is_set_like(was))

        def address_differs(expected: Expected) -> bool:
            link = expected.links.get((name, index))
            if link is None or link.name == "lo":
                return False
            is_wanted = (link.name, address.cidr) in expected.ipv6_addresses
            if kind == rtnl.RTM_DELADDR or address.is_duplicate:
                return is_wanted
            return address.is_permanent and not is_wanted

        if kind in _LINKS:
            if payload[0] == socket.AF_UNSPEC:
                self._drift.add(name, about, link_differs)
        elif kind in _ADDRESSES and payload[0] == socket.AF_INET6:
            address = addresses.parse(payload)
            self._drift.add(name, about, address_differs, detail=address.cidr)
        else:
            self._drift.add(name, about, lambda _: True, program_of(event.sender), "foreign write")

    def close(self) -> None:
        self._ids.close()
        for receiver in self._sockets:
            receiver.close()
        if self._directory >= 0:
            os.close(self._directory)


def _is_gone(name: NamespaceId, expected: Expected) -> bool:
    return netns.identity(name) != expected.identity


class PortEvents:
    """Events at the ports' other ends: their devices on the host, and their records in the switch."""

    def __init__(self, loop: EventLoop, drift: DriftDetector, driver: InterfaceDriver) -> None:
        self._drift, self._driver = drift, driver
        self._host = Netlink(netns.HOST)
        self._socket = listener(socket.NETLINK_ROUTE, rtnl.RTMGRP_LINK)
        loop.add_reader(self._socket.fileno(), self._read)
        driver.watch(lambda name: loop.post(lambda: self._changed(name)))

    def _read(self) -> None:
        for event in queued(self._socket):
            self._changed(links.parse(notification(event[0]).payload).name if event else None)

    def _changed(self, name: str | None) -> None:
        """Have the port with this name tested, or with None all ports."""

        def is_faulty(expected: Expected) -> bool:
            if not self._driver.is_connected:
                return False
            devices = {link.name: link for link in expected.links.values()}
            if any(self._driver.is_wired(device) != was for device, was in expected.wired.items()):
                return True
            return any(
                port.device not in devices or self._driver.fault(self._host, port, devices[port.device])
                for port in expected.ports
                if name in (None, port.device, outer_name(port.device))
            )

        for place in [None] if name else self._drift.watched():
            self._drift.add(place, name, is_faulty)

    def close(self) -> None:
        self._host.close()
        self._socket.close()
