"""A failure or a kill at any write converges on the next pass."""

import dataclasses
import errno
import os
import signal

from l3agent.dataplane.daemons import state_files
from l3agent.dataplane.daemons.daemon import LocalLauncher
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import Writer
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.dataplane.ports.ovsdb import OvsdbClient
from l3agent.errors import DataplaneError
from l3agent.privsep.client import PrivilegedDataplane
from lab.waiting import wait_equal, wait_for
from tests.functional import handmade
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.kernel import differences, host_state
from tests.functional.support.sites import PATIENT, seen_as
from tests.functional.support.switch import Switch


class Killed(BaseException):
    """Nothing catches it, and every write after it fails too: as if the process were gone."""


@dataclasses.dataclass
class Saboteur:
    """Counts the writes, down to single netlink requests and mounts."""

    writes: int = 0
    victim: int | None = None
    error: BaseException | None = None

    def guard(self, function):
        def guarded(*arguments, **keywords):
            self.writes += 1
            dead = isinstance(self.error, Killed) and self.victim and self.writes > self.victim
            if self.writes == self.victim or dead:
                raise self.error
            return function(*arguments, **keywords)

        return guarded


class EveryWrite:
    maxDiff, least_writes = None, 20

    def setUp(self):
        super().setUp()
        self.saboteur = Saboteur()
        self.prepare(self.saboteur)

    def state(self):
        return host_state(self.host)

    def prepare(self, saboteur):
        self.host = self.cloud.host("cmp1", "dvr")
        self.external, network = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.1.1.0/24")
        self.router = self.cloud.router(self.external, network, hosts=[], distributed=True)
        self.guest = self.cloud.vm(network, self.host)
        self.floating = self.router.add_floating_ip(self.guest)
        write = NamespacePass._write

        def guarded_write(attempt, change):
            # Netlink requests are counted below, and the sysctls are all alike.
            counted = change.kind.startswith(("nft", "stale")) or "ip_forward" in change.what
            write(attempt, dataclasses.replace(change, run=saboteur.guard(change.run)) if counted else change)

        self.patch(NamespacePass, "_write", guarded_write)
        self.patch(Writer, "_send", saboteur.guard(Writer._send))
        for name in ("create", "remove"):
            self.patch(netns, name, saboteur.guard(getattr(netns, name)))

    def stages(self):
        """Build, and remove. Returns the count of writes and the state after each."""
        found = []
        for self.router.admin_state_up in (True, False, True, False):
            self.saboteur.writes = 0
            self.host.apply()
            found.append((self.saboteur.writes, self.state()))
        return found[2:]

    def disturb(self, victim):
        self.saboteur.writes, self.saboteur.victim, self.saboteur.error = 0, victim, self.error
        try:
            self.host.converge()
        except (Killed, DataplaneError):
            pass
        finally:
            if isinstance(self.error, Killed):
                self.host.restart()
            self.saboteur.victim = None

    def test_building_and_removing(self):
        (building, built), (removing, gone) = self.stages()
        self.assertGreater(building, self.least_writes)
        for victim in range(1, building + 1):
            self.router.admin_state_up = True
            self.disturb(victim)
            self.host.apply()
            self.assertEqual([], differences(built, self.state()), f"write {victim} of the build")
            self.router.admin_state_up = False
            self.disturb(victim if victim <= removing else None)
            self.host.apply()
            self.assertEqual([], differences(gone, self.state()), f"write {victim} of the removal")


class FailureTest(EveryWrite, CloudTestCase):
    error = OSError(errno.EIO, "injected")


class KillTest(EveryWrite, CloudTestCase):
    error = Killed()


class DaemonKillTest(EveryWrite, CloudTestCase):
    """At each of the daemons' files, commands and signals."""

    error, least_writes = Killed(), 12

    def prepare(self, saboteur):
        self.host = self.cloud.host(DEFAULT={"ha_conntrackd_enabled": True})
        self.router = self.cloud.router(
            None, self.cloud.network("2001:db8:1::/64"), hosts=[self.host], ha=True
        )
        self.patch(state_files, "write", saboteur.guard(state_files.write))
        for name in ("run", "send"):
            self.patch(LocalLauncher, name, saboteur.guard(getattr(LocalLauncher, name)))

    def state(self):
        """Nothing is left to do, and each daemon runs once."""
        root, found = self.host.state_path, {}
        for command, parts in {"keepalived -P": 2, "radvd -C": 2, "conntrackd -d": 1}.items():
            expected = parts * self.router.admin_state_up
            wait_equal(expected, lambda c=command: len(handmade.processes(c, f"{root}/")), command, PATIENT)
        if not self.router.admin_state_up:
            found["files"] = [str(path) for path in root.rglob("*") if path.is_file()]
        return found | {"plan": self.host.plan()}


class SwitchKillTest(EveryWrite, CloudTestCase):
    """Before and after each transaction with OVSDB, and at each move of a device."""

    error, least_writes = Killed(), 3

    def prepare(self, saboteur):
        self.host = self.cloud.host()
        self.switch = self.useFixture(Switch(self.host))
        self.router = self.cloud.router(None, self.cloud.network("10.1.1.0/24"), hosts=[self.host])
        commit, afterwards = saboteur.guard(OvsdbClient.commit), saboteur.guard(lambda answer: answer)
        self.patch(OvsdbClient, "commit", lambda client, edit: afterwards(commit(client, edit)))
        self.patch(Writer, "link", saboteur.guard(Writer.link))

    def state(self):
        return host_state(self.host) | {"rows": sorted(self.switch.rows("Interface", "type").items())}


class RetryTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(l3agent={"drift_check_interval": 600})
        external, network = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.1.1.0/24")
        self.router = self.cloud.router(external, network, hosts=[self.host], distributed=True)
        self.outside, self.guest = self.cloud.outside(external), self.cloud.vm(network, self.host)

    def test_a_full_neighbour_table_is_named_and_the_write_retried(self):
        """The limit is the whole machine's, so the error is injected."""
        full, write = [True], Writer.neigh

        def overflow(*arguments, **keywords):
            if full:
                raise OSError(errno.ENOBUFS, "injected")
            write(*arguments, **keywords)

        self.patch(Writer, "neigh", overflow)
        self.host.start_agent(wait=False)
        wait_for(lambda: "the neighbour table is full" in self.log.output, "the complaint", PATIENT)
        full.clear()
        wait_equal([], self.host.plan, "the retry", 60)

    def test_the_agent_outlives_its_dataplane_process(self):
        self.host.stop()
        flags = ["--config-file", str(self.host.config_file)]
        self.host.engine = self.host.call(PrivilegedDataplane, self.host.conf, flags)
        self.host.start_agent()
        for moment in ("idle", "busy"):
            floating = self.router.add_floating_ip(self.guest)
            (pid,) = map(int, self.host.run("pgrep", "--full", f"privsep.helper {' '.join(flags)}").split())
            if moment == "busy":
                os.kill(pid, signal.SIGSTOP)
                self.host.classic.routers_updated({}, routers=[self.router.id])
                wait_for(lambda: self.host.agent.passes.batches.in_flight, "a batch to be under way", PATIENT)
            os.kill(pid, signal.SIGKILL)
            if moment == "idle":
                self.host.classic.routers_updated({}, routers=[self.router.id])
            wait_for(lambda floating=floating: floating.status == "ACTIVE", "the floating IP", 60)
            self.assertEqual(floating.address, seen_as(self.guest, self.outside, FAR[4]))
            self.router.floating_ips.clear()
