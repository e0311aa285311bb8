"""The firewall and the VPN on each kind of router, with the real server plugins."""

import contextlib
import functools
import json

from lab import probes, services
from lab.api import L3_AGENT
from lab.fabric import OUTSIDE_IPV4
from lab.release import HAS_PLUGIN
from lab.traffic import Pinger, Poller, Stream
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.base import together
from tests.fullstack.services import CONNECTIONS, GROUPS, KEY, ServicesTestCase
from tests.fullstack.tenants import EXTERNAL_IPV4, KINDS, UPSTREAM, Tenant, wait_paths, wait_working


class EachKind:
    @property
    def server_config(self):
        config = super().server_config
        return config | {
            "DEFAULT": config["DEFAULT"] | {"enable_services_on_agents_with_admin_state_down": True}
        }

    @classmethod
    def build(cls, lab):
        external = lab.api.external_network(EXTERNAL_IPV4)
        cls.tenants = [Tenant(lab, external, number, kind) for number, kind in enumerate(KINDS, 1)]
        wait_working(*cls.tenants)

    def wait_open(self, ingress, egress):
        """Of the ports 8000 and 8001, these are open."""
        outside, paths = self.lab.outside, {}
        for each, port in ((each, port) for each in self.tenants for port in (8000, 8001)):
            for name, path, seen, open_ports in (
                ("in", (outside, each.public, each.address), UPSTREAM, ingress),
                ("SNAT", (each.inner, outside, OUTSIDE_IPV4), each.gateway, egress),
                # Between two compute hosts.
                (
                    "east-west",
                    (each.public, each.inner, each.inner.ipv4),
                    each.public.ipv4,
                    {*ingress} & {*egress},
                ),
            ):
                # The outside's one listener cannot serve two probes at once.
                probe = functools.partial(probes.tcp_source, *path, port + 10 * each.number, timeout=1)
                paths[each.name, name, port] = probe, seen if port in open_ports else None
        wait_paths(paths, "the firewall groups to take effect")

    def assert_named(self, tenant, group, rule, refused):
        """`trace` has Neutron's words for a rule that connections have passed, and for the default."""
        policy = (
            f'"{group["name"]}" \\({group["id"]}\\), ingress policy {group["ingress_firewall_policy_id"]}'
        )
        for port, text in (
            (rule["destination_port"], f'rule 1 "open" \\({rule["id"]}\\) allows it'),
            (str(refused), "no rule matches, so the default denies it"),
        ):
            words = ("trace", tenant.id, OUTSIDE_IPV4, tenant.address, "--tcp", port)
            self.assertRegex(
                self.lab.host("net1").l3agent(*words, check=False), f"{policy}: {text}; hits: [1-9]"
            )

    def test_firewall(self):
        made = [
            self.firewall_group(each, 8000 + 10 * each.number, 8001 + 10 * each.number)
            for each in self.tenants
        ]
        groups = [group for group, _, _ in made]
        self.wait_status("ACTIVE", GROUPS, *groups)
        self.wait_open([8000], [8001])
        self.assert_named(self.tenants[0], *made[0][:2], refused=8011)
        findings = json.loads(self.lab.host("net1").l3agent("doctor", "--json", check=False))["findings"]
        self.assertEqual([], [finding for finding in findings if finding["level"] == "error"])
        self.assertEqual([], [each.name for each in self.tenants if each.id not in str(findings)])

        log = self.api.create(
            "log/logs", resource_type="firewall_group", resource_id=groups[0]["id"], event="DROP"
        )
        lines, legacy = self.lab.host("net1").path("/var/log/firewall.log"), self.tenants[0]
        wait_for(
            lambda: probes.ping(legacy.inner, OUTSIDE_IPV4, 0.2) or log["id"] in lines.read_text(), "a line"
        )
        self.assertRegex(lines.read_text(), f"action=DROP, .*{log['id']}.*src='{legacy.inner.ipv4}'")
        self.api.delete("log/logs", log["id"])

        for each, (_, ingress, _) in zip(self.tenants, made, strict=True):
            self.api.update(
                "fwaas/firewall_rules", ingress["id"], destination_port=str(8001 + 10 * each.number)
            )
        self.wait_status("ACTIVE", GROUPS, *groups)
        self.wait_open([8001], [8001])

        # neutron-fwaas tells no agent of this. The standbys must have heard of it all the same.
        for enabled, status, ports in ((False, "DOWN", []), (True, "ACTIVE", [8001])):
            for group in groups:
                self.api.update(GROUPS, group["id"], admin_state_up=enabled)
            self.wait_status(status, GROUPS, *groups)
            self.wait_open(ports, ports)
        for each in (each for each in self.tenants if each.router["ha"]):
            each.wait_standby_ready()
            each.wait_active(each.fail_over())
        self.wait_open([8001], [8001])

        # Up to neutron-fwaas 24 the server cannot describe a group with one policy by its port.
        for group in groups:
            self.api.update(GROUPS, group["id"], egress_firewall_policy_id=None)
        self.wait_status("ACTIVE", GROUPS, *groups)
        together(*(functools.partial(self.lab.restart_agent, self.lab.host(name)) for name in self.hosts))
        together(*(self.lab.host(name).wait_ready for name in self.hosts))
        self.wait_open([8001], [])
        moved = self.api.show("fwaas/firewall_rules", made[0][1]["id"])
        self.assert_named(self.tenants[0], groups[0], moved, refused=8010)
        for group in groups:
            self.api.update(GROUPS, group["id"], ports=[])
        self.wait_status("INACTIVE", GROUPS, *groups)
        self.wait_open([8000, 8001], [8000, 8001])

    def test_vpn(self):
        def restart_agents():
            hosts = list(map(self.lab.host, self.hosts))
            together(*(functools.partial(self.lab.restart_agent, host) for host in hosts))
            for host in hosts:
                wait_for(
                    lambda h=host: '"synced": true' in h.l3agent("status", "--json", check=False), "the sync"
                )

        legacy, ha, dvr, dvr_ha = self.tenants
        for each in (ha, dvr_ha):
            each.wait_standby_ready()
        # Two ends that both initiate get a second SA, whose coming or going can cost a packet.
        connections = self.tunnel(legacy, dvr, "v1", "response-only")
        connections += self.tunnel(ha, dvr_ha, "v2", "response-only")
        self.wait_status("ACTIVE", CONNECTIONS, *connections)
        paths = [(legacy.public, dvr.inner), (dvr_ha.inner, ha.public)]
        # These have a distributed floating IP.
        paths += [(dvr.public, legacy.inner), (ha.inner, dvr_ha.public)]
        for path in paths:
            self.wait_tunnelled(*path)
        self.lab.wait_settled()
        sas = self.finished_sas()
        with contextlib.ExitStack() as stack:
            pingers = [stack.enter_context(Pinger(source, target.ipv4, 0.05)) for source, target in paths]
            restart_agents()
        self.assertEqual(([[]] * len(paths), sas), ([p.gaps() for p in pingers], self.finished_sas()))

        dvr_ha.wait_active(dvr_ha.fail_over())
        for path in paths:
            self.wait_tunnelled(*path)
        self.wait_status("ACTIVE", CONNECTIONS, *connections)

        # This id makes the server fail for every host that has the router.
        self.api.update(CONNECTIONS, connections[2]["id"], peer_id="10.0.0.0/8")
        restart_agents()
        for path in paths[::2]:
            self.wait_tunnelled(*path)
        wait_working(legacy, dvr)
        self.api.update(CONNECTIONS, connections[2]["id"], peer_id=dvr_ha.gateway)
        for name in self.hosts:
            self.lab.host(name).wait_ready()
        wait_working(*self.tenants)

        for agent in (agents := self.api.find("agents", agent_type=L3_AGENT)):
            self.addCleanup(self.api.update, "agents", agent["id"], admin_state_up=True)
            self.api.update("agents", agent["id"], admin_state_up=False)
        restart_agents()
        for path in paths:
            self.wait_tunnelled(*path)
        for agent in agents:
            self.api.update("agents", agent["id"], admin_state_up=True)
        restart_agents()

        self.api.delete(CONNECTIONS, connections[0]["id"])
        self.wait_status("DOWN", CONNECTIONS, connections[1])
        self.assertEqual(
            [], [name for name in self.hosts if KEY in self.lab.host(name).service("l3agent").log.read_text()]
        )


class StockServerTest(EachKind, ServicesTestCase):
    pass


if HAS_PLUGIN:

    class PluginTest(EachKind, ServicesTestCase):
        plugin = "l3agent-router"


class TakeoverTest(ServicesTestCase):
    agent, hosts = "stock", ("net1", "cmp1", "cmp2")
    extensions, verdicts = "fwaas_v2,vpnaas", "stock"

    @classmethod
    def build(cls, lab):
        external = lab.api.external_network(EXTERNAL_IPV4)
        cls.tenants = [Tenant(lab, external, number, "legacy") for number in (1, 2)]
        wait_working(*cls.tenants)

    def switch(self, agent):
        base.use_hosts("net1", agent=agent, configure=self.agent_config)[0].wait_ready()

    def test_stock_to_l3agent_and_back(self):
        (one, other), outside, host = self.tenants, self.lab.outside, self.lab.host("net1")
        for each in self.tenants:
            services.admit_userspace_esp(host.namespace(each.edge))
        group, *_ = self.firewall_group(one, "1:65535", "1:65535", ping=True)
        self.wait_status("ACTIVE", GROUPS, group)
        connections = self.tunnel(one, other)
        ends = self.wait_loaded({one: connections[0]["id"], other: connections[1]["id"]})
        charons = self.charons()
        denied = functools.partial(probes.udp_exchange, outside, one.public, one.address, timeout=0.02)
        with Poller(denied, 0) as refusals:
            host.stop_agent()
            self.leave_one_sa(ends)
            self.wait_tunnelled(one.inner, other.inner)
            with (
                Pinger(outside, one.address) as allowed,
                Pinger(one.inner, other.inner.ipv4) as tunnelled,
                Stream(one.inner, other.inner, other.inner.ipv4) as stream,
            ):
                self.switch("l3agent")
                self.assertEqual([], base.rules_taken_for_foreign(host))
                self.assertNotIn("neutron-l3-agent", host.namespace(one.edge).run("iptables-save"))
                self.wait_status("ACTIVE", CONNECTIONS, *connections)
                stream.check()
            self.assertEqual(([], []), (allowed.gaps(), tunnelled.gaps()))
            self.switch("stock")
            wait_equal(
                UPSTREAM, lambda: probes.tcp_source(outside, one.public, one.address), "the allowed port"
            )
            self.wait_tunnelled(one.inner, other.inner)
        self.assertEqual({(None, False)}, set(refusals.results))
        self.assertEqual(charons, self.charons())
        self.assertNotIn("l3agent", host.namespace(one.edge).run("nft", "list tables"))
