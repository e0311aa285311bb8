"""What the agent does follows what has changed, not how much there is."""

import random

from l3agent.agent.workers import programming
from tests.unit.simulation.fakes import unordered
from tests.unit.simulation.world import HOST, SimulationTestCase


class AmendmentTest(SimulationTestCase):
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

    def test_a_stream_of_amendments_has_a_pass_every_five_seconds_and_one_at_its_end(self):
        router = self.start()
        for _ in range(120):
            port = self.neutron.port(self.network, HOST)
            self.tell_of(router, port.ipv4, port.mac)
        last = self.world.loop.now()
        self.world.settle()
        self.assertEqual(3, len(self.host.passes))
        self.assertLessEqual(118, len(self.host.amendments))
        self.assertTrue(last < self.host.passes[-1][0] <= last + 5)

    def test_what_is_saved_is_never_older_than_the_host(self):
        router, amend, saved_meanwhile = self.start(), self.host.amend, []
        self.host.amend = lambda work: (
            saved_meanwhile.append(router.qrouter in self.world.saved) or amend(work)
        )
        self.tell_of(router, "10.1.9.9", "fa:16:3f:00:00:01")
        self.assertEqual([False], saved_meanwhile)
        self.assertIn("10.1.9.9", repr(self.world.saved[router.qrouter]))

    def test_damage_turns_an_amendment_into_a_pass(self):
        router = self.start()
        self.host.damaged.add(router.qrouter)
        self.tell_of(router, "10.1.9.9", "fa:16:3f:00:00:01")
        self.assertEqual((set(), 1), (self.host.damaged, len(self.host.passes)))

    def test_a_revised_decision_is_the_one_that_would_be_made_anew(self):
        router, chance = self.start(), random.Random(0)
        slot, snat = self.world.agent.tracker.routers[router.qrouter], router.active_snat_ports[0].ipv4
        addresses = [snat, "224.0.0.1", "2001:db8::1", *(f"10.1.9.{number}" for number in range(5))]
        for step in range(300):
            method, mac = chance.choice(["add_arp_entry", "del_arp_entry"]), chance.choice("123")
            self.tell_of(router, chance.choice(addresses), f"fa:16:3f:00:00:0{mac}", method)
            anew = programming.decide(
                slot.decision.source, self.world.settings.host, self.world.agent.features
            )
            self.assertEqual(unordered(anew.wanted), unordered(self.host.namespaces[router.qrouter]), step)


class FloodTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        self.build(mode="legacy")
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

    def test_a_quiet_router_goes_ahead_and_a_noisy_one_waits_about_a_second(self):
        self.line.latency = lambda name, arguments: 0.01 + 0.004 * len(arguments.get("router_ids") or ())
        self.flood(5)
        self.assertLess(self.seconds_until_programmed(self.quiet), 0.05)
        self.assertLess(self.seconds_until_programmed(self.noisy[0]), 1.5)

    def test_it_costs_a_few_fetches_a_second_and_no_pass(self):
        self.flood(5)
        self.line.calls.clear()
        self.host.passes.clear()
        self.flood(5)
        self.assertEqual([], self.host.passes)
        self.assertLessEqual(len(self.line.made("sync_routers")), 10)


class RestTest(SimulationTestCase):
    def checks_per_hour(self, routers, **settings):
        self.build(mode="legacy", **settings)
        for _ in range(routers):
            self.router()
        self.world.start()
        self.world.run_for(400)
        self.host.passes.clear()
        self.world.run_for(3600)
        self.assertEqual(routers, len({job.name for _, job in self.host.passes}))
        return len(self.host.passes)

    def test_by_default_a_large_host_checks_no_more_often_than_a_smaller_one(self):
        for routers in (10, 60):
            checks = self.checks_per_hour(routers, drift_check_interval=100, drift_check_spacing=10)
            self.assertAlmostEqual(400, checks, delta=50)

    def test_a_resync_that_brings_no_news_costs_no_pass(self):
        self.build(mode="legacy", resync_interval=600)
        self.router()
        self.world.start()
        self.world.run_for(3600)
        self.assertLess(4, len(self.line.made("sync_routers")))
        self.assertEqual(1, len(self.host.passes))
