"""History does not matter: any path to a state ends equal to a fresh build of it."""

import os
import random

from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.histories import History, arp_updates
from tests.functional.support.kernel import differences, host_state
from tests.functional.support.sites import EXTENSIONS

# More of either finds more: HISTORY_SEEDS=50 HISTORY_STEPS=100.
SEEDS, STEPS = int(os.environ.get("HISTORY_SEEDS", 2)), int(os.environ.get("HISTORY_STEPS", 40))


def sysctls(host):
    pattern = r"ipv[46]\.(conf|neigh)\.[^.]*\.(forwarding|proxy_|send_redirects|accept_ra$|autoconf|addr_gen)"
    return {
        name: sorted(
            host.namespace(name).run("sysctl", "--all", "--pattern", pattern, check=False).splitlines()
        )
        for name in host.namespaces()
    }


class ClassicTest(CloudTestCase):
    maxDiff = None

    def notify(self, host, chance, router_id):
        endpoint, typed = host.classic, host.components
        # A removal may be stale. It is never the only word of a router that is here.
        is_here = any(router.id == router_id for router in self.neutron.routers_on(host.name))
        kinds = ["updated"] if chance.random() < 0.7 else ["removed", "updated"] if is_here else ["removed"]
        for kind in chance.sample(kinds, len(kinds)):
            if self.plugin:
                for side in chance.sample(["centralized", "distributed"], 2):
                    getattr(typed, f"{side}_routers_{kind}")({}, router_ids=[router_id])
            elif kind == "updated":
                endpoint.routers_updated({}, routers=[router_id])
            else:
                endpoint.router_deleted({}, router_id=router_id)

    def live_through(self, host, seed):
        chance = random.Random(seed)
        history, held, story = History(self.neutron, host.name, chance), [], []
        host.start_agent()
        for _ in range(STEPS):
            neighbours, forwardings = history.neighbours(), len(self.neutron.objects["PortForwarding"])
            with self.neutron.lock:
                concerned = [router.id for router in history.step()]
            story.append(history.last)
            # Notifications are repeated, and delivered late and out of order. The simulation loses some, too.
            held += concerned * chance.choice([1, 1, 2])
            for pushed in self.neutron.objects["PortForwarding"][forwardings:]:
                host.push([pushed])
            self.send_arp_updates(host, neighbours, history.neighbours())
            chance.shuffle(held)
            while held and chance.random() < 0.8:
                self.notify(host, chance, held.pop())
            if chance.random() < 0.08:
                host.restart()
                host.start_agent(wait=False)
            elif chance.random() < 0.7 and host.agent.synced:
                host.settle()
        for router_id in held:
            self.notify(host, chance, router_id)
        return story

    def send_arp_updates(self, host, before, now):
        for method, payload in arp_updates(before, now):
            getattr(host.classic, method)({}, payload=payload)

    def test_random_histories(self):
        host = self.cloud.host(agent={"extensions": EXTENSIONS})
        # No packets are sent, so the networks need no switches.
        self.patch(self.cloud, "wire", lambda *networks: None)
        for seed in range(self.plugin, 2 * SEEDS, 2):
            story = self.live_through(host, seed)
            host.wait_until_synced(60)
            host.settle()
            lived = host_state(host) | {"sysctls": sysctls(host)}
            host.restart()
            self.assertEqual([], host.plan(), (seed, story))
            routers, self.neutron.routers = self.neutron.routers, []
            host.apply()
            self.assertEqual({"taps": []}, host_state(host), (seed, story))
            self.neutron.routers = routers
            host.apply()
            fresh = host_state(host) | {"sysctls": sysctls(host)}
            self.assertEqual([], differences(fresh, lived), (seed, story))
            self.neutron.routers, self.neutron.ports = [], []
            self.neutron.agent_gateways.clear()
            host.restart()


class PluginTest(ClassicTest):
    plugin = True
