"""The L3 agent that runs on this host, ours or stock, its flags, and the lock that keeps a second away."""

import contextlib
import fcntl
import json
import os
import pwd
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from l3agent import files
from l3agent.errors import ConfigError, L3AgentError, failure_means_no

STOCK_NAME = "neutron-l3-agent"
RECORD = "l3agent.flags"
_FORMAT = 1
# The stock agent puts its command line in its title, and oslo.service's threading backend does so again.
_TITLE = re.compile(rf"{STOCK_NAME}(?: \((?P<first>.*)\)|: master process \[(?P<second>.*)\])", re.DOTALL)
_OUR_ENTRY_POINT = b"l3agent.cli.main"
_LOCK = "l3agent.lock"


class RunningAgent(NamedTuple):
    # None if it has stopped.
    pid: int | None
    ours: bool
    uid: int
    # None if its title does not show them.
    flags: list[str] | None
    # None if this user may not see it.
    directory: str | None

    def __str__(self) -> str:
        name = "l3agent" if self.ours else STOCK_NAME
        return f"{name} (process {self.pid})" if self.pid else f"{name} (as it last ran)"


def _flags_in_title(title: str) -> list[str] | None:
    """The words have been joined, so a value reaches up to the next flag."""
    found = _TITLE.fullmatch(title)
    line = found and re.search(rf"{STOCK_NAME}( -.*)?$", found["first"] or found["second"] or "", re.DOTALL)
    if not line:
        return None
    parts = re.split(r" (?=--?[a-z])", line[1] or "")[1:]
    return [word for part in parts for word in ([part] if re.match(r"[^ ]*=", part) else part.split(" ", 1))]


def _without_interpreter(words: list[str]) -> list[str]:
    if not os.path.basename(words[0]).startswith(("python", "platform-python")):
        return words
    rest = words[1:]
    while rest and rest[0].startswith("-"):
        rest = rest[2:] if rest[0] in ("-W", "-X") else rest[1:]
    return rest or [""]


def _is_our_script(process: Path, script: str) -> bool:
    # The second is for another user's process, whose directories are closed to us.
    for path in (f"{process}/{'root' if os.path.isabs(script) else 'cwd'}/{script}", script):
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    return _OUR_ENTRY_POINT in file.read(4096)
    return False


def _read(process: Path) -> RunningAgent | None:
    words = os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0 ").split("\0")
    program, *flags = _without_interpreter(words)
    known: list[str] | None
    if re.match(rf"{STOCK_NAME}:? ", words[0]):
        ours, known = False, _flags_in_title(words[0])
    elif os.path.basename(program) == STOCK_NAME:
        ours, known = _is_our_script(process, program), flags
    elif os.path.basename(program) == "l3agent" and flags[:1] == ["run"]:
        ours, known = True, flags[1:]
    else:
        return None
    directory = None
    with contextlib.suppress(OSError):
        directory = os.readlink(process / "cwd")
    return RunningAgent(
        int(process.name), ours, psutil.Process(int(process.name)).uids().real, known, directory
    )


def processes(state_path: str | None = None) -> Iterator[Path]:
    """The /proc directories of trusted users' processes, but for this one.

    The real user counts: a set-uid program that anybody can run has root's directory too.
    """
    trusted = _trusted(state_path)
    for process in psutil.process_iter(["uids"]):
        if process.info["uids"] and process.info["uids"].real in trusted and process.pid != os.getpid():
            yield Path("/proc", str(process.pid))


def is_in_this_namespace(process: Path) -> bool:
    # Unlike the namespace's own link, this file of another user's process is open to anybody.
    return (process / "net/dev").stat().st_ino == os.stat("/proc/thread-self/net/dev").st_ino


def agents(state_path: str | None = None) -> Iterator[RunningAgent]:
    """The other L3 agents in this network namespace."""
    for process in processes(state_path):
        with failure_means_no(), contextlib.suppress(psutil.Error):
            if is_in_this_namespace(process) and (agent := _read(process)):
                yield agent


def _trusted(state_path: str | None = None) -> set[int]:
    """The users who may run an agent.

    Anybody can give a process an agent's name. That must neither keep ours from starting, nor choose the
    config that root reads.
    """
    users = {0, os.geteuid()}
    with contextlib.suppress(KeyError):
        users.add(pwd.getpwnam("neutron").pw_uid)
    for path in filter(None, ("/etc/neutron", state_path)):
        with failure_means_no():
            users.add(os.stat(path).st_uid)
    return users


def find() -> RunningAgent | None:
    """This host's agent. Of the stock agent's processes, one that shows its flags."""
    return min(agents(), key=lambda agent: (agent.flags is None, agent.pid), default=None)


def remember(state_path: str) -> None:
    """Leave this agent's flags for the commands that run once it has stopped, such as `handback`."""
    with contextlib.suppress(OSError):
        if agent := _read(Path("/proc", str(os.getpid()))):
            record = {"format": _FORMAT, "flags": agent.flags, "directory": agent.directory}
            files.write(os.path.join(os.path.abspath(state_path), RECORD), json.dumps(record))


def forget(state_path: str) -> None:
    Path(state_path, RECORD).unlink(missing_ok=True)


def last(state_path: str) -> RunningAgent | None:
    with (
        contextlib.suppress(OSError, ValueError, KeyError, TypeError),
        Path(state_path, RECORD).open() as file,
    ):
        record, uid = json.load(file), os.fstat(file.fileno()).st_uid
        if uid in _trusted() and record["format"] == _FORMAT:
            return RunningAgent(
                None, True, uid, [str(word) for word in record["flags"]], str(record["directory"])
            )
    return None


def stock_agent(state_path: str) -> RunningAgent | None:
    return next((agent for agent in agents(state_path) if not agent.ours), None)


def _unusable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"[DEFAULT] state_path: cannot use {path} ({error.strerror})")


def try_writing(directory: Path) -> None:
    """Raise OSError unless the directory takes a file, or can be made. Nothing is left there."""
    nearest = next(place for place in (directory, *directory.absolute().parents) if os.path.lexists(place))
    tempfile.TemporaryFile(dir=nearest).close()


def check(state_path: str) -> None:
    """Raise what would keep the agent from using `state_path`, without changing it."""
    path = Path(state_path)
    try:
        try_writing(path)
        path /= _LOCK
        if os.path.lexists(path):
            open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW)).close()
    except OSError as error:
        raise _unusable(path, error) from None


def _open_lock(state_path: str) -> IO[str]:
    """A command run as root must leave nothing that the agent's own user cannot open."""
    check(state_path)
    path = Path(state_path, _LOCK)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644))
    except OSError as error:
        raise _unusable(path, error) from None


def claim(state_path: str, *, beside_stock: bool = False) -> IO[str]:
    """The claim lasts until the file is closed."""
    lock = _open_lock(state_path)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise L3AgentError("another l3agent is running on this host", "stop it first") from None
    if not beside_stock and (stock := stock_agent(state_path)):
        lock.close()
        raise L3AgentError(f"{STOCK_NAME} is running on this host (process {stock.pid})", "stop it first")
    return lock
