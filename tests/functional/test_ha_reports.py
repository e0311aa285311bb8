"""What the server is told of HA states, by whole agents."""

import json
import socket
import threading

from l3agent.errors import ServerUnreachable
from lab.waiting import wait_equal, wait_for
from tests.functional.support.ha import Capture, HaTestCase

MUTE_UNTIL_OUTVOTED = """table ip test {
    set heard { type inet_proto; flags dynamic; }
    chain input { type filter hook input priority 0; ip protocol 112 add @heard { ip protocol }; }
    chain output { type filter hook output priority 0; ip protocol 112 ip protocol != @heard drop; }
}"""


class HaReportsTest(HaTestCase):
    def reported(self, host):
        return [
            report["states"][self.router.id]
            for name, report in self.neutron.reports
            if name == "update_ha_routers_states" and report["host"] == host.name
        ]

    def wait_until_known(self, active, standby):
        expected = {active.name: "active", standby.name: "standby"}
        wait_equal(expected, lambda: self.router.ha_states, "the server's view", 30)

    def start_agents(self):
        for host in (self.first, self.second):
            host.restart()
            host.start_agent()

    def test_transitions_are_reported_even_if_no_agent_saw_them(self):
        self.build()
        self.start_agents()
        self.wait_until_known(self.first, self.second)
        self.fail_over(self.first, self.second)
        self.wait_until_known(self.second, self.first)
        self.assertEqual(["active", "standby"], self.reported(self.first))
        self.first.restart()
        self.second.restart()
        self.fail_over(self.second, self.first)
        self.start_agents()
        self.wait_until_known(self.first, self.second)

    def test_a_held_report_is_not_overtaken_and_a_failed_one_is_repeated(self):
        self.build()
        self.start_agents()
        self.wait_until_known(self.first, self.second)
        held, go_on, failed = threading.Event(), threading.Event(), threading.Event()
        self.addCleanup(go_on.set)

        def disturb(name, arguments):
            if name == "update_ha_routers_states" and arguments["host"] == "second":
                if not held.is_set():
                    held.set()
                    go_on.wait(60)
                elif not failed.is_set():
                    failed.set()
                    raise ServerUnreachable("the broker is away")

        self.neutron.before_call = disturb
        self.fail_over(self.first, self.second)
        self.assertTrue(held.wait(30))
        self.fail_over(self.second, self.first)
        go_on.set()
        wait_equal(["standby", "active", "standby"], lambda: self.reported(self.second), "the reports", 30)
        self.wait_until_known(self.first, self.second)

    def test_a_passing_winner_is_not_reported(self):
        self.build()
        self.start_agents()
        self.wait_until_known(self.first, self.second)
        # Only a slow machine would make the passing role last as long as the real hold time.
        self.second.agent.ha_reports.hold_time = 600
        device = self.router.ha_ports["second"].device("ha")
        self.edge(self.second).ip(f"address add 169.254.0.1/24 dev {device}")
        wait_for(lambda: self.log.output.count("is active") == 2, "the agent to notice", 20)
        self.edge(self.second).ip(f"address delete 169.254.0.1/24 dev {device}")
        wait_equal(["standby", "standby"], lambda: self.reported(self.second), "the reports", 20)
        wait_equal(set(), lambda: self.virtual_addresses(self.second), "a standby's addresses", 20)

    def test_switches_that_learnt_the_loser_last_are_set_right(self):
        self.build()
        self.start_agents()
        self.fail_over(self.first, self.second)
        self.wait_for_traffic()
        # A late frame of the old member's. The floating IP's VM is silent, so nothing else corrects it.
        gateway = self.router.gateway
        with self.edge(self.first).socket(socket.AF_PACKET, socket.SOCK_RAW) as late:
            late.bind((gateway.device("qg"), 0))
            late.send(b"\xff" * 6 + late.getsockname()[4] + b"\x88\xb5" + bytes(46))
        right = self.cloud.trunk(self.second, self.external)

        def learnt():
            entries = json.loads(self.cloud.fabric.run("bridge", "-json", "fdb", "show"))
            return [entry["ifname"] for entry in entries if entry["mac"] == gateway.mac]

        with Capture(self.outside) as capture:
            wait_for(lambda: gateway.ipv4 in capture.announced(), "the active member to speak again", 20)
        self.assertEqual([right], learnt())

    def test_the_survivor_of_a_split_brain_announces_itself_and_is_reported_again(self):
        self.build()
        self.start_agents()
        self.wait_until_known(self.first, self.second)
        # Of equal members the higher address survives, and that is `second`.
        self.fail_over(self.first, self.second)
        self.wait_until_known(self.second, self.first)
        cable = self.cloud.trunk(self.first, self.neutron.ha_network)
        self.cloud.fabric.ip(f"link set {cable} down")
        wait_equal("active", lambda: self.router.ha_states["first"], "the split", 20)
        before = len(self.reported(self.second))
        # The worse order: the loser hears the survivor first, so only its parting advert gets through.
        self.edge(self.first).run("nft", "-f", "-", stdin=MUTE_UNTIL_OUTVOTED)
        with Capture(self.outside) as capture:
            self.cloud.fabric.ip(f"link set {cable} up")
            self.wait_until_active(self.second)
            wait_for(lambda: self.floating.address in capture.announced(), "the announcement", 20)
        wait_for(lambda: self.reported(self.second)[before:] == ["active"], "the survivor's report", 20)
        self.wait_until_known(self.second, self.first)
        self.wait_for_traffic()
