"""One router of each kind, for tests that hold for all four."""

from lab import probes
from lab.waiting import wait_for
from tests.functional.support.cloud import CloudTestCase

# Seconds. A probe that must pass may wait long on a loaded machine. One that must fail waits in vain.
PATIENT, BRIEF = 20, 0.1
EXTENSIONS = "port_forwarding,fip_qos,gateway_ip_qos,conntrack_helper,ndp_proxy"
OPTIONS = {"agent": {"extensions": EXTENSIONS}, "l3agent": {"ha_vrrp_fast_advert_int": 0.1}}


def seen_as(source, target, address, *ports):
    """The source address of a TCP connection that must work."""
    return probes.tcp_source(source, target, address, *ports, timeout=PATIENT)


def arrives(source, target, address, *ports):
    """For a datagram that must not."""
    return probes.udp_exchange(source, target, address, *ports, timeout=BRIEF)[0] is not None


def tracked(netns):
    return netns.run("conntrack", "--dump").splitlines()


class SiteTestCase(CloudTestCase):
    """`net` has the gateway. Guests go on `compute`, which for a distributed router is another host."""

    distributed = ha = False

    def setUp(self):
        super().setUp()
        self.net = self.cloud.host("net1", **OPTIONS)
        self.compute = self.cloud.host("cmp1", "dvr", **OPTIONS) if self.distributed else self.net

    def add_router(self, external, *networks, **attributes):
        kind = {"distributed": self.distributed, "ha": self.ha}
        self.router = self.cloud.router(external, *networks, hosts=[self.net], **kind, **attributes)
        self.outside = self.cloud.outside(external)
        return self.router

    @property
    def edge(self):
        return self.net.namespace(self.router.edge)

    def build(self):
        self.cloud.apply()
        if self.ha:
            wait_for(lambda: set(self.router.gateway.fixed_ips) <= self.edge.addresses(), "the promotion")

    def route_from_outside(self, network, via):
        """`via` is a port on the external network."""
        self.outside.ip(*(f"route replace {s.cidr} via {via.address(s.version)}" for s in network.subnets))

    def agent_gateway(self, host):
        return self.neutron.agent_gateways[host.name, self.router.gateway.network.id]
