"""`doctor`'s trial of the daemons: it fails where a router's daemon would, and leaves nothing."""

import os
import shutil
import subprocess
import sys
import tempfile

import fixtures

from l3agent.dataplane.daemons import programs as installed
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.features.ha.keepalived import CONNTRACKD, KEEPALIVED
from l3agent.features.metadata.haproxy import HAPROXY
from l3agent.features.radvd.driver import RADVD
from tests.functional import handmade
from tests.functional.handmade import ADVERTS, eventually

DAEMONS = ("keepalived", "conntrackd", "radvd", "haproxy")


class TrialTest(handmade.SupervisorTestCase):
    def setUp(self):
        super().setUp()
        self.restart(ha_conntrackd_enabled=True, ha_vrrp_health_check_interval=5)
        self.programs = self.enterContext(tempfile.TemporaryDirectory(dir="/run"))

    def use_only(self, *programs):
        for program in programs:
            os.symlink(shutil.which(program), f"{self.programs}/{program}")
        self.useFixture(fixtures.EnvironmentVariable("PATH", self.programs))

    def troubles(self, **options):
        namespaces, entries = netns.names(), os.listdir(self.path)
        findings = self.try_daemons(**options)
        self.assertEqual(list(DAEMONS), [finding.check for finding in findings])
        eventually(lambda: not handmade.processes(f"{self.path}/"), "the daemons to end")
        self.assertEqual((namespaces, entries), (netns.names(), os.listdir(self.path)))
        return {f.check: (f.level, f.text) for f in findings if f.level != "ok"}

    def test_this_hosts_daemons_work_even_before_state_path_is_there(self):
        users = {"radvd_user": "nobody", "metadata_proxy_user": "nobody", "metadata_proxy_group": "65534"}
        self.assertEqual({}, self.troubles(state_path=f"{self.path}/new", **users))
        for program in (KEEPALIVED, CONNTRACKD, HAPROXY, RADVD):
            self.assertRegex(installed.find(program).version, r"^\d+\.\d+")

    def test_options_that_a_daemon_cannot_use_are_errors(self):
        self.restart(
            ha_vrrp_fast_advert_int=None,
            ha_vrrp_auth_password="\x7f",
            ha_conntrackd_ipv4_mcast_addr="none",
            timeout_client=-1,
            radvd_user="nobody-of-this-name",
        )
        troubles = self.troubles()
        causes = ("ha_vrrp_auth_password", "refused its new config", "nobody-of-this-name", "timeout")
        for name, cause in zip(DAEMONS, causes, strict=True):
            self.assertEqual("error", troubles[name][0])
            self.assertIn(cause, troubles[name][1])

    def test_a_health_check_without_ping_is_an_error_and_a_missing_daemon_a_warning(self):
        self.use_only("keepalived", "conntrackd", "haproxy", "ip", "grep")
        troubles = self.troubles()
        self.assertEqual({"keepalived": "error", "radvd": "warning"}, {n: t[0] for n, t in troubles.items()})
        self.assertIn("cannot ping", troubles["keepalived"][1])

    def test_a_conntrackd_that_cannot_run_is_an_error_only_if_the_config_asks_for_it(self):
        for enabled, level in ((True, "error"), (None, "warning")):
            self.restart(ha_conntrackd_enabled=enabled, ha_confs_path=f"{self.path}/{'long' * 20}")
            self.assertEqual({"conntrackd": level}, {name: t[0] for name, t in self.troubles().items()})

    def test_a_program_that_is_too_old_is_refused_by_doctor_and_for_routers(self):
        # A program that is no script, and says that it is radvd 1.9.
        with open(shutil.which("radvd"), "rb") as file:
            version = installed.find(RADVD).version.encode()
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
            "import os, sys; from l3agent import loading; from tests.functional.handmade import *;"
            "conf = loading.defaults(state_path=sys.argv[1], interface_driver='linuxbridge');"
            "from l3agent.dataplane.diagnostics import host_checks;"
            "host_checks._clear = lambda *_: os._exit(0);"
            "host_checks.try_daemons(Daemons(DataplaneSettings(conf)).host)"
        )
        before = netns.names()
        subprocess.run([sys.executable, "-c", script, self.path], check=True)
        self.assertTrue(all(map(self.running, ("keepalived", "haproxy", "radvd"))))
        self.assertEqual(set(), self.daemons.leftovers())
        self.try_daemons()
        eventually(lambda: not handmade.processes(f"{self.path}/"), "the daemons to end")
        self.assertEqual((before, set()), (netns.names(), self.files()))
