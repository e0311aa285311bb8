"""`apply`, `plan`, `run` and `demo`, as an operator meets them."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import fixtures
import testtools

from lab.waiting import wait_for
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.commands import command, l3agent
from tests.functional.support.kernel import Events, differences, host_state

PROJECT = Path(__file__).parents[2]
CAPTURES = PROJECT / "tests/captures"


class CommandTestCase(CloudTestCase):
    def setUp(self):
        super().setUp()
        # Nothing listens there.
        self.host = self.cloud.host(DEFAULT={"transport_url": "rabbit://user:secret@127.0.0.1:9/"})
        self.host.stop()

    def saved(self, scenario, *names):
        directory = Path(self.useFixture(fixtures.TempDir()).path)
        for name in names:
            shutil.copy(CAPTURES / scenario / "net1" / f"{name}.json", directory)
        return directory

    def assert_status(self, status, done):
        self.assertEqual(status, done.returncode, done.stdout + done.stderr)
        return done

    def assert_one_line(self, words, done):
        self.assert_status(2, done)
        self.assertEqual(1, len(done.stderr.splitlines()), done.stderr)
        self.assertIn(words, done.stderr)


class SavedRepliesTest(CommandTestCase):
    def test_plan_apply_and_prune(self):
        host, dvr, legacy = self.host, CAPTURES / "dvr/net1", CAPTURES / "legacy/net1"
        planned = json.loads(self.assert_status(1, l3agent(host, "plan", "--json", dvr)).stdout)
        self.assertEqual(set(), host.namespaces())
        self.assertFalse(host.state_path.exists())
        self.assert_status(0, l3agent(host, "apply", dvr))
        built = host.namespaces()
        self.assertEqual(built, {c["what"] for c in planned["changes"] if c["kind"] == "namespace"})

        # What a missing file would say is unknown, so it stays.
        with Events(*map(host.namespace, built)) as events:
            self.assert_status(0, l3agent(host, "plan", dvr))
            self.assertIn("left as it is", l3agent(host, "apply", self.bare("dvr")).stdout)
            self.assert_status(0, l3agent(host, "apply", legacy))
        self.assertEqual([], events.seen)
        self.assertEqual(len(built) + 1, len(host.namespaces()))

        planned = json.loads(self.assert_status(1, l3agent(host, "plan", "--json", "--prune", legacy)).stdout)
        self.assertEqual(built, {c["what"] for c in planned["changes"] if c["kind"] == "namespace"})
        self.assert_status(0, l3agent(host, "apply", "--prune", legacy))
        self.assertEqual(1, len(host.namespaces() - built), host.namespaces())
        self.assertFalse(built & host.namespaces())

    def test_a_plan_begins_with_its_verdict_and_tells_of_a_router_that_it_skips(self):
        host, legacy, dvr = self.host, CAPTURES / "legacy/net1", CAPTURES / "dvr/net1"
        name = json.loads((legacy / "sync_routers.json").read_text())[0]["name"]
        self.assertRegex(
            l3agent(host, "plan", legacy).stdout, rf"(?s)^routine: .*\n1 routers: 0 changes.*\({name}\)\n"
        )
        self.assert_status(0, l3agent(host, "apply", legacy))
        host.configure({"DEFAULT": {"agent_mode": "legacy"}})
        host.stop()
        text = self.assert_status(1, l3agent(host, "plan", "--prune", dvr)).stdout
        self.assertRegex(text, "^affects traffic: .*; 1 routers are skipped\n(.*\n)*.*: - namespace qrouter-")
        self.assertIn("an agent in legacy mode cannot serve a DVR router", text)

    def bare(self, scenario):
        """With no word of the `fg-` port or the neighbours."""
        directory = self.saved(scenario, "sync_routers")
        routers = json.loads((directory / "sync_routers.json").read_text())
        routers[0].pop("_floatingip_agent_interfaces")
        (directory / "sync_routers.json").write_text(json.dumps(routers))
        return directory

    def test_a_malformed_router_is_named_and_not_pruned(self):
        self.assert_status(0, l3agent(self.host, "apply", CAPTURES / "dvr/net1"))
        before, directory = host_state(self.host), self.saved("legacy", "sync_routers")
        (good,), (bad,) = (
            json.loads((CAPTURES / s / "net1/sync_routers.json").read_text()) for s in ("legacy", "dvr")
        )
        bad["routes"] = [{"destination": "10.0.0.0/8", "nexthop": "$(reboot)"}]
        (directory / "sync_routers.json").write_text(json.dumps([bad, good]))
        self.assert_one_line("routes[0].nexthop", l3agent(self.host, "apply", "--prune", directory))
        after = host_state(self.host)
        self.assertIn(f"qrouter-{good['id']}", after)
        self.assertEqual(
            [], [d for name in before.keys() - {"taps"} for d in differences(before[name], after[name])]
        )

    def test_trouble_is_one_line(self):
        dvr = CAPTURES / "dvr/net1"
        self.assert_one_line("has no sync_routers.json", l3agent(self.host, "plan", PROJECT))
        self.host.configure({"DEFAULT": {"interface_driver": "openvswitch"}})
        self.assert_one_line(
            "start Open vSwitch, or correct [OVS] ovsdb_connection", l3agent(self.host, "apply", dvr)
        )
        self.assert_one_line(
            "start Open vSwitch", l3agent(self.host, "run", "--log-file", "/run/l3agent.log")
        )
        self.host.configure({"agent": {"extensions": "fip_qos,fwaas"}})
        self.assert_one_line("fwaas needs the stock agent", l3agent(self.host, "run"))
        self.assertEqual(set(), self.host.namespaces())


class OneAgentTest(CommandTestCase):
    def start(self, words):
        log = self.cloud.directory / "log"
        with log.open("w") as output:
            process = self.host.call(subprocess.Popen, words, stdout=output, stderr=output)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process, log

    def test_a_running_agent_keeps_others_out_and_without_a_broker_removes_nothing(self):
        legacy = CAPTURES / "legacy/net1"
        self.assert_status(0, l3agent(self.host, "apply", legacy))
        built = self.host.namespaces()
        # Under the stock agent's name, it is `run`.
        link = self.cloud.directory / "neutron-l3-agent"
        link.symlink_to(Path(sys.executable).with_name("l3agent"))
        agent, log = self.start([link, *command(self.host, "run")[4:]])
        wait_for(lambda: "starts on host net1" in log.read_text() or agent.poll(), "the start", 60)
        self.assert_one_line("another l3agent is running", l3agent(self.host, "run"))
        self.assert_one_line("another l3agent is running", l3agent(self.host, "apply", legacy))
        self.assert_status(0, l3agent(self.host, "plan", legacy))
        agent.terminate()
        self.assertEqual(0, agent.wait(60), log.read_text())
        self.assertEqual(built, self.host.namespaces())
        self.assertNotIn("secret", log.read_text())

    def test_the_stock_agent_keeps_us_out(self):
        stand_in = self.cloud.directory / "neutron-l3-agent"
        stand_in.write_text("import signal; signal.pause()")
        self.start([sys.executable, stand_in])
        self.assert_one_line(
            "neutron-l3-agent is running", l3agent(self.host, "apply", CAPTURES / "legacy/net1")
        )
        self.assertEqual(set(), self.host.namespaces())


class DemoTest(testtools.TestCase):
    def demo(self, *prefix, code="", cwd="/", flags=()):
        program = f"{code}\nimport sys; from l3agent.cli.main import main; sys.exit(main({['demo', *flags]}))"
        return subprocess.run(
            [*prefix, sys.executable, "-c", program], capture_output=True, text=True, cwd=cwd
        )

    def test_it_runs_from_a_wheel_without_privileges(self):
        directory = Path(self.useFixture(fixtures.TempDir()).path)
        shutil.copytree(PROJECT / "l3agent", directory / "source/l3agent")
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(PROJECT / name, directory / "source")
        build = "from setuptools import build_meta; build_meta.build_wheel('..')"
        subprocess.run(
            [sys.executable, "-c", build], cwd=directory / "source", check=True, capture_output=True
        )
        zipfile.ZipFile(next(directory.glob("*.whl"))).extractall(directory / "site")
        # A user namespace in which we are nobody, with no capabilities.
        nobody = ["unshare", "--map-user=65534", "--map-group=65534"]
        done = self.demo(*nobody, code="import l3agent; print(l3agent.__file__)", cwd=directory / "site")
        self.assertEqual(0, done.returncode, done.stdout + done.stderr)
        self.assertIn(str(directory / "site"), done.stdout)
        self.assertIn("25 of 25 probes were as expected", done.stdout)

    def test_on_a_fabric_the_address_follows_its_vm_without_privileges(self):
        done = self.demo("unshare", "--map-user=65534", "--map-group=65534", flags=["--fabric"])
        self.assertEqual(0, done.returncode, done.stdout + done.stderr)
        self.assertEqual(
            ["rack1", "rack2", "rack1"], re.findall(r"routes +203.0.113.100 to (.*)", done.stdout)
        )

    def test_a_wrong_probe_fails_it(self):
        done = self.demo(code="from l3agent.cli.demo import story; story.ROUTER['enable_snat'] = False")
        self.assertEqual(1, done.returncode, done.stdout + done.stderr)
        self.assertIn("WRONG: expected arrives from 203.0.113.2", done.stdout)
