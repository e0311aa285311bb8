"""`l3agent run` on a host where something else goes wrong."""

import contextlib
import sys

from lab.waiting import wait_for
from tests.hosts.support.base import HostsTestCase

FAULTY_AGENT = """
import sys
from l3agent.agent.tracker import Tracker
from l3agent.cli.main import main
Tracker.wake_unused_fips = lambda self: 1 / 0
main(["run", *sys.argv[1:]])
"""
NAMED = "import os, sys; os.execv('/bin/cat', [sys.argv[1], '/run/never'])"


class TroubleTest(HostsTestCase):
    def test_a_full_log_disk_stops_no_router(self):
        node = self.node()
        site, log = self.site(node), node.path("/run/log/agent.log")
        node.run("sh", "-c", "mkdir /run/log && mount -t tmpfs -o size=256k log /run/log").check_returncode()
        node.start(*node.flags, "--log-file", "/run/log/agent.log")

        def change():
            site.router.floating_ips.clear()
            self.notify(site.router)
            self.assert_routes(site)
            floating = site.router.add_floating_ip(site.vm)
            self.notify(site.router)
            self.assert_routes(site, floating.address)

        with contextlib.suppress(OSError), log.open("ab", 0) as file:
            for _ in range(1024):
                file.write(bytes(512))
        change()
        log.rename(log.with_suffix(".1"))
        change()
        log.with_suffix(".1").unlink()
        change()
        wait_for(lambda: "Programmed" in log.read_text(), "the log to go on")

    def test_an_unexpected_error_ends_the_process_and_leaves_the_routers(self):
        node = self.node()
        site = self.site(node)
        node.start().stop()
        agent = node.spawn(sys.executable, "-c", FAULTY_AGENT, *node.flags)
        self.assertEqual(2, agent.wait())
        self.assertIn("ZeroDivisionError", agent.output())
        self.assert_routes(site)

    def test_only_a_trusted_users_process_counts_as_another_agent(self):
        node = self.node()
        node.run("mkfifo", "-m", "666", "/run/never").check_returncode()

        def spawn(name, **keywords):
            process = node.spawn(sys.executable, "-c", NAMED, name, **keywords)
            wait_for(lambda: node.run("cat", f"/proc/{process.pid}/cmdline").stdout.startswith(name), name)
            return process

        for name in ("neutron-l3-agent", "neutron-linuxbridge-agent"):
            trusted = spawn(name, user="neutron")
            refused = node.start(wait=False)
            self.assertEqual(2, refused.wait())
            self.assertIn(f"process {trusted.pid}", refused.output())
            trusted.kill()
            spawn(name, prefix=["setpriv", "--reuid=60001", "--regid=60001", "--clear-groups"])
        node.start()
