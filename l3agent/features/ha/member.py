"""A router's HA daemons on this host. They run in one of its two namespaces, and share one directory."""

import os
import shutil
import signal

from l3agent import files
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.process import Signature, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.driver import guarded
from l3agent.dataplane.linux import netns
from l3agent.features.ha.commands import STATE_MONITOR
from l3agent.features.ha.conntrackd import Conntrackd
from l3agent.features.ha.feature import ConntrackdSettings
from l3agent.features.ha.keepalived import Keepalived
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.network import Vrrp


class StockMonitor:
    """The stock agent's process that watches a member's role. We read the kernel's events in its place."""

    def __init__(self, router_id: str, runtime: Runtime) -> None:
        signature = Signature(STATE_MONITOR, router_id)
        pid_file = f"{runtime.settings.external_pids}/{router_id}.monitor.pid.{STATE_MONITOR.service}"
        self.daemon = Daemon(runtime.table, runtime.local, signature, pid_file)

    def present(self) -> bool:
        return os.path.exists(self.daemon.pid_file)

    def prompt(self, name: str) -> None:
        """It tells its agent the state, which then starts haproxy, only after a first address event."""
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

    def release(self, name: str) -> list[str]:
        lines = []
        if self.is_drained():
            lines.append(f"{name}: no longer drained; the stock agent will start its keepalived")
            self.undrain()
        self.keepalived.write_state(name)
        if self._conntrackd.release(name):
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
