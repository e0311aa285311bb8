"""A failover with default settings, which does not wait for VRRP's timeout."""

from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import Capture, HaTestCase
from tests.functional.support.operations import operate
from tests.tiers import alone, release

# Pings leave every 10 ms. VRRP's timeout comes no sooner than 4.8 s after the active member's loss.
FEWER_THAN_A_TIMEOUT_LOSES = 300


class FastFailoverTest(HaTestCase):
    def start(self, agents=None, timers=None, **options):
        """The members that are not among `agents` imitate the stock agent's."""
        self.build(timers=timers or {}, **options)
        self.wait_for_traffic()
        self.join()
        for index, host in enumerate(self.members):
            operate(self, host) if agents is None or index in agents else self.imitate_stock(host)

    def wait_until_fit(self, host):
        """And until it has heard who is active."""
        super().wait_until_fit(host)
        self.wait_for_adverts(1)

    def resignations(self, capture):
        return [frame for frame in capture.frames() if frame[23] == 112 and frame[36] == 0]

    def lose(self, host, successor):
        with Pinger(self.vm, FAR[4]) as pinger:
            self.silence(host)
            wait_for(lambda: self.is_active(successor), "the promotion", 20)
            self.wait_for_traffic()
        return pinger

    @alone
    def test_a_lost_host_is_replaced_and_its_return_costs_nothing(self):
        self.start()
        # Each has a turn with the higher address, which would win between equals.
        for old, new in (self.members, self.members[::-1]):
            self.wait_until_fit(new)
            with Stream(self.vm, self.outside, FAR[4], interval=0.002) as stream:
                wait_for(
                    lambda host=new: "ESTABLISHED" in self.edge(host).run("conntrack", "-L"), "the copy", 20
                )
                pinger = self.lose(old, new)
                self.assertLess(pinger.lost, FEWER_THAN_A_TIMEOUT_LOSES, pinger.gaps())
                stream.check()
                wait_equal(
                    self.priority(old) + 1, lambda host=new: self.priority(host), "a higher priority", 20
                )
                with Pinger(self.vm, FAR[4]) as pinger:
                    self.restore(old)
                    self.wait_until_active(new)
                    stream.check()
                self.assertEqual(0, pinger.lost, pinger.gaps())
            wait_equal(50, lambda host=old: self.priority(host), "the usual priority", 20)
        self.first.restart()
        self.assertEqual([], self.first.plan())

    @release
    def test_only_ours_takes_over_in_a_group_with_stock_members_and_a_password(self):
        self.start(agents=[1], members=3, ha_vrrp_auth_password="no#more")
        wait_for(
            lambda: "no active l3agent" in (self.fitness(self.second)[1] or ""), "a test of the uplink", 30
        )
        self.wait_for_adverts(1)
        with Capture(self.edge(self.second)) as heard:
            pinger = self.lose(self.first, self.second)
            self.wait_for_adverts(2)
            self.assertEqual([], [frame for frame in heard.frames() if frame[23] == 112 and frame[36]])
        self.assertLess(pinger.lost, FEWER_THAN_A_TIMEOUT_LOSES, pinger.gaps())

    def cut_off_the_standby(self, keeps_uplink):
        self.start()
        self.wait_until_fit(self.second)
        with Capture(self.second.netns) as sent:
            self.silence(self.second, *[self.neutron.ha_network, self.red] * keeps_uplink)
            wait_for(lambda: self.is_active(self.second), "VRRP's timeout", 20)
            self.assertEqual([], self.resignations(sent))

    @release
    def test_a_standby_without_its_tunnels_waits_for_vrrp(self):
        self.cut_off_the_standby(keeps_uplink=True)

    @release
    def test_a_standby_that_is_cut_off_waits_for_vrrp_and_loses_afterwards(self):
        self.cut_off_the_standby(keeps_uplink=False)
        wait_equal(10, lambda: self.priority(self.second), "a lower priority", 20)
        # It has the higher address.
        self.restore(self.second)
        self.wait_until_active(self.first)
        self.wait_for_traffic()

    @release
    def test_a_host_that_returns_before_the_skew_time_is_over_stays_active(self):
        self.start()
        self.wait_until_fit(self.second)
        with self.no_transition(), Capture(self.second.netns) as sent:
            self.silence(self.first)
            wait_for(lambda: self.resignations(sent), "a resignation", 20, step=0.01)
            self.restore(self.first)
            self.wait_for_adverts(3)

    @release
    def test_a_restart_of_either_agent_causes_no_failover(self):
        self.start()
        self.wait_until_fit(self.second)
        with Capture(self.second.netns) as sent, Pinger(self.vm, FAR[4]) as pinger:
            for host in self.members:
                operate(self, host)
                self.wait_until_fit(self.second)
            self.assertEqual([], self.resignations(sent))
        self.assertEqual((0, True), (pinger.lost, self.is_active(self.first)))

    @release
    def test_a_gateway_that_ignores_probes_makes_nobody_unfit_and_delays_nothing(self):
        self.build(timers={})
        self.outside.run(
            "nft",
            "table arp t { chain c { type filter hook input priority 0; arp saddr ip 0.0.0.0 drop; }; }",
        )
        for host in self.members:
            operate(self, host)
        reason = "the gateway does not answer its probes"
        wait_equal(("unknown", reason), lambda: self.fitness(self.second), "the verdict", 30)
        loaded = self.second.state_path / "ha_confs" / self.router.id / "keepalived.conf.loaded"
        before = loaded.stat().st_mtime
        self.lose(self.first, self.second)
        self.assertNotIn("unfit", self.log.output)
        self.assertEqual(before, loaded.stat().st_mtime)

    @release
    def test_the_option_leaves_it_to_vrrp(self):
        self.start(timers={"l3agent": {"ha_fast_failover": False}})
        self.wait_until_fit(self.second)
        with Capture(self.second.netns) as sent:
            self.lose(self.first, self.second)
            self.assertEqual([], self.resignations(sent))
