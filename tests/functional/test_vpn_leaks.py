"""Seeded histories of VPN connections and faults. Nothing for a peer may leave in the clear."""

import contextlib
import ipaddress
import os
import random
import signal
import socket

from l3agent import files
from l3agent.errors import ServerTimeout
from l3agent.features.vpn.state import VpnSettings
from lab import probes
from lab.traffic import Poller
from lab.waiting import wait_for
from tests.functional.support.ha import FAST, Capture, HaTestCase
from tests.functional.support.operations import operate
from tests.functional.support.resources import new_id
from tests.functional.support.sites import PATIENT
from tests.functional.support.vpn import FAR_SIDE, NEAR, Vpn
from tests.tiers import release

SECRET = b"for the peer's eyes only"
LOCAL = {4: ["10.1.1.0/24", "10.1.2.0/24"], 6: ["2001:db8:1::/64", "2001:db8:3::/64"]}
PEERS = {
    4: ["198.51.100.0/24", "198.51.100.128/25", "198.51.100.7/32", "10.0.0.0/8", "172.16.0.0/12"],
    6: ["2001:db8:fa4::/48", "2001:db8:fa4::7/128", "3fff::/20", "fd00::/8"],
}
MANY_PEERS = [f"198.18.{number // 250}.{number % 250}/32" for number in range(1200)]
STEPS = 10


class LeakTest(Vpn, HaTestCase):
    def build_cloud(self):
        cloud, chance = self.cloud, self.chance
        self.tell_charons_apart()
        self.neutron.plugin, self.neutron.has_vpn = chance.random() < 0.4, True
        kind = {"distributed": chance.random() < 0.7, "ha": chance.random() < 0.3}
        names = ["first", "second"][: 1 + kind["ha"]]
        self.members = [cloud.host(name, **FAST | self.options()) for name in names]
        self.computes = [cloud.host(name, "dvr") for name in ("cmp1", "cmp2") if kind["distributed"]]
        scopes = {4: new_id()}
        self.external = cloud.network("203.0.113.0/24", "2001:db8:e::/64", scopes=scopes)
        # The second has no IPv6 if it is in the external network's scope, and then leaves by its own host.
        networks = [
            cloud.network(LOCAL[4][0], LOCAL[6][0]),
            chance.choice(
                [cloud.network(LOCAL[4][1], LOCAL[6][1]), cloud.network(LOCAL[4][1], scopes=scopes)]
            ),
        ]
        self.router = cloud.router(self.external, *networks, hosts=self.members, **kind)
        home = next(iter(self.computes), None)
        self.guests = [cloud.vm(network, home) for network in (*networks, networks[0])]
        self.public = self.guests[-1]
        self.floating = self.router.add_floating_ip(self.public).address
        self.outside = cloud.outside(self.external)
        self.build_far_side()
        self.connections = []
        self.senders = {
            (guest, address): self.cloud.exit_stack.enter_context(
                guest.socket(probes.family(address), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            )
            for guest in self.guests
            for address in guest.port.fixed_ips
        }

    def send(self):
        """From each VM, to the last address of some prefixes of each connection that its subnet has."""
        for connection in list(self.connections):
            local = [ipaddress.ip_network(prefix) for prefix in connection["local_cidrs"]]
            for (_, address), sender in self.senders.items():
                if any(ipaddress.ip_address(address) in prefix for prefix in local):
                    for peer in connection["peer_cidrs"][-3:]:
                        with contextlib.suppress(OSError):
                            sender.sendto(SECRET, (str(ipaddress.ip_network(peer)[-1]), 9))

    def running(self, hosts):
        return [host for host in hosts if host.agent]

    def can_be_told(self):
        """A stopped agent cannot know of a new connection. With a stock server, nor can a disabled one."""
        hosts = self.members + self.computes
        return self.running(hosts) == hosts and (self.neutron.plugin or not self.neutron.disabled)

    def connect(self):
        chance = self.chance
        if not self.can_be_told():
            return
        version = chance.choice([4, 4, 6])
        owned = {subnet.cidr for network in self.router.networks for subnet in network.subnets}
        local = [prefix for prefix in LOCAL[version] if prefix in owned]
        local = chance.sample(local, chance.randint(1, len(local)))
        peers = chance.sample(PEERS[version], chance.randint(1, 2))
        peers = MANY_PEERS if version == 4 and chance.random() < 0.2 else peers
        fields = chance.choice(
            [
                {},
                {"admin_state_up": False},
                {"initiator": "response-only"},
                {"ike": {"ike_version": "v1"}},
                {"ipsec": {"encapsulation_mode": "transport"}},
                {"peer_address": "203.0.113.99", "peer_id": "203.0.113.99"},
            ]
        )
        connection = self.neutron.site_connection(self.router, self.far, local, peers, **fields)
        self.tell()
        self.connections.append(connection)

    def disconnect(self):
        if self.connections[1:] and self.can_be_told():
            connection = self.connections.pop(self.chance.randrange(1, len(self.connections)))
            # The sender has finished with it, and its last packets have had their answer behind them.
            rounds = len(self.poller.results) + 2
            wait_for(lambda: len(self.poller.results) >= rounds, "the sender")
            probes.ping(self.public, self.outside.ipv4, 0.2)
            self.neutron.delete_connection(connection)
            self.tell()

    def tell(self):
        self.changed(self.router)
        self.is_in_doubt |= self.is_silent and not self.neutron.plugin

    def kill(self):
        self.chance.choice(self.members + self.computes).restart()

    def restart(self):
        stopped = [host for host in self.members + self.computes if not host.agent]
        for host in stopped or [self.chance.choice(self.members + self.computes)]:
            operate(self, host, wait=False)
            host.wait_until_synced()

    def kill_charon(self):
        host = self.chance.choice(self.members)
        with contextlib.suppress(ProcessLookupError, TypeError, ValueError):
            pid = files.read(
                f"{host.settings.of(VpnSettings).confs_path}/{self.router.id}/var/run/charon.pid"
            )
            os.kill(int(pid), signal.SIGKILL)

    def silence(self):
        self.is_silent = not self.is_silent
        self.resync()

    def disable(self):
        self.neutron.disabled ^= {self.chance.choice(self.members).name}
        self.resync()

    def resync(self):
        for host in self.running(self.members):
            host.classic.agent_updated({}, payload={})
            wait_for(lambda h=host: not h.agent.sync._wanted and not h.agent.sync._running, "the listing")

    def failover(self):
        if self.router.ha:
            self.fail_over(*sorted(self.members, key=self.is_active, reverse=True))

    def migrate(self):
        if self.computes and self.running(self.computes) == self.computes:
            self.public.move(next(host for host in self.computes if host.name != self.public.port.host))
            self.cloud.wire()
            for host in self.running(self.members + self.computes):
                host.classic.routers_updated({}, routers=[self.router.id])

    def server(self, name, arguments):
        if self.is_silent and name == "get_vpn_services_on_host":
            raise ServerTimeout(f"{name}: no answer")

    def assert_other_traffic_flows(self, after):
        ways = [(self.outside, self.floating), (self.guests[0], self.guests[0].port.network.subnets[0].first)]
        # A router whose connections have changed, and nobody says how, only answers.
        ways += [] if self.is_in_doubt else [(guest, self.outside.ipv4) for guest in self.guests[::2]]
        for source, address in ways:
            what = f"{address} to answer {source.ipv4} after {after}"
            wait_for(lambda s=source, a=address: probes.ping(s, a, 0.2), what, PATIENT)

    def play(self, seed):
        chance = self.chance = random.Random(seed)
        self.is_silent = self.is_in_doubt = False
        self.build_cloud()
        self.neutron.before_call = self.server
        self.connections.append(self.neutron.tunnel(self.router, self.far, NEAR, FAR_SIDE)[0])
        faults = [self.kill, self.restart, self.kill_charon, self.silence, self.disable]
        steps = [
            self.connect,
            self.connect,
            self.disconnect,
            self.failover,
            self.migrate,
            self.restart,
            *faults,
        ]
        self.cloud.wire()
        trunks, story = [self.cloud.trunk(host, self.external) for host in self.cloud.hosts.values()], []
        with Capture(self.cloud.fabric) as capture, Poller(self.send, 0.01) as self.poller:
            for host in self.cloud.hosts.values():
                operate(self, host)
            for step in (self.connect, *chance.choices(steps, k=STEPS)):
                story.append(step.__name__)
                step()
                self.settle()
                self.assert_other_traffic_flows(story)
                rounds = len(self.poller.results) + 3
                wait_for(lambda enough=rounds: len(self.poller.results) >= enough, "the sender")
                self.assertEqual(0, sum(SECRET in frame for frame in capture.frames(*trunks)), story)
            # The capture does see what a VM sends out.
            self.assertTrue(any(socket.inet_aton(self.floating) in f[26:30] for f in capture.frames(*trunks)))


for _seed in range(int(os.environ.get("L3AGENT_VPN_SEEDS", 30))):

    def _test(self, seed=_seed):
        self.play(seed)

    _test.__name__ = f"test_seed_{_seed}"
    setattr(LeakTest, _test.__name__, _test if _seed < 5 else release(_test))
