"""Addresses announced by BGP, on two racks whose external networks have no layer 2 in common."""

import contextlib
import functools
import itertools
import json

from lab import probes
from lab.config import CONTROL_ADDRESS
from lab.events import Changes
from lab.fabric import OUTSIDE_IPV4, OUTSIDE_IPV6
from lab.racks import WORLD, bare
from lab.traffic import Stream
from lab.waiting import wait_equal
from tests.fullstack import base, racks
from tests.fullstack.base import together
from tests.fullstack.racks import RackTenant, floating_streams, tcp
from tests.fullstack.tenants import observe, wait_paths, wait_working
from tests.fullstack.verdicts import BROKEN, WORKS, Expected, Question, echoing


def check(streams):
    together(*(stream.check for stream in streams))


class FabricCases:
    plugin = "l3agent-router"
    wiring: str
    external = None

    @classmethod
    def agent_config(cls, name):
        config = base.agent_config(name)
        return racks.announcing(cls.external, config) if cls.external else config

    @classmethod
    def build(cls, lab):
        # Those of an earlier build that failed.
        cls.doClassCleanups()
        cls.racks = racks.new_racks(lab, cls.wiring)
        cls.addClassCleanup(cls.racks.dismantle)
        cls.racks.build()
        pools = racks.scope_pools(lab.api)
        cls.external, gateway_subnets = cls.external_network(lab, pools)
        racks.announce(cls.external)
        cls.tenants = [
            RackTenant(lab, cls.external, pools, number, *places, gateway_subnets)
            for number, places in enumerate(
                (
                    ("legacy", "cmp2", "net1"),
                    ("ha", "cmp1", None),
                    ("dvr", "cmp1", "net2"),
                    ("dvr-ha", "cmp2", None),
                ),
                1,
            )
        ]
        cls.legacy, cls.ha, cls.dvr, cls.dvr_ha = cls.tenants

    def setUp(self):
        super().setUp()
        together(*(host.wait_ready for host in self.racks.hosts.values()))
        self.racks.wait_converged()
        for tenant in (self.ha, self.dvr_ha):
            tenant.wait_standby_ready()
            tenant.wait_active()
        wait_working(*self.tenants)

    def wait_exact_announcements(self):
        def difference():
            expected = {
                (prefix, host)
                for tenant in self.tenants
                for prefix, host in tenant.announcements(gateways=self.wiring == "routed").items()
            }
            seen = {(prefix, host) for prefix, hosts in self.racks.announced().items() for host in hosts}
            return sorted(expected - seen), sorted(seen - expected)

        wait_equal(([], []), difference, "no announcement to be missing, and none to be extra")

    def wait_paths_between_tenants(self):
        """Each rack has a DVR router's VMs, so every router has a partner in the other rack."""
        paths = {}
        for one, other in itertools.permutations(self.tenants, 2):
            name = f"{one.name} to {other.name}"
            paths[f"{name}: floating IPs"] = tcp(one.public, other.public, other.address, one.address)
            paths[f"{name}: SNAT"] = tcp(one.inner, other.public, other.address, one.gateway)
            paths[f"{name}: IPv4"] = tcp(one.scoped, other.scoped, other.scoped.ipv4, one.scoped.ipv4)
            paths[f"{name}: IPv6"] = tcp(one.scoped, other.scoped, other.scoped.ipv6, one.scoped.ipv6)
        wait_paths(paths, "traffic between the routers")

    def test_each_kind_of_router_is_announced_by_its_holder_and_reaches_the_others(self):
        self.wait_exact_announcements()
        self.wait_paths_between_tenants()
        wait_equal(
            {"ACTIVE"},
            lambda: {self.api.show("floatingips", each.floating_ip["id"])["status"] for each in self.tenants},
            "the floating IPs' status",
        )

    def test_a_live_migration_to_the_other_rack_keeps_its_streams(self):
        tenant, scoped = self.dvr, self.dvr.scoped
        with contextlib.ExitStack() as stack:
            streams = floating_streams(stack, tenant)
            streams += [
                stack.enter_context(Stream(WORLD, scoped, each)) for each in (scoped.ipv4, scoped.ipv6)
            ]
            # The address comes to this VM's host, and leaves it again.
            streams.append(stack.enter_context(Stream(self.dvr_ha.public, tenant.public, tenant.address)))
            for destination in map(self.lab.host, ("cmp2", "cmp1")):
                check(streams)
                racks.migrate(self.racks, tenant, destination)
                scoped.prepare_migration(destination)
                scoped.finish_migration(destination)
                self.wait_exact_announcements()
                wait_working(tenant)
            check(streams)

    def test_a_failover_keeps_its_streams_with_no_agent_broker_or_server(self):
        lab, tenants = self.lab, (self.ha, self.dvr_ha)
        with contextlib.ExitStack() as stack:
            streams = floating_streams(stack, self.ha)
            for each in tenants:
                streams.append(stack.enter_context(Stream(each.inner, WORLD, OUTSIDE_IPV4)))
                streams.append(stack.enter_context(Stream(WORLD, each.scoped, each.scoped.ipv6)))
            # A call that an OVS agent loses in the outage would stall it for minutes. Its flows stay.
            stack.enter_context(lab.without_ovs_agents())
            stack.callback(lab.server.use, self.plugin, self.server_config)
            together(*(host.stop_agent for host in lab.hosts))
            lab.server.stop()
            lab.broker.stop()
            # There and back, so that each daemon both withdraws and announces.
            for _ in range(2):
                check(streams)
                together(*(tenant.fail_over for tenant in tenants))
                self.wait_exact_announcements()
                wait_working(*self.tenants)
            check(streams)

    def test_a_restart_of_the_agents_withdraws_nothing(self):
        self.wait_exact_announcements()
        with contextlib.ExitStack() as stack:
            hosts = self.racks.hosts.values()
            changes = {host.name: stack.enter_context(Changes(host.netns)) for host in hosts}
            together(*(functools.partial(self.lab.restart_agent, host) for host in hosts))
            together(*(host.wait_ready for host in hosts))
            withdrawn = {
                name: [e for e in each.seen() if e[0] == "RTM_DELROUTE"] for name, each in changes.items()
            }
        self.assertEqual({name: [] for name in changes}, withdrawn)
        self.wait_exact_announcements()

    def assert_verdict(self, vm, address, verdict, *cause):
        """Of `check --cloud`, for a floating IP. A probe from the world must agree."""
        question = Question((address, "--tcp", "80"), WORLD, address, 80)
        with echoing(vm, 80):
            wait_equal(verdict == WORKS, question.passes, f"the probe of {address}")
            self.assertIsNone(Expected(verdict, *cause).mismatch(question.ask()))
            self.assertEqual(verdict == WORKS, question.passes())

    def test_check_names_the_host_whose_route_the_leaf_has_not_learnt(self):
        self.lab.wait_settled()
        for each in self.tenants:
            host = each.announcements(gateways=False)[each.address]
            self.assert_verdict(each.public, each.address, WORKS)
            with self.racks.sessions_down(host):
                self.assert_verdict(each.public, each.address, BROKEN, ("gateway", "upstream"), (host,))
            self.racks.wait_converged()
            wait_working(*self.tenants)

    def test_doctor_is_content_with_each_host(self):
        reports = together(
            *(functools.partial(host.l3agent, "doctor", "--json", check=False) for host in self.lab.hosts)
        )
        for report in reports:
            findings = [each for each in json.loads(report)["findings"] if each["check"] == "announcements"]
            self.assertEqual({"ok"}, {each["level"] for each in findings}, findings)


class RoutedHostsTest(FabricCases, base.ScenarioTestCase):
    """Each host has two uplinks. An HA router has a member in each rack."""

    wiring = "routed"

    @classmethod
    def external_network(cls, lab, pools):
        return racks.flat_network(lab.api, pools), ()

    def wait_uplink(self, number):
        for name in self.hosts:
            hops = {f"uplink{number} IPv4", f"uplink{number} IPv6"}
            wait_equal(hops, functools.partial(self.racks.default_hops, name), f"the routes of {name}")

    def test_the_loss_of_either_uplink_ends_no_connection(self):
        with contextlib.ExitStack() as stack:
            streams = []
            for each in self.tenants:
                streams += floating_streams(stack, each)
                streams.append(stack.enter_context(Stream(each.inner, WORLD, OUTSIDE_IPV4)))
                streams.append(stack.enter_context(Stream(each.scoped, WORLD, OUTSIDE_IPV6)))
            for lost, left in ((1, 2), (2, 1)):
                with contextlib.ExitStack() as cuts:
                    for name in self.hosts:
                        cuts.enter_context(self.racks.silenced(name, lost))
                    self.wait_uplink(left)
                    check(streams)
                    wait_working(*self.tenants)
                self.racks.wait_converged()
            check(streams)

    def test_tenants_reach_neither_the_host_nor_the_underlay(self):
        """Without the agent's filter, the same datagrams arrive."""
        tenant, host = self.dvr, self.dvr.public.host
        uplink, far_uplink = self.racks.uplinks[host.name][0], self.racks.uplinks["cmp2"][0]
        # The host's addresses need not be private.
        own = ("192.0.2.77", "2001:db8:77::1")
        host.netns.ip(*(f"address add {address} dev lo" for address in own))
        self.addCleanup(host.netns.ip, *(f"address flush dev lo to {address}" for address in own))
        targets = {
            **dict.fromkeys((*own, *uplink.lower), host),
            **dict.fromkeys(uplink.upper, self.racks.leaf(host.name)),
            **dict.fromkeys(self.racks.trunks[1].upper, self.racks.spine),
            **dict.fromkeys(far_uplink.lower, self.lab.host("cmp2")),
            CONTROL_ADDRESS: self.lab.control,
        }
        attempts = {
            f"{vm.port['name']} to {bare(address)}": functools.partial(
                probes.udp_exchange, vm, machine.netns, bare(address)
            )
            for address, machine in targets.items()
            for vm in ((tenant.scoped,) if ":" in address else (tenant.scoped, tenant.public))
        }

        def arrived():
            return {name for name, (source, _) in observe(attempts).items() if source}

        self.assertEqual(set(), arrived())
        host.stop_agent()
        self.assertEqual(set(), arrived())
        host.run("nft", "delete table inet l3agent-underlay")
        wait_equal(set(attempts), arrived, "the datagrams to arrive with no filter")
        racks.announce(self.external)
        self.assertEqual(set(), arrived())


class RackSegmentsTest(FabricCases, base.ScenarioTestCase):
    """Each rack has a segment of a routed provider network. The network hosts are in the first."""

    wiring = "segments"

    @classmethod
    def external_network(cls, lab, pools):
        for name in cls.hosts:
            cls.addClassCleanup(racks.map_bridge, lab, name, "public")
        together(
            *(
                functools.partial(racks.map_bridge, lab, name, f"rack{seat.rack}")
                for name, seat in cls.racks.seats.items()
            )
        )
        network, cls.subnets = racks.segmented_network(lab.api, pools)
        return network, cls.subnets[1]

    def test_check_names_a_floating_ip_of_another_segment(self):
        self.addCleanup(racks.announce, self.external)
        together(*(host.wait_ready for host in base.use_hosts(*self.hosts)))
        for subnet, _ in self.subnets.values():
            types = self.api.show("subnets", subnet)["service_types"]
            self.api.update("subnets", subnet, service_types=[*types, "network:floatingip"])
            self.addCleanup(self.api.update, "subnets", subnet, service_types=types)
        for each, rack in itertools.product(self.tenants, self.subnets):
            host = each.inner.host.name if each.router["distributed"] else each.holders()[0]
            floating = self.api.floating_ip(self.external, each.inner.id, subnet_id=self.subnets[rack][0])
            at_home = rack == self.racks.seats[host].rack
            try:
                wait_equal(
                    "ACTIVE" if at_home else "ERROR",
                    lambda id=floating["id"]: self.api.show("floatingips", id)["status"],
                    "the floating IP's status",
                )
                expected = (WORKS,) if at_home else (BROKEN, ("upstream", "state"), (host,))
                self.assert_verdict(each.inner, floating["floating_ip_address"], *expected)
            finally:
                self.api.delete("floatingips", floating["id"])

    def test_check_names_a_router_on_the_wrong_rack(self):
        tenant = self.legacy
        with contextlib.ExitStack() as undo:
            undo.callback(self.api.schedule, tenant.router, "net1")
            undo.callback(racks.map_bridge, self.lab, "net2", "rack1")
            racks.map_bridge(self.lab, "net2", "rack2")
            self.api.schedule(tenant.router, "net2")
            self.lab.wait_settled()
            self.assert_verdict(tenant.public, tenant.address, BROKEN, ("binding", "state"), ("net2",))
        wait_working(*self.tenants)
