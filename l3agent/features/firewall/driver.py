"""Reads what rules log, with one NFLOG socket in each namespace that has such rules."""

import dataclasses
import socket
import struct
import time

from l3agent.dataplane.driver import ReadingDriver
from l3agent.dataplane.event_loop import queued
from l3agent.dataplane.linux.netlink import NetlinkSocket, attribute, attributes, notifications, text
from l3agent.errors import DataplaneError
from l3agent.features.firewall.log import LOG_GROUP, LoggedPacket, LoggedPackets, LogsPackets
from l3agent.model.components import NamespaceId

_PACKET, _CONFIG = 4 << 8, 4 << 8 | 1
_HEADER = struct.pack("!BBH", 0, 0, LOG_GROUP)
_PAYLOAD, _PREFIX, _SEQUENCE = 9, 10, 12
_SUBSCRIPTION = b"".join(
    (
        # Bind; copy the first 128 bytes; hold a packet back for 0.1 s at most; number the packets.
        attribute(1, b"\1"),
        attribute(2, struct.pack("!IBx", 128, 2)),
        attribute(4, struct.pack("!I", 10)),
        attribute(6, struct.pack("!H", 1)),
    )
)


@dataclasses.dataclass
class _Reader:
    name: NamespaceId
    receiver: socket.socket
    expected: int = 0


class PacketLogDriver(ReadingDriver[LogsPackets, _Reader]):
    state_type = LogsPackets
    # The packets that found no room, in the kernel or the dataplane, and have not been told of yet.
    _lost = 0

    def open(self, name: NamespaceId, netlink: NetlinkSocket, state: LogsPackets) -> _Reader:
        try:
            netlink.request(_CONFIG, _HEADER + _SUBSCRIPTION)
        except OSError as error:
            cause = f"cannot read NFLOG group {LOG_GROUP} ({error.strerror})"
            raise DataplaneError(cause, "load nfnetlink_log, or end its other reader") from None
        return _Reader(name, netlink.receiver)

    def read(self, reader: _Reader) -> None:
        datagrams = (received[0] for received in queued(reader.receiver) if received)
        messages = (m for datagram in datagrams for m in notifications(datagram) if m.kind == _PACKET)
        packets = []
        for fields in (attributes(message.payload, len(_HEADER)) for message in messages):
            number = int.from_bytes(fields[_SEQUENCE])
            self._lost += (number - reader.expected) % 2**32
            reader.expected = number + 1
            packets.append(LoggedPacket(text(fields.get(_PREFIX)), fields.get(_PAYLOAD, b""), time.time()))
        is_sent = self.engine.publish(LoggedPackets(reader.name, tuple(packets), self._lost))
        self._lost = 0 if is_sent else self._lost + len(packets)
