"""Random histories: whatever happens, the host and all that the server was told end up right."""

import functools
import logging
import os
import random

from l3agent.agent import offline
from l3agent.agent.core import fetching
from l3agent.agent.core.fetch_queue import FetchQueue
from l3agent.agent.core.host_events import HostEvents
from l3agent.agent.core.inbox import NotificationInbox
from l3agent.agent.core.reconciling import Reconciling
from l3agent.agent.core.sync import Sync
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.reports.ha_states import HaReports
from l3agent.agent.reports.status_sender import StatusSender
from l3agent.errors import ServerError, ServerTimeout, ServerUnreachable
from l3agent.state.outcome import Failure
from tests.functional.support.histories import History, arp_updates
from tests.unit.simulation.fakes import FakeHost, unordered
from tests.unit.simulation.world import HOST, SimulationTestCase, World

# More finds more: SIMULATION_SEEDS=100000.
SEEDS, STEPS = int(os.environ.get("SIMULATION_SEEDS", 2000)), 10
# Of the server and of the host, for each step, fault and restart.
MOST_CALLS, MOST_PASSES = 12, 6


class Changes(History):
    def change_ha(self, router):
        router.ha = not router.ha
        router.ha_states.clear()

    def create(self):
        (router,) = super().create()
        router.ha = self.random.random() < 0.4
        return [router]


class Story:
    """One history. Most have a sound broker, and then the agent gets no resync."""

    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        self.broker = chance.choice(["sound", "sound", "drops connections", "loses silently"])
        self.world = world = World(
            chance,
            plugin=chance.random() < 0.5,
            mode=chance.choice(["dvr_snat", "dvr_snat", "dvr_snat", "dvr", "legacy"]),
            extensions=chance.choice([(), ("port_forwarding", "fip_qos")]),
            sync_batch_size=chance.choice([1, 2, 64]),
            resync_interval=600 * (self.broker == "loses silently"),
        )
        self.neutron, self.changes = world.neutron, Changes(world.neutron, HOST, chance)
        self.failing, self.slow, self.host_fails = (chance.choice([0, rate]) for rate in (0.15, 0.2, 0.1))
        world.line.latency, world.line.fault, world.host.fault = (
            self.latency,
            self.server_fault,
            self.host_fault,
        )
        world.host.duration = lambda jobs: chance.choice([0.01, 0.01, 0.1, 2])
        world.host.wait = self.switch_wait
        self.events, self.last_arp = STEPS, 0

    def latency(self, name, arguments):
        slow = self.chance.random() < self.slow
        latency = self.chance.choice([1, 5, 20, 70] if slow else [0.01, 0.05, 0.3])
        self.events += latency > 60
        return latency

    def switch_wait(self, job):
        wait = self.chance.choice([1, 12]) if self.chance.random() < self.slow else 0
        self.events += bool(wait)
        return wait

    def server_fault(self, name, arguments):
        if self.chance.random() < self.failing:
            self.events += 1
            raise self.chance.choice([ServerError, ServerTimeout, ServerUnreachable])(f"{name} failed")

    def host_fault(self, job):
        if self.chance.random() < self.host_fails:
            self.events += 1
            yield Failure("the kernel said no")

    def send(self, message, *, in_order=False):
        """The listener keeps ARP updates in their order. The rest come in any, and some twice."""
        loop, chance = self.world.loop, self.chance
        if self.broker != "sound" and chance.random() < 0.2:
            if self.broker == "drops connections":
                self.events += 1
                loop.after(chance.random(), self.world.agent.heartbeat.connection_troubled)
        elif in_order:
            self.last_arp = max(self.last_arp, loop.time + chance.choice([0, 0.02, 0.5])) + 1e-6
            loop.after(self.last_arp - loop.time, message)
        else:
            for _ in range(chance.choice([1, 1, 2])):
                loop.after(chance.choice([0, 0.02, 0.5, 8]), message)

    def change(self):
        world, neutron, chance = self.world, self.neutron, self.chance
        neighbours, forwardings = self.changes.neighbours(), len(neutron.objects["PortForwarding"])
        here, own = set(neutron.routers_on(HOST)), {router: self.own(router) for router in neutron.routers}
        concerned = self.changes.step()
        gone = here - set(neutron.routers_on(HOST))
        for router in concerned:
            if (
                router in here - gone
                and self.changes.last.startswith("change_guest")
                and own[router] == self.own(router)
            ):
                # Only the ARP updates tell of it.
                continue
            if neutron.plugin:
                verb = "removed" if router in gone else "updated"
                for component in ("centralized", "distributed"):
                    method = getattr(world.components, f"{component}_routers_{verb}")
                    self.send(functools.partial(method, {}, router_ids=[router.id]))
            elif router in gone and chance.random() < 0.5:
                self.send(functools.partial(world.classic.router_deleted, {}, router_id=router.id))
            else:
                self.send(functools.partial(world.notify, router))
        for pushed in neutron.objects["PortForwarding"][forwardings:]:
            self.send(functools.partial(world.push, pushed))
        for method, payload in arp_updates(neighbours, self.changes.neighbours()):
            self.send(functools.partial(getattr(world.classic, method), {}, payload=payload), in_order=True)

    def own(self, router):
        """What a guest's arrival or move can change of its router, beside the neighbours."""
        return router in self.neutron.distributed_on(HOST), self.neutron.describe(router, HOST).get(
            "_floatingips"
        )

    def live(self):
        world, chance = self.world, self.chance
        self.changes.create()
        world.start()
        for _ in range(STEPS):
            world.run_for(chance.choice([0, 0.01, 0.1, 0.5, 3, 10]))
            luck = chance.random()
            if luck < 0.05:
                self.events += 2
                world.start()
            elif luck < 0.2 and world.host.roles:
                name = chance.choice(list(world.host.roles))
                world.host.set_role(name, not world.host.roles[name])
            elif luck < 0.3 and world.host.namespaces:
                world.host.damage(chance.choice(list(world.host.namespaces)))
            else:
                self.change()
        world.run_for(10)
        self.failing = self.slow = self.host_fails = 0
        world.settle()
        if self.broker == "loses silently":
            world.run_for(1.25 * 600)
            world.settle()

    def expected_namespaces(self):
        """From the server's tables alone."""
        neutron, mode, names = self.neutron, self.world.settings.host.mode, set()
        for router in (router for router in neutron.routers if router.admin_state_up):
            scheduled = HOST in router.hosts
            if not router.distributed:
                names |= {router.qrouter} if scheduled and mode != "dvr" else set()
            elif mode != "legacy":
                if scheduled and mode == "dvr_snat" and (router.gateway or router.ha):
                    names.add(router.snat)
                if router in neutron.distributed_on(HOST) or (scheduled and not neutron.plugin):
                    names |= {
                        router.qrouter,
                        *([f"fip-{router.gateway.network.id}"] if router.gateway else []),
                    }
        return names

    def faults(self):
        world, neutron, host = self.world, self.neutron, self.world.host
        if set(host.namespaces) != self.expected_namespaces():
            yield f"wrong namespaces: {set(host.namespaces) ^ self.expected_namespaces()}"
        fresh, listed = FakeHost(), [{"id": router.id} for router in neutron.routers]
        offline.converge(neutron, listed, world.settings.host, fresh, prune=True, dry_run=False)
        for name, wanted in fresh.namespaces.items():
            if name in host.namespaces and unordered(wanted) != unordered(host.namespaces[name]):
                yield f"{name} differs from a fresh build"
        if host.damaged:
            yield f"not repaired: {host.damaged}"
        served = {ip.address for wanted in host.namespaces.values() for ip in wanted.nat.floating}
        for router in neutron.routers:
            for ip in router.floating_ips:
                if ip.address in served and ip.port and not ip.port.migrating_to and ip.status != "ACTIVE":
                    yield f"floating IP {ip.address} is {ip.status}"
            if (role := host.roles.get(router.edge)) is not None and router.ha_states.get(
                HOST, "standby"
            ) != ("active" if role else "standby"):
                yield f"the server has the wrong HA state of {router.id}"
        if not world.agent.synced or world.agent.tracker.fetch_errors:
            yield "the agent is not ready"
        calls = sum(name != "report_state" for _, name, _ in world.line.calls)
        if calls > MOST_CALLS * self.events or len(host.passes) > MOST_PASSES * self.events:
            yield f"{calls} calls and {len(host.passes)} passes for {self.events} events"


class HistoriesTestCase(SimulationTestCase):
    def setUp(self):
        super().setUp()
        logging.getLogger("l3agent").setLevel(logging.CRITICAL)

    def faults(self, seeds):
        for seed in seeds:
            self.ids.seed(seed)
            story = Story(seed)
            story.live()
            yield from (f"seed {seed}: {fault}" for fault in story.faults())


class HistoriesTest(HistoriesTestCase):
    def test_even_seeds(self):
        self.assertEqual([], list(self.faults(range(0, SEEDS, 2))))

    def test_odd_seeds(self):
        self.assertEqual([], list(self.faults(range(1, SEEDS, 2))))


def _nothing(*arguments, **keywords):
    pass


class MutationTest(HistoriesTestCase):
    """The histories can fail: each of these faults, put into the agent, shows in some."""

    def assert_caught(self, owner, name, replacement=_nothing):
        self.patch(owner, name, replacement)
        self.assertIsNotNone(next(self.faults(range(2000)), None))

    def test_ignoring_notifications(self):
        self.assert_caught(NotificationInbox, "updated")

    def test_ignoring_removals(self):
        self.assert_caught(NotificationInbox, "removed")

    def test_ignoring_arp_updates(self):
        self.assert_caught(Tracker, "change_neighbour")

    def test_losing_an_arp_update_that_comes_during_a_fetch(self):
        self.assert_caught(fetching, "with_neighbour", lambda info, update, present: info)

    def test_letting_an_older_reply_undo_a_newer_one(self):
        self.assert_caught(FetchQueue, "supersede")

    def test_not_catching_up_after_a_lost_connection(self):
        self.assert_caught(Sync, "request_catch_up")

    def test_not_retrying_a_failed_pass(self):
        self.assert_caught(Reconciling, "_record_failure")

    def test_ignoring_the_kernels_events(self):
        self.assert_caught(HostEvents, "_disturbed")

    def test_ignoring_ha_transitions(self):
        self.assert_caught(HaReports, "ha_role_heard")

    def test_forgetting_an_ha_report_that_failed(self):
        self.assert_caught(HaReports, "_failed", lambda self, error: self._sent({}))

    def test_forgetting_a_status_report_that_failed(self):
        finished = StatusSender._finished
        self.assert_caught(
            StatusSender, "_finished", lambda self, router, sent, _: finished(self, router, sent, None)
        )
