"""Looks after all the daemons, through a driver for each kind."""

from collections.abc import Callable

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons.driver import DaemonDriver
from l3agent.dataplane.daemons.ha_driver import HaDriver
from l3agent.dataplane.daemons.metadata import MetadataProxies, OnExit
from l3agent.dataplane.daemons.radvd import RadvdDriver
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.daemons.stock import StockProxy
from l3agent.dataplane.daemons.strongswan import StrongswanDriver
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.namespace import Namespace


class Supervisor:
    def __init__(
        self, settings: DataplaneSettings, on_exit: OnExit, mark_dirty: Callable[[NamespaceId], None]
    ) -> None:
        self._settings, self._mark_dirty = settings, mark_dirty
        self._runtime = Runtime(settings)
        self.ha = HaDriver(self._runtime)
        self._radvd = RadvdDriver(self._runtime)
        self._metadata = MetadataProxies(self._runtime, on_exit, mark_dirty)
        self.strongswan = StrongswanDriver(self._runtime)
        self.drivers: list[DaemonDriver] = [self.ha, self._radvd, self._metadata, self.strongswan]
        self._deferred = (self._runtime.deferred, self._metadata.deferred)

    def check(self) -> None:
        self._runtime.refuse_second_daemons()

    def plan(self, wanted: Namespace, primary: bool | None) -> list[Change]:
        return [change for driver in self.drivers for change in driver.plan(wanted, primary)]

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        return [change for driver in self.drivers for change in driver.plan_removal(name)]

    def pids(self, wanted: Namespace) -> tuple[int, ...]:
        return tuple(pid for driver in self.drivers for pid in driver.pids(wanted) if pid)

    def leftovers(self) -> set[NamespaceId]:
        return {name for driver in self.drivers for name in driver.leftovers()}

    def maintain(self) -> list[str]:
        """Look after what belongs to no single namespace. Returns lines for the log."""
        lines = self._take_failures()
        if news := self._runtime.keeper and self._runtime.keeper.news():
            lines.append(news.text)
            # Their passes failed while no keeper ran, and must not wait for their retries.
            kept = (self.ha, self._radvd, self.strongswan) if news.is_new else ()
            for name in (name for driver in kept for name in driver.leftovers()):
                self._mark_dirty(name)
        self._metadata.maintain()
        return lines

    def _take_failures(self) -> list[str]:
        return [line for deferred in self._deferred for line in deferred.take_failures()]

    def flush(self) -> None:
        """Wait for the delayed reloads."""
        self.close()
        if failures := self._take_failures():
            raise DataplaneError("; ".join(failures))

    def release(self) -> list[str]:
        """Prepare for a stock agent that starts next. All daemons keep serving. Returns lines for the log."""
        if self._settings.keeper_path not in (None, self._settings.state_path):
            raise DataplaneError(
                "the stock agent cannot adopt daemons whose files are outside state_path",
                "stop the keeper, unset [l3agent] keeper_path, and run this again",
            )
        self.close()
        return self._take_failures() + self.ha.release()

    def released(self, name: NamespaceId) -> bool:
        """Whether the stock agent's daemons do all that ours did in this namespace."""
        if not netns.exists(name):
            return True
        member = self.ha.member(name)
        if member.namespace() == name:
            if not member.released():
                return False
            if not member.keepalived.is_primary(name):
                # The stock agent runs no proxy on a standby.
                return True
        if name not in self._metadata.leftovers() or StockProxy(name.owner_id, self._runtime).serves(name):
            return True
        member.prompt_stock_monitor()
        return False

    def finish_release(self, name: NamespaceId) -> None:
        """The metadata listener goes with the next reload: see `flush`."""
        for driver in self.drivers:
            driver.finish_release(name)

    def close(self) -> None:
        """Finish the delayed reloads, and leave the daemons running."""
        for deferred in self._deferred:
            deferred.wait()
