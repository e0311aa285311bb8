"""Measurements with packets."""

import contextlib
import itertools
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from lab.fabric import OUTSIDE
from lab.namespaces import Netns
from lab.waiting import LabError
from tools.benchmark.replay import UPSTREAM

_ALL_PROTOCOLS, _ARP, _IPV4 = 3, b"\x08\x06", b"\x08\x00"
_PROBE_INTERVAL = 0.001
_FIRST_PORT, _SO_RCVBUFFORCE = 10_000, 33
_identifiers = itertools.count(1)


def _checked(data: bytes, offset: int) -> bytes:
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    return data[:offset] + struct.pack("!H", 0xFFFF - total % 0xFFFF) + data[offset + 2 :]


class Asker(NamedTuple):
    """Where pings leave from. Without a `gateway`, their target is on the link."""

    netns: Netns
    device: str
    address: str
    gateway: str | None = None


FROM_UPSTREAM = Asker(OUTSIDE, "ext", UPSTREAM)


def first_answer(
    address: str, trigger: Callable[[], object], patience: float = 60, asker: Asker = FROM_UPSTREAM
) -> float:
    """Call `trigger`, and return the Unix time at which `address` first answers a ping.

    The kernel would repeat its ARP request only once a second, and a ping that comes too early leaves a
    connection without NAT behind. So the frames are our own, and each ping is a new connection.
    """
    own, target, hop = map(socket.inet_aton, (asker.address, address, asker.gateway or address))
    with asker.netns.socket(socket.AF_PACKET, socket.SOCK_RAW) as link:
        link.bind((asker.device, _ALL_PROTOCOLS))
        mac, peer = link.getsockname()[4], None

        def probe() -> bytes:
            if peer is None:
                return b"\xff" * 6 + mac + _ARP + b"\0\1\x08\0\6\4\0\1" + mac + own + bytes(6) + hop
            header = _checked(struct.pack("!BxH4xBB2x", 0x45, 28, 64, socket.IPPROTO_ICMP) + own + target, 10)
            echo = _checked(struct.pack("!B3xH2x", 8, next(_identifiers) & 0xFFFF), 2)
            return bytes(peer + mac + _IPV4 + header + echo)

        trigger()
        began = due = time.monotonic()
        while (now := time.monotonic()) < began + patience:
            if now >= due:
                link.send(probe())
                # A slow agent is not to be slowed further.
                due = now + max(_PROBE_INTERVAL, (now - began) / 50)
            if select.select([link], [], [], max(due - time.monotonic(), 0))[0]:
                frame = link.recv(2048)
                if frame[12:14] == _ARP and frame[28:32] == hop and peer is None:
                    peer, due = frame[22:28], 0
                elif frame[12:14] == _IPV4 and frame[26:30] == target and frame[34] == 0:
                    return time.time()
    raise LabError(f"{address} did not answer within {patience:g} s")


def first_answers(addresses: list[str], patience: float) -> list[float]:
    answered = answers_within(addresses, patience)
    if silent := [address for address in addresses if address not in answered]:
        raise LabError(f"{len(silent)} addresses did not answer within {patience:g} s, such as {silent[0]}")
    return list(answered.values())


def answers_within(addresses: list[str], patience: float) -> dict[str, float]:
    """The Unix time at which each first answers a ping from outside. Each is asked five times a second."""
    answered: dict[str, float] = {}
    deadline = time.monotonic() + patience
    with OUTSIDE.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as pinger:
        pinger.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 22)
        while silent := [address for address in addresses if address not in answered]:
            if time.monotonic() > deadline:
                break
            for address in silent:
                with contextlib.suppress(OSError):
                    echo = _checked(struct.pack("!B3xH2x", 8, next(_identifiers) & 0xFFFF), 2)
                    pinger.sendto(echo, socket.MSG_DONTWAIT, (address, 0))
            again = time.monotonic() + 0.2
            with contextlib.suppress(TimeoutError):
                while (left := again - time.monotonic()) > 0:
                    pinger.settimeout(left)
                    packet, (source, _) = pinger.recvfrom(128)
                    if packet[20] == 0:
                        answered.setdefault(source, time.time())
    return {address: answered[address] for address in addresses if address in answered}


def _received(guest: Netns, device: str) -> int:
    return int(guest.show(f"-statistics link show {device}")[0]["stats64"]["rx"]["packets"])


def forwarding_rate(
    source: Netns, target: Netns, address: str, count: int, *, new_flows: bool, device: str = "eth0"
) -> float:
    """Thousands of small UDP packets a second. Over veths, the sender's CPU also forwards and delivers."""
    destinations = [(address, _FIRST_PORT + (number if new_flows else 0)) for number in range(count)]
    before = _received(target, device)
    with source.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        began = time.perf_counter()
        with contextlib.suppress(OSError):
            for destination in destinations:
                sender.sendto(b"", destination)
        seconds = time.perf_counter() - began
    if (arrived := _received(target, device) - before) < count:
        raise LabError(f"only {arrived} of {count} packets to {address} were forwarded")
    return count / seconds / 1000
