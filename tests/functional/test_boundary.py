"""What a router lets in and out, by packets. test_reachability.py has random clouds."""

import ipaddress
import socket
import struct

from l3agent.admin.metrics import Metrics
from l3agent.cli import plan as review
from l3agent.state.boundary import NEIGHBOUR_LIMIT
from lab import probes
from lab.traffic import Stream
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.ha import Capture, HaTestCase
from tests.functional.support.operations import ask, operate
from tests.functional.support.sites import BRIEF, PATIENT, SiteTestCase, arrives, seen_as

FIN_ACK, RST, ACK = 0x11, 0x04, 0x10


def send_tcp(guest, address, flags):
    """One segment of a connection that no router knows."""
    header = struct.pack("!HHIIBBH4x", 40000 + flags, 80, 1, 1, 5 << 4, flags, 1000)
    summed = socket.inet_aton(guest.ipv4) + socket.inet_aton(address) + struct.pack("!HH", 6, 20) + header
    checksum = 0xFFFF - sum(struct.unpack("!16H", summed)) % 0xFFFF
    with guest.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as sender:
        sender.sendto(header[:16] + checksum.to_bytes(2) + header[18:], (address, 0))


def sources(capture):
    return {socket.inet_ntoa(frame[26:30]) for frame in capture.frames() if frame[12:14] == b"\x08\0"}


class BoundaryTestCase(SiteTestCase):
    """`private` and `public`, which has a floating IP, are one tenant's. `stranger` is another's."""

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        external = cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.inner, far_inner = (cloud.network(f"10.{n}.1.0/24", f"2001:db8:{n}::/64") for n in (1, 2))
        self.add_router(external, self.inner, name="ours")
        self.other = cloud.router(external, far_inner, hosts=[self.net])
        self.private, self.public = (cloud.vm(self.inner, self.compute) for _ in range(2))
        self.stranger = cloud.vm(far_inner, self.compute)
        self.floating, self.gateway = self.router.add_floating_ip(self.public).address, self.router.gateway
        self.route_from_outside(self.inner, self.gateway)
        self.build()

    def drops(self):
        operate(self, self.net)
        rows = ask(self.net, "show", "ours")["components"]
        return next(row["boundary_drops"] for row in rows if row["namespace"] == self.router.edge)


class EachKind:
    def test_a_private_address_is_reached_only_by_those_who_are_named(self):
        private, outside = self.private, self.outside
        self.other.routes = [("10.1.1.0/24", self.gateway.ipv4)]
        self.cloud.apply()
        self.assertEqual(outside.ipv4, seen_as(outside, self.public, self.floating))
        self.assertEqual(self.other.gateway.ipv4, seen_as(self.stranger, self.public, self.floating))
        self.assertEqual(
            [False] * 2, [arrives(each, private, private.ipv4) for each in (outside, self.stranger)]
        )
        own = self.router.active_snat_ports[0] if self.distributed else self.router.interfaces[0]
        self.assertFalse(probes.ping(outside, own.ipv4, BRIEF))
        self.assertEqual({"unsolicited": 3}, self.drops())
        trace = ask(self.net, "trace", "ours", outside.ipv4, private.ipv4, "--in", self.gateway.device("qg"))
        self.assertEqual(("dropped", "boundary"), (trace["verdict"], trace["dropped_by"]))
        self.assertIn("to a private address behind SNAT", trace["reason"])
        (finding,) = (
            f for f in ask(self.net, "check", "ours")["routers"][0]["findings"] if f["check"] == "boundary"
        )
        self.assertIn("trusted_external_sources", finding["remedy"])
        self.net.restart()

        self.router.routes = [("0.0.0.0/0", self.other.gateway.ipv4)]
        self.cloud.apply()
        self.assertEqual(self.other.gateway.ipv4, seen_as(self.stranger, private, private.ipv4))
        self.assertFalse(arrives(outside, private, private.ipv4))

        self.router.routes = []
        self.net.configure({"l3agent": {"trusted_external_sources": "192.0.2.0/24, 203.0.113.1"}})
        self.cloud.apply()
        self.assertEqual(outside.ipv4, seen_as(outside, private, private.ipv4))
        self.assertFalse(arrives(self.stranger, private, private.ipv4))

    def test_nothing_from_the_external_network_goes_back_there(self):
        self.route_from_outside(self.stranger.port.network, self.other.gateway)
        for far in FAR.values():
            self.assertIsNotNone(seen_as(self.stranger, self.outside, far))
        self.other.routes = [(f"{FAR[4]}/32", self.gateway.ipv4), (f"{FAR[6]}/128", self.gateway.ipv6)]
        self.cloud.apply()
        self.assertEqual([False] * 2, [arrives(self.stranger, self.outside, far) for far in FAR.values()])
        self.assertEqual({"relayed": 2}, self.drops())
        metrics = Metrics(self.net.operations._inventory, self.net.operations._status)
        self.net.service.loop.post(metrics.start_sampling)

        def served():
            samples = (sample for family in metrics.collect() for sample in family.samples)
            return [
                (s.labels["router_id"], s.labels["reason"], s.value) for s in samples if "boundary" in s.name
            ]

        wait_equal([(self.router.id, "relayed", 2)], served, "the metric", PATIENT)

    def test_no_packet_of_an_unknown_connection_leaves_with_a_private_address(self):
        with Capture(self.outside) as capture:
            for guest in (self.private, self.public):
                self.assertTrue(probes.ping(guest, FAR[4], PATIENT))
                for flags in (FIN_ACK, RST, ACK):
                    send_tcp(guest, FAR[4], flags)
                self.assertTrue(probes.ping(guest, FAR[4], PATIENT))
            self.assertEqual({self.gateway.ipv4, self.floating}, sources(capture))
        # `snat-` takes up no connection in its middle.
        self.assertEqual({"untranslated": 3 if self.distributed else 4}, self.drops())

    def test_a_flow_whose_route_goes_does_not_leave_with_a_private_address(self):
        appliance = self.cloud.vm(self.inner, self.compute)
        appliance.ip(f"address add {FAR[4]} dev lo")
        self.router.routes = [(f"{FAR[4]}/32", appliance.ipv4)]
        self.cloud.apply()
        guests = (self.private, self.public)
        flows = [Flow(self, guest, appliance, FAR[4]) for guest in guests]
        for guest, flow in zip(guests, flows, strict=True):
            guest.sysctl({f"net/ipv4/conf/{name}/accept_redirects": 0 for name in ("all", "eth0")})
            self.assertEqual(guest.ipv4, flow.ask())
        self.router.routes = []
        self.cloud.apply()
        with Capture(self.outside) as capture:
            for guest, flow in zip(guests, flows, strict=True):
                flow.send()
                self.assertTrue(probes.ping(guest, FAR[4], PATIENT))
            self.assertEqual({self.gateway.ipv4, self.floating}, sources(capture))

    def test_a_plan_lists_the_connections_that_it_would_refuse(self):
        def reviewed():
            self.net.restart()
            return review.as_review(self.net.converge(dry_run=True))

        # As before an upgrade.
        self.edge.run("nft", "flush chain inet l3agent boundary_forward")
        allowed = [
            Flow(self, self.private, self.outside, FAR[4]),
            Flow(self, self.outside, self.private, self.private.ipv6),
        ]
        for flow in allowed:
            flow.open()
        self.assertEqual([], reviewed()["refused_connections"])
        self.other.routes = [(f"{FAR[4]}/32", self.gateway.ipv4)]
        self.net.namespace(self.other.edge).ip(f"route add {FAR[4]} via {self.gateway.ipv4} proto static")
        refused = [
            Flow(self, self.outside, self.private, self.private.ipv4, 5000).open(),
            Flow(self, self.stranger, self.outside, FAR[4], 5001).open(),
        ]
        plan = reviewed()
        self.assertEqual("affects traffic", plan["verdict"])
        self.assertEqual(
            {
                (
                    self.router.id,
                    "project",
                    self.outside.ipv4,
                    self.private.ipv4,
                    5000,
                    1,
                    "use a floating IP",
                ),
                (
                    self.router.id,
                    "project",
                    self.other.gateway.ipv4,
                    FAR[4],
                    5001,
                    1,
                    "route the sender through its own gateway",
                ),
            },
            {
                (
                    *(
                        row[key]
                        for key in ("router_id", "project_id", "source", "destination", "port", "count")
                    ),
                    row["remedy"].split(",")[0],
                )
                for row in plan["refused_connections"]
            },
        )
        self.cloud.apply()
        self.assertEqual([(None, False)] * 2, [(flow.ask(BRIEF), flow.answer(BRIEF)) for flow in refused])
        self.assertEqual([True] * 2, [flow.answer() for flow in allowed])
        self.assertEqual([], reviewed()["refused_connections"])


class LegacyTest(EachKind, BoundaryTestCase):
    pass


class HaTest(EachKind, BoundaryTestCase):
    ha = True


class DvrTest(EachKind, BoundaryTestCase):
    distributed = True


class DvrHaTest(EachKind, BoundaryTestCase):
    distributed = ha = True


class ScanTests:
    def test_a_scan_makes_a_bounded_number_of_neighbours_and_spares_those_that_answer(self):
        networks = [self.cloud.network(f"10.{n}.0.0/16", f"2001:db8:{n}::/64") for n in (1, 2)]
        self.add_router(self.cloud.network("203.0.113.0/24"), *networks)
        scanner, server = (self.cloud.vm(network, self.compute) for network in networks)
        floating = self.router.add_floating_ip(quiet := self.cloud.vm(networks[1], self.compute))
        self.build()
        place = self.compute.namespace(self.router.qrouter)
        # The table is the whole machine's, and may be small. So all but 50 of the router's places are taken
        # beforehand. tests/guest has a whole scan.
        for family, first in ((4, "10.1.128.0"), (6, "2001:db8:1::8000")):
            self.assertIsNotNone(seen_as(scanner, server, server.port.address(family)))
            filler = ", ".join(
                f"{ipaddress.ip_address(first) + n} timeout 10m" for n in range(NEIGHBOUR_LIMIT - 50)
            )
            place.run("nft", f"add element inet l3agent ipv{family}_tried_{NEIGHBOUR_LIMIT} {{ {filler} }}")
            targets = [str(networks[1].subnets[family == 6].range[1000 + n]) for n in range(200)]
            with scanner.socket(probes.family(targets[0]), socket.SOCK_DGRAM) as sender:
                for target in targets:
                    sender.sendto(b"?", (target, 9))
            self.assertIsNotNone(seen_as(scanner, server, server.port.address(family)))
            made = {entry["dst"] for entry in place.show("neighbour")}.intersection(targets)
            self.assertTrue(40 < len(made) <= 50, len(made))
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, quiet, floating.address))


class LegacyScanTest(ScanTests, SiteTestCase):
    pass


class DvrScanTest(ScanTests, SiteTestCase):
    distributed = True


class HaPairTests:
    def test_streams_through_a_floating_ip_go_on_after_a_failover_whoever_opened_them_or_speaks(self):
        self.build()
        self.join()
        guest = self.public
        if self.distributed:
            # Its host has no external network, so its floating IP is in `snat-`.
            guest = self.cloud.vm(self.red, self.cloud.host("inland", "dvr_no_external"))
            self.floating.port = guest.port
            self.cloud.apply()
        pairs = []
        for opener, target, address in [
            (guest, self.outside, FAR[4]),
            (self.outside, guest, self.floating.address),
        ] * 2:
            with probes.listener(target, address) as server:
                client = self.cloud.exit_stack.enter_context(
                    opener.socket(socket.AF_INET, socket.SOCK_STREAM)
                )
                client.settimeout(PATIENT)
                client.connect((address, server.getsockname()[1]))
                pairs.append((client, self.cloud.exit_stack.enter_context(server.accept()[0])))
        self.fail_over(self.first, self.second)
        wait_for(lambda: probes.ping(guest, FAR[4], 0.2), "the new member", PATIENT)
        for number, pair in enumerate(pairs):
            for sender, receiver in (pair, pair[::-1])[:: 1 if number < 2 else -1]:
                receiver.settimeout(PATIENT)
                sender.send(b"!")
                self.assertEqual(b"!", receiver.recv(1))

    def test_the_ha_network_is_closed_to_all_but_its_members(self):
        self.build()
        self.join()
        self.wait_for_traffic()
        first, second = self.edge(self.first), self.edge(self.second)
        own, peer = (self.router.ha_ports[host.name].ipv4 for host in self.members)
        self.assertEqual(own, seen_as(first, second, peer))
        self.outside.ip(f"route add 169.254.192.0/18 via {self.router.gateway.ipv4}")
        conntrackd = 3780 + self.router.vr_id
        for sender in (self.vm, self.outside):
            self.assertFalse(arrives(sender, second, peer))
            self.assertFalse(arrives(sender, first, own))
            self.assertFalse(arrives(sender, first, self.router.gateway.ipv4, conntrackd))
        self.assertIsNotNone(
            probes.udp_source(self.outside, first, self.router.gateway.ipv4, timeout=PATIENT)
        )
        self.assertEqual(peer, probes.udp_source(second, first, own, conntrackd, timeout=PATIENT))
        second.ip(f"route add 10.1.1.0/24 via {own}")
        self.assertFalse(arrives(second, self.vm, self.vm.ipv4))


class LegacyHaPairTest(HaPairTests, HaTestCase):
    pass


class DvrHaPairTest(HaPairTests, HaTestCase):
    distributed = True


class MigrationTest(SiteTestCase):
    distributed = True

    def test_streams_through_a_floating_ip_go_on_in_both_directions(self):
        network, target = self.cloud.network("10.1.1.0/24"), self.cloud.host("cmp2", "dvr")
        self.add_router(self.cloud.network("203.0.113.0/24"), network)
        guest = self.cloud.vm(network, self.compute)
        address = self.router.add_floating_ip(guest).address
        self.build()
        with (
            Stream(guest, self.outside, FAR[4], 0.01) as out,
            Stream(self.outside, guest, address, 0.01) as back,
        ):
            guest.port.migrating_to = target.name
            self.cloud.apply()
            guest.move(target)
            self.cloud.apply()
            out.check()
            back.check()
