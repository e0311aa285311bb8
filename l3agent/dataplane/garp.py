"""Gratuitous ARP and unsolicited neighbour advertisements, sent off the critical path."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import socket
import struct
from collections.abc import Callable, Collection

from l3agent.dataplane.engine import Engine
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.addresses import holds
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packets import (
    ARP_REPLY,
    ARP_REQUEST,
    BROADCAST,
    ETH_P_IPV6,
    arp_frame,
    internet_checksum,
)
from l3agent.errors import failure_means_no
from l3agent.loop import Timer
from l3agent.model.values import IP
from l3agent.state.network import ProxiedAddress

ROUNDS, INTERVAL = 3, 2.0
_ALL_NODES_MAC = b"\x33\x33\0\0\0\x01"
_ALL_NODES = IP("ff02::1").packed
_ROUTER_AND_OVERRIDE = 0xA0000000


def frames(mac: bytes, ip: IP) -> list[bytes]:
    packed = ip.packed
    if ip.version == 4:
        # Some peers learn only from a request, and some only from a reply.
        return [
            arp_frame(ARP_REQUEST, mac, packed, packed, BROADCAST),
            arp_frame(ARP_REPLY, mac, packed, packed, mac),
        ]
    body = struct.pack("!I", _ROUTER_AND_OVERRIDE) + packed + b"\2\1" + mac
    ends, length = packed + _ALL_NODES, len(body) + 4
    checksum = internet_checksum(
        ends + struct.pack("!IIBBH", length, socket.IPPROTO_ICMPV6, 136, 0, 0) + body
    )
    header = struct.pack("!HIHBB", ETH_P_IPV6, 6 << 28, length, socket.IPPROTO_ICMPV6, 255) + ends
    return [_ALL_NODES_MAC + mac + header + struct.pack("!BBH", 136, 0, checksum) + body]


@dataclasses.dataclass
class _Repeat:
    namespace: str
    due: float
    rounds_left: int
    while_holding: IP | None
    is_reminder: bool


# By namespace, the address that it must still hold, and whether they are reminders.
_Round = dict[tuple[str, IP | None, bool], list[ProxiedAddress]]


class Garp:
    """Sends gratuitous ARP for new addresses, and its IPv6 twin. Only `send` and `retain` are for any thread.

    An `owner` is the namespace of the component that has the address. The first round goes out at once. A new
    port is ready long before the L2 agent wires it, so repeats wait for that.
    """

    def __init__(self, engine: Engine, is_wired: Callable[[str], bool]) -> None:
        self._engine, self._is_wired = engine, is_wired
        self._pending: dict[str, dict[ProxiedAddress, _Repeat]] = {}
        self._timers: dict[str, Timer] = {}
        # Closing a packet socket waits for the kernel's readers, which would hold up the next namespace.
        self._closers = concurrent.futures.ThreadPoolExecutor(4, "GARP")

    def send(
        self,
        owner: str,
        namespace: str,
        new: Collection[ProxiedAddress],
        rounds: int = ROUNDS,
        while_holding: IP | None = None,
        is_reminder: bool = False,
    ) -> None:
        """Nothing is sent once the namespace has lost `while_holding`: a standby must be silent.

        A reminder is only for the switches, and has one frame for each address.
        """

        def begin() -> None:
            repeats = {address: _Repeat(namespace, 0, rounds, while_holding, is_reminder) for address in new}
            self._pending.setdefault(owner, {}).update(repeats)
            self._send_due(owner)

        if new:
            self._engine.loop.post(begin)

    def is_busy(self, owner: str) -> bool:
        return owner in self._pending

    def retain(self, owner: str, held: Collection[ProxiedAddress]) -> None:
        """Stop the repeats for the addresses that have left this host."""

        def prune() -> None:
            repeats = self._pending.get(owner, {})
            for address in [address for address in repeats if address not in held]:
                del repeats[address]

        if self.is_busy(owner):
            self._engine.loop.post(prune)

    def forget(self, owner: str) -> None:
        self._pending.pop(owner, None)
        if timer := self._timers.pop(owner, None):
            timer.cancel()

    def _send_due(self, owner: str) -> None:
        loop, repeats = self._engine.loop, self._pending[owner]
        now, is_wired = loop.now(), functools.cache(self._is_wired)
        due: _Round = {}
        for address, repeat in list(repeats.items()):
            if repeat.due > now:
                continue
            if repeat.due and not is_wired(address.device):
                # All that wait are looked at together, however many they are.
                repeat.due, repeat.rounds_left = (now // INTERVAL + 1) * INTERVAL, ROUNDS
                continue
            due.setdefault((repeat.namespace, repeat.while_holding, repeat.is_reminder), []).append(address)
            repeat.due, repeat.rounds_left = now + INTERVAL, repeat.rounds_left - 1
            if not repeat.rounds_left:
                del repeats[address]
        if repeats:
            timer = self._timers.setdefault(owner, Timer(loop, functools.partial(self._send_due, owner)))
            timer.by(min(repeat.due for repeat in repeats.values()))
        else:
            self.forget(owner)
        if due:
            self._engine.in_turn("GARP", "GARP", functools.partial(self._send_round, due))

    def _send_round(self, due: _Round) -> None:
        for (namespace, while_holding, is_reminder), addresses in due.items():
            # The namespace, or a device, may have gone.
            with failure_means_no():
                with netns.entered(namespace):
                    if while_holding and not holds(while_holding):
                        continue
                    sender = high_socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
                for address in addresses:
                    with contextlib.suppress(OSError):
                        sender.bind((address.device, 0))
                        for frame in frames(sender.getsockname()[4], address.ip)[
                            : 1 if is_reminder else None
                        ]:
                            sender.send(frame)
                self._closers.submit(sender.close)

    def close(self) -> None:
        for owner in list(self._pending):
            self.forget(owner)
        self._closers.shutdown()
