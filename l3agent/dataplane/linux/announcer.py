"""Gratuitous ARP and unsolicited neighbour advertisements, sent off the critical path."""

import concurrent.futures
import dataclasses
import logging
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.addresses import holds
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.model.values import IP
from l3agent.state.network import ProxiedAddress
from l3agent.threads import WatchedThreads

LOG = logging.getLogger(__name__)

ROUNDS, INTERVAL = 3, 2.0
_BROADCAST, _ALL_NODES_MAC = b"\xff" * 6, b"\x33\x33\0\0\0\x01"
_ALL_NODES = IP("ff02::1").packed
_ROUTER_AND_OVERRIDE = 0xA0000000


def internet_checksum(data: bytes) -> int:
    total: int = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return ~total & 0xFFFF


def frames(mac: bytes, ip: IP) -> list[bytes]:
    packed = ip.packed
    if ip.version == 4:
        # Some peers learn only from a request, and some only from a reply.
        start = _BROADCAST + mac + struct.pack("!HHHBB", 0x0806, 1, 0x0800, 6, 4)
        return [
            start + b"\0\1" + mac + packed + _BROADCAST + packed,
            start + b"\0\2" + mac + packed + mac + packed,
        ]
    body = struct.pack("!I", _ROUTER_AND_OVERRIDE) + packed + b"\2\1" + mac
    ends, length = packed + _ALL_NODES, len(body) + 4
    checksum = internet_checksum(
        ends + struct.pack("!IIBBH", length, socket.IPPROTO_ICMPV6, 136, 0, 0) + body
    )
    header = struct.pack("!HIHBB", 0x86DD, 6 << 28, length, socket.IPPROTO_ICMPV6, 255) + ends
    return [_ALL_NODES_MAC + mac + header + struct.pack("!BBH", 136, 0, checksum) + body]


@dataclasses.dataclass
class _Turn:
    namespace: str
    due: float
    rounds_left: int
    while_holding: IP | None


class Announcer:
    """An `owner` is the namespace of the component on whose behalf an address is announced.

    The first round goes out at once. A new port is ready long before the L2 agent wires it, so repeats wait
    for that.
    """

    def __init__(self, is_wired: Callable[[str], bool], threads: WatchedThreads) -> None:
        self._is_wired = is_wired
        self._pending: dict[str, dict[ProxiedAddress, _Turn]] = {}
        # By owner, no later than its next turn.
        self._due: dict[str, float] = {}
        self._changed = threading.Condition()
        self._closed = False
        # Closing a packet socket waits for the kernel's readers, which would hold up the next namespace.
        self._closers = concurrent.futures.ThreadPoolExecutor(4, "announcer-close")
        self._thread = threads.start("The announcer", self._run)

    def announce(
        self,
        owner: str,
        namespace: str,
        new: Collection[ProxiedAddress],
        rounds: int = ROUNDS,
        while_holding: IP | None = None,
    ) -> None:
        """Nothing is sent once the namespace has lost `while_holding`: a standby must be silent."""
        if new:
            with self._changed:
                turns = {address: _Turn(namespace, 0, rounds, while_holding) for address in new}
                self._pending.setdefault(owner, {}).update(turns)
                self._due[owner] = 0
                self._changed.notify_all()

    def is_busy(self, owner: str) -> bool:
        return owner in self._pending

    def retain(self, owner: str, held: Collection[ProxiedAddress]) -> None:
        """An address that has left this host must not be announced again."""
        with self._changed:
            turns = self._pending.get(owner, {})
            for address in [address for address in turns if address not in held]:
                del turns[address]
            if not turns:
                self._pending.pop(owner, None)

    def flush(self) -> None:
        """Wait until every address has been announced once."""
        with self._changed:
            self._changed.wait_for(lambda: self._next_due() != 0, timeout=30)

    def _next_due(self) -> float | None:
        return min(self._due.values(), default=None)

    def _run(self) -> None:
        while not self._closed:
            with self._changed:
                now = time.monotonic()
                owners = [owner for owner, due in self._due.items() if due <= now]
            for owner in owners:
                with self._changed:
                    self._send_due(owner)
            with self._changed:
                self._changed.notify_all()
                due = self._next_due()
                if due != 0 and not self._closed:
                    # Later rounds are not urgent, and a floor on the wait lets them gather.
                    self._changed.wait(None if due is None else max(due - time.monotonic(), 0.1))

    def _send_due(self, owner: str) -> None:
        now, turns = time.monotonic(), self._pending.get(owner, {})
        due: dict[tuple[str, IP | None], list[ProxiedAddress]] = {}
        for address, turn in list(turns.items()):
            if turn.due > now:
                continue
            if turn.due and not self._is_wired(address.device):
                # All that wait are looked at together, however many they are.
                turn.due, turn.rounds_left = (now // INTERVAL + 1) * INTERVAL, ROUNDS
                continue
            due.setdefault((turn.namespace, turn.while_holding), []).append(address)
            turn.due, turn.rounds_left = now + INTERVAL, turn.rounds_left - 1
            if not turn.rounds_left:
                del turns[address]
        if turns:
            self._due[owner] = min(turn.due for turn in turns.values())
        else:
            self._pending.pop(owner, None)
            del self._due[owner]
        for (namespace, while_holding), addresses in due.items():
            try:
                self._send(namespace, addresses, while_holding)
            except OSError as error:
                LOG.debug("Announcements in %s were not sent: %s", namespace, error)

    def _send(self, namespace: str, addresses: list[ProxiedAddress], while_holding: IP | None) -> None:
        with netns.entered(namespace):
            if while_holding and not holds(while_holding):
                return
            sender = high_socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
        try:
            for address in addresses:
                try:
                    sender.bind((address.device, 0))
                    for frame in frames(sender.getsockname()[4], address.ip):
                        sender.send(frame)
                except OSError as error:
                    LOG.debug("%s was not announced in %s: %s", address, namespace, error)
        finally:
            self._closers.submit(sender.close)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._pending.clear()
            self._changed.notify_all()
        self._thread.join()
        self._closers.shutdown()
