"""Reports the statuses of floating IPs, of features' resources and of HA members to the server."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.agent.core import Core, Part
from l3agent.agent.fetch_queue import FetchRequest
from l3agent.agent.tracker import Contact, Priority, Reconciled, RouterSlot
from l3agent.errors import ServerError, ServerTimeout
from l3agent.features.feature import Feature, ServiceRow
from l3agent.loop import Retries, Timer, back_off
from l3agent.model.components import ComponentKey, ComponentType, NamespaceId
from l3agent.model.router import FloatingIP, Router
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.damage import Damage
from l3agent.state.namespace import Absent, Namespace, Outcome

LOG = logging.getLogger(__name__)
ACTIVE, DOWN, ERROR = (
    constants.FLOATINGIP_STATUS_ACTIVE,
    constants.FLOATINGIP_STATUS_DOWN,
    constants.FLOATINGIP_STATUS_ERROR,
)
# The host that a floating IP came from may report it DOWN after we have reported it ACTIVE.
_REASSERT_AFTER = 5.0
# Transitions come in crowds, and those this close share a report.
_GATHERING = 0.1
_SHORTEST_HOLD, _AFTER_REFUSAL, _LONGEST_DOUBT = 0.5, 10.0, 60.0
# A rival's report can reach the server after ours. Seconds until each look at what the server has.
_VERIFY_AFTER, _VERIFY_TOGETHER = (5.0, 30.0), 2.0


@dataclasses.dataclass
class _Report:
    retries: Retries
    statuses: dict[str, Any] = dataclasses.field(default_factory=dict)


class StatusSender(Part):
    """Sends the statuses of one type of resource to the server, router by router.

    One call is made at a time, so that the server hears of changes in their order.
    """

    def __init__(self, core: Core, resources: str, send: Callable[[str, dict[str, Any]], None]) -> None:
        """`send` takes a router's id and statuses by id, and runs on a worker."""
        super().__init__(core)
        self._resources, self._send = resources, send
        self.pending: dict[str, _Report] = {}
        # The routers whose report is not waiting for a retry, in their order.
        self._ready: dict[str, None] = {}
        # By resource: the router in whose report its latest status is.
        self._routers: dict[str, str] = {}
        self._sending = False

    def put(self, router_id: str, statuses: Mapping[str, Any]) -> None:
        if statuses and router_id not in self.pending:
            task = f"Reporting the {self._resources} of router {router_id}"
            self.pending[router_id] = _Report(
                Retries(self._loop, task, lambda: self._make_ready(router_id), 30)
            )
            self._ready[router_id] = None
        for resource_id, status in statuses.items():
            if earlier := self._routers.get(resource_id):
                del self.pending[earlier].statuses[resource_id]
            self.pending[router_id].statuses[resource_id] = status
            self._routers[resource_id] = router_id
        self._send_next()

    def contact_made(self, contact: Contact) -> None:
        for report in self.pending.values():
            if report.retries.timer.is_running:
                report.retries.timer.start(0)

    def _make_ready(self, router_id: str) -> None:
        self._ready[router_id] = None
        self._send_next()

    def _send_next(self) -> None:
        while self._ready and not self._sending:
            router_id = next(iter(self._ready))
            del self._ready[router_id]
            if sent := dict(self.pending[router_id].statuses):
                self._sending = True
                finish = functools.partial(self._finished, router_id, sent)
                self._loop.submit(functools.partial(self._send, router_id, sent), finish, finish)
            else:
                del self.pending[router_id]

    def _finished(self, router_id: str, sent: dict[str, Any], error: Exception | None) -> None:
        self._sending, report = False, self.pending[router_id]
        if error:
            report.retries.failed(error)
        else:
            for resource_id, status in sent.items():
                if report.statuses.get(resource_id) == status:
                    del report.statuses[resource_id], self._routers[resource_id]
            self._ready[router_id] = None
        self._send_next()


class _Last(NamedTuple):
    data: object = None
    statuses: Mapping[str, Any] = {}
    rows: tuple[ServiceRow, ...] = ()


class FeatureReports(Part):
    """Reports one feature's statuses when they change, or when the server is seen to have others."""

    def __init__(self, core: Core, feature: Feature[Any]) -> None:
        super().__init__(core)
        self.sender = StatusSender(
            core, f"{feature.name} statuses", functools.partial(feature.report, core.api)
        )
        self._feature = feature
        self._last: dict[str, _Last] = {}

    def rows(self, name: str) -> tuple[ServiceRow, ...]:
        return self._last.get(name, _Last()).rows

    def reconciled(self, done: Reconciled) -> None:
        name, component, feature = done.job.name, done.component, self._feature
        if isinstance(done.job, Absent):
            self._last.pop(name, None)
        elif component and not component.is_restored and feature.name in component.info.features:
            data, last = component.info.features[feature.name], self._last.pop(name, _Last())
            # For a status it is all one whether the decision left something out, or the kernel did.
            outcome = replace(done.outcome, refused=(*done.job.left_out, *done.outcome.refused))
            now, rows = feature.statuses(data, outcome), tuple(feature.describe(data, outcome))
            for row in rows:
                if row.reason and not row.is_passing and row not in last.rows:
                    LOG.warning("The %s %s of %s is %s: %s", row.kind, row.id, name, row.status, row.reason)
            if now or rows:
                self._last[name] = _Last(data, now, rows)
            self.sender.put(name.owner_id, self._news(data, last, now))

    def _news(self, data: object, last: _Last, now: Mapping[str, Any]) -> dict[str, Any]:
        # What the server had is outdated once we have answered it.
        is_fresh = data is not last.data
        stored = self._feature.statuses_on_server(data) if is_fresh else {}
        news = {
            id_: status
            for id_, status in now.items()
            if last.statuses.get(id_, stored.get(id_)) != status or stored.get(id_, status) != status
        }
        if is_fresh and (gone := self._feature.status_when_gone):
            news |= dict.fromkeys(last.statuses.keys() - stored.keys(), gone)
        return news


class _Judge:
    """A floating IP's status after one pass."""

    def __init__(self, wanted: Namespace, outcome: Outcome) -> None:
        self._damage, self._unreachable = Damage(wanted, outcome.failures), set(outcome.unreachable)
        self._left_out = {item.parent_id or item.id for item in (*wanted.left_out, *outcome.refused)}

    def status(self, ip: FloatingIP, before: str | None) -> str:
        public = ip.floating_ip_address.with_length()
        if ip.id in self._left_out or self._damage.harms(public, ip.fixed_ip_address):
            return ERROR
        if self._damage.is_unknown and before != ACTIVE:
            return ERROR
        return DOWN if public in self._unreachable else ACTIVE


@dataclasses.dataclass
class _Served:
    """What one namespace had after its last pass."""

    floating_ips: dict[str, FloatingIP]
    statuses: dict[str, str]
    serial: int

    def status_of(self, ip: FloatingIP) -> str | None:
        """The status that a floating IP had. One that has got another fixed IP has none yet."""
        known = self.floating_ips.get(ip.id)
        return self.statuses[ip.id] if known and known.fixed_ip_address == ip.fixed_ip_address else None


class FloatingIpReports(Part):
    """Each floating IP's status, from the outcome of its namespace's pass."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.sender = StatusSender(core, "floating IPs", core.api.report_floating_ips)
        self._served: dict[NamespaceId, _Served] = {}
        # By floating IP, the namespaces that have it, in the order in which they took it.
        self._holders: dict[str, list[NamespaceId]] = {}

    def _speaks_for(self, name: NamespaceId, ip_id: str) -> bool:
        """Whether this namespace reports the status. Of several, the last to take the address does."""
        return self._holders.get(ip_id, [])[-1:] == [name]

    def reconciled(self, done: Reconciled) -> None:
        job, component, decision = done.job, done.component, done.slot.decision
        if isinstance(job, Absent):
            return self._leave(job.name, self._served.pop(job.name, None), (), ())
        if not component or component.is_restored or job.fip_link_unknown or not decision:
            return
        before = self._served.pop(job.name, None)
        now = _Served({ip.id: ip for ip in decision.floating_ips}, {}, component.serial)
        self._leave(job.name, before, now.floating_ips, component.info.router.floating_ips)
        if now.floating_ips:
            self._served[job.name] = now
            self._judge(done, _Judge(job, done.outcome), before, now)

    def _leave(
        self, name: NamespaceId, before: _Served | None, staying: Container[str], listed: Iterable[FloatingIP]
    ) -> None:
        gone = [ip for ip in before.floating_ips.values() if ip.id not in staying] if before else []
        # The sibling component, or the target of the migration, speaks for these now.
        passed_on = {ip.id for ip in listed if ip.fixed_ip_address} if gone else ()
        down = []
        for ip in gone:
            spoke, holders = self._speaks_for(name, ip.id), self._holders[ip.id]
            holders.remove(name)
            if not holders:
                del self._holders[ip.id]
                if ip.id not in passed_on and not ip.dest_host:
                    down.append(ip.id)
            elif spoke:
                # It took the address on an outdated answer, after the namespace that keeps it.
                self._report_again(holders[-1], [ip.id])
        self.sender.put(name.owner_id, dict.fromkeys(down, DOWN))

    def _judge(self, done: Reconciled, judge: _Judge, before: _Served | None, now: _Served) -> None:
        name, news, repeats = done.job.name, {}, []
        fresh = before is None or before.serial != now.serial
        for ip in now.floating_ips.values():
            # At the start, the server's word is all that is known of the past.
            status = now.statuses[ip.id] = judge.status(ip, before.status_of(ip) if before else ip.status)
            earlier = before.statuses.get(ip.id) if before else None
            if earlier is None:
                self._holders.setdefault(ip.id, []).append(name)
            # A standby does not know whether the active member has a way in.
            if not self._speaks_for(name, ip.id) or (status == DOWN and done.outcome.primary is False):
                continue
            arrived = earlier is None and bool(done.outcome.changes)
            if arrived or status != (earlier or status) or (fresh and status != ip.status):
                news[ip.id] = status
            if arrived and status == ip.status == ACTIVE:
                repeats.append(ip.id)
        self.sender.put(name.owner_id, news)
        if repeats:
            Timer(self._loop, lambda: self._report_again(name, repeats)).start(_REASSERT_AFTER)

    def _report_again(self, name: NamespaceId, ids: list[str]) -> None:
        ours = {id_: self._served[name].statuses[id_] for id_ in ids if self._speaks_for(name, id_)}
        self.sender.put(name.owner_id, {id_: status for id_, status in ours.items() if status != DOWN})


def state_name(primary: bool) -> str:
    return str(constants.HA_ROUTER_STATE_ACTIVE if primary else constants.HA_ROUTER_STATE_STANDBY)


def _send_states(api: PluginApi, states: dict[str, str]) -> dict[str, ServerError]:
    """Report the states. Returns the routers that make the server raise, which hold back no other."""
    try:
        api.report_ha_states(states)
    except ServerError as error:
        items = list(states.items())
        if len(items) == 1:
            return {items[0][0]: error}
        return _send_states(api, dict(items[::2])) | _send_states(api, dict(items[1::2]))
    return {}


class HaReports(Part):
    """Reports HA members' roles, one call at a time, so that the server hears of them in order."""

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
        """Report the role. Also without a change: the server may believe a rival that was heard."""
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
        """Report the role again if a fetch shows that the server believes another."""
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
        """Whether the server has this state, and for an active member has bound the ports here."""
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
                self._loop.submit(
                    functools.partial(_send_states, self._api, by_router), self._sent, self._failed
                )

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
