"""One router's keepalived, and the paths and commands of its HA daemons. They are the stock agent's."""

import contextlib
import dataclasses
import os
import re
import signal
import time
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from l3agent import files
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs, state_files
from l3agent.dataplane.daemons.daemon import START_TIMEOUT, Command, ManagedDaemon
from l3agent.dataplane.daemons.programs import (
    DaemonProgram,
    Signature,
    is_asleep,
    is_stopped,
    parent_of,
    runs_in,
)
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.addresses import holds
from l3agent.errors import DataplaneError
from l3agent.features.ha import keepalived_config
from l3agent.features.ha.feature import VrrpSettings
from l3agent.features.ha.keepalived_config import NOTIFY_SCRIPT, check_script_name
from l3agent.model.values import IP
from l3agent.state.namespace import Change, carry_out
from l3agent.state.network import Vrrp

_BFD = re.compile(r"^Config options:.* BFD\b", re.MULTILINE)
KEEPALIVED = DaemonProgram(
    "keepalived",
    marker=lambda settings: f"-f {settings.of(VrrpSettings).confs_path}/",
    directory=lambda settings: ("ha_confs_path", settings.of(VrrpSettings).confs_path),
    lowest_version="2.2",
    # With BFD it claims the host's one /run/bfd.pid, and gives up if another has that. Without, it refuses
    # the flag.
    start_flags=lambda text: ["--no_bfd"] if _BFD.search(text) else [],
    # Killed, it would leave its addresses in place while a peer takes over.
    ends_with_keeper=True,
)
CONNTRACKD = DaemonProgram(
    "conntrackd",
    marker=lambda settings: f"-C {settings.of(VrrpSettings).confs_path}/",
    lowest_version="1.4.5",
    service="default-service",
    describe=lambda pid, line: line if " -d " in line else None,
)
# The stock agent's process that watches one member's role.
STATE_MONITOR = DaemonProgram(
    "neutron-keepalived-state-change",
    service="neutron-keepalived-state-change-monitor",
    describe=lambda pid, line: (
        line if " --router_id" in line and os.path.basename(line.split()[0]) != "sudo" else None
    ),
    is_script=True,
)
_PRIORITY = re.compile(r"^ +priority (\d+)$", re.MULTILINE)
_PRIMARY_ADDRESS = re.compile(r"virtual_ipaddress \{\s*(\d+\.\d+\.\d+\.\d+)/")
# Reloads that come faster than this many advert intervals can cost the primary its role.
_RELOAD_SPACING = 1.5
_MIN_RELOAD_SPACING = 0.5
_RELOAD_TIME = 0.5
_RESIGN_TIMEOUT = 5


class HaPaths:
    """One router's files, under the stock agent's names."""

    def __init__(self, settings: DataplaneSettings, router_id: str) -> None:
        self.ha = f"{settings.of(VrrpSettings).confs_path}/{router_id}"
        self.keepalived_config = f"{self.ha}/keepalived.conf"
        self.keepalived_pid = f"{self.ha}.pid.keepalived"
        self.vrrp_pid = f"{self.keepalived_pid}-vrrp"
        self.notify_script = f"{self.ha}/{NOTIFY_SCRIPT}"
        self.conntrackd_config = f"{self.ha}/conntrackd.conf"


class StartKeepalived(Command, frozen=True):
    program, starts_daemon = KEEPALIVED, True

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        paths = HaPaths(settings, self.router_id)
        return ["-P", "-f", paths.keepalived_config, "-p", paths.keepalived_pid, "-r", paths.vrrp_pid]


class CheckKeepalivedConfig(Command, frozen=True):
    program = KEEPALIVED

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-t", "-f", files.draft_of(HaPaths(settings, self.router_id).keepalived_config)]


class SetVirtualRoutes(Command, frozen=True):
    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [HaPaths(settings, self.router_id).notify_script, "routes"]


class RunHealthCheck(Command, frozen=True):
    vr_id: Annotated[int, Meta(ge=1, le=255)]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [f"{HaPaths(settings, self.router_id).ha}/{check_script_name(self.vr_id)}"]


class StartConntrackd(Command, frozen=True):
    program, starts_daemon = CONNTRACKD, True

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-d", "-C", HaPaths(settings, self.router_id).conntrackd_config]


class CheckConntrackdConfig(Command, frozen=True):
    """Try a config with a client, which reads it whole before it looks for the daemon."""

    program = CONNTRACKD

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-C", files.draft_of(HaPaths(settings, self.router_id).conntrackd_config), "-s"]


class SyncConntrackd(Command, frozen=True):
    """Ask the peers for what they have, or tell them what we have."""

    program = CONNTRACKD

    direction: Literal["ask", "tell"]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return [
            "-C",
            HaPaths(settings, self.router_id).conntrackd_config,
            "-n" if self.direction == "ask" else "-B",
        ]


class VrrpChild(NamedTuple):
    """keepalived's child, which speaks VRRP."""

    pid: int
    parent: int


class Keepalived:
    def __init__(self, router_id: str, runtime: Runtime, settings: VrrpSettings | None = None) -> None:
        self._settings = settings or runtime.settings.of(VrrpSettings)
        self._engine, self._launcher = runtime.engine, runtime.launcher
        self.stepping_down = runtime.stepping_down
        paths = HaPaths(runtime.settings, router_id)
        self.directory, self._config = paths.ha, paths.keepalived_config
        self._notify_script, self._vrrp_pid_file = paths.notify_script, paths.vrrp_pid
        self._reload_job = f"reload of keepalived for {router_id}"
        signature = Signature(KEEPALIVED, f"-f {self._config} -p")
        self.daemon = ManagedDaemon(
            runtime.table, runtime.launcher, signature, paths.keepalived_pid, self._config
        )

    def plan(self, name: str, vrrp: Vrrp, drained: bool) -> list[Change]:
        directory = state_files.plain(self.directory)
        config = keepalived_config.config(vrrp, self._settings, directory)
        scripts = {self._notify_script: keepalived_config.notify_script(vrrp, directory)}
        if self._settings.health_check_interval > 0:
            check = keepalived_config.check_script_name(vrrp.vr_id)
            scripts[f"{directory}/{check}"] = keepalived_config.check_script(vrrp)
        pid = self.daemon.pid()
        running = pid is not None and runs_in(pid, name)

        def write() -> None:
            for path, text in scripts.items():
                if files.read(path) != text:
                    state_files.write(path, text)
            if files.read(self._config) != config:
                state_files.write(self._config, config, 0o600, lambda: self._check(name))

        def start() -> None:
            write()
            self._start(name)

        def update() -> None:
            write()
            self.write_state(name)
            self._reload_soon(name)

        if drained:
            return (
                [Change("remove", "daemon", "keepalived (drained)", lambda: self.resign(name))] if pid else []
            )
        vrrp_child = self.vrrp_child(name) if running else None
        if running and (vrrp_child is None or is_stopped(vrrp_child.pid)):
            return [Change("remove", "daemon", "keepalived (it does not speak)", self.kill)] + (
                [Change("add", "daemon", "keepalived", start, effect="restart")] if vrrp.may_start else []
            )
        if running and vrrp.on_dead_vlan and not self.is_primary(name):
            return [Change("remove", "daemon", "keepalived (its port is not wired)", self.kill)]
        if not running:
            # A lost pid file must not leave a running keepalived with an old config.
            if vrrp.may_start or any(runs_in(one, name) for one in self.daemon.processes()):
                return [Change("add", "daemon", "keepalived", start)]
            return (
                [Change("remove", "daemon", "keepalived of an earlier namespace", self.kill)] if pid else []
            )
        written = all(files.read(path) == text for path, text in {self._config: config, **scripts}.items())
        if written and (self._engine.is_delayed(self._reload_job) or self.daemon.has_loaded(config)):
            return []
        return [Change("change", "daemon", "keepalived", update)]

    def reconfigure(self, name: str, vrrp: Vrrp) -> None:
        """Reload it if it runs with another config. Whatever else it needs is left to a pass."""
        carry_out(change for change in self.plan(name, vrrp, drained=False) if change.action == "change")

    def load_now(self, name: str, vrrp: Vrrp) -> None:
        """Like `reconfigure`, for a caller that has the namespace's turn and waits for the reload."""
        time.sleep(max(self._until_reload(), 0))
        self.reconfigure(name, vrrp)
        self._reload(name)

    def priority(self) -> int:
        """The priority in our config on disk, or 0."""
        found = _PRIORITY.search(files.read(self._config) or "")
        return int(found[1]) if found and self.has_our_config() else 0

    def vrrp_child(self, name: str) -> VrrpChild | None:
        recorded = dataclasses.replace(self.daemon, pid_file=self._vrrp_pid_file).pid()
        for pid in [recorded] if recorded else self.daemon.processes():
            parent = parent_of(pid)
            if parent and self.daemon.signature.fits(parent) and runs_in(pid, name):
                return VrrpChild(pid, parent)
        return None

    def kill_family(self, vrrp_child: VrrpChild) -> None:
        """Kill this child and its parent, and spare a keepalived that was started meanwhile."""
        for pid in (vrrp_child.pid, vrrp_child.parent):
            self.daemon.send(pid, signal.SIGKILL)

    def primary_address(self) -> IP | None:
        """The primary address in the config on disk, which may be the stock agent's."""
        found = _PRIMARY_ADDRESS.search(files.read(self._config) or "")
        return IP(found[1]) if found else None

    def is_primary(self, name: str) -> bool:
        address = self.primary_address()
        if address is None or not netns.exists(name):
            return False
        with netns.entered(name):
            return holds(address)

    def has_our_config(self) -> bool:
        return (files.read(self._config) or "").startswith(keepalived_config.HEADER)

    def write_state(self, name: str) -> None:
        """Write the state file. Unless it says primary, the stock agent removes the addresses."""
        state = "primary" if self.is_primary(name) else "backup"
        if files.read(f"{self.directory}/state") != state:
            state_files.write(f"{self.directory}/state", state)

    def resign(self, name: str) -> None:
        """Stop it. A primary first tells its peers, which then take over without waiting for a timeout."""
        self.stepping_down(name)
        pids = self.daemon.processes()
        if pids and runs_in(pids[0], name) and self.is_primary(name):
            self.daemon.send(pids[0], signal.SIGTERM)
            # It lingers for a second after it has given everything up, and we need not wait for that.
            programs.until(lambda: self.daemon.ended(pids) or self._gave_up(name, pids), _RESIGN_TIMEOUT)
            self.kill()
            self._mend_routes(name)
        else:
            self.kill()
        if os.path.isdir(self.directory):
            self.write_state(name)

    def kill(self) -> None:
        self.daemon.kill()
        files.remove(self._vrrp_pid_file)
        files.remove(self.daemon.loaded_file)

    def forget(self) -> None:
        """Remove the files that only our config uses."""
        files.remove(self.daemon.loaded_file)
        if not self.has_our_config():
            files.remove(self._notify_script)

    def _gave_up(self, name: str, pids: list[int]) -> bool:
        """The primary address goes first. The others are gone once keepalived has nothing left to do."""
        return not self.is_primary(name) and all(map(is_asleep, pids))

    def _check(self, name: str) -> None:
        self._launcher.require(CheckKeepalivedConfig(name), "keepalived refused its new config")

    def _start(self, name: str) -> None:
        pids = self.daemon.processes()
        # A VRRP child whose parent has died is on its way out, and may have forked for a script.
        orphaned = pids and (files.read(self._vrrp_pid_file) or "").strip() == str(pids[0])
        if len(pids) == 2 and not orphaned and all(runs_in(pid, name) for pid in pids):
            # Only the pid files were lost.
            state_files.write(self.daemon.pid_file, f"{pids[0]}\n")
            state_files.write(self._vrrp_pid_file, f"{pids[1]}\n")
            self._reload_soon(name)
            return
        self.kill()
        state_files.write(f"{self.directory}/state", "backup")
        self.daemon.start(StartKeepalived(name))
        if not programs.until(
            lambda: files.read(self._vrrp_pid_file) or not self.daemon.pid(), START_TIMEOUT
        ):
            raise DataplaneError("keepalived did not start its VRRP process; see the system log")
        self.daemon.note_loaded(files.read(self._config) or "")

    def _until_reload(self) -> float:
        spacing = max(_RELOAD_SPACING * self._settings.interval, _MIN_RELOAD_SPACING)
        with contextlib.suppress(FileNotFoundError):
            return min(os.stat(self.daemon.loaded_file).st_mtime + spacing - time.time(), spacing)
        return 0

    def _reload_soon(self, name: str) -> None:
        if (delay := self._until_reload()) > 0 or self._engine.is_delayed(self._reload_job):
            self._engine.later(name, self._reload_job, delay, lambda: self._reload(name))
        else:
            self._reload(name)

    def _reload(self, name: str) -> None:
        pid, config = self.daemon.pid(), files.read(self._config)
        if pid and config and not self.daemon.has_loaded(config):
            self.daemon.send(pid, signal.SIGHUP)
            self.daemon.note_loaded(config)
            if " nexthop " in (files.read(self._notify_script) or ""):
                self._engine.later(name, f"routes of {name}", _RELOAD_TIME, lambda: self._mend_routes(name))

    def _mend_routes(self, name: str) -> None:
        """A reload deletes a route's old next hop even if it is a new one too, and a stop leaves routes."""
        if netns.exists(name):
            self._launcher.run(SetVirtualRoutes(name))
