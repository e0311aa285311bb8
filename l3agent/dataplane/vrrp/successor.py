"""Whether the member that took over answers on the router's ports."""

import contextlib
import socket
import struct
import time

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.dataplane.vrrp.adverts import mac_bytes
from l3agent.state.daemons import Vrrp

_ETH_P_ARP, _REPLY = 0x0806, b"\0\2"
_PATIENCE, _ASKING_INTERVAL = 3.0, 0.1

_Target = tuple[str, bytes]


def _probe(mac: bytes, address: bytes) -> bytes:
    """It has no sender address, so it changes no neighbour's cache."""
    header = struct.pack("!HHHBBH", _ETH_P_ARP, 1, 0x0800, 6, 4, 1)
    return b"\xff" * 6 + mac + header + mac + bytes(10) + address


def _answering(name: str, mac: bytes, wanted: set[_Target], others: set[_Target]) -> set[_Target]:
    found: set[_Target] = set()
    deadline = time.monotonic() + _PATIENCE
    with netns.entered(name):
        prober = high_socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ARP))
    with prober:
        while not wanted <= found and time.monotonic() < deadline:
            for device, address in (wanted | others) - found:
                with contextlib.suppress(OSError):
                    prober.sendto(_probe(mac, address), (device, _ETH_P_ARP))
            again = time.monotonic() + _ASKING_INTERVAL
            with contextlib.suppress(TimeoutError):
                while not wanted <= found and (left := again - time.monotonic()) > 0:
                    prober.settimeout(left)
                    frame, (device, *_) = prober.recvfrom(128)
                    if frame[:6] == mac and frame[20:22] == _REPLY:
                        found.add((device, frame[28:32]))
    return found


def silent_ports(name: str, vrrp: Vrrp, own_mac: str) -> list[str]:
    """It asks with the HA port's MAC, since the ports' own would draw the traffic back here.

    Silence may be this host's fault, so a port is named only if the upstream router does answer on it.
    """
    first = {a.device: a.cidr.ip.packed for a in reversed(vrrp.addresses) if a.cidr.version == 4}
    wanted = set(first.items())
    upstream = {(a.device, a.cidr.ip.packed) for a in vrrp.gateways if a.cidr.version == 4}
    found = _answering(name, mac_bytes(own_mac), wanted, upstream)
    return sorted({device for device, _ in wanted - found} & {device for device, _ in upstream & found})
