"""What a tunnel accepts of its peer, when it counts as up, and what it says when it is not."""

import os
import shutil
import socket
import threading
import time
import urllib.request
from pathlib import Path

from l3agent.cli import snapshot
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.ports.driver import bridge_name
from l3agent.errors import ConfigError, DataplaneError
from l3agent.features.vpn import connections
from l3agent.features.vpn.charon import talking_to, vici_session
from l3agent.features.vpn.state import VpnSettings
from l3agent.features.vpn.strongswan import CHARON
from lab import probes
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.operations import ask, operate, run
from tests.functional.support.services import KEY
from tests.functional.support.sites import PATIENT
from tests.functional.support.vpn import FAR_SIDE, NEAR, VpnTestCase
from tests.tiers import alone

STRONG = {"encryption_algorithm": "aes-256", "auth_algorithm": "sha512", "pfs": "group20"}


class NegotiationTestCase(VpnTestCase):
    def wait_cause(self, cause, connection, host=None):
        wait_equal(cause, lambda: self.row(connection, host)["cause"], "the cause", 2 * PATIENT)
        self.wait_status("DOWN", connection)

    def second_subnets(self):
        """Give each side one more, and return a VM on each."""
        near, far = self.cloud.network("10.1.2.0/24"), self.cloud.network("10.2.2.0/24")
        self.router.add_interface(near)
        self.far.add_interface(far)
        return self.cloud.vm(near), self.cloud.vm(far)


class PolicyTest(NegotiationTestCase):
    def test_only_the_policys_algorithms_are_accepted(self):
        self.start()
        for policy in ("ikepolicy", "ipsecpolicy"):
            self.neutron.vpn_services.clear()
            near, far = self.connect()
            near[policy] = near[policy] | STRONG
            self.changed()
            self.wait_cause("proposal", near)
            self.wait_cause("proposal", far, self.far_host)
            far[policy] = near[policy]
            self.changed()
            self.wait_status("ACTIVE", near, far)

    def load_as_an_older_version(self, host, router, connection):
        """Replace what the agent has loaded with a connection that takes strongSwan's defaults."""
        host.restart()
        name, child = "ike-0123456789ab", f"{connection['id']}_0123456789ab_0"
        selectors = {"local_ts": connection["local_cidrs"], "remote_ts": connection["peer_cidrs"]}
        config = {
            "version": 2,
            "local_addrs": [connection["external_ip"]],
            "remote_addrs": [connection["peer_address"]],
            "proposals": ["aes128-sha256-modp2048"],
            "local": {"auth": "psk"},
            "remote": {"auth": "psk"},
            "children": {child: selectors | {"esp_proposals": ["aes128-sha256-modp2048"]}},
        }
        path = f"{host.settings.of(VpnSettings).confs_path}/{router.id}/var/run/charon.vici"
        with talking_to(path) as charon, vici_session(path) as session:
            for loaded in charon.loaded():
                charon.unload(loaded)
            for key in charon.key_names():
                charon.unload_key(key)
            for sa in charon.sas():
                charon.terminate(sa)
            session.load_shared({"id": name, "type": "IKE", "data": KEY})
            charon.load({name: config})
        return name, child

    def plan_from_a_snapshot(self):
        directory = self.cloud.directory / f"snapshot{time.monotonic_ns()}"
        snapshot.write(directory, self.net.snapshot(self.neutron)[0])
        self.net.stop()
        return self.net.call(ask, self.net, "plan", directory)

    def test_an_older_sa_stays_if_it_fits_its_policy_and_plan_names_one_that_does_not(self):
        near, far = self.connect(initiator="response-only")
        self.start()
        self.load_as_an_older_version(self.far_host, self.far, far)
        names = self.load_as_an_older_version(self.net, self.router, near)
        with talking_to(str(self.directory() / "var/run/charon.vici")) as charon:
            charon.initiate(*names)
        self.assert_carries(self.plain)
        numbers = [(sa.number, [child.number for child in sa.children]) for sa in self.sas()]
        self.assertEqual("routine", self.plan_from_a_snapshot()["verdict"])
        operate(self, self.net)
        self.wait_status("ACTIVE", near)
        self.assertEqual(numbers, [(sa.number, [child.number for child in sa.children]) for sa in self.sas()])
        self.assertEqual([], self.net.plan())

        self.net.restart()
        self.load_as_an_older_version(self.far_host, self.far, far)
        self.load_as_an_older_version(self.net, self.router, near)
        with talking_to(str(self.directory() / "var/run/charon.vici")) as charon:
            charon.initiate(*names)
        self.assert_carries(self.plain)
        for change, words in (
            (STRONG, "it has AES_CBC-128, HMAC_SHA2_256_128"),
            ({"encapsulation_mode": "transport"}, "in error"),
        ):
            near["ipsecpolicy"] = far["ipsecpolicy"] | change
            plan = self.plan_from_a_snapshot()
            ended = [
                row["what"] for row in plan["changes"] if row["affects_traffic"] and "SA of" in row["what"]
            ]
            self.assertEqual("affects traffic", plan["verdict"])
            self.assertRegex(str(ended), f"SA of {near['id']}: .*{words}")
        near["ipsecpolicy"] = far["ipsecpolicy"] | STRONG
        operate(self, self.net)
        wait_equal([], self.sas, "the SA to end")

    def test_no_name_and_no_readable_file_tells_of_the_key(self):
        def traces():
            with talking_to(str(self.directory() / "var/run/charon.vici")) as charon:
                names, (key,) = charon.loaded(), charon.key_names()
            paths = (
                path for path in self.directory().rglob("*") if path.is_file() and path.stat().st_mode & 0o044
            )
            return (names, {path: path.read_text() for path in paths if path.suffix != ".pid"}), key

        near, _ = self.connect()
        self.net.apply()
        public, first = traces()
        near["psk"] = "another"
        self.net.apply()
        self.assertEqual(public, traces()[0])
        self.assertNotEqual(first, traces()[1])
        # The same key has another name under another charon.
        near.update(psk=KEY, admin_state_up=False)
        self.net.apply()
        near["admin_state_up"] = True
        self.net.apply()
        self.assertNotEqual(first, traces()[1])

    def test_plan_refuses_the_config_that_run_refuses(self):
        self.net.configure({"vpnagent": {"vpn_device_driver": "libreswan_ipsec.LibreSwanDriver"}})
        (self.cloud.directory / "sync_routers.json").write_text("[]")
        error = self.assertRaises(ConfigError, run, self.net, "plan", self.cloud.directory)
        self.assertIn("vpn_replace_libreswan", str(error))


class PairsTest(NegotiationTestCase):
    def test_it_is_active_only_once_every_pair_has_an_sa(self):
        """Like libreswan, the peer takes one pair in each child SA."""
        other, remote = self.second_subnets()
        own, theirs = [*NEAR, "10.1.2.0/24"], [*FAR_SIDE, "10.2.2.0/24"]
        self.start()
        for version in ("v2", "v1"):
            self.neutron.vpn_services.clear()
            fields = {"ike": {"ike_version": version}}
            near = self.neutron.site_connection(self.router, self.far, own, theirs, **fields)
            pairs = [
                self.neutron.site_connection(
                    self.far, self.router, [b], [a], initiator="response-only", **fields
                )
                for a in own
                for b in theirs
            ]
            pairs[-1]["admin_state_up"] = False
            self.changed()
            self.wait_status("ACTIVE", *pairs[:-1])
            self.wait_cause("prefixes", near)
            wait_for(lambda c=near: "1 of 4 pairs" in self.row(c)["reason"], "the reason")
            pairs[-1]["admin_state_up"] = True
            self.changed()
            self.wait_status("ACTIVE", near)
            for guest in (self.plain, other):
                for target in (self.remote, remote):
                    self.assert_carries(guest, target)

    def test_a_peer_that_takes_all_pairs_at_once_gets_one_sa(self):
        self.second_subnets()
        near, far = self.connect([*NEAR, "10.1.2.0/24"], [*FAR_SIDE, "10.2.2.0/24"])
        far["initiator"] = "response-only"
        for host in (self.far_host, self.net):
            operate(self, host)
        self.wait_status("ACTIVE", near, far)
        self.assertEqual([1], [len(sa.children) for sa in self.sas()])

    def test_two_connections_to_one_peer_may_differ_in_their_timers(self):
        _, remote = self.second_subnets()
        ends = [self.connect(), self.connect(far=["10.2.2.0/24"])]
        for number, (near, _) in enumerate(ends):
            near.update(initiator="response-only", dpd_interval=10 + number)
        self.start()
        self.wait_status("ACTIVE", *ends[0], *ends[1])
        self.assert_carries(self.plain, remote)

    def test_a_wide_prefix_carries_the_peers_traffic_and_leaves_the_rest(self):
        other, _ = self.second_subnets()
        ends = self.connect(far=["10.0.0.0/8"])
        self.start()
        self.wait_status("ACTIVE", *ends)
        self.assert_carries(self.plain)
        self.assert_carries(self.plain, other)
        self.assertTrue(probes.ping(self.plain, "10.1.1.1", PATIENT))

    def test_a_new_connection_displaces_none(self):
        large = [f"10.9.{number // 250}.{number % 250}/32" for number in range(999)]
        near, far = self.connect(far=[*FAR_SIDE, *large], initiator="response-only")
        self.start()
        self.wait_status("DOWN", near)
        new = self.neutron.site_connection(self.router, self.far, NEAR, ["10.8.0.0/24"])
        self.changed()
        self.wait_status("ERROR", new)
        self.assertEqual(["waiting"] * 2, [self.row(near)["cause"], self.row(far, self.far_host)["cause"]])

    def test_a_child_that_charon_refuses_harms_no_other(self):
        ends, (bad, _) = self.connect(), self.connect(far=["10.2.2.0/24"])
        config = connections.Child.config

        def with_a_fault(child):
            return config(child) | ({"mode": "none"} if child.tunnel.id == bad["id"] else {})

        self.patch(connections.Child, "config", with_a_fault)
        self.start()
        self.wait_status("ERROR", bad)
        self.wait_status("ACTIVE", *ends)
        self.neutron.delete_connection(bad)
        self.changed()
        self.assert_carries(self.plain)
        self.assertEqual(("ACTIVE", []), (ends[0]["status"], self.net.plan()))

    def test_an_mtu_of_0_clamps_nothing(self):
        self.connect(mtu=0)
        self.start()
        self.assert_carries(self.plain)
        self.assertGreater(self.tunnel_mss(), 1300)


class TroubleTest(NegotiationTestCase):
    def test_a_wrong_key_is_named_everywhere(self):
        self.net.configure({"l3agent": {"metrics_port": 9102}})
        self.start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for version in ("v1", "v2"):
            self.neutron.vpn_services.clear()
            near, far = self.connect(ike={"ike_version": version})
            far.update(psk="another", initiator="response-only")
            self.changed()
            self.wait_cause("authentication", near)
            self.wait_cause("authentication", far, self.far_host)
        words = "the two ends have different keys or ids"
        self.assertRegex(self.log.output, f"WARNING The VPN connection {near['id']} .* is DOWN: .*{words}")
        for command in (["status"], ["show", "router"]):
            self.assertIn(words, run(self.net, *command)[1])
        (verdict,) = ask(self.net, "check", self.public.ipv4, "--peer", self.remote.ipv4)["routers"]
        self.assertEqual((False, "VPN"), (verdict["works"], verdict["cause"]["check"]))
        self.assertIn(words, verdict["cause"]["text"])
        found = [ask(self.net, "check", self.public.ipv4, *way) for way in ([], ["--peer", FAR[4]])]
        self.assertEqual(["unproven", "works"], [each["verdict"] for each in found])
        metrics = self.net.call(opener.open, "http://127.0.0.1:9102/metrics").read().decode()
        self.assertIn(
            f'l3agent_vpn_connection_down{{cause="authentication",connection_id="{near["id"]}"', metrics
        )

    @alone
    def test_a_silent_peer_is_down_within_its_timeout(self):
        self.start()
        for version in ("v1", "v2"):
            self.neutron.vpn_services.clear()
            near, far = self.connect(ike={"ike_version": version}, dpd_interval=2, dpd_timeout=5)
            self.changed()
            self.wait_status("ACTIVE", near, far)
            trunk = self.cloud.trunk(self.far_host, self.external)
            self.cloud.fabric.ip(f"link set {trunk} nomaster")
            # strongSwan's own repeats last 165 s. The margin is for a busy machine.
            wait_equal("DOWN", lambda c=near: c["status"], "dead peer detection", 5 + 3)
            self.wait_cause("no_answer", near)
            self.cloud.fabric.ip(f"link set {trunk} master {bridge_name(self.external.id)}")

    def test_a_charon_that_stops_in_the_middle_of_an_answer_is_not_waited_for(self):
        path = str(self.cloud.directory / "vici")
        with socket.create_server(path, family=socket.AF_UNIX) as server:

            def begin_an_answer():
                self.addCleanup((peer := server.accept()[0]).close)
                peer.sendall(bytes(2))

            threading.Thread(target=begin_an_answer).start()
            with (
                self.assertRaisesRegex(DataplaneError, "does not answer"),
                vici_session(path, 1) as session,
            ):
                session.version()

    def test_the_documented_way_to_swanctl_works(self):
        near, _ = self.connect()
        self.net.apply()
        self.assertIn(
            near["id"], self.net.run("sh", self.directory() / "l3agent.sh", "swanctl", "--list-conns")
        )

    def test_it_finds_strongswan_where_the_rhel_family_has_it(self):
        """Debian's programs stand in, under those paths and with the settings that those have built in."""
        root, area = (
            self.cloud.directory / "rhel",
            Path(self.net.settings.of(VpnSettings).default_config_area),
        )
        shutil.copytree(area, rhel_area := root / "etc/strongswan/strongswan.d")
        (rhel_area / "paths.conf").write_text("include /etc/strongswan/strongswan.d/paths/*.conf\n")
        (rhel_area / "paths").mkdir()
        (rhel_area / "paths/vici.conf").write_text(
            "charon {\nplugins {\nvici {\nsocket = unix:///run/strongswan/charon.vici\n}\n}\n}\n"
        )
        charon = Path(programs.find(CHARON).path)
        (libexec := root / "usr/libexec/strongswan").mkdir(parents=True)
        shutil.copy(charon, libexec)
        for place in ("etc", "usr/libexec"):
            self.net.run(
                "mount", "-t", "overlay", "-o", f"lowerdir={root / place}:/{place}", "rhel", f"/{place}"
            )
        self.net.run("mount", "--bind", "/dev/null", charon)
        self.net.configure({"strongswan": {"default_config_area": "/etc/strongswan.d"}})
        ends = self.connect()
        self.start()
        self.wait_status("ACTIVE", *ends)
        self.assertEqual("/usr/libexec/strongswan/charon", os.readlink(f"/proc/{self.charon()}/exe"))
        self.assertTrue((self.directory() / "etc/strongswan.d/paths").exists())
