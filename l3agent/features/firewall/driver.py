"""Reads what rules log, with one NFLOG socket in each namespace that has such rules."""

import dataclasses
import struct
import time

from pyroute2.netlink import NETLINK_NETFILTER

from l3agent.dataplane.driver import Driver, Host
from l3agent.dataplane.event_loop import queued
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink_socket import NetlinkSocket, attribute, attributes, notifications, text
from l3agent.dataplane.namespace_pass import NamespacePass, Steps, awaiting
from l3agent.errors import DataplaneError
from l3agent.features.firewall.log import LOG_GROUP, LoggedPacket, LoggedPackets, LogsPackets
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.namespace import Namespace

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
    netlink: NetlinkSocket
    identity: int | None
    expected: int = 0


class PacketLogDriver(Driver):
    """All but `prepare` runs on the loop."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._readers: dict[NamespaceId, _Reader] = {}
        # For lack of room, in the kernel or the dataplane, and not told yet.
        self._lost = 0

    def prepare(self, work: NamespacePass, wanted: Namespace) -> Steps:
        name, logs = wanted.name, wanted.state(LogsPackets)
        if not work.dry_run and (logs or name in self._readers):
            with work.going_on():
                yield from awaiting(self.loop.call(lambda: self._watch(name) if logs else self.forget(name)))

    def _watch(self, name: NamespaceId) -> None:
        identity = netns.identity(name)
        if name in self._readers and self._readers[name].identity == identity:
            return
        self.forget(name)
        with netns.entered(name) as inside:
            reader = _Reader(NetlinkSocket(inside, NETLINK_NETFILTER), identity)
        try:
            reader.netlink.request(_CONFIG, _HEADER + _SUBSCRIPTION)
        except OSError as error:
            reader.netlink.close()
            raise DataplaneError(
                f"cannot read NFLOG group {LOG_GROUP} ({error.strerror})",
                "load nfnetlink_log, or end its other reader",
            ) from None
        self._readers[name] = reader
        self.loop.add_reader(reader.netlink.receiver.fileno(), lambda: self._read(name, reader))

    def forget(self, name: NamespaceId) -> None:
        if reader := self._readers.pop(name, None):
            self.loop.remove_reader(reader.netlink.receiver.fileno())
            reader.netlink.close()

    def _read(self, name: NamespaceId, reader: _Reader) -> None:
        datagrams = (received[0] for received in queued(reader.netlink.receiver) if received)
        messages = (m for datagram in datagrams for m in notifications(datagram) if m.kind == _PACKET)
        packets = []
        for fields in (attributes(message.payload, len(_HEADER)) for message in messages):
            number = int.from_bytes(fields[_SEQUENCE])
            self._lost += (number - reader.expected) % 2**32
            reader.expected = number + 1
            packets.append(LoggedPacket(text(fields.get(_PREFIX)), fields.get(_PAYLOAD, b""), time.time()))
        is_sent = self.engine.publish(LoggedPackets(name, tuple(packets), self._lost))
        self._lost = 0 if is_sent else self._lost + len(packets)

    def close(self) -> None:
        for name in list(self._readers):
            self.forget(name)
