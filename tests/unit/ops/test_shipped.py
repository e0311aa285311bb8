"""The files in etc/ agree with the code."""

import fnmatch
import re
import shlex
import subprocess
import sys
from pathlib import Path

import fixtures
import testtools
from oslo_rootwrap import wrapper

from l3agent.config import loading, options
from l3agent.dataplane import client, privileged

ROOT = Path(__file__).parents[3]


def helper_arguments():
    unit = (ROOT / "etc/systemd/l3agent.service").read_text()
    flags = loading.config_flags(shlex.split(re.search(r"(?m)^ExecStart=\S+ run(.*)", unit)[1]))
    socket = "/tmp/tmpab_3de9h/privsep.sock"
    return [*flags, "--privsep_context", privileged.CONTEXT.pypath, "--privsep_sock_path", socket]


def other_arguments():
    good = helper_arguments()
    yield [*good, "--config-file", "/tmp/other.conf"]
    yield [*good, "--config-file", good[-1]]
    yield ["--config-file", "/tmp/other.conf", *good[2:]]
    yield ["--state_path", "/tmp", *good]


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

    def test_our_options_are_in_the_manual(self):
        manual = (ROOT / "docs/configuration.md").read_text()
        self.assertEqual([], [opt.name for opt in options.GROUPS["l3agent"] if f"`{opt.name}`" not in manual])

    def test_the_sudoers_line_allows_only_the_units_files(self):
        line = (ROOT / "etc/sudoers.d/l3agent").read_text().partition("NOPASSWD: ")[2].strip()
        pattern = line.partition(f"{client.HELPER} ")[2]
        self.assertTrue(fnmatch.fnmatchcase(" ".join(helper_arguments()), pattern))
        self.assertEqual([], [a for a in other_arguments() if fnmatch.fnmatchcase(" ".join(a), pattern)])

    def test_the_rootwrap_filter_allows_only_the_units_files(self):
        filters = wrapper.load_filters([str(ROOT / "etc/rootwrap.d")])
        (ours,) = (one for one in filters if one.name == "l3agent")
        self.assertTrue(ours.match([client.HELPER, *helper_arguments()]))
        self.assertEqual([], [a for a in other_arguments() if ours.match([client.HELPER, *a])])
