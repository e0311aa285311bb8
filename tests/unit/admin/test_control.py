"""The control socket, and the commands without an agent."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import fixtures
import testtools

from l3agent import unix_sockets
from l3agent.admin import SOCKET
from l3agent.admin.control import ControlSocket
from l3agent.cli import invocation
from l3agent.errors import L3AgentError
from l3agent.model.values import IP
from l3agent.threads import WatchedThreads

HEAVY = {"oslo_messaging", "oslo_service", "oslo_privsep", "pyroute2", "neutron_lib", "eventlet", "ovsdbapp"}


def version(address: IP) -> int:
    return address.version


class ControlTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        top = Path(self.useFixture(fixtures.TempDir()).path)
        # Longer than a socket's address can be.
        self.directory = str(top / ("d" * 120))
        (top / "conf").write_text(f"[DEFAULT]\nstate_path = {self.directory}\n")
        self.flags = ["--config-file", str(top / "conf")]

    def test_bad_requests_get_an_error_and_leave_it_serving(self):
        ControlSocket(self.directory, {}).server_close()
        self.assertRaises(invocation.NotRunning, invocation.ControlClient(self.flags).ask, "version")
        control = ControlSocket(self.directory, {"version": version})
        self.addCleanup(control.close)
        control.start(WatchedThreads(), "test")
        ask = invocation.ControlClient(self.flags).ask
        for command, arguments, cause in (
            ("version", {"address": "nine"}, "is not an IP address"),
            ("version", {}, "takes the arguments (address)"),
            ("other", {}, "another version"),
        ):
            self.assertIn(cause, str(self.assertRaises(L3AgentError, ask, command, **arguments)))
        for line in (b"\xff\n", b"[]\n", b"{" * 65536):
            with (
                socket.socket(socket.AF_UNIX) as raw,
                unix_sockets.address(f"{self.directory}/{SOCKET}") as name,
            ):
                raw.connect(name)
                raw.sendall(line)
                self.assertIn("refuses", json.loads(raw.recv(4096))["error"])
        self.assertEqual(6, ask("version", address="2001:db8::1"))

    def test_without_an_agent_they_say_so_and_import_nothing_heavy(self):
        for words in (["status"], ["show", "r"], ["trace", "r", "192.0.2.1", "192.0.2.2"], ["drain"]):
            command = [sys.executable, "-X", "importtime", "-m", "l3agent", *words, *self.flags]
            done = subprocess.run(command, capture_output=True, text=True)
            lines = done.stderr.splitlines()
            (said,) = (line for line in lines if not line.startswith("import time"))
            self.assertIn("no agent is running", said)
            self.assertEqual(2, done.returncode)
            self.assertEqual(set(), HEAVY & {line.rpartition(" ")[2] for line in lines})
