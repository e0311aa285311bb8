"""A router's HA daemons on this host. They run in one of its two namespaces, and share one directory."""

import contextlib
import os
import shutil
import signal

from l3agent import files
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.programs import Signature, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.driver import guarded
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.features.ha import keepalived
from l3agent.features.ha.feature import ConntrackdSettings
from l3agent.features.ha.keepalived import CONNTRACKD, STATE_MONITOR, HaPaths, Keepalived
from l3agent.model.components import NamespaceId
from l3agent.state.namespace import Action, Change
from l3agent.state.network import Vrrp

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
    """One router's conntrackd, which copies connection state to the other members."""

    def __init__(self, router_id: str, runtime: Runtime) -> None:
        paths = HaPaths(runtime.settings, router_id)
        self._launcher, self._directory, self._config = runtime.launcher, paths.ha, paths.conntrackd_config
        self._socket = f"{paths.ha}/conntrackd.ctl"
        signature = Signature(CONNTRACKD, f"-C {self._config} ")
        self.daemon = Daemon(runtime.table, runtime.launcher, signature, f"{paths.ha}/conntrackd.pid")

    def is_wanted(self, settings: ConntrackdSettings) -> bool:
        """Unless the config decides, it runs wherever it can. `doctor` says why it cannot."""
        if settings.enabled is not None:
            return settings.enabled
        if self.daemon.pid():
            return True
        installed = self._launcher.find(CONNTRACKD)
        with contextlib.suppress(DataplaneError):
            return bool(installed.require(CONNTRACKD)) and len(self._socket) <= _MAX_SOCKET_PATH
        return False

    def plan(self, name: str, vrrp: Vrrp, settings: ConntrackdSettings) -> list[Change]:
        if self.is_wanted(settings):
            return self.plan_start(name, vrrp, settings)
        return [Change("remove", "daemon", "conntrackd", self.remove)] if os.path.exists(self._config) else []

    def plan_start(self, name: str, vrrp: Vrrp, settings: ConntrackdSettings) -> list[Change]:
        present, wanted = files.read(self._config), config(vrrp, settings, state_files.plain(self._directory))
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
        """Restart it with a cache, as the stock agent empties a standby's kernel table."""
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
        self._launcher.require(keepalived.StartConntrackd(name), "conntrackd did not start")
        if not programs.until(
            lambda: os.path.exists(self._socket) and self.daemon.processes(), _START_TIMEOUT
        ):
            raise DataplaneError("conntrackd ended as it started; see the system log")
        for direction in ("ask", "tell"):
            self._launcher.require(keepalived.SyncConntrackd(name, direction), "conntrackd does not answer")
        for pid in self.daemon.processes()[-1:]:
            state_files.write(self.daemon.pid_file, str(pid))

    def _check_and_stop(self, name: str) -> None:
        result = self._launcher.run(keepalived.CheckConntrackdConfig(name))
        if result.status and "parsing config file" in result.output:
            raise DataplaneError(f"conntrackd refused its new config: {result.reason}")
        self._stop()


class StockMonitor:
    """The stock agent's process that watches a member's role. We read the kernel's events in its place."""

    def __init__(self, router_id: str, runtime: Runtime) -> None:
        signature = Signature(STATE_MONITOR, router_id)
        pid_file = f"{runtime.settings.external_pids}/{router_id}.monitor.pid.{STATE_MONITOR.service}"
        self.daemon = Daemon(runtime.table, runtime.local, signature, pid_file)

    def present(self) -> bool:
        return os.path.exists(self.daemon.pid_file)

    def prompt(self, name: str) -> None:
        """Cause an address event, after which the monitor tells its agent, which starts haproxy."""
        with netns.entered(name):
            programs.run(["ip", "address", "replace", "127.0.0.1/8", "dev", "lo"])

    def remove(self) -> None:
        # Only its handler ends the `ip monitor` that it started.
        if pid := self.daemon.pid():
            self.daemon.send(pid, signal.SIGTERM)
        files.remove(self.daemon.pid_file)


class HaMember:
    def __init__(self, router_id: str, runtime: Runtime) -> None:
        self._settings = runtime.settings
        self._names = (NamespaceId.snat(router_id), NamespaceId.qrouter(router_id))
        self.keepalived = Keepalived(router_id, runtime)
        self._directory = self.keepalived.directory
        self._conntrackd = Conntrackd(router_id, runtime)
        self._monitor = StockMonitor(router_id, runtime)
        self._owner_file = state_files.owner_file(self._directory)
        self._drain_file = f"{self._directory}/l3agent-drained"

    def namespace(self) -> NamespaceId | None:
        """The namespace that the daemons and files belong to, if there are any."""
        if not (os.path.exists(self._directory) or os.path.exists(self.keepalived.daemon.pid_file)):
            return None
        if pid := self.keepalived.daemon.pid():
            for name in self._names:
                if runs_in(pid, name):
                    return name
        return state_files.owner_of(self._directory, self._names[0].owner_id)

    def plan(self, name: str, vrrp: Vrrp) -> list[Change]:
        changes = []
        if files.read(self._owner_file) != name:
            changes.append(
                Change("add", "file", self._owner_file, lambda: state_files.write(self._owner_file, name))
            )
        # conntrackd first, so that it is there for the first transition.
        changes += guarded(
            "conntrackd", lambda: self._conntrackd.plan(name, vrrp, self._settings.of(ConntrackdSettings))
        )
        changes += guarded("keepalived", lambda: self.keepalived.plan(name, vrrp, self.is_drained()))
        if self._monitor.present():
            changes.append(
                Change("remove", "daemon", "stock state monitor", self._monitor.remove, effect="replace")
            )
        return changes

    def plan_removal(self, name: str) -> list[Change]:
        if self.namespace() != name:
            return []
        return [Change("remove", "daemon", "keepalived", lambda: self._remove(name))]

    def pids(self) -> tuple[int | None, ...]:
        return self.keepalived.daemon.pid(), self._conntrackd.daemon.pid()

    def is_drained(self) -> bool:
        return os.path.exists(self._drain_file)

    def drain(self, name: str) -> None:
        state_files.write(self._drain_file, "")
        self.keepalived.resign(name)

    def undrain(self) -> None:
        files.remove(self._drain_file)

    def loses_conntrackd(self) -> bool:
        """Whether a hand-back would end it."""
        return not self._settings.of(ConntrackdSettings).enabled and bool(self._conntrackd.daemon.pid())

    def release(self, name: str) -> list[str]:
        lines = []
        if self.is_drained():
            lines.append(f"{name}: no longer drained; the stock agent will start its keepalived")
            self.undrain()
        self.keepalived.write_state(name)
        if not self._settings.of(ConntrackdSettings).enabled:
            # The stock agent would neither use it nor ever end it.
            self._conntrackd.remove()
        elif self._conntrackd.release(name):
            lines.append(f"{name}: restarted conntrackd as the stock agent runs it")
        return lines

    def released(self) -> bool:
        waits_for_reload = self.keepalived.has_our_config() and self.keepalived.daemon.pid() is not None
        return self._monitor.daemon.pid() is not None and not waits_for_reload

    def prompt_stock_monitor(self) -> None:
        name = self.namespace()
        if name and netns.exists(name) and self.released():
            self._monitor.prompt(name)

    def forget(self) -> None:
        self.keepalived.forget()
        files.remove(self._owner_file)

    def _remove(self, name: str) -> None:
        self._monitor.remove()
        self.keepalived.resign(name)
        self.discard()

    def discard(self) -> None:
        """Kill the daemons, and remove their files."""
        self.keepalived.kill()
        self._conntrackd.remove()
        # A notify script that is still running may write a file meanwhile.
        for last in (False, True):
            if os.path.exists(self._directory):
                shutil.rmtree(self._directory, ignore_errors=not last)
