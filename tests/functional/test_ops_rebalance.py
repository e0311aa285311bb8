"""`l3agent rebalance`, among three agents."""

import collections

from l3agent.errors import L3AgentError
from l3agent.features.ha import roles
from lab.traffic import Stream
from lab.waiting import wait_equal
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import HaTestCase
from tests.functional.support.operations import ask, operate, run, server_down, use_broker


class RebalanceTest(HaTestCase):
    def holders(self, router):
        return [h.name for h in self.members if router.gateway.ipv4 in h.namespace(router.edge).addresses()]

    def load(self):
        return collections.Counter(name for router in self.neutron.routers for name in self.holders(router))

    def test_it_evens_out_and_moves_one_by_name(self):
        self.build(members=3, ha_conntrackd_enabled=True)
        third = self.members[2]
        for number in range(5):
            self.cloud.router(self.external, hosts=self.members, ha=True, name=f"other-{number}")
        operate(self, self.first)
        wait_equal(
            ["active"] * 6, lambda: [r["ha_state"] for r in ask(self.first, "status")["components"]], "all"
        )
        operate(self, self.second)
        operate(self, third)
        use_broker(self)

        rehearsal = ask(third, "rebalance")
        self.assertEqual(
            [(6, 2), (0, 2), (0, 2)], [(host["before"], host["after"]) for host in rehearsal["hosts"]]
        )
        self.assertEqual({"first": 6}, self.load())
        done = ask(third, "rebalance", "--apply", "--batch", 2)
        self.assertEqual(
            [move | {"result": "moved", "reason": None} for move in rehearsal["moves"]], done["moves"]
        )
        self.assertEqual({"first": 2, "second": 2, "third": 2}, self.load())
        self.assertEqual([], ask(third, "rebalance")["moves"])

        self.neutron.before_call = server_down
        error = self.assertRaises(L3AgentError, run, third, "rebalance")
        self.assertIn("name each with --host", str(error))
        hosts = [word for host in self.members for word in ("--host", host.name)]
        self.wait_for_traffic()
        with Stream(self.vm, self.outside, FAR[4]) as stream:
            # Left to VRRP, the highest address would win each time.
            for name in ("second", "first", "third", "first"):
                self.assertEqual(0, run(third, "rebalance", "router", "--to", name, "--apply", *hosts)[0])
                self.assertEqual([name], self.holders(self.router))
                stream.check()

        run(self.second, "drain", "router")
        third.stop()
        error = self.assertRaises(L3AgentError, run, third, "rebalance", "router", "--to", "second", *hosts)
        self.assertIn("second is drained", str(error))
        self.assertIn("third is left alone", ask(third, "rebalance", *hosts)["notes"][0])

    def test_neither_an_unfit_standby_nor_a_drained_host_gets_a_router(self):
        def targets():
            return {move["to"] for move in ask(self.first, "rebalance")["moves"]}

        def column(host, key):
            return [row[key] for row in ask(host, "status")["components"]]

        self.patch(roles, "_SHORTEST_PERIOD", 1)
        self.build()
        self.cloud.router(self.external, hosts=self.members, ha=True, name="other")
        operate(self, self.first)
        wait_equal(["active"] * 2, lambda: column(self.first, "ha_state"), "both to be active")
        operate(self, self.second)
        use_broker(self)
        wait_equal({"second"}, targets, "a move")

        run(self.second, "drain")
        for name in ("router", "other"):
            run(self.second, "drain", name, "--undo")
        self.assertEqual(set(), targets())
        run(self.second, "drain", "--undo")
        self.assertEqual({"second"}, targets())

        self.silence(self.second, self.external)
        wait_equal(["unfit"] * 2, lambda: column(self.second, "fitness"), "the verdicts")
        done = ask(self.first, "rebalance", "--apply")
        self.assertEqual(([], {"first": 2}), (done["moves"], self.load()))
        self.assertIn("the unfit standbys on second get no router", done["notes"][0])
        error = self.assertRaises(L3AgentError, run, self.first, "rebalance", "router", "--to", "second")
        self.assertIn("second is unfit to take over: the gateway", str(error))
