"""Router advertisements, and the routes that guests and routers learn from them."""

import ipaddress
import socket
import struct

from lab.probes import ping, tcp_source
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.ha import FAST, Capture, HaTestCase, tap
from tests.functional.support.resources import Subnet

_ADVERT, _PREFIX, _MTU, _DNS_SERVERS = 134, 3, 5, 25


def adverts(capture, *devices):
    """The content of each advertisement that was captured."""
    found = []
    for frame in capture.frames(*devices):
        if frame[12:14] == b"\x86\xdd" and frame[20] == socket.IPPROTO_ICMPV6 and frame[54] == _ADVERT:
            advert = {"managed": frame[59] >> 7, "other": frame[59] >> 6 & 1, "prefixes": {}, "dns": []}
            rest = frame[70:]
            while rest:
                option, rest = rest[: rest[1] * 8], rest[rest[1] * 8 :]
                if option[0] == _PREFIX:
                    autonomous = bool(option[3] & 0x40)
                    advert["prefixes"][f"{ipaddress.ip_address(option[16:])}/{option[2]}"] = autonomous
                elif option[0] == _MTU:
                    advert["mtu"] = int.from_bytes(option[4:])
                elif option[0] == _DNS_SERVERS:
                    advert["dns"] = [
                        str(ipaddress.ip_address(option[n : n + 16])) for n in range(8, len(option), 16)
                    ]
            found.append(advert)
    return found


def send_icmp(guest, message, group):
    with guest.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as sender:
        sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        sender.sendto(message, (group, 0, 0, guest.show("link show eth0")[0]["ifindex"]))


def configured_address(guest, prefix):
    def find():
        return next((ip for ip in guest.addresses() if ip.startswith(prefix)), None)

    return wait_for(find, f"an address in {prefix}", 20)


class AdvertsTest(CloudTestCase):
    def test_a_guest_on_a_new_port_configures_itself_and_reaches_beyond_each_kind_of_router(self):
        cloud = self.cloud
        host, external = cloud.host(**FAST), cloud.network("2001:db8:e::/64")
        outside = cloud.outside(external)
        kinds = [(distributed, ha) for distributed in (False, True) for ha in (False, True)]
        routers = [cloud.router(external, hosts=[host], distributed=dvr, ha=ha) for dvr, ha in kinds]
        host.apply()
        guests = []
        for number, router in enumerate(routers, 1):
            mode = "slaac" if number % 2 else "dhcpv6-stateless"
            network = cloud.network(Subnet(f"2001:db8:{number}::/64", ipv6_ra_mode=mode))
            router.add_interface(network)
            outside.ip(f"route add 2001:db8:{number}::/64 via {router.gateway.ipv6}")
            guests.append(cloud.vm(network, host, static=False))
        host.apply()
        for number, guest in enumerate(guests, 1):
            address = configured_address(guest, f"2001:db8:{number}:")
            wait_for(lambda vm=guest: ping(vm, FAR[6], 0.2), f"router {number} to route", 20)
            self.assertEqual(address, tcp_source(guest, outside, FAR[6], timeout=10))

    def test_adverts_follow_the_subnets_modes_and_the_mtu(self):
        host, subnet = self.cloud.host(), Subnet("2001:db8:1::/64", dns_nameservers=["2001:db8::53"])
        network = self.cloud.network(subnet)
        self.cloud.router(None, network, hosts=[host])
        guest = self.cloud.vm(network)
        for mode, mtu, expected in (
            ("slaac", 1500, {"prefixes": {subnet.cidr: True}, "dns": ["2001:db8::53"]}),
            ("dhcpv6-stateless", 1300, {"prefixes": {subnet.cidr: True}, "other": 1}),
            ("dhcpv6-stateful", 1450, {"prefixes": {subnet.cidr: False}, "managed": 1}),
            (None, 1450, {}),
        ):
            subnet.ipv6_ra_mode, network.mtu = mode, mtu
            expected = {"managed": 0, "other": 0, "prefixes": {}, "dns": [], "mtu": mtu} | expected
            with Capture(guest) as capture:
                host.apply()
                wait_equal([expected], lambda: adverts(capture)[-1:], f"an advert for {mode}", 20)


class HaAdvertsTest(HaTestCase):
    def test_a_promoted_standby_advertises_at_once_with_no_agent(self):
        self.build()
        self.join()
        self.first.stop()
        self.second.stop()
        for old, new in ((self.first, self.second), (self.second, self.first)):
            with Capture(new.netns) as capture:
                self.fail_over(old, new)
                # Left to its timer, radvd would take 16 s or more.
                wait_for(lambda: adverts(capture, tap(self.router.interfaces[0])), "an advert", 10)
        configured_address(self.cloud.vm(self.red, static=False), "2001:db8:1:")

    def test_subnets_route_without_a_gateway_and_a_learnt_default_route_fails_over(self):
        self.build()
        self.join()
        blue = self.cloud.network(Subnet("2001:db8:2::/64", ipv6_ra_mode="slaac"))
        self.router.floating_ips.clear()
        self.router.set_gateway(None)
        self.router.add_interface(blue)
        neighbour = self.cloud.vm(blue)
        self.cloud.apply()
        self.assertTrue(ping(self.vm, neighbour.ipv6, 10))

        self.external.subnets[1].gateway_ip = None
        self.router.set_gateway(self.external)
        self.cloud.apply()
        self.outside.sysctl({"net/ipv6/conf/all/forwarding": 1})
        self.outside.ip(f"route replace 2001:db8:1::/64 via {self.router.gateway.ipv6}")
        send_icmp(self.outside, struct.pack("!BxxxBxH8x", _ADVERT, 64, 1800), "ff02::1")
        wait_for(lambda: ping(self.vm, FAR[6], 0.2), "the learnt route", 20)
        self.first.stop()
        self.second.stop()
        self.fail_over(self.first, self.second)
        wait_for(lambda: ping(self.vm, FAR[6], 0.2), "the standby's learnt route", 20)
