"""Firewall groups, by packets."""

import contextlib
import errno
import io
import itertools
import json
import pickle
import re
import socket
import threading
import urllib.request

from l3agent.agent import saved_routers
from l3agent.cli import handback, snapshot
from l3agent.dataplane.nftables import library
from l3agent.errors import ServerError
from lab import probes
from lab.traffic import Stream
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.kernel import host_state
from tests.functional.support.operations import ask, operate, run, server_down
from tests.functional.support.services import both_families, rule
from tests.functional.support.sites import BRIEF, PATIENT, SiteTestCase, arrives, seen_as, tracked

OPEN = both_families()


def firewall_is_down(name, arguments):
    if "firewall" in name:
        raise ServerError(f"{name}: the server raised DBError")


class FirewallTestCase(SiteTestCase):
    """`web` has a floating IP. It and `plain` are on `red`, and `other` is on `blue`."""

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.use()
        self.red = cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.blue = cloud.network("10.1.2.0/24", "2001:db8:2::/64")
        router = self.add_router(cloud.network("203.0.113.0/24", "2001:db8:e::/64"), self.red, self.blue)
        self.red_port, self.blue_port = router.interfaces
        self.web, self.plain, self.other = (
            cloud.vm(n, self.compute) for n in (self.red, self.red, self.blue)
        )
        self.floating = router.add_floating_ip(self.web).address
        self.spare_ports = itertools.count(20000)
        self.outside.ip(f"route add 2001:db8::/46 via {router.gateway.ipv6}")

    def use(self, verdicts=None, extensions="fwaas_v2", **more):
        """By default the config does nothing but name the extension."""
        for host in self.cloud.hosts.values():
            chosen = {"l3agent": {"firewall_verdicts": verdicts}} if verdicts else {}
            host.configure({"agent": {"extensions": extensions}} | chosen | more)

    def refused_by_plan(self):
        """The source, destination and port of each open connection that `plan` says would be dropped."""
        reports = (host.converge(dry_run=True) for host in self.cloud.hosts.values())
        return {(row.source, row.destination, row.port) for report in reports for row in report.refused}

    def start(self):
        self.build()
        for host in self.cloud.hosts.values():
            operate(self, host)

    def update(self, group, **fields):
        hosts = self.cloud.hosts.values()
        self.neutron.update_group([host.agent for host in hosts], group, **fields)
        for host in hosts:
            host.settle()

    def send(self, port, count=1):
        """Datagrams from outside to `web`, each of a new connection."""
        for _ in range(count):
            Flow(self, self.outside, self.web, self.floating, port, next(self.spare_ports)).send()

    def trace_in(self, port):
        return ask(self.compute, "trace", "router", FAR[4], self.floating, "--udp", port)

    def policies(self):
        """Those of the namespace that has `web`'s floating IP."""
        components = ask(self.compute, "show", "router")["components"]
        return next(each["policies"] for each in components if each["namespace"] == self.router.qrouter)

    def hits(self):
        """Of the first ingress policy's rules, and last of its default."""
        ingress = self.policies()[0]
        return [each["packets"] for each in (*ingress["rules"], ingress)]


class EachKind:
    def test_the_commands_name_the_rule_that_decides_with_its_hits(self):
        name = 'no" accept; {what} \x1b[2J\n'
        ingress = [
            rule("allow", "udp", 53, enabled=False),
            rule("deny", "udp", 53, name=name),
            rule("deny", "udp", 53, name="shadowed"),
            rule("reject", "udp", 54),
            rule("allow", "udp", "50:60", name="dns"),
        ]
        group = self.neutron.firewall_group([self.red_port], ingress)
        self.start()
        Flow(self, self.outside, self.web, self.floating, 55).open().open()
        for port, count in ((53, 2), (54, 3), (61, 4)):
            self.send(port, count)
        wait_equal([2, 0, 3, 1, 4], self.hits, "the hits", PATIENT)

        wall = f'firewall group "wall" ({group["id"]})'
        policy = f"{wall}, ingress policy {group['ingress_firewall_policy_id']}"
        denied = f'{policy}: rule 2 "{name}" ({ingress[1]["id"]}) denies it; hits: 2'
        for port, text in (
            (53, denied),
            (54, f"{policy}: rule 4 ({ingress[3]['id']}) rejects it; hits: 3"),
            (61, f"{policy}: no rule matches, so the default denies it; hits: 4"),
        ):
            trace = self.trace_in(port)
            self.assertEqual(
                (text, text, "firewall"), (trace["reason"], trace["steps"][-1]["text"], trace["dropped_by"])
            )
        allowed = self.trace_in(55)
        self.assertEqual(
            ("leaves", [f'{policy}: rule 5 "dns" ({ingress[4]["id"]}) allows it; hits: 1']),
            (allowed["verdict"], [step["text"] for step in allowed["steps"] if step["kind"] == "filter"]),
        )
        fields = {"namespace": self.router.qrouter, "group_id": group["id"], "group_name": "wall"}
        fields |= {"direction": "ingress", "policy_id": group["ingress_firewall_policy_id"], "cause": "rule"}
        fields |= {"rule_id": ingress[4]["id"], "rule_name": "dns", "position": 5, "action": "allow"}
        self.assertEqual([fields | {"packets": 1}], allowed["decisions"])
        out = ask(self.compute, "trace", "router", self.web.ipv4, FAR[4])
        self.assertIn(f"{wall}, no egress policy: no rule matches, so the default denies it", out["reason"])

        checked = ask(self.compute, "check", self.floating, "--udp", 53)
        self.assertIn(json.dumps(denied)[1:-1], json.dumps(checked))
        shown = run(self.compute, "show", "router")[1]
        self.assertRegex(shown, rf"\n5 +allow +IPv4 udp to port 50-60 +1 +{ingress[4]['id']} +dns\n")
        traced = run(self.compute, "trace", "router", FAR[4], self.floating, "--udp", 53)[1]
        self.assertNotIn("\x1b", shown + traced)
        self.assertNotIn(
            "shadowed", self.compute.namespace(self.router.qrouter).run("nft", "list", "ruleset")
        )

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

    def test_between_two_networks_both_groups_must_allow(self):
        """On a DVR router the two ends are on different hosts."""
        if self.distributed:
            self.other.move(self.cloud.host("cmp2", "dvr"))
            self.use()
        dmz, database = self.plain, self.other
        self.neutron.firewall_group([self.red_port], [], [*both_families("deny", "udp", 53), *OPEN])
        served = [*both_families("allow", "tcp", 5432), *both_families("allow", "udp", "53:54")]
        self.neutron.firewall_group([self.blue_port], served)
        self.build()
        for source in (dmz, self.web):
            for family in (4, 6):
                own, address = source.port.address(family), database.port.address(family)
                self.assertEqual(own, seen_as(source, database, address, 5432))
                self.assertEqual(own, probes.udp_source(source, database, address, 54, timeout=PATIENT))
                self.assertIsNone(probes.tcp_source(source, database, address, 22, timeout=BRIEF))
                self.assertFalse(arrives(source, database, address, 53))
                self.assertFalse(arrives(database, source, own, 54))

    def test_a_plan_lists_the_connections_that_a_group_will_refuse(self):
        self.use(extensions="")
        self.build()
        ways = ((self.plain, self.outside, FAR[6]), (self.outside, self.web, self.floating))
        for way, port in itertools.product(ways, (5000, 5001)):
            Flow(self, *way, port).open()
        narrow = both_families("allow", "udp", 5000)
        self.neutron.firewall_group([self.red_port], narrow, narrow)
        self.use()
        refused = {(self.plain.ipv6, FAR[6], 5001), (self.outside.ipv4, self.web.ipv4, 5001)}
        if self.distributed:
            # IPv6 has left by `fip-` and come back by `snat-`, so no host knows who opened it.
            self.assertLessEqual({(self.outside.ipv4, self.web.ipv4, 5001)}, self.refused_by_plan())
            self.assertNotIn(5000, [port for _, _, port in self.refused_by_plan()])
        else:
            self.assertEqual(refused, self.refused_by_plan())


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

    def test_hits_are_no_drift_and_last_until_their_policy_changes(self):
        denial = rule("deny", "udp", 53)
        group = self.neutron.firewall_group([self.red_port], [denial])
        self.start()
        self.send(53, 2)
        self.send(54)
        wait_equal([2, 1], self.hits, "the hits", PATIENT)
        self.net.restart()
        self.assertEqual([], self.net.apply())
        self.start()
        renamed = [rule(enabled=False), denial | {"name": "new"}]
        self.update(
            group,
            ingress_rule_list=renamed,
            egress_rule_list=OPEN,
            ports=[self.blue_port.id, self.red_port.id],
        )
        self.assertEqual([2, 1], self.hits())
        self.assertIn('rule 2 "new"', self.trace_in(53)["reason"])
        self.update(group, ingress_rule_list=[denial, rule()])
        self.assertEqual([0, 0, 0], self.hits())

    def test_a_closed_port_is_told_from_a_rule(self):
        def assert_closed(cause, text):
            self.send(53, 2)
            wait_equal([2], lambda: [d["packets"] for d in self.trace_in(53)["decisions"]], "hits", PATIENT)
            trace = self.trace_in(53)
            self.assertEqual(("closed_port", cause), (trace["dropped_by"], trace["decisions"][0]["cause"]))
            self.assertRegex(trace["reason"], f"^{text}, so {self.red_port.device('qr')} is closed; hits: 2$")
            # It is the cause whatever the packet's port is.
            self.assertEqual(1, run(self.net, "check", self.floating)[0])

        group = self.neutron.firewall_group([self.red_port], OPEN, OPEN, admin_state_up=False)
        wall = rf'firewall group "wall" \({group["id"]}\)'
        self.start()
        assert_closed("disabled", f"{wall} is disabled")
        self.assertEqual([None, None, 2], self.hits())
        self.update(group, admin_state_up=True)
        self.update(group, ingress_rule_list=[rule("log")])
        assert_closed("not_enforced", rf"{wall} cannot be enforced \(ingress rules.*\)")
        self.net.restart()
        saved_routers.discard(self.net.state_path)
        self.edge.run("nft", "delete table inet l3agent-feature-firewall")
        self.neutron.before_call = firewall_is_down
        operate(self, self.net, wait=False)
        wait_for(lambda: "close_unusable" in self.edge.run("nft", "list", "ruleset"), "the table", PATIENT)
        assert_closed("unknown", "its firewall group is unknown")

    def test_under_the_stock_verdicts_a_default_denies_only_if_nothing_allows(self):
        self.use("stock")
        self.neutron.firewall_group([self.red_port], egress=[rule("allow", "udp", 53)])
        self.neutron.firewall_group([self.blue_port])
        self.start()
        for port, expected in ((53, ("leaves", [None, "allow"])), (54, ("dropped", [None, "deny"]))):
            trace = ask(self.net, "trace", "router", self.plain.ipv4, self.other.ipv4, "--udp", port)
            self.assertEqual(expected, (trace["verdict"], [each["action"] for each in trace["decisions"]]))

    def test_show_cuts_a_long_policy_down_to_its_busiest_rules(self):
        self.neutron.firewall_group([self.red_port], [rule("deny", "udp", n + 1) for n in range(300)])
        self.start()
        self.send(250)
        wait_equal([0] * 249 + [1] + [0] * 51, self.hits, "the hits", PATIENT)
        shown = run(self.net, "show", "router")[1]
        self.assertEqual([*range(1, 20), 250], list(map(int, re.findall(r"\n(\d+) +deny", shown))))
        self.assertIn("and 280 rules", shown)

    def test_rules_and_saved_routers_from_before_the_hit_counts_are_taken_over(self):
        denial = rule("deny", "udp", 53, name="no-dns")
        self.neutron.firewall_group([self.red_port], [denial, *OPEN])
        self.start()
        flow = Flow(self, self.outside, self.web, self.floating, 5000).open()
        self.net.restart()
        name, old = "table inet l3agent-feature-firewall", self.cloud.directory / "old.nft"
        old.write_text(
            f"delete {name}\n"
            + re.sub(r'counter packets \d+ bytes \d+|comment ".*"', "", self.edge.run("nft", f"list {name}"))
        )
        self.edge.run("nft", "-f", old)
        path = self.net.state_path / saved_routers.DIRECTORY / f"{self.router.qrouter}.json"
        saved = json.loads(path.read_text())
        (group,) = saved["info"]["features"]["firewall"]["groups"]
        del group["ingress_policy_id"], group["egress_policy_id"]
        for each in group["ingress"]:
            del each["id"], each["name"], each["position"]
        path.write_text(json.dumps(saved | {"format": 1}))

        self.neutron.before_call = server_down
        operate(self, self.net, wait=False)
        wait_for(lambda: "counter" in self.edge.run("nft", f"list {name}"), "the saved router", PATIENT)
        self.assertIn("ingress policy: a rule denies it", self.trace_in(53)["reason"])
        self.neutron.before_call = self.neutron.after_call
        wait_for(lambda: '"no-dns"' in self.trace_in(53)["reason"], "the server's answer", PATIENT)
        self.assertTrue(flow.answer())
        self.assertFalse(arrives(self.outside, self.web, self.floating, 53))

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
                self.use(extensions="")
                self.build()
                self.edge.run("conntrack", "--flush")
                Flow(self, self.plain, self.other, self.other.ipv4).open()
                self.use(verdicts)
                self.assertEqual(passes, not self.refused_by_plan(), (one_group, egress, ingress, verdicts))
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
        self.net.service.loop.post(lambda: self.net.agent.sync.contact_made("reconnected"))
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

    def test_a_server_that_cannot_describe_a_group_with_one_policy_by_its_port(self):
        """As neutron-fwaas 20 to 24."""

        def fail_for_red(name, arguments):
            if arguments.get("port_id") == self.red_port.id:
                raise ServerError(f"{name}: the server raised FirewallPolicyNotFound")

        self.neutron.before_call = fail_for_red
        group = self.neutron.firewall_group([self.red_port], egress=[rule("allow", "tcp")])
        self.start()
        wait_equal("ACTIVE", lambda: group["status"], "the status", PATIENT)
        self.assertTrue(ask(self.net, "status")["ready"])
        for guest in (self.plain, self.other):
            self.assertIsNotNone(seen_as(guest, self.outside, FAR[4]))
        self.assertFalse(arrives(self.plain, self.outside, FAR[4]))
        self.assertEqual([], self.plan_from_snapshot()["changes"])

    def test_a_restart_during_an_outage_opens_nothing_and_keeps_the_log(self):
        def restart_without_the_server():
            self.net.restart()
            self.neutron.before_call = server_down
            self.net.start_agent(wait=False)
            wait_for(lambda: self.net.agent.tracker.routers[bystander.qrouter].applied, "the saved routers")
            self.net.service.loop.when(lambda: not self.net.agent.passes.batches.in_flight).result(PATIENT)

        log = {"network_log": {"local_output_log_base": self.cloud.directory / "firewall.log"}}
        self.use(extensions="fwaas_v2,fwaas_v2_log", **log)
        bystander = self.cloud.router(self.router.gateway.network, hosts=[self.net])
        group = self.neutron.firewall_group([self.red_port], egress=OPEN)
        self.neutron.add_object("Log", resource_type="firewall_group", resource_id=group["id"])
        self.start()
        restart_without_the_server()
        self.assertIn("log prefix", self.edge.run("nft", "list", "ruleset"))

        self.neutron.before_call = self.neutron.after_call
        self.start()
        saved = self.net.state_path / saved_routers.DIRECTORY
        self.net.run("mount", "--bind", "-o", "ro", saved, saved)
        self.update(group, egress_rule_list=[])
        self.net.run("umount", saved)
        restart_without_the_server()
        self.assertFalse(arrives(self.plain, self.outside, FAR[4]))
        self.assertIsNotNone(seen_as(self.other, self.outside, FAR[4]))

        self.neutron.before_call = self.neutron.after_call
        self.start()
        self.assertEqual("l3agent:2:legacy", self.edge.show("link show lo")[0]["ifalias"])

    def test_a_hand_back_first_says_which_connections_it_will_reset(self):
        self.build()
        Flow(self, self.plain, self.outside, FAR[4]).open()
        Flow(self, self.web, self.outside, FAR[4]).open()
        self.assertEqual([], self.net.call(self.net.engine.hand_back_consequences))
        self.neutron.firewall_group([self.red_port], OPEN, OPEN)
        self.start()
        before = host_state(self.net)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            status = self.net.call(handback.main, ["--config-file", str(self.net.config_file), "--dry-run"])
        self.assertEqual((0, before), (status, host_state(self.net)))
        self.assertRegex(said.getvalue(), rf"{self.router.qrouter}: .* reset those through SNAT \(1 now\)")

    def test_tables_that_have_been_compared_leave_no_rules_in_memory(self):
        def kept_after_a_restart(count):
            self.neutron.firewall_groups.clear()
            self.neutron.firewall_group([self.red_port], [rule("allow", "tcp", n + 1) for n in range(count)])
            self.build()
            self.net.restart()
            self.assertEqual([], self.net.apply())
            return len(pickle.dumps(self.net.engine.host.netfilter._translator._listings))

        self.assertLess(kept_after_a_restart(1000), 1.1 * kept_after_a_restart(10))

    def plan_from_snapshot(self):
        self.net.stop()
        directory = self.cloud.directory / "snapshot"
        files, _ = self.net.snapshot(self.neutron)
        snapshot.write(directory, files)
        return self.net.call(ask, self.net, "plan", directory)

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
        plan = self.plan_from_snapshot()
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
        wait_equal(1, lambda: self.net.feature("firewall_log").log.lost, "the loss to be counted", PATIENT)


class HaTest(EachKind, FirewallTestCase):
    ha = True


class DistributedTest(EachKind, FirewallTestCase):
    distributed = True

    def test_east_west_goes_through_snat_only_where_a_group_is(self):
        green = self.cloud.network("10.1.3.0/24")
        self.router.add_interface(green)
        third = self.cloud.vm(green, self.compute)
        self.neutron.firewall_group([self.red_port], OPEN, OPEN)
        self.start()
        # As during a takeover, when the stock agent's rules still mark each packet.
        marking = (
            "chain c { type filter hook prerouting priority -150; meta mark set meta mark | 0x4000000; }"
        )
        self.compute.namespace(self.router.qrouter).run("nft", f"table ip stock {{ {marking}; }}")
        self.assertEqual(third.ipv4, seen_as(third, self.plain, self.plain.ipv4))
        self.assertIn(f"src={third.ipv4}", "".join(tracked(self.edge)))
        self.compute.namespace(self.router.qrouter).run("nft", "delete table ip stock")
        trace = ask(self.compute, "trace", "router", third.ipv4, self.plain.ipv4)
        self.assertEqual(
            ("leaves", self.router.active_snat_ports[2].ipv4), (trace["verdict"], trace["next_hop"])
        )
        for network in self.router.networks:
            self.cloud.fabric.ip(f"link set {self.cloud.trunk(self.net, network)} down")
        self.assertEqual(third.ipv4, seen_as(third, self.other, self.other.ipv4))
        self.assertFalse(arrives(third, self.plain, self.plain.ipv4))

    def test_a_group_that_cannot_be_enforced_is_in_error(self):
        def reasons():
            rows = ask(self.compute, "status")["components"]
            return " ".join(item["reason"] for row in rows for item in row["left_out"])

        group = self.neutron.firewall_group(self.router.interfaces, OPEN, [rule("allow", "udp", 53)])
        self.use("stock")
        self.compute.configure({"l3agent": {"metrics_port": 9102}})
        self.start()
        wait_equal("ERROR", lambda: group["status"], "the status", PATIENT)
        self.assertIn("DVR routers are not filtered", reasons())
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = self.compute.call(opener.open, "http://127.0.0.1:9102/metrics").read().decode()
        self.assertIn('l3agent_services{kind="firewall group",status="ERROR"} 1.0', metrics)
        for guest in (self.plain, self.web):
            self.assertIsNotNone(seen_as(guest, self.outside, FAR[4]))

        self.use("full")
        self.start()
        wait_equal("ACTIVE", lambda: group["status"], "the status", PATIENT)
        self.router.set_gateway(None)
        self.cloud.notify(self.router)
        wait_equal("ERROR", lambda: group["status"], "the status", PATIENT)
        self.assertIn("give it a gateway", reasons())
        self.assertEqual(
            self.plain.ipv4, probes.udp_source(self.plain, self.other, self.other.ipv4, 53, timeout=PATIENT)
        )
        self.assertFalse(arrives(self.plain, self.other, self.other.ipv4, 54))


class DistributedHaTest(EachKind, FirewallTestCase):
    distributed = ha = True
