"""One shared haproxy, and its replacement by the next without dropping a request."""

import contextlib
import signal

import msgspec

from l3agent import files
from l3agent.dataplane.daemons import haproxy_config, haproxy_start, state_files
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.paths import ShardPaths
from l3agent.dataplane.daemons.process import Signature
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import decode_text, encode_text

_FORMAT = 1
# Replaced processes stay for their open connections, which guests could use to pile them up.
_MAX_FINISHING = 16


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
        signature = Signature("haproxy", f"-f {self._paths.config} ")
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
                except haproxy_start.NoHandover:
                    for name in step:
                        keep_queued_connections(name)
                    self._start(step, inherit=False)
            except DataplaneError as failure:
                if any(netns.identity(name) != inode for name, inode in step.items()):
                    # A router was removed meanwhile, and haproxy's complaint may be about that alone.
                    continue
                if not isinstance(failure, haproxy_start.CannotListen):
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
        preamble = haproxy_config.preamble(self._settings.metadata, self._paths.socket_name)
        return preamble + haproxy_config.listeners(self._settings.metadata, members)

    def _start(self, members: dict[NamespaceId, int], inherit: bool) -> None:
        """The old process is told to stop only once the new one serves, so a refused config harms nothing.

        With `-sf`, haproxy would pause all the old listeners when a single new one cannot be bound.
        """
        state_files.write(self._paths.config, self._config(members))
        old = self._daemon.processes()
        pid = haproxy_start.start(self._daemon, self._settings, self.number, set(members), old, inherit)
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
