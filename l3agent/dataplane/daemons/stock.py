"""The stock agent's daemons that we replace: its haproxy and its state monitor for each router."""

import os
import signal

from l3agent import files
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.process import STATE_MONITOR, Signature, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns


class StockProxy:
    def __init__(self, router_id: str, runtime: Runtime) -> None:
        settings = runtime.settings
        self._config = os.path.join(settings.state_path, f"ns-metadata-proxy/{router_id}.conf")
        pid_file = f"{settings.external_pids}/{router_id}.pid.haproxy"
        signature = Signature("haproxy", f"-f {self._config}")
        self._daemon = Daemon(runtime.table, runtime.local, signature, pid_file)

    def present(self) -> bool:
        """By its config: the DHCP agent keeps its proxies in the same places, under network ids."""
        return os.path.exists(self._config)

    def serves(self, name: str) -> bool:
        pid = self._daemon.pid()
        return pid is not None and runs_in(pid, name)

    def remove(self) -> None:
        """It finishes the requests that it has."""
        for pid in self._daemon.processes():
            self._daemon.retire(pid, signal.SIGUSR1)
        files.remove(self._daemon.pid_file)
        files.remove(self._config)


class StockMonitor:
    def __init__(self, router_id: str, runtime: Runtime) -> None:
        signature = Signature(STATE_MONITOR, router_id)
        pid_file = f"{runtime.settings.external_pids}/{router_id}.monitor.pid.{signature.service}"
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
