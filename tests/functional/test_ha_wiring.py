"""keepalived does not run on a port that the switch has not wired, whatever the server says of it."""

import concurrent.futures

from l3agent.agent import offline
from l3agent.config.settings import host_settings
from l3agent.features.ha.driver import HaDriver
from lab.namespaces import run
from lab.waiting import wait_equal, wait_for
from tests.functional.support.ha import HaTestCase
from tests.functional.support.hosts import wait_for_the_watcher
from tests.functional.support.operations import ha_state, operate
from tests.functional.support.switch import Switch


class WiringTest(HaTestCase):
    def setUp(self):
        super().setUp()
        # Slow enough that a standby stays one for the whole test.
        self.host = self.cloud.host("net1", DEFAULT={"ha_vrrp_advert_int": 60})
        self.switch = self.useFixture(Switch(self.host))
        self.addCleanup(self.host.stop)
        self.router = self.cloud.router(self.cloud.network("203.0.113.0/24"), hosts=[self.host], ha=True)
        self.neutron.describe(self.router, "net1")
        self.device = self.router.ha_ports["net1"].device("ha")

    def set_vlan(self, number):
        self.switch.vsctl(f"set Port {self.device} tag={number}")

    def apply(self, patience, on_waiting):
        listed, host = [{"id": self.router.id}], host_settings(self.host.conf)
        how = {"prune": False, "dry_run": False, "wiring_timeout": patience, "on_waiting": on_waiting}
        return self.host.call(
            offline.converge, self.neutron, listed, host, self.host.conf, self.host.engine, **how
        )

    def test_apply_waits_for_the_wiring(self):
        report = self.apply(0, lambda count: None)
        self.assertIn("has not wired the HA port", report.errors[0])
        self.assertEqual((None, None), self.keepalived(self.host))
        waiting = concurrent.futures.Future()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            applied = pool.submit(self.apply, 60, waiting.set_result)
            self.assertEqual(1, waiting.result(60))
            run("ovs-vsctl", f"--db={self.switch.connection}", "set", "Port", self.device, "tag=7")
            self.assertFalse(applied.result().failed)
        self.assertNotIn(None, self.keepalived(self.host))

    def test_the_agent_follows_the_switch(self):
        operate(self, self.host)
        self.assertEqual(("unwired", (None, None)), (ha_state(self.host), self.keepalived(self.host)))
        self.set_vlan(7)
        wait_equal("standby", lambda: ha_state(self.host), "the start", 20)
        self.assertNotIn(None, self.keepalived(self.host))
        # It would hear nobody there, and take over.
        self.set_vlan(4095)
        wait_for(lambda: ha_state(self.host) == "unwired", "the stop", 20)
        self.assertEqual((None, None), self.keepalived(self.host))

    def test_a_port_that_is_wired_late_in_the_first_pass(self):
        plan, once = HaDriver.plan, [7]

        def wiring(*arguments):
            if once:
                self.set_vlan(once.pop())
                wait_for(lambda: self.host.engine.host.interfaces.is_wired(self.device), "the tag", 20)
                wait_for_the_watcher(self.host)
            return plan(*arguments)

        self.patch(HaDriver, "plan", wiring)
        operate(self, self.host)
        wait_equal("standby", lambda: ha_state(self.host), "the start", 20)
