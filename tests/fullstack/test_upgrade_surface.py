"""What users of an earlier release rely on, as the release itself tells it. These tests need no lab."""

import functools
import json
import re
import shlex
from inspect import getclosurevars, signature
from pathlib import Path

import fixtures
import testtools
from oslo_config import cfg

import l3agent
from l3agent import loading
from l3agent.agent.inbox import NotificationInbox
from l3agent.host import compatibility
from l3agent.server.endpoint import ComponentRpcCallback
from lab.namespaces import run
from tests.fullstack.base import together
from tests.fullstack.upgrade_support import RELEASED, RELEASED_RPC, TODAY, inspect, shape

ISOLATE = Path(__file__).resolve().parents[2] / "tools/isolate"


def on_both(function):
    """The results for the release and for the checkout."""
    return together(*(functools.partial(function, venv) for venv in (RELEASED, TODAY)))


def inspect_both(*arguments):
    return on_both(lambda venv: inspect(venv, *arguments))


class SurfaceTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = Path(self.useFixture(fixtures.TempDir()).path)

    def write(self, name, text):
        (self.directory / name).write_text(text)
        return self.directory / name

    def assert_still_accepted(self, before, after, what):
        """Both map the name of each argument to whether it is required."""
        self.assertEqual(set(), before.keys() - after.keys(), f"{what} has lost these")
        required = {name for name in after if after[name] and not before.get(name)}
        self.assertEqual(set(), required, f"{what} now requires these")

    def test_each_side_runs_its_own_code(self):
        before, after = inspect_both("source")
        self.assertTrue(Path(before).is_relative_to(RELEASED), before)
        self.assertEqual(l3agent.__file__, after)

    def test_programs_and_the_names_that_configs_hold(self):
        before, after = inspect_both("names")
        self.assertIn("neutron.service_plugins l3agent-router", before)
        self.assertEqual(set(), set(before) - set(after))

    def test_commands_and_flags(self):
        before, after = inspect_both("flags")
        self.assertIn("--nearly-full", before["segments audit"])
        # It hands what it does not know to the parser of `run`, as the next test shows.
        after["doctor"] = after["run"] | after["doctor"]
        for command, flags in before.items():
            required = [
                {name: flag["required"] for name, flag in each[command].items()} for each in (before, after)
            ]
            self.assert_still_accepted(*required, command)
            for name, flag in flags.items():
                self.assertEqual(flag["takes_value"], after[command][name]["takes_value"], (command, name))

    def test_doctor_reads_the_files_that_its_flags_name(self):
        file = self.write("bad.conf", "[DEFAULT]\nagent_mode = unheard-of\n")
        for flags in (("--config-file", file), ("--config-dir", self.directory)):
            printed = run(ISOLATE, TODAY / "bin/l3agent", "doctor", "--json", *flags, check=False)
            self.assertIn("unheard-of", str(json.loads(printed)["findings"]))

    def test_options_mean_the_same(self):
        empty = self.write("empty.conf", "")
        defaults = inspect_both("values", empty)
        changed = inspect_both("values", self.write("changed.conf", inspect(RELEASED, "config")))
        self.assertEqual([], [name for name, value in changed[0].items() if value == defaults[0][name]])
        # Unset, it follows the libraries, which here are the release's own.
        conf = loading.load(["--config-file", str(empty)], cfg.ConfigOpts())
        for values in defaults:
            values["[l3agent] backend"] = values["[l3agent] backend"] or compatibility.backend(conf)
        # Events repair at once what the first release found with this check.
        defaults[0].pop("[l3agent] drift_check_interval")
        # CHANGELOG.md has these new defaults. A value that is set means the same.
        defaults[0] |= {"[fwaas] enabled": True, "[l3agent] firewall_verdicts": "full"}
        defaults[0]["[DEFAULT] ha_conntrackd_enabled"] = None
        for before, after in (defaults, changed):
            # CHANGELOG.md has its removal. A file that still sets it has loaded above.
            before.pop("[l3agent] vpn_strict_proposals", None)
            self.assertEqual({}, {k: (v, after.get(k)) for k, v in before.items() if after.get(k, ...) != v})

    def assert_serves(self, old, target):
        (old_major, old_minor), (major, minor) = (
            map(int, v.split(".")) for v in (old["version"], target.version)
        )
        self.assertEqual((old["namespace"], old_major, True), (target.namespace, major, minor >= old_minor))

    def test_the_plugins_rpc_methods(self):
        old = RELEASED_RPC["plugin"]
        self.assert_serves(old, ComponentRpcCallback.target)
        for name, arguments in old["methods"].items():
            method = getattr(ComponentRpcCallback, name)
            # oslo.messaging's wrapper for expected exceptions hides the signature.
            parameters = signature(getclosurevars(method).nonlocals.get("func", method)).parameters
            now = {each.name: each.default is each.empty for each in list(parameters.values())[2:]}
            self.assert_still_accepted(arguments, now, name)

    def test_the_agents_rpc_methods(self):
        endpoints = NotificationInbox.__new__(NotificationInbox).endpoints([])["l3_agent"]
        for name, endpoint in zip(("agent", "agent, by component"), endpoints, strict=True):
            self.assert_serves(RELEASED_RPC[name], endpoint)
            self.assertEqual(
                [], [each for each in RELEASED_RPC[name]["methods"] if not hasattr(endpoint, each)]
            )

    def test_apply_prints_the_same_keys(self):
        def apply(venv):
            options = "host = net1\ninterface_driver = linuxbridge\nstate_path = /run/state\n"
            config = self.write(f"{venv.name}.conf", f"[DEFAULT]\n{options}enable_metadata_proxy = false\n")
            saved = RELEASED / "source/tests/captures/legacy/net1"
            return shape(
                json.loads(
                    run(ISOLATE, venv / "bin/l3agent", "apply", "--json", "--config-file", config, saved)
                )
            )

        before, after = on_both(apply)
        self.assertIn(".changes[].what", before)
        self.assertEqual(set(), before - after)

    def test_the_sudoers_line_and_rootwrap_filter_that_a_host_has_still_match(self):
        """They spell out the helper's whole command line, so it must be the release's."""

        def attempts(root_helper, venv):
            record = self.directory / f"{venv.name}-{root_helper}.record"
            recorder = self.write(
                f"{venv.name}-{root_helper}", f'#!/bin/sh\necho "$@" >>{shlex.quote(str(record))}\nexit 1\n'
            )
            recorder.chmod(0o755)
            options = f"[DEFAULT]\nstate_path = /run/state\n[agent]\nroot_helper = {recorder}\n"
            files = [self.write(f"{venv.name}.{suffix}", options) for suffix in ("conf", "ini")]
            flags = [word for file in files for word in ("--config-file", file)]
            run(ISOLATE, "unshare", "--map-user=1000", venv / "bin/l3agent", "run", *flags, check=False)
            text = record.read_text().replace(str(venv), "VENV").replace(f"/{venv.name}.", "/")
            return re.sub(r"/tmp[a-z0-9_]{8}/privsep", "/tmpXXXXXXXX/privsep", text).splitlines()

        for root_helper in ("sudo", "neutron-rootwrap"):
            before, after = on_both(functools.partial(attempts, root_helper))
            self.assertIn(before[0], after)
