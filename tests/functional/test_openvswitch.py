"""Ports as the stock OVS agent expects them, against a real Open vSwitch."""

from pathlib import Path

import fixtures

from l3agent.dataplane.linux.netlink import Writer
from l3agent.errors import DataplaneError
from lab.probes import ping
from lab.waiting import wait_for
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.commands import l3agent
from tests.functional.support.ha import Capture, tap
from tests.functional.support.kernel import differences, host_state
from tests.functional.support.sites import PATIENT
from tests.functional.support.switch import Switch

CAPTURES = Path(__file__).parents[1] / "captures"


class Ports:
    def setUp(self):
        super().setUp()
        self.host = self.cloud.host()
        self.switch = self.useFixture(Switch(self.host, ovs_use_veth=self.use_veth))
        self.red = self.cloud.network("10.1.1.0/24", mtu=1400)
        self.router = self.cloud.router(None, self.red, hosts=[self.host])
        self.peer = self.cloud.router(None, hosts=[self.host])
        self.port, self.other = self.router.interfaces[0], self.peer.add_interface(self.red, gateway=False)
        self.name = self.name_of(self.port)

    def name_of(self, port):
        return tap(port) if self.use_veth else port.device("qr")

    def wire(self, *ports):
        """Do the L2 agent's part."""
        wiring = "set Port {0} tag=5 -- clear Port {0} vlan_mode trunks"
        self.switch.vsctl(" -- ".join(wiring.format(self.name_of(port)) for port in ports))

    def wire_and_ping(self):
        self.wire(self.port, self.other)
        self.assertTrue(ping(self.host.namespace(self.router.qrouter), self.other.ipv4, PATIENT))

    def test_a_port_starts_on_the_dead_vlan_and_is_never_plugged_again(self):
        self.host.apply()
        self.assertEqual(
            (4095, "trunk", 4095), self.switch.rows("Port", "tag", "vlan_mode", "trunks")[self.name]
        )
        (ids,) = self.switch.rows("Interface", "external_ids")[self.name]
        expected = {"iface-id": self.port.id, "attached-mac": self.port.mac, "iface-status": "active"}
        self.assertEqual(expected, {key: ids[key] for key in expected})
        self.wire_and_ping()

        self.red.mtu = 1300
        self.host.configure({"DEFAULT": {"ovs_use_veth": not self.use_veth}})
        self.host.apply()
        self.assertEqual((5,), self.switch.rows("Port", "tag")[self.name])
        (link,) = self.host.namespace(self.router.qrouter).show(f"link show {self.port.device('qr')}")
        self.assertEqual((self.port.mac, 1300), (link["address"], link["mtu"]))

    def test_a_port_that_is_wired_late_is_announced_then(self):
        prompt = self.cloud.router(None, hosts=[self.host]).add_interface(self.red, gateway=False)
        self.host.apply()
        with Capture(self.host.namespace(self.peer.qrouter)) as capture:

            def rounds_heard(port):
                arp_request = bytes.fromhex(port.mac.replace(":", "") + "0806 0001 0800 06 04 0001")
                return sum(frame[6:].startswith(arp_request) for frame in capture.frames())

            self.wire(prompt, self.other)
            wait_for(lambda: rounds_heard(prompt) >= 2, "the time for announcements to pass", 30)
            self.assertEqual(0, rounds_heard(self.port))
            self.wire(self.port)
            wait_for(lambda: self.port.ipv4 in capture.announced(), "the late announcement", 20)

    def test_damage_is_repaired_and_orphans_are_swept(self):
        self.switch.vsctl("add-port br-int tapguest -- set Interface tapguest type=internal")
        self.host.apply()
        state, rows = host_state(self.host), self.switch.rows("Interface", "type", "external_ids")
        for damage in (
            lambda: self.switch.vsctl(f"del-port {self.name}"),
            lambda: self.switch.vsctl(f"set Interface {self.name} external_ids:iface-id=other"),
            lambda: self.host.namespace(self.router.qrouter).ip(f"link delete {self.port.device('qr')}"),
            lambda: self.host.run("ip", "netns", "delete", self.router.qrouter),
        ):
            damage()
            self.host.restart()
            self.assertIn(f"port {self.port.device('qr')}", "\n".join(self.host.apply()))
            self.assertEqual([], differences(state, host_state(self.host)))
            self.assertEqual(rows, self.switch.rows("Interface", "type", "external_ids"))
        self.wire_and_ping()

        self.host.run("ip", "netns", "delete", self.router.qrouter)
        self.neutron.routers.clear()
        self.host.restart()
        self.host.apply()
        self.assertEqual(["tapguest"], list(self.switch.rows("Interface", "type")))

    def test_without_ovs_vswitchd_one_line_says_so_and_no_row_is_lost(self):
        self.host.apply()
        self.wire(self.port, self.other)
        rows = self.switch.rows("Port", "_uuid", "tag")
        self.switch.daemon.kill()
        self.switch.daemon.wait()
        # As after a reboot, OVSDB has a port whose device is gone.
        self.host.namespace(self.router.qrouter).ip(f"link delete {self.port.device('qr')}")
        self.host.configure({"OVS": {"ovsdb_timeout": 2}})
        for _ in range(2):
            errors = [error for outcome in self.host.converge().outcomes for error in outcome.errors]
            self.assertEqual(1, len(errors), errors)
            self.assertRegex(errors[0], r"^cannot add port qr-\S+: ovs-vswitchd does not respond[^<]*$")
            self.assertEqual(rows, self.switch.rows("Port", "_uuid", "tag"))

        self.switch.start_daemon()
        self.switch.vsctl("set Bridge br-int external_ids:restarted=yes")
        wait_for(lambda: not self.host.converge().failed, "the port to be plugged")
        self.wire_and_ping()


class VethTest(Ports, CloudTestCase):
    use_veth = True


class InternalTest(Ports, CloudTestCase):
    use_veth = False

    def test_a_new_port_names_ovs_vswitchd_if_that_is_down(self):
        self.switch.daemon.kill()
        self.host.configure({"OVS": {"ovsdb_timeout": 2}})
        self.host.stop()
        done = l3agent(self.host, "apply", CAPTURES / "legacy/net1")
        self.assertEqual(2, done.returncode)
        for line in done.stderr.splitlines():
            self.assertRegex(line, r"cannot add port \S+: ovs-vswitchd does not respond")

    def test_the_tcp_manager_is_added_by_the_first_write_and_by_no_reader(self):
        self.useFixture(fixtures.EnvironmentVariable("OVS_RUNDIR", str(self.switch.directory)))
        self.host.configure({"OVS": {"ovsdb_connection": "tcp:127.0.0.1:6640"}})
        findings = {finding.check: finding.level for finding in self.host.examine()}
        self.assertEqual("ok", findings["switch"])
        self.assertNotEqual([], self.host.plan())
        self.assertEqual("", self.switch.vsctl("get-manager"))

        self.host.apply()
        self.assertEqual("ptcp:6640:127.0.0.1\n", self.switch.vsctl("get-manager"))
        self.host.run("ovs-vsctl", "--db=tcp:127.0.0.1:6640", "--retry", "--timeout=60", "show")
        self.wire_and_ping()

    def test_this_hosts_switch_does_not_stand_in_for_another(self):
        self.useFixture(fixtures.EnvironmentVariable("OVS_RUNDIR", str(self.switch.directory)))
        self.host.configure({"OVS": {"ovsdb_connection": "tcp:192.0.2.9:6640"}})
        error = self.assertRaises(DataplaneError, self.host.call, self.host.engine.check)
        self.assertIn("OVSDB at tcp:192.0.2.9:6640 does not answer", str(error))

    def test_a_device_that_blinks_and_ignores_its_first_mac(self):
        write, pranks = Writer.link, {"vanish": True, "ignore": True}

        def unreliable(writer, command, **values):
            if values.get("address") == self.port.mac and pranks.pop("vanish", False):
                values["index"] = 2**20
            elif values.get("address") == self.port.mac and pranks.pop("ignore", False):
                del values["address"]
            write(writer, command, **values)

        self.patch(Writer, "link", unreliable)
        self.host.apply()
        (link,) = self.host.namespace(self.router.qrouter).show(f"link show {self.name}")
        self.assertEqual(({}, self.port.mac, 1400), (pranks, link["address"], link["mtu"]))
        self.wire_and_ping()
