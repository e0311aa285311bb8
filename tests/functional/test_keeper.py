"""The real daemons through `l3agent keeper`, and what it refuses."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import fixtures
import msgspec

from l3agent import files, unix_sockets
from l3agent.dataplane.daemons import keeper as protocol
from l3agent.errors import DataplaneError
from tests.functional import handmade, test_metadata_proxy, test_supervisor, test_supervisor_takeover
from tests.functional.handmade import eventually


class Kept(handmade.SupervisorTestCase):
    hides_daemons = True

    def setUp(self):
        super().setUp()
        self.restart(keeper_path=self.path)
        self.aside = self.enterContext(tempfile.TemporaryDirectory(dir="/run"))
        files.write(
            f"{self.aside}/agent.conf",
            f"[DEFAULT]\nstate_path={self.path}\n[l3agent]\nkeeper_path=$state_path\n",
        )
        self.command = [
            sys.executable,
            "-m",
            "l3agent",
            "keeper",
            "--config-file",
            f"{self.aside}/agent.conf",
        ]
        self.environment = dict(os.environ)
        self.start_keeper()
        if self.hides_daemons:
            # This side has no daemon to run, so whichever works is the keeper's.
            for program in ("ip", "sh", "tail"):
                os.symlink(shutil.which(program), f"{self.aside}/{program}")
            self.useFixture(fixtures.EnvironmentVariable("PATH", self.aside))

    def start_keeper(self):
        def answers():
            self.assertIsNone(self.keeper.poll())
            try:
                return self.daemons.host.runtime.keeper.greet()
            except DataplaneError:
                return None

        self.keeper = self.enterContext(
            subprocess.Popen(self.command, env=self.environment, stdout=subprocess.DEVNULL)
        )
        self.addCleanup(self.keeper.kill)
        eventually(answers, "the keeper", 120)

    def files(self):
        return super().files() - {protocol.socket_path(self.settings)}


@handmade.only(
    "test_daemons_are_adopted_after_a_restart_and_leave_nothing_when_removed",
    "test_refused_configs_replace_nothing",
    "test_keepalived_installs_every_kind_of_route",
)
class SupervisorTest(test_supervisor.SupervisorTest, Kept):
    def ask(self, question, version=protocol.VERSION):
        request = {
            "version": version,
            "directories": self.daemons.host.runtime.directories,
            "question": question,
        }
        with unix_sockets.connect(protocol.socket_path(self.settings), 60) as connection:
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as replies:
                return json.loads(replies.readline())

    def test_it_takes_no_command_path_or_stranger(self):
        start = {
            "type": "StartHaproxy",
            "namespace": self.one.name,
            "shard": "0",
            "members": 1,
            "inherit": False,
        }
        for question in (
            {"type": "Run", "command": ["touch", f"{self.path}/ran"]},
            {"type": "Find", "program": "sh"},
            {"type": "StartKeepalived", "namespace": self.one.guest},
            {"type": "StartKeepalived", "namespace": f"{self.one.name}/../other"},
            {"type": "SetVirtualRoutes", "namespace": f"{self.one.name}\n"},
            {"type": "StartRadvd", "namespace": self.one.name, "uid": "0 -d"},
            start | {"shard": "../other"},
            {"type": "Send", "program": "haproxy", "pid": -1, "signal": "SIGKILL"},
            {"type": "Send", "program": "haproxy", "pid": 2, "signal": "SIGSEGV"},
            "start",
        ):
            self.assertIn("refuses this", self.ask(question).get("error", ""), question)
        self.assertIn("too old", self.ask({"type": "Hello"}, version=2)["error"])
        self.assertEqual((set(), set()), (self.files(), handmade.processes(f"{self.path}/")))

        # It has a daemon's name, but not one of the keeper's configs.
        files.write(f"{self.aside}/other.cfg", "")
        stranger = self.enterContext(
            subprocess.Popen(["haproxy", "-f", f"{self.aside}/other.cfg"], executable=f"{self.aside}/tail")
        )
        self.addCleanup(stranger.kill)
        eventually(lambda: stranger.pid in handmade.processes("other.cfg"), "the stranger")
        self.ask({"type": "Send", "program": "haproxy", "pid": stranger.pid, "signal": "SIGKILL"})
        stranger.terminate()
        self.assertEqual(-15, stranger.wait())

    def test_it_answers_only_root_even_if_its_socket_is_given_away(self):
        path = protocol.socket_path(self.settings)
        self.assertEqual(0o600, os.stat(path).st_mode & 0o777)
        # Kolla does so to all in state_path.
        os.chown(path, 65534, 65534)
        request = protocol.KeeperRequest(
            protocol.VERSION, self.daemons.host.runtime.directories, protocol.Hello()
        )
        reply = subprocess.check_output(
            ["socat", "-t", "60", "-", f"UNIX-CONNECT:{path}"],
            input=msgspec.json.encode(request) + b"\n",
            user=65534,
            env=self.environment,
        )
        self.assertEqual({"error": "the keeper answers only root"}, json.loads(reply))

    def test_mistakes_in_its_set_up_are_named(self):
        def trouble(**changes):
            [finding] = self.try_daemons(**changes)
            self.assertEqual(("keeper", "error"), (finding.check, finding.level))
            return f"{finding.text}: {finding.remedy}"

        self.assertIn("no keeper listens", trouble(keeper_path=self.aside))
        self.assertIn("another external_pids", trouble(external_pids=self.aside))
        second = subprocess.run(self.command, env=self.environment, capture_output=True, text=True)
        self.assertEqual((2, 1), (second.returncode, second.stderr.count("\n")))
        self.assertIn("another keeper serves", second.stderr)
        self.start_everything()
        self.assertIn("keeper_path = $state_path", trouble(keeper_path=self.aside))
        self.restart(keeper_path=self.aside)
        self.assertRaises(DataplaneError, self.daemons.host.runtime.refuse_second_daemons)
        self.assertIn("stop the keeper", str(self.assertRaises(DataplaneError, self.daemons.release)))

    def test_a_keeper_with_mounts_or_pids_of_its_own_says_so(self):
        for option, remedy in (("--mount", "shared propagation"), ("--pid", "the host's pids")):
            self.keeper.kill()
            self.keeper.wait()
            command = ["unshare", option, "--kill-child", *self.command]
            self.keeper = self.enterContext(
                subprocess.Popen(command, env=self.environment, stdout=subprocess.DEVNULL)
            )
            self.addCleanup(self.keeper.kill)

            def named(words=remedy):
                findings = self.try_daemons()
                return any(f.level == "error" and words in f"{f.text}: {f.remedy}" for f in findings)

            eventually(named, remedy, 120)
            for pid in handmade.processes(f"{self.aside}/agent.conf"):
                handmade.kill([pid])
            eventually(lambda: not handmade.processes(f"{self.aside}/agent.conf"), "the keeper to end")

    def test_it_resigns_as_it_stops_and_the_next_gets_the_daemons_back(self):
        log = self.useFixture(fixtures.FakeLogger("l3agent"))
        self.daemons.maintain()
        self.assertEqual("", log.output)
        before = self.start_everything()
        self.keeper.terminate()
        self.assertEqual(0, self.keeper.wait(60))
        self.assertFalse(self.one.has("10.0.9.1"))
        # As the end of its container would.
        handmade.kill(set().union(*(self.running(name) for name in before)))
        self.daemons.maintain()
        self.assertIn("no keeper listens", log.output)

        self.start_keeper()
        self.daemons.maintain()
        self.assertEqual({self.one.name: None}, self.daemons.events(20).dirty)
        eventually(lambda: self.daemons.maintain() or self.running("haproxy"), "haproxy")
        eventually(lambda: not self.daemons.metadata.state.is_busy, "the end of its write")
        self.apply(self.everything)
        eventually(lambda: self.one.has("10.0.9.1"), "promotion")
        self.assertEqual(self.one.id, self.one.served_as())
        self.each_once()

    def test_the_trial_goes_through_it(self):
        findings = {finding.check: finding.level for finding in self.try_daemons()}
        self.assertEqual(dict.fromkeys(["keeper", *test_supervisor.COUNTS], "ok"), findings)


@handmade.only("test_reloads_drop_no_request", "test_a_port_that_is_taken_fails_only_its_router")
class MetadataProxyTest(test_metadata_proxy.MetadataProxyTest, Kept):
    pass


@handmade.only("test_takeover_and_hand_back_take_no_address_or_route_away")
class TakeoverTest(test_supervisor_takeover.TakeoverTest, Kept):
    # The stock agent's are started from here.
    hides_daemons = False
