"""HA states: heard from the dataplane, and reported to the server in their order."""

import logging
import threading
import time
from collections.abc import Sequence

from l3agent.agent.events import Observer, Work
from l3agent.agent.pacing import Priority
from l3agent.agent.slots import RouterSlot
from l3agent.agent.tracker import Tracker
from l3agent.errors import DataplaneError, ServerError
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.dataplane import Dataplane, Outcome
from l3agent.state.names import owner_id

LOG = logging.getLogger(__name__)

_POLL_SECONDS = 5.0
# Transitions come in crowds, and those this close share a report.
_GATHERING = 0.1


def state_name(primary: bool) -> str:
    return "active" if primary else "standby"


class HaStatus(Observer):
    def __init__(
        self,
        server: PluginApi,
        dataplane: Dataplane,
        tracker: Tracker,
        changed: threading.Condition,
        observers: Sequence[Observer],
        hold_time: float,
    ) -> None:
        """`active` moves ports, so it waits for `hold_time`: an election can have a passing winner."""
        self._server, self._dataplane, self._tracker, self._changed = server, dataplane, tracker, changed
        self._observers, self._hold_time = observers, hold_time
        self._cursor = 0
        self._due: dict[str, float] = {}
        self._compared: dict[str, float] = {}
        self._woken = threading.Event()

    def _schedule(self, slot: RouterSlot, wait: float) -> None:
        self._due[slot.name] = time.monotonic() + wait
        self._woken.set()

    def listen(self) -> None:
        try:
            self._cursor, states = self._dataplane.ha_states(self._cursor, _POLL_SECONDS)
        except DataplaneError:
            # A new dataplane process watches nothing, and has no delayed work, until it is shown everything.
            self._cursor = 0
            with self._changed:
                for any_slot in self._tracker.slots():
                    if any_slot.wanted:
                        any_slot.wake(Priority.SYNC)
                self._changed.notify_all()
            raise
        transitions = []
        with self._changed:
            for name, primary in states.items():
                slot = self._tracker.routers.get(name)
                if slot is None or slot.component is None or not slot.component.facts.router.ha:
                    continue
                if primary != slot.primary:
                    LOG.info("%s is %s", name, state_name(primary))
                    transitions.append((slot.component, primary))
                    if slot.primary is not None:
                        # keepalived may not have loaded the latest addresses yet.
                        slot.applied = None
                        slot.wake(Priority.NOTIFIED)
                slot.primary = primary
                # News without a change is a rival that was heard, and the server may believe the rival.
                self._schedule(slot, self._hold_time if primary else 0)
            if transitions:
                self._changed.notify_all()
        for component, primary in transitions:
            for observer in self._observers:
                observer.ha_changed(component, primary)

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        """Each fetch shows what the server believes."""
        slot, component = work.slot, work.component
        if component is None or not isinstance(slot, RouterSlot) or slot.primary is None:
            self._compared.pop(slot.name, None)
        elif self._compared.get(slot.name) != component.fetched_at:
            self._compared[slot.name] = component.fetched_at
            with self._changed:
                if component.facts.router.ha_state != state_name(slot.primary) and slot.name not in self._due:
                    self._schedule(slot, 0)

    def report_all(self) -> None:
        with self._changed:
            for slot in self._tracker.routers.values():
                if slot.primary is not None and slot.name not in self._due:
                    self._schedule(slot, 0)

    def wake(self) -> None:
        self._woken.set()

    def report(self) -> None:
        self._woken.clear()
        with self._changed:
            now = time.monotonic()
            first = min(self._due.values(), default=None)
            batch = {name: due for name, due in self._due.items() if due <= now}
            slots = filter(None, map(self._tracker.routers.get, batch))
            states = {owner_id(s.name): state_name(s.primary) for s in slots if s.primary is not None}
        if first is None or now < first + _GATHERING:
            self._woken.wait(None if first is None else first + _GATHERING - now)
            return
        refused = self._send(states) if states else []
        with self._changed:
            for name, due in batch.items():
                if self._due[name] == due and owner_id(name) in refused:
                    self._due[name] = time.monotonic() + 10
                elif self._due[name] == due:
                    del self._due[name]

    def _send(self, states: dict[str, str]) -> list[str]:
        """Returns the routers whose report makes the server raise. They must not hold back the others'."""
        try:
            self._server.report_ha_states(states)
        except ServerError as error:
            items = list(states.items())
            if len(items) == 1:
                LOG.warning("Will report the HA state of router %s again: %s", items[0][0], error)
                return list(states)
            return self._send(dict(items[::2])) + self._send(dict(items[1::2]))
        return []
