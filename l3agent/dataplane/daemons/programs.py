"""Running other programs, which inherit nothing of this process."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from l3agent.errors import DataplaneError

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TIMEOUT = 30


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
    """Run it in this thread's network namespace, and wait until it has ended or become a daemon."""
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
