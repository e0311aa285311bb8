"""neutron-dynamic-routing announces the same next hops with the plugin as with the stock one."""

import testtools

from lab.api import upper_pool
from tests.fullstack.plugin_support import PLUGIN, call_in_server
from tests.fullstack.tenants import subnet_pool

HOSTS = ("net1", "cmp1", "cmp2", "cmp3")
FG, QG = "network:floatingip_agent_gateway", "network:router_gateway"


def speaker_for(server, network):
    """Returns a function that gives the port that each announced prefix leads to."""
    from neutron_dynamic_routing.db import bgp_db

    bgp_db.BgpSpeaker.metadata.create_all(server.engine)
    bgp = bgp_db.BgpDbMixin()
    fields = {"advertise_floating_ip_host_routes": True, "advertise_tenant_networks": True, "project_id": ""}
    fields |= {"name": "vrrp_child", "local_as": 64512, "ip_version": 4}
    vrrp_child = bgp.create_bgp_speaker(server.admin, {"bgp_speaker": fields})["id"]
    bgp.add_gateway_network(server.admin, vrrp_child, {"network_id": network["id"]})

    def announced():
        ports = {
            ip["ip_address"]: (port["device_owner"], port["binding:host_id"])
            for port in server.api.find("ports", network_id=network["id"])
            for ip in port["fixed_ips"]
        }
        routes = bgp.get_advertised_routes(server.admin, vrrp_child)["advertised_routes"]
        return sorted((route["destination"], *ports[route["next_hop"]]) for route in routes)

    return announced


class BgpTest(testtools.TestCase):
    def sync_all(self, server, router, external, components):
        """What each host's agent asks."""
        for host in HOSTS:
            if components:
                server.call("sync_centralized_routers", host=host, router_ids=[router["id"]])
            method = "sync_distributed_routers" if components else "sync_routers"
            if server.call(method, host=host, router_ids=[router["id"]]) and host != "cmp3":
                server.call("get_agent_gateway_port", network_id=external["id"], host=host)
            if components:
                server.call("release_agent_gateway_ports", host=host)

    def story(self, server):
        """What is announced after each step."""
        api, components = server.api, hasattr(server.plugin.endpoints[-1], "sync_distributed_routers")
        with server.rows() as rows:
            for host in HOSTS:
                rows.host(host, components=components)
        pool = subnet_pool(api, 4, "203.0.113.0/24", "10.1.0.0/16")
        external, inside = api.external_network(), api.network("inside")
        api.subnet(external, "203.0.113.0/24", **pool, **upper_pool("203.0.113.0/24"))
        api.subnet(inside, "10.1.0.0/24", **pool, **upper_pool("10.1.0.0/24"))
        announced = speaker_for(server, external)
        # Scheduling waits for the agent's answer.
        with server.listening(["net1"]):
            router = api.router(
                "edge", external, [inside], distributed=True, host="net1", admin_state_up=False
            )
        vms = {}
        for number, host in enumerate(("cmp1", "cmp3", ""), 101):
            fields = {"device_owner": "compute:nova", "fixed_ips": [{"ip_address": f"10.1.0.{number}"}]}
            vms[host] = api.create("ports", network_id=inside["id"], **fields, **{"binding:host_id": host})
            api.floating_ip(external, vms[host]["id"], floating_ip_address=f"203.0.113.{number}")

        def rebind(host, **profile):
            api.update("ports", vms["cmp1"]["id"], **{"binding:host_id": host, "binding:profile": profile})

        steps = {}
        for name, step in {
            "enabled": lambda: api.update("routers", router["id"], admin_state_up=True),
            "migrating": lambda: rebind("cmp1", migrating_to="cmp2"),
            "migrated": lambda: rebind("cmp2"),
            "on the SNAT host": lambda: rebind("net1"),
            "disabled": lambda: api.update("routers", router["id"], admin_state_up=False),
        }.items():
            step()
            steps[f"{name}, at once"] = announced() if name in ("enabled", "migrated") else None
            self.sync_all(server, router, external, components)
            steps[name] = announced()
        return steps

    def test_the_next_hops_are_the_same(self):
        stock, ours = (call_in_server(self, "story", plugin) for plugin in ("router", PLUGIN))
        self.assertEqual(stock, ours)
        self.assertIn(("203.0.113.101/32", FG, "cmp1"), ours["enabled, at once"])
        self.assertIn(("203.0.113.101/32", FG, "cmp2"), ours["migrated"])
        self.assertIn(("10.1.0.0/24", QG, "net1"), ours["migrated"])
