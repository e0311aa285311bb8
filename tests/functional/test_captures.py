"""From a real server's replies, we build what the stock agent built."""

import json
from pathlib import Path

from l3agent.agent import offline
from l3agent.config.settings import host_settings
from l3agent.features import registry
from l3agent.rpc.saved import SavedReplies
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.kernel import Events, layout, read_layout, without_free_numbers
from tests.functional.support.switch import Switch

CAPTURES = Path(__file__).parents[1] / "captures"
MODES = {"net1": "dvr_snat", "net2": "dvr_snat", "cmp1": "dvr", "cmp2": "dvr", "cmp3": "dvr_no_external"}


class CaptureTest(CloudTestCase):
    maxDiff = None

    def apply(self, host, directory):
        host.restart()
        replies = SavedReplies(directory, registry.snapshot_parts())
        report = host.call(
            offline.converge,
            replies,
            replies.routers,
            host_settings(host.conf),
            host.conf,
            host.engine,
            prune=True,
            dry_run=False,
        )
        self.assertFalse(report.failed, report)
        return report

    def check(self, host, switch, directory):
        self.apply(host, directory)
        stock = json.loads((directory / "kernel.json").read_text())
        self.assertEqual(set(stock["namespaces"]), host.namespaces())
        for name, built in stock["namespaces"].items():
            expected = layout(built["addr"], built["route4"], built["rule4"], built["neigh_permanent"])
            if host.mode == "dvr_no_external":
                # The stock agent leaves a rule there for a floating IP that it does not serve.
                expected["rules"] = {rule for rule in expected["rules"] if rule[2] != "16"}
            ours = read_layout(host.namespace(name), versions=[4])
            # The stock agent has no way out for a DVR namespace's own ICMP errors.
            ours["rules"] = {rule for rule in ours["rules"] if rule[1] != "lo"}
            if name.startswith("fip-"):
                ours["routes"] = {route for route in ours["routes"] if route[0] != "16"}
            self.assertEqual(without_free_numbers(expected), without_free_numbers(ours), (directory, name))
        interfaces = {row["name"]: (row["type"], row["external_ids"]) for row in stock["ovs_interface"]}
        self.assertEqual(interfaces, switch.rows("Interface", "type", "external_ids"))

        records = switch.vsctl("get Open_vSwitch . next_cfg")
        with Events(*map(host.namespace, host.namespaces())) as events:
            self.assertFalse(self.apply(host, directory).differs)
        self.assertEqual([], events.seen)
        self.assertEqual(records, switch.vsctl("get Open_vSwitch . next_cfg"))

    def check_host(self, name):
        host = self.cloud.host(name, MODES[name])
        switch = self.useFixture(Switch(host))
        directories = sorted(CAPTURES.glob(f"*/{name}"))
        self.assertTrue(directories)
        for directory in directories:
            self.check(host, switch, directory)

    def test_network_host(self):
        self.check_host("net1")

    def test_compute_host(self):
        self.check_host("cmp1")

    def test_compute_host_without_a_floating_ip_and_as_a_migration_target(self):
        self.check_host("cmp2")

    def test_compute_host_without_external_access(self):
        self.check_host("cmp3")
