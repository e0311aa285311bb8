import itertools

import testtools
from hypothesis import given, settings
from hypothesis import strategies as st

from l3agent.segments import decision as routers
from l3agent.segments.decision import choose_link, decide
from l3agent.segments.model import SegmentLink, compute_owner, published_name
from tests.unit.segments.builders import OWNER, networks, nic, subnet

A4, A6 = subnet("a", "10.0.1.0/24"), subnet("a", "2001:db8:1::/64")
B4, B6 = subnet("b", "10.0.2.0/24"), subnet("b", "2001:db8:2::/64")
LINKS = {"a": SegmentLink(("agg-a",)), "b": SegmentLink(("agg-b",))}


def left_out(decision):
    return {entry.segment_id: entry.reason for each in decision.requirements for entry in each.left_out}


class DecisionTest(testtools.TestCase):
    def test_each_aggregate_and_each_term_appears_once(self):
        decision = decide([nic(), nic(), nic(A4, A6)], networks(A4, A6, B4, B6), LINKS)
        self.assertEqual([("agg-a", "agg-b"), ("agg-a",)], decision.member_of)

    def test_addresses_on_two_segments_need_both(self):
        self.assertEqual([("agg-a",), ("agg-b",)], decide([nic(A4, B6)], networks(A4, B6), LINKS).member_of)

    def test_unrouted_network_needs_nothing(self):
        plain = subnet(None, "10.0.0.0/24")
        for each in (nic(), nic(plain), nic(requested_address="192.0.2.1"), nic(allocates=False)):
            self.assertEqual((), decide([each], networks(plain, segment_ids=("a",)), {}).requirements)

    def test_every_segment_left_out_has_its_reason(self):
        routers_only = subnet("c", "10.0.3.0/24", service_types=("network:router_gateway",))
        spare = (subnet("e", "10.0.5.0/24"), subnet("f", "10.0.6.0/24"))
        topology = networks(
            A4, A6, B4, B6, routers_only, *spare, segment_ids=("d",), free={A4.id: 0, B6.id: 0}
        )
        decision = decide(
            [nic()], topology, {"e": SegmentLink(problem="has no aggregate"), "f": SegmentLink(("agg-f",))}
        )
        reasons = {
            "a": "has no free IPv4 address",
            "b": "has no free IPv6 address",
            "c": "serves only network:router_gateway",
            "d": "has no subnet",
            "e": "has no aggregate",
        }
        self.assertEqual(
            (reasons, [("agg-f",)], None), (left_out(decision), decision.member_of, decision.refusal)
        )
        self.assertEqual(["e"], [entry.segment_id for entry in decision.unpublished])

    def test_slaac_subnet_is_never_full(self):
        slaac = subnet("a", "2001:db8:1::/64", ipv6_address_mode="slaac")
        self.assertEqual({"a"}, decide([nic()], networks(slaac, free={slaac.id: 0})).segments)

    def test_service_types_of_zones(self):
        topology = networks(subnet("a", "10.0.1.0/24", service_types=("compute:east",)), B4)
        for zone, segments in (("east", {"a", "b"}), ("west", {"b"}), (None, {"a", "b"})):
            self.assertEqual(segments, decide([nic(owner=compute_owner(zone))], topology).segments)

    def test_address_that_no_port_can_have_is_refused(self):
        topology = networks(A4, subnet(None, "10.0.9.0/24", service_types=("network:routed",)))
        for each, words in (
            (nic(requested_address="10.0.9.1"), "serves only network:routed"),
            (nic(requested_address="2001:db8::1"), "no subnet holds"),
            (nic(B4), "is not on its network"),
        ):
            self.assertIn(words, decide([each], topology, LINKS).refusal)

    def test_refusal_is_short_and_leads_with_what_can_be_repaired(self):
        subnets = [subnet(f"s{n:02}", f"10.0.{n}.0/24") for n in range(50)]
        decision = decide(
            [nic(subnets[-1])], networks(*subnets), {"s49": SegmentLink(problem="has no aggregate")}
        )
        self.assertRegex(
            decision.refusal, "^no segment can take .*?: segment s49 has no aggregate;.*and 45 more$"
        )

    @settings(derandomize=True, max_examples=200, deadline=None, database=None)
    @given(
        st.lists(
            st.tuples(
                st.sampled_from("abc"),
                st.booleans(),
                st.sampled_from([(), (OWNER,), ("other",)]),
                st.booleans(),
            ),
            min_size=1,
            max_size=6,
        )
    )
    def test_host_on_one_segment_is_chosen_just_when_allocation_would_succeed(self, rows):
        subnets = [
            subnet(segment, f"2001:db8:{n}::/64" if ipv6 else f"10.0.{n}.0/24", service_types=types)
            for n, (segment, ipv6, types, _) in enumerate(rows)
        ]
        free = {each.id: int(row[3]) for each, row in zip(subnets, rows, strict=True)}
        decision = decide([nic()], networks(*subnets, free=free))
        for segment in "abc":
            offered = [(ipv6, room) for s, ipv6, types, room in rows if s == segment and types != ("other",)]
            succeeds = bool(offered) and all((ipv6, True) in offered for ipv6, _ in offered)
            self.assertEqual(succeeds, not decision.unmet({segment}))
        self.assertEqual({row[0] for row in rows}, decision.segments ^ left_out(decision).keys())


class LinkTest(testtools.TestCase):
    def test_choice_of_aggregate(self):
        own = {"own": published_name("a"), "gpus": "gpus"}
        without = {"gpus": "gpus", "renamed": "rack 1", "of-b": published_name("b")}
        for linked, names, aggregates in (
            (None, own, ()),
            (set(), own, ()),
            ({"own", "gpus"}, own, ("own",)),
            ({"gpus"}, own, ()),
            ({"renamed"}, without, ("renamed",)),
            ({"renamed", "gpus"}, without, ("gpus", "renamed")),
            ({"of-b"}, without, ()),
        ):
            link = choose_link("a", linked, names)
            self.assertEqual((aggregates, not aggregates), (link.aggregates, bool(link.problem)), linked)


class HaMembersTest(testtools.TestCase):
    REACH = {host: frozenset(host[:-1]) for host in ("a1", "a2", "a3", "b1", "b2", "ab1")}  # noqa: RUF012

    def test_members_can_use_any_address_that_one_of_them_is_given(self):
        for hosts in itertools.permutations(self.REACH, 4):
            chosen = routers.interchangeable(self.REACH, hosts, (), 2)
            self.assertEqual(1, len({self.REACH[host] for host in chosen}))
            self.assertGreater(len(chosen), 1)

    def test_redundancy_comes_first_then_staying_put_then_load(self):
        hosts = ["ab1", "b1", "a1", "a2", "a3", "b2"]
        self.assertEqual(["b1", "b2"], routers.interchangeable(self.REACH, hosts, {"ab1"}, 2))
        self.assertEqual(["a1", "a2", "a3"], routers.interchangeable(self.REACH, hosts, {"a3"}, 2))
        self.assertEqual(["a1", "a2", "a3"], routers.interchangeable(self.REACH, hosts, {"b1"}, 0))
        self.assertEqual([], routers.interchangeable(self.REACH, [], (), 2))

    def test_a_gateway_on_no_segment_needs_any_one(self):
        pool = subnet(None, "10.9.0.0/24")
        for_vms = subnet("b", "10.0.2.0/24", service_types=("compute:nova",))
        for held, subnets, fits, segments in (
            ([pool], [A4, pool], True, ("a", "c")),
            ([pool, A4], [A4, pool], False, ("a",)),
            ([], [for_vms, pool], True, ("b", "c")),
            ([], [A4, pool], False, ("a", "c")),
            ([], [for_vms], False, ()),
        ):
            gateway, known = (
                nic(*held, owner="network:router_gateway"),
                networks(*subnets, segment_ids=("c",)),
            )
            [requirement] = routers.decide([gateway], known).requirements
            self.assertEqual(
                (fits, segments), (routers.fits_any_segment(gateway, known["net"]), requirement.segments)
            )

    def test_members_are_spread_over_zones_then_segments_then_by_order(self):
        hosts = ["a1", "a2", "ab1", "b1", "b2"]
        zones = {host: frozenset({"west" if host == "a2" else "east"}) for host in hosts}
        for domains, members, wanted, expected in (
            ([self.REACH], [], 3, ["a1", "b1", "a2"]),
            ([self.REACH], ["b2"], 2, ["b2", "a1"]),
            ([self.REACH], ["a1", "a2", "a3"], 2, ["a1", "a2", "a3"]),
            ([zones, self.REACH], [], 3, ["a1", "a2", "b1"]),
        ):
            self.assertEqual(expected, routers.spread(domains, hosts, members, wanted))
        self.assertEqual(hosts, sorted(routers.spread([self.REACH], hosts, [], 0)))
