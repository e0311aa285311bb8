"""What the supervisor's parts share."""

import threading
import weakref

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons.deferred import DeferredWork
from l3agent.dataplane.daemons.keeper_client import KeeperClient
from l3agent.dataplane.daemons.launcher import Launcher, LocalLauncher
from l3agent.dataplane.daemons.process import ProcessTable, Signature
from l3agent.errors import DataplaneError


class Runtime:
    def __init__(self, settings: DataplaneSettings) -> None:
        self.settings = settings
        self.table = ProcessTable()
        self.deferred = DeferredWork()
        self.keeper = KeeperClient(settings) if settings.keeper_path else None
        # For what only the stock agent starts, which is none of the keeper's business.
        self.local = LocalLauncher(settings)
        self.launcher: Launcher = self.keeper or self.local
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._locking = threading.Lock()

    def lock_of(self, router_id: str) -> threading.Lock:
        """It keeps a delayed reload apart from a stop."""
        with self._locking:
            return self._locks.setdefault(router_id, threading.Lock())

    def refuse_second_daemons(self) -> None:
        """Raise if a keeper would start daemons beside those that were started without it."""
        state_path, keeper_path = self.settings.state_path, self.settings.keeper_path
        if keeper_path in (None, state_path):
            return
        for program, place in {"keepalived": "/", "radvd": "/", "haproxy": "/l3agent/metadata/"}.items():
            earlier = self.table.candidates(Signature(program, f" {state_path}{place}"))
            if pids := set(earlier) - set(self.table.candidates(Signature(program, f" {keeper_path}/"))):
                raise DataplaneError(
                    f"{program} (process {min(pids)}) runs with its files in {state_path}, where the keeper "
                    "would not find it",
                    "set [l3agent] keeper_path = $state_path",
                )
