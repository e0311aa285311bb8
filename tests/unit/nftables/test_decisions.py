"""From the server's data and the config to the nftables tables."""

import re

import testtools
from msgspec.structs import replace
from oslo_config import cfg

from l3agent import loading
from l3agent.agent.decider import decide
from l3agent.config.settings import host_settings
from l3agent.dataplane.nftables import rules
from l3agent.dataplane.stock.nat_takeover import scope_mark
from l3agent.features import registry
from l3agent.features.qos import QosPolicy, QosRule
from l3agent.model.host import HostSettings
from l3agent.model.router import RouterInfo, parse_router
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.routers.legacy import LegacyRouter
from tests.functional.support import stock
from tests.functional.support.neutron import Neutron

HOST = HostSettings(stock.HOST, "dvr_snat", ("port_forwarding", "fip_qos", "conntrack_helper"))
COMPONENTS = {False: [LegacyRouter], True: [CentralizedDvrComponent, DistributedDvrComponent]}


class DecisionTest(testtools.TestCase):
    def scenario(self, variant="legacy"):
        self.neutron = Neutron()
        self.neutron.modes[stock.HOST] = "dvr_snat"
        self.current = stock.Scenario(self.neutron, variant)
        return self.current

    def namespaces(self, host=HOST, **features):
        router = parse_router(self.neutron.describe(self.current.router, stock.HOST))
        return [
            decide(
                kind(RouterInfo(router, features=features), host),
                host,
                registry.enabled(host, loading.defaults()),
            ).wanted
            for kind in COMPONENTS[router.distributed]
        ]

    def nat(self, host=HOST, **features):
        return self.namespaces(host, **features)[0].nat

    def test_the_stock_agents_scope_marks_are_foreseen(self):
        for variant in stock.VARIANTS:
            theirs = {
                (name, 6 if "6" in program else 4, device, int(mark, 16))
                for name, program, lines in self.scenario(variant).commits()
                for device, mark in re.findall(
                    r"scope \d+ -i (\S+) -j MARK --set-xmark (\w+)/0xffff0000", lines
                )
            }
            ours = {
                (namespace.name, scope.version, device, scope_mark(scope.number))
                for namespace in self.namespaces()
                for scope in namespace.nat.scopes
                for device in scope.devices
            }
            self.assertEqual(theirs, ours, variant)

    def test_by_default_the_well_known_metadata_addresses_are_redirected(self):
        self.scenario()
        host = host_settings(loading.load([], cfg.ConfigOpts()))
        self.assertEqual(
            (
                'iifname "qr-*" ip daddr 169.254.169.254 tcp dport 80 redirect to :9697',
                'iifname "qr-*" ip6 daddr fe80::a9fe:a9fe tcp dport 80 redirect to :9697',
            ),
            rules.render(self.nat(host)).chains["destination_nat"].rules[:2],
        )

    def test_kilobits_become_bytes_and_a_burst_is_what_exceeds_one_second(self):
        self.scenario().floating["plain"].qos_policy_id = "policy"
        for kbps, burst, expected in (
            (800, 0, [(100_000, 0)]),
            (800, 80, [(100_000, 0)]),
            (800, 2400, [(100_000, 200_000)]),
            (800, 2**31 - 1, [(100_000, 2**32 - 1)]),
            (0, 100, []),
            (2**31 - 1, 0, []),
        ):
            policy = QosPolicy("policy", (QosRule("rule", "QosBandwidthLimitRule", "egress", kbps, burst),))
            tables = self.namespaces(qos=(policy,))[0].tables
            limits = [part.objects[0] for table in tables if table.feature == "qos" for part in table.parts]
            self.assertEqual(expected, [(limit.bytes_per_second, limit.extra_burst) for limit in limits])

    def test_objects_are_unknown_only_where_the_router_could_have_some(self):
        scenario = self.scenario()

        def parts(host=HOST):
            wanted = self.namespaces(host)[0]
            unknown = [table.feature for table in wanted.tables if table.provisional]
            return wanted.nat.forwardings, *(
                None if name in unknown else () for name in ("qos", "conntrack_helper")
            )

        self.assertEqual((None, (), None), parts())
        scenario.forwarded["plain"].qos_policy_id = "policy"
        self.assertEqual((None, None, None), parts())
        self.assertEqual(((), (), ()), parts(replace(HOST, extensions=())))
        scenario.router.floating_ips.clear()
        self.assertEqual(((), (), None), parts())
