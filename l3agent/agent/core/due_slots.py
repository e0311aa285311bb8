"""Which namespaces need a pass, now or later."""

from l3agent.agent.core.clock import Loop, Timer
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.slots import Slot


class DueSlots:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # In the order of their arrival.
        self.by_priority: dict[Priority, dict[Slot, None]] = {priority: {} for priority in Priority}
        self._timers: dict[Slot, Timer] = {}

    def wake(self, slot: Slot, priority: Priority, request_id: str | None = None) -> None:
        slot.request_id = request_id or slot.request_id
        slot.is_doubted |= priority is not Priority.NOTIFIED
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
