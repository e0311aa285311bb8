"""Reads the starts and ends of translated connections, with one conntrack socket in each logged namespace.

A socket's buffer is only as large as what is left of its namespace's quota. So the kernel drops and counts a
flood, and we never see it.
"""

import contextlib
import dataclasses
import socket
import struct
import time

from l3agent.config.settings import host_settings
from l3agent.dataplane.driver import Host, ReadingDriver
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux import packet_filter as bpf
from l3agent.dataplane.linux.netlink import SOL_NETLINK, NetlinkSocket, attributes, notification
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.session import HEADER_SIZE, NetfilterSocket
from l3agent.features.nat_log.lines import EXTENSION, LogQuota, NatEvent, NatEvents, Tracked, Translations
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import Tagged

_ADD_MEMBERSHIP, _NO_ENOBUFS, _SO_RCVBUFFORCE, _SO_MEMINFO = 1, 5, 33, 55
_NEW, _DESTROY = 1, 3
_MEMINFO = struct.Struct("=32xI")
_FAMILY_AT = 16
_TRANSLATED_IPV4 = [
    (bpf.LOAD_BYTE, 0, 0, _FAMILY_AT),
    (bpf.IF_EQUAL, 0, 7, socket.AF_INET),
    (bpf.LOAD_NUMBER, 0, 0, _FAMILY_AT + HEADER_SIZE),
    (bpf.LOAD_INDEX, 0, 0, conntrack.STATUS),
    (bpf.LOAD_WORD, 0, 0, bpf.FIND_ATTRIBUTE),
    (bpf.TO_INDEX, 0, 0, 0),
    (bpf.LOAD_INDEXED_WORD, 0, 0, 4),
    (bpf.IF_ANY_BIT, 0, 1, conntrack.SOURCE_NAT | conntrack.DESTINATION_NAT),
    bpf.KEEP,
    bpf.DROP,
]
# The kernel doubles the size that it is given, and charges an event up to 1,280 bytes.
_ROOM_PER_EVENT, _MOST_ROOM = 640, 32 << 20
# Of one namespace at a time, so that a flood there leaves the loop to the others.
_MOST_PER_READ = 100
_GATHERING, _TICK, _LOSS_SPACING = 0.02, 0.1, 1.0
# The passes share the interpreter with a `Translations` question.
_MOST_SCANNED, _MOST_FOUND = 30_000, 200


def _event(entry: dict[int, bytes], heard: float, *, is_end: bool) -> NatEvent:
    asked, reply, start, stop = conntrack.flows_and_times(entry)
    return NatEvent(
        stop or heard,
        is_end,
        asked.protocol,
        (f"{asked.source}:{asked.source_port}", f"{asked.destination}:{asked.destination_port}"),
        (f"{reply.destination}:{reply.destination_port}", f"{reply.source}:{reply.source_port}"),
        start,
    )


def _translations(asked: Translations) -> Tracked:
    found: list[NatEvent] = []
    wanted, now = f"{asked.address}:{'' if asked.port is None else asked.port}", time.time()
    ends: tuple[conntrack.End, ...] = ("reply destination", "destination")
    with netns.entered(asked.name) as inside, contextlib.closing(NetfilterSocket(inside)) as netlink:
        entries = (e for end in ends for e in conntrack.entries_with_address(netlink, end, asked.address))
        for count, entry in enumerate(entries):
            if count == _MOST_SCANNED or len(found) == _MOST_FOUND:
                return Tracked(found, is_cut_short=True)
            event = _event(entry, now, is_end=True)
            public = event.translated[0], event.original[1]
            if any(end == wanted or (asked.port is None and end.startswith(wanted)) for end in public):
                found.append(event)
    return Tracked(found)


@dataclasses.dataclass(eq=False)
class _Reader:
    name: NamespaceId
    receiver: socket.socket
    quota: LogQuota
    allowance: float
    refilled_at: float
    drops: int = 0
    drops_told_at: float = 0

    def read(self) -> list[NatEvent]:
        events, now = [], time.time()
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MOST_PER_READ):
                message = notification(self.receiver.recv(4096, socket.MSG_DONTWAIT))
                entry = attributes(message.payload, HEADER_SIZE)
                events.append(_event(entry, now, is_end=message.kind == conntrack.DELETE))
        self.allowance -= len(events)
        return events

    def refill(self, now: float) -> None:
        self.allowance = min(
            self.allowance + (now - self.refilled_at) * self.quota.per_second, self.quota.burst
        )
        self.refilled_at = now
        room = min(int(max(self.allowance, 0) * _ROOM_PER_EVENT), _MOST_ROOM)
        self.receiver.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, room)

    def new_drops(self) -> int:
        (total,) = _MEMINFO.unpack(self.receiver.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size))
        new, self.drops = (total - self.drops) % 2**32, total
        return int(new)


class NatLogDriver(ReadingDriver[LogQuota, _Reader]):
    state_type = LogQuota

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        # Those whose quota is not full, or whose drops have yet to be looked at.
        self._busy: set[_Reader] = set()
        self._news, self._timer = NatEvents(), Timer(self.loop, self._publish)

    def answer(self, question: Tagged) -> object:
        if not isinstance(question, Translations):
            return NotImplemented
        return _translations(question) if netns.exists(question.name) else Tracked([])

    def consequences(self) -> list[str]:
        if EXTENSION not in host_settings(self.runtime.settings.conf).extensions:
            return []
        return [f"the stock agent keeps no NAT log, and cannot start with {EXTENSION} in [agent] extensions"]

    def open(self, name: NamespaceId, netlink: NetlinkSocket, state: LogQuota) -> _Reader:
        reader = _Reader(name, netlink.receiver, state, state.burst, self.loop.now())
        reader.refill(reader.refilled_at)
        bpf.attach(reader.receiver, _TRANSLATED_IPV4)
        for option, value in ((_NO_ENOBUFS, 1), (_ADD_MEMBERSHIP, _NEW), (_ADD_MEMBERSHIP, _DESTROY)):
            reader.receiver.setsockopt(SOL_NETLINK, option, value)
        return reader

    def forget(self, name: NamespaceId) -> None:
        self._busy = {reader for reader in self._busy if reader.name != name}
        super().forget(name)

    def read(self, reader: _Reader) -> None:
        self._news.events.setdefault(reader.name, []).extend(reader.read())
        reader.refill(self.loop.now())
        self._busy.add(reader)
        self._timer.no_later_than(_GATHERING)

    def _publish(self) -> None:
        news, now = self._news, self.loop.now()
        for reader in list(self._busy):
            reader.refill(now)
            if now > reader.drops_told_at + _LOSS_SPACING:
                if drops := reader.new_drops():
                    news.lost[reader.name], reader.drops_told_at = news.lost.get(reader.name, 0) + drops, now
                elif reader.allowance == reader.quota.burst:
                    self._busy.discard(reader)
        self._news = NatEvents()
        if (news.events or news.lost) and not self.engine.publish(news):
            for name in {*news.events, *news.lost}:
                self._news.lost[name] = news.lost.get(name, 0) + len(news.events.get(name, ()))
        if self._busy or self._news.lost:
            self._timer.start(_TICK)
