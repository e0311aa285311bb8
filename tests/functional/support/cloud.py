"""Hosts and guests, joined by a learning switch for each network."""

import contextlib
import logging
import os
import shutil
import tempfile
from pathlib import Path

import fixtures
from oslo_config import cfg

from l3agent import loading
from l3agent.agent import fetch_scheduler, inbox
from l3agent.dataplane.linux import netns
from l3agent.dataplane.ports.driver import bridge_name
from lab.namespaces import Netns
from tests.functional.support.hosts import Host, pause_repairs
from tests.functional.support.neutron import Neutron
from tests.functional.support.resources import new_id
from tests.tiers import MarkedTestCase

# An address beyond the external network, by IP version. `Cloud.outside` answers for them.
FAR = {4: "198.51.100.7", 6: "2001:db8:fa4::7"}


def _new_namespace():
    """It lasts while the file is open, and has no name that a host could see."""
    with netns.scratch():
        return open("/proc/thread-self/ns/net")


class Guest(Netns):
    """A VM or an outside host. Its device is eth0."""

    def __init__(self, cloud, port):
        self._file = cloud.exit_stack.enter_context(_new_namespace())
        super().__init__(Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}"))
        self.cloud, self.port = cloud, port
        self.tap = f"tap{port.id[:11]}"

    ipv4 = property(lambda self: self.port.ipv4)
    ipv6 = property(lambda self: self.port.ipv6)

    def boot(self, static=True):
        port = self.port
        self.sysctl({"net/ipv6/conf/default/accept_dad": 0})
        peer = f"peer name {self.tap} mtu 9000 netns {self._place().path}"
        lines = [
            "link set lo up",
            f"link add eth0 address {port.mac} mtu {port.network.mtu} type veth {peer}",
        ]
        self.ip(*lines)
        self._plug()
        lines = ["link set eth0 up"]
        for address, subnet in port.fixed_ips.items():
            if static or subnet.version == 4:
                lines.append(f"address add {address}/{subnet.range.prefixlen} dev eth0")
                if subnet.gateway_ip not in (None, address):
                    lines.append(f"route replace default via {subnet.gateway_ip} dev eth0 onlink")
        self.ip(*lines)
        return self

    def _place(self):
        return self.cloud.hosts[self.port.host].netns if self.port.host else self.cloud.fabric

    def _plug(self):
        self.cloud.wire(self.port.network)
        self._place().ip(f"link set {self.tap} alias guest master {bridge_name(self.port.network.id)} up")

    def move(self, host):
        """Bind the port to a host, or to none, and carry its cable over."""
        old = self._place()
        self.port.host, self.port.migrating_to = host and host.name, None
        old.ip(f"link set {self.tap} netns {self._place().path}")
        self._plug()


class Cloud(fixtures.Fixture):
    def __init__(self, plugin=False):
        self.neutron = Neutron(plugin)
        self.network, self.router = self.neutron.network, self.neutron.router
        self.hosts = {}
        self.neutron.listeners = lambda: {
            name: agent.endpoints for name, host in self.hosts.items() if (agent := host.agent)
        }
        self._wired = set()
        self.repairs_paused = False

    def _setUp(self):
        assert os.environ.get("L3AGENT_ISOLATED"), "run functional tests under tools/isolate"
        # A short path, as daemons keep sockets there.
        self.directory = Path(tempfile.mkdtemp(dir="/run", prefix=""))
        self.directory.chmod(0o755)
        self.addCleanup(shutil.rmtree, self.directory)
        self.exit_stack = contextlib.ExitStack()
        self.addCleanup(self.exit_stack.close)
        file = self.exit_stack.enter_context(_new_namespace())
        self.fabric = Netns(Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"))
        self.fabric.sysctl({"net/ipv6/conf/default/disable_ipv6": 1})

    def host(self, name="net1", mode="dvr_snat", **config):
        """Options go by section: `agent={"extensions": "fip_qos"}`."""
        self.neutron.modes[name] = mode
        self.hosts[name] = Host(self, name, mode, config)
        self.addCleanup(self.hosts[name].close)
        return self.hosts[name]

    def trunk(self, host, network):
        """The name, in `fabric`, of a host's cable for one network. Set it down to cut that."""
        return f"{host.name[:6]}-{network.id[:8]}"

    def wire(self, *networks):
        """Join every host to these networks, and to those that routers use."""
        networks = set(networks)
        for router in self.neutron.routers:
            networks |= router.networks | ({router.gateway.network} if router.gateway else set())
            networks |= {self.neutron.ha_network} if router.ha else set()
        lines = {place: [] for place in (None, *self.hosts.values())}
        for network in networks:
            bridge = bridge_name(network.id)
            for place in lines:
                if (place, network) in self._wired:
                    continue
                self._wired.add((place, network))
                lines[place] += [f"link add {bridge} up mtu 9000 type bridge mcast_snooping 0"]
                if place:
                    trunk = self.trunk(place, network)
                    lines[None] += [
                        f"link add {trunk} up mtu 9000 master {bridge} type veth"
                        f" peer name {trunk} mtu 9000 netns {place.netns.path}"
                    ]
                    lines[place] += [f"link set {trunk} master {bridge} up"]
        for place, commands in lines.items():
            if commands:
                (place.netns if place else self.fabric).ip(*commands)

    def vm(self, network, host=None, static=True):
        """Without a host, its port is unbound. Without `static`, IPv6 is left to SLAAC."""
        return Guest(self, self.neutron.port(network, host)).boot(static)

    def outside(self, network):
        """The external network's upstream router: it has each subnet's gateway address, and those of FAR."""
        guest = Guest(self, network.port("outside", gateway=True)).boot()
        guest.ip(*(f"address add {address} dev lo" for address in FAR.values()))
        return guest

    def pause_repairs(self, paused=True):
        """Have the agents leave damage alone, also those that start later. Notifications still get a pass."""
        self.repairs_paused = paused
        for host in self.hosts.values():
            if host.agent:
                host.service.loop.ask(lambda due=host.agent.due: pause_repairs(due, paused))

    def apply(self):
        return [change for host in self.hosts.values() for change in host.apply()]

    def notify(self, *routers):
        """Send the classic notification to every running agent, and wait until all have acted."""
        self.wire()
        running = [host for host in self.hosts.values() if host.agent]
        for host in running:
            host.classic.routers_updated({"request_id": f"req-{new_id()}"}, routers=[r.id for r in routers])
        for host in running:
            host.settle()


class CloudTestCase(MarkedTestCase):
    """Has `cloud` and its `neutron`. With `plugin`, the server speaks the per-component protocol."""

    plugin = False

    def setUp(self):
        super().setUp()
        self.log = self.useFixture(fixtures.FakeLogger("l3agent", format="%(levelname)s %(message)s"))
        self.patch(logging.getLogger("l3agent"), "propagate", False)
        # `Host.settle` waits for the fetches that follow these delays. This server commits at once.
        self.patch(inbox, "AFTER_ROUTER_UPDATE", (0.05,))
        self.patch(inbox, "AFTER_PUSH", (0.02, 0.05))
        self.patch(fetch_scheduler, "_TIME_TO_BIND", 0.05)
        # A process parses its global config only once, and commands run in this one.
        load = loading.load
        self.patch(loading, "load", lambda flags, conf=None: load(flags, conf or cfg.ConfigOpts()))
        self.cloud = self.useFixture(Cloud(self.plugin))
        self.neutron = self.cloud.neutron
