"""Keeps namespaces repaired from their saved router info, while the server has not confirmed them."""

import functools
import logging

from l3agent.agent.core.observer import Observer
from l3agent.agent.core.slots import TrackedComponent
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.workers.saved_routers import SavedRouters
from l3agent.loop import Loop, Timer
from l3agent.model.components import ComponentType
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router_info import RouterInfo
from l3agent.state.dataplane import Dataplane

LOG = logging.getLogger(__name__)

# A server that answers is quicker to ask than the files are to check.
_PATIENCE = 2.0


class Restoring(Observer):
    """It restores only namespaces that were found at the start."""

    def __init__(self, loop: Loop, tracker: Tracker, saved: SavedRouters, dataplane: Dataplane) -> None:
        self._loop, self._tracker, self._saved, self._dataplane = loop, tracker, saved, dataplane
        self._timer = Timer(loop, self._load)

    def start(self) -> None:
        self._timer.start(_PATIENCE)

    def fetched(self, seconds: float, failures: int) -> None:
        if self._timer.is_running and not failures:
            self.start()

    def _load(self) -> None:
        if names := [name for name, slot in self._tracker.routers.items() if slot.unanswered]:
            self._loop.submit(
                functools.partial(self._read, names),
                self._loaded,
                lambda error: LOG.error("The saved routers cannot be read", exc_info=error),
            )

    def _read(self, names: list[NamespaceId]) -> list[tuple[ComponentType, RouterInfo]]:
        """Runs on a worker. An outdated file could open again what the host has closed since."""
        outdated = set(self._dataplane.with_outdated_file(names))
        return self._saved.load(name for name in names if name not in outdated)

    def _loaded(self, saved: list[tuple[ComponentType, RouterInfo]]) -> None:
        restored = 0
        for component_type, info in saved:
            component = TrackedComponent(component_type, info, size=info.size)
            slot = self._tracker.routers.get(NamespaceId.of(component.router_id, component_type))
            if slot and component.key.type in slot.unanswered and not self._tracker.slot_of(component.key):
                self._tracker.restore(slot, component)
                restored += 1
        if restored:
            LOG.info("Keeping %d components as they were saved, until the server confirms them", restored)
