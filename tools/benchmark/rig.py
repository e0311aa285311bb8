"""One host with one agent and scripted routers, and the measurements that scenarios are made of."""

import functools
import itertools
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from pyroute2.netlink import rtnl

from lab import probes
from lab.config import Config
from lab.fabric import OUTSIDE, OUTSIDE_IPV4
from lab.hosts import Agent
from lab.namespaces import Netns
from lab.waiting import LabError, wait_equal
from tests.functional.support.kernel import Events
from tests.functional.support.resources import Port, Router
from tools.benchmark import packets
from tools.benchmark.bench import Bench
from tools.benchmark.machine import EXTERNAL_VLAN, proxy_listens
from tools.benchmark.replay import HOST_OF, UPSTREAM, Kind, Script

_ADDITIONS = (rtnl.RTM_NEWADDR, rtnl.RTM_NEWROUTE, rtnl.RTM_NEWNEIGH)
# What follows a change, such as its announcements and its status report, is not to fall into the next sample.
_PAUSE = 0.2


class Restart(NamedTuple):
    # From the start of the process.
    seconds: float
    # In the first and the last router's namespaces, and to Open vSwitch.
    writes: int


def ids(routers: list[Router]) -> list[str]:
    return [router.id for router in routers]


def _source_address(namespace: Netns, destination: str) -> str | None:
    """It takes a device that is up, an address and a route."""
    with namespace.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((destination, 9))
        except OSError:
            return None
        return str(probe.getsockname()[0])


class Rig:
    def __init__(
        self,
        bench: Bench,
        agent: Agent,
        kind: Kind,
        *,
        veth: bool,
        extensions: str = "",
        extra: Config | None = None,
        seat: int = 0,
    ) -> None:
        """Rigs that are up at the same time need different seats."""
        name = (HOST_OF[kind], "net2", "cmp2")[seat]
        self.kind, self.script = kind, Script(kind, [name], 10 + 20_000 * seat)
        self.replay = bench.serve(self.script)
        self.host = bench.host(
            name,
            agent,
            {"DEFAULT": {"ovs_use_veth": veth}, "agent": {"extensions": extensions}, **(extra or {})},
            self.script.modes[name],
        )
        self._guests: dict[Router, Netns] = {}
        self._routes = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.host.__exit__()

    def namespace(self, router: Router) -> Netns:
        return self.host.namespace(router.snat if self.kind == "centralized" else router.qrouter)

    def first_router(self, more_vms: int) -> Router:
        (router,) = self.script.add_routers(1)
        for _ in range(more_vms):
            self.script.add_vm(router)
        return router

    def _complete(self, programmed: float, routers: list[Router]) -> float:
        """l3agent does not wait for the switch or for the metadata proxies, but the clock does."""
        with ThreadPoolExecutor(1) as pool:
            plugged = pool.submit(self.host.wait_switch)
            proxied = 0 if self.kind == "centralized" else self.host.wait_proxies(ids(routers))
            return max(programmed, proxied, plugged.result())

    def begin(self) -> None:
        self.script.first_asked = None
        self.host.start()

    def finish(self) -> float:
        """Seconds from the agent's first request for its routers until all are programmed."""
        done = self._complete(self.host.wait_synced(ids(self.script.routers)), self.script.routers)
        assert self.script.first_asked
        return done - self.script.first_asked

    def start(self) -> float:
        self.begin()
        return self.finish()

    def restart(self) -> Restart:
        self.host.stop()
        routers = self.script.routers
        transactions = self.host.switch_transactions()
        with Events(*map(self.namespace, {routers[0], routers[-1]})) as events:
            self.begin()
            seconds = self.host.wait_synced(ids(routers)) - self.host.started_at
        writes = len(events.seen) + self.host.switch_transactions() - transactions
        return Restart(seconds, writes)

    def build(self, count: int) -> float:
        """Seconds from the notification of new routers until all are programmed."""
        with self.replay.lock:
            routers = self.script.add_routers(count)
        began = time.time()
        self.replay.notify(routers)
        return self._complete(self.host.wait_programmed(ids(routers), began), routers) - began

    def _inner_port(self, router: Router) -> Port:
        return (router.active_snat_ports if self.kind == "centralized" else router.interfaces)[0]

    def _outer_port(self, router: Router) -> Port:
        if self.kind == "distributed":
            return self.script.agent_gateways[self.host.name, self.script.external.id]
        return router.gateway

    def guest(self, router: Router) -> Netns:
        """Wire a router's ports, and boot a guest that has the addresses of all its VMs."""
        if router not in self._guests:
            vlan, inner, vms = 10 + len(self._guests), self._inner_port(router), self.script.vms[router]
            outer = self._outer_port(router).device("fg" if self.kind == "distributed" else "qg")
            prefix = "sg" if self.kind == "centralized" else "qr"
            self.host.connect({inner.device(prefix): vlan, outer: EXTERNAL_VLAN})
            self._guests[router] = self.host.boot_guest(vlan, vms[0].mac, [vm.ipv4 for vm in vms], inner.ipv4)
        return self._guests[router]

    def bypass_switch(self) -> None:
        """Keep only the first router connected, by Linux bridges. Its ports must be veths."""
        router = self.script.routers[0]
        inner, outer = (f"tap{port.id[:11]}" for port in (self._inner_port(router), self._outer_port(router)))
        self.host.replace_switch(["ext", outer], ["vm1", inner])
        self._check_traffic(router)

    def check(self, *, proxies: bool = True) -> None:
        """Every router must have its addresses, routes and proxy. The first and the last must carry TCP."""
        for router in self.script.routers:
            namespace = self.namespace(router)
            expected = {self.script.vms[router][0].ipv4: self._inner_port(router).ipv4}
            if self.kind != "distributed":
                expected[OUTSIDE_IPV4] = router.gateway.ipv4
            found = {destination: _source_address(namespace, destination) for destination in expected}
            lacks_proxy = proxies and self.kind != "centralized" and not proxy_listens(namespace)
            if found != expected or lacks_proxy:
                raise LabError(f"router {router.id} is incomplete: its source addresses are {found}")
        for router in (self.script.routers[0], self.script.routers[-1]):
            self._check_traffic(router)

    def _check_traffic(self, router: Router) -> None:
        guest, public = self.guest(router), router.floating_ips[0].address
        paths = {router.gateway.ipv4: (guest, OUTSIDE, OUTSIDE_IPV4)}
        if self.kind != "centralized":
            paths = {public: (guest, OUTSIDE, OUTSIDE_IPV4), UPSTREAM: (OUTSIDE, guest, public)}
        for source, path in paths.items():
            wait_equal(source, functools.partial(probes.tcp_source, *path), f"TCP to {path[2]}", 60)

    def new_floating_ip(self, router: Router) -> float:
        """Milliseconds from the server's reply to the first answered ping. It takes the next VM."""
        vm = self.script.vms[router][len(router.floating_ips)]
        with self.replay.lock:
            address = self.script.add_floating_ip(router, vm).address
        began = time.time()
        answered = packets.first_answer(address, lambda: self.replay.notify([router]))
        replied = self.script.described[router.id]
        if not began < replied < answered:
            raise LabError(f"{address} answered before the agent knew of it")
        self.host.wait_programmed([router.id], replied)
        time.sleep(_PAUSE)
        return (answered - replied) * 1000

    def reply_alone(self, router: Router) -> float:
        """Milliseconds from the server's reply until a client that does nothing with it has it."""
        server = self.replay.client.prepare(topic="q-l3-plugin")
        server.call({}, "sync_routers", host=self.host.name, router_ids=[router.id])
        return (time.time() - self.script.described[router.id]) * 1000

    def _until_written(
        self, router: Router, group: int, address: str, trigger: Callable[[], object]
    ) -> float:
        """Milliseconds from `trigger` until the kernel tells of a new object with this address."""
        with self.namespace(router).socket(
            socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE
        ) as events:
            events.bind((0, group))
            events.settimeout(60)
            began = time.perf_counter()
            trigger()
            while True:
                event = events.recv(65536)
                if event[4] in _ADDITIONS and socket.inet_aton(address) in event:
                    return (time.perf_counter() - began) * 1000

    def new_route(self, router: Router) -> float:
        """Milliseconds from the notification of a replaced route until the router has it."""
        destination = f"172.31.{next(self._routes) % 256}.0"
        with self.replay.lock:
            router.routes = [(f"{destination}/24", self.script.vms[router][0].ipv4)]
        return self._until_written(
            router, rtnl.RTMGRP_IPV4_ROUTE, destination, lambda: self.replay.notify([router])
        )

    def new_neighbour(self, router: Router) -> float:
        """Milliseconds from the notification of a new port until the router has its neighbour entry."""
        with self.replay.lock:
            vm = self.script.add_vm(router)
        entry = {"ip_address": vm.ipv4, "mac_address": vm.mac, "subnet_id": vm.network.subnets[0].id}
        payload = {"router_id": router.id, "arp_table": entry}
        cast = functools.partial(self.replay.cast, self.host.name, "add_arp_entry", "1.2", payload=payload)
        time.sleep(_PAUSE)
        return self._until_written(router, rtnl.RTMGRP_NEIGH, vm.ipv4, cast)

    def repair(self, router: Router) -> float:
        """Milliseconds from the start of a command that deletes an address until it is back."""
        port = self._inner_port(router)
        damage = functools.partial(
            self.namespace(router).ip, f"address del {port.ipv4}/16 dev {port.device('qr')}"
        )
        time.sleep(_PAUSE)
        return self._until_written(router, rtnl.RTMGRP_IPV4_IFADDR, port.ipv4, damage)

    def check_neighbours(self, router: Router) -> None:
        present = {entry["dst"] for entry in self.namespace(router).show("neighbour show nud permanent")}
        if missing := {vm.ipv4 for vm in self.script.vms[router]} - present:
            raise LabError(f"router {router.id} lacks {len(missing)} neighbour entries")
