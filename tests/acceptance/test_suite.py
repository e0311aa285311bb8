"""Hands one suite's tests to stestr. Tempest reads its config as they are imported, so the lab must be up."""

import os
import pkgutil
import unittest

import testtools
from neutron_tempest_plugin import scenario

from tests.acceptance import nova
from tests.acceptance.suites import SUITES, left_out


def _covers(name, test_id):
    return test_id == name or test_id.startswith((f"{name}.", f"{name}["))


def load_tests(loader, tests, pattern):
    name = os.environ["TEMPEST_SUITE"]
    suite, unwanted = SUITES[name], left_out(name)
    if suite.has_vms:
        nova.replace_clients()
    found = list(testtools.iterate_tests(loader.loadTestsFromNames(suite.modules)))
    modules = {each.name for each in pkgutil.walk_packages(scenario.__path__, f"{scenario.__name__}.")}
    known = modules.union(test.id() for test in found)
    stale = [entry for entry in unwanted if not any(_covers(entry, each) for each in known)]
    assert not stale, f"left_out.txt names tests that are not there: {stale}"
    if name == "scenario":
        unlisted = {module for module in modules if ".test_" in module} - {*suite.modules, *unwanted}
        assert not unlisted, f"these neither run nor are in left_out.txt: {sorted(unlisted)}"
    return unittest.TestSuite(t for t in found if not any(_covers(entry, t.id()) for entry in unwanted))
