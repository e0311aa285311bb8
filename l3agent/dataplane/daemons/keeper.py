"""The keeper, a process in a container of its own that runs the daemons, and the agent's way to it.

A keeper outlives many versions of the agent. So a released request keeps its name, its fields and the command
line that it stands for.

It holds no state, as the daemons are found by their files and in /proc.
"""

import contextlib
import fcntl
import logging
import os
import signal
import socket
import socketserver
import uuid
from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar, cast

import msgspec
from msgspec import Meta

import l3agent
from l3agent import files, unix_sockets
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.daemons.daemon import Command, Launcher, LocalLauncher
from l3agent.dataplane.daemons.programs import (
    DaemonProgram,
    ProcessTable,
    Program,
    ProgramResult,
    Signature,
    directories_of,
)
from l3agent.dataplane.linux import netns
from l3agent.errors import ConfigError, DataplaneError, L3AgentError, RefusedCall, failure_means_no, one_line
from l3agent.model.values import FeatureValue, Tagged, Value, decode_text, encode_text

LOG = logging.getLogger(__name__)
VERSION = 1
SignalName = Literal["SIGHUP", "SIGTERM", "SIGKILL", "SIGUSR1", "SIGSTOP", "SIGCONT"]
T = TypeVar("T")
# Longer than the keeper gives a program.
_TIMEOUT = 45
# A keeper that hangs must not hold up the routers that need no daemon.
_GREETING_TIMEOUT = 1
_KEEPER = f"the keeper, version {l3agent.__version__},"
_LONGEST_REQUEST = 65536
_RESIGN_TIMEOUT = 5


class Hello(FeatureValue, frozen=True):
    pass


class Find(FeatureValue, frozen=True):
    program: str


class Send(FeatureValue, frozen=True):
    program: str
    pid: Annotated[int, Meta(ge=2, lt=2**31)]
    signal: SignalName


class KeeperRequest(Value, frozen=True):
    version: int
    # As the agent has them. The keeper only compares them with its own.
    directories: dict[str, str]
    # One of those three, or a `Command`.
    question: Tagged


class Greeting(Value, frozen=True):
    release: str
    # Differs from one start of the keeper to the next.
    instance: str
    sees_metadata_socket: bool


class KeeperReply(Value, frozen=True, omit_defaults=True):
    error: str | None = None
    remedy: str | None = None
    greeting: Greeting | None = None
    program: Program | None = None
    result: ProgramResult | None = None


def socket_path(settings: DataplaneSettings) -> str:
    return f"{settings.keeper_path}/l3agent-keeper.sock"


def _given(answer: T | None) -> T:
    if answer is None:
        raise DataplaneError("the keeper's reply lacks the answer", "replace it by one of this version")
    return answer


class KeeperClient(Launcher):
    """The agent's end of the keeper's socket."""

    def __init__(self, settings: DataplaneSettings, directories: dict[str, str]) -> None:
        self._path, self._directories = socket_path(settings), directories
        self._instance: str | None = None
        self._trouble: str | None = None

    def _ask(self, question: FeatureValue, timeout: float = _TIMEOUT) -> KeeperReply:
        request = KeeperRequest(VERSION, self._directories, question)
        try:
            with (
                unix_sockets.connect(self._path, timeout) as connection,
                connection.makefile("rb") as replies,
            ):
                if unix_sockets.peer(connection).uid != 0:
                    raise DataplaneError(
                        f"what listens on {self._path} is not root", "run the keeper as root"
                    )
                if unix_sockets.peer(connection).pid == 0:
                    raise DataplaneError(
                        "the keeper's processes are hidden", "give the agent the host's pids"
                    )
                connection.sendall(msgspec.json.encode(request, enc_hook=encode_text) + b"\n")
                reply = msgspec.json.decode(replies.readline(), type=KeeperReply)
        except (FileNotFoundError, ConnectionRefusedError):
            raise DataplaneError(
                f"no keeper listens on {self._path}",
                "start `l3agent keeper`, and share that directory with it",
            ) from None
        except TimeoutError:
            raise DataplaneError("the keeper does not answer", "see its log") from None
        except (OSError, msgspec.DecodeError) as error:
            raise DataplaneError(f"the keeper broke off its answer ({error})", "see its log") from None
        if reply.error:
            raise DataplaneError(reply.error, reply.remedy)
        return reply

    def greet(self) -> Greeting:
        return _given(self._ask(Hello()).greeting)

    def is_new(self) -> bool:
        """Whether another keeper answers than the last that did. What has become of the keeper is logged."""
        before, trouble = self._instance, self._trouble
        try:
            self._instance = _given(self._ask(Hello(), _GREETING_TIMEOUT).greeting).instance
        except DataplaneError as error:
            self._trouble = str(error)
            if self._trouble != trouble:
                LOG.warning("%s", error)
            return False
        self._trouble = None
        if is_new := before != self._instance and bool(before or trouble):
            LOG.warning("The keeper has started: starting the daemons that are missing")
        elif trouble:
            LOG.warning("The keeper answers again")
        return is_new

    def find(self, program: DaemonProgram) -> Program:
        return _given(self._ask(Find(program.name)).program)

    def run(self, command: Command) -> ProgramResult:
        return _given(self._ask(command).result)

    def send(self, signature: Signature, pid: int, number: signal.Signals) -> None:
        if signature.fits(pid):
            self._ask(Send(signature.program.name, pid, cast(SignalName, number.name)))


class _KeeperHandler(socketserver.StreamRequestHandler):
    timeout = 10
    server: "Keeper"

    def handle(self) -> None:
        # The agent may be killed at any time.
        with contextlib.suppress(OSError):
            line = self.rfile.readline(_LONGEST_REQUEST)
            try:
                reply = self.server.answer(unix_sockets.peer(self.connection), line)
            except L3AgentError as error:
                LOG.warning("%s", error)
                reply = KeeperReply(error=error.cause, remedy=error.remedy)
            except Exception as error:
                LOG.exception("A request failed unexpectedly")
                reply = KeeperReply(error=one_line(error))
            self.wfile.write(msgspec.json.encode(reply) + b"\n")


class Keeper(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, settings: DataplaneSettings, known: Sequence[DaemonProgram]) -> None:
        self._settings, self._launcher = settings, LocalLauncher(settings)
        self._instance = uuid.uuid4().hex
        self._path = socket_path(settings)
        # It signals only the daemons whose configs are in its own directories.
        self._signatures = {
            each.name: Signature(each, each.marker(settings)) for each in known if each.marker
        }
        self._directories = directories_of(known, settings)
        super().__init__(self._path, _KeeperHandler)

    def server_bind(self) -> None:
        directory = os.path.dirname(self._path)
        try:
            os.makedirs(directory, exist_ok=True)
            # Held until the process ends.
            fcntl.flock(os.open(directory, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            unix_sockets.bind(self.socket, self._path)
        except BlockingIOError:
            raise L3AgentError(f"another keeper serves {directory}", "stop it first") from None
        except OSError as error:
            raise ConfigError(
                f"[l3agent] keeper_path: cannot listen on {self._path} ({error.strerror})"
            ) from None

    def _accepted(self, peer: unix_sockets.Peer, line: bytes) -> Tagged:
        if peer.uid != 0:
            raise RefusedCall("the keeper answers only root")
        if peer.pid == 0:
            raise RefusedCall("the agent's processes are hidden", "give the keeper the host's pids")
        try:
            request = msgspec.json.decode(line, type=KeeperRequest, dec_hook=decode_text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise RefusedCall(f"{_KEEPER} refuses this: {error}") from None
        if request.version != VERSION:
            raise RefusedCall(f"{_KEEPER} is too old", "replace it")
        for option, directory in self._directories.items():
            if request.directories.get(option) != directory:
                raise RefusedCall(f"the keeper has another {option}", "give it the agent's config")
        return request.question

    def _signature(self, program: str) -> Signature:
        if program not in self._signatures:
            raise RefusedCall(f"{_KEEPER} refuses this: {program!a:.40} is no daemon")
        return self._signatures[program]

    def answer(self, peer: unix_sockets.Peer, line: bytes) -> KeeperReply:
        question = self._accepted(peer, line)
        if isinstance(question, Hello):
            sees_socket = os.path.exists(self._settings.conf["metadata_proxy_socket"])
            return KeeperReply(greeting=Greeting(l3agent.__version__, self._instance, sees_socket))
        if isinstance(question, Find):
            return KeeperReply(program=self._launcher.find(self._signature(question.program).program))
        if isinstance(question, Send):
            signature = self._signature(question.program)
            self._launcher.send(signature, question.pid, signal.Signals[question.signal])
            return KeeperReply()
        if not isinstance(question, Command):
            raise RefusedCall(f"{_KEEPER} refuses this: it is no command")
        if (not question.program or question.program.runs_in_namespace) and not netns.exists(
            question.namespace
        ):
            raise RefusedCall(
                f"the keeper does not see {question.namespace}",
                f"mount the host's {netns.DIRECTORY} in both containers, with shared propagation",
            )
        result = self._launcher.run(question)
        LOG.log(
            logging.INFO if question.starts_daemon else logging.DEBUG,
            "%s: status %d",
            question,
            result.status,
        )
        return KeeperReply(result=result)

    def resign(self) -> None:
        """End the daemons that must not be killed along with this container, if they would be."""
        own = files.read("/proc/self/cgroup")
        ending = [each for each in self._signatures.values() if each.program.ends_with_keeper]
        table = ProcessTable(signature.program for signature in ending)
        found = [(each, pid) for each in ending for pid in table.candidates(each) if _cgroup(pid) == own]
        for signature, pid in found:
            self._launcher.send(signature, pid, signal.SIGTERM)
        programs.until(lambda: not any(signature.fits(pid) for signature, pid in found), _RESIGN_TIMEOUT)


def _cgroup(pid: int) -> str | None:
    with failure_means_no():
        return files.read(f"/proc/{pid}/cgroup")
    return None
