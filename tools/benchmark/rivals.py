"""The stock agent, OVN and l3agent, each in a whole cloud that is driven by the API and judged by packets."""

import contextlib
import ipaddress
import itertools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lab import fabric, probes
from lab.api import Resource, gateway_address
from lab.fabric import OUTSIDE, OUTSIDE_IPV4
from lab.traffic import Pinger, Stream
from lab.vms import Vm
from lab.waiting import BUSY_SERVER_DEADLINE, LabError, wait_equal, wait_for
from tools.benchmark import clouds, packets
from tools.benchmark.bench import Bench
from tools.benchmark.clouds import NETWORK_HOSTS, Cloud, Contender
from tools.benchmark.machine import wait_for_calm
from tools.benchmark.outage import Harm, Outage, note
from tools.benchmark.replay import EXTERNAL

# Seconds between the pings through the first router, and through each of the others.
_CLOSELY, _LOOSELY = 0.01, 0.2
# Neutron gives the gateways these addresses. Floating IPs are named beforehand, from below them.
_GATEWAY_POOL = {"start": "198.18.128.1", "end": "198.18.255.254"}
_FIRST_FLOATING_IP = ipaddress.ip_address("198.18.1.1")


def _wait_source(vm: Vm, address: str | None) -> None:
    """Wait until the VM's TCP reaches the outside, and comes from this address."""
    seen = partial(probes.tcp_source, vm, OUTSIDE, OUTSIDE_IPV4)
    wait_equal(address, seen, f"the traffic of {vm.port['name']}", BUSY_SERVER_DEADLINE)


class _Tenant:
    """A network with a VM, and then an HA router that takes it outside by SNAT."""

    def __init__(self, cloud: Cloud, number: int) -> None:
        self._cloud, self.name, self.gateway = cloud, f"tenant{number}", f"10.1.{number}.1"
        self.network = cloud.api.network(self.name, f"10.1.{number}.0/24", port_security_enabled=False)
        self._numbers = itertools.count()
        self.vm = self.boot_vm()
        self.router: Resource = {}

    def boot_vm(self) -> Vm:
        return self._cloud.boot_vm(f"{self.name}-{next(self._numbers)}", self.network)

    def add_router(self, external: Resource) -> None:
        api, gateway = self._cloud.api, {"network_id": external["id"]}
        self.router = api.create("routers", name=self.name, ha=True, external_gateway_info=gateway)
        api.add_interface(self.router, subnet_id=self.network["subnets"][0])

    def delete_router(self) -> None:
        self._cloud.api.remove_interface(self.router, subnet_id=self.network["subnets"][0])
        self._cloud.api.delete("routers", self.router["id"])

    def wait_snat(self) -> None:
        _wait_source(self.vm, gateway_address(self.router))


def _time_to_packet(
    calls: Callable[[], object], address: str, asker: packets.Asker = packets.FROM_UPSTREAM
) -> tuple[float, float]:
    """Milliseconds from the start of the API calls until `address` answers, and until the calls return."""

    def timed() -> tuple[float, float]:
        note(f"the API is called, and {address} should answer")
        began = time.time()
        calls()
        return began, time.time()

    try:
        packets.first_answer(address, lambda: None, 0.2, asker)
    except LabError:
        pass
    else:
        raise LabError(f"{address} answers before the API is called")
    wait_for_calm()
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(timed)
        try:
            answered = packets.first_answer(address, lambda: None, 120, asker)
        finally:
            began, returned = done.result()
    return (answered - began) * 1000, (returned - began) * 1000


class _Run:
    def __init__(self, bench: Bench, contender: Contender, cloud: Cloud) -> None:
        self._bench, self._contender, self._cloud = bench, contender, cloud
        self._numbers = itertools.count(1)
        self._addresses = (str(_FIRST_FLOATING_IP + number) for number in itertools.count())
        self._external = cloud.api.external_network()
        cloud.api.subnet(self._external, EXTERNAL, allocation_pools=[_GATEWAY_POOL])
        self._first = self._tenant()
        exposed = self._first.boot_vm()
        self._first.add_router(self._external)
        self._floating_ip = next(self._addresses)
        self._add_floating_ip(self._floating_ip, exposed)
        self._first.wait_snat()
        wait_for(lambda: probes.ping(OUTSIDE, self._floating_ip), "the floating IP")
        self._routed = [self._first]

    def _record(self, name: str, samples: Sequence[float]) -> None:
        self._bench.record(f"rivals.{name}", self._contender, len(self._routed), list(samples))

    def _tenant(self) -> _Tenant:
        return _Tenant(self._cloud, next(self._numbers))

    def _add_floating_ip(self, address: str, vm: Vm) -> None:
        self._cloud.api.floating_ip(self._external, vm.id, floating_ip_address=address)

    def _settle(self) -> None:
        self._cloud.wait_redundant([tenant.router for tenant in self._routed])
        wait_for_calm()

    def _active_hosts(self) -> set[str]:
        """Those from which the gateway ports' frames come."""
        macs = {entry["dst"]: entry.get("lladdr") for entry in OUTSIDE.show("neighbour")}
        senders = fabric.external_senders()
        return {senders.get(macs.get(gateway_address(each.router)) or "", "no host") for each in self._routed}

    def _active_host(self) -> str:
        self._first.wait_snat()
        return min(self._active_hosts())

    def _open_stream(self) -> Stream:
        stream = Stream(self._first.vm, OUTSIDE, OUTSIDE_IPV4)
        if stream.source_seen != gateway_address(self._first.router):
            stream.stop()
            raise LabError(f"the stream comes from {stream.source_seen}, not through SNAT")
        return stream

    def _outage(self) -> tuple[Harm, Harm]:
        self._settle()
        host, api, seconds = self._active_host(), self._cloud.api, self._bench.sizes.steady_seconds
        with contextlib.ExitStack() as stack:
            pingers = [
                Pinger(OUTSIDE, self._floating_ip, _CLOSELY),
                Pinger(self._first.vm, OUTSIDE_IPV4, _CLOSELY),
                *(Pinger(tenant.vm, OUTSIDE_IPV4, _LOOSELY) for tenant in self._routed[1:]),
            ]
            # Each waits for its late answers, so they stop side by side.
            pool = stack.enter_context(ThreadPoolExecutor(len(pingers)))
            stack.callback(pool.map, Pinger.stop, pingers)
            return Outage(api, pingers, self._open_stream, self._active_hosts, seconds).lose_and_regain(host)

    def lose_host(self, label: str, rounds: int) -> None:
        losses, returns = zip(*(self._outage() for _ in range(rounds)), strict=True)
        for event, harms in (("loss", losses), ("return", returns)):
            self._record(f"{label}.{event}_s", [harm.gap for harm in harms])
            self._record(f"{label}.{event}_pings", [harm.lost_pings for harm in harms])
            self._record(f"{label}.{event}_stream", [harm.stream_survived for harm in harms])
        self._record(f"{label}.return_silent", [harm.silent for harm in returns])

    def memory(self, label: str) -> None:
        self._settle()
        parts = self._cloud.megabytes(self._active_host())
        self._record(f"{label}.memory_mb", [sum(parts.values())])
        for part, megabytes in parts.items():
            self._record(f"{label}.memory_mb.{part}", [megabytes])

    def _record_times(self, name: str, times: list[tuple[float, float]]) -> None:
        self._record(f"{name}_ms", [answered for answered, _ in times])
        self._record(f"{name}_ms.calls", [returned for _, returned in times])

    def new_floating_ips(self, count: int) -> None:
        vms, times = [self._first.boot_vm() for _ in range(count)], []
        for vm in vms:
            _wait_source(vm, gateway_address(self._first.router))
        self._settle()
        for vm, address in zip(vms, self._addresses, strict=False):
            times.append(_time_to_packet(partial(self._add_floating_ip, address, vm), address))
            _wait_source(vm, address)
        self._record_times("floating_ip", times)

    def new_routers(self, count: int) -> None:
        times = []
        for tenant in [self._tenant() for _ in range(count)]:
            tenant.vm.wait_active()
            self._settle()
            asker = packets.Asker(tenant.vm, "eth0", tenant.vm.ipv4, tenant.gateway)
            times.append(_time_to_packet(partial(tenant.add_router, self._external), OUTSIDE_IPV4, asker))
            tenant.wait_snat()
            tenant.delete_router()
        self._record_times("router", times)

    def grow(self, routers: int) -> None:
        """Add routers up to this number, all active where the first is."""

        def routed(_: int) -> _Tenant:
            tenant = self._tenant()
            tenant.add_router(self._external)
            return tenant

        self._settle()
        (standby,) = set(NETWORK_HOSTS) - {self._active_host()}
        with self._cloud.without(standby), ThreadPoolExecutor(2) as pool:
            self._routed += pool.map(routed, range(1, routers))
            for tenant in self._routed:
                tenant.wait_snat()


def rivals(bench: Bench, contender: Contender) -> None:
    sizes, loads = bench.sizes, []
    with clouds.cloud(bench, contender) as cloud:
        run = _Run(bench, contender, cloud)
        run.memory("one")
        run.lose_host("one", min(sizes.rounds, 3))
        loads.append(os.getloadavg()[0])
        run.new_floating_ips(min(sizes.samples, 5))
        run.new_routers(min(sizes.rounds, 3))
        loads.append(os.getloadavg()[0])
        run.grow(sizes.cloud_routers)
        run.memory("many")
        run.lose_host("many", 1)
        loads.append(os.getloadavg()[0])
    bench.record("rivals.load", contender, 1, loads)
