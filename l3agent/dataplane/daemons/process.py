"""What /proc says of the daemons' processes."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from l3agent import files
from l3agent.dataplane.daemons.programs import DaemonProgram
from l3agent.dataplane.linux import netns
from l3agent.errors import failure_means_no

# For this many seconds a process may still be a container's way to a daemon: it keeps its pid at exec.
_YOUTH = 30


def _command_line(pid: int) -> str:
    with failure_means_no(), open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
        return file.read(8192).replace(b"\0", b" ").decode(errors="replace")
    return ""


class Signature(NamedTuple):
    """The processes of `program` that have `marker` in their command line."""

    program: DaemonProgram
    marker: str

    def fits(self, pid: int) -> bool:
        return self.marker in (self.program.identify(pid, _command_line(pid)) or "")


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    with failure_means_no():
        return (files.read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    return []


def is_asleep(pid: int) -> bool:
    return _status(pid)[:1] == ["S"]


def is_stopped(pid: int) -> bool:
    return _status(pid)[:1] == ["T"]


def parent_of(pid: int) -> int | None:
    status = _status(pid)
    return int(status[1]) if status else None


def has_ended(pid: int) -> bool:
    return _status(pid)[:1] in ([], ["Z"])


def started_at(pid: int) -> float | None:
    """In seconds since the boot."""
    status = _status(pid)
    return int(status[19]) / os.sysconf("SC_CLK_TCK") if status else None


def handles(pid: int, number: signal.Signals) -> bool:
    """False for a daemon so young that the signal would still end it."""
    status = _status(pid)
    return not status or bool(int(status[31]) >> (number - 1) & 1)


def _place(pid: int | str) -> int | None:
    """A number for the process's network namespace. Unlike ns/net, this needs no right to trace it."""
    with failure_means_no():
        return os.stat(f"/proc/{pid}/net/dev").st_ino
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
    """The daemons on this host, for when a pid file is lost. An older process is read only once."""

    def __init__(self, known: Iterable[DaemonProgram]) -> None:
        self._known, self._lock = list(known), threading.Lock()
        self._seen: set[int] = set()
        # By pid: the program's name, and the text with the markers.
        self._daemons: dict[int, tuple[str, str]] = {}

    def _read(self, pid: int) -> tuple[str, str] | None:
        line = _command_line(pid)
        return next(((each.name, text) for each in self._known if (text := each.identify(pid, line))), None)

    def candidates(self, signature: Signature) -> list[int]:
        with self._lock:
            present = set(psutil.pids())
            for gone in self._seen - present:
                self._daemons.pop(gone, None)
            born_after = time.clock_gettime(time.CLOCK_BOOTTIME) - _YOUTH
            for pid in present - self._seen:
                if found := self._read(pid):
                    self._daemons[pid] = found
                elif (started_at(pid) or 0) > born_after:
                    present.remove(pid)
            self._seen = present
            wanted, marker = signature.program.name, signature.marker
            return [pid for pid, (name, text) in self._daemons.items() if name == wanted and marker in text]
