"""Two sites, each behind a router, for the tests of the VPN."""

import socket
from pathlib import Path

from l3agent import files
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.features.vpn.charon import talking_to
from l3agent.features.vpn.state import VpnSettings
from lab import probes, services
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.operations import ask, operate
from tests.functional.support.services import STRONGSWAN
from tests.functional.support.sites import PATIENT, seen_as

NEAR, FAR_SIDE = ["10.1.1.0/24"], ["10.2.1.0/24"]


class Vpn:
    """`far` is a legacy router on a host of its own, and `remote` a VM behind it."""

    def options(self):
        area = {"default_config_area": services.userspace_esp(self.cloud.directory)}
        return STRONGSWAN | {"agent": {"extensions": "vpnaas"}, "strongswan": area}

    def tell_charons_apart(self):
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

    def build_far_side(self):
        self.far_host = self.cloud.host("far", "legacy", **self.options())
        self.far_network = self.cloud.network("10.2.1.0/24", "2001:db8:2::/64")
        self.far = self.cloud.router(self.external, self.far_network, hosts=[self.far_host])
        self.remote = self.cloud.vm(self.far_network)

    def changed(self, *routers):
        """Send what the server sends for a change of these routers' connections, or of all."""
        for host in (host for host in self.cloud.hosts.values() if host.agent):
            for router in self.neutron.centralized_on(host.name):
                if host.name not in self.neutron.disabled and (router in routers or not routers):
                    (endpoint,) = host.agent.endpoints["ipsec_agent"]
                    endpoint.vpnservice_updated({}, router={"id": router.id})
            if self.neutron.plugin:
                host.classic.routers_updated({}, routers=[r.id for r in routers or self.neutron.routers])
        self.settle()

    def settle(self):
        """Wait for the agents, and for those that they tell. A fetch that keeps failing does not count."""
        for host in 2 * [host for host in self.cloud.hosts.values() if host.agent]:
            host.settle(with_retries=False)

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

    def tunnel_mss(self):
        """The MSS that a new TCP connection through the tunnel gets."""
        with (
            probes.listener(self.remote, self.remote.ipv4) as server,
            self.plain.socket(socket.AF_INET, socket.SOCK_STREAM) as client,
        ):
            client.connect((self.remote.ipv4, server.getsockname()[1]))
            return client.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)

    def directory(self):
        return Path(self.net.settings.of(VpnSettings).confs_path, self.router.id)

    def charon(self):
        return int((self.directory() / "var/run/charon.pid").read_text())

    def sas(self):
        with talking_to(str(self.directory() / "var/run/charon.vici")) as charon:
            return [sa for sa in charon.sas() if not sa.is_half_open]

    def row(self, connection, host=None):
        """What `status` says of a connection."""
        rows = (row for each in ask(host or self.net, "status")["components"] for row in each["services"])
        return next(row for row in rows if row["id"] == connection["id"])
