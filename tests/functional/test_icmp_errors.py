"""A sender gets the same ICMP errors from each kind of router."""

import socket
import struct

from lab import probes
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.resources import new_id
from tests.functional.support.sites import PATIENT, SiteTestCase

# Level, and the options for errors, "do not fragment" and the hop limit.
_OPTIONS = {
    socket.AF_INET: (socket.IPPROTO_IP, 11, 10, socket.IP_TTL),
    socket.AF_INET6: (socket.IPPROTO_IPV6, 25, 23, socket.IPV6_UNICAST_HOPS),
}
_PROBE = 3
TOO_BIG, TIME_EXCEEDED = {4: (3, 4), 6: (2, 0)}, {4: (11, 0), 6: (3, 0)}


def icmp_error(sender, address, source="", size=10, hops=64):
    """Its type and code, the MTU that it names, and who sent it."""
    family = probes.family(address)
    level, errors, discovery, limit = _OPTIONS[family]
    with sender.socket(family, socket.SOCK_DGRAM) as client:
        for option, value in ((errors, 1), (discovery, _PROBE), (limit, hops)):
            client.setsockopt(level, option, value)
        client.bind((source, 0))
        client.setblocking(False)

        def answer():
            try:
                return client.recvmsg(1, 256, socket.MSG_ERRQUEUE)[1][0][2]
            except BlockingIOError:
                client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                client.sendto(bytes(size), (address, 9))

        report = wait_for(answer, f"an ICMP error for {address}", PATIENT, step=0.1)
    kind, code, mtu = struct.unpack_from("=5xBBxI", report)
    offender = report[20:24] if family == socket.AF_INET else report[24:40]
    return (kind, code), mtu, socket.inet_ntop(family, offender)


class LegacyTest(SiteTestCase):
    # The routers between the outside and a floating IP.
    hops = 1

    def site(self, outer_mtu, inner_mtu, scopes=None):
        external = self.cloud.network("203.0.113.0/24", "2001:db8:e::/64", mtu=outer_mtu, scopes=scopes)
        # Only a network without IPv6 leaves by its own host.
        subnets = ["10.1.1.0/24"] if scopes else ["10.1.1.0/24", "2001:db8:1::/64"]
        self.network = self.cloud.network(*subnets, mtu=inner_mtu, scopes=scopes)
        self.add_router(external, self.network)
        self.inner, self.public = (self.cloud.vm(self.network, self.compute) for _ in range(2))
        self.floating = self.router.add_floating_ip(self.public)
        self.build()

    def test_too_big_on_the_way_in(self):
        self.site(1500, 1400)
        self.outside.ip(f"route add 2001:db8:1::/64 via {self.router.gateway.ipv6}")
        address = self.floating.address
        self.assertEqual((TOO_BIG[4], 1400, address), icmp_error(self.outside, address, FAR[4], 1450))
        self.assertEqual((TOO_BIG[6], 1400), icmp_error(self.outside, self.inner.ipv6, FAR[6], 1450)[:2])

    def test_too_big_in_answer_to_snat(self):
        self.site(1500, 1400)
        with (
            probes.listener(self.outside, FAR[4], kind=socket.SOCK_DGRAM) as server,
            self.inner.socket(socket.AF_INET, socket.SOCK_DGRAM) as client,
        ):
            server.settimeout(PATIENT)
            client.settimeout(PATIENT)
            client.sendto(b"?", (FAR[4], server.getsockname()[1]))
            peer = server.recvfrom(1)[1]
            way_back = [(socket.IPPROTO_IP, 8, bytes(4) + socket.inet_aton(FAR[4]) + bytes(4))]
            server.sendmsg([bytes(1450)], way_back, 0, peer)
            wait_for(
                lambda: "mtu 1400" in self.outside.run("ip", "route", "get", peer[0]), "the MTU", PATIENT
            )
            server.sendmsg([bytes(1450)], way_back, 0, peer)
            self.assertEqual(1450, len(client.recv(2000)))

    def test_too_big_on_the_way_out(self):
        self.site(1400, 1500)
        for sender, version in ((self.inner, 4), (self.public, 4), (self.inner, 6)):
            self.assertEqual((TOO_BIG[version], 1400), icmp_error(sender, FAR[version], size=1450)[:2])

    def test_each_hop_on_the_way_in_answers_from_a_public_address(self):
        self.site(1500, 1500)
        for hops in range(1, self.hops + 1):
            kind, _, offender = icmp_error(self.outside, self.floating.address, FAR[4], hops=hops)
            self.assertEqual((TIME_EXCEEDED[4], "203.0.113"), (kind, offender.rpartition(".")[0]))


class DistributedTest(LegacyTest):
    distributed, hops = True, 2

    def test_too_big_for_a_subnet_that_is_routed_without_nat(self):
        self.site(1500, 1400, {4: new_id()})
        self.outside.ip(f"route add 10.1.1.0/24 via {self.agent_gateway(self.compute).ipv4}")
        self.assertEqual(
            (TOO_BIG[4], 1400, "10.1.1.1"), icmp_error(self.outside, self.inner.ipv4, FAR[4], 1450)
        )

    def test_too_big_for_an_ipv6_address_that_is_published_on_its_host(self):
        self.site(1500, 1400)
        self.router.enable_ndp_proxy = True
        self.neutron.add_object(
            "NDPProxy", router_id=self.router.id, port_id=self.inner.port.id, ip_address=self.inner.ipv6
        )
        self.cloud.apply()
        self.outside.ip(f"route add {self.inner.ipv6} dev eth0")
        self.assertEqual((TOO_BIG[6], 1400), icmp_error(self.outside, self.inner.ipv6, FAR[6], 1450)[:2])
        self.assertEqual(TIME_EXCEEDED[6], icmp_error(self.outside, self.inner.ipv6, FAR[6], hops=1)[0])
