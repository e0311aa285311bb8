"""One daemon: finding, starting and signalling it. A pid is only a hint: the command line decides."""

import dataclasses
import signal
from collections.abc import Iterable

from l3agent import files
from l3agent.dataplane.daemons import process, programs
from l3agent.dataplane.daemons.commands import Command
from l3agent.dataplane.daemons.launcher import Launcher
from l3agent.dataplane.daemons.process import ProcessTable, Signature
from l3agent.errors import DataplaneError

START_TIMEOUT = 10
_STOP_TIMEOUT = 5


@dataclasses.dataclass(frozen=True, slots=True)
class Daemon:
    table: ProcessTable
    launcher: Launcher
    signature: Signature
    pid_file: str

    def pid(self) -> int | None:
        """The pid in the pid file, if that is this daemon."""
        text = (files.read(self.pid_file) or "").strip()
        if text.isascii() and text.isdigit() and len(text) < 10 and self.signature.fits(int(text)):
            return int(text)
        return None

    def processes(self) -> list[int]:
        """All of them, whatever the pid file says, oldest first."""
        known = {*self.table.candidates(self.signature), self.pid()}
        starts = {pid: process.started_at(pid) for pid in known if pid and self.signature.fits(pid)}
        return [pid for _, pid in sorted((start, pid) for pid, start in starts.items() if start is not None)]

    def start(self, command: Command) -> None:
        """For daemons that write their pid file themselves."""
        files.remove(self.pid_file)
        self.launcher.require(command, f"{self.signature.program} did not start")
        if not programs.until(self.pid, START_TIMEOUT):
            raise DataplaneError(f"{self.signature.program} ended as it started; see the system log")

    def send(self, pid: int, number: signal.Signals) -> None:
        self.launcher.send(self.signature, pid, number)

    def retire(self, pid: int, number: signal.Signals) -> None:
        """Ask for a graceful end. Kill scripts often know only HUP, 9 and 15."""
        try:
            self.send(pid, number)
        except DataplaneError:
            self.send(pid, signal.SIGTERM)

    def ended(self, pids: Iterable[int]) -> bool:
        return not any(map(self.signature.fits, pids))

    def kill(self) -> None:
        # One of them may fork between the listing and its signal.
        for _ in range(2):
            self._kill(self.processes())
        files.remove(self.pid_file)

    def _kill(self, pids: list[int]) -> None:
        for pid in pids:
            self.send(pid, signal.SIGKILL)
        # The command line goes before the sockets and locks do.
        if not programs.until(lambda: all(map(process.has_ended, pids)), _STOP_TIMEOUT):
            raise DataplaneError(f"{self.signature.program} (pid {pids[0]}) does not end")
