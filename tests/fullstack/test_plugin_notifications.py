"""Who is told what, as the real API changes the cloud."""

import os
import random

import testtools

from l3agent.model.router import parse_router
from tests.fullstack.plugin_support import in_server

SEEDS = range(*map(int, os.environ.get("L3AGENT_PLUGIN_SEEDS", "0:1").split(":")))
HOSTS = ("net1", "net2", "cmp1", "cmp3")
KINDS = ("centralized", "distributed")


def boot(api, network, host, owner="compute:nova"):
    return api.create("ports", network_id=network["id"], device_owner=owner, **{"binding:host_id": host})


def rebind(api, port, host, **profile):
    api.update("ports", port["id"], **{"binding:host_id": host, "binding:profile": profile})


def typed(messages):
    return {
        (host, *method.split("_routers_"), router_id)
        for host, method, arguments in messages
        for router_id in arguments["router_ids"]
    }


class NotificationTest(testtools.TestCase):
    def cloud(self, server, classic=()):
        with server.rows() as rows:
            for host in HOSTS:
                rows.host(host, components=host not in classic)
        self.external = server.api.external_network("203.0.113.0/24")
        self.network = server.api.network("blue", "10.1.0.0/24")
        return server.api.router("r", self.external, [self.network], distributed=True, host="net1")

    @in_server
    def test_only_the_host_and_component_concerned_are_told(self, server):
        api = server.api
        with server.listening(HOSTS) as take:
            router = self.cloud(server)
            take()

            def told(*expected):
                self.assertEqual({(*pair.split(), router["id"]) for pair in expected}, typed(take()))

            first = boot(api, self.network, "net1")
            told("net1 distributed updated")
            second = boot(api, self.network, "net1")
            take()
            api.delete("ports", first["id"])
            told()
            rebind(api, second, "net1", migrating_to="cmp1")
            told("cmp1 distributed updated")
            rebind(api, second, "cmp1")
            told("net1 distributed removed")
            boot(api, self.network, "net2", owner="baremetal:none")
            told()
            api.schedule(router, "net2")
            told("net1 centralized removed", "net2 centralized updated")
            api.update("routers", router["id"], name="renamed")
            told("net2 centralized updated", "cmp1 distributed updated")
            api.floating_ip(self.external, second["id"])
            told("cmp1 distributed updated")
            rebind(api, second, "")
            told("cmp1 distributed removed", "net2 centralized updated")
        self.assertEqual([], server.errors())

    @in_server
    def test_stock_agents_get_classic_messages(self, server):
        api = server.api
        with server.listening(HOSTS) as take:
            router = self.cloud(server, classic=("net2", "cmp1"))
            ids = [router["id"]]
            take()
            vm = boot(api, self.network, "cmp1")
            self.assertEqual([("cmp1", "routers_updated", {"routers": ids})], take()[:1])
            api.schedule(router, "net2")
            expected = [
                ("net1", "centralized_routers_removed", {"router_ids": ids}),
                ("net2", "router_added_to_agent", {"payload": ids}),
            ]
            self.assertCountEqual(expected, take())
            api.update("routers", router["id"], name="renamed")
            self.assertCountEqual(
                [(h, "routers_updated", {"routers": ids}) for h in ("net2", "cmp1")], take()
            )
            api.delete("ports", vm["id"])
            self.assertEqual(
                [("cmp1", "router_removed_from_agent", {"payload": {"router_id": ids[0]}})], take()
            )
        self.assertEqual([], server.errors())

    @in_server
    def test_no_change_goes_unannounced(self, server):
        """After each of many random API calls, every component whose reply differs must have been named."""
        for seed in SEEDS:
            server.reset()
            with server.listening(HOSTS) as take:
                cloud = ChangingCloud(server, random.Random(seed))
                before = cloud.replies()
                changes = 0
                for step in cloud.steps():
                    take()
                    step()
                    told = {(host, kind, router_id) for host, kind, _, router_id in typed(take())}
                    after = cloud.replies()
                    changed = {key for key in {*before, *after} if before.get(key) != after.get(key)}
                    self.assertEqual(set(), changed - told, f"seed {seed}, {step.__name__}")
                    before, changes = after, changes + len(changed)
            self.assertGreater(changes, 15)
            self.assertEqual([], server.errors())


class ChangingCloud:
    """A chain of four routers, each sharing a network with the next."""

    def __init__(self, server, pick):
        self.server, self.api, self.pick = server, server.api, pick
        with server.rows() as rows:
            for host in HOSTS:
                rows.host(host)
            self.external = rows.network("203.0.113.0/24", external=True)
            self.networks = [rows.network(f"10.{number}.0.0/24") for number in range(5)]
            self.routers = [rows.router([pick.choice(HOSTS[:2])], distributed=n != 3) for n in range(4)]
            rows.gateway(self.routers[0], rows.subnets(self.external))
            for number, router in enumerate(self.routers):
                for network in self.networks[number : number + 2]:
                    rows.interface(router, rows.subnets(network))
            self.vms = [rows.port(rows.subnets(self.networks[0]), host="cmp1")]
            rows.floating_ip(self.routers[0], self.vms[0])

    def replies(self):
        """What each component is built from, less what travels by other messages."""
        found = {}
        ids = [router["id"] for router in self.routers]
        for host in HOSTS:
            for kind in KINDS:
                for router in map(
                    parse_router, self.server.call(f"sync_{kind}_routers", host=host, router_ids=ids)
                ):
                    ports = [*router.all_interfaces, *router.snat_interfaces, *filter(None, [router.gw_port])]
                    addresses = [port.addresses for port in ports]
                    found[host, kind, router.id] = (addresses, router.floating_ips, router.admin_state_up)
        return found

    def steps(self):
        steps = [self.boot, self.move, self.migrate, self.reschedule, self.rewire] * 3
        steps += [self.delete, self.toggle, self.regate]
        self.pick.shuffle(steps)
        return steps

    def boot(self):
        self.vms.append(boot(self.api, self.pick.choice(self.networks), self.pick.choice(HOSTS)))

    def move(self):
        rebind(self.api, self.pick.choice(self.vms), self.pick.choice([*HOSTS, ""]))

    def migrate(self):
        target = {"migrating_to": self.pick.choice(HOSTS)}
        self.api.update("ports", self.pick.choice(self.vms)["id"], **{"binding:profile": target})

    def delete(self):
        self.boot()
        self.api.delete("ports", self.vms.pop(self.pick.randrange(len(self.vms)))["id"])

    def reschedule(self):
        self.api.schedule(
            self.pick.choice(self.routers), *self.pick.sample(HOSTS[:2], self.pick.randrange(2))
        )

    def toggle(self):
        self.api.update("routers", self.routers[2]["id"], admin_state_up=False)

    def regate(self):
        gateway = {"network_id": self.external["id"]}
        self.api.update("routers", self.routers[1]["id"], external_gateway_info=gateway)

    def rewire(self):
        router, network = self.pick.choice(self.routers), self.pick.choice(self.networks[1:])
        ports = self.api.find("ports", device_id=router["id"], network_id=network["id"])
        ports = [port for port in ports if "interface" in port["device_owner"]]
        if ports:
            self.api.remove_interface(router, port_id=ports[0]["id"])
        else:
            self.api.add_interface(router, port_id=self.api.create("ports", network_id=network["id"])["id"])
