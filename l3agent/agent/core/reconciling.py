"""Has the due namespaces decided, submits their jobs to the dataplane, and records what came of each pass."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from l3agent.agent.core.batches import Batch, Batches
from l3agent.agent.core.due_slots import DueSlots
from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.slots import FipSlot, RouterSlot, Slot, TrackedComponent
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.workers.decider import Decider, Decision, PassOrder
from l3agent.agent.workers.request_ids import carrying
from l3agent.errors import DataplaneEnded, L3AgentError, RefusedCall, one_line
from l3agent.loop import Loop, back_off
from l3agent.model.components import ComponentType
from l3agent.model.router import Port
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.component import RouterComponent
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.routers.legacy import LegacyRouter
from l3agent.state.dataplane import Events
from l3agent.state.namespace import Absent, Job, Namespace
from l3agent.state.outcome import Failure, Outcome

LOG = logging.getLogger(__name__)

_LONGEST_RETRY = 30
# Checks that fall due within this share of their interval share a batch.
_CHECK_SLACK = 1 / 25
# After the first, a namespace is tried apart from the others that were in that crash.
_CRASHES_TO_SET_ASIDE = 3
_SET_ASIDE = (
    "the dataplane died each time that it programmed this, so it is set aside until the router changes"
)
_SCHEDULED_COMPONENTS = {
    ComponentType.LEGACY: LegacyRouter,
    ComponentType.CENTRALIZED: CentralizedDvrComponent,
}


@dataclasses.dataclass(eq=False)
class _Pass:
    """A job that the dataplane has, or is being given."""

    slot: Slot
    job: Job
    batch: Batch
    # What it was decided from.
    component: TrackedComponent | None
    request_id: str | None
    # The dataplane's process that took it.
    process: float = math.inf


def _submit_each(submit: Callable[[list[Job]], int], jobs: list[Job]) -> list[int | Exception]:
    """For each job, the process that took it, or why none did."""
    try:
        return [submit(jobs)] * len(jobs)
    except Exception as error:
        if isinstance(error, RefusedCall) and len(jobs) > 1:
            # The dataplane checks a call whole, and one bad job must not take the others with it.
            return [result for job in jobs for result in _submit_each(submit, [job])]
        return [error] * len(jobs)


class Reconciling:
    def __init__(
        self,
        loop: Loop,
        tracker: Tracker,
        due: DueSlots,
        decider: Decider,
        submit: Callable[[list[Job]], int],
        observers: Sequence[Observer],
        check_interval: float | None,
        check_spacing: float = 0,
    ) -> None:
        """Without a `check_interval`, each namespace is tried once."""
        self._loop, self._tracker, self._due = loop, tracker, due
        self._decider, self._submit = decider, submit
        self._observers, self.check_interval = observers, check_interval
        self._check_spacing = check_spacing
        self._passes: dict[str, _Pass] = {}
        # The dataplane's processes up to this one have ended.
        self._ended_process = 0
        self.batches = Batches(loop, due)
        # In a dry run, the `fpr-` devices that the real one would have removed by now.
        self.presumed_gone: tuple[str, ...] = ()

    def has_untried_work(self) -> bool:
        """Whether a namespace waits for a pass, or is in one, that is no routine check, repair or retry."""
        asked = (Priority.NOTIFIED, Priority.SYNC)
        due = (slot for priority in asked for slot in self._due.by_priority[priority])
        in_pass = (slot for slot, batch in self.batches.of_slot.items() if batch.priority in asked)
        return any(not slot.failed_passes for slot in itertools.chain(in_pass, due))

    def advance(self) -> None:
        while batch := self.batches.take():
            orders = [PassOrder(slot.name, self._source(slot), slot.decision) for slot in batch.slots]
            causes = [(s.component if isinstance(s, RouterSlot) else None, s.request_id) for s in batch.slots]
            for slot in batch.slots:
                slot.request_id = None
            self._loop.submit(
                functools.partial(list, map(self._decider.decide, orders)),
                functools.partial(self._decided, batch, orders, causes),
                functools.partial(self._failed, batch),
            )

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
        for slot in batch.slots:
            self.batches.finish(slot)
            self._record_failure(slot, [Failure(one_line(error))])

    def _decided(
        self,
        batch: Batch,
        orders: list[PassOrder],
        causes: list[tuple[TrackedComponent | None, str | None]],
        results: list[Decision | Exception | None],
    ) -> None:
        passes = []
        for slot, order, (component, request_id), result in zip(
            batch.slots, orders, causes, results, strict=True
        ):
            if isinstance(result, Exception):
                self._cannot_decide(slot, result)
            elif order.source is not None:
                slot.decision, slot.decision_error = result, None
            job = order.source if isinstance(order.source, Absent) else slot.wanted
            if job is None or job == slot.set_aside:
                self.batches.finish(slot)
            else:
                passes.append(
                    _Pass(slot, job, batch, component if isinstance(result, Decision) else None, request_id)
                )
                self._passes[slot.name] = passes[-1]
        if passes:
            self._loop.submit(
                functools.partial(_submit_each, self._submit, [each.job for each in passes]),
                functools.partial(self._submitted, passes),
                lambda error: self._submitted(passes, [error] * len(passes)),
            )

    def _submitted(self, passes: list[_Pass], results: list[int | Exception]) -> None:
        """An outcome can overtake this."""
        for each, result in zip(passes, results, strict=True):
            if not isinstance(result, Exception):
                each.process = result
            elif self._passes.get(each.slot.name) is each:
                self._fail(each, result)
        self.process_ended(self._ended_process)

    def process_ended(self, process: int) -> None:
        """The dataplane's processes up to this one have ended. Any pass that they had may be the cause."""
        self._ended_process = max(self._ended_process, process)
        for each in [each for each in self._passes.values() if each.process <= self._ended_process]:
            self._fail(each, DataplaneEnded("the dataplane process ended"))

    def _fail(self, lost: _Pass, error: Exception) -> None:
        slot, failure = lost.slot, Failure(one_line(error), retry=not isinstance(error, RefusedCall))
        crashes = slot.crashes + isinstance(error, DataplaneEnded)
        if crashes >= _CRASHES_TO_SET_ASIDE:
            LOG.error("%s: %s", slot.name, _SET_ASIDE)
            slot.set_aside, failure = lost.job, Failure(_SET_ASIDE, retry=False)
        slot.crashes = crashes
        self._end(lost, Outcome(slot.name, failures=(failure,), broken=True))

    def heard(self, events: Events) -> None:
        for outcome in events.outcomes:
            if ended := self._passes.get(outcome.namespace):
                ended.slot.crashes, ended.slot.set_aside, ended.slot.refused = 0, None, outcome.refused
                self._end(ended, outcome)
        for waiting in filter(None, map(self._passes.get, events.waiting)):
            self.batches.make_room(waiting.slot)

    def _end(self, ended: _Pass, outcome: Outcome) -> None:
        slot, job, batch = ended.slot, ended.job, ended.batch
        del self._passes[slot.name]
        self.batches.finish(slot)
        share = (self._loop.now() - batch.began) / len(batch.slots)
        done = Reconciled(slot, job, outcome, ended.component, job == slot.applied, share)
        self._record(done, batch)
        with carrying(ended.request_id):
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
