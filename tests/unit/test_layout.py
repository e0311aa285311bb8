"""A feature's words stay in its own package."""

import re
from pathlib import Path

import testtools

import l3agent

PACKAGE = Path(l3agent.__file__).parent
# They speak to, or replace, Neutron's own code for these features.
SHARED = ("server/", "dataplane/stock/")


def lines_about(words, own):
    for path in sorted(PACKAGE.rglob("*.py")):
        name = str(path.relative_to(PACKAGE))
        if not name.startswith((*SHARED, own)):
            yield from (
                (name, line.strip()) for line in path.read_text().splitlines() if re.search(words, line, re.I)
            )


class LayoutTest(testtools.TestCase):
    def test_only_its_package_and_its_line_of_the_registry_speak_of_the_vpn(self):
        # "ipsec" in quotes is a word of nftables' grammar, which `trace` must know in any program's rule.
        words = r'vpn|strongswan|charon|libreswan|\bike\b|(?<!")ipsec'
        found = list(lines_about(words, "features/vpn/"))
        self.assertEqual([("features/registry.py", '"l3agent.features.vpn.feature",')], found)

    def test_and_likewise_of_the_firewall(self):
        found = list(lines_about("firewall|fwaas|fwg", "features/firewall/"))
        self.assertEqual([("features/registry.py", '"l3agent.features.firewall.feature",')], found)
