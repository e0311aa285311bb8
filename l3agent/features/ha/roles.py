"""Which HA namespaces hold their primary address, from the kernel's events: no process per router."""

import contextlib
import dataclasses
import functools
import socket
from collections.abc import Callable

from pyroute2.netlink import rtnl

from l3agent.dataplane.engine import Engine
from l3agent.dataplane.event_loop import EventLoop, queued
from l3agent.dataplane.garp import Garp
from l3agent.dataplane.linux import addresses, netns, packet_filter
from l3agent.dataplane.linux.netlink import notification
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packet_filter import DROP, IF_EQUAL, KEEP, LOAD_BYTE
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP
from l3agent.state.network import ProxiedAddress, Vrrp

# Where the virtual router's id is in a packet, by IP protocol: VRRP, and VRRP inside AH.
_ID_OFFSETS = {112: 21, 51: 45}
# A rival's adverts come in bursts. One report follows them.
_RIVAL_DELAY = 0.5
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


@dataclasses.dataclass
class _Member:
    name: NamespaceId
    subject: tuple[int | None, IP, IP, int]
    vrrp: Vrrp
    events: socket.socket
    adverts: list[socket.socket]
    next_garp: Timer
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
    """Tells the service each member's role. It runs on the loop.

    It is news too when a primary has heard a rival: the server may take that one for active.
    """

    def __init__(
        self, loop: EventLoop, engine: Engine, garp: Garp, on_rival: Callable[[NamespaceId], None]
    ) -> None:
        self._loop, self._engine, self._garp, self._on_rival = loop, engine, garp, on_rival
        self._members: dict[NamespaceId, _Member] = {}

    def watch(self, name: NamespaceId, vrrp: Vrrp) -> None:
        # Our sockets keep the old namespace alive, so a new one cannot have its inode.
        subject = (netns.identity(name), vrrp.primary_address.ip, vrrp.own_address, vrrp.vr_id)
        if (known := self._members.get(name)) and known.subject == subject:
            known.vrrp = vrrp
            return
        self.forget(name)
        with netns.entered(name), contextlib.ExitStack() as opened:
            events = opened.enter_context(high_socket(socket.AF_NETLINK, socket.SOCK_RAW))
            events.bind((0, rtnl.RTMGRP_IPV4_IFADDR))
            adverts = [
                opened.enter_context(high_socket(socket.AF_INET, socket.SOCK_RAW, protocol))
                for protocol in _ID_OFFSETS
            ]
            member = _Member(name, subject, vrrp, events, adverts, Timer(self._loop))
            member.read_role()
            opened.pop_all()
        self._members[name] = member
        self._loop.add_reader(events.fileno(), functools.partial(self._addresses_changed, member))
        for receiver in adverts:
            self._loop.add_reader(receiver.fileno(), functools.partial(self._heard, member, receiver))
        self._publish(member, first_garp=_LONGEST_PAUSE)

    def forget(self, name: NamespaceId) -> None:
        self._engine.tell_role(name, None)
        if member := self._members.pop(name, None):
            member.next_garp.cancel()
            for receiver in (member.events, *member.adverts):
                self._loop.remove_reader(receiver.fileno())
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
            self._on_rival(member.name)
            Timer(self._loop, lambda: self._publish(member)).start(_RIVAL_DELAY)

    def _publish(self, member: _Member, first_garp: float = _FIRST_PAUSE) -> None:
        member.hears_rival = False
        if self._members.get(member.name) is member:
            self._engine.tell_role(member.name, member.primary)
            member.next_garp.cancel()
            if member.primary:
                self._send_garp_after(member, first_garp)

    def _send_garp_after(self, member: _Member, pause: float) -> None:
        """Keep the switches pointed at the active member, by periodic GARP.

        All members have the same MACs, and a switch believes the last frame. After a split or a late rewiring
        that may be the loser's, so the active member speaks again: often at first, and then once a minute.
        """

        def send() -> None:
            name, vrrp = member.name, member.vrrp
            self._garp.send(name, name, _one_per_port(vrrp), 1, vrrp.primary_address.ip)
            self._send_garp_after(member, min(2 * pause, _LONGEST_PAUSE))

        member.next_garp.callback = send
        # A whole host's routers change role together, and must not all speak together.
        member.next_garp.start(pause * self._loop.random.uniform(0.5, 1))


def _one_per_port(vrrp: Vrrp) -> list[ProxiedAddress]:
    """One frame teaches a switch the port's MAC, and no neighbour's cache has changed."""
    usable = (address for address in vrrp.addresses if not address.cidr.ip.is_link_local_v6)
    chosen: dict[str, ProxiedAddress] = {}
    for address in sorted(usable, key=lambda address: address.cidr.version):
        chosen.setdefault(address.device, ProxiedAddress(address.device, address.cidr.ip))
    return list(chosen.values())
