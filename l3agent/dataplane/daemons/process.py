"""Finding and signalling a daemon. A pid is only a hint: the command line decides."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Iterable

from l3agent.dataplane import files, netns
from l3agent.dataplane.daemons import programs
from l3agent.errors import DataplaneError

STATE_MONITOR = "neutron-keepalived-state-change"
_PROGRAMS = ("keepalived", "radvd", "haproxy", "conntrackd")
_START_TIMEOUT = 10
_STOP_TIMEOUT = 5


def _describe(pid: int | str) -> tuple[str, str] | None:
    """The program and command line, if it is a daemon of a kind that we look after."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
            line = file.read(8192).replace(b"\0", b" ").decode(errors="replace")
    except OSError:
        return None
    program = os.path.basename(line.partition(" ")[0])
    if program == "conntrackd" and " -d " not in line:
        return None
    if program in _PROGRAMS:
        return program, line
    # A script, so its interpreter comes first.
    if STATE_MONITOR in line and " --router_id" in line and program != "sudo":
        return STATE_MONITOR, line
    return None


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    with contextlib.suppress(OSError):
        return (files.read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    return []


def is_asleep(pid: int) -> bool:
    return _status(pid)[:1] == ["S"]


def _place(pid: int | str) -> int | None:
    """A number for the process's network namespace. Unlike ns/net, this needs no right to trace it."""
    try:
        return os.stat(f"/proc/{pid}/net/dev").st_ino
    except OSError:
        return None


def runs_in(pid: int, namespace: str) -> bool:
    """False too if the namespace was deleted and made anew under the process."""
    identity = netns.identity(namespace)
    if identity is None:
        return False
    if identity == os.stat("/proc/thread-self/ns/net").st_ino:
        return _place(pid) == _place("thread-self")
    with netns.entered(namespace):
        return _place(pid) == _place("thread-self")


class ProcessTable:
    """The daemons on this host, for when a pid file is lost. Each command line is read once."""

    def __init__(self, kill_scripts_path: str | None) -> None:
        self.kill_scripts_path = kill_scripts_path
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._daemons: dict[str, tuple[str, str]] = {}

    def candidates(self, program: str, marker: str) -> list[int]:
        with self._lock:
            present = set(os.listdir("/proc"))
            for gone in self._seen - present:
                self._daemons.pop(gone, None)
            for pid in present - self._seen:
                if pid.isdigit() and (found := _describe(pid)):
                    self._daemons[pid] = found
            self._seen = present
            return [
                int(pid) for pid, (kind, line) in self._daemons.items() if kind == program and marker in line
            ]


@dataclasses.dataclass(frozen=True, slots=True)
class Daemon:
    """The processes of `program` that have `marker` in their command line."""

    table: ProcessTable
    program: str
    marker: str
    pid_file: str
    # The stock agent's name for it, which names its kill script.
    service: str = ""

    def is_process(self, pid: int) -> bool:
        found = _describe(pid)
        return found is not None and found[0] == self.program and self.marker in found[1]

    def pid(self) -> int | None:
        """The pid in the pid file, if that is this daemon."""
        text = (files.read(self.pid_file) or "").strip()
        if text.isascii() and text.isdigit() and len(text) < 10 and self.is_process(int(text)):
            return int(text)
        return None

    def processes(self) -> list[int]:
        """All of them, whatever the pid file says, oldest first."""
        known = {*self.table.candidates(self.program, self.marker), self.pid()}
        ages = {pid: _status(pid) for pid in known if pid and self.is_process(pid)}
        return [pid for _, pid in sorted((int(status[19]), pid) for pid, status in ages.items() if status)]

    def start(self, command: list[str], tag: str) -> int:
        """For daemons that write their pid file themselves."""
        files.remove(self.pid_file)
        programs.require(command, f"{self.program} did not start", tag)
        programs.until(self.pid, _START_TIMEOUT)
        pid = self.pid()
        if pid is None:
            raise DataplaneError(f"{self.program} ended as it started; see the system log")
        return pid

    def send(self, pid: int, number: signal.Signals) -> None:
        try:
            # Held across the check, so that the pid cannot pass to another process.
            handle = os.pidfd_open(pid)
        except ProcessLookupError:
            return
        try:
            if not self.is_process(pid):
                return
            script = f"{self.table.kill_scripts_path}/{self.service or self.program}-kill"
            if self.table.kill_scripts_path and os.path.isfile(script):
                word = "HUP" if number == signal.SIGHUP else str(int(number))
                result = programs.run([script, word, str(pid)])
                if result.status and self.is_process(pid):
                    raise DataplaneError(f"{script} failed: {result.reason}")
            else:
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(handle, number)
        finally:
            os.close(handle)

    def handles(self, pid: int, number: signal.Signals) -> bool:
        """False for a daemon so young that the signal would still end it."""
        status = _status(pid)
        return not status or bool(int(status[31]) >> (number - 1) & 1)

    def retire(self, pid: int, number: signal.Signals) -> None:
        """Ask for a graceful end. Kill scripts often know only HUP, 9 and 15."""
        try:
            self.send(pid, number)
        except DataplaneError:
            self.send(pid, signal.SIGTERM)

    def ended(self, pids: Iterable[int]) -> bool:
        return not any(map(self.is_process, pids))

    def kill(self) -> None:
        # One of them may fork between the listing and its signal.
        for _ in range(2):
            self._kill(self.processes())
        files.remove(self.pid_file)

    def _kill(self, pids: list[int]) -> None:
        for pid in pids:
            self.send(pid, signal.SIGKILL)
        # The command line goes before the sockets and locks do.
        if not programs.until(lambda: all(_status(pid)[:1] in ([], ["Z"]) for pid in pids), _STOP_TIMEOUT):
            raise DataplaneError(f"{self.program} (pid {pids[0]}) does not end")
