"""Hands batches of namespaces to workers, and records what came of each pass."""

import functools
import itertools
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from l3agent.agent.core.batches import Batch, Batches
from l3agent.agent.core.clock import Loop
from l3agent.agent.core.due_slots import DueSlots
from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.core.pacing import Priority, back_off
from l3agent.agent.core.slots import FipSlot, RouterSlot, Slot, TrackedComponent
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.workers.programming import PassOrder, PassResult, Programming
from l3agent.agent.workers.request_ids import carrying
from l3agent.errors import L3AgentError, one_line
from l3agent.model.components import ComponentType
from l3agent.model.router import Port
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.component import RouterComponent
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.routers.legacy import LegacyRouter
from l3agent.state.namespace import Absent, Job, Namespace
from l3agent.state.outcome import Failure, Outcome

LOG = logging.getLogger(__name__)

_LONGEST_RETRY = 30
# In case the news that a pending pass has ended is lost.
_PENDING_POLL = 5
# Checks that fall due within this share of their interval share a batch.
_CHECK_SLACK = 1 / 25
_CONFIRM_WITHIN = 5
# After the first, a namespace is tried apart from the others that were in that crash.
_CRASHES_TO_SET_ASIDE = 3
_SET_ASIDE = (
    "the dataplane died each time that it programmed this, so it is set aside until the router changes"
)
_SCHEDULED_COMPONENTS = {
    ComponentType.LEGACY: LegacyRouter,
    ComponentType.CENTRALIZED: CentralizedDvrComponent,
}


class Reconciling:
    def __init__(
        self,
        loop: Loop,
        tracker: Tracker,
        due: DueSlots,
        programming: Programming,
        observers: Sequence[Observer],
        check_interval: float | None,
        check_spacing: float = 0,
    ) -> None:
        """Without a `check_interval`, each namespace is tried once."""
        self._loop, self._tracker, self._due, self._programming = loop, tracker, due, programming
        self._observers, self.check_interval = observers, check_interval
        self._check_spacing = check_spacing
        # The namespaces whose pass goes on in the dataplane, each with the priority that it had.
        self.pending: dict[Slot, Priority] = {}
        self.batches = Batches(loop, due, self.pending)
        # In a dry run, the `fpr-` devices that the real one would have removed by now.
        self.presumed_gone: tuple[str, ...] = ()

    def has_untried_work(self) -> bool:
        """Whether a namespace waits for a pass, or is in one, that is no routine check, repair or retry."""
        asked = (Priority.NOTIFIED, Priority.SYNC)
        due = (slot for priority in asked for slot in self._due.by_priority[priority])
        in_pass = (
            slot for batch in self.batches.in_flight if batch.priority in asked for slot in batch.slots
        )
        pending = (slot for slot, priority in self.pending.items() if priority in asked)
        return any(not slot.failed_passes for slot in itertools.chain(in_pass, due, pending))

    def resume(self, slot: Slot) -> None:
        """Collect the outcome of a pending pass. The news can overtake the answer that called it that."""
        if slot in self.pending or slot.in_pass:
            self._due.wake(slot, min(self.pending.get(slot, Priority.SYNC), Priority.SYNC))

    def lose_pending(self) -> None:
        """The dataplane's process has ended, and any pass that was going on in it may be the cause."""
        for slot in [slot for slot in self.pending if not slot.in_pass]:
            del self.pending[slot]
            self._count_crash(slot, slot.wanted or Absent(slot.name))
            self._due.wake(slot, Priority.SYNC)

    def _count_crash(self, slot: Slot, job: Job) -> None:
        slot.crashes += 1
        if slot.crashes >= _CRASHES_TO_SET_ASIDE:
            slot.set_aside, slot.applied, slot.errors = job, None, (_SET_ASIDE,)
            slot.failed_passes += 1
            LOG.error("%s: %s", slot.name, _SET_ASIDE)

    def advance(self) -> None:
        while batch := self.batches.take():
            orders = [
                PassOrder(
                    slot.name, self._source(slot), slot.decision, slot.set_aside, self._base(slot, batch)
                )
                for slot in batch.slots
            ]
            causes = [(s.component if isinstance(s, RouterSlot) else None, s.request_id) for s in batch.slots]
            for slot in batch.slots:
                slot.request_id, slot.is_doubted = None, False
            self._loop.submit(
                functools.partial(self._programming.run, orders),
                functools.partial(self._finished, batch, orders, causes),
                functools.partial(self._failed, batch),
            )

    def _base(self, slot: Slot, batch: Batch) -> Namespace | None:
        """What an amendment may start from."""
        if (
            not isinstance(slot, RouterSlot)
            or slot.is_doubted
            or slot in self.pending
            or slot.fip in batch.slots
        ):
            return None
        return slot.applied if slot.confirm_by is None or self._loop.now() < slot.confirm_by else None

    def _source(self, slot: Slot) -> RouterComponent | Port | Absent | None:
        if isinstance(slot, FipSlot):
            return slot.agent_gateway if slot.members else Absent(slot.name, self.presumed_gone)
        assert isinstance(slot, RouterSlot)
        component, host, fip = slot.component, self._tracker.host, slot.fip
        if component is None:
            gone = not slot.unanswered and all(observer.may_remove(slot) for observer in self._observers)
            return Absent(slot.name) if gone else None
        if component.type is not ComponentType.DISTRIBUTED:
            return _SCHEDULED_COMPONENTS[component.type](component.info, host)
        if not fip or not fip.agent_gateway:
            return DistributedDvrComponent(component.info, host)
        try:
            link = fip.pairs.of(component.router_id)
        except L3AgentError as error:
            self._cannot_decide(slot, error)
            return None
        return DistributedDvrComponent(replace(component.info, agent_gateway=fip.agent_gateway), host, link)

    def _cannot_decide(self, slot: Slot, error: Exception) -> None:
        if one_line(error) != slot.decision_error:
            trace = None if isinstance(error, L3AgentError | ValueError) else error
            LOG.error("%s keeps its last good state: %s", slot.name, one_line(error), exc_info=trace)
        slot.decision_error = one_line(error)

    def _failed(self, batch: Batch, error: Exception) -> None:
        LOG.error("A batch of namespaces failed unexpectedly", exc_info=error)
        self.batches.finish(batch)
        for slot in batch.slots:
            self.pending.pop(slot, None)
            self._record_failure(slot, [Failure(one_line(error))])

    def _finished(
        self,
        batch: Batch,
        orders: list[PassOrder],
        causes: list[tuple[TrackedComponent | None, str | None]],
        results: list[PassResult],
    ) -> None:
        self.batches.finish(batch)
        share, passes = (self._loop.now() - batch.began) / len(batch.slots), []
        for slot, order, (component, request_id), result in zip(
            batch.slots, orders, causes, results, strict=True
        ):
            slot.decision = result.decision
            slot.confirm_by = (slot.confirm_by or batch.began + _CONFIRM_WITHIN) if result.amended else None
            if result.error:
                self._cannot_decide(slot, result.error)
            elif order.source is not None:
                slot.decision_error = None
            priority = min(self.pending.pop(slot, batch.priority), batch.priority)
            if result.job and result.crashed:
                self._count_crash(slot, result.job)
                if slot.set_aside is result.job:
                    result.outcome = Outcome(
                        slot.name, failures=(Failure(_SET_ASIDE, retry=False),), broken=True
                    )
            elif result.outcome and not result.outcome.pending:
                slot.crashes, slot.set_aside, slot.refused = 0, None, result.outcome.refused
            if result.outcome and result.outcome.pending:
                self.pending[slot], slot.request_id = priority, slot.request_id or request_id
                slot.applied = slot.applied if result.job == slot.applied else None
                self._due.wake_later(slot, priority, _PENDING_POLL)
            elif result.job and result.outcome:
                decided_from = None if result.error or order.source is None else component
                done = Reconciled(
                    slot, result.job, result.outcome, decided_from, result.job == slot.applied, share
                )
                self._record(done, batch)
                passes.append((done, request_id))
        for done, request_id in passes:
            with carrying(request_id):
                for observer in self._observers:
                    observer.reconciled(done)

    def _record(self, done: Reconciled, batch: Batch) -> None:
        slot, job, outcome = done.slot, done.job, done.outcome
        if isinstance(slot, FipSlot) and outcome.changes and self.check_interval:
            # A new `fg-` has lost every router's routes.
            for member in slot.members:
                if member not in batch.slots:
                    self._due.wake(member, Priority.REPAIR if done.is_check else Priority.SYNC)
        if outcome.failures:
            return self._record_failure(slot, outcome.failures)
        slot.errors, slot.failed_passes, slot.applied_at = (), 0, self._loop.wall_time()
        slot.applied = job if isinstance(job, Namespace) else None
        if isinstance(slot, RouterSlot) and slot.name.is_qrouter:
            self._release_links(slot, job)
        if isinstance(job, Absent):
            self._forget(slot, outcome)
        elif self.check_interval and slot.confirm_by:
            delay = min(slot.confirm_by - self._loop.now(), self.check_interval)
            self._due.wake_later(slot, Priority.BACKGROUND, delay)
        elif self.check_interval:
            self._due.wake_later(
                slot, Priority.BACKGROUND, self._until_check(self.check_interval, done.is_check)
            )

    def _until_check(self, shortest: float, was_checked: bool) -> float:
        interval = max(shortest, self._check_spacing * len(self._tracker.routers))
        # The first check comes at any time, which spreads a restart's worth over the interval.
        delay = self._loop.random.uniform(0.85 * interval if was_checked else 0.1 * shortest, interval)
        return delay - (self._loop.now() + delay) % (shortest * _CHECK_SLACK)

    def _record_failure(self, slot: Slot, failures: Sequence[Failure]) -> None:
        slot.applied, slot.errors = None, tuple(failure.text for failure in failures)
        slot.failed_passes += 1
        if self.check_interval and any(failure.retry for failure in failures):
            self._due.wake_later(
                slot, Priority.SYNC, back_off(self._loop, slot.failed_passes, _LONGEST_RETRY)
            )
        elif self.check_interval:
            self._due.wake_later(slot, Priority.BACKGROUND, self.check_interval)

    def _release_links(self, slot: RouterSlot, job: Job) -> None:
        if isinstance(job, Namespace) and job.fip_link_unknown:
            return
        used = job.fip_link.namespace if isinstance(job, Namespace) and job.fip_link else None
        for fip in self._tracker.fips.values():
            left = fip.name != used and fip is not slot.fip and fip.pairs.release(slot.name.owner_id)
            if left and not fip.members:
                self._due.wake(fip, Priority.SYNC)

    def _forget(self, slot: Slot, outcome: Outcome) -> None:
        self.batches.inherited.discard(slot.name)
        if isinstance(slot, RouterSlot) and slot.component is None:
            del self._tracker.routers[slot.name]
        elif isinstance(slot, FipSlot) and not slot.members and not outcome.in_use and slot.due is None:
            del self._tracker.fips[slot.name]
        else:
            return
        self._due.remove(slot)
