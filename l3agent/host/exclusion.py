"""One L3 agent to a host."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import IO

from l3agent.errors import ConfigError, L3AgentError
from l3agent.host import running

_LOCK = "l3agent.lock"


def stock_agent(state_path: str) -> running.RunningAgent | None:
    return next((agent for agent in running.agents(state_path) if not agent.ours), None)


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
        raise L3AgentError(
            f"{running.STOCK_NAME} is running on this host (process {stock.pid})", "stop it first"
        )
    return lock
