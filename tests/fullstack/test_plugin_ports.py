"""What the plugin does to ports: ML2 bindings, `fg-` ports and l2population's tables."""

import fixtures
import testtools

from lab.waiting import wait_for
from tests.fullstack.plugin_support import in_server

AGENT_GATEWAY = "network:floatingip_agent_gateway"


def hosts_by_owner(server, router):
    ports = server.api.find("ports", device_id=router["id"])
    return {(p["device_owner"].removeprefix("network:"), p["binding:host_id"]) for p in ports}


def sync(server, kind, host, *routers):
    return server.call(f"sync_{kind}_routers", host=host, router_ids=[router["id"] for router in routers])


def unbound_router(rows, hosts, outside, networks=1, **fields):
    router = rows.router(hosts, active=False, **fields)
    router["_port_host"] = ""
    rows.gateway(router, outside)
    for number in range(networks):
        router["_inside"] = rows.subnets(rows.network(f"10.{number}.0.0/24"))
        rows.interface(router, router["_inside"])
    rows.all["ml2_distributed_port_bindings"].clear()
    return router


def outside_and_hosts(rows, *hosts):
    for host in hosts:
        rows.host(host)
    return rows.subnets(rows.network("203.0.113.0/24", external=True))


class BindingTest(testtools.TestCase):
    @in_server
    def test_each_component_binds_its_own_ports(self, server):
        with server.rows() as rows:
            outside = outside_and_hosts(rows, "net1", "cmp1")
            legacy = unbound_router(rows, ["net1"], outside, distributed=False)
            dvr = unbound_router(rows, ["net1"], outside)
            vm = rows.port(dvr["_inside"], host="cmp1")

        def distributed_bindings():
            return server.sql("select host, router_id, vif_type from ml2_distributed_port_bindings")

        replies = sync(server, "centralized", "net1", legacy, dvr)
        self.assertEqual(["ovs", "ovs"], [reply["gw_port"]["binding:vif_type"] for reply in replies])
        self.assertEqual(
            {("router_gateway", "net1"), ("router_interface", "net1")}, hosts_by_owner(server, legacy)
        )
        self.assertEqual(
            {
                ("router_gateway", "net1"),
                ("router_centralized_snat", "net1"),
                ("router_interface_distributed", ""),
            },
            hosts_by_owner(server, dvr),
        )
        self.assertEqual([], sync(server, "distributed", "net1", legacy, dvr))
        self.assertEqual([], distributed_bindings())
        sync(server, "distributed", "cmp1", dvr)
        self.assertEqual([("cmp1", dvr["id"], "ovs")], distributed_bindings())
        server.api.delete("ports", vm["id"])
        self.assertEqual([], sync(server, "distributed", "cmp1", dvr))
        self.assertEqual([("cmp1", None, "ovs")], distributed_bindings())

    @in_server
    def test_a_standby_never_takes_the_ports(self, server):
        with server.rows() as rows:
            router = unbound_router(rows, ["net1", "net2"], outside_and_hosts(rows, "net1", "net2"), ha=True)
        sync(server, "centralized", "net1", router)
        self.assertIn(("router_gateway", ""), hosts_by_owner(server, router))
        server.sql(
            "update ha_router_agent_port_bindings set state = 'active' where l3_agent_id = :id",
            id=rows.agents["net2"]["id"],
        )
        for _ in range(2):
            sync(server, "centralized", "net1", router)
            bound = hosts_by_owner(server, router)
            self.assertLess({("router_gateway", "net2"), ("router_centralized_snat", "net2")}, bound)

    @in_server
    def test_a_router_that_cannot_be_bound_fails_alone(self, server):
        with server.rows() as rows:
            outside = outside_and_hosts(rows, "net1")
            routed = rows.network(external=True)
            out_of_reach = rows.subnet(routed, "198.18.0.0/24", segment_id=rows.segment(routed)["id"])
            good = [unbound_router(rows, ["net1"], outside, distributed=False) for _ in range(2)]
            bad = unbound_router(rows, ["net1"], [out_of_reach], distributed=False)
        replies = {reply["id"]: reply for reply in sync(server, "centralized", "net1", bad, *good)}
        self.assertEqual(
            ["", "net1", "net1"], [replies[each["id"]]["gw_port"]["binding:host_id"] for each in (bad, *good)]
        )
        [error] = server.errors()
        self.assertIn(f"of {bad['id']} to host net1", error)


class ChangeOfKindTest(testtools.TestCase):
    @in_server
    def test_l2_agents_are_sent_the_interfaces_with_their_new_owner(self, server):
        from neutron.api.rpc.handlers import resources_rpc

        with server.rows() as rows:
            outside = outside_and_hosts(rows, "net1")
            router = unbound_router(rows, ["net1"], outside, admin_state_up=False)
        pushed = []

        def push(api, context, objects, event):
            pushed.extend(each.device_owner for each in objects if "device_owner" in each)

        with fixtures.MockPatchObject(resources_rpc.ResourcesPushRpcApi, "push", push):
            server.api.update("routers", router["id"], distributed=False)
            wait_for(lambda: "network:router_interface" in pushed, "the interface to be pushed", 20)


class InterfaceStatusTest(testtools.TestCase):
    @in_server
    def test_an_interface_that_no_host_has_looks_as_with_the_stock_plugin(self, server):
        with server.rows() as rows:
            outside_and_hosts(rows, "net1", "cmp1")
            router, inside = rows.router(["net1"]), rows.subnets(rows.network("10.0.0.0/24"))
        api, rpc = server.api, server.ml2_rpc
        port_id = api.add_interface(router, subnet_id=inside[0]["id"])["port_id"]

        def status():
            return api.show("ports", port_id)["status"]

        def status_once_synced():
            sync(server, "centralized", "net1", router)
            return status()

        self.assertEqual("ACTIVE", status_once_synced())
        self.assertEqual([], server.call("get_distributed_router_ids", host="net1"))
        for enabled, expected in ((False, "DOWN"), (True, "ACTIVE")):
            api.update("routers", router["id"], admin_state_up=enabled)
            self.assertEqual(expected, status_once_synced())
        for enabled, expected in ((False, "DOWN"), (True, "ACTIVE")):
            api.update("ports", port_id, admin_state_up=enabled)
            self.assertEqual(expected, status())

        # While a host has it, that host's L2 agent decides.
        fields = {"device_owner": "compute:nova", "binding:host_id": "cmp1"}
        vm = api.create("ports", network_id=inside[0]["network_id"], **fields)
        sync(server, "distributed", "cmp1", router)
        device = {"device": port_id, "host": "cmp1", "agent_id": "ovs"}
        for report, expected in ((rpc.update_device_up, "ACTIVE"), (rpc.update_device_down, "DOWN")):
            report(server.admin, **device)
            self.assertEqual(expected, status_once_synced())
        rpc.update_device_up(server.admin, **device)
        api.delete("ports", vm["id"])
        sync(server, "distributed", "cmp1", router)
        rpc.update_device_down(server.admin, **device)
        self.assertEqual("ACTIVE", status())

        with server.listening(["net1"]):
            api.schedule(router)
        self.assertEqual("DOWN", status())


class AgentGatewayPortTest(testtools.TestCase):
    @in_server
    def test_only_a_distributed_component_holds_an_address(self, server):
        with server.rows() as rows:
            outside = outside_and_hosts(rows, "net1", "cmp1")
            rows.host("net2", components=False)
            router = unbound_router(rows, ["net1"], outside)
            rows.port(router["_inside"], host="cmp1")
            appliance = rows.port(router["_inside"], "baremetal:none", "net1")
            left_behind = rows.agent_gateway("net1", outside)
        network = {"id": outside[0]["network_id"]}

        def holders():
            return {port["binding:host_id"] for port in server.api.find("ports", device_owner=AGENT_GATEWAY)}

        self.assertEqual([left_behind["id"]], server.call("release_agent_gateway_ports", host="net1"))
        server.api.floating_ip(network, appliance["id"])
        for host in rows.agents:
            server.call("get_agent_gateway_port", network_id=network["id"], host=host)
        self.assertEqual({"cmp1", "net2"}, holders())
        self.assertEqual([], server.call("release_agent_gateway_ports", host="cmp1"))
        # The address is free again, and the host can have a port again.
        [address] = left_behind["_addresses"].values()
        self.assertEqual([], server.sql("select 1 from ipamallocations where ip_address = :a", a=address))
        server.api.update("ports", appliance["id"], device_owner="compute:nova")
        server.call("get_agent_gateway_port", network_id=network["id"], host="net1")
        self.assertEqual({"cmp1", "net1", "net2"}, holders())


class L2PopulationTest(testtools.TestCase):
    @in_server
    def test_a_standby_gets_its_tables_before_the_port_is_active(self, server):
        with server.rows() as rows:
            outside = outside_and_hosts(rows, "net1", "net2", "cmp1")
            router = unbound_router(rows, ["net1", "net2"], outside, ha=True)
            vm = rows.port(router["_inside"], host="cmp1")
        server.call("update_ha_routers_states", host="net1", states={router["id"]: "active"})
        [port] = server.api.find("ports", device_owner="network:router_centralized_snat")
        driver = server.core.mechanism_manager.mech_drivers["l2population"].obj

        def standby_wires_its_port():
            with server.listening(["net2"], "q-agent-notifier-l2population-update") as take:
                server.ml2_rpc.update_device_up(server.admin, device=port["id"], host="net2", agent_id="")
                return str(take())

        self.assertIn(vm["mac_address"], standby_wires_its_port())
        with fixtures.MockPatchObject(driver, "update_port_up", driver.update_port_up.__wrapped__):
            self.assertNotIn(vm["mac_address"], standby_wires_its_port(), "Neutron no longer needs the mend")
