"""A standby tests its uplink and its way to the VMs, and a handover goes only where the router will work."""

import concurrent.futures
import re
import socket
import urllib.request

from l3agent.dataplane.daemons.programs import is_stopped
from l3agent.features.ha import handover, roles
from l3agent.features.ha.driver import HaDriver
from l3agent.features.ha.feature import HandOver, Handover, Rehearse
from lab.probes import ping
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import FAST, Capture, HaTestCase
from tests.functional.support.operations import ask, operate, run
from tests.tiers import release

PORT = 9102


class FitnessTestCase(HaTestCase):
    def start(self, **options):
        self.patch(roles, "_SHORTEST_PERIOD", 1)
        self.build(**options)
        for host in self.members:
            operate(self, host)
        self.wait_for_traffic()
        self.wait_until_fit(*self.members[1:])

    def put(self, question, host, drain=True):
        driver = host.driver(HaDriver)
        order = Handover(self.router.edge, driver._planned[self.router.edge], drain)
        return host.call(driver.answer, question([order])).get(self.router.edge)


class FitnessTest(FitnessTestCase):
    def metric(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with self.second.call(opener.open, f"http://127.0.0.1:{PORT}/metrics", timeout=30) as reply:
            line = rf'l3agent_ha_standby_fit{{router_id="{self.router.id}"}} (\S+)'
            return float(re.search(line, reply.read().decode())[1])

    def test_each_lost_way_is_named_and_no_router_is_handed_there(self):
        self.start(timers={"l3agent": FAST["l3agent"] | {"metrics_port": PORT}})
        self.assertEqual(1, self.metric())
        faults = {
            self.external: f"the gateway 203.0.113.1 does not answer on {self.router.gateway.device('qg')}",
            self.red: "the VM",
        }
        for network, reason in faults.items():
            self.silence(self.second, network)
            # A test before a handover does not wait for the standby's own verdict.
            refusal = self.put(HandOver, self.first)
            self.assertIn(f"the standby on second is unfit: {reason}", refusal.reason)
            self.assertEqual((False, False), (refusal.was_undone, refusal.is_outage))
            self.assertEqual("unfit", self.put(Rehearse, self.first).state)
            wait_equal("unfit", lambda: self.fitness(self.second)[0], "the verdict", 30)
            self.assertIn(reason, self.fitness(self.second)[1])
            self.assertIn("unfit", run(self.second, "status", "--unhealthy")[1])
            self.assertEqual(0, self.metric())
            self.assertTrue(self.is_active(self.first) and ping(self.vm, FAR[4], 5))
            self.restore(self.second, network)
            self.wait_until_fit(self.second)
        self.assertIsNone(self.put(HandOver, self.first))
        self.wait_until_active(self.second)
        self.wait_for_traffic()


class DistributedFitnessTest(FitnessTest):
    distributed = True


class ChoiceTest(FitnessTestCase):
    def test_vrrp_and_a_handover_pass_over_an_unfit_standby(self):
        self.start(members=3)
        third = self.members[2]
        # It has the highest address, which wins between equals.
        self.silence(third, self.red)
        wait_equal(10, lambda: self.priority(third), "a lower priority", 30)
        self.assertIsNone(self.put(HandOver, self.first, drain=False))
        self.wait_until_active(self.second)
        wait_equal(50, lambda: self.priority(self.first), "the usual priority", 30)
        # The reload has restarted its timer.
        self.wait_for_adverts(5)
        self.fail_over(self.second, self.first)
        self.wait_for_traffic()
        self.restore(third, self.red)
        wait_equal(50, lambda: self.priority(third), "the usual priority", 30)

    def test_a_vm_that_is_shut_off_makes_no_standby_unfit(self):
        self.start()
        for vm in (self.vm, self.public):
            vm.ip("link set eth0 down")
        reason = "its way to the VMs is not tested: the VMs are idle, or none answers the active member"
        wait_equal(("unknown", reason), lambda: self.fitness(self.second), "the verdict", 30)
        self.assertNotIn("is unfit", self.log.output)

    def test_no_probe_could_pass_for_a_conflict_in_a_vm(self):
        self.start()
        with Capture(self.vm) as heard:
            self.assertEqual("fit", self.put(Rehearse, self.first).state)
            senders = {socket.inet_ntoa(f[28:32]) for f in heard.frames() if f[12:14] == b"\x08\x06"}
        self.assertLessEqual({port.ipv4 for port in self.router.ha_ports.values()}, senders)
        self.assertNotIn("0.0.0.0", senders)

    def test_beside_a_stock_active_member_only_the_uplink_is_tested(self):
        self.start()
        self.first.stop()
        reason = "its way to the VMs is not tested: no active l3agent names a VM to ask"
        wait_equal(("unknown", reason), lambda: self.fitness(self.second), "the verdict", 30)
        self.silence(self.second, self.external)
        port = self.router.gateway.device("qg")
        reason = f"neither the gateway nor the active member answers on {port}"
        wait_equal(("unfit", reason), lambda: self.fitness(self.second), "the verdict", 30)

    def test_a_garbled_note_changes_nothing(self):
        self.start()
        header = b"l3a\1" + bytes([self.router.vr_id])
        texts = (
            b"",
            b"\xff\xfe",
            b"[" * 1200,
            b"{}",
            b'{"type":"Survey","serial":1,"period":-1,"witnesses":[]}',
        )
        with self.edge(self.first).socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sender:
            for text in texts:
                sender.sendto(
                    header + text, (self.router.ha_ports["first"].device("ha"), 0x88B5, 0, 0, b"\xff" * 6)
                )
        self.assertEqual("fit", self.put(Rehearse, self.first).state)
        self.assertNotIn("ERROR", self.log.output)


class HandoverTest(FitnessTestCase):
    def take_back(self, **options):
        """A stock standby cannot be tested beforehand."""
        self.start(**options)
        self.second.stop()
        self.silence(self.second, self.external)
        self.assertEqual("unknown", self.put(Rehearse, self.first).state)
        refusal = self.put(HandOver, self.first)
        self.assertIn(f"does not answer on {self.router.gateway.device('qg')}", refusal.reason)
        self.assertEqual((True, False), (refusal.was_undone, refusal.is_outage))
        self.wait_until_active(self.first)
        self.wait_for_traffic()
        wait_equal(50, lambda: self.priority(self.first), "the usual priority", 30)
        self.assertEqual("active", ask(self.first, "status")["components"][0]["ha_state"])

    def test_a_router_that_does_not_work_on_its_new_host_is_taken_back(self):
        self.take_back()

    @release
    def test_the_same_with_default_timers(self):
        self.take_back(timers={})

    @release
    def test_the_same_under_ah(self):
        self.take_back(timers={}, ha_vrrp_auth_type="AH", ha_vrrp_auth_password="secret")

    def test_vrrp_goes_on_if_the_agent_gets_no_further(self):
        """Whatever the agent would do next is held back, as if it had been killed."""
        self.start()
        before, reached, released = self.keepalived(self.first), *(concurrent.futures.Future() for _ in "12")
        resign = handover.MemberHandover._resign

        def resign_and_stall(*arguments):
            reached.set_result(resign(*arguments))
            return released.result(60)

        self.patch(handover.MemberHandover, "_resign", resign_and_stall)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(self.put, HandOver, self.first)
            try:
                self.assertIsNotNone(reached.result(30))
                self.wait_until_active(self.second)
                wait_equal(set(), lambda: self.virtual_addresses(self.first), "a clean standby", 20)
                self.wait_for_traffic()
                self.assertEqual((before, False), (self.keepalived(self.first), is_stopped(before[1])))
                self.fail_over(self.second, self.first)
                wait_for(lambda: ping(self.vm, FAR[4], 0.2), "traffic", 20)
            finally:
                released.set_result(None)
