"""What `check` concludes from its findings, and what it reads into security groups."""

import random
from types import SimpleNamespace

import testtools

from l3agent.admin.check.report import Question, judge
from l3agent.cli.check import security_groups
from l3agent.model.values import IP
from l3agent.state.diagnostics import Finding

OF_PACKETS, INDIRECT = ("vm", "gateway", "tunnel", "path", "rules"), ("state", "binding", "vlan", "drift")


class JudgeTest(testtools.TestCase):
    def test_an_address_works_only_on_evidence_and_fails_only_by_a_loss(self):
        dice = random.Random(1)
        for _ in range(2000):
            levels = dice.choices(("ok", "warning", "unproven", "error"), (8, 1, 1, 1), k=dice.randrange(6))
            findings = [
                Finding(dice.choice(OF_PACKETS + INDIRECT), level, str(n), hosts=(dice.choice("ab"),))
                for n, level in enumerate(levels)
            ]
            has_passed = any(f.level == "ok" and f.check in OF_PACKETS[:3] for f in findings)
            is_lost = any(f.level == "error" and f.check in OF_PACKETS for f in findings)
            is_clean = has_passed and not {"unproven", "error"} & set(levels)
            found = judge(findings, None, None, None, False)
            expected = "does not work" if is_lost else "works" if is_clean else "unproven"
            self.assertEqual((expected, is_clean), (found.verdict, found.cause is None), findings)

    def test_a_fault_elsewhere_is_not_the_cause(self):
        loss = Finding("gateway", "error", "silent", device="qg-1", hosts=("a",))
        for device, host, is_cause in (("qg-1", "a", True), ("qr-2", "a", False), ("qg-1", "b", False)):
            suspect = Finding("vlan", "error", "dead", device=device, hosts=(host,))
            self.assertEqual(
                suspect if is_cause else loss, judge([suspect, loss], None, None, None, False).cause
            )


class SecurityGroupsTest(testtools.TestCase):
    def levels(self, rule, far, silent):
        fields = ("protocol", "port_range_min", "port_range_max", "remote_ip_prefix", "remote_group_id")
        rule = SimpleNamespace(
            **dict.fromkeys((*fields, "remote_address_group_id")) | {"ether_type": "IPv4"} | rule
        )
        network = SimpleNamespace(security_group_rules=lambda **_: [rule])
        port = SimpleNamespace(
            id="p", is_port_security_enabled=True, security_group_ids=["g"], binding_host_id="a"
        )
        asked = Question("", IP("203.0.113.5"), protocol="tcp", port=443)
        return [
            f.level
            for f in security_groups.examine(network, asked, silent, port, "ingress", far and IP(far), None)
        ]

    def test_only_an_ignored_syn_that_no_rule_admits_is_an_error(self):
        office = {"remote_ip_prefix": "198.51.100.0/24"}
        for rule, far, silent, expected in (
            ({"protocol": "6", "port_range_min": 443, "port_range_max": 443}, None, "a", []),
            ({"remote_ip_prefix": "0.0.0.0/0"}, None, "a", []),
            ({"protocol": "tcp", "port_range_min": 1, "port_range_max": 442}, None, "a", ["error"]),
            ({"protocol": "udp"}, None, "a", ["error"]),
            ({"ether_type": "IPv6"}, None, "a", ["error"]),
            ({"remote_group_id": "g"}, None, "a", ["error"]),
            ({"protocol": "udp"}, None, "", []),
            (office, "198.51.100.7", "a", []),
            (office, None, "a", ["unproven"]),
            (office, "192.0.2.7", "", ["unproven"]),
            (office, "192.0.2.7", "a", ["error"]),
        ):
            self.assertEqual(expected, self.levels(rule, far, silent), (rule, far, silent))
