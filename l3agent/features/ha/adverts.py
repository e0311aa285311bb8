"""A member's port on the HA network: the VRRP adverts that we hear, and send in keepalived's place.

The port also carries ARP between members, and their agents' notes to each other.
"""

import contextlib
import hmac
import select
import socket
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from l3agent.dataplane.linux import addresses, links, packet_filter
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packet_filter import DROP, IF_EQUAL, KEEP, LOAD_BYTE, LOAD_HALF
from l3agent.dataplane.linux.packets import (
    ARP_REQUEST,
    BROADCAST,
    ETH_P_ARP,
    ETH_P_IP,
    arp_frame,
    internet_checksum,
    waiting_frames,
)
from l3agent.errors import DataplaneError
from l3agent.features.ha.feature import VrrpSettings
from l3agent.features.ha.keepalived_config import password
from l3agent.model.values import IP, Cidr, Mac
from l3agent.state.handover import Peer

GROUP = IP("224.0.0.18")
# On this priority, standbys take over after their skew time. An active member objects with an advert.
RESIGNING = 0
# On this one, standbys begin their long wait again. An active member announces its addresses.
LOWEST = 1
HIGHEST = 254
_GROUP_MAC = Mac("01:00:5e:00:00:12")
_AH, _VRRP, _AH_LENGTH, _ETH_P_ALL = 51, 112, 24, 3
# Notes have the EtherType for local use. Their format's version follows these letters, and then the VR id.
_ETH_P_NOTE, _NOTE_FORMAT = 0x88B5, b"l3a\1"


class Advert(NamedTuple):
    sender: Peer
    priority: int


class Answer(NamedTuple):
    """An ARP reply."""

    address: IP


class Note(NamedTuple):
    sender: Mac
    text: bytes


def _with_checksum(data: bytes, offset: int, pseudo_header: bytes = b"") -> bytes:
    return data[:offset] + internet_checksum(pseudo_header + data).to_bytes(2) + data[offset + 2 :]


def is_signed(settings: VrrpSettings) -> bool:
    return not settings.fast_advert_int and bool(password(settings)) and settings.auth_type == "AH"


def skew_time(settings: VrrpSettings, priority: int) -> float:
    """Seconds from a resignation until a standby with this priority takes over."""
    return (256 - priority) / 256 * (settings.interval if settings.fast_advert_int else 1)


def advert(settings: VrrpSettings, source: IP, primary_address: IP, priority: int, serial: int = 0) -> bytes:
    """A VRRP advert with its IP header. Under AH, `serial` must be above the last that the group has had."""
    ends, address, secret = source.packed + GROUP.packed, primary_address.packed, password(settings).encode()
    start, signed = bytes([address[3], priority, 1]), is_signed(settings)
    if settings.fast_advert_int:
        body = b"\x31" + start + struct.pack("!HH", round(settings.interval * 100), 0) + address
        body = _with_checksum(body, 6, ends + struct.pack("!HH", _VRRP, len(body)))
    else:
        kind, plain_text = (2, b"") if signed else (bool(secret), secret)
        body = struct.pack("!BBH4s8s", kind, settings.advert_int, 0, address, plain_text)
        body = _with_checksum(b"\x21" + start + body, 6)
    length = 20 + _AH_LENGTH * signed + len(body)
    header = struct.pack("!HIBBH", length, 0, 255, _AH if signed else _VRRP, 0) + ends
    if signed:
        ah = struct.pack("!BBH4sI", _VRRP, 4, 0, source.packed, serial)
        body = ah + hmac.digest(secret, b"\x45\0" + header + ah + bytes(12) + body, "md5")[:12] + body
    return _with_checksum(b"\x45\xc0" + header, 10) + body


def _only_for(vr_id: int, signed: bool) -> list[packet_filter.Step]:
    """A filter that keeps the group's adverts and notes, and ARP replies."""
    return [
        (LOAD_HALF, 0, 0, 12),
        (IF_EQUAL, 0, 2, ETH_P_ARP),
        (LOAD_HALF, 0, 0, 20),
        (IF_EQUAL, 8, 9, 2),
        (IF_EQUAL, 0, 2, _ETH_P_NOTE),
        (LOAD_BYTE, 0, 0, 14 + len(_NOTE_FORMAT)),
        (IF_EQUAL, 5, 6, vr_id),
        (IF_EQUAL, 0, 5, ETH_P_IP),
        (LOAD_BYTE, 0, 0, 23),
        (IF_EQUAL, 0, 3, _AH if signed else _VRRP),
        (LOAD_BYTE, 0, 0, 35 + _AH_LENGTH * signed),
        (IF_EQUAL, 0, 1, vr_id),
        KEEP,
        DROP,
    ]


class HaPort:
    """A member's port on the HA network. Make it inside the namespace.

    The primary address ends in the VR id. What is sent on a port that is down reaches nobody.
    """

    def __init__(self, settings: VrrpSettings, device: str, address: IP, primary_address: IP) -> None:
        self._settings, self.address, self._primary_address = settings, address, primary_address
        self._signed, self._note_header = is_signed(settings), _NOTE_FORMAT + primary_address.packed[3:]
        self._valid = _essence(advert(settings, address, primary_address, 0), self._signed)
        # Under AH: the highest serial that has been heard or sent.
        self._serial: int | None = None
        with contextlib.ExitStack() as on_failure:
            self._local = on_failure.enter_context(
                high_socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
            )
            self._socket = on_failure.enter_context(high_socket(socket.AF_PACKET, socket.SOCK_RAW))
            packet_filter.attach(self._socket, _only_for(primary_address.packed[3], self._signed))
            self._socket.bind((device, _ETH_P_ALL))
            on_failure.pop_all()
        self.mac = Mac(self._socket.getsockname()[4].hex(":"))

    @classmethod
    def find(cls, netlink: Netlink, settings: VrrpSettings, primary_address: IP) -> Self:
        """The port as the kernel has it."""
        ports = {one.ifindex: name for name, one in links.read_all(netlink).items() if name.startswith("ha-")}
        for found in addresses.read(netlink):
            address = Cidr(found.cidr).ip
            if found.ifindex in ports and address.version == 4 and address != primary_address:
                with netlink.entered():
                    return cls(settings, ports[found.ifindex], address, primary_address)
        raise DataplaneError("the HA port is missing, or has no address")

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        """This waits for the kernel, for some milliseconds."""
        self._local.close()
        self._socket.close()

    def _send(self, to: bytes, protocol: int, packet: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(to + self.mac.packed + protocol.to_bytes(2) + packet, socket.MSG_DONTWAIT)

    def _advert(self, priority: int) -> bytes:
        if self._serial is not None:
            self._serial = (self._serial + 1) % 2**32
        return advert(self._settings, self.address, self._primary_address, priority, self._serial or 0)

    def advertise(self, priority: int, to: Mac | None = None) -> None:
        """Send an advert to one member, or to all others. Under AH it counts only after one was heard."""
        self._send((to or _GROUP_MAC).packed, ETH_P_IP, self._advert(priority))

    def advertise_to_all(self, priority: int) -> None:
        """Send an advert that this member's own keepalived hears too."""
        with contextlib.suppress(OSError):
            self._local.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, self.address.packed)
            self._local.sendto(self._advert(priority), socket.MSG_DONTWAIT, (str(GROUP), 0))

    def ask(self, peer: Peer) -> None:
        """Ask a member for an ARP reply. It is unicast, or `arp_responder` would answer for a dead one."""
        frame = arp_frame(ARP_REQUEST, self.mac.packed, bytes(4), peer.address.packed)
        self._send(peer.mac.packed, ETH_P_ARP, frame[14:])

    def send_note(self, text: bytes, to: Mac | None = None) -> None:
        self._send(to.packed if to else BROADCAST, _ETH_P_NOTE, self._note_header + text)

    def read(self) -> Iterator[Advert | Answer | Note]:
        """What has come since the last call. That includes this member's own adverts."""
        for frame in waiting_frames(self._socket):
            protocol, sender, packet = int.from_bytes(frame[12:14]), Mac(frame[6:12].hex(":")), frame[14:]
            if protocol == ETH_P_ARP and len(packet) >= 28:
                yield Answer(IP.from_bytes(packet[14:18]))
            elif protocol == _ETH_P_NOTE and packet.startswith(self._note_header):
                yield Note(sender, packet[len(self._note_header) :].rstrip(b"\0"))
            elif protocol == ETH_P_IP and _essence(packet, self._signed) == self._valid:
                if self._signed:
                    self._serial = max(self._serial or 0, int.from_bytes(packet[28:32]))
                priority = packet[22 + _AH_LENGTH * self._signed]
                yield Advert(Peer(IP.from_bytes(packet[12:16]), sender), priority)

    def adverts(self, seconds: float) -> Iterator[Advert]:
        """Wait for adverts, and yield each at once."""
        deadline, poller = time.monotonic() + seconds, select.poll()
        poller.register(self._socket, select.POLLIN)
        while poller.poll(max(deadline - time.monotonic(), 0) * 1000):
            yield from (heard for heard in self.read() if isinstance(heard, Advert))
            if time.monotonic() > deadline:
                return

    def is_rival(self, heard: Advert) -> bool:
        """Whether it comes from another member that is active."""
        return heard.sender.address != self.address and heard.priority > LOWEST

    def active_peer(self, seconds: float) -> Peer | None:
        """The first other member that advertises itself from now on."""
        list(self.read())
        return next((heard.sender for heard in self.adverts(seconds) if self.is_rival(heard)), None)


def _essence(packet: bytes, signed: bool) -> tuple[bytes, ...]:
    """What all valid adverts of a group share: length, TTL, destination, version, address and password."""
    body = packet[20 + _AH_LENGTH * signed : int.from_bytes(packet[2:4])]
    return packet[:1], packet[8:10], packet[16:20], body[:2], body[3:5], body[8:]
