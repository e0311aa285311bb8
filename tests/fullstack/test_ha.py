"""Failover of legacy HA and DVR HA routers."""

import contextlib
import functools
import json
import sys

from lab import probes
from lab.events import Changes
from lab.fabric import OUTSIDE_IPV4, SWITCHES
from lab.release import HAS_PLUGIN
from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.base import together
from tests.fullstack.tenants import (
    EXTERNAL_IPV4,
    EXTERNAL_IPV6,
    NETWORK_HOSTS,
    Tenant,
    fail_over_under_streams,
    floating_ip_streams,
    undisturbed,
    wait_working,
)


class HaTest(base.ScenarioTestCase):
    """With the plugin, if the release has it. Failover with a stock server is in test_stock_agent."""

    plugin = "l3agent-router" if HAS_PLUGIN else "router"

    @classmethod
    def build(cls, lab):
        cls.external = lab.api.external_network(EXTERNAL_IPV4, EXTERNAL_IPV6)
        cls.tenants = [
            Tenant(lab, cls.external, 1, "ha", ipv6=1),
            Tenant(lab, cls.external, 2, "dvr-ha", ipv6=1),
        ]

    def setUp(self):
        super().setUp()
        for tenant in self.tenants:
            tenant.wait_standby_ready()
            tenant.wait_active()
        wait_working(*self.tenants)

    def test_a_standby_that_was_never_active_takes_over_with_the_control_plane_down(self):
        hosts = [self.lab.host(name) for name in NETWORK_HOSTS]
        for host in hosts if HAS_PLUGIN else ():
            self.assertNotIn(f"qrouter-{self.tenants[1].id}", host.namespaces())
        together(*(host.stop_agent for host in hosts), self.lab.server.stop)
        successors = together(*(tenant.fail_over for tenant in self.tenants))
        wait_working(*self.tenants)

        self.lab.server.start()
        base.use_hosts(*NETWORK_HOSTS)
        for tenant, successor in zip(self.tenants, successors, strict=True):
            tenant.wait_active(successor)

    def test_cut_ha_link_moves_the_router_and_its_connections(self):
        with self.gaps(*self.tenants) as gaps:
            fail_over_under_streams(*self.tenants)
        # A stock server leaves a second gap, when it binds the ports anew.
        for name, losses in gaps.items() if HAS_PLUGIN else ():
            self.assertEqual(1, len(losses), f"{name}: {losses}")

    def test_streams_through_a_floating_ip_outlast_a_failover_with_no_conntrackd(self):
        def configure(name):
            config = base.agent_config(name)
            return config | {"DEFAULT": config["DEFAULT"] | {"ha_conntrackd_enabled": False}}

        tenant = self.tenants[0]
        self.addCleanup(base.use_hosts, *NETWORK_HOSTS)
        together(*(host.wait_ready for host in base.use_hosts(*NETWORK_HOSTS, configure=configure)))
        self.assertEqual(
            [""] * 2, [host.run("pgrep", "conntrackd", check=False) for host in tenant.members()]
        )
        with floating_ip_streams(tenant):
            tenant.wait_active(tenant.fail_over())

    @contextlib.contextmanager
    def gaps(self, *tenants):
        """By tenant: how many pings each gap in SNAT has cost, until the ports are bound anew and rest."""
        gaps = {}
        with contextlib.ExitStack() as stack:
            pingers = {
                each.name: stack.enter_context(Pinger(each.inner, OUTSIDE_IPV4, 0.02)) for each in tenants
            }
            yield gaps
            for tenant in tenants:
                wait_equal({tenant.wait_active()}, tenant.bound_hosts, "the ports to be bound")
            self.lab.wait_settled()
        gaps |= {name: pinger.losses() for name, pinger in pingers.items()}
        print(f"{self.id()}: gaps {gaps}", file=sys.stderr)

    def test_a_drain_and_a_rebalance_cost_one_short_gap_each(self):
        tenant = self.tenants[1]
        host = self.lab.host(tenant.wait_active())
        (peer,) = (self.lab.host(name) for name in NETWORK_HOSTS if name != host.name)
        self.addCleanup(host.l3agent, "drain", "--undo")
        with Stream(tenant.inner, self.lab.outside, OUTSIDE_IPV4) as stream:
            with self.gaps(tenant) as drained:
                host.l3agent("drain")
                enough = stream.exchanges + 300
                self.assertEqual([[peer.name]] * 2, [each.holders() for each in self.tenants])
                host.l3agent("drain", "--undo")
                wait_for(lambda: stream.check() or stream.exchanges > enough, "more traffic")
            with self.gaps(tenant) as rebalanced:
                peer.l3agent("rebalance", tenant.name, "--to", host.name, "--apply")
                self.assertEqual([host.name], tenant.holders())
            stream.check()
        # To wait for VRRP's timeout would cost 300 pings.
        for (losses,) in (drained.values(), rebalanced.values()):
            self.assertTrue(len(losses) <= 1 and sum(losses) < 50, losses)
        evened = json.loads(self.lab.host("cmp1").l3agent("rebalance", "--json"))
        self.assertEqual(([1, 1], []), ([each["before"] for each in evened["hosts"]], evened["moves"]))

    def wait_until_fit(self, name):
        def verdicts():
            rows = json.loads(self.lab.host(name).l3agent("status", "--json", check=False))["components"]
            return {(row["fitness"], row["fitness_reason"]) for row in rows if row["ha_state"] == "standby"}

        wait_equal({("fit", None)}, verdicts, f"the standbys on {name} to be fit")

    def set_cables(self, name, state):
        """With state 0 the switches drop all that crosses a host's cables, and no carrier changes."""
        lines = "".join(
            f"link set dev {name}-{network} state {state}\n" for network in ("mgmt", "und", "ext")
        )
        SWITCHES.run("bridge", "-batch", "-", stdin=lines)

    def test_a_lost_host_is_replaced_before_vrrp_times_out_and_returns_unnoticed(self):
        for tenant in self.tenants:
            lost = tenant.wait_active()
            (successor,) = set(NETWORK_HOSTS) - {lost}
            self.wait_until_fit(successor)
            self.addCleanup(self.set_cables, lost, 3)
            with Stream(tenant.inner, self.lab.outside, OUTSIDE_IPV4) as stream:
                stream.check()
                with Pinger(tenant.inner, OUTSIDE_IPV4) as pinger:
                    self.set_cables(lost, 0)
                    wait_for(lambda one=tenant: len(one.holders()) == 2, "the promotion")
                    wait_working(*self.tenants)
                    wait_equal({successor}, tenant.bound_hosts, "the ports to be bound")
                # VRRP's timeout would cost 480 pings or more.
                self.assertLess(pinger.losses()[0], 350, pinger.gaps())
                with self.gaps(tenant) as returned:
                    self.set_cables(lost, 3)
                    tenant.wait_active(successor)
                stream.check()
            print(f"{self.id()}: {tenant.name} lost {pinger.gaps()}", file=sys.stderr)
            self.assertEqual([], returned[tenant.name] if HAS_PLUGIN else [])

    def test_a_peer_without_an_agent_is_found_through_switches_that_snoop(self):
        tenant, hosts = self.tenants[0], [self.lab.host(name) for name in NETWORK_HOSTS]
        active, standby = sorted(hosts, key=lambda host: host.name != tenant.wait_active())
        self.addCleanup(base.use_hosts, *NETWORK_HOSTS)
        standby.stop_agent()
        for host in hosts:
            self.addCleanup(host.vsctl, "set Bridge br-int mcast_snooping_enable=false")
            host.vsctl("set Bridge br-int mcast_snooping_enable=true")
        (row,) = json.loads(active.l3agent("drain", tenant.name, "--dry-run", "--json", check=False))[
            "routers"
        ]
        self.assertEqual("would try", row["result"], row)

    def test_restarting_the_ovs_agents_causes_no_failover(self):
        before = [tenant.holders() for tenant in self.tenants]
        self.wait_until_fit(next(name for name in NETWORK_HOSTS if [name] != before[0]))
        with contextlib.ExitStack() as stack:
            changes = {
                tenant: [
                    stack.enter_context(Changes(host.namespace(tenant.edge))) for host in tenant.members()
                ]
                for tenant in self.tenants
            }
            for host in map(self.lab.host, NETWORK_HOSTS):
                host.ovs_agent.kill()
                host.resume_ovs_agent()
                self.lab.wait_settled()
            wait_working(*self.tenants)
            for tenant, members in changes.items():
                self.assertEqual(
                    [], [one for one in members if ("RTM_DELADDR", tenant.gateway) in one.seen()]
                )
        self.assertEqual(before, [tenant.holders() for tenant in self.tenants])

    def test_restarting_the_agents_disturbs_nothing(self):
        hosts = [self.lab.host(name) for name in NETWORK_HOSTS]
        with undisturbed(self, *self.tenants):
            together(*(functools.partial(self.lab.restart_agent, host, self.agent) for host in hosts))
            together(*(host.wait_ready for host in hosts))

    def test_twenty_floating_ips_at_once_disturb_nothing(self):
        tenant = self.tenants[0]
        network = tenant.networks[0]
        vm = self.lab.vm("many", network, "cmp1", fixed_ips=[{"subnet_id": network["subnets"][0]}] * 20)
        fixed = [each for each in self.api.show("ports", vm.id)["fixed_ips"] if "." in each["ip_address"]]
        self.assertEqual(20, len(fixed))
        namespace = self.lab.host(tenant.wait_active()).namespace(tenant.edge)
        before = namespace.addresses()

        def add(fixed_ip):
            return self.api.floating_ip(self.external, vm.id, fixed_ip_address=fixed_ip["ip_address"])

        with undisturbed(self, tenant):
            # The API takes a second for each, so the agents are held until they have all 20 notifications.
            with base.paused(*NETWORK_HOSTS):
                floating_ips = [add(each) for each in fixed]
            addresses = {each["floating_ip_address"] for each in floating_ips}
            wait_equal(before | addresses, namespace.addresses, "the floating IPs to be added")
            wait_equal(
                True, lambda: all(probes.ping(self.lab.outside, each) for each in addresses), "answers"
            )
            # This removes them all in one transaction.
            vm.delete()
            wait_equal(before, namespace.addresses, "the floating IPs to be removed")
