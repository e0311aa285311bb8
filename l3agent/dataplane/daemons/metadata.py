"""Which routers each shared haproxy serves, and when it is reloaded."""

import threading
import time
import zlib

from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import paths, state_files
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.daemons.shard import Shard, keep_queued_connections
from l3agent.dataplane.daemons.stock import StockProxy
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, one_line
from l3agent.state.names import owner_id

_DEBOUNCE = 0.05
# Seconds between a shard's reloads. They cost in proportion to its members, and must not crowd out a sync.
_MIN_SPACING, _SPACING_PER_MEMBER = 0.25, 0.02


class MetadataProxies:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._settings, self._later = runtime, runtime.settings, runtime.later
        saved = {name.partition(".")[0] for name in state_files.listing(paths.shards(self._settings))}
        numbers = {*map(str, range(self._settings.metadata.shards)), *filter(str.isdigit, saved)}
        self._shards = {number: Shard(number, runtime) for number in numbers}
        self._lock = threading.Lock()
        # Per shard, the namespaces that are to join (True) or leave: not yet begun, and under way.
        self._queued: dict[str, dict[str, bool]] = {number: {} for number in numbers}
        self._loading: dict[str, dict[str, bool]] = {number: {} for number in numbers}
        self._resting_until: dict[str, float] = {}
        self._failures: dict[str, str] = {}

    def plan(self, name: str, wanted: bool) -> list[Change]:
        stock = StockProxy(owner_id(name), self._runtime)
        if not wanted:
            changes = [Change("remove", "daemon", "stock haproxy", stock.remove)] if stock.present() else []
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

    def members(self) -> set[str]:
        with self._lock:
            return {
                name
                for number, shard in self._shards.items()
                for name, stays in (
                    dict.fromkeys(shard.record.members, True) | self._loading[number] | self._queued[number]
                ).items()
                if stays
            }

    def leave(self, name: str, but: Shard | None = None) -> None:
        self._failures.pop(name, None)
        for shard in self._shards_of(name):
            if shard is not but:
                keep_queued_connections(name)
                self._queue(shard, {name: False})

    def maintain(self) -> list[str]:
        lines = []
        for shard in self._shards.values():
            if self._later.pending(_job(shard)):
                continue
            if self._settings.metadata.respawn_at_once and shard.record.members and not shard.is_running():
                lines.append(f"the haproxy of metadata shard {shard.number} is not running: starting it")
                self._queue(shard, {})
            elif self._queued[shard.number]:
                self._queue(shard, {})
        return lines

    def _home(self, name: str) -> Shard:
        return self._shards[str(zlib.crc32(name.encode()) % self._settings.metadata.shards)]

    def _shards_of(self, name: str) -> list[Shard]:
        with self._lock:
            return [
                shard
                for number, shard in self._shards.items()
                if self._queued[number].get(
                    name, self._loading[number].get(name, name in shard.record.members)
                )
            ]

    def _join(self, name: str) -> None:
        self._runtime.launcher.find("haproxy").require()
        home = self._home(name)
        home.is_current()  # Raises if the settings cannot be used.
        failure = self._failures.get(name)
        self._queue(home, {name: True})
        if failure:
            raise DataplaneError(f"no metadata proxy: {failure}")

    def _queue(self, shard: Shard, changes: dict[str, bool]) -> None:
        with self._lock:
            self._queued[shard.number] |= changes
        delay = max(_DEBOUNCE, self._resting_until.get(shard.number, 0) - time.monotonic())
        self._later.schedule(_job(shard), delay, lambda: self._reload(shard), may_hurry=True)

    def _reload(self, shard: Shard) -> None:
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
        # This reload's outcome replaces the last one's, so it repeats the failures that still stand.
        refused |= {name: why for name, why in self._failures.copy().items() if self._home(name) is shard}
        if refused:
            raise DataplaneError("; ".join(dict.fromkeys(refused.values())))

    def _replace_others(self, name: str, shard: Shard) -> None:
        """Now that the shard listens there, whatever did before may stop."""
        self.leave(name, but=shard)
        stock = StockProxy(owner_id(name), self._runtime)
        if stock.present():
            keep_queued_connections(name)
            stock.remove()


def _job(shard: Shard) -> str:
    return f"metadata shard {shard.number}"
