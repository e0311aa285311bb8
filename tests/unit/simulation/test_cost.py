"""What the agent does follows what has changed, not how much there is."""

import random

from l3agent.agent import sync
from l3agent.agent.tracker import Priority
from l3agent.config import settings
from tests.unit.simulation.world import HOST, SimulationTestCase


class NeighbourTest(SimulationTestCase):
    def start(self):
        self.build(plugin=True)
        self.network = (router := self.router(1, distributed=True)).interfaces[0].network
        self.world.start()
        self.world.settle()
        self.host.passes.clear()
        return router

    def tell_of(self, router, ip, mac, method="add_arp_entry"):
        table = {"subnet_id": self.network.subnets[0].id, "ip_address": ip, "mac_address": mac}
        getattr(self.world.classic, method)({}, payload={"router_id": router.id, "arp_table": table})
        self.world.run_for(0.1)

    def test_a_new_neighbour_costs_one_pass_and_is_saved_before_it(self):
        router, saved = self.start(), []
        self.host.fault = lambda job: saved.append(repr(self.world.saved[router.qrouter])) or ()
        self.tell_of(router, "10.1.9.9", "fa:16:3f:00:00:01")
        self.world.settle()
        self.assertEqual([True], ["10.1.9.9" in text for text in saved])


class FloodTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        # More routers than the fetches in flight can hold, so that a queue forms.
        self.build(mode="legacy", sync_batch_size=8)
        self.quiet, *self.noisy = (self.router() for _ in range(101))
        self.world.start()
        self.world.settle()
        self.chance = random.Random(0)

    def flood(self, seconds):
        for _ in range(int(500 * seconds)):
            self.world.notify(self.chance.choice(self.noisy))
            self.world.run_for(0.002)

    def seconds_until_programmed(self, router):
        router.enable_snat, began = not router.enable_snat, self.world.loop.now()
        self.world.notify(router)
        while self.host.namespaces[router.qrouter].nat.gateway.snat != router.enable_snat:
            self.assertLess(self.world.loop.now() - began, 10)
            self.flood(0.002)
        return self.world.loop.now() - began

    def test_a_router_that_has_changed_goes_ahead_of_those_that_were_only_named(self):
        self.host.duration = lambda jobs: 0.004 * len(jobs)
        self.world.notify(*self.noisy)
        self.world.run_for(0.1)
        self.assertLess(30, self.world.agent.due.backlog())
        for router in (self.quiet, self.noisy[-1]):
            self.assertLess(self.seconds_until_programmed(router), 0.05)

    def test_it_is_also_fetched_ahead_of_them_when_the_server_cannot_keep_up(self):
        self.line.latency = lambda _, arguments: 0.002 + 0.02 * len(arguments.get("router_ids") or ())
        self.flood(10)
        for _ in range(5):
            self.assertLess(self.seconds_until_programmed(self.quiet), 0.1)
        self.assertLess(self.seconds_until_programmed(self.noisy[0]), 5)

    def test_routers_that_give_way_are_fetched_one_batch_at_a_time_and_hold_up_no_recheck(self):
        self.line.latency = lambda *_: 0.05
        self.flood(5)
        # The message comes before the commit, so only the recheck finds the change.
        self.world.notify(self.quiet)
        self.flood(1)
        self.quiet.enable_snat, batches = not self.quiet.enable_snat, set()
        for _ in range(300):
            self.flood(0.01)
            batches.add(sum(f.priority is Priority.REPAIR for f in self.world.agent.queue.in_flight))
        self.assertEqual(1, max(batches))
        self.assertEqual(self.quiet.enable_snat, self.host.namespaces[self.quiet.qrouter].nat.gateway.snat)


class RestTest(SimulationTestCase):
    def checks_per_hour(self, routers):
        self.build(mode="legacy")
        self.world.conf.clear_override("drift_check_interval", "l3agent")
        for _ in range(routers):
            self.router()
        self.world.start()
        self.world.run_for(400)
        self.host.passes.clear()
        self.world.run_for(3600)
        self.assertEqual(routers, len({job.name for _, job in self.host.passes}))
        return len(self.host.passes)

    def test_by_default_a_large_host_checks_no_more_often_than_a_smaller_one(self):
        self.patch(settings, "_DRIFT_CHECK_INTERVAL", 100)
        self.patch(settings, "_DRIFT_CHECK_SPACING", 10)
        for routers in (10, 60):
            checks = self.checks_per_hour(routers)
            self.assertAlmostEqual(400, checks, delta=50)

    def test_a_resync_that_brings_no_news_costs_no_pass(self):
        self.build(mode="legacy", resync_interval=600)
        self.router()
        self.world.start()
        self.world.run_for(3600)
        self.assertLess(4, len(self.line.made("sync_routers")))
        self.assertEqual(1, len(self.host.passes))

    def test_on_a_large_host_the_routers_take_turns_to_read_their_subnets_ports(self):
        self.patch(sync, "_IN_FULL_PER_RESYNC", 8)
        self.build(resync_interval=600)
        routers = [self.router(1, distributed=True) for _ in range(24)]
        self.world.start()
        self.world.run_for(60)
        self.line.calls.clear()
        ports = [self.neutron.port(router.interfaces[0].network, HOST) for router in routers]
        # Three resyncs have ended by then, and a sixth has not begun.
        self.world.run_for(2550)
        self.assertLessEqual(len(self.line.made("get_ports_by_subnet")), 2 * len(routers))
        for router, port in zip(routers, ports, strict=True):
            neighbours = self.host.namespaces[router.qrouter].layout.neighbours
            self.assertIn(port.ipv4, [entry.ip for entry in neighbours])
