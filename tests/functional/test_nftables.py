"""Our nftables tables against a real kernel: they converge, and any change by hand is found and undone."""

import json
import os
import random
import subprocess
import time
import uuid
from pathlib import Path

import testtools
from msgspec.structs import replace

from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables import library
from l3agent.dataplane.nftables.driver import Netfilter
from l3agent.dataplane.nftables.session import NetfilterSocket
from l3agent.errors import DataplaneError
from l3agent.features import conntrack_helper
from l3agent.model.values import Resource
from l3agent.threads import WatchedThreads
from tests.unit.nftables import samples
from tests.unit.nftables.samples import (
    HELPERS,
    arbitrary,
    floating,
    tables,
    unknown,
    with_features,
)

PLAIN, FULL = tables(samples.PLAIN), with_features(samples.FULL)
Q, N = "inet l3agent-feature-qos", "inet l3agent-feature-ndp_proxy"
T = "inet l3agent"
# What the first release wrote for FULL.
FORMAT_1 = Path(__file__).parent / "support/released/table.nft"
BY_HAND = {
    "flush ruleset": "inet l3agent",
    f"flush table {T}": "source_nat",
    f"add table {T} {{ flags dormant; }}": "dormant",
    f"flush chain {T} into_ipv4_scope_0": "into_ipv4_scope_0",
    f"insert rule {T} forward accept": "forward",
    f'add rule {T} source_nat counter comment "mine"': "source_nat",
    f"add chain {T} forward {{ policy drop; }}": "policy in chain forward",
    f"delete chain {Q} limit_egress": "limit_egress",
    f"delete table {N}": "ndp_proxy",
    "add table inet l3agent-feature-gone": "remove nft table inet l3agent-feature-gone",
    f"add chain {T} my_chain {{ type filter hook forward priority 0; policy drop; }}": "my_chain",
    f"add chain {T} Odd": "Odd",
    f"add counter {T} seen": "counter",
    f"add set {T} my_set {{ type ether_addr; }}": "my_set",
    f"delete element {T} floating_targets {{ 198.18.0.2 }}": "198.18.0.2",
    f"add element {T} floating_sources {{ 10.9.9.9 : 198.18.9.9 }}": "10.9.9.9",
    f"flush map {T} default_source; add element {T} default_source {{ ipv4 : 198.18.9.9 }}": "was 198.18.9.9",
    f'add element {T} ipv4_scope_1 {{ "x }}; y" }}': "ipv4_scope_1",
    f'add element {N} ndp_published {{ 2001:db8:1::6 comment "mine" }}': "ndp_published",
    f"add element {N} ndp_subnets {{ 2001:db8:2::1-2001:db8:2::9 }}": "ndp_subnets",
    f"flush map {T} forwarded_ranges": "1024-2047",
    f"flush map {Q} ingress_limits": "ingress_limits",
    f"flush map {Q} ingress_limits; delete limit {Q} ingress_203.0.113.9_125000_0; "
    f"add limit {Q} ingress_203.0.113.9_125000_0 {{ rate over 9 mbytes/second; }}": "wrong limit",
}


def nft(namespace, *arguments):
    with netns.entered(namespace):
        return subprocess.run(["nft", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def ruleset(namespace):
    """By the `nft` program, without what depends on history: handles, and the order of all but rules."""
    found = {}
    for entry in json.loads(nft(namespace, "-j", "list", "ruleset"))["nftables"][1:]:
        ((kind, body),) = entry.items()
        del body["handle"]
        body.get("elem", []).sort(key=str)
        found.setdefault((kind, body.get("table"), body.get("chain") or body["name"]), []).append(body)
    return found


def generation(namespace):
    with netns.entered(namespace) as inside:
        netlink = NetfilterSocket(inside)
    try:
        return netlink.generation()
    finally:
        netlink.close()


class NftablesTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.assertEqual("1", os.environ.get("L3AGENT_ISOLATED"), "run this under tools/isolate")
        self.restart()
        self.name = self.namespace()

    def restart(self):
        self.netfilter = Netfilter(WatchedThreads())
        self.addCleanup(self.netfilter.close)

    def namespace(self):
        name = f"qrouter-{uuid.uuid4()}"
        netns.create(name)
        self.addCleanup(netns.remove, name)
        return name

    def apply(self, wanted, name=None):
        name = name or self.name
        with netns.entered(name) as inside:
            changes = self.netfilter.plan(inside, wanted)
            for change in changes:
                change.run()
            errors = []
            for change in self.netfilter.plan_late(inside):
                try:
                    change.run()
                except DataplaneError as error:
                    errors.append(str(error))
                changes.append(change)
        if errors:
            raise DataplaneError("; ".join(errors))
        return [f"{change.action} {change.kind} {change.what}" for change in changes]

    def fresh(self, wanted):
        name = self.namespace()
        self.apply(wanted, name)
        return ruleset(name)

    def test_a_second_pass_and_a_restart_write_nothing(self):
        self.apply(FULL)
        before = generation(self.name)
        self.assertEqual([], self.apply(FULL))
        self.restart()
        self.assertEqual([], self.apply(FULL))
        self.assertEqual(before, generation(self.name))

    def test_planning_writes_nothing_and_agrees_with_the_plan_for_a_missing_namespace(self):
        with netns.entered(self.name) as inside:
            planned = [change.what for change in self.netfilter.plan(inside, FULL)]
        self.assertEqual({}, ruleset(self.name))
        self.assertIn("floating_targets 198.18.0.2 : 10.1.0.2", planned)
        self.assertEqual(planned, [change.what for change in self.netfilter.plan_fresh(FULL)])

    def test_one_more_floating_ip_among_a_thousand_is_three_elements_in_one_transaction(self):
        many = tuple(floating(number) for number in range(1001))
        self.apply(tables(replace(samples.PLAIN, floating=many[:-1])))
        before = generation(self.name)
        self.assertEqual(
            [
                "add nft element floating_targets 198.18.4.1 : 10.1.4.1",
                "add nft element floating_sources 10.1.4.1 : 198.18.4.1",
                "add nft element floating_fixed_ips 10.1.4.1",
            ],
            self.apply(tables(replace(samples.PLAIN, floating=many))),
        )
        self.assertEqual(before + 1, generation(self.name))

    def test_the_rules_do_not_grow_with_the_floating_ips(self):
        def rules(count):
            listed = self.fresh(
                tables(replace(samples.PLAIN, floating=tuple(floating(number) for number in range(count))))
            )
            return {key: value for key, value in listed.items() if key[0] == "rule"}

        self.assertEqual(rules(1), rules(1000))

    def test_any_change_by_hand_is_named_and_undone(self):
        self.apply(FULL)
        right = ruleset(self.name)
        for command, words in BY_HAND.items():
            nft(self.name, command)
            self.assertIn(words, "\n".join(self.apply(FULL)), command)
            self.assertEqual(right, ruleset(self.name), command)
            self.assertEqual([], self.apply(FULL), command)

    def test_a_change_by_hand_between_plan_and_write_is_found_by_the_next_plan(self):
        self.apply(PLAIN)
        with netns.entered(self.name) as inside:
            changes = self.netfilter.plan(inside, FULL)
            nft(self.name, f"flush map {T} floating_targets")
            changes[0].run()
        self.apply(FULL)
        self.assertEqual(self.fresh(FULL), ruleset(self.name))

    def test_a_table_deleted_between_plan_and_write_is_built_whole(self):
        self.apply(PLAIN)
        with netns.entered(self.name) as inside:
            changes = self.netfilter.plan(inside, FULL)
            nft(self.name, "flush ruleset")
            changes[0].run()
        self.apply(FULL)
        self.assertEqual(self.fresh(FULL), ruleset(self.name))

    def test_a_new_namespace_of_the_same_name_and_generation_is_not_mistaken_for_the_old(self):
        self.apply(PLAIN)
        right, before = ruleset(self.name), generation(self.name)
        netns.remove(self.name)
        netns.create(self.name)
        nft(self.name, f"add table {T}")
        self.assertEqual(before, generation(self.name))
        self.apply(PLAIN)
        self.assertEqual(right, ruleset(self.name))

    def test_any_history_ends_like_a_fresh_build(self):
        rng = random.Random(5)
        for step in range(30):
            wanted = arbitrary(rng)
            if rng.random() < 0.3:
                self.restart()
            self.apply(wanted)
            self.assertEqual(self.fresh(wanted), ruleset(self.name), f"step {step}: {wanted}")

    def test_what_is_unknown_is_kept(self):
        self.apply(FULL)
        self.assertEqual([], self.apply(unknown(samples.FULL)))
        self.restart()
        self.assertEqual([], self.apply(unknown(samples.FULL)))
        nft(self.name, f"flush chain {T} arrival; add chain {T} Odd")
        self.apply(unknown(replace(samples.FULL, floating=())))
        self.assertEqual(self.fresh(with_features(replace(samples.FULL, floating=()))), ruleset(self.name))

    def test_what_cannot_be_installed_is_named_and_the_rest_is_applied(self):
        missing = conntrack_helper.table_part("no-such", "tcp", 7, Resource("conntrack helper", "seventh"))
        for _ in range(2):
            self.apply(with_features(samples.FULL, (*HELPERS, missing)))
            self.assertEqual(["seventh"], [item.id for item in self.netfilter.left_out(self.name)])
            self.assertEqual(self.fresh(FULL), ruleset(self.name))
            self.restart()
        self.assertEqual([], self.apply(FULL))

    def test_a_refused_part_that_is_no_tenants_resource_fails_the_pass(self):
        wanted = with_features(samples.FULL, (*HELPERS, conntrack_helper.table_part("no-such", "tcp", 7)))
        error = str(self.assertRaises(DataplaneError, self.apply, wanted))
        self.assertIn("conntrack helper no-such on tcp 7", error)
        self.assertEqual(self.fresh(FULL), ruleset(self.name))

    def test_a_filter_whose_data_is_unknown_starts_closed(self):
        self.apply(unknown(samples.PLAIN))
        self.assertIn("2001:db8:1::/64", nft(self.name, f"list set {N} ndp_subnets"))
        self.assertNotIn("elements", nft(self.name, f"list set {N} ndp_published"))

    def test_the_features_leave_a_table_of_format_1_in_one_transaction_once_all_are_known(self):
        nft(self.name, "--file", str(FORMAT_1))
        released, before = ruleset(self.name), generation(self.name)
        self.assertIn(
            "stays until", str(self.assertRaises(DataplaneError, self.apply, unknown(samples.FULL)))
        )
        self.assertEqual(released, ruleset(self.name))
        self.apply(FULL)
        self.assertEqual((self.fresh(FULL), before + 1), (ruleset(self.name), generation(self.name)))

    def test_a_huge_table_is_written_and_read_without_the_shared_library(self):
        huge = tables(replace(samples.PLAIN, floating=tuple(floating(number) for number in range(4000))))
        self.apply(PLAIN)
        self.restart()
        self.apply(PLAIN)
        self.patch(library.Context, "_run", None)
        self.apply(huge)
        nft(self.name, "add table inet other")
        self.assertEqual([], self.apply(huge))
        self.assertIn("198.18.15.250 : 10.1.15.250", nft(self.name, f"list map {T} floating_targets"))

    def test_a_write_outside_the_namespace_is_refused(self):
        with netns.entered(self.name) as inside:
            changes = self.netfilter.plan(inside, FULL)
        self.assertIn("is not in", str(self.assertRaises(RuntimeError, changes[0].run)))

    def test_other_tables_are_left_alone(self):
        nft(self.name, "add table ip l3agent; add table inet vpn; add chain inet vpn mine")
        tables = ("list table ip l3agent", "list table inet vpn")
        before = [nft(self.name, table) for table in tables]
        self.apply(FULL)
        nft(self.name, f"add chain {T} Odd")
        self.apply(PLAIN)
        self.assertEqual(before, [nft(self.name, table) for table in tables])

    def test_no_descriptor_stays_open(self):
        self.apply(PLAIN)
        self.netfilter.close()
        self.restart()
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(5):
            self.apply(FULL, self.namespace())
        deadline = time.monotonic() + 20
        while len(os.listdir("/proc/self/fd")) > before and time.monotonic() < deadline:
            time.sleep(0.02)
        self.assertLessEqual(len(os.listdir("/proc/self/fd")), before)
