"""pyproject.toml declares what is imported, with floors that each supported Neutron's libraries meet."""

import ast
import importlib.metadata
import sys
import tomllib
from pathlib import Path

import testtools
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def by_name(lines):
    return {canonicalize_name(each.name): each for each in map(Requirement, lines)}


def imported(*paths):
    """The distributions whose modules these files import."""
    modules = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    tops = {name.partition(".")[0] for name in modules} - {"l3agent", *sys.stdlib_module_names}
    distributions = importlib.metadata.packages_distributions()
    return {canonicalize_name(distributions.get(top, [top])[0]) for top in tops}


class RequirementsTest(testtools.TestCase):
    def test_what_is_declared_is_what_is_imported(self):
        files = set((ROOT / "l3agent").rglob("*.py"))
        hosted = {"neutron": set((ROOT / "l3agent/server").rglob("*.py"))}
        hosted["nova"] = {ROOT / "l3agent/segments/nova.py"}
        declared = by_name(PROJECT["dependencies"]).keys()
        self.assertEqual(set(declared), imported(*files.difference(*hosted.values())))
        for extra, paths in hosted.items():
            self.assertEqual(
                set(by_name(PROJECT["optional-dependencies"][extra])), imported(*paths) - declared
            )

    def test_installing_beside_neutron_upgrades_nothing(self):
        needed = by_name(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["neutron"])
        for path in ("lab/releases/26.txt", "lab/releases/28.txt", "constraints.txt"):
            lines = (ROOT / path).read_text().splitlines()
            pins = dict(line.split("==") for line in lines if "==" in line and not line.startswith("#"))
            self.assertLessEqual(needed.keys() - pins.keys(), {"msgspec", "vici"}, path)
            too_old = {
                name: pins[name]
                for name in needed.keys() & pins.keys()
                if not needed[name].specifier.contains(pins[name])
            }
            self.assertEqual({}, too_old, path)
