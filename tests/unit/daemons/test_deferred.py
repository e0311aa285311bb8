import os
import threading

import testtools

from l3agent.dataplane.daemons.deferred import DeferredWork
from l3agent.dataplane.linux import netns


class LaterTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.later, self.done = DeferredWork(), []

    def note(self, word):
        return lambda: self.done.append(word)

    def test_a_burst_runs_once(self):
        for word in "abc":
            self.later.schedule("key", 600, self.note(word), may_hurry=True)
        self.assertTrue(self.later.pending("key"))
        self.later.wait()
        self.assertEqual((["a"], False), (self.done, self.later.pending("key")))

    def test_a_job_that_is_asked_for_while_it_runs_runs_again(self):
        began, go_on = threading.Event(), threading.Event()
        self.later.schedule("key", 0, lambda: (began.set(), go_on.wait(20)))
        self.assertTrue(began.wait(20))
        self.later.schedule("key", 0, self.note("again"))
        go_on.set()
        self.later.wait()
        self.assertEqual(["again"], self.done)

    def test_a_cancelled_job_is_not_waited_for(self):
        self.later.schedule("key", 600, self.note("cancelled"))
        self.later.cancel("key")
        self.later.wait()
        self.assertEqual([], self.done)

    def test_a_failure_is_reported_once_and_stops_no_other_job(self):
        self.later.schedule("bad", 0, lambda: 1 / 0)
        self.later.schedule("good", 0.01, self.note("good"))
        self.later.wait()
        self.assertEqual(["good"], self.done)
        self.assertEqual(["bad: ZeroDivisionError: division by zero"], self.later.take_failures())
        self.assertEqual([], self.later.take_failures())

    def test_jobs_do_not_run_in_the_callers_namespace(self):
        def place():
            return os.stat("/proc/thread-self/ns/net").st_ino

        with netns.scratch():
            self.later.schedule("key", 0, lambda: self.done.append(place()))
            self.later.wait()
            self.assertNotEqual(place(), self.done[0])
