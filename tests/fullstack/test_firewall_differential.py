"""Seeded groups and probes, through neutron-fwaas's iptables driver and through our table."""

import json
import random
import subprocess
import sys

from lab import probes
from lab.waiting import wait_for
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.flows import matrix
from tests.functional.support.services import FIREWALL, rule

SEEDS, PORTS = range(24), (80, 81, 443)


class DifferentialTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        cloud = self.cloud
        external = cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.networks = [cloud.network(f"10.1.{n}.0/24", f"2001:db8:{n}::/64") for n in (1, 2, 3)]
        self.host = cloud.host("net1", "legacy", l3agent={"trusted_external_sources": "203.0.113.0/24"})
        self.router = cloud.router(external, *self.networks, hosts=[self.host])
        self.guests = {f"vm{number}": cloud.vm(network) for number, network in enumerate(self.networks)}
        addresses = [address for guest in self.guests.values() for address in (guest.ipv4, guest.ipv6)]
        self.floating = self.router.add_floating_ip(self.guests["vm0"]).address
        outside = self.guests["outside"] = cloud.outside(external)
        outside.ip(
            f"route add 10.1.0.0/16 via {self.router.gateway.ipv4}",
            f"route add 2001:db8::/46 via {self.router.gateway.ipv6}",
        )
        self.addresses = [*addresses, outside.ipv4, outside.ipv6, self.floating]
        self.host.apply()
        for guest, address in (
            (guest, address) for guest in self.guests.values() for address in self.addresses
        ):
            wait_for(lambda g=guest, a=address: probes.ping(g, a, 0.2), f"{address} to answer", 20)
        self.place = self.host.namespace(self.router.qrouter)
        command = [
            "nsenter",
            f"--net={self.place.path}",
            sys.executable,
            "-W",
            "ignore",
            "-m",
            "tests.fullstack.stock_firewall",
        ]
        self.stock = self.enterContext(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def random_rule(self, chance):
        version, protocol = (
            chance.choice((4, 6)),
            chance.choice((None, "tcp", "tcp", "udp", "udp", "icmp", "sctp")),
        )
        own = [address for address in self.addresses if (":" in address) == (version == 6)]
        prefixes = (
            [None] * 2 * len(own) + own + [f"{address}/{23 if version == 4 else 47}" for address in own]
        )
        has_ports = protocol in ("tcp", "udp")
        return rule(
            chance.choice(("allow", "allow", "deny", "reject")),
            protocol,
            chance.choice((None, "80", "81:443", "1:80")) if has_ports else None,
            version,
            enabled=chance.random() < 0.9,
            source_ip_address=chance.choice(prefixes),
            destination_ip_address=chance.choice(prefixes),
            source_port=chance.choice((None, None, "1:1023", "1024:65535")) if has_ports else None,
        )

    def make_groups(self, chance):
        ports = chance.sample(self.router.interfaces, chance.choice((1, 2, 2, 3)))
        self.neutron.firewall_groups.clear()
        for own in [ports] if len(ports) == 1 or chance.random() < 0.6 else [ports[:1], ports[1:]]:
            ingress, egress = (
                [self.random_rule(chance) for _ in range(chance.randrange(12))] for _ in range(2)
            )
            self.neutron.firewall_group(own, ingress, egress, admin_state_up=chance.random() < 0.9)

    def passing(self, at_least=frozenset()):
        """A probe that is late on a busy machine is not one that was dropped."""
        destinations = [(address, "icmp", 0) for address in self.addresses]
        destinations += [
            (a, protocol, port) for a in self.addresses for protocol in ("tcp", "udp") for port in PORTS
        ]
        found = set()
        for _ in range(3):
            self.place.run("conntrack", "--flush")
            results = matrix(self.guests, PORTS, destinations, 0.05)
            found |= {probe for probe, (arrived, answered) in results.items() if arrived or answered}
            if at_least <= found:
                break
        return found

    def ours(self, verdicts, at_least=frozenset()):
        self.host.configure(FIREWALL | {"l3agent": {"firewall_verdicts": verdicts}})
        self.host.apply()
        self.assertNotIn("neutron-l3-agent", self.place.run("iptables-save"))
        return self.passing(at_least)

    def by_stock(self, at_least):
        self.host.configure({"agent": {"extensions": ""}})
        self.host.apply()
        print(json.dumps(self.neutron.firewall_groups), file=self.stock.stdin, flush=True)
        self.assertEqual("loaded\n", self.stock.stdout.readline())
        return self.passing(at_least)

    def test_nothing_that_stock_drops_gets_through(self):
        everything, dropped, stricter = self.passing(), 0, 0
        for seed in SEEDS:
            self.make_groups(random.Random(seed))
            full = self.ours("full")
            like_stock = self.ours("stock", full)
            stock = self.by_stock(like_stock)
            self.assertEqual((set(), set()), (full - like_stock, like_stock - stock), seed)
            # With two groups, the stock driver has faults that we do not copy.
            if len(self.neutron.firewall_groups) == 1 and stock != like_stock:
                self.assertEqual(stock, self.ours("stock", stock), seed)
            dropped, stricter = dropped + len(everything - stock), stricter + len(like_stock - full)
        self.assertEqual((True, True), (dropped > 20 * len(SEEDS), stricter > 0))
