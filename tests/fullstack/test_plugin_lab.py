"""The plugin and the agent together, with packets."""

import contextlib
import itertools

from lab import probes
from lab.api import gateway_address
from lab.fabric import OUTSIDE_IPV4
from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.maintenance import drain


class PluginTest(base.ScenarioTestCase):
    """`edge` is bound to net1, where it has no VM. `inner` is bound to net2, and leads out through `edge`."""

    plugin = "l3agent-router"
    hosts = ("net1", "net2", "cmp1")

    @classmethod
    def build(cls, lab):
        api = lab.api
        cls.net1 = lab.host("net1")
        cls.external = api.external_network("203.0.113.0/24")
        cls.near, deep = api.network("near", "10.1.0.0/24"), api.network("deep", "10.2.0.0/24")
        cls.edge = api.router("edge", cls.external, [cls.near], distributed=True, host="net1")
        cls.inner = api.router("inner", None, [deep], distributed=True, host="net2")
        cls.vm, cls.nested = lab.vm("plain", cls.near, "cmp1"), lab.vm("nested", deep, "cmp1")
        floating = lab.vm("floating", cls.near, "cmp1")
        cls.floating_address = api.floating_ip(cls.external, floating.id)["floating_ip_address"]

    def setUp(self):
        super().setUp()
        self.wait_for_snat(self.vm)
        wait_for(lambda: probes.ping(self.lab.outside, self.floating_address), "the floating IP")

    def wait_for_snat(self, vm):
        def source():
            return probes.tcp_source(vm, self.lab.outside, OUTSIDE_IPV4)

        wait_equal(gateway_address(self.edge), source, f"SNAT for {vm.port['name']}")

    def wait_for_namespaces(self, router, *kinds):
        def present():
            ids = (router["id"], self.external["id"])
            return {name.split("-")[0] for name in self.net1.namespaces() if name.endswith(ids)}

        wait_equal(set(kinds), present, f"the namespaces of {router['name']} on net1")

    def address_holders(self):
        ports = self.api.find("ports", device_owner="network:floatingip_agent_gateway")
        return {port["binding:host_id"] for port in ports}

    @contextlib.contextmanager
    def nothing_lost(self):
        outside = self.lab.outside
        self.lab.wait_settled()
        with (
            Stream(self.vm, outside, OUTSIDE_IPV4) as stream,
            Pinger(self.vm, OUTSIDE_IPV4, 0.05) as outbound,
            Pinger(outside, self.floating_address, 0.05) as inbound,
        ):
            yield
            stream.check()
        self.assertEqual(([], []), (outbound.gaps(), inbound.gaps()))

    def test_a_snat_host_has_only_what_it_needs(self):
        self.wait_for_namespaces(self.edge, "snat")
        wait_equal({"cmp1"}, self.address_holders, "the fg- ports")
        with self.nothing_lost():
            visitor = self.lab.vm("visitor", self.near, "net1")
            self.wait_for_namespaces(self.edge, "snat", "qrouter", "fip")
            self.wait_for_snat(visitor)
            self.assertEqual({"cmp1", "net1"}, self.address_holders())
            visitor.delete()
            self.wait_for_namespaces(self.edge, "snat")
            wait_equal({"cmp1"}, self.address_holders, "the unused fg- port to be deleted")

    def test_drain_moves_a_router_without_ha(self):
        def move(host, *words):
            return drain(host, "edge", "--move", *words)["edge"]

        self.assertEqual("would try", move("net1", "--dry-run")[0])
        self.assertEqual(
            ("stays", "cmp1 cannot take it: its agent_mode is dvr"), move("net1", "--to", "cmp1")
        )
        self.assertEqual(("moved", "net2"), move("net1"))
        self.assertEqual({"net2"}, set(self.api.hosting(self.edge)))
        self.wait_for_snat(self.vm)
        self.assertEqual(("moved", "net1"), move("net2", "--to", "net1"))
        self.wait_for_snat(self.vm)

    def test_any_mix_and_a_rolling_change_either_way(self):
        destinations = (f"192.0.2.{number}" for number in itertools.count(100))

        def net1_follows(*kinds):
            destination = next(destinations)
            routes = [{"destination": f"{destination}/32", "nexthop": self.vm.ipv4}]
            self.api.update("routers", self.edge["id"], routes=routes)
            snat = self.net1.namespace(f"snat-{self.edge['id']}")
            wait_for(lambda: destination in str(snat.show("route")), "the new route")
            self.wait_for_namespaces(self.edge, *kinds)

        with self.nothing_lost():
            self.lab.server.use("router")
            net1_follows("snat", "qrouter", "fip")
            self.lab.server.use(self.plugin)
            net1_follows("snat")
            base.use_hosts("net1", agent="stock")
            net1_follows("snat", "qrouter", "fip")
            self.net1.wait_ready()
            base.use_hosts("net1")
            net1_follows("snat")

    def test_snat_for_a_network_behind_a_second_router(self):
        port = self.api.create("ports", network_id=self.near["id"])
        self.api.add_interface(self.inner, port_id=port["id"])
        back = {"destination": "10.2.0.0/24", "nexthop": port["fixed_ips"][0]["ip_address"]}
        out = {"destination": "0.0.0.0/0", "nexthop": "10.1.0.1"}
        self.api.update("routers", self.edge["id"], routes=[back])
        self.api.update("routers", self.inner["id"], routes=[out])
        self.wait_for_snat(self.nested)
        self.wait_for_namespaces(self.edge, "snat")
        self.wait_for_namespaces(self.inner, "qrouter")
