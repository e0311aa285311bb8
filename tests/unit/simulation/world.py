"""An agent, its host and its server."""

import logging
import os
import random
import uuid

import fixtures
import testtools

from l3agent import loading
from l3agent.agent.assembly import Agent
from l3agent.config.settings import AgentSettings
from l3agent.features import registry
from l3agent.model.host import HostSettings
from l3agent.rpc.transport import AGENT_TOPIC, RpcTimeouts
from tests.functional.support.neutron import Neutron
from tests.functional.support.services import context_at
from tests.unit.simulation.fakes import FakeHost, Line, SavedInMemory
from tests.unit.simulation.loop import SimulatedLoop

HOST = "net1"
NEVER = 10**9
EXTENSIONS = tuple(name for feature in registry.feature_types() for name in feature.extensions)
# The options that turn on the other features.
EVERY_FEATURE = {
    "max_connections_per_address": 1000,
    "traffic_counters": True,
    "local_output_log_base": os.devnull,
}


class World:
    """By default no resync and no drift check ever comes, so neither can hide a fault."""

    def __init__(self, chance, *, plugin=False, mode="dvr_snat", extensions=(), **options):
        self.chance, self.neutron = chance, Neutron(plugin)
        self.neutron.modes[HOST] = mode
        options = {"resync_interval": 0, "drift_check_interval": NEVER, **options}
        self.conf = loading.defaults(host=HOST, agent_mode=mode, extensions=list(extensions), **options)
        self.settings = AgentSettings(self.conf, host=HostSettings(HOST, mode, extensions))
        self.loop = SimulatedLoop(chance)
        self.line, self.host, self.saved = Line(self.neutron, self.loop), FakeHost(), SavedInMemory()

    def start(self):
        """Any earlier agent is killed, with all that it had in flight."""
        self.loop = self.line.loop = SimulatedLoop(self.chance, self.loop.time)
        self.host.restart(self.loop)
        parts = (self.line, RpcTimeouts(60, 600), self.host, self.saved, lambda: None)
        self.agent = Agent(self.loop, self.settings, *parts)
        self.classic, self.components = self.agent.endpoints[AGENT_TOPIC]
        self.loop.advance = lambda: (self.host.engine.advance(), self.agent.advance())
        self.agent.start(self.host.survey())
        self.agent.heartbeat.beat()

    def run_for(self, seconds):
        self.loop.run_for(seconds)

    def settle(self, quiet=65, within=5000):
        """Run until, for a while, the server has had only heartbeats and the host no pass."""
        began = self.loop.time
        while (
            left := max(began, self.line.busy_until, self.host.busy_until) + quiet - self.loop.time
        ) > 1e-6:
            assert self.loop.time - began < within, "the agent never comes to rest"
            self.run_for(left)
            # A fetch or a sync may be waiting for one of the calls that are also made periodically.
            if self.agent.queue.in_flight or self.agent.sync._running:
                self.line.busy_until = max(self.line.busy_until, self.loop.time)

    def notify(self, *routers):
        self.classic.routers_updated({}, routers=[router.id for router in routers])

    def cast(self, topic, method, arguments, sent_at=None):
        """To each of the agent's topics whose name begins so."""
        for name, endpoints in self.agent.endpoints.items():
            if name.startswith(topic):
                getattr(endpoints[0], method)(context_at(sent_at or self.loop.wall_time()), **arguments)

    def push(self, wire_object):
        topic = f"neutron-vo-{wire_object['versioned_object.name']}-"
        self.cast(topic, "push", {"resource_list": [wire_object], "event_type": "updated"})


class SimulationTestCase(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.log = self.useFixture(fixtures.FakeLogger("l3agent", format="%(levelname)s %(message)s"))
        self.patch(logging.getLogger("l3agent"), "propagate", False)
        self.ids = random.Random(0)
        self.patch(uuid, "uuid4", lambda: uuid.UUID(int=self.ids.getrandbits(128), version=4))

    def build(self, **options):
        """A world with an external network, and no router yet."""
        self.world = World(random.Random(0), **options)
        self.neutron, self.line, self.host = self.world.neutron, self.world.line, self.world.host
        self.external = self.neutron.network("198.18.0.0/15")
        return self.world

    def router(self, floating_ips=0, **attributes):
        network = self.neutron.network("10.1.0.0/16")
        router = self.neutron.router(self.external, network, hosts=[HOST], **attributes)
        for _ in range(floating_ips):
            router.add_floating_ip(self.neutron.port(network, HOST))
        return router
