import contextlib
import dataclasses
import io
import types

import testtools

from l3agent.cli import segments
from l3agent.segments.audit import address_inventory, audit, repair
from l3agent.segments.explain import explain_instance, explain_router
from l3agent.segments.model import ROUTER_GATEWAY, FixedIp, FloatingIp, InstancePort, Segment, published_name
from l3agent.segments.neutron_api import NetworkAgent, Neutron
from l3agent.segments.nova_apis import Aggregate, Hypervisor, PlacementApi, Service
from l3agent.segments.rest import ApiError, Rest
from l3agent.segments.snapshot import FloatingIps, PublishedSegment, Snapshot, Wiring
from tests.unit.segments.builders import Adapter, networks, nic, subnet

A4, B4 = subnet("a", "10.0.1.0/24", gateway_ip="10.0.1.254", enable_dhcp=True), subnet("b", "10.0.2.0/24")


def switch(host, *names):
    return NetworkAgent(
        host, "Open vSwitch agent", configurations={"bridge_mappings": dict.fromkeys(names, "br")}
    )


def l3_agent(host, mode="legacy", **fields):
    return NetworkAgent(host, "L3 agent", configurations={"agent_mode": mode}, **fields)


def port(owner, host=None, address="10.0.1.5"):
    return InstancePort(
        "port", "net", (FixedIp(A4.id, address),) if address else (), owner, "device", host=host
    )


def healthy(agents=None, subnets=(A4, B4), free=None, published=None, **fields):
    """Host `ha` is on segment `a`, and `hb` on `b`."""
    wiring = Wiring(
        networks(*subnets, segment_ids=("a", "b"), free=free or {}),
        {id: Segment(id, "net", f"rack-{id}") for id in "ab"},
        [switch("ha", "rack-a"), switch("hb", "rack-b")] if agents is None else agents,
    )
    intact = PublishedSegment(
        [Hypervisor(f"node-{id}", Service(f"h{id}")) for id in "ab"],
        [Aggregate(1, f"agg-{id}", published_name(id), frozenset({f"h{id}"})) for id in "ab"],
        {name: name for name in ("a", "b", "node-a", "node-b")},
        {id: {f"agg-{id}"} for id in "ab"},
        {f"agg-{id}": {id, f"node-{id}"} for id in "ab"},
    )
    return Snapshot(wiring, dataclasses.replace(intact, **published or {}), {"a", "b"}, **fields)


def found(snapshot, **options):
    return [(f.kind, f.severity, f.subject, bool(f.repair)) for f in audit(snapshot, **options)]


class AuditTest(testtools.TestCase):
    def test_healthy_cloud(self):
        self.assertEqual([], found(healthy(ports=[port("compute:nova", "ha")], all_segments={"a", "b"})))

    def test_host_without_an_agent_is_not_taken_out(self):
        self.assertEqual(
            [("no-hosts", "warning", None, False), ("unknown-host", "warning", "hb", False)],
            found(healthy(agents=[switch("ha", "rack-a")])),
        )

    def test_network_node_is_only_noted(self):
        agents = [switch("ha", "rack-a"), switch("hb", "rack-b"), switch("net1", "rack-a")]
        self.assertEqual([("not-a-compute", "note", "net1", False)], found(healthy(agents)))

    def test_only_an_empty_aggregate_unknown_to_nova_is_unlinked(self):
        members = {**healthy().published.members, "gone": {"a"}, "by-hand": {"a", "node-b"}}
        linked = {"a": {"agg-a", "gone", "by-hand"}, "b": {"agg-b"}}
        self.assertEqual(
            [("foreign-aggregate", "note", "by-hand", False), ("dead-link", "warning", "gone", True)],
            found(healthy(published={"linked": linked, "members": members})),
        )

    def test_nearly_full_counts_a_segments_subnets_together_but_service_types_apart(self):
        for types_, free, expected in (((), 21, 0), ((), 20, 1), (("network:router_gateway",), 100, 1)):
            second = subnet("a", "10.0.3.0/24", service_types=types_)
            snapshot = healthy(subnets=(A4, second, B4), free={A4.id: 0, second.id: free})
            self.assertEqual([("nearly-full", "warning", None, False)] * expected, found(snapshot))

    def test_routers(self):
        agents = [switch("ha", "rack-a"), switch("hb", "rack-b"), l3_agent("ha")]
        for address, hosts, kinds in (
            ("10.0.1.5", ["ha"], []),
            ("10.0.1.5", ["ha", "hb"], ["misplaced-router"]),
            ("10.0.1.5", [], ["unplaced-router"]),
            (None, ["hb"], []),
            (None, ["elsewhere"], ["misplaced-router"]),
        ):
            snapshot = healthy(
                agents, ports=[port(ROUTER_GATEWAY, None, address)], router_hosts={"device": hosts}
            )
            self.assertEqual(kinds, [finding.kind for finding in audit(snapshot)])


class FloatingIpTest(testtools.TestCase):
    """The router is on `ha`. The L3 agent of `hc`, on segment `b`, announces the network."""

    POOL = subnet(None, "10.9.0.0/24")

    def snapshot(self, address, port_host=None, gateway=A4, hosts=("ha",), holders=None):
        """With `port_host` the router is distributed."""
        announcing = {"agent_mode": "dvr_snat", "announced_networks": ["net"]}
        agents = [
            *(switch("ha", "rack-a"), l3_agent("ha", "dvr_snat")),
            *(switch("hb", "rack-b"), l3_agent("hb", "dvr_snat")),
            *(switch("hc", "rack-b"), NetworkAgent("hc", "L3 agent", configurations=announcing)),
            *(switch("both", "rack-a", "rack-b"), l3_agent("both", "dvr")),
            *(switch("inner"), l3_agent("inner", "dvr_no_external"), l3_agent("unknown", "dvr")),
        ]
        snapshot = healthy(agents, (A4, B4, self.POOL))
        floating = FloatingIps(
            snapshot.wiring,
            [FloatingIp("ip", address, "net", "router", "port")],
            {"router": {gateway.id}, **(holders or {})},
            {"router": hosts},
            {"router"} if port_host else (),
            {"port": port_host} if port_host else {},
        )
        return dataclasses.replace(snapshot, floating_ips=floating)

    def test_audit_names_those_that_their_holder_cannot_serve(self):
        dead, unannounced = ("dead-floating-ip", "error"), ("unannounced-floating-ip", "note")
        for address, options, expected, host in (
            ("10.0.1.9", {}, None, ""),
            ("10.0.2.9", {}, dead, "ha"),
            ("10.0.1.9", {"port_host": "hb"}, dead, "hb"),
            ("10.0.2.9", {"port_host": "hb"}, None, ""),
            ("10.0.1.9", {"port_host": "hc"}, None, ""),
            ("10.0.2.9", {"port_host": "inner"}, dead, "ha"),
            ("10.0.2.9", {"port_host": "unknown"}, None, ""),
            ("10.0.2.9", {"port_host": "both"}, None, ""),
            ("10.0.2.9", {"port_host": "both", "holders": {("both", "net"): {A4.id}}}, dead, "both"),
            ("10.0.1.9", {"gateway": self.POOL, "hosts": ("ha", "hb", "hc")}, dead, "hb"),
            ("10.9.0.9", {"port_host": "hb"}, unannounced, "hb"),
            ("10.9.0.9", {"port_host": "hc"}, None, ""),
        ):
            findings = [f for f in audit(self.snapshot(address, **options)) if f.subject == "ip"]
            self.assertEqual(
                [(*expected, f"{address} is held on {host}")] if expected else [],
                [(f.kind, f.severity, f.detail.partition(",")[0]) for f in findings],
                (address, options),
            )

    def test_where_a_move_would_kill_one(self):
        def fatal(moved, address, **options):
            floating = self.snapshot(address, **options).floating_ips
            return [host for host in ("ha", "hb", "hc") if floating.dead(**{moved: host})]

        self.assertEqual(["hb"], fatal("port_host", "10.0.1.9", port_host="ha"))
        self.assertEqual([], fatal("port_host", "10.9.0.9", port_host="ha"))
        self.assertEqual([], fatal("port_host", "10.0.1.9"))
        self.assertEqual(["hb"], fatal("router_host", "10.0.1.9", gateway=self.POOL))
        self.assertEqual([], fatal("router_host", "10.0.1.9", gateway=self.POOL, port_host="hb"))

    def test_a_router_with_a_gateway_on_no_segment_must_reach_one(self):
        gateway = InstancePort("port", "net", (FixedIp(self.POOL.id, "10.9.0.5"),), ROUTER_GATEWAY, "router")
        hosts = {"router": ["ha", "hb", "inner"]}
        snapshot = dataclasses.replace(self.snapshot("10.0.1.9"), ports=[gateway], router_hosts=hosts)
        self.assertEqual(
            ["the router is on inner, which reaches no segment of its gateway's network"],
            [f.detail for f in audit(snapshot) if f.subject == "router"],
        )

    def test_many_ports_are_read_in_parts_and_no_router_plugin_is_no_error(self):
        def answer(path, query):
            if path == "/floatingips":
                return 404, "not found"
            fields = {"network_id": "net", "fixed_ips": [], "binding:host_id": "ha"}
            ports = [{"id": id, **fields} for id in query["id"]]
            return {"ports": ports} if len(ports) <= 100 else (414, "too long")

        neutron = Neutron(Rest("Neutron", Adapter(answer)))
        self.assertEqual([], neutron.floating_ips())
        self.assertEqual(250, len(neutron.port_hosts(map(str, range(250)))))


class RepairTest(testtools.TestCase):
    def test_inventory_reserves_what_neutron_reserves(self):
        ports = [port(owner) for owner in ("compute:nova", "network:dhcp", "network:floatingip", "")]
        self.assertEqual((101, 4), address_inventory(healthy(ports=ports), "a"))

    def test_one_segments_failure_stops_no_other(self):
        def answer(path, query):
            if path == "/resource_providers":
                return 500, "no room"
            return {"aggregates": [], "resource_provider_generation": 0}

        snapshot = healthy(published={"linked": {"b": set()}})
        cloud = types.SimpleNamespace(compute=None, placement=PlacementApi(Adapter(answer)))
        results = [(f.segment_id, f.kind, error) for f, error in repair(cloud, snapshot, audit(snapshot))]
        self.assertEqual(
            [
                ("a", "missing-provider", "Placement answered POST /resource_providers with 500: no room"),
                ("a", "missing-link", "not tried, as the segment has no provider or aggregate"),
                ("b", "missing-link", None),
            ],
            results,
        )

    def test_change_starts_over_when_another_writer_comes_first(self):
        def change(conflicts):
            reads = ({"aggregates": [f"other-{n}"], "resource_provider_generation": n} for n in range(99))
            writes = iter([(409, {})] * conflicts + [{}])
            adapter = Adapter(lambda path, query: next(reads if len(adapter.paths) % 2 else writes))
            seen = []
            PlacementApi(adapter).change_aggregates("a", lambda now: seen.append(now) or now | {"ours"})
            return seen

        self.assertEqual([{"other-0"}, {"other-1"}], change(conflicts=1))
        self.assertRaises(ApiError, change, conflicts=50)


class ExplainTest(testtools.TestCase):
    def test_compute_service_that_is_off(self):
        nodes = [Hypervisor("node-a", Service("ha"), state="down", status="disabled")]
        snapshot = healthy(published={"hypervisors": nodes})
        [verdict] = explain_instance([nic()], snapshot.wiring, snapshot.published).verdicts
        self.assertEqual(("its compute service is down", "its compute service is disabled"), verdict.reasons)

    def test_l3_agents(self):
        agents = [
            l3_agent("1"),
            l3_agent("2", "dvr"),
            l3_agent("3", "dvr_snat", alive=False),
            l3_agent("4", "dvr_snat"),
        ]
        wiring = healthy([*agents, *(switch(host, "rack-a") for host in "1234")]).wiring
        for distributed, first in ((False, ()), (True, ("its agent_mode is legacy",))):
            self.assertEqual(
                [first, ("its agent_mode is dvr",), ("its L3 agent is down",), ()],
                [verdict.reasons for verdict in explain_router([nic(A4)], distributed, wiring).verdicts],
            )


class ArgumentsTest(testtools.TestCase):
    def test_bad_arguments_are_refused_before_any_connection(self):
        for arguments, words in (
            ("", "required"),
            ("explain", "give --server"),
            ("explain --server s --network n", "give --server"),
            ("explain --port p --fixed-ip 10.0.0.1", "exactly one --network"),
            ("explain --network n --fixed-ip ten", "'ten'"),
            ("audit --nearly-full nan", "from 0 to 100"),
            ("audit --nearly-full 101", "from 0 to 100"),
            ("sync --ap", "unrecognized"),
        ):
            with contextlib.redirect_stderr(io.StringIO()) as err:
                self.assertEqual(2, self.assertRaises(SystemExit, segments.main, arguments.split()).code)
            self.assertIn(words, err.getvalue())
