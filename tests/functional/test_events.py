"""Drift is repaired on its event. The full check never comes in these tests."""

import functools
import subprocess
import sys

from l3agent.agent import host_events
from l3agent.agent.tracker import Observer
from l3agent.features.radvd.driver import RadvdDriver
from l3agent.privsep.client import PrivilegedDataplane
from lab.waiting import wait_equal, wait_for
from tests.functional import handmade
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.ha import tap
from tests.functional.support.hosts import holding_up, wait_for_the_watcher
from tests.functional.support.kernel import differences, host_state
from tests.functional.support.sites import EXTENSIONS, PATIENT, seen_as
from tests.functional.support.switch import Switch

FIGHTER = """
import socket, sys, time
from pyroute2 import IPRoute
open("/proc/self/comm", "w").write("meddler")
with IPRoute() as netlink:
    for _ in range(1200):
        for route in netlink.get_default_routes(family=socket.AF_INET):
            netlink.route("del", dst="0.0.0.0/0", proto=route["proto"])
        time.sleep(0.05)
"""


class Passes(Observer):
    def __init__(self, host):
        self.done = []
        host.service.loop.ask(lambda: host.agent.observers.append(self))

    def reconciled(self, done):
        self.done.append(done)

    def repairs(self):
        return "\n".join(str(change) for done in self.done for change in done.outcome.changes)


class EventTestCase(CloudTestCase):
    maxDiff = None

    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(
            DEFAULT={"enable_metadata_proxy": True},
            agent={"extensions": EXTENSIONS},
            l3agent={"drift_check_interval": 10**9, "ha_vrrp_fast_advert_int": 0.1},
        )
        self.external = self.cloud.network("203.0.113.0/24", "2001:db8:e::/64")

    def add_router(self, **attributes):
        network = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        router = self.cloud.router(self.external, network, hosts=[self.host], **attributes)
        self.port = self.neutron.port(network, self.host)
        router.add_floating_ip(self.port).qos_policy_id = self.neutron.qos_policy(egress=1000)
        return router

    def start(self):
        self.host.start_agent()
        self.passes = Passes(self.host)

    def assert_repaired(self, damage, expected):
        self.passes.done.clear()
        damage()
        wait_for(lambda: expected in self.passes.repairs(), f"the repair {expected!r}", PATIENT)
        self.host.settle()

    def assert_no_pass_follows(self, marker):
        """Events are handled in their order, so all have been once the marker's damage is repaired."""
        self.passes.done.clear()
        self.host.namespace(marker.qrouter).ip("link set lo down")
        wait_for(lambda: "lo state up" in self.passes.repairs(), "the marker's repair", PATIENT)
        self.host.settle()
        self.assertEqual([marker.qrouter], [done.job.name for done in self.passes.done])

    def live_through_changes(self):
        marker = self.cloud.router(None, hosts=[self.host])
        self.start()
        routers = [self.add_router(), self.add_router(distributed=True)]
        changes = (
            lambda router: None,
            lambda router: setattr(router.interfaces[0].network, "mtu", 1400),
            lambda router: router.add_interface(self.cloud.network("10.1.2.0/24", "2001:db8:2::/64")),
            lambda router: router.floating_ips.clear(),
            lambda router: router.remove_interface(router.interfaces[0].network),
            lambda router: router.set_gateway(None),
            lambda router: setattr(router, "distributed", not router.distributed),
            self.neutron.routers.remove,
        )
        for change in changes:
            with self.neutron.lock:
                for router in routers:
                    change(router)
            self.cloud.notify(*routers)
            self.assert_no_pass_follows(marker)
        self.assertEqual(len(changes), self.log.output.count("Repaired drift"))


class KernelTest(EventTestCase):
    def test_each_kind_of_damage_by_the_unprivileged_agent(self):
        bystander, router = self.add_router(distributed=True), self.add_router(distributed=True)
        self.host.stop()
        flags = ["--config-file", str(self.host.config_file)]
        self.host.engine = self.host.call(PrivilegedDataplane, self.host.conf, flags)
        self.start()
        whole, fip = host_state(self.host), f"fip-{self.external.id}"
        qg, qr, fpr = router.gateway.device("qg"), router.interfaces[0].device("qr"), f"fpr-{router.id[:10]}"
        (table,) = {r["table"] for r in self.host.namespace(fip).show("rule") if r.get("iif") == fpr}
        for name, command, expected in (
            (router.snat, f"ip address del {router.gateway.ipv4}/24 dev {qg}", "add address 203."),
            (router.snat, f"ip address del {router.gateway.ipv6}/64 dev {qg}", "add address 2001:"),
            (router.snat, f"ip address add 2001:db8:9::9/64 dev {qg}", "remove address 2001:db8:9::9"),
            (router.snat, "ip route replace default via 203.0.113.99", "change route 0.0.0.0/0"),
            (router.snat, "ip -6 route del default", "add route ::/0"),
            (router.snat, f"ip link set {qg} mtu 1400", f"change device {qg}"),
            (router.snat, "nft flush chain inet l3agent source_nat", "source_nat"),
            (router.qrouter, "nft delete table inet l3agent-feature-qos", "add nft table"),
            (router.qrouter, f"ip link set {qr} down", f"{qr} state up"),
            (router.qrouter, f"ip link del {qr}", f"add port {qr}"),
            (router.qrouter, f"ip rule del from {self.port.ipv4}", f"add rule from {self.port.ipv4}"),
            (router.qrouter, "ip -6 rule del priority 32766", "add rule from all (IPv6)"),
            (
                router.qrouter,
                f"ip neighbour del {self.port.ipv4} dev {qr}",
                f"add neighbour {self.port.ipv4}",
            ),
            (fip, f"ip route del {router.floating_ips[0].address}", "add route 203."),
            (fip, f"ip route flush table {table}", f"table {table}"),
            (fip, f"ip rule del iif {fpr}", f"iif {fpr}"),
            (fip, f"ip link set {fpr} down", f"{fpr} state up"),
            (None, f"ip link set tap{qr[3:]} nomaster", "it is not on its bridge"),
            (None, f"ip netns delete {router.qrouter}", "add namespace"),
        ):
            place = self.host.namespace(name) if name else self.host
            self.assert_repaired(lambda place=place, command=command: place.run(*command.split()), expected)
            self.assertEqual(
                set(), {bystander.qrouter, bystander.snat} & {d.job.name for d in self.passes.done}
            )
        self.assertEqual([], differences(whole, host_state(self.host)))

    def test_traffic_resumes_after_the_shared_port_is_deleted(self):
        network, outside = self.cloud.network("10.1.1.0/24"), self.cloud.outside(self.external)
        guest = self.cloud.vm(network, self.host)
        floating = self.cloud.router(self.external, network, hosts=[], distributed=True).add_floating_ip(
            guest
        )
        self.start()
        fg = self.neutron.agent_gateways["net1", self.external.id].device("fg")
        fip = self.host.namespace(f"fip-{self.external.id}")
        self.assert_repaired(
            lambda: fip.ip(f"link del {fg}"), f"add route 0.0.0.0/0 via 203.0.113.1 dev {fg} table"
        )
        self.assertEqual(floating.address, seen_as(guest, outside, FAR[4]))

    def test_a_device_that_goes_down_and_up_at_once(self):
        router = self.cloud.router(self.cloud.network("198.18.0.0/24"), hosts=[self.host])
        # Without IPv6 it loses no address, so the device's own two events are all that is heard.
        router.gateway.network.mtu = 1200
        self.start()
        qg = router.gateway.device("qg")

        def blink():
            with holding_up(self.host.engine.loop):
                self.host.namespace(router.qrouter).ip(f"link set {qg} down", f"link set {qg} up")

        self.assert_repaired(blink, "add route 0.0.0.0/0")

    def test_damage_late_in_a_routers_first_pass(self):
        self.add_router(distributed=True)
        self.start()
        fip, plan = self.host.namespace(f"fip-{self.external.id}"), RadvdDriver.plan
        for damage, expected in (
            (lambda router: fip.ip(f"route del {router.floating_ips[0].address}"), "add route 203."),
            (lambda router: fip.ip(f"link set fpr-{router.id[:10]} down"), "state up"),
            (lambda router: self.host.netns.ip(f"link set {tap(router.interfaces[0])} nomaster"), "bridge"),
        ):
            router = self.add_router(distributed=True)
            once = [damage]

            def damaging(driver, work, wanted, router=router, once=once):
                if wanted.name == router.qrouter and once:
                    once.pop()(router)
                    wait_for_the_watcher(self.host)
                return plan(driver, work, wanted)

            def is_repaired(router=router, expected=expected):
                later = [done for done in self.passes.done if done.job.name == router.qrouter][1:]
                return any(expected in str(change) for done in later for change in done.outcome.changes)

            self.patch(RadvdDriver, "plan", damaging)
            self.cloud.notify(router)
            wait_for(is_repaired, f"the repair {expected!r}", PATIENT)

    def test_a_repair_that_is_paused_comes_afterwards(self):
        router = self.add_router()
        self.start()
        self.cloud.pause_repairs()
        self.host.namespace(router.qrouter).ip("route del default")
        wait_for(lambda: self.host.agent.due.waiting, "the event", PATIENT)
        self.host.settle()
        self.assertEqual([], self.passes.done)
        self.assert_repaired(lambda: self.cloud.pause_repairs(False), "add route 0.0.0.0/0")

    def test_our_own_writes_cause_no_pass(self):
        self.live_through_changes()

    def test_each_daemon_is_started_again(self):
        self.host.configure({"DEFAULT": {"ha_conntrackd_enabled": True}})
        self.add_router(ha=True)
        self.start()
        for command in ("radvd -C", "conntrackd -d", "keepalived -P", "haproxy -f"):

            def running(command=command):
                return handmade.processes(command, f"{self.host.state_path}/")

            victims = wait_for(running, command, PATIENT)
            handmade.kill(victims)
            wait_for(
                lambda running=running, victims=victims: running() - victims, f"a new {command}", PATIENT
            )
            self.host.settle()

    def test_a_daemon_that_dies_during_a_pass_is_started_again(self):
        router = self.add_router()
        self.start()
        running = functools.partial(handmade.processes, "radvd -C", f"{self.host.state_path}/")
        victims, plan = wait_for(running, "radvd", PATIENT), RadvdDriver.plan

        def then_it_dies(*arguments):
            changes = plan(*arguments)
            handmade.kill(victims & running())
            wait_for(lambda: not victims & running(), "its end", PATIENT)
            return changes

        self.patch(RadvdDriver, "plan", then_it_dies)
        self.cloud.notify(router)
        wait_for(lambda: running() - victims, "a new radvd", PATIENT)

    def test_a_program_that_fights_us_is_named(self):
        self.patch(host_events, "_FIGHT_AFTER", 3)
        router = self.add_router()
        self.start()
        with self.host.namespace(router.qrouter).entered():
            fighter = subprocess.Popen([sys.executable, "-c", FIGHTER])
        self.addCleanup(fighter.wait)
        self.addCleanup(fighter.kill)
        named = f"meddler (process {fighter.pid}) keeps undoing our work in {router.qrouter} (add route"
        wait_for(lambda: named in self.log.output, "the program's name", 2 * PATIENT)


class Switched:
    def setUp(self):
        super().setUp()
        self.switch = self.useFixture(Switch(self.host, ovs_use_veth=self.use_veth))

    def test_a_port_that_is_deleted_or_altered_in_the_switch(self):
        port = self.add_router().interfaces[0]
        name = f"tap{port.id[:11]}" if self.use_veth else port.device("qr")
        self.start()
        for command in (f"del-port {name}", f"remove Interface {name} external_ids iface-id"):
            self.assert_repaired(
                lambda command=command: self.switch.vsctl(command), f"port {port.device('qr')}"
            )
            wait_equal(
                port.id,
                lambda: self.switch.rows("Interface", "external_ids").get(name, [{}])[0].get("iface-id"),
                "the row",
                PATIENT,
            )

    def test_our_own_writes_cause_no_pass(self):
        self.live_through_changes()


class InternalPortTest(Switched, EventTestCase):
    use_veth = False


class VethTest(Switched, EventTestCase):
    use_veth = True
