"""The keeper: a process in a container of its own that starts and signals the daemons for the agent.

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

import msgspec

import l3agent
from l3agent import files, unix_sockets
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import keeper_protocol as protocol
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.daemons.keeper_protocol import KeeperReply
from l3agent.dataplane.daemons.launcher import Command, LocalLauncher
from l3agent.dataplane.daemons.programs import DaemonProgram, ProcessTable, Signature
from l3agent.dataplane.daemons.runtime import directories_of
from l3agent.dataplane.linux import netns
from l3agent.errors import ConfigError, L3AgentError, RefusedCall, failure_means_no, one_line
from l3agent.model.values import Tagged, decode_text

LOG = logging.getLogger(__name__)

_LONGEST_REQUEST = 65536
_RESIGN_TIMEOUT = 5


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
        self._path = protocol.socket_path(settings)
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
            files.remove(self._path)
            # The file takes the socket's mode, so it is never open to others.
            os.fchmod(self.socket.fileno(), 0o600)
            with unix_sockets.address(self._path) as name:
                self.socket.bind(name)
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
            request = msgspec.json.decode(line, type=protocol.KeeperRequest, dec_hook=decode_text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise RefusedCall(f"the keeper, version {l3agent.__version__}, refuses this: {error}") from None
        if request.version != protocol.VERSION:
            raise RefusedCall(f"the keeper, version {l3agent.__version__}, is too old", "replace it")
        for option, directory in self._directories.items():
            if request.directories.get(option) != directory:
                raise RefusedCall(f"the keeper has another {option}", "give it the agent's config")
        return request.question

    def _signature(self, program: str) -> Signature:
        if program not in self._signatures:
            raise RefusedCall(
                f"the keeper, version {l3agent.__version__}, refuses this: {program!a:.40} is no daemon"
            )
        return self._signatures[program]

    def answer(self, peer: unix_sockets.Peer, line: bytes) -> KeeperReply:
        question = self._accepted(peer, line)
        if isinstance(question, protocol.Hello):
            sees_socket = os.path.exists(self._settings.conf["metadata_proxy_socket"])
            return KeeperReply(greeting=protocol.Greeting(l3agent.__version__, self._instance, sees_socket))
        if isinstance(question, protocol.Find):
            return KeeperReply(program=self._launcher.find(self._signature(question.program).program))
        if isinstance(question, protocol.Send):
            signature = self._signature(question.program)
            self._launcher.send(signature, question.pid, signal.Signals[question.signal])
            return KeeperReply()
        if not isinstance(question, Command):
            raise RefusedCall(f"the keeper, version {l3agent.__version__}, refuses this: it is no command")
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
