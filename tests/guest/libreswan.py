"""Runs in the virtual machine: tunnels on the kernel's ESP, with libreswan as peer and as forerunner."""

import base64
import socket
from pathlib import Path

import jinja2

from l3agent import files
from l3agent.dataplane.daemons.programs import has_ended
from l3agent.features.vpn import strongswan
from l3agent.features.vpn.state import VpnSettings
from lab import probes
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.ha import Capture
from tests.functional.support.operations import operate
from tests.functional.support.services import KEY, STRONGSWAN
from tests.functional.support.vpn import Vpn

# tools/guest has put the stock driver's own templates here.
TEMPLATES = Path("/opt/stock/neutron_vpnaas/services/vpn/device_drivers/template/libreswan")
NEAR, REMOTE = ["10.1.1.0/24", "10.1.2.0/24"], ["10.2.1.0/24", "10.2.2.0/24"]
TIMEOUT = 300
_WORDS = {"aes-128": "aes128", "group14": "modp2048", "v1": "never", "v2": "insist"}


class Libreswan:
    """A pluto with the files, the mounts and the commands that the stock driver gives it."""

    def __init__(self, test, host, namespace, directory, connection):
        self._host, self._namespace, self._directory = host, namespace, directory
        self._id = connection["id"]
        for name in ("etc/ipsec.d", "var/run"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        policies = {
            name: {key: _WORDS.get(value, value) for key, value in connection[name].items()}
            for name in ("ikepolicy", "ipsecpolicy")
        }
        words = {
            "initiator": "add",
            "local_id": connection["external_ip"],
            "local_ip_vers": 4,
            "psk": "0s" + base64.b64encode(KEY.encode()).decode(),
        }
        service = {"id": self._id, "ipsec_site_connections": [connection | policies | words]}
        for name, template in (("ipsec.conf", "ipsec.conf"), ("ipsec.secrets", "ipsec.secret")):
            text = jinja2.Template((TEMPLATES / f"{template}.template").read_text()).render(
                vpnservice=service, virtual_privates=",".join(f"%v4:{prefix}" for prefix in NEAR + REMOTE)
            )
            # libreswan 5 has IKEv1 off.
            (directory / "etc" / name).write_text(
                text.replace("config setup\n", "config setup\n    ikev1-policy=accept\n") + "\n"
            )
        for name in ("hosts", "resolv.conf"):
            (directory / "etc" / name).touch()
        self.ipsec("checknss")
        self.ipsec("pluto", "--config", "/etc/ipsec.conf", "--uniqueids", "--logfile", "/run/pluto.log")
        test.addCleanup(self.stop)
        log = directory / "var/run/pluto.log"
        test.addOnException(lambda _: print((files.read(log) or "")[-3000:]))
        wait_for(
            lambda: self._id in self.ipsec("status", check=False), "pluto's connections", TIMEOUT, step=1
        )
        self.pid = int((directory / "var/run/pluto/pluto.pid").read_text())

    def ipsec(self, *words, check=True):
        script = 'mount --bind $1/etc /etc && mount --bind $1/var/run /run && shift && exec ipsec "$@"'
        enter = ["nsenter", f"--net={self._namespace.path}", "unshare", "--mount", "sh", "-c", script, "sh"]
        return self._host.run(*enter, self._directory, *words, check=check)

    def initiate(self):
        self.ipsec("whack", "--name", self._id, "--asynchronous", "--initiate")

    def stop(self):
        if (self._directory / "var/run/pluto/pluto.ctl").exists():
            self.ipsec("whack", "--shutdown", check=False)


class KernelEspTestCase(Vpn, CloudTestCase):
    """`router` has two subnets, and so has `site`, which is a plain Linux host."""

    def options(self):
        return STRONGSWAN | {"agent": {"extensions": "vpnaas"}}

    def setUp(self):
        super().setUp()
        # Emulation is too slow for the default.
        self.patch(strongswan, "START_TIMEOUT", 60)
        cloud = self.cloud
        self.net = cloud.host(**self.options())
        self.external = cloud.network("203.0.113.0/24")
        networks = [cloud.network(prefix) for prefix in NEAR]
        self.router = cloud.router(self.external, *networks, hosts=[self.net])
        self.guests = [cloud.vm(network, self.net) for network in networks]
        self.floating = self.router.add_floating_ip(self.guests[0]).address
        self.outside, self.site = cloud.outside(self.external), cloud.vm(self.external)
        self.site.gateway = self.site.port
        self.addresses = [prefix.replace(".0/24", ".7") for prefix in REMOTE]
        self.site.ip(*(f"address add {address}/24 dev lo" for address in self.addresses))

    def connect(self, version, remote=REMOTE, **fields):
        """Returns the connection, and the libreswan that is its peer."""
        self.neutron.vpn_services.clear()
        near = self.neutron.site_connection(
            self.router, self.site, NEAR, remote, ike={"ike_version": version}, **fields
        )
        far = near | {"local_cidrs": remote, "peer_cidrs": NEAR, "external_ip": self.site.ipv4}
        far |= dict.fromkeys(("peer_address", "peer_id"), near["external_ip"])
        return near, Libreswan(self, self.net, self.site, self.cloud.directory / near["id"], far)

    def wait_active(self, connection):
        wait_equal("ACTIVE", lambda: connection["status"], "the tunnel", TIMEOUT)

    def carries(self, guest, address):
        """A datagram each way. The site's own end must name its source, as it has several."""
        with (
            self.site.socket(socket.AF_INET, socket.SOCK_DGRAM) as far,
            guest.socket(socket.AF_INET, socket.SOCK_DGRAM) as near,
        ):
            far.bind((address, 0))
            for each in (near, far):
                each.settimeout(5)
            try:
                near.sendto(b"secret", far.getsockname())
                source = far.recvfrom(10)[1]
                far.sendto(b"secret", source)
                return source[0] == guest.ipv4 and near.recv(10) == b"secret"
            except OSError:
                return False

    def assert_every_pair_carries(self):
        for guest in self.guests:
            for address in self.addresses:
                wait_for(lambda g=guest, a=address: self.carries(g, a), f"{guest.ipv4} to {address}", TIMEOUT)
        with Capture(self.cloud.fabric) as wire:
            self.assertTrue(all(self.carries(g, a) for g in self.guests for a in self.addresses))
            frames = wire.frames(self.cloud.trunk(self.net, self.external), self.site.tap)
        self.assertGreaterEqual(sum(frame[23] == socket.IPPROTO_ESP for frame in frames), 8)
        self.assertEqual([], [frame for frame in frames if b"secret" in frame])


class PeerTest(KernelEspTestCase):
    def test_every_pair_carries_in_both_versions_from_either_end(self):
        operate(self, self.net)
        for version in ("v2", "v1"):
            for initiator in ("bi-directional", "response-only"):
                print(f"IKE{version}, {initiator}")
                near, peer = self.connect(version, initiator=initiator)
                self.changed()
                if initiator == "response-only":
                    wait_equal("DOWN", lambda c=near: c["status"], "the connection", TIMEOUT)
                    peer.initiate()
                self.wait_active(near)
                self.assert_every_pair_carries()
                peer.stop()

    def test_wide_and_public_prefixes_with_a_second_gateway_address(self):
        near, _ = self.connect("v2", ["10.0.0.0/8", "198.51.100.0/24"])
        gateway = self.router.gateway
        gateway.fixed_ips = {"203.0.113.5": gateway.fixed_ips[gateway.ipv4]} | gateway.fixed_ips
        operate(self, self.net)
        self.wait_active(near)
        self.assert_every_pair_carries()
        one, other = self.guests
        self.outside.ip(f"route add {self.floating} dev eth0 src {FAR[4]}")
        self.assertTrue(probes.ping(one, "10.1.1.1", 60))
        self.assertEqual(one.ipv4, probes.tcp_source(one, other, other.ipv4, timeout=60))
        self.assertEqual(FAR[4], probes.tcp_source(self.outside, one, self.floating, timeout=60))


class TakeoverTest(KernelEspTestCase):
    def options(self):
        return {}

    def test_libreswan_goes_only_once_strongswan_is_known_to_work(self):
        near, _ = self.connect("v2")
        self.net.apply()
        directory = Path(self.net.settings.of(VpnSettings).confs_path, self.router.id)
        pluto = Libreswan(self, self.net, self.net.namespace(self.router.qrouter), directory, near)
        pluto.initiate()
        self.assert_every_pair_carries()

        without_vici = self.cloud.directory / "strongswan.d"
        self.net.run(
            "sh", "-c", f"cp -r /etc/strongswan.d {without_vici}; rm {without_vici}/charon/vici.conf"
        )
        options = {"agent": {"extensions": "vpnaas"}, "l3agent": {"vpn_replace_libreswan": True}}
        self.net.configure(options | {"strongswan": {"default_config_area": without_vici}})
        self.assertIn(
            "charon has no VICI socket", str([each.errors for each in self.net.converge().outcomes])
        )
        self.assertFalse(has_ended(pluto.pid))
        self.assert_every_pair_carries()

        self.net.configure({"strongswan": {"default_config_area": "/etc/strongswan.d"}})
        operate(self, self.net)
        self.wait_active(near)
        self.assertTrue(has_ended(pluto.pid))
        self.assert_every_pair_carries()
