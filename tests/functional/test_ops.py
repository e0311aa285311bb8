"""status, show, doctor, snapshot, the metrics and the probes."""

import json
import os
import re
import socket
import stat
import threading
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import fixtures
from prometheus_client.parser import text_string_to_metric_families

from l3agent.agent import offline
from l3agent.cli import snapshot
from l3agent.config.settings import host_settings
from l3agent.dataplane.linux_dataplane import LinuxDataplane
from l3agent.errors import L3AgentError
from l3agent.features import registry
from l3agent.rpc.saved import SavedReplies
from l3agent.state.diagnostics import NeighbourTable
from lab.probes import tcp_source
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.commands import l3agent
from tests.functional.support.operations import ask, operate, run

ROOT = Path(__file__).parents[2]
PORT = 9102


class Site(CloudTestCase):
    def build(self, **config):
        cloud = self.cloud
        self.host = cloud.host(**config)
        self.external, self.red = cloud.network("203.0.113.0/24"), cloud.network("10.1.1.0/24")
        self.router = cloud.router(self.external, self.red, hosts=[self.host], distributed=True, name="web")
        self.vm = cloud.vm(self.red, self.host)
        self.floating = self.router.add_floating_ip(self.vm)

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with self.host.call(opener.open, f"http://127.0.0.1:{PORT}{path}", timeout=30) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.get("/metrics")[1]) for s in family.samples
        )
        return sum(
            s.value for s in samples if s.name == f"l3agent_{name}" and labels.items() <= s.labels.items()
        )


class CommandTest(Site):
    def test_status_and_show(self):
        self.cloud.pause_repairs()
        self.build(l3agent={"drift_check_interval": 3600}, agent={"check_child_processes_interval": 0})
        host = self.host
        done = l3agent(host, "status")
        self.assertEqual((2, 1), (done.returncode, len(done.stderr.splitlines())))
        self.assertIn("no agent is running", done.stderr)
        operate(self, host)
        self.assertEqual(0o600, stat.S_IMODE((host.state_path / "l3agent.sock").stat().st_mode))
        self.assertEqual("", host.netns.run("ss", "-Hltn"))
        status = ask(host, "status")
        self.assertEqual((True, "classic"), (status["ready"], status["protocol"]))
        self.assertEqual(
            ["centralized", "distributed", "floating"], [c["kind"] for c in status["components"]]
        )

        code, text = run(host, "show", "web")
        self.assertEqual(0, code)
        self.assertRegex(text, rf"floating +{self.floating.address} +{self.vm.ipv4}")
        self.assertIn(f"+-- fip-{self.external.id}", run(host, "show", "web", "--diagram")[1])
        device = self.router.interfaces[0].device("qr")
        host.namespace(self.router.qrouter).ip(f"address add 10.9.9.9/24 dev {device}")
        drift = ask(host, "show", "web")["components"][0]["drift"]
        self.assertEqual([f"remove address 10.9.9.9/24 dev {device}"], drift)
        self.assertIn("10.9.9.9", host.namespace(self.router.qrouter).addresses())

        twin = self.cloud.router(None, hosts=[host], name="web")
        odd = self.cloud.router(None, hosts=[host], name="\033[2J")
        bad = self.cloud.router(None, hosts=[host], overrides={"routes": 7})
        for router in (twin, odd, bad):
            host.classic.routers_updated({}, routers=[router.id])
        wait_equal(6, lambda: len(ask(host, "status")["components"]), "the new routers")
        self.assertIn("fits 2 routers", str(self.assertRaises(L3AgentError, run, host, "show", "web")))
        code, text = run(host, "status")
        self.assertEqual(1, code)
        self.assertNotIn("\033", text)
        self.assertRegex(text, rf"{bad.id[:8]} .* failed .*routes")

    def test_doctor_names_each_fault_with_a_remedy(self):
        self.build(
            DEFAULT={"transport_url": "rabbit://me:hush-hush@127.0.0.1:5672/", "pd_dhcp_driver": "dibbler"},
            agent={"extensions": "fip_qos,fwaas"},
            ovs={"ovsdb_timeout": 1},
            l3agent={"metric_port": 1},
        )
        config = self.host.config_file
        config.write_text(config.read_text().replace("linuxbridge", "openvswitch"))
        done = l3agent(self.host, "doctor", "--json")
        self.assertEqual(1, done.returncode, done.stderr)
        self.assertNotIn("hush-hush", done.stdout + done.stderr)
        findings = json.loads(done.stdout)["findings"]
        by_level = {
            level: [f["check"] for f in findings if f["level"] == level]
            for level in ("ok", "warning", "error")
        }
        self.assertEqual(["extension", "switch", "broker"], by_level["error"], findings)
        self.assertEqual(2, by_level["warning"].count("option"))
        self.assertLessEqual({"kernel", "NAT", "rate limits", "keepalived"}, set(by_level["ok"]))
        self.assertEqual([], [f for f in findings if f["level"] != "ok" and not f["remedy"]])


class ServiceTest(Site):
    def test_metrics_and_probes(self):
        self.build(
            l3agent={
                "metrics_port": PORT,
                "drift_check_interval": 1,
                "traffic_metrics": True,
                "max_connections_per_address": 5,
            }
        )
        host, outside = self.host, self.cloud.outside(self.external)
        self.cloud.router(None, hosts=[host], ha=True)
        answering = threading.Event()
        self.addCleanup(answering.set)
        self.neutron.before_call = lambda name, arguments: answering.wait(60)
        operate(self, host, wait=False)
        self.assertEqual((503, "waiting for the broker and the server\n"), self.get("/ready"))
        self.assertEqual([200, 404], [self.get(path)[0] for path in ("/live", "/other")])
        self.assertIn(f"127.0.0.1:{PORT}", host.netns.run("ss", "-Hltn"))
        answering.set()
        wait_equal(200, lambda: self.get("/ready")[0], "readiness")
        self.assertEqual(1, self.metric("components", kind="distributed", state="programmed"))
        self.assertLessEqual(4, self.metric("apply_seconds_count"))
        self.assertEqual(self.floating.address, tcp_source(self.vm, outside, FAR[4], timeout=10))
        wait_for(lambda: self.metric("conntrack_fullest_entries"), "the connection to be counted")
        repairs = self.metric("drift_repairs_total")
        host.namespace(self.router.qrouter).run("nft", "flush ruleset")
        wait_for(lambda: self.metric("drift_repairs_total") > repairs, "the repair to be counted")

        counted = {"address": self.floating.address, "direction": "egress"}
        outside.ip("link set eth0 down")
        host.namespace(f"fip-{self.external.id}").ip("neighbour flush all")
        with self.vm.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for port in range(7000, 7010):
                sender.sendto(bytes(1000), (FAR[4], port))
        wait_equal(1, lambda: self.metric("trouble", check="gateway"), "the silent gateway to show")
        wait_equal(5, lambda: self.metric("refused_connections_total"), "the refusals")
        self.assertEqual(5, self.metric("address_bytes_total", **counted) // 1028)
        self.assertEqual([], ask(host, "status", "--unhealthy", self.floating.address)["components"])

        self.router.routes = [("198.18.0.0/24", "192.0.2.77")]
        host.classic.routers_updated({}, routers=[self.router.id])
        wait_equal(1, lambda: self.metric("left_out", kind="route"), "the route to be left out")
        self.assertEqual(200, self.get("/ready")[0])
        self.assertEqual(
            {self.router.id}, {row["router_id"] for row in ask(host, "status", "--unhealthy")["components"]}
        )

        served = {
            sample.name.removesuffix("_count")
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if re.fullmatch(r"l3agent_.*(?<!_bucket)(?<!_sum)(?<!_created)", sample.name)
        }
        # With no more traffic, the kernel may have forgotten the gateway by now.
        served.add("l3agent_trouble")
        # test_vpn_negotiation.py has a connection that is down.
        served.add("l3agent_vpn_connection_down")
        # test_firewall.py has a group in error.
        served.add("l3agent_services")
        # test_announcements.py has a host that announces.
        served.add("l3agent_announced_routes")
        # test_ha_fitness.py has a standby.
        served.add("l3agent_ha_standby_fit")
        # test_switch_view.py has tunnels.
        served |= {"l3agent_tunnel_peer_trouble", "l3agent_tunnel_flows_ok"}
        alerts, dashboard, manual = (
            set(re.findall(r"l3agent_\w+", (ROOT / path).read_text()))
            for path in ("etc/prometheus/alerts.yml", "etc/grafana/l3agent.json", "docs/reference/metrics.md")
        )
        self.assertLessEqual(alerts | {re.sub("_bucket$", "", name) for name in dashboard}, served)
        self.assertEqual(manual, served | {"l3agent_boundary_dropped_packets_total"})

        self.router.overrides["routes"] = 7
        host.classic.routers_updated({}, routers=[self.router.id])
        wait_equal(2, lambda: self.metric("components", state="stale"), "the bad reply to show")
        self.assertEqual(503, self.get("/ready")[0])
        wait_for(lambda: self.metric("failures_total", stage="fetch"), "the failure to be counted")

        released, run_pass = threading.Event(), host.engine.engine._run_pass
        self.addCleanup(released.set)
        host.engine.engine._run_pass = lambda task: released.wait(60) and run_pass(task)
        host.service._settings.stuck_after = 0.5
        wait_equal(503, lambda: self.get("/live")[0], "the stuck worker to show")
        released.set()
        wait_equal(200, lambda: self.get("/live")[0], "the worker to be live again")

    def test_systemd_and_a_small_neighbour_table(self):
        self.build()
        self.cloud.router(None, hosts=[self.host], overrides={"routes": 7})
        path = str(self.cloud.directory / "notify")
        systemd = self.cloud.exit_stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        systemd.bind(path)
        systemd.settimeout(30)
        self.useFixture(fixtures.EnvironmentVariable("NOTIFY_SOCKET", path))
        self.useFixture(fixtures.EnvironmentVariable("WATCHDOG_USEC", "300000"))
        small = staticmethod(lambda: [NeighbourTable(4, 0, 1024, 0)])
        # `self.patch` would put the static method back as a plain function.
        self.enterContext(mock.patch.object(LinuxDataplane, "neighbour_tables", small))
        answering = threading.Event()
        self.addCleanup(answering.set)
        self.neutron.before_call = lambda name, arguments: answering.wait(60)
        operate(self, self.host, wait=False)
        self.assertNotIn("NOTIFY_SOCKET", os.environ)
        self.assertIn("set net.ipv4.neigh.default.gc_thresh3 to 524288", self.log.output)

        def heard():
            return systemd.recv(4096).decode().splitlines()

        self.assertEqual(["STATUS=waiting for the broker and the server", "WATCHDOG=1"], heard())
        answering.set()
        wait_for(lambda: "READY=1" in heard(), "READY in spite of the bad router")
        self.assertIn(self.router.snat, self.host.namespaces())
        released, run_pass = threading.Event(), self.host.engine.engine._run_pass
        self.addCleanup(released.set)
        self.host.engine.engine._run_pass = lambda task: released.wait(60) and run_pass(task)
        self.host.service._settings.stuck_after = 0.5
        self.host.classic.routers_updated({}, routers=[self.router.id])
        wait_for(lambda: "WATCHDOG=1" not in heard(), "the watchdog to go unfed")


class SnapshotTest(Site):
    def test_plan_of_a_snapshot_finds_nothing_to_do(self):
        self.build(agent={"extensions": "port_forwarding,fip_qos,conntrack_helper"})
        host, neutron = self.host, self.neutron
        self.floating.qos_policy_id = neutron.qos_policy(egress=1000)
        neutron.forward(self.router.add_floating_ip(), "tcp", 22, self.vm.ipv4, 22)
        self.router.overrides["vpn"] = {"admin_password": "hush-hush"}
        blue = self.cloud.network("10.1.2.0/24")
        target = self.cloud.router(self.external, blue, hosts=[], distributed=True)
        neutron.port(blue, "elsewhere").migrating_to = host.name
        called = set()

        def take(name, known):
            neutron.before_call = lambda method, arguments: called.add(
                (method, arguments.get("auto_schedule"))
            )
            files, notes = host.snapshot(neutron, known)
            neutron.before_call = lambda *_: None
            snapshot.write(self.cloud.directory / name, files)
            return self.cloud.directory / name, notes

        self.assertIn("fg- port", take("early", set())[1][0])
        self.assertEqual({}, neutron.agent_gateways)
        host.apply()
        # As a stock server does, it leaves a migration's target out of the whole list.
        sync = neutron.rpc_sync_routers
        neutron.rpc_sync_routers = lambda host, router_ids: [
            router for router in sync(host, router_ids) if router_ids or router["id"] != target.id
        ]
        directory, notes = take("saved", {target.id})
        self.assertEqual([], notes)
        self.assertFalse(called & {("get_router_ids", None), ("get_centralized_router_ids", True)})
        self.assertNotIn("hush-hush", "".join(file.read_text() for file in directory.iterdir()))
        self.assertEqual(0o700, stat.S_IMODE(directory.stat().st_mode))
        self.assertEqual(self.plugin, (directory / "get_distributed_router_ids.json").exists())
        self.assertRaises(L3AgentError, snapshot.check_target, directory)

        saved = SavedReplies(directory, registry.snapshot_parts())
        arguments = (saved, saved.routers, host_settings(host.conf), host.conf, host.engine)
        report = host.call(offline.converge, *arguments, prune=True, dry_run=True)
        self.assertEqual(([], [], False), (report.errors, report.unknown, report.differs))
        self.assertIn(target.qrouter, [outcome.namespace for outcome in report.outcomes])


class PluginSnapshotTest(SnapshotTest):
    plugin = True
