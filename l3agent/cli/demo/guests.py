"""The demo's VMs and outside host, and the packets that they send."""

import contextlib
import socket
import time

from l3agent.cli.demo.cloud import DemoPlacement
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.ports.linuxbridge import ensure_bridge

_RETRY_SECONDS = 0.05
_DISCARD_PORT = 9


def boot(place: DemoPlacement) -> None:
    """A guest's namespace is named after its address."""
    netns.create(place.ip)
    cable = f"vm{place.id[:8]}"
    with Netlink(netns.HOST) as host, netns.descriptor(netns.path(place.ip)) as inside:
        peer = {"ifname": "eth0", "net_ns_fd": inside, "address": place.mac}
        host.write.link("add", ifname=cable, kind="veth", peer=peer)
        bridge = ensure_bridge(host, place.network.id)
        links.update(host, links.read_some(host, [cable])[cable], master=bridge.ifindex, state="up")
    with Netlink.open(place.ip) as guest:
        device = links.read_all(guest)["eth0"]
        links.update(guest, device, state="up")
        guest.write.addr("add", index=device.ifindex, address=place.ip, prefixlen=24)
        if place != place.network.at(1):
            guest.write.route("add", dst="0.0.0.0/0", gateway=place.network.at(1).ip)


def _socket(place: DemoPlacement) -> socket.socket:
    with netns.entered(place.ip):
        made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.settimeout(_RETRY_SECONDS)
    return made


def round_trip(source: DemoPlacement, target: DemoPlacement, address: str, patience: float) -> str | None:
    """The source address that `target` sees, if a datagram gets there and its answer gets back."""
    deadline = time.monotonic() + patience
    with _socket(source) as client, _socket(target) as server:
        server.bind(("", 0))
        client.connect((address, server.getsockname()[1]))
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                client.send(b"?")
                peer = server.recvfrom(1)[1]
                server.sendto(b"!", peer)
                client.recv(1)
                return str(peer[0])
    return None


def answers(source: DemoPlacement, address: str, patience: float) -> bool:
    """Whether anything has this address: it would refuse a datagram for a closed port."""
    deadline = time.monotonic() + patience
    with _socket(source) as client:
        client.connect((address, _DISCARD_PORT))
        while time.monotonic() < deadline:
            try:
                client.send(b"?")
                client.recv(1)
            except ConnectionRefusedError:
                return True
            except OSError:
                continue
    return False
