"""How soon packets follow an announced address to another rack, with FRR and with BIRD on the hosts."""

import contextlib
import functools
import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping

from lab import probes
from lab.bgp import Daemon
from lab.config import Config
from lab.fabric import OUTSIDE_IPV4, SWITCHES
from lab.hosts import Agent
from lab.namespaces import Netns
from lab.racks import DEVICE, WORLD, Racks, Seat
from lab.waiting import LabError, wait_equal, wait_for
from tests.functional.support.resources import Router
from tools.benchmark.bench import Bench
from tools.benchmark.machine import EXTERNAL_VLAN, BenchHost, wait_for_calm
from tools.benchmark.replay import UPSTREAM, Script
from tools.benchmark.rig import ids

ADVERT_INTERVAL = 0.2
_HA_VLAN, _FIRST_TENANT_VLAN = 2, 10
_ADDRESSES_PER_ROUTER = 200
_PATIENCE = 60


@contextlib.contextmanager
def _racks(bench: Bench, script: Script, daemon: Daemon) -> Iterator[tuple[Racks, list[BenchHost]]]:
    """Each of the script's two hosts is a routed host in a rack of its own. No agent runs yet."""
    bench.serve(script)
    options = {
        "announced_networks": f"{script.external.id}:{DEVICE}",
        "ha_vrrp_fast_advert_int": ADVERT_INTERVAL,
    }
    extra: Config = {"l3agent": options}
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(bench.host(name, "l3agent", extra, script.modes[name]))
            for name in script.hosts
        ]
        seats = {host: Seat(rack, daemon) for rack, host in enumerate(hosts, 1)}
        racks = Racks(bench.lab.directory, "routed", seats)
        stack.callback(racks.dismantle)
        racks.build()
        for host in hosts:
            host.netns.ip(f"neighbour add proxy {UPSTREAM} dev {DEVICE}")
        racks.wait_converged()
        yield racks, hosts
        for host in hosts:
            host.check_log()


def _boot_guest(host: BenchHost, script: Script, router: Router) -> Netns:
    """Each host has a guest with the addresses of all the router's VMs, so a packet shows where it went."""
    vlan, inner, vms = (
        _FIRST_TENANT_VLAN + script.routers.index(router),
        router.interfaces[0],
        script.vms[router],
    )
    host.connect({inner.device("qr"): vlan})
    return host.boot_guest(vlan, vms[0].mac, [vm.ipv4 for vm in vms], inner.ipv4)


def _all_arrived(guests: Mapping[str, Netns], trigger: Callable[[], object], interval: float) -> float:
    """Call `trigger`, and return the Unix time by which a datagram to each address has reached its guest."""
    with contextlib.ExitStack() as stack:
        sender = stack.enter_context(WORLD.socket(socket.AF_INET, socket.SOCK_DGRAM))
        waiting = {
            stack.enter_context(probes.listener(guest, address, kind=socket.SOCK_DGRAM)): address
            for address, guest in guests.items()
        }
        trigger()
        deadline = time.monotonic() + _PATIENCE
        while waiting:
            if time.monotonic() > deadline:
                raise LabError(f"no packet followed {', '.join(waiting.values())} within {_PATIENCE} s")
            for listener, address in waiting.items():
                sender.sendto(b"", (address, listener.getsockname()[1]))
            for listener in select.select(list(waiting), [], [], interval)[0]:
                del waiting[listener]
        return time.time()


def _wait_routed(racks: Racks, host: BenchHost, addresses: set[str]) -> float:
    """The Unix time by which the spine sends all these addresses to the host's rack alone."""
    device = racks.trunks[racks.seats[host.name].rack].upper_device

    def routed() -> bool:
        # A route with several next hops has them on further lines.
        lines = racks.spine.netns.run("ip", "-4", "route").splitlines()
        return addresses <= {line.partition(" ")[0] for line in lines if f" dev {device} " in line}

    wait_for(routed, f"the spine to route {len(addresses)} addresses to {host.name}", _PATIENCE, step=0.05)
    return time.time()


def _check_tcp(guest: Netns, address: str) -> None:
    seen = functools.partial(probes.tcp_source, WORLD, guest, address)
    wait_equal(OUTSIDE_IPV4, seen, f"TCP to {address}", _PATIENCE)


def move(bench: Bench, agent: Agent, *, daemon: Daemon) -> None:
    script = Script("distributed", ["cmp1", "cmp2"])
    script.rpc_get_agent_gateway_port("cmp2", script.external.id)
    (router,) = script.add_routers(1)
    vm, address, samples = script.vms[router][0], router.floating_ips[0].address, []
    vm.migrating_to = "cmp2"
    with _racks(bench, script, daemon) as (racks, hosts):
        replay, guests = bench.serve(script), {}
        for host in hosts:
            host.start()
            host.wait_synced([router.id])
            host.connect({script.agent_gateways[host.name, script.external.id].device("fg"): EXTERNAL_VLAN})
            guests[host] = _boot_guest(host, script, router)
        source, destination = hosts
        _check_tcp(guests[source], address)

        def place(host: str, migrating_to: str | None) -> None:
            with replay.lock:
                vm.host, vm.migrating_to = host, migrating_to
            replay.notify([router])

        def seconds_to_move(source: BenchHost, destination: BenchHost) -> float:
            began = time.time()

            def trigger() -> None:
                nonlocal began
                began = time.time()
                place(destination.name, None)

            return _all_arrived({address: guests[destination]}, trigger, 0.002) - began

        for _ in range(bench.sizes.changes):
            wait_for_calm()
            samples.append(seconds_to_move(source, destination) * 1000)
            _wait_routed(racks, destination, {address})
            _check_tcp(guests[destination], address)
            source, destination, prepared = destination, source, time.time()
            place(source.name, destination.name)
            destination.wait_programmed([router.id], prepared)
    bench.record(f"announced.move_ms.{daemon}", agent, 1, samples)


def _set_ha_links(host: BenchHost, routers: list[Router], carrier: str) -> None:
    for router in routers:
        device = router.ha_ports[host.name].device("ha")
        host.namespace(router.qrouter).ip(f"link set {device} carrier {carrier}")


def _lose(racks: Racks, lost: BenchHost, heir: BenchHost, guests: Mapping[Router, Netns]) -> float:
    """Seconds from the silence of a host until the other has all its traffic. It returns as a standby."""
    routers = list(guests)
    last = {router.floating_ips[-1].address: guest for router, guest in guests.items()}
    with contextlib.ExitStack() as stack:
        began = time.time()

        def cut() -> None:
            nonlocal began
            began = time.time()
            SWITCHES.ip(f"link set {lost.name}-und down")
            stack.callback(SWITCHES.ip, f"link set {lost.name}-und up")
            stack.enter_context(racks.silenced(lost.name, 1, 2))

        _all_arrived(last, cut, 0.02)
        seconds = _wait_routed(racks, heir, _addresses(routers)) - began
        for address, guest in last.items():
            _check_tcp(guest, address)
        _set_ha_links(lost, routers, "off")
        wait_equal([], lambda: lost.netns.show("route show proto 203"), f"{lost.name} to withdraw")
    _set_ha_links(lost, routers, "on")
    racks.wait_converged()
    return seconds


def _addresses(routers: list[Router]) -> set[str]:
    gateways = {router.gateway.ipv4 for router in routers}
    return gateways | {each.address for router in routers for each in router.floating_ips}


def host_loss(bench: Bench, agent: Agent, *, daemon: Daemon) -> None:
    script, count = Script("legacy", ["net1", "net2"]), bench.sizes.announced_addresses
    routers = script.add_routers(-(-count // _ADDRESSES_PER_ROUTER), ha=True)
    for number, router in enumerate(routers, 1):
        router.vr_id = number
        # Each has its gateway address and a floating IP already.
        for _ in range(count // len(routers) - 2):
            script.add_floating_ip(router, script.add_vm(router))
    addresses, samples = _addresses(routers), []
    with _racks(bench, script, daemon) as (racks, hosts):
        guests = {}
        for host in hosts:
            host.start()
            host.wait_synced(ids(routers))
            host.connect({router.ha_ports[host.name].device("ha"): _HA_VLAN for router in routers})
            host.connect({router.gateway.device("qg"): EXTERNAL_VLAN for router in routers})
            guests[host] = {router: _boot_guest(host, script, router) for router in routers}
            # The first host has every router before the second starts.
            _wait_routed(racks, hosts[0], addresses)
        lost, heir = hosts
        for _ in range(bench.sizes.samples):
            wait_for(
                lambda heir=heir: all(_hears_vrrp(heir, router) for router in routers),
                "the standbys to listen",
            )
            wait_for_calm()
            _wait_routed(racks, lost, addresses)
            samples.append(_lose(racks, lost, heir, guests[heir]))
            lost, heir = heir, lost
    bench.record(f"announced.host_loss_s.{daemon}", agent, len(addresses), samples)


def _hears_vrrp(host: BenchHost, router: Router) -> bool:
    return ":0070 " in host.namespace(router.qrouter).run("cat", "/proc/net/raw")
