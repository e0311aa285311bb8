"""Whatever Neutron accepts either works, or is left out alone and shown."""

import ipaddress
import os
import random
import urllib.request

import netaddr

from lab import probes
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.neutron import wire_object
from tests.functional.support.oddities import Oddities
from tests.functional.support.operations import ask, operate, run
from tests.functional.support.resources import Network, Port, Subnet, new_id
from tests.functional.support.sites import PATIENT, SiteTestCase, arrives, seen_as

SEEDS = range(*map(int, os.environ.get("L3AGENT_ODD_SEEDS", "0:8").split(":")))


class OddTestCase(SiteTestCase):
    def setUp(self):
        super().setUp()
        self.external = self.cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.red, self.blue = (
            self.cloud.network("10.1.1.0/24", "2001:db8:1::/64"),
            self.cloud.network("10.1.2.0/24"),
        )
        self.add_router(self.external, self.red, self.blue)
        self.inner, self.public = (self.cloud.vm(network, self.compute) for network in (self.red, self.blue))
        self.floating = self.router.add_floating_ip(self.public)
        self.forwarded = self.router.add_floating_ip()
        self.hosts = list(dict.fromkeys([self.net, self.compute]))

    def start(self):
        for host in self.hosts:
            operate(self, host)
        self.wait_promoted()

    def wait_promoted(self):
        wait_for(lambda: self.router.gateway.ipv4 in self.edge.addresses(), "the gateway address")

    def left_out(self):
        rows = (row for host in self.hosts for row in ask(host, "status")["components"])
        return {(item["kind"], item["id"]): item["reason"] for row in rows for item in row["left_out"]}

    def assert_works(self, *said):
        for host in self.hosts:
            self.assertEqual(0, run(host, "status")[0], (*said, run(host, "status")[1]))
        self.assertEqual(self.inner.ipv4, seen_as(self.inner, self.public, self.public.ipv4), said)
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.inner, self.outside, FAR[4]), said)
        self.assertEqual("203.0.113.1", seen_as(self.outside, self.public, self.floating.address), said)
        self.assertTrue(probes.ping(self.inner, "2001:db8:1::1", PATIENT), said)


class LegacyPropertyTest(OddTestCase):
    def make_odd(self, odd):
        router, neutron = self.router, self.neutron
        router.interfaces = router.interfaces[:2]
        for cidr in odd.subnets():
            network = Network([Subnet(cidr)])
            router.interfaces.append(network.port("network:router_interface", gateway=True))
            (subnet,) = network.subnets
            snat_port = Port(network, {str(subnet.range[2]): subnet}, "network:router_centralized_snat")
            router.snat_ports[router.interfaces[-1].id] = snat_port
        ports = [router.gateway, *router.interfaces, *router.active_snat_ports]
        subnets = [
            subnet.cidr for port in (router.gateway, *router.interfaces) for subnet in port.network.subnets
        ]
        routes = odd.routes(subnets, {str(netaddr.IPAddress(ip)) for port in ports for ip in port.fixed_ips})
        router.routes = [(route["destination"], route["nexthop"]) for route in routes]
        self.inner.port.address_pairs = odd.address_pairs()
        for objects in neutron.objects.values():
            objects.clear()
        for item in odd.forwardings():
            target = random.Random(str(item)).choice([self.inner.ipv4] * 5 + [self.inner.ipv6])
            neutron.forward(
                self.forwarded,
                item["protocol"],
                item["external_port_range"],
                target,
                item["internal_port_range"],
            )
        for helper in odd.helpers():
            neutron.add_object("ConntrackHelper", router_id=router.id, **helper)
        rules = [wire_object(kind, id=new_id(), **fields) for kind, fields in odd.qos_rules()]
        policy = neutron.add_object("QosPolicy", rules=rules)["versioned_object.data"]["id"]
        self.floating.qos_policy_id = router.qos_policy_id = policy

    def installed_routes(self):
        found = set()
        for family in ("-4", "-6"):
            for route in self.edge.show(f"{family} route show protocol static"):
                if route["dst"] != "default":
                    hops = route.get("nexthops", [route])
                    found |= {(ipaddress.ip_network(route["dst"]), hop.get("gateway")) for hop in hops}
        return found

    def missing_routes(self):
        installed, left_out = self.installed_routes(), self.left_out()
        return [
            (to, via)
            for to, via in self.router.routes
            if (ipaddress.ip_network(str(netaddr.IPNetwork(to))), via) not in installed
            and ("route", f"{to} via {via}") not in left_out
        ]

    def test_ordinary_traffic_flows_and_the_host_is_ready(self):
        self.start()
        kinds = set()
        for seed in SEEDS:
            with self.neutron.lock:
                self.make_odd(Oddities(random.Random(f"{type(self).__name__} {seed}")))
            self.cloud.wire()
            for host in self.hosts:
                host.classic.network_update({}, network={"id": self.red.id})
                host.settle()
            self.assert_works(f"seed {seed}", self.router.routes)
            wait_equal([], self.missing_routes, f"each route of seed {seed} to work or be shown", PATIENT)
            for host in self.hosts:
                wait_equal([], host.plan, f"{host.name} to have no drift with seed {seed}", PATIENT)
            kinds |= {kind for kind, _ in self.left_out()}
        self.assertLessEqual({"route", "subnet", "port forwarding", "conntrack helper", "QoS rule"}, kinds)
        self.assertNotIn("ERROR", self.log.output)


class HaPropertyTest(LegacyPropertyTest):
    ha = True


class DistributedPropertyTest(LegacyPropertyTest):
    distributed = True


class DistributedHaPropertyTest(LegacyPropertyTest):
    distributed = ha = plugin = True


class ExampleTest(OddTestCase):
    def test_a_route_with_a_netmask_is_installed(self):
        self.router.routes = [("10.8.0.0/255.255.0.0", self.inner.ipv4)]
        self.build()
        self.assertEqual(
            ["10.8.0.0/16"], [route["dst"] for route in self.edge.show("route show 10.8.0.0/16")]
        )

    def test_a_route_that_is_in_the_kernel_twice_ends_up_there_once(self):
        self.router.routes = [("10.8.0.0/16", self.inner.ipv4)]
        self.build()
        for verb in ("append", "prepend"):
            self.edge.ip(f"route {verb} 10.8.0.0/16 via 10.1.2.77 protocol static")
            self.build()
            self.assertEqual(
                [self.inner.ipv4], [r["gateway"] for r in self.edge.show("route show 10.8.0.0/16")]
            )

    def test_a_longer_internal_range_maps_as_many_ports_as_there_are_outside(self):
        self.neutron.forward(self.forwarded, "udp", "3000:3001", self.inner.ipv4, "9000:9003")
        self.build()
        path = (self.outside, self.inner, self.forwarded.address)
        for outer, inner in ((3000, 9000), (3001, 9001)):
            self.assertTrue(probes.udp_exchange(*path, outer, inner, timeout=PATIENT)[0])
        self.assertFalse(arrives(*path, 3002, 9002))

    def test_what_is_left_out_is_shown_everywhere_logged_once_and_not_retried(self):
        self.router.routes = [("10.7.0.0/16", "10.1.2.255")]
        helper = self.neutron.add_object(
            "ConntrackHelper", router_id=self.router.id, helper="nosuch", protocol="tcp", port=21
        )["versioned_object.data"]["id"]
        self.net.configure({"l3agent": {"metrics_port": 9102}})
        self.start()
        self.cloud.notify(self.router)

        self.assert_works()
        reasons = self.left_out()
        self.assertEqual(
            {("route", "10.7.0.0/16 via 10.1.2.255"), ("conntrack helper", helper)}, set(reasons)
        )
        for command in (["status"], ["show", self.router.id]):
            status, text = run(self.net, *command)
            self.assertEqual(0, status)
            for (_, id_), reason in reasons.items():
                self.assertRegex(text, f"{id_}.*{reason}")
        metrics = self.net.call(
            lambda: (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open("http://127.0.0.1:9102/metrics")
                .read()
            )
        )
        self.assertIn(f'l3agent_left_out{{kind="route",router_id="{self.router.id}"}} 1.0', metrics.decode())
        self.assertEqual(2, self.log.output.count("WARNING Left out of"))
        self.assertEqual(0, self.net.agent.tracker.routers[self.router.qrouter].failed_passes)

        self.router.routes = []
        self.cloud.notify(self.router)
        self.assertEqual([("conntrack helper", helper)], list(self.left_out()))

    def test_of_overlapping_forwardings_the_narrower_stays(self):
        wide = self.neutron.forward(self.forwarded, "udp", "3000:3009", self.inner.ipv4, "3000:3009")
        self.neutron.forward(self.forwarded, "udp", 3005, self.inner.ipv4, 53)
        self.start()
        self.assertIn("overlaps", self.left_out()["port forwarding", wide["versioned_object.data"]["id"]])
        self.assertTrue(arrives(self.outside, self.inner, self.forwarded.address, 3005, 53))

    def test_an_error_in_a_forwarding_names_it_and_its_router(self):
        bad = self.neutron.forward(self.forwarded, "tcp", "9:1", self.inner.ipv4, "1:9")
        self.cloud.wire()
        (error,) = self.net.converge().errors
        self.assertIn(self.router.id, error)
        self.assertIn(f"PortForwarding {bad['versioned_object.data']['id']}", error)

    def test_an_interface_that_linux_cannot_have_is_left_out(self):
        multicast, tiny = (self.router.add_interface(self.cloud.network(f"10.2.{n}.0/24")) for n in (1, 2))
        multicast.mac, tiny.network.mtu = "01:00:5e:00:00:01", 60
        self.start()
        self.assert_works()
        self.assertEqual({("interface", multicast.id), ("interface", tiny.id)}, set(self.left_out()))

    def test_a_name_that_cannot_be_encoded_is_shown_escaped(self):
        self.router.name = "caf\udce9"
        self.start()
        self.assertIn("caf\\udce9", run(self.net, "status")[1])
        self.assertEqual(0, run(self.net, "show", self.router.id)[0])

    def test_ranges_cost_no_more_elements_than_the_limit(self):
        """The default quota has 50 floating IPs. One range with the costliest offset fits."""
        for _ in range(50):
            self.neutron.forward(
                self.router.add_floating_ip(), "tcp", "1:43690", self.inner.ipv4, "21846:65535"
            )
        self.neutron.forward(self.forwarded, "udp", "1:65535", self.inner.ipv4, "1:65535")
        self.neutron.forward(self.forwarded, "tcp", "1000:1099", self.inner.ipv4, "2000:2099")
        self.start()
        self.assert_works()
        self.assertEqual(49, len(self.left_out()))
        self.assertEqual(
            100, self.edge.run("nft", "list map inet l3agent forwarded_ports").count(" : 10.1.1.")
        )
        self.assertEqual("203.0.113.1", seen_as(self.outside, self.inner, self.forwarded.address, 1099, 2099))

    def test_a_long_range_moves_and_its_neighbour_stays(self):
        self.neutron.forward(self.forwarded, "tcp", "22", self.inner.ipv4, "2222")
        for shift in (1, 2):
            del self.neutron.objects["PortForwarding"][1:]
            self.neutron.forward(
                self.forwarded, "tcp", "1000:8999", self.inner.ipv4, f"100{shift}:{8999 + shift}"
            )
            self.build()
            for ports in ((22, 2222), (8999, 8999 + shift)):
                self.assertEqual(
                    "203.0.113.1", seen_as(self.outside, self.inner, self.forwarded.address, *ports)
                )


class VirtualIpTest(OddTestCase):
    distributed = True

    def test_neither_a_resync_nor_a_restart_moves_it(self):
        ports = [self.neutron.port(self.red, self.compute) for _ in range(2)]
        for port in ports:
            port.address_pairs = ["10.1.1.200"]
        self.start()

        def owner():
            (entry,) = self.compute.namespace(self.router.qrouter).show("neighbour show 10.1.1.200")
            return entry["lladdr"]

        for port in (*ports, ports[0]):
            table = {"subnet_id": self.red.subnets[0].id, "ip_address": "10.1.1.200", "mac_address": port.mac}
            self.compute.classic.add_arp_entry({}, payload={"router_id": self.router.id, "arp_table": table})
            self.compute.classic.network_update({}, network={"id": self.red.id})
            self.compute.settle()
            self.assertEqual(port.mac, owner())
            operate(self, self.compute)
            self.assertEqual(port.mac, owner())


class VirtualIpWithPluginTest(VirtualIpTest):
    plugin = True
