"""Changes to an HA router take effect at once, cause no transition, and hold after a failover."""

import os

import fixtures

from l3agent.features.ha import keepalived_config
from l3agent.model.values import Mac
from lab.probes import ping
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import Capture, HaTestCase, tap
from tests.functional.support.kernel import Events
from tests.tiers import alone, release


class HaChangesTest(HaTestCase):
    def load(self):
        """Wait until both keepaliveds run their latest config."""
        for host in (self.first, self.second):
            host.call(host.engine.flush)
        self.wait_for_adverts(2)

    @release
    def test_twenty_floating_ips_come_and_go_at_stock_timers(self):
        self.build({"DEFAULT": {"ha_vrrp_advert_int": 1, "ha_vrrp_auth_password": "secret"}})
        self.join()
        self.wait_for_traffic()
        before = self.virtual_addresses(self.first)
        # Only an agent leaves reloads waiting: `apply` sees each one through.
        self.first.restart()
        self.first.start_agent()
        with self.no_transition(), Pinger(self.vm, FAR[4]) as pinger, Capture(self.outside) as capture:
            added = []
            for _ in range(20):
                added.append(self.router.add_floating_ip(self.neutron.port(self.red)))
                self.cloud.notify(self.router)
            wait_for(lambda: {ip.address for ip in added} <= capture.announced(), "announcements", 20)
            for ip in added[:-1]:
                self.router.floating_ips.remove(ip)
                self.cloud.notify(self.router)
            self.assertEqual(before | {added[-1].address}, self.virtual_addresses(self.first))
            self.load()
            self.assertEqual(before | {added[-1].address}, self.virtual_addresses(self.first))
        self.assertEqual(0, pinger.lost)
        self.assertEqual([], self.first.plan())

    @alone
    def test_restarts_write_nothing(self):
        self.build(enable_metadata_proxy=True, ha_conntrackd_enabled=True)
        self.join()
        self.wait_for_traffic()
        self.load()
        with Pinger(self.vm, FAR[4]) as pinger, Events(*map(self.edge, (self.first, self.second))) as events:
            for host in (self.first, self.second):
                host.restart()
                host.start_agent()
            self.wait_for_adverts(5)
        self.assertEqual(([], 0), (events.seen, pinger.lost))
        self.assertNotIn("update_all_ha_network_port_statuses", [name for name, _ in self.neutron.reports])

    @release
    def test_an_upgrade_that_changes_the_command_of_the_scripts_causes_no_transition(self):
        older = fixtures.MockPatchObject(keepalived_config, "RUN_SCRIPT", os.path.realpath("/bin/sh"))
        with older:
            self.build(ha_vrrp_health_check_interval=1)
            self.join()
            self.load()
        self.wait_for_traffic()
        with self.no_transition(), Pinger(self.vm, FAR[4]) as pinger:
            for host in (self.second, self.first):
                self.assertEqual([f"{self.router.edge}: change daemon keepalived"], host.apply())
            self.load()
            # Longer than the check takes to fall.
            self.wait_for_adverts(15)
        self.assertEqual(0, pinger.lost)
        # The check runs by its new command.
        self.cloud.fabric.ip(f"link set {self.cloud.trunk(self.first, self.external)} down")
        self.wait_until_active(self.second)

    @alone
    def test_one_port_does_not_take_the_router_out(self):
        self.build()
        blue, green = self.cloud.network("10.1.2.0/24"), self.cloud.network("10.1.3.0/24", "2001:db8:3::/64")
        unplugged, _ = self.router.add_interface(blue), self.router.add_interface(green)
        self.router.routes = [("192.0.2.0/25", "10.1.3.9")]
        self.cloud.apply()
        self.load()
        self.wait_for_traffic()
        with self.no_transition(), Pinger(self.vm, FAR[4]) as pinger:
            self.first.netns.ip(f"link set {tap(unplugged)} down")
            self.edge(self.first).ip(f"link set {unplugged.device('qr')} down")
            self.wait_for_adverts(5)
            self.router.remove_interface(green)
            self.cloud.apply()
            self.load()
            self.wait_for_adverts(4)
        self.assertEqual(0, pinger.lost)

    def test_a_port_that_replaces_another_keeps_the_address(self):
        self.build()
        self.join()
        twin = self.cloud.network("10.1.1.0/24")
        self.router.floating_ips.clear()
        self.router.remove_interface(self.red)
        self.router.add_interface(twin)
        guest = self.cloud.vm(twin)
        self.cloud.apply()
        self.load()
        self.assertEqual([], self.first.plan())
        self.assertTrue(ping(guest, FAR[4], 10))
        self.fail_over(self.first, self.second)
        wait_for(lambda: ping(guest, FAR[4], 0.2), "the new primary", 20)

    def test_what_the_agent_put_back_leaves_with_the_role(self):
        self.build()
        self.join()
        # A device that was plugged again, an address that was repaired, and one that came and went and came.
        gateway, interface = self.router.gateway, self.router.interfaces[0]
        self.edge(self.first).ip(
            f"link delete {interface.device('qr')}",
            f"address delete {gateway.ipv4}/24 dev {gateway.device('qg')}",
            f"address delete {Mac(gateway.mac).link_local}/64 dev {gateway.device('qg')}",
        )
        self.first.apply()
        self.router.floating_ips.clear()
        self.first.apply()
        self.router.floating_ips.append(self.floating)
        self.first.apply()
        self.first.stop()
        self.wait_for_traffic()
        self.fail_over(self.first, self.second)
        wait_equal(set(), lambda: self.virtual_addresses(self.first), "a standby's addresses", 5)
        self.fail_over(self.second, self.first)
        self.wait_for_traffic()

    def test_a_standby_drops_its_gateway_and_gets_a_new_one(self):
        self.build()
        self.join()
        self.router.floating_ips.clear()
        for network in (None, self.external):
            self.router.set_gateway(network)
            self.cloud.apply()
            self.load()
            self.assertEqual(set(), self.virtual_addresses(self.second))
        self.fail_over(self.first, self.second)
        wait_for(lambda: ping(self.vm, FAR[4], 0.2), "SNAT", 20)

    def test_extra_routes_widen_narrow_and_go(self):
        self.build()
        hops = {"192.0.2.0/25": "10.1.1.%d", "2001:db8:77::/64": "2001:db8:1::%d"}

        def installed(host):
            found = {}
            for route in self.edge(host).show("-4 route") + self.edge(host).show("-6 route"):
                if route["dst"] in hops:
                    found.setdefault(route["dst"], []).append(
                        sorted(hop["gateway"] for hop in route.get("nexthops", [route]))
                    )
            return found

        for numbers in ([51], [51, 52], [52, 53], [53], [53, 54, 55, 56, 57, 58], [54, 55], [54], []):
            wanted = {to: [[via % n for n in numbers]] for to, via in hops.items() if numbers}
            self.router.routes = [(to, via) for to, [vias] in wanted.items() for via in vias]
            self.first.apply()
            self.wait_for_adverts(2)
            wait_equal(wanted, lambda: installed(self.first), f"hops {numbers}", 10)
            self.assertEqual([], self.first.plan())
