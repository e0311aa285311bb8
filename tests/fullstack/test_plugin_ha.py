"""The plugin moves an HA router's ports to the active member, and no commit leaves one unbound."""

import contextlib
import functools

import testtools

from tests.fullstack.base import together
from tests.fullstack.plugin_support import in_server
from tests.fullstack.test_plugin_ports import outside_and_hosts, unbound_router

BINDINGS = """
select p.id, b.host, b.vif_type, l.host, s.revision_number from ports p
join ml2_port_bindings b on b.port_id = p.id
join standardattributes s on s.id = p.standard_attr_id
left join ml2_port_binding_levels l on l.port_id = p.id
where p.device_owner in ('network:router_gateway', 'network:router_centralized_snat',
  'network:ha_router_replicated_interface') order by p.id
"""


@contextlib.contextmanager
def committed_states(server):
    """The bindings as an L2 agent could have seen them: when each port update is announced."""
    from neutron_lib.callbacks import events, registry, resources

    seen = []

    def look(*_, **__):
        seen.extend(server.sql(BINDINGS))

    registry.subscribe(look, resources.PORT, events.AFTER_UPDATE)
    try:
        yield seen
    finally:
        registry.unsubscribe(look, resources.PORT, events.AFTER_UPDATE)


class HaBindingTest(testtools.TestCase):
    def build(self, server):
        with server.rows() as rows:
            outside = outside_and_hosts(rows, "net1", "net2")
            self.routers = [
                unbound_router(rows, ["net1", "net2"], outside, ha=True, distributed=kind)
                for kind in (False, True)
            ]
        self.report(server, "net1", "active")
        self.assert_bound(server, "net1")

    def report(self, server, host, state):
        server.call(
            "update_ha_routers_states", host=host, states={router["id"]: state for router in self.routers}
        )

    def assert_bound(self, server, host):
        self.assertEqual([(host, "ovs", host)] * 4, [row[1:4] for row in server.sql(BINDINGS)])

    @in_server
    def test_a_failover_is_one_step_and_a_repeated_report_none(self, server):
        self.build(server)
        before = server.sql(BINDINGS)
        with committed_states(server) as seen:
            self.report(server, "net2", "active")
        self.assert_bound(server, "net2")
        self.assertEqual({("net1", "ovs", "net1"), ("net2", "ovs", "net2")}, {row[1:4] for row in seen})
        after = server.sql(BINDINGS)
        self.assertTrue(all(new[-1] > old[-1] for old, new in zip(before, after, strict=True)))
        self.report(server, "net1", "standby")
        self.report(server, "net2", "active")
        self.assertEqual((after, []), (server.sql(BINDINGS), server.errors()))

    @in_server
    def test_the_loser_of_a_split_gives_the_ports_back(self, server):
        self.build(server)
        self.report(server, "net2", "active")
        self.report(server, "net2", "standby")
        self.assert_bound(server, "net1")

    @in_server
    def test_ports_stay_bound_if_the_new_hosts_l2_agent_is_down(self, server):
        self.build(server)
        ovs_agent = "host = 'net2' and agent_type = 'Open vSwitch agent'"
        server.sql(f"update agents set heartbeat_timestamp = '2000-01-01' where {ovs_agent}")
        self.report(server, "net2", "active")
        self.assert_bound(server, "net1")

    @in_server
    def test_two_reports_at_once_leave_each_port_whole(self, server):
        self.build(server)
        for _ in range(3):
            together(
                *(functools.partial(self.report, server, host, "active") for host in ("net1", "net2", "net2"))
            )
            rows = server.sql(BINDINGS)
            self.assertEqual([(True, "ovs")] * 4, [(row[1] == row[3], row[2]) for row in rows])
