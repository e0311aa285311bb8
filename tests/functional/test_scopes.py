"""Address scopes, in both families."""

from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.resources import new_id
from tests.functional.support.sites import BRIEF, SiteTestCase, arrives, seen_as

PUBLIC, PRIVATE = ({4: new_id(), 6: new_id()} for _ in range(2))


class ScopeTests:
    def setUp(self):
        super().setUp()
        cloud = self.cloud
        scopes = {"public": PUBLIC, "private": PRIVATE, "peer": PRIVATE, "plain": None}
        self.networks = {
            name: cloud.network(f"10.1.{number}.0/24", f"2001:db8:{number}::/64", scopes=scope)
            for number, (name, scope) in enumerate(scopes.items(), 1)
        }
        external = cloud.network("203.0.113.0/24", "2001:db8::/64", scopes=PUBLIC)
        self.add_router(external, *self.networks.values())
        for name, network in self.networks.items():
            setattr(self, name, cloud.vm(network, self.compute))
            self.route_from_outside(network, self.router.gateway)
        self.build()

    def test_equal_scopes_route_and_different_ones_do_not(self):
        public, private, outside = self.public, self.private, self.outside
        for version in (4, 6):
            for source, target in ((private, self.peer), (public, outside), (outside, public)):
                self.assertEqual(
                    source.port.address(version), seen_as(source, target, target.port.address(version))
                )
            for source, target in ((private, public), (self.plain, private), (outside, private)):
                self.assertFalse(arrives(source, target, target.port.address(version)), version)
        self.assertEqual(self.router.gateway.ipv4, seen_as(private, outside, FAR[4]))
        self.assertFalse(arrives(private, outside, FAR[6]))

        self.router.enable_snat = False
        self.cloud.apply()
        self.assertFalse(arrives(private, outside, FAR[4]))
        self.assertEqual(public.ipv4, seen_as(public, outside, FAR[4]))

    def test_a_floating_ip_crosses_to_the_external_scope_and_to_no_other(self):
        private, public, outside = self.private, self.public, self.outside
        ip = self.router.add_floating_ip(private)
        self.cloud.apply()
        self.assertEqual(outside.ipv4, seen_as(outside, private, ip.address))
        self.assertEqual(ip.address, seen_as(private, outside, FAR[4]))
        flow = Flow(self, private, public, public.ipv4).open()
        self.assertFalse(arrives(public, private, private.ipv4))
        self.assertFalse(arrives(private, self.plain, self.plain.ipv4))
        self.assertFalse(arrives(self.peer, public, public.ipv4))

        self.router.floating_ips.remove(ip)
        self.cloud.apply()
        self.assertIsNone(flow.ask(BRIEF))
        self.assertFalse(flow.answer(BRIEF))


class LegacyScopeTest(ScopeTests, SiteTestCase):
    def test_a_network_that_changes_its_scope(self):
        flow = Flow(self, self.private, self.peer, self.peer.ipv6).open()
        self.networks["peer"].scopes = PUBLIC
        self.cloud.apply()
        self.assertIsNone(flow.ask(BRIEF))
        self.assertFalse(flow.answer(BRIEF))
        self.assertEqual(self.peer.ipv4, seen_as(self.peer, self.outside, FAR[4]))


class HaScopeTest(ScopeTests, SiteTestCase):
    ha = True


class DvrScopeTest(ScopeTests, SiteTestCase):
    distributed = True

    def cut_snat_host(self):
        self.cloud.fabric.ip(f"link set {self.cloud.trunk(self.net, self.router.gateway.network)} down")

    def test_a_subnet_of_the_external_scope_exits_at_its_own_host(self):
        networks = [
            self.cloud.network(f"10.2.{n}.0/24", scopes=scope) for n, scope in enumerate((PUBLIC, PRIVATE))
        ]
        fast, slow = (self.cloud.vm(network, self.compute) for network in networks)
        for network in networks:
            self.router.add_interface(network)
            self.route_from_outside(network, self.agent_gateway(self.compute))
        self.cloud.apply()
        self.assertEqual(self.router.gateway.ipv4, seen_as(slow, self.outside, FAR[4]))
        self.cut_snat_host()
        self.assertEqual(fast.ipv4, seen_as(fast, self.outside, FAR[4]))
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, fast, fast.ipv4))
        self.assertFalse(arrives(slow, self.outside, FAR[4]))
        self.assertFalse(arrives(self.outside, slow, slow.ipv4))

        networks[0].scopes = PRIVATE
        self.cloud.apply()
        self.assertFalse(arrives(fast, self.outside, FAR[4]))
        self.assertFalse(arrives(self.outside, fast, fast.ipv4))

    def test_a_host_without_external_access_has_no_fast_exit(self):
        inland = self.cloud.host("cmp3", "dvr_no_external")
        network = self.cloud.network("10.2.0.0/24", scopes=PUBLIC)
        self.router.add_interface(network)
        guest = self.cloud.vm(network, inland)
        self.route_from_outside(network, self.router.gateway)
        self.cloud.apply()
        self.assertEqual({self.router.qrouter}, inland.namespaces())
        self.assertEqual(guest.ipv4, seen_as(guest, self.outside, FAR[4]))

    def test_ipv6_at_the_compute_host_passes_only_within_a_scope(self):
        self.cut_snat_host()
        shared = self.compute.namespace(f"fip-{self.router.gateway.network.id}")
        near = self.compute.namespace(self.router.qrouter).show(f"-6 address show rfp-{self.router.id[:10]}")
        (peer,) = (address["local"] for address in near[0]["addr_info"])
        for name in ("public", "private"):
            # As a routing daemon would.
            self.route_from_outside(self.networks[name], self.agent_gateway(self.compute))
            shared.ip(
                f"route add {self.networks[name].subnets[1].cidr} via {peer} dev fpr-{self.router.id[:10]}"
            )
        self.assertEqual(self.public.ipv6, seen_as(self.public, self.outside, FAR[6]))
        self.assertEqual(self.outside.ipv6, seen_as(self.outside, self.public, self.public.ipv6))
        self.assertFalse(arrives(self.private, self.outside, FAR[6]))
        self.assertFalse(arrives(self.outside, self.private, self.private.ipv6))

    def test_a_centralized_floating_ip_crosses_scopes(self):
        guest = self.cloud.vm(self.networks["private"], self.cloud.host("cmp3", "dvr_no_external"))
        ip = self.router.add_floating_ip(guest)
        self.cloud.apply()
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, guest, ip.address))
        self.assertEqual(ip.address, seen_as(guest, self.outside, FAR[4]))


class DvrHaScopeTest(ScopeTests, SiteTestCase):
    distributed = ha = True
