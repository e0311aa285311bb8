"""Routed hosts on one leaf. `learn` stands in for BGP; tests/fullstack has the real daemons."""

from l3agent.dataplane.ports.driver import bridge_name
from lab.probes import tcp_source
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR, CloudTestCase


class RackTestCase(CloudTestCase):
    scopes = None

    def setUp(self):
        super().setUp()
        self.external = self.cloud.network("203.0.113.0/24", "2001:db8:e::/64", scopes=self.scopes)
        self.device = bridge_name(self.external.id)
        # Any namespace will do. Its only cable leads to a network of its own.
        self.leaf = self.cloud.vm(self.cloud.network("192.0.2.0/24"))
        self.leaf.ip("link delete eth0", *(f"address add {address} dev lo" for address in FAR.values()))
        self.leaf.sysctl({"net/ipv4/ip_forward": 1, "net/ipv6/conf/all/forwarding": 1})
        self.next_hops = {}

    def rack(self, name, mode="dvr_snat", **config):
        option = {"announced_networks": f"{self.external.id}:{self.device}"}
        host = self.cloud.host(name, mode, **config | {"l3agent": option | config.get("l3agent", {})})
        self.cloud.wire(self.external)
        n, device, cable = len(self.cloud.hosts), self.device, f"to-{name}"
        self.next_hops[host] = {4: f"10.250.{n}.1", 6: f"fd00:{n}::1"}
        host.netns.ip(
            f"link delete {self.cloud.trunk(host, self.external)}",
            f"link add uplink up type veth peer name {cable} netns {self.leaf.path}",
            # A bridge's MAC would otherwise change with its ports.
            f"link set {device} address 02:00:00:00:00:{n:02}",
        )
        settings = {"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1, "ipv4/conf/all/send_redirects": 0}
        for each in (device, "uplink"):
            settings |= {f"ipv6/conf/{each}/accept_dad": 0, f"ipv6/conf/{each}/disable_ipv6": 0}
        settings |= {f"ipv{version}/neigh/{device}/proxy_delay": 0 for version in FAR}
        settings |= {f"ipv6/conf/{device}/proxy_ndp": 1, f"ipv4/conf/{device}/send_redirects": 0}
        host.netns.sysctl({f"net/{key}": value for key, value in settings.items()})
        self.leaf.ip(
            f"link set {cable} up",
            f"address add 10.250.{n}.0/31 dev {cable}",
            f"address add fd00:{n}::/127 dev {cable}",
        )
        host.netns.ip(
            f"address add 10.250.{n}.1/31 dev uplink",
            f"address add fd00:{n}::1/127 dev uplink",
            f"route add default via 10.250.{n}.0 protocol bgp",
            f"route add default via fd00:{n}:: protocol bgp",
        )
        self.answer_for_gateways(host)
        return host

    def answer_for_gateways(self, host, verb="replace"):
        host.netns.ip(
            *(f"neighbour {verb} proxy {s.gateway_ip} dev {self.device}" for s in self.external.subnets)
        )

    def routes(self, host):
        """The holder of each prefix that the host announces. A single host is without its length."""
        found = [r for family in "46" for r in host.netns.show(f"-{family} route show protocol 203")]
        return {route["dst"]: route["gateway"] for route in found}

    def learn(self):
        self.leaf.run("sh", "-c", "ip route flush protocol bgp; ip -6 route flush protocol bgp")
        self.leaf.ip(
            *(
                f"route append {prefix} via {hops[version]} src {FAR[version]} protocol bgp"
                for host, hops in self.next_hops.items()
                for prefix in self.routes(host)
                for version in [6 if ":" in prefix else 4]
            )
        )

    def source_seen(self, source, target, address):
        def attempt():
            self.learn()
            return tcp_source(source, target, address, timeout=0.5)

        return wait_for(attempt, f"an answer from {address}", 20)
