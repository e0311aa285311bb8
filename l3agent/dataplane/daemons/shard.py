"""One shared haproxy, and its replacement by the next without dropping a request."""

import contextlib
import resource
import signal

import msgspec

from l3agent.dataplane import files, netns
from l3agent.dataplane.daemons import haproxy_config, programs, state_files
from l3agent.dataplane.daemons.process import Daemon, ProcessTable
from l3agent.dataplane.settings import MetadataSettings
from l3agent.dataplane.wanted.names import NAMESPACE, NamespaceName
from l3agent.errors import DataplaneError

_FORMAT = 1
_MAX_CONNECTIONS = 16384
# Replaced processes stay for their open connections, which guests could use to pile them up.
_MAX_FINISHING = 16


class Record(msgspec.Struct, frozen=True):
    """What a process was started with.

    Members map to their namespace's inode. The process keeps those namespaces alive, so while it runs no
    other namespace can have one of these inodes.
    """

    format: int = _FORMAT
    pid: int = 0
    settings: str = ""
    members: dict[NamespaceName, int] = {}


def keep_queued_connections(name: str) -> None:
    """When one of two listeners on a port closes, let the other have the connections that wait at it."""
    with (
        contextlib.suppress(OSError),
        netns.entered(name),
        open("/proc/sys/net/ipv4/tcp_migrate_req", "w") as file,
    ):
        file.write("1")


class Shard:
    def __init__(self, number: int, directory: str, settings: MetadataSettings, table: ProcessTable) -> None:
        self.number, self._directory, self._settings = number, directory, settings
        self._stem = f"{directory}/{number}"
        # Relative, because a socket's path has a low limit.
        self._socket = f"{number}.sock"
        self._daemon = Daemon(table, "haproxy", f"-f {self._stem}.cfg ", f"{self._stem}.pid")
        self._digest: str | None = None
        try:
            record = msgspec.json.decode(files.read(f"{self._stem}.json") or "{}", type=Record)
        except msgspec.DecodeError:
            record = Record()
        self.record = record if record.format == _FORMAT else Record()

    def is_running(self) -> bool:
        return self._daemon.is_process(self.record.pid)

    def is_current(self) -> bool:
        return self.record.settings == self._settings_digest() and self.is_running()

    def serve(self, names: set[str]) -> dict[str, str]:
        """Listen in those of the namespaces that exist. Returns why it cannot in some."""
        refused: dict[str, str] = {}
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
            result = self._start(step, inherit=running)
            if result.status and running and "get the sockets" in result.output:
                for name in step:
                    keep_queued_connections(name)
                result = self._start(step, inherit=False)
            if not result.status and step == members:
                return refused
            if result.status:
                blamed = {
                    found[0]: line.strip()
                    for line in result.output.splitlines()
                    for found in NAMESPACE.finditer(line)
                    if "ALERT" in line and found[0] in step
                }
                if not blamed or (
                    len(blamed) > 1 and len(blamed) == len(step) and "parsing" in result.output
                ):
                    raise DataplaneError(f"haproxy did not start: {result.reason}")
                refused |= blamed

    def _settings_digest(self) -> str:
        """Follows the template too, so that a new release reloads the shard."""
        if self._digest is None:
            self._digest = state_files.digest(self._config({"qrouter-": 0}))
        return self._digest

    def _config(self, members: dict[str, int]) -> str:
        preamble = haproxy_config.preamble(self._settings, self._socket)
        return preamble + haproxy_config.listeners(self._settings, members)

    def _start(self, members: dict[str, int], inherit: bool) -> programs.Result:
        """The old process is told to stop only once the new one serves, so a refused config harms nothing.

        With `-sf`, haproxy would pause all the old listeners when a single new one cannot be bound.
        """
        state_files.write(f"{self._stem}.cfg", self._config(members))
        # Each member takes two descriptors, and so does each connection.
        room = (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 2 * len(members) - 100) // 2
        connections = max(min(len(members) * haproxy_config.CONNECTIONS, _MAX_CONNECTIONS, room), 64)
        command = ["haproxy", "-f", f"{self._stem}.cfg", "-D", "-C", self._directory, "-n", str(connections)]
        command += ["-p", self._daemon.pid_file, *(["-x", self._socket] if inherit else [])]
        result = programs.run(command, f"haproxy-metadata-{self.number}")
        if result.status:
            return result
        pid = self._daemon.pid()
        if pid is None or (inherit and pid == self.record.pid):
            raise DataplaneError(f"haproxy ended as it started: {result.reason}")
        self._retire([old for old in self._daemon.processes() if old != pid])
        self.record = Record(pid=pid, settings=self._settings_digest(), members=members)
        state_files.write(f"{self._stem}.json", msgspec.json.encode(self.record).decode())
        return result

    def _retire(self, pids: list[int]) -> None:
        for pid in pids:
            self._daemon.retire(pid, signal.SIGUSR1 if pid in pids[-_MAX_FINISHING:] else signal.SIGTERM)

    def _stop(self) -> None:
        self._retire(self._daemon.processes())
        self.record = Record()
        for suffix in ("cfg", "pid", "sock", "json"):
            files.remove(f"{self._stem}.{suffix}")
