"""Limits on noisy tenants, traffic counters and `l3agent top`."""

import contextlib
import itertools
import socket
import time

from lab import probes
from lab.traffic import Poller
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.neutron import wire_object
from tests.functional.support.operations import ask, operate, run
from tests.functional.support.resources import new_id
from tests.functional.support.sites import BRIEF, PATIENT, SiteTestCase, seen_as
from tests.tiers import alone

HEADERS, SO_RCVBUFFORCE = 28, 33


_source_ports = itertools.count()


def arrivals(guest, target, address, flows, each=1):
    """Open so many new flows, with so many datagrams each. Returns how many arrive, and the time."""
    with probes.listener(target, address, 0, socket.SOCK_DGRAM) as server:
        server.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 24)
        began, count = time.monotonic(), 0
        for number in itertools.islice(_source_ports, flows):
            with guest.socket(probes.family(address), socket.SOCK_DGRAM) as sender:
                sender.bind(("", 2000 + number % 20_000))
                for _ in range(each):
                    sender.sendto(b"", (address, server.getsockname()[1]))
        ended = time.monotonic()
        server.settimeout(BRIEF)
        with contextlib.suppress(TimeoutError):
            while True:
                server.recv(1)
                count, ended = count + 1, time.monotonic()
        return count, ended - began


class UsageTestCase(SiteTestCase):
    """`public` has a floating IP. `plain` and `quiet` use SNAT."""

    def setUp(self):
        super().setUp()
        self.network = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.add_router(self.cloud.network("203.0.113.0/24", "2001:db8:e::/64"), self.network, name="web")
        self.public, self.plain, self.quiet = (self.cloud.vm(self.network, self.compute) for _ in range(3))
        self.floating = self.router.add_floating_ip(self.public)

    def configure(self, **options):
        for host in self.cloud.hosts.values():
            host.configure({"l3agent": options})
        self.build()
        for host in self.cloud.hosts.values():
            operate(self, host)

    def start(self, **options):
        self.configure(**options)
        for guest in (self.public, self.plain, self.quiet):
            self.assertTrue(seen_as(guest, self.outside, FAR[4]))

    def shown(self, host, key):
        return [row for component in ask(host, "show", "web")["components"] for row in component[key]]


class EachKind:
    def test_a_vm_is_held_to_its_connections_and_its_neighbour_is_not(self):
        # The probes come before the limit: the kernel may count an ended connection a moment longer.
        self.start()
        self.configure(max_connections_per_address=20)
        old = Flow(self, self.plain, self.outside, FAR[4]).open()
        self.assertEqual(19, arrivals(self.plain, self.outside, FAR[4], 100)[0])
        self.assertEqual(20, arrivals(self.public, self.outside, FAR[4], 100)[0])
        self.assertEqual(20, arrivals(self.quiet, self.outside, FAR[4], 20)[0])
        self.assertTrue(old.ask() and old.answer())
        self.assertEqual("203.0.113.1", seen_as(self.outside, self.public, self.floating.address))
        refused = (
            c["refused_connections"] or 0
            for h in self.cloud.hosts.values()
            for c in ask(h, "show", "web")["components"]
        )
        self.assertEqual(161, sum(refused))
        self.assertEqual("leaves", ask(self.compute, "trace", "web", self.public.ipv4, FAR[4])["verdict"])

        # What the rules have filled in is no drift, and another limit holds for those that are there too.
        for host in self.cloud.hosts.values():
            host.restart()
        self.assertEqual([], self.cloud.apply())
        self.start(max_connections_per_address=200)
        self.assertEqual(100, arrivals(self.plain, self.outside, FAR[4], 100)[0])

    @alone
    def test_new_connections_are_limited_and_packets_are_not(self):
        self.start(max_new_connections_per_second=50)
        wait_for(lambda: arrivals(self.quiet, self.outside, FAR[6], 1)[0], "IPv6", PATIENT)
        for guest, version in ((self.plain, 4), (self.public, 4), (self.plain, 6)):
            count, seconds = arrivals(guest, self.outside, FAR[version], 400)
            self.assertTrue(45 <= count <= 51 + 50 * seconds, (count, seconds))
        self.assertEqual(200, arrivals(self.quiet, self.outside, FAR[4], 10, 20)[0])
        for host in self.cloud.hosts.values():
            host.restart()
        self.assertEqual([], self.cloud.apply())

    def test_counters_have_what_was_sent_and_outlast_a_change_and_a_restart(self):
        self.start(traffic_counters=True)

        def counted():
            rows = (row for host in self.cloud.hosts.values() for row in self.shown(host, "traffic"))
            return {
                (r["address"], way, unit): n
                for r in rows
                for way in ("ingress", "egress")
                for unit, n in r[way].items()
            }

        before = counted()
        for guest, times in ((self.public, 30), (self.plain, 50)):
            flow = Flow(self, guest, self.outside, FAR[4])
            self.assertTrue(all([*(flow.ask() for _ in range(times)), flow.answer()]))
        more = self.router.add_floating_ip(self.quiet).address
        self.cloud.notify(self.router)
        for host in self.cloud.hosts.values():
            operate(self, host)
        expected = {}
        for address, out, back in (
            (self.floating.address, 30, 1),
            (self.router.gateway.ipv4, 50, 1),
            (more, 0, 0),
        ):
            for way, packets in (("egress", out), ("ingress", back)):
                expected |= {
                    (address, way, "packets"): packets,
                    (address, way, "bytes"): packets * (HEADERS + 1),
                }
        self.assertEqual(expected, {key: count - before.get(key, 0) for key, count in counted().items()})
        self.assertRegex(
            run(self.compute, "show", self.floating.address)[1],
            rf"BYTES IN.*\n(.*\n)*{self.floating.address} +\d+",
        )

    @alone
    def test_a_qos_policy_limits_packets_each_way(self):
        rules = [
            wire_object(
                "QosPacketRateLimitRule", id=new_id(), direction=way, max_kpps=1, max_burst_kpps=burst
            )
            for way, burst in (("egress", 0), ("ingress", 2))
        ]
        rules.append(wire_object("QosBandwidthLimitRule", id=new_id(), direction="egress", max_kbps=10**6))
        self.floating.qos_policy_id = self.neutron.add_object("QosPolicy", rules=rules)[
            "versioned_object.data"
        ]["id"]
        self.start()
        for source, target, address, burst in (
            (self.public, self.outside, FAR[4], 1000),
            (self.outside, self.public, self.floating.address, 2000),
        ):
            count, seconds = arrivals(source, target, address, 1, 6000)
            self.assertTrue(burst - 10 <= count <= burst + 1000 * seconds + 1, (count, seconds))
        self.assertEqual(3000, arrivals(self.plain, self.outside, FAR[4], 1, 3000)[0])
        limits = {(row["direction"], row["value"], row["unit"]) for row in self.shown(self.compute, "limits")}
        self.assertEqual({("egress", 1, "kpps"), ("ingress", 1, "kpps"), ("egress", 10**6, "kbit/s")}, limits)
        self.assertIn("1000 packets/s", run(self.compute, "trace", "web", self.public.ipv4, FAR[4])[1])
        self.compute.restart()
        self.assertEqual([], self.compute.apply())


class LegacyTest(EachKind, UsageTestCase):
    def test_top_names_the_vm_with_most_connections_and_the_one_with_most_traffic(self):
        other = self.cloud.network("10.1.1.0/24")
        self.cloud.router(self.router.gateway.network, other, hosts=[self.net], name="idle")
        self.start()
        arrivals(self.plain, self.outside, FAR[4], 300)
        sink = self.cloud.exit_stack.enter_context(
            probes.listener(self.outside, FAR[4], 0, socket.SOCK_DGRAM)
        )
        sender = self.cloud.exit_stack.enter_context(self.public.socket(socket.AF_INET, socket.SOCK_DGRAM))
        with Poller(
            lambda: [
                sender.sendto(bytes(1000 - HEADERS), (FAR[4], sink.getsockname()[1])) for _ in range(20)
            ],
            0.005,
        ):
            top = ask(self.net, "top", "--seconds", 1)
            text = run(self.net, "top", "--by", "bits", "--seconds", 1)[1]
        self.assertEqual("web", top["routers"][0]["name"])
        first = top["addresses"][0]
        self.assertEqual((self.plain.ipv4, 300), (first["address"], first["connections"]))
        (loud,) = (row for row in top["addresses"] if row["address"] == self.public.ipv4)
        self.assertAlmostEqual(8000, loud["bits_per_second"] / loud["packets_per_second"], delta=100)
        self.assertRegex(text, rf"ADDRESS .*\n{self.public.ipv4} ")


class HaTest(EachKind, UsageTestCase):
    ha = True


class DistributedTest(EachKind, UsageTestCase):
    distributed = True
