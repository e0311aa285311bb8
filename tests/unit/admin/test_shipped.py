"""The files in etc/ agree with the code."""

import re
import subprocess
import sys
from pathlib import Path

import fixtures
import testtools

from l3agent.cli import host_files

ROOT = Path(__file__).parents[3]


class ShippedTest(testtools.TestCase):
    def test_the_sample_config_is_current(self):
        made = Path(self.useFixture(fixtures.TempDir()).path, "sample")
        words = ["--config-file", ROOT / "etc/config-generator.conf", "--output-file", made]
        subprocess.run([sys.executable, "-m", "oslo_config.generator", *words], check=True)
        self.assertEqual(
            made.read_text().split(),
            (ROOT / "etc/l3agent.conf.sample").read_text().split(),
            "run oslo-config-generator --config-file etc/config-generator.conf",
        )

    def test_the_sudoers_line_and_the_filter_are_for_the_unit(self):
        unit = (ROOT / "etc/systemd/l3agent.service").read_text()
        program, _, *flags = re.search(r"(?m)^ExecStart=(.*)", unit)[1].split()
        setup = host_files.Setup(str(Path(program).parent), flags, "neutron", "neutron")
        self.assertEqual(host_files.sudoers(setup), (ROOT / "etc/sudoers.d/l3agent").read_text())
        self.assertEqual(host_files.rootwrap(setup), (ROOT / "etc/rootwrap.d/l3agent.filters").read_text())
        settings = {line for line in host_files.unit(setup).splitlines() if not line.startswith("#")}
        self.assertEqual({"ExecStart="}, settings - set(unit.splitlines()))
        self.assertIn("KillMode=process", settings)

    def test_a_drop_in_keeps_odd_words_whole(self):
        flags = ["--config-file", '/a b/"c"', "--config-dir=/100%/$HOME", "--log-file", "x\\y;'"]
        unit = host_files.unit(host_files.Setup("/my venv/bin", flags, "neutron", "adm", "/srv/50%"))
        self.assertIn(
            r"""ExecStart="/my venv/bin/l3agent" run --config-file "/a b/\"c\"" """
            r'''--config-dir "/100%%/$$HOME" --log-file "x\\y;'"'''
            "\n",
            unit,
        )
        self.assertIn("\nWorkingDirectory=/srv/50%%\n", unit)
