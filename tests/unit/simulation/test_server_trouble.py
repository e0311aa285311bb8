"""A server that is slow, fails or is away."""

from l3agent.errors import ServerError, ServerTimeout, ServerUnreachable
from tests.unit.simulation.fakes import failing
from tests.unit.simulation.world import HOST, SimulationTestCase


class SlowServerTest(SimulationTestCase):
    def test_the_host_syncs_whichever_method_outlasts_the_timeout(self):
        for plugin in (False, True):
            self.start(plugin, None)
            for method in {name for _, name, _ in self.line.calls}:
                router = self.start(plugin, method)
                self.assertTrue(self.world.agent.synced, method)
                self.assertEqual("ACTIVE", router.floating_ips[0].status, method)

    def start(self, plugin, slow):
        world = self.build(plugin=plugin, extensions=("fip_qos", "conntrack_helper"))
        router = self.router(1, distributed=True, ha=True)
        router.floating_ips[0].qos_policy_id = self.neutron.qos_policy(egress=1000)
        self.line.latency = lambda name, arguments: 200 if name == slow else 0.01
        world.start()
        world.run_for(2500)
        return router

    def test_an_idle_agent_notices_the_plugin_within_a_minute_and_says_so(self):
        def reported():
            return self.line.made("report_state")[-1]["agent_state"]["agent_state"]["configurations"][
                "protocol"
            ]

        world = self.build()
        world.start()
        world.settle()
        self.assertEqual(("classic", 0), (reported(), len(self.neutron.refused)))
        self.neutron.plugin = True
        world.run_for(60)
        self.assertTrue(world.agent.core.has_plugin)
        world.run_for(31)
        self.assertEqual("per-component", reported())

    def test_an_ha_report_that_times_out_but_is_carried_out_is_not_sent_again(self):
        world = self.build()
        routers = [self.router(ha=True) for _ in range(20)]
        world.start()
        world.settle()
        self.line.calls.clear()
        self.line.latency = lambda name, arguments: 5000 if name == "update_ha_routers_states" else 0.01
        for router in routers:
            self.host.set_role(router.edge, True)
        world.run_for(3600)
        self.assertEqual(1, len(self.line.made("update_ha_routers_states")))
        self.assertEqual({"active"}, {router.ha_states[HOST] for router in routers})

    def test_an_ha_report_that_is_never_carried_out_comes_ever_more_slowly(self):
        world = self.build()
        router = self.router(ha=True)
        world.start()
        world.settle()
        self.line.calls.clear()
        self.line.fault = failing(ServerTimeout, "update_ha_routers_states")
        self.host.set_role(router.edge, True)
        world.run_for(3600)
        self.assertLess(len(self.line.made("update_ha_routers_states")), 12)
        self.line.fault = lambda name, arguments: None
        world.run_for(1300)
        self.assertEqual("active", router.ha_states[HOST])

    def test_a_failure_to_rewire_ha_ports_holds_back_keepalived_alone_and_not_for_ever(self):
        world = self.build()
        plain, ha = self.router(1), self.router(ha=True)
        self.line.fault = failing(ServerError, "update_all_ha_network_port_statuses")
        world.start()
        world.run_for(1)
        self.assertEqual("ACTIVE", plain.floating_ips[0].status)
        self.assertFalse(self.host.namespaces[ha.qrouter].vrrp.may_start)
        world.run_for(30)
        self.assertTrue(self.host.namespaces[ha.qrouter].vrrp.may_start)

    def test_the_drivers_errors_never_put_the_heartbeat_off(self):
        world = self.build()
        world.start()
        for _ in range(300):
            world.run_for(1)
            world.agent.heartbeat.connection_troubled()
        beats = [time for time, name, _ in self.line.calls if name == "report_state"]
        self.assertLess(
            max(later - earlier for earlier, later in zip(beats, [*beats[1:], 300], strict=True)), 31
        )


class RestartDuringAnOutageTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        self.build()
        self.one = self.router(1, distributed=True, ha=True)
        self.world.start()
        self.world.settle()
        self.built = dict(self.host.namespaces)
        self.line.fault = failing(ServerUnreachable)

    def test_saved_routers_are_repaired_but_feed_no_report(self):
        self.host.damaged.update(self.built)
        self.world.start()
        self.line.calls.clear()
        self.world.run_for(5)
        self.assertEqual((set(), self.built), (self.host.damaged, self.host.namespaces))
        self.host.damage(self.one.qrouter)
        self.host.set_role(self.one.snat, True)
        self.world.run_for(1)
        self.assertEqual(set(), self.host.damaged)
        self.world.run_for(600)
        self.assertEqual({"report_state"}, {name for _, name, _ in self.line.calls})
        self.assertFalse(self.world.agent.synced)

    def test_the_servers_word_replaces_them(self):
        self.world.start()
        self.world.run_for(60)
        self.neutron.routers.clear()
        self.line.fault = lambda name, arguments: None
        self.world.settle()
        self.assertEqual(({}, {}), (self.host.namespaces, self.world.saved))

    def test_they_build_no_namespace_that_was_gone_at_the_start(self):
        self.host.namespaces.clear()
        self.world.start()
        self.world.run_for(600)
        self.assertEqual({}, self.host.namespaces)


class SilentTopicTest(SimulationTestCase):
    def test_a_silent_vpn_plugin_is_waited_for_once_and_its_return_is_noticed(self):
        world = self.build(extensions=("vpnaas",), sync_batch_size=8)
        routers = [self.router(floating_ips=1, distributed=bool(number % 2)) for number in range(40)]
        connection = self.neutron.site_connection(*routers[:2], ["10.1.0.0/16"], ["10.2.0.0/16"])
        self.line.dead_topics["ipsec_driver"] = ServerTimeout
        world.start()
        # The first two batches are in flight together, and the second has a doubled timeout.
        world.run_for(130)
        self.assertTrue(world.agent.synced)
        self.assertTrue(all(self.host.namespaces[router.qrouter].fip_link for router in routers[1::2]))

        for router in routers:
            added = router.add_floating_ip(self.neutron.port(router.interfaces[0].network, HOST))
            world.notify(router)
            world.run_for(2)
            self.assertEqual("ACTIVE", added.status)
            world.run_for(30)

        self.line.dead_topics.clear()
        world.run_for(700)
        self.assertEqual(("ACTIVE", {}), (connection["status"], world.agent.tracker.fetch_errors))

    def test_a_topic_that_is_back_is_tried_while_a_fetch_waits_for_a_dead_one(self):
        world = self.build(plugin=True, extensions=("fwaas_v2", "vpnaas"))
        self.line.dead_topics["q-firewall-plugin"] = ServerTimeout
        world.start()
        # Only a distributed component is here, which has no use for the VPN's topic.
        elsewhere = self.router(floating_ips=1, distributed=True)
        elsewhere.hosts = []
        world.notify(elsewhere)
        world.run_for(1000)

        router = self.router()
        connection = self.neutron.site_connection(router, elsewhere, ["10.1.0.0/16"], ["10.2.0.0/16"])
        self.line.dead_topics["ipsec_driver"] = ServerTimeout
        world.notify(router)
        world.run_for(1)
        del self.line.dead_topics["ipsec_driver"]
        world.run_for(70)
        self.assertEqual("ACTIVE", connection["status"])


class SlowAnswerTest(SimulationTestCase):
    def test_a_floating_ip_that_moves_twice_is_active_though_the_older_answer_comes_last(self):
        world = self.build()
        first, second, third = self.router(floating_ips=1), self.router(), self.router()
        (ip,) = first.floating_ips
        world.start()
        world.settle()
        self.line.latency = lambda name, asked: 10 if asked.get("router_ids") == [second.id] else 0.01
        for source, target in ((first, second), (second, third)):
            ip.port = self.neutron.port(target.interfaces[0].network, "net1")
            target.floating_ips.append(source.floating_ips.pop())
            for router in (target, source):
                world.notify(router)
                world.run_for(0.5)
        world.settle()
        self.assertEqual([ip.address], [n.address for n in self.host.namespaces[third.qrouter].nat.floating])
        self.assertEqual("ACTIVE", ip.status)
