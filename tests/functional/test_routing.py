"""Interfaces, gateways, routes and MTU, for each kind of router."""

import errno
import itertools
import socket

from lab import probes
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.kernel import host_state
from tests.functional.support.resources import Subnet
from tests.functional.support.sites import OPTIONS, PATIENT, SiteTestCase, arrives, seen_as

_IP_MTU_DISCOVER, _PROBE_WITHOUT_FRAGMENTS, _IP_RECVERR = 10, 3, 11


def routes(netns, destination):
    found = netns.show(f"route show {destination}")
    return sorted(hop.get("gateway", "link") for route in found for hop in route.get("nexthops", [route]))


class Routing:
    def setUp(self):
        super().setUp()
        self.external = self.cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.red = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.blue = self.cloud.network("10.1.2.0/24", "2001:db8:2::/64")
        self.add_router(self.external, self.red, self.blue)
        self.a, self.b = self.cloud.vm(self.red, self.compute), self.cloud.vm(self.blue, self.net)
        self.build()

    def test_traffic_of_both_families_and_nothing_left_after_deletion(self):
        self.assertEqual(self.a.ipv4, seen_as(self.a, self.b, self.b.ipv4))
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.a, self.outside, FAR[4]))
        self.assertEqual(self.a.ipv6, seen_as(self.a, self.b, self.b.ipv6))
        self.outside.ip(f"route add 2001:db8:1::/64 via {self.router.gateway.ipv6}")
        self.assertEqual(self.a.ipv6, seen_as(self.a, self.outside, FAR[6]))
        self.assertEqual(self.outside.ipv6, seen_as(self.outside, self.a, self.a.ipv6))

        self.neutron.routers.clear()
        self.cloud.apply()
        for host in self.cloud.hosts.values():
            self.assertEqual({"taps": []}, host_state(host))
            self.assertEqual([], [path for path in host.state_path.rglob("*") if self.router.id in path.name])

    def test_the_gateway_follows_its_subnet(self):
        subnet = self.external.subnets[0]
        self.router.set_gateway(self.external)
        self.build()
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.a, self.outside, FAR[4]))

        floating = self.router.add_floating_ip(self.a)
        # A next hop outside the subnet's prefix.
        subnet.gateway_ip = "192.0.2.77"
        self.outside.ip("address add 192.0.2.77/32 dev eth0")
        self.cloud.apply()
        self.assertEqual(["192.0.2.77"], routes(self.edge, "default"))
        self.assertEqual(floating.address, seen_as(self.a, self.outside, FAR[4]))

        subnet.gateway_ip = None
        self.cloud.apply()
        self.assertEqual([], routes(self.edge, "default") + routes(self.edge, "192.0.2.77"))
        self.assertFalse(arrives(self.a, self.outside, FAR[4]))
        self.assertEqual(floating.address, seen_as(self.a, self.outside, self.outside.ipv4))

    def test_a_second_external_subnet_is_on_link(self):
        second = Subnet("192.0.2.0/25")
        self.external.subnets.append(second)
        self.outside.ip(f"address add {second.first}/25 dev eth0")
        floating = self.router.add_floating_ip(self.a, second)
        self.cloud.apply()
        self.assertEqual(["link"], routes(self.edge, second.cidr))
        self.assertEqual(floating.address, seen_as(self.a, self.outside, second.first))
        self.assertEqual(second.first, seen_as(self.outside, self.a, floating.address))

    def test_a_gateway_without_an_address_harms_nothing(self):
        bare = self.router.gateway.describe() | {"fixed_ips": []}
        for key in ("mtu", "subnets", "extra_subnets", "address_scopes"):
            del bare[key]
        self.router.overrides = {"gw_port": bare}
        self.cloud.apply()
        self.assertEqual(self.a.ipv4, seen_as(self.a, self.b, self.b.ipv4))
        self.assertEqual([], routes(self.edge, "default"))
        self.router.overrides = {}
        self.build()
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.a, self.outside, FAR[4]))

    def test_extra_routes_widen_narrow_and_go(self):
        other = self.cloud.vm(self.blue, self.net)
        for guest in (self.b, other):
            guest.ip("address add 10.9.0.1/32 dev lo")
        places = [self.edge, self.compute.namespace(self.router.qrouter)]
        # A next hop that no port reaches is left out, and so is a route that would displace a subnet.
        hopeless = [("10.8.0.0/24", "10.77.0.1"), ("10.1.1.0/24", self.b.ipv4)]
        for hops in ([self.b], [self.b, other], [other], []):
            self.router.routes = [("10.9.0.0/24", hop.ipv4) for hop in hops] + hopeless
            self.cloud.apply()
            for place in places:
                self.assertEqual(sorted(hop.ipv4 for hop in hops), routes(place, "10.9.0.0/24"))
            if len(hops) == 1:
                self.assertEqual(self.a.ipv4, seen_as(self.a, hops[0], "10.9.0.1"))
        self.assertFalse(arrives(self.a, other, "10.9.0.1"))

    def test_mtu_changes_reach_every_device(self):
        for mtu in (1200, 1300, 1500):
            self.blue.mtu = self.external.mtu = mtu
            self.cloud.apply()
            narrow = [
                self.router.interfaces[1].id[:11],
                self.router.snat_ports[self.router.interfaces[1].id].id[:11],
            ]
            for host in self.cloud.hosts.values():
                for link in (
                    link for name in host.namespaces() for link in host.namespace(name).show("link")
                ):
                    if link["ifname"][3:] in narrow or link["ifname"][:3] in ("qg-", "fg-", "rfp", "fpr"):
                        self.assertEqual(mtu, link["mtu"], link["ifname"])
            self.assertEqual([], [change for host in self.cloud.hosts.values() for change in host.plan()])
            if mtu == 1300:
                self.assert_largest_packet(mtu)
        self.assertEqual(self.a.ipv6, seen_as(self.a, self.b, self.b.ipv6))

    def assert_largest_packet(self, mtu):
        with (
            probes.listener(self.b, self.b.ipv4, kind=socket.SOCK_DGRAM) as server,
            self.a.socket(socket.AF_INET, socket.SOCK_DGRAM) as client,
        ):
            client.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _PROBE_WITHOUT_FRAGMENTS)
            client.setsockopt(socket.IPPROTO_IP, _IP_RECVERR, 1)
            client.connect((self.b.ipv4, server.getsockname()[1]))
            server.settimeout(PATIENT)
            client.settimeout(PATIENT)
            client.send(bytes(mtu - 28))
            self.assertEqual(mtu - 28, len(server.recv(2000)))
            client.send(bytes(mtu - 27))
            self.assertEqual(errno.EMSGSIZE, self.assertRaises(OSError, client.recv, 1).errno)

    def test_a_port_that_is_disabled_is_unplugged(self):
        self.router.interfaces[1].admin_state_up = False
        self.cloud.apply()
        self.assertFalse(arrives(self.b, self.a, self.a.ipv4))
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.a, self.outside, FAR[4]))

    def test_snat_for_a_network_behind_a_second_router(self):
        deep = self.cloud.network("10.5.0.0/24")
        inner = self.cloud.router(None, deep, hosts=[self.net])
        transit = inner.add_interface(self.blue, gateway=False)
        outer = (
            self.router.snat_ports[self.router.interfaces[1].id]
            if self.distributed
            else self.router.interfaces[1]
        )
        inner.routes = [("0.0.0.0/0", outer.ipv4)]
        self.router.routes = [("10.5.0.0/24", transit.ipv4)]
        guest = self.cloud.vm(deep, self.net)
        self.cloud.apply()
        self.assertEqual(self.router.gateway.ipv4, seen_as(guest, self.outside, FAR[4]))
        self.assertEqual(self.b.ipv4, seen_as(self.b, guest, guest.ipv4))


class LegacyTest(Routing, SiteTestCase):
    def test_a_new_address_is_announced(self):
        floating = self.router.add_floating_ip(self.a)
        self.outside.ip(f"neighbour add {floating.address} lladdr 02:00:00:00:00:01 nud stale dev eth0")
        self.cloud.apply()
        wait_for(
            lambda: (
                self.outside.show(f"neighbour show {floating.address}")[0]["lladdr"]
                == self.router.gateway.mac
            ),
            "the gratuitous ARP",
            PATIENT,
        )

    def test_the_configured_ipv6_gateway_serves_a_network_without_one(self):
        self.external.subnets[1].gateway_ip = None
        self.outside.ip(
            "address add fe80::1/64 dev eth0", f"route add 2001:db8:1::/64 via {self.router.gateway.ipv6}"
        )
        self.net.configure({"DEFAULT": {"ipv6_gateway": "fe80::1"}})
        self.cloud.apply()
        self.assertEqual(self.a.ipv6, seen_as(self.a, self.outside, FAR[6]))


class DistributedTest(Routing, SiteTestCase):
    distributed = True


class HaTest(Routing, SiteTestCase):
    ha = True


class DistributedHaTest(Routing, SiteTestCase):
    distributed = ha = True


class KindTest(CloudTestCase):
    def test_all_twelve_changes_of_kind_with_no_admin_down_between(self):
        cloud = self.cloud
        host = cloud.host(**OPTIONS)
        external, red = cloud.network("203.0.113.0/24", "2001:db8:e::/64"), cloud.network("10.1.1.0/24")
        router = cloud.router(external, red, hosts=[host])
        outside, plain, public = cloud.outside(external), cloud.vm(red, host), cloud.vm(red, host)
        floating = router.add_floating_ip(public)
        host.start_agent()
        kinds = list(itertools.product([False, True], repeat=2))
        # A walk that takes each of the twelve steps once.
        walk = [kinds[number] for number in (0, 1, 0, 2, 0, 3, 1, 2, 1, 3, 2, 3, 0)]
        self.assertEqual(set(itertools.permutations(kinds, 2)), set(itertools.pairwise(walk)))
        states = {}
        for kind in walk:
            router.distributed, router.ha = kind
            cloud.notify(router)
            self.assertEqual(router.gateway.ipv4, seen_as(plain, outside, FAR[4]), kind)
            self.assertEqual(floating.address, seen_as(public, outside, FAR[4]), kind)
            host.settle()
            state = host_state(host)
            self.assertEqual(states.setdefault(kind, state), state, kind)
            self.assertEqual(router.ha, any(host.state_path.glob(f"ha_confs/{router.id}*")), kind)

    def test_a_virtual_address_is_the_same_whether_we_or_keepalived_add_it(self):
        cloud = self.cloud
        host = cloud.host(**OPTIONS)
        external, red = cloud.network("203.0.113.0/24"), cloud.network("10.1.1.0/24")
        router = cloud.router(external, red, hosts=[host], ha=True)
        host.apply()
        edge = host.namespace(router.edge)
        wait_for(lambda: router.gateway.ipv4 in edge.addresses(), "the promotion")
        floating = router.add_floating_ip(cloud.neutron.port(red))
        host.apply()
        [gateway] = edge.show(f"-4 address show dev {router.gateway.device('qg')}")
        self.assertEqual(
            {router.gateway.ipv4: None, floating.address: None},
            {address["local"]: address.get("broadcast") for address in gateway["addr_info"]},
        )

    def test_an_ipv6_only_router_of_each_kind(self):
        cloud = self.cloud
        host = cloud.host(**OPTIONS)
        external, red = cloud.network("2001:db8:e::/64"), cloud.network("2001:db8:1::/64")
        router = cloud.router(external, red, hosts=[host])
        outside, guest = cloud.outside(external), cloud.vm(red, host)
        outside.ip(f"route add 2001:db8:1::/64 via {router.gateway.ipv6}")
        for router.distributed, router.ha in itertools.product([False, True], repeat=2):
            cloud.apply()
            self.assertEqual(guest.ipv6, seen_as(guest, outside, FAR[6]), (router.distributed, router.ha))
