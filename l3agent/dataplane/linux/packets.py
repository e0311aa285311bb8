"""The packets that the dataplane builds itself, and asking a question until it is answered."""

import contextlib
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from l3agent.dataplane.linux.netns import high_socket
from l3agent.model.values import IP

K = TypeVar("K")

ETH_P_IP, ETH_P_ARP, ETH_P_IPV6 = 0x0800, 0x0806, 0x86DD
BROADCAST = b"\xff" * 6
ARP_REQUEST, ARP_REPLY = b"\0\1\x08\0\6\4\0\1", b"\0\1\x08\0\6\4\0\2"
_MOST_AT_ONCE = 256
_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE = 10, 23, 3


def internet_checksum(data: bytes) -> int:
    total: int = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return ~total & 0xFFFF


def payload(packet: bytes) -> bytes:
    return packet[(packet[0] & 0xF) * 4 :]


def arp_frame(kind: bytes, mac: bytes, sender: bytes, target: bytes, target_mac: bytes = bytes(6)) -> bytes:
    """A broadcast. With a `sender` of zeros it changes nobody's cache, and no proxy answers."""
    return BROADCAST + mac + ETH_P_ARP.to_bytes(2) + kind + mac + sender + target_mac + target


def arp_answerer(frame: bytes, target: bytes, asker: bytes) -> str | None:
    """The MAC that has the target, if the frame is a reply from another than the asker's."""
    is_answer = frame[14:22] == ARP_REPLY and frame[28:32] == target and frame[22:28] != asker
    return frame[22:28].hex(":") if is_answer else None


def waiting_frames(channel: socket.socket) -> Iterator[bytes]:
    """What a packet socket has received. A flood is left for the next call."""
    with contextlib.suppress(OSError):
        for _ in range(_MOST_AT_ONCE):
            yield channel.recv(2048, socket.MSG_DONTWAIT)


class Asker(NamedTuple):
    """One question, on a socket of its own."""

    channel: socket.socket
    send: Callable[[], object]
    # From a packet: who answered, if it is the answer.
    hear: Callable[[bytes], str | None]


def ask(
    askers: Mapping[K, Asker], spacing: float, timeout: float, needed: Iterable[K] | None = None
) -> dict[K, str]:
    """Repeat each question until it is answered, and return the answers. It ends when it has the `needed`."""
    answers: dict[K, str] = {}
    deadline, needed = time.monotonic() + timeout, set(askers if needed is None else needed)
    with selectors.EpollSelector() as selector:
        for key, asker in askers.items():
            selector.register(asker.channel, selectors.EVENT_READ, key)
        while True:
            for key in askers.keys() - answers.keys():
                with contextlib.suppress(OSError):
                    askers[key].send()
            again = time.monotonic() + spacing
            while len(answers) < len(askers) and (left := again - time.monotonic()) > 0:
                for ready, _ in selector.select(left):
                    asker = askers[ready.data]
                    with contextlib.suppress(OSError):
                        if answer := asker.hear(asker.channel.recv(2048, socket.MSG_DONTWAIT)):
                            answers[ready.data] = answer
                            selector.unregister(asker.channel)
            if needed <= answers.keys() or time.monotonic() >= deadline:
                return answers


def ping_asker(opened: contextlib.ExitStack, source: IP, target: IP, size: int) -> Asker:
    """Pings from this thread's namespace, with IP packets of `size` bytes that may not be fragmented."""
    if target.version == 4:
        channel = opened.enter_context(high_socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP))
        channel.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _PMTUDISC_PROBE)
        request, reply, header = 8, 0, 20
    else:
        channel = opened.enter_context(high_socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6))
        channel.setsockopt(socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE)
        request, reply, header = 128, 129, 40
    channel.bind((str(source), 0))
    token = os.urandom(4)
    # For IPv6 the kernel replaces it.
    checksum = internet_checksum(bytes([request, 0]) + token)
    message = (struct.pack("!BBH", request, 0, checksum) + token).ljust(size - header, b"\0")

    def hear(packet: bytes) -> str | None:
        icmp = payload(packet) if target.version == 4 else packet
        return target if icmp[:1] == bytes([reply]) and icmp[4:8] == token else None

    return Asker(channel, lambda: channel.sendto(message, socket.MSG_DONTWAIT, (str(target), 0)), hear)
