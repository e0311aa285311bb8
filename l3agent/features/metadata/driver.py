"""Which routers each shared haproxy serves. That is one wanted state for the whole host."""

import functools
import logging
import os
import signal
import socket
import zlib
from collections.abc import Iterator, Mapping

from l3agent import files
from l3agent.config.settings import AgentSettings
from l3agent.dataplane.daemons import state_files, trial
from l3agent.dataplane.daemons.daemon import Daemon
from l3agent.dataplane.daemons.programs import Signature, runs_in
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.driver import DaemonTrial, Driver, Host
from l3agent.dataplane.engine import HostState
from l3agent.dataplane.linux import netns
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.errors import DataplaneError, one_line
from l3agent.features.ha.member import HaMember
from l3agent.features.metadata.feature import MetadataSettings
from l3agent.features.metadata.haproxy import HAPROXY, Shard, keep_queued_connections, shards_directory
from l3agent.model.components import NamespaceId
from l3agent.state.namespace import Action, Change, Namespace

LOG = logging.getLogger(__name__)


class StockProxy:
    """The stock agent's haproxy for one router."""

    def __init__(self, router_id: str, runtime: Runtime) -> None:
        settings = runtime.settings
        self._config = os.path.join(settings.state_path, f"ns-metadata-proxy/{router_id}.conf")
        pid_file = f"{settings.external_pids}/{router_id}.pid.haproxy"
        signature = Signature(HAPROXY, f"-f {self._config}")
        self._daemon = Daemon(runtime.table, runtime.local, signature, pid_file)

    def present(self) -> bool:
        """Whether its config is there. The DHCP agent's proxies lie beside it, under network ids."""
        return os.path.exists(self._config)

    def serves(self, name: str) -> bool:
        pid = self._daemon.pid()
        return pid is not None and runs_in(pid, name)

    def remove(self) -> None:
        """End it gracefully, and remove its files."""
        for pid in self._daemon.processes():
            self._daemon.retire(pid, signal.SIGUSR1)
        files.remove(self._daemon.pid_file)
        files.remove(self._config)


class MetadataDriver(Driver):
    label, programs = "metadata proxy", (HAPROXY,)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        settings = self.runtime.settings
        self._count = settings.of(MetadataSettings).shards
        saved = {name.partition(".")[0] for name in state_files.listing(shards_directory(settings))}
        numbers = {*map(str, range(self._count)), *filter(str.isdigit, saved)}
        self._shards = {number: Shard(number, self.runtime) for number in sorted(numbers)}
        self.state: HostState[bool] = HostState(self.engine, "the metadata proxies", self._write)
        # Why a namespace that wants the proxy has none.
        self._failures: dict[NamespaceId, str] = {}

    def _home(self, name: NamespaceId) -> Shard:
        return self._shards[str(zlib.crc32(name.encode()) % self._count)]

    def _shards_of(self, name: NamespaceId) -> list[Shard]:
        return [shard for shard in self._shards.values() if name in shard.record.members]

    def _is_served(self, name: NamespaceId) -> bool:
        """Whether it has a listener or is to get one, and is not to lose it."""
        return bool(self.state.wanted.get(name, self._shards_of(name)))

    def plan(self, work: NamespacePass, wanted: Namespace) -> list[Change]:
        name, home = wanted.name, self._home(wanted.name)
        if not (wanted.nat.metadata and wanted.nat.metadata.redirect):
            return self.plan_removal(name)
        is_unwritten = self.state.is_unwritten(name)
        if is_unwritten and self.state.wanted.get(name) and name not in self._failures:
            return []
        inode = home.record.members.get(name)
        listens = not is_unwritten and inode is not None and inode == netns.identity(name)
        is_alone = self._shards_of(name) == [home] and not StockProxy(name.owner_id, self.runtime).present()
        if listens and is_alone and home.is_current() and self._is_served(name):
            return []
        action: Action = "change" if listens and home.is_running() else "add"
        return [Change(action, "daemon", self.label, lambda: self._join(name))]

    def _join(self, name: NamespaceId) -> None:
        self.runtime.launcher.find(HAPROXY).require(HAPROXY)
        self._home(name).is_current()  # Raises if the settings cannot be used.
        self.state.set(name, True)
        if failure := self._failures.get(name):
            raise DataplaneError(f"no metadata proxy: {failure}")

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        changes = []
        if name.is_qrouter and (stock := StockProxy(name.owner_id, self.runtime)).present():
            changes.append(Change("remove", "daemon", "stock haproxy", stock.remove, effect="replace"))
        if self._is_served(name):
            changes.append(Change("remove", "daemon", self.label, lambda: self.finish_release(name)))
        return changes

    def finish_release(self, name: NamespaceId) -> None:
        if self._is_served(name):
            keep_queued_connections(name)
            self.state.set(name, None)

    def leftovers(self) -> set[NamespaceId]:
        members = (name for shard in self._shards.values() for name in shard.record.members)
        return set(filter(self._is_served, {*members, *list(self.state.wanted)}))

    def _write(self, wanted: Mapping[NamespaceId, bool | None]) -> None:
        """A namespace joins its own shard first. Whatever served it before stops only then."""
        errors: list[str] = []
        failures: dict[NamespaceId, str] = {}
        for shard in self._shards.values():
            joining = {name for name, wants in wanted.items() if wants and self._home(name) is shard}
            staying = {name for name in shard.record.members if wanted.get(name, True)}
            try:
                failures |= shard.serve(joining | staying)
            except DataplaneError as error:
                errors.append(one_line(error))
                failures |= dict.fromkeys(
                    joining if not shard.is_current() else joining - staying, errors[-1]
                )
            self.loop.post(functools.partial(self._watch, shard))
        served = {name for name, wants in wanted.items() if wants and name not in failures}
        self._replace_others(served)
        before, self._failures = self._failures, failures
        for name in failures.keys() ^ before.keys():
            self.runtime.ask_for_pass(name)
        self.state.forget(name for name, wants in wanted.items() if not wants and not self._shards_of(name))
        if errors := [*errors, *failures.values()]:
            raise DataplaneError("; ".join(dict.fromkeys(errors)))

    def _replace_others(self, served: set[NamespaceId]) -> None:
        for name in served:
            if (stock := StockProxy(name.owner_id, self.runtime)).present():
                keep_queued_connections(name)
                stock.remove()
        for shard in self._shards.values():
            if moved := {
                name for name in served.intersection(shard.record.members) if self._home(name) is not shard
            }:
                for name in moved:
                    keep_queued_connections(name)
                shard.serve(shard.record.members.keys() - moved)

    def maintain(self) -> None:
        """Watch the shards that were adopted, and try again what has failed."""
        for shard in self._shards.values():
            self.loop.post(functools.partial(self._watch, shard))
        if None in list(self.state.wanted.values()):
            self.state.refresh()

    def _watch(self, shard: Shard) -> None:
        """Watch a shard's process, on the loop, or have a dead one started if no write will."""
        if shard.is_running():
            self.loop.on_exit(shard.record.pid, lambda: self._watch(shard))
        elif shard.record.members and not self.state.is_busy:
            if self.runtime.settings.of(AgentSettings).check_child_processes_action == "exit":
                # The service is to see a pass start it.
                for name in shard.record.members:
                    self.engine.mark_dirty(name)
            else:
                LOG.warning("The haproxy of metadata shard %s is not running: starting it", shard.number)
                self.state.refresh()

    def trials(self, name: NamespaceId) -> Iterator[DaemonTrial]:
        if self.runtime.settings.conf.enable_metadata_proxy:
            yield DaemonTrial(HAPROXY, lambda: self._try(name))

    def _try(self, name: NamespaceId) -> str:
        if refused := Shard(name.owner_id, self.runtime).serve({name}):
            raise DataplaneError(refused[name])
        with netns.entered(name):
            guest = socket.create_connection(
                ("127.0.0.1", self.runtime.settings.conf.metadata_port), trial.TIMEOUT
            )
        with guest:
            # haproxy refuses this itself, so the metadata agent is not asked.
            guest.sendall(b"hello\r\n\r\n")
            if not guest.recv(100).startswith(b"HTTP/"):
                raise DataplaneError("haproxy listens, but does not answer; see the system log")
        return "answered in the namespace"

    def clear_trial(self, name: NamespaceId) -> None:
        Shard(name.owner_id, self.runtime).serve(set())

    def is_released(self, name: NamespaceId) -> bool:
        if not self._is_served(name) or StockProxy(name.owner_id, self.runtime).serves(name):
            return True
        member = HaMember(name.owner_id, self.runtime)
        # The stock agent runs no proxy on a standby.
        if member.namespace() == name and not member.keepalived.is_primary(name):
            return True
        member.prompt_stock_monitor()
        return False
