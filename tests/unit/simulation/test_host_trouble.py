"""A host that is busy, fails or is tampered with."""

import sys

from l3agent.agent import decider, fetcher
from l3agent.model.values import Cidr
from l3agent.state.namespace import Difference, Failure
from tests.unit.simulation.world import HOST, SimulationTestCase


class StatusTest(SimulationTestCase):
    def test_a_quick_disable_and_enable_keeps_the_ha_state(self):
        world = self.build()
        router = self.router(ha=True)
        world.start()
        world.settle()
        self.host.set_role(router.edge, True)
        world.settle()
        self.host.duration = lambda jobs: 5
        world.notify(router)
        world.run_for(1)
        for router.admin_state_up in (False, True):
            router.ha_states.clear()
            world.notify(router)
            world.run_for(1)
        world.settle()
        self.assertEqual((True, "active"), (self.host.roles[router.edge], router.ha_states[HOST]))

    def statuses_after(self, failure, *, built_before=False):
        """Of two floating IPs. `failure` is made from the first."""
        world = self.build()
        router = self.router(2, distributed=True)
        world.start()
        if built_before:
            world.settle()
        self.host.fault = lambda job: [failure(router.floating_ips[0])] if job.name == router.qrouter else []
        self.host.damage(router.qrouter)
        world.run_for(60)
        return [ip.status for ip in router.floating_ips]

    def test_a_failed_exit_rule_is_its_own_floating_ips_error(self):
        def rule(ip):
            return Failure("no", Difference("add", "rule", "a rule", prefix=Cidr(f"{ip.port.ipv4}/32")))

        self.assertEqual(["ERROR", "ACTIVE"], self.statuses_after(rule))

    def test_other_failures_are_no_floating_ips_error(self):
        port = Difference("add", "port", "another port", "qr-00000000-00")
        helper = Difference("add", "nft element", "a helper", feature="conntrack_helper")
        for change in (port, helper):
            self.assertEqual(["ACTIVE"] * 2, self.statuses_after(lambda ip, c=change: Failure(ip.address, c)))
        self.assertEqual(["ACTIVE"] * 2, self.statuses_after(lambda ip: Failure("a read"), built_before=True))


class LostWorkTest(SimulationTestCase):
    def test_an_unexpected_exception_in_a_worker_loses_nothing(self):
        for owner, name in ((decider.Decider, "decide"), (fetcher.Fetcher, "fetch")):
            world, works = self.build(drift_check_interval=45), getattr(owner, name)
            router = self.router(1)
            self.patch(owner, name, lambda *_: 1 / 0)
            world.start()
            world.run_for(10)
            self.patch(owner, name, works)
            world.run_for(60)
            self.assertEqual("ACTIVE", router.floating_ips[0].status)
            self.host.damaged.add(router.qrouter)
            world.run_for(46)
            self.assertEqual(set(), self.host.damaged)


class WaitingTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        self.build()
        self.slow, self.other = [self.router() for _ in range(30)], self.router()
        self.world.start()
        self.world.settle()

    def assert_the_other_router_does_not_wait(self):
        self.world.notify(*self.slow, self.other)
        self.world.run_for(1)
        floating = self.other.add_floating_ip(self.neutron.port(self.other.interfaces[0].network))
        self.world.notify(self.other)
        self.world.run_for(1)
        self.assertEqual("ACTIVE", floating.status)

    def test_passes_that_wait_for_the_switch_hold_up_no_other(self):
        self.host.wait = lambda job: 0 if job.name == self.other.qrouter else 100
        self.assert_the_other_router_does_not_wait()

    def test_nor_does_a_huge_router(self):
        self.slow = [self.router(2500)]
        self.host.duration = lambda jobs: 100 if any(j.name == self.slow[0].qrouter for j in jobs) else 0.01
        self.assert_the_other_router_does_not_wait()


class FanoutTest(SimulationTestCase):
    def lines_run_for_a_push(self, routers):
        world = self.build(extensions=("fip_qos",))
        for _ in range(routers):
            self.router()
        world.start()
        world.settle()
        self.neutron.qos_policy(egress=1)
        lines = []

        def count(frame, event, _):
            lines.append(event)
            return count

        sys.settrace(count)
        try:
            world.push(self.neutron.objects["QosPolicy"][0])
            world.run_for(0)
        finally:
            sys.settrace(None)
        return len(lines)

    def test_a_message_for_another_host_costs_the_same_with_any_number_of_routers(self):
        self.lines_run_for_a_push(1)
        self.assertLess(self.lines_run_for_a_push(200), self.lines_run_for_a_push(2) + 50)


class FightTest(SimulationTestCase):
    def test_a_program_that_keeps_undoing_our_work_is_named_and_backed_off_from(self):
        world = self.build()
        router, other = self.router(), self.router()
        world.start()
        world.settle()
        self.host.passes.clear()
        for _ in range(6000):
            self.host.damage(router.qrouter, "NetworkManager")
            world.run_for(0.1)
        self.assertLess(len(self.host.passes), 25)
        self.assertEqual(
            1, self.log.output.count(f"NetworkManager keeps undoing our work in {router.qrouter}")
        )
        self.host.damage(other.qrouter)
        world.run_for(1)
        self.assertNotIn(other.qrouter, self.host.damaged)
        world.run_for(125)
        self.assertEqual(set(), self.host.damaged)
        self.host.damage(router.qrouter)
        world.run_for(1)
        self.assertEqual(set(), self.host.damaged)
