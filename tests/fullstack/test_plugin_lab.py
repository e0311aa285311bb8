"""The plugin and the agent together, with packets."""

from lab import probes
from lab.api import gateway_address
from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal, wait_for
from tests.fullstack.base import LabTestCase, together, use_hosts

OUTSIDE = "192.0.2.10"
PLUGIN = "l3agent-router"


class PluginTest(LabTestCase):
    def setUp(self):
        super().setUp()
        self.lab.server.use(PLUGIN)
        self.net1, self.net2, self.cmp1 = use_hosts("net1", "net2", "cmp1")
        self.addCleanup(self.lab.wipe)
        self.external = self.api.external_network("203.0.113.0/24")
        self.network = self.api.network("blue", "10.1.0.0/24")

    def wait_for_snat(self, vm, router):
        def source():
            return probes.tcp_source(vm, self.lab.outside, OUTSIDE)

        wait_equal(gateway_address(router), source, f"SNAT for {vm.port['name']}")

    def wait_for_namespaces(self, host, router, *kinds):
        ids = (router["id"], self.external["id"])

        def present():
            return {name.split("-")[0] for name in host.namespaces() if name.endswith(ids)}

        wait_equal(set(kinds), present, f"the namespaces on {host.name}")

    def address_holders(self):
        ports = self.api.find("ports", device_owner="network:floatingip_agent_gateway")
        return {port["binding:host_id"] for port in ports}

    def test_a_snat_host_has_only_what_it_needs(self):
        router = self.api.router("edge", self.external, [self.network], distributed=True, host="net1")
        vm = self.lab.vm("far", self.network, "cmp1")
        self.wait_for_snat(vm, router)
        self.wait_for_namespaces(self.net1, router, "snat")
        wait_equal({"cmp1"}, self.address_holders, "the fg- ports")

        with Stream(vm, self.lab.outside, OUTSIDE) as stream, Pinger(vm, OUTSIDE, 0.05) as pinger:
            visitor = self.lab.vm("near", self.network, "net1")
            self.wait_for_namespaces(self.net1, router, "snat", "qrouter", "fip")
            self.wait_for_snat(visitor, router)
            self.assertEqual({"cmp1", "net1"}, self.address_holders())
            visitor.delete()
            self.wait_for_namespaces(self.net1, router, "snat")
            wait_equal({"cmp1"}, self.address_holders, "the unused fg- port to be deleted")
            stream.check()
        self.assertEqual([], pinger.gaps())

    def test_snat_for_a_network_behind_a_second_router(self):
        transit = self.api.network("transit", "10.9.0.0/24")
        edge = self.api.router("edge", self.external, [transit], distributed=True, host="net1")
        inner = self.api.router("inner", None, [self.network], distributed=True, host="net2")
        port = self.api.create("ports", network_id=transit["id"])
        self.api.add_interface(inner, port_id=port["id"])
        back = {"destination": "10.1.0.0/24", "nexthop": port["fixed_ips"][0]["ip_address"]}
        self.api.update("routers", edge["id"], routes=[back])
        self.api.update("routers", inner["id"], routes=[{"destination": "0.0.0.0/0", "nexthop": "10.9.0.1"}])
        vm = self.lab.vm("nested", self.network, "cmp1")
        self.wait_for_snat(vm, edge)
        self.wait_for_namespaces(self.net1, edge, "snat")
        self.wait_for_namespaces(self.net1, inner, "qrouter")

    def test_a_centralized_standby_takes_over_without_the_server(self):
        router = self.api.router("edge", self.external, [self.network], distributed=True, ha=True)
        vm = self.lab.vm("far", self.network, "cmp1")
        self.wait_for_snat(vm, router)
        wait_equal(["active", "standby"], lambda: sorted(self.api.hosting(router).values()), "the HA states")
        states = self.api.hosting(router)
        active, standby = (self.lab.host(name) for name in sorted(states, key=states.get))
        self.wait_for_namespaces(standby, router, "snat")

        def tables():
            return standby.run("ovs-ofctl", "-O", "OpenFlow13", "dump-flows", "br-tun", "table=20")

        wait_for(lambda: vm.port["mac_address"] in tables(), "l2population's entry on the standby")
        self.lab.server.stop()
        self.addCleanup(self.lab.server.start)
        edge = active.namespace(f"snat-{router['id']}")
        edge.ip(*(f"link set {link['ifname']} down" for link in edge.show("link") if "ha-" in link["ifname"]))
        address = gateway_address(router)
        wait_for(lambda: address not in edge.addresses(), "the active member to give up")
        self.wait_for_snat(vm, router)

    def test_any_mix_and_a_rolling_change_either_way(self):
        router = self.api.router("edge", self.external, [self.network], distributed=True, host="net1")
        vm, floating = together(*(lambda n=n: self.lab.vm(n, self.network, "cmp1") for n in ("snat", "fip")))
        address = self.api.floating_ip(self.external, floating.id)["floating_ip_address"]
        self.wait_for_snat(vm, router)
        wait_for(lambda: probes.ping(self.lab.outside, address), "the floating IP")

        def update_reaches_net1(*kinds):
            destination = f"192.0.2.{next(numbers)}"
            routes = [{"destination": f"{destination}/32", "nexthop": vm.ipv4}]
            self.api.update("routers", router["id"], routes=routes)
            edge = self.net1.namespace(f"snat-{router['id']}")
            wait_for(lambda: destination in str(edge.show("route")), "the new route")
            self.wait_for_namespaces(self.net1, router, *kinds)

        numbers = iter(range(100, 110))
        with (
            Stream(vm, self.lab.outside, OUTSIDE) as stream,
            Pinger(vm, OUTSIDE, 0.05) as outbound,
            Pinger(self.lab.outside, address, 0.05) as inbound,
        ):
            self.lab.server.use("router")
            update_reaches_net1("snat", "qrouter", "fip")
            self.lab.server.use(PLUGIN)
            update_reaches_net1("snat")
            use_hosts("net1", agent="stock")
            update_reaches_net1("snat", "qrouter", "fip")
            use_hosts("net1")
            update_reaches_net1("snat")
            stream.check()
        self.assertEqual(([], []), (outbound.gaps(), inbound.gaps()))
