"""The firewall's casts, which come before their commit, and its statuses."""

from l3agent.agent.core.announcements import HOLD
from l3agent.errors import ServerError
from tests.functional.support.services import rule
from tests.unit.simulation.fakes import failing
from tests.unit.simulation.story import open_devices
from tests.unit.simulation.world import SimulationTestCase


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
        return [int(text.split()[-3]) for text in rules if "proto-src" in text]

    def cast(self, port, **options):
        rules = [rule("allow", "tcp", port)]
        return self.neutron.update_group([self.world.agent], self.group, ingress_rule_list=rules, **options)

    def reported(self):
        return [status for name, status in self.neutron.reports if name == "set_firewall_group_status"]

    def test_a_cast_takes_effect_without_a_call_and_touches_no_other_router(self):
        self.cast(2)
        self.world.run_for(1)
        self.assertEqual(([2], "ACTIVE"), (self.allowed(), self.group["status"]))
        self.assertEqual(
            ["set_firewall_group_status"], [name for _, name, _ in self.line.calls if name != "report_state"]
        )
        self.world.settle()
        self.assertEqual({self.one.qrouter}, {job.name for _, job in self.host.passes})
        self.assertEqual(["ACTIVE"], self.reported())

    def test_no_fetch_brings_the_old_rules_back(self):
        """Neither one that was under way, nor one that is ahead of the commit."""
        self.line.latency = lambda name, arguments: (
            2 * HOLD if name == "get_firewall_group_for_port" else 0.01
        )
        self.world.agent.sync.request_catch_up()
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
        self.line.fault = failing(ServerError, "get_firewall_group_for_port")
        free, joining = (self.one.add_interface(self.neutron.network(f"10.{n}.0.0/24")) for n in (2, 3))
        self.world.notify(self.one)
        self.world.run_for(100)
        self.assertEqual(set(), open_devices(self.host.namespaces[self.one.qrouter]))

        second = self.neutron.firewall_group([joining], [rule("allow", "tcp", 2)])
        self.neutron.update_group([self.world.agent], second)
        self.world.run_for(100)
        self.assertEqual(([1, 2], "ACTIVE"), (sorted(self.allowed()), second["status"]))
        self.assertEqual(set(), open_devices(self.host.namespaces[self.one.qrouter]))

        self.line.fault = lambda name, arguments: None
        self.world.settle()
        self.assertEqual({free.device("qr")}, open_devices(self.host.namespaces[self.one.qrouter]))

    def test_a_group_of_other_hosts_is_not_reported(self):
        elsewhere = self.neutron.firewall_group([self.external.port("network:router_interface")])
        self.neutron.update_group([self.world.agent], elsewhere)
        self.world.settle()
        self.assertEqual(([], []), (self.reported(), self.host.passes))

    def test_what_was_not_announced_heals_at_the_resync(self):
        self.start(resync_interval=600)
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
