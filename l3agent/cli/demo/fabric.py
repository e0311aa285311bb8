"""The demo of a routed fabric: a floating IP follows its VM between two racks, by real BGP."""

import concurrent.futures
import contextlib
import ctypes
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from l3agent import loading
from l3agent.cli import output
from l3agent.cli.demo import story
from l3agent.cli.demo.story import EXTERNAL, FLOATING, RED, VM_A, DemoNetwork, DemoServer
from l3agent.config.settings import DataplaneSettings, host_settings
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.linux import links, netns, routes
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux_dataplane import LinuxDataplane
from l3agent.dataplane.ports.driver import bridge_name, ensure_bridge
from l3agent.errors import L3AgentError
from l3agent.features import registry
from l3agent.features.announcements import host_routes
from l3agent.model.components import ComponentType

T = TypeVar("T")
CLIENT = DemoNetwork("198.51.100").at(7)
_NEW_FS_MOUNTS_AND_NET, _ALL_PRIVATE, _PROXY = 0x200 | 0x20000 | 0x40000000, 0x4000 | 0x40000, 0x08
_EXTERNAL_BRIDGE, _VM_CABLE = bridge_name(EXTERNAL.id), "vm"
_BGP_TIMEOUT, _PACKET_TIMEOUT = 30.0, 5.0
_libc = ctypes.CDLL(None, use_errno=True)


def _host_config(n: int) -> str:
    ours = f"import where krt_source = {host_routes.PROTOCOL}; export where source = RTS_BGP;"
    return f"""router id 10.255.{n}.1; protocol device {{}}
protocol kernel {{ learn; ipv4 {{ {ours} }}; }}
protocol bgp {{
    local as 6500{n}; neighbor 10.255.{n}.0 as 65000;
    connect delay time 1; connect retry time 1; error wait time 1, 2;
    ipv4 {{ import where net = 0.0.0.0/0; export all; next hop self; }};
}}
"""


def _fabric_config(racks: int) -> str:
    sessions = (
        f"protocol bgp {{ local as 65000; neighbor 10.255.{n}.1 as 6500{n}; passive;"
        " ipv4 { import all; export where source = RTS_STATIC; }; }\n"
        for n in range(1, racks + 1)
    )
    return (
        "router id 10.255.0.0; protocol device {} protocol static { ipv4; route 0.0.0.0/0 blackhole; }\n"
        f"protocol kernel {{ ipv4 {{ export filter {{ krt_prefsrc = {CLIENT.ip}; accept; }}; }}; }}\n"
        + "".join(sessions)
    )


def _start_bird(program: str, config: str) -> None:
    """It runs in this thread's namespaces, and ends with the sandbox."""
    path = Path(netns.DIRECTORY, "bird.conf")
    path.write_text(config)
    done = subprocess.run(
        [program, "-c", path, "-s", path.with_suffix(".ctl")], capture_output=True, text=True
    )
    if done.returncode:
        raise L3AgentError(f"BIRD does not start: {done.stderr.strip()}", "install BIRD 2 or later")


def _set_up(netlink: Netlink, device: str, address: str, length: int) -> None:
    link = links.read_some(netlink, [device])[device]
    links.update(netlink, link, state="up")
    netlink.write.addr("add", index=link.ifindex, address=address, prefixlen=length)


class Rack:
    """A rack with one compute host, which is a thread with network and mount namespaces of its own."""

    def __init__(self, number: int, bird: str) -> None:
        self.number, self.name = number, f"rack{number}"
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        with netns.descriptor(netns.path(CLIENT.ip)) as fabric:
            self.run(lambda: self._build(fabric, bird))
        with Netlink.open(CLIENT.ip) as switch:
            _set_up(switch, self.name, f"10.255.{number}.0", 31)

    def run(self, function: Callable[[], T]) -> T:
        return self._thread.submit(function).result()

    def _build(self, fabric: int, bird: str) -> None:
        with netns.descriptor(netns.path(VM_A.ip)) as vm:
            self._vm = os.dup(vm)
        directory = netns.DIRECTORY.encode()
        if (
            _libc.unshare(_NEW_FS_MOUNTS_AND_NET)
            or _libc.mount(None, b"/", None, ctypes.c_ulong(_ALL_PRIVATE), None)
            or _libc.mount(b"rack", directory, b"tmpfs", ctypes.c_ulong(0), None)
        ):
            raise L3AgentError(f"cannot make a host: {os.strerror(ctypes.get_errno())}")
        with Netlink(netns.HOST) as host:
            host.write.link(
                "add", ifname="uplink", kind="veth", peer={"ifname": self.name, "net_ns_fd": fabric}
            )
            _set_up(host, "uplink", f"10.255.{self.number}.1", 31)
            # The external bridge has no uplink. The host answers there for the gateway, and routes.
            bridge = ensure_bridge(host, EXTERNAL.id)
            links.update(host, bridge, address=EXTERNAL.at(1).mac)
            # A Linux bridge loses its carrier while no port is up, and its proxy entries with that.
            host.write.link("add", ifname="idle", kind="veth", peer={"ifname": "idle-end"})
            for name, link in links.read_some(host, ["idle-end", "idle"]).items():
                links.update(host, link, state="up", master=bridge.ifindex if name == "idle" else 0)
            host.write.neigh("add", family=2, ifindex=bridge.ifindex, dst=EXTERNAL.at(1).ip, flags=_PROXY)
            settings = {
                "ip_forward": 1,
                f"neigh/{bridge.name}/proxy_delay": 0,
                f"conf/{bridge.name}/rp_filter": 0,
                "conf/all/rp_filter": 0,
            }
            for change in host.sysctls.plan((f"net/ipv4/{key}", value) for key, value in settings.items()):
                change.run()
        _start_bird(bird, _host_config(self.number))
        conf = loading.defaults(
            state_path=f"{netns.DIRECTORY}/state",
            interface_driver="linuxbridge",
            host=self.name,
            agent_mode="dvr",
            enable_metadata_proxy=False,
            announced_networks=[f"{EXTERNAL.id}:{_EXTERNAL_BRIDGE}"],
        )
        self._settings = host_settings(conf)
        self._engine = LinuxDataplane(DataplaneSettings(conf), registry.driver_types())

    def has_default_route(self) -> bool:
        with self.run(lambda: Netlink(netns.HOST)) as host:
            return any(route.destination == "0.0.0.0/0" for route in routes.read(host))

    def plug_vm(self) -> None:
        def plug() -> None:
            with Netlink(netns.HOST) as host:
                peer = {"ifname": "eth0", "net_ns_fd": self._vm, "address": VM_A.mac}
                host.write.link("add", ifname=_VM_CABLE, kind="veth", peer=peer)
                cable = links.read_some(host, [_VM_CABLE])[_VM_CABLE]
                links.update(host, cable, master=ensure_bridge(host, RED.id).ifindex, state="up")

        with Netlink.open(VM_A.ip) as guest:
            links.delete(guest, list(links.read_some(guest, ["eth0"]).values()))
            self.run(plug)
            _set_up(guest, "eth0", VM_A.ip, 24)
            guest.write.route("add", dst="0.0.0.0/0", gateway=RED.at(1).ip)

    def serve(self, vms_host: str) -> list[str]:
        """Tell the agent where the VM is. Returns the routes that it then has for BGP."""
        router = story.ROUTER | {
            "_floatingip_agent_interfaces": [EXTERNAL.at(2 + self.number).port()],
            "_floatingips": [ip | {"host": vms_host} for ip in story.ROUTER["_floatingips"]],
        }
        server = DemoServer(frozenset([ComponentType.DISTRIBUTED]), router)
        self.run(lambda: story.converge(self._engine, self._settings, server))
        return [f"{r.destination} via {via}" for r in self.run(host_routes.read_all) for _, via in r.hops]

    def close(self) -> None:
        self.run(self._engine.close)
        self._thread.shutdown()


def _fabrics_way() -> str:
    with Netlink.open(CLIENT.ip) as fabric:
        names = links.read_all(fabric).names()
        found = (route for route in routes.read(fabric) if route.destination == f"{FLOATING.ip}/32")
        return " and ".join(names[index] for route in found for index, _ in route.hops) or "nowhere"


def _move(racks: list[Rack], target: Rack) -> bool:
    print(f"\nThe VM is in {target.name}")
    began = time.monotonic()
    target.plug_vm()
    announced = {
        rack.name: rack.serve(target.name) for rack in sorted(racks, key=lambda rack: rack is target)
    }
    seen = story.round_trip(CLIENT, VM_A, FLOATING.ip, _PACKET_TIMEOUT)
    took, way = time.monotonic() - began, _fabrics_way()
    for name, found in sorted(announced.items()):
        print(f"  {name} announces     {', '.join(found) or 'nothing'}")
    print(f"  the fabric routes   {FLOATING.ip} to {way}")
    is_right = seen is not None and way == target.name
    answer = f"answers after {took * 1000:.0f} ms" if seen else "does not answer"
    verdict = output.paint("ok", "green") if is_right else output.paint("WRONG", "red")
    print(f"  the floating IP     {answer}   {verdict}", flush=True)
    return is_right


def tell() -> int:
    """Run the demo, in the sandbox. Returns 1 if the address does not follow."""
    bird = shutil.which("bird", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    if bird is None:
        raise L3AgentError("BIRD is not installed", "install the package bird2")
    print(
        f"Two racks share no layer 2. Each host runs l3agent, and BIRD speaks BGP with the fabric.\n"
        f"A client there ({CLIENT.ip}) talks to a VM ({VM_A.ip}) through its floating IP {FLOATING.ip}."
    )
    for place in (CLIENT, VM_A):
        netns.create(place.ip)
    with contextlib.ExitStack() as stack:
        racks = [stack.enter_context(contextlib.closing(Rack(number, bird))) for number in (1, 2)]
        with netns.entered(CLIENT.ip) as inside, Netlink(inside) as fabric:
            _set_up(fabric, "lo", CLIENT.ip, 32)
            _start_bird(bird, _fabric_config(len(racks)))
        if not programs.until(lambda: all(rack.has_default_route() for rack in racks), _BGP_TIMEOUT):
            raise L3AgentError("the BGP sessions did not come up")
        results = [_move(racks, target) for target in (*racks, racks[0])]
    print(f"\nThe address followed its VM {sum(results)} of {len(results)} times.")
    return int(not all(results))
