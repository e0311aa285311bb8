"""`doctor`'s trial of the daemons: it fails where a router's daemon would, and leaves nothing."""

import os
import shutil
import subprocess
import sys
import tempfile

import fixtures
from msgspec.structs import replace

from l3agent.config.dataplane_settings import ConntrackdSettings, under
from l3agent.dataplane.daemons import installed
from l3agent.dataplane.diagnostics import daemon_trial
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from tests.functional import handmade
from tests.functional.handmade import ADVERTS, eventually

DAEMONS = ("keepalived", "conntrackd", "haproxy", "radvd")


class TrialTest(handmade.SupervisorTestCase):
    def setUp(self):
        super().setUp()
        self.restart(vrrp={"conntrackd": ConntrackdSettings(), "health_check_interval": 5})
        self.programs = self.enterContext(tempfile.TemporaryDirectory(dir="/run"))

    def use_only(self, *programs):
        for program in programs:
            os.symlink(shutil.which(program), f"{self.programs}/{program}")
        self.useFixture(fixtures.EnvironmentVariable("PATH", self.programs))

    def troubles(self, settings=None):
        namespaces, entries = netns.names(), os.listdir(self.path)
        findings = daemon_trial.try_daemons(settings or self.settings)
        self.assertEqual(list(DAEMONS), [finding.check for finding in findings])
        eventually(lambda: not handmade.processes(f"{self.path}/"), "the daemons to end")
        self.assertEqual((namespaces, entries), (netns.names(), os.listdir(self.path)))
        return {f.check: (f.level, f.text) for f in findings if f.level != "ok"}

    def test_this_hosts_daemons_work_even_before_state_path_is_there(self):
        settings = under(f"{self.path}/new", user="nobody", group="65534")
        vrrp = replace(settings.vrrp, conntrackd=ConntrackdSettings(), health_check_interval=5)
        self.assertEqual({}, self.troubles(replace(settings, vrrp=vrrp)))
        for name in DAEMONS:
            self.assertRegex(installed.find(name).version, r"^\d+\.\d+")

    def test_options_that_a_daemon_cannot_use_are_errors(self):
        self.restart(
            vrrp={"fast_advert_int": None, "auth_password": "\x7f", "conntrackd": ConntrackdSettings("none")},
            metadata={"timeout_client": -1},
            adverts={"user": "nobody-of-this-name"},
        )
        troubles = self.troubles()
        causes = ("ha_vrrp_auth_password", "refused its new config", "timeout", "nobody-of-this-name")
        for name, cause in zip(DAEMONS, causes, strict=True):
            self.assertEqual("error", troubles[name][0])
            self.assertIn(cause, troubles[name][1])

    def test_a_health_check_without_ping_is_an_error_and_a_missing_daemon_a_warning(self):
        self.use_only("keepalived", "conntrackd", "haproxy", "ip", "grep")
        troubles = self.troubles()
        self.assertEqual({"keepalived": "error", "radvd": "warning"}, {n: t[0] for n, t in troubles.items()})
        self.assertIn("cannot ping", troubles["keepalived"][1])

    def test_a_program_that_is_too_old_is_refused_by_doctor_and_for_routers(self):
        # A program that is no script, and says that it is radvd 1.9.
        with open(shutil.which("radvd"), "rb") as file:
            version = installed.find("radvd").version.encode()
            older = file.read().replace(version + b"\0", b"1.9".ljust(len(version) + 1, b"\0"))
        with open(os.open(f"{self.programs}/radvd", os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
            file.write(older)
        self.use_only("keepalived", "conntrackd", "haproxy", "ip", "grep", "ping")
        refusal = "radvd 1.9 is too old: install 2.17 or later"
        self.assertEqual({"radvd": ("error", refusal)}, self.troubles())
        error = self.assertRaises(DataplaneError, self.apply, self.router().wanted(adverts=ADVERTS))
        self.assertEqual(refusal, str(error))

    def test_a_trial_that_was_killed_is_no_router_and_goes_with_the_next(self):
        script = (
            "import os, sys; from l3agent.config import dataplane_settings as settings;"
            "from l3agent.dataplane.diagnostics import daemon_trial as trial;"
            "trial._Trial.clear = lambda _: os._exit(0); trial.try_daemons(settings.under(sys.argv[1]))"
        )
        before = netns.names()
        subprocess.run([sys.executable, "-c", script, self.path], check=True)
        self.assertTrue(all(map(self.running, ("keepalived", "haproxy", "radvd"))))
        self.assertEqual(set(), self.daemons.leftovers())
        daemon_trial.try_daemons(self.settings)
        eventually(lambda: not handmade.processes(f"{self.path}/"), "the daemons to end")
        self.assertEqual((before, set()), (netns.names(), self.files()))
