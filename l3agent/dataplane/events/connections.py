"""Reads the starts and ends of translated connections, with one conntrack socket in each logged namespace.

A socket's buffer is only as large as what is left of its namespace's quota. So the kernel drops and counts a
flood, and we never see it.
"""

import contextlib
import dataclasses
import select
import socket
import struct
import threading
import time

from pyroute2.netlink import NETLINK_NETFILTER

from l3agent.dataplane.events import packet_filter as bpf
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink_socket import SOL_NETLINK, NetlinkSocket, attributes, notification
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.netfilter_socket import HEADER_SIZE
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.nat_log import LogQuota, NatEvent, NatEvents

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
# Of each round's events, every namespace gets an equal share.
_MOST_PER_ROUND, _LEAST_SHARE = 2000, 20
_GATHERING, _TICK, _LOSS_SPACING = 0.02, 0.1, 1.0


@dataclasses.dataclass(eq=False)
class _Reader:
    name: NamespaceId
    identity: int | None
    receiver: socket.socket
    quota: LogQuota
    allowance: float
    refilled_at: float
    drops: int = 0
    drops_told_at: float = 0

    def read(self, most: int) -> list[NatEvent]:
        events, now = [], time.time()
        with contextlib.suppress(BlockingIOError):
            for _ in range(most):
                message = notification(self.receiver.recv(4096, socket.MSG_DONTWAIT))
                entry = attributes(message.payload, HEADER_SIZE)
                events.append(conntrack.nat_event(entry, now, is_end=message.kind == conntrack.DELETE))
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


class ConnectionEvents:
    """It has no thread: events wait in the kernel until the service asks for them."""

    def __init__(self) -> None:
        self._lock, self._epoll = threading.Lock(), select.epoll()
        self._readers: dict[NamespaceId, _Reader] = {}
        self._by_descriptor: dict[int, _Reader] = {}
        # Those whose quota is not full, or whose drops have yet to be looked at.
        self._busy: set[_Reader] = set()
        self._is_behind = False

    def watch(self, name: NamespaceId, quota: LogQuota) -> None:
        identity, known = netns.identity(name), self._readers.get(name)
        if known and (known.identity, known.quota) == (identity, quota):
            return
        self.forget(name)
        with contextlib.ExitStack() as on_failure, netns.entered(name) as inside:
            receiver = on_failure.enter_context(NetlinkSocket(inside, NETLINK_NETFILTER).receiver)
            reader = _Reader(name, identity, receiver, quota, quota.burst, time.monotonic())
            reader.refill(reader.refilled_at)
            bpf.attach(receiver, _TRANSLATED_IPV4)
            for option, value in ((_NO_ENOBUFS, 1), (_ADD_MEMBERSHIP, _NEW), (_ADD_MEMBERSHIP, _DESTROY)):
                receiver.setsockopt(SOL_NETLINK, option, value)
            on_failure.pop_all()
        with self._lock:
            self._readers[name] = self._by_descriptor[receiver.fileno()] = reader
            self._epoll.register(receiver, select.EPOLLIN)

    def forget(self, name: NamespaceId) -> None:
        if name in self._readers:
            with self._lock:
                reader = self._readers.pop(name)
                del self._by_descriptor[reader.receiver.fileno()]
                self._busy.discard(reader)
                self._epoll.unregister(reader.receiver)
                reader.receiver.close()

    def take(self, timeout: float) -> NatEvents:
        # Once it is closed, the poll raises.
        with contextlib.suppress(ValueError):
            if self._epoll.poll(_TICK if self._busy else timeout) and not self._is_behind:
                time.sleep(_GATHERING)
            return self._round(self._epoll.poll(0))
        return NatEvents()

    def _round(self, ready: list[tuple[int, int]]) -> NatEvents:
        taken, share = NatEvents(), max(_MOST_PER_ROUND // (len(ready) or 1), _LEAST_SHARE)
        # The lock is taken for each namespace alone, so that a pass never waits for a whole round.
        for descriptor, _ in ready:
            with self._lock:
                if reader := self._by_descriptor.get(descriptor):
                    reader.refill(time.monotonic())
                    taken.events[reader.name] = reader.read(share)
                    self._busy.add(reader)
        self._is_behind = any(len(events) == share for events in taken.events.values())
        with self._lock:
            now = time.monotonic()
            for reader in list(self._busy):
                reader.refill(now)
                if now > reader.drops_told_at + _LOSS_SPACING:
                    if drops := reader.new_drops():
                        taken.lost[reader.name], reader.drops_told_at = drops, now
                    elif reader.allowance == reader.quota.burst:
                        self._busy.discard(reader)
        return taken

    def close(self) -> None:
        for name in list(self._readers):
            self.forget(name)
        self._epoll.close()
