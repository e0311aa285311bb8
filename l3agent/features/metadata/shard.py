"""One shared haproxy, and its replacement by the next without dropping a request."""

import contextlib
import re
import signal
import socket

import msgspec

from l3agent import files, unix_sockets
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.daemon import START_TIMEOUT, Daemon
from l3agent.dataplane.daemons.programs import ProgramResult, Signature
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.features.metadata import haproxy
from l3agent.features.metadata.feature import MetadataSettings
from l3agent.features.metadata.haproxy import HAPROXY, CheckHaproxyConfig, ShardPaths, StartHaproxy
from l3agent.model.components import NamespaceId
from l3agent.model.values import decode_text, encode_text

_FORMAT = 1
# Replaced processes stay for their open connections, which guests could use to pile them up.
_MAX_FINISHING = 16


class NoHandover(DataplaneError):
    """The old process does not hand over its listeners."""


class CannotListen(DataplaneError):
    """Some namespaces are to blame, and the shard may do without them."""

    def __init__(self, reasons: dict[NamespaceId, str]) -> None:
        super().__init__("; ".join(reasons.values()))
        self.reasons = reasons


def _start_haproxy(
    daemon: Daemon,
    settings: DataplaneSettings,
    shard: str,
    names: set[NamespaceId],
    old: list[int],
    inherit: bool,
) -> int:
    """Returns the new pid once it serves. `old` are the processes that ran before."""
    command = StartHaproxy(min(names), shard, len(names), inherit)
    if daemon.launcher.find(HAPROXY).is_wrapped:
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
    command: StartHaproxy,
    names: set[NamespaceId],
    old: list[int],
) -> int:
    """A wrapper never learns why haproxy ends, so each cause is looked for beforehand.

    Returns the worker's pid. The one in the pid file is its master's, which is written before it serves.
    """
    control_socket = ShardPaths(settings, command.shard).socket
    if command.inherit and _answering_process(control_socket) is None:
        raise NoHandover("the running haproxy does not answer")
    if reasons := {name: why for name in names if (why := _why_not_free(name, settings.conf.metadata_port))}:
        raise CannotListen(reasons)
    if (result := daemon.launcher.run(CheckHaproxyConfig(command.namespace, command.shard))).status:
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


class ShardRecord(msgspec.Struct, frozen=True):
    """What a process was started with.

    Members map to their namespace's inode. The process keeps those namespaces alive, so while it runs no
    other namespace can have one of these inodes.
    """

    format: int = _FORMAT
    pid: int = 0
    settings: str = ""
    members: dict[NamespaceId, int] = {}


def keep_queued_connections(name: str) -> None:
    """When one of two listeners on a port closes, let the other have the connections that wait at it."""
    with (
        contextlib.suppress(OSError),
        netns.entered(name),
        open("/proc/sys/net/ipv4/tcp_migrate_req", "w") as file,
    ):
        file.write("1")


class Shard:
    def __init__(self, number: str, runtime: Runtime) -> None:
        self.number, self._settings = number, runtime.settings
        self._paths = ShardPaths(runtime.settings, number)
        signature = Signature(HAPROXY, f"-f {self._paths.config} ")
        self._daemon = Daemon(runtime.table, runtime.launcher, signature, self._paths.pid)
        self._digest: str | None = None
        try:
            record = msgspec.json.decode(
                files.read(self._paths.record) or "{}", type=ShardRecord, dec_hook=decode_text
            )
        except msgspec.DecodeError:
            record = ShardRecord()
        self.record = record if record.format == _FORMAT else ShardRecord()

    def is_running(self) -> bool:
        return self._daemon.signature.fits(self.record.pid)

    def is_current(self) -> bool:
        return self.record.settings == self._settings_digest() and self.is_running()

    def serve(self, names: set[NamespaceId]) -> dict[NamespaceId, str]:
        """Listen in those of the namespaces that exist. Returns why it cannot in some."""
        refused: dict[NamespaceId, str] = {}
        while True:
            members = {name: inode for name in names - set(refused) if (inode := netns.identity(name))}
            running = self.is_running()
            if running and members == self.record.members and self.is_current():
                return refused
            # haproxy inherits listeners by namespace name, so one in a namespace that was made anew has to
            # be dropped before the new one can be opened.
            known = self.record.members if running else {}
            step = {name: inode for name, inode in members.items() if known.get(name, inode) == inode}
            if not step:
                self._stop()
                if not members:
                    return refused
                continue
            try:
                try:
                    self._start(step, inherit=running)
                except NoHandover:
                    for name in step:
                        keep_queued_connections(name)
                    self._start(step, inherit=False)
            except DataplaneError as failure:
                if any(netns.identity(name) != inode for name, inode in step.items()):
                    # A router was removed meanwhile, and haproxy's complaint may be about that alone.
                    continue
                if not isinstance(failure, CannotListen):
                    raise
                refused |= failure.reasons
            else:
                if step == members:
                    return refused

    def _settings_digest(self) -> str:
        """Follows the template too, so that a new release reloads the shard."""
        if self._digest is None:
            self._digest = state_files.digest(self._config({NamespaceId.qrouter(""): 0}))
        return self._digest

    def _config(self, members: dict[NamespaceId, int]) -> str:
        preamble = haproxy.preamble(self._settings, self._paths.socket_name)
        return preamble + haproxy.listeners(self._settings.of(MetadataSettings), members)

    def _start(self, members: dict[NamespaceId, int], inherit: bool) -> None:
        """The old process is told to stop only once the new one serves, so a refused config harms nothing.

        With `-sf`, haproxy would pause all the old listeners when a single new one cannot be bound.
        """
        state_files.write(self._paths.config, self._config(members))
        old = self._daemon.processes()
        pid = _start_haproxy(self._daemon, self._settings, self.number, set(members), old, inherit)
        self._retire(old)
        self.record = ShardRecord(pid=pid, settings=self._settings_digest(), members=members)
        state_files.write(self._paths.record, msgspec.json.encode(self.record, enc_hook=encode_text).decode())

    def _retire(self, pids: list[int]) -> None:
        for pid in pids:
            self._daemon.retire(pid, signal.SIGUSR1 if pid in pids[-_MAX_FINISHING:] else signal.SIGTERM)

    def _stop(self) -> None:
        self._retire(self._daemon.processes())
        self.record = ShardRecord()
        for path in (self._paths.config, self._paths.pid, self._paths.socket, self._paths.record):
            files.remove(path)
