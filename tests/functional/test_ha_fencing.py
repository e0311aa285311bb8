"""A member holds the router's addresses only while its keepalived speaks."""

import ctypes
import errno
import os
import re
import signal
import socket

import fixtures

from l3agent.agent import saved_routers
from l3agent.features.ha import fencing
from lab.waiting import wait_equal, wait_for
from tests.functional.support.ha import Capture, HaTestCase
from tests.functional.support.operations import operate, server_down
from tests.tiers import release

_PTRACE_ATTACH = 16


def kill(pids):
    # Stopped first, or the child would resign when its parent dies.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in reversed(pids):
            os.kill(pid, number)


class FencingTest(HaTestCase):
    def start(self, **options):
        self.build(**options)
        for host in self.members:
            operate(self, host)
        self.wait_for_traffic()

    def overlap(self, old, new):
        """Wait for the failover. Returns how many adverts the new member sent while both were active."""
        own, counts = socket.inet_aton(self.router.ha_ports[new.name].ipv4), []

        def failed_over():
            sent = sum(frame[23] == 112 and frame[26:30] == own for frame in heard.frames())
            roles = self.is_active(new), self.is_active(old)
            counts.extend([max(sent, 1)] if all(roles) else [])
            return roles == (True, False)

        with Capture(self.edge(old)) as heard:
            wait_for(failed_over, "the failover", 30, step=0.01)
        return max(counts, default=0)

    def wait_until_replaced(self, host, before):
        wait_for(lambda: not {None, *before} & set(self.keepalived(host)), "a new keepalived", 30)
        wait_equal(
            set(), lambda: self.virtual_addresses(host) | self.virtual_routes(host), "a clean standby", 20
        )

    @release
    def test_death_and_a_hang_at_default_timers(self):
        self.start(timers={})
        # The agent may not start another on such a port, but must fence all the same.
        self.router.ha_ports["first"].status = "DOWN"
        self.cloud.notify(self.router)
        before = self.keepalived(self.first)
        kill(before)
        self.assertEqual(0, self.overlap(self.first, self.second))
        self.router.ha_ports["first"].status = "ACTIVE"
        self.cloud.notify(self.router)
        self.wait_until_replaced(self.first, before)
        self.wait_for_traffic()

        # Not the state that SIGSTOP gives, so only the missing pulse shows it.
        before = self.keepalived(self.second)
        self.assertEqual(0, ctypes.CDLL(None).ptrace(_PTRACE_ATTACH, before[1], None, None))
        self.addCleanup(os.waitpid, before[1], 0x40000000 | os.WNOHANG)
        self.assertLessEqual(self.overlap(self.second, self.first), 1)
        self.wait_until_replaced(self.second, before)
        self.wait_for_traffic()
        self.assertIn("gives up its addresses: keepalived hangs", self.log.output)

    def test_each_kind_of_end_with_short_intervals(self):
        self.start()
        old, new = self.members
        for index, number in ((1, signal.SIGSTOP), (1, signal.SIGKILL), (0, signal.SIGKILL)):
            before = self.keepalived(old)
            os.kill(before[index], number)
            self.wait_until_active(new)
            self.wait_until_replaced(old, before)
            self.wait_for_traffic()
            old, new = new, old

    def test_a_rival_shows_a_hang_before_the_sweeps_do(self):
        self.patch(fencing, "_SHORTEST_SWEEP", 600)
        self.start()
        os.kill(self.keepalived(self.first)[1], signal.SIGSTOP)
        self.wait_until_active(self.second)

    def test_a_stopped_standby_is_replaced_and_an_idle_one_is_not(self):
        self.start()
        before = self.keepalived(self.second)
        os.kill(before[1], signal.SIGSTOP)
        self.wait_until_replaced(self.second, before)
        before = self.keepalived(self.first), self.keepalived(self.second)
        # Without a carrier it is in its fault state, and sleeps for good.
        self.second.stop()
        self.set_ha_link(self.second, "down")
        self.second.restart()
        self.second.call(self.second.engine.events, 0, 0)
        self.wait_for_adverts(20)
        self.assertEqual(before, (self.keepalived(self.first), self.keepalived(self.second)))

    def test_a_keepalived_that_cannot_be_looked_at_is_not_taken_for_dead(self):
        self.build()
        self.join()
        before, real_open = self.keepalived(self.first), open
        reconcile = self.first.engine.reconcile
        for name in ("cmdline", "stat"):

            def exhausted(path, *arguments, name=name, **keywords):
                if re.fullmatch(rf"/proc/\d+/{name}", str(path)):
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                return real_open(path, *arguments, **keywords)

            def reconcile_exhausted(*arguments, exhausted=exhausted):
                with fixtures.MonkeyPatch("builtins.open", exhausted):
                    return reconcile(*arguments)

            self.first.engine.reconcile = reconcile_exhausted
            (outcome,) = (o for o in self.first.converge().outcomes if o.namespace == self.router.edge)
            self.first.engine.reconcile = reconcile
            self.assertEqual((), outcome.changes)
            self.assertIn("Too many open files", outcome.errors[0])
            self.assertTrue(self.is_active(self.first))
            self.assertEqual(before, self.keepalived(self.first))

    def test_at_the_start_without_a_server_or_saved_routers(self):
        self.build()
        self.join()
        self.first.stop()
        kill(self.keepalived(self.first))
        wait_for(lambda: self.is_active(self.second), "the split", 20)
        self.first.restart()
        self.assertIn("keepalived does not run", self.first.plan()[0])
        saved_routers.discard(self.first.state_path)
        self.neutron.before_call = server_down
        self.first.start_agent(wait=False)
        self.wait_until_active(self.second)
        wait_equal(set(), lambda: self.virtual_addresses(self.first), "the fence", 20)
        self.wait_for_traffic()
