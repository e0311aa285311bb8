"""The switch's tunnels, and pings to their far ends."""

import contextlib
import errno
import socket
from collections.abc import Iterable
from typing import NamedTuple

from l3agent.dataplane.linux.packets import ask, ping_asker
from l3agent.dataplane.ports.queries import Interface, Records
from l3agent.errors import failure_means_no
from l3agent.model.values import IP

SMALL = 64
# By network type: the tunnel's own headers and the inner Ethernet header.
HEADERS = {"vxlan": 30, "geneve": 30, "gre": 22}
PING_SECONDS = 0.6
_TRIES = 4


def _datagrams(address: IP) -> socket.socket:
    return socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM)


def is_own(address: IP) -> bool:
    """Whether the kernel would reach the address from itself. Nothing is sent."""
    with failure_means_no(), _datagrams(address) as channel:
        channel.connect((str(address), 9))
        return IP(channel.getsockname()[0]) == address
    return False


class Tunnel(NamedTuple):
    interface: Interface
    kind: str
    local: IP
    remote: IP

    def outer_size(self, mtu: int) -> int:
        return min(mtu + HEADERS[self.kind] + (20 if self.remote.version == 4 else 40), 65535)

    def arrival(self, segment: str) -> str:
        """The fields of a frame that comes out of it."""
        prefix = "tun" if self.remote.version == 4 else "tun_ipv6"
        ends = f"{prefix}_src={self.remote},{prefix}_dst={self.local}"
        return f"in_port={self.interface.ofport},tun_id={segment},{ends}"


def read(records: Records, kind: str) -> dict[IP, Tunnel]:
    """The tunnels of one network type, by their far end."""
    found = {}
    for port_type in ("gre", "ip6gre") if kind == "gre" else (kind,):
        for interface in records.interfaces(["type", "==", port_type]):
            # `flow` is no address.
            with contextlib.suppress(ValueError):
                remote = IP(interface.options.get("remote_ip", ""))
                local = IP(interface.options.get("local_ip", "0.0.0.0" if remote.version == 4 else "::"))
                found[remote] = Tunnel(interface, kind, local, remote)
    return found


class Echoes(NamedTuple):
    """Each is a far end and a size."""

    answered: set[tuple[IP, int]]
    # This host's own device is too small for these.
    too_big: set[tuple[IP, int]]


def ping(tunnels: Iterable[Tunnel], size: int, awaited: IP | None = None) -> Echoes:
    """Ping each far end, small and at `size`. It ends early once all have answered, or the `awaited` has."""
    askers, too_big = {}, set()
    with contextlib.ExitStack() as opened:
        for tunnel in tunnels:
            for key in {(tunnel.remote, SMALL), (tunnel.remote, size)}:
                with failure_means_no():
                    asker = ping_asker(opened, tunnel.local, *key)
                    # Or each socket would get a copy of every answer.
                    asker.channel.connect((str(tunnel.remote), 0))
                    try:
                        asker.send()
                    except OSError as error:
                        if error.errno == errno.EMSGSIZE:
                            too_big.add(key)
                    askers[key] = asker
        spacing, needed = PING_SECONDS / _TRIES, (key for key in askers if awaited in (None, key[0]))
        return Echoes(set(ask(askers, spacing, PING_SECONDS - spacing / 2, needed)), too_big)
