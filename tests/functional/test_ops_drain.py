"""Draining hands routers to live peers, and never takes a router's last member away."""

from l3agent.errors import L3AgentError
from l3agent.model import drain_report
from lab.traffic import Pinger
from lab.waiting import wait_equal
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import HaTestCase
from tests.functional.support.operations import ask, ha_state, operate, run, server_down, use_broker
from tests.tiers import release


def outcomes(host, *arguments):
    return {row["name"]: (row["result"], row["reason"]) for row in ask(host, "drain", *arguments)["routers"]}


class DrainTest(HaTestCase):
    def start(self, **options):
        self.build(**options)
        for host in self.members:
            operate(self, host)
        self.wait_for_traffic()
        wait_equal("active", lambda: ha_state(self.first), "the state")

    @release
    def test_at_default_timers_with_a_password_and_no_server(self):
        self.start(timers={}, ha_vrrp_auth_password="longer-than-eight")
        single = self.cloud.router(self.external, hosts=[self.first], name="single")
        self.cloud.notify(single)
        not_ha = {"single": ("stays", "it is not an HA router")}
        self.assertEqual({"router": ("would drain", None)} | not_ha, outcomes(self.first, "--dry-run"))
        self.assertTrue(self.is_active(self.first))

        self.neutron.before_call = server_down
        self.assertEqual(("would drain", None), outcomes(self.first, "--dry-run")["router"])
        self.assertEqual("would try", outcomes(self.second, "--dry-run")["router"][0])
        with Pinger(self.vm, FAR[4]) as ipv4, Pinger(self.vm, FAR[6]) as ipv6:
            self.assertEqual({"router": ("drained", None)} | not_ha, outcomes(self.first))
            self.assertEqual((False, True), (self.is_active(self.first), self.is_active(self.second)))
            self.assertIn(self.router.gateway.ipv4, self.virtual_addresses(self.second))
            self.wait_for_traffic()
        # To resign first would cost the skew time, which is 80 pings. A lost solicitation costs 100.
        self.assertLess(ipv4.lost, 60, ipv4.gaps())
        self.assertLess(ipv6.lost, 300, ipv6.gaps())
        self.assertEqual(
            (set(), set()), (self.virtual_addresses(self.first), self.virtual_routes(self.first))
        )
        self.assertIn("standby", ask(self.first, "trace", "router", self.vm.ipv4, FAR[4])["reason"])

        # The peer is there and answers ARP, but is drained.
        wait_equal("active", lambda: ha_state(self.second), "the state")
        keepalived = self.keepalived(self.second)
        with Pinger(self.vm, FAR[4]) as pinger:
            self.assertEqual({"router": ("stays", "no live peer")}, outcomes(self.second))
        self.assertEqual((0, keepalived), (pinger.lost, self.keepalived(self.second)))

        self.first.restart()
        self.first.start_agent(wait=False, sockets=True)
        wait_equal("drained", lambda: ha_state(self.first), "the drain to outlast the restart")
        self.assertEqual({"router": ("rejoined", None)}, outcomes(self.first, "--undo"))
        self.assertNotIn(None, self.keepalived(self.first))
        self.assertTrue(self.is_active(self.second))
        self.assertEqual({"router": ("drained", None)}, outcomes(self.second))
        self.assertTrue(self.is_active(self.first))

    def test_undo_takes_nothing_back_and_a_dry_run_sees_a_drained_peer(self):
        self.start()
        self.assertEqual({"router": ("drained", None)}, outcomes(self.second))
        self.assertEqual({"router": ("stays", "no live peer")}, outcomes(self.first, "--dry-run"))
        self.assertEqual({"router": ("would rejoin", None)}, outcomes(self.second, "--undo", "--dry-run"))
        self.assertEqual((None, None), self.keepalived(self.second))
        # It has the higher address, with which it would win an election.
        with self.no_transition():
            self.assertEqual(0, run(self.second, "drain", "--undo")[0])
            self.wait_for_adverts(10)

    def reported(self, host):
        """The `configurations` of the host's last heartbeat."""
        states = (state for name, state in self.neutron.reports if name == "report_state")
        return [state["configurations"] for state in states if state["host"] == host.name][-1]

    def test_a_host_is_closed_from_elsewhere_and_the_server_learns_of_it_when_it_can(self):
        def is_open():
            return drain_report.admits(self.reported(self.second), "any router")

        self.start()
        use_broker(self)
        remotely = ("--host", "second")
        self.assertEqual({"router": ("would drain", None)}, outcomes(self.first, *remotely, "--dry-run"))
        self.assertEqual({"router": ("drained", None)}, outcomes(self.first, *remotely, "router"))
        self.assertEqual(((None, None), True), (self.keepalived(self.second), is_open()))
        wait_equal(
            True,
            lambda: drain_report.member_is_drained(self.reported(self.second), self.router.id),
            "the report",
        )
        error = self.assertRaises(L3AgentError, run, self.first, "drain", *remotely, "nothing")
        self.assertIn("second: this host has no router 'nothing'", str(error))

        self.neutron.before_call = server_down
        (note,) = ask(self.second, "drain")["notes"]
        self.assertIn("the server may schedule new routers here until the agent reaches it", note)
        self.neutron.before_call = lambda name, arguments: None
        wait_equal(False, is_open, "the server to be told")

        self.second.stop()
        error = self.assertRaises(L3AgentError, run, self.first, "drain", *remotely)
        self.assertIn("no l3agent answers on second", str(error))
        self.neutron.reports.clear()
        self.neutron.disabled.add("second")
        operate(self, self.second)
        first, *_ = (
            state for name, state in self.neutron.reports if name == "report_state" and "start_flag" in state
        )
        self.assertFalse(drain_report.admits(first["configurations"], "any router"))
        wait_equal(
            True, lambda: ask(self.second, "status")["disabled"], "the agent to know that it is disabled"
        )
        self.assertRegex(
            run(self.second, "status")[1], "^ready, but the agent is disabled.*; the host is drained"
        )

        self.assertEqual({"router": ("rejoined", None)}, outcomes(self.first, *remotely, "--undo"))
        self.assertEqual((True, False), (is_open(), ask(self.second, "status")["drained"]))
        self.assertNotIn(None, self.keepalived(self.second))

    def test_undo_says_so_if_keepalived_cannot_start(self):
        self.start()
        outcomes(self.second)
        self.router.ha_ports["second"].status = "DOWN"
        self.cloud.notify(self.router)
        result, reason = outcomes(self.second, "--undo")["router"]
        self.assertEqual("failed", result)
        self.assertIn("when its HA port is wired", reason)
        wait_equal("unwired", lambda: ha_state(self.second), "the state")
        self.router.ha_ports["second"].status = "ACTIVE"
        self.cloud.notify(self.router)
        self.assertEqual("standby", ha_state(self.second))

    @release
    def test_under_ah_the_peer_takes_over_by_its_timeout(self):
        self.start(timers={}, ha_vrrp_advert_int=1, ha_vrrp_auth_type="AH", ha_vrrp_auth_password="secret")
        self.assertEqual({"router": ("drained", None)}, outcomes(self.first))
        self.assertTrue(self.is_active(self.second))
        self.wait_for_traffic()


class FailedTakeoverTest(HaTestCase):
    distributed = True

    def test_an_unfit_peer_gets_nothing_and_an_untested_one_gives_it_back(self):
        self.build()
        other = self.cloud.router(self.external, hosts=self.members, ha=True, name="second in line")
        operate(self, self.first)
        wait_equal(
            True, lambda: other.gateway.ipv4 in self.first.namespace(other.edge).addresses(), "the other"
        )
        operate(self, self.second)
        self.wait_for_traffic()
        self.silence(self.second, self.external)
        port = self.router.gateway.device("qg")
        rehearsed = outcomes(self.first, "--dry-run")
        reason = f"the standby on second is unfit: the gateway 203.0.113.1 does not answer on {port}"
        self.assertEqual((("stays", reason), rehearsed), (rehearsed["router"], outcomes(self.first)))

        # Without its agent, it is as silent about itself as a stock standby.
        self.second.stop()
        untested = ("would try", "its successor is untested: no standby has reported on itself")
        self.assertEqual(untested, outcomes(self.first, "--dry-run")["router"])
        status, text = run(self.first, "drain", "--batch", "1")
        self.assertEqual(1, status)
        self.assertRegex(text, f"router +active +undone .*does not answer on {port}")
        self.assertRegex(text, "second in line +active +stays +not tried")
        self.assertIn(other.gateway.ipv4, self.first.namespace(other.edge).addresses())
        self.wait_until_active(self.first)
        self.wait_for_traffic()

    def test_a_host_that_has_lost_its_own_uplink_can_be_drained(self):
        self.build()
        self.join()
        operate(self, self.first)
        self.cloud.fabric.ip(f"link set {self.cloud.trunk(self.first, self.external)} down")
        self.assertEqual({"router": ("drained", None)}, outcomes(self.first))
        self.wait_for_traffic()
