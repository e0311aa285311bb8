"""One router's conntrackd, which copies connection state to the other members."""

import os

from l3agent import files
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.process import Signature, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.errors import DataplaneError
from l3agent.features.ha import commands
from l3agent.features.ha.commands import CONNTRACKD, HaPaths
from l3agent.features.ha.feature import ConntrackdSettings
from l3agent.state.network import Vrrp
from l3agent.state.outcome import Action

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
    def __init__(self, router_id: str, runtime: Runtime) -> None:
        paths = HaPaths(runtime.settings, router_id)
        self._launcher, self._directory, self._config = runtime.launcher, paths.ha, paths.conntrackd_config
        self._socket = f"{paths.ha}/conntrackd.ctl"
        signature = Signature(CONNTRACKD, f"-C {self._config} ")
        self.daemon = Daemon(runtime.table, runtime.launcher, signature, f"{paths.ha}/conntrackd.pid")

    def plan(self, name: str, vrrp: Vrrp, settings: ConntrackdSettings) -> list[Change]:
        present = files.read(self._config)
        if not settings.enabled:
            return [] if present is None else [Change("remove", "daemon", "conntrackd", self.remove)]
        wanted = config(vrrp, settings, state_files.plain(self._directory))
        pid = self.daemon.pid()
        running = pid is not None and runs_in(pid, name)
        if running and _essence(present) == _essence(wanted):
            return []
        if not running and not vrrp.may_start:
            return []
        action: Action = "change" if running else "add"
        return [
            Change(
                action,
                "daemon",
                "conntrackd",
                lambda: self._restart(name, wanted),
                effect="restart" if running else None,
            )
        ]

    def release(self, name: str) -> bool:
        """The stock agent empties a standby's kernel table, so it needs a daemon that keeps a cache."""
        present, pid = files.read(self._config) or "", self.daemon.pid()
        if _DIRECT not in present or pid is None or not runs_in(pid, name):
            return False
        self._restart(name, present.replace(_DIRECT, ""))
        return True

    def remove(self) -> None:
        self._stop()
        files.remove(self._config)

    def _stop(self) -> None:
        self.daemon.kill()
        files.remove(f"{self._directory}/conntrackd.lock")
        files.remove(self._socket)

    def _restart(self, name: str, text: str) -> None:
        if len(self._socket) > _MAX_SOCKET_PATH:
            raise DataplaneError(
                f"conntrackd's socket {self._socket} is over {_MAX_SOCKET_PATH} characters",
                "shorten ha_confs_path",
            )
        if files.read(self._config) != text:
            # Stopped before the file changes, or a crash would leave it running with an old config.
            state_files.write(self._config, text, check=lambda: self._check_and_stop(name))
        else:
            self._stop()
        self._launcher.require(commands.StartConntrackd(name), "conntrackd did not start")
        if not programs.until(
            lambda: os.path.exists(self._socket) and self.daemon.processes(), _START_TIMEOUT
        ):
            raise DataplaneError("conntrackd ended as it started; see the system log")
        for direction in ("ask", "tell"):
            self._launcher.require(commands.SyncConntrackd(name, direction), "conntrackd does not answer")
        for pid in self.daemon.processes()[-1:]:
            state_files.write(self.daemon.pid_file, str(pid))

    def _check_and_stop(self, name: str) -> None:
        result = self._launcher.run(commands.CheckConntrackdConfig(name))
        if result.status and "parsing config file" in result.output:
            raise DataplaneError(f"conntrackd refused its new config: {result.reason}")
        self._stop()
