"""The agent's end of the control socket."""

import contextlib
import logging
import os
import socket
import socketserver
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from l3agent import admin, unix_sockets
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.model.values import decode_text, encode_text
from l3agent.threads import WatchedThreads

# It need not poll: `close` wakes it.
_POLL_SECONDS = 3600
LOG = logging.getLogger(__name__)
_LONGEST_REQUEST = 65536
_TIMEOUT = 10
_BAD_REQUEST = (msgspec.DecodeError, UnicodeError, RecursionError)


def call_checked(name: str, command: Callable[..., object], given: Mapping[str, Any]) -> object:
    """Run a command with plain arguments, which its annotations check."""
    hints = typing.get_type_hints(command, include_extras=True)
    del hints["return"]
    if hints.keys() != given.keys():
        raise L3AgentError(f"{name} takes the arguments ({', '.join(hints)})")
    try:
        arguments = {key: msgspec.convert(given[key], hints[key], dec_hook=decode_text) for key in hints}
    except _BAD_REQUEST as error:
        raise L3AgentError(f"the agent refuses this request: {error}") from None
    return command(**arguments)


class ServerThread(socketserver.ThreadingMixIn, socketserver.TCPServer):
    """A `socketserver` server on a thread of its own."""

    daemon_threads, request_queue_size = True, 64
    _serving = False

    def start(self, threads: WatchedThreads, name: str) -> None:
        self._serving = True
        threads.start(name, lambda: self.serve_forever(_POLL_SECONDS))

    def handle_error(self, request: object, client_address: object) -> None:
        """Handlers answer for their own errors. What is left is a client that went away."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        if self._serving:
            self.shutdown()
        self.server_close()


class _Request(msgspec.Struct):
    version: int
    command: str
    arguments: dict[str, Any] = {}


class _CommandHandler(socketserver.StreamRequestHandler):
    timeout = _TIMEOUT
    server: "ControlSocket"

    def handle(self) -> None:
        line = self.rfile.readline(_LONGEST_REQUEST)
        try:
            if unix_sockets.peer(self.connection).uid not in (0, os.geteuid()):
                raise L3AgentError("only root and the agent's user may ask it")
            reply = msgspec.json.encode({"result": self.server.answer(line)}, enc_hook=encode_text)
        except Exception as error:
            if not isinstance(error, L3AgentError):
                LOG.exception("A command failed unexpectedly")
            reply = msgspec.json.encode({"error": one_line(error)})
        self.wfile.write(reply + b"\n")


class ControlSocket(ServerThread):
    """Each command's annotations check its arguments. The caller must hold the host's claim."""

    address_family = socket.AF_UNIX

    def __init__(self, directory: str, commands: Mapping[str, Callable[..., object]]) -> None:
        self._commands, self._path = commands, os.path.join(directory, admin.SOCKET)
        try:
            super().__init__(("", 0), _CommandHandler)
        except OSError as error:
            raise ConfigError(
                f"[DEFAULT] state_path: cannot listen on {self._path} ({error.strerror})"
            ) from None

    def server_bind(self) -> None:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        unix_sockets.bind(self.socket, self._path)

    def answer(self, line: bytes) -> object:
        try:
            request = msgspec.json.decode(line, type=_Request)
            command = self._commands.get(request.command)
            if request.version != admin.VERSION or command is None:
                raise L3AgentError("the running agent is of another version than this command: restart it")
        except _BAD_REQUEST as error:
            raise L3AgentError(f"the agent refuses this request: {error}") from None
        return call_checked(request.command, command, request.arguments)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        super().close()
