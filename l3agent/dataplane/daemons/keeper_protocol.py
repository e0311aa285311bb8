"""What the agent may ask of the keeper, and the agent's end of its socket: a line of JSON each way.

A keeper outlives many versions of the agent. So a released request keeps its name, its fields and the command
line that it stands for.
"""

import logging
import signal
from typing import Annotated, Literal, TypeVar, cast

import msgspec
from msgspec import Meta

from l3agent import unix_sockets
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons.launcher import Command, Launcher
from l3agent.dataplane.daemons.programs import DaemonProgram, Program, ProgramResult, Signature
from l3agent.errors import DataplaneError
from l3agent.model.values import FeatureValue, Tagged, Value, encode_text

LOG = logging.getLogger(__name__)

VERSION = 1
SignalName = Literal["SIGHUP", "SIGTERM", "SIGKILL", "SIGUSR1", "SIGSTOP", "SIGCONT"]
T = TypeVar("T")
# Longer than the keeper gives a program.
_TIMEOUT = 45
# A keeper that hangs must not hold up the routers that need no daemon.
_GREETING_TIMEOUT = 1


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
