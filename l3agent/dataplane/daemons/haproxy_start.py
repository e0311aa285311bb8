"""Starting a shard's next haproxy, and finding out why it does not start."""

import re
import socket

from l3agent import unix_sockets
from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons import commands, programs
from l3agent.dataplane.daemons.daemon import START_TIMEOUT, Daemon
from l3agent.dataplane.daemons.paths import ShardPaths
from l3agent.dataplane.daemons.programs import ProgramResult
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.model.namespace_id import NamespaceId


class NoHandover(DataplaneError):
    """The old process does not hand over its listeners."""


class CannotListen(DataplaneError):
    """Some namespaces are to blame, and the shard may do without them."""

    def __init__(self, reasons: dict[NamespaceId, str]) -> None:
        super().__init__("; ".join(reasons.values()))
        self.reasons = reasons


def start(
    daemon: Daemon,
    settings: DataplaneSettings,
    shard: str,
    names: set[NamespaceId],
    old: list[int],
    inherit: bool,
) -> int:
    """Returns the new pid once it serves. `old` are the processes that ran before."""
    command = commands.StartHaproxy(min(names), shard, len(names), inherit)
    if daemon.launcher.find("haproxy").is_wrapped:
        return _start_wrapped(daemon, settings, command, names, old)
    if (result := daemon.launcher.run(command)).status:
        raise _explained(result, names, inherit)
    pid = daemon.pid()
    if pid is None or pid in old:
        raise DataplaneError("haproxy ended as it started; see the system log")
    return pid


def _explained(result: ProgramResult, names: set[NamespaceId], inherit: bool) -> DataplaneError:
    if inherit and "get the sockets" in result.output:
        return NoHandover(result.reason)
    blamed = {
        name: line.strip()
        for line in result.output.splitlines()
        if "ALERT" in line
        for name in names
        if name in line
    }
    if not blamed or (1 < len(blamed) == len(names) and "parsing" in result.output):
        return DataplaneError(f"haproxy did not start: {result.reason}")
    return CannotListen(blamed)


def _start_wrapped(
    daemon: Daemon,
    settings: DataplaneSettings,
    command: commands.StartHaproxy,
    names: set[NamespaceId],
    old: list[int],
) -> int:
    """A wrapper never learns why haproxy ends, so each cause is looked for beforehand.

    Returns the worker's pid. The one in the pid file is its master's, which is written before it serves.
    """
    control_socket = ShardPaths(settings, command.shard).socket
    if command.inherit and _answering_process(control_socket) is None:
        raise NoHandover("the running haproxy does not answer")
    if reasons := {name: why for name in names if (why := _why_not_free(name, settings.metadata.port))}:
        raise CannotListen(reasons)
    if (result := daemon.launcher.run(commands.CheckHaproxyConfig(command.namespace, command.shard))).status:
        raise _explained(result, names, inherit=False)
    daemon.launcher.require(command, "haproxy did not start")

    pid = None

    def serves() -> bool:
        nonlocal pid
        pid = _answering_process(control_socket)
        return pid not in (None, *old)

    programs.until(lambda: serves() or not all(map(netns.exists, names)), START_TIMEOUT)
    if pid is not None and pid not in old:
        return pid
    if gone := {name: f"{name} has gone" for name in names if not netns.exists(name)}:
        # If it comes up all the same, the next one replaces it along with the old.
        raise CannotListen(gone)
    raise DataplaneError("haproxy ended as it started; see its container's log")


def _why_not_free(name: str, port: int) -> str | None:
    try:
        with netns.entered(name), socket.socket() as probe:
            for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
                probe.setsockopt(socket.SOL_SOCKET, option, 1)
            probe.bind(("", port))
    except OSError as error:
        return f"cannot listen on port {port} in {name}: {error.strerror}"
    return None


def _answering_process(control_socket: str) -> int | None:
    """Until the old process is told to stop, either may answer."""
    with failure_means_no(), unix_sockets.connect(control_socket, timeout=2) as connection:
        connection.sendall(b"show info\n")
        with connection.makefile("rb") as reply:
            if found := re.search(rb"^Pid: (\d+)", reply.read(), re.MULTILINE):
                return int(found[1])
    return None
