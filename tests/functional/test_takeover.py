"""Our rules beside the stock agent's: they treat packets alike, and either can replace the other."""

import contextlib
import json
import re

from l3agent.cli.plan import as_review
from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.stock import nat_handback
from l3agent.errors import ServerError
from lab import probes
from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal
from tests.functional.support import stock
from tests.functional.support.cloud import FAR, CloudTestCase, Guest
from tests.functional.support.flows import Flow, matrix
from tests.functional.support.operations import ask, operate
from tests.functional.support.sites import BRIEF, OPTIONS, PATIENT, arrives, seen_as, tracked
from tests.tiers import alone

# As the metering agent loads them.
METERING = """\
*filter
:neutron-meter-FORWARD - [0:0]
:neutron-meter-local - [0:0]
:neutron-meter-r-1 - [0:0]
:neutron-meter-l-1 - [0:0]
-I FORWARD 2 -j neutron-meter-FORWARD
-A neutron-filter-top -j neutron-meter-local
-A neutron-meter-FORWARD -j neutron-meter-r-1
-A neutron-meter-r-1 -o qg-+ -j neutron-meter-l-1
-A neutron-meter-l-1
COMMIT
"""


class StockTestCase(CloudTestCase):
    def build(self, variant, **options):
        cloud = self.cloud
        self.host = cloud.host(stock.HOST, **OPTIONS | {"l3agent": OPTIONS["l3agent"] | options})
        self.scenario = scenario = stock.Scenario(self.neutron, variant)
        self.router = scenario.router
        self.guests = {name: Guest(cloud, port).boot() for name, port in scenario.ports.items()}
        self.outside = self.guests["outside"] = cloud.outside(scenario.external)
        subnets = [subnet for network in scenario.networks.values() for subnet in network.subnets]
        self.outside.ip(
            *(f"route add {s.cidr} via {self.router.gateway.address(s.version)}" for s in subnets)
        )
        self.host.apply()
        self.namespaces = [self.host.namespace(name) for name in scenario.namespaces]
        self.edge = self.host.namespace(self.router.edge)
        wait_equal([], self.ports_not_forwarding, "the bridges")

    def ports_not_forwarding(self):
        """A bridge hears of a port's carrier up to a second late, or more on a busy machine."""
        places = (self.cloud.fabric, self.host.netns)
        lines = (line for place in places for line in place.run("bridge", "link").splitlines())
        return [line for line in lines if "state forwarding" not in line]

    def become_stock(self, backend):
        for namespace in self.namespaces:
            namespace.run("nft", "flush ruleset inet")
            namespace.ip('link set lo alias ""')
        stock.load(self.host, self.scenario.commits(), backend)

    def saved(self, backend):
        programs = (f"iptables-{backend}-save", f"ip6tables-{backend}-save")
        return "".join(namespace.run(program) for namespace in self.namespaces for program in programs)


class DifferentialTest(StockTestCase):
    """The same router, first with our rules and then with the stock agent's."""

    def probe(self):
        scenario = self.scenario
        addresses = [address for guest in self.guests.values() for address in (guest.ipv4, guest.ipv6)]
        addresses += [*FAR.values(), *(ip.address for ip in scenario.floating.values())]
        services = [("tcp", 7000), ("udp", 7000), ("icmp", 0)]
        destinations = [(address, *service) for address in addresses for service in services]
        forwarded = [("tcp", 22), ("udp", 22), ("udp", 100), ("udp", 101), ("udp", 102), ("udp", 205)]
        destinations += [
            (ip.address, *service) for ip in scenario.forwarded.values() for service in forwarded
        ]
        return matrix(self.guests, stock.SERVED_PORTS, destinations)

    def settled(self):
        """The first rounds also fill the neighbour caches."""
        results = [self.probe(), self.probe()]
        while results[-1] != results[-2]:
            self.assertLess(len(results), 10, "the probes do not settle")
            results.append(self.probe())
        return results[-1]

    def compare(self, variant):
        """The stock agent lets anyone on the external network route in. test_boundary.py has our default."""
        self.build(variant, trusted_external_sources="203.0.113.1")
        ours = self.settled()
        self.become_stock("legacy")
        for namespace in self.namespaces:
            namespace.run("conntrack", "--flush")

        # On a DVR router such a VM answers through `fip-`, where no connection is known. The stock agent lets
        # that answer leave with its private address.
        floating = [guest.ipv4 for name, guest in self.guests.items() if name.endswith("-floating")]
        meant = {("outside", address) for address in floating if self.router.distributed}

        def differences():
            return {
                probe: (ours[probe], theirs)
                for probe, theirs in self.probe().items()
                if theirs != ours[probe] and probe[:2] not in meant
            }

        wait_equal({}, differences, "the stock rules to do as ours", 60)
        answered = sum(answered for _, answered in ours.values())
        self.assertTrue(
            len(ours) / 4 < answered < len(ours) * 3 / 4, f"{answered} of {len(ours)} are answered"
        )

    def test_legacy(self):
        self.compare("legacy")

    def test_legacy_without_snat(self):
        self.compare("legacy-no-snat")

    def test_legacy_with_an_unscoped_gateway(self):
        self.compare("legacy-unscoped")

    def test_dvr(self):
        self.compare("dvr")

    def test_dvr_with_an_unscoped_gateway(self):
        self.compare("dvr-unscoped")


class TakeoverTest(StockTestCase):
    def hand_back(self, step):
        """Call one of the hand-back's steps in each namespace."""

        def call(name):
            with netns.entered(name) as inside, contextlib.closing(Session(inside)) as session:
                return step(session)

        return [self.host.call(call, name) for name in self.scenario.namespaces]

    def open_flows(self):
        guests, scenario = self.guests, self.scenario
        flows = {name: Flow(self, guests[name], self.outside, FAR[4]) for name in scenario.ports}
        for name, ip in scenario.floating.items():
            flows[f"to {name}"] = Flow(self, self.outside, guests[f"{name}-floating"], ip.address)
        flows["across"] = Flow(self, guests["private-floating"], guests["public"], guests["public"].ipv4)
        flows["ipv6"] = Flow(self, guests["public"], self.outside, FAR[6])
        return {name: flow.open() for name, flow in flows.items()}

    def assert_answers(self, flows, when):
        """The far end sends first: a packet from inside would let the stock rules mend the marks."""
        self.assertEqual([], [name for name, flow in flows.items() if not flow.answer(5)], when)

    def there_and_back(self, variant, backend):
        self.build(variant)
        self.become_stock(backend)
        old = self.open_flows()
        private, floating = self.guests["private"], self.scenario.floating["private"].address
        with (
            Stream(private, self.outside, FAR[4], 0.01) as translated,
            Stream(self.outside, self.guests["private-floating"], floating, 0.01) as inbound,
            Pinger(private, FAR[4]) as outbound_pings,
            Pinger(self.outside, floating) as inbound_pings,
        ):
            self.host.restart()
            self.assertIn(f"stock chains iptables-{backend}", "\n".join(self.host.plan()))
            self.assertIn("neutron-l3-agent-", self.saved(backend))
            self.host.apply()
            self.assertNotIn("neutron-", self.saved(backend))
            self.assertEqual([], self.host.plan())
            self.assert_answers(old, "after the takeover")
            flows = old | {f"new {name}": flow for name, flow in self.open_flows().items()}

            self.hand_back(nat_handback.prepare)
            commits = self.scenario.commits()
            for number, commit in enumerate(commits):
                if number in (0, len(commits) // 2, len(commits) - 1):
                    self.assertIn(
                        False, self.hand_back(nat_handback.stock_is_ready), f"before commit {number}"
                    )
                stock.load(self.host, [commit], backend)
                self.assert_answers(flows, f"after commit {number}")
            self.assertNotIn(False, self.hand_back(nat_handback.stock_is_ready))
            self.hand_back(nat_handback.finish)

            self.assertNotIn("l3agent", "".join(n.run("nft", "list tables") for n in self.namespaces))
            self.assert_answers(flows, "after the hand-back")
            self.assertEqual([], [name for name, flow in flows.items() if not flow.ask(5)])
            translated.check()
            inbound.check()
        self.assertEqual((0, 0), (outbound_pings.lost, inbound_pings.lost))

    @alone
    def test_legacy_router_under_iptables_legacy(self):
        self.there_and_back("legacy", "legacy")

    @alone
    def test_legacy_router_under_iptables_nft(self):
        self.there_and_back("legacy", "nft")

    @alone
    def test_dvr_router_under_iptables_legacy(self):
        self.there_and_back("dvr", "legacy")

    @alone
    def test_dvr_router_under_iptables_nft(self):
        self.there_and_back("dvr", "nft")

    def test_a_stock_agent_that_numbers_the_scopes_anew_finds_no_old_marks(self):
        self.build("legacy")
        commits = self.scenario.commits()
        self.edge.run("nft", "flush ruleset inet")
        stock.load(self.host, [(*c[:2], c[2].replace("0x4020000", "0x4070000")) for c in commits], "legacy")
        flow = Flow(self, self.guests["private"], self.outside, FAR[4]).open()
        self.assertIn(f"mark={0x4070000}", "".join(tracked(self.edge)))
        self.host.apply()
        self.hand_back(nat_handback.prepare)
        stock.load(self.host, commits, "legacy")
        self.assertTrue(flow.answer())

    def metering_survives(self, backend):
        def counted():
            return int(
                self.edge.run(f"iptables-{backend}", "-nvxL", "neutron-meter-l-1").splitlines()[2].split()[0]
            )

        self.build("legacy")
        self.become_stock(backend)
        self.edge.run(f"iptables-{backend}-restore", "--noflush", stdin=METERING)
        flow = Flow(self, self.guests["plain"], self.outside, FAR[4]).open()
        self.assertEqual(1, counted())
        self.host.apply()
        flow.ask()
        self.assertEqual(2, counted())
        saved = self.saved(backend)
        self.assertNotIn("neutron-l3-agent", saved)
        self.assertIn("-A FORWARD -j neutron-filter-top", saved)
        self.assertIn("-A neutron-filter-top -j neutron-meter-local", saved)
        self.assertEqual([], self.host.plan())

    def test_metering_survives_under_iptables_legacy(self):
        self.metering_survives("legacy")

    def test_metering_survives_under_iptables_nft(self):
        self.metering_survives("nft")

    def test_a_plan_names_the_foreign_rules_that_would_go_and_no_other(self):
        def reviewed():
            self.host.restart()
            found = as_review(self.host.converge(dry_run=True))
            return found["verdict"], [row["what"] for row in found["changes"] if row["affects_traffic"]]

        self.build("dvr")
        self.become_stock("nft")
        # It leaves `qrouter-` untranslated, on its way to `snat-`.
        Flow(self, self.guests["plain"], self.outside, FAR[4]).open()
        # The stock agent can write a floating IP's rule twice.
        fixed = self.guests["plain-floating"].ipv4
        self.host.namespace(self.router.qrouter).ip(f"rule add from {fixed} lookup 16 priority 65298")
        self.assertEqual(("routine", []), reviewed())
        rules = [
            "-t nat -A neutron-l3-agent-PREROUTING -d 203.0.113.99/32 -j DNAT --to-destination 10.1.1.9",
            "-t filter -A neutron-l3-agent-FORWARD -s 10.1.1.9/32 -j DROP",
            "-t filter -A neutron-l3-agent-INPUT -p tcp -m tcp --dport 22 -j DROP",
        ]
        for rule in (*rules, "-A FORWARD -s 10.1.1.8/32 -j DROP"):
            self.edge.run("iptables-nft", *rule.split())
        verdict, risky = reviewed()
        self.assertEqual(
            ("affects traffic", {f"iptables-nft {rule}" for rule in rules}), (verdict, set(risky))
        )
        self.host.apply()
        self.assertEqual(3, self.log.output.count("A rule went with the stock chains"))
        operate(self, self.host)
        trace = ask(self.host, "trace", self.router.id, self.guests["private"].ipv4, FAR[4])
        self.assertEqual(("leaves", []), (trace["verdict"], trace["caveats"]))

    def test_a_plan_takes_the_removal_of_what_no_packet_can_use_for_routine(self):
        cloud, host = self.cloud, self.cloud.host("net1")
        external = cloud.network("203.0.113.0/24")
        networks = cloud.network("10.1.1.0/24"), cloud.network("10.1.2.0/24", "2001:db8:2::/64")
        routers = [cloud.router(external, network, hosts=[host], distributed=True) for network in networks]
        host.apply()

        def verdict(router, *commands):
            host.namespace(router.qrouter).ip(*commands)
            host.restart()
            found = as_review(host.converge(dry_run=True))["verdict"]
            host.apply()
            return found

        # The stock agent adds this route to every DVR router that has a gateway.
        ipv4_only, dual_stack = routers
        route = "route add ::/0 via fe80::1 dev rfp-{:.10} proto static".format
        self.assertEqual("routine", verdict(ipv4_only, route(ipv4_only.id)))
        self.assertEqual("affects traffic", verdict(dual_stack, route(dual_stack.id)))
        for router, wanted in ((ipv4_only, "routine"), (dual_stack, "affects traffic")):
            host.namespace(router.edge).ip(f"address add fe80::9/64 dev {router.gateway.device('qg')} nodad")
            self.assertEqual(wanted, verdict(router))
        rule = "rule add from 10.1.1.9 lookup {} priority 40000".format
        self.assertEqual("routine", verdict(ipv4_only, rule(40000)))
        self.assertEqual("affects traffic", verdict(ipv4_only, rule(16)))

    def test_stock_chains_that_come_back_without_a_hand_back_go_again(self):
        self.build("legacy")
        for backend in ("legacy", "nft"):
            self.assertEqual([], self.host.apply())
            stock.load(self.host, self.scenario.commits(), backend)
            self.host.apply()
            self.assertNotIn("neutron-", self.saved(backend))

    def test_a_stock_agent_that_is_started_without_a_hand_back_has_its_way(self):
        self.build("legacy")
        guests, ip = self.guests, self.scenario.floating["plain"]
        old, new = guests["plain-floating"], guests["plain"]
        forwarded = (self.outside, guests["public"], self.scenario.forwarded["public"].address, 100, 7000)
        self.assertTrue(probes.udp_source(*forwarded, timeout=PATIENT))
        # Meanwhile the floating IP has gone to another VM, and the forwardings have been deleted.
        commits = [
            (name, program, re.sub(r".*-pf-.*\n", "", lines.replace(old.ipv4, new.ipv4)))
            for name, program, lines in self.scenario.commits()
        ]
        stock.load(self.host, commits, "legacy")
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, new, ip.address))
        self.assertEqual(ip.address, seen_as(new, self.outside, FAR[4]))
        self.assertEqual(self.router.gateway.ipv4, seen_as(old, self.outside, FAR[4]))
        self.assertFalse(arrives(*forwarded))
        self.host.apply()
        self.assertEqual(self.outside.ipv4, seen_as(self.outside, old, ip.address))

    def test_a_floating_ip_that_changed_while_no_agent_ran(self):
        self.build("legacy")
        self.become_stock("nft")
        moved, kept = self.scenario.floating["plain"], self.scenario.floating["public"]
        old = Flow(self, self.outside, self.guests["plain-floating"], moved.address).open()
        other = Flow(self, self.outside, self.guests["public-floating"], kept.address).open()
        moved.port = self.guests["plain"].port
        self.host.apply()
        self.assertIsNone(old.ask(BRIEF))
        self.assertTrue(other.answer())
        self.assertEqual(moved.address, seen_as(self.guests["plain"], self.outside, FAR[4]))

    def test_stock_chains_stay_while_their_forwardings_are_unknown(self):
        def refuse(name, arguments):
            if arguments.get("resource_type") == "PortForwarding":
                raise ServerError("bulk_pull failed")

        self.build("legacy")
        self.become_stock("legacy")
        self.host.restart()
        self.neutron.before_call = refuse
        errors = [error for outcome in self.host.converge().outcomes for error in outcome.errors]
        self.assertIn("until the router's port forwardings are known", "".join(errors))
        forwarded = (self.outside, self.guests["public"], self.scenario.forwarded["public"].address, 22, 7000)
        self.assertEqual(self.outside.ipv4, seen_as(*forwarded))
        self.neutron.before_call = self.neutron.after_call
        self.host.apply()
        self.assertNotIn("neutron-", self.saved("legacy"))
        self.assertEqual(self.outside.ipv4, seen_as(*forwarded))

    def test_stock_policers_go_and_other_filters_stay(self):
        def filters(parent):
            listed = self.edge.run("tc", "-json", "filter", "show", "dev", device, "parent", parent)
            return {item["pref"] for item in json.loads(listed)}

        self.build("legacy")
        self.become_stock("legacy")
        device, address = self.router.gateway.device("qg"), self.scenario.floating["plain"].address
        # Without the `police` action, which not every kernel has.
        commands = f"""\
            qdisc add dev {device} ingress
            qdisc add dev {device} root handle 1: htb
            filter add dev {device} parent ffff: protocol ip prio 1 u32 match ip dst {address} flowid :1
            filter add dev {device} parent ffff: protocol ip prio 7 u32 match ip dst 192.0.2.1 flowid :1
            filter add dev {device} parent 1: protocol ip prio 1 u32 match ip src {address} flowid :1
        """
        self.edge.run("tc", "-batch", "-", stdin=commands)
        self.assertEqual(({1, 7}, {1}), (filters("ffff:"), filters("1:")))
        self.host.apply()
        self.assertEqual({7}, filters("ffff:"))
        self.assertNotIn("htb", self.edge.run("tc", "qdisc", "show", "dev", device))
        self.assertEqual([], self.host.plan())
