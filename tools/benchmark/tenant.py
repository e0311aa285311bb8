"""A router's update beside a tenant who fills Neutron's default quota with the costliest things."""

import threading
import time

from lab.hosts import Agent
from lab.waiting import LabError
from tests.functional.support.resources import Router
from tools.benchmark.bench import Bench
from tools.benchmark.replay import Script
from tools.benchmark.rig import Rig, ids

# The quota is 10 routers, 100 subnets, 50 floating IPs, and 30 routes a router. Forwardings have none.
_SUBNETS, _FLOATING_IPS, _ROUTES = 10, 5, 30
_ROUNDS, _PAUSE = 3, 0.05


def _fill(script: Script, routers: list[Router]) -> None:
    for router in routers:
        while len(router.interfaces) < _SUBNETS:
            network = script.network(f"10.{len(router.interfaces) + 1}.0.0/16")
            router.add_interface(network)
        router.floating_ips.clear()
        for _ in range(_FLOATING_IPS):
            router.add_floating_ip()


def _rewrite(script: Script, routers: list[Router], shift: int, ports: int) -> None:
    """Each router gets a range that takes all its room, and others that do not fit. No element stays."""
    script.objects["PortForwarding"].clear()
    for router in routers:
        target = script.vms[router][0].ipv4
        router.routes = [(f"172.{16 + shift}.{number}.0/24", target) for number in range(_ROUTES)]
        for length, address in zip((ports, *[65000] * _FLOATING_IPS), router.floating_ips, strict=False):
            script.forward(address, "tcp", f"1:{length}", target, f"{1 + shift}:{length + shift}")


def greedy_tenant(bench: Bench, agent: Agent) -> None:
    sizes = bench.sizes
    with Rig(bench, agent, "legacy", veth=True, extensions="port_forwarding") as rig:
        (other,) = rig.script.add_routers(1)
        rig.start()
        rig.check()
        before = rig.host.megabytes()
        peak, done, samples = [before], threading.Event(), []

        def watch_memory() -> None:
            while not done.wait(0.1):
                peak.append(rig.host.megabytes())

        with rig.replay.lock:
            greedy = rig.script.add_routers(sizes.greedy_routers)
            _fill(rig.script, greedy)
        watcher = threading.Thread(target=watch_memory)
        watcher.start()
        try:
            for shift in range(1, min(_ROUNDS, sizes.rounds) + 1):
                with rig.replay.lock:
                    _rewrite(rig.script, greedy, shift, sizes.forwarded_ports)
                began = time.time()
                rig.replay.notify(greedy)
                while not samples or not rig.host.has_programmed(ids(greedy), began):
                    samples.append(rig.new_route(other))
                    time.sleep(_PAUSE)
        finally:
            done.set()
            watcher.join()
        listing = rig.namespace(greedy[-1]).run("nft", "list map inet l3agent forwarded_ports")
        if listing.count(" : 10.1.") != sizes.forwarded_ports:
            raise LabError("the tenant's forwardings were not installed")
        bench.record("greedy.update_ms", agent, len(greedy), samples)
        bench.record("greedy.growth_mb", agent, len(greedy), [max(peak) - before])
