"""One shared haproxy: its files, commands and config, and its replacement without dropping a request."""

import contextlib
import os
import re
import resource
import signal
import socket
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

from l3agent import files, unix_sockets
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.daemon import START_TIMEOUT, Command, Daemon
from l3agent.dataplane.daemons.programs import DaemonProgram, ProgramResult, Signature
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.features.metadata.feature import MetadataSettings
from l3agent.model.components import NamespaceId
from l3agent.model.values import decode_text, encode_text
from l3agent.state.network import TRIAL_ID

# Per router, so that a flood fills only its own router's queues.
CONNECTIONS = 256
REQUESTS_AT_BACKEND = 16
_MAX_CONNECTIONS = 16384
_Shard = Annotated[str, Meta(pattern=rf"^([0-9]{{1,3}}|{TRIAL_ID})\Z")]
_FORMAT = 1
# Replaced processes stay for their open connections, which guests could use to pile them up.
_MAX_FINISHING = 16


def shards_directory(settings: DataplaneSettings) -> str:
    return f"{settings.keeper_path or settings.state_path}/l3agent/metadata"


HAPROXY = DaemonProgram(
    "haproxy",
    marker=lambda settings: f"-f {shards_directory(settings)}/",
    directory=lambda settings: ("keeper_path", shards_directory(settings)),
    lowest_version="2.4",
    # It opens its listeners in the namespaces by itself.
    runs_in_namespace=False,
)


class ShardPaths:
    def __init__(self, settings: DataplaneSettings, shard: str) -> None:
        self.directory = shards_directory(settings)
        self.config, self.pid, self.socket, self.record = (
            f"{self.directory}/{shard}.{suffix}" for suffix in ("cfg", "pid", "sock", "json")
        )
        # haproxy is given the socket relative to its directory, because a socket's path has a low limit.
        self.socket_name = os.path.basename(self.socket)


class _HaproxyCommand(Command, frozen=True):
    """`namespace` is any of the shard's members. A wrapper needs one, and haproxy itself does not."""

    program = HAPROXY

    shard: _Shard

    def process_tag(self) -> str:
        return f"haproxy-metadata-{self.shard}"


class StartHaproxy(_HaproxyCommand, frozen=True):
    starts_daemon = True

    members: Annotated[int, Meta(ge=1)]
    # Take the listeners of the process that runs.
    inherit: bool

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        paths = ShardPaths(settings, self.shard)
        # Each member takes two descriptors, and so does each connection.
        room = (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 2 * self.members - 100) // 2
        connections = max(min(self.members * CONNECTIONS, _MAX_CONNECTIONS, room), 64)
        words = ["-f", paths.config, "-C", paths.directory, "-n", str(connections), "-p", paths.pid]
        return words + (["-x", paths.socket_name] if self.inherit else [])


class CheckHaproxyConfig(_HaproxyCommand, frozen=True):
    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-c", "-f", ShardPaths(settings, self.shard).config]


def preamble(host: DataplaneSettings, control_socket: str) -> str:
    settings = host.of(MetadataSettings)
    longest_request = settings.timeout_http_request + 2 * settings.timeout_connect + settings.timeout_server
    return f"""# Written by l3agent.
global
    # Unlike -D, this gives way to a wrapper that keeps haproxy in the foreground.
    daemon
    log /dev/log local0 info
    log-tag haproxy-metadata-proxy
    uid {state_files.user_id(settings.user or str(host.uid))}
    gid {state_files.group_id(settings.group or str(host.gid))}
    nbthread 1
    stats socket unix@{control_socket} mode 600 level admin expose-fd listeners
    hard-stop-after {longest_request}s
.if version_atleast(2.6)
.if feature(OPENSSL)
    # Nothing uses haproxy's own HTTP client, and loading certificates for it is most of a start.
    httpclient.ssl.verify none
.endif
.endif

defaults
    mode http
    log global
    option httplog
    option dontlognull
    option http-server-close
    option http-buffer-request
.if version_atleast(2.6)
    option idle-close-on-response
.endif
    retries 3
    maxconn {CONNECTIONS}
    backlog 1024
    timeout connect {settings.timeout_connect}s
    timeout http-request {settings.timeout_http_request}s
    timeout http-keep-alive {settings.timeout_http_keep_alive}s
    timeout client {settings.timeout_client}s
    timeout server {settings.timeout_server}s
"""


def _rate_limit(limit: MetadataSettings) -> str:
    if not limit.limited_version:
        return ""
    base, burst = limit.base_window_duration, limit.burst_window_duration
    table = f"type {'ip' if limit.limited_version == '4' else 'ipv6'} size 10k expire {max(base, burst)}s"
    return f"""    stick-table {table} store http_req_rate({base}s),gpc0_rate({burst}s)
    http-request track-sc0 src
    http-request sc-inc-gpc0(0)
    http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt {limit.base_query_rate_limit} }}
    http-request deny deny_status 429 if {{ sc_gpc0_rate(0) gt {limit.burst_query_rate_limit} }}
"""


def listeners(settings: MetadataSettings, names: Iterable[NamespaceId]) -> str:
    """A section per namespace.

    The metadata agent reads `_` in a header's name as `-`, so such headers go. It also reads only the start
    of a request. The router's id therefore comes last: padding that cuts the address short loses the id too.
    """
    port = settings.conf.metadata_port
    address = f":::{port} v4v6" if os.path.exists("/proc/sys/net/ipv6") else f"0.0.0.0:{port}"
    limit, backend = _rate_limit(settings), state_files.plain(settings.socket)
    return "".join(
        f"""
listen {name}
    bind {address} namespace {name}
{limit}    http-request del-header _ -m sub
    http-request del-header x-neutron- -m beg
    http-request set-header X-Forwarded-For %[src,regsub(^::ffff:,)]
    http-request set-header X-Neutron-Router-ID {name.owner_id}
    server metadata unix@{backend} maxconn {REQUESTS_AT_BACKEND}
"""
        for name in sorted(names)
    )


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
    """The pid behind the control socket. Until the old process is stopped, either may answer."""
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
        start = preamble(self._settings, self._paths.socket_name)
        return start + listeners(self._settings.of(MetadataSettings), members)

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
