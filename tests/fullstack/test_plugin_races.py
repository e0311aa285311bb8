"""The plugin's messages follow the commit, and a host has one `fg-` port on a network."""

import contextlib

import fixtures
import testtools
from neutron_lib.db import api as db_api
from oslo_messaging.rpc import client

from tests.fullstack.plugin_support import in_server
from tests.fullstack.test_plugin_ports import AGENT_GATEWAY, outside_and_hosts, sync, unbound_router


@contextlib.contextmanager
def at_each_message(observe):
    """An agent that is infinitely fast: `observe` runs as each of the plugin's messages is sent."""
    seen, cast = [], client._BaseCallContext.cast

    def observed(self, context, method, **arguments):
        if "routers_updated" in method:
            seen.append(observe())
        return cast(self, context, method, **arguments)

    with fixtures.MockPatchObject(client._BaseCallContext, "cast", observed):
        yield seen


def gateway_ports(server, host):
    """It is called inside a request, so it cannot make one."""
    query = "select id, host from ports join ml2_port_bindings on id = port_id where device_owner = :owner"
    return [id_ for id_, bound_to in server.sql(query, owner=AGENT_GATEWAY) if bound_to == host]


class CommitTest(testtools.TestCase):
    def build(self, server):
        with server.rows() as rows:
            outside = outside_and_hosts(rows, "net1", "cmp1")
            rows.host("cmp2", components=False)
            self.router = unbound_router(rows, ["net1"], outside)
            self.vm, _ = (rows.port(self.router["_inside"], host=host) for host in ("cmp1", "cmp2"))
        self.external = {"id": outside[0]["network_id"]}
        (self.address,) = self.vm["_addresses"].values()

    @in_server
    def test_routes_are_committed_first(self, server):
        self.build(server)
        body = {"router": {"routes": [{"destination": "10.9.0.0/24", "nexthop": self.address}]}}
        for action, count in (("add", 1), ("remove", 0)):
            with at_each_message(lambda: len(server.sql("select 1 from routerroutes"))) as seen:
                server.api.request("PUT", f"routers/{self.router['id']}/{action}_extraroutes", body)
            self.assertEqual([count] * 3, seen)

    @in_server
    def test_a_change_that_is_rolled_back_is_not_announced(self, server):
        self.build(server)
        context = server.admin
        with at_each_message(lambda: None) as seen:
            with contextlib.suppress(KeyError), db_api.CONTEXT_WRITER.using(context):
                server.plugin.update_router(context, self.router["id"], {"router": {"name": "never"}})
                raise KeyError
            self.assertEqual([], seen)
            server.plugin.update_router(context, self.router["id"], {"router": {"name": "now"}})
            self.assertEqual(3, len(seen))

    @in_server
    def test_a_deleted_ports_forwarding_is_announced_once_it_is_gone(self, server):
        self.build(server)
        server.api.create(
            f"floatingips/{server.api.floating_ip(self.external)['id']}/port_forwardings",
            protocol="tcp",
            external_port=22,
            internal_port=22,
            internal_port_id=self.vm["id"],
            internal_ip_address=self.address,
        )
        with (
            server.listening(["net1"]) as take,
            at_each_message(lambda: server.sql("select 1 from portforwardings")) as seen,
        ):
            server.api.delete("ports", self.vm["id"])
            self.assertIn(
                ("net1", "centralized_routers_updated", {"router_ids": [self.router["id"]]}), take()
            )
        self.assertEqual([[]] * len(seen), seen)


class GatewayPortTest(testtools.TestCase):
    def build(self, server, **fields):
        with server.rows() as self.rows:
            self.outside = outside_and_hosts(self.rows, "net1", "cmp1", "cmp2")
            self.router = unbound_router(self.rows, ["net1"], self.outside, **fields)
            self.vm = self.rows.port(self.router["_inside"], host="cmp1")
            self.extra = [self.rows.agent_gateway("net1", self.outside)]
            agent_id = self.rows.agents["net1"]["id"]
            self.extra += [self.rows.port(self.outside, AGENT_GATEWAY, "net1", agent_id) for _ in range(2)]
            self.rows.port(self.router["_inside"], host="net1")
        self.external = {"id": self.outside[0]["network_id"]}

    @in_server
    def test_a_migrations_target_has_its_port_when_it_is_told(self, server):
        self.build(server)
        server.api.floating_ip(self.external, self.vm["id"])
        with at_each_message(lambda: len(gateway_ports(server, "cmp2"))) as seen:
            server.api.update("ports", self.vm["id"], **{"binding:profile": {"migrating_to": "cmp2"}})
        self.assertEqual({1}, set(seen))

    @in_server
    def test_duplicates_are_released_and_the_one_in_use_stays(self, server):
        self.build(server)
        (stock,) = server.call("sync_routers", host="net1", router_ids=[self.router["id"]])
        (reply,) = sync(server, "distributed", "net1", self.router)
        in_use = stock["_floatingip_agent_interfaces"][0]["id"]
        self.assertEqual(in_use, reply["_floatingip_agent_interfaces"][0]["id"])
        with server.listening(["net1"]) as take:
            self.assertEqual(2, len(server.call("release_agent_gateway_ports", host="net1")))
            self.assertEqual(["distributed_routers_updated"], [method for _, method, _ in take()])
        self.assertEqual([in_use], gateway_ports(server, "net1"))

    @in_server
    def test_asking_for_the_port_releases_duplicates_too_and_keeps_the_one_that_is_wired(self, server):
        self.build(server)
        wired = self.extra[-1]["id"]
        server.sql(f"update ports set status = 'DOWN' where id != '{wired}'")
        port = server.call("get_agent_gateway_port", network_id=self.external["id"], host="net1")
        self.assertEqual([wired] * 2, [port["id"], *gateway_ports(server, "net1")])

    @in_server
    def test_a_disabled_router_gets_and_keeps_its_port(self, server):
        self.build(server, admin_state_up=False)
        server.api.floating_ip(self.external, self.vm["id"])
        self.assertEqual([], server.call("release_agent_gateway_ports", host="cmp1"))
        self.assertEqual(1, len(gateway_ports(server, "cmp1")))


class AsStockTest(testtools.TestCase):
    @in_server
    def test_an_interface_stays_whatever_its_device_owner_says(self, server):
        with server.rows() as rows:
            router = unbound_router(rows, ["net1"], outside_and_hosts(rows, "net1"), distributed=False)
        server.sql("update ports set device_owner = 'mine' where device_owner like '%interface'")
        (stock,) = server.call("sync_routers", host="net1", router_ids=[router["id"]])
        (ours,) = sync(server, "centralized", "net1", router)
        (interface,) = stock["_interfaces"]
        self.assertEqual([interface["id"]], [port["id"] for port in ours["_interfaces"]])

    @in_server
    def test_a_disabled_agent_is_served_and_told_if_the_server_is_set_to(self, server):
        with server.rows() as rows:
            router = unbound_router(rows, ["net1"], outside_and_hosts(rows, "net1", "cmp1"))
            rows.port(router["_inside"], host="cmp1")
        server.sql("update agents set admin_state_up = 0")
        for enabled in (False, True):
            with (
                server.option("enable_services_on_agents_with_admin_state_down", enabled),
                server.listening(["net1", "cmp1"]) as take,
            ):
                stock = server.stock.get_hosts_to_notify(server.admin, router["id"])
                server.api.update("routers", router["id"], name=str(enabled))
                self.assertEqual(set(stock), {host for host, _, _ in take()})
                served = sync(server, "centralized", "net1", router) + sync(
                    server, "distributed", "cmp1", router
                )
                self.assertEqual(2 * enabled, len(served))

    @in_server
    def test_a_port_is_a_neighbour_while_it_is_bound_again(self, server):
        with server.rows() as rows:
            router = unbound_router(rows, ["net1"], outside_and_hosts(rows, "net1", "cmp1"))
            migrating, nowhere, _ = (rows.port(router["_inside"], host=host) for host in ("cmp2", "", "cmp1"))
            migrating["_binding"]["vif_type"] = "unbound"
        (reply,) = sync(server, "distributed", "cmp1", router)
        found = {entry["mac_address"] for entries in reply["_neighbours"].values() for entry in entries}
        self.assertEqual([True, False], [port["mac_address"] in found for port in (migrating, nowhere)])

    @in_server
    def test_address_pairs_in_any_notation_and_a_ports_own_address_first(self, server):
        with server.rows() as rows:
            router = unbound_router(rows, ["net1"], outside_and_hosts(rows, "net1", "cmp1"))
            subnets = rows.subnets(rows.network("2001:db8:1::/64"))
            rows.interface(router, subnets)
            one, other = (rows.port(subnets, host="cmp1") for _ in range(2))
            (taken,) = other["_addresses"].values()
            for address in (taken, "2001:DB8:1::77/" + ":".join(["ffff"] * 8)):
                rows.add(
                    "allowedaddresspairs",
                    port_id=one["id"],
                    mac_address=one["mac_address"],
                    ip_address=address,
                )
        (reply,) = sync(server, "distributed", "cmp1", router)
        found = [(n["ip_address"], n["mac_address"]) for n in reply["_neighbours"][subnets[0]["id"]]]
        self.assertIn(("2001:db8:1::77", one["mac_address"]), found)
        self.assertEqual([(taken, other["mac_address"])], [entry for entry in found if entry[0] == taken])
