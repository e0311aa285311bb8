"""The commands' end of the control socket. It imports little, so that they start quickly."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from oslo_config import cfg

from l3agent.config import ini, options
from l3agent.errors import ConfigError, L3AgentError, one_line

# One JSON line each way, with this version in the request.
VERSION = 1
SOCKET = "l3agent.sock"
_USUAL_FILES = ("/etc/neutron/neutron.conf", "/etc/neutron/l3_agent.ini")


class NotRunning(L3AgentError):
    """Nothing listens on the control socket."""


def or_usual_files(flags: Sequence[str]) -> list[str]:
    """Without flags, the files that the systemd unit names."""
    return list(flags) or [word for p in _USUAL_FILES if os.path.exists(p) for word in ("--config-file", p)]


def state_path(flags: Sequence[str]) -> str:
    ini.install()
    conf = cfg.ConfigOpts()
    conf.register_opts([options.STATE_PATH, *options.GROUPS["DEFAULT"]])
    try:
        conf(or_usual_files(flags), project="neutron", prog="neutron-l3-agent")
        return str(conf.state_path)
    except (cfg.Error, RecursionError) as error:
        raise ConfigError(one_line(error).partition(": ")[2]) from None


@contextlib.contextmanager
def address(directory: str) -> Iterator[str]:
    """A name for the socket that fits the 108 bytes of a socket address, however deep the directory is."""
    descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


class Client:
    def __init__(self, flags: Sequence[str]) -> None:
        self._directory = state_path(flags)

    def ask(self, command: str, timeout: float = 60, **arguments: object) -> Any:
        path = os.path.join(self._directory, SOCKET)
        request = json.dumps({"version": VERSION, "command": command, "arguments": arguments})
        try:
            with socket.socket(socket.AF_UNIX) as connection, address(self._directory) as name:
                connection.settimeout(timeout)
                connection.connect(name)
                connection.sendall(request.encode() + b"\n")
                with connection.makefile("rb") as replies:
                    line = replies.readline()
        except (FileNotFoundError, ConnectionRefusedError):
            raise NotRunning(f"no agent is running (nothing listens on {path})") from None
        except PermissionError:
            raise L3AgentError(f"may not open {path}: run this as root or as the agent's user") from None
        except TimeoutError:
            raise L3AgentError(f"the agent did not answer within {timeout:g} s: see its log") from None
        except OSError as error:
            raise L3AgentError(f"cannot ask the agent at {path}: {error.strerror}") from None
        if not line.endswith(b"\n"):
            raise NotRunning("the agent stopped before it answered")
        reply = json.loads(line)
        if "error" in reply:
            raise L3AgentError(reply["error"])
        return reply["result"]
