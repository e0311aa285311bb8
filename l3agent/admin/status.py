"""The state of the agent and of each component, as `status`, the probes and the metrics tell it.

These functions run on the loop.
"""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator
from typing import Any, Literal, TypeVar

import l3agent
from l3agent.agent.assembly import Agent
from l3agent.agent.status_reports import state_name
from l3agent.agent.tracker import FipSlot, RouterSlot, Slot
from l3agent.config.settings import AgentSettings
from l3agent.errors import L3AgentError, ServerTimeout
from l3agent.features.ha.feature import HaFeature
from l3agent.model import router as router_names
from l3agent.model.component_protocol import protocol_name
from l3agent.model.components import NamespaceId
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.dataplane import Dataplane
from l3agent.state.handover import Fitness
from l3agent.threads import ThreadedLoop, WatchedThreads

T = TypeVar("T")
State = Literal["programmed", "pending", "failed", "stale", "unconfirmed", "removing"]


@dataclasses.dataclass(frozen=True)
class AgentView:
    """The running agent, as its control socket, probes and metrics reach it."""

    settings: AgentSettings
    loop: ThreadedLoop
    # Other threads read it through `loop.ask`.
    agent: Agent
    dataplane: Dataplane
    threads: WatchedThreads

    def call(self, ask: Callable[[PluginApi], T], timeout: float) -> T:
        """Call the server from a command's thread, which may not use the broker or wait long."""
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.loop.post(
            lambda: self.loop.submit(lambda: ask(self.agent.api), answer.set_result, answer.set_exception)
        )
        try:
            return answer.result(timeout)
        except TimeoutError:
            raise ServerTimeout(f"no answer within {timeout:g} s") from None


@dataclasses.dataclass
class ComponentStatus:
    # None for a `fip-` namespace, which routers share.
    router_id: str | None
    name: str | None
    kind: str | None
    namespace: str | None
    state: State
    ha_state: str | None = None
    # Of a standby: fit, unfit or unknown, and why it is not fit.
    fitness: str | None = None
    fitness_reason: str | None = None
    fetched_at: float | None = None
    synced_at: float | None = None
    error: str | None = None
    # Each with `kind`, `id` and `reason`.
    left_out: list[dict[str, str]] = dataclasses.field(default_factory=list)
    # The features' resources, each a `ServiceRow` with what `Feature.add_details` adds.
    services: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Status:
    ready: bool
    live: bool
    # Every router has been tried once since the start.
    synced: bool
    # Why it is not ready, or not live.
    reasons: list[str]
    version: str
    host: str
    mode: str
    protocol: str | None
    reported_at: float | None
    fetch_queue: int
    apply_queue: int
    components: list[ComponentStatus]
    # It takes no new routers.
    drained: bool = False
    # In Neutron. None if the server has not said.
    disabled: bool | None = None


def stuck(view: AgentView) -> str | None:
    """Why the agent is not live. A server that is away is no reason: a restart would not help."""
    if ended := [*view.threads.ended(), *view.agent.host_events.ended_threads]:
        return f"a thread has ended: {ended[0]}"
    seconds = max((view.loop.now() - batch.began for batch in view.agent.passes.batches.in_flight), default=0)
    if seconds > view.settings.stuck_after:
        return f"one batch of routers has been in programming for {seconds:.0f} s"
    return None


def ha_state(slot: RouterSlot, drained: Container[str]) -> str:
    if not slot.primary and slot.name in drained:
        return "drained"
    if not slot.primary and slot.unwired:
        return "unwired"
    return "unknown" if slot.primary is None else state_name(slot.primary)


def fitness(agent: Agent, name: NamespaceId) -> Fitness:
    """What a standby's last probes have shown."""
    known = next(feature.fitness for feature in agent.features if isinstance(feature, HaFeature))
    return known.get(name, Fitness("unknown", "it has not been tested yet"))


def _row(slot: Slot, fetch_error: str | None, drained: Container[str]) -> ComponentStatus:
    own_error = slot.decision_error or next(iter(slot.errors), None)
    component = slot.component if isinstance(slot, RouterSlot) else None
    state: State = "pending" if slot.applied_at is None else "programmed"
    if own_error:
        state = "failed"
    elif isinstance(slot, RouterSlot) and (not component or component.is_restored):
        state = "unconfirmed" if slot.unanswered else "removing"
    elif fetch_error:
        state = "stale"
    row = ComponentStatus(None, None, "floating", slot.name, state)
    row.synced_at, row.error = slot.applied_at, own_error or fetch_error
    row.left_out = [{"kind": item.kind, "id": item.id, "reason": item.reason} for item in slot.left_out]
    if isinstance(slot, RouterSlot):
        row.router_id, row.kind = slot.name.owner_id, None
        if component:
            router = component.info.router
            row.name, row.kind, row.fetched_at = router.name, component.type.value, component.fetched_at
            if slot.wanted and slot.wanted.vrrp:
                row.ha_state = ha_state(slot, drained)
    return row


def components(agent: Agent, drained: Container[str], only: str | None = None) -> list[ComponentStatus]:
    """The rows of all routers, or of the one with this id and of its `fip-` namespace."""
    tracker = agent.tracker
    own = tracker.slots_of(only) if only else ()
    slots = [*own, *filter(None, (slot.fip for slot in own))] if only else tracker.slots()
    fetch_errors: dict[str, str] = {}
    never_fetched: dict[str, str] = {}
    for key, error in tracker.fetch_errors.items():
        if slot := tracker.slot_of(key):
            fetch_errors[slot.name] = error
        elif only in (None, key.router_id):
            never_fetched[key.router_id] = error
    rows = [
        _row(slot, fetch_errors.get(slot.name), drained)
        for slot in slots
        if not isinstance(slot, FipSlot) or slot.members or slot.errors
    ]
    for row in rows:
        described = (item for reports in agent.feature_reports for item in reports.rows(row.namespace or ""))
        row.services = [item.as_json() for item in described]
        if row.namespace and row.ha_state == "standby":
            found = fitness(agent, NamespaceId(row.namespace))
            row.fitness, row.fitness_reason = found.state, found.reason
        if row.state == "unconfirmed":
            row.error = row.error or never_fetched.get(row.router_id or "")
    listed = {row.router_id for row in rows if row.error}
    rows += [
        ComponentStatus(router_id, None, None, None, "failed", error=error)
        for router_id, error in never_fetched.items()
        if router_id not in listed
    ]
    return sorted(rows, key=lambda r: (r.router_id is None, r.name or "", r.router_id or "", r.kind or ""))


def _unready(agent: Agent, rows: list[ComponentStatus]) -> Iterator[str]:
    if not agent.heartbeat.registered:
        yield "waiting for the broker and the server"
    elif not agent.synced:
        yield "the first sync is under way"
    elif agent.queue.awaits_answers():
        yield "a full sync is under way"
    if count := sum(row.state != "programmed" for row in rows):
        yield f"{count} of {len(rows)} components are not programmed"


def read(view: AgentView, drained: Container[str]) -> Status:
    agent, trouble = view.agent, stuck(view)
    rows = components(agent, drained)
    reasons = [*filter(None, [trouble]), *_unready(agent, rows)]
    return Status(
        ready=not reasons,
        live=not trouble,
        synced=agent.synced,
        reasons=reasons,
        version=l3agent.__version__,
        host=view.settings.host.name,
        mode=view.settings.host.mode,
        protocol=protocol_name(agent.core.has_plugin),
        reported_at=agent.heartbeat.last_success,
        fetch_queue=len(agent.queue),
        apply_queue=agent.due.backlog(),
        components=rows,
    )


def add_details(view: AgentView, rows: list[ComponentStatus]) -> None:
    """Have the features ask their drivers. Unlike the others here, this must not run on the loop."""
    services = {NamespaceId(row.namespace): row.services for row in rows if row.namespace and row.services}
    for feature in view.agent.features:
        with contextlib.suppress(L3AgentError):
            feature.add_details(view.dataplane, services)


def find_router(rows: list[ComponentStatus], text: str) -> str:
    names = {row.router_id: row.name for row in rows if row.router_id}
    return router_names.find_router(names, text, "this host has no router", "`l3agent status` lists them")
