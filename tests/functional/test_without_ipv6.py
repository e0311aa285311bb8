"""Routers in namespaces that have no IPv6."""

import contextlib
import errno
import socket
from pathlib import Path

from l3agent.dataplane.linux import netns, sysctls
from l3agent.dataplane.linux.netlink import Writer
from l3agent.dataplane.ownership import Ownership
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.hosts import METADATA_IPV4
from tests.functional.support.resources import Subnet
from tests.functional.support.sites import PATIENT, SiteTestCase, seen_as
from tests.functional.test_metadata import PROXY, ask, start_backend


def switch_ipv6(namespace, off, where="all"):
    namespace.sysctl({f"net/ipv6/conf/{where}/disable_ipv6": int(off)})


class WithoutIpv6:
    def setUp(self):
        super().setUp()
        self.hosts = {self.net, self.compute}
        self.compute.configure({"DEFAULT": PROXY})
        start_backend(self, self.compute)
        external = self.cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.red = self.cloud.network("10.1.1.0/24", Subnet("2001:db8:1::/64", ipv6_ra_mode="slaac"))
        self.add_router(external, self.red)
        self.vm, self.public = (self.cloud.vm(self.red, self.compute) for _ in range(2))
        self.floating = self.router.add_floating_ip(self.public.port)
        self.router.routes = [("2001:db8:9::/64", self.vm.ipv6), ("10.9.0.0/24", self.vm.ipv4)]

    def namespaces(self):
        return [host.namespace(name) for host in self.hosts for name in host.namespaces()]

    def inherit_disabled_ipv6(self):
        """Whether a namespace inherits the setting is the machine's choice, which no test may change."""
        scratch = netns.scratch

        @contextlib.contextmanager
        def disabled():
            with scratch() as inside:
                Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text("1")
                yield inside

        self.patch(netns, "scratch", disabled)

    def assert_ipv4_alone_works(self):
        self.cloud.apply()
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.vm, self.outside, FAR[4]))
        self.assertEqual(self.floating.address, seen_as(self.public, self.outside, FAR[4]))
        wait_equal((200, self.vm.ipv4, self.router.id), lambda: ask(self.vm, METADATA_IPV4), "metadata")
        self.assertEqual([], self.cloud.apply())
        for host in self.hosts:
            for file in (*host.state_path.glob("ra/*"), *host.state_path.glob("ha_confs/*/*")):
                if file.is_file():
                    self.assertNotRegex(file.read_text(), "2001:db8|fe80:", file)
            for name in host.namespaces():
                said = [line for line in self.log.output.splitlines() if "IPv6 is left out" in line]
                copies = sum(name in other.namespaces() for other in self.hosts)
                self.assertEqual(copies, sum(name in line for line in said), said)

    def assert_ipv6_works(self):
        self.route_from_outside(self.red, self.router.gateway)
        # With no agent running, what a reload of keepalived takes away comes back only with the next one.
        source = wait_for(lambda: seen_as(self.vm, self.outside, FAR[6]), "IPv6 to work", PATIENT)
        self.assertRegex(source, "^2001:db8:1:")

    def test_from_the_start(self):
        self.inherit_disabled_ipv6()
        self.assert_ipv4_alone_works()
        self.cloud.router(self.router.gateway.network, hosts=[self.net], ha=self.ha)
        self.assertNotRegex(str([line for line in self.net.plan() if " nft " not in line]), "2001:db8|fe80:")

    def test_turned_off_later_and_on_again(self):
        self.build()
        for namespace in self.namespaces():
            switch_ipv6(namespace, off=True)
        self.assert_ipv4_alone_works()
        for namespace in self.namespaces():
            switch_ipv6(namespace, off=False)
        self.cloud.apply()
        self.assert_ipv6_works()


class LegacyTest(WithoutIpv6, SiteTestCase):
    def test_one_port_without_ipv6_leaves_the_others_theirs(self):
        self.build()
        switch_ipv6(self.edge, off=True, where=self.router.gateway.device("qg"))
        self.cloud.apply()
        self.assertEqual([], self.cloud.apply())
        self.assertIn(self.router.interfaces[0].ipv6, self.edge.addresses())
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.vm, self.outside, FAR[4]))


class HaTest(WithoutIpv6, SiteTestCase):
    ha = True

    def test_an_address_that_keepalived_takes_away_during_a_pass_comes_back_with_its_routes(self):
        self.build()
        read, port = Ownership.read_routes, self.router.interfaces[0]
        removals = [f"address delete {port.ipv6}/64 dev {port.device('qr')}"]
        self.edge.ip("route delete 2001:db8:9::/64", *removals)

        def after_a_reload(ownership):
            while removals:
                self.edge.ip(removals.pop())
                # keepalived may have put the route back, and the pass would then have no write that fails.
                self.edge.run("ip", "-6", "route", "flush", "2001:db8:9::/64")
            return read(ownership)

        self.patch(Ownership, "read_routes", after_a_reload)
        self.cloud.apply()
        self.assert_ipv6_works()


class DistributedTest(WithoutIpv6, SiteTestCase):
    distributed = True

    def test_ipv6_leaves_by_the_snat_host_if_the_fip_namespace_has_none(self):
        self.build()
        switch_ipv6(self.compute.namespace(f"fip-{self.router.gateway.network.id}"), off=True)
        self.cloud.apply()
        self.assertEqual([], self.cloud.apply())
        self.assert_ipv6_works()


class DistributedHaTest(WithoutIpv6, SiteTestCase):
    distributed = ha = True

    def test_on_a_kernel_without_ipv6(self):
        """Such a kernel has none of its sysctls, and refuses its rules."""
        self.inherit_disabled_ipv6()
        open_sysctl, write_rule = sysctls.Sysctls._open, Writer.rule

        def missing(reader, name, flags):
            if name.startswith("net/ipv6/"):
                raise FileNotFoundError(name)
            return open_sysctl(reader, name, flags)

        def refusing(writer, command, **values):
            if values["family"] == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "no IPv6")
            write_rule(writer, command, **values)

        self.patch(sysctls, "has_ipv6", lambda: False)
        self.patch(sysctls.Sysctls, "_open", missing)
        self.patch(Writer, "rule", refusing)
        self.assert_ipv4_alone_works()
