"""The component queries: against the stock ones, and their cost."""

import collections
import ipaddress
import os

import testtools
from msgspec import structs

from l3agent import loading
from l3agent.agent.decider import decide
from l3agent.features import registry
from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.router import RouterInfo, parse_router
from l3agent.model.values import Cidr
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.component import component_here
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.routers.legacy import LegacyRouter
from tests.fullstack.plugin_support import in_server
from tests.fullstack.plugin_support.rows import MODES
from tests.fullstack.plugin_support.topologies import RandomCloud, uniform_cloud

SEEDS = range(*map(int, os.environ.get("L3AGENT_PLUGIN_SEEDS", "0:3").split(":")))
EXTENSIONS = ("port_forwarding", "fip_qos", "gateway_ip_qos", "conntrack_helper", "ndp_proxy")
ROUTER_INTERFACES = (
    "network:router_interface",
    "network:router_interface_distributed",
    "network:ha_router_replicated_interface",
)


def by_id(items):
    return tuple(sorted(items, key=lambda item: item.id))


def in_order(router):
    """Stock replies list things in whatever order the database found them."""

    def port(each):
        return each and structs.replace(
            each, subnets=by_id(each.subnets), extra_subnets=by_id(each.extra_subnets)
        )

    return structs.replace(
        router,
        gw_port=port(router.gw_port),
        all_interfaces=by_id(map(port, router.all_interfaces)),
        snat_interfaces=by_id(map(port, router.snat_interfaces)),
        agent_gateways=by_id(map(port, router.agent_gateways)),
        floating_ips=by_id(router.floating_ips),
        forwarding_ips=by_id(router.forwarding_ips),
        routes=tuple(sorted(router.routes, key=str)),
        neighbours=None,
    )


def built(router, side, host, from_plugin=False):
    """The namespace that the agent makes of a reply; None if it makes none."""
    here = HostSettings(host, MODES[host], tuple(EXTENSIONS))
    facts = RouterInfo(router, router.agent_gateway)
    match component_here(router, side, here, from_plugin=from_plugin):
        case ComponentType.LEGACY:
            return decide(LegacyRouter(facts, here), here, registry.enabled(here, loading.defaults())).wanted
        case ComponentType.CENTRALIZED:
            return decide(
                CentralizedDvrComponent(facts, here), here, registry.enabled(here, loading.defaults())
            ).wanted
        case ComponentType.DISTRIBUTED:
            return decide(
                DistributedDvrComponent(facts, here, Cidr("169.254.64.0/31")),
                here,
                registry.enabled(here, loading.defaults()),
            ).wanted


def centralized_part(router):
    floating_ips = [
        structs.replace(each, dest_host=None, host=each.host if router.distributed else None)
        for each in router.floating_ips
        if each.dvr_snat_bound or not router.distributed
    ]
    return structs.replace(router, agent_gateways=(), floating_ips=tuple(floating_ips))


def distributed_part(router):
    floating_ips = tuple(each for each in router.floating_ips if not each.dvr_snat_bound)
    return structs.replace(router, floating_ips=floating_ips)


def stock_neighbours(ports, subnet):
    found = set()
    for port in ports:
        if port["device_owner"] not in ROUTER_INTERFACES:
            addresses = [
                fixed["ip_address"] for fixed in port["fixed_ips"] if fixed["subnet_id"] == subnet.id
            ]
            found.update((address, port["mac_address"]) for address in addresses)
            for pair in port["allowed_address_pairs"]:
                network = ipaddress.ip_network(pair["ip_address"])
                if network.num_addresses == 1 and network.version == subnet.cidr.version:
                    found.add((str(network[0]), pair["mac_address"]))
    return found


class DifferentialTest(testtools.TestCase):
    """The differences that are allowed for here are listed in docs/design/protocol.md."""

    @in_server
    def test_random_clouds(self, server):
        self.seen = collections.Counter()
        for seed in SEEDS:
            server.reset()
            with server.rows(seed) as rows:
                cloud = RandomCloud(rows, seed)
            self.ports_by_subnet = {}
            for host in MODES:
                self.where = f"seed {seed}, host {host}"
                self.compare_host(server, cloud, host)
            self.assertEqual([], server.errors())
        features = "HA, IPv6, scope, centralized floating IP, forwarding, QoS, migration, centralized only"
        self.assertEqual([], [feature for feature in features.split(", ") if not self.seen[feature]])

    def compare_host(self, server, cloud, host):
        everything = [router["id"] for router in cloud.rows.all["routers"]]
        enabled = {router["id"] for router in cloud.rows.all["routers"] if router["admin_state_up"]}
        # The stock id query leaves out migration targets, which a stock agent learns of by notification.
        incoming = cloud.distributed(host) - cloud.distributed(host, migrations=False)
        with server.option("router_auto_schedule", False):
            asked = {*server.call("get_router_ids", host=host), *incoming}
        raw = server.call("sync_routers", host=host, router_ids=list(asked)) if asked else []
        stock = {router.id: in_order(router) for router in map(parse_router, raw)}

        ours = {}
        for kind in ("centralized", "distributed"):
            expected = getattr(cloud, kind)(host)
            self.assertEqual(sorted(expected), server.call(f"get_{kind}_router_ids", host=host), self.where)
            reply = server.call(f"sync_{kind}_routers", host=host, router_ids=everything)
            ours[kind] = {router.id: router for router in map(parse_router, reply)}
            self.assertEqual(expected & enabled, set(ours[kind]), self.where)
            for router_id in everything:
                alone = server.call(f"sync_{kind}_routers", host=host, router_ids=[router_id])
                self.assertEqual([each for each in reply if each["id"] == router_id], alone, self.where)

        for router_id, router in stock.items():
            if built(router, ComponentType.CENTRALIZED, host):
                self.compare_centralized(router, ours["centralized"].pop(router_id), host)
            if built(router, ComponentType.DISTRIBUTED, host):
                if router_id in ours["distributed"]:
                    self.compare_distributed(server, router, ours["distributed"].pop(router_id), host)
                else:
                    self.assertIn(router_id, cloud.centralized(host), self.where)
                    self.seen["centralized only"] += 1
        for router in ours["centralized"].values():
            self.assertIsNone(built(router, ComponentType.CENTRALIZED, host, from_plugin=True), self.where)
        self.assertEqual(set(), set(ours["distributed"]) - incoming, self.where)

        for router in cloud.rows.all["routers"] if host == "net1" else ():
            hosts = server.plugin.get_hosts_to_notify(server.admin, router["id"])
            self.assertEqual(
                sorted(set(server.stock.get_hosts_to_notify(server.admin, router["id"]))), hosts, self.where
            )

    def compare_centralized(self, stock, ours, host):
        # Stock takes such an address out of snat- as soon as its VM starts to move to this host.
        leaving = {each.id for each in stock.floating_ips if (each.host, each.dest_host) == ("cmp3", host)}
        self.assertEqual(set(), leaving - {each.id for each in ours.floating_ips}, self.where)
        if ours.distributed:
            ours = structs.replace(ours, floating_ips=[f for f in ours.floating_ips if f.id not in leaving])
        self.same(centralized_part(stock), in_order(ours))
        self.same(
            built(stock, ComponentType.CENTRALIZED, host),
            built(in_order(ours), ComponentType.CENTRALIZED, host, True),
        )
        self.seen["HA"] += ours.ha
        self.seen["forwarding"] += len(ours.forwarding_ips)
        self.seen["centralized floating IP"] += any(each.dvr_snat_bound for each in ours.floating_ips)
        self.seen["QoS"] += any(each.qos_policy_id for each in ours.floating_ips)

    def compare_distributed(self, server, stock, ours, host):
        self.same(distributed_part(stock), in_order(ours))
        self.same(*(built(each, ComponentType.DISTRIBUTED, host) for each in (stock, in_order(ours))))
        subnets = [subnet for port in stock.all_interfaces for subnet in port.subnets]
        for subnet in subnets:
            if subnet.id not in self.ports_by_subnet:
                self.ports_by_subnet[subnet.id] = server.call("get_ports_by_subnet", subnet_id=subnet.id)
        self.assertEqual(
            {subnet.id: stock_neighbours(self.ports_by_subnet[subnet.id], subnet) for subnet in subnets},
            {key: {(n.ip_address, n.mac_address) for n in each} for key, each in ours.neighbours.items()},
            self.where,
        )
        self.seen["IPv6"] += any(subnet.cidr.version == 6 for subnet in subnets)
        self.seen["scope"] += any(each.fixed_ip_address_scope for each in ours.floating_ips)
        self.seen["migration"] += any(each.dest_host for each in ours.floating_ips)

    def same(self, stock, ours):
        for field in stock.__struct_fields__:
            self.assertEqual(getattr(stock, field), getattr(ours, field), f"{field}: {self.where}")


class QueryTest(testtools.TestCase):
    @in_server
    def test_statements_do_not_grow_with_routers(self, server):
        def statements(routers, ha):
            server.reset()
            with server.rows() as rows:
                ids = uniform_cloud(rows, routers, ha)
            counts = {}
            for kind, host in (("centralized", "net1"), ("distributed", "cmp1")):
                self.assertEqual(routers, len(server.call(f"sync_{kind}_routers", host=host, router_ids=ids)))
                counts[kind, "ids"] = server.statements(f"get_{kind}_router_ids", host=host)
                counts[kind, "sync"] = server.statements(f"sync_{kind}_routers", host=host, router_ids=ids)
            return counts

        for ha in (False, True):
            few = statements(1, ha)
            self.assertNotIn(0, few.values())
            self.assertEqual(few, statements(40, ha))

    @in_server
    def test_both_namespaces_share_the_topic(self, server):
        with server.rows() as rows:
            ids = uniform_cloud(rows, 1)
        components = server.client(namespace="l3_components", version="1.0")
        self.assertEqual("1.0", components.call(server.admin, "get_capabilities")["version"])
        self.assertEqual(ids, components.call(server.admin, "get_distributed_router_ids", host="cmp1"))
        self.assertEqual(ids, server.client(version="1.9").call(server.admin, "get_router_ids", host="cmp1"))
        listed = server.client(version="1.3").call(server.admin, "get_service_plugin_list")
        self.assertLessEqual({"L3_ROUTER_NAT", "l3_components"}, set(listed))

    @in_server
    def test_bad_arguments_are_refused_by_name(self, server):
        with server.rows() as rows:
            uniform_cloud(rows, 1)
        client = server.client(namespace="l3_components", version="1.0")
        for method, arguments, cause in (
            ("get_centralized_router_ids", {"host": "nowhere"}, "host=nowhere could not be found"),
            ("get_distributed_router_ids", {"host": "nowhere"}, "host=nowhere could not be found"),
            ("get_distributed_router_ids", {"host": None}, "host must be a string"),
            ("sync_centralized_routers", {"host": "net1", "router_ids": None}, "must be a list of ids"),
            ("sync_distributed_routers", {"host": "cmp1", "router_ids": [{}]}, "must be a list of ids"),
        ):
            with self.assertRaisesRegex(Exception, cause):
                client.call(server.admin, method, **arguments)
        self.assertEqual([], server.call("sync_centralized_routers", host="net1", router_ids=[]))
        self.assertEqual([], server.call("sync_distributed_routers", host="cmp1", router_ids=["gone"]))

    @in_server
    def test_what_draws_a_distributed_component(self, server):
        with server.rows() as rows:
            for host in ("dhcp", "left", "disabled", "behind"):
                rows.host(host, "dvr_snat", admin_state_up=host != "disabled")
            subnets = rows.subnets(rows.network("10.0.0.0/24", external=True))
            router = rows.router(["disabled"])
            rows.interface(router, subnets)
            rows.gateway(rows.router(["behind"], distributed=False), subnets)
            rows.port(subnets, "network:dhcp", "dhcp")
            vm = rows.port(subnets, host="disabled")
            rows.add("ml2_port_bindings", port_id=vm["id"], host="left", vif_type="ovs", status="INACTIVE")

        def hosts():
            return {host for host in rows.agents if server.call("get_distributed_router_ids", host=host)}

        self.assertEqual({"dhcp", "behind"}, hosts())
        self.assertEqual([], server.call("get_centralized_router_ids", host="disabled"))
        with server.option("host_dvr_for_dhcp", False):
            self.assertEqual({"behind"}, hosts())
        with server.option("enable_services_on_agents_with_admin_state_down", True):
            self.assertEqual({"dhcp", "behind", "disabled"}, hosts())

    @in_server
    def test_other_segments_are_not_on_link(self, server):
        with server.rows() as rows:
            rows.host("net1")
            external = rows.network(external=True)
            here, there = rows.segment(external)["id"], rows.segment(external)["id"]
            own, near, _, _ = (
                rows.subnet(external, f"198.18.{number}.0/24", segment_id=segment)
                for number, segment in enumerate((here, here, there, None))
            )
            router = rows.router(["net1"])
            rows.gateway(router, [own])
            rows.agent_gateway("net1", [own])
            subnets = rows.subnets(rows.network("10.0.0.0/24"))
            rows.interface(router, subnets)
            rows.port(subnets, host="net1")
        [reply] = map(
            parse_router, server.call("sync_distributed_routers", host="net1", router_ids=[router["id"]])
        )
        self.assertEqual({near["id"]}, {subnet.id for subnet in reply.gw_port.extra_subnets})
        self.assertEqual({near["id"]}, {s.id for s in reply.agent_gateway.extra_subnets})
