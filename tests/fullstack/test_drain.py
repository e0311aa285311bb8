"""Drains that could hurt, with a stock server: each is refused or undone, and the router works afterwards."""

import json

from lab import probes
from lab.api import ApiError, gateway_address
from lab.fabric import OUTSIDE_IPV4
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.maintenance import command, cut_between, dead_uplink, drain, faults, on_controller
from tests.fullstack.services import CONNECTIONS, GROUPS, ServicesTestCase
from tests.fullstack.tenants import EXTERNAL_IPV4, Tenant, wait_working


class DrainTestCase(base.ScenarioTestCase):
    hosts = ("net1", "net2", "cmp1")

    @classmethod
    def add_router(cls, lab, name, number, **fields):
        """A router with one VM, on cmp1."""
        network = lab.api.network(name, f"10.{number}.0.0/24")
        vm = lab.vm(name, network, "cmp1")
        return lab.api.router(name, cls.external, [network], **fields) | {"vm": vm}

    def setUp(self):
        super().setUp()
        for name in ("net1", "net2"):
            self.addCleanup(self.lab.host(name).l3agent, "drain", "--undo", check=False)

    def source(self, router):
        return probes.tcp_source(router["vm"], self.lab.outside, OUTSIDE_IPV4)

    def wait_working(self, *routers):
        for router in routers:
            wait_equal(gateway_address(router), lambda r=router: self.source(r), f"SNAT by {router['name']}")

    def assert_works_on(self, host, router):
        """Now, without any waiting."""
        namespace = f"{'snat' if router['distributed'] else 'qrouter'}-{router['id']}"
        self.assertIn(gateway_address(router), self.lab.host(host).namespace(namespace).addresses())
        self.assertEqual(gateway_address(router), self.source(router))


class MoveTest(DrainTestCase):
    @classmethod
    def build(cls, lab):
        cls.external = lab.api.external_network(EXTERNAL_IPV4)
        cls.dvr = cls.add_router(lab, "dvr", 1, distributed=True, host="net1")
        cls.legacy = cls.add_router(lab, "legacy", 2, host="net1")

    def setUp(self):
        super().setUp()
        for router in (self.dvr, self.legacy):
            self.api.schedule(router, "net1")
        wait_equal(
            set(), lambda: {n for n in self.lab.host("net2").namespaces() if n[:3] != "fip"}, "an empty net2"
        )
        self.wait_working(self.dvr, self.legacy)
        self.lab.wait_settled()

    def test_a_move_to_a_dead_uplink_is_undone_and_none_follows(self):
        with dead_uplink("net2"), Pinger(self.legacy["vm"], OUTSIDE_IPV4, 0.05) as bystander:
            self.assertEqual(
                ("would try", "net2 is untested: no router there has tested the external network"),
                drain("net1", "--move", "--dry-run")["dvr"],
            )
            reason = (
                "it did not work on net2: the gateway 203.0.113.1 does not answer; it works again on net1"
            )
            self.assertEqual(
                {"dvr": ("undone", reason), "legacy": ("stays", "not tried, since an earlier move failed")},
                drain("net1", "--move"),
            )
            self.assert_works_on("net1", self.dvr)
        self.assertEqual(0, bystander.lost)
        # The host was opened for the way back, and is closed again.
        self.assertEqual("none: the host is drained", self.api.agent("net1")["configurations"]["router_id"])

    def test_a_drain_that_is_killed_moves_its_router_back(self):
        draining = self.lab.control.service("drain")
        with dead_uplink("net2"):
            draining.start(command("drain", "--host", "net1", "--move"))
            wait_equal({"net2"}, lambda: set(self.api.hosting(self.dvr)), "the move")
            self.assertEqual(130, draining.stop())
            self.assertIn("was moving, and is scheduled back", draining.output())
            self.assertEqual([{"net1"}] * 2, [set(self.api.hosting(r)) for r in (self.dvr, self.legacy)])
            self.wait_working(self.dvr, self.legacy)

    def test_a_move_to_a_stock_agent_is_not_called_tested(self):
        self.addCleanup(base.use_hosts, "net2")
        base.use_hosts("net2", agent="stock")
        reason = "net2 is untested: no l3agent of this version answers there"
        self.assertEqual({"legacy": ("would try", reason)}, drain("net1", "legacy", "--move", "--dry-run"))
        reason = "its ports are up on net2, but no agent could test it"
        self.assertEqual({"legacy": ("moved", reason)}, drain("net1", "legacy", "--move"))
        self.wait_working(self.legacy)

    def test_a_router_that_reaches_no_gateway_from_either_host_is_not_said_to_work(self):
        with dead_uplink("net1"), dead_uplink("net2"):
            reason = "its ports are up on net2, but no gateway has answered it on either host"
            self.assertEqual({"legacy": ("moved", reason)}, drain("net1", "legacy", "--move"))
        self.wait_working(self.legacy)

    def test_a_move_out_of_the_guests_reach_is_undone(self):
        with cut_between("net2", "cmp1"):
            reason = "it did not work on net2: no guest on cmp1 answers; it works again on net1"
            self.assertEqual({"legacy": ("undone", reason)}, drain("net1", "legacy", "--move"))
            self.assert_works_on("net1", self.legacy)

    def test_a_rebalance_moves_one_and_that_one_warns_of_a_dead_uplink(self):
        self.assertEqual([], on_controller("rebalance", "--host", "net1", "--host", "net2")["moves"])
        (move,) = on_controller("rebalance", "--move", "--apply")["moves"]
        self.assertEqual(("moved", None, "net2"), (move["result"], move["reason"], move["to"]))
        moved, other = (self.dvr, self.legacy) if move["name"] == "dvr" else (self.legacy, self.dvr)
        self.assert_works_on("net2", moved)

        with dead_uplink("net2"), Pinger(other["vm"], OUTSIDE_IPV4, 0.05) as pinger:
            rehearsed = drain("net1", "--move", "--dry-run")
            self.assertEqual(rehearsed, drain("net1", "--move"))
            (refused,) = on_controller("rebalance", other["name"], "--to", "net2", "--move", "--apply")[
                "moves"
            ]
        self.assertEqual(
            (0, {other["name"]: (refused["result"], refused["reason"])}), (pinger.lost, rehearsed)
        )
        self.assertRegex(refused["reason"], "net2 cannot take it: .* the gateway 203.0.113.1 does not answer")

        self.assertEqual({other["name"]: ("would move", "net2")}, drain("net1", "--move", "--dry-run"))
        self.assertEqual({other["name"]: ("moved", "net2")}, drain("net1", "--move"))
        self.assert_works_on("net2", other)
        self.assertEqual([], on_controller("rebalance", "--move")["moves"])
        self.assertEqual(
            {("stays", "net1 cannot take it: it is drained")},
            {*drain("net2", "--move", "--dry-run").values()},
        )

    def test_a_drained_host_gets_no_new_router_until_the_undo(self):
        net2 = self.lab.host("net2")
        net2.l3agent("drain")
        self.lab.restart_agent(net2)
        net2.wait_ready()
        self.assertIn("ready, but the host is drained", net2.l3agent("status"))
        # net2 has the fewest routers.
        single, ha = self.api.router("single", self.external), self.api.router("ha", self.external, ha=True)
        for router in (single, ha):
            self.addCleanup(self.api.delete_router, router)
        self.assertEqual([{"net1"}] * 2, [set(self.api.hosting(router)) for router in (single, ha)])
        wait_equal({"ha": ("no standby", "nothing can take over: it has one member")}, faults, "the audit")
        self.assertEqual(404, self.assertRaises(ApiError, self.api.schedule, ha, "net1", "net2").status)

        drain("net2", "--undo")
        # Neutron 24 cannot list a router's agents while it adds one.
        wait_for(lambda: f"qrouter-{ha['id']}" in net2.namespaces(), "the second member to be built")
        wait_equal({"net1": "active", "net2": "standby"}, lambda: self.api.hosting(ha), "its state")
        later = self.api.router("later", self.external)
        self.addCleanup(self.api.delete_router, later)
        self.assertEqual(({"net2"}, {}), (set(self.api.hosting(later)), faults()))

    def test_a_disabled_agent_is_named(self):
        def disabled():
            return json.loads(net1.l3agent("status", "--json", check=False))["disabled"]

        net1, agent = self.lab.host("net1"), self.api.agent("net1")["id"]
        self.assertIs(False, disabled())
        self.addCleanup(self.api.update, "agents", agent, admin_state_up=True)
        self.api.update("agents", agent, admin_state_up=False)
        wait_for(disabled, "the agent to learn of it")
        self.assertIn(
            "the agent is disabled in Neutron", net1.l3agent("status", check=False).partition("\n")[0]
        )
        named = dict.fromkeys(("dvr", "legacy"), ("disabled agent", "its only agent is disabled"))
        self.assertEqual((named, named), (faults(), faults("--repair")))
        self.api.update("agents", agent, admin_state_up=True)
        wait_equal(False, disabled, "the agent to be enabled")


class HandoverTest(DrainTestCase):
    @classmethod
    def build(cls, lab):
        cls.external = lab.api.external_network(EXTERNAL_IPV4)
        cls.router = cls.add_router(lab, "web", 1, ha=True)

    def setUp(self):
        def roles():
            hosts = {state: host for host, state in self.api.hosting(self.router).items()}
            return hosts.keys() == {"active", "standby"} and hosts

        super().setUp()
        self.wait_working(self.router)
        self.active, self.standby = map(wait_for(roles, "both members").get, ("active", "standby"))
        wait_equal({"web": ("would drain", None)}, lambda: drain(self.active, "--dry-run"), "a fit standby")
        self.lab.wait_settled()

    def assert_foreseen_and_refused(self):
        with Pinger(self.router["vm"], OUTSIDE_IPV4, 0.05) as pinger:
            result, reason = drain(self.active, "--dry-run")["web"]
            self.assertEqual("stays", result, reason)
            self.assertEqual({"web": (result, reason)}, drain(self.active))
            self.assert_works_on(self.active, self.router)
        self.assertEqual(0, pinger.lost)
        self.assertEqual({}, drain(self.active, "--undo"))

    def test_a_standby_with_a_dead_uplink_gets_nothing(self):
        with dead_uplink(self.standby):
            self.assert_foreseen_and_refused()

    def test_a_standby_that_cannot_reach_the_compute_hosts_gets_nothing(self):
        with cut_between(self.standby, "cmp1"):
            self.assert_foreseen_and_refused()

    def test_a_drained_member_is_no_standby(self):
        def counts():
            row = next(each for each in on_controller("bindings", "--hosts") if each["host"] == self.standby)
            return row["agent_state"], row["standby"], row["drained"]

        named = {"web": ("no standby", f"nothing can take over: {self.standby} is drained")}
        for words, state in ((["web"], "up"), ([], "drained")):
            self.assertEqual({"web": ("would drain", None)}, drain(self.standby, *words, "--dry-run"))
            self.assertEqual({"web": ("drained", None)}, drain(self.standby, *words))
            wait_equal((state, 0, 1), counts, "the counts")
            self.assertEqual(named, faults())
            self.assertEqual({"web": ("rejoined", None)}, drain(self.standby, "--undo"))
            wait_equal({}, faults, "the audit to pass")


class ServicesTest(ServicesTestCase):
    hosts = ("net1", "cmp1", "cmp2")

    @classmethod
    def build(cls, lab):
        external = lab.api.external_network(EXTERNAL_IPV4)
        cls.legacy, cls.dvr = Tenant(lab, external, 1, "legacy"), Tenant(lab, external, 2, "dvr")
        wait_working(cls.legacy, cls.dvr)

    def test_routers_that_stay_on_a_drained_host_keep_their_firewalls_and_tunnels(self):
        def open_ports():
            path = (self.lab.outside, legacy.public, legacy.address)
            return [port for port in (8000, 8001) if probes.tcp_source(*path, port, timeout=1)]

        legacy, dvr, net1 = self.legacy, self.dvr, self.lab.host("net1")
        group, ingress, _ = self.firewall_group(legacy, 8000, "1:65535", ping=True)
        self.wait_status("ACTIVE", GROUPS, group)
        connections = self.tunnel(legacy, dvr, first="response-only")
        self.wait_status("ACTIVE", CONNECTIONS, *connections)
        self.wait_tunnelled(legacy.inner, dvr.inner)
        self.lab.wait_settled()
        self.addCleanup(drain, "net1", "--undo")
        sas, namespaces = self.finished_sas(), net1.namespaces()
        with Pinger(legacy.inner, dvr.inner.ipv4, 0.05) as pinger:
            self.assertEqual({("stays", "it is not an HA router")}, set(drain("net1").values()))
            self.lab.restart_agent(net1)
            net1.wait_ready()
            self.assertEqual([8000], open_ports())
            self.api.update("fwaas/firewall_rules", ingress["id"], destination_port="8001")
            wait_equal([8001], open_ports, "the changed rule")
        self.assertEqual(([], sas, namespaces), (pinger.gaps(), self.finished_sas(), net1.namespaces()))
        # The server still tells the host of its tunnels.
        self.api.delete(CONNECTIONS, connections[0]["id"])
        self.wait_status("DOWN", CONNECTIONS, connections[1])
