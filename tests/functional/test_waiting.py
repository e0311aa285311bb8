"""Whatever hangs delays only the work that needs it."""

import os
import shutil
import signal
import threading

import fixtures

from l3agent.dataplane.driver import Driver
from l3agent.dataplane.nftables.session import Sessions
from l3agent.features.ha.driver import HaDriver
from l3agent.state.namespace import Change
from lab.waiting import wait_equal, wait_for
from tests.functional import handmade
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.operations import ask, operate
from tests.functional.support.sites import PATIENT
from tests.functional.support.switch import Switch


class WaitingTestCase(CloudTestCase):
    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(l3agent={"ha_vrrp_fast_advert_int": 0.1})
        self.external = self.cloud.network("203.0.113.0/24")
        self.stuck, self.other = (
            self.cloud.router(self.external, self.cloud.network("10.1.1.0/24"), hosts=[self.host])
            for _ in "ab"
        )

    def assert_the_other_router_goes_on(self):
        """First in the same batch as the one that is stuck, then by itself, and then in a repair."""
        edge = self.host.namespace(self.other.qrouter)
        for routers in ([self.stuck, self.other], [self.other]):
            floating = self.other.add_floating_ip(self.neutron.port(self.other.interfaces[0].network))
            self.host.classic.routers_updated({}, routers=[router.id for router in routers])
            wait_equal("ACTIVE", lambda floating=floating: floating.status, "the floating IP", PATIENT)
        edge.ip(f"address flush dev {self.other.gateway.device('qg')}")
        wait_for(lambda: floating.address in edge.addresses(), "the repair", PATIENT)


class SwitchTest(WaitingTestCase):
    def freeze(self, program, timeout):
        switch = self.useFixture(Switch(self.host))
        self.host.configure({"OVS": {"ovsdb_timeout": timeout}})
        self.host.apply()
        self.host.start_agent()
        (self.pid,) = handmade.processes(program, str(switch.directory))
        os.kill(self.pid, signal.SIGSTOP)
        self.addCleanup(self.thaw)
        self.port = self.stuck.add_interface(self.cloud.network("10.1.2.0/24"))

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def assert_it_resumes(self):
        self.thaw()
        wait_for(
            lambda: self.port.ipv4 in self.host.namespace(self.stuck.qrouter).addresses(), "the port", 60
        )

    def test_a_hung_ovsdb_server(self):
        self.freeze("ovsdb-server", 600)
        self.assert_the_other_router_goes_on()
        self.assert_it_resumes()

    def test_a_hung_ovs_vswitchd(self):
        self.freeze("ovs-vswitchd", 600)
        self.assert_the_other_router_goes_on()
        self.assert_it_resumes()

    def test_the_wait_for_ovsdb_ends_with_its_timeout(self):
        self.freeze("ovsdb-server", 3)
        self.host.classic.routers_updated({}, routers=[self.stuck.id])
        wait_for(lambda: "OVSDB does not answer within 3 s" in self.log.output, "the cause", PATIENT)
        self.assert_it_resumes()


class DaemonTest(WaitingTestCase):
    def test_a_daemon_that_is_slow_to_start(self):
        gate, wrapper = self.cloud.directory / "gate", self.cloud.directory / "radvd"
        wrapper.write_text(
            f'#!/bin/sh\nuntil [ -e {gate} ]; do sleep 0.05; done\nexec {shutil.which("radvd")} "$@"\n'
        )
        wrapper.chmod(0o755)
        self.addCleanup(gate.touch)
        self.useFixture(fixtures.EnvironmentVariable("PATH", f"{self.cloud.directory}:{os.environ['PATH']}"))
        self.host.start_agent()
        self.stuck.add_interface(self.cloud.network("2001:db8:1::/64"))
        self.cloud.wire()
        self.assert_the_other_router_goes_on()
        self.assertTrue(handmade.processes(str(wrapper)))
        gate.touch()
        wait_for(lambda: "add daemon radvd" in self.log.output, "the pass to be logged", PATIENT)

    def test_a_driver_is_told_of_each_ha_transition(self):
        roles = [None]

        class Follower(Driver):
            def plan(self, work, wanted):
                new = wanted.vrrp and work.primary != roles[-1]
                return (
                    [Change("change", "daemon", "follower", lambda: roles.append(work.primary))]
                    if new
                    else []
                )

        self.stuck.ha = True
        self.host.engine.host.drivers.append(Follower(self.host.engine.host))
        self.host.start_agent()
        wait_equal([None, False, True], lambda: roles, "the promotion", PATIENT)
        self.host.call(self.host.driver(HaDriver).set_drained, self.stuck.qrouter, True)
        wait_equal([None, False, True, False], lambda: roles, "the demotion", PATIENT)


class LivenessTest(WaitingTestCase):
    def assert_not_live(self, words):
        wait_for(lambda: not ask(self.host, "status")["live"], "the probe to fail", PATIENT)
        self.assertIn(words, ask(self.host, "status")["reasons"][0])

    def test_a_thread_of_the_dataplane_dies(self):
        self.patch(threading, "excepthook", lambda _: None)
        self.patch(Sessions, "_close_when_due", lambda _: 1 / 0)
        self.host.restart()
        operate(self, self.host)
        self.assert_not_live("a thread has ended: The closer of netfilter sockets")
