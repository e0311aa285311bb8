"""Which routers each shared haproxy serves, and when it is reloaded."""

import logging
import threading
import time
import zlib
from collections.abc import Callable

from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import paths, state_files
from l3agent.dataplane.daemons.deferred import DeferredWork
from l3agent.dataplane.daemons.driver import DaemonDriver, guarded
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.daemons.shard import Shard, keep_queued_connections
from l3agent.dataplane.daemons.stock import StockProxy
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.namespace import Namespace

LOG = logging.getLogger(__name__)

# A reload waits for this much quiet, but no longer than that.
_DEBOUNCE, _LONGEST_GATHERING = 0.05, 1.0
# Seconds between a shard's reloads. They cost in proportion to its members, and must not crowd out a sync.
_MIN_SPACING, _SPACING_PER_MEMBER = 0.25, 0.02


# Asks for a call when a process ends.
OnExit = Callable[[int, Callable[[], None]], None]


class MetadataProxies(DaemonDriver):
    def __init__(self, runtime: Runtime, on_exit: OnExit, mark_dirty: Callable[[NamespaceId], None]) -> None:
        self._runtime, self._settings = runtime, runtime.settings
        self._on_exit, self._mark_dirty = on_exit, mark_dirty
        # Not the runtime's, so that a slow haproxy delays no keepalived.
        self.deferred = DeferredWork()
        saved = {name.partition(".")[0] for name in state_files.listing(paths.shards(self._settings))}
        numbers = {*map(str, range(self._settings.metadata.shards)), *filter(str.isdigit, saved)}
        self._shards = {number: Shard(number, runtime) for number in numbers}
        self._lock = threading.Lock()
        # Per shard, the namespaces that are to join (True) or leave: not yet begun, and under way.
        self._queued: dict[str, dict[NamespaceId, bool]] = {number: {} for number in numbers}
        self._loading: dict[str, dict[NamespaceId, bool]] = {number: {} for number in numbers}
        self._resting_until: dict[str, float] = {}
        self._failures: dict[NamespaceId, str] = {}
        # When the latest run of joins began, and when the last one came.
        self._first_join = self._last_join = 0.0

    def plan(self, wanted: Namespace, primary: bool | None) -> list[Change]:
        return guarded("metadata proxy", lambda: self._plan(wanted.name, wanted.metadata_proxy))

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        return self._plan(name, False)

    def finish_release(self, name: NamespaceId) -> None:
        self.leave(name)

    def _plan(self, name: NamespaceId, wanted: bool) -> list[Change]:
        if not name.is_qrouter:
            return []
        stock = StockProxy(name.owner_id, self._runtime)
        if not wanted:
            changes = (
                [Change("remove", "daemon", "stock haproxy", stock.remove, effect="replace")]
                if stock.present()
                else []
            )
            if name in self._failures or self._shards_of(name):
                changes.append(Change("remove", "daemon", "metadata proxy", lambda: self.leave(name)))
            return changes
        home = self._home(name)
        with self._lock:
            coming = self._queued[home.number].get(name, self._loading[home.number].get(name))
        if coming and name not in self._failures:
            return []
        inode = home.record.members.get(name)
        listening = coming is None and inode is not None and inode == netns.identity(name)
        if listening and home.is_current() and not stock.present() and self._shards_of(name) == [home]:
            return []
        return [
            Change(
                "change" if listening and home.is_running() else "add",
                "daemon",
                "metadata proxy",
                lambda: self._join(name),
            )
        ]

    def leftovers(self) -> set[NamespaceId]:
        with self._lock:
            return {
                name
                for number, shard in self._shards.items()
                for name, stays in (
                    dict.fromkeys(shard.record.members, True) | self._loading[number] | self._queued[number]
                ).items()
                if stays
            }

    def leave(self, name: NamespaceId, but: Shard | None = None) -> None:
        self._failures.pop(name, None)
        for shard in self._shards_of(name):
            if shard is not but:
                keep_queued_connections(name)
                self._queue(shard, {name: False})

    def maintain(self) -> None:
        """Watch the shards that were adopted, and try again what failed."""
        for shard in self._shards.values():
            self._watch(shard)
            self._revive(shard)
            if self._queued[shard.number]:
                self._queue(shard, {})

    def _watch(self, shard: Shard) -> None:
        if shard.is_running():
            self._on_exit(shard.record.pid, lambda: self._revive(shard))

    def _revive(self, shard: Shard) -> None:
        if self.deferred.pending(_job(shard)) or not shard.record.members or shard.is_running():
            return
        if self._settings.metadata.respawn_at_once:
            LOG.warning("The haproxy of metadata shard %s is not running: starting it", shard.number)
            self._queue(shard, {})
        else:
            # The service is to see a pass start it.
            for name in shard.record.members:
                self._mark_dirty(name)

    def _home(self, name: NamespaceId) -> Shard:
        return self._shards[str(zlib.crc32(name.encode()) % self._settings.metadata.shards)]

    def _shards_of(self, name: NamespaceId) -> list[Shard]:
        with self._lock:
            return [
                shard
                for number, shard in self._shards.items()
                if self._queued[number].get(
                    name, self._loading[number].get(name, name in shard.record.members)
                )
            ]

    def _join(self, name: NamespaceId) -> None:
        self._runtime.launcher.find("haproxy").require()
        home = self._home(name)
        home.is_current()  # Raises if the settings cannot be used.
        failure, now = self._failures.get(name), time.monotonic()
        if now > self._last_join + _DEBOUNCE:
            self._first_join = now
        self._last_join = now
        self._queue(home, {name: True})
        if failure:
            raise DataplaneError(f"no metadata proxy: {failure}")

    def _queue(self, shard: Shard, changes: dict[NamespaceId, bool]) -> None:
        with self._lock:
            self._queued[shard.number] |= changes
        delay = max(_DEBOUNCE, self._resting_until.get(shard.number, 0) - time.monotonic())
        self.deferred.schedule(_job(shard), delay, lambda: self._reload(shard), may_hurry=True)

    def _gather(self) -> None:
        """The routers of a batch join one after the other, and each reload starts a process."""
        while (
            left := min(self._last_join + _DEBOUNCE, self._first_join + _LONGEST_GATHERING) - time.monotonic()
        ) > 0:
            time.sleep(left)

    def _reload(self, shard: Shard) -> None:
        self._gather()
        with self._lock:
            changes = self._loading[shard.number] = self._queued[shard.number]
            self._queued[shard.number] = {}
        joining = {name for name, joins in changes.items() if joins}
        try:
            refused = shard.serve(set(shard.record.members) - set(changes) | joining)
        except Exception as error:
            self._failures |= dict.fromkeys(joining, one_line(error))
            with self._lock:
                # Nothing plans a removal twice, so `maintain` tries those again.
                leaving = dict.fromkeys(set(changes) - joining, False)
                self._queued[shard.number] = leaving | self._queued[shard.number]
            raise
        else:
            self._failures |= refused
            for name in joining & set(shard.record.members):
                self._replace_others(name, shard)
        finally:
            spacing = max(_MIN_SPACING, _SPACING_PER_MEMBER * len(shard.record.members))
            self._resting_until[shard.number] = time.monotonic() + spacing
            with self._lock:
                self._loading[shard.number] = {}
            self._watch(shard)
        # This reload's outcome replaces the last one's, so it repeats the failures that still stand.
        refused |= {name: why for name, why in self._failures.copy().items() if self._home(name) is shard}
        if refused:
            raise DataplaneError("; ".join(dict.fromkeys(refused.values())))

    def _replace_others(self, name: NamespaceId, shard: Shard) -> None:
        """Now that the shard listens there, whatever did before may stop."""
        self.leave(name, but=shard)
        stock = StockProxy(name.owner_id, self._runtime)
        if stock.present():
            keep_queued_connections(name)
            stock.remove()


def _job(shard: Shard) -> str:
    return f"metadata shard {shard.number}"
