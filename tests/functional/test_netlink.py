"""Our netlink socket, beside pyroute2's `IPRoute`."""

import contextlib
import socket
import struct
import threading
from pathlib import Path

import testtools
from pyroute2 import IPRoute

from l3agent.dataplane.linux import addresses, links, neighbours, netns, routes, rules
from l3agent.dataplane.linux.netlink import Netlink, NetlinkSocket
from l3agent.model.values import IP
from l3agent.state.network import ProxiedAddress
from lab.namespaces import Netns
from lab.waiting import wait_for
from tests.functional import handmade
from tests.functional.handmade import QR
from tests.functional.support.ha import Capture

MAC = "02:00:00:00:00:0{}"


def build(write):
    """With the calls that the two have in common."""
    write.link(
        "add", ifname="a", kind="veth", address=MAC.format(1), peer={"ifname": "b", "address": MAC.format(2)}
    )
    index = socket.if_nametoindex("a")
    write.link("set", index=index, mtu=1400, ifalias="ours", state="up")
    write.addr("replace", index=index, address="10.0.0.1", prefixlen=24, broadcast="10.0.0.255")
    write.addr("replace", index=index, address="2001:db8::1", prefixlen=64, flags=2)
    write.route("replace", dst="10.8.0.0/16", gateway="10.0.0.2", oif=index, table=40000, proto=4)
    hops = [{"oif": index, "gateway": f"10.0.0.{last}"} for last in (2, 3)]
    write.route("replace", dst="10.9.0.0/16", multipath=hops, proto=4)
    write.route(
        "replace", family=socket.AF_INET6, dst="2001:db8:9::/64", gateway="2001:db8::2", oif=index, proto=4
    )
    write.rule("add", family=socket.AF_INET, table=16, priority=40000, src="10.0.0.5", src_len=32)
    write.rule("add", family=socket.AF_INET6, table=40001, priority=40001, iifname="a")
    write.neigh(
        "replace", family=socket.AF_INET, ifindex=index, dst="10.0.0.5", lladdr=MAC.format(5), state=0x80
    )


def as_we_read(netlink):
    return {
        "links": {(x.ifindex, x.name, x.mac, x.mtu, x.up, x.alias) for x in links.read_all(netlink).values()},
        "addresses": {(x.ifindex, x.cidr) for x in addresses.read(netlink)},
        "routes": {(x.table, x.destination, x.hops) for x in routes.read(netlink) if x.protocol == 4},
        "rules": {(x.table, x.priority, x.source, x.incoming) for x in rules.read(netlink)},
        "neighbours": neighbours.read(netlink),
    }


def as_it_reads(it):
    def hops(route):
        several = [(hop["oif"], hop.get("gateway")) for hop in route.get("multipath") or ()]
        return frozenset(several or [(route.get("oif"), route.get("gateway"))])

    return {
        "links": {
            (
                x["index"],
                x.get("ifname"),
                x.get("address"),
                x.get("mtu"),
                x["state"] == "up",
                x.get("ifalias") or "",
            )
            for x in it.get_links()
        },
        "addresses": {(x["index"], f"{x.get('address')}/{x['prefixlen']}") for x in it.get_addr()},
        "routes": {
            (x.get_attr("RTA_TABLE"), f"{x.get('dst')}/{x['dst_len']}", hops(x))
            for x in it.get_routes()
            if x["proto"] == 4
        },
        "rules": {
            (
                x.get_attr("FRA_TABLE"),
                x.get("priority") or 0,
                x.get("src") and f"{x.get('src')}/{x['src_len']}",
                x.get("iifname"),
            )
            for family in (socket.AF_INET, socket.AF_INET6)
            for x in it.get_rules(family)
        },
        "neighbours": {
            (x["ifindex"], x.get("dst")): x.get("lladdr") for x in it.get_neighbours() if x["state"] & 0x80
        },
    }


class ComparisonTest(testtools.TestCase):
    maxDiff = None

    def test_it_writes_and_reads_what_iproute_does(self):
        views = []
        for we_write in (True, False):
            with netns.scratch() as inside, Netlink(inside) as ours, IPRoute() as theirs:
                build(ours.write if we_write else theirs)
                views += as_we_read(ours), as_it_reads(theirs)
        self.assertEqual([3, 2, 3, 5, 1], [len(found) for found in views[0].values()])
        for view in views[1:]:
            self.assertEqual(views[0], view)


class DumpTest(testtools.TestCase):
    def test_a_dump_whose_end_says_that_it_was_interrupted_is_read_again(self):
        ours, kernel = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        with kernel, contextlib.closing(NetlinkSocket(netns.HOST, socket.NETLINK_ROUTE)) as netlink:
            netlink.close()
            netlink._socket = ours
            for sequence, payload, flags in ((1, b"torn", 0x10), (2, b"good", 0)):
                kernel.send(struct.pack("=IHHII4s", 20, 16, 0, sequence, 0, payload))
                kernel.send(struct.pack("=IHHIIi", 20, 3, flags, sequence, 0, 0))
            self.assertEqual([b"good"], netlink.dump(18, bytes(16)))

    def test_a_long_dump_outlasts_a_burst_of_changes(self):
        with netns.scratch() as inside, Netlink(inside) as reader, Netlink(inside) as writer:
            for number in range(2000):
                writer.write.addr(
                    "add", index=1, address=f"10.0.{number // 250}.{number % 250}", prefixlen=32
                )

            def churn():
                for command in ("add", "del") * 2000:
                    writer.write.addr(command, index=1, address="10.9.9.9", prefixlen=32)

            (thread := threading.Thread(target=churn)).start()
            try:
                while thread.is_alive():
                    self.assertIn(len(addresses.read(reader)), (2000, 2001))
            finally:
                thread.join()


class AnnouncerTest(handmade.SupervisorTestCase):
    def test_an_address_that_cannot_be_announced_stops_no_other(self):
        router = self.router()
        sender = self.daemons.host.garp
        with Capture(Netns(Path(netns.path(router.guest)))) as capture:
            new = [ProxiedAddress("qr-00000000-ff", IP("10.0.0.8")), ProxiedAddress(QR, IP("10.0.0.9"))]
            sender.send(router.name, router.name, new, rounds=1)
            wait_for(lambda: capture.announced() == {"10.0.0.9"}, "the announcement", 20)
