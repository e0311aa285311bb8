"""Decides when each namespace has a pass, and in which batch."""

import dataclasses
import enum
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from l3agent.agent.decider import Decider, Decision, PassOrder
from l3agent.agent.tracker import (
    DueSlots,
    FipSlot,
    Observer,
    Priority,
    Reconciled,
    RouterSlot,
    Slot,
    TrackedComponent,
    Tracker,
)
from l3agent.errors import DataplaneEnded, L3AgentError, RefusedCall, one_line
from l3agent.loop import Loop, Timer, back_off
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.router import Port
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.component import RouterComponent
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.routers.legacy import LegacyRouter
from l3agent.rpc.transport import carrying
from l3agent.state.dataplane import Events
from l3agent.state.namespace import Absent, Failure, Job, Namespace, Outcome

# Plugging ports is the slow part. A batch is kept short, because its namespaces wait for each other.
_BATCH_WEIGHT, _PLUGGING_WEIGHT, _ITEMS_PER_WEIGHT = 40, 5, 50
# Batches share one interpreter, so a second is begun only for more urgent work, or when the first is slow.
_SLOW_AFTER, _UNHURRIED_SLOW_AFTER = 0.25, 0.5
_MOST_BATCHES, _MOST_UNHURRIED = 6, 3
# The size from which a router counts as large.
_LARGE = 100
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


class Lane(enum.Enum):
    """The queues of batches. No batch waits for one in another lane."""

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
    """The router's `fip-` namespace, if that needs a pass too. It is costly, as it is read whole."""
    fip = slot.fip if isinstance(slot, RouterSlot) else None
    return fip if fip and not fip.in_pass and fip.due is not None and fip.due < Priority.BACKGROUND else None


class Batches:
    """Which of the namespaces that are due go to the dataplane together, and when."""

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


class PassScheduler:
    """Submits the jobs of the due namespaces to the dataplane, and records the outcome of each pass."""

    def __init__(
        self,
        loop: Loop,
        tracker: Tracker,
        due: DueSlots,
        decider: Decider,
        submit: Callable[[list[Job]], int],
        observers: Sequence[Observer],
    ) -> None:
        self._loop, self._tracker, self._due = loop, tracker, due
        self._decider, self._submit = decider, submit
        self._observers = observers
        # Without an interval, each namespace is tried once.
        self.check_interval: float | None = None
        self.check_spacing = 0.0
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
        """Note which process took each pass. Its outcome may have come already."""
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
        slot.applied = job if isinstance(job, Namespace) and not outcome.awaits_a_way_in else None
        if isinstance(slot, RouterSlot) and slot.name.is_qrouter:
            self._release_links(slot, job)
        if isinstance(job, Absent):
            self._forget(slot, outcome)
        elif self.check_interval:
            self._due.wake_later(
                slot, Priority.BACKGROUND, self._until_check(self.check_interval, done.is_check)
            )

    def _until_check(self, shortest: float, was_checked: bool) -> float:
        interval = max(shortest, self.check_spacing * len(self._tracker.routers))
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
