"""Other programs: what is installed, running one so that it inherits nothing, and what /proc says of it."""

import dataclasses
import functools
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import psutil

from l3agent import files
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, failure_means_no, require_version
from l3agent.model.values import Value

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TIMEOUT = 30
_VERSION = re.compile(r"(?:\bv|[Vv]ersion:? )(\d+(?:\.\d+)+)")
# For this many seconds a process may still be a container's way to a daemon: it keeps its pid at exec.
_YOUTH = 30


class ProgramResult(NamedTuple):
    status: int
    output: str

    @property
    def reason(self) -> str:
        lines = [line.strip() for line in self.output.splitlines() if line.strip()]
        alerts = [line for line in lines if "ALERT" in line]
        return "; ".join((alerts or lines)[:3])[:500] or f"exit status {self.status}"


def search_path() -> str:
    return os.environ.get("PATH") or USUAL_PATH


def _locate(program: str) -> str:
    found = shutil.which(program, path=search_path())
    if found is None:
        raise DataplaneError(f"{program} is not installed: it is not in {search_path()}")
    return found


def run(command: Sequence[str], tag: str = "") -> ProgramResult:
    """Run a program in this thread's network namespace, until it has ended or become a daemon."""
    # Not our environment: with NOTIFY_SOCKET, a daemon would speak to systemd in our name.
    environment = {"PATH": search_path(), "LC_ALL": "C"}
    if tag:
        environment["PROCESS_TAG"] = tag
    # Not a pipe: a daemon may keep it open.
    with open(os.memfd_create("output"), "w+b") as output:
        try:
            child = subprocess.Popen(
                command,
                executable=_locate(command[0]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env=environment,
                umask=0o022,
                start_new_session=True,
            )
        except OSError as error:
            raise DataplaneError(f"cannot run {command[0]}: {error.strerror}") from error
        if not until(lambda: child.poll() is not None, _TIMEOUT):
            child.kill()
            child.wait()
            raise DataplaneError(f"{command[0]} did not answer within {_TIMEOUT} s")
        output.seek(0)
        return ProgramResult(child.returncode, output.read(1 << 20).decode(errors="replace"))


def until(condition: Callable[[], object], timeout: float) -> bool:
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        time.sleep(min(0.001 + waited / 20, 0.05))
    return True


@dataclasses.dataclass(frozen=True)
class DaemonProgram:
    """What is the same for all daemons of one program. A driver lists its own."""

    name: str
    # What the command lines of this host's daemons hold. The keeper signals no other process.
    marker: Callable[[DataplaneSettings], str] | None = None
    # The option that says where their files are, and its value. The keeper must have the agent's.
    directory: Callable[[DataplaneSettings], tuple[str, str]] | None = None
    lowest_version: str | None = None
    version_flag: str = "-v"
    version_pattern: re.Pattern[str] = _VERSION
    # Where it is installed, if that is outside PATH.
    more_path: str = ""
    # The stock agent's name for it, where that differs. It names the kill script.
    service: str = ""
    # From a pid and its command line to the text in which markers are looked for. None if it is no daemon.
    describe: Callable[[int, str], str | None] = lambda pid, line: line
    # From the output of `version_flag` to more words for its start.
    start_flags: Callable[[str], list[str]] = lambda text: []
    # The name is that of a script, so an interpreter comes first on its command line.
    is_script: bool = False
    runs_in_namespace: bool = True
    # A keeper that stops ends it first, as it would do harm if it were killed.
    ends_with_keeper: bool = False

    def identify(self, pid: int, line: str) -> str | None:
        """`describe`, for any process."""
        is_it = self.name in line if self.is_script else os.path.basename(line.partition(" ")[0]) == self.name
        return self.describe(pid, line) if is_it else None


class Program(Value, frozen=True):
    """What is installed under a daemon's name: its version, and whether a deployer has wrapped it."""

    name: str
    # What PATH leads to. None if it is not installed.
    path: str | None = None
    # The program itself. None if only a wrapper is here.
    binary: str | None = None
    version: str | None = None

    @property
    def is_wrapped(self) -> bool:
        """A wrapper starts the daemon in another container, and returns without knowing how it fares."""
        return self.path != self.binary

    def require(self, wanted: DaemonProgram) -> str:
        """Returns its path, or raises if it cannot be used."""
        if self.path is None:
            raise DataplaneError(f"{self.name} is not installed: it is not in {search_path()}")
        if self.version and wanted.lowest_version:
            require_version(self.name, self.version, wanted.lowest_version)
        return self.path

    def __str__(self) -> str:
        version = f", version {self.version}" if self.version else ""
        return f"{self.path}{' (a wrapper)' if self.is_wrapped else ''}{version}"


def _is_script(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


@functools.lru_cache(maxsize=16)
def _output_of(binary: str, flag: str, _changed_at: int) -> str:
    return run([binary, flag]).output


def version_text(binary: str, program: DaemonProgram) -> str:
    return _output_of(binary, program.version_flag, os.stat(binary).st_ctime_ns)


def find(program: DaemonProgram) -> Program:
    name, more = program.name, program.more_path and f":{program.more_path}"
    path = shutil.which(name, path=search_path() + more)
    if path is None:
        return Program(name)
    places = f"{search_path()}:{USUAL_PATH}{more}".split(":")
    namesakes = filter(None, (shutil.which(name, path=place) for place in places))
    binary = next((file for file in namesakes if not _is_script(file)), None)
    if binary is None:
        return Program(name, path)
    version = program.version_pattern.search(version_text(binary, program))
    return Program(name, path, binary, version[1] if version else None)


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
    """When a process started, in seconds since the boot."""
    status = _status(pid)
    return int(status[19]) / os.sysconf("SC_CLK_TCK") if status else None


def handles(pid: int, number: signal.Signals) -> bool:
    """Whether a process has its handler for the signal. A young daemon would still be ended by it."""
    status = _status(pid)
    return not status or bool(int(status[31]) >> (number - 1) & 1)


def _place(pid: int | str) -> int | None:
    """A number for the process's network namespace. Unlike ns/net, this needs no right to trace it."""
    with failure_means_no():
        return os.stat(f"/proc/{pid}/net/dev").st_ino
    return None


def runs_in(pid: int, namespace: str) -> bool:
    """Whether a process is in the namespace, and not in an earlier one of that name."""
    identity = netns.identity(namespace)
    if identity is None:
        return False
    if identity == os.stat("/proc/thread-self/ns/net").st_ino:
        return _place(pid) == _place("thread-self")
    with netns.entered(namespace):
        return _place(pid) == _place("thread-self")


class ProcessTable:
    """Finds daemons in /proc, for when a pid file is lost. An older process is read only once."""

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


def directories_of(known: Iterable[DaemonProgram], settings: DataplaneSettings) -> dict[str, str]:
    """Where these programs' files are, by the option that sets each."""
    return dict(each.directory(settings) for each in known if each.directory) | {
        "external_pids": settings.external_pids
    }
