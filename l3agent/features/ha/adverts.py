"""What we send and hear on the HA network: VRRP adverts in keepalived's place, and queries for peers.

A standby sends no adverts. But its keepalived has joined the VRRP multicast group, so its kernel answers an
IGMP query for that group exactly while keepalived runs. That holds for a stock agent's member too.
"""

import contextlib
import functools
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from l3agent.dataplane.linux import addresses, links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packets import ETH_P_IP, Asker, ask, internet_checksum, payload
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.features.ha.feature import VrrpMember, VrrpSettings
from l3agent.features.ha.keepalived_config import password
from l3agent.model.values import IP, Cidr, Mac

GROUP = IP("224.0.0.18")
_GROUP_MAC = Mac("01:00:5e:00:00:12")
_AH, _VRRP, _AH_LENGTH = 51, 112, 24
# Standbys take over after their skew time. The active member answers the other with its announcements.
_RESIGNING, _LOWEST = 0, 1
_IGMP, _QUERY, _OLD_REPORTS, _REPORT = 2, 0x11, (0x12, 0x16), 0x22
# Version 3 reports a leave too, with a record of another type.
_IS_MEMBER = b"\2\0\0\0" + GROUP.packed
_ASKING_INTERVAL, _TIMEOUT = 0.3, 2.0


def _with_checksum(data: bytes, offset: int, pseudo_header: bytes = b"") -> bytes:
    return data[:offset] + internet_checksum(pseudo_header + data).to_bytes(2) + data[offset + 2 :]


def advert(settings: VrrpSettings, source: IP, primary_address: IP, priority: int) -> bytes | None:
    """A VRRP advert with its IP header. None under AH, whose sequence number only keepalived knows."""
    ends, address = source.packed + GROUP.packed, primary_address.packed
    start = bytes([address[3], priority, 1])
    if settings.fast_advert_int:
        body = b"\x31" + start + struct.pack("!HH", round(settings.interval * 100), 0) + address
        body = _with_checksum(body, 6, ends + struct.pack("!HH", _VRRP, len(body)))
    elif (secret := password(settings)) and settings.auth_type == "AH":
        return None
    else:
        body = struct.pack("!BBH4s8s", bool(secret), settings.advert_int, 0, address, secret.encode())
        body = _with_checksum(b"\x21" + start + body, 6)
    header = struct.pack("!BBHIBBH", 0x45, 0xC0, 20 + len(body), 0, 255, _VRRP, 0) + ends
    return _with_checksum(header, 10) + body


class HaPort:
    """A member's port on the HA network. The primary address ends in the VR id."""

    def __init__(self, netlink: Netlink, settings: VrrpSettings, primary_address: IP) -> None:
        self._settings, self._primary_address = settings, primary_address
        ports = {
            link.ifindex: link for name, link in links.read_all(netlink).items() if name.startswith("ha-")
        }
        for found in addresses.read(netlink):
            self._address = Cidr(found.cidr).ip
            if found.ifindex in ports and self._address.version == 4 and self._address != primary_address:
                self.link = ports[found.ifindex]
                break
        else:
            raise DataplaneError("the HA port is missing, or has no address")
        with netlink.entered():
            self._socket = high_socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        self._socket.bind((self.link.name, ETH_P_IP))

    def close(self) -> None:
        self._socket.close()

    def _send(self, priority: int, to: Mac) -> bool:
        if packet := advert(self._settings, self._address, self._primary_address, priority):
            # A port that is down tells nobody, and the peers time out.
            with contextlib.suppress(OSError):
                self._socket.sendto(packet, (self.link.name, ETH_P_IP, 0, 0, to.packed))
        return packet is not None

    def resign(self, to: Mac | None = None) -> float:
        """Have one standby take over, or any. Returns how many seconds that takes at most."""
        return self._settings.interval * (1 if self._send(_RESIGNING, to or _GROUP_MAC) else 4)

    def prompt_announcements(self) -> None:
        """Have the new active member send GARP, as our last packets may have misled the switches."""
        self._send(_LOWEST, _GROUP_MAC)

    def _heard(self, seconds: float) -> Iterator[bytes]:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(OSError):
            while (left := deadline - time.monotonic()) > 0:
                self._socket.settimeout(left)
                yield self._socket.recv(2048)

    def forget_heard(self) -> None:
        self._socket.setblocking(False)
        with contextlib.suppress(OSError):
            while True:
                self._socket.recv(1)

    def active_peer(self, seconds: float) -> IP | None:
        """The first other member that advertises itself."""
        for packet in self._heard(seconds):
            if len(packet) > 20 and packet[9] in (_VRRP, _AH) and packet[12:16] != self._address.packed:
                vrrp = payload(packet)[_AH_LENGTH if packet[9] == _AH else 0 :]
                if len(vrrp) > 2 and vrrp[1] == self._primary_address.packed[3] and vrrp[2] > _LOWEST:
                    return IP(socket.inet_ntoa(packet[12:16]))
        return None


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
