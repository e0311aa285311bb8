"""The benchmark keeps working. What it measures at this size means nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import fixtures
import testtools

ROOT = Path(__file__).resolve().parents[2]


class BenchmarkTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = Path(self.useFixture(fixtures.TempDir()).path)
        self.results = self.directory / "results.json"

    def benchmark(self, *arguments):
        """It starts a broker and hosts of its own."""
        command = [ROOT / "tools/benchmark/run", "--dir", self.directory / "logs", "--results", self.results]
        done = subprocess.run(
            [*command, *arguments],
            env=os.environ | {"LAB_VENV": sys.prefix},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.assertEqual(0, done.returncode, done.stdout)
        return done.stdout

    def test_a_tiny_run_merges_and_publishes(self):
        page = self.directory / "performance.md"
        page.write_text((ROOT / "docs/reference/performance.md").read_text())
        ours = (
            "distributed",
            "floating-ips",
            "subnet-ports",
            "greedy-tenant",
            "failover-fast",
            "ha-hosts",
            "move-frr",
            "host-loss-bird",
            "firewall",
            "vpn",
            "on-call",
            "scale-legacy",
        )
        self.benchmark("--size", "tiny", *ours, "--agent", "l3agent")
        printed = self.benchmark("--size", "tiny", "legacy-veth", "--publish", self.directory)

        rows = json.loads(self.results.read_text())["rows"]
        self.assertEqual({"l3agent", "stock", "floor"}, set(rows["cold_ms.legacy.veth"]))
        for name in ("restart_writes.distributed", "scale.legacy.large.restart_writes"):
            self.assertEqual([0], rows[name]["l3agent"]["samples"])
        self.assertIn("| HA failover gap, `ha_vrrp_fast_advert_int", printed)
        self.assertIn("| A floating IP moves to another rack", printed)
        self.assertIn(printed[printed.index("Measured on") :].strip(), page.read_text())
        self.assertIn(
            "Build per router, legacy, veth",
            ElementTree.parse(page.with_suffix(".svg")).getroot().itertext(),
        )

    def test_stock_ovn_and_l3agent_each_lose_a_host(self):
        printed = self.benchmark("--size", "tiny", "rivals")

        rows = json.loads(self.results.read_text())["rows"]
        for contender in ("stock", "ovn", "l3agent"):
            for label, routers in (("one", 1), ("many", 2)):
                lost = rows[f"rivals.{label}.loss_pings"][contender]
                self.assertEqual(routers, lost["size"])
                self.assertGreater(lost["samples"][0], 0, "the cut cost nothing, so it missed the traffic")
            for name in ("floating_ip_ms", "router_ms", "one.memory_mb.switch", "one.memory_mb.router"):
                self.assertGreater(rows[f"rivals.{name}"][contender]["samples"][0], 0)
        self.assertEqual({"stock", "l3agent"}, set(rows["rivals.one.memory_mb.ovs_agent"]))
        self.assertIn("| Beside OVN | Routers | Stock | OVN | l3agent |", printed)

    def test_the_published_tables_are_those_of_the_published_results(self):
        self.results = ROOT / "docs/reference/performance.json"
        tables = self.benchmark("--report")
        self.assertIn("| Restart per router, legacy |", tables)
        self.assertIn(tables.strip(), (ROOT / "docs/reference/performance.md").read_text())
