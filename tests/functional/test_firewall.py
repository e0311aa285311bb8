"""Firewall groups, by packets."""

import errno
import socket
import threading

from l3agent.cli.snapshot import recording
from l3agent.config import derive
from l3agent.dataplane.nftables import library
from l3agent.errors import ServerError
from lab import probes
from lab.traffic import Stream
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.operations import ask, operate, run
from tests.functional.support.services import FIREWALL, both_families, rule
from tests.functional.support.sites import BRIEF, PATIENT, SiteTestCase, arrives, seen_as

OPEN = both_families()


def firewall_is_down(name, arguments):
    if "firewall" in name:
        raise ServerError(f"{name}: the server raised DBError")


class FirewallTestCase(SiteTestCase):
    """`web` has a floating IP. It and `plain` are on `red`, and `other` is on `blue`."""

    verdicts = "full"

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.use(self.verdicts)
        self.red = cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.blue = cloud.network("10.1.2.0/24", "2001:db8:2::/64")
        router = self.add_router(cloud.network("203.0.113.0/24", "2001:db8:e::/64"), self.red, self.blue)
        self.red_port, self.blue_port = router.interfaces
        self.web, self.plain, self.other = (
            cloud.vm(n, self.compute) for n in (self.red, self.red, self.blue)
        )
        self.floating = router.add_floating_ip(self.web).address
        self.outside.ip(f"route add 2001:db8::/46 via {router.gateway.ipv6}")

    def use(self, verdicts, extensions="fwaas_v2", **more):
        for host in self.cloud.hosts.values():
            options = {"agent": {"extensions": extensions}, "l3agent": {"firewall_verdicts": verdicts}}
            host.configure(FIREWALL | options | more)

    def start(self):
        self.build()
        for host in self.cloud.hosts.values():
            operate(self, host)

    def update(self, group, **fields):
        hosts = self.cloud.hosts.values()
        self.neutron.update_group([host.agent for host in hosts], group, **fields)
        for host in hosts:
            host.settle()


class EachKind:
    def test_the_first_matching_rule_decides_and_sees_fixed_ips(self):
        web, plain, outside = self.web, self.plain, self.outside
        ingress = [
            rule("deny", "tcp", 81),
            rule("allow", "udp", 9, enabled=False),
            rule(
                "allow", "tcp", "80:82", destination_ip_address=web.ipv4, source_ip_address="203.0.113.77/24"
            ),
            rule("allow", "udp", 7, destination_ip_address=self.floating),
            rule("allow", "icmp", version=6),
        ]
        self.neutron.firewall_group([self.red_port], ingress, both_families("allow", "tcp", 443))
        self.build()
        self.assertEqual(outside.ipv4, seen_as(outside, web, self.floating, 82))
        self.assertIsNone(probes.tcp_source(outside, web, self.floating, 81, timeout=BRIEF))
        self.assertEqual([False] * 2, [arrives(outside, web, self.floating, port) for port in (7, 9)])
        wait_for(lambda: probes.ping(outside, plain.ipv6, 0.2), "IPv6", PATIENT)
        self.assertFalse(probes.ping(outside, self.floating, BRIEF))
        self.assertFalse(arrives(outside, plain, plain.ipv6))
        for guest, version, source in (
            (web, 4, self.floating),
            (plain, 4, self.router.gateway.ipv4),
            (plain, 6, plain.ipv6),
        ):
            self.assertEqual(source, seen_as(guest, outside, FAR[version], 443))
            self.assertFalse(arrives(guest, outside, FAR[version], 443))
        self.assertEqual(self.router.gateway.ipv4, seen_as(self.other, outside, FAR[4]))
        self.assertTrue(probes.ping(plain, self.red_port.ipv4, PATIENT))

    def test_a_change_ends_only_the_connections_that_it_refuses_and_a_restart_none(self):
        group = self.neutron.firewall_group([self.red_port], OPEN, OPEN)
        self.start()
        ways = (
            (self.outside, self.web, self.floating),
            (self.plain, self.outside, FAR[4]),
            (self.plain, self.outside, FAR[6]),
        )
        kept = [Flow(self, *way, 5000).open() for way in ways]
        ended = [Flow(self, *way, 5001).open() for way in ways]
        narrow = both_families("allow", "udp", 5000)
        self.update(group, ingress_rule_list=narrow, egress_rule_list=narrow)
        wait_equal("ACTIVE", lambda: group["status"], "the status", PATIENT)
        for host in self.cloud.hosts.values():
            host.restart()
        self.assertEqual([], self.cloud.apply())
        # Each is judged by an answer, which no rule would let begin a connection.
        self.assertEqual([True] * 3, [flow.answer() for flow in kept])
        self.assertEqual([False] * 3, [flow.answer(BRIEF) for flow in ended])
        self.assertEqual([None] * 3, [flow.ask(BRIEF) for flow in ended])


class LegacyTest(EachKind, FirewallTestCase):
    def test_a_change_of_translation_spares_the_flows_that_have_none(self):
        self.neutron.firewall_group([self.red_port], [], OPEN)
        self.router.enable_snat = False
        self.build()
        flows = [Flow(self, guest, self.other, self.other.ipv4).open() for guest in (self.web, self.plain)]
        self.router.enable_snat = True
        self.router.add_floating_ip(self.plain)
        self.cloud.apply()
        self.assertEqual([True, True], [flow.answer(BRIEF) for flow in flows])

    def test_reject_answers_at_once(self):
        self.neutron.firewall_group([self.red_port], egress=both_families("reject"))
        self.build()
        for address in FAR.values():
            with self.plain.socket(probes.family(address), socket.SOCK_DGRAM) as client:
                client.settimeout(PATIENT)
                client.connect((address, 9))
                client.send(b"?")
                self.assertEqual(errno.ECONNREFUSED, self.assertRaises(OSError, client.recv, 1).errno)

    def test_between_filtered_ports(self):
        """The source's egress, the destination's ingress, and whether it passes under stock and full."""
        allow, deny = [rule()], [rule("deny")]
        for one_group, egress, ingress, expected in (
            (True, allow, allow, (True, True)),
            (True, deny, allow, (True, False)),
            (True, allow, deny, (False, False)),
            (True, allow, [], (True, False)),
            (True, [], [], (False, False)),
            (False, allow, allow, (True, True)),
            (False, deny, allow, (False, False)),
            (False, allow, deny, (False, False)),
            (False, [], allow, (True, False)),
            (False, allow, [], (True, False)),
        ):
            self.neutron.firewall_groups.clear()
            if one_group:
                self.neutron.firewall_group([self.red_port, self.blue_port], ingress, egress)
            else:
                self.neutron.firewall_group([self.red_port], egress=egress)
                self.neutron.firewall_group([self.blue_port], ingress)
            for verdicts, passes in zip(("stock", "full"), expected, strict=True):
                self.use(verdicts)
                self.build()
                seen, _ = probes.udp_exchange(
                    self.plain, self.other, self.other.ipv4, timeout=PATIENT if passes else BRIEF
                )
                self.assertEqual(passes, seen is not None, (one_group, egress, ingress, verdicts))

    def test_no_change_opens_a_port_or_disturbs_an_allowed_stream(self):
        tcp = [rule("allow", "tcp")]
        group = self.neutron.firewall_group([self.red_port], tcp)
        second = self.neutron.firewall_group([], OPEN)
        self.start()
        denied, done = Flow(self, self.outside, self.web, self.floating), threading.Event()

        def flood():
            for _ in range(500_000):
                if done.wait(0.0001):
                    return
                denied.send()

        sender = threading.Thread(target=flood)
        with Stream(self.outside, self.web, self.floating, 0.01) as stream:
            sender.start()
            try:
                for number in range(1, 6):
                    self.update(group, ports=[self.red_port.id, self.blue_port.id])
                    self.update(
                        group, ports=[self.red_port.id], ingress_rule_list=[rule("deny", "tcp", number), *tcp]
                    )
                    self.update(second, ports=[self.blue_port.id])
                    self.update(second, ports=[])
                stream.check()
            finally:
                done.set()
                sender.join()
        self.assertIsNone(denied.receive(BRIEF))
        self.update(group, ports=[])
        self.assertIsNotNone(denied.ask())
        wait_equal(["INACTIVE"] * 2, lambda: [group["status"], second["status"]], "the statuses", PATIENT)

    def test_a_disabled_group_stops_open_connections_too(self):
        group = self.neutron.firewall_group([self.red_port], OPEN, OPEN)
        self.start()
        flow = Flow(self, self.plain, self.outside, FAR[4]).open()
        group["admin_state_up"] = False
        self.net.service.loop.post(self.net.agent.sync.request_catch_up)
        wait_equal("DOWN", lambda: group["status"], "the status", PATIENT)
        self.assertEqual((False, None), (flow.answer(BRIEF), flow.ask(BRIEF)))

    def test_while_groups_are_unknown_what_was_known_stays_and_new_ports_are_closed(self):
        self.neutron.firewall_group([self.red_port], egress=[rule("allow", "tcp")])
        self.build()
        self.neutron.before_call = firewall_is_down
        green = self.cloud.network("10.1.3.0/24")
        self.router.add_interface(green)
        newcomer = self.cloud.vm(green)
        self.net.restart()
        self.assertTrue(self.net.converge().errors)
        for guest in (self.plain, self.other):
            self.assertEqual(self.router.gateway.ipv4, seen_as(guest, self.outside, FAR[4]))
        self.assertTrue(probes.ping(newcomer, "10.1.3.1", PATIENT))
        self.assertEqual(
            [False] * 2, [arrives(guest, self.outside, FAR[4]) for guest in (self.plain, newcomer)]
        )
        self.edge.run("nft", "flush ruleset")
        self.net.converge()
        self.assertFalse(arrives(self.other, self.outside, FAR[4]))
        self.neutron.before_call = lambda name, arguments: None
        self.cloud.apply()
        self.assertIsNotNone(seen_as(newcomer, self.outside, FAR[4]))

    def test_a_namespace_is_not_taken_over_while_its_groups_are_unknown(self):
        self.use("full", extensions="")
        self.build()
        self.edge.ip("link set lo alias ''")
        self.use("full")
        self.neutron.before_call = firewall_is_down
        (outcome,) = (outcome for outcome in self.net.converge().outcomes if outcome.namespace)
        self.assertEqual(((), True), (outcome.changes, "until its firewall is known" in outcome.errors[0]))

    def test_a_group_that_cannot_be_installed_is_closed_alone(self):
        apply = library.Context.apply

        def without_sctp(context, commands):
            if "l4proto 132" in commands:
                raise library.Rejected("nftables: Could not process rule")
            apply(context, commands)

        self.patch(library.Context, "apply", without_sctp)
        bad, good = (self.neutron.firewall_group([port], OPEN, OPEN) for port in self.router.interfaces)
        self.start()
        for odd in (rule("deny", "sctp"), rule("deny", source_ip_address="10.0.0.1; accept"), rule("log")):
            self.update(bad, egress_rule_list=[odd, *OPEN])
            wait_equal(["ERROR", "ACTIVE"], lambda: [bad["status"], good["status"]], "the statuses", PATIENT)
            self.assertIsNotNone(seen_as(self.other, self.outside, FAR[4]))
            self.assertFalse(arrives(self.plain, self.outside, FAR[4]))
            status = ask(self.net, "status")
            self.assertEqual(
                (True, [bad["id"]]), (status["ready"], [i["id"] for i in status["components"][0]["left_out"]])
            )
        self.update(bad, egress_rule_list=OPEN)
        self.assertIsNotNone(seen_as(self.plain, self.outside, FAR[4]))

    def test_a_kernel_that_takes_none_of_the_rules_leaves_the_ports_closed(self):
        apply = library.Context.apply

        def without_reject(context, commands):
            if "reject" in commands:
                raise library.Rejected("nftables: Could not process rule")
            apply(context, commands)

        self.patch(library.Context, "apply", without_reject)
        self.neutron.firewall_group([self.red_port], OPEN, OPEN)
        self.assertTrue(self.net.converge().failed)
        self.assertIsNotNone(seen_as(self.other, self.outside, FAR[4]))
        self.assertFalse(arrives(self.plain, self.outside, FAR[4]))

    def test_the_commands_know_it(self):
        ingress = [rule("deny", "udp", 53), rule("allow", "udp", "50:60", source_port="1024:65535")]
        group = self.neutron.firewall_group([self.red_port, self.blue_port], ingress)
        self.start()
        for command in (["status"], ["show", self.router.id]):
            self.assertRegex(run(self.net, *command)[1], f"firewall group +{group['id'][:8]}.* wall +ACTIVE")
        traces = [
            ask(self.net, "trace", "router", FAR[4], self.floating, "--udp", port) for port in (52, 53, 61)
        ]
        self.assertEqual(["leaves", "dropped", "dropped"], [trace["verdict"] for trace in traces], traces)
        self.assertRegex(traces[1]["reason"], f"ingress_{group['id']}.* 53 ")
        self.net.stop()
        directory = self.cloud.directory / "snapshot"
        recording.write(
            directory,
            recording.collect(self.neutron, derive.host(self.net.conf), set(), 60, lambda *_: None)[0],
        )
        plan = self.net.call(ask, self.net, "plan", directory)
        self.assertEqual(([], [], []), (plan["changes"], plan["errors"], plan["unknown"]))
        self.assertEqual([self.router.id], [item["router_id"] for item in plan["advice"]])

    def test_the_log_has_what_its_resources_ask_for(self):
        path = self.cloud.directory / "firewall.log"
        self.use("full", "fwaas_v2,fwaas_v2_log", network_log={"local_output_log_base": path})
        group = self.neutron.firewall_group([self.red_port], egress=[rule("allow", "tcp")])
        self.neutron.firewall_group([self.blue_port])
        fields = {"resource_type": "firewall_group", "project_id": "project", "enabled": True}
        drops = self.neutron.add_object("Log", resource_id=group["id"], event="DROP", **fields)
        self.start()

        def logged(*words):
            return [line for line in path.read_text().splitlines() if all(word in line for word in words)]

        seen_as(self.plain, self.outside, FAR[4], 80)
        arrives(self.other, self.outside, FAR[4], 7)
        wait_for(
            lambda: not arrives(self.plain, self.outside, FAR[6], 53) and logged("DROP"), "a line", PATIENT
        )
        ids = [drops["versioned_object.data"]["id"]]
        head = f"action=DROP, project_id=project, log_resource_ids={ids}, port={self.red_port.id}, pkt=ipv6("
        self.assertEqual(logged(), logged(head, f"src='{self.plain.ipv6}'", "udp(dst_port=53,"))

        path.rename(path.with_suffix(".1"))
        path.touch()
        self.net.push([self.neutron.add_object("Log", event="ALL", **fields)])
        self.net.settle()
        seen_as(self.plain, self.outside, FAR[4], 80)
        wait_for(
            lambda: logged("ACCEPT", f"dst='{FAR[4]}'", "tcp(bits=2,dst_port=80,"), "the SYN's line", PATIENT
        )
        self.assertEqual(1, len(logged("ACCEPT")))

        path.unlink()
        path.mkdir()
        arrives(self.other, self.outside, FAR[4], 7)
        wait_equal(1, lambda: self.net.agent.packet_log.lost, "the loss to be counted", PATIENT)


class HaTest(EachKind, FirewallTestCase):
    ha = True


class DistributedTest(EachKind, FirewallTestCase):
    distributed = True

    def test_only_north_south_is_filtered_and_only_under_full(self):
        group = self.neutron.firewall_group(self.router.interfaces)
        self.build()
        self.assertEqual(self.plain.ipv4, seen_as(self.plain, self.other, self.other.ipv4))
        self.assertEqual([False] * 2, [arrives(vm, self.outside, FAR[4]) for vm in (self.plain, self.web)])
        self.use("stock")
        self.assertEqual([group["id"]], [item.id for _, item in self.net.converge().left_out][:1])
        self.build()
        for guest in (self.plain, self.web):
            self.assertIsNotNone(seen_as(guest, self.outside, FAR[4]))


class DistributedHaTest(EachKind, FirewallTestCase):
    distributed = ha = True
