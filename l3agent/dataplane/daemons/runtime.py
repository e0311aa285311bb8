"""What all daemons' drivers share: the way to start and find daemons, and threads to wait for them on."""

import concurrent.futures
from collections.abc import Callable, Sequence

from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons.daemon import Launcher, LocalLauncher
from l3agent.dataplane.daemons.keeper import KeeperClient
from l3agent.dataplane.daemons.programs import DaemonProgram, ProcessTable, Signature, directories_of
from l3agent.dataplane.engine import Engine
from l3agent.dataplane.event_loop import EventLoop
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.model.components import NamespaceId

# So many namespaces can start or stop their daemons at once.
_THREADS = 16


class Runtime:
    def __init__(
        self, settings: DataplaneSettings, loop: EventLoop, engine: Engine, known: Sequence[DaemonProgram]
    ) -> None:
        self.settings, self.loop, self.engine, self._known = settings, loop, engine, known
        self.directories = directories_of(known, settings)
        self.table = ProcessTable(known)
        self.pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "Daemons")
        self.keeper = KeeperClient(settings, self.directories) if settings.keeper_path else None
        # For what only the stock agent starts, which is none of the keeper's business.
        self.local = LocalLauncher(settings)
        self.launcher: Launcher = self.keeper or self.local
        # What other drivers must do before the agent takes an HA router off the member in a namespace.
        self.before_stepping_down: list[Callable[[str], None]] = []

    def stepping_down(self, name: str) -> None:
        """Tell the other drivers. Their failure must not keep the addresses on this member."""
        for act in self.before_stepping_down:
            with failure_means_no():
                act(name)

    def ask_for_pass(self, name: NamespaceId) -> None:
        """Mark a namespace dirty, from any thread."""
        self.loop.post(lambda: self.engine.mark_dirty(name))

    def has_new_keeper(self) -> bool:
        return bool(self.keeper and self.keeper.is_new())

    def refuse_second_daemons(self) -> None:
        """Raise if a keeper would start daemons beside those that were started without it."""
        state_path, keeper_path = self.settings.state_path, self.settings.keeper_path
        if keeper_path is None or keeper_path == state_path:
            return
        for program in self._known:
            if program.marker and keeper_path in (marker := program.marker(self.settings)):
                earlier = self.table.candidates(
                    Signature(program, marker.replace(keeper_path, state_path, 1))
                )
                if earlier:
                    raise DataplaneError(
                        f"{program.name} (process {min(earlier)}) runs with its files in {state_path}, "
                        "where the "
                        "keeper would not find it",
                        "set [l3agent] keeper_path = $state_path",
                    )
