"""`l3agent check` names what is broken, and passes before and after."""

import contextlib
import os
import signal
import socket
import struct
from types import SimpleNamespace

import fixtures

from l3agent.admin.check.report import Question, Stop, judge
from l3agent.admin.check.walk import walk
from l3agent.cli.check.agents import CloudHosts
from l3agent.cli.cloud import NoAnswer
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.ports.driver import bridge_name
from l3agent.errors import L3AgentError, ServerError
from l3agent.rpc.plugin_api import DIAGNOSIS_TOPIC, AgentApi
from lab import probes
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase, Guest
from tests.functional.support.operations import Broker, ask, ha_state, operate, run
from tests.functional.support.services import FIREWALL, both_families
from tests.functional.support.sites import BRIEF, OPTIONS, PATIENT, SiteTestCase
from tests.functional.support.switch import Switch
from tests.tiers import release


def verdict(host, *arguments):
    (found,) = ask(host, "check", *arguments)["routers"]
    return found


def cause(host, *arguments):
    """What is wrong or unproven, but for the part of the path that is on other hosts."""
    found = verdict(host, *arguments)["cause"]
    return f"{found['check']}: {found['text']}" if found and found["check"] != "agent" else None


def across(test, address, peer=None):
    """The walk of `--cloud` through the agents' endpoints. The scripted router stands in for the REST API."""
    router = test.router

    def ask_agent(host, command, timeout, **given):
        try:
            return AgentApi(Broker(test.cloud), host, DIAGNOSIS_TOPIC).ask(command, timeout, **given)
        except L3AgentError as error:
            raise NoAnswer(error.cause) from None

    members = [SimpleNamespace(host=host) for host in router.hosts]
    network = SimpleNamespace(routers_hosting_l3_agents=lambda _: members, agents=lambda **_: [])
    hosts = CloudHosts(SimpleNamespace(ask=ask_agent, network=network), router)
    question = Question(router.id, address, peer, distributed=bool(address) and test.distributed)
    first = Stop(test.compute.name if question.distributed else None, question)
    return judge(walk(hosts, router.id, [first]), router.id, None, address, address is None)


def warnings(host, *arguments):
    return [f["text"] for f in verdict(host, *arguments)["findings"] if f["level"] == "warning"]


@contextlib.contextmanager
def undone_by(namespace, command, undo):
    namespace.run("sh", "-c", command)
    yield
    namespace.run("sh", "-c", undo)


@contextlib.contextmanager
def having(thing, **values):
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(fixtures.MockPatchObject(thing, name, value))
        yield


class CheckTestCase(SiteTestCase):
    """`public` has a floating IP, and `plain` uses SNAT."""

    def setUp(self):
        super().setUp()
        self.external = self.cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        self.network = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.add_router(self.external, self.network, name="web")
        self.public, self.plain = (self.cloud.vm(self.network, self.compute) for _ in range(2))
        self.floating = self.router.add_floating_ip(self.public).address
        self.route_from_outside(self.network, self.router.gateway)
        self.outside.ip("route delete 10.1.1.0/24")

    def listen(self, guest, *ports):
        for port in ports:
            server = self.enterContext(guest.socket(socket.AF_INET, socket.SOCK_STREAM))
            server.bind(("", port))
            server.listen()

    def start(self):
        self.build()
        for host in self.cloud.hosts.values():
            operate(self, host)
        if self.ha:
            wait_equal("active", lambda: ha_state(self.net), "the role")
            # keepalived's reloads are over.
            self.net.call(self.net.engine.flush)


class EachKind:
    def sides(self):
        """For the floating IP and for SNAT: the host, address, guest and translating namespace."""
        yield self.compute, self.floating, self.public, self.compute.namespace(self.router.qrouter)
        yield self.net, self.plain.ipv4, self.plain, self.edge

    def assert_named(self, host, address, guest, damage, pattern, stops_pings=True):
        with damage:
            self.assertRegex(str(cause(host, address)), pattern)
            if stops_pings:
                guest.ip("neighbour flush all")
                self.assertFalse(probes.ping(guest, FAR[4], BRIEF), pattern)
        self.assertIsNone(cause(host, address), pattern)

    def test_all_is_well(self):
        self.start()
        for host, address, guest, _ in self.sides():
            found = verdict(host, address)
            passed = {finding["check"] for finding in found["findings"] if finding["level"] == "ok"}
            everything = {"binding", "vlan", "drift", "gateway", "upstream", "vm", "path", "reply", "mtu"}
            self.assertEqual(set(), everything - passed, found)
            # A host cannot vouch for another's part.
            is_shared = self.distributed and guest is self.plain
            self.assertEqual("unproven" if is_shared else "works", found["verdict"], found)
            self.assertTrue(probes.ping(guest, FAR[4], PATIENT))
            for target in ([], ["web"], [self.router.gateway.ipv4], [self.plain.ipv6]):
                status, text = run(host, "check", *target)
                self.assertEqual(3 if self.distributed else 0, status, text)
        for address in (self.floating, self.plain.ipv4, self.plain.ipv6, None):
            found = across(self, address)
            self.assertEqual("works", found.verdict, found.cause)

    def test_a_tenant_network_with_a_smaller_mtu_is_no_fault_however_often_it_is_checked(self):
        self.network.mtu = 1400
        self.start()
        for address in (self.plain.ipv6, self.floating) * 2:
            found = across(self, address)
            self.assertEqual("works", found.verdict, found.cause)

    def test_what_upstream_does_with_the_address(self):
        self.start()
        outside, rival = self.outside, Guest(self.cloud, self.external.port("outside")).boot()
        for (host, address, guest, _), public in zip(
            self.sides(), (self.floating, self.router.gateway.ipv4), strict=True
        ):
            stale = f"ip neighbour replace {public} dev eth0 lladdr"
            forget = f"ip neighbour del {public} dev eth0"
            with undone_by(outside, f"{stale} 02:00:00:00:00:01", forget):
                self.assertRegex(cause(host, address), f"^upstream: .* for {public} to 02:00:00:00:00:01")
                self.assertFalse(probes.ping(guest, FAR[4], BRIEF))
            self.assertIsNone(cause(host, address))
            with undone_by(
                rival, f"ip address add {public} dev eth0", f"ip address del {public}/32 dev eth0"
            ):
                # The gateway still has our MAC, so traffic passes for now.
                found = verdict(host, address)
                self.assertEqual("unproven", found["verdict"])
                self.assertIn(f"{rival.port.mac} answers for {public} too", str(found["path"]))
                with undone_by(outside, f"{stale} {rival.port.mac}", forget):
                    found = verdict(host, address)
                    self.assertEqual(
                        ("does not work", "duplicate"), (found["verdict"], found["cause"]["check"])
                    )

    def test_rules_and_routes(self):
        self.start()
        self.cloud.pause_repairs()
        chain = "add table inet x; add chain inet x y { type filter hook forward priority 5; }"
        for host, address, guest, inside in self.sides():
            ip = guest.ipv4
            for command, undo, pattern in (
                (
                    "iptables-nft -A FORWARD -j DROP",
                    "iptables-nft -F",
                    "^rules: .*iptables-nft -t filter -A FORWARD",
                ),
                (
                    f"iptables-legacy -t mangle -A FORWARD -d {ip} -m state --state ESTABLISHED -j DROP",
                    "iptables-legacy -t mangle -F",
                    "^rules: .*drops the reply.*iptables-legacy",
                ),
                (
                    f"nft '{chain}; add rule inet x y ip saddr {ip} reject'",
                    "nft delete table inet x",
                    "^rules: .*table inet x chain y",
                ),
                (
                    f"ip route add blackhole {ip}",
                    f"ip route del blackhole {ip}",
                    "^(path|reply|vm): .*(no route|blackhole)",
                ),
                ("ip rule add prohibit priority 9", "ip rule del priority 9", "^path: .*prohibits"),
                (
                    "sysctl -w net.ipv4.ip_forward=0",
                    "sysctl -w net.ipv4.ip_forward=1",
                    "^drift: .*ip_forward",
                ),
            ):
                self.assert_named(host, address, guest, undone_by(inside, command, undo), pattern)
            with undone_by(inside, "nft flush ruleset", "true"):
                self.assertRegex(cause(host, address), "^drift: .*add nft table")
            host.apply()
            self.assertEqual([], [text for text in warnings(host, address) if "iptables" in text])

    @release
    def test_neighbours(self):
        self.start()
        outside = self.outside
        for host, address, guest, _ in self.sides():
            trunk = self.cloud.trunk(host, self.external)
            for where, command, undo, pattern in (
                (
                    outside,
                    "ip link set eth0 arp off",
                    "ip link set eth0 arp on",
                    "^gateway: .*203.0.113.1 does not answer ARP",
                ),
                (
                    guest,
                    "ip link set eth0 arp off",
                    "ip link set eth0 arp on",
                    f"^vm: .*{guest.ipv4} .*does not answer",
                ),
            ):
                self.assert_named(
                    host, address, guest, undone_by(where, command, undo), pattern, stops_pings=False
                )
            narrow = undone_by(
                self.cloud.fabric, f"ip link set {trunk} mtu 1400", f"ip link set {trunk} mtu 9000"
            )
            self.assert_named(host, address, guest, narrow, "^mtu: .*none of 1500 bytes", stops_pings=False)
        damage = undone_by(
            outside,
            "ip -6 route del 2001:db8:1::/64",
            f"ip route add 2001:db8:1::/64 via {self.router.gateway.ipv6}",
        )
        self.assert_named(
            self.net, self.plain.ipv6, self.plain, damage, f"^upstream: .*none from {self.plain.ipv6}", False
        )

    def test_bindings_and_conntrack(self):
        self.start()
        for host, address, guest, inside in self.sides():
            outer = (
                self.agent_gateway(host) if self.distributed and guest is self.public else self.router.gateway
            )
            for damage, pattern in (
                (having(outer, vif_type="binding_failed"), f"^binding: .*{outer.id}.* is not bound"),
                (having(guest.port, admin_state_up=False), "^binding: the VM's port .* is disabled"),
            ):
                self.assert_named(host, address, guest, damage, pattern, stops_pings=False)
            inside.run("conntrack", "--flush")
            with guest.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                for port in range(7000, 7100):
                    sender.sendto(b"", (FAR[4], port))
            wait_for(lambda inside=inside: int(inside.run("conntrack", "--count")) >= 100, "the connections")
            # No namespace can lower the host's limit.
            read = conntrack._sysctl
            lower = having(conntrack, _sysctl=lambda name, read=read: 100 if name == "max" else read(name))
            self.assert_named(
                host, address, guest, lower, f"^conntrack: .* of 100 .*from {guest.ipv4}", False
            )
        elsewhere = having(self.router.gateway, host="net9")
        self.assert_named(
            self.net, self.plain.ipv4, self.plain, elsewhere, "^binding: .*is bound to net9", False
        )


class LegacyTest(EachKind, CheckTestCase):
    def test_snat_ports_and_the_connection_limit(self):
        self.net.configure({"l3agent": {"max_connections_per_address": 100}})
        self.start()
        with self.plain.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for port in range(7000, 7110):
                sender.sendto(b"", (FAR[4], port))
        wait_equal(
            f"limit: {self.plain.ipv4} has reached its limit of 100 connections",
            lambda: cause(self.net, self.plain.ipv4),
            "the limit",
            PATIENT,
        )
        self.assertIsNone(cause(self.net, self.floating))

        self.net.configure({"l3agent": {"max_connections_per_address": 0}})
        operate(self, self.net)
        self.addCleanup(self.edge.run, "conntrack", "--flush")
        with self.plain.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP) as sender:
            for port in range(1024, 65536):
                sender.sendto(struct.pack("!4H", port, 53, 8, 0), (FAR[4], 0))
        self.assertRegex(
            cause(self.net, "web"), f"^snat ports: {self.router.gateway.ipv4} uses .* for {FAR[4]}:53"
        )

    def test_a_frozen_daemon_and_a_server_that_is_away(self):
        self.network.subnets[1].ipv6_ra_mode = "slaac"
        self.start()
        pid = int(next(self.net.state_path.glob("external/pids/*radvd*")).read_text())
        os.kill(pid, signal.SIGSTOP)
        self.addCleanup(os.kill, pid, signal.SIGCONT)
        wait_equal(
            f"daemons: radvd (process {pid}) is stopped", lambda: cause(self.net, "web"), "the cause", PATIENT
        )
        os.kill(pid, signal.SIGCONT)

        def refuse(name, arguments):
            raise ServerError("it is away")

        self.neutron.before_call = refuse
        self.assertIsNone(cause(self.net, self.floating))
        self.assertRegex(cause(self.net, "web"), "^vm: the VMs are unknown")
        self.assertIn("it is away", warnings(self.net, self.floating)[0])

    def test_the_tenants_firewall_is_a_cause_only_for_a_named_port_and_hides_no_other(self):
        self.net.configure(FIREWALL)
        allowed = both_families("allow", "tcp", 443)
        self.neutron.firewall_group(self.router.interfaces, allowed, [])
        self.start()
        self.listen(self.public, 443, 22)
        found = [
            verdict(self.net, self.floating, *way)["verdict"] for way in ([], ["--tcp", 443], ["--tcp", 22])
        ]
        self.assertEqual(["unproven", "works", "does not work"], found)
        self.assertRegex(cause(self.net, self.floating, "--tcp", 22), "^firewall: ")
        self.assertRegex(cause(self.net, self.public.ipv4, "--tcp", 443), "^firewall: ")
        self.edge.run("iptables-nft", "-t", "mangle", "-A", "POSTROUTING", "-j", "DROP")
        self.assertRegex(cause(self.net, self.floating), "^rules: ")

    def test_a_forwarded_port_and_a_peer_behind_the_router(self):
        other = self.cloud.vm(self.router.add_interface(self.cloud.network("10.1.2.0/24")).network, self.net)
        shared = self.router.add_floating_ip()
        self.neutron.forward(shared, "tcp", 2222, self.plain.ipv4, 22)
        self.start()
        self.assertIsNone(cause(self.net, self.plain.ipv4, "--peer", other.ipv4))
        self.assertRegex(cause(self.net, shared.address, "--tcp", 2222), "^service: .*refuses TCP port 22$")
        # The VM's own answer comes first on the path, and must not hide an outage.
        with undone_by(self.outside, "ip link set eth0 arp off", "ip link set eth0 arp on"):
            self.assertRegex(cause(self.net, shared.address, "--tcp", 2222), "^gateway: ")
        self.listen(self.plain, 22)
        self.assertEqual(
            [None, None], [cause(self.net, shared.address, *way) for way in ([], ["--tcp", 2222])]
        )
        self.assertRegex(cause(self.net, shared.address, "--udp", 2222), "has no such forwarding")
        self.edge.run("iptables-nft", "-A", "FORWARD", "-p", "tcp", "--dport", "22", "-j", "DROP")
        self.assertRegex(cause(self.net, shared.address), f"^rules: .* to {shared.address}")

    def test_a_vm_that_answers_only_arp_or_only_its_subnet_is_unproven(self):
        self.start()
        deaf = "sysctl -w net.ipv4.icmp_echo_ignore_all="
        for damage, pattern in (
            (undone_by(self.public, f"{deaf}1", f"{deaf}0"), "gets the router's pings at its port"),
            (undone_by(self.public, "ip route del default", "true"), "its own subnet, and none from"),
        ):
            with damage:
                found = verdict(self.net, self.floating)
                self.assertEqual("unproven", found["verdict"])
                self.assertIn(pattern, found["cause"]["text"])

    def test_a_route_to_a_dead_next_hop(self):
        self.router.routes = [("192.0.2.0/24", "10.1.1.99")]
        self.start()
        asked = ([], ["--peer", "192.0.2.7"], ["--peer", "198.51.100.7"])
        found = [verdict(self.net, self.plain.ipv4, *way) for way in asked]
        self.assertEqual(["unproven", "does not work", "works"], [each["verdict"] for each in found])
        self.assertIn("next hop 10.1.1.99 of the route to 192.0.2.0/24", found[0]["cause"]["text"])

    def test_all_routers_and_a_vm_that_is_off(self):
        self.cloud.router(None, hosts=[self.net], name="idle")
        self.start()
        self.public.ip("link set eth0 down")
        status, text = run(self.net, "check")
        self.assertEqual(3, status)
        self.assertRegex(
            text,
            rf"(?s)warning +vm +the VM {self.public.ipv4} does not answer.*1 of 2 routers work, and 1 are",
        )
        self.outside.ip("link set eth0 down")
        status, text = run(self.net, "check")
        self.assertEqual(1, status)
        self.assertRegex(
            text, r"(?s)\(web\): does not work\ncause: +the gateway.*\nremedy: .*0 of 2 routers work"
        )


class HaTest(EachKind, CheckTestCase):
    ha = True

    def test_a_standby_is_silent_and_a_split_is_named(self):
        self.start()
        self.assertIn("nothing can take over", warnings(self.net, "web")[0])
        other = self.cloud.host("net2", **OPTIONS)
        self.router.hosts.append(other.name)
        operate(self, other)
        wait_equal([], lambda: warnings(self.net, "web"), "the peer to answer", PATIENT)
        self.assertEqual("net2", ask(self.net, "show", "web")["components"][0]["peers"][0]["host"])
        found = verdict(other, "web")
        self.assertEqual(
            ("unproven", set()),
            (found["verdict"], {f["check"] for f in found["findings"]} & {"gateway", "vm", "mtu"}),
        )

        broker, call = Broker(self.cloud), self.neutron.call
        self.patch(
            self.neutron,
            "call",
            lambda method, *rest: (broker.call if method.server else call)(method, *rest),
        )
        self.cloud.fabric.ip(f"link set {self.cloud.trunk(other, self.neutron.ha_network)} nomaster")
        wait_equal("net2", lambda: self.router.bound_to, "the split", PATIENT)
        for host, rival in ((other, "net1"), (self.net, "net2")):
            errors = [f["text"] for f in verdict(host, "web")["findings"] if f["level"] == "error"]
            self.assertIn(f"the member on {rival} is active too", str(errors))


class DistributedTest(EachKind, CheckTestCase):
    distributed = True

    def test_the_way_between_two_hosts(self):
        second, other_host = self.cloud.network("10.1.2.0/24"), self.cloud.host("cmp2", "dvr", **OPTIONS)
        self.router.add_interface(second)
        other = self.cloud.vm(second, other_host)
        self.start()
        self.assertTrue(probes.ping(self.plain, other.ipv4, PATIENT))
        found = across(self, self.plain.ipv4, other.ipv4)
        self.assertEqual("works", found.verdict, found.cause)
        self.assertEqual({"cmp1", "cmp2"}, {host for each in found.path for host in each.hosts})
        for host, network, peer, change, undo, check in (
            (self.net, self.network, None, "down", "up", "tunnel"),
            (self.compute, self.network, None, "mtu 1400", "mtu 9000", "mtu"),
            (other_host, second, other.ipv4, "down", "up", "tunnel"),
        ):
            link = f"ip link set {self.cloud.trunk(host, network)}"
            with undone_by(self.cloud.fabric, f"{link} {change}", f"{link} {undo}"):
                found = across(self, self.plain.ipv4, peer)
                self.assertEqual(("does not work", check), (found.verdict, found.cause.check), found.cause)
                self.assertIn(host.name, found.cause.hosts)
                self.assertNotEqual("works", verdict(self.compute, self.plain.ipv4)["verdict"])
        self.net.restart()
        found = across(self, self.plain.ipv4)
        self.assertEqual(
            ("unproven", "agent", ("net1",)), (found.verdict, found.cause.check, found.cause.hosts)
        )
        self.assertEqual("works", across(self, self.floating).verdict)

    def test_a_peer_on_the_external_network_or_behind_another_floating_ip(self):
        network = self.cloud.network("10.2.1.0/24", mtu=1400)
        theirs = self.cloud.router(self.external, network, hosts=[self.net], distributed=True)
        floating = theirs.add_floating_ip(self.cloud.vm(network, self.compute)).address
        neighbour = Guest(self.cloud, self.external.port("outside")).boot()
        self.start()
        for guest, peer in (
            (self.public, floating),
            (self.plain, floating),
            (self.plain, self.floating),
            (self.public, neighbour.ipv4),
        ):
            self.assertTrue(probes.ping(guest, peer, PATIENT))
            found = across(self, guest.ipv4, peer)
            self.assertEqual("works", found.verdict, found.cause)
            self.assertNotIn(theirs.interfaces[0].id[:11], {(each.device or "")[3:] for each in found.path})
        self.assertRegex(
            cause(self.compute, self.floating, "--peer", "203.0.113.250"), "the peer .* does not answer"
        )

    def test_another_hosts_fip_namespace_that_still_has_the_address(self):
        self.start()
        rival = Guest(self.cloud, self.external.port("outside")).boot()
        self.assertEqual("works", verdict(self.compute, self.floating)["verdict"])
        # It answers by proxy ARP, and so not to a request from no address.
        settings = {"ip_forward": 1, "conf/eth0/proxy_arp": 1, "neigh/eth0/proxy_delay": 0}
        rival.sysctl({f"net/ipv4/{name}": value for name, value in settings.items()})
        rival.ip("link add fpr up type veth", f"route add {self.floating} dev fpr")
        self.assertRegex(str(cause(self.compute, self.floating)), f"^duplicate: {rival.port.mac}")

    def test_an_agent_sends_only_into_its_routers_subnets(self):
        self.start()
        port = self.router.interfaces[0]
        end = {"port_id": port.id, "mac": port.mac, "host": "cmp1"}
        leg = {
            "device": f"qr-{port.id[:11]}",
            "own": end,
            "other": end,
            "name": "",
            "check": "",
            "level": "ok",
        }
        agent = AgentApi(Broker(self.cloud), "cmp1", DIAGNOSIS_TOPIC)

        def send(target, router=self.router.id):
            return agent.ask(
                "send_marked", router=router, leg=leg | {"target": target, "mtu": None}, mark=1 << 20
            )

        self.assertTrue(send(self.plain.ipv4))
        self.assertRaises(L3AgentError, send, FAR[4])
        self.assertRaises(L3AgentError, send, self.plain.ipv4, port.id)


@release
class SwitchTest(CloudTestCase):
    def test_a_port_that_is_not_on_its_vlan(self):
        host = self.cloud.host("net1", **OPTIONS)
        switch = self.useFixture(Switch(host, ovs_use_veth=True))
        external, tags = self.cloud.network("203.0.113.0/24"), {}
        self.cloud.outside(external)
        kinds = ({}, {"ha": True}, {"distributed": True})
        routers = [
            self.cloud.router(external, self.cloud.network("10.1.1.0/24"), hosts=[host], **kind)
            for kind in kinds
        ]
        vms = [self.cloud.vm(router.interfaces[0].network, host) for router in routers]
        addresses = [router.add_floating_ip(vm).address for router, vm in zip(routers, vms, strict=True)]
        operate(self, host)
        # As the L2 agent would.
        for tag, network in enumerate(
            (external, self.neutron.ha_network, *(vm.port.network for vm in vms)), 1
        ):
            tags[network] = tag
            host.netns.ip(
                f"link add up{tag} up master {bridge_name(network.id)} type veth peer name in{tag}",
                f"link set in{tag} up",
            )
            switch.vsctl(f"add-port br-int in{tag} tag={tag}")
        fg = self.neutron.agent_gateways[host.name, external.id]
        own = [
            p for r in routers for p in (r.gateway, *r.interfaces, *r.active_snat_ports, *r.ha_ports.values())
        ]

        def wire(port, tag=None):
            chosen = tags[port.network]
            settings = f"tag={tag or chosen} other_config:tag={chosen} vlan_mode=access trunks=[]"
            switch.vsctl(f"set Port tap{port.id[:11]} {settings}")

        for port in (fg, *own):
            wire(port)
        wait_equal("active", lambda: ha_state(host), "the promotion", PATIENT)
        for router, address in zip(routers, addresses, strict=True):
            for target, port, tag in (
                (address, fg if router.distributed else router.gateway, 4095),
                (router.gateway.ipv4, router.gateway, 4095),
                (address, router.interfaces[0], 77),
            ):
                wait_equal(None, lambda target=target: cause(host, target), "it to work", PATIENT)
                wire(port, tag)
                self.assertRegex(cause(host, target), f"^vlan: .*{port.id[:11]} is on VLAN {tag}")
                wire(port)
        wait_equal(0, lambda: run(host, "check")[0], "all to work", PATIENT)
