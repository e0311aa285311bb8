"""Asks a router's neighbours whether they are there now. The kernel's neighbour entries play no part."""

import contextlib
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.announcer import internet_checksum
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.errors import failure_means_no
from l3agent.model.values import IP
from l3agent.state.diagnostics import Probe

_ARP, _ARP_REQUEST, _ARP_REPLY = 0x0806, b"\0\1\x08\0\6\4\0\1", b"\0\1\x08\0\6\4\0\2"
_SOLICITATION, _ADVERTISEMENT = 135, 136
_SOLICITED_NODE = IP("ff02::1:ff00:0").packed[:13]
_ECHO = {4: (8, 0), 6: (128, 129)}
_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE = 10, 23, 3
_SPACING, _PATIENCE = 0.25, 1.5


class _Asker(NamedTuple):
    channel: socket.socket
    message: bytes
    to: tuple[object, ...]
    # From a packet: who answered, if it is the answer.
    hear: Callable[[bytes], str | None]


def _arp(probe: Probe, opened: contextlib.ExitStack) -> _Asker:
    channel = opened.enter_context(high_socket(socket.AF_PACKET, socket.SOCK_DGRAM))
    channel.bind((probe.place.device, _ARP))
    mac, target = channel.getsockname()[4], probe.target.packed
    # With no sender's address, it changes nobody's cache, and no proxy answers.
    sender = bytes(4) if probe.kind == "rival" else probe.source.packed

    def hear(packet: bytes) -> str | None:
        is_answer = packet.startswith(_ARP_REPLY) and packet[14:18] == target and packet[8:14] != mac
        return packet[8:14].hex(":") if is_answer else None

    return _Asker(
        channel,
        _ARP_REQUEST + mac + sender + bytes(6) + target,
        (probe.place.device, _ARP, 0, 0, b"\xff" * 6),
        hear,
    )


def _icmp(probe: Probe, opened: contextlib.ExitStack) -> socket.socket:
    is_v4, index = probe.target.version == 4, socket.if_nametoindex(probe.place.device)
    kind = (socket.AF_INET, socket.IPPROTO_ICMP) if is_v4 else (socket.AF_INET6, socket.IPPROTO_ICMPV6)
    channel = opened.enter_context(high_socket(kind[0], socket.SOCK_RAW, kind[1]))
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, probe.place.device.encode())
    channel.bind((str(probe.source), 0) if is_v4 else (str(probe.source), 0, 0, index))
    return channel


def _ndp(probe: Probe, opened: contextlib.ExitStack) -> _Asker:
    channel, target = _icmp(probe, opened), probe.target.packed
    channel.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
    with high_socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.bind((probe.place.device, 0))
        mac = link.getsockname()[4]

    def hear(packet: bytes) -> str | None:
        is_answer = packet[0] == _ADVERTISEMENT and packet[8:24] == target
        return (packet[26:32].hex(":") or probe.target) if is_answer else None

    group = IP.from_bytes(_SOLICITED_NODE + target[13:])
    return _Asker(
        channel, bytes([_SOLICITATION]).ljust(8, b"\0") + target + b"\1\1" + mac, (str(group), 0), hear
    )


def _ping(probe: Probe, opened: contextlib.ExitStack) -> _Asker:
    channel, version, token = _icmp(probe, opened), probe.target.version, os.urandom(4)
    level, option = (
        (socket.IPPROTO_IP, _IP_MTU_DISCOVER) if version == 4 else (socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER)
    )
    channel.setsockopt(level, option, _PMTUDISC_PROBE)
    request, reply = _ECHO[version]
    body = token.ljust(probe.size - (24 if version == 4 else 44), b"\0")
    # For IPv6 the kernel replaces it.
    checksum = internet_checksum(bytes([request, 0]) + token)

    def hear(packet: bytes) -> str | None:
        icmp = packet[(packet[0] & 0xF) * 4 :] if version == 4 else packet
        return probe.target if icmp[:1] == bytes([reply]) and icmp[4:8] == token else None

    return _Asker(channel, struct.pack("!BBH", request, 0, checksum) + body, (str(probe.target), 0), hear)


def send(probes: Sequence[Probe]) -> list[str | None]:
    """A probe that cannot be sent has no answer."""
    answers: list[str | None] = [None] * len(probes)
    with contextlib.ExitStack() as opened, selectors.EpollSelector() as selector:
        waiting: dict[int, _Asker] = {}
        for number, probe in enumerate(probes):
            make = _ping if probe.kind == "ping" else _arp if probe.target.version == 4 else _ndp
            with failure_means_no(), netns.entered(probe.place.namespace):
                waiting[number] = make(probe, opened)
                waiting[number].channel.setblocking(False)
                selector.register(waiting[number].channel, selectors.EVENT_READ, number)
        deadline = time.monotonic() + _PATIENCE
        while waiting and time.monotonic() < deadline:
            for asker in waiting.values():
                with contextlib.suppress(OSError):
                    asker.channel.sendto(asker.message, asker.to)
            again = time.monotonic() + _SPACING
            while waiting and (left := again - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    with contextlib.suppress(OSError):
                        answers[key.data] = waiting[key.data].hear(waiting[key.data].channel.recv(128))
                    if answers[key.data]:
                        selector.unregister(waiting.pop(key.data).channel)
            # Silence is the right answer to those, and they get one round.
            if all(probes[number].kind == "rival" for number in waiting):
                break
    return answers
