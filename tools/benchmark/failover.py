"""The gap in traffic when an HA router's active member loses its HA link."""

import time

from lab import probes
from lab.config import Config
from lab.fabric import OUTSIDE
from lab.hosts import Agent
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.functional.support.resources import Router
from tools.benchmark.bench import Bench
from tools.benchmark.machine import EXTERNAL_VLAN, BenchHost
from tools.benchmark.replay import Script

FAST_ADVERT_INTERVAL = 0.1
_HA_VLAN, _TENANT_VLAN = 2, 3


def _holders(hosts: list[BenchHost], router: Router) -> list[BenchHost]:
    return [host for host in hosts if router.gateway.ipv4 in host.namespace(router.qrouter).addresses()]


def _gap(hosts: list[BenchHost], router: Router, interval: float) -> float:
    address = router.floating_ips[0].address
    wait_equal(1, lambda: len(_holders(hosts, router)), "one active member")
    # The standby must have heard the active member, or its timer would be running already.
    time.sleep(1.25 * interval)
    (active,) = _holders(hosts, router)
    wait_for(lambda: probes.ping(OUTSIDE, address), "the floating IP to answer")
    namespace, device = active.namespace(router.qrouter), router.ha_ports[active.name].device("ha")
    with Pinger(OUTSIDE, address) as pinger:
        namespace.ip(f"link set {device} carrier off")
        others = [host for host in hosts if host is not active]
        wait_equal(others, lambda: _holders(hosts, router), "the standby to take over")
        wait_for(lambda: probes.ping(OUTSIDE, address), "the floating IP to answer again")
    namespace.ip(f"link set {device} carrier on")
    return pinger.longest_gap


def failover(bench: Bench, agent: Agent, *, fast: bool) -> None:
    script = Script("legacy", ["net1", "net2"])
    (router,) = script.add_routers(1, ha=True)
    bench.serve(script)
    extra: Config = {"l3agent": {"ha_vrrp_fast_advert_int": FAST_ADVERT_INTERVAL}} if fast else {}
    with bench.host("net1", agent, extra) as first, bench.host("net2", agent, extra) as second:
        hosts, inner, vm = [first, second], router.interfaces[0], script.vms[router][0]
        for host in hosts:
            if fast:
                # Or cached flows lead to the old member for up to 0.5 s.
                host.vsctl("set Open_vSwitch . other_config:max-revalidator=100")
            host.start()
        for host in hosts:
            host.wait_synced([router.id])
            host.connect(
                {
                    router.ha_ports[host.name].device("ha"): _HA_VLAN,
                    inner.device("qr"): _TENANT_VLAN,
                    router.gateway.device("qg"): EXTERNAL_VLAN,
                }
            )
        first.boot_guest(_TENANT_VLAN, vm.mac, [vm.ipv4], inner.ipv4)
        interval = FAST_ADVERT_INTERVAL if fast else 2
        rounds = bench.sizes.samples if fast else min(bench.sizes.rounds, 3)
        gaps = [_gap(hosts, router, interval) for _ in range(rounds)]
    bench.record(f"failover_s.{'fast' if fast else 'default'}", agent, 1, gaps)
