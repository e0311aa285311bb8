"""Watches the roles, peers and fitness of all HA members of the host, with no process for each."""

import collections
import concurrent.futures
import contextlib
import functools
import logging
import math
import select
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from pyroute2.netlink import rtnl

from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.event_loop import queued
from l3agent.dataplane.garp import Garp
from l3agent.dataplane.linux import addresses, neighbours, netns
from l3agent.dataplane.linux.netlink import Netlink, notification
from l3agent.dataplane.linux.netns import high_socket
from l3agent.errors import failure_means_no
from l3agent.features.ha.adverts import HIGHEST, LOWEST, Advert, HaPort, Note, is_signed
from l3agent.features.ha.fast_failover import FastFailover
from l3agent.features.ha.feature import FitnessChanged, VrrpSettings
from l3agent.features.ha.fitness import MOST_WITNESSES, FitnessCheck, Successor
from l3agent.features.ha.probes import Probe, Target
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Mac
from l3agent.state.network import ProxiedAddress, Vrrp

LOG = logging.getLogger(__name__)
# Seconds between turns. In each, so many members ask their peers, and one may begin a check of its fitness.
_TURN, _ASKS_PER_TURN = 0.1, 8
# Seconds between a member's checks: at least, and for each member of the host.
_SHORTEST_PERIOD, _PERIOD_PER_MEMBER = 5.0, 0.2
# A rival's adverts come in bursts. One report follows them.
_RIVAL_DELAY = 0.5
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


class Member:
    """One HA namespace as it is watched. Make it inside that."""

    def __init__(self, roles: "HaRoles", name: NamespaceId, vrrp: Vrrp, subject: object) -> None:
        self.name, self.vrrp, self.subject, self._roles = name, vrrp, subject, roles
        self.host, self.now = roles.settings.conf.host, roles.loop.now
        with contextlib.ExitStack() as on_failure:
            self.events = on_failure.enter_context(high_socket(socket.AF_NETLINK, socket.SOCK_RAW))
            self.events.bind((0, rtnl.RTMGRP_IPV4_IFADDR))
            self._inside = on_failure.enter_context(high_socket(socket.AF_INET, socket.SOCK_DGRAM))
            self.port = HaPort(roles.settings, vrrp.device, vrrp.own_address, vrrp.primary_address.ip)
            on_failure.pop_all()
        self.primary = self.hears_rival = False
        # Its keepalived runs.
        self.is_in_group = False
        # It runs with a low priority, for being unfit.
        self.is_demoted = False
        self.advert_heard_at = -math.inf
        self.next_garp = Timer(roles.loop)
        self.fitness = FitnessCheck(self, lambda: roles.judged(self))
        self.failover = FastFailover(self, roles.settings.interval, roles.raise_alarm)
        self.read_role()

    def read_role(self) -> None:
        self.primary = addresses.holds(self.vrrp.primary_address.ip, self._inside)

    def hears_active(self) -> bool:
        return self.now() - self.advert_heard_at < self._roles.settings.interval + 2 * _TURN

    def probe(self) -> Probe:
        return Probe(self.name, self.vrrp, self.port.mac, self._roles.close_later)

    def neighbours(self) -> dict[Target, Mac]:
        """Some of the router's IPv4 neighbours on its inner ports, at random."""
        with failure_means_no(), Netlink.open(self.name) as netlink, netlink.entered():
            found = neighbours.read_known(netlink)
            self._roles.loop.random.shuffle(found)
            devices = {address.device for address in self.vrrp.addresses}
            targets = ((Target(socket.if_indextoname(index), ip), mac) for index, ip, mac in found)
            usable = (
                (target, mac)
                for target, mac in targets
                if target.device in devices
                and not (target.is_outside or target.address in self.vrrp.distributed_addresses)
            )
            return dict(item for item, _ in zip(usable, range(MOST_WITNESSES), strict=False))
        return {}

    def close(self) -> None:
        self.next_garp.cancel()
        self.events.close()
        self._inside.close()
        self._roles.close_later(self.port)


class HaRoles:
    """Tells the service each member's role and fitness, and speeds up failovers. It runs on the loop.

    It is news too when a primary has heard a rival: the server may take that one for active.
    The HA ports are read in turns and not for each packet, so the cost hardly grows with the members.
    """

    def __init__(
        self,
        runtime: Runtime,
        garp: Garp,
        on_rival: Callable[[NamespaceId], None],
        on_priority: Callable[[NamespaceId], None],
    ) -> None:
        self.loop, self._engine, self.settings = (
            runtime.loop,
            runtime.engine,
            runtime.settings.of(VrrpSettings),
        )
        self._garp, self._on_rival, self._on_priority = garp, on_rival, on_priority
        self._members: dict[NamespaceId, Member] = {}
        self._ports, self._by_port = select.epoll(), dict[int, Member]()
        self._next_turn = Timer(self.loop, self._turn)
        # What is under way, by member and kind. Each goes on once in a turn.
        self._tasks: dict[tuple[Member, str], Iterator[None]] = {}
        self._queue: collections.deque[Member] = collections.deque()
        self._is_alarmed = False
        # By namespace: the priority of a member that has replaced another. Any thread may read it.
        self._raised: dict[NamespaceId, int] = {}
        # Closing a packet socket waits for the kernel's readers. Those that close together wait together.
        self._closers = concurrent.futures.ThreadPoolExecutor(16, "Closing")

    def close_later(self, channel: socket.socket | HaPort) -> None:
        self._closers.submit(channel.close)

    def watch(self, name: NamespaceId, vrrp: Vrrp, is_in_group: bool) -> None:
        with netns.entered(name):
            # Our sockets keep the old namespace alive, so a new one cannot have its inode.
            device = socket.if_nametoindex(vrrp.device)
            subject = (netns.identity(name), device, vrrp.primary_address.ip, vrrp.own_address)
            known = self._members.get(name)
            member = known if known and known.subject == subject else Member(self, name, vrrp, subject)
        if vrrp != member.vrrp or is_in_group != member.is_in_group:
            member.fitness.look_soon()
        member.vrrp, member.is_in_group = vrrp, is_in_group
        if member is not known:
            self.forget(name)
            self._members[name] = self._by_port[member.port.fileno()] = member
            self._queue.append(member)
            self._ports.register(member.port, select.EPOLLIN)
            self.loop.add_reader(member.events.fileno(), functools.partial(self._addresses_changed, member))
            self._next_turn.no_later_than(_TURN)
            self._publish(member, first_garp=_LONGEST_PAUSE)
            self._engine.publish(FitnessChanged(name, member.fitness.verdict))

    def forget(self, name: NamespaceId) -> None:
        self._engine.tell_role(name, None)
        self._raised.pop(name, None)
        if member := self._members.pop(name, None):
            self._queue.remove(member)
            for key in [key for key in self._tasks if key[0] is member]:
                del self._tasks[key]
            self.loop.remove_reader(member.events.fileno())
            self._ports.unregister(member.port)
            del self._by_port[member.port.fileno()]
            member.close()

    def close(self) -> None:
        for name in list(self._members):
            self.forget(name)
        self._next_turn.cancel()
        self._ports.close()
        self._closers.shutdown()

    def priority(self, name: NamespaceId, usual: int) -> int:
        """The priority that a member is to have now. Any thread may ask.

        An unfit one loses elections. One that has replaced a lost member wins if that returns.
        """
        if (member := self._members.get(name)) and member.is_demoted:
            return min(max(usual // 5, LOWEST + 2), usual)
        return max(usual, self._raised.get(name, 0))

    def judged(self, member: Member) -> None:
        verdict = member.fitness.verdict
        if verdict.state == "unfit":
            LOG.warning("%s is unfit: %s", member.name, verdict.reason)
        self._engine.publish(FitnessChanged(member.name, verdict))
        if member.primary:
            self._rank(member)

    def _rank(self, member: Member) -> None:
        """Adapt the priority. A reload restarts a standby's timeout, so that must follow an advert."""
        if member.is_demoted != (member.fitness.verdict.state == "unfit"):
            member.is_demoted = not member.is_demoted
            self._on_priority(member.name)

    def ask_standbys(self, name: NamespaceId, wanted: IP | None) -> Future[list[Successor]]:
        """Have an active member's standbys test themselves now. Any thread may ask."""
        result: Future[list[Successor]] = Future()

        def run(member: Member) -> Iterator[None]:
            try:
                yield
                yield from member.fitness.ask_standbys(self._period(), wanted)
            finally:
                result.set_result(list(member.fitness.successors.values()))

        def begin() -> None:
            if member := self._members.get(name):
                self._begin(member, "check", run(member))
            else:
                result.set_result([])

        self.loop.post(begin)
        return result

    def witnesses(self, name: NamespaceId) -> dict[Target, Mac]:
        return dict(member.fitness.witnesses) if (member := self._members.get(name)) else {}

    def raise_alarm(self) -> None:
        self._is_alarmed = True

    def _period(self) -> float:
        return max(_SHORTEST_PERIOD, len(self._members) * _PERIOD_PER_MEMBER)

    def _begin(self, member: Member, kind: str, task: Iterator[None]) -> None:
        self._tasks[member, kind] = task
        self._go_on(member, kind)

    def _go_on(self, member: Member, kind: str) -> None:
        try:
            next(self._tasks[member, kind])
        except StopIteration:
            del self._tasks[member, kind]

    def _turn(self) -> None:
        if not self._members:
            return
        try:
            for descriptor, _ in self._ports.poll(0, len(self._members)):
                self._read_port(self._by_port[descriptor])
            for member, kind in list(self._tasks):
                self._go_on(member, kind)
            self._ask_peers()
            self._check_fitness()
        finally:
            # From its end, so that answers have a whole turn, however long this one took.
            self._next_turn.start(_TURN)

    def _read_port(self, member: Member) -> None:
        for heard in member.port.read():
            if isinstance(heard, Note):
                member.fitness.heard(heard)
                continue
            member.failover.heard(heard)
            is_rival = isinstance(heard, Advert) and member.port.is_rival(heard)
            if is_rival and not member.primary:
                member.advert_heard_at = self.loop.now()
                self._rank(member)
            if is_rival and member.primary and not member.hears_rival:
                member.hears_rival = True
                self._on_rival(member.name)
                Timer(self.loop, lambda: self._publish(member)).start(_RIVAL_DELAY)
        if member.fitness.is_asked and (member, "check") not in self._tasks:
            self._begin(member, "check", member.fitness.check(self._period()))

    def _ask_peers(self) -> None:
        """Members take turns. A lost host is soon noticed by one of its many peers, and then all ask."""
        # Short intervals need no help, and under AH a resignation cannot be repeated.
        if not self.settings.fast_failover or self.settings.fast_advert_int or is_signed(self.settings):
            return
        room, self._is_alarmed = len(self._queue) if self._is_alarmed else _ASKS_PER_TURN, False
        for _ in range(len(self._queue)):
            member = self._queue[0]
            self._queue.rotate(-1)
            if member.failover.has_replaced:
                self._raise_priority(member)
            if member.failover.peer and member.is_in_group and (member, "ask") not in self._tasks:
                self._begin(member, "ask", member.failover.ask())
                if not (room := room - 1):
                    break

    def _raise_priority(self, member: Member) -> None:
        def raise_it() -> None:
            if member.primary and self._members.get(member.name) is member:
                self._raised[member.name] = priority
                self._on_priority(member.name)

        member.failover.has_replaced, priority = False, min(member.failover.peer_priority + 1, HIGHEST)
        # That takes a reload, which must not hold up the promotions of the host's other members.
        Timer(self.loop, raise_it).start(len(self._members) * _TURN / 10)

    def _check_fitness(self) -> None:
        idle = (one for one in self._queue if one.is_in_group and (one, "check") not in self._tasks)
        member = min(idle, key=lambda one: 0 if one.fitness.is_asked else one.fitness.due, default=None)
        if member and (member.fitness.is_asked or member.fitness.due <= self.loop.now()):
            self._begin(member, "check", member.fitness.check(self._period()))

    def _addresses_changed(self, member: Member) -> None:
        address, before = member.vrrp.primary_address.ip.packed, member.primary
        # An address that went and came back is news, and so is an overflow that may hide one.
        blinked = any(
            event is None or (notification(event[0]).kind == rtnl.RTM_DELADDR and address in event[0])
            for event in list(queued(member.events))
        )
        member.read_role()
        if member.primary != before:
            self._raised.pop(member.name, None)
            member.fitness.look_soon()
            if member.primary:
                self._rank(member)
        if blinked or member.primary != before:
            self._publish(member)

    def _publish(self, member: Member, first_garp: float = _FIRST_PAUSE) -> None:
        member.hears_rival = False
        if self._members.get(member.name) is member:
            self._engine.tell_role(member.name, member.primary)
            member.next_garp.cancel()
            if member.primary:
                self._send_garp_after(member, first_garp)

    def _send_garp_after(self, member: Member, pause: float) -> None:
        """Keep the switches pointed at the active member, by periodic GARP.

        All members have the same MACs, and a switch believes the last frame. After a split or a late rewiring
        that may be the loser's, so the active member speaks again: often at first, and then once a minute.
        """

        def send() -> None:
            name, vrrp = member.name, member.vrrp
            self._garp.send(name, name, _one_per_port(vrrp), 1, vrrp.primary_address.ip, is_reminder=True)
            self._send_garp_after(member, min(2 * pause, _LONGEST_PAUSE))

        member.next_garp.callback = send
        # A whole host's routers change role together, and must not all speak together.
        member.next_garp.start(pause * self.loop.random.uniform(0.5, 1))


def _one_per_port(vrrp: Vrrp) -> list[ProxiedAddress]:
    """One frame teaches a switch the port's MAC, and no neighbour's cache has changed."""
    usable = (address for address in vrrp.addresses if not address.cidr.ip.is_link_local_v6)
    chosen: dict[str, ProxiedAddress] = {}
    for address in sorted(usable, key=lambda address: address.cidr.version):
        chosen.setdefault(address.device, ProxiedAddress(address.device, address.cidr.ip))
    return list(chosen.values())
