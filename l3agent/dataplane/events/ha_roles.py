"""Which HA namespaces hold their primary address, from the kernel's events: no process per router."""

import contextlib
import dataclasses
import functools
import socket
from collections.abc import Callable

from pyroute2.netlink import rtnl

from l3agent.dataplane.events import packet_filter
from l3agent.dataplane.events.packet_filter import DROP, IF_EQUAL, KEEP, LOAD_BYTE
from l3agent.dataplane.events.watcher import EventWatcher, queued
from l3agent.dataplane.linux import addresses, netns
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.dataplane.linux.netlink_socket import notification
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import IP
from l3agent.state.daemons import Vrrp

# Where the virtual router's id is in a packet, by IP protocol: VRRP, and VRRP inside AH.
_ID_OFFSETS = {112: 21, 51: 45}
# A rival's adverts come in bursts. One report follows them.
_RIVAL_DELAY = 0.5


@dataclasses.dataclass
class _Member:
    name: NamespaceId
    subject: tuple[int | None, IP, IP, int]
    vrrp: Vrrp
    events: socket.socket
    adverts: list[socket.socket]
    primary: bool = False
    hears_rival: bool = False

    def read_role(self) -> None:
        self.primary = addresses.holds(self.vrrp.primary_address.ip, self.adverts[0])
        # A standby hears adverts all day, and they tell nothing.
        for receiver in self.adverts:
            own_group = [
                (LOAD_BYTE, 0, 0, _ID_OFFSETS[receiver.proto]),
                (IF_EQUAL, 0, 1, self.vrrp.vr_id),
                KEEP,
            ]
            packet_filter.attach(receiver, [*own_group, DROP] if self.primary else [DROP])


class HaRoles:
    """It is news too when a primary has heard a rival: the server may take that one for active."""

    def __init__(self, watcher: EventWatcher) -> None:
        self._watcher = watcher
        self._members: dict[NamespaceId, _Member] = {}
        self.on_rival: Callable[[NamespaceId], None] = lambda name: None
        # It gets the role, and whether that is more than the first look at it.
        self.on_news: Callable[[NamespaceId, bool, bool], None] = lambda name, primary, is_transition: None

    def watch(self, name: NamespaceId, vrrp: Vrrp) -> None:
        # Our sockets keep the old namespace alive, so a new one cannot have its inode.
        subject = (netns.identity(name), vrrp.primary_address.ip, vrrp.own_address, vrrp.vr_id)
        if (known := self._members.get(name)) and known.subject == subject:
            return
        self.forget(name)
        with netns.entered(name), contextlib.ExitStack() as opened:
            events = opened.enter_context(high_socket(socket.AF_NETLINK, socket.SOCK_RAW))
            events.bind((0, rtnl.RTMGRP_IPV4_IFADDR))
            adverts = [
                opened.enter_context(high_socket(socket.AF_INET, socket.SOCK_RAW, protocol))
                for protocol in _ID_OFFSETS
            ]
            member = _Member(name, subject, vrrp, events, adverts)
            member.read_role()
            opened.pop_all()
        with self._watcher.lock:
            self._members[name] = member
            self._watcher.add_reader(events.fileno(), functools.partial(self._addresses_changed, member))
            for receiver in adverts:
                self._watcher.add_reader(receiver.fileno(), functools.partial(self._heard, member, receiver))
            self._publish(member, is_transition=False)

    def forget(self, name: NamespaceId) -> None:
        with self._watcher.lock:
            self._watcher.ha_roles.pop(name, None)
            if member := self._members.pop(name, None):
                for receiver in (member.events, *member.adverts):
                    self._watcher.remove_reader(receiver.fileno())
                    receiver.close()

    def close(self) -> None:
        for name in list(self._members):
            self.forget(name)

    def _addresses_changed(self, member: _Member) -> None:
        address, before = member.vrrp.primary_address.ip.packed, member.primary
        # An address that went and came back is news, and so is an overflow that may hide one.
        blinked = any(
            event is None or (notification(event[0]).kind == rtnl.RTM_DELADDR and address in event[0])
            for event in list(queued(member.events))
        )
        member.read_role()
        if blinked or member.primary != before:
            self._publish(member)

    def _heard(self, member: _Member, receiver: socket.socket) -> None:
        senders = {advert[0][12:16] for advert in queued(receiver) if advert}
        if member.primary and not member.hears_rival and senders - {member.vrrp.own_address.packed}:
            member.hears_rival = True
            self.on_rival(member.name)
            self._watcher.later(_RIVAL_DELAY, lambda: self._publish(member))

    def _publish(self, member: _Member, *, is_transition: bool = True) -> None:
        member.hears_rival = False
        if self._members.get(member.name) is member:
            self._watcher.ha_roles[member.name] = self._watcher.stamp(), member.primary
            self.on_news(member.name, member.primary, is_transition)
