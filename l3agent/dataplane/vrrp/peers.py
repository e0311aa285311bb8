"""Whether a router has another live member.

A standby sends no adverts. But its keepalived has joined the VRRP multicast group, so its kernel answers an
IGMP query for that group exactly while keepalived runs. That holds for a stock agent's member too.
"""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.announcer import internet_checksum
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.dataplane.vrrp.adverts import ETH_P_IP, GROUP, payload
from l3agent.errors import failure_means_no
from l3agent.state.diagnostics import VrrpMember

_IGMP, _QUERY, _OLD_REPORTS, _REPORT = 2, 0x11, (0x12, 0x16), 0x22
# Version 3 reports a leave too, with a record of another type.
_IS_MEMBER = b"\2\0\0\0" + GROUP.packed
_ASKING_INTERVAL, _PATIENCE = 0.3, 2.0

Listeners = dict[socket.socket, VrrpMember]


def _query() -> bytes:
    """Version 3, which leaves the peer's IGMP version as it is. It is answered within 0.1 s."""

    def build(checksum: int) -> bytes:
        return struct.pack("!BBH4sBBH", _QUERY, 1, checksum, GROUP.packed, 0, 0, 0)

    return build(internet_checksum(build(0)))


def _is_report(packet: bytes) -> bool:
    igmp = payload(packet)
    if packet[9] != _IGMP or GROUP.packed not in igmp:
        return False
    return igmp[0] in _OLD_REPORTS or (igmp[0] == _REPORT and _IS_MEMBER in igmp)


@contextlib.contextmanager
def _listening(members: Sequence[VrrpMember]) -> Iterator[Listeners]:
    """A member whose namespace or device is missing hears nothing."""
    with contextlib.ExitStack() as stack:
        listeners = {}
        for member in members:
            with failure_means_no(), netns.entered(member.place.namespace):
                listener = stack.enter_context(high_socket(socket.AF_PACKET, socket.SOCK_DGRAM))
                listener.bind((member.place.device, ETH_P_IP))
                listeners[listener] = member
        yield listeners


def _hear(listeners: Listeners, seconds: float) -> list[VrrpMember]:
    waiting, deadline = {listener.fileno(): listener for listener in listeners}, time.monotonic() + seconds
    heard = []
    with select.epoll() as poller:
        for descriptor in waiting:
            poller.register(descriptor, select.EPOLLIN)
        while waiting and (left := deadline - time.monotonic()) > 0:
            for descriptor, _ in poller.poll(left):
                member, packet = listeners[waiting[descriptor]], b""
                with contextlib.suppress(OSError):
                    packet = waiting[descriptor].recv(2048, socket.MSG_DONTWAIT)
                if any(packet[12:16] == peer.packed for peer in member.peers) and _is_report(packet):
                    heard.append(member)
                    poller.unregister(waiting.pop(descriptor))
    return heard


def _ask(member: VrrpMember) -> None:
    with (
        failure_means_no(),
        netns.entered(member.place.namespace),
        socket.socket(socket.AF_INET, socket.SOCK_RAW, _IGMP) as sender,
    ):
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, member.place.device.encode())
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 1)
        for peer in member.peers:
            sender.sendto(_query(), socket.MSG_DONTWAIT, (str(peer), 0))


def with_live_peer(members: Sequence[VrrpMember]) -> list[VrrpMember]:
    found: list[VrrpMember] = []
    deadline = time.monotonic() + _PATIENCE
    with _listening([member for member in members if member.peers]) as listeners:
        while time.monotonic() < deadline and (
            silent := {e: m for e, m in listeners.items() if m not in found}
        ):
            for member in silent.values():
                _ask(member)
            found += _hear(silent, _ASKING_INTERVAL)
    return found
