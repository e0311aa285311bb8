"""One daemon: finding, starting and signalling it, in this process or through the keeper.

A pid is only a hint: the command line decides.
"""

import abc
import contextlib
import dataclasses
import os
import signal
from collections.abc import Iterable
from typing import Annotated, ClassVar

from msgspec import Meta

from l3agent import files
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.programs import DaemonProgram, ProcessTable, Program, ProgramResult, Signature
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.model import components
from l3agent.model.values import FeatureValue
from l3agent.state.namespace import Change
from l3agent.state.network import TRIAL_NAMESPACE

# A container keeps its name for a moment after its process has ended.
_NAME_IN_USE, _NAME_TIMEOUT = "already in use", 10
# Kill scripts do not know these, and a pause is none of a container engine's business.
_UNSCRIPTED = (signal.SIGSTOP, signal.SIGCONT)
SHELL = "/bin/sh"
_Namespace = Annotated[str, Meta(pattern=rf"^({components.PATTERN.pattern}|{TRIAL_NAMESPACE.pattern})\Z")]
START_TIMEOUT = 10
_STOP_TIMEOUT = 5


class Command(FeatureValue, frozen=True):
    """The base of everything that is run for a daemon.

    A command holds only ids and numbers. Whoever runs it makes the command line from its own config, so the
    keeper can take these from the agent without being handed a program, a path or an argument.
    """

    # None for one of our own scripts.
    program: ClassVar[DaemonProgram | None] = None
    # Only a daemon's start goes through a deployer's wrapper, which would make a daemon of anything.
    starts_daemon: ClassVar[bool] = False

    namespace: _Namespace

    @property
    def router_id(self) -> str:
        return self.namespace.partition("-")[2]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        raise NotImplementedError

    def process_tag(self) -> str:
        """The name that some wrappers give their container."""
        assert self.program
        return f"{self.program.service or self.program.name}-{self.router_id}"


class Launcher(abc.ABC):
    @abc.abstractmethod
    def find(self, program: DaemonProgram) -> Program: ...

    @abc.abstractmethod
    def run(self, command: Command) -> ProgramResult:
        """Run a command, and wait until it has ended or become a daemon."""

    @abc.abstractmethod
    def send(self, signature: Signature, pid: int, number: signal.Signals) -> None:
        """Signal a process, if it has the signature."""

    def require(self, command: Command, failure: str) -> None:
        result = self.run(command)
        if result.status:
            raise DataplaneError(f"{failure}: {result.reason}")


class LocalLauncher(Launcher):
    def __init__(self, settings: DataplaneSettings) -> None:
        self._settings = settings

    def find(self, program: DaemonProgram) -> Program:
        return programs.find(program)

    def run(self, command: Command) -> ProgramResult:
        arguments = command.arguments(self._settings)
        if command.program is None:
            return _run_in(command.namespace, [SHELL, *arguments])
        program = self.find(command.program)
        path = program.require(command.program)
        if command.starts_daemon and program.is_wrapped:
            return _run_wrapper(command, [path, *arguments])
        if program.binary is None:
            # There is nothing here to check a config with. The daemon's start will tell.
            return ProgramResult(0, "")
        words = [program.name if command.starts_daemon else program.binary, *arguments]
        if command.starts_daemon:
            words += command.program.start_flags(programs.version_text(program.binary, command.program))
        if not command.program.runs_in_namespace:
            return programs.run(words)
        return _run_in(command.namespace, words)

    def send(self, signature: Signature, pid: int, number: signal.Signals) -> None:
        try:
            # Held across the check, so that the pid cannot pass to another process.
            handle = os.pidfd_open(pid)
        except ProcessLookupError:
            return
        try:
            if not signature.fits(pid):
                return
            service = signature.program.service or signature.program.name
            script = f"{self._settings.kill_scripts_path}/{service}-kill"
            if number not in _UNSCRIPTED and self._settings.kill_scripts_path and os.path.isfile(script):
                word = "HUP" if number == signal.SIGHUP else str(int(number))
                result = programs.run([script, word, str(pid)])
                if result.status and signature.fits(pid):
                    raise DataplaneError(f"{script} failed: {result.reason}")
            else:
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(handle, number)
        finally:
            os.close(handle)


def _run_in(namespace: str, words: list[str], tag: str = "") -> ProgramResult:
    if not netns.exists(namespace):
        raise DataplaneError(f"the namespace {namespace} is missing")
    with netns.entered(namespace):
        return programs.run(words, tag)


def _run_wrapper(command: Command, words: list[str]) -> ProgramResult:
    results = []

    def has_its_name() -> bool:
        results.append(_run_in(command.namespace, words, command.process_tag()))
        return not (results[-1].status and _NAME_IN_USE in results[-1].output)

    programs.until(has_its_name, _NAME_TIMEOUT)
    return results[-1]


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
        """The file with the digest of the loaded config, so that a crash loses no reload."""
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
