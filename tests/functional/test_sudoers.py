"""The lines that let `neutron` start the dataplane, with rootwrap and each sudo of the distribution."""

import json
import platform
import shutil
from pathlib import Path

from l3agent.cli import host_files
from l3agent.privsep import helper_command
from tests.functional.support.cloud import CloudTestCase
from tests.hosts.support.node import PROJECT, VENV, Node

LEGACY = PROJECT / "tests/captures/legacy/net1"
RELEASED = Path(__file__).parent / "support/released"
USUAL = ["--config-file", "/etc/neutron/neutron.conf", "--config-file", "/etc/neutron/l3_agent.ini"]
SUDOERS, FILTERS = "/etc/sudoers.d/l3agent", "/etc/neutron/rootwrap.d/l3agent.filters"
ROOTWRAP = ["neutron-rootwrap", "/etc/neutron/rootwrap.conf"]
HELPER = VENV / "bin" / helper_command.PROGRAM


def sudos():
    release = platform.freedesktop_os_release()
    expected = release["ID"] == "debian" and int(release.get("VERSION_ID", 99)) >= 13
    return ["sudo", "sudo-rs"] if expected or shutil.which("sudo-rs") else ["sudo"]


class SudoersTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        self.node = Node(self, self.cloud.host(DEFAULT={"state_path": "/var/lib/neutron"}))
        self.node.write("/etc/neutron/neutron.conf", self.node.host.config_file.read_text())
        self.node.install_rootwrap()

    def as_neutron(self, root_helper, command, *flags):
        self.node.write("/etc/neutron/l3_agent.ini", f"[agent]\nroot_helper = {' '.join(root_helper)}\n")
        return self.node.l3agent(command, *flags, "--json", LEGACY, user="neutron")

    def assert_dataplane_starts(self, root_helper, *flags):
        """Only the dataplane can say what a host lacks."""
        done = self.as_neutron(root_helper, "plan", *flags)
        self.assertEqual((1, ""), (done.returncode, done.stderr), root_helper)
        self.assertIn("namespace", [change["kind"] for change in json.loads(done.stdout)["changes"]])

    def assert_valid(self, sudo):
        done = self.node.run(f"vi{sudo}", "--check", "--file", SUDOERS)
        self.assertEqual((0, ""), (done.returncode, done.stderr), sudo)

    def install(self, name, path, *flags):
        done = self.node.l3agent("host-files", name, *flags)
        self.assertEqual((0, ""), (done.returncode, done.stderr))
        self.node.write(path, done.stdout, 0o440)

    def test_the_printed_lines_allow_these_flags_and_no_others(self):
        self.node.write("/etc/neutron/a,b:c=d#/empty.conf", "")
        flags = [*USUAL, "--config-dir=/etc/neutron/a,b:c=d#"]
        self.install("sudoers", SUDOERS, *flags, "--log-file", "/var/log/neutron/l3-agent.log")
        self.install("rootwrap", FILTERS, *flags)
        for sudo in sudos():
            self.assert_valid(sudo)
            for root_helper in ([sudo], [sudo, *ROOTWRAP]):
                if root_helper[1:] and sudo == "sudo-rs":
                    # Neutron's own line ends in a pattern.
                    self.node.write(
                        "/etc/sudoers.d/neutron",
                        "neutron ALL = (root) NOPASSWD: /usr/local/bin/neutron-rootwrap\n",
                        0o440,
                    )
                self.assert_dataplane_starts(root_helper, *flags)
                done = self.as_neutron(root_helper, "plan", *USUAL)
                self.assertEqual((2, 1), (done.returncode, len(done.stderr.splitlines())), done.stderr)
                self.assertRegex(done.stderr, r"did not start \(.*(sudo|Unauthorized).*l3agent host-files")
        self.assertEqual(0, self.as_neutron([sudos()[-1]], "apply", *flags).returncode)
        self.assertEqual(1, len(self.node.host.namespaces()))

    def test_the_shipped_and_the_released_files_work_unchanged(self):
        self.node.write(f"/opt/l3agent/bin/{helper_command.PROGRAM}", HELPER.read_text(), 0o755)
        # The agent names the helper that lies beside its interpreter, so sudo gets that path here.
        for sudoers, filters, programs in (
            (PROJECT / "etc/sudoers.d/l3agent", PROJECT / "etc/rootwrap.d/l3agent.filters", sudos()),
            (RELEASED / "sudoers", RELEASED / "rootwrap", ["sudo"]),
        ):
            self.node.write(SUDOERS, sudoers.read_text().replace("/opt/l3agent", str(VENV)), 0o440)
            self.node.write(FILTERS, filters.read_text())
            for sudo in programs:
                self.assert_valid(sudo)
                self.assert_dataplane_starts([sudo], *USUAL)
            self.assert_dataplane_starts(["sudo", *ROOTWRAP], *USUAL)

    def test_a_path_stays_text(self):
        """The program here only says that it ran."""
        program = f"/opt/my-venv/bin/{helper_command.PROGRAM}"
        self.node.write(program, "#!/bin/sh\necho allowed\n", 0o755)

        def allowed(root_helper, path):
            name = helper_command.PROGRAM if root_helper[1:] else program
            words = (*root_helper, name, *helper_command.arguments(["--config-file", path]))
            return self.node.run(*words, user="neutron", prefix=["setsid", "--wait"]).stdout == "allowed\n"

        for path, other in (
            ("/a.b+(c)|^$%!'\"é", "/aXb+(c)|^$%!'\"é"),
            ("/a b, c", "/a b,c"),
            ("/a*?[bc]", "/a12b"),
            ("/a\\b", "/ab"),
        ):
            setup = host_files.Setup("/opt/my-venv/bin", ["--config-file", path], "neutron", "neutron")
            self.node.write(SUDOERS, host_files.sudoers(setup), 0o440)
            self.node.write(FILTERS, host_files.rootwrap(setup))
            programs = ["sudo"] if host_files.beyond_sudo_rs(setup) else sudos()
            for root_helper in (*([sudo] for sudo in programs), ["sudo", *ROOTWRAP]):
                verdicts = (allowed(root_helper, path), allowed(root_helper, other))
                self.assertEqual((True, False), verdicts, (root_helper, path))

    def test_the_helper_takes_nothing_after_its_socket(self):
        good = helper_command.arguments(USUAL)
        for words in ([*good, "--config-file", "/etc/neutron/other.conf"], ["--log-file", "/run/log", *good]):
            done = self.node.run(HELPER, *words)
            self.assertEqual((2, 1), (done.returncode, len(done.stderr.splitlines())), done.stderr)
            self.assertIn("takes only the config's flags", done.stderr)

    def test_bad_arguments_print_no_file(self):
        for words, cause in (
            (["sudoer"], "unrecognized arguments: sudoer"),
            (["sudoers", "--config-file", "/a\nb"], "a character that these files cannot hold"),
            (["sudoers", "--user", "ALL", *USUAL], "not a plain user"),
        ):
            done = self.node.l3agent("host-files", *words)
            self.assertEqual((2, ""), (done.returncode, done.stdout))
            self.assertIn(cause, done.stderr)
