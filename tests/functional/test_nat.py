"""Address translation, and the end of the connections that a change leaves without one."""

import socket

from l3agent.dataplane.nftables import stale
from l3agent.dataplane.ports.driver import bridge_name
from lab import probes
from lab.traffic import Stream
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.flows import Flow
from tests.functional.support.hosts import METADATA_IPV4, METADATA_IPV6
from tests.functional.support.operations import ask, operate, server_down
from tests.functional.support.sites import BRIEF, OPTIONS, PATIENT, SiteTestCase, arrives, seen_as, tracked


class NatTests:
    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.inner = cloud.network("10.1.1.0/24")
        self.add_router(cloud.network("203.0.113.0/24"), self.inner)
        self.x, self.y, self.plain = (cloud.vm(self.inner, self.compute) for _ in range(3))
        self.x_ip, self.y_ip = self.router.add_floating_ip(self.x), self.router.add_floating_ip(self.y)
        self.gateway = self.router.gateway.ipv4
        self.build()

    def test_sources(self):
        x, y, plain, outside = self.x, self.y, self.plain, self.outside
        self.assertEqual(self.gateway, seen_as(plain, outside, FAR[4]))
        self.assertEqual(self.x_ip.address, seen_as(x, outside, FAR[4]))
        self.assertEqual(outside.ipv4, seen_as(outside, x, self.x_ip.address))
        self.assertTrue(probes.ping(outside, self.x_ip.address, PATIENT))
        self.assertEqual(self.gateway, seen_as(plain, x, self.x_ip.address))
        self.assertEqual(self.y_ip.address, seen_as(y, x, self.x_ip.address))

    def test_a_change_ends_the_connections_of_its_own_address_alone(self):
        x, y, outside = self.x, self.y, self.outside
        place = self.compute.namespace(self.router.qrouter)
        to_x, from_x = Flow(self, outside, x, self.x_ip.address).open(), Flow(self, x, outside, FAR[4]).open()
        others = [Flow(self, outside, y, self.y_ip.address), Flow(self, y, outside, FAR[4])]
        shared = Flow(self, self.plain, outside, FAR[4]).open()
        others = [flow.open() for flow in others]

        self.x_ip.port = self.plain.port
        self.cloud.apply()
        self.assertEqual([], [line for line in tracked(place) if f"={x.ipv4} " in line])
        self.assertIsNone(to_x.ask(BRIEF))
        self.assertFalse(from_x.answer(BRIEF))
        self.assertEqual(self.gateway, from_x.ask())
        self.assertEqual(self.x_ip.address, shared.ask())
        self.assertEqual(outside.ipv4, seen_as(outside, self.plain, self.x_ip.address))

        self.router.floating_ips.remove(self.x_ip)
        self.cloud.apply()
        self.assertEqual([], [line for line in tracked(place) if f"={self.x_ip.address} " in line])
        self.assertTrue(all(flow.answer() for flow in (*others, from_x)))

        self.router.set_gateway(None)
        self.cloud.apply()
        left = tracked(place) + (tracked(self.edge) if self.router.edge in self.net.namespaces() else [])
        self.assertEqual(
            [], [line for line in left if f"={self.gateway} " in line or self.y_ip.address in line]
        )

    def test_snat_is_switched_off_and_on_and_its_address_changes(self):
        self.route_from_outside(self.inner, self.router.gateway)
        flow = Flow(self, self.plain, self.outside, FAR[4]).open()
        hairpin = Flow(self, self.plain, self.x, self.x_ip.address).open()
        self.router.enable_snat = False
        self.cloud.apply()
        self.assertFalse(flow.answer(BRIEF))
        self.assertEqual(self.plain.ipv4, flow.ask())
        self.assertEqual(self.x_ip.address, seen_as(self.x, self.outside, FAR[4]))
        if not self.distributed:
            self.assertTrue(hairpin.answer())
            self.assertEqual(self.gateway, seen_as(self.plain, self.x, self.x_ip.address))

        self.router.enable_snat = True
        self.cloud.apply()
        self.assertEqual(self.gateway, flow.ask())

        self.router.gateway.fixed_ips = {"203.0.113.99": self.router.gateway.fixed_ips[self.gateway]}
        self.cloud.apply()
        self.assertEqual("203.0.113.99", flow.ask())
        self.assertTrue(flow.answer())


class LegacyNatTest(NatTests, SiteTestCase):
    def test_a_clean_up_that_a_crash_cuts_short_is_finished_after_the_restart(self):
        def crash(*_):
            raise OSError("the process ends here")

        flow = Flow(self, self.outside, self.x, self.x_ip.address).open()
        self.x_ip.port = self.plain.port
        sweep = stale.sweep
        self.patch(stale, "sweep", crash)
        self.assertTrue(self.net.converge().failed)
        self.assertEqual(self.outside.ipv4, flow.ask())
        self.patch(stale, "sweep", sweep)
        self.net.restart()
        self.assertIn("stale connections", "".join(self.net.apply()))
        self.assertIsNone(flow.ask(BRIEF))
        self.assertEqual([], self.net.plan())

    def test_many_floating_ips_go_at_once(self):
        guests = [self.cloud.vm(self.inner, self.compute) for _ in range(5)]
        ips = [self.router.add_floating_ip(guest) for guest in guests]
        self.cloud.apply()
        going = [Flow(self, guest, self.outside, FAR[4]).open() for guest in guests]
        staying = [Flow(self, guest, self.outside, FAR[4]).open() for guest in (self.x, self.plain)]
        self.router.floating_ips = [ip for ip in self.router.floating_ips if ip not in ips]
        self.cloud.apply()
        self.assertEqual([self.gateway] * 5, [flow.ask() for flow in going])
        self.assertTrue(all(flow.answer() for flow in staying))

    def test_flows_that_began_while_a_rule_was_missing_are_translated_after_the_repair(self):
        self.edge.run("nft", "flush chain inet l3agent source_nat")
        flow = Flow(self, self.plain, self.outside, FAR[4])
        self.assertEqual(self.plain.ipv4, flow.ask())
        self.net.apply()
        self.assertEqual(self.gateway, flow.ask())

    def test_the_router_itself_reaches_a_floating_ip(self):
        self.assertIsNotNone(seen_as(self.edge, self.x, self.x_ip.address))

    def test_source_ports_of_snat_are_random_unless_that_is_turned_off_and_a_floating_ip_keeps_them(self):
        def ports_seen(guest, first):
            with probes.listener(self.outside, FAR[4], 0, socket.SOCK_DGRAM) as server:
                server.settimeout(PATIENT)
                for port in range(first, first + 8):
                    with probes.listener(guest, FAR[4], port, socket.SOCK_DGRAM) as client:
                        client.sendto(b"?", (self.outside.ipv4, server.getsockname()[1]))
                    yield server.recvfrom(1)[1][1] == port

        self.assertLess(sum(ports_seen(self.plain, 40000)), 3)
        self.assertTrue(all(ports_seen(self.x, 40000)))
        self.net.configure({"agent": {"use_random_fully": False}})
        self.net.apply()
        self.assertTrue(all(ports_seen(self.plain, 41000)))

    def test_snat_serves_a_network_behind_a_second_router(self):
        behind = self.cloud.network("10.1.9.0/24")
        second = self.cloud.router(None, behind, hosts=[self.net])
        link = second.add_interface(self.inner, gateway=False)
        second.routes = [("0.0.0.0/0", "10.1.1.1")]
        self.router.routes = [("10.1.9.0/24", link.ipv4)]
        guest = self.cloud.vm(behind, self.net)
        self.cloud.apply()
        self.assertEqual(self.gateway, seen_as(guest, self.outside, FAR[4]))

    def test_a_fixed_ip_is_used_again_behind_another_router(self):
        twin_network = self.cloud.network("10.1.1.0/24")
        other = self.cloud.router(self.router.gateway.network, twin_network, hosts=[self.net])
        twin = self.cloud.vm(twin_network, self.net)
        twin_ip = other.add_floating_ip(twin)
        self.cloud.apply()
        self.assertEqual(self.x.ipv4, twin.ipv4)
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, twin, twin_ip.address))
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, self.x, self.x_ip.address))


class HaNatTest(NatTests, SiteTestCase):
    ha = True


class DvrNatTest(NatTests, SiteTestCase):
    distributed = True

    def test_a_running_flow_follows_a_new_floating_ip(self):
        flow = Flow(self, self.plain, self.outside, FAR[4]).open()
        ip = self.router.add_floating_ip(self.plain)
        self.cloud.apply()
        self.assertEqual(ip.address, flow.ask())
        self.assertTrue(flow.answer())

    def test_many_connections_and_a_bulk_transfer_pass_snat_over_a_lossy_link(self):
        self.outside.run("nft", "-f", "-", stdin=_LOSS)
        with probes.listener(self.outside, FAR[4]) as server:
            server.settimeout(PATIENT)
            pairs = []
            for _ in range(50):
                client = self.cloud.exit_stack.enter_context(
                    self.plain.socket(socket.AF_INET, socket.SOCK_STREAM)
                )
                client.settimeout(PATIENT)
                client.connect((FAR[4], server.getsockname()[1]))
                pairs.append((client, self.cloud.exit_stack.enter_context(server.accept()[0])))
        client, peer = pairs[0]
        peer.settimeout(PATIENT)
        for _ in range(40):
            client.sendall(bytes(50_000))
            self.assertEqual(50_000, len(peer.makefile("rb").read(50_000)))
        self.assertNotIn("packets 0 ", self.outside.run("nft", "list ruleset"))
        counters = self.edge.run("conntrack", "--stats").split()
        self.assertEqual({"insert_failed=0"}, {word for word in counters if word.startswith("insert_failed")})
        self.assertEqual("1\n", self.edge.run("cat", "/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"))

    def test_nothing_is_tracked_in_the_shared_namespace(self):
        shared = self.compute.namespace(f"fip-{self.router.gateway.network.id}")
        # Another program's rule turns tracking on.
        shared.run(
            "nft", "table inet other { chain c { type filter hook forward priority 0; ct state new; }; }"
        )
        with Stream(self.outside, self.x, self.x_ip.address) as stream:
            stream.check()
            self.assertEqual([], [line for line in tracked(shared) if line.startswith("tcp")])


_LOSS = """table inet loss { chain c { type filter hook input priority 0;
    meta length > 500 numgen inc mod 40 == 7 counter drop
}; }"""


class DvrHaNatTest(NatTests, SiteTestCase):
    distributed = ha = True


class MetadataTest(SiteTestCase):
    """With addresses for documentation in place of the real ones."""

    def test_a_request_is_redirected_or_dropped_and_never_leaves_the_router(self):
        self.net.configure({"DEFAULT": {"enable_metadata_proxy": True}})
        inner = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.add_router(self.cloud.network("203.0.113.0/24", "2001:db8::/64"), inner)
        guest = self.cloud.vm(inner, self.compute)
        self.route_from_outside(inner, self.router.gateway)
        self.build()

        def connects(source, address, port, timeout):
            with source.socket(probes.family(address), socket.SOCK_STREAM) as client:
                client.settimeout(timeout)
                return client.connect_ex((address, port)) == 0

        for version, address in ((4, METADATA_IPV4), (6, METADATA_IPV6)):
            self.assertTrue(connects(guest, address, 80, PATIENT))
            self.assertFalse(connects(guest, self.router.interfaces[0].address(version), 9697, BRIEF))
            self.assertFalse(connects(self.outside, self.router.gateway.address(version), 9697, BRIEF))
        self.edge.run("nft", "flush chain inet l3agent destination_nat")
        for address in (METADATA_IPV4, METADATA_IPV6):
            self.outside.ip(f"address add {address} dev lo")
            self.assertIsNotNone(seen_as(guest, self.outside, address, 81))
            self.assertIsNone(probes.tcp_source(guest, self.outside, address, 80, timeout=BRIEF))


class StandbyTest(CloudTestCase):
    def test_one_that_has_learnt_a_default_route_forwards_no_flooded_packet(self):
        cloud = self.cloud
        hosts = [cloud.host(name, **OPTIONS) for name in ("net1", "net2")]
        external, inner = cloud.network("203.0.113.0/24"), cloud.network("2001:db8:1::/64")
        router = cloud.router(external, inner, hosts=hosts, ha=True)
        outside, guest = cloud.outside(external), cloud.vm(inner)
        outside.ip("address add fe80::1/64 dev eth0")
        cloud.apply()
        members = [host.namespace(router.qrouter) for host in hosts]
        address = router.interfaces[0].ipv6
        wait_equal(1, lambda: sum(address in member.addresses() for member in members), "one active member")
        device = router.gateway.device("qg")
        for member in members:
            member.ip(
                f"route add default via fe80::1 dev {device} proto ra",
                f"neighbour replace fe80::1 lladdr {outside.port.mac} dev {device}",
            )
        # The switches forget every address at once, so both members get each frame.
        for switch in (cloud.fabric, *(host.netns for host in hosts)):
            switch.ip(f"link set {bridge_name(inner.id)} type bridge ageing_time 0")
        flow = Flow(self, guest, outside, FAR[6])
        self.assertEqual(guest.ipv6, flow.ask())
        self.assertIsNone(flow.receive(BRIEF))

        (standby,) = (member for member in members if address not in member.addresses())
        standby.run("nft", "flush chain inet l3agent forward")
        self.assertEqual([guest.ipv6] * 2, [flow.ask(), flow.receive()])


class CentralizedFloatingIpTest(CloudTestCase):
    def answering(self, address):
        """The MACs that answer an ARP request for the address."""
        outside = self.outside
        mac = bytes.fromhex(outside.port.mac.replace(":", ""))
        request = (
            b"\0\1\x08\0\6\4\0\1"
            + mac
            + socket.inet_aton(outside.ipv4)
            + bytes(6)
            + socket.inet_aton(address)
        )
        found = set()
        with (
            outside.entered(),
            socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x806)) as probe,
        ):
            probe.sendto(request, ("eth0", 0x806, 0, 0, b"\xff" * 6))
            probe.settimeout(BRIEF)
            try:
                while answer := probe.recv(64):
                    if answer[7] == 2 and answer[14:18] == socket.inet_aton(address):
                        found.add(answer[8:14].hex(":"))
            except TimeoutError:
                return found

    def holders(self):
        """The namespaces that have anything for the floating IP: a rule, an address or a route."""
        found = set()
        for host in self.cloud.hosts.values():
            for name in host.namespaces():
                listing = host.namespace(name).run("sh", "-c", "nft list ruleset; ip -4 route show table all")
                if self.ip.address in listing:
                    found.add((host.name, name.partition("-")[0]))
        return found

    def assert_served(self, mac, holders):
        wait_equal({mac}, lambda: self.answering(self.ip.address), "one host to answer", PATIENT)
        self.assertEqual(holders, self.holders())
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, self.guest, self.ip.address))
        self.assertEqual(self.ip.address, seen_as(self.guest, self.outside, FAR[4]))

    def build(self, *members, ha):
        cloud = self.cloud
        self.external, self.inner = cloud.network("203.0.113.0/24"), cloud.network("10.1.1.0/24")
        self.net1, self.net2 = (cloud.host(name, **OPTIONS) for name in ("net1", "net2"))
        self.compute, self.inland = cloud.host("cmp1", "dvr"), cloud.host("cmp3", "dvr_no_external")
        self.router = cloud.router(self.external, self.inner, hosts=members, distributed=True, ha=ha)
        self.outside, self.guest = cloud.outside(self.external), cloud.vm(self.inner, self.inland)

    def assert_distributed(self):
        mac = self.neutron.agent_gateways["cmp1", self.external.id].mac
        self.assert_served(mac, {("cmp1", "qrouter"), ("cmp1", "fip")})

    def test_it_moves_with_the_snat_host_and_with_its_port(self):
        self.build("net1", ha=False)
        self.ip = self.router.add_floating_ip(self.guest)
        self.cloud.apply()
        self.assert_served(self.router.gateway.mac, {("net1", "snat")})
        self.assertEqual({self.router.qrouter}, self.inland.namespaces())

        self.router.hosts = ["net2"]
        self.cloud.apply()
        self.assert_served(self.router.gateway.mac, {("net2", "snat")})

        self.guest.move(self.compute)
        self.cloud.apply()
        self.assert_distributed()
        self.assertEqual(
            [], [line for line in tracked(self.net2.namespace(self.router.snat)) if self.ip.address in line]
        )

        self.guest.move(self.inland)
        self.cloud.apply()
        self.assert_served(self.router.gateway.mac, {("net2", "snat")})

    def test_that_of_an_address_pair_fails_over_and_moves_out_when_its_port_is_bound(self):
        self.build("net1", "net2", ha=True)
        self.guest.move(self.compute)
        virtual = self.neutron.port(self.inner)
        self.guest.port.address_pairs = [virtual.ipv4]
        self.guest.ip(
            f"address add {virtual.ipv4}/24 dev eth0",
            f"route replace default via 10.1.1.1 src {virtual.ipv4}",
        )
        self.ip = self.router.add_floating_ip(virtual)
        self.cloud.apply()
        members = {("net1", "snat"), ("net2", "snat")}

        def active():
            hosts = (self.net1, self.net2)
            found = [
                host for host in hosts if self.ip.address in host.namespace(self.router.snat).addresses()
            ]
            return found[0] if len(found) == 1 else None

        first = wait_for(active, "one active member", PATIENT)
        self.assert_served(self.router.gateway.mac, members)
        first.namespace(self.router.snat).ip(f"link set {self.router.ha_ports[first.name].device('ha')} down")
        wait_for(lambda: active() not in (None, first), "the failover", PATIENT)
        self.assert_served(self.router.gateway.mac, members)

        virtual.host, virtual.mac = "cmp1", self.guest.port.mac
        self.cloud.apply()
        self.assert_distributed()

    def test_removing_it_ends_its_connections_alone(self):
        self.build("net1", ha=False)
        other = self.cloud.vm(self.inner, self.inland)
        ips = [self.router.add_floating_ip(guest) for guest in (self.guest, other)]
        self.cloud.apply()
        going = Flow(self, self.guest, self.outside, FAR[4]).open()
        staying = Flow(self, other, self.outside, FAR[4]).open()
        self.router.floating_ips.remove(ips[0])
        self.cloud.apply()
        self.assertEqual(self.router.gateway.ipv4, going.ask())
        self.assertTrue(staying.answer())
        self.assertFalse(arrives(self.outside, self.guest, ips[0].address))


class ShiftedRangeTest(SiteTestCase):
    def test_a_long_range_leads_to_other_ports_and_an_address_whose_forwarding_cannot_work_is_in_error(self):
        inner = self.cloud.network("10.1.1.0/24")
        self.add_router(self.cloud.network("203.0.113.0/24"), inner)
        guest, (ip, odd) = self.cloud.vm(inner), (self.router.add_floating_ip() for _ in range(2))
        self.neutron.forward(ip, "tcp", "10000:30000", guest.ipv4, "20000:40000")
        # The offset with the most patterns of carries, downwards.
        downwards = self.neutron.forward(ip, "udp", "40000:65535", guest.ipv4, "18155:43690")
        self.neutron.forward(odd, "icmp", 1, guest.ipv4, 1)
        self.build()
        operate(self, self.net)
        wait_equal(["ACTIVE", "ERROR"], lambda: [ip.status, odd.status], "the statuses", PATIENT)
        for port in (10000, 16383, 22768, 30000):
            self.assertEqual(self.outside.ipv4, seen_as(self.outside, guest, ip.address, port, port + 10000))
            trace = ask(self.net, "trace", "router", FAR[4], ip.address, "--tcp", port)
            self.assertEqual(("leaves", port + 10000), (trace["verdict"], trace["port"]))
        self.assertIsNone(probes.tcp_source(self.outside, guest, ip.address, 30001, 40001, BRIEF))
        flows = [
            Flow(self, self.outside, guest, ip.address, port, port - 21845).open() for port in (40000, 65535)
        ]

        self.net.restart()
        self.neutron.before_call = lambda name, arguments: (
            name == "bulk_pull" and server_down(name, arguments)
        )
        self.assertEqual(
            [], [change for outcome in self.net.converge().outcomes for change in outcome.changes]
        )
        self.neutron.before_call = self.neutron.after_call
        self.neutron.objects["PortForwarding"].remove(downwards)
        self.net.apply()
        self.assertEqual([None] * 2, [flow.ask(BRIEF) for flow in flows])
