"""Which HA namespaces hold their primary address, from the kernel's events: no process per router."""

import contextlib
import ctypes
import dataclasses
import errno
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.model.values import IP
from l3agent.state.daemons import Vrrp

_RTMGRP_IPV4_IFADDR = 0x10
_RTM_DELADDR = 21
_SO_ATTACH_FILTER = 26
# Where the virtual router's id is in a packet, by IP protocol: VRRP, and VRRP inside AH.
_ID_OFFSETS = {112: 21, 51: 45}
# A rival's adverts come in bursts. One report follows them.
_RIVAL_DELAY = 0.5


def holds(address: IP, probe: socket.socket | None = None) -> bool:
    """Whether the namespace of `probe`, or else this thread's, has the IPv4 address.

    Unlike `bind`, this option is refused for a foreign address even under `ip_nonlocal_bind`.
    """
    if probe is None:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as own:
            return holds(address, own)
    try:
        probe.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, address.packed)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        return False
    return True


def _accept_only(receiver: socket.socket, offset: int, value: int | None) -> None:
    """Let the kernel drop packets that lack this byte, or all of them for None."""
    load_byte, jump_if_equal, keep = 0x30, 0x15, 0x06
    steps = [(keep, 0, 0, 0)]
    if value is not None:
        steps[:0] = [(load_byte, 0, 0, offset), (jump_if_equal, 0, 1, value), (keep, 0, 0, 20)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    receiver.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _waiting(receiver: socket.socket) -> Iterator[bytes | None]:
    """The queued datagrams, with None where the kernel dropped some."""
    for _ in range(1000):
        try:
            yield receiver.recv(4096, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            yield None


@dataclasses.dataclass
class _Member:
    name: str
    subject: tuple[int | None, IP, IP, int]
    vrrp: Vrrp
    events: socket.socket
    adverts: list[socket.socket]
    primary: bool = False
    sequence: int = 0

    @property
    def sockets(self) -> list[socket.socket]:
        return [self.events, *self.adverts]

    def read_state(self) -> None:
        self.primary = holds(self.vrrp.primary_address.ip, self.adverts[0])
        # A standby hears adverts all day, and they tell nothing.
        for receiver in self.adverts:
            _accept_only(receiver, _ID_OFFSETS[receiver.proto], self.vrrp.vr_id if self.primary else None)


class HaWatch:
    """Any thread may call any method."""

    def __init__(self) -> None:
        self._lock = threading.Condition(threading.Lock())
        self._members: dict[str, _Member] = {}
        self._by_descriptor: dict[int, tuple[_Member, socket.socket]] = {}
        self._rivals: dict[str, float] = {}
        # Cursors of an earlier process lie below this one's, so they get everything.
        self._sequence = time.monotonic_ns() // 1000
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll = select.epoll()
        self._epoll.register(self._wake, select.EPOLLIN)
        self._reading = False
        self._closed = False

    def watch(self, name: str, vrrp: Vrrp) -> None:
        # Our sockets keep the old namespace alive, so a new one cannot have its inode.
        subject = (netns.identity(name), vrrp.primary_address.ip, vrrp.own_address, vrrp.vr_id)
        with self._lock:
            if (known := self._members.get(name)) and known.subject == subject:
                return
            self._drop(name)
            with netns.entered(name), contextlib.ExitStack() as opened:
                events = opened.enter_context(high_socket(socket.AF_NETLINK, socket.SOCK_RAW))
                events.bind((0, _RTMGRP_IPV4_IFADDR))
                adverts = [
                    opened.enter_context(high_socket(socket.AF_INET, socket.SOCK_RAW, protocol))
                    for protocol in _ID_OFFSETS
                ]
                member = _Member(name, subject, vrrp, events, adverts)
                member.read_state()
                opened.pop_all()
            self._members[name] = member
            for receiver in member.sockets:
                self._by_descriptor[receiver.fileno()] = member, receiver
                self._epoll.register(receiver, select.EPOLLIN)
            self._publish(member)
            os.eventfd_write(self._wake, 1)

    def forget(self, name: str) -> None:
        with self._lock:
            self._drop(name)

    def poll(self, cursor: int, timeout: float) -> tuple[int, dict[str, bool]]:
        """A new cursor, and whether each namespace with news since `cursor` is primary now.

        It is news too when a primary has heard a rival: the server may have been told that the rival is
        active, although nothing changed here.
        """
        deadline = time.monotonic() + timeout
        wait = 0.0
        with self._lock:
            while not self._closed:
                if self._reading:
                    self._lock.wait(wait)
                else:
                    self._take_events(wait)
                since = cursor if cursor <= self._sequence else 0
                news = {name: one.primary for name, one in self._members.items() if one.sequence > since}
                now = time.monotonic()
                if news or now >= deadline:
                    return self._sequence, news
                wait = max(min([deadline, *self._rivals.values()]) - now, 0)
        return cursor, {}

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            os.eventfd_write(self._wake, 1)
            self._lock.wait_for(lambda: not self._reading)
            for name in list(self._members):
                self._drop(name)
            self._epoll.close()
            os.close(self._wake)

    def _take_events(self, wait: float) -> None:
        """One poller at a time waits for the kernel, without the lock, and wakes the others."""
        self._reading = True
        self._lock.release()
        try:
            ready = self._epoll.poll(wait)
        finally:
            self._lock.acquire()
            self._reading = False
            self._lock.notify_all()
        for descriptor, _ in ready:
            self._read(descriptor)
        for name in [name for name, due in self._rivals.items() if due <= time.monotonic()]:
            del self._rivals[name]
            self._publish(self._members[name])

    def _read(self, descriptor: int) -> None:
        if descriptor == self._wake:
            os.eventfd_read(self._wake)
        if descriptor not in self._by_descriptor:
            return
        member, receiver = self._by_descriptor[descriptor]
        messages = list(_waiting(receiver))
        if receiver is member.events:
            address = member.vrrp.primary_address.ip.packed
            # An address that went and came back is news, and so is an overflow that may hide one.
            blinked = any(
                message is None
                or (struct.unpack_from("H", message, 4)[0] == _RTM_DELADDR and address in message)
                for message in messages
            )
            before = member.primary
            member.read_state()
            if blinked or member.primary != before:
                self._publish(member)
        elif member.primary:
            own = member.vrrp.own_address.packed
            if any(packet and packet[12:16] != own for packet in messages):
                self._rivals.setdefault(member.name, time.monotonic() + _RIVAL_DELAY)

    def _publish(self, member: _Member) -> None:
        self._sequence += 1
        member.sequence = self._sequence

    def _drop(self, name: str) -> None:
        self._rivals.pop(name, None)
        if member := self._members.pop(name, None):
            for receiver in member.sockets:
                self._epoll.unregister(receiver)
                del self._by_descriptor[receiver.fileno()]
                receiver.close()
