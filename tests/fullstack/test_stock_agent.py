"""l3agent beside, after and before the stock agent, on routers that the stock agent built."""

import contextlib
import functools
import itertools
import shutil

from lab import metadata, probes
from lab.fabric import OUTSIDE_IPV4
from lab.release import HOSTS_OWN_PROGRAMS, RELEASE
from lab.traffic import Poller
from lab.waiting import BUSY_SERVER_DEADLINE, wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.base import together
from tests.fullstack.tenants import (
    EXTERNAL_IPV4,
    UPSTREAM,
    Tenant,
    fail_over_under_streams,
    observe,
    subnet_pool,
    undisturbed,
    wait_paths,
    wait_working,
)
from tests.functional.support import wrappers

# On these, both agents start their daemons through wrappers like Kolla's.
WRAPPED_HOSTS, ENGINE = ("net1", "cmp1"), "/run/engine"

# The stock agent redirects only the well-known address, to which no test may send. This table does the
# same for a documentation address, whichever agent's proxy listens.
METADATA_ADDRESS = "192.0.2.253"
METADATA_REDIRECT = f"""
table ip lab {{
  chain marking {{
    type filter hook prerouting priority -140
    ip daddr {METADATA_ADDRESS} tcp dport 80 meta mark set meta mark | 1
  }}
  chain redirecting {{
    type nat hook prerouting priority -110
    ip daddr {METADATA_ADDRESS} tcp dport 80 redirect to :9697
  }}
}}
"""


class ScopedTenant(Tenant):
    """Has a third network in the external network's address scope, with the VM `routed`, and forwardings."""

    def __init__(self, lab, external, number, kind, private_pool, external_pool):
        self._external_pool = external_pool
        super().__init__(lab, external, number, kind, ipv4_pool=private_pool)

    def extend(self):
        lab, number = self.lab, self.number
        network = self.api.network(f"{self.name}-routed")
        subnet = self.api.subnet(network, f"10.{100 + number}.0.0/24", **self._external_pool)
        self.routed = lab.vm(f"{self.name}-routed", network, "cmp1")
        self.spare = lab.vm(f"{self.name}-spare", self.networks[1], "cmp1")
        self.api.add_interface(self.router, subnet_id=subnet["id"])
        self.forward("tcp", "2000:2003", "2000:2003", self.inner)
        self.forward("udp", "3000:3003", "3000:3003", self.routed)
        lab.outside.ip(
            *(f"route replace 10.{each}.0.0/16 via {self.gateway}" for each in (number, 100 + number))
        )

    def paths(self):
        outside = self.lab.outside
        routed = functools.partial(probes.tcp_source, self.routed, outside, OUTSIDE_IPV4)
        forwarded = self.matrix()[self.name, "outside", "forwarding to routed", "udp"]
        # With DVR the answer takes the fast exit and is never translated back, so only the arrival counts.
        more = {"routed": (routed, self.routed.ipv4), "forwarded": (lambda: forwarded()[0], UPSTREAM)}
        return super().paths() | more

    def matrix(self):
        """Probes from everywhere to everywhere, by (router, source, destination, protocol)."""
        outside = self.lab.outside
        sources = {"outside": outside, "inner": self.inner, "public": self.public, "routed": self.routed}
        targets = {name: (vm, vm.ipv4) for name, vm in sources.items() if vm is not outside}
        targets["outside"] = (outside, OUTSIDE_IPV4)
        targets["floating IP"] = (self.public, self.address)
        for name in ("inner", "routed"):
            targets[f"forwarding to {name}"] = (sources[name], self.forwarding_ip["floating_ip_address"])
        targets["gateway"] = (self.inner, self.gateway)
        found = {}
        for (index, (name, source)), (goal, (target, address)) in itertools.product(
            enumerate(sources.items()), targets.items()
        ):
            if name != goal:
                # The other protocol goes to a port that is not forwarded.
                tcp = 2000 + index if goal == "forwarding to inner" else 0
                udp = 3000 + index if goal == "forwarding to routed" else 0
                for protocol, probe in (
                    ("tcp", functools.partial(probes.tcp_source, source, target, address, tcp)),
                    ("udp", functools.partial(probes.udp_exchange, source, target, address, udp)),
                    ("icmp", functools.partial(probes.ping, source, address, 2)),
                ):
                    found[self.name, name, goal, protocol] = probe
        return found


class StockAgentTest(base.ScenarioTestCase):
    """Each test first switches the hosts to the agents that it needs."""

    agent = "stock"

    @classmethod
    def tearDownClass(cls):
        for host in base.shared_lab().hosts:
            shutil.rmtree(host.path(HOSTS_OWN_PROGRAMS), ignore_errors=True)
        super().tearDownClass()

    @classmethod
    def build(cls, lab):
        for name in WRAPPED_HOSTS:
            wrappers.install(HOSTS_OWN_PROGRAMS, ENGINE, lab.host(name).path)
        external_pool = subnet_pool(lab.api, 4, EXTERNAL_IPV4, "10.96.0.0/12")
        private_pool = subnet_pool(lab.api, 4, "10.0.0.0/12")
        cls.external = lab.api.external_network()
        lab.api.subnet(cls.external, EXTERNAL_IPV4, **external_pool)
        cls.tenants = [
            ScopedTenant(lab, cls.external, number, kind, private_pool, external_pool)
            for number, kind in enumerate(("legacy", "dvr", "dvr-ha"), 1)
        ]
        cls.record_stock_behaviour()

    @classmethod
    def record_stock_behaviour(cls):
        cls.ha = cls.tenants[-1]
        cls.ha.wait_standby_ready()
        cls.ha.wait_active()
        wait_working(*cls.tenants)
        cls.matrix = {name: probe for tenant in cls.tenants for name, probe in tenant.matrix().items()}
        lab = cls.ha.lab
        hosts = [lab.host(name) for name in cls.hosts]

        def record():
            """Traffic flows long before the stock agent is done: address scopes, for one, come last."""
            before = [host.stock_progress() for host in hosts]
            together(*(host.wait_ready for host in hosts))
            lab.wait_settled()
            first, second = observe(cls.matrix), observe(cls.matrix)
            return first == second and before == [host.stock_progress() for host in hosts] and second

        cls.by_stock = wait_for(record, "two equal rounds while no agent works", BUSY_SERVER_DEADLINE)

    def switch(self, agent, *names):
        hosts = base.use_hosts(*names or self.hosts, agent=agent)
        together(*(host.wait_ready for host in hosts))
        for host in hosts if agent == "l3agent" else ():
            self.assertEqual([], base.rules_taken_for_foreign(host))

    def assert_same_as_stock(self):
        paths = {name: (probe, self.by_stock[name]) for name, probe in self.matrix.items()}
        wait_paths(paths, "the probes to fare as through the stock agent's routers")

    def assert_floating_ips_can_change(self, floating_ips):
        """Give each `spare` VM a new floating IP. A rule that was left behind would win."""
        paths = {}
        for tenant in self.tenants:
            if old := floating_ips.get(tenant):
                self.api.delete("floatingips", old["id"])
            new = floating_ips[tenant] = self.api.floating_ip(self.external, tenant.spare.id)
            probe = functools.partial(probes.tcp_source, tenant.spare, self.lab.outside, OUTSIDE_IPV4)
            paths[tenant.name] = (probe, new["floating_ip_address"])
        wait_paths(paths, "the new floating IPs")

    @contextlib.contextmanager
    def metadata_uninterrupted(self):
        with contextlib.ExitStack() as stack:
            for host in map(self.lab.host, self.hosts):
                stack.enter_context(metadata.Backend(host))
                for name in host.namespaces() & {f"qrouter-{tenant.id}" for tenant in self.tenants}:
                    host.namespace(name).run("nft", "--file", "-", stdin=METADATA_REDIRECT)
            paths = {
                tenant.name: (
                    functools.partial(metadata.request, tenant.inner, METADATA_ADDRESS, timeout=20),
                    {"X-Forwarded-For": [tenant.inner.ipv4], "X-Neutron-Router-ID": [tenant.id]},
                )
                for tenant in self.tenants
            }
            wait_paths(paths, "metadata")
            pollers = {name: stack.enter_context(Poller(probe)) for name, (probe, _) in paths.items()}
            yield
        wrong = [
            (name, got) for name, poller in pollers.items() for got in poller.results if got != paths[name][1]
        ]
        self.assertEqual([], wrong)

    def test_matrix_has_drops_and_translations(self):
        for tenant in self.tenants:
            fares = {name[1:]: result for name, result in self.by_stock.items() if name[0] == tenant.name}
            self.assertEqual((None, False), fares["inner", "routed", "udp"])
            self.assertEqual((None, False), fares["outside", "inner", "udp"])
            self.assertEqual((UPSTREAM, True), fares["outside", "routed", "udp"])
            self.assertEqual((tenant.gateway, True), fares["inner", "outside", "udp"])

    def test_switch_to_l3agent_and_back_loses_nothing(self):
        self.switch("stock")
        floating_ips = {}
        self.assert_floating_ips_can_change(floating_ips)
        with undisturbed(self, *self.tenants):
            with self.metadata_uninterrupted():
                self.switch("l3agent")
                self.assert_floating_ips_can_change(floating_ips)
            net1, cmp1 = (wrappers.containers(self.lab.host(name).path(ENGINE)) for name in WRAPPED_HOSTS)
            self.assertEqual((True, True), ("keepalived" in net1, "haproxy" in cmp1))
            self.switch("stock")
            self.assert_floating_ips_can_change(floating_ips)
        with self.metadata_uninterrupted():
            for host in map(self.lab.host, self.hosts):
                for name in host.namespaces():
                    self.assertNotIn("l3agent", host.namespace(name).run("nft", "list", "tables"))
        for floating_ip in floating_ips.values():
            self.api.delete("floatingips", floating_ip["id"])
        wait_working(*self.tenants)

    def test_vrrp_group_with_a_stock_member_fails_over_both_ways(self):
        self.switch("stock", "net1")
        self.switch("l3agent", "net2")
        for _ in range(2):
            self.ha.wait_standby_ready()
            if RELEASE == "24":
                # Its agent has no conntrackd, so connections end with a failover.
                successor = self.ha.fail_over()
                wait_working(self.ha)
                self.ha.wait_active(successor)
            else:
                fail_over_under_streams(self.ha)

    def test_what_l3agent_adopts_or_builds_treats_packets_as_stock_does(self):
        self.switch("l3agent")
        self.assert_same_as_stock()

        for tenant in self.tenants:
            self.api.update("routers", tenant.id, admin_state_up=False)
        hosts, ids = [self.lab.host(name) for name in self.hosts], [tenant.id for tenant in self.tenants]
        wait_equal({}, lambda: base.leftovers(hosts, *ids), "all that the stock agent made to be gone")
        for tenant in self.tenants:
            self.api.update("routers", tenant.id, admin_state_up=True)
        wait_working(*self.tenants)
        self.assert_same_as_stock()
