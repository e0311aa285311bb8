"""What /proc says of the daemons' processes."""

import os
import re
import signal
import threading
import time
from typing import NamedTuple

from l3agent import files
from l3agent.dataplane.linux import netns
from l3agent.errors import failure_means_no

STATE_MONITOR = "neutron-keepalived-state-change"
_PROGRAMS = ("keepalived", "radvd", "haproxy", "conntrackd")
_IKE_PROGRAMS, OF_ROUTER = ("charon", "starter", "pluto"), "of router "
_ROUTERS_RUN_DIRECTORY = re.compile(r"/([0-9a-z-]{36})/var/run(//deleted)? (/var)?/run(/strongswan)? ")
# The stock agent's names for them, where they differ. They name the kill scripts.
_SERVICES = {"conntrackd": "default-service", STATE_MONITOR: f"{STATE_MONITOR}-monitor"}
# For this many seconds a process may still be a container's way to a daemon: it keeps its pid at exec.
_YOUTH = 30
_PULSE = re.compile(r"\nState:\s(.).*\nvoluntary_ctxt_switches:\s(\d+)", re.DOTALL)


def _describe(pid: int | str) -> tuple[str, str] | None:
    """The program and command line, if it is a daemon of a kind that we look after."""
    line = ""
    with failure_means_no(), open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
        line = file.read(8192).replace(b"\0", b" ").decode(errors="replace")
    program = os.path.basename(line.partition(" ")[0])
    if program == "conntrackd" and " -d " not in line:
        return None
    if program in _PROGRAMS:
        return program, line
    if program in _IKE_PROGRAMS:
        # Their command lines are alike for all routers, and for a VPN of the host's own.
        with failure_means_no():
            if found := _ROUTERS_RUN_DIRECTORY.search(files.read(f"/proc/{pid}/mountinfo") or ""):
                return program, f"{OF_ROUTER}{found[1]}"
    # A script, so its interpreter comes first.
    if STATE_MONITOR in line and " --router_id" in line and program != "sudo":
        return STATE_MONITOR, line
    return None


class Signature(NamedTuple):
    """The processes of `program` that have `marker` in their command line."""

    program: str
    marker: str

    @property
    def service(self) -> str:
        return _SERVICES.get(self.program, self.program)

    def fits(self, pid: int) -> bool:
        found = _describe(pid)
        return found is not None and found[0] == self.program and self.marker in found[1]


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


class Pulse(NamedTuple):
    # How often it has gone to sleep.
    sleeps: int
    # It computes, or waits for a processor or for the kernel.
    is_busy: bool


def pulse(pid: int) -> Pulse | None:
    with failure_means_no():
        if found := _PULSE.search(files.read(f"/proc/{pid}/status") or ""):
            return Pulse(int(found[2]), found[1] in "RD")
    return None


def has_unread_adverts(pid: int) -> bool:
    """In any VRRP socket of its namespace."""
    with failure_means_no():
        rows = (line.split() for line in (files.read(f"/proc/{pid}/net/raw") or "").splitlines()[1:])
        return any(row[1].endswith((":0070", ":0033")) and not row[4].endswith(":00000000") for row in rows)
    return False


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

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._daemons: dict[str, tuple[str, str]] = {}

    def candidates(self, signature: Signature) -> list[int]:
        with self._lock:
            present = set(filter(str.isdigit, os.listdir("/proc")))
            for gone in self._seen - present:
                self._daemons.pop(gone, None)
            born_after = time.clock_gettime(time.CLOCK_BOOTTIME) - _YOUTH
            for pid in present - self._seen:
                if found := _describe(pid):
                    self._daemons[pid] = found
                elif (started_at(int(pid)) or 0) > born_after:
                    present.remove(pid)
            self._seen = present
            return [
                int(pid)
                for pid, (program, line) in self._daemons.items()
                if program == signature.program and signature.marker in line
            ]
