"""Tunnels between two routers, with the real strongSwan and its ESP in userspace."""

import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from l3agent import files
from l3agent.cli import snapshot
from l3agent.dataplane.daemons.programs import has_ended
from l3agent.features.vpn import strongswan
from l3agent.features.vpn.state import VpnSettings
from lab.traffic import Pinger
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import FAST, HaTestCase
from tests.functional.support.operations import ask, operate, run, server_down
from tests.functional.support.services import KEY
from tests.functional.support.sites import PATIENT, arrives, seen_as
from tests.functional.support.vpn import FAR_SIDE, NEAR, Vpn, VpnTestCase
from tests.tiers import alone


class OnEveryKind:
    def test_a_tunnel_carries_both_families_also_for_a_floating_ip(self):
        ends = [*self.connect(), *self.connect(["2001:db8:1::/64"], ["2001:db8:2::/64"])]
        self.start()
        self.wait_status("ACTIVE", *ends, *self.neutron.vpn_services)
        for guest, version in ((self.plain, 4), (self.public, 4), (self.public, 6)):
            self.assert_carries(guest, version=version)
        self.assertEqual(self.floating, seen_as(self.public, self.outside, FAR[4]))


class DistributedTest(OnEveryKind, VpnTestCase):
    distributed = True


class LegacyTest(OnEveryKind, VpnTestCase):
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

    def test_it_takes_the_place_of_a_pluto_once_it_is_known_to_work(self):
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
        self.patch(strongswan, "START_TIMEOUT", 2)
        plugins = Path(self.net.settings.of(VpnSettings).default_config_area, "charon/plugins.conf")
        working = plugins.read_text()
        for lacking, cause in (("vici", "charon has no VICI socket"), ("xcbc", "no plugin for AES_XCBC_96")):
            ends[0]["ikepolicy"]["auth_algorithm"] = "aes-xcbc"
            plugins.write_text(working.replace(f"{lacking} {{\n  load = 1", f"{lacking} {{\n  load = no"))
            self.net.restart()
            (error,) = (error for outcome in self.net.converge().outcomes for error in outcome.errors)
            self.assertRegex(error, f"left alone.*{cause}")
            self.assertEqual((None, {self.router.qrouter}), (pluto.poll(), self.net.namespaces()))
        ends[0]["ikepolicy"]["auth_algorithm"] = "sha256"
        plugins.write_text(working)
        self.start()
        self.wait_status("ACTIVE", *ends)
        self.assert_carries(self.plain)
        self.assertEqual(-signal.SIGTERM, pluto.poll())

    def test_a_charon_without_vici_stays_until_that_is_installed(self):
        self.patch(strongswan, "START_TIMEOUT", 2)
        plugins = Path(self.net.settings.of(VpnSettings).default_config_area, "charon/plugins.conf")
        working = plugins.read_text()
        plugins.write_text(working.replace("vici {\n  load = 1", "vici {\n  load = no"))
        near, _ = self.connect()
        self.net.converge()
        (self.directory() / "etc/ipsec.conf").write_text("# As the stock agent has left it.\n")
        charon, near["status"] = self.charon(), "ACTIVE"
        operate(self, self.net, wait=False)
        self.net.wait_until_synced()
        wait_for(lambda: "left alone" in str(ask(self.net, "status")["components"]), "the error", PATIENT)
        self.assertEqual((False, "ACTIVE"), (has_ended(charon), near["status"]))
        plugins.write_text(working)
        self.start()
        self.assert_carries(self.plain)
        self.assertTrue(has_ended(charon))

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
        self.start()
        odd = 'a "b" \\ # ü\n}'
        for fields in (
            {
                "ike": {"ike_version": "v1", "pfs": "group5"},
                "far": ["10.2.1.0/25", "10.2.1.0/24"],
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
                "ipsec": {"auth_algorithm": "sha512"},
                "mtu": 1200,
            },
        ):
            self.neutron.vpn_services.clear()
            near, far = self.connect(**fields)
            far["initiator"] = "response-only"
            self.changed()
            self.wait_status("ACTIVE", near, far)
            self.assert_carries(self.plain)
        self.assertLessEqual(self.tunnel_mss(), 1160)

    def test_a_connection_that_cannot_work_is_in_error_alone(self):
        good = self.connect()
        good[0]["status"] = "DOWN"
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
                    {"ipsec": {"encapsulation_mode": "transport"}},
                    {"ipsec": {"transform_protocol": "ah-esp"}},
                    {"ipsec": {"lifetime_units": "kilobytes"}},
                    # The tests' strongSwan has no plugin for it.
                    {"ike": {"auth_algorithm": "aes-cmac"}},
                    {"psk": "another"},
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
            self.assertRegex(
                text, rf"VPN connection +{near['id'][:8]}.* office +ACTIVE .* s old, with [1-9]\d* bytes in"
            )
        (verdict,) = ask(self.net, "check", self.public.ipv4, "--peer", self.remote.ipv4)["routers"]
        self.assertEqual((True, None), (verdict["works"], verdict["cause"]))
        trace = ask(self.net, "trace", "router", self.public.ipv4, self.remote.ipv4, "--tcp", 22)
        self.assertEqual(
            ("encrypted, through the VPN tunnel", self.public.ipv4), (trace["reason"], trace["source"])
        )
        texts += self.log.output, repr(self.net.agent.tracker.routers[self.router.edge].decision)
        self.net.stop()
        directory = self.cloud.directory / "snapshot"
        snapshot.write(
            directory,
            self.net.snapshot(self.neutron)[0],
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
        findings = {finding.check: finding for finding in self.net.examine()}
        self.assertEqual(("ok", "ok"), (findings["charon"].level, findings["IPsec rules"].level), findings)
        self.assertFalse(os.path.exists(self.net.settings.of(VpnSettings).confs_path))


class HaTest(Vpn, HaTestCase):
    def setUp(self):
        super().setUp()
        self.tell_charons_apart()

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
