"""Which of the namespaces that are due go to the dataplane together, and when."""

import dataclasses
from collections.abc import Iterable

from l3agent.agent.core.clock import Loop, Timer
from l3agent.agent.core.due_slots import DueSlots
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.slots import FipSlot, RouterSlot, Slot
from l3agent.model.namespace_id import NamespaceId

# Plugging ports is the slow part. A batch is kept short, because its namespaces wait for each other.
_BATCH_WEIGHT, _PLUGGING_WEIGHT, _ITEMS_PER_WEIGHT = 40, 5, 50
# Batches share one interpreter, so a second is begun only for more urgent work, or when the first is slow.
_PATIENCE = 0.25
_MOST_BATCHES, _MOST_UNHURRIED = 6, 3


@dataclasses.dataclass(eq=False)
class Batch:
    priority: Priority
    slots: list[Slot]
    began: float
    # It runs until the batch counts as slow.
    patience: Timer


def _size(slot: Slot) -> int:
    if not isinstance(slot, RouterSlot) or not slot.component:
        return 0
    info, router = slot.component.info, slot.component.info.router
    neighbours = sum(map(len, info.neighbours.values()))
    return 10 * len(router.all_interfaces) + len(router.floating_ips) + len(router.routes) + neighbours // 4


class Batches:
    def __init__(self, loop: Loop, due: DueSlots) -> None:
        self._loop, self._due = loop, due
        self.in_flight: list[Batch] = []
        # Namespaces that were there at the start, and so are quick to program.
        self.inherited: set[NamespaceId] = set()

    def take(self) -> Batch | None:
        for priority, slots in self._due.by_priority.items():
            if slots and self._has_room(priority) and (chosen := self._choose(slots)):
                for slot in chosen:
                    self._due.remove(slot)
                    slot.in_pass = True
                self.in_flight.append(Batch(priority, chosen, self._loop.now(), Timer(self._loop)))
                self.in_flight[-1].patience.start(_PATIENCE)
                return self.in_flight[-1]
        return None

    def finish(self, batch: Batch) -> None:
        self.in_flight.remove(batch)
        batch.patience.cancel()
        for slot in batch.slots:
            slot.in_pass = False

    def _has_room(self, priority: Priority) -> bool:
        most = _MOST_BATCHES if priority < Priority.SYNC else _MOST_UNHURRIED
        return len(self.in_flight) < most and not any(
            batch.patience.is_running and batch.priority <= priority for batch in self.in_flight
        )

    def _weight(self, slot: Slot) -> int:
        staying = not isinstance(slot, RouterSlot) or slot.component is not None
        quick = staying and (slot.applied is not None or slot.name in self.inherited)
        return (1 if quick else _PLUGGING_WEIGHT) + _size(slot) // _ITEMS_PER_WEIGHT

    def _choose(self, due: Iterable[Slot]) -> list[Slot]:
        chosen: dict[Slot, None] = {}
        unused_fips, weight = [], 0
        for slot in due:
            fip = slot.fip if isinstance(slot, RouterSlot) else None
            if weight >= _BATCH_WEIGHT:
                return list(chosen)
            if slot.in_pass or (fip and fip.in_pass):
                continue
            if isinstance(slot, FipSlot) and not slot.members:
                # It goes after the routers that are leaving it.
                unused_fips.append(slot)
                continue
            huge = self._weight(slot) >= _BATCH_WEIGHT
            # The shared namespace is read whole, so it comes along only if it has changed or is suspect.
            changed = fip and fip.due is not None and fip.due < Priority.BACKGROUND
            if fip and (changed or (slot.failed_passes and not huge)):
                chosen[fip] = None
            if not (huge and chosen):
                chosen[slot] = None
                weight += self._weight(slot)
        return [*chosen, *(unused_fips if weight < _BATCH_WEIGHT else ())]
