"""Finds the peers whose keepalived runs, with no help from their agents.

A standby sends no adverts. But its keepalived has joined the VRRP multicast group, so its kernel answers an
IGMP query for that group exactly while keepalived runs. That holds for a stock agent's member too.
"""

import contextlib
import functools
import socket
import struct
from collections.abc import Sequence

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packets import ETH_P_IP, Asker, ask, internet_checksum, payload
from l3agent.errors import failure_means_no
from l3agent.features.ha.adverts import GROUP
from l3agent.features.ha.feature import VrrpMember
from l3agent.model.values import IP

_IGMP, _QUERY, _OLD_REPORTS, _REPORT = 2, 0x11, (0x12, 0x16), 0x22
# Version 3 reports a leave too, with a record of another type.
_IS_MEMBER = b"\2\0\0\0" + GROUP.packed
# It is reserved for experiments, so nobody answers for it.
_EMPTY_GROUP = IP("224.0.0.254")
_ASKING_INTERVAL, _TIMEOUT = 0.3, 2.0


def _query(group: IP) -> bytes:
    """Version 3, which leaves the peer's IGMP version as it is. It is answered within 0.1 s."""

    def build(checksum: int) -> bytes:
        return struct.pack("!BBH4sBBH", _QUERY, 1, checksum, group.packed, 0, 0, 0)

    return build(internet_checksum(build(0)))


def _is_report(packet: bytes) -> bool:
    igmp = payload(packet)
    if packet[9] != _IGMP or GROUP.packed not in igmp:
        return False
    return igmp[0] in _OLD_REPORTS or (igmp[0] == _REPORT and _IS_MEMBER in igmp)


def _ask(member: VrrpMember) -> None:
    with (
        failure_means_no(),
        netns.entered(member.place.namespace),
        socket.socket(socket.AF_INET, socket.SOCK_RAW, _IGMP) as sender,
    ):
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, member.place.device.encode())
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 1)
        # A switch that snoops passes reports only to the ports on which it has seen a multicast query.
        sender.sendto(_query(_EMPTY_GROUP), socket.MSG_DONTWAIT, (str(_EMPTY_GROUP), 0))
        for peer in member.peers:
            sender.sendto(_query(GROUP), socket.MSG_DONTWAIT, (str(peer), 0))


def _hear(member: VrrpMember, packet: bytes) -> str | None:
    return next((peer for peer in member.peers if packet[12:16] == peer.packed and _is_report(packet)), None)


def with_live_peer(members: Sequence[VrrpMember]) -> list[VrrpMember]:
    """The members whose peer's keepalived answers. One without its device hears nothing."""
    with contextlib.ExitStack() as opened:
        askers = {}
        for member in (member for member in members if member.peers):
            with failure_means_no(), netns.entered(member.place.namespace):
                listener = opened.enter_context(high_socket(socket.AF_PACKET, socket.SOCK_DGRAM))
                listener.bind((member.place.device, ETH_P_IP))
                askers[member] = Asker(
                    listener, functools.partial(_ask, member), functools.partial(_hear, member)
                )
        return list(ask(askers, _ASKING_INTERVAL, _TIMEOUT))
