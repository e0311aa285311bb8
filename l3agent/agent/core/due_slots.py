"""Which namespaces need a pass, now or later."""

from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.slots import Slot
from l3agent.loop import Loop, Timer


class DueSlots:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # In the order of their arrival.
        self.by_priority: dict[Priority, dict[Slot, None]] = {priority: {} for priority in Priority}
        self._timers: dict[Slot, Timer] = {}
        # While repairs are paused, the namespaces that wait for one.
        self._paused: dict[Slot, None] | None = None

    def pause_repairs(self, paused: bool) -> None:
        """Hold back the passes that look for drift, or let them go. Tests use it to keep damage in place."""
        waiting = self._paused or {}
        self._paused = waiting if paused else None
        for slot in () if paused else waiting:
            self.wake(slot, Priority.REPAIR)

    def wake(self, slot: Slot, priority: Priority, request_id: str | None = None) -> None:
        if self._paused is not None and priority in (Priority.REPAIR, Priority.BACKGROUND):
            self._paused[slot] = None
            return
        slot.request_id = request_id or slot.request_id
        if slot.due is None or priority < slot.due:
            self.remove(slot)
            slot.due = priority
            self.by_priority[priority][slot] = None

    def wake_later(self, slot: Slot, priority: Priority, delay: float) -> None:
        """Any earlier pass takes the place of this one."""
        if slot.due is None:
            self.remove(slot)
            self._timers[slot] = Timer(self._loop, lambda: self.wake(slot, priority))
            self._timers[slot].start(delay)

    def remove(self, slot: Slot) -> None:
        if self._paused:
            self._paused.pop(slot, None)
        if slot.due is not None:
            del self.by_priority[slot.due][slot]
            slot.due = None
        if timer := self._timers.pop(slot, None):
            timer.cancel()
            # It stays on the loop's heap until its time, and must not keep the router's data alive.
            timer.callback = tuple

    def backlog(self) -> int:
        """How many wait for more than a routine check."""
        return sum(len(slots) for p, slots in self.by_priority.items() if p < Priority.BACKGROUND)
