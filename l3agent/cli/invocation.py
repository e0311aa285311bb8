"""Finds this host's agent for a command: its flags, and its control socket."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from oslo_config import cfg

from l3agent import unix_sockets
from l3agent.admin import SOCKET, VERSION
from l3agent.config import flags as command_line
from l3agent.config import ini, options
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.host import running

# Those that the systemd unit names.
USUAL_FILES = ("/etc/neutron/neutron.conf", "/etc/neutron/l3_agent.ini")


class Invocation(NamedTuple):
    flags: list[str]
    # Whose they are, if not the command's own or the usual ones.
    agent: running.RunningAgent | None = None

    @property
    def config(self) -> list[str]:
        """The flags without those of the log, as a command must not write to the agent's."""
        return command_line.of_config(self.flags)

    def path(
        self, option: Callable[[Any], str | None], declared: Iterable[tuple[str, cfg.Opt]] = ()
    ) -> str | None:
        conf = cfg.ConfigOpts()
        conf.register_cli_opt(options.STATE_PATH)
        conf.register_opts(options.GROUPS["DEFAULT"])
        for group, opt in declared:
            conf.register_opt(opt, group)
        try:
            with ini.as_parser():
                conf(self.config, project="neutron", prog=running.STOCK_NAME)
            path = option(conf)
        except (cfg.Error, RecursionError, OSError) as error:
            raise ConfigError(one_line(error).partition(": ")[2]) from None
        return path and os.path.join((self.agent and self.agent.directory) or "", path)

    def state_path(self) -> str:
        return self.path(lambda conf: conf.state_path) or ""


def _of(agent: running.RunningAgent) -> Invocation:
    if agent.flags is None:
        raise ConfigError(f"the title of {agent} does not show all its flags", "give them to this command")
    flags = command_line.absolute(agent.flags, agent.directory or "/")
    if agent.directory is None and flags != command_line.absolute(agent.flags, "/elsewhere"):
        raise ConfigError(f"{agent} has relative paths in its flags", "run this as root or as its user")
    config = command_line.of_config(flags)
    for flag, path in zip(config[::2], config[1::2], strict=True):
        try:
            os.stat(path)
        except FileNotFoundError:
            if flag != "--state_path":
                raise ConfigError(
                    f"{agent} reads {path}, which is not here", "run this in its container, or give the flags"
                ) from None
        except OSError:
            # Reading the file will name the cause.
            pass
    return Invocation(flags, agent)


def choose(given: Sequence[str]) -> Invocation:
    """The flags to go by: those given, the running agent's, its last ones, or the usual files."""
    if given:
        return Invocation(list(given))
    if agent := running.find():
        return _of(agent)
    usual = Invocation([w for path in USUAL_FILES if os.path.exists(path) for w in ("--config-file", path)])
    with contextlib.suppress(ConfigError):
        if agent := running.last(usual.state_path()):
            return _of(agent)
    return usual


class NotRunning(L3AgentError):
    """Nothing listens on the control socket."""


class ControlClient:
    """The commands' end of the control socket. It imports little, so that they start quickly."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._directory = choose(flags).state_path()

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
