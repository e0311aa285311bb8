"""The demo: it removes and restores each component of a router, and shows what depends on it."""

import contextlib
import functools
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from l3agent import loading
from l3agent.agent import offline
from l3agent.cli import output
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux_dataplane import LinuxDataplane, our_namespaces
from l3agent.dataplane.ports.driver import ensure_bridge
from l3agent.errors import DataplaneError
from l3agent.features import registry
from l3agent.model.component_protocol import RPC_NAMESPACE
from l3agent.model.components import QUERIED_TYPES, ComponentType
from l3agent.model.host import HostSettings
from l3agent.rpc.transport import Method

HOST = "demo"
ROUTER_ID = "d0d0d0d0-0000-4000-8000-000000000001"
_RETRY_SECONDS = 0.05
_DISCARD_PORT = 9
_BOTH, _CENTRALIZED, _DISTRIBUTED = (
    frozenset(QUERIED_TYPES),
    frozenset([ComponentType.CENTRALIZED]),
    frozenset([ComponentType.DISTRIBUTED]),
)
_ACTS = [
    ("Build both components", _BOTH),
    ("Remove the centralized component", _DISTRIBUTED),
    ("Restore it", _BOTH),
    ("Remove the distributed component", _CENTRALIZED),
    ("Restore it", _BOTH),
]
# Seconds to wait for an answer that should come, and for one that should not.
_TIMEOUT = {True: 3.0, False: 0.2}
_SILENCE = "no answer"


class DemoNetwork(NamedTuple):
    prefix: str

    @property
    def id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.prefix))

    def at(self, number: int) -> "DemoPlacement":
        return DemoPlacement(self, f"{self.prefix}.{number}")


class DemoPlacement(NamedTuple):
    network: DemoNetwork
    ip: str

    @property
    def id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.ip))

    @property
    def mac(self) -> str:
        return "fa:16:" + bytes(map(int, self.ip.split("."))).hex(":")

    def port(self) -> dict[str, Any]:
        network = self.network
        return {
            "id": self.id,
            "network_id": network.id,
            "mac_address": self.mac,
            "fixed_ips": [{"ip_address": self.ip, "subnet_id": network.id}],
            "subnets": [{"id": network.id, "cidr": f"{network.prefix}.0/24", "gateway_ip": network.at(1).ip}],
        }


RED, BLUE, EXTERNAL = DemoNetwork("10.0.1"), DemoNetwork("10.0.2"), DemoNetwork("203.0.113")
VM_A, VM_B, OUTSIDE = RED.at(10), BLUE.at(20), EXTERNAL.at(1)
GATEWAY, FLOATING = EXTERNAL.at(2), EXTERNAL.at(100)


ROUTER: dict[str, Any] = {
    "id": ROUTER_ID,
    "distributed": True,
    "gw_port": GATEWAY.port(),
    "_interfaces": [network.at(1).port() for network in (RED, BLUE)],
    "_snat_router_interfaces": [network.at(2).port() for network in (RED, BLUE)],
    "_floatingip_agent_interfaces": [EXTERNAL.at(3).port()],
    "_floatingips": [
        {"id": FLOATING.id, "floating_ip_address": FLOATING.ip, "fixed_ip_address": VM_A.ip, "host": HOST}
    ],
    "_neighbours": {vm.network.id: [{"ip_address": vm.ip, "mac_address": vm.mac}] for vm in (VM_A, VM_B)},
}


class DemoServer(NamedTuple):
    """A transport that speaks the per-component protocol."""

    sides: frozenset[ComponentType]
    router: dict[str, Any] = ROUTER

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        if method.name == "get_service_plugin_list":
            return [RPC_NAMESPACE]
        return [self.router for side in self.sides if method.name == f"sync_{side}_routers"]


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


def round_trip(source: DemoPlacement, target: DemoPlacement, address: str, timeout: float) -> str | None:
    """The source address that `target` sees, if a datagram gets there and its answer gets back."""
    deadline = time.monotonic() + timeout
    with _socket(source) as client, _socket(target) as server:
        server.bind(("", 0))
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                client.connect((address, server.getsockname()[1]))
                client.send(b"?")
                peer = server.recvfrom(1)[1]
                server.sendto(b"!", peer)
                client.recv(1)
                return str(peer[0])
    return None


def answers(source: DemoPlacement, address: str, timeout: float) -> bool:
    """Whether anything has this address: it would refuse a datagram for a closed port."""
    deadline = time.monotonic() + timeout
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


class _Probe(NamedTuple):
    name: str
    needs: frozenset[ComponentType]
    send: Callable[[float], str]
    working: str


def _seen(source: DemoPlacement, target: DemoPlacement, address: str, timeout: float) -> str:
    peer = round_trip(source, target, address, timeout)
    return f"arrives from {peer}" if peer else _SILENCE


def _gateway(timeout: float) -> str:
    return "answers" if answers(OUTSIDE, GATEWAY.ip, timeout) else _SILENCE


def _traffic(
    name: str,
    needs: frozenset[ComponentType],
    ends: tuple[DemoPlacement, DemoPlacement],
    to: DemoPlacement,
    seen: DemoPlacement,
) -> _Probe:
    return _Probe(name, needs, functools.partial(_seen, *ends, to.ip), f"arrives from {seen.ip}")


_PROBES = [
    _traffic("east-west    A to B", _DISTRIBUTED, (VM_A, VM_B), VM_B, VM_A),
    _traffic("floating IP  A to outside", _DISTRIBUTED, (VM_A, OUTSIDE), OUTSIDE, FLOATING),
    _traffic("floating IP  outside to A", _DISTRIBUTED, (OUTSIDE, VM_A), FLOATING, OUTSIDE),
    _traffic("SNAT         B to outside", _BOTH, (VM_B, OUTSIDE), OUTSIDE, GATEWAY),
    _Probe("gateway      outside to router", _CENTRALIZED, _gateway, "answers"),
]


def converge(engine: LinuxDataplane, host: HostSettings, server: DemoServer) -> None:
    report = offline.converge(
        server,
        [{"id": ROUTER_ID}],
        host,
        engine.host.runtime.settings.conf,
        engine,
        prune=True,
        dry_run=False,
        wiring_timeout=_TIMEOUT[True],
    )
    if report.failed:
        raise DataplaneError([*report.errors, *(e for outcome in report.outcomes for e in outcome.errors)][0])


def _program(engine: LinuxDataplane, title: str, sides: frozenset[ComponentType]) -> None:
    began = time.monotonic()
    converge(engine, HostSettings(HOST, "dvr_snat"), DemoServer(sides))
    kinds = " ".join(name.partition("-")[0] + "-" for name in our_namespaces())
    print(f"\n{title} ({(time.monotonic() - began) * 1000:.0f} ms; namespaces: {kinds})")


def _check(probe: _Probe, sides: frozenset[ComponentType]) -> bool:
    should_work = probe.needs <= sides
    expected, seen = probe.working if should_work else _SILENCE, probe.send(_TIMEOUT[should_work])
    verdict = (
        output.paint("ok", "green")
        if seen == expected
        else output.paint(f"WRONG: expected {expected}", "red")
    )
    print(f"  {probe.name:<33}{seen:<29}{verdict}", flush=True)
    return seen == expected


def tell() -> int:
    """Run the demo, in the sandbox. Returns 1 if a probe is wrong."""
    print(
        f"A DVR router joins VM A ({VM_A.ip}, floating IP {FLOATING.ip}), VM B ({VM_B.ip})\n"
        f"and an outside host ({OUTSIDE.ip}). Its gateway is {GATEWAY.ip}."
    )
    results = []
    conf = loading.defaults(state_path=f"{netns.DIRECTORY}/state", interface_driver="linuxbridge")
    with contextlib.closing(LinuxDataplane(DataplaneSettings(conf), registry.driver_types())) as engine:
        engine.check()
        for place in (VM_A, VM_B, OUTSIDE):
            boot(place)
        for title, sides in _ACTS:
            _program(engine, title, sides)
            results += [_check(probe, sides) for probe in _PROBES]
    print(f"\n{sum(results)} of {len(results)} probes were as expected.")
    return int(not all(results))
