"""Routers on routed networks, with the stock plugin and with ours."""

from lab import probes
from lab.api import L3_AGENT, OVS_AGENT, ApiError, gateway_address, upper_pool
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.fullstack.base import LabTestCase, shared_lab, use_hosts
from tests.fullstack.maintenance import drain
from tests.fullstack.segments import commands
from tests.fullstack.segments.stack import RoutedNetwork, neutron_config, register_agent, register_switch

# Network hosts that only have to be chosen, with their physical networks and availability zones.
RECORDED_HOSTS = {
    "e1a": (["edge1"], "east"),
    "e1b": (["edge1"], "west"),
    "e3": (["edge3"], "east"),
    "e13": (["edge1", "edge3"], "east"),
}


def map_net2_to(physical_network):
    lab = shared_lab()
    net2 = lab.host("net2")
    net2.ovs_agent.kill()
    net2.start_ovs_agent({"ovs": {"bridge_mappings": f"{physical_network}:br-ex"}})
    wait_equal(
        {physical_network: "br-ex"},
        lambda: lab.api.agent("net2", OVS_AGENT)["configurations"]["bridge_mappings"],
        "the OVS agent of net2 to report",
    )


def setUpModule():
    shared_lab().server.use("router", neutron_config())
    use_hosts("net1", "net2")
    map_net2_to("edge2")


def tearDownModule():
    map_net2_to("public")


class RouterCases:
    plugin = "router"
    scheduler = "SegmentScheduler"
    # Of RECORDED_HOSTS: two that the scheduler takes for close together, and one that is apart from both.
    close, apart = ("e1a", "e1b"), "e3"

    def setUp(self):
        super().setUp()
        self.lab.server.use(self.plugin, neutron_config(self.scheduler))
        self.addCleanup(self.lab.wipe)

    def hosts(self, router):
        return sorted(self.api.hosting(router))

    def router(self, network, address=None, **fields):
        return self.api.create("routers", external_gateway_info=self.gateway(network, address), **fields)

    def gateway(self, network, address=None):
        return {
            "network_id": network.id,
            **({"external_fixed_ips": [{"ip_address": address}]} if address else {}),
        }

    def wired_network(self):
        """net1 reaches the segment of 203.0.113.0/24, and net2 that of 198.51.100.0/24."""
        network = RoutedNetwork(self.api, ["public", "edge2"], flat=True, **{"router:external": True})
        network.subnet("public", "203.0.113.0/24", gateway_ip="203.0.113.1")
        network.subnet("edge2", "198.51.100.0/24", gateway_ip="198.51.100.1", **upper_pool("198.51.100.0/24"))
        return network

    def recorded_network(self, **edge1_fields):
        for host, (names, zone) in RECORDED_HOSTS.items():
            for id in (
                register_switch(self.lab, host, names),
                register_agent(self.lab, host, L3_AGENT, zone, agent_mode="dvr_snat"),
            ):
                self.addCleanup(self.lab.database.sql, f"delete from agents where id = '{id}'")
        self.addCleanup(self.lab.wipe)
        network = RoutedNetwork(self.api, ["edge1", "edge3", "rack1"], **{"router:external": True})
        network.subnet("edge1", "10.5.1.0/24", **edge1_fields)
        network.subnet("edge3", "10.5.3.0/24", **upper_pool("10.5.3.0/24"))
        network.subnet("rack1", "10.5.9.0/24")
        return network

    def assert_reaches(self, address):
        wait_for(lambda: probes.ping(self.lab.outside, address), f"{address} to answer")

    def assert_answers(self, address, host, namespace):
        self.assert_reaches(address)
        self.assertIn(address, self.lab.host(host).namespace(namespace).addresses())

    def test_routers_land_on_their_segment_and_answer_there(self):
        network = self.wired_network()
        first = self.router(network, "198.51.100.10")
        # The host with fewer routers is now the wrong one.
        distributed = self.router(network, "198.51.100.11", distributed=True)
        self.assertEqual((["net2"], ["net2"]), (self.hosts(first), self.hosts(distributed)))

        late = self.api.router("late", host="net1")
        self.api.update("routers", late["id"], external_gateway_info=self.gateway(network, "198.51.100.12"))
        self.assertEqual(["net2"], self.hosts(late))

        deferred = self.router(network)
        self.assertEqual(["net1"], self.hosts(deferred))
        info = "external_gateway_info"
        wait_for(lambda: self.api.show("routers", deferred["id"])[info]["external_fixed_ips"], "an address")

        self.assert_answers("198.51.100.10", "net2", f"qrouter-{first['id']}")
        self.assert_answers("198.51.100.11", "net2", f"snat-{distributed['id']}")
        self.assert_answers("198.51.100.12", "net2", f"qrouter-{late['id']}")
        address = gateway_address(self.api.show("routers", deferred["id"]))
        self.assert_answers(address, "net1", f"qrouter-{deferred['id']}")
        net1 = self.lab.host("net1")
        wait_for(lambda: f"qrouter-{late['id']}" not in net1.namespaces(), "net1 to let go of the router")

        status, explanation = commands.run_json(self.lab.clouds_yaml, "explain", "--router", first["id"])
        self.assertEqual((0, ["net2"]), (status, commands.eligible(explanation)))
        self.assertIn("does not hold 198.51.100.10", commands.reasons(explanation)["net1"])

        refusal = self.assertRaises(ApiError, self.api.schedule, first, "net1")
        self.assertEqual(409, refusal.status)
        self.assertIn(f"its gateway needs segment {network.segments['edge2']}", str(refusal))
        self.api.schedule(first, "net2")
        self.assertEqual(["net2"], self.hosts(first))

    def test_all_ha_members_reach_the_segment(self):
        network = self.recorded_network()
        self.assertEqual(["e13", "e3"], self.hosts(self.router(network, "10.5.3.10", ha=True)))

        # No other two hosts could both use whatever address the first active one is given.
        self.assertEqual(["e1a", "e1b"], self.hosts(self.router(network, ha=True)))

        late = self.api.create("routers", ha=True, distributed=True)
        self.assertNotEqual(["e13", "e3"], self.hosts(late))
        self.api.update("routers", late["id"], external_gateway_info=self.gateway(network, "10.5.3.11"))
        self.assertEqual(["e13", "e3"], self.hosts(late))
        ha_ports = self.api.find("ports", device_id=late["id"], device_owner="network:router_ha_interface")
        self.assertEqual(2, len(ha_ports))

    def test_ha_members_are_spread_where_the_gateway_is_on_no_segment(self):
        network = self.recorded_network()
        network.subnet(None, "10.5.7.0/24", service_types=["network:routed", "network:router_gateway"])
        self.api.update("agents", self.api.agent("e13")["id"], admin_state_up=False)
        pairs = [sorted([host, self.apart]) for host in self.close]
        # By load alone, each of the three hosts would be left out once.
        for _ in range(3):
            router = self.router(network, ha=True)
            self.assertIn("10.5.7.", gateway_address(router))
            self.assertIn(self.hosts(router), pairs)

        apart = self.api.agent(self.apart)["id"]
        self.api.update("agents", apart, admin_state_up=False)
        unbound, bound = self.router(network, ha=True), self.router(network, ha=True)
        self.assertEqual(list(self.close), self.hosts(unbound))
        [port] = self.api.find("ports", device_id=bound["id"], device_owner="network:router_gateway")
        self.api.update("ports", port["id"], **{"binding:host_id": self.close[0]})
        self.api.update("agents", apart, admin_state_up=True)
        for router in (unbound, bound):
            self.api.update("routers", router["id"], name="renamed")
        self.assertIn(self.hosts(unbound), pairs)
        self.assertEqual(list(self.close), self.hosts(bound))

        refusal = self.assertRaises(ApiError, self.api.schedule, unbound, "net1")
        self.assertEqual(409, refusal.status)
        self.assertIn("its gateway needs segment", str(refusal))

    def test_a_floating_ip_is_in_error_and_named_while_it_is_in_another_rack(self):
        network = self.wired_network()
        beside = network.subnet("edge2", "10.5.2.0/24", service_types=["network:floatingip"])
        pool = network.subnet(None, "10.5.7.0/24", service_types=["network:routed", "network:floatingip"])
        red = self.api.network("red", "10.1.1.0/24")
        router = self.router(network, "203.0.113.10", distributed=True)
        self.api.add_interface(router, subnet_id=red["subnets"][0])
        vm, other = self.lab.vm("a", red, "net1"), self.lab.vm("b", red, "net2")
        external = {"id": network.id}
        floating = self.api.floating_ip(external, vm.port["id"], floating_ip_address="203.0.113.20")
        routed = self.api.floating_ip(external, other.port["id"], subnet_id=pool["id"])

        def statuses():
            return [self.api.show("floatingips", each["id"])["status"] for each in (floating, routed)]

        def findings():
            _, report = commands.run_json(self.lab.clouds_yaml, "audit", "--network", network.id)
            return {f["subject"]: f["kind"] for f in report["findings"] if "floating" in f["kind"]}

        def on_link():
            routes = self.lab.host("net2").namespace(f"fip-{network.id}").show("route")
            return {route["dst"] for route in routes if route["dev"].startswith("fg-")}

        wait_equal(["ACTIVE", "ACTIVE"], statuses, "the first statuses")
        self.assert_reaches("203.0.113.20")
        self.assertEqual({"198.51.100.0/24", beside["cidr"]}, on_link())
        self.assertEqual({routed["id"]: "unannounced-floating-ip"}, findings())
        status, explanation = commands.run_json(self.lab.clouds_yaml, "explain", "--port", vm.port["id"])
        dead = {each["host"]: each["dead_floating_ips"] for each in explanation["hosts"]}
        self.assertEqual(
            (0, [], [{"id": floating["id"], "address": "203.0.113.20"}]), (status, dead["net1"], dead["net2"])
        )
        _, text, _ = commands.run(self.lab.clouds_yaml, "explain", "--port", vm.port["id"])
        self.assertRegex(text, r"DEAD FLOATING IPS(\n.*)*\nnet2 +203.0.113.20")

        vm.prepare_migration(self.lab.host("net2"))
        vm.finish_migration(self.lab.host("net2"))
        wait_equal(["ERROR", "ACTIVE"], statuses, "the status in the other rack")
        self.assertEqual(
            {floating["id"]: "dead-floating-ip", routed["id"]: "unannounced-floating-ip"}, findings()
        )
        _, explanation = commands.run_json(self.lab.clouds_yaml, "explain", "--router", router["id"])
        self.assertEqual([], [each for each in explanation["hosts"] if each["dead_floating_ips"]])

        vm.prepare_migration(self.lab.host("net1"))
        vm.finish_migration(self.lab.host("net1"))
        wait_equal(["ACTIVE", "ACTIVE"], statuses, "the status at home")
        self.assert_reaches("203.0.113.20")


class BuiltInPluginTest(RouterCases, LabTestCase):
    def assert_a_drain_keeps_to_the_segment(self):
        network = self.wired_network()
        router = self.api.router("edge", host="net1")
        self.api.update("routers", router["id"], external_gateway_info=self.gateway(network, "203.0.113.10"))
        self.assert_answers("203.0.113.10", "net1", f"qrouter-{router['id']}")
        self.lab.wait_settled()
        self.addCleanup(drain, "net1", "--undo")
        with Pinger(self.lab.outside, "203.0.113.10", 0.05) as pinger:
            rehearsed = drain("net1", "--move", "--dry-run")
            self.assertEqual(rehearsed, drain("net1", "--move"))
        self.assertEqual((0, ["net1"], "stays"), (pinger.lost, self.hosts(router), rehearsed["edge"][0]))
        self.assertRegex(rehearsed["edge"][1], "net2 cannot take it: .* does not hold 203.0.113.10")

        # net2 has as few routers as net3, which is in the right rack.
        (net3,) = use_hosts("net3")
        self.addCleanup(lambda: self.api.delete("agents", self.api.agent("net3")["id"]))
        self.addCleanup(net3.stop_agent)
        net3.wait_ready()
        self.assertEqual({"edge": ("moved", "net3")}, drain("net1", "--move"))
        self.assertTrue(probes.ping(self.lab.outside, "203.0.113.10"))
        self.assertIn("203.0.113.10", net3.namespace(f"qrouter-{router['id']}").addresses())

    def test_a_drain_keeps_to_the_segment(self):
        self.assert_a_drain_keeps_to_the_segment()

    def test_a_drain_keeps_to_the_segment_with_the_stock_scheduler(self):
        config = neutron_config()
        del config["DEFAULT"]["router_scheduler_driver"]
        self.lab.server.use(self.plugin, config)
        self.assert_a_drain_keeps_to_the_segment()

    def test_full_or_unreachable_segment_gets_no_router(self):
        network = self.recorded_network(allocation_pools=[{"start": "10.5.1.5", "end": "10.5.1.5"}])
        self.assertEqual([], self.hosts(self.router(network, "10.5.9.10")))
        network.port("10.5.1.5")
        hosts = {host for _ in range(3) for host in self.hosts(self.router(network))}
        self.assertEqual({"e13", "e3"}, hosts)


class ComponentPluginTest(RouterCases, LabTestCase):
    plugin = "l3agent-router"
    scheduler = "AZSegmentScheduler"
    close, apart = ("e1a", "e3"), "e1b"

    def test_zone_hints_choose_among_the_hosts_on_the_segment(self):
        network = self.recorded_network()
        for address in ("10.5.1.10", "10.5.1.11"):
            self.assertEqual(
                ["e1b"], self.hosts(self.router(network, address, availability_zone_hints=["west"]))
            )
