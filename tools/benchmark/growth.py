"""How costs grow with the routers of a host, and with the floating IPs and ports of a router."""

import math
import time

from lab import probes
from lab.hosts import Agent
from lab.namespaces import Netns
from lab.waiting import wait_for
from tests.functional.support.resources import Router
from tools.benchmark import chatter, packets
from tools.benchmark.bench import Bench
from tools.benchmark.replay import UPSTREAM, Kind
from tools.benchmark.rig import Rig, ids

_DEFAULT_RESYNC_INTERVAL = 600


def _new_floating_ips(rig: Rig, router: Router, count: int) -> list[float]:
    return [rig.new_floating_ip(router) for _ in range(count)]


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


def _resync_percent(rig: Rig, interval: int, rest: float) -> float:
    """What resyncs add at their default interval, from six that come sooner. One of six lists all routers."""
    rig.host.vary({"l3agent": {"resync_interval": interval}})
    rig.restart()
    time.sleep(interval / 2)
    return max(_cpu_percent(rig, 6 * interval) - rest, 0) * interval / _DEFAULT_RESYNC_INTERVAL


def _updates(rig: Rig, routers: list[Router]) -> list[float]:
    samples = []
    for router in routers:
        time.sleep(0.17)
        samples.append(rig.new_route(router))
    return samples


def _beside_chatter(bench: Bench, rig: Rig, name: str) -> None:
    """Each sample is of another router, which nothing has named lately."""
    routers, count = rig.script.routers, bench.sizes.changes
    idle, quiet, noisy = routers[:count], routers[count : 2 * count], routers[2 * count :]
    bench.record(f"{name}.idle_update_ms", "l3agent", len(routers), _updates(rig, idle))
    began = time.time()
    with chatter.about(rig.host.name, ids(noisy)):
        wait_for(
            lambda: all(rig.script.described[router.id] > began for router in noisy), "all to be fetched"
        )
        bench.record(f"{name}.busy_update_ms", "l3agent", len(routers), _updates(rig, quiet))


def scale(bench: Bench, agent: Agent, kind: Kind) -> None:
    """A cold start with many routers, and with a tenth as many."""
    sizes = bench.sizes
    for label, count in (("small", sizes.host_routers // 10), ("large", sizes.host_routers)):
        with Rig(bench, agent, kind, veth=True) as rig:
            first = rig.first_router(sizes.changes)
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
            restarts = [rig.restart() for _ in range(min(sizes.restarts.values()))]
            rig.check()
            bench.record(f"{name}.restart_s", agent, count, [restart.seconds for restart in restarts])
            bench.record(f"{name}.restart_writes", agent, count, [restart.writes for restart in restarts])
            rig.bypass_switch()
            samples = _new_floating_ips(rig, first, sizes.changes)
            bench.record(f"{name}.floating_ip_ms", agent, count, samples)
            if label == "large":
                # Full checks reach their steady rate 30 s after a start. They come in batches, 12 s apart.
                time.sleep(sizes.rest_seconds * 1.5)
                shares = [_cpu_percent(rig, sizes.rest_seconds * 1.2) for _ in range(2)]
                bench.record(f"{name}.rest_cpu_percent", agent, count, shares)
                damaged = rig.script.routers[-sizes.changes :]
                bench.record(f"{name}.repair_ms", agent, count, list(map(rig.repair, damaged)))
                _beside_chatter(bench, rig, name)
                resyncs = _resync_percent(rig, math.ceil(sizes.rest_seconds * 0.6), min(shares))
                bench.record(f"{name}.with_resyncs_cpu_percent", agent, count, [s + resyncs for s in shares])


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
        name, more = f"floating_ips.{label}", sizes.changes if agent == "l3agent" and label != "one" else 0
        with Rig(bench, agent, "legacy", veth=True) as rig:
            router = rig.first_router(count - 1 + more)
            for vm in rig.script.vms[router][1:count]:
                rig.script.add_floating_ip(router, vm)
            cold = rig.start()
            rig.check()
            bench.record(f"{name}.cold_s", agent, count, [cold])
            bench.record(f"{name}.memory_mb", agent, count, [rig.host.megabytes()])
            if more:
                bench.record(f"{name}.reply_ms", agent, count, [rig.reply_alone(router) for _ in range(more)])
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
            router = rig.first_router(count - 1)
            cold = rig.start()
            rig.check()
            changes = [rig.new_neighbour(router) for _ in range(sizes.changes)]
            rig.check_neighbours(router)
            name = f"subnet_ports.{label}"
            bench.record(f"{name}.cold_s", agent, count, [cold])
            bench.record(f"{name}.memory_mb", agent, count, [rig.host.megabytes()])
            bench.record(f"{name}.new_port_ms", agent, count, changes)
