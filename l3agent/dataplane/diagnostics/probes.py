"""Sends probes from a router's ports, and listens for those that another host has marked.

A probe is a frame on the port, and its answer is read there. So it tests the wire alone: it meets none of the
router's rules and routes, and leaves no connection behind.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence

from l3agent.dataplane.linux import netns, packet_filter
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packet_filter import AND, DROP, IF_EQUAL, KEEP, LOAD_BYTE, LOAD_HALF, LOAD_WORD
from l3agent.dataplane.linux.packets import (
    ARP_REPLY,
    ARP_REQUEST,
    BROADCAST,
    ETH_P_ARP,
    ETH_P_IP,
    ETH_P_IPV6,
    Asker,
    arp_answerer,
    arp_frame,
    ask,
    internet_checksum,
    ping_asker,
    waiting_frames,
)
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.model.values import IP, Mac
from l3agent.state.diagnostics import Heard, Probe

_SPACING, _TIMEOUT = 0.25, 1.5
_ETH_P_ALL, _TCP = 3, 6
_SYN, _RST = 0x02, 0x04
_SOLICITATION, _ADVERTISEMENT = 135, 136
_SOLICITED_NODE = IP("ff02::1:ff00:0").packed[:13]
# By family: the ethertype, ICMP's number, and where in a frame the protocol's number and its header are.
_LAYOUT = {4: (ETH_P_IP, 1, 23, 34), 6: (ETH_P_IPV6, 58, 20, 54)}
# By family: the ICMP types of an echo request, its reply, and "time exceeded".
_ECHO = {4: (8, 0, 11), 6: (128, 129, 3)}
# Where a frame has its mark: in an IPv4 ping, after an ARP request, and in ICMPv6.
_MARK_OFFSETS = (38, 42, 58)
_MOST_LISTENERS, _LISTENING_SECONDS = 32, 10


def _summed(data: bytes, at: int, pseudo_header: bytes = b"") -> bytes:
    checksum = internet_checksum(pseudo_header + data + bytes(len(data) % 2))
    return data[:at] + checksum.to_bytes(2) + data[at + 2 :]


class _Wire:
    """A packet socket on a probe's port, in the namespace that this thread has entered."""

    def __init__(self, probe: Probe, opened: contextlib.ExitStack) -> None:
        self._probe = probe
        self.channel = opened.enter_context(
            high_socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        )

    def receive(self, ethertype: int, *conditions: tuple[int, int, int]) -> None:
        """Take only frames that meet each condition: a way to load, an offset and a value."""
        steps: list[packet_filter.Step] = []
        for load, offset, value in conditions:
            steps += (load, 0, 0, offset), (IF_EQUAL, 1, 0, value), DROP
        packet_filter.attach(self.channel, [*steps, KEEP])
        self.channel.bind((self._probe.place.device, ethertype))
        self.mac: bytes = self.channel.getsockname()[4]

    def frame(self, to: bytes, target: IP, protocol: int, body: bytes, hops: int = 64) -> bytes:
        """An IP packet that may not be fragmented. The body's checksum is filled in."""
        ends = self._probe.source.packed + target.packed
        pseudo_header = b"" if protocol == 1 else ends + struct.pack("!HH", protocol, len(body))
        body = _summed(body, 16 if protocol == _TCP else 2, pseudo_header)
        if target.version == 4:
            header = _summed(
                struct.pack("!BxHxxHBBxx", 0x45, 20 + len(body), 0x4000, hops, protocol) + ends, 10
            )
        else:
            header = struct.pack("!BxxxHBB", 0x60, len(body), protocol, hops) + ends
        return to + self.mac + _LAYOUT[target.version][0].to_bytes(2) + header + body

    def asker(self, frame: bytes, hear: Callable[[bytes], str | None]) -> Asker:
        padded = frame.ljust(14 + self._probe.size, b"\0")
        return Asker(self.channel, lambda: self.channel.send(padded), hear)


def _arp(probe: Probe, wire: _Wire, token: bytes) -> Asker:
    sender, target = bytes(4) if probe.source == probe.target else probe.source.packed, probe.target.packed
    wire.receive(ETH_P_ARP, (LOAD_WORD, 28, probe.target.number))
    request = arp_frame(ARP_REQUEST, wire.mac, sender, target)[6:] + token

    def hear(frame: bytes) -> str | None:
        # The answer to another's question would not show that a request of this size has arrived.
        is_ours = probe.mac is None or frame[38:42] == sender
        return arp_answerer(frame, target, wire.mac) if is_ours else None

    return wire.asker((probe.mac.packed if probe.mac else BROADCAST) + request, hear)


def _ndp(probe: Probe, wire: _Wire, token: bytes) -> Asker:
    target = probe.target.packed
    wire.receive(ETH_P_IPV6, (LOAD_BYTE, 20, 58), (LOAD_BYTE, 54, _ADVERTISEMENT))
    group = _SOLICITED_NODE + target[13:]
    to = (probe.mac.packed, probe.target) if probe.mac else (b"\x33\x33" + group[12:], IP.from_bytes(group))
    body = bytes([_SOLICITATION, 0, 0, 0]) + token + target + b"\1\1" + wire.mac
    return wire.asker(
        wire.frame(*to, 58, body, 255), lambda frame: frame[6:12].hex(":") if frame[62:78] == target else None
    )


def _to_source(probe: Probe) -> tuple[int, int, int]:
    return LOAD_WORD, _LAYOUT[probe.source.version][3] - 4, probe.source.number & 0xFFFFFFFF


def _ping(probe: Probe, wire: _Wire, token: bytes) -> Asker:
    assert probe.mac
    ethertype, icmp, protocol_at, start = _LAYOUT[probe.target.version]
    request, reply, expired = _ECHO[probe.target.version]
    wire.receive(ethertype, _to_source(probe), (LOAD_BYTE, protocol_at, icmp))
    body = (bytes([request, 0, 0, 0]) + token).ljust(probe.size + 14 - start, b"\0")
    # An error quotes the request, after its own eight bytes.
    token_at = {bytes([reply]): start + 4, bytes([expired]): probe.hops and 2 * start - 2}

    def hear(frame: bytes) -> str | None:
        at = token_at.get(frame[start : start + 1])
        return frame[:6].hex(":") if at and frame[at : at + 4] == token else None

    return wire.asker(wire.frame(probe.mac.packed, probe.target, icmp, body, probe.hops or 64), hear)


def _syn(probe: Probe, wire: _Wire, token: bytes) -> Asker:
    assert probe.mac and probe.port
    ethertype, _, protocol_at, start = _LAYOUT[probe.target.version]
    # Above the ports that the kernel picks for the router's own connections.
    to, own_port, first = probe.mac.packed, 61000 + token[0] * 16, int.from_bytes(token) >> 1
    wire.receive(ethertype, (LOAD_BYTE, protocol_at, _TCP), (LOAD_HALF, start + 2, own_port))

    def segment(number: int, flags: int) -> bytes:
        header = struct.pack("!HHIIBBHxxxx", own_port, probe.port, number, 0, 0x50, flags, 1024)
        return wire.frame(to, probe.target, _TCP, header)

    def hear(frame: bytes) -> str | None:
        if frame[start + 8 : start + 12] != (first + 1).to_bytes(4) or len(frame) < start + 20:
            return None
        if frame[start + 13] & _RST:
            return "closed"
        wire.channel.send(segment(first + 1, _RST))
        return "open"

    return wire.asker(segment(first, _SYN), hear)


def _asker(probe: Probe, opened: contextlib.ExitStack) -> Asker:
    if probe.kind == "ping" and not probe.mac:
        return ping_asker(opened, probe.source, probe.target, probe.size)
    make = {"ping": _ping, "connect": _syn}.get(probe.kind, _arp if probe.target.version == 4 else _ndp)
    return make(probe, _Wire(probe, opened), probe.mark.to_bytes(4) if probe.mark else os.urandom(4))


def _close_later(close: Callable[[], object]) -> None:
    """The kernel takes some 20 ms to close each packet socket."""
    threading.Thread(target=close, name="Closing probes", daemon=True).start()


def send(probes: Sequence[Probe]) -> list[str | None]:
    """Each probe's answer. One that cannot be sent has none."""
    opened, askers = contextlib.ExitStack(), {}
    try:
        for number, probe in enumerate(probes):
            with failure_means_no(), netns.entered(probe.place.namespace):
                askers[number] = _asker(probe, opened)
        # Silence is the right answer from rivals, and marked probes are heard elsewhere.
        awaited = (n for n in askers if probes[n].kind != "rival" and not probes[n].mark)
        answers = ask(askers, _SPACING, _TIMEOUT, awaited)
    finally:
        _close_later(opened.close)
    return [answers.get(number) for number in range(len(probes))]


class Listeners:
    """Sockets that collect marked probes at a port, and its ARP and NDP answers. They get nothing else."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[int, tuple[float, socket.socket, Mac]] = {}

    def listen(self, namespace: str | None, device: str, mac: Mac, mark: int) -> None:
        steps: list[packet_filter.Step] = [
            (LOAD_WORD, 0, 0, 8),
            (IF_EQUAL, 0, 6, int.from_bytes(mac.packed[2:])),
        ]
        steps += (LOAD_HALF, 0, 0, 12), (IF_EQUAL, 0, 1, ETH_P_ARP), KEEP
        steps += (LOAD_BYTE, 0, 0, 54), (IF_EQUAL, 0, 1, _ADVERTISEMENT), KEEP
        for offset in _MARK_OFFSETS:
            steps += (LOAD_WORD, 0, 0, offset), (AND, 0, 0, 0xFFFFFFFE), (IF_EQUAL, 0, 1, mark), KEEP
        with self._lock, contextlib.ExitStack() as opened:
            if mark in self._open or len(self._open) >= _MOST_LISTENERS:
                raise DataplaneError("too many checks are listening on this host")
            with netns.entered(namespace) if namespace else contextlib.nullcontext():
                channel = opened.enter_context(high_socket(socket.AF_PACKET, socket.SOCK_RAW))
            packet_filter.attach(channel, [*steps, DROP])
            channel.bind((device, _ETH_P_ALL))
            self._open[mark] = time.monotonic() + _LISTENING_SECONDS, channel, mac
            opened.pop_all()

    def heard(self, mark: int) -> Heard:
        """What has come since `listen`, which this ends."""
        with self._lock:
            if mark not in self._open:
                raise DataplaneError(f"the listening has ended, after {_LISTENING_SECONDS} s")
            _, channel, mac = self._open.pop(mark)
        frames = list(waiting_frames(channel))
        _close_later(channel.close)
        incoming = [frame for frame in frames if frame[:6] == mac.packed]

        def has(offset: int, token: int, kind_at: int, kind: bytes) -> bool:
            return any(
                f[offset : offset + 4] == token.to_bytes(4) and f.startswith(kind, kind_at) for f in incoming
            )

        small, full = (
            has(42, n, 14, ARP_REQUEST) or has(58, n, 54, bytes([_SOLICITATION])) for n in (mark, mark + 1)
        )
        own = (frame for frame in frames if frame[6:12] == mac.packed)
        answered = any(f[14:22] == ARP_REPLY or f[54:55] == bytes([_ADVERTISEMENT]) for f in own)
        return Heard(small, full, has(38, mark, 34, b"\x08") or has(58, mark, 54, b"\x80"), answered)

    def expire(self) -> None:
        with self._lock:
            for mark in [mark for mark, (end, _, _) in self._open.items() if end < time.monotonic()]:
                _close_later(self._open.pop(mark)[1].close)
