"""Decides what the namespaces that are due should hold, and hands that to the dataplane in batches."""

import logging
import random
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from l3agent.agent.events import Observer, Work
from l3agent.agent.pacing import Priority, back_off, carrying
from l3agent.agent.slots import Component, FloatingSlot, RouterSlot, Slot
from l3agent.agent.tracker import Tracker
from l3agent.errors import L3AgentError, RefusedCall, one_line
from l3agent.model.router_info import ComponentType
from l3agent.routers import fip_namespace
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.routers.legacy import LegacyRouter
from l3agent.state.dataplane import Dataplane, Outcome
from l3agent.state.names import owner_id
from l3agent.state.namespace import Absent, Namespace

LOG = logging.getLogger(__name__)

# Plugging ports is the slow part. A batch is kept short, because a notified router waits for it.
_BATCH_WEIGHT, _PLUGGING_WEIGHT = 40, 5
_LONGEST_RETRY = 30
# Checks that fall due within this time share a batch.
_CHECK_SLACK = 0.25


def _as_decided(slot: Slot, request_id: str | None) -> Work | None:
    return Work(slot, slot.wanted, request_id, is_check=slot.wanted == slot.applied) if slot.wanted else None


class Programmer:
    def __init__(
        self,
        tracker: Tracker,
        dataplane: Dataplane,
        changed: threading.Condition,
        observers: Sequence[Observer],
        check_interval: float | None,
    ) -> None:
        """Without a `check_interval`, each namespace is tried once."""
        self._tracker, self._dataplane, self._changed = tracker, dataplane, changed
        self._observers, self._check_interval = observers, check_interval
        # Namespaces that were there at the start, and so are quick to program.
        self.inherited: set[str] = set()
        # In a dry run, the `fpr-` devices that the real one would have removed by now.
        self.presumed_gone: tuple[str, ...] = ()
        self.busy_since: float | None = None

    def backlog(self) -> int:
        """How many namespaces wait for more than a routine check or a retry."""
        slots = self._tracker.slots()
        return sum(slot.due == 0 and slot.priority < Priority.BACKGROUND for slot in slots)

    def seconds_to_wait(self) -> float | None:
        times = (
            slot.due + (_CHECK_SLACK if slot.priority is Priority.BACKGROUND else 0)
            for slot in self._tracker.slots()
            if slot.due is not None
        )
        return min((due - time.monotonic() for due in times), default=None)

    def _is_quick(self, slot: Slot) -> bool:
        staying = not isinstance(slot, RouterSlot) or slot.component is not None
        return staying and (slot.applied is not None or slot.name in self.inherited)

    def _take(self) -> list[Slot]:
        now = time.monotonic()
        due = [slot for slot in self._tracker.slots() if slot.due is not None and slot.due <= now]
        priority = min((slot.priority for slot in due), default=None)
        # An unused `fip-` namespace goes after the routers that are leaving it.
        due.sort(key=lambda slot: isinstance(slot, FloatingSlot) and not slot.members)
        batch: dict[Slot, None] = {}
        weight = 0
        for slot in due:
            if slot.priority is priority and weight < _BATCH_WEIGHT:
                weight += 1 if self._is_quick(slot) else _PLUGGING_WEIGHT
                shared = slot.floating if isinstance(slot, RouterSlot) else None
                # The shared namespace is read whole, so it comes along only if it has changed or is suspect.
                if shared and (shared.due == 0 or slot.failures):
                    batch[shared] = None
                batch[slot] = None
        for slot in batch:
            slot.due, slot.priority = None, Priority.BACKGROUND
        return list(batch)

    def _router_work(self, slot: RouterSlot, component: Component, request_id: str | None) -> Work | None:
        facts, host, shared = component.facts, self._tracker.host, slot.floating
        decider: LegacyRouter | CentralizedDvrComponent | DistributedDvrComponent
        try:
            if component.kind is ComponentType.LEGACY:
                decider = LegacyRouter(facts, host)
            elif component.kind is ComponentType.CENTRALIZED:
                decider = CentralizedDvrComponent(facts, host)
            elif shared and shared.agent_gateway:
                link = shared.pairs.of(component.router_id)
                decider = DistributedDvrComponent(
                    replace(facts, agent_gateway=shared.agent_gateway), host, link
                )
            else:
                decider = DistributedDvrComponent(facts, host)
            if (decider,) != slot.decided_from:
                slot.wanted, slot.decided_from = decider.namespace(), (decider,)
        except Exception as error:
            self._cannot_decide(slot, error)
            # The last good state is still kept up.
            return _as_decided(slot, request_id)
        assert slot.wanted
        slot.decision_error = None
        floating_ips = tuple(decider.floating_ips())
        return Work(slot, slot.wanted, request_id, component, floating_ips, slot.wanted == slot.applied)

    def _cannot_decide(self, slot: Slot, error: Exception) -> None:
        if one_line(error) != slot.decision_error:
            expected = isinstance(error, L3AgentError | ValueError)
            LOG.error("%s keeps its last good state: %s", slot.name, one_line(error), exc_info=not expected)
        slot.decision_error = one_line(error)

    def _floating_work(self, slot: FloatingSlot) -> Work | None:
        if not slot.members:
            return Work(slot, Absent(slot.name, self.presumed_gone), None)
        if slot.agent_gateway and (slot.agent_gateway,) != slot.decided_from:
            slot.wanted = fip_namespace.namespace(slot.agent_gateway, self._tracker.host)
            slot.decided_from = (slot.agent_gateway,)
        return _as_decided(slot, None)

    def _work(self, slot: Slot) -> Work | None:
        request_id, slot.request_id = slot.request_id, None
        if isinstance(slot, FloatingSlot):
            return self._floating_work(slot)
        assert isinstance(slot, RouterSlot)
        if slot.component:
            return self._router_work(slot, slot.component, request_id)
        return None if slot.unanswered else Work(slot, Absent(slot.name), request_id)

    def step(self, *, dry_run: bool = False) -> bool:
        """Program one batch. False if nothing is due."""
        with self._changed:
            slots = self._take()
            if not slots:
                return False
            self.busy_since = time.monotonic()
            batch = list(filter(None, map(self._work, slots)))
        try:
            for work in batch:
                for observer in self._observers:
                    observer.about_to_program(work)
            began = time.monotonic()
            outcomes = self._reconcile(batch, dry_run)
            share = (time.monotonic() - began) / max(len(batch), 1)
            with self._changed:
                for work, outcome in zip(batch, outcomes, strict=True):
                    self._record(work, outcome, {work.slot for work in batch})
            for work, outcome in zip(batch, outcomes, strict=True):
                with carrying(work.request_id):
                    for observer in self._observers:
                        observer.programmed(work, outcome, share)
        finally:
            with self._changed:
                self.busy_since = None
                self._changed.notify_all()
        return True

    def _reconcile(self, batch: list[Work], dry_run: bool) -> list[Outcome]:
        try:
            return self._dataplane.reconcile([work.job for work in batch], dry_run) if batch else []
        except Exception as error:
            if len(batch) > 1 and isinstance(error, RefusedCall):
                # The dataplane checks a call whole, and one bad job must not take the others with it.
                return [outcome for work in batch for outcome in self._reconcile([work], dry_run)]
            return [Outcome(work.job.name, errors=(one_line(error),), broken=True) for work in batch]

    def _record(self, work: Work, outcome: Outcome, batch: set[Slot]) -> None:
        slot, job, now = work.slot, work.job, time.monotonic()
        slot.errors, slot.failures = outcome.errors, slot.failures + 1 if outcome.errors else 0
        if isinstance(slot, FloatingSlot) and outcome.changes and self._check_interval:
            # A new `fg-` has lost every router's routes.
            for member in slot.members - batch:
                member.wake(Priority.SYNC)
        if outcome.errors:
            slot.applied = None
            if self._check_interval and slot.due is None:
                slot.wake(Priority.SYNC, now + back_off(slot.failures, _LONGEST_RETRY))
            return
        slot.applied, slot.applied_at = job if isinstance(job, Namespace) else None, time.time()
        if isinstance(slot, RouterSlot) and slot.name.startswith("qrouter-"):
            self._release_links(slot, job)
        if isinstance(job, Absent):
            self._forget(slot, outcome)
        elif self._check_interval:
            # The first check comes at any time, which spreads a restart's worth over the interval.
            earliest = 0.85 if work.is_check else 0.1
            slot.wake(Priority.BACKGROUND, now + self._check_interval * random.uniform(earliest, 1))

    def _release_links(self, slot: RouterSlot, job: Namespace | Absent) -> None:
        if isinstance(job, Namespace) and job.uplink_unknown:
            return
        used = job.uplink.namespace if isinstance(job, Namespace) and job.uplink else None
        for shared in self._tracker.floating.values():
            left = (
                shared.name != used
                and shared is not slot.floating
                and shared.pairs.release(owner_id(slot.name))
            )
            if left and not shared.members:
                shared.wake(Priority.SYNC)

    def _forget(self, slot: Slot, outcome: Outcome) -> None:
        self.inherited.discard(slot.name)
        if isinstance(slot, RouterSlot) and slot.component is None and slot.due is None:
            del self._tracker.routers[slot.name]
        elif isinstance(slot, FloatingSlot) and not slot.members and not outcome.in_use:
            del self._tracker.floating[slot.name]
