"""What keeps a VPN's traffic from leaving in the clear, where it learns the prefixes, and what it lets be."""

import datetime
import json
import socket
import time

from l3agent.agent import saved_routers
from l3agent.dataplane.linux import netns
from l3agent.errors import ServerTimeout
from l3agent.features.vpn.guard import VpnGuardFeature
from lab import probes
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.operations import ask, operate, server_down
from tests.functional.support.resources import Subnet
from tests.functional.support.services import KEY
from tests.functional.support.sites import BRIEF, PATIENT, arrives, seen_as
from tests.functional.support.vpn import NEAR, VpnTestCase

PUBLIC = ["198.51.100.0/24"]


def silent_plugin(name, arguments):
    if name == "get_vpn_services_on_host":
        raise ServerTimeout(f"{name}: no answer")


class GuardTestCase(VpnTestCase):
    def connect_to_the_outside(self, peers=PUBLIC, **fields):
        """The peer does not answer, and its prefix is one that the outside has."""
        return self.neutron.site_connection(self.router, self.far, NEAR, peers, **fields)

    def restart(self, *hosts):
        for host in hosts or self.cloud.hosts.values():
            operate(self, host, wait=False)
            host.wait_until_synced()
        self.settle()

    def reboot(self, host):
        host.restart()
        for name in host.namespaces():
            host.call(netns.remove, name)
        self.restart(host)

    def assert_guarded(self):
        for guest, source in ((self.plain, self.router.gateway.ipv4), (self.public, self.floating)):
            self.assertEqual(source, seen_as(guest, self.outside, self.outside.ipv4))
            self.assertFalse(arrives(guest, self.outside, FAR[4]))

    def assert_closed(self):
        """Only its way out: the floating IP answers, and so does the router."""
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, self.public, self.floating))
        self.assertTrue(probes.ping(self.plain, "10.1.1.1", PATIENT))
        for guest in (self.plain, self.public):
            self.assertEqual(
                [False] * 2, [arrives(guest, self.outside, a) for a in (FAR[4], self.outside.ipv4)]
            )

    def assert_open(self):
        for guest in (self.plain, self.public):
            wait_for(lambda vm=guest: arrives(vm, self.outside, FAR[4]), "the way out", PATIENT)


class OnEveryKind:
    def test_what_is_for_the_peer_is_never_translated_and_never_leaves_in_the_clear(self):
        self.start()
        flows = [Flow(self, guest, self.outside, FAR[4]).open() for guest in (self.plain, self.public)]
        connection = self.connect_to_the_outside([*PUBLIC, FAR[4]])
        self.changed()
        self.wait_status("DOWN", connection)
        for enabled in (True, False):
            connection["admin_state_up"] = enabled
            self.changed()
            self.assertEqual([None] * 2, [flow.ask(BRIEF) for flow in flows])
            self.assert_guarded()
        self.neutron.delete_connection(connection)
        self.changed()
        self.assertEqual([self.router.gateway.ipv4, self.floating], [flow.ask() for flow in flows])

    def test_a_host_in_the_peers_prefix_reaches_a_floating_ip(self):
        self.start()
        self.outside.ip(f"route add {self.floating} dev eth0 src {FAR[4]}")
        flow = Flow(self, self.outside, self.public, self.floating).open()
        self.connect_to_the_outside()
        self.changed()
        self.assertTrue(flow.answer())
        self.assertEqual(FAR[4], seen_as(self.outside, self.public, self.floating))

    def test_a_connection_of_any_size_is_guarded(self):
        peers = [f"198.18.{number // 250}.{number % 250}/32" for number in range(3000)]
        connection = self.connect_to_the_outside([*peers, FAR[4]])
        self.start()
        self.wait_status("ERROR", connection)
        self.assert_guarded()
        self.assertEqual([[], []], [self.net.plan(), self.compute.plan()])

    def test_a_disabled_agent_keeps_its_guard_and_its_tunnels(self):
        near, _ = self.connect()
        self.connect_to_the_outside()
        self.start()
        self.assert_carries(self.plain)
        self.neutron.disabled.add(self.net.name)
        charon = self.charon()
        for _ in range(2):
            self.net.classic.agent_updated({}, payload={"admin_state_up": False})
            wait_for(lambda: not (self.net.agent.sync._wanted or self.net.agent.sync._running), "the sync")
            self.settle()
            self.assert_guarded()
            self.assert_carries(self.plain)
            self.assertEqual(
                (charon, "ACTIVE", True), (self.charon(), near["status"], ask(self.net, "status")["ready"])
            )
            self.restart()


class WithAStockServer:
    def test_a_new_router_sends_nothing_out_until_its_connections_are_known(self):
        self.neutron.has_vpn, self.neutron.before_call = True, silent_plugin
        self.restart()
        self.assert_closed()
        self.assertIn("get_vpn_services_on_host", ask(self.net, "status")["components"][0]["error"])
        self.neutron.before_call = lambda name, arguments: None
        self.assert_open()

    def test_a_router_that_runs_stays_open_and_one_that_has_changed_is_closed(self):
        self.cloud.apply()
        self.neutron.has_vpn, self.neutron.before_call = True, silent_plugin
        self.restart()
        self.assert_open()
        self.connect_to_the_outside()
        self.changed(self.router)
        self.assert_closed()
        self.restart()
        self.assert_closed()

    def test_another_tenants_id_closes_no_router_even_after_a_reboot(self):
        self.connect_to_the_outside()
        self.start()
        other = self.cloud.router(self.external, self.cloud.network("10.3.1.0/24"), hosts=[self.net])
        self.neutron.site_connection(other, self.far, ["10.3.1.0/24"], PUBLIC, peer_id="10.0.0.0/8")
        self.changed(other)
        for host in dict.fromkeys((self.net, self.compute)):
            self.reboot(host)
        self.assert_guarded()

        network = self.cloud.network("10.4.1.0/24")
        new = self.cloud.router(self.external, network, hosts=[self.net], distributed=self.distributed)
        new.gateway.created_at = f"{datetime.datetime.fromtimestamp(time.time() + 1, datetime.UTC):%FT%TZ}"
        guest = self.cloud.vm(network, self.compute)
        floating = new.add_floating_ip(guest).address
        for host in dict.fromkeys((self.net, self.compute)):
            host.classic.routers_updated({}, routers=[new.id])
        self.settle()
        self.assertEqual(floating, seen_as(guest, self.outside, FAR[4]))


class LegacyTest(OnEveryKind, WithAStockServer, GuardTestCase):
    def test_the_exemption_from_nat_holds_by_itself(self):
        """With ESP in the kernel, packets pass the gateway's rules before they are encrypted."""
        self.connect_to_the_outside(admin_state_up=False)
        self.cloud.apply()
        self.net.namespace(self.router.edge).run("nft", "flush chain inet l3agent-feature-vpn only_encrypted")
        for guest in (self.plain, self.public):
            self.assertEqual(guest.ipv4, Flow(self, guest, self.outside, FAR[4]).ask())

    def test_a_host_without_the_extension_guards_too(self):
        self.net.configure({"agent": {"extensions": ""}})
        self.connect_to_the_outside()
        self.start()
        self.assert_guarded()

    def test_a_server_that_has_lost_its_vpn_plugin_opens_nothing(self):
        self.connect_to_the_outside()
        self.start()
        self.neutron.has_vpn, self.neutron.before_call = False, silent_plugin
        self.reboot(self.net)
        self.assert_guarded()

    def test_a_takeover_waits_only_where_the_stock_agent_has_a_vpn(self):
        self.cloud.apply()
        namespace = self.net.namespace(self.router.qrouter)
        rule = "neutron-l3-agent-POSTROUTING -d 10.2.1.0/24 -m policy --dir out --pol ipsec -j ACCEPT"
        namespace.run("iptables", "-t", "nat", "-N", rule.split()[0])
        self.neutron.has_vpn, self.neutron.before_call = True, silent_plugin
        for verb, state in (("-A", "failed"), ("-D", "stale")):
            self.net.restart()
            namespace.run("sh", "-c", "ip link set lo alias ''; nft delete table inet l3agent || true")
            namespace.run("iptables", "-t", "nat", verb, *rule.split())
            self.restart(self.net)
            self.assertEqual(state, ask(self.net, "status")["components"][0]["state"])
        self.assert_open()

    def test_the_routers_own_packets_keep_their_address(self):
        """The gateway has gained an address that is listed first."""
        self.connect_to_the_outside()
        gateway, old = self.router.gateway, self.router.gateway.ipv4
        gateway.fixed_ips = {"203.0.113.5": gateway.fixed_ips[old]} | gateway.fixed_ips
        self.cloud.apply()
        with (
            self.outside.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ESP) as receiver,
            self.net.namespace(self.router.edge).socket(
                socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ESP
            ) as sender,
        ):
            receiver.settimeout(PATIENT)
            sender.bind((old, 0))
            sender.sendto(b"an ESP packet", (self.outside.ipv4, 0))
            self.assertEqual(old, receiver.recvfrom(100)[1][0])


class DistributedWithPluginTest(OnEveryKind, GuardTestCase):
    distributed = plugin = True

    def test_a_deleted_connection_ends_while_the_vpn_plugin_is_silent(self):
        self.connect_to_the_outside()
        near, far = self.connect()
        self.start()
        self.assert_carries(self.plain)
        self.neutron.before_call = silent_plugin
        self.neutron.delete_connection(near)
        self.changed(self.router)
        self.wait_status("DOWN", far)
        self.assert_guarded()

    def test_saved_routers_of_format_1_keep_the_guard(self):
        self.connect_to_the_outside()
        self.start()
        self.compute.restart()
        path = self.compute.state_path / saved_routers.DIRECTORY / f"{self.router.qrouter}.json"
        saved = json.loads(path.read_text())
        saved["info"]["router"]["_vpn_prefixes"] = [{"local": NEAR[0], "peer": PUBLIC[0]}]
        path.write_text(json.dumps(saved | {"format": 1, "info": saved["info"] | {"features": {}}}))
        namespace = self.compute.namespace(self.router.qrouter)
        namespace.run("nft", "delete table inet l3agent-feature-vpn")
        self.neutron.before_call = server_down
        operate(self, self.compute, wait=False)
        wait_for(lambda: "feature-vpn" in namespace.run("nft", "list tables"), "the repair", PATIENT)
        self.assert_guarded()


class DistributedTest(OnEveryKind, WithAStockServer, GuardTestCase):
    distributed = True

    def test_ipv6_does_not_leave_by_the_vms_host(self):
        self.external.subnets.append(subnet := Subnet("2001:db8:e::/64"))
        self.router.gateway.fixed_ips[subnet.allocate()] = subnet
        self.outside.ip(f"address add {subnet.first}/64 dev eth0")
        self.start()
        wait_for(lambda: arrives(self.plain, self.outside, FAR[6]), "IPv6", PATIENT)
        self.neutron.site_connection(self.router, self.far, ["2001:db8:1::/64"], ["2001:db8:fa4::/48"])
        self.changed()
        self.assertFalse(arrives(self.plain, self.outside, FAR[6]))
        self.assertTrue(arrives(self.plain, self.outside, subnet.first))

    def test_a_compute_host_asks_the_server_only_about_a_stock_gateway_and_stores_no_key(self):
        self.patch(VpnGuardFeature, "poll_interval", 0.1)
        self.neutron.has_vpn, asked = True, []
        self.start()
        for host in (self.net, self.far_host):
            host.restart()
        self.neutron.before_call = lambda name, arguments: asked.append(name)
        self.restart(self.compute)
        self.assertNotIn("get_vpn_services_on_host", asked)
        self.assert_open()
        self.neutron.stock_hosts.add(self.net.name)
        self.connect_to_the_outside()
        wait_for(
            lambda: "feature-vpn" in self.compute.namespace(self.router.qrouter).run("nft", "list tables"),
            "the poll",
        )
        self.assertEqual(self.floating, seen_as(self.public, self.outside, self.outside.ipv4))
        # This stand-in for the stock agent has no guard, so the packet shows which way it has taken.
        self.assertEqual(self.router.gateway.ipv4, Flow(self, self.public, self.outside, FAR[4]).ask())
        stored = [path.read_text() for path in self.compute.state_path.rglob("*") if path.is_file()]
        self.assertEqual((True, False), (any(PUBLIC[0] in t for t in stored), any(KEY in t for t in stored)))

    def test_a_new_host_learns_from_the_others_while_the_gateways_agent_is_away(self):
        self.connect_to_the_outside()
        target = self.cloud.host("cmp2", "dvr")
        self.start()
        self.net.restart()
        self.public.move(target)
        self.cloud.notify(self.router)
        self.assert_guarded()


class OverlapTest(GuardTestCase):
    """With the kernel's policies, which need no ESP while there is no SA."""

    def options(self):
        return {key: value for key, value in super().options().items() if key != "strongswan"}

    def test_a_peers_prefix_may_cover_the_routers_own_networks(self):
        second = self.cloud.network("10.1.2.0/24", "2001:db8:3::/64")
        self.router.add_interface(second)
        other = self.cloud.vm(second, self.compute)
        ends = [
            self.connect_to_the_outside(["10.0.0.0/8", *PUBLIC]),
            self.neutron.site_connection(self.router, self.far, ["2001:db8:1::/64"], ["::/0"]),
        ]
        self.outside.ip(f"route add {self.floating} dev eth0 src {FAR[4]}")
        for host in dict.fromkeys((self.net, self.compute)):
            operate(self, host)
        self.wait_status("DOWN", *ends)
        self.assertIn("dst 10.0.0.0/8", self.net.namespace(self.router.edge).run("ip", "xfrm", "policy"))
        for version in (4, 6):
            self.assertTrue(probes.ping(self.plain, self.router.interfaces[0].address(version), PATIENT))
            self.assertTrue(probes.ping(other, self.router.interfaces[1].address(version), PATIENT))
            for one, another in ((self.plain, other), (other, self.plain)):
                self.assertEqual(
                    one.port.address(version), seen_as(one, another, another.port.address(version))
                )
        self.assertEqual(FAR[4], seen_as(self.outside, self.public, self.floating))
        self.assertEqual(self.router.gateway.ipv4, seen_as(other, self.outside, FAR[4]))
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.plain, self.outside, self.outside.ipv4))
        self.assertFalse(arrives(self.plain, self.outside, FAR[4]))
        self.assertEqual([], self.net.plan())


class DistributedOverlapTest(OverlapTest):
    distributed = True
