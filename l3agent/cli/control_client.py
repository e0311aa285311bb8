"""The commands' end of the control socket. It imports little, so that they start quickly."""

import json
import os
from collections.abc import Sequence
from typing import Any

from l3agent import unix_sockets
from l3agent.admin.control_protocol import SOCKET, VERSION
from l3agent.cli import invocation
from l3agent.errors import L3AgentError


class NotRunning(L3AgentError):
    """Nothing listens on the control socket."""


class ControlClient:
    def __init__(self, flags: Sequence[str]) -> None:
        self._directory = invocation.choose(flags).state_path()

    def ask(self, command: str, timeout: float = 60, **arguments: object) -> Any:
        path = os.path.join(self._directory, SOCKET)
        request = json.dumps({"version": VERSION, "command": command, "arguments": arguments})
        try:
            with unix_sockets.connect(path, timeout) as connection:
                connection.sendall(request.encode() + b"\n")
                with connection.makefile("rb") as replies:
                    line = replies.readline()
        except (FileNotFoundError, ConnectionRefusedError):
            raise NotRunning(f"no agent is running (nothing listens on {path})") from None
        except PermissionError:
            raise L3AgentError(f"may not open {path}", "run this as root or as the agent's user") from None
        except TimeoutError:
            raise L3AgentError(f"the agent did not answer within {timeout:g} s", "see its log") from None
        except OSError as error:
            raise L3AgentError(f"cannot ask the agent at {path}: {error.strerror}") from None
        if not line.endswith(b"\n"):
            raise NotRunning("the agent stopped before it answered")
        reply = json.loads(line)
        if "error" in reply:
            raise L3AgentError(reply["error"])
        return reply["result"]
