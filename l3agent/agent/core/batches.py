"""Which of the namespaces that are due go to the dataplane together, and when."""

import dataclasses
import enum
import itertools
from collections.abc import Iterable

from l3agent.agent.core.due_slots import DueSlots
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.slots import FipSlot, RouterSlot, Slot
from l3agent.loop import Loop, Timer
from l3agent.model.namespace_id import NamespaceId

# Plugging ports is the slow part. A batch is kept short, because its namespaces wait for each other.
_BATCH_WEIGHT, _PLUGGING_WEIGHT, _ITEMS_PER_WEIGHT = 40, 5, 50
# Batches share one interpreter, so a second is begun only for more urgent work, or when the first is slow.
_SLOW_AFTER, _UNHURRIED_SLOW_AFTER = 0.25, 0.5
_MOST_BATCHES, _MOST_UNHURRIED = 6, 3
# The size from which a router counts as large.
_LARGE = 100


class Lane(enum.Enum):
    """No batch waits for one in another lane."""

    SMALL = enum.auto()
    # These go one in a batch, and the smallest first.
    LARGE = enum.auto()
    # The dataplane died in their last pass. They go one at a time, to find the cause.
    SUSPECT = enum.auto()


@dataclasses.dataclass(eq=False)
class Batch:
    priority: Priority
    lane: Lane
    slots: list[Slot]
    began: float
    # It runs until the batch counts as slow.
    young: Timer
    # Those of its passes that have not ended, and do not just wait for the switch or a daemon.
    working: set[Slot]


def _size(slot: Slot) -> int:
    return slot.component.size if isinstance(slot, RouterSlot) and slot.component else 0


def _lane(slot: Slot) -> Lane:
    return Lane.SUSPECT if slot.crashes else Lane.LARGE if _size(slot) >= _LARGE else Lane.SMALL


def _changed_fip(slot: Slot) -> FipSlot | None:
    """The shared namespace is read whole, so it comes along only if it has changed."""
    fip = slot.fip if isinstance(slot, RouterSlot) else None
    return fip if fip and not fip.in_pass and fip.due is not None and fip.due < Priority.BACKGROUND else None


class Batches:
    def __init__(self, loop: Loop, due: DueSlots) -> None:
        self._loop, self._due = loop, due
        # The batch of each namespace that is in a pass.
        self.of_slot: dict[Slot, Batch] = {}
        self.in_flight: list[Batch] = []
        # Namespaces that were there at the start, and so are quick to program.
        self.inherited: set[NamespaceId] = set()
        self.uses_veths = False

    def take(self) -> Batch | None:
        for (priority, slots), lane in itertools.product(self._due.by_priority.items(), Lane):
            if slots and self._has_room(priority, lane) and (chosen := self._choose(slots, lane)):
                batch = Batch(priority, lane, chosen, self._loop.now(), Timer(self._loop), set(chosen))
                for slot in chosen:
                    self._due.remove(slot)
                    slot.in_pass, self.of_slot[slot] = True, batch
                batch.young.start(_SLOW_AFTER if priority < Priority.SYNC else _UNHURRIED_SLOW_AFTER)
                self.in_flight.append(batch)
                return batch
        return None

    def make_room(self, slot: Slot) -> None:
        """Let other batches begin as if this namespace's pass had ended."""
        batch = self.of_slot[slot]
        batch.working.discard(slot)
        if not batch.working and batch in self.in_flight:
            self.in_flight.remove(batch)
            batch.young.cancel()

    def finish(self, slot: Slot) -> None:
        self.make_room(slot)
        del self.of_slot[slot]
        slot.in_pass = False

    def _is_free(self, slot: Slot) -> bool:
        fip = slot.fip if isinstance(slot, RouterSlot) else None
        return not slot.in_pass and not (fip and fip.in_pass and fip in self.of_slot[fip].working)

    def _has_room(self, priority: Priority, lane: Lane) -> bool:
        ahead = [batch for batch in self.in_flight if batch.lane is lane]
        most = _MOST_BATCHES if priority < Priority.SYNC else _MOST_UNHURRIED
        return len(ahead) < {Lane.SMALL: most, Lane.LARGE: 2, Lane.SUSPECT: 1}[lane] and not any(
            batch.young.is_running and batch.priority <= priority for batch in ahead
        )

    def _weight(self, slot: Slot) -> int:
        staying = not isinstance(slot, RouterSlot) or slot.component is not None
        # ovs-vswitchd goes through all its ports for each batch. Those of a sync stay short, to be overtaken.
        in_bulk = self.uses_veths and slot.due is Priority.NOTIFIED
        quick = staying and (in_bulk or slot.applied is not None or slot.name in self.inherited)
        return (1 if quick else _PLUGGING_WEIGHT) + _size(slot) // _ITEMS_PER_WEIGHT

    def _choose(self, due: Iterable[Slot], lane: Lane) -> list[Slot]:
        free = (slot for slot in due if _lane(slot) is lane and self._is_free(slot))
        if lane is Lane.SMALL:
            return self._fill(free)
        if lane is Lane.SUSPECT and any(slot.crashes for slot in self.of_slot):
            return []
        slot = min(free, key=_size, default=None)
        # Small routers would wait for a `fip-` namespace that is in this batch, so it goes first, alone.
        return [_changed_fip(slot) or slot] if slot else []

    def _fill(self, due: Iterable[Slot]) -> list[Slot]:
        chosen: dict[Slot, None] = {}
        unused_fips, weight = [], 0
        for slot in due:
            if weight >= _BATCH_WEIGHT:
                return list(chosen)
            if isinstance(slot, FipSlot) and not slot.members:
                # It goes after the routers that are leaving it.
                unused_fips.append(slot)
                continue
            if (
                isinstance(slot, RouterSlot)
                and slot.fip
                and (_changed_fip(slot) or (slot.failed_passes and not slot.fip.in_pass))
            ):
                chosen[slot.fip] = None
            chosen[slot] = None
            weight += self._weight(slot)
        return [*chosen, *(unused_fips if weight < _BATCH_WEIGHT else ())]
