"""Messages that come before the commit, routers that are too large, and jobs that kill the dataplane."""

from l3agent.errors import DataplaneEnded
from l3agent.routers import screening
from l3agent.state.namespace import Namespace
from tests.unit.simulation.world import HOST, SimulationTestCase


class EarlyMessageTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        self.build(mode="legacy", extensions=("port_forwarding",))
        self.one = self.router(floating_ips=1)
        self.world.start()
        self.world.settle()
        self.line.calls.clear()

    def wanted(self):
        return self.host.namespaces[self.one.qrouter]

    def fetches(self):
        return len(self.line.made("sync_routers"))

    def test_routes_that_are_announced_before_their_commit_cost_one_more_fetch_in_all(self):
        for number in range(50):
            self.world.notify(self.one)
            self.world.run_for(0.2)
            self.one.routes.append((f"10.9.{number}.0/24", "10.1.0.9"))
            self.world.run_for(0.1)
        self.world.run_for(3)
        self.assertEqual(
            50, sum(route.destination.startswith("10.9.") for route in self.wanted().layout.routes)
        )
        self.world.settle()
        self.assertEqual(51, self.fetches())

    def test_changes_that_are_seen_cost_none(self):
        for number in range(10):
            self.one.routes.append((f"10.9.{number}.0/24", "10.1.0.9"))
            self.world.notify(self.one)
            self.world.run_for(number)
        self.world.settle()
        self.assertLessEqual(self.fetches(), 10)

    def test_a_status_that_has_changed_meanwhile_explains_no_message(self):
        self.one.gateway.status = self.one.floating_ips[0].status = "DOWN"
        self.world.notify(self.one)
        self.world.run_for(1)
        self.one.routes.append(("10.9.0.0/24", "10.1.0.9"))
        self.world.run_for(2)
        self.assertIn("10.9.0.0/24", [route.destination for route in self.wanted().layout.routes])

    def test_a_slow_server_gets_longer_to_commit(self):
        self.line.latency = lambda name, arguments: 4
        self.world.notify(self.one)
        self.world.run_for(10)
        self.one.routes.append(("10.9.0.0/24", "10.1.0.9"))
        self.world.settle()
        self.assertIn("10.9.0.0/24", [route.destination for route in self.wanted().layout.routes])

    def test_a_forwarding_whose_deletion_is_pushed_before_its_commit_goes(self):
        address = self.one.add_floating_ip()
        for commit_takes in (0.2, 3):
            rule = self.neutron.forward(address, "tcp", 22, "10.1.0.9", 22)
            self.world.push(rule)
            self.world.settle()
            self.assertEqual(1, len(self.wanted().nat.forwardings))
            self.world.push(rule)
            self.world.run_for(commit_takes)
            self.neutron.objects["PortForwarding"].clear()
            self.world.run_for(2)
            self.assertEqual((), self.wanted().nat.forwardings)


class CostTest(SimulationTestCase):
    def test_a_small_router_does_not_wait_for_large_ones_that_came_first(self):
        self.build(mode="legacy", extensions=("port_forwarding",))
        small, large = self.router(), [self.router() for _ in range(10)]
        self.world.start()
        self.world.settle()
        names = {router.qrouter for router in large}
        self.host.duration = lambda jobs: 0.005 + 0.2 * sum(job.name in names for job in jobs)
        for router in large:
            self.neutron.forward(router.add_floating_ip(), "tcp", "1:1000", "10.1.0.9", "2:1001")
        self.world.notify(*large)
        self.world.run_for(0.15)
        for _ in range(10):
            small.enable_snat = not small.enable_snat
            self.world.notify(small)
            self.world.run_for(0.05)
            self.assertEqual(small.enable_snat, self.host.namespaces[small.qrouter].nat.gateway.snat)
            self.assertLessEqual(len(self.world.agent.passes.batches.in_flight), 2)
        self.world.settle()
        self.assertEqual([1] * 10, [len(self.host.namespaces[name].nat.forwardings) for name in names])

    def test_floating_ips_beyond_the_limit_are_in_error_and_push_out_none_that_works(self):
        self.patch(screening, "MAX_FLOATING_IPS", 5)
        self.build(mode="legacy")
        router = self.router(floating_ips=5)
        self.world.start()
        self.world.settle()
        for _ in range(20):
            router.add_floating_ip(self.neutron.port(router.interfaces[0].network, HOST))
        self.world.notify(router)
        self.world.settle()
        self.assertEqual(["ACTIVE"] * 5 + ["ERROR"] * 20, [ip.status for ip in router.floating_ips])
        slot = self.world.agent.tracker.routers[router.qrouter]
        self.assertEqual({ip.id for ip in router.floating_ips[5:]}, {item.id for item in slot.left_out})
        self.assertEqual((5, ()), (len(slot.applied.nat.floating), slot.errors))


class KillerTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        self.build(mode="legacy", drift_check_interval=300, resync_interval=600)
        self.others = [self.router() for _ in range(6)]
        self.killer = self.router()
        self.neutron.routers.insert(3, self.neutron.routers.pop())
        self.deaths = 0

    def kills(self, job):
        return job.name == self.killer.qrouter and isinstance(job, Namespace) and job.nat.gateway.snat

    def assert_set_aside_until_it_changes(self):
        self.world.start()
        self.world.run_for(2000)
        slots = self.world.agent.tracker.routers
        self.assertEqual(3, self.deaths)
        self.assertEqual([self.killer.qrouter], [name for name, slot in slots.items() if slot.errors])
        self.assertIn("set aside", slots[self.killer.qrouter].errors[0])
        self.assertEqual(1, self.log.output.count(f"ERROR {self.killer.qrouter}: the dataplane died"))
        self.assertEqual({router.qrouter for router in self.others}, set(self.host.namespaces))
        self.assertTrue(self.world.agent.synced)

        self.killer.enable_snat = False
        self.world.notify(self.killer)
        self.world.run_for(5)
        self.assertEqual((), slots[self.killer.qrouter].errors)
        self.assertIn(self.killer.qrouter, self.host.namespaces)

    def test_one_that_kills_during_its_call(self):
        def submit(jobs, submit=self.host.submit):
            if any(map(self.kills, jobs)):
                self.deaths += 1
                raise DataplaneEnded("the dataplane process ended")
            return submit(jobs)

        self.host.submit = submit
        self.assert_set_aside_until_it_changes()

    def test_one_that_kills_while_it_goes_on_in_the_background(self):
        def die():
            self.deaths += 1
            self.host.die()

        def wait(job):
            if self.kills(job):
                self.world.loop.after(2, die)
            return 3 if self.kills(job) else 0

        self.host.wait = wait
        self.assert_set_aside_until_it_changes()


class RebindingTest(SimulationTestCase):
    """A stock server does not list a port while it binds it again."""

    def setUp(self):
        super().setUp()
        self.build()
        self.one = self.router(distributed=True)
        self.vm = self.neutron.port(self.one.interfaces[0].network, "cmp1")
        self.world.start()
        self.world.settle()

    def is_neighbour(self, wanted):
        return self.vm.ipv4 in {entry.ip for entry in wanted.layout.neighbours}

    def fetch_while_unbound(self):
        self.vm.host = None
        self.world.agent.sync.request_full()
        self.world.run_for(1)

    def test_a_neighbour_stays_throughout(self):
        self.host.passes.clear()
        self.fetch_while_unbound()
        self.vm.host = "cmp2"
        self.world.settle()
        passes = [job for _, job in self.host.passes if job.name == self.one.qrouter]
        self.assertTrue(all(map(self.is_neighbour, [*passes, self.host.namespaces[self.one.qrouter]])))

    def test_one_that_stays_away_goes(self):
        self.fetch_while_unbound()
        self.world.run_for(6)
        self.assertFalse(self.is_neighbour(self.host.namespaces[self.one.qrouter]))
