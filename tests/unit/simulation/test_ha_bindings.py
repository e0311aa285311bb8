"""The active member checks that the server has the router's ports bound to it."""

from tests.unit.simulation.world import HOST, SimulationTestCase


class BindingTest(SimulationTestCase):
    def setUp(self):
        super().setUp()
        world = self.build()
        self.routers = [self.router(ha=True) for _ in range(20)]
        world.start()
        world.settle()

    def promote(self):
        self.line.calls.clear()
        for router in self.routers:
            self.host.set_role(router.edge, True)

    def test_a_rival_that_reported_later_does_not_keep_the_ports(self):
        for lateness in (4, 25):
            self.promote()
            self.world.run_for(lateness)
            for state in ("active", "standby"):
                self.neutron.rpc_update_ha_routers_states("rival", {self.routers[0].id: state})
            self.world.run_for(45 - lateness)
            self.assertEqual({HOST}, {router.bound_to for router in self.routers})
            self.assertEqual(
                [20, 1], [len(call["states"]) for call in self.line.made("update_ha_routers_states")]
            )

    def test_the_checks_are_few_and_end_even_if_the_ports_never_move(self):
        self.neutron.after_call = lambda name, arguments: setattr(self.routers[0], "bound_to", "rival")
        self.promote()
        self.world.settle(quiet=600)
        self.assertEqual(2, len(self.line.made("sync_routers")))
        self.assertEqual(3, len(self.line.made("update_ha_routers_states")))

    def test_a_restart_costs_no_further_fetch(self):
        self.promote()
        self.world.settle()
        self.line.calls.clear()
        self.world.start()
        self.world.settle()
        self.assertEqual(1, len(self.line.made("sync_routers")))
