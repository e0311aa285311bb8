"""What is asked of Neutron and Placement, and how long answers are trusted."""

import keystoneauth1.exceptions
import msgspec
import testtools

from l3agent.errors import ConfigError, MalformedInput
from l3agent.segments.neutron_api import NetworkAgent, Neutron
from l3agent.segments.nova_apis import PlacementApi
from l3agent.segments.resolver import MISSING_LINK_SECONDS, Resolver
from l3agent.segments.rest import ApiError, Rest
from tests.unit.segments.builders import Adapter, nic, subnet


def dual_stack(segments):
    return [
        subnet(f"s{n}", cidr) for n in range(segments) for cidr in (f"10.0.{n}.0/24", f"2001:db8:{n}::/64")
    ]


class ResolverTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.now = 0
        self.resolver = Resolver(60, lambda: self.now)
        self.subnets = dual_stack(2)
        self.used = {}
        self.answers = {}
        self.adapter = Adapter(self.answer)

    def answer(self, path, query):
        if path in self.answers:
            return self.answers[path]
        if path == "/subnets":
            return {"subnets": msgspec.to_builtins(self.subnets)}
        if path == "/network-ip-availabilities/net":
            rows = [
                {"subnet_id": s.id, "total_ips": 100, "used_ips": self.used.get(s.id, 0)}
                for s in self.subnets
            ]
            return {"network_ip_availability": {"subnet_ip_availability": rows}}
        return {"aggregates": [f"agg-{path.split('/')[2]}"], "resource_provider_generation": 1}

    def aggregates(self, each=None):
        self.adapter.paths.clear()
        neutron, placement = Neutron(Rest("Neutron", self.adapter)), PlacementApi(self.adapter)
        decision = self.resolver.decide([each or nic()], neutron, placement, dict)
        return [aggregate for term in decision.member_of for aggregate in term]

    def test_warm_request_makes_one_call_however_many_segments(self):
        for segments in (2, 50):
            self.now += 60
            self.subnets = dual_stack(segments)
            cold = self.aggregates()
            self.assertEqual((segments, segments + 2), (len(cold), len(self.adapter.paths)))
            self.assertEqual(cold, self.aggregates())
            self.assertEqual(["/network-ip-availabilities/net"], self.adapter.paths)

    def test_port_with_addresses_asks_only_after_its_own_segment(self):
        self.assertEqual(["agg-s1"], self.aggregates(nic(self.subnets[2])))
        self.assertEqual(["/subnets", "/resource_providers/s1/aggregates"], self.adapter.paths)

    def test_changed_aggregate_is_seen_when_the_cache_ends(self):
        self.aggregates()
        self.answers["/resource_providers/s0/aggregates"] = {
            "aggregates": ["new"],
            "resource_provider_generation": 2,
        }
        self.now = 59
        self.assertEqual(["agg-s0", "agg-s1"], self.aggregates())
        self.now = 60
        self.assertEqual(["agg-s1", "new"], self.aggregates())

    def test_missing_provider_is_looked_for_again_soon(self):
        self.answers["/resource_providers/s0/aggregates"] = 404, {}
        self.assertEqual(["agg-s1"], self.aggregates())
        self.answers.clear()
        self.now = MISSING_LINK_SECONDS
        self.assertEqual(["agg-s0", "agg-s1"], self.aggregates())

    def test_new_and_deleted_subnets_are_seen_at_once(self):
        self.aggregates()
        self.subnets = dual_stack(3)[2:]
        self.assertEqual(["agg-s1", "agg-s2"], self.aggregates())
        self.subnets = dual_stack(4)
        self.assertEqual(["agg-s3"], self.aggregates(nic(self.subnets[-1])))

    def test_network_that_becomes_routed_is_seen_at_once(self):
        self.subnets = [subnet(None, "10.0.0.0/24")]
        self.assertEqual([], self.aggregates())
        self.subnets = [subnet("s0", "10.0.0.0/24")]
        self.assertEqual(["agg-s0"], self.aggregates())

    def test_old_answer_does_not_hide_a_failure(self):
        self.aggregates()
        self.now = 60
        self.answers["/resource_providers/s1/aggregates"] = 500, "database is away"
        error = self.assertRaises(ApiError, self.aggregates)
        self.assertRegex(str(error), "^Placement answered .* 500: database is away")

    def test_free_addresses_are_not_needed(self):
        self.answers["/network-ip-availabilities/net"] = 403, {}
        self.assertEqual(["agg-s0", "agg-s1"], self.aggregates())
        self.subnets = dual_stack(1)
        self.assertEqual(["agg-s0"], self.aggregates())

    def test_addresses_outside_the_pool_do_not_fill_it_on_a_server_without_details(self):
        id = self.subnets[0].id
        self.used[id] = 100
        for first, expected in ((2, ["agg-s0", "agg-s1"]), (1, ["agg-s1"])):
            ips = [{"subnet_id": id, "ip_address": f"10.0.0.{n}"} for n in range(first, first + 100)]
            self.answers["/ports"] = {"ports": [{"id": "p", "network_id": "net", "fixed_ips": ips}]}
            self.assertEqual(expected, self.aggregates())

    def test_hidden_segment_id_is_not_taken_for_an_unrouted_network(self):
        self.answers["/subnets"] = {
            "subnets": [{"id": "x", "network_id": "net", "cidr": "10.0.0.0/24", "ip_version": 4}]
        }
        self.answers["/extensions/segment"] = {"extension": {}}
        self.assertRaises(ConfigError, self.aggregates)
        self.answers["/extensions/segment"] = 404, {}
        self.assertEqual([], self.aggregates())

    def test_malformed_reply_is_an_error_that_names_the_service(self):
        bad_cidr = {"id": "x", "network_id": "net", "cidr": "ten", "ip_version": 4, "segment_id": "s0"}
        for body in (
            "<html>",
            [],
            {},
            {"subnets": None},
            {"subnets": [{"segment_id": "s0"}]},
            {"subnets": [bad_cidr]},
        ):
            self.answers["/subnets"] = body
            self.assertIn("Neutron", str(self.assertRaises(MalformedInput, self.aggregates)))


class RestTest(testtools.TestCase):
    def collect(self, answer):
        return Rest("Neutron", Adapter(answer)).collect("/ports", "ports", int, network_id="net")

    def test_pages_are_fetched_from_our_endpoint_with_our_filters(self):
        def answer(path, query):
            self.assertEqual(("/ports", "net"), (path, query["network_id"]))
            page = int(query.get("marker", [0])[0])
            link = {
                "rel": "next" if page < 2 else "previous",
                "href": f"http://other.example/x?marker={page + 1}",
            }
            return {"ports": [page], "ports_links": [link]}

        self.assertEqual([0, 1, 2], self.collect(answer))

    def test_endless_pages_are_an_error(self):
        page = {"ports": [1], "ports_links": [{"rel": "next", "href": "/ports?marker=1"}]}
        self.assertRaises(MalformedInput, self.collect, lambda path, query: page)

    def test_timeout_names_the_call(self):
        def answer(path, query):
            raise keystoneauth1.exceptions.ConnectTimeout("too slow")

        error = self.assertRaises(ApiError, self.collect, answer)
        self.assertEqual("Neutron did not answer GET /ports: ConnectTimeout: too slow", str(error))


class AgentTest(testtools.TestCase):
    def test_physical_networks(self):
        for configurations, names in (
            ({"bridge_mappings": {"a": "br-a"}, "device_mappings": {"b": ["eth0"]}}, {"a", "b"}),
            ({"bridge-mappings": "a:br-a, b:br-b"}, {"a", "b"}),
            ({"bridge-mappings": ""}, set()),
            ({"interface_mappings": {}}, set()),
            ({"agent_mode": "legacy"}, None),
        ):
            self.assertEqual(
                names, NetworkAgent("host", "any", configurations=configurations).physical_networks
            )
