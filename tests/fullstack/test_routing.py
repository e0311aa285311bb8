"""A legacy and a DVR router through their lives, with the stock server and with the plugin."""

import contextlib

from lab import probes
from lab.events import Changes
from lab.fabric import OUTSIDE_IPV4
from lab.release import HAS_PLUGIN
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.extensions import Extensions
from tests.fullstack.tenants import (
    EXTERNAL_IPV4,
    EXTERNAL_IPV6,
    Tenant,
    floating_ip_streams,
    subnet_pool,
    undisturbed,
    wait_paths,
    wait_working,
)
from tests.fullstack.tenants_input import TenantsInput

AGENT_GATEWAY = "network:floatingip_agent_gateway"


class Routing:
    @classmethod
    def build(cls, lab):
        pool = subnet_pool(lab.api, 6, "2001:db8::/32")
        cls.external = lab.api.external_network(EXTERNAL_IPV4)
        lab.api.subnet(cls.external, EXTERNAL_IPV6, **pool)
        cls.legacy = Tenant(lab, cls.external, 1, "legacy")
        cls.dvr = Tenant(lab, cls.external, 2, "dvr", ipv6=2, ipv6_pool=pool)
        wait_working(cls.legacy, cls.dvr)

    def hosts_with(self, namespace):
        return {name for name in self.hosts if namespace in self.lab.host(name).namespaces()}

    def wait_status(self, expected, floating_ip):
        wait_equal(expected, lambda: self.api.show("floatingips", floating_ip["id"])["status"], "its status")

    @contextlib.contextmanager
    def gateway_ports_stuck(self):
        """The server cannot delete them, as happens when an OVS agent reports one down at that moment."""
        self.lab.database.sql(
            "delimiter //\ncreate trigger stuck before delete on ports for each row"
            f" if old.device_owner = '{AGENT_GATEWAY}' then signal sqlstate '45000'; end if//"
        )
        try:
            yield
            self.assertNotEqual([], self.api.find("ports", device_owner=AGENT_GATEWAY))
        finally:
            self.lab.database.sql("drop trigger stuck")

    def test_components_are_where_they_are_needed(self):
        # A stock server cannot say that the network host has no port of the router.
        beside_snat = {"net1"} if self.plugin == "router" else set()
        self.assertEqual({"net1"}, self.hosts_with(self.legacy.edge))
        self.assertEqual({"net1"}, self.hosts_with(self.dvr.edge))
        self.assertEqual({"cmp1", "cmp2"} | beside_snat, self.hosts_with(f"qrouter-{self.dvr.id}"))

    def test_floating_ip_moves_between_hosts_and_components(self):
        dvr, outside = self.dvr, self.lab.outside
        self.wait_status("ACTIVE", self.legacy.floating_ip)
        floating_ip = self.api.floating_ip(self.external, dvr.inner.id)
        address = floating_ip["floating_ip_address"]
        wait_equal(address, lambda: probes.tcp_source(dvr.inner, outside, OUTSIDE_IPV4), "the floating IP")
        self.wait_status("ACTIVE", floating_ip)

        def answering():
            """The ports that answer ARP for the address."""
            replies = outside.run("arping", "-b", "-c1", "-w2", "-I", "ext", address, check=False)
            macs = {line.split("[")[1][:17].lower() for line in replies.splitlines() if "reply" in line}
            ports = self.api.find("ports", network_id=self.external["id"])
            return {
                (port["device_owner"], port["binding:host_id"])
                for port in ports
                if port["mac_address"] in macs
            }

        wait_equal({(AGENT_GATEWAY, "cmp2")}, answering, "ARP")
        unbound = self.api.create("ports", network_id=dvr.networks[0]["id"])
        self.api.update("floatingips", floating_ip["id"], port_id=unbound["id"])
        wait_equal({("network:router_gateway", "net1")}, answering, "ARP")
        wait_working(dvr)

        self.api.update("floatingips", floating_ip["id"], port_id=None)
        self.wait_status("DOWN", floating_ip)
        wait_equal(set(), answering, "ARP")
        self.api.delete("ports", unbound["id"])

    def test_live_migration_takes_the_floating_ip_along_and_the_last_port_the_component(self):
        dvr, source, destination = self.dvr, self.lab.host("cmp1"), self.lab.host("cmp2")
        namespace = f"qrouter-{dvr.id}"
        with floating_ip_streams(dvr):
            dvr.public.prepare_migration(destination)
            wait_for(
                lambda: dvr.address in destination.namespace(namespace).run("nft", "list", "ruleset"), "cmp2"
            )
            dvr.public.finish_migration(destination)
            wait_working(dvr)
        wait_for(lambda: namespace not in source.namespaces(), "cmp1 to drop the component")
        self.assertEqual([], [port for port in source.ovs_ports() if port.startswith("qr-")])

        dvr.public.prepare_migration(source)
        wait_for(lambda: namespace in source.namespaces(), "cmp1 to build the component before the VM comes")
        dvr.public.finish_migration(source)
        wait_working(dvr)

    def test_moving_a_router_moves_only_its_centralized_component(self):
        dvr, name = self.dvr, f"qrouter-{self.dvr.id}"
        self.lab.wait_settled()
        with (
            Changes(self.lab.host("cmp1").namespace(name)) as on_cmp1,
            Changes(self.lab.host("cmp2").namespace(name)) as on_cmp2,
            Pinger(self.lab.outside, dvr.address) as floating,
            Pinger(dvr.inner, dvr.public.ipv4) as east_west,
        ):
            for tenant in (dvr, self.legacy):
                self.api.schedule(tenant.router, "net2")
            for tenant in (dvr, self.legacy):
                wait_equal({"net2"}, lambda edge=tenant.edge: self.hosts_with(edge), "the router to move")
            wait_working(dvr, self.legacy)
            self.assertEqual(([], []), (on_cmp1.seen(), on_cmp2.seen()))
        self.assertEqual(([], []), (floating.gaps(), east_west.gaps()))
        wait_equal(set(), self.lab.host("net1").namespaces, "net1 to be empty")
        for tenant in (dvr, self.legacy):
            self.api.schedule(tenant.router, "net1")
        wait_equal(set(), self.lab.host("net2").namespaces, "the routers to move back")
        wait_working(dvr, self.legacy)

    def test_outage_stops_no_traffic_and_loses_no_change(self):
        lab, dvr, cut_off = self.lab, self.dvr, self.lab.host("cmp2")
        vm = lab.vm("late", dvr.networks[0], "cmp2")
        self.addCleanup(vm.delete)
        vm.wait_active()
        # A call that an OVS agent loses in the outage would stall it for minutes. Its flows stay.
        with lab.without_ovs_agents(), undisturbed(self, self.legacy, dvr, interval=0.05):
            # The broker holds the notification for cmp2, and loses it with its restart.
            cut_off.netns.ip("link set mgmt down")
            try:
                address = self.api.floating_ip(self.external, vm.id)["floating_ip_address"]
                lab.server.stop()
                lab.broker.stop()
            finally:
                cut_off.netns.ip("link set mgmt up")
            for host in map(lab.host, dvr.holders()):
                host.stop_agent("KILL")
                host.start_agent(self.agent)
            lab.broker.start()
            lab.server.start()
            path = (lambda: probes.tcp_source(vm, lab.outside, OUTSIDE_IPV4), address)
            wait_paths({"missed floating IP": path}, "the missed change")
            for host in map(lab.host, self.hosts):
                host.wait_ready()

    def test_removing_everything_leaves_nothing(self):
        self.use_up()
        hosts = [self.lab.host(name) for name in self.hosts]
        self.dvr.inner.delete()
        wait_for(
            lambda: "cmp2" not in self.hosts_with(f"qrouter-{self.dvr.id}"), "cmp2 to drop the component"
        )
        wait_paths({"floating IP": self.dvr.paths()["floating IP in"]}, "the other host to go on")
        self.api.delete_router(self.legacy.router)
        with self.gateway_ports_stuck():
            self.api.delete_router(self.dvr.router)
        wait_equal({}, lambda: base.leftovers(hosts, self.legacy.id, self.dvr.id), "the hosts to be empty")
        wait_equal([], lambda: self.api.find("ports", device_owner=AGENT_GATEWAY), "the fg- ports to go")


class StockServerTest(Routing, Extensions, TenantsInput, base.ScenarioTestCase):
    plugin = "router"


if HAS_PLUGIN:

    class PluginTest(Routing, Extensions, TenantsInput, base.ScenarioTestCase):
        plugin = "l3agent-router"
