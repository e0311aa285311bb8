"""Failover of legacy HA and DVR HA routers."""

import functools

from lab import probes
from lab.release import HAS_PLUGIN
from lab.waiting import wait_equal
from tests.fullstack import base
from tests.fullstack.base import together
from tests.fullstack.tenants import (
    EXTERNAL_IPV4,
    EXTERNAL_IPV6,
    NETWORK_HOSTS,
    Tenant,
    fail_over_under_streams,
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
        fail_over_under_streams(*self.tenants)

    def test_restarting_the_agents_disturbs_nothing(self):
        hosts = [self.lab.host(name) for name in NETWORK_HOSTS]
        with undisturbed(self, *self.tenants):
            together(*(functools.partial(self.lab.restart_agent, host, self.agent) for host in hosts))
            together(*(host.wait_ready for host in hosts))

    def test_twenty_floating_ips_at_once_disturb_nothing(self):
        tenant = self.tenants[0]
        fixed = [
            {"ip_address": f"10.1.0.{last}"} for last in range(2, 23) if f"10.1.0.{last}" != tenant.inner.ipv4
        ]
        vm = self.lab.vm("many", tenant.networks[0], "cmp1", fixed_ips=fixed[:20])
        namespace = self.lab.host(tenant.wait_active()).namespace(tenant.edge)
        before = namespace.addresses()

        def add(fixed_ip):
            return self.api.floating_ip(self.external, vm.id, fixed_ip_address=fixed_ip["ip_address"])

        with undisturbed(self, tenant):
            # The API takes a second for each, so the agents are held until they have all 20 notifications.
            with base.paused(*NETWORK_HOSTS):
                floating_ips = [add(each) for each in fixed[:20]]
            addresses = {each["floating_ip_address"] for each in floating_ips}
            wait_equal(before | addresses, namespace.addresses, "the floating IPs to be added")
            wait_equal(
                True, lambda: all(probes.ping(self.lab.outside, each) for each in addresses), "answers"
            )
            # This removes them all in one transaction.
            vm.delete()
            wait_equal(before, namespace.addresses, "the floating IPs to be removed")
