"""The server plugin in the Neutron of each release. The fullstack tests have the newest."""

import json
import subprocess
from pathlib import Path

import fixtures
import testtools

PROJECT = Path(__file__).parents[2]


def assert_api_is_stock_and_ours(test, venv):
    command = [Path(venv, "bin/python"), "-m", "tests.hosts.neutron_api"]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=300)
    test.assertEqual(2, len(done.stdout.splitlines()), done.stderr)
    stock, ours = map(json.loads, done.stdout.splitlines())
    test.assertEqual(sorted([*stock["extensions"], "l3-components"]), ours["extensions"])
    test.assertEqual(stock["statuses"], ours["statuses"])
    test.assertEqual((400, 200), (ours["statuses"]["ports?nmae=x"], ours["statuses"]["ports?status=DOWN"]))


class PluginTest(testtools.TestCase):
    def test_neutron_26(self):
        assert_api_is_stock_and_ours(self, PROJECT / ".tox/neutron-26")

    def test_neutron_28(self):
        assert_api_is_stock_and_ours(self, PROJECT / ".tox/neutron-28")

    def test_an_older_neutron_is_refused_in_one_line(self):
        site = Path(self.useFixture(fixtures.TempDir()).path)
        (site / "neutron-25.1.0.dist-info").mkdir()
        (site / "neutron-25.1.0.dist-info/METADATA").write_text("Name: neutron\nVersion: 25.1.0\n")
        load = (
            "from neutron_lib.utils import runtime\n"
            "runtime.load_class_by_alias_or_classname('neutron.service_plugins', 'l3agent-router')"
        )
        done = subprocess.run(
            [PROJECT / ".tox/neutron-26/bin/python", "-W", "ignore", "-c", load],
            cwd=site,
            capture_output=True,
            text=True,
            timeout=300,
        )
        self.assertEqual(1, done.returncode, done.stderr)
        # Once as the log, which is not set up here, and once as the exit's reason.
        (line,) = set(done.stderr.splitlines())
        self.assertIn("need neutron 26 or later, and this is 25.1.0", line)
