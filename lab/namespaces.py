"""Network namespaces, and machines made of namespaces."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.waiting import DEADLINE, LabError, wait_for

Word = str | Path | int

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def run(*command: Word, check: bool = True, stdin: str = "") -> str:
    """Run a command to its end and return its standard output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=2 * DEADLINE)
    if check and done.returncode:
        said = (done.stderr.strip() or done.stdout.strip())[-2000:]
        raise LabError(f"{' '.join(words)}: exit status {done.returncode}: {said}")
    return done.stdout


def _setns(descriptor: int) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


@dataclass(frozen=True)
class Netns:
    path: Path

    @classmethod
    def named(cls, name: str) -> "Netns":
        return cls(Path("/run/netns", name))

    @classmethod
    def create(cls, name: str) -> "Netns":
        run("ip", "netns", "add", name)
        netns = cls.named(name)
        netns.ip("link set lo up")
        return netns

    def delete(self) -> None:
        run("ip", "netns", "delete", self.path.name)

    def run(self, *command: Word, check: bool = True, stdin: str = "") -> str:
        return run("nsenter", f"--net={self.path}", *command, check=check, stdin=stdin)

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")

    def show(self, what: str) -> list[dict[str, Any]]:
        """The parsed output of `ip -json WHAT`."""
        return list(json.loads(self.run("ip", "-json", *what.split()) or "[]"))

    def addresses(self) -> set[str]:
        """The addresses that are ready for use, on all devices."""
        return {
            address["local"]
            for link in self.show("address")
            for address in link["addr_info"]
            if not address.get("tentative")
        }

    def sysctl(self, settings: Mapping[str, int | str]) -> None:
        with self.entered():
            for key, value in settings.items():
                Path("/proc/sys", key).write_text(str(value))

    def socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind, protocol)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Move the calling thread here for a while."""
        with open("/proc/thread-self/ns/net") as home, self.path.open() as target:
            _setns(target.fileno())
            try:
                yield
            finally:
                _setns(home.fileno())


_BOOT = """
set -e
hostname "$1"
for directory in /run /var/lib /var/log; do mount -t tmpfs lab $directory; done
mkdir -p /run/netns /run/openvswitch /run/lock /var/lib/neutron /var/lib/openvswitch /var/log/openvswitch
echo "127.0.0.1 localhost $1" >/run/hosts
mount --bind /run/hosts /etc/hosts
# With no name server to wait for, look-ups fail at once.
if [ -e /etc/resolv.conf ]; then mount --bind /dev/null /etc/resolv.conf; fi
echo ready
sleep infinity & wait
"""

# A prefix for the services that all else waits for. A kernel that shares the CPU among sessions heeds the
# session's priority, not the process's. Neutron would start a new session, which a leader cannot.
FAVOURED = ("setsid", "sh", "-c", 'echo -5 2>/dev/null >/proc/self/autogroup; exec nice -n -5 "$@"', "sh")

_SUPERVISE = 'files=$1; shift; "$@" & echo $! >"$files.pid"; wait $!; echo $? >"$files.status"'


class Machine:
    """A computer of the lab: its own host name, processes, /run, /var/lib and /var/log.

    All that is known of it is kept in the lab's directory, so any process in the lab can use it.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self.directory = directory
        self.name = name
        self._pid_file = directory / "run" / f"{name}.init"

    @property
    def booted(self) -> bool:
        return self._pid_file.exists()

    @property
    def pid(self) -> int:
        return int(self._pid_file.read_text())

    @property
    def netns(self) -> Netns:
        return Netns(Path(f"/proc/{self.pid}/ns/net"))

    def boot(self, own_network: bool = True) -> None:
        spaces = ["--mount", "--uts", "--pid", *(["--net"] if own_network else [])]
        unshare = subprocess.Popen(
            ["unshare", *spaces, "--fork", "--mount-proc", "bash", "-c", _BOOT, "init", self.name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            text=True,
        )
        assert unshare.stdout
        with unshare.stdout:
            if (line := unshare.stdout.readline().strip()) != "ready":
                raise LabError(f"{self.name} did not boot: {line}")
        self._pid_file.write_text(run("pgrep", "--parent", unshare.pid))
        # Its first process lives on without the parent.
        unshare.kill()
        unshare.wait()
        self.netns.ip("link set lo up")

    def shut_down(self) -> None:
        """The end of its first process ends the others. Stop its services first, so that they can restart."""
        os.kill(self.pid, signal.SIGKILL)
        self._pid_file.unlink()

    def path(self, path: str) -> Path:
        """Where the rest of the lab finds one of this machine's files."""
        return Path(f"/proc/{self.pid}/root{path}")

    def command(self, *command: Word) -> list[str]:
        """The command line that runs `command` on this machine."""
        enter = [
            "nsenter",
            f"--target={self.pid}",
            "--mount",
            "--uts",
            "--net",
            "--pid",
            f"--wd={Path.cwd()}",
        ]
        return [*enter, *map(str, command)]

    def run(self, *command: Word, check: bool = True, stdin: str = "") -> str:
        return run(*self.command(*command), check=check, stdin=stdin)

    def listens(self, port: int) -> bool:
        return bool(self.netns.run("ss", "-Hltn", f"sport = :{port}").strip())

    def service(self, name: str) -> "Service":
        return Service(self, name)


class Service:
    """A long-running program on a machine. It outlives the process that starts it."""

    def __init__(self, machine: Machine, name: str) -> None:
        self.machine = machine
        self.name = f"{machine.name}-{name}"
        self.log = machine.directory / "log" / f"{self.name}.log"
        self._files = machine.directory / "run" / self.name
        self._pid_file = Path(f"{self._files}.pid")
        self._status_file = Path(f"{self._files}.status")

    @property
    def pid(self) -> int:
        """Its process id, as its own machine counts."""
        return int(self._pid_file.read_text())

    @property
    def status(self) -> int | None:
        """Its exit status, once it has ended."""
        text = self._status_file.read_text() if self._status_file.exists() else ""
        return int(text) if text else None

    @property
    def running(self) -> bool:
        return self._pid_file.exists() and self.status is None

    def start(self, command: Sequence[Word], environment: Mapping[str, str] | None = None) -> None:
        if self.running:
            raise LabError(f"{self.name} is already running")
        self._pid_file.unlink(missing_ok=True)
        self._status_file.unlink(missing_ok=True)
        with self.log.open("ab") as log:
            Path(f"{self._files}.offset").write_text(str(log.tell()))
            subprocess.run(
                self.machine.command("setsid", "--fork", "sh", "-c", _SUPERVISE, "sh", self._files, *command),
                env={**os.environ, "PYTHONWARNINGS": "ignore", "TMPDIR": "/run", **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=True,
            )
        wait_for(lambda: self._pid_file.exists() and self._pid_file.read_text(), f"{self.name} to start")

    def output(self, last: int | None = None) -> str:
        """What it has logged since it was last started, or only the `last` bytes of that."""
        start = int(Path(f"{self._files}.offset").read_text())
        with self.log.open("rb") as log:
            log.seek(max(start, log.seek(0, os.SEEK_END) - last) if last else start)
            return log.read().decode(errors="replace")

    def check(self) -> bool:
        """True while it runs; otherwise an error that ends with its last words."""
        if not self.running:
            raise LabError(f"{self.name} ended with status {self.status}:\n{self.output(last=3000)}")
        return True

    def signal(self, name: str, group: bool = False) -> None:
        if not self.running:
            return
        pids = [str(self.pid)]
        if group and (ids := self.machine.run("ps", "-o", "pgid=,ppid=", self.pid, check=False).split()):
            # The supervising shell may be in the group, and must live to record the status.
            members = self.machine.run("pgrep", "--pgroup", ids[0], check=False).split()
            pids = [pid for pid in members if pid != ids[1]]
        self.machine.run("kill", "-s", name, *pids, check=False)

    def wait(self, timeout: float = DEADLINE) -> int | None:
        wait_for(lambda: not self.running, f"{self.name} to end", timeout)
        return self.status

    def stop(self, signal: str = "TERM") -> int | None:
        self.signal(signal)
        return self.wait()

    def kill(self) -> None:
        """End it and its workers at once."""
        self.signal("KILL", group=True)
        self.wait()
