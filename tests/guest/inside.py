"""Runs in the virtual machine. Its first boot follows docs/guide/install.md, restarts the unit, and reboots.

It stands in for Neutron's server and L2 agent. systemd, sudo, RabbitMQ and Open vSwitch are Debian's.
"""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time
import traceback
import uuid
from pathlib import Path
from unittest import mock

from lab import probes
from lab.namespaces import Netns
from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal, wait_for
from tests.functional.support.neutron import Neutron
from tests.functional.support.resources import Subnet
from tests.hosts.support.server import ScriptedServer

HOST, FAR = "guest", "198.51.100.7"
BROKER = "rabbit://guest:guest@127.0.0.1:5672/"
KINDS = {"legacy": {}, "HA": {"ha": True}, "DVR": {"distributed": True}}
TIMEOUT = 900

# First what the package of the L2 agent would have made.
INSTALL = f"""
useradd --system --user-group --home-dir /var/lib/neutron --create-home neutron
install -d -g neutron -m 750 /etc/neutron
install -g neutron -m 640 /dev/null /etc/neutron/neutron.conf
install -g neutron -m 640 etc/l3agent.conf.sample /etc/neutron/l3_agent.ini
cat >>/etc/neutron/neutron.conf <<END
[DEFAULT]
transport_url = {BROKER}
END
cat >>/etc/neutron/l3_agent.ini <<END
[DEFAULT]
agent_mode = dvr_snat
[agent]
extensions = vpnaas
[vpnagent]
vpn_device_driver = neutron_vpnaas.services.vpn.device_drivers.strongswan_ipsec.StrongSwanDriver
[ovs]
# Emulation is too slow for the default.
ovsdb_timeout = 120
[l3agent]
metadata_ipv4_address = 192.0.2.254
metadata_ipv6_address = 2001:db8:ffff::254
END
l3agent host-files sudoers | install -m 440 /dev/stdin /etc/sudoers.d/l3agent
sudo -u neutron l3agent doctor
install -m 644 etc/systemd/l3agent.service /etc/systemd/system/
systemctl enable --now l3agent
l3agent status
"""


def say(text):
    print(f"[{time.monotonic():4.0f} s] {text}")


def shell(script):
    subprocess.run(["sh", "-exc", script], check=True)


def output(command):
    return subprocess.run(command.split(), stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def unit(name):
    return output(f"systemctl show --value --property={name} l3agent")


def daemons():
    """Their names by pid, without the copies that they fork to run a script."""
    found = {}
    for name in ("haproxy", "keepalived", "radvd"):
        rows = [line.split() for line in output(f"ps -C {name} -o pid=,ppid=").splitlines()]
        found |= {pid: name for pid, parent in rows if parent == "1"}
    return found


class Cloud:
    """A router of each kind. Each has a VM with a floating IP, and one without."""

    def __init__(self):
        # The same ids at each boot.
        numbers = random.Random(0)
        with mock.patch("uuid.uuid4", lambda: uuid.UUID(int=numbers.getrandbits(128), version=4)):
            self._describe()
        shell("ovs-vsctl --may-exist add-br br-int -- set-manager ptcp:6640:127.0.0.1")
        self.outside = self._boot(self.external.port("outside", gateway=True))
        self.outside.ip(f"address add {FAR} dev lo")
        self.paths = {name: (self._boot(port), address) for name, (port, address) in self._sources.items()}
        self.server = ScriptedServer(self.neutron, BROKER)

    def _describe(self):
        self.neutron = neutron = Neutron()
        neutron.modes[HOST] = "dvr_snat"
        self.external = neutron.network("203.0.113.0/24")
        self.networks, self._sources = [self.external, neutron.ha_network], {}
        for number, (kind, attributes) in enumerate(KINDS.items(), 1):
            ipv6 = Subnet(f"2001:db8:{number}::/64", ipv6_ra_mode="slaac")
            self.networks.append(network := neutron.network(f"10.0.{number}.0/24", ipv6))
            router = neutron.router(self.external, network, hosts=[HOST], name=kind, **attributes)
            private, public = neutron.port(network, HOST), neutron.port(network, HOST)
            self._sources[f"{kind} SNAT"] = private, router.gateway.ipv4
            self._sources[f"{kind} floating IP"] = public, router.add_floating_ip(public).address
            neutron.describe(router, HOST)
        neutron.rpc_get_agent_gateway_port(HOST, self.external.id)

    def address_of(self, name):
        return self._sources[name][0].ipv4

    def _vlan(self, network):
        return self.networks.index(network) + 1

    def _boot(self, port):
        name = f"vm{port.id[:11]}"
        netns, subnet = Netns.create(name), port.fixed_ips[port.ipv4]
        output(f"ip link add {name} up type veth peer name eth0 address {port.mac} netns {name}")
        output(
            f"ovs-vsctl --if-exists del-port {name} -- add-port br-int {name} tag={self._vlan(port.network)}"
        )
        netns.ip("link set eth0 up", f"address add {port.ipv4}/24 dev eth0")
        if port.ipv4 != subnet.gateway_ip:
            netns.ip(f"route add default via {subnet.gateway_ip}")
        return netns

    def wire(self):
        """Move the agent's ports from the dead VLAN to their networks'."""
        ports = list(self.neutron.agent_gateways.values())
        for router in self.neutron.routers:
            ports += [
                router.gateway,
                *router.interfaces,
                *router.active_snat_ports,
                *router.ha_ports.values(),
            ]
        names = {name.partition("-")[2]: name for name in output("ovs-vsctl list-ports br-int").split()}
        wiring = "-- set Port {0} tag={1} -- clear Port {0} vlan_mode trunks"
        output("ovs-vsctl " + " ".join(wiring.format(names[p.id[:11]], self._vlan(p.network)) for p in ports))

    def wait_for_traffic(self):
        for name, (vm, address) in self.paths.items():
            wait_equal(
                address, lambda vm=vm: probes.tcp_source(vm, self.outside, FAR, timeout=5), name, TIMEOUT
            )
        say(f"connections pass, from the right address: {', '.join(self.paths)}")


def check_host(cloud):
    """The unit is up at its first try, unprivileged, and its routers work on the kernel's datapath."""
    wait_for(lambda: unit("ActiveState") == "active", "the unit to be ready", TIMEOUT, step=5)
    say("the unit is ready")
    cloud.wire()
    cloud.wait_for_traffic()
    assert output(f"ps -o user= {unit('MainPID')}") == "neutron"
    assert unit("NRestarts") == "0"
    datapath = output("ovs-dpctl show")
    assert "system@ovs-system" in datapath and "qg-" in datapath, datapath


def tunnel(cloud):
    """On the kernel's ESP, between the legacy router and the DVR one. The gateways' network is watched."""
    legacy, _, dvr = cloud.neutron.routers
    (near, _), (far, _) = cloud.paths["legacy floating IP"], cloud.paths["DVR SNAT"]
    own, peer = (cloud.address_of(name) for name in ("legacy floating IP", "DVR SNAT"))
    ends = cloud.neutron.tunnel(legacy, dvr, ["10.0.1.0/24"], ["10.0.3.0/24"])

    def notify(*routers):
        client = cloud.server.client.prepare(topic="ipsec_agent", server=HOST, version="1.0")
        for router in routers:
            client.cast({}, "vpnservice_updated", router={"id": router.id})

    # The peer is not told yet, so that there is a time without a tunnel too.
    notify(legacy)
    wait_equal("DOWN", lambda: ends[0]["status"], "the connection to be loaded", TIMEOUT)
    output("ovs-vsctl -- --may-exist add-port br-int watch -- set Interface watch type=internal")
    mirror = "--id=@m create Mirror name=m select-all=true select-vlan=1 output-port=@p"
    output(f"ovs-vsctl -- --id=@p get Port watch -- {mirror} -- set Bridge br-int mirrors=@m")
    output("ip link set watch up")
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800)) as watch:
        watch.bind(("watch", 0x0800))
        with Pinger(near, peer, interval=1):
            notify(dvr)
            wait_equal(["ACTIVE"] * 2, lambda: [end["status"] for end in ends], "the tunnel", TIMEOUT)
            wait_equal(own, lambda: probes.tcp_source(near, far, peer, timeout=5), "the tunnel", TIMEOUT)
            assert probes.tcp_source(far, near, own, timeout=60) == peer
            ends[0]["admin_state_up"] = False
            notify(legacy)
            wait_equal(["DOWN"] * 2, lambda: [end["status"] for end in ends], "its end", TIMEOUT)
            assert not probes.ping(near, peer, 5)
        packets = []
        with contextlib.suppress(BlockingIOError):
            while True:
                packets.append(watch.recv(2048, socket.MSG_DONTWAIT))
    encrypted = sum(packet[9] == socket.IPPROTO_ESP for packet in packets)
    clear = sum(socket.inet_aton(peer) in (packet[12:16], packet[16:20]) for packet in packets)
    say(f"{encrypted} ESP packets, and {clear} for the peer's prefix in the clear")
    assert encrypted and not clear
    cloud.neutron.vpn_services.clear()
    notify(legacy, dvr)


def scan(cloud):
    """A VM scans its IPv6 subnet through its router. Only here may a test fill the machine's table."""
    router, (vm, _) = cloud.neutron.routers[0], cloud.paths["legacy SNAT"]
    limits = {output(f"sysctl -n net.{family}.neigh.default.gc_thresh3") for family in ("ipv4", "ipv6")}
    assert limits == {"524288"}, limits
    vm.ip(
        "address add 2001:db8:1::5/64 dev eth0 nodad",
        f"route add 2001:db8:1:0:1::/80 via {router.interfaces[0].ipv6}",
    )
    wait_for(lambda: probes.ping(vm, router.interfaces[0].ipv6, 5), "IPv6", TIMEOUT)
    with vm.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sender:
        for number in range(4000):
            sender.sendto(b"?", (f"2001:db8:1:0:1::{number:x}", 9))
    made = output(f"ip -n {router.qrouter} -6 neighbour show nud all").count("2001:db8:1:0:1:")
    (component,) = json.loads(output(f"l3agent show --json {router.id}"))["components"]
    refused = component["boundary_drops"]["neighbour_limit"]
    say(f"a scan of 4000 addresses has left {made} neighbour entries, and {refused} packets were dropped")
    # Under emulation the scan may outlast one turn of the limit.
    assert 0 < made <= 2048 and refused
    cloud.wait_for_traffic()


def restart(cloud):
    before, agent = daemons(), unit("MainPID")
    with contextlib.ExitStack() as stack:
        pingers, streams = {}, []
        for name, (vm, _) in cloud.paths.items():
            pingers[name] = stack.enter_context(Pinger(vm, FAR, interval=0.2))
            streams.append(stack.enter_context(Stream(vm, cloud.outside, FAR, interval=2)))
        say("restarting")
        shell("systemctl restart l3agent")
        say("restarted")
        status = json.loads(output("l3agent status --json"))
        for stream in streams:
            stream.check()
    for name, pinger in pingers.items():
        say(f"{name}: {pinger.lost} of {pinger.sent} pings lost")
    assert not any(pinger.lost for pinger in pingers.values())
    assert status["ready"] and unit("MainPID") != agent, status
    assert daemons() == before, (before, daemons())
    say(f"{len(streams)} TCP connections and these daemons lasted: {sorted(before.values())}")


def main():
    say(f"booted Linux {os.uname().release}")
    cloud = Cloud()
    if Path("/etc/neutron").exists():
        check_host(cloud)
        say(f"after the reboot, these daemons run: {sorted(daemons().values())}")
        shell(
            f"systemctl stop l3agent; tools/isolate {sys.executable} -m testtools.run tests.guest.libreswan"
        )
        return
    shell(INSTALL)
    check_host(cloud)
    scan(cloud)
    restart(cloud)
    tunnel(cloud)
    shell("systemctl reboot")
    time.sleep(TIMEOUT)
    raise TimeoutError("the machine did not reboot")


if __name__ == "__main__":
    try:
        main()
    except Exception:
        subprocess.run(["journalctl", "--no-pager", "--boot", "--lines=100", "--unit=l3agent"])
        traceback.print_exc(file=sys.stdout)
        os._exit(1)
    # The scripted server's threads would keep it running.
    os._exit(0)
