"""Draining hands routers to live peers, and never takes a router's last member away."""

import sys

from l3agent.dataplane import vrrp_peers
from lab.traffic import Pinger
from lab.waiting import wait_equal
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import HaTestCase
from tests.functional.support.operations import ask, operate


def ha_state(host):
    return next(row["ha_state"] for row in ask(host, "status")["components"] if row["ha_state"])


def outcomes(host, *arguments):
    return {row["name"]: (row["result"], row["reason"]) for row in ask(host, "drain", *arguments)["routers"]}


class DrainTest(HaTestCase):
    def test_at_default_timers(self):
        self.build(timers={})
        self.cloud.router(self.external, hosts=[self.first], name="single")
        operations = operate(self, self.first)
        operate(self, self.second)
        self.wait_for_traffic()
        wait_equal("active", lambda: ha_state(self.first), "the state")
        with Pinger(self.vm, FAR[4]) as pinger:
            results = outcomes(self.first)
            self.assertTrue(self.is_active(self.second))
            self.wait_for_traffic()
        self.assertEqual(
            {"router": ("drained", None), "single": ("stays", "it is not an HA router")}, results
        )
        print(f"drain lost {pinger.longest_gap:.2f} s", file=sys.stderr)
        # A peer that had to wait for a timeout would take 6.8 s.
        self.assertLess(pinger.longest_gap, 4)
        self.assertIn("standby", ask(self.first, "trace", "router", self.vm.ipv4, FAR[4])["reason"])

        # The peer is there and answers ARP, but is drained.
        wait_equal("active", lambda: ha_state(self.second), "the state")
        with Pinger(self.vm, FAR[4]) as pinger:
            self.assertEqual({"router": ("stays", "no live peer")}, outcomes(self.second))
        self.assertEqual(0, pinger.lost)

        operations.close()
        operate(self, self.first)
        wait_equal("drained", lambda: ha_state(self.first), "the drain to outlast the restart")
        self.assertEqual({"router": ("rejoined", None)}, outcomes(self.first, "--undo"))
        self.assertEqual({"router": ("drained", None)}, outcomes(self.second))
        self.assertTrue(self.is_active(self.first))


class FailedTakeoverTest(HaTestCase):
    distributed = True

    def test_it_rejoins_if_no_peer_takes_over(self):
        self.build()
        self.join()
        operate(self, self.first)
        find = vrrp_peers.with_live_peer

        def peer_fails_after_answering(members, seconds):
            found = find(members, seconds)
            self.set_ha_link(self.second, "down")
            return found

        self.patch(vrrp_peers, "with_live_peer", peer_fails_after_answering)
        reason = "no peer took over, so it has rejoined its group"
        self.assertEqual({"router": ("stays", reason)}, outcomes(self.first))
        self.wait_until_active(self.first)
        self.wait_for_traffic()
