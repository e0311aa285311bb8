"""One daemon: finding, starting and signalling it. A pid is only a hint: the command line decides."""

import dataclasses
import os
import signal
from collections.abc import Iterable

from l3agent import files
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.launcher import Command, Launcher
from l3agent.dataplane.daemons.programs import ProcessTable, Signature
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
        """The pids of all its processes, whatever the pid file says, oldest first."""
        known = {*self.table.candidates(self.signature), self.pid()}
        starts = {pid: programs.started_at(pid) for pid in known if pid and self.signature.fits(pid)}
        return [pid for _, pid in sorted((start, pid) for pid, start in starts.items() if start is not None)]

    def start(self, command: Command) -> None:
        """Start a daemon that writes its pid file itself."""
        files.remove(self.pid_file)
        self.launcher.require(command, f"{self.signature.program.name} did not start")
        if not programs.until(self.pid, START_TIMEOUT):
            raise DataplaneError(f"{self.signature.program.name} ended as it started; see the system log")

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
        if not programs.until(lambda: all(map(programs.has_ended, pids)), _STOP_TIMEOUT):
            raise DataplaneError(f"{self.signature.program.name} (pid {pids[0]}) does not end")


@dataclasses.dataclass(frozen=True, slots=True)
class ManagedDaemon(Daemon):
    """A daemon that has one config file, writes its own pid file, and reloads on SIGHUP."""

    config: str

    @property
    def loaded_file(self) -> str:
        """It has the digest of the config that the process has, so that a crash loses no reload."""
        return f"{self.config}.loaded"

    def has_loaded(self, text: str) -> bool:
        return files.read(self.loaded_file) == state_files.digest(text)

    def note_loaded(self, text: str) -> None:
        state_files.write(self.loaded_file, state_files.digest(text))

    def plan(
        self, text: str, start: Command, check: Command | None = None, mode: int = 0o644
    ) -> list[Change]:
        """Start it, or have it load this config. `check` tries the config's draft first."""
        what, pid = self.signature.program.name, self.pid()
        running = pid if pid and programs.runs_in(pid, start.namespace) else None

        def try_draft() -> None:
            if check:
                self.launcher.require(check, f"{what} refused its new config")

        def load() -> None:
            files.remove(self.loaded_file)
            if files.read(self.config) != text:
                state_files.write(self.config, text, mode, try_draft)
            if running:
                programs.until(lambda: programs.handles(running, signal.SIGHUP), 1)
                self.send(running, signal.SIGHUP)
            else:
                self.kill()
                state_files.make_directory(os.path.dirname(self.pid_file))
                self.start(start)
            self.note_loaded(text)

        if running and files.read(self.config) == text and self.has_loaded(text):
            return []
        return [Change("change" if running else "add", "daemon", what, load)]

    def plan_removal(self) -> list[Change]:
        """Kill it, and remove its files."""

        def remove() -> None:
            self.kill()
            files.remove(self.loaded_file)
            files.remove(self.config)

        is_there = os.path.exists(self.config) or os.path.exists(self.pid_file)
        return [Change("remove", "daemon", self.signature.program.name, remove)] if is_there else []
