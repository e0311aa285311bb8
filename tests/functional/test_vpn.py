"""Tunnels between two routers, with the real strongSwan and its ESP in userspace."""

import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from l3agent import files
from l3agent.cli.snapshot import recording
from l3agent.config import derive
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.process import has_ended
from lab import probes, services
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.flows import Flow
from tests.functional.support.ha import FAST, HaTestCase
from tests.functional.support.operations import ask, operate, run, server_down
from tests.functional.support.services import KEY, STRONGSWAN
from tests.functional.support.sites import BRIEF, PATIENT, arrives, seen_as
from tests.tiers import alone

NEAR, FAR_SIDE = ["10.1.1.0/24"], ["10.2.1.0/24"]


class Vpn:
    """`far` is a legacy router on a host of its own, and `remote` a VM behind it."""

    def options(self):
        area = {"default_config_area": services.userspace_esp(self.cloud.directory)}
        return STRONGSWAN | {"agent": {"extensions": "vpnaas"}, "strongswan": area}

    def build_far_side(self):
        self.far_host = self.cloud.host("far", "legacy", **self.options())
        self.far_network = self.cloud.network("10.2.1.0/24", "2001:db8:2::/64")
        self.far = self.cloud.router(self.external, self.far_network, hosts=[self.far_host])
        self.remote = self.cloud.vm(self.far_network)

    def changed(self):
        for host in (host for host in self.cloud.hosts.values() if host.agent):
            for router in self.neutron.centralized_on(host.name):
                (endpoint,) = host.agent.endpoints["ipsec_agent"]
                endpoint.vpnservice_updated({}, router={"id": router.id})
        self.cloud.notify(*self.neutron.routers)

    def wait_status(self, expected, *connections):
        wait_equal({expected}, lambda: {each["status"] for each in connections}, "the status", 2 * PATIENT)

    def assert_carries(self, guest, remote=None, version=4):
        remote = remote or self.remote
        near, far = guest.port.address(version), remote.port.address(version)
        wait_for(lambda: probes.ping(guest, far, 0.2), "the tunnel to carry packets", 2 * PATIENT)
        self.assertEqual((near, far), (seen_as(guest, remote, far), seen_as(remote, guest, near)))


class VpnTestCase(Vpn, CloudTestCase):
    distributed = False

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.net = cloud.host(**self.options())
        self.compute = cloud.host("cmp1", "dvr") if self.distributed else self.net
        self.external, self.inner = (
            cloud.network("203.0.113.0/24"),
            cloud.network("10.1.1.0/24", "2001:db8:1::/64"),
        )
        self.router = cloud.router(self.external, self.inner, hosts=[self.net], distributed=self.distributed)
        self.plain, self.public = (cloud.vm(self.inner, self.compute) for _ in range(2))
        self.floating = self.router.add_floating_ip(self.public).address
        self.outside = cloud.outside(self.external)
        self.build_far_side()

    def start(self):
        for host in self.cloud.hosts.values():
            operate(self, host)

    def connect(self, near=NEAR, far=FAR_SIDE, **fields):
        return self.neutron.tunnel(self.router, self.far, near, far, **fields)

    def directory(self):
        return Path(self.net.settings.ipsec.confs_path, self.router.id)

    def charon(self):
        return int((self.directory() / "var/run/charon.pid").read_text())


class NeverInTheClear:
    def test_what_is_for_the_peer_is_never_translated_and_never_leaves_in_the_clear(self):
        """The peer does not answer, and its prefix is one that the outside has."""
        self.start()
        flows = [Flow(self, guest, self.outside, FAR[4]).open() for guest in (self.plain, self.public)]
        connection = self.neutron.site_connection(self.router, self.far, NEAR, ["198.51.100.0/24", FAR[4]])
        self.changed()
        self.wait_status("DOWN", connection)
        for enabled in (True, False):
            connection["admin_state_up"] = enabled
            self.changed()
            self.assertEqual([None] * 2, [flow.ask(BRIEF) for flow in flows])
            self.assertEqual(
                [False] * 2, [arrives(vm, self.outside, FAR[4]) for vm in (self.plain, self.public)]
            )
            self.assertEqual(self.floating, seen_as(self.public, self.outside, self.outside.ipv4))
        self.neutron.delete_connection(connection)
        self.changed()
        self.assertEqual([self.router.gateway.ipv4, self.floating], [flow.ask() for flow in flows])

    def test_a_tunnel_carries_both_families_also_for_a_floating_ip(self):
        ends = [*self.connect(), *self.connect(["2001:db8:1::/64"], ["2001:db8:2::/64"])]
        self.start()
        self.wait_status("ACTIVE", *ends, *self.neutron.vpn_services)
        for guest, version in ((self.plain, 4), (self.public, 4), (self.public, 6)):
            self.assert_carries(guest, version=version)
        self.assertEqual(self.floating, seen_as(self.public, self.outside, FAR[4]))


class DistributedTest(NeverInTheClear, VpnTestCase):
    distributed = plugin = True


class LegacyTest(NeverInTheClear, VpnTestCase):
    def test_the_exemption_from_nat_holds_by_itself(self):
        """With ESP in the kernel, packets pass the gateway's rules before they are encrypted."""
        self.neutron.site_connection(self.router, self.far, NEAR, [FAR[4]], admin_state_up=False)
        self.cloud.apply()
        self.net.namespace(self.router.edge).run("nft", "flush chain inet l3agent-feature-vpn only_encrypted")
        for guest in (self.plain, self.public):
            self.assertEqual(guest.ipv4, Flow(self, guest, self.outside, FAR[4]).ask())

    @alone
    def test_a_restart_keeps_the_sa_even_with_the_server_down_and_a_dead_charon_is_replaced(self):
        self.start()
        ends = self.connect()
        self.changed()
        self.wait_status("ACTIVE", *ends)
        self.assert_carries(self.plain)
        charon = self.charon()
        with Pinger(self.plain, self.remote.ipv4) as pinger:
            self.neutron.before_call = server_down
            operate(self, self.net, wait=False)
            wait_for(lambda: "as they were saved" in self.log.output, "the saved routers", PATIENT)
            self.neutron.before_call = lambda name, arguments: None
            self.net.wait_until_synced()
            self.assertEqual([], self.net.plan())
        self.assertEqual((0, charon), (pinger.lost, self.charon()))
        os.kill(charon, signal.SIGKILL)
        self.assert_carries(self.plain)

    def test_it_takes_the_place_of_a_pluto(self):
        """A program of that name stands in for libreswan's, with its mount, its pid file and its port."""
        self.net.apply()
        run_directory = self.directory() / "var/run"
        (run_directory / "pluto").mkdir(parents=True)
        script = f"mount --bind {run_directory} /run; echo $$ >/run/pluto/pluto.pid; exec -a pluto sleep 300"
        namespace = self.net.namespace(self.router.qrouter)
        with namespace.socket(socket.AF_INET, socket.SOCK_DGRAM) as ike:
            ike.bind(("", 500))
            command = ["nsenter", f"--net={namespace.path}", "unshare", "--mount", "bash", "-ec", script]
            pluto = self.net.call(subprocess.Popen, command, pass_fds=[ike.fileno()])
        self.addCleanup(pluto.wait)
        self.addCleanup(pluto.kill)
        wait_for(lambda: files.read(f"/proc/{pluto.pid}/cmdline").startswith("pluto"), "pluto")
        ends = self.connect()
        self.assertIn("charon, in place of libreswan", str(self.net.plan()))
        self.start()
        self.wait_status("ACTIVE", *ends)
        self.assert_carries(self.plain)
        self.assertEqual(-signal.SIGTERM, pluto.poll())

    @alone
    def test_a_change_ends_the_sa_of_its_own_connection_alone(self):
        second = self.cloud.network("10.2.2.0/24")
        self.far.add_interface(second)
        other = self.cloud.vm(second)
        kept, (near, far) = self.connect(), self.connect(far=["10.2.2.0/24"])
        self.start()
        self.assert_carries(self.plain)
        self.assert_carries(self.plain, other)
        with Pinger(self.plain, self.remote.ipv4) as pinger:
            self.neutron.delete_connection(near)
            self.changed()
            self.wait_status("DOWN", far)
        self.assertEqual(0, pinger.lost)
        self.assertFalse(arrives(other, self.plain, self.plain.ipv4))
        self.neutron.delete_connection(far)
        kept[0]["psk"] = "another"
        self.changed()
        self.wait_status("DOWN", *kept)
        self.assertFalse(arrives(self.plain, self.remote, self.remote.ipv4))
        kept[1]["psk"] = "another"
        self.changed()
        self.assert_carries(self.plain)
        charon = self.charon()
        self.neutron.delete_connection(kept[0])
        self.changed()
        self.wait_status("DOWN", kept[1], self.neutron.vpn_services[0])
        self.assertEqual((False, True), (self.directory().exists(), has_ended(charon)))

    def test_options(self):
        for host in (self.net, self.far_host):
            host.configure({"l3agent": {"vpn_strict_proposals": True}})
        self.start()
        odd = 'a "b" \\ # ü\n}'
        for fields in (
            {
                "ike": {"ike_version": "v1", "pfs": "group5"},
                "far": ["10.2.9.0/24", *FAR_SIDE],
                "dpd_action": "disabled",
            },
            {
                "ike": {"encryption_algorithm": "aes-256-gcm-16", "pfs": "group31"},
                "psk": odd,
                "dpd_action": "restart-by-peer",
            },
            {
                "ipsec": {"encryption_algorithm": "aes-128-gcm-12", "pfs": "group19", "lifetime_value": 60},
                "local_id": "@x y",
                "peer_id": "@x y",
            },
            {
                "ipsec": {
                    "transform_protocol": "ah-esp",
                    "encapsulation_mode": "transport",
                    "auth_algorithm": "sha512",
                },
                "mtu": 1200,
            },
        ):
            self.neutron.vpn_services.clear()
            near, far = self.connect(**fields)
            far["initiator"] = "response-only"
            self.changed()
            self.wait_status("ACTIVE", near, far)
            self.assert_carries(self.plain)
        (component,) = ask(self.net, "status")["components"]
        self.assertEqual(["VPN option"] * 2, [item["kind"] for item in component["left_out"]])
        with (
            probes.listener(self.remote, self.remote.ipv4) as server,
            self.plain.socket(socket.AF_INET, socket.SOCK_STREAM) as client,
        ):
            client.connect((self.remote.ipv4, server.getsockname()[1]))
            self.assertLessEqual(client.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG), 1160)

    def test_a_connection_that_cannot_work_is_in_error_alone(self):
        good = self.connect()
        bad = [
            self.neutron.site_connection(self.router, self.far, NEAR, [f"10.9.{number}.0/24"], **fields)
            for number, fields in enumerate(
                (
                    {"external_ip": "203.0.113.250"},
                    {"peer_address": "vpn.example.org"},
                    {"ike": {"pfs": "group99"}},
                    {"ike": {"ike_version": "v1", "encryption_algorithm": "aes-128-gcm-8"}},
                    {"peer_id": "@\n"},
                    {"mtu": "large"},
                    {"peer_cidrs": [f"10.8.{n // 250}.{n % 250}/32" for n in range(1001)]},
                )
            )
        ]
        self.start()
        self.wait_status("ERROR", *bad)
        self.wait_status("ACTIVE", *good)
        status = ask(self.net, "status")
        self.assertEqual(
            {each["id"] for each in bad}, {item["id"] for item in status["components"][0]["left_out"]}
        )
        self.assertEqual((True, []), (status["ready"], self.net.plan()))

    def test_the_commands_know_it_and_the_key_is_nowhere(self):
        near, _ = self.connect()
        self.net.configure({"l3agent": {"metrics_port": 9102}})
        self.start()
        self.wait_status("ACTIVE", near)
        self.assert_carries(self.plain)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = self.net.call(opener.open, "http://127.0.0.1:9102/metrics").read().decode()
        self.assertIn('l3agent_services{kind="VPN connection",status="ACTIVE"} 1.0', metrics)
        texts = [run(self.net, *command)[1] for command in (["status"], ["show", "router"])]
        for text in texts:
            self.assertRegex(text, f"VPN connection +{near['id'][:8]}.* office +ACTIVE")
        trace = ask(self.net, "trace", "router", self.public.ipv4, self.remote.ipv4, "--tcp", 22)
        self.assertEqual(
            ("encrypted, through the VPN tunnel", self.public.ipv4), (trace["reason"], trace["source"])
        )
        texts += self.log.output, repr(self.net.agent.tracker.routers[self.router.edge].decision)
        self.net.stop()
        directory = self.cloud.directory / "snapshot"
        recording.write(
            directory,
            recording.collect(self.neutron, derive.host(self.net.conf), set(), 60, lambda *_: None)[0],
        )
        plan = self.net.call(ask, self.net, "plan", directory)
        self.assertEqual(([], []), (plan["changes"], plan["errors"]))
        texts += [path.read_text() for path in self.cloud.directory.rglob("*") if path.is_file()]
        self.assertEqual([], [text for text in texts if KEY in text])

    def test_under_the_keeper(self):
        self.net.configure({"l3agent": {"keeper_path": self.net.state_path}})
        command = [sys.executable, "-m", "l3agent", "keeper", "--config-file", self.net.config_file]
        keeper = self.net.call(subprocess.Popen, command, stdout=subprocess.DEVNULL)
        self.addCleanup(keeper.wait)
        self.addCleanup(keeper.kill)
        wait_for((self.net.state_path / "l3agent-keeper.sock").exists, "the keeper", 3 * PATIENT)
        near, far = self.connect()
        self.start()
        self.assert_carries(self.plain)
        self.neutron.delete_connection(near)
        self.changed()
        self.wait_status("DOWN", far)
        self.assertFalse(self.directory().exists())

    def test_doctor_tries_strongswan(self):
        findings = {finding.check: finding for finding in self.net.call(self.net.engine.examine)}
        self.assertEqual(("ok", "ok"), (findings["charon"].level, findings["IPsec rules"].level), findings)
        self.assertFalse(os.path.exists(self.net.settings.ipsec.confs_path))


class HaTest(Vpn, HaTestCase):
    def setUp(self):
        super().setUp()
        processes = Daemon.processes

        def on_its_own_host(daemon):
            """The hosts share their processes here, and a charon is known by its router alone."""
            _, is_ike, _ = daemon.pid_file.partition("/var/run/")
            mount = "/".join(Path(daemon.pid_file).parts[-6:-1])
            return [
                pid
                for pid in processes(daemon)
                if not is_ike or mount in (files.read(f"/proc/{pid}/mountinfo") or "")
            ]

        self.patch(Daemon, "processes", on_its_own_host)

    def test_the_tunnel_returns_after_each_failover_with_no_agent_running(self):
        self.build(FAST | self.options())
        self.build_far_side()
        near, far = self.neutron.tunnel(self.router, self.far, NEAR, FAR_SIDE)
        far["initiator"] = "response-only"
        for host in (self.far_host, self.first, self.second):
            operate(self, host)
        self.wait_status("ACTIVE", near)
        self.assert_carries(self.vm)
        self.assertEqual(
            ["STANDBY"],
            [row["status"] for c in ask(self.second, "status")["components"] for row in c["services"]],
        )
        for host in (self.first, self.second):
            host.restart()
        for old, new in ((self.first, self.second), (self.second, self.first)):
            self.fail_over(old, new)
            self.assert_carries(self.vm)


class DistributedHaTest(HaTest):
    distributed = True
