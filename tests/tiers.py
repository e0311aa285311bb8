"""Marks that say in which part of `tools/test` a functional test runs. They show at the end of its id."""

import testtools

from lab.traffic import Pinger


def alone(test):
    """For a test or a class that counts lost packets: it runs while no other test does."""
    test.mark = "alone"
    return test


def release(test):
    """For a slow test or class: it runs in the release tier only, and alone."""
    test.mark = "release"
    return test


class MarkedTestCase(testtools.TestCase):
    mark = None

    def _mark(self):
        marks = {self.mark, getattr(self._get_test_method(), "mark", None)}
        return next((mark for mark in ("release", "alone") if mark in marks), None)

    def id(self):
        return f"{super().id()}[{mark}]" if (mark := self._mark()) else super().id()

    def setUp(self):
        super().setUp()
        if not self._mark():
            self.patch(
                Pinger, "__init__", lambda *_, **__: self.fail("it counts losses: mark it with @alone")
            )
