"""The agent's end of the keeper's socket."""

import signal
from typing import NamedTuple, TypeVar, cast

import msgspec

from l3agent import unix_sockets
from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons import keeper_protocol as protocol
from l3agent.dataplane.daemons.commands import Command
from l3agent.dataplane.daemons.installed import Program, ProgramName
from l3agent.dataplane.daemons.launcher import Launcher
from l3agent.dataplane.daemons.process import Signature
from l3agent.dataplane.daemons.programs import ProgramResult
from l3agent.errors import DataplaneError
from l3agent.model.values import encode_text

T = TypeVar("T")

# Longer than the keeper gives a program.
_PATIENCE = 45
# A keeper that hangs must not hold up the routers that need no daemon.
_GREETING_PATIENCE = 1


class KeeperNews(NamedTuple):
    text: str
    # It is another keeper than the one that last answered.
    is_new: bool


def _given(answer: T | None) -> T:
    if answer is None:
        raise DataplaneError("the keeper's reply lacks the answer", "replace it by one of this version")
    return answer


class KeeperClient(Launcher):
    def __init__(self, settings: DataplaneSettings) -> None:
        self._path, self._directories = protocol.socket_path(settings), protocol.directories(settings)
        self._instance: str | None = None
        self._trouble: str | None = None

    def _ask(self, question: protocol.Question, timeout: float = _PATIENCE) -> protocol.KeeperReply:
        request = protocol.KeeperRequest(protocol.VERSION, self._directories, question)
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
                reply = msgspec.json.decode(replies.readline(), type=protocol.KeeperReply)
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

    def greet(self) -> protocol.Greeting:
        return _given(self._ask(protocol.Hello()).greeting)

    def news(self) -> KeeperNews | None:
        """What has become of the keeper since the last call, if anything."""
        before, trouble = self._instance, self._trouble
        try:
            self._instance = _given(self._ask(protocol.Hello(), _GREETING_PATIENCE).greeting).instance
        except DataplaneError as error:
            self._trouble = str(error)
            return KeeperNews(self._trouble, is_new=False) if self._trouble != trouble else None
        self._trouble = None
        if before != self._instance and (before or trouble):
            return KeeperNews("the keeper has started: starting the daemons that are missing", is_new=True)
        return KeeperNews("the keeper answers again", is_new=False) if trouble else None

    def find(self, name: ProgramName) -> Program:
        return _given(self._ask(protocol.Find(name)).program)

    def run(self, command: Command) -> ProgramResult:
        return _given(self._ask(command).result)

    def send(self, signature: Signature, pid: int, number: signal.Signals) -> None:
        if signature.fits(pid):
            program, name = cast(ProgramName, signature.program), cast(protocol.SignalName, number.name)
            self._ask(protocol.Send(program, pid, name))
