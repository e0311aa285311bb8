"""Break a working address in many ways. One command on the controller must name the host and the cause.

LAB_SEED picks the order, the hosts and the addresses. LAB_FAULTS is a pattern for the faults' names,
and LAB_KINDS lists the kinds of router to ask about.
"""

import collections
import contextlib
import functools
import os
import random
import re
import sys
import time

from lab.waiting import LabError, wait_equal, wait_for
from tests.fullstack.base import shared_lab, together
from tests.fullstack.outages import ACTIVE, FAR_PORT, FAULTS, FORMS, Case, ListeningTenant
from tests.fullstack.services import ServicesTestCase
from tests.fullstack.tenants import EXTERNAL_IPV4, KINDS, NETWORK_HOSTS, observe
from tests.fullstack.verdicts import UNPROVEN, WORKS, Expected, echoing

SEED = os.environ.get("LAB_SEED", "1")
CHOSEN_FAULTS = os.environ.get("LAB_FAULTS", "")
CHOSEN_KINDS = os.environ.get("LAB_KINDS", "").replace(",", " ").split() or list(KINDS)


def for_each(function, things):
    return together(*(functools.partial(function, each) for each in things))


def say(line):
    print(line, file=sys.stderr, flush=True)


def expectation(fault, case, host):
    if case.kind not in fault.kinds:
        return Expected(WORKS)
    path = (case.vm.host.name, case.edge.name)
    hosts = {"the path": path, "anyone": ()}.get(fault.blames, (host.name,))
    far_ends = path if fault.blames == "a link" else ()
    return Expected(fault.verdict, fault.checks, hosts, far_ends, fault.text)


class OutagesTest(ServicesTestCase):
    plugin = "l3agent-router"
    extensions = "port_forwarding,fwaas_v2,vpnaas"

    @classmethod
    def build(cls, lab):
        external = lab.api.external_network(EXTERNAL_IPV4)
        cls.tenants = [ListeningTenant(lab, external, number, kind) for number, kind in enumerate(KINDS, 1)]
        # No host enforces it here, and a silent VM must not be put down to it.
        (group,) = cls.tenants[0].inner.port["security_groups"]
        cls.rule = lab.api.create("security-group-rules", security_group_id=group, direction="ingress")

    @classmethod
    def tearDownClass(cls):
        if cls._built:
            shared_lab().api.delete("security-group-rules", cls.rule["id"])
        super().tearDownClass()

    def setUp(self):
        super().setUp()
        for tenant in self.tenants:
            self.addCleanup(tenant.listeners.close)
        self.mismatches, self.outages = [], collections.Counter()

    def wait_healthy(self, rewired):
        """Until every address works, and every router is active on the same host."""

        def bring_home(tenant):
            if rewired or tenant.holders() != [ACTIVE]:
                tenant.wait_standby_ready()
                if tenant.wait_active() != ACTIVE:
                    tenant.wait_active(tenant.fail_over())
                return True
            return False

        if any(for_each(bring_home, [each for each in self.tenants if each.router["ha"]])):
            self.lab.wait_settled()
        cases = [Case(self, tenant, form) for tenant in self.tenants for form in (*FORMS, "two VMs")]
        probes = {f"{case.kind}: {case.form}": case.question.passes for case in cases}
        wait_equal(dict.fromkeys(probes, True), lambda: observe(probes), "every address to work", 90)

    def try_fault(self, fault):
        # A fault gets the same choices whichever others run.
        dice = random.Random(f"{SEED} {fault.name}")
        place, cases = dice.choice(fault.places), []
        for tenant in self.tenants:
            possible = [Case(self, tenant, form) for form in fault.forms]
            cases.append(dice.choice([c for c in possible if not (fault.tunnelled and c.is_distributed)]))
        asked = [case for case in cases if case.kind in CHOSEN_KINDS]
        asked_locally = dice.choice(asked)
        targets = cases
        if fault.each:
            targets = {(place(case).name, *fault.each(case)) for case in cases}
        undos = {target: contextlib.ExitStack() for target in targets}

        def make(target):
            arguments = (self.lab.host(target[0]), *target[1:]) if fault.each else (target,)
            fault.make(undos[target], *arguments)

        try:
            for_each(make, targets)
            for_each(lambda case: self.judge(fault, case, place(case), case is asked_locally), asked)
        finally:
            for_each(contextlib.ExitStack.close, undos.values())

    def judge(self, fault, case, host, locally):
        question, expected = case.question, expectation(fault, case, host)
        breaks = not fault.harmless and case.kind in fault.kinds
        splits = fault.splits and case.tenant.router["ha"]
        results = []

        def steady_answer():
            answer = question.ask()
            results.append(question.passes())
            # A standby tests itself every few seconds.
            is_late = expected.checks == ("standby",) and expected.mismatch(answer)
            return results[-1] == results[-2] and not is_late and answer

        try:
            if splits:
                wait_equal(list(NETWORK_HOSTS), case.tenant.holders, "the standby to take over", 30)
            else:
                wait_equal(not breaks, question.passes, "the probe's result", 30)
            results.append(question.passes() if splits else not breaks)
            answer = wait_for(steady_answer, "the same result of the probe before and after the command", 60)
        except LabError as error:
            self.mismatches.append(f"{fault.name}, {case.kind}, {case.form}: {error}")
            return
        passed = results[-1]
        if splits:
            # Either member may have the traffic.
            wrong = Expected(UNPROVEN, ("vrrp",), NETWORK_HOSTS).mismatch(answer)
            if not any(each["level"] != "ok" and each["check"] in fault.checks for each in answer.findings):
                wrong = f"{wrong or ''} No finding has the cause of the split."
        elif passed == breaks:
            wrong = f"the probe {'passes' if passed else 'fails'} again"
        else:
            wrong = expected.mismatch(answer)
        if locally and not passed and question.local_status(case.edge) == 0 and not question.passes():
            wrong = f"{wrong or ''} The local check on {case.edge.name} says that it works."
        self.outages[case.kind] += not passed
        say(f"{fault.name:45} {case.kind:6} {case.form:9} {answer}{'  WRONG' if wrong else ''}")
        if wrong:
            self.mismatches.append(f"{fault.name}, {case.kind}, {' '.join(question.words)}: {wrong}")

    def test_each_outage_is_named(self):
        faults = [fault for fault in FAULTS if re.search(CHOSEN_FAULTS, fault.name)]
        self.assertTrue(faults, "LAB_FAULTS matches no fault")
        self.assertEqual(set(), {*CHOSEN_KINDS} - {*KINDS}, "LAB_KINDS has an unknown kind")
        random.Random(SEED).shuffle(faults)
        began = time.monotonic()
        with echoing(self.lab.outside, FAR_PORT):
            self.wait_healthy(rewired=True)
            for fault in faults:
                try:
                    self.try_fault(fault)
                except LabError as error:
                    self.mismatches.append(f"{fault.name}: {error}")
                try:
                    self.wait_healthy(fault.rewires or fault.splits)
                except LabError as error:
                    self.mismatches.append(f"{fault.name} was not undone, so no more were tried: {error}")
                    break
        say(f"Seed {SEED}, {time.monotonic() - began:.0f} s. Outages by kind: {dict(self.outages)}")
        if self.mismatches:
            self.fail("\n".join([f"With LAB_SEED={SEED}:", *self.mismatches]))
        if not CHOSEN_FAULTS:
            self.assertEqual([], [kind for kind in CHOSEN_KINDS if self.outages[kind] < 25])
