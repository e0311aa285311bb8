"""Whatever is changed by hand comes back, with a line in the log."""

import contextlib

from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.kernel import Events, differences, host_state
from tests.functional.support.sites import PATIENT, seen_as


class DriftTest(CloudTestCase):
    maxDiff = None

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.host = cloud.host(l3agent={"drift_check_interval": 0.3})
        self.external = cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.outside = cloud.outside(self.external)
        self.tenants = []
        for _ in range(2):
            network = cloud.network("10.1.1.0/24")
            router = cloud.router(self.external, network, hosts=[self.host], distributed=True)
            guest = cloud.vm(network, self.host)
            self.tenants.append((guest, router.add_floating_ip(guest)))
        self.router, self.guest, self.floating = router, guest, self.tenants[-1][1]
        self.fip = f"fip-{self.external.id}"
        self.host.apply()
        self.state = host_state(self.host)
        self.qg, self.qr = router.gateway.device("qg"), router.interfaces[0].device("qr")
        self.fg = self.neutron.agent_gateways["net1", self.external.id].device("fg")

    def assert_whole(self):
        self.assertEqual([], differences(self.state, host_state(self.host)))
        for guest, floating in self.tenants:
            self.assertEqual(floating.address, seen_as(guest, self.outside, FAR[4]))

    def test_each_kind_of_damage_is_named_and_repaired(self):
        router, qr, qg, fg = self.router, self.qr, self.qg, self.fg
        fpr, tap = f"fpr-{router.id[:10]}", f"tap{qr[3:]}"
        damage = [
            (
                router.snat,
                f"ip address del {router.gateway.ipv4}/24 dev {qg}",
                f"add address {router.gateway.ipv4}",
            ),
            (router.snat, f"ip address add 192.0.2.9/24 dev {qg}", "remove address 192.0.2.9/24"),
            (router.snat, f"ip -6 address flush dev {qg}", "add address fe80::"),
            (router.snat, "ip route replace default via 203.0.113.99", "change route 0.0.0.0/0"),
            (router.snat, "ip route replace blackhole default proto static", "change route 0.0.0.0/0"),
            (router.snat, f"ip route del 203.0.113.0/24 dev {qg}", "add route 203.0.113.0/24"),
            (router.snat, "ip -6 route del default", "add route ::/0"),
            (
                router.snat,
                "ip route add 198.18.0.0/24 via 203.0.113.1 proto static",
                "remove route 198.18.0.0/24",
            ),
            (router.snat, f"ip link set {qg} mtu 1400 address 02:00:00:00:00:01", f"change device {qg}"),
            (router.snat, f"ip link set {qg} down name other", f"add port {qg}"),
            (router.snat, "sysctl -w net.ipv4.ip_forward=0", "net.ipv4.ip_forward = 1 (was 0)"),
            (router.snat, "nft flush ruleset", "add nft table"),
            (router.qrouter, f"ip link set {qr} down", f"change device {qr} state up"),
            (router.qrouter, "ip link set lo down", "change device lo state up"),
            (router.qrouter, f"ip link del {qr}", f"add port {qr}"),
            (router.qrouter, f"sysctl -w net.ipv4.conf.{qr}.forwarding=0", f"{qr}.forwarding = 1"),
            (router.qrouter, "ip rule flush", f"add rule from {self.guest.ipv4}/32"),
            (
                router.qrouter,
                "ip rule add from 10.1.1.99 lookup 16 priority 40000",
                "remove rule from 10.1.1.99",
            ),
            (router.qrouter, "ip route flush table 16", "table 16"),
            (
                router.qrouter,
                f"ip neighbour del {self.guest.ipv4} dev {qr}",
                f"add neighbour {self.guest.ipv4}",
            ),
            (
                router.qrouter,
                f"ip neighbour replace {self.guest.ipv4} lladdr 02:00:00:00:00:02 dev {qr}",
                f"change neighbour {self.guest.ipv4}",
            ),
            (self.fip, f"ip link del {fpr}", "add device rfp-"),
            (self.fip, f"ip address flush dev {fpr}", f"dev {fpr}"),
            (self.fip, f"ip route del {self.floating.address}", f"add route {self.floating.address}/32"),
            (self.fip, f"ip link del {fg}", f"add port {fg}"),
            (self.fip, f"sysctl -w net.ipv4.conf.{fg}.proxy_arp=0", "proxy_arp = 1"),
            (None, f"ip link set {tap} nomaster", "it is not on its bridge"),
            (None, f"ip link set {tap} down", "its end on the host is down"),
        ]
        for name, command, expected in damage:
            (self.host.namespace(name) if name else self.host.netns).run(*command.split())
            planned = self.host.plan()
            self.assertIn(expected, "\n".join(planned), command)
            self.host.apply()
            self.assertEqual([], self.host.plan(), command)
        self.assert_whole()

    def test_the_running_agent_repairs_without_the_server(self):
        self.host.start_agent()
        fetches = []
        self.neutron.before_call = lambda name, _: fetches.append(name)
        self.host.namespace(self.router.qrouter).ip("route flush table 16")
        wait_for(
            lambda: f"WARNING Repaired drift in {self.router.qrouter}: add route" in self.log.output,
            "it",
            PATIENT,
        )
        for name in (self.fip, self.router.qrouter, self.router.snat):
            # An open socket keeps the old namespace alive, and its devices with it.
            with self.host.namespace(name).path.open():
                # A pass that is under way can mount another before `ip` has removed the file.
                self.host.run("ip", "netns", "delete", name, check=False)
                # A deletion in the midst of a check is logged as a failure and its retry, not as drift.
                wait_for(lambda name=name: f"{name}: add namespace" in self.log.output, name, PATIENT)
                wait_equal(self.state, lambda: host_state(self.host), "every router's share", PATIENT)
        self.assert_whole()
        self.assertEqual([], [name for name in fetches if name.startswith(("sync", "get"))])

    def test_sysctls_follow_a_namespace_that_is_made_anew(self):
        name = self.router.snat
        for old_one_lives_on in (False, True):
            with contextlib.ExitStack() as stack:
                if old_one_lives_on:
                    stack.enter_context(self.host.namespace(name).path.open())
                self.host.run("ip", "netns", "delete", name)
                self.host.run("ip", "netns", "add", name)
                self.host.namespace(name).sysctl({"net/ipv4/ip_forward": 0})
                self.assertIn("net.ipv4.ip_forward = 1 (was 0)", "\n".join(self.host.apply()))
                self.assert_whole()

    def test_a_file_in_a_namespaces_place_is_replaced(self):
        self.host.run("umount", f"/run/netns/{self.router.qrouter}")
        self.host.restart()
        self.host.apply()
        self.assert_whole()

    def test_what_is_not_ours_is_left_alone(self):
        snat = self.host.namespace(self.router.snat)
        snat.ip(
            "link add vti0 up type bridge",
            "address add 192.0.2.1/30 dev vti0",
            "neighbour add 192.0.2.2 lladdr 02:00:00:00:00:03 dev vti0",
            "route add 198.18.0.0/24 via 203.0.113.1 proto bgp",
            "route add 198.18.1.0/24 via 203.0.113.1",
            "route add 198.18.2.0/24 via 203.0.113.1 table 220 proto static",
            "rule add lookup 220 priority 220",
            "rule add fwmark 7 lookup 16 priority 40000",
        )
        with Events(snat) as events:
            self.host.restart()
            self.assertEqual([], self.host.apply())
        self.assertEqual([], events.seen)

    def test_a_namespace_of_a_later_format_is_not_touched(self):
        snat = self.host.namespace(self.router.snat)
        snat.ip("link set lo alias l3agent:4:centralized", "route del default")
        errors = [error for outcome in self.host.converge().outcomes for error in outcome.errors]
        self.assertEqual(["the namespace has format '4', from a later l3agent: upgrade again"], errors)
        self.assertEqual([], snat.show("route show default"))
