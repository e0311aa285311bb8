"""Announced networks: the routes that the agent keeps on the host, and the filter of a routed host."""

import itertools
import os
import signal
import socket

from l3agent.admin.metrics import Metrics
from l3agent.dataplane.linux import addresses
from l3agent.features.announcements import driver
from l3agent.features.ha.driver import HaDriver
from lab.probes import ping, tcp_source, udp_exchange
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import FAST, Capture, HaTestCase
from tests.functional.support.neutron import wire_object
from tests.functional.support.operations import ask, operate, run, use_broker
from tests.functional.support.racks import RackTestCase
from tests.functional.support.resources import new_id

SCOPES = {4: new_id(), 6: new_id()}


def own_routes(router, *floating_ips):
    v4, v6 = router.gateway.ipv4, router.gateway.ipv6
    return {v4: v4, v6: v6} | {ip.address: v4 for ip in floating_ips}


class LegacyTest(RackTestCase):
    def build(self, **config):
        self.host = self.rack("net1", agent={"extensions": "port_forwarding"}, **config)
        self.red = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.router = self.cloud.router(self.external, self.red, hosts=[self.host])
        self.vm, self.private = self.cloud.vm(self.red), self.cloud.vm(self.red)
        self.floating = self.router.add_floating_ip(self.vm)
        self.all = own_routes(self.router, self.floating)

    def test_each_public_address_has_a_route_that_carries_packets(self):
        self.build()
        forwarded = self.router.add_floating_ip()
        self.neutron.forward(forwarded, "tcp", 2222, self.private.ipv4, 22)
        self.assertIn(f"add announced route {self.floating.address}/32", "".join(self.host.plan()))
        self.assertEqual({}, self.routes(self.host))
        changes = self.host.apply()
        self.assertEqual(own_routes(self.router, self.floating, forwarded), self.routes(self.host))
        self.assertEqual([True] * 4, ["add announced route" in change for change in changes[-4:]])
        self.assertEqual([], self.host.plan())

        self.assertEqual(FAR[4], self.source_seen(self.leaf, self.vm, self.floating.address))
        self.assertEqual(self.router.gateway.ipv4, self.source_seen(self.private, self.leaf, FAR[4]))
        self.assertEqual(FAR[4], tcp_source(self.leaf, self.private, forwarded.address, 2222, 22))
        wait_for(lambda: ping(self.leaf, self.router.gateway.ipv6), "the IPv6 gateway address")

        self.router.floating_ips.remove(self.floating)
        self.assertIn(f"remove announced route {self.floating.address}/32", self.host.apply()[0])
        self.neutron.routers.clear()
        removed = [change.split()[2] for change in self.host.apply()]
        self.assertEqual(["announced"] * 3, removed[removed.index("port") - 3 : removed.index("port")])
        self.assertEqual({}, self.routes(self.host))

    def test_an_address_is_down_until_the_gateway_answers_and_the_commands_say_so(self):
        self.build()
        self.patch(driver, "_PATIENCE", 0)
        self.answer_for_gateways(self.host, "delete")
        self.floating.status = "ACTIVE"
        operations = operate(self, self.host)
        wait_equal("DOWN", lambda: self.floating.status, "the status")
        self.assertEqual({}, self.routes(self.host))
        ((row,),) = (each["services"] for each in ask(self.host, "status", "--unhealthy")["components"])
        self.assertEqual(
            ("DOWN", "0 of 3 routes", "gateway_silent"), (row["status"], row["detail"], row["cause"])
        )
        self.assertEqual([], ask(self.host, "where", self.floating.address)["announced"])
        findings = ask(self.host, "check", self.floating.address)["routers"][0]["findings"]
        self.assertIn(("announcement", "error"), [(f["check"], f["level"]) for f in findings])

        def counts():
            metrics = Metrics(operations._inventory, operations._status).collect()
            (family,) = (each for each in metrics if each.name == "l3agent_announced_routes")
            return {sample.labels["state"]: sample.value for sample in family.samples}

        self.assertEqual({"present": 0, "missing": 3}, counts())
        self.answer_for_gateways(self.host)
        wait_equal("ACTIVE", lambda: self.floating.status, "the status")
        wait_equal({"present": 3, "missing": 0}, counts, "the metric")
        self.assertEqual(self.all, self.routes(self.host))
        self.assertNotIn("Repaired drift", self.log.output)
        self.assertEqual([f"{self.floating.address}/32"], ask(self.host, "where", self.vm.ipv4)["announced"])
        shown = ask(self.host, "show", self.router.id)["components"][0]["announcements"]
        self.assertEqual(self.all, {r["prefix"].partition("/")[0]: r["via"] for r in shown if r["has_route"]})
        self.assertIn("TO ANNOUNCE", run(self.host, "show", self.router.id)[1])
        self.leaf.ip("link add spine up type veth", "route add default dev spine")
        # Only an answer from the leaf shows that it has learnt the route.
        status, text = run(self.host, "check", self.floating.address)
        self.assertEqual(3, status, text)
        self.assertIn("what its leaf has learnt", text)
        self.learn()
        self.assertEqual(0, *run(self.host, "check", self.floating.address))

    def test_drift_is_repaired_and_a_restart_touches_nothing(self):
        self.build()
        self.host.start_agent()
        address, host = self.floating.address, self.host.netns
        (metric,) = {route["metric"] for route in host.show("route show protocol 203")}
        self.host.restart()
        self.assertEqual([], self.host.plan())
        self.host.start_agent()
        self.assertNotIn("announced route", self.log.output.partition("first sync is done")[2])
        way = f"dev {self.device} onlink protocol 203"
        for damage in (
            [f"route delete {address}"],
            [f"route replace {address} via 203.0.113.99 {way} metric {metric}"],
            [f"route add 198.51.100.0/24 via {self.router.gateway.ipv4} {way} metric {metric}"],
            [f"route add 198.51.100.0/24 via 203.0.113.99 {way}"],
            [f"netns delete {self.router.edge}"],
        ):
            self.host.run("ip", "-batch", "-", stdin=damage[0])
            wait_for(lambda: self.router.edge in self.host.namespaces(), "the namespace")
            wait_equal(self.all, lambda: self.routes(self.host), f"the routes after {damage}")
        wait_equal(2, lambda: len(host.show("route show protocol 203")), "the old namespace's routes to go")
        self.assertEqual(FAR[4], self.source_seen(self.leaf, self.vm, address))

    def test_the_routes_come_and_go_with_the_hosts_device(self):
        # The agent would set a Linux bridge up again by itself.
        self.build(l3agent={"announced_networks": f"{self.external.id}:edge"})
        host, self.floating.status = self.host.netns, "ACTIVE"
        host.sysctl({"net/ipv6/conf/default/disable_ipv6": 0})
        self.host.start_agent()
        made = f"link add edge up type veth peer name edge-end\nlink set edge-end master {self.device} up"
        for change, status, routes in (
            ("link show", "DOWN", {}),
            (made, "ACTIVE", self.all),
            ("link set edge down", "DOWN", {}),
            ("link set edge up", "ACTIVE", self.all),
        ):
            host.ip(change)
            wait_equal((status, routes), lambda: (self.floating.status, self.routes(self.host)), change, 30)

    def test_tenants_reach_neither_the_host_nor_the_underlay(self):
        self.build()
        self.host.netns.ip("address add 198.18.0.1 dev lo", "address add 2001:db8:ff::1 dev lo")
        self.leaf.ip("address add 172.16.0.9 dev lo", "address add fd99::9 dev lo")
        self.host.apply()
        self.source_seen(self.vm, self.leaf, FAR[4])
        targets = [(self.host.netns, each) for each in ("10.250.1.1", "198.18.0.1", "2001:db8:ff::1")]
        targets += [(self.leaf, each) for each in ("10.250.1.0", "172.16.0.9", "fd99::9")]

        def reached(timeout=0.2):
            return [a for place, a in targets if udp_exchange(self.vm, place, a, timeout=timeout)[0]]

        def loops():
            """Whether the host sends back what the leaf sends to it for an address that it does not have."""
            self.leaf.ip("route replace 203.0.113.99 via 10.250.1.1 src 198.51.100.7")
            with Capture(self.leaf) as capture:
                ping(self.leaf, "203.0.113.99", 0.3)
                return any(frame[30:34] == socket.inet_aton("203.0.113.99") for frame in capture.frames())

        self.assertEqual(([], False), (reached(), loops()))
        self.host.stop()
        self.host.netns.run("nft", "flush ruleset")
        wait_equal(
            [address for _, address in targets], lambda: reached(2), "all to be open without the filter"
        )
        self.assertTrue(loops())

        def rules():
            return self.host.netns.run("nft", "list ruleset").count("drop")

        self.host.restart()
        self.host.start_agent()
        whole = rules()
        for damage in ("flush ruleset", "flush chain inet l3agent-underlay forward"):
            self.host.netns.run("nft", damage)
            wait_equal(whole, rules, "the filter")
        self.assertEqual([], reached())

        self.host.configure({"l3agent": {"announced_networks": ""}})
        self.host.start_agent()
        wait_equal((0, {}), lambda: (rules(), self.routes(self.host)), "the host to be clean")
        wait_equal({self.router.edge}, self.host.namespaces, "the host's name to go")

    def test_a_host_on_a_racks_segment_filters_nothing_and_leaves_its_subnet_to_the_leaf(self):
        self.external.subnets.append(routed := self.cloud.network("198.18.0.0/24").subnets[0])
        host = self.cloud.host(l3agent={"announced_networks": f"{self.external.id}:{self.device}"})
        red = self.cloud.network("10.1.1.0/24")
        router, vm = self.cloud.router(self.external, red, hosts=[host]), self.cloud.vm(red)
        floating, outside = router.add_floating_ip(vm, routed), self.cloud.outside(self.external)
        host.netns.sysctl({f"net/ipv6/conf/{self.device}/disable_ipv6": 0})
        host.netns.ip(*(f"address add {a} dev {self.device}" for a in ("203.0.113.2/24", "2001:db8:e::2/64")))
        host.apply()
        self.assertEqual({floating.address: router.gateway.ipv4}, self.routes(host))
        self.assertEqual("", host.netns.run("nft", "list ruleset"))
        outside.ip(f"route add {floating.address} via {router.gateway.ipv4}")
        self.assertEqual(floating.address, tcp_source(vm, outside, FAR[4]))

        # With the gateway's own address, it is a routed host after all.
        host.netns.ip(f"address add 203.0.113.1/24 dev {self.device}")
        host.restart()
        host.apply()
        self.assertIsNone(tcp_source(vm, host.netns, "203.0.113.1", timeout=0.3))
        self.assertIn("drop", host.netns.run("nft", "list ruleset"))

    def test_a_stray_address_on_a_routed_host_leaves_the_underlay_closed(self):
        self.build()
        self.leaf.ip("address add 172.16.0.9 dev lo")
        self.host.netns.ip(f"address add 198.18.0.5/24 dev {self.device}")
        self.answer_for_gateways(self.host, "delete")
        self.host.start_agent()
        self.assertEqual("", self.host.netns.run("nft", "list ruleset"))
        self.answer_for_gateways(self.host)
        wait_for(lambda: self.host.netns.run("nft", "list ruleset"), "the filter", 20)
        wait_equal(self.all, lambda: self.routes(self.host), "the routes")
        self.assertEqual(self.floating.address, self.source_seen(self.vm, self.leaf, FAR[4]))
        for place, address in ((self.leaf, "172.16.0.9"), (self.host.netns, "10.250.1.1")):
            self.assertIsNone(tcp_source(self.vm, place, address, timeout=0.3))
        (finding,) = (each for each in self.host.examine() if each.check == "announcements")
        self.assertEqual("error", finding.level)
        self.assertIn("has an address in 198.18.0.0/24", finding.text)

    def test_doctor_names_each_wrong_setting(self):
        self.build()

        def faults():
            return [f.text for f in self.host.examine() if f.check == "announcements" and f.level != "ok"]

        self.assertEqual([], faults())
        wrong = {"ipv4/conf/{}/forwarding": 0, "ipv4/neigh/{}/proxy_delay": 80, "ipv6/conf/{}/proxy_ndp": 0}
        wrong = {f"net/{key.format(self.device)}": value for key, value in wrong.items()}
        self.host.netns.sysctl(wrong | {f"net/ipv4/conf/{self.device}/rp_filter": 2})
        self.host.netns.ip("address add 198.18.0.1 dev lo", "route replace default via 10.250.1.0")
        found = "\n".join(faults())
        for words in (*wrong, "rp_filter", "198.18.0.1 is outside the underlay", "not from BGP"):
            self.assertIn(words, found)
        self.answer_for_gateways(self.host, "delete")
        self.assertIn("answers there for no gateway", faults()[0])

    def test_the_routers_own_packets_come_from_its_gateway_address_after_the_switch(self):
        self.build(l3agent={"announced_networks": ""})
        self.router.enable_snat = False
        self.host.apply()
        self.host.configure(
            {"l3agent": {"announced_networks": f" {self.external.id.upper()} : {self.device}, "}}
        )
        self.host.apply()
        edge = self.host.namespace(self.router.edge)
        self.assertEqual(self.router.gateway.ipv4, self.source_seen(edge, self.leaf, FAR[4]))
        self.assertEqual("203.0.113.1", edge.show("route get 203.0.113.200")[0]["gateway"])

    def test_a_hand_back_says_that_it_withdraws_the_routes(self):
        self.build()
        self.host.apply()
        self.assertIn("routes are withdrawn", self.host.call(self.host.engine.hand_back_consequences)[0])
        self.assertEqual(self.all, self.routes(self.host))
        self.host.call(self.host.engine.hand_back, [self.router.edge], True)
        self.assertEqual({}, self.routes(self.host))

    def test_a_floating_ip_in_error_has_no_route(self):
        self.build()
        broken, add = self.router.add_floating_ip(self.private), addresses._add

        def refuse(netlink, links, wanted, virtual):
            if wanted.cidr.ip == broken.address:
                raise OSError("refused")
            add(netlink, links, wanted, virtual)

        self.patch(addresses, "_add", refuse)
        self.host.start_agent(wait=False)
        wait_equal(("ACTIVE", "ERROR"), lambda: (self.floating.status, broken.status), "the statuses")
        self.assertEqual(self.all, self.routes(self.host))


class DistributedTest(RackTestCase):
    scopes = SCOPES

    def setUp(self):
        super().setUp()
        self.net, self.one, self.two = self.rack("net"), self.rack("one", "dvr"), self.rack("two", "dvr")

    def holder(self, host, version=4):
        return self.neutron.agent_gateways[host.name, self.external.id].address(version)

    def test_a_floating_ip_follows_its_vm_and_is_reached_at_once_from_its_old_host(self):
        red, blue = self.cloud.network("10.1.1.0/24"), self.cloud.network("10.1.2.0/24")
        router, other = (
            self.cloud.router(self.external, n, hosts=[self.net], distributed=True) for n in (red, blue)
        )
        vm, peer = self.cloud.vm(red, self.one), self.cloud.vm(blue, self.one)
        floating, peers = router.add_floating_ip(vm), other.add_floating_ip(peer)
        self.cloud.apply()
        self.assertEqual(own_routes(router) | own_routes(other), self.routes(self.net))
        self.assertEqual(peers.address, self.source_seen(peer, vm, floating.address))

        vm.port.migrating_to = "two"
        self.cloud.apply()
        self.assertEqual({}, self.routes(self.two))
        vm.move(self.two)
        self.cloud.apply()
        self.assertEqual({peers.address: self.holder(self.one)}, self.routes(self.one))
        self.assertEqual({floating.address: self.holder(self.two)}, self.routes(self.two))
        self.learn()
        self.assertEqual(peers.address, tcp_source(peer, vm, floating.address))
        self.assertEqual([], [change for host in self.cloud.hosts.values() for change in host.plan()])

    def test_a_prefix_passes_from_snat_to_fip_on_one_host(self):
        red = self.cloud.network("10.1.1.0/24")
        router = self.cloud.router(self.external, red, hosts=[self.net], distributed=True)
        vm = self.cloud.vm(red)
        floating = router.add_floating_ip(vm)
        for host, holder in (
            (None, lambda: router.gateway.ipv4),
            (self.net, lambda: self.holder(self.net)),
        ) * 2:
            vm.move(host)
            self.net.apply()
            self.assertEqual(own_routes(router) | {floating.address: holder()}, self.routes(self.net))
            self.assertEqual(2, len(self.net.netns.show("route show protocol 203")))

    def test_only_subnets_in_the_networks_own_scope_are_announced(self):
        network = self.cloud.network
        router = self.cloud.router(
            self.external,
            network("198.18.1.0/24", scopes=SCOPES),
            network("198.18.2.0/24"),
            network("198.18.3.0/24", scopes={4: new_id()}),
            network("10.250.0.0/16", scopes=SCOPES),
            network("8.0.0.0/6", scopes=SCOPES),
            hosts=[self.net],
        )
        # Somebody else's network, which is shared.
        router.add_interface(network("198.18.4.0/24", scopes=SCOPES), gateway=False)
        (outcome,) = (each for each in self.net.converge().outcomes if each.namespace == router.edge)
        self.assertEqual(own_routes(router) | {"198.18.1.0/24": router.gateway.ipv4}, self.routes(self.net))
        self.assertEqual(["underlay_prefixes"] * 2, [item.reason.split()[-1] for item in outcome.refused])

        # Two unset scopes are no match.
        self.external.scopes = {}
        self.net.apply()
        self.assertEqual(own_routes(router), self.routes(self.net))

    def test_a_vm_in_the_scope_has_a_host_route_where_it_is(self):
        v4, v6 = (self.cloud.network(cidr, scopes=SCOPES) for cidr in ("198.18.1.0/24", "2001:db8:1::/64"))
        router = self.cloud.router(self.external, v4, v6, hosts=[self.net], distributed=True)
        first, second, staying = (self.cloud.vm(each, self.one) for each in (v4, v6, v4))
        self.cloud.vm(v4, self.two)
        for host in self.cloud.hosts.values():
            host.start_agent()
        subnets = {"198.18.1.0/24": router.gateway.ipv4, "2001:db8:1::/64": router.gateway.ipv6}
        self.assertEqual(own_routes(router) | subnets, self.routes(self.net))

        for host in (self.two, self.one):
            for vm in (first, second):
                vm.move(host)
                bindings = [wire_object("PortBinding", host=host.name)]
                port = wire_object("Port", id=vm.port.id, network_id=vm.port.network.id, bindings=bindings)
                self.one.push([port]), self.two.push([port])
            for version, vm in ((4, first), (6, second)):
                address = vm.port.address(version)
                wait_equal(
                    {host.name: self.holder(host, version)},
                    lambda a=address: {
                        h.name: via for h in (self.one, self.two) if (via := self.routes(h).get(a))
                    },
                    "the host route",
                )
                self.assertEqual(FAR[version], self.source_seen(self.leaf, vm, address))
        self.assertIn(staying.ipv4, self.routes(self.one))

        use_broker(self)
        self.one.restart()
        saved = self.cloud.directory / "saved"
        self.assertEqual(0, run(self.one, "snapshot", saved)[0])
        self.assertEqual([], self.one.call(ask, self.one, "plan", saved)["changes"])


class HaTest(RackTestCase):
    keepalived = HaTestCase.keepalived

    def setUp(self):
        super().setUp()
        checked = {"DEFAULT": {"ha_vrrp_health_check_interval": 1}}
        self.first, self.second = (self.rack(name, **FAST | checked) for name in ("first", "second"))
        red = self.cloud.network("10.1.1.0/24")
        self.router = self.cloud.router(self.external, red, hosts=[self.first, self.second], ha=True)
        self.vm = self.cloud.vm(red)
        self.floating, self.staying = self.router.add_floating_ip(self.vm), {}
        self.first.apply()
        self.wait_for_routes(self.first)
        self.second.apply()

    def wait_for_routes(self, host):
        """`staying` are another router's on the first host."""
        wanted = [self.staying, {}]
        wanted[host is self.second] = wanted[host is self.second] | own_routes(self.router, self.floating)
        wait_equal(
            wanted, lambda: [self.routes(h) for h in (self.first, self.second)], f"{host.name} to announce"
        )
        self.assertEqual(FAR[4], self.source_seen(self.leaf, self.vm, self.floating.address))

    def test_the_routes_follow_a_failover_with_no_agent_but_not_to_a_member_without_a_gateway(self):
        other = self.cloud.router(self.external, hosts=[self.first])
        self.first.apply()
        self.staying = own_routes(other)
        self.first.stop(), self.second.stop()
        self.answer_for_gateways(self.second, "delete")
        os.kill(self.keepalived(self.first)[0], signal.SIGTERM)
        edge = self.second.namespace(self.router.edge)
        for has_role in (True, False):
            wait_equal(has_role, lambda: self.floating.address in edge.addresses(), "the health check")
            self.assertEqual({}, self.routes(self.second))
        self.answer_for_gateways(self.second)
        self.wait_for_routes(self.second)

    def test_a_fence_and_a_drain_withdraw_the_routes(self):
        self.first.stop()
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), self.keepalived(self.first)):
            os.kill(pid, number)
        wait_for(lambda: self.routes(self.second), "the peer to announce")
        self.assertNotEqual({}, self.routes(self.first))
        # The fence of a start needs no pass, and so no server.
        self.first.restart()
        self.first.call(self.first.engine.maintain)
        self.wait_for_routes(self.second)

        self.first.apply()
        self.second.call(self.second.driver(HaDriver).set_drained, self.router.edge, True)
        self.assertEqual({}, self.routes(self.second))
        self.wait_for_routes(self.first)

    def test_only_the_active_member_announces_and_reports_a_new_floating_ip(self):
        self.second.start_agent()
        other = self.router.add_floating_ip(self.cloud.vm(self.vm.port.network))
        self.cloud.notify(self.router)
        self.assertEqual(("DOWN", {}), (other.status, self.routes(self.second)))
        operate(self, self.first)
        wait_equal("ACTIVE", lambda: other.status, "the status")
        self.assertIn(other.address, self.routes(self.first))
        self.assertEqual(0, run(self.first, "drain")[0])
        self.assertEqual({}, self.routes(self.first))
        wait_equal(
            own_routes(self.router, self.floating, other), lambda: self.routes(self.second), "the routes"
        )
        self.assertEqual("ACTIVE", other.status)
