"""Two network hosts that are full of HA routers: their cost, the loss of one, and a healed split."""

import concurrent.futures
import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from lab import fabric
from lab.config import Config
from lab.hosts import Agent
from lab.waiting import LabError, wait_for
from tests.functional.support.resources import Port, Router
from tools.benchmark import packets
from tools.benchmark.bench import Bench
from tools.benchmark.machine import TIMEOUT, BenchHost
from tools.benchmark.replay import Script
from tools.benchmark.rig import ids

T = TypeVar("T")

_ROUTERS_PER_HA_NETWORK = 10
_ADVERT_INTERVAL = 2
# Longer than a standby's timeout, so that a member which is about to flap has done so.
_QUIET = 5 * _ADVERT_INTERVAL
_RTM_NEWADDR, _RTMGRP_IPV4_IFADDR = 20, 0x10
_MOST_WITHOUT_A_CGROUP = 50


class Transition(NamedTuple):
    at: float
    is_promotion: bool


def _tap(port: Port) -> str:
    return f"tap{port.id[:11]}"


class Roles:
    """Each member's role and transitions, from the kernel's events."""

    def __init__(self, hosts: list[BenchHost], routers: list[Router]) -> None:
        self.transitions: list[Transition] = []
        self._active: dict[Router, set[str]] = {router: set() for router in routers}
        self._members: dict[int, tuple[socket.socket, str, Router]] = {}
        self._poller, self._stopping = select.epoll(), False
        for host in hosts:
            for router in routers:
                events = host.namespace(router.qrouter).socket(socket.AF_NETLINK, socket.SOCK_RAW)
                events.bind((0, _RTMGRP_IPV4_IFADDR))
                self._members[events.fileno()] = events, host.name, router
                self._poller.register(events, select.EPOLLIN)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self) -> None:
        # It must see a storm as it happens.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), -20)
        while not self._stopping:
            for descriptor, _ in self._poller.poll(0.1):
                events, host, router = self._members[descriptor]
                message = events.recv(4096)
                if bytes([169, 254, 0, router.vr_id]) in message[24:]:
                    promoted = struct.unpack_from("=H", message, 4)[0] == _RTM_NEWADDR
                    if promoted != (host in self._active[router]):
                        self._active[router] ^= {host}
                        self.transitions.append(Transition(time.time(), promoted))

    def wait(self, count: int, what: str, quiet: float = 0) -> None:
        """Until each router has that many active members."""

        def settled() -> bool:
            is_quiet = not self.transitions or time.time() - self.transitions[-1].at >= quiet
            return is_quiet and all(len(hosts) == count for hosts in self._active.values())

        wait_for(settled, what, 180)

    def close(self) -> None:
        self._stopping = True
        self._thread.join()
        for events, _, _ in self._members.values():
            events.close()
        self._poller.close()


def _wire(host: BenchHost, script: Script) -> None:
    """Linux bridges stand in for the switch, and an address on the host for each router's VM."""
    routers = script.routers
    ha_ports = [router.ha_ports[host.name] for router in routers]
    host.vsctl(" ".join(f"-- set Port {_tap(port)} tag=2" for port in ha_ports))
    groups = [
        ha_ports[at : at + _ROUTERS_PER_HA_NETWORK] for at in range(0, len(routers), _ROUTERS_PER_HA_NETWORK)
    ]
    host.replace_switch(
        ["ext", *(_tap(router.gateway) for router in routers)],
        *([f"trunk{number}", *map(_tap, group)] for number, group in enumerate(groups)),
    )
    # Or each frame would be copied to its sockets too.
    host.service("vswitchd").kill()
    for table, router in enumerate(routers, 1000):
        inner, vm = router.interfaces[0], script.vms[router][0]
        host.netns.ip(
            f"link set {_tap(inner)} arp on address {vm.mac}",
            f"address add {vm.ipv4}/24 dev {_tap(inner)}",
            f"route add default via {inner.ipv4} table {table}",
            f"rule add from {vm.ipv4} table {table}",
        )


def _start_vrrp(bench: Bench, script: Script, host: BenchHost) -> float:
    """Seconds from the news that the HA ports are wired until every keepalived runs."""
    replay, began = bench.serve(script), time.time()
    for router in script.routers:
        router.ha_ports[host.name].status = "ACTIVE"
    replay.cast(host.name, "routers_updated", "1.1", routers=ids(script.routers))
    return host.wait_programmed(ids(script.routers), began) - began


def _with_priority(measure: Callable[[], T]) -> T:
    """The outside world has processors of its own, so it does not queue behind the hosts' processes."""

    def run() -> T:
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), -20)
        return measure()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _cpu_percent(host: BenchHost, seconds: float) -> float:
    before = host.cpu_seconds()
    time.sleep(seconds)
    return (host.cpu_seconds() - before) / seconds * 100


@contextlib.contextmanager
def _two_hosts(bench: Bench, agent: Agent, count: int) -> Iterator[tuple[Script, list[BenchHost]]]:
    script = Script("legacy", ["net1", "net2"])
    for number in range(count):
        (router,) = script.add_routers(1, ha=True, inner=f"10.100.{number}.0/24")
        router.vr_id = number + 1
        # Each host has the higher address, and so wins a split, for half of the routers.
        for name in script.hosts[:: 1 if number % 2 else -1]:
            script.describe(router, name)
            router.ha_ports[name].status = "DOWN"
    bench.serve(script)
    extra: Config = {"DEFAULT": {"ovs_use_veth": True}}
    with bench.host("net1", agent, extra) as first, bench.host("net2", agent, extra) as second:
        first.netns.ip(
            *(f"link add {name} up type veth peer name {name} netns {second.pid}" for name in _trunks(script))
        )
        second.netns.ip(*(f"link set {name} up" for name in _trunks(script)))
        yield script, [first, second]


def _trunks(script: Script) -> list[str]:
    return [f"trunk{number}" for number in range(-(-len(script.routers) // _ROUTERS_PER_HA_NETWORK))]


def ha_hosts(bench: Bench, agent: Agent, *, label: str) -> None:
    count = bench.sizes.ha_routers[agent] * (5 if label == "large" else 1)
    if count > _MOST_WITHOUT_A_CGROUP and not os.environ.get("L3AGENT_CONFINED"):
        raise LabError("this size needs a cgroup: run it under systemd, or with the cpu and pids controllers")

    def record(name: str, value: float) -> None:
        bench.record(f"ha.{label}.{name}", agent, count, [value])

    with _two_hosts(bench, agent, count) as (script, (first, second)):
        addresses, built = [router.floating_ips[0].address for router in script.routers], []
        for host in (first, second):
            script.first_asked = None
            host.start()
            done = max(host.wait_synced(ids(script.routers)), host.wait_switch())
            built.append(done - (script.first_asked or done))
            _wire(host, script)
        with contextlib.closing(Roles([first, second], script.routers)) as roles:
            record("cold_s", built[0] + _start_vrrp(bench, script, first))
            roles.wait(1, "the first host's routers to be active")
            _start_vrrp(bench, script, second)
            packets.first_answers(addresses, TIMEOUT)
            time.sleep(bench.sizes.rest_seconds)
            roles.wait(1, "the second host's members to be standbys")
            record("memory_mb", first.megabytes(proportional=True))
            # At full size that is a minute, in which every router announces its addresses.
            record("rest_cpu_percent", _cpu_percent(first, 3 * bench.sizes.rest_seconds))

            fabric.SWITCHES.ip("link set net1-ext down")
            first.netns.ip(*(f"link set {name} down" for name in _trunks(script)))
            lost = time.time()
            answers = _with_priority(lambda: packets.first_answers(addresses, 180))
            record("loss_last_s", max(answers) - lost)
            record("loss_spread_s", round(max(answers) - min(answers), 1))

            fabric.SWITCHES.ip("link set net1-ext up")
            roles.wait(2, "the split", _QUIET)
            roles.transitions.clear()
            healed = time.time()
            first.netns.ip(*(f"link set {name} up" for name in _trunks(script)))
            roles.wait(1, "the split to heal", _QUIET)
            record("heal_s", roles.transitions[-1].at - healed)
            record("heal_promotions", sum(transition.is_promotion for transition in roles.transitions))
            record("heal_silent", count - len(packets.answers_within(addresses, 5)))
        for host in (first, second):
            host.check_log()
