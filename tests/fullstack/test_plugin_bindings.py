"""`l3agent bindings` and `where --os-cloud`, against Neutron's real API."""

import contextlib
import io
import json

import fixtures
import testtools

from l3agent.cli.main import main
from tests.fullstack.base import LabTestCase
from tests.fullstack.plugin_support import in_server
from tests.fullstack.plugin_support.rows import MODES
from tests.fullstack.plugin_support.topologies import RandomCloud


@contextlib.contextmanager
def command(server, name="bindings"):
    def bindings(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            status = main([name, "--os-cloud", "checks", *arguments])
        return status, out.getvalue()

    with (
        server.serving() as clouds_yaml,
        fixtures.EnvironmentVariable("OS_CLIENT_CONFIG_FILE", str(clouds_yaml)),
        fixtures.EnvironmentVariable("no_proxy", "*"),
    ):
        yield bindings


class BindingsTest(testtools.TestCase):
    @in_server
    def test_shows_what_the_server_computes(self, server):
        with server.rows(1) as rows:
            cloud = RandomCloud(rows, 1, routers=5)
        expected = {
            (router_id, host, kind == "distributed")
            for host in MODES
            for kind in ("centralized", "distributed")
            for router_id in getattr(cloud, kind)(host)
        }
        shown = set()
        with command(server) as bindings:
            for router in rows.all["routers"]:
                components = json.loads(bindings(router["id"], "--json")[1])["components"]
                shown |= {
                    (router["id"], each["host"], each["component"] == "distributed") for each in components
                }
        self.assertEqual(expected, shown)

    @in_server
    def test_gives_the_reasons(self, server):
        with server.rows() as rows:
            rows.host("net1", components=False)
            for host in ("net2", "cmp1", "cmp2"):
                rows.host(host)
            router, other = rows.router(["net1"], name="edge\x1b"), rows.router(["net2"], name="inner")
            subnets = rows.subnets(rows.network("10.0.0.0/24"))
            for each in (router, other):
                rows.interface(each, subnets)
            rows.port(subnets, host="cmp1", migrating_to="cmp2", name="web")
        with command(server) as bindings:
            status, text = bindings(router["id"])
            self.assertEqual(
                (2, "l3agent bindings: no router has the name or id 'nothing'\n"), bindings("nothing")
            )
        self.assertEqual(0, status)
        self.assertIn(f"router edge\\x1b ({router['id']}): DVR", text)
        for line in (
            r"cmp1 +distributed +up +port web \(compute:nova\)",
            r"cmp2 +distributed +up +port web \(compute:nova\), migrating here",
            r"net1 +centralized +up +scheduled",
            r"net1 +distributed +up +the classic protocol builds both parts",
            r"net2 +distributed +up +shares a network with router inner, scheduled here",
        ):
            self.assertRegex(text, line)

    @in_server
    def test_audit_and_repair(self, server):
        with server.rows() as rows:
            for host in ("net1", "net2", "net3", "cmp1"):
                rows.host(host)
            rows.router(["net1"], name="sound")
            rows.router(["net3"], name="sound legacy", distributed=False)
            rows.router(["net3"], name="dvr on legacy")
            rows.router(["cmp1"], name="legacy on dvr", distributed=False)
            rows.router(["net1", "cmp1"], name="ha on dvr", ha=True)
            rows.interface(
                rows.router(["net2", "net1"], name="twice", distributed=False),
                rows.subnets(rows.network("10.0.0.0/24")),
            )
            rows.router(["cmp1"], name="stuck")
            rows.all["router_extra_attributes"][-1]["availability_zone_hints"] = '["elsewhere"]'
        with command(server) as bindings, server.listening(list(rows.agents)):
            status, text = bindings("--audit", "--json")
            found = {(fault["name"], fault["host"]) for fault in json.loads(text)}
            on_cmp1 = {(name, "cmp1") for name in ("legacy on dvr", "ha on dvr", "stuck")}
            self.assertEqual((1, {("dvr on legacy", "net3"), ("twice", "net1"), *on_cmp1}), (status, found))
            status, text = bindings("--repair")
            self.assertEqual(1, status)
            self.assertRegex(text, "stuck .* left: no live agent can take this router")
            hosts = {router["name"]: set(server.api.hosting(router)) for router in rows.all["routers"]}
            self.assertEqual(({"net1", "net2"}, {"net2"}), (hosts["ha on dvr"], hosts["twice"]))
            self.assertIn(hosts["dvr on legacy"], ({"net1"}, {"net2"}))
            self.assertIn(hosts["legacy on dvr"], ({"net1"}, {"net2"}, {"net3"}))
            server.api.schedule(rows.all["routers"][-1])
            self.assertEqual((0, "[]\n"), bindings("--audit", "--json"))

    @in_server
    def test_audit_finds_routers_that_are_not_served_and_counts_the_active_members(self, server):
        with server.rows() as rows:
            rows.host("net1")
            rows.host("net2", protocol="classic")
            outside = rows.subnets(rows.network("203.0.113.0/24", external=True))
            rows.router(name="empty", distributed=False)
            rows.gateway(rows.router(name="nowhere"), outside)
            for name in ("sound", "split", "idle", "misbound"):
                router = rows.router(
                    ["net1", "net2"], name=name, distributed=False, ha=True, active=name != "idle"
                )
                if name == "split":
                    rows.all["ha_router_agent_port_bindings"][-1]["state"] = "active"
                router["_port_host"] = "net2" if name == "misbound" else router["_port_host"]
                rows.gateway(router, outside)
        with command(server) as bindings, server.listening(list(rows.agents)):
            status, text = bindings("--audit", "--json")
            kinds = {
                "nowhere": "unscheduled",
                "split": "two active",
                "idle": "none active",
                "misbound": "bound to standby",
            }
            self.assertEqual(
                (1, kinds), (status, {fault["name"]: fault["kind"] for fault in json.loads(text)})
            )
            hosts = json.loads(bindings("--hosts", "--json")[1])
            self.assertEqual(
                [(3, False), (1, True)], [(h["active"], h["has_yet_to_notice_plugin"]) for h in hosts]
            )
            self.assertIn("net2 has yet to notice the plugin", bindings("sound")[1])
            self.assertRegex(
                bindings("--repair")[1], "(?s)nowhere .* scheduled to net.*net2 has yet to notice"
            )

    @in_server
    def test_repair_adds_a_second_member_on_a_host_that_can_serve(self, server):
        with server.rows() as rows:
            rows.host("net1")
            rows.host("net2", admin_state_up=False)
            rows.host("net3")
            outside = rows.subnets(rows.network("203.0.113.0/24", external=True))
            for name, hosts in (("alone", ["net1"]), ("disabled peer", ["net1", "net2"])):
                rows.gateway(rows.router(hosts, name=name, distributed=False, ha=True), outside)
        with command(server) as bindings, server.listening(list(rows.agents)):
            status, text = bindings("--repair", "--json")
            self.assertEqual(
                {
                    "alone": ("nothing can take over: it has one member", "scheduled to net3"),
                    "disabled peer": (
                        "nothing can take over: net2 is disabled",
                        "left: bring another of its members back",
                    ),
                },
                {fault["name"]: (fault["problem"], fault["outcome"]) for fault in json.loads(text)},
            )
            self.assertEqual((1, {"net1", "net3"}), (status, set(server.api.hosting(rows.all["routers"][0]))))

    @in_server
    def test_where_gives_every_match_in_the_cloud(self, server):
        with server.rows() as rows:
            for host in ("net1", "net2", "cmp1"):
                rows.host(host)
            outside, vms = rows.subnets(rows.network("203.0.113.0/24", external=True)), []
            routers = (
                rows.router(["net1"], name="dvr"),
                rows.router(["net2", "net1"], name="ha", distributed=False, ha=True),
            )
            for router in routers:
                subnets = rows.subnets(rows.network("10.0.0.0/24"))
                vms.append(rows.port(subnets, host="cmp1"))
                rows.gateway(router, outside)
                rows.interface(router, subnets)
            floating = rows.floating_ip(routers[0], vms[0])
        with command(server, "where") as where:

            def matches(address):
                found = json.loads(where(address, "--json")[1])["matches"]
                return {
                    (m["kind"], m["router_name"], m["host"], m["port"] and m["port"]["id"]) for m in found
                }

            self.assertEqual(
                {("floating", "dvr", "cmp1", vms[0]["id"])}, matches(floating["floating_ip_address"])
            )
            both = {("fixed", "dvr", "cmp1", vms[0]["id"]), ("fixed", "ha", "net2", vms[1]["id"])}
            self.assertEqual(both, matches(floating["fixed_ip_address"]))
            gateway = server.api.show("ports", routers[1]["gw_port_id"])["fixed_ips"][0]["ip_address"]
            self.assertEqual({("gateway", "ha", "net2", None)}, matches(gateway))
            self.assertEqual(1, where("192.0.2.1")[0])


class SchemaTest(LabTestCase):
    def test_neutrons_migrations_left_one_binding_table(self):
        self.lab.server.configure()
        tables = {name for [name] in self.lab.database.sql("show tables")}
        self.assertIn("routerl3agentbindings", tables)
        self.assertEqual(set(), {name for name in tables if "csnat" in name})
