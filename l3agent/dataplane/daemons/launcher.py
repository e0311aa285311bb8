"""Starting and signalling the daemons, in this process or through the keeper."""

import abc
import contextlib
import os
import signal
from typing import Annotated, ClassVar

from msgspec import Meta

from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.daemons.programs import DaemonProgram, Program, ProgramResult, Signature
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.model import components
from l3agent.model.values import FeatureValue
from l3agent.state.network import TRIAL_NAMESPACE

# A container keeps its name for a moment after its process has ended.
_NAME_IN_USE, _NAME_TIMEOUT = "already in use", 10
# Kill scripts do not know these, and a pause is none of a container engine's business.
_UNSCRIPTED = (signal.SIGSTOP, signal.SIGCONT)


SHELL = "/bin/sh"
_Namespace = Annotated[str, Meta(pattern=rf"^({components.PATTERN.pattern}|{TRIAL_NAMESPACE.pattern})\Z")]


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
