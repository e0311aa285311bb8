"""The firewall's casts, which come before their commit, and its statuses."""

import re

from l3agent.agent.inbox import HOLD
from l3agent.dataplane.nftables.table import of_feature
from l3agent.errors import ServerError
from tests.functional.support.services import rule
from tests.unit.simulation.fakes import PERIODIC_CALLS, failing
from tests.unit.simulation.story import open_devices
from tests.unit.simulation.world import SimulationTestCase

LISTING = "get_firewall_groups_for_project"


class FirewallTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        self.start()

    def start(self, **options):
        self.build(mode="legacy", extensions=("fwaas_v2",), **options)
        self.one, self.bystander = self.router(), self.router()
        self.group = self.neutron.firewall_group(self.one.interfaces, [rule("allow", "tcp", 1)])
        self.world.start()
        self.world.run_for(30)
        self.assertEqual("ACTIVE", self.group["status"])
        self.line.calls.clear()
        self.host.passes.clear()
        self.neutron.reports.clear()

    def allowed(self, wanted=None):
        (table,) = (wanted or self.host.namespaces[self.one.qrouter]).tables
        rules = (text for part in table.parts for chain in part.chains for text in chain.rules)
        return [int(port) for text in rules for port in re.findall(r"proto-src (\d+)", text)]

    def cast(self, port, **options):
        rules = [rule("allow", "tcp", port)]
        return self.update(self.group, ingress_rule_list=rules, **options)

    def update(self, group, **options):
        return self.neutron.update_group(
            [self.world.agent], group, **{"now": self.world.loop.wall_time} | options
        )

    def is_closed(self):
        return not self.allowed()

    def reported(self):
        return [status for name, status in self.neutron.reports if name == "set_firewall_group_status"]

    def test_a_cast_takes_effect_without_a_call_and_touches_no_other_router(self):
        self.cast(2)
        self.world.run_for(1)
        self.assertEqual(([2], "ACTIVE"), (self.allowed(), self.group["status"]))
        self.assertEqual(
            ["set_firewall_group_status"],
            [name for _, name, _ in self.line.calls if name not in PERIODIC_CALLS],
        )
        self.world.settle()
        self.assertEqual({self.one.qrouter}, {job.name for _, job in self.host.passes})
        self.assertEqual(["ACTIVE"], self.reported())

    def test_no_fetch_brings_the_old_rules_back(self):
        """Neither one that was under way, nor one that is ahead of the commit."""
        self.line.latency = lambda name, arguments: (
            2 * HOLD if name == "get_firewall_group_for_port" else 0.01
        )
        self.world.agent.sync.contact_made("reconnected")
        self.world.run_for(1)
        self.line.latency = lambda name, arguments: 0.01
        changed = self.cast(2, commit=False)
        self.world.run_for(1)
        self.world.classic.network_update({}, network={"id": self.one.interfaces[0].network.id})
        self.world.run_for(HOLD / 2)
        self.group.update(changed)
        self.world.settle()
        history = [self.allowed(job) for _, job in self.host.passes if job.name == self.one.qrouter]
        self.assertEqual([[2]] * len(history), history)
        self.assertEqual("ACTIVE", self.group["status"])

    def test_a_change_that_is_rolled_back_is_undone(self):
        self.cast(2, commit=False)
        self.world.run_for(HOLD + 1)
        self.assertEqual([1], self.allowed())

    def test_each_cast_is_answered_even_if_it_changes_nothing(self):
        for _ in range(3):
            self.cast(1)
            self.world.run_for(1)
        self.assertEqual(["ACTIVE"] * 3, self.reported())

    def test_a_new_port_is_closed_until_an_answer_or_a_cast_tells_its_group(self):
        self.line.fault = failing(ServerError, "get_firewall_group_for_port", LISTING)
        free, joining = (self.one.add_interface(self.neutron.network(f"10.{n}.0.0/24")) for n in (2, 3))
        self.world.notify(self.one)
        self.world.run_for(100)
        self.assertEqual(set(), open_devices(self.host.namespaces[self.one.qrouter]))

        second = self.neutron.firewall_group([joining], [rule("allow", "tcp", 2)])
        self.update(second)
        self.world.run_for(100)
        self.assertEqual(([1, 2], "ACTIVE"), (sorted(self.allowed()), second["status"]))
        self.assertEqual(set(), open_devices(self.host.namespaces[self.one.qrouter]))

        self.line.fault = lambda name, arguments: None
        self.world.settle()
        self.assertEqual({free.device("qr")}, open_devices(self.host.namespaces[self.one.qrouter]))

    def test_a_group_of_other_hosts_is_not_reported(self):
        elsewhere = self.neutron.firewall_group([self.external.port("network:router_interface")])
        self.update(elsewhere)
        self.world.settle()
        self.assertEqual(([], []), (self.reported(), self.host.passes))

    def test_what_was_not_announced_heals_at_the_resync(self):
        self.start(resync_interval=600, plugin=True)
        self.group.update(ports=[], status="PENDING_UPDATE")
        moved = self.neutron.firewall_group(self.one.interfaces, [rule("allow", "tcp", 3)])
        deleted = self.neutron.firewall_group([], status="PENDING_DELETE")
        self.world.run_for(1100)
        self.assertEqual(([3], "INACTIVE", "ACTIVE"), (self.allowed(), self.group["status"], moved["status"]))
        self.assertNotIn(deleted, self.neutron.firewall_groups)

    def test_a_restart_reports_nothing_and_a_router_update_asks_only_about_new_ports(self):
        self.world.start()
        self.world.settle()
        self.line.calls.clear()
        port = self.one.add_interface(self.neutron.network("10.2.0.0/24"))
        self.world.notify(self.one)
        self.world.settle()
        self.assertEqual(
            [port.id], [call["port_id"] for call in self.line.made("get_firewall_group_for_port")]
        )
        self.assertEqual([], self.reported())

    def test_a_change_without_a_cast_takes_effect_within_15_seconds_also_right_after_a_cast(self):
        for pause, enabled in enumerate([False, True] * 10):
            if pause % 3 == 0:
                self.cast(1)
            self.world.run_for(0.1 + pause)
            self.group["admin_state_up"] = enabled
            self.world.run_for(15)
            self.assertEqual(
                (not enabled, "ACTIVE" if enabled else "DOWN"), (self.is_closed(), self.group["status"])
            )
        self.neutron.firewall_group(self.bystander.interfaces, status="INACTIVE")
        self.world.run_for(15)
        self.assertEqual(set(), open_devices(self.host.namespaces[self.bystander.qrouter]))

    def test_with_the_plugin_it_takes_effect_at_once_and_nothing_is_polled(self):
        self.start(plugin=True)
        self.cast(1)
        self.world.run_for(1)
        self.group["admin_state_up"] = False
        self.world.cast("l3agent_firewall", "firewall_group_changed", {"ids": [self.group["id"]]})
        self.world.run_for(0.5)
        self.assertEqual((True, "DOWN"), (self.is_closed(), self.group["status"]))
        self.world.run_for(300)
        self.assertEqual([], self.line.made(LISTING))

    def test_polling_fetches_nothing_that_is_unchanged_and_spares_a_slow_server(self):
        self.world.run_for(100)
        self.assertEqual(set(), {name for _, name, _ in self.line.calls} - set(PERIODIC_CALLS))
        self.line.latency = lambda name, arguments: 5 if name == LISTING else 0.01
        self.line.calls.clear()
        self.world.run_for(550)
        self.assertEqual(
            (10, 1), (len(self.line.made(LISTING)), self.log.output.count("run the server plugin"))
        )

    def test_a_cast_that_a_stream_queue_repeats_opens_nothing(self):
        sent_at, enabled = self.world.loop.wall_time(), dict(self.group)
        self.group["admin_state_up"] = False
        self.world.run_for(1)
        self.world.start()
        self.world.run_for(1)
        self.host.passes.clear()
        for time in (sent_at, sent_at - 1000):
            self.update(enabled, now=lambda time=time: time)
        self.world.settle()
        history = [self.allowed(job) for _, job in self.host.passes if job.name == self.one.qrouter]
        self.assertEqual(([[]] * len(history), "DOWN"), (history, self.group["status"]))

    def test_of_the_hosts_that_share_a_status_the_one_with_an_error_has_the_last_word(self):
        self.group["status"] = "ERROR"
        self.world.run_for(100)
        self.assertEqual([], self.reported())

        self.update(self.group, ingress_rule_list=[rule("log")])
        self.world.run_for(100)
        self.group["status"] = "ACTIVE"
        self.world.run_for(15)
        self.assertEqual("ERROR", self.group["status"])

    def test_the_paths_through_the_jumps_grow_no_faster_than_the_rules(self):
        """Linux 6.1 follows each one as it loads the table."""

        def visited(chains, name):
            targets = (re.search(r"(?:jump|goto) (\S+)", text) for text in chains[name].rules)
            return sum(1 + (visited(chains, target[1]) if target else 0) for target in targets)

        for verdicts in ("full", "stock"):
            self.start(firewall_verdicts=verdicts)
            rules = [rule(("allow", "deny")[number % 2], "tcp", number + 1) for number in range(200)]
            self.update(self.group, ingress_rule_list=rules, egress_rule_list=rules)
            self.world.run_for(1)
            (table,) = self.host.namespaces[self.one.qrouter].tables
            self.assertLess(visited(of_feature("firewall", table.parts).chains, "filter_forwarded"), 30 * 400)
