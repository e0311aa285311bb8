"""ARP probes on a member's router ports, which a standby may send too.

All members share the MACs of those ports, and a frame from one would draw the traffic to its sender. So a
probe has the HA port's MAC.
"""

import contextlib
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple

from l3agent.dataplane.linux import netns, packet_filter
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packet_filter import DROP, IF_EQUAL, KEEP, LOAD_WORD
from l3agent.dataplane.linux.packets import ARP_REPLY, ARP_REQUEST, ETH_P_ARP, arp_frame, waiting_frames
from l3agent.errors import failure_means_no
from l3agent.model.values import IP, Mac, Value
from l3agent.state.network import DeviceName, Vrrp


class Target(Value, frozen=True):
    device: DeviceName
    address: IP

    @property
    def is_outside(self) -> bool:
        return self.device.startswith("qg-")


class Uplink(NamedTuple):
    """The IPv4 addresses that can be asked on a router's `qg-` port."""

    gateway: Target | None
    # The active member answers for it.
    router: Target | None

    @classmethod
    def of(cls, vrrp: Vrrp) -> "Uplink":
        gateways, own = (
            (Target(one.device, one.cidr.ip) for one in addresses if one.cidr.version == 4)
            for addresses in (vrrp.gateways, vrrp.addresses)
        )
        return cls(next(gateways, None), next((one for one in own if one.is_outside), None))


class Probe:
    """Asks on a namespace's ports, and never waits. A device that is missing or down gives no answer."""

    def __init__(self, name: str, vrrp: Vrrp, mac: Mac, close: Callable[[socket.socket], object]) -> None:
        self._name, self._vrrp, self._mac, self._close = name, vrrp, mac.packed, close
        self._sockets: dict[str, socket.socket] = {}

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        for channel in self._sockets.values():
            self._close(channel)

    def _socket(self, device: str) -> socket.socket:
        if device not in self._sockets:
            with netns.entered(self._name):
                channel = self._sockets[device] = high_socket(socket.AF_PACKET, socket.SOCK_RAW)
            to_us = [(LOAD_WORD, 0, 0, 2), (IF_EQUAL, 0, 1, int.from_bytes(self._mac[2:])), KEEP, DROP]
            packet_filter.attach(channel, to_us)
            channel.bind((device, ETH_P_ARP))
        return self._sockets[device]

    def port_mac(self, device: str) -> Mac | None:
        with failure_means_no(), contextlib.suppress(ValueError):
            return Mac(self._socket(device).getsockname()[4].hex(":"))
        return None

    def _sender(self, target: Target) -> bytes:
        """A sender of zeros fills no cache, and routers answer it whatever their subnet.

        But a proxy ignores it, and a VM that is just checking its own address takes it for a conflict.
        """
        is_proxied = self._vrrp.checks_by_arp and target == Uplink.of(self._vrrp).gateway
        return bytes(4) if target.is_outside and not is_proxied else self._vrrp.own_address.packed

    def ask(self, targets: Iterable[tuple[Target, Mac | None]]) -> None:
        """Ask each at its MAC, or else by broadcast."""
        for target, mac in targets:
            frame = arp_frame(ARP_REQUEST, self._mac, self._sender(target), target.address.packed)
            with failure_means_no():
                self._socket(target.device).send(
                    mac.packed + frame[6:] if mac else frame, socket.MSG_DONTWAIT
                )

    def answers(self) -> dict[Target, Mac]:
        """Who has answered since the last call."""
        return {
            Target(device, IP.from_bytes(frame[28:32])): Mac(frame[22:28].hex(":"))
            for device, channel in self._sockets.items()
            for frame in waiting_frames(channel)
            if frame[14:22] == ARP_REPLY and len(frame) >= 42
        }
