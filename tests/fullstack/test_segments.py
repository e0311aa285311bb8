"""Instances on routed networks: the real Nova scheduler and API, Placement, and Neutron's segments plugin."""

import json
import subprocess
import sys
import uuid

from lab import config
from lab.api import L3_AGENT, ApiError, upper_pool
from lab.waiting import DEADLINE, wait_equal, wait_for
from tests.fullstack.base import LabTestCase, shared_lab
from tests.fullstack.segments import commands
from tests.fullstack.segments.relay import Relay
from tests.fullstack.segments.stack import (
    PLACEMENT_PORT,
    RoutedNetwork,
    Stack,
    neutron_config,
    register_agent,
    register_switch,
)

# The physical networks of each compute host.
COMPUTES = {
    "a1": ["rack1"],
    "a2": ["rack1"],
    "ab": ["rack1", "rack2"],
    "b1": ["rack2"],
    "x1": [],
    "c1": ["rack3", "rack4"],
}
ALL = sorted(COMPUTES)
RACK1, RACK2, RACK3 = ["a1", "a2", "ab"], ["ab", "b1"], ["c1"]
RACKS_1_AND_2 = ["a1", "a2", "ab", "b1"]
NETWORK_NODE = "gateway1"
MOVES = ("live-migrate", "migrate-or-resize", "evacuate-or-unshelve")

# Some tests wait this out.
CACHE_SECONDS = 2


class World:
    """What the tests of this module share. They change none of it."""


def setUpModule():
    lab = World.lab = shared_lab()
    stack = World.stack = Stack(lab)
    World.neutron_relay, World.placement_relay = Relay(config.API_PORT), Relay(PLACEMENT_PORT)
    stack.start(CACHE_SECONDS, World.neutron_relay.url, World.placement_relay.url)
    settings = neutron_config()
    # Nova's pages are as small, so that every list that the filter and the commands read has several.
    settings["DEFAULT"]["pagination_max_limit"] = 3
    lab.server.use("router", settings)
    stack.wait()
    World.nodes = {host: stack.ask("add_compute", host=host) for host in COMPUTES}
    World.agents = [register_switch(lab, host, names) for host, names in COMPUTES.items()]
    World.agents.append(register_switch(lab, NETWORK_NODE, ["rack4"]))

    # Dual stack on racks 1 and 2, no subnet on rack 3.
    main = World.main = RoutedNetwork(lab.api, ["rack1", "rack2", "rack3"], name="main", project_id="tenant")
    for rack in (1, 2):
        main.subnet(f"rack{rack}", f"10.1.{rack}.0/24", **upper_pool(f"10.1.{rack}.0/24"))
        main.subnet(f"rack{rack}", f"2001:db8:1:{rack}::/64")
    main.subnet(None, "10.1.9.0/24", service_types=["network:routed"])
    other = World.other = RoutedNetwork(lab.api, ["rack2", "rack3"], name="other")
    other.subnet("rack2", "10.2.2.0/24")
    other.subnet("rack3", "10.2.3.0/24", **upper_pool("10.2.3.0/24"))
    stack.wait_published(main.segments["rack1"], main.segments["rack2"], *other.segments.values())


def tearDownModule():
    World.lab.server.use("router", neutron_config())
    World.lab.wipe()
    for id in World.agents:
        World.lab.api.delete("agents", id)
    World.stack.stop()
    World.lab.database.sql(f"delete from segmenthostmappings where host in {(*COMPUTES, NETWORK_NODE)}")


class SegmentsTestCase(LabTestCase):
    def setUp(self):
        super().setUp()
        self.stack, self.main, self.other = World.stack, World.main, World.other

    def network(self, **subnets):
        """A published network. Each keyword names a rack and gives its subnet's fields."""
        network = RoutedNetwork(self.api, list(subnets))
        for rack, fields in subnets.items():
            network.subnet(rack, **{"cidr": f"10.3.{rack[-1]}.0/24", **fields})
        self.stack.wait_published(*network.segments.values())
        return network

    def schedule(self, **request):
        """The hosts that would do, or else the text of NoValidHost."""
        reply = self.stack.ask("schedule", **request)
        return reply.get("hosts") or reply["refusal"]

    def boot(self, *nics, **request):
        """Each NIC is a network, a port, or the fields of a network request."""

        def fields(nic):
            if isinstance(nic, RoutedNetwork):
                return {"network_id": nic.id}
            return {"port_id": nic["id"]} if "mac_address" in nic else nic

        return self.schedule(nics=[fields(nic) for nic in nics], **request)

    def server(self, host, name="server"):
        id = str(uuid.uuid4())
        self.stack.ask("add_server", id=id, name=name, host=host)
        return id

    def plug(self, network, host, name="server"):
        """Start a server on `host` as a compute service does, and return its port."""
        port = network.port(device_id=self.server(host, name), project_id="project")
        return self.api.update("ports", port["id"], device_owner="compute:nova", **{"binding:host_id": host})

    def move(self, server, cache=(), **request):
        """The hosts that would do, which must be the same for every kind of move."""
        first, *others = (self.schedule(move=kind, server=server, cache=cache, **request) for kind in MOVES)
        self.assertEqual([first] * len(others), others)
        return first

    def command(self, *arguments):
        return commands.run_json(self.stack.clouds_yaml, *arguments)


class BootTest(SegmentsTestCase):
    def test_network_goes_to_any_segment_with_a_subnet(self):
        self.assertEqual(RACKS_1_AND_2, self.boot(self.main))

    def test_neutron_gives_an_address_on_just_the_hosts_chosen(self):
        def binds(host):
            port = self.main.port()
            try:
                return self.api.update("ports", port["id"], **{"binding:host_id": host})["fixed_ips"]
            except ApiError as error:
                self.assertIn("HostNotConnectedToAnySegment", str(error))
                return False

        self.assertEqual([host for host in ALL if binds(host)], self.boot(self.main))

    def test_deferred_port(self):
        port = self.main.port()
        self.assertEqual("deferred", port["ip_allocation"])
        self.assertEqual(RACKS_1_AND_2, self.boot(port))

    def test_port_with_addresses_on_one_segment(self):
        port = self.main.port("10.1.2.10", "2001:db8:1:2::10")
        self.assertEqual("immediate", port["ip_allocation"])
        self.assertEqual(RACK2, self.boot(port))

    def test_port_with_addresses_on_two_segments(self):
        self.assertEqual(["ab"], self.boot(self.main.port("10.1.1.11", "2001:db8:1:2::11", host="ab")))

    def test_several_nics(self):
        self.assertEqual(RACK2, self.boot(self.main, self.other))
        self.assertEqual(["ab"], self.boot(self.main.port("10.1.1.12"), self.other))

    def test_network_with_a_fixed_ip(self):
        self.assertEqual(RACK1, self.boot({"network_id": self.main.id, "address": "10.1.1.13"}))
        self.assertEqual(RACK2, self.boot({"network_id": self.main.id, "address": "2001:db8:1:2::13"}))
        self.assertIn("no subnet holds", self.boot({"network_id": self.main.id, "address": "10.7.7.7"}))

    def test_unrouted_network_restricts_nothing(self):
        self.assertEqual(ALL, self.boot({"network_id": self.api.network("plain", "10.4.0.0/24")["id"]}))

    def test_segment_for_other_device_owners_is_left_out(self):
        network = self.network(
            rack1={"service_types": ["network:router_gateway"]},
            rack2={"service_types": ["compute:east"]},
            rack3={},
        )
        self.assertEqual(RACK2 + RACK3, self.boot(network))
        self.assertEqual(RACK3, self.boot(network, zone="nova"))

    def test_a_subnet_on_no_segment_serves_the_hosts_of_all(self):
        network = self.network(rack3={"service_types": ["network:router_gateway"]})
        network.subnet(None, "10.3.9.0/24", service_types=["network:routed", "compute:nova"])
        self.assertEqual(RACK3, self.boot(network))
        port = network.port(host="c1", device_owner="compute:nova")
        self.assertEqual("10.3.9", port["fixed_ips"][0]["ip_address"].rpartition(".")[0])

    def test_the_users_token_goes_with_novas_service_token(self):
        World.neutron_relay.requests.clear()
        self.schedule(project="tenant")
        tokens = {
            (headers["X-Auth-Token"], headers["X-Service-Token"])
            for path, headers in World.neutron_relay.requests
            if path.startswith("/v2.0/networks")
        }
        self.assertEqual({("token", "service")}, tokens)

    def test_port_that_wants_no_address_can_use_a_segment_without_subnets(self):
        network = self.network(rack1={})
        network.add_segment("rack3")
        port = network.port(fixed_ips=[])
        self.assertEqual("none", port["ip_allocation"])
        self.assertEqual(0, self.command("sync", "--apply", "--network", network.id)[0])
        self.assertEqual(RACK1 + RACK3, self.boot(port))
        self.assertEqual(RACK1, self.boot(network))

    def test_auto_or_no_nic_means_the_projects_only_network(self):
        self.assertEqual(RACKS_1_AND_2, self.boot({"network_id": "auto"}, project="tenant"))
        self.assertEqual(RACKS_1_AND_2, self.schedule(project="tenant"))
        self.assertEqual(ALL, self.boot({"network_id": "none"}, project="tenant"))
        self.assertEqual(ALL, self.boot({"network_id": "auto"}, project="newcomer"))

    def test_missing_port_is_named(self):
        id = str(uuid.uuid4())
        self.assertIn(f"Neutron has no port {id}", self.boot({"port_id": id}))

    def test_forced_host_must_reach_the_segment_too(self):
        self.assertEqual(["b1"], self.boot(self.main, force_host="b1"))
        self.assertIn("No valid host", self.boot(self.main, force_host="x1"))

    def test_one_candidate_is_enough(self):
        # Whichever host Placement lists first is wrong for at least one of these.
        limit = {"max_placement_results": 1}
        self.assertEqual(
            RACK3, self.boot({"network_id": self.other.id, "address": "10.2.3.14"}, options=limit)
        )
        self.assertEqual(
            ["ab"], self.boot({"network_id": self.main.id, "address": "10.1.1.14"}, self.other, options=limit)
        )

    def test_novas_option_switches_it_off(self):
        off = {"query_placement_for_routed_network_aggregates": False}
        self.assertEqual(ALL, self.boot(self.main, options=off))

    def test_warm_request_asks_only_for_free_addresses(self):
        def calls():
            return self.stack.ask("run_pre_filter", nics=[{"network_id": self.main.id}])["calls"]

        wait_equal([f"/v2.0/network-ip-availabilities/{self.main.id}"], calls, "a warm request")

    def test_new_segment_is_used_at_once(self):
        network = self.network(rack1={})
        self.assertEqual(RACK1, self.boot(network))
        segment_id = network.add_segment("rack3")
        network.subnet(segment_id, "10.3.3.0/24")
        self.stack.wait_published(segment_id)
        self.assertEqual(RACK1 + RACK3, self.boot(network))


class MoveTest(SegmentsTestCase):
    def test_instance_booted_by_network_stays_on_its_segment(self):
        [host] = self.boot(self.main, options={"max_placement_results": 1})
        port = self.plug(self.main, host)
        self.assertEqual(2, len(port["fixed_ips"]))
        expected = set(ALL)
        for fixed in port["fixed_ips"]:
            segment_id = self.api.show("subnets", fixed["subnet_id"])["segment_id"]
            expected &= set(RACK1 if segment_id == self.main.segments["rack1"] else RACK2)
        hosts = self.move(port["device_id"], cache=[port])
        self.assertEqual(sorted(expected), hosts)
        moved = self.api.update("ports", port["id"], **{"binding:host_id": hosts[-1]})
        self.assertEqual("ovs", moved["binding:vif_type"])

    def test_another_projects_port_with_the_instances_id_counts_for_nothing(self):
        port = self.plug(self.main, "a1")
        self.main.port("10.1.2.99", device_id=port["device_id"], project_id="another")
        self.assertEqual(RACK1, self.move(port["device_id"], cache=[port]))

    def test_empty_network_cache(self):
        self.assertEqual(RACK2, self.move(self.plug(self.main, "b1")["device_id"]))

    def test_deleted_port_in_the_cache(self):
        port = self.plug(self.main, "a1")
        deleted = {"id": str(uuid.uuid4()), "network_id": self.other.id}
        self.assertEqual(RACK1, self.move(port["device_id"], cache=[deleted, port]))

    def test_instance_without_ports_is_not_taken_for_a_boot_without_nics(self):
        self.assertEqual(ALL, self.move(self.server("a1"), project="tenant"))

    def test_full_segment_is_left_out_for_boots_and_kept_for_moves(self):
        network = self.network(
            rack1={"allocation_pools": [{"start": "10.3.1.5", "end": "10.3.1.5"}]}, rack3={}
        )
        network.port("10.3.1.99")
        self.assertEqual(RACK1 + RACK3, self.boot(network))
        port = self.plug(network, "a1")
        self.assertEqual(RACK3, self.boot(network))
        self.assertEqual(RACK1, self.move(port["device_id"], cache=[port]))
        self.assertEqual(RACK1, self.boot({"network_id": network.id, "address": "10.3.1.98"}))

        status, report = self.command("audit", "--network", network.id)
        found = [(each["kind"], each["segment_id"]) for each in report["findings"]]
        self.assertEqual((1, [("nearly-full", network.segments["rack1"])]), (status, found))


class BrokenCloudTest(SegmentsTestCase):
    def test_ipv6_only_segment_is_left_out_until_sync(self):
        network = self.network(rack1={})
        segment_id = network.add_segment("rack3")
        network.subnet(segment_id, "2001:db8:3::/64")
        self.assertEqual(RACK1, self.boot(network))
        self.assertIn(f"segment {segment_id} has no resource provider", self.stack.nova_service.output())
        refusal = self.boot(network.port("2001:db8:3::9"))
        self.assertIn("is not set up for scheduling", refusal)
        self.assertNotIn(segment_id, refusal)

        self.assertEqual(0, self.command("sync", "--apply", "--network", network.id)[0])
        wait_equal(RACK1 + RACK3, lambda: self.boot(network), "the scheduler to see the aggregate")
        # Neutron can go on from what sync made.
        network.subnet(segment_id, "10.3.3.0/24")
        wait_equal((255, 1), lambda: self.stack.inventory(segment_id), "Neutron to add the IPv4 subnet")

    def test_provider_without_an_aggregate(self):
        network = self.network(rack1={}, rack3={})
        self.assertEqual(RACK1 + RACK3, self.boot(network))
        self.stack.set_aggregates(network.segments["rack3"], [])
        wait_equal(RACK1, lambda: self.boot(network), "the scheduler to see the change")
        self.assertIn(f"Left out: segment {network.segments['rack3']}", self.stack.nova_service.output())

    def test_provider_also_in_an_unrelated_aggregate(self):
        network = self.network(rack3={})
        segment_id = network.segments["rack3"]
        unrelated = self.stack.nova("POST", "/os-aggregates", {"aggregate": {"name": "gpus"}})["aggregate"]
        self.stack.nova("POST", f"/os-aggregates/{unrelated['id']}/action", {"add_host": {"host": "x1"}})
        self.stack.set_aggregates(segment_id, [unrelated["uuid"], *self.stack.aggregates_of(segment_id)])
        self.assertEqual(RACK3, self.boot(network))
        self.assertEqual((0, {"changes": []}), self.command("sync", "--network", network.id))

    def test_provider_in_two_aggregates_that_were_named_by_hand(self):
        network = self.network(rack1={})
        segment_id, uuids = network.segments["rack1"], []
        own = self.stack.aggregate(segment_id)
        self.stack.nova("PUT", f"/os-aggregates/{own['id']}", {"aggregate": {"name": "left"}})
        right = self.stack.nova("POST", "/os-aggregates", {"aggregate": {"name": "right"}})["aggregate"]
        for aggregate, action in ((own, "remove_host"), (right, "add_host")):
            self.stack.nova("POST", f"/os-aggregates/{aggregate['id']}/action", {action: {"host": "a2"}})
            uuids.append(aggregate["uuid"])
        self.stack.set_aggregates(segment_id, uuids)
        self.assertEqual(RACK1, self.boot(network))

    def test_failure_of_neutron_or_placement_is_the_reason_given(self):
        network = self.network(rack3={})
        port = network.port()
        for name, relay, path in (
            ("Neutron", World.neutron_relay, "/ports"),
            ("Neutron", World.neutron_relay, "/subnets"),
            ("Neutron", World.neutron_relay, "/network-ip-availabilities"),
            ("Placement", World.placement_relay, "/aggregates"),
        ):
            for status, words in (
                (503, f"{name} answered with status 503"),
                (None, f"{name} did not answer"),
            ):
                with relay.failing(path, status):
                    self.assertRegex(str(self.boot(port)), f"^No valid host was found[^/]*{words}$")
            self.assertRegex(
                self.stack.nova_service.output(), f"{name} did not answer GET [^ ]*{path}.*http://"
            )
        self.assertEqual(RACK3, self.boot(port))

    def test_scheduler_stops_in_a_nova_without_the_hook(self):
        script = (
            "from nova.cmd import scheduler\n"
            "from nova.scheduler import request_filter\n"
            "del request_filter.ALL_REQUEST_FILTERS\n"
            "scheduler.main()"
        )
        done = subprocess.run(
            [sys.executable, "-c", script, "--config-file", self.stack.nova_conf],
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        self.assertEqual(1, done.returncode)
        self.assertIn("RoutedNetworkFilter cannot work with this Nova", done.stdout + done.stderr)


class CommandsTest(SegmentsTestCase):
    def findings(self, network):
        status, report = self.command("audit", "--network", network.id)
        faults = {(f["kind"], f["subject"]) for f in report["findings"] if f["severity"] != "note"}
        self.assertEqual(1 if faults else 0, status)
        return faults

    def change_host(self, aggregate, action, host):
        self.stack.nova("POST", f"/os-aggregates/{aggregate['id']}/action", {action: {"host": host}})

    def test_aggregate_broken_by_hand_is_found_and_repaired(self):
        network = self.network(rack1={})
        self.assertEqual(set(), self.findings(network))
        aggregate = self.stack.aggregate(network.segments["rack1"])
        self.change_host(aggregate, "remove_host", "a1")
        self.change_host(aggregate, "add_host", "x1")
        for host in ("a2", "b1"):
            now = self.stack.aggregates_of(World.nodes[host])
            self.stack.set_aggregates(World.nodes[host], set(now) ^ {aggregate["uuid"]})
        drift = {
            ("host-missing-in-nova", "a1"),
            ("host-extra-in-nova", "x1"),
            ("host-missing-in-placement", "a2"),
            ("host-extra-in-placement", "b1"),
        }
        self.assertEqual(drift, self.findings(network))
        why_not = commands.reasons(self.command("explain", "--network", network.id)[1])
        self.assertIn("is not in its aggregate", why_not["a1"])
        self.assertIn("Nova may choose it all the same", why_not["x1"])

        status, plan = self.command("sync", "--network", network.id)
        self.assertEqual((1, drift), (status, {(each["kind"], each["subject"]) for each in plan["changes"]}))
        self.assertEqual(["ab", "b1", "x1"], self.boot(network))

        self.assertEqual(0, self.command("sync", "--apply", "--network", network.id)[0])
        self.assertEqual(RACK1, self.boot(network))
        self.assertEqual(RACK1, sorted(self.stack.aggregate(network.segments["rack1"])["hosts"]))
        self.assertEqual(set(), self.findings(network))

    def test_deleted_aggregate_is_made_again(self):
        network = self.network(rack3={})
        segment_id = network.segments["rack3"]
        deleted = self.stack.aggregate(segment_id)
        self.change_host(deleted, "remove_host", "c1")
        self.stack.nova("DELETE", f"/os-aggregates/{deleted['id']}")
        self.assertIn(("missing-aggregate", None), self.findings(network))
        self.assertEqual(0, self.command("sync", "--apply", "--network", network.id)[0])
        self.assertEqual([self.stack.aggregate(segment_id)["uuid"]], self.stack.aggregates_of(segment_id))
        self.assertEqual(RACK3, self.boot(network))

    def test_sync_finishes_what_neutron_gives_up_at_a_network_node(self):
        fields = {"gateway_ip": "10.3.0.1", "enable_dhcp": True, "cidr": "10.3.0.0/24"}
        healthy = self.network(rack3=fields)
        network = RoutedNetwork(self.api, ["rack4"])
        network.subnet("rack4", **fields)
        segment_id = network.segments["rack4"]
        wait_for(
            lambda: f"host {NETWORK_NODE} could not be found" in self.lab.server.api.output(),
            "Nova's refusal",
        )
        self.assertIn(("missing-inventory", None), self.findings(network))
        self.assertEqual(0, self.command("sync", "--apply", "--network", network.id)[0])
        self.assertEqual(set(), self.findings(network))
        self.assertEqual(self.stack.inventory(healthy.segments["rack3"]), self.stack.inventory(segment_id))
        self.assertEqual(RACK3, self.boot(network))

    def test_ports_and_routers_of_a_rewired_host_are_misplaced(self):
        network = self.network(rack2=upper_pool("10.3.2.0/24"))
        self.api.update("networks", network.id, **{"router:external": True})
        port = self.plug(network, "b1")
        self.addCleanup(self.api.delete, "agents", register_agent(self.lab, "b1", L3_AGENT))
        gateway = {"network_id": network.id, "external_fixed_ips": [{"ip_address": "10.3.2.20"}]}
        router = self.api.create("routers", external_gateway_info=gateway)
        self.assertEqual(set(), self.findings(network))

        def rewire(name):
            mappings = json.dumps({"bridge_mappings": {name: "br-ex"}, "tunnel_types": []})
            self.lab.database.sql(
                f"update agents set configurations = '{mappings}' where host = 'b1' and topic = 'N/A'"
            )

        rewire("edge1")
        self.addCleanup(rewire, "rack2")
        self.assertEqual(
            {
                ("misplaced-port", port["id"]),
                ("misplaced-router", router["id"]),
                ("host-extra-in-nova", "b1"),
            },
            self.findings(network),
        )

    def test_audit_of_the_whole_cloud_finds_a_left_over_provider(self):
        id = str(uuid.uuid4())
        self.stack.placement("POST", "/resource_providers", {"uuid": id, "name": f"Neutron segment id {id}"})
        report = self.command("audit")[1]
        self.assertEqual(
            [id], [each["subject"] for each in report["findings"] if each["kind"] == "left-over"]
        )
        self.assertEqual(int(self.lab.database.sql(ROUTED_SEGMENTS)[0][0]), report["segments"])

    def test_explain_agrees_with_the_scheduler(self):
        status, explanation = self.command("explain", "--network", "main", "--network", "other")
        self.assertEqual((0, self.boot(self.main, self.other)), (status, commands.eligible(explanation)))
        why_not = commands.reasons(explanation)
        self.assertEqual(ALL, list(why_not))
        self.assertIn(f"its segment {self.main.segments['rack3']} has no subnet", why_not["c1"])
        self.assertIn(f"network {self.other.id}: it reaches no segment", why_not["a1"])

        explanation = self.command("explain", "--network", "main", "--fixed-ip", "10.1.2.77")[1]
        self.assertEqual(RACK2, commands.eligible(explanation))
        self.assertIn("does not hold 10.1.2.77", commands.reasons(explanation)["a1"])
        self.assertEqual(1, self.command("explain", "--network", "main", "--fixed-ip", "10.7.7.7")[0])

    def test_explain_a_port_and_a_server(self):
        port = self.plug(self.main, "a2", name="web")
        self.assertEqual(RACK1, commands.eligible(self.command("explain", "--port", port["id"])[1]))
        status, text, _ = commands.run(self.stack.clouds_yaml, "explain", "--server", "web")
        self.assertEqual(0, status)
        self.assertRegex(text, r"\na2 +yes +here")
        self.assertRegex(text, r"\nb1 +no .*does not hold")

    def test_without_nova_they_report_what_neutron_knows_with_names(self):
        settings = json.loads(self.stack.clouds_yaml.read_text())
        clouds = self.stack.clouds_yaml.with_name("no-nova.yaml")
        for change, status, severity in (
            ({"has_compute": False}, 0, "note"),
            ({"compute_endpoint_override": "http://127.0.0.1:9/v2.1"}, 2, "warning"),
        ):
            clouds.write_text(json.dumps({"clouds": {"lab": settings["clouds"]["lab"] | change}}))
            found, report = commands.run_json(clouds, "audit", "--network", "other")
            findings = [(each["kind"], each["severity"]) for each in report["findings"]]
            self.assertEqual((status, [("not-checked", severity)]), (found, findings))
            found, text, _ = commands.run(clouds, "explain", "--network", "other")
            self.assertEqual(0, found)
            self.assertRegex(text, r"network other \(\w{8}\) needs segment rack. \(\w{8}\) or rack")
            self.assertRegex(text, r"\nb1 +yes")
            self.assertRegex(text, r"\na1 +no")
            self.assertIn("\n\nThese are Neutron's hosts", text)
            self.assertEqual(2, commands.run(clouds, "sync")[0])

    def test_unknown_name_is_one_clear_line(self):
        for flag in ("--network", "--port", "--router"):
            self.assertEqual(
                (2, "", f"l3agent segments: no {flag[2:]} has the name or id 'nothing'\n"),
                commands.run(self.stack.clouds_yaml, "explain", flag, "nothing"),
            )


ROUTED_SEGMENTS = """
select count(*) from networksegments
where network_id in (select network_id from subnets where segment_id is not null)
"""
