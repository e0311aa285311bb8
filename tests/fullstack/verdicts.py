"""What `l3agent check --cloud` says about an address, held against a probe with real TCP."""

import contextlib
import json
import socket
import socketserver
import subprocess
import threading
import time
from dataclasses import dataclass

from lab.namespaces import Netns
from tests.fullstack import maintenance
from tests.fullstack.base import shared_lab

WORKS, BROKEN, UNPROVEN = "works", "does not work", "unproven"
STATUSES = {WORKS: 0, BROKEN: 1, UNPROVEN: 3}

# Several full-size segments, so that a small MTU stops them.
_PAYLOAD = bytes(4000)


class _Echo(socketserver.StreamRequestHandler):
    timeout = 5

    def handle(self):
        with contextlib.suppress(OSError):
            self.wfile.write(self.rfile.read(len(_PAYLOAD)))


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


@contextlib.contextmanager
def echoing(netns, port):
    """Answer the probes that come to this port."""
    with netns.entered():
        server = _Server(("", port), _Echo)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@dataclass(frozen=True)
class Question:
    """The words for `check`, and the connection that they ask about."""

    words: tuple[str, ...]
    source: Netns
    address: str
    port: int

    def _echoed(self):
        with self.source.socket(socket.AF_INET, socket.SOCK_STREAM) as client:
            client.settimeout(0.7)
            try:
                client.connect((self.address, self.port))
                client.sendall(_PAYLOAD)
                with client.makefile("rb") as answer:
                    return answer.read(len(_PAYLOAD)) == _PAYLOAD
            except OSError:
                return False

    def passes(self):
        """One lost packet is no outage."""
        return self._echoed() or self._echoed()

    def ask(self):
        return Answer.of(shared_lab().control, maintenance.command("check", *self.words, "--cloud"))

    def local_status(self, host):
        """The exit status of `check` on one host, without `--cloud`."""
        return Answer.of(host, host.l3agent_command("check", "--json", *self.words)).status


@dataclass(frozen=True)
class Answer:
    status: int
    verdict: str
    cause: dict
    findings: list[dict]
    seconds: float

    @classmethod
    def of(cls, machine, command):
        began = time.monotonic()
        done = subprocess.run(
            machine.command(*command), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
        seconds = time.monotonic() - began
        if done.returncode not in STATUSES.values() or not done.stdout:
            return cls(done.returncode, "trouble", {"text": done.stderr.strip()[-300:]}, [], seconds)
        report = json.loads(done.stdout)
        verdict, routers = report.get("verdict"), report["routers"]
        cause = next((each["cause"] for each in routers if each.get("verdict") == verdict), None)
        findings = [finding for each in routers for finding in each["findings"]]
        return cls(done.returncode, verdict, cause or {}, findings, seconds)

    def __str__(self):
        cause = f"{self.cause.get('check', '-')} on {'+'.join(self.cause.get('hosts', ())) or '-'}"
        return f"{self.verdict!s:13}  {cause:24} {self.seconds:4.1f} s"


@dataclass(frozen=True)
class Expected:
    """The cause is one of `checks`, and has `text`. It blames one of `hosts`, if there are any, and besides
    that at most one of `far_ends`. With `works`, all this holds for a warning, if there are `checks`.
    """

    verdict: str
    checks: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    far_ends: tuple[str, ...] = ()
    text: str = ""

    def _fits(self, finding):
        blamed = set(finding.get("hosts", ()))
        right_hosts = blamed & {*self.hosts} and blamed <= {*self.hosts, *self.far_ends} and len(blamed) <= 2
        return (
            finding.get("check") in self.checks
            and (right_hosts or not self.hosts)
            and self.text in finding["text"]
        )

    def mismatch(self, answer):
        """What is wrong with the answer, if anything."""
        if self.verdict == WORKS:
            warnings = [each for each in answer.findings if each["level"] == "warning"]
            named = not answer.cause and (not self.checks or any(map(self._fits, warnings)))
        else:
            named = self._fits(answer.cause)
        if named and (answer.verdict, answer.status) == (self.verdict, STATUSES[self.verdict]):
            return None
        return f"expected {self}, got {answer.verdict} with status {answer.status}: {answer.cause}"
