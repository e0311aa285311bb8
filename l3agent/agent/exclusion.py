"""One L3 agent to a host."""

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import IO

from l3agent.errors import ConfigError, L3AgentError

STOCK_NAME = "neutron-l3-agent"


def _is_stock(command_line: bytes) -> bool:
    """The stock agent rewrites its command line, so its arguments may be one string."""
    words = [
        os.path.basename(w).rstrip(":") for w in re.split(r"[\0 ]", command_line.decode(errors="replace"))
    ]
    if words[0].startswith("python"):
        words = [word for word in words[1:] if not word.startswith("-")]
    return words[:1] == [STOCK_NAME]


def running_by_stock_name() -> int | None:
    """The pid of such an agent in this network namespace, if the pid namespace shows it."""
    # Unlike the namespace's own link, this file of another user's process is open to anybody.
    here = os.stat("/proc/thread-self/net/dev").st_ino
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit() and int(entry.name) != os.getpid():
            with contextlib.suppress(OSError):
                if _is_stock((entry / "cmdline").read_bytes()) and (entry / "net/dev").stat().st_ino == here:
                    return int(entry.name)
    return None


def _open_lock(state_path: str) -> IO[str]:
    """A command run as root must leave nothing that the agent's own user cannot open."""
    path = Path(state_path, "l3agent.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644))
    except OSError as error:
        raise ConfigError(f"[DEFAULT] state_path: cannot use {path} ({error.strerror})") from None


def claim(state_path: str, *, beside_stock: bool = False) -> IO[str]:
    """The claim lasts until the file is closed."""
    lock = _open_lock(state_path)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise L3AgentError("another l3agent is running on this host: stop it first") from None
    if not beside_stock and (pid := running_by_stock_name()):
        lock.close()
        raise L3AgentError(f"{STOCK_NAME} is running on this host (process {pid}): stop it first")
    return lock
