"""One router's conntrackd, which copies connection state to the other members."""

import os

from l3agent.dataplane import files, netns
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.process import Daemon, ProcessTable, runs_in
from l3agent.dataplane.settings import ConntrackdSettings
from l3agent.dataplane.wanted.daemons import Vrrp
from l3agent.errors import DataplaneError

_MAX_SOCKET_PATH = 107
_START_TIMEOUT = 5
# A standby puts what it learns straight into its kernel. Entries that are committed only after a promotion
# come too late for a busy stream: its next packet gets another port, or a reset.
_DIRECT = "        DisableExternalCache on\n"


def config(vrrp: Vrrp, settings: ConntrackdSettings, directory: str) -> str:
    protocols = "\n            ".join(["TCP", "SCTP", "DCCP", "UDP", "ICMP", "IPv6-ICMP"])
    return f"""General {{
    HashSize {settings.hashsize}
    HashLimit {settings.hashlimit}
    Syslog on
    LockFile {directory}/conntrackd.lock
    UNIX {{
        Path {directory}/conntrackd.ctl
        Backlog {settings.unix_backlog}
    }}
    SocketBufferSize {settings.socketbuffersize}
    SocketBufferSizeMaxGrown {settings.socketbuffersize_max_grown}
    Filter From Kernelspace {{
        Protocol Accept {{
            {protocols}
        }}
        Address Ignore {{
            IPv4_address 127.0.0.1
            IPv6_address ::1
            IPv4_address {vrrp.own_address}
        }}
    }}
}}
Sync {{
    Mode FTFW {{
{_DIRECT}    }}
    Multicast Default {{
        IPv4_address {settings.ipv4_mcast_addr}
        IPv4_interface {vrrp.own_address}
        Group {settings.group + vrrp.vr_id}
        Interface {vrrp.device}
        SndSocketBuffer {settings.sndsocketbuffer}
        RcvSocketBuffer {settings.rcvsocketbuffer}
        Checksum on
    }}
}}
"""


def _essence(text: str | None) -> list[str]:
    """Equal for our config and the stock agent's, whose daemon is adopted as it runs."""
    return (text or "").replace(_DIRECT, "").split()


class Conntrackd:
    def __init__(self, router_id: str, directory: str, table: ProcessTable) -> None:
        self._router_id, self._directory = router_id, directory
        self._config = f"{directory}/conntrackd.conf"
        self._socket = f"{directory}/conntrackd.ctl"
        marker = f"-C {self._config} "
        self.daemon = Daemon(table, "conntrackd", marker, f"{directory}/conntrackd.pid", "default-service")

    def plan(self, name: str, vrrp: Vrrp, settings: ConntrackdSettings | None) -> list[Change]:
        present = files.read(self._config)
        if settings is None:
            return [] if present is None else [Change("remove", "daemon", "conntrackd", self.remove)]
        wanted = config(vrrp, settings, state_files.plain(self._directory))
        pid = self.daemon.pid()
        running = pid is not None and runs_in(pid, name)
        if running and _essence(present) == _essence(wanted):
            return []
        if not running and not vrrp.may_start:
            return []
        return [Change("change" if running else "add", "daemon", "conntrackd", lambda: self._restart(wanted))]

    def release(self, name: str) -> bool:
        """The stock agent empties a standby's kernel table, so it needs a daemon that keeps a cache."""
        present, pid = files.read(self._config) or "", self.daemon.pid()
        if _DIRECT not in present or pid is None or not runs_in(pid, name):
            return False
        with netns.entered(name):
            self._restart(present.replace(_DIRECT, ""))
        return True

    def remove(self) -> None:
        self._stop()
        files.remove(self._config)

    def _stop(self) -> None:
        self.daemon.kill()
        files.remove(f"{self._directory}/conntrackd.lock")
        files.remove(self._socket)

    def _check(self, draft: str) -> None:
        # It has no test mode, but a client reads the whole config before it looks for the daemon.
        result = programs.run(["conntrackd", "-C", draft, "-s"])
        if result.status and "parsing config file" in result.output:
            raise DataplaneError(f"conntrackd refused its new config: {result.reason}")

    def _restart(self, text: str) -> None:
        if len(self._socket) > _MAX_SOCKET_PATH:
            raise DataplaneError(
                f"conntrackd's socket {self._socket} is over {_MAX_SOCKET_PATH} characters: "
                "shorten ha_confs_path"
            )
        if files.read(self._config) != text:
            # Stopped before the file changes, or a crash would leave it running with an old config.
            state_files.write(self._config, text, check=self._check_and_stop)
        else:
            self._stop()
        command = ["conntrackd", "-d", "-C", self._config]
        programs.require(command, "conntrackd did not start", f"default-service-{self._router_id}")
        if not programs.until(
            lambda: os.path.exists(self._socket) and self.daemon.processes(), _START_TIMEOUT
        ):
            raise DataplaneError("conntrackd ended as it started; see the system log")
        # Ask the peers for what they have, and tell them what we have.
        for step in ("-n", "-B"):
            programs.require(["conntrackd", "-C", self._config, step], "conntrackd does not answer")
        for pid in self.daemon.processes()[-1:]:
            state_files.write(self.daemon.pid_file, str(pid))

    def _check_and_stop(self, draft: str) -> None:
        self._check(draft)
        self._stop()
