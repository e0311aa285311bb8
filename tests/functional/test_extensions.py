"""Port forwarding, rate limits, conntrack helpers and NDP proxies."""

import itertools

from l3agent.dataplane.nftables import library
from lab import probes
from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.kernel import host_state
from tests.functional.support.sites import BRIEF, PATIENT, SiteTestCase, arrives, seen_as
from tests.tiers import alone


class ExtensionTestCase(SiteTestCase):
    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.inner = cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.add_router(cloud.network("203.0.113.0/24", "2001:db8::/64"), self.inner)
        self.a, self.b = cloud.vm(self.inner, self.compute), cloud.vm(self.inner, self.compute)
        self.shared = self.router.add_floating_ip()

    def forward(self, protocol, ports, guest, internal_ports):
        return self.neutron.forward(self.shared, protocol, ports, guest.ipv4, internal_ports)

    def add_helper(self, name="tftp", protocol="udp", port=69):
        fields = {"router_id": self.router.id, "helper": name, "protocol": protocol, "port": port}
        return self.neutron.add_object("ConntrackHelper", **fields)

    def publish(self, guest):
        fields = {"router_id": self.router.id, "port_id": guest.port.id, "ip_address": guest.ipv6}
        return self.neutron.add_object("NDPProxy", **fields)

    def assert_limit(self, kbps, source, target, address):
        self.assertTrue(probes.holds_to_rate(source, target, address, kbps, BRIEF), f"{kbps} to {address}")


class ExtensionTests:
    def test_forwardings_are_added_edited_and_deleted(self):
        a, b, outside, address = self.a, self.b, self.outside, self.shared.address
        self.forward("tcp", 22, a, 2222)
        edited = self.forward("udp", 53, a, 5353)
        self.forward("udp", "100:102", b, "200:202")
        deleted = self.forward("udp", "1000:60000", a, "1000:60000")
        self.forward("tcp", "300:400", b, 8080)
        self.build()
        self.assertEqual(outside.ipv4, seen_as(outside, a, address, 22, 2222))
        self.assertEqual(outside.ipv4, seen_as(outside, b, address, 377, 8080))
        self.assertEqual(self.router.gateway.ipv4, seen_as(b, a, address, 22, 2222))
        self.assertFalse(arrives(outside, a, address, 22, 2222))
        old = Flow(self, outside, a, address, 53, 5353).open()
        ranged = Flow(self, outside, a, address, 60000).open()
        kept = [Flow(self, outside, b, address, port, port + 100).open() for port in (100, 102)]
        early = Flow(self, outside, b, address, 103, 203)
        self.assertIsNone(early.ask(BRIEF))

        edited["versioned_object.data"] |= {"internal_ip_address": b.ipv4}
        self.neutron.objects["PortForwarding"].remove(deleted)
        self.forward("udp", 103, b, 203)
        self.cloud.apply()
        self.assertEqual((None, None), (old.ask(BRIEF), ranged.ask(BRIEF)))
        self.assertTrue(all(flow.answer() for flow in kept))
        early.open()
        Flow(self, outside, b, address, 53, 5353).open()

        self.neutron.objects["PortForwarding"].clear()
        self.router.floating_ips.clear()
        self.cloud.apply()
        self.assertIsNone(early.ask(BRIEF))
        self.assertNotIn(address, self.edge.addresses())

    def test_a_conntrack_helper_lets_a_related_connection_in(self):
        self.build()
        self.assertFalse(probes.tftp_answered(self.a, self.outside, self.outside.ipv4, BRIEF))
        helper = self.add_helper()
        self.cloud.apply()
        self.assertTrue(probes.tftp_answered(self.a, self.outside, self.outside.ipv4, PATIENT))
        if self.distributed:
            self.assertNotIn("helper", self.compute.namespace(self.router.qrouter).run("nft", "list ruleset"))
        self.neutron.objects["ConntrackHelper"].remove(helper)
        self.cloud.apply()
        self.assertFalse(probes.tftp_answered(self.b, self.outside, self.outside.ipv4, BRIEF))

    def test_only_published_ipv6_addresses_are_reached(self):
        a, b, outside = self.a, self.b, self.outside
        self.router.enable_ndp_proxy = True
        proxy = self.publish(a)
        self.build()
        # The upstream router takes the subnet to be on its link.
        outside.ip(
            "route add 2001:db8:1::/64 dev eth0",
            f"route add {b.ipv6} via {self.router.gateway.ipv6} dev eth0",
        )
        self.assertEqual(outside.ipv6, seen_as(outside, a, a.ipv6))
        answering = self.agent_gateway(self.compute) if self.distributed else self.router.gateway
        self.assertEqual(answering.mac, outside.show(f"neighbour show {a.ipv6}")[0]["lladdr"])
        self.assertFalse(arrives(outside, b, b.ipv6))

        self.neutron.objects["NDPProxy"].remove(proxy)
        self.cloud.apply()
        self.assertFalse(arrives(outside, a, a.ipv6))
        self.router.enable_ndp_proxy = False
        self.cloud.apply()
        self.assertEqual(outside.ipv6, seen_as(outside, b, b.ipv6))


class LimitTests:
    @alone
    def test_udp_is_held_to_its_limit_in_each_direction_also_after_a_down_and_up(self):
        a, b, outside, neutron = self.a, self.b, self.outside, self.neutron
        floating, free = self.router.add_floating_ip(a), self.cloud.vm(self.inner, self.compute)
        self.router.add_floating_ip(free)
        floating.qos_policy_id = neutron.qos_policy(ingress=800, egress=500)
        self.shared.qos_policy_id = neutron.qos_policy(ingress=600)
        self.router.qos_policy_id = neutron.qos_policy(ingress=400, egress=700)
        self.forward("udp", "1024:65535", b, "1024:65535")
        self.build()
        self.router.admin_state_up = False
        self.cloud.apply()
        self.assertEqual(set(), self.net.namespaces())
        self.router.admin_state_up = True
        self.build()
        self.assert_limit(800, outside, a, floating.address)
        self.assert_limit(500, a, outside, FAR[4])
        self.assert_limit(600, outside, b, self.shared.address)
        self.assert_limit(400, outside, self.edge, self.router.gateway.ipv4)
        self.assert_limit(700, b, outside, FAR[4])
        self.assert_limit(None, free, outside, FAR[4])


class LegacyExtensionTest(ExtensionTests, LimitTests, ExtensionTestCase):
    def burst(self, address):
        """How many of 100 small datagrams, sent at once, arrive."""
        flow = Flow(self, self.outside, self.a, address)
        for _ in range(100):
            flow.send()
        return len(list(iter(lambda: flow.receive(BRIEF), None)))

    @alone
    def test_a_limit_is_changed_and_removed(self):
        floating = self.router.add_floating_ip(self.a)
        self.build()
        Flow(self, self.outside, self.a, floating.address).open()
        # A datagram is 29 bytes, and the bucket 125 bytes a kilobit.
        for policy, least, most in (
            (self.neutron.qos_policy(ingress=1), 1, 30),
            (self.neutron.qos_policy(ingress=1, burst=12), 40, 80),
            (self.neutron.qos_policy(ingress=2**31 - 1), 90, 100),
            (self.neutron.qos_policy(ingress=1), 1, 30),
            (None, 90, 100),
        ):
            floating.qos_policy_id = policy
            self.cloud.apply()
            arrived = self.burst(floating.address)
            self.assertTrue(least <= arrived <= most, f"{arrived} arrived, not {least} to {most}")

    def test_a_limit_that_cannot_be_installed_is_left_out_until_it_can_and_stops_nothing_else(self):
        apply = library.Context.apply

        def without_limits(context, commands):
            if "rate over" in commands:
                raise library.Rejected("nftables: Could not process rule: No such file or directory")
            apply(context, commands)

        floating = self.router.add_floating_ip(self.a)
        floating.qos_policy_id = self.neutron.qos_policy(ingress=1)
        self.forward("tcp", 22, self.b, 22)
        self.patch(library.Context, "apply", without_limits)
        (refused,) = (item for outcome in self.net.converge().outcomes for item in outcome.refused)
        self.assertEqual("QoS rule", refused.kind)
        self.assertIn("No such file or directory", refused.reason)
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, self.b, self.shared.address, 22))
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, self.a, floating.address))
        self.patch(library.Context, "apply", apply)
        self.net.apply()
        self.assertLess(self.burst(floating.address), 30)

    def test_changes_in_any_order_end_in_the_same_rules(self):
        floating, forwardings = self.router.add_floating_ip(self.a), self.neutron.objects["PortForwarding"]
        self.router.floating_ips.remove(floating)
        steps = (
            lambda: self.forward("tcp", 22, self.b, 22),
            lambda: self.router.floating_ips.append(floating),
            lambda: self.add_helper(),
        )
        states = []
        for order in itertools.permutations(steps):
            forwardings.clear()
            self.neutron.objects["ConntrackHelper"].clear()
            self.router.floating_ips = [self.shared]
            for step in (lambda: None, *order):
                step()
                self.net.apply()
            states.append(host_state(self.net))
        self.assertEqual([states[0]] * len(states), states)

    def test_a_push_takes_effect_and_a_missed_one_heals_at_the_next_fetch(self):
        self.net.start_agent()
        pushed = self.forward("tcp", 22, self.a, 22)
        self.net.push([pushed], "created")
        self.net.settle()
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, self.a, self.shared.address, 22))
        self.forward("tcp", 23, self.b, 23)
        self.cloud.notify(self.router)
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, self.b, self.shared.address, 23))

    def test_an_extension_that_is_not_configured_does_nothing(self):
        self.net.configure({"agent": {"extensions": ""}})
        self.build()
        before = host_state(self.net)
        self.forward("tcp", 22, self.a, 22)
        self.add_helper()
        self.publish(self.a)
        self.router.enable_ndp_proxy = True
        self.router.qos_policy_id = self.shared.qos_policy_id = self.neutron.qos_policy(ingress=1)
        self.assertEqual([], self.net.apply())
        self.assertEqual(before, host_state(self.net))


class HaExtensionTest(ExtensionTests, ExtensionTestCase):
    ha = True

    @alone
    def test_a_router_that_stops_being_ha_while_it_is_down_keeps_its_extensions(self):
        self.shared.qos_policy_id = self.neutron.qos_policy(ingress=600)
        self.forward("udp", "1024:65535", self.b, "1024:65535")
        self.build()
        self.router.ha = False
        self.cloud.apply()
        self.assertEqual([], [link for link in self.edge.show("link") if link["ifname"].startswith("ha-")])
        self.assert_limit(600, self.outside, self.b, self.shared.address)


class DvrExtensionTest(ExtensionTests, ExtensionTestCase):
    distributed = True

    def test_an_address_on_a_host_without_external_access_is_published_by_the_snat_host(self):
        guest = self.cloud.vm(self.inner, self.cloud.host("cmp3", "dvr_no_external"))
        self.router.enable_ndp_proxy = True
        self.publish(guest)
        self.build()
        self.outside.ip("route add 2001:db8:1::/64 dev eth0")
        self.assertEqual(self.outside.ipv6, seen_as(self.outside, guest, guest.ipv6))
        self.assertEqual(
            self.router.gateway.mac, self.outside.show(f"neighbour show {guest.ipv6}")[0]["lladdr"]
        )


class DvrHaExtensionTest(ExtensionTests, LimitTests, ExtensionTestCase):
    distributed = ha = True
