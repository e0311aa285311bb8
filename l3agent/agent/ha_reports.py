"""Tells the server each HA member's role."""

import functools
import logging
from collections.abc import Sequence

from neutron_lib import constants

from l3agent.agent.core import Core, Part
from l3agent.agent.fetch_queue import FetchRequest
from l3agent.agent.slots import Contact, Priority, Reconciled, RouterSlot
from l3agent.errors import ServerError, ServerTimeout
from l3agent.loop import Retries, Timer, back_off
from l3agent.model.components import ComponentKey, ComponentType, NamespaceId
from l3agent.model.router import Router
from l3agent.rpc.plugin_api import PluginApi

LOG = logging.getLogger(__name__)

# Transitions come in crowds, and those this close share a report.
_GATHERING = 0.1
_SHORTEST_HOLD, _AFTER_REFUSAL, _LONGEST_DOUBT = 0.5, 10.0, 60.0
# A rival's report can reach the server after ours. Seconds until each look at what the server has.
_VERIFY_AFTER, _VERIFY_TOGETHER = (5.0, 30.0), 2.0


def state_name(primary: bool) -> str:
    return str(constants.HA_ROUTER_STATE_ACTIVE if primary else constants.HA_ROUTER_STATE_STANDBY)


def _send(api: PluginApi, states: dict[str, str]) -> dict[str, ServerError]:
    """Returns the routers whose report makes the server raise. They must not hold back the others'."""
    try:
        api.report_ha_states(states)
    except ServerError as error:
        items = list(states.items())
        if len(items) == 1:
            return {items[0][0]: error}
        return _send(api, dict(items[::2])) | _send(api, dict(items[1::2]))
    return {}


class HaReports(Part):
    """One report is made at a time, so that the server hears of transitions in their order."""

    def __init__(self, core: Core, advert_interval: float) -> None:
        super().__init__(core)
        # `active` moves ports, so it waits: an election can have a passing winner.
        self.hold_time = max(advert_interval, _SHORTEST_HOLD)
        self._held: dict[NamespaceId, Timer] = {}
        self._ready: dict[NamespaceId, None] = {}
        self._sending: list[NamespaceId] = []
        self._retries = Retries(core.loop, "Reporting HA states", self._send_ready)
        self._timeouts = 0
        # The serial of the last fetch whose `_ha_state` was compared with the role.
        self._compared: dict[NamespaceId, int] = {}
        self._verifications: dict[NamespaceId, Timer] = {}
        self._first_heard: dict[NamespaceId, float] = {}

    def _state(self, name: NamespaceId) -> str | None:
        slot = self._tracker.routers.get(name)
        if not slot or not slot.component or slot.component.is_restored or not slot.component.info.router.ha:
            return None
        return None if slot.primary is None else state_name(slot.primary)

    def _report_after(self, name: NamespaceId, delay: float) -> None:
        self._ready.pop(name, None)
        self._held.setdefault(name, Timer(self._loop, lambda: self._release(name))).start(delay)

    def _release(self, name: NamespaceId) -> None:
        del self._held[name]
        self._ready[name] = None
        if not self._retries.timer.is_running:
            self._retries.timer.start(_GATHERING)

    def _report_soon(self, name: NamespaceId) -> None:
        if name not in self._held and name not in self._ready:
            self._report_after(name, 0)

    def ha_role_heard(self, slot: RouterSlot, changed: bool) -> None:
        """News without a change is a rival that was heard, and the server may believe the rival."""
        self._report_after(slot.name, self.hold_time if slot.primary else 0)
        if earlier := self._verifications.pop(slot.name, None):
            earlier.cancel()
        # At a start the role is merely learnt, from the first pass and from the first event.
        now = self._loop.now()
        if now - self._first_heard.setdefault(slot.name, now) > _SHORTEST_HOLD and slot.primary:
            self._verify_after(slot.name, _VERIFY_AFTER)

    def _verify_after(self, name: NamespaceId, delays: Sequence[float]) -> None:
        def verify() -> None:
            del self._verifications[name]
            if self._state(name):
                key = ComponentKey(name.owner_id, ComponentType.CENTRALIZED)
                self._queue.put([key], FetchRequest(Priority.SYNC))
                if delays[1:]:
                    self._verify_after(name, delays[1:])

        delay = self.hold_time + delays[0]
        self._verifications[name] = Timer(self._loop, verify)
        self._verifications[name].start(delay + -(self._loop.now() + delay) % _VERIFY_TOGETHER)

    def reconciled(self, done: Reconciled) -> None:
        """Each fetch shows what the server believes."""
        name, component, state = done.job.name, done.component, self._state(done.job.name)
        if component is None:
            self._first_heard.pop(name, None)
        if component is None or component.is_restored or state is None:
            self._compared.pop(name, None)
        elif self._compared.get(name) != component.serial:
            self._compared[name] = component.serial
            if not self._is_believed(component.info.router, state) and name not in self._sending:
                self._report_soon(name)

    def _is_believed(self, router: Router, state: str) -> bool:
        """The server binds the ports to whoever last said `active`."""
        is_bound_here = all(port.host in (None, self._api.host) for port in router.replicated_ports)
        return router.ha_state == state and (is_bound_here or state != constants.HA_ROUTER_STATE_ACTIVE)

    def contact_made(self, contact: Contact) -> None:
        for name in filter(self._state, self._tracker.routers if contact == "revived" else ()):
            self._report_soon(name)

    def _send_ready(self) -> None:
        if not self._sending:
            states = {name: state for name in self._ready if (state := self._state(name))}
            self._sending, self._ready = list(states), {}
            if by_router := {name.owner_id: state for name, state in states.items()}:
                self._loop.submit(functools.partial(_send, self._api, by_router), self._sent, self._failed)

    def _sent(self, refused: dict[str, ServerError]) -> None:
        sent, self._sending, self._timeouts = self._sending, [], 0
        self._retries.succeeded()
        for name in sent:
            if name.owner_id in refused and name not in self._held and name not in self._ready:
                LOG.warning(
                    "Will report the HA state of router %s again: %s", name.owner_id, refused[name.owner_id]
                )
                self._report_after(name, _AFTER_REFUSAL)
        self._send_ready()

    def _failed(self, error: Exception) -> None:
        sent, self._sending = self._sending, []
        if isinstance(error, ServerTimeout):
            # The server may still be at it, and updates a router's ports for each report. So the routers are
            # fetched, which only reads, and only those that it then has wrong are reported again.
            self._timeouts += 1
            keys = [ComponentKey(name.owner_id, ComponentType.CENTRALIZED) for name in sent]
            delay = back_off(self._loop, self._timeouts + 4, _LONGEST_DOUBT)
            self._queue.put(keys, FetchRequest(Priority.SYNC), delay)
        else:
            self._ready |= {name: None for name in sent if name not in self._held}
        self._retries.failed(error)
