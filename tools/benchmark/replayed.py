"""The scenarios with the scripted server."""

import time

from lab import probes
from lab.hosts import Agent
from lab.namespaces import Netns
from lab.waiting import wait_for
from tests.functional.support.resources import Router
from tools.benchmark import packets
from tools.benchmark.bench import Bench
from tools.benchmark.replay import UPSTREAM, Kind
from tools.benchmark.rig import Rig


def _first_router(rig: Rig, vms: int) -> Router:
    (router,) = rig.script.add_routers(1)
    for _ in range(vms):
        rig.script.add_vm(router)
    return router


def _new_floating_ips(rig: Rig, router: Router, count: int) -> list[float]:
    free = rig.script.vms[router][len(router.floating_ips) :]
    return [rig.new_floating_ip(router, vm) for vm in free[:count]]


def build(bench: Bench, agent: Agent, kind: Kind, *, veth: bool) -> None:
    """A running agent is given new routers in several rounds, and is then restarted."""
    sizes, count = bench.sizes, bench.sizes.routers[agent]
    with Rig(bench, agent, kind, veth=veth) as rig:
        first = _first_router(rig, sizes.samples)
        rig.start()
        if not veth:
            one_router = min(rig.restart().seconds for _ in range(1 if agent == "stock" else sizes.rounds))
            rig.check()
            bench.record(f"memory_mb.{kind}.first", agent, 1, [rig.host.megabytes()])
        if not veth and kind != "centralized":
            bench.record(f"floating_ip_ms.{kind}", agent, 1, _new_floating_ips(rig, first, sizes.samples))
        cold = [rig.build(count) / count * 1000 for _ in range(sizes.rounds)]
        rig.check()
        bench.record(f"cold_ms.{kind}.{'veth' if veth else 'internal'}", agent, count, cold)
        if veth:
            return
        total = len(rig.script.routers)
        bench.record(f"memory_mb.{kind}.all", agent, total, [rig.host.megabytes()])
        restarts = [rig.restart() for _ in range(sizes.restarts[agent])]
        rig.check()
        per_router = [(restart.seconds - one_router) / (total - 1) * 1000 for restart in restarts]
        bench.record(f"restart_ms.{kind}", agent, total, per_router)
        bench.record(f"restart_writes.{kind}", agent, total, [restart.writes for restart in restarts])


def _notified_during_sync(rig: Rig, count: int) -> list[float]:
    """Seconds until a new router is programmed, at several points of a sync."""
    routers, samples = rig.script.routers, []
    for number in range(count):
        rig.host.wait_programmed([routers[len(routers) * number // count].id], 0)
        with rig.replay.lock:
            (router,) = rig.script.add_routers(1)
        began = time.time()
        rig.replay.notify([router])
        samples.append(rig.host.wait_programmed([router.id], began) - began)
    return samples


def _cpu_percent(rig: Rig, seconds: float) -> float:
    before = rig.host.cpu_seconds()
    time.sleep(seconds)
    return (rig.host.cpu_seconds() - before) / seconds * 100


def scale(bench: Bench, agent: Agent, kind: Kind) -> None:
    """A cold start with many routers, and with a tenth as many."""
    sizes = bench.sizes
    for label, count in (("small", sizes.host_routers // 10), ("large", sizes.host_routers)):
        with Rig(bench, agent, kind, veth=True) as rig:
            first = _first_router(rig, sizes.samples)
            late = min(sizes.samples, count - 1) if label == "large" else 0
            rig.script.add_routers(count - 1 - late)
            rig.begin()
            notified = _notified_during_sync(rig, late)
            cold = rig.finish()
            cpu = rig.host.cpu_seconds()
            rig.check()
            name = f"scale.{kind}.{label}"
            bench.record(f"{name}.cold_s", agent, count, [cold])
            bench.record(f"{name}.cold_cpu_s", agent, count, [cpu])
            bench.record(f"{name}.memory_mb", agent, count, [rig.host.megabytes()])
            if notified:
                bench.record(f"{name}.notified_s", agent, count, notified)
            restarts = [rig.restart() for _ in range(sizes.restarts[agent])]
            rig.check()
            bench.record(f"{name}.restart_s", agent, count, [restart.seconds for restart in restarts])
            bench.record(f"{name}.restart_writes", agent, count, [restart.writes for restart in restarts])
            rig.bypass_switch()
            samples = _new_floating_ips(rig, first, sizes.samples)
            bench.record(f"{name}.floating_ip_ms", agent, count, samples)
            if label == "large":
                # Full checks reach their steady rate a tenth of their interval, 30 s, after a start.
                time.sleep(sizes.rest_seconds * 1.5)
                shares = [_cpu_percent(rig, sizes.rest_seconds / 2) for _ in range(2)]
                bench.record(f"{name}.rest_cpu_percent", agent, count, shares)


def _cable_directly(rig: Rig, router: Router) -> tuple[Netns, Netns]:
    """Take a router's veths off the switch, whose userspace datapath would hide the router's cost."""
    vm = rig.script.vms[router][len(router.floating_ips) - 1]
    ends = []
    for port, address in ((router.gateway, UPSTREAM), (router.interfaces[0], vm.ipv4)):
        tap, guest = f"tap{port.id[:11]}", rig.host.new_guest()
        rig.host.vsctl(f"del-port {tap}")
        rig.host.netns.ip(f"link set {tap} down netns {guest.path} name eth0")
        guest.ip(
            *([f"link set eth0 address {vm.mac}"] if address == vm.ipv4 else []),
            "link set eth0 up",
            f"address add {address}/16 dev eth0",
            f"route add default via {port.ipv4}",
        )
        ends.append(guest)
    rig.namespace(router).ip("neighbour flush all")
    return ends[0], ends[1]


def floating_ips(bench: Bench, agent: Agent) -> None:
    """One legacy router with one floating IP, with many, and with a tenth as many."""
    sizes = bench.sizes
    counts = {"one": 1, "small": sizes.floating_ips // 10, "large": sizes.floating_ips}
    if agent == "stock":
        del counts["small"]
    for label, count in counts.items():
        name, more = f"floating_ips.{label}", sizes.samples if agent == "l3agent" else 0
        with Rig(bench, agent, "legacy", veth=True) as rig:
            router = _first_router(rig, count - 1 + more)
            for vm in rig.script.vms[router][1:count]:
                rig.script.add_floating_ip(router, vm)
            cold = rig.start()
            rig.check()
            bench.record(f"{name}.cold_s", agent, count, [cold])
            bench.record(f"{name}.memory_mb", agent, count, [rig.host.megabytes()])
            if more and label != "one":
                bench.record(f"{name}.floating_ip_ms", agent, count, _new_floating_ips(rig, router, more))
            rig.host.stop()
            source, target = _cable_directly(rig, router)
            address = router.floating_ips[-1].address
            wait_for(lambda s=source, a=address: probes.ping(s, a), "the router to answer over its cables")
            for flows, new in (("one_flow", False), ("new_flows", True)):
                rates = [
                    packets.forwarding_rate(source, target, address, sizes.packets, new_flows=new)
                    for _ in range(sizes.samples)
                ]
                bench.record(f"{name}.{flows}_kpps", agent, count, rates)


def subnet_ports(bench: Bench, agent: Agent) -> None:
    """One distributed component whose subnet has many ports, and a tenth as many."""
    sizes = bench.sizes
    for label, count in (("small", sizes.subnet_ports // 10), ("large", sizes.subnet_ports)):
        with Rig(bench, agent, "distributed", veth=True) as rig:
            router = _first_router(rig, count - 1)
            cold = rig.start()
            rig.check()
            changes = [rig.new_neighbour(router) for _ in range(sizes.samples)]
            rig.check_neighbours(router)
            name = f"subnet_ports.{label}"
            bench.record(f"{name}.cold_s", agent, count, [cold])
            bench.record(f"{name}.memory_mb", agent, count, [rig.host.megabytes()])
            bench.record(f"{name}.new_port_ms", agent, count, changes)
