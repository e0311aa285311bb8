"""A host whose kernel or libnftables is too old is told so, before anything is built."""

import contextlib
import re
import subprocess
from pathlib import Path

from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables.session import Session
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.commands import command

REPLIES = Path(__file__).parents[1] / "captures/legacy/net1"


class RequirementsTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        # Nothing listens there.
        self.host = self.cloud.host(DEFAULT={"transport_url": "rabbit://127.0.0.1:9/"})
        self.host.stop()

    def l3agent(self, prefix, *arguments):
        words = [*prefix, *command(self.host, *arguments)]
        return self.host.call(subprocess.run, words, capture_output=True, text=True, timeout=120)

    def with_libnftables(self, version):
        """A command prefix that loads a copy of the real library, which gives another version."""
        with netns.scratch() as inside, contextlib.closing(Session(inside)) as session:
            real = session.nft.version()
        path = re.search(r"/\S+/libnftables\.so\S*", Path("/proc/self/maps").read_text())[0]
        old, new = (text.encode().ljust(len(real) + 1, b"\0") for text in (real, version))
        (self.cloud.directory / "libnftables.so.1").write_bytes(Path(path).read_bytes().replace(old, new))
        return ["env", f"LD_LIBRARY_PATH={self.cloud.directory}"]

    def assert_refused(self, prefix, cause, *arguments):
        done = self.l3agent(prefix, *arguments)
        self.assertEqual(2, done.returncode, done.stderr)
        self.assertRegex(done.stderr.splitlines()[-1], cause)
        self.assertNotIn("Traceback", done.stderr)
        self.assertEqual(set(), self.host.namespaces())

    def test_an_old_libnftables(self):
        old, cause = self.with_libnftables("0.9.8"), r"libnftables 0\.9\.8 is too old"
        self.assert_refused(old, f"{cause}: install 1.0.2 or later", "run")
        self.assert_refused(old, cause, "apply", REPLIES)
        self.assertRegex(self.l3agent(old, "doctor").stdout, f"(?i)error +kernel.*{cause}")

    def test_the_lowest_libnftables(self):
        done = self.l3agent(self.with_libnftables("1.0.2"), "apply", REPLIES)
        self.assertEqual((0, 1), (done.returncode, len(self.host.namespaces())), done.stderr)

    def test_an_old_kernel(self):
        self.assert_refused(
            ["setarch", "--uname-2.6"], r"Linux 2\.6\S+ is too old: install 5\.10 or later", "run"
        )
