"""The gate's one lab: from the stock agent to l3agent and the plugin, through trouble, back, and to BGP."""

import contextlib
import functools
import sys
import time

from lab import probes, services
from lab.fabric import OUTSIDE_IPV4
from lab.racks import WORLD
from lab.traffic import Pinger, Poller
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base, maintenance, racks
from tests.fullstack.base import together
from tests.fullstack.services import CONNECTIONS, GROUPS, ServicesTestCase
from tests.fullstack.tenants import (
    EXTERNAL_IPV4,
    KINDS,
    UPSTREAM,
    Tenant,
    fail_over_under_streams,
    observe,
    undisturbed,
    wait_paths,
    wait_working,
)
from tests.fullstack.verdicts import BROKEN, WORKS, Answer

ANY_PORT = "1:65535"


def agent_gateway_hosts(lab):
    ports = lab.api.find("ports", device_owner="network:floatingip_agent_gateway")
    return {port["binding:host_id"] for port in ports}


class LifecycleTest(ServicesTestCase):
    """Each kind of router has a firewall group that allows TCP and pings, and so drops UDP."""

    agent = "stock"
    extensions = "port_forwarding,fip_qos,gateway_ip_qos,fwaas_v2,vpnaas"

    @classmethod
    def build(cls, lab):
        cls.external = lab.api.external_network(EXTERNAL_IPV4)
        cls.tenants = []
        for number, kind in enumerate(KINDS, 1):
            cls.tenants.append(Tenant(lab, cls.external, number, kind))
            if kind == "dvr":
                # A stock agent that builds two DVR routers at once gets an `fg-` port for each, and fails.
                wait_equal({"net1", "cmp1", "cmp2"}, lambda: agent_gateway_hosts(lab), "the fg- ports")
        cls.legacy, cls.ha, cls.dvr, cls.dvr_ha = cls.tenants

    @classmethod
    def tearDownClass(cls):
        """It leaves the cloud as it is. No class follows in the gate, and any other empties the lab first."""

    def test_takeover_changes_plugin_failover_and_hand_back(self):
        self.use_up()
        for step in (
            self.stock_builds,
            self.take_over,
            self.check_from_the_controller,
            self.change,
            self.outage_that_ends_with_the_plugin,
            self.router_that_no_host_needs,
            self.fail_over,
            self.hand_back,
            self.move_to_the_fabric,
        ):
            began = time.monotonic()
            step()
            print(f"{step.__name__}: {time.monotonic() - began:.0f} s", file=sys.stderr)

    def wait_ready(self):
        together(*(self.lab.host(name).wait_ready for name in self.hosts))

    def switch(self, agent):
        """`snat-` can filter east-west traffic only once every compute host sends it there."""
        rounds = [("cmp1", "cmp2"), ("net1", "net2")] if agent == "l3agent" else [self.hosts]
        for names in rounds:
            hosts = base.use_hosts(*names, agent=agent, configure=self.agent_config)
            together(*(host.wait_ready for host in hosts))

    def udp_probe(self, tenant, timeout):
        return functools.partial(
            probes.udp_exchange, self.lab.outside, tenant.public, tenant.address, timeout=timeout
        )

    def wait_udp(self, *tenants, passes):
        expected = (UPSTREAM, True) if passes else (None, False)
        wait_paths(
            {each.name: (self.udp_probe(each, 1), expected) for each in tenants}, "the firewalls' verdicts"
        )

    @contextlib.contextmanager
    def never_open(self, *tenants):
        with contextlib.ExitStack() as stack:
            pollers = {
                each.name: stack.enter_context(Poller(self.udp_probe(each, 0.1), 0)) for each in tenants
            }
            yield
        for name, poller in pollers.items():
            self.assertEqual({(None, False)}, set(poller.results), name)

    def stock_builds(self):
        self.groups = {
            each: self.firewall_group(each, ANY_PORT, ANY_PORT, ping=True)[0] for each in self.tenants
        }
        self.connections = self.tunnel(self.legacy, self.dvr)
        for each in (self.ha, self.dvr_ha):
            each.wait_standby_ready()
            each.wait_active()
        wait_working(*self.tenants)
        self.wait_ready()
        # The stock agent filters no DVR router.
        self.wait_udp(self.legacy, self.ha, passes=False)
        for each in (self.legacy, self.dvr):
            services.admit_userspace_esp(self.lab.host("net1").namespace(each.edge))

    def take_over(self):
        legacy, dvr = self.legacy, self.dvr
        ends = self.wait_loaded({legacy: self.connections[0]["id"], dvr: self.connections[1]["id"]})
        charons = self.charons()
        self.lab.host("net1").stop_agent()
        self.leave_one_sa(ends)
        self.wait_tunnelled(legacy.inner, dvr.inner)
        with (
            self.never_open(legacy, self.ha),
            undisturbed(self, *self.tenants, interval=0.05),
            Pinger(legacy.inner, dvr.inner.ipv4, 0.05) as tunnelled,
        ):
            self.switch("l3agent")
        self.assertEqual(([], charons), (tunnelled.gaps(), self.charons()))
        for name in self.hosts:
            self.assertEqual([], base.rules_taken_for_foreign(self.lab.host(name)))
        self.wait_udp(*self.tenants, passes=False)
        for each in self.tenants:
            self.assertIsNone(probes.udp_exchange(each.inner, each.public, each.public.ipv4, timeout=0.3)[0])
        self.wait_status("ACTIVE", GROUPS, *self.groups.values())
        self.wait_status("ACTIVE", CONNECTIONS, *self.connections)

    def check_from_the_controller(self):
        expected = {
            (self.dvr_ha.inner.ipv4,): (WORKS, None),
            (self.dvr.inner.ipv4, "--peer", self.legacy.inner.ipv4): (WORKS, None),
            (self.ha.address, "--udp", "53"): (BROKEN, "firewall"),
        }

        def verdict(words):
            answer = Answer.of(self.lab.control, maintenance.command("check", *words, "--cloud"))
            return answer.verdict, answer.cause.get("check")

        asking = {words: functools.partial(verdict, words) for words in expected}
        wait_equal(expected, lambda: observe(asking), "the verdicts")

    def change(self):
        outside, paths = self.lab.outside, {}
        for each in (self.legacy, self.dvr_ha):
            each.forward("tcp", "2222", "22")
            address = each.forwarding_ip["floating_ip_address"]
            paths[each.name] = (
                functools.partial(probes.tcp_source, outside, each.inner, address, 2222, 22),
                UPSTREAM,
            )
        for each in (self.ha, self.dvr):
            self.api.update(GROUPS, self.groups[each]["id"], ports=[])
        # With two initiators there would be a second SA, whose coming or going can cost a packet.
        self.ha_connections = self.tunnel(self.ha, self.dvr_ha, first="response-only")
        wait_paths(paths, "the forwardings")
        self.wait_udp(self.ha, self.dvr, passes=True)
        self.wait_status("INACTIVE", GROUPS, self.groups[self.ha], self.groups[self.dvr])
        self.wait_tunnelled(self.ha.inner, self.dvr_ha.inner)

    def outage_that_ends_with_the_plugin(self):
        lab, dvr, cut_off = self.lab, self.dvr, self.lab.host("cmp2")
        vm = lab.vm("late", dvr.networks[0], "cmp2")
        vm.wait_active()
        with self.never_open(self.legacy, self.dvr_ha), undisturbed(self, *self.tenants, interval=0.05):
            # A call that an OVS agent loses in the outage would stall it for minutes. Its flows stay.
            for host in lab.hosts:
                host.ovs_agent.kill()
            # The broker holds the notification for cmp2, and loses it with its restart.
            cut_off.netns.ip("link set mgmt down")
            address = self.api.floating_ip(self.external, vm.id)["floating_ip_address"]
            lab.server.stop()
            lab.broker.stop()
            cut_off.netns.ip("link set mgmt up")
            lab.host("net1").stop_agent("KILL")
            lab.host("net1").start_agent("l3agent")
            self.plugin = "l3agent-router"
            lab.server.use(self.plugin, self.server_config)
            wait_equal(address, lambda: probes.tcp_source(vm, lab.outside, OUTSIDE_IPV4), "the missed change")
            self.wait_ready()
            local = {f"qrouter-{each.id}" for each in (dvr, self.dvr_ha)}
            wait_for(
                lambda: all(local.isdisjoint(lab.host(name).namespaces()) for name in ("net1", "net2")),
                "the SNAT hosts to drop the distributed components",
            )
        for host in lab.hosts:
            host.start_ovs_agent()

    def router_that_no_host_needs(self):
        network = self.api.network("unused", "10.9.0.0/24")
        router = self.api.router("unused", None, [network], distributed=True)
        (port,) = self.api.find("ports", device_id=router["id"])
        self.wait_status("ACTIVE", "ports", port)
        group = self.groups[self.dvr]
        for ports, status in (([port["id"]], "ACTIVE"), ([], "INACTIVE")):
            self.api.update(GROUPS, group["id"], ports=ports)
            self.assertEqual(status, self.api.show(GROUPS, group["id"])["status"])
        self.api.delete(GROUPS, group["id"])
        self.assertEqual(
            [], [name for host in self.lab.hosts for name in host.namespaces() if router["id"] in name]
        )
        self.api.delete_router(router)

    def fail_over(self):
        self.lab.wait_settled()
        with self.never_open(self.dvr_ha):
            fail_over_under_streams(self.dvr_ha)
        self.wait_tunnelled(self.dvr_ha.inner, self.ha.inner)
        self.wait_status("ACTIVE", CONNECTIONS, *self.ha_connections)
        fail_over_under_streams(self.ha)

    def hand_back(self):
        """The stock agent ends a firewalled router's connections, so losses are counted on the others."""
        charons = self.charons()
        with self.never_open(self.legacy), undisturbed(self, self.ha, self.dvr, interval=0.05):
            self.switch("stock")
        wait_working(*self.tenants)
        self.wait_tunnelled(self.legacy.inner, self.dvr.inner)
        self.assertNotEqual(set(), set(charons) & set(self.charons()))
        for host in self.lab.hosts:
            for name in host.namespaces():
                self.assertNotIn("l3agent", host.namespace(name).run("nft", "list", "tables"))

    def move_to_the_fabric(self):
        """The hosts become routed hosts in two racks, and l3agent takes over to announce what they hold."""
        fabric = racks.new_racks(self.lab, "routed")
        self.addCleanup(fabric.dismantle)
        fabric.build()
        racks.announce(self.external, self.agent_config)
        fabric.wait_converged()
        paths = {
            (each.name, name): path for each in self.tenants for name, path in racks.nat_paths(each).items()
        }
        for each in (self.legacy, self.dvr_ha):
            address = each.forwarding_ip["floating_ip_address"]
            paths[each.name, "forwarded"] = racks.tcp(WORLD, each.inner, address, OUTSIDE_IPV4, 2222, 22)
        wait_paths(paths, "traffic to cross the fabric")
        with contextlib.ExitStack() as stack:
            streams = racks.floating_streams(stack, self.dvr)
            racks.migrate(fabric, self.dvr, self.lab.host("cmp2"))
            together(*(stream.check for stream in streams))
