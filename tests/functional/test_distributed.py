"""The distributed component's neighbours, its uplink and the shared `fip-` namespace."""

import socket
import struct

from l3agent.errors import ServerError
from lab import probes
from lab.traffic import Pinger
from lab.waiting import wait_equal
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.kernel import Events, host_state, read_layout
from tests.functional.support.sites import PATIENT, arrives, seen_as
from tests.tiers import alone


def arp_update(router, port):
    table = {"ip_address": port.ipv4, "mac_address": port.mac, "subnet_id": port.network.subnets[0].id}
    return {"router_id": router.id, "arp_table": table}


class DistributedTestCase(CloudTestCase):
    maxDiff = None

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.net, self.compute = cloud.host("net1"), cloud.host("cmp1", "dvr")
        self.external, self.red = cloud.network("203.0.113.0/24"), cloud.network("10.1.1.0/24")
        self.fip = f"fip-{self.external.id}"
        self.router = self.add_router(self.red)
        self.outside, self.guest = cloud.outside(self.external), cloud.vm(self.red, self.compute)
        self.floating = self.router.add_floating_ip(self.guest)

    def add_router(self, network):
        return self.cloud.router(self.external, network, hosts=[self.net], distributed=True)

    def add_tenant(self):
        """Another router, whose guest has the same fixed address."""
        network = self.cloud.network("10.1.1.0/24")
        router = self.add_router(network)
        guest = self.cloud.vm(network, self.compute)
        return router, guest, router.add_floating_ip(guest)

    def assert_floats(self, guest, floating):
        self.assertEqual(floating.address, seen_as(guest, self.outside, FAR[4]))
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, guest, floating.address))

    def exits(self, host):
        rules = host.namespace(self.router.qrouter).show("rule")
        return {rule["src"] for rule in rules if rule["table"] == "16" and rule.get("iif") != "lo"}


class FloatingTest(DistributedTestCase):
    def test_a_floating_ip_needs_no_centralized_component(self):
        self.cloud.apply()
        self.net.namespace(self.router.snat).ip(f"link set {self.router.gateway.device('qg')} down")
        self.assert_floats(self.guest, self.floating)
        for self.router.admin_state_up in (False, True):
            self.compute.apply()
        self.assertEqual({self.router.qrouter, self.fip}, self.compute.namespaces())
        self.assert_floats(self.guest, self.floating)

    def test_a_floating_ip_changes_target_and_host(self):
        second = self.cloud.vm(self.red, self.compute)
        self.cloud.apply()
        self.assert_floats(self.guest, self.floating)
        self.floating.port = second.port
        self.cloud.apply()
        self.assertEqual({second.ipv4}, self.exits(self.compute))
        self.assert_floats(second, self.floating)
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.guest, self.outside, FAR[4]))

        before = host_state(self.net)
        second.port.migrating_to = "net1"
        self.cloud.apply()
        self.assertEqual({second.ipv4}, self.exits(self.net))
        # The target is ready, and must not draw the traffic yet.
        self.assertEqual(self.agent_gateway_mac("cmp1"), self.floating_mac())
        second.port.migrating_to = None
        self.cloud.apply()
        self.assertEqual(before, host_state(self.net))

        second.port.migrating_to = "net1"
        self.cloud.apply()
        second.move(self.net)
        self.cloud.apply()
        wait_equal(self.agent_gateway_mac("net1"), self.floating_mac, "the announcement", PATIENT)
        self.assertEqual(set(), self.exits(self.compute))
        self.assert_floats(second, self.floating)

    def agent_gateway_mac(self, host):
        return self.neutron.agent_gateways[host, self.external.id].mac

    def floating_mac(self):
        return self.outside.show(f"neighbour show {self.floating.address}")[0]["lladdr"]

    def test_floating_ips_of_other_hosts_and_of_none_are_ignored(self):
        others = [self.floating.describe() | {"host": host} for host in ("cmp9", None)]
        self.router.overrides = {"_floatingips": others}
        self.cloud.apply()
        self.assertEqual(set(), self.exits(self.compute))
        self.assertFalse(arrives(self.outside, self.guest, self.floating.address))

    def test_proxy_arp_is_not_delayed(self):
        self.cloud.apply()
        device = self.neutron.agent_gateways["cmp1", self.external.id].device("fg")
        delay = self.compute.namespace(self.fip).run("cat", f"/proc/sys/net/ipv4/neigh/{device}/proxy_delay")
        self.assertIn(int(delay), (0, 1))
        mac, wanted = (
            bytes.fromhex(self.outside.port.mac.replace(":", "")),
            socket.inet_aton(self.floating.address),
        )
        request = (
            struct.pack("!HHBBH", 1, 0x800, 6, 4, 1)
            + mac
            + socket.inet_aton(self.outside.ipv4)
            + bytes(6)
            + wanted
        )
        with self.outside.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x806)) as asker:
            asker.settimeout(PATIENT)
            for _ in range(20):
                asker.sendto(request, ("eth0", 0x806, 0, 0, b"\xff" * 6))
                while asker.recv(64)[14:24] != wanted + mac:
                    pass

    def test_clearing_the_gateway_removes_every_way_out(self):
        kept = self.add_tenant()
        self.cloud.apply()
        self.router.set_gateway(None)
        self.cloud.apply()
        inside = read_layout(self.compute.namespace(self.router.qrouter), [4])
        self.assertEqual({"local", "main", "default"}, {rule[2] for rule in inside["rules"]})
        self.assertEqual([("main", "10.1.1.0/24")], [route[:2] for route in inside["routes"]])
        shared = read_layout(self.compute.namespace(self.fip), [4])
        self.assertEqual({None, "lo", f"fpr-{kept[0].id[:10]}"}, {rule[1] for rule in shared["rules"]})
        self.assertEqual(1, sum(route[1] == "default" for route in shared["routes"] if route[0] != "16"))
        self.assert_floats(*kept[1:])
        self.assertNotIn(self.router.snat, self.net.namespaces())

    def test_each_external_network_has_its_namespace(self):
        self.cloud.apply()
        other = self.cloud.network("192.0.2.0/25")
        self.router.floating_ips.clear()
        self.router.set_gateway(other)
        kept = self.add_tenant()
        self.cloud.apply()
        self.assertEqual({self.fip, f"fip-{other.id}"}, {n for n in self.compute.namespaces() if "fip" in n})
        self.assert_floats(*kept[1:])
        floating, self.outside = self.router.add_floating_ip(self.guest), self.cloud.outside(other)
        self.neutron.routers.remove(kept[0])
        self.cloud.apply()
        self.assertEqual({self.router.qrouter, f"fip-{other.id}"}, self.compute.namespaces())
        self.assert_floats(self.guest, floating)

    def test_an_extra_route_through_the_external_network_goes_in_the_routers_table(self):
        beyond = self.cloud.vm(self.external)
        beyond.ip("address add 198.18.0.1/32 dev lo")
        self.router.routes = [("198.18.0.0/24", beyond.ipv4)]
        _, neighbour, _ = self.add_tenant()
        self.cloud.apply()
        self.assertEqual(self.floating.address, seen_as(self.guest, beyond, "198.18.0.1"))
        self.assertFalse(arrives(neighbour, beyond, "198.18.0.1"))

    def test_a_host_without_external_access_builds_no_way_out(self):
        inland = self.cloud.host("cmp3", "dvr_no_external")
        self.guest.move(inland)
        self.cloud.apply()
        self.assertEqual({self.router.qrouter}, inland.namespaces())
        self.assertEqual(set(), self.exits(inland) | self.exits(self.net))
        self.assert_floats(self.guest, self.floating)

    def test_removing_an_interface_removes_its_snat_port(self):
        blue = self.cloud.network("10.1.2.0/24")
        self.cloud.apply()
        before = [host_state(host) for host in (self.net, self.compute)]
        self.router.add_interface(blue)
        self.cloud.apply()
        self.assertEqual(
            2, sum(link["ifname"][:3] == "sg-" for link in self.net.namespace(self.router.snat).show("link"))
        )
        self.router.remove_interface(blue)
        self.cloud.apply()
        self.assertEqual(before, [host_state(host) for host in (self.net, self.compute)])


class SharedNamespaceTest(DistributedTestCase):
    def test_routers_that_arrive_together_ask_for_one_port(self):
        self.compute.configure({"l3agent": {"sync_batch_size": 1}})
        self.compute.start_agent()
        self.neutron.routers.clear()
        self.neutron.agent_gateways.clear()
        self.compute.classic.router_deleted({}, router_id=self.router.id)
        wait_equal(set(), self.compute.namespaces, "the namespaces to go", PATIENT)
        asked = []
        self.neutron.before_call = lambda name, _: asked.append(name)
        tenants = [self.add_tenant() for _ in range(10)]
        self.cloud.notify(*(router for router, _, _ in tenants))
        self.assertEqual(1, asked.count("get_agent_gateway_port"))
        self.assert_floats(*tenants[-1][1:])

        # The last one leaves as a new one arrives, and the server has replaced the port.
        leaving, self.neutron.routers = self.neutron.routers, []
        self.neutron.agent_gateways.clear()
        newcomer = self.add_tenant()
        self.cloud.notify(*leaving, newcomer[0])
        self.assertEqual({newcomer[0].qrouter, self.fip}, self.compute.namespaces())
        ports = [
            link["ifname"] for link in self.compute.namespace(self.fip).show("link") if "fg" in link["ifname"]
        ]
        self.assertEqual([self.neutron.agent_gateways["cmp1", self.external.id].device("fg")], ports)
        self.assert_floats(*newcomer[1:])

    def test_a_new_port_reaches_the_routers_that_were_not_notified(self):
        quiet = self.add_tenant()
        self.compute.start_agent()
        self.assert_floats(*quiet[1:])
        self.neutron.agent_gateways.clear()
        self.cloud.notify(self.router)
        self.assert_floats(*quiet[1:])

    @alone
    def test_one_routers_changes_cost_another_no_packet(self):
        busy, _, _ = self.add_tenant()
        self.compute.start_agent()
        self.assert_floats(self.guest, self.floating)
        with (
            Events(self.compute.namespace(self.router.qrouter)) as events,
            Pinger(self.guest, FAR[4]) as pinger,
        ):
            for busy.admin_state_up in (False, True, False):
                self.cloud.notify(busy)
        self.assertEqual(([], 0), (events.seen, pinger.lost))

    def test_without_the_port_the_rest_works_and_the_uplink_follows(self):
        def refuse(name, _):
            if name == "get_agent_gateway_port":
                raise ServerError("get_agent_gateway_port: the server raised IpAddressGenerationFailure")

        plain = self.cloud.vm(self.red, self.compute)
        self.net.apply()
        self.neutron.before_call = refuse
        self.compute.start_agent(wait=False)
        self.compute.wait_until_synced(PATIENT)
        self.compute.pin_distributed_ports()
        self.assertEqual(self.router.gateway.ipv4, seen_as(plain, self.outside, FAR[4]))
        self.assertIn("IpAddressGenerationFailure", self.log.output)
        self.neutron.before_call = lambda *_: None
        self.compute.settle()
        self.assert_floats(self.guest, self.floating)


class NeighbourTest(DistributedTestCase):
    def neighbours(self):
        entries = self.compute.namespace(self.router.qrouter).show("neighbour show nud permanent")
        return {entry["dst"]: entry["lladdr"] for entry in entries if entry["dev"].startswith("qr-")}

    def expected(self, *ports):
        return {port.ipv4: port.mac for port in (self.guest.port, *self.router.active_snat_ports, *ports)}

    def test_entries_that_come_early_late_or_never(self):
        early = []

        def arrive_during_the_fetch(name, _):
            if name == "get_ports_by_subnet" and not early:
                early.append(self.neutron.port(self.red, "net1"))
                self.compute.classic.add_arp_entry({}, payload=arp_update(self.router, early[0]))

        doomed = self.neutron.port(self.red, "net1")
        self.neutron.after_call = arrive_during_the_fetch
        self.compute.start_agent()
        self.assertEqual(self.expected(doomed, *early), self.neighbours())

        late = self.neutron.port(self.red, "net1")
        self.compute.classic.add_arp_entry({}, payload=arp_update(self.router, late))
        self.cloud.notify(self.router)
        self.assertEqual(self.expected(doomed, late, *early), self.neighbours())

        self.compute.restart()
        self.neutron.ports.remove(doomed)
        self.compute.start_agent()
        self.assertEqual(self.expected(late, *early), self.neighbours())

    def test_a_late_removal_does_not_take_the_next_owners_entry(self):
        first = self.neutron.port(self.red, "net1")
        self.compute.start_agent()
        removal = arp_update(self.router, first)
        first.mac = "fa:16:3e:aa:bb:cc"
        self.compute.classic.add_arp_entry({}, payload=arp_update(self.router, first))
        self.compute.classic.del_arp_entry({}, payload=removal)
        self.compute.settle()
        self.assertEqual(self.expected(first), self.neighbours())
        self.compute.classic.del_arp_entry({}, payload=arp_update(self.router, first))
        self.compute.settle()
        self.assertEqual(self.expected(), self.neighbours())

    def test_a_virtual_ip_has_the_mac_of_a_guest_that_may_hold_it(self):
        reservation = self.neutron.port(self.red)
        self.guest.port.address_pairs = [reservation.ipv4, "10.1.1.128/25", "2001:db8::1"]
        self.guest.ip(f"address add {reservation.ipv4}/32 dev eth0")
        self.compute.apply()
        self.assertEqual(self.expected() | {reservation.ipv4: self.guest.port.mac}, self.neighbours())
        self.assertTrue(probes.ping(self.compute.namespace(self.router.qrouter), reservation.ipv4, PATIENT))


class RelatedRouterTest(DistributedTestCase):
    def setUp(self):
        super().setUp()
        self.transit, self.far_side = self.cloud.network("10.7.0.0/24"), self.cloud.network("10.8.0.0/24")
        near = self.router.add_interface(self.transit)
        self.related = self.cloud.router(None, self.far_side, hosts=[], distributed=True)
        far = self.related.add_interface(self.transit, gateway=False)
        self.router.routes, self.related.routes = [("10.8.0.0/24", far.ipv4)], [("0.0.0.0/0", near.ipv4)]

    def test_a_router_that_is_here_for_its_neighbours_sake_stays(self):
        for host in (self.compute, self.net):
            # It is on `net` because the other is scheduled there, which stock says only of both together.
            host.configure({"l3agent": {"sync_batch_size": 1}})
            host.start_agent()
            with Events(host.namespace(self.related.qrouter)) as events:
                self.cloud.notify(self.router)
                self.cloud.notify(self.related)
                host.restart()
                host.start_agent()
                self.assertIn(self.related.qrouter, host.namespaces())
            self.assertEqual([], events.seen)

    def test_it_comes_with_its_neighbours_notification(self):
        self.guest.port.host = None
        self.compute.start_agent()
        self.guest.port.host = "cmp1"
        self.cloud.notify(self.router)
        self.assertEqual({self.router.qrouter, self.related.qrouter, self.fip}, self.compute.namespaces())
