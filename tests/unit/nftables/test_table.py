"""The wanted state as an input check, and the pure steps between it and the kernel."""

import random

import msgspec
import testtools
from msgspec.structs import replace

from l3agent.dataplane.nftables import difference, driver, rules, table
from l3agent.dataplane.stock import iptables
from l3agent.features import conntrack_helper
from l3agent.model.values import decode_text, encode_text
from l3agent.state.feature_table import FeatureTable
from l3agent.state.nat import Forwarding, NatAndScopes, addition_by_xor
from tests.unit.nftables.samples import FULL, PLAIN, QR, SERVER, SHARED, floating, tables, with_features


def decoded(raw, kind=NatAndScopes):
    return msgspec.convert(raw, kind, dec_hook=decode_text)


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, (*path, key))
    else:
        yield path, value


def changed(path, value, whole=FULL):
    raw = place = msgspec.json.decode(msgspec.json.encode(whole, enc_hook=encode_text))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return raw


class InputCheckTest(testtools.TestCase):
    def test_nat_survives_the_privilege_boundary(self):
        self.assertEqual(FULL, decoded(changed(("tracked",), True)))

    def test_no_field_takes_nft_syntax(self):
        fields = list(leaves(changed(("tracked",), True)))
        self.assertGreater(len(fields), 60)
        for path, value in fields:
            for text in (f"{value}; flush ruleset", f'{value}"', f"{value}\n", f"{value} }}"):
                self.assertRaises(msgspec.ValidationError, decoded, changed(path, text))

    def test_nothing_in_a_features_table_can_end_its_rule_or_its_set(self):
        for whole in with_features(FULL).features:
            raw = changed(("provisional",), False, whole)
            self.assertEqual(whole, decoded(raw, FeatureTable))
            for path, value in leaves(raw):
                for text in (
                    f"{value}; flush ruleset",
                    f'{value}"',
                    f"{value}\n",
                    f"{value} }}",
                    f"{value} #",
                ):
                    if path[-1] not in ("label", "impossible"):
                        self.assertRaises(
                            msgspec.ValidationError, decoded, changed(path, text, whole), FeatureTable
                        )

    def test_values_that_make_no_sense_are_refused(self):
        for path, value, words in (
            (("floating", 0, "fixed"), "2001:db8::1", "not an IPv4 address"),
            (("forwardings", 1, "first"), 103, "not a range of ports"),
            (("forwardings", 1, "target_port"), 65534, "not a range of ports"),
            (("scopes", 1, "number"), 0, "listed twice"),
            (("scopes", 0, "devices", 0), "eth0", "devices"),
            (("fip_link",), True, "not both"),
        ):
            error = self.assertRaises(msgspec.ValidationError, decoded, changed(path, value))
            self.assertIn(words, str(error))


class TableTest(testtools.TestCase):
    def test_routers_of_one_shape_share_a_skeleton(self):
        other = replace(
            PLAIN,
            gateway=replace(PLAIN.gateway, address=SHARED),
            floating=(),
            scopes=(replace(PLAIN.scopes[0], devices=(QR,)),),
        )
        self.assertEqual(rules.render(PLAIN).skeleton(), rules.render(other).skeleton())

    def test_the_first_of_two_floating_ips_of_one_address_is_its_source(self):
        main = rules.render(replace(PLAIN, floating=(floating(1, 7), floating(2, 7))))
        self.assertEqual({"10.1.0.8": "198.18.0.2"}, main.elements["floating_sources"])
        self.assertEqual(2, len(main.elements["floating_targets"]))

    def test_exactly_one_rule_adds_the_offset_to_each_port(self):
        chance = random.Random(0)
        for offset in (
            1,
            -1,
            10000,
            21845,
            -21845,
            65534,
            *(chance.randrange(-65534, 65535) for _ in range(20)),
        ):
            ways, ports = addition_by_xor(offset), range(max(1, 1 - offset), min(65536, 65536 - offset))
            self.assertLessEqual(len(ways), 1597)
            for port in (ports[0], ports[-1], *chance.choices(ports, k=30)):
                self.assertEqual(
                    [port + offset], [port ^ mask for mask, value in ways if port & mask == value]
                )

    def test_only_a_shifted_range_takes_an_element_per_port(self):
        def elements(target_port, one_to_one):
            rule = Forwarding(SHARED, "tcp", 1000, 1999, SERVER, target_port, one_to_one)
            main = rules.render(replace(PLAIN, forwardings=(rule,)))
            return sum(len(main.elements.get(name, ())) for name in rules.FORWARDING_MAPS)

        self.assertEqual([1, 1, 1000], [elements(1000, True), elements(80, False), elements(2000, True)])

    def test_what_is_unknown_is_read_back_from_the_table(self):
        present = {table.NAME: rules.render(FULL)}
        self.assertEqual(present, driver.goal_for(tables(replace(FULL, forwardings=None)), present).tables)

    def test_a_long_list_of_changes_is_cut_short_in_the_plan_but_not_in_the_transaction(self):
        many = replace(PLAIN, floating=tuple(floating(number) for number in range(1, 501)))
        step = difference.between(rules.render(PLAIN), rules.render(many))
        self.assertEqual(3 * 51, len(step.notes))
        self.assertIn(("change", "nft element", "floating_targets: 448 more", "floating_targets"), step.notes)
        self.assertEqual(2 * 498, "".join(step.commands).count(" : "))


class RefusalTest(testtools.TestCase):
    def test_trials_find_the_one_at_fault_and_are_bounded(self):
        helpers = [conntrack_helper.table_part("ftp", "tcp", port) for port in range(1, 1001)]
        wanted = driver.goal_for(tables(PLAIN, conntrack_helper=helpers), {})
        found = driver.refused_on_trial(
            wanted, lambda trial: "no" if "617" in trial.elements["helper_tcp_ftp"] else None
        )
        self.assertEqual({helpers[616]: "no"}, found)

        trials = []
        found = driver.refused_on_trial(wanted, lambda trial: trials.append(trial) or "no")
        self.assertEqual(set(helpers), set(found))
        self.assertLess(len(trials), 100)


SAVED = """\
*mangle
:PREROUTING ACCEPT [0:0]
:neutron-l3-agent-scope - [0:0]
-A PREROUTING -j neutron-l3-agent-scope
COMMIT
*filter
:FORWARD ACCEPT [0:0]
:neutron-filter-top - [0:0]
:neutron-l3-agent-local - [0:0]
-A FORWARD -j neutron-filter-top
-A FORWARD -m comment --comment "-j neutron-l3-agent-local" -j ACCEPT
-A neutron-filter-top -j neutron-l3-agent-local
"""


class RemovalTest(testtools.TestCase):
    def test_the_filter_goes_before_the_marks_that_it_needs(self):
        lines = iptables.removal(iptables.parse(SAVED)).splitlines()
        self.assertEqual(["*filter", "*mangle"], [line for line in lines if line.startswith("*")])
        self.assertIn("-X neutron-filter-top", lines)
        self.assertEqual([], [line for line in lines if "comment" in line])

    def test_a_shared_chain_stays_while_another_agent_uses_it(self):
        script = iptables.removal(iptables.parse(SAVED + "-A neutron-filter-top -j neutron-meter-local\n"))
        self.assertEqual(
            ["-D neutron-filter-top -j neutron-l3-agent-local"],
            [line for line in script.splitlines() if "filter-top" in line],
        )
