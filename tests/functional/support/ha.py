"""An HA router on two hosts, with a guest and an upstream router."""

import contextlib
import os
import re
import signal
import socket

from l3agent import files
from l3agent.dataplane.daemons.programs import has_ended
from l3agent.dataplane.linux.addresses import holds
from l3agent.dataplane.ports.driver import LinuxBridge
from l3agent.features.ha.driver import HaDriver
from l3agent.model.values import IP
from lab.probes import ping
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.hosts import spying_on_roles, wait_for_the_watcher
from tests.functional.support.operations import ask
from tests.functional.support.resources import Subnet

FAST = {"l3agent": {"ha_vrrp_fast_advert_int": 0.2}}
_ETH_P_ALL, _SO_RCVBUFFORCE = 3, 33


class Capture:
    """The frames that arrive at any device of a namespace, present or future."""

    def __init__(self, netns):
        self._netns, self._frames = netns, []
        self._socket = netns.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 24)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._socket.close()

    def frames(self, *devices):
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, (device, _, kind, *_) = self._socket.recvfrom(2048, socket.MSG_DONTWAIT)
                if kind != socket.PACKET_OUTGOING:
                    self._frames.append((device, frame))
        return [frame for device, frame in self._frames if device in devices or not devices]

    def announced(self):
        """The addresses of gratuitous ARP."""
        arp = (frame for frame in self.frames() if frame[12:14] == b"\x08\x06")
        return {socket.inet_ntoa(frame[28:32]) for frame in arp if frame[28:32] == frame[38:42]}


def tap(port):
    return f"tap{port.id[:11]}"


class HaTestCase(CloudTestCase):
    distributed = False

    def setUp(self):
        super().setUp()
        # A cut link stands for a fault in the switch. Mended at once, it would race with the failover.
        self._cut_ports, fault = set(), LinuxBridge.fault

        def fault_unless_cut(driver, host, port, link):
            found = fault(driver, host, port, link)
            return None if port.device in self._cut_ports else found

        self.patch(LinuxBridge, "fault", fault_unless_cut)

    def build(self, timers=FAST, members=2, **options):
        """`first` is active. The others have nothing until `join`."""
        cloud = self.cloud
        config = timers | {"DEFAULT": timers.get("DEFAULT", {}) | options}
        self.members = [cloud.host(name, **config) for name in ("first", "second", "third")[:members]]
        self.first, self.second = self.members[:2]
        self.compute = cloud.host("cmp", "dvr") if self.distributed else None
        self.external = cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.red = cloud.network("10.1.1.0/24", Subnet("2001:db8:1::/64", ipv6_ra_mode="slaac"))
        self.router = cloud.router(
            self.external, self.red, hosts=self.members, ha=True, distributed=self.distributed
        )
        self.outside, self.vm = cloud.outside(self.external), cloud.vm(self.red, self.compute)
        self.outside.ip(f"route add 2001:db8:1::/64 via {self.router.gateway.ipv6}")
        # Its port is unbound, so a DVR router serves it centrally too.
        self.public = cloud.vm(self.red) if not self.distributed else None
        self.floating = self.router.add_floating_ip(self.public or cloud.neutron.port(self.red))
        if self.compute:
            self.compute.apply()
        self.first.apply()
        self.wait_until_active(self.first)

    def join(self):
        for host in self.members[1:]:
            host.apply()

    def keepalived(self, host):
        """The pids of its parent, and of the child that speaks VRRP. Each is None if it does not run."""
        stem = f"{host.state_path}/ha_confs/{self.router.id}.pid.keepalived"
        pids = (int(files.read(path) or 0) for path in (stem, f"{stem}-vrrp"))
        return tuple(pid if pid and not has_ended(pid) else None for pid in pids)

    def imitate_stock(self, host):
        """No agent looks after it, its keepalived lacks our options, and has the password as it was typed."""
        host.apply()
        host.stop()
        config = host.state_path / "ha_confs" / self.router.id / "keepalived.conf"
        text = re.sub(r".*(_repeat|higher_prio|notify).*\n", "", config.read_text())
        config.write_text(re.sub("auth_pass .*", f"auth_pass {host.conf.ha_vrrp_auth_password}", text))
        os.kill(self.keepalived(host)[0], signal.SIGHUP)

    def drain(self, host):
        """Without an agent."""
        host.call(host.driver(HaDriver).set_drained, self.router.edge, True)

    def edge(self, host):
        return host.namespace(self.router.edge)

    def is_active(self, host):
        with self.edge(host).entered():
            return holds(IP(f"169.254.0.{self.router.vr_id}"))

    def wait_until_active(self, host):
        def is_alone():
            members = [one for one in self.members if self.router.edge in one.namespaces()]
            return [one for one in members if self.is_active(one)] == [host]

        wait_for(is_alone, f"{host.name} alone to be active", 30)

    def wait_for_traffic(self):
        for address in FAR.values():
            wait_for(lambda far=address: ping(self.vm, far, 0.2), f"an answer from {address}", 20)
        if self.public:
            wait_for(lambda: ping(self.outside, self.floating.address, 0.2), "the floating IP", 20)

    def set_ha_link(self, host, state):
        port = self.router.ha_ports[host.name]
        self._cut_ports.add(port.device("ha"))
        host.netns.ip(f"link set {tap(port)} {state}")
        if state == "up":
            self._cut_ports.remove(port.device("ha"))

    def silence(self, host, *networks, silent=True):
        """Have the switches drop all that crosses a host's cables, by default all. No carrier changes."""
        networks = networks or (self.neutron.ha_network, self.red, self.external)
        lines = (
            f"link set dev {self.cloud.trunk(host, one)} state {0 if silent else 3}\n" for one in networks
        )
        self.cloud.fabric.run("bridge", "-batch", "-", stdin="".join(lines))

    def restore(self, host, *networks):
        self.silence(host, *networks, silent=False)

    def fitness(self, host):
        """What `status` says of a standby."""
        (row,) = (row for row in ask(host, "status")["components"] if row["namespace"] == self.router.edge)
        return row["fitness"], row["fitness_reason"]

    def wait_until_fit(self, *hosts):
        for host in hosts:
            wait_equal(("fit", None), lambda one=host: self.fitness(one), f"{host.name} to be fit", 40)

    def priority(self, host):
        """In keepalived's config, once that is loaded."""
        keepalived = host.driver(HaDriver).member(self.router.edge).keepalived
        text = files.read(f"{keepalived.directory}/keepalived.conf")
        return keepalived.priority() if keepalived.daemon.has_loaded(text) else None

    def fail_over(self, old, new):
        self.set_ha_link(old, "down")
        self.wait_until_active(new)
        self.set_ha_link(old, "up")

    def virtual_addresses(self, host):
        """All on the router's ports."""
        return {
            address["local"]
            for link in self.edge(host).show("address")
            if link["ifname"][:3] in ("qr-", "qg-", "sg-")
            for address in link["addr_info"]
        }

    def virtual_routes(self, host):
        """The static ones, of both families and all tables."""
        return {route["dst"] for route in self.edge(host).show("route show table all protocol static")}

    def wait_for_adverts(self, count):
        """Time in which a member that has lost touch would take over."""
        with Capture(self.cloud.fabric) as capture:
            trunks = [self.cloud.trunk(host, self.neutron.ha_network) for host in self.members]

            def adverts():
                return sum(
                    frame[12:14] == b"\x08\0" and frame[23] == 112 for frame in capture.frames(*trunks)
                )

            wait_for(lambda: adverts() >= count, "VRRP adverts", 30)

    @contextlib.contextmanager
    def no_transition(self):
        told = []
        with contextlib.ExitStack() as stack:
            for host in (self.first, self.second):
                wait_for_the_watcher(host)
                stack.enter_context(spying_on_roles(host.engine.engine, told))
            yield
            for host in (self.first, self.second):
                wait_for_the_watcher(host)
        self.assertEqual([], told)
