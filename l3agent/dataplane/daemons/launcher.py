"""Starting and signalling the daemons, in this process or through the keeper."""

import abc
import contextlib
import os
import signal

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons import installed, programs
from l3agent.dataplane.daemons.commands import Command
from l3agent.dataplane.daemons.installed import Program, ProgramName
from l3agent.dataplane.daemons.keepalived_config import SHELL
from l3agent.dataplane.daemons.process import Signature
from l3agent.dataplane.daemons.programs import ProgramResult
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError

# A container keeps its name for a moment after its process has ended.
_NAME_IN_USE, _NAME_PATIENCE = "already in use", 10
# Kill scripts do not know these, and a pause is none of a container engine's business.
_UNSCRIPTED = (signal.SIGSTOP, signal.SIGCONT)


class Launcher(abc.ABC):
    @abc.abstractmethod
    def find(self, name: ProgramName) -> Program: ...

    @abc.abstractmethod
    def run(self, command: Command) -> ProgramResult:
        """Wait until it has ended or become a daemon."""

    @abc.abstractmethod
    def send(self, signature: Signature, pid: int, number: signal.Signals) -> None:
        """Nothing is sent to a process that lacks the signature."""

    def require(self, command: Command, failure: str) -> None:
        result = self.run(command)
        if result.status:
            raise DataplaneError(f"{failure}: {result.reason}")


class LocalLauncher(Launcher):
    def __init__(self, settings: DataplaneSettings) -> None:
        self._settings = settings

    def find(self, name: ProgramName) -> Program:
        return installed.find(name)

    def run(self, command: Command) -> ProgramResult:
        arguments = command.arguments(self._settings)
        if command.program is None:
            return _run_in(command.namespace, [SHELL, *arguments])
        program = self.find(command.program)
        path = program.require()
        if command.starts_daemon and program.is_wrapped:
            return _run_wrapper(command, [path, *arguments])
        if program.binary is None:
            # There is nothing here to check a config with. The daemon's start will tell.
            return ProgramResult(0, "")
        words = [command.program if command.starts_daemon else program.binary, *arguments]
        if command.starts_daemon and program.has_bfd:
            # Or it claims the host's one /run/bfd.pid, and gives up if another keepalived has that.
            words.append("--no_bfd")
        if command.program == "haproxy":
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
            script = f"{self._settings.kill_scripts_path}/{signature.service}-kill"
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

    programs.until(has_its_name, _NAME_PATIENCE)
    return results[-1]
