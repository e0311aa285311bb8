"""The L3 agent that runs on this host, ours or stock, and the flags that it was given."""

import contextlib
import json
import os
import pwd
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

STOCK_NAME = "neutron-l3-agent"
RECORD = "l3agent.flags"
_FORMAT = 1

# The stock agent puts its command line in its title, and oslo.service's threading backend does so again.
_TITLE = re.compile(rf"{STOCK_NAME}(?: \((?P<first>.*)\)|: master process \[(?P<second>.*)\])", re.DOTALL)
_OUR_ENTRY_POINT = b"l3agent.cli.main"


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
    uid = int(re.findall(r"(?m)^Uid:\s+(\d+)", (process / "status").read_text(errors="replace"))[0])
    directory = None
    with contextlib.suppress(OSError):
        directory = os.readlink(process / "cwd")
    return RunningAgent(int(process.name), ours, uid, known, directory)


def agents() -> Iterator[RunningAgent]:
    """The others in this network namespace, as far as the pid namespace shows them."""
    # Unlike the namespace's own link, this file of another user's process is open to anybody.
    here = os.stat("/proc/thread-self/net/dev").st_ino
    for process in Path("/proc").iterdir():
        if process.name.isdigit() and int(process.name) != os.getpid():
            with contextlib.suppress(OSError):
                if (process / "net/dev").stat().st_ino == here and (agent := _read(process)):
                    yield agent


def _trusted() -> set[int]:
    """Anybody can give a process the agent's name, and must not choose the config that root then reads."""
    users = {0, os.geteuid()}
    with contextlib.suppress(KeyError):
        users.add(pwd.getpwnam("neutron").pw_uid)
    with contextlib.suppress(OSError):
        users.add(os.stat("/etc/neutron").st_uid)
    return users


def find() -> RunningAgent | None:
    """Of the stock agent's processes, one that shows its flags."""
    trusted = _trusted()
    candidates = (agent for agent in agents() if agent.uid in trusted)
    return min(candidates, key=lambda agent: (agent.flags is None, agent.pid), default=None)


def remember(state_path: str) -> None:
    """Leave this agent's flags for the commands that run once it has stopped, such as `handback`."""
    with contextlib.suppress(OSError):
        if agent := _read(Path("/proc", str(os.getpid()))):
            draft = Path(state_path, f"{RECORD}.new")
            draft.unlink(missing_ok=True)
            with draft.open("x") as file:
                json.dump({"format": _FORMAT, "flags": agent.flags, "directory": agent.directory}, file)
            draft.replace(Path(state_path, RECORD))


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
