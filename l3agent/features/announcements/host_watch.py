"""Follows the host's wiring, keeps its filter in place, and hears of changes to the announced routes."""

import socket
import threading
from collections.abc import Callable, Iterable

from pyroute2.netlink import NETLINK_NETFILTER, rtnl

from l3agent.dataplane.driver import Host
from l3agent.dataplane.event_loop import queued
from l3agent.dataplane.kernel_events import NFTABLES_GROUP, listener, program_of
from l3agent.dataplane.linux import links, netns, routes
from l3agent.dataplane.linux.netlink import (
    OWN_PORT,
    OWN_PORT_MASK,
    Netlink,
    Notification,
    notification,
    number,
)
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.features.announcements import host_routes, underlay
from l3agent.features.announcements.underlay import Wiring
from l3agent.loop import Timer
from l3agent.model.values import IP, Cidr

_GROUPS = rtnl.RTMGRP_LINK | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR
_GROUPS |= rtnl.RTMGRP_IPV4_ROUTE | rtnl.RTMGRP_IPV6_ROUTE
_GATHERING, _AFTER_FAILURE = 0.1, 2.0
_WHAT = "the filter of the announced networks"


class HostWatch:
    """It begins with the first pass that announces something. `ensure` and `poll` run off the loop."""

    def __init__(
        self,
        host: Host,
        names: list[str],
        closed: tuple[Cidr, ...],
        on_drift: Callable[[int | None, str | None], None],
    ) -> None:
        """`on_drift` gets the metric of a route that has changed, or None if any may have, and the writer."""
        self._host, self._names, self._closed, self._on_drift = host, names, closed, on_drift
        self._loop, self._lock = host.runtime.loop, threading.Lock()
        self._gateways: set[IP] = set()
        self._sockets: list[socket.socket] = []
        # The filter is in place for this. An event that may outdate it sets `_is_outdated`.
        self._wiring: Wiring | None = None
        self._is_outdated = True
        # The filter as it was last written or read, unless an event has named it since.
        self._filter: list[str] = []
        self._next_look = Timer(self._loop, self._look)

    def ensure(self, work: NamespacePass, gateways: Iterable[IP] = ()) -> Wiring:
        """The host's wiring, once its filter is in place."""
        with self._lock:
            known = self._gateways.union(gateways)
            if self._wiring and not self._is_outdated and known == self._gateways:
                return self._wiring
            if not work.dry_run:
                self._listen()
                self._gateways, self._is_outdated, self._wiring = known, False, None
            wiring = underlay.read_wiring(self._names, known)
            script, in_place = underlay.script(wiring, self._closed), self._filter
            if in_place != [script]:
                work.require(underlay.plan(self._host.netfilter.sessions, script))
            if not work.dry_run:
                in_place[:] = [script]
                netns.name_the_hosts(host_routes.HANDLE)
                self._wiring = wiring
            return wiring

    def _listen(self) -> None:
        if not self._sockets:
            self._sockets = [
                listener(socket.NETLINK_ROUTE, _GROUPS),
                listener(NETLINK_NETFILTER, NFTABLES_GROUP),
            ]
            for receiver, read in zip(self._sockets, (self._read_network, self._read_nftables), strict=True):
                self._loop.add_reader(receiver.fileno(), read)

    def outdate(self) -> None:
        if self._sockets:
            self._is_outdated = True
            self._next_look.no_later_than(_GATHERING)

    def poll(self) -> None:
        """Look whether a host on a rack's segment has begun to route. No event tells of a proxy entry."""
        if (wiring := self._wiring) and wiring.segments:
            with Netlink(netns.HOST) as netlink:
                if underlay.read_proxies(netlink) != wiring.proxies:
                    self._loop.post(self._rewired)

    def _rewired(self) -> None:
        self.outdate()
        self._on_drift(None, None)

    def _look(self) -> None:
        def retry() -> None:
            if self._wiring is None and self._sockets:
                self._next_look.no_later_than(_AFTER_FAILURE)

        work = NamespacePass("", dry_run=False)
        done = self._host.runtime.engine.in_turn(_WHAT, _WHAT, lambda: self.ensure(work))
        done.add_done_callback(lambda _: retry())

    def _read_nftables(self) -> None:
        events = list(queued(self._sockets[1]))
        if any(event is None or underlay.TABLE.encode() in event[0] for event in events):
            # A new list, so that a write which is under way cannot vouch for it.
            self._filter = []
            self.outdate()

    def _read_network(self) -> None:
        for event in queued(self._sockets[0]):
            if event is None or self._concerns_a_device(notification(event[0])):
                # A device that goes down, or loses its address, takes its routes along without an event.
                self._rewired()

    def _concerns_a_device(self, event: Notification) -> bool:
        """Act on an event, and return whether it is about one of the announced networks' devices."""
        if event.kind in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK):
            link = links.parse(event.payload)
            known = self._wiring.devices.get(link.name) if self._wiring else None
            is_as_before = known and known.up and link.up and known.ifindex == link.ifindex
            return link.name in self._names and not (is_as_before and event.kind == rtnl.RTM_NEWLINK)
        if event.kind in (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR):
            # Each VM's device has a link-local address.
            if event.payload[3] == rtnl.rt_scope["link"]:
                return False
            self.outdate()
            wiring = self._wiring
            return not wiring or number(event.payload[4:8]) in (
                link.ifindex for link in wiring.devices.values()
            )
        if event.sender & OWN_PORT_MASK != OWN_PORT and (route := routes.parse(event.payload)):
            if route.protocol == host_routes.PROTOCOL:
                self._on_drift(route.metric, program_of(event.sender) if event.sender else None)
            if route.destination.endswith("/0"):
                self.outdate()
        return False

    def close(self) -> None:
        self._next_look.cancel()
        while self._sockets:
            with self._sockets.pop() as receiver:
                self._loop.remove_reader(receiver.fileno())
