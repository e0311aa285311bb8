"""Reads what rules log, with one NFLOG socket in each namespace that has such rules."""

import dataclasses
import struct
import threading
import time

from pyroute2.netlink import NETLINK_NETFILTER

from l3agent.dataplane.events.watcher import EventWatcher, queued
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink_socket import NetlinkSocket, attribute, attributes, notifications, text
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.dataplane import LoggedPacket, LoggedPackets
from l3agent.state.feature_table import LOG_GROUP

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
_MOST_WAITING = 10_000


@dataclasses.dataclass
class _Reader:
    netlink: NetlinkSocket
    identity: int | None
    expected: int = 0


class PacketLogs:
    def __init__(self, watcher: EventWatcher) -> None:
        self._watcher = watcher
        self._readers: dict[NamespaceId, _Reader] = {}
        self._news = threading.Condition()
        self._waiting: list[LoggedPacket] = []
        self._lost, self._closed = 0, False

    def watch(self, name: NamespaceId) -> None:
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
        with self._watcher.lock:
            self._readers[name] = reader
            self._watcher.add_reader(reader.netlink.receiver.fileno(), lambda: self._read(name, reader))

    def forget(self, name: NamespaceId) -> None:
        if name in self._readers:
            with self._watcher.lock:
                netlink = self._readers.pop(name).netlink
                self._watcher.remove_reader(netlink.receiver.fileno())
                netlink.close()

    def _read(self, name: NamespaceId, reader: _Reader) -> None:
        datagrams = (received[0] for received in queued(reader.netlink.receiver) if received)
        messages = [m for datagram in datagrams for m in notifications(datagram) if m.kind == _PACKET]
        with self._news:
            for fields in (attributes(message.payload, len(_HEADER)) for message in messages):
                number = int.from_bytes(fields[_SEQUENCE])
                self._lost += (number - reader.expected) % 2**32
                reader.expected = number + 1
                if len(self._waiting) < _MOST_WAITING:
                    self._waiting.append(
                        LoggedPacket(name, text(fields.get(_PREFIX)), fields.get(_PAYLOAD, b""), time.time())
                    )
                else:
                    self._lost += 1
            self._news.notify_all()

    def take(self, timeout: float) -> LoggedPackets:
        with self._news:
            self._news.wait_for(lambda: self._waiting or self._closed, timeout)
            taken = LoggedPackets(tuple(self._waiting), self._lost)
            self._waiting, self._lost = [], 0
            return taken

    def close(self) -> None:
        for name in list(self._readers):
            self.forget(name)
        with self._news:
            self._closed = True
            self._news.notify_all()
