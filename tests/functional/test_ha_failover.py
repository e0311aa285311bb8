"""Failover between two members, with packets. No agent runs unless a test says so."""

import shutil
import socket

import fixtures

from l3agent.features.ha.driver import HaDriver
from l3agent.features.ha.feature import Drained
from lab import probes
from lab.probes import ping, tcp_source
from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import FAST, Capture, HaTestCase, tap
from tests.functional.support.services import both_families
from tests.tiers import alone


class Failover:
    def test_both_families_fail_over_and_back_with_no_agent(self):
        self.build()
        self.join()
        self.wait_for_traffic()
        addresses = self.virtual_addresses(self.first)
        self.first.stop()
        self.second.stop()
        for old, new in ((self.first, self.second), (self.second, self.first)):
            self.fail_over(old, new)
            self.wait_for_traffic()
            self.assertEqual(self.router.gateway.ipv4, tcp_source(self.vm, self.outside, FAR[4], timeout=10))
            self.assertEqual((set(), addresses), (self.virtual_addresses(old), self.virtual_addresses(new)))
        # What keepalived did is what the agent would have done.
        self.first.restart()
        self.second.restart()
        self.assertEqual([], self.first.plan() + self.second.plan())

    def test_a_solicitation_on_the_external_network_makes_no_neighbour_entry(self):
        """With hundreds of routers there, those entries would swamp the host at a mass failover."""
        self.build()
        self.wait_for_traffic()
        self.outside.ip("address add fe80::bad/64 dev eth0 nodad")
        link = self.outside.show("link show eth0")[0]["ifindex"]
        with self.outside.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as solicitor:
            solicitor.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            solicitor.bind(("fe80::bad", 0, 0, link))
            solicitor.sendto(b"\x85" + bytes(7) + b"\1\1\2\0\0\0\x0b\xad", ("ff02::2", 0, 0, link))
        self.wait_for_traffic()
        self.assertNotIn("02:00:00:00:0b:ad", self.edge(self.first).run("ip", "neighbour"))

    def test_a_member_that_steps_down_keeps_no_route(self):
        self.build()
        port = (self.router.active_snat_ports if self.distributed else self.router.interfaces)[0]
        # One hop, two, and more than keepalived can take.
        self.router.routes = [
            (destination % count, via % (50 + hop))
            for destination, via in (("192.0.2.%d/32", "10.1.1.%d"), ("2001:db8:7%d::/64", "2001:db8:1::%d"))
            for count in (1, 2, 6)
            for hop in range(count)
        ]
        self.first.apply()
        self.join()
        routes = self.virtual_routes(self.first)
        self.assertLessEqual({"default", "2001:db8:71::/64", "2001:db8:76::/64", "192.0.2.6"}, routes)
        foreign = f"2001:db8:ff::/64 dev {port.device('sg' if self.distributed else 'qr')} table 220"
        self.edge(self.first).ip(f"route add {foreign} protocol static")
        self.first.stop()
        self.fail_over(self.first, self.second)
        wait_equal({"2001:db8:ff::/64"}, lambda: self.virtual_routes(self.first), "a standby's routes", 20)
        wait_equal(routes, lambda: self.virtual_routes(self.second), "the primary's routes", 20)

        self.drain(self.second)
        wait_equal(set(), lambda: self.virtual_routes(self.second), "a drained member's routes", 20)

    @alone
    def test_a_standby_sends_nothing_from_the_shared_macs(self):
        self.build(enable_metadata_proxy=True)
        self.wait_for_traffic()
        inner = self.router.active_snat_ports if self.distributed else self.router.interfaces
        ports = [self.router.gateway, *inner]
        with Capture(self.second.netns) as capture, Capture(self.outside) as upstream:
            with Pinger(self.vm, FAR[4]) as ipv4, Pinger(self.vm, FAR[6]) as ipv6:
                self.join()
                # As a switch does that has forgotten where the router is, hand the standby a copy of all.
                trunks = [self.cloud.trunk(self.second, port.network) for port in ports]
                for port, trunk in zip(ports, trunks, strict=True):
                    bridge = self.cloud.fabric.show(f"link show {trunk}")[0]["master"]
                    for place in (self.cloud.fabric, self.second.netns):
                        place.ip(f"link set {bridge} type bridge ageing_time 0")
                    self.second.netns.ip(f"link set {tap(port)} down", f"link set {tap(port)} up")
                self.wait_for_adverts(4)
            # A flush can drop a packet that waits for its neighbour, so no loss is counted from here.
            for guest in (self.vm, self.outside):
                guest.ip("neighbour flush all")
                with guest.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as solicitor:
                    solicitor.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
                    solicitor.sendto(
                        b"\x85" + bytes(7), ("ff02::2", 0, 0, guest.show("link show eth0")[0]["ifindex"])
                    )
            self.wait_for_traffic()
            self.wait_for_adverts(8)
            probe = bytes.fromhex(self.router.ha_ports["second"].mac.replace(":", "") + "0806")
            self.assertEqual([], [f for f in capture.frames(*map(tap, ports)) if f[6:14] != probe][:3])
            self.assertNotEqual([], capture.frames(tap(self.router.ha_ports["second"])))
            self.assertNotEqual([], upstream.frames())
        self.assertEqual((0, 0), (ipv4.lost, ipv6.lost))

    def test_streams_survive_failovers(self):
        self.build()
        self.wait_for_traffic()
        # It begins before the standby exists, and is never idle.
        with Stream(self.vm, self.outside, FAR[4], interval=0.002) as stream:
            self.join()
            self.first.stop()
            self.second.stop()
            for old, new in ((self.first, self.second), (self.second, self.first)):
                wait_for(
                    lambda host=new: (
                        "ESTABLISHED" in self.edge(host).run("conntrack", "-L", "-s", self.vm.ipv4)
                    ),
                    "the stream's state to be copied",
                    20,
                )
                self.fail_over(old, new)
                stream.check()


class DistributedFailoverTest(Failover, HaTestCase):
    distributed = True

    def test_a_member_that_is_unbound_hands_over_and_keeps_its_distributed_component(self):
        self.build()
        self.cloud.vm(self.red, self.first)
        self.join()
        self.router.hosts.remove("first")
        self.first.apply()
        self.assertEqual({self.router.qrouter, f"fip-{self.external.id}"}, self.first.namespaces())
        self.wait_until_active(self.second)
        self.wait_for_traffic()

    def test_failover_without_a_gateway(self):
        self.build()
        self.join()
        self.router.floating_ips.clear()
        self.router.set_gateway(None)
        self.cloud.apply()
        self.fail_over(self.first, self.second)
        self.router.set_gateway(self.external)
        self.cloud.apply()
        wait_for(lambda: ping(self.vm, FAR[4], 0.2), "SNAT", 20)


class LegacyFailoverTest(Failover, HaTestCase):
    def test_a_floating_ip_stream_survives_the_loss_of_a_host(self):
        self.build()
        self.join()
        self.wait_for_traffic()
        with Stream(self.outside, self.public, self.floating.address) as stream:
            for network in (self.neutron.ha_network, self.red, self.external):
                self.cloud.fabric.ip(f"link set {self.cloud.trunk(self.first, network)} down")
            wait_for(lambda: self.is_active(self.second), "the promotion", 20)
            stream.check()
        self.wait_for_traffic()

    def test_a_firewall_lets_a_stream_go_on_in_which_the_vm_speaks_first(self):
        self.build(timers=FAST | {"agent": {"extensions": "fwaas_v2"}})
        self.neutron.firewall_group(self.router.interfaces, both_families(), both_families("deny"))
        self.cloud.apply()
        with (
            probes.listener(self.public, self.floating.address) as server,
            self.outside.socket(socket.AF_INET, socket.SOCK_STREAM) as client,
        ):
            for end in (server, client):
                end.settimeout(20)
            client.connect((self.floating.address, server.getsockname()[1]))
            with server.accept()[0] as vms_end:
                wait_for(
                    lambda: "ESTABLISHED" in self.edge(self.second).run("conntrack", "-L"), "the copy", 20
                )
                self.fail_over(self.first, self.second)
                vms_end.send(b"!")
                self.assertEqual(b"!", client.recv(1))
        self.assertIsNone(tcp_source(self.public, self.outside, FAR[4], timeout=0.2))

    def test_conntrackd_runs_where_it_is_installed_unless_the_config_says_no(self):
        def runs():
            return (self.first.state_path / "ha_confs" / self.router.id / "conntrackd.ctl").exists()

        programs = self.cloud.directory / "programs"
        programs.mkdir()
        for name in ("keepalived", "radvd", "ip", "nsenter", "bridge", "sysctl", "sleep"):
            (programs / name).symlink_to(shutil.which(name))
        with fixtures.EnvironmentVariable("PATH", str(programs)):
            self.build()
        self.assertFalse(runs())
        self.first.apply()
        self.assertTrue(runs())
        # The stock agent would not end one that its config does not ask for.
        timer, warning = self.first.call(self.first.engine.hand_back_consequences)
        self.assertIn("unset [l3agent] ha_vrrp_fast_advert_int", timer)
        self.assertIn("no longer survive a failover", warning)
        self.first.call(self.first.driver(HaDriver).release)
        self.assertEqual(
            (False, [timer]), (runs(), self.first.call(self.first.engine.hand_back_consequences))
        )
        self.first.apply()
        self.first.configure({"DEFAULT": {"ha_conntrackd_enabled": False}})
        self.assertEqual([f"{self.router.edge}: remove daemon conntrackd"], self.first.apply())
        self.assertFalse(runs())

    def test_a_primary_that_is_removed_or_drained_resigns(self):
        self.build()
        self.join()
        daemons, name = self.first.driver(HaDriver), self.router.edge

        def resignations(capture):
            return [frame for frame in capture.frames() if frame[23] == 112 and frame[36] == 0]

        with Capture(self.edge(self.second)) as capture:
            self.first.call(daemons.set_drained, name, True)
            self.assertEqual(set(), self.virtual_addresses(self.first))
            wait_for(lambda: resignations(capture), "an advert with priority 0", 20)
        self.wait_until_active(self.second)
        self.wait_for_traffic()

        self.first.restart()
        daemons = self.first.driver(HaDriver)
        self.assertEqual(([], [name]), (self.first.apply(), self.first.call(daemons.answer, Drained())))
        self.first.call(daemons.set_drained, name, False)
        self.assertEqual([], self.first.plan())
        self.wait_for_adverts(5)
        self.wait_until_active(self.second)

        self.router.hosts.remove("second")
        with Capture(self.edge(self.first)) as capture:
            self.second.apply()
            wait_for(lambda: resignations(capture), "an advert with priority 0", 20)
        self.wait_until_active(self.first)
        self.wait_for_traffic()

    def test_the_health_check_follows_the_gateway(self):
        self.build(ha_vrrp_health_check_interval=1)
        self.join()
        cables = [self.cloud.trunk(host, self.external) for host in (self.first, self.second)]
        self.cloud.fabric.ip(*(f"link set {cable} down" for cable in cables))
        self.wait_until_active(self.second)
        # Neither has the gateway, so the role moves on, and stays where the gateway returns.
        self.cloud.fabric.ip(f"link set {cables[0]} up")
        self.wait_until_active(self.first)
        self.wait_for_traffic()

    def test_vrrp_waits_for_the_ha_port_after_a_reboot(self):
        self.build()
        self.neutron.describe(self.router, "second")
        port = self.router.ha_ports["second"]
        port.status = "DOWN"
        cable = self.cloud.trunk(self.second, self.neutron.ha_network)
        self.cloud.fabric.ip(f"link set {cable} down")
        state = self.second.state_path / "ha_confs" / self.router.id / "state"
        state.parent.mkdir(parents=True)
        state.write_text("primary")
        self.join()
        with self.no_transition():
            self.router.floating_ips.clear()
            self.cloud.apply()
            self.wait_for_adverts(5)
            self.cloud.fabric.ip(f"link set {cable} up")
            port.status = "ACTIVE"
            self.join()
            self.wait_for_adverts(5)
        self.assertEqual(("backup", set()), (state.read_text(), self.virtual_addresses(self.second)))
        self.fail_over(self.first, self.second)
        wait_equal("primary", state.read_text, "the state file", 20)
