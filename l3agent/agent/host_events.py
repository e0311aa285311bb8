"""Listens to the dataplane's stream: outcomes, drift, HA transitions and the features' messages."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence

from l3agent.agent.core import Core, Part
from l3agent.agent.pass_scheduler import PassScheduler
from l3agent.agent.tracker import Observer, Priority, Reconciled, RouterSlot, Slot
from l3agent.errors import DataplaneEnded
from l3agent.loop import Retries, Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import LeftOut
from l3agent.state.dataplane import Dataplane, Events
from l3agent.state.namespace import Difference, Namespace

LOG = logging.getLogger(__name__)
_POLL_SECONDS = 5.0
# A program that keeps writing harmless things costs a namespace one pass in this time.
_SPACING = 0.25
# To repair the same thing this often, with no longer pause than this, is a fight.
_FIGHT_AFTER, _LONGEST_TRUCE = 5, 60.0
_MOST_LEFT_OUT = 20


@dataclasses.dataclass
class _Disturbance:
    """Kept for a namespace from an event until it has been quiet for a while."""

    # While this runs, events wait for it.
    pause: Timer
    expiry: Timer
    waiting: bool = False
    program: str | None = None
    repairs: collections.Counter[Difference] = dataclasses.field(default_factory=collections.Counter)


class HostEvents(Part):
    def __init__(self, core: Core, dataplane: Dataplane, passes: PassScheduler) -> None:
        super().__init__(core)
        self._dataplane, self._passes = dataplane, passes
        # The dataplane's process that last answered, and its threads that have died.
        self._process = 0
        self.ended_threads: tuple[str, ...] = ()
        self._retries = Retries(core.loop, "Watching the host", self.listen)
        self._disturbances: dict[NamespaceId, _Disturbance] = {}

    def listen(self) -> None:
        poll = functools.partial(self._dataplane.events, self._process, _POLL_SECONDS)
        self._loop.submit(poll, self._heard, self._failed)

    def _failed(self, error: Exception) -> None:
        self._retries.failed(error)
        if isinstance(error, DataplaneEnded):
            self._passes.process_ended(self._process)

    def _heard(self, events: Events) -> None:
        if events.process != self._process:
            self._passes.process_ended(events.process - 1)
            # A new process watches nothing, and has no delayed work, until it is shown everything.
            for known in self._tracker.slots() if self._process else ():
                if known.wanted:
                    self._due.wake(known, Priority.SYNC)
        self._process, self.ended_threads = events.process, events.ended_threads
        self._retries.succeeded()
        self.listen()
        self._passes.heard(events)
        for name, primary in events.ha_roles.items():
            if slot := self._tracker.routers.get(name):
                self._learn_role(slot, primary)
        for name, program in events.dirty.items():
            self._disturbed(name, program)
        for message, feature in itertools.product(events.messages, self._core.features):
            feature.heard(message)

    def _learn_role(self, slot: RouterSlot, primary: bool) -> None:
        """Record a member's role. It holds whatever the server says of the router meanwhile."""
        changed = primary != slot.primary
        if changed:
            LOG.info("%s is %s", slot.name, "active" if primary else "standby")
            if slot.primary is not None:
                # keepalived may not have loaded the latest addresses yet.
                slot.applied = None
                self._due.wake(slot, Priority.NOTIFIED)
        slot.primary = primary
        for observer in self._core.observers:
            observer.ha_role_heard(slot, changed)

    def _disturbed(self, name: NamespaceId, program: str | None) -> None:
        if name not in self._disturbances:
            self._disturbances[name] = _Disturbance(
                Timer(self._loop, lambda: self._repair(name)),
                Timer(self._loop, lambda: self._disturbances.pop(name)),
            )
        disturbance = self._disturbances[name]
        disturbance.waiting, disturbance.program = True, program or disturbance.program
        if not disturbance.pause.is_running:
            self._repair(name)

    def _repair(self, name: NamespaceId) -> None:
        disturbance = self._disturbances[name]
        if disturbance.waiting:
            disturbance.waiting = False
            self._pause(disturbance, _SPACING)
            slot = self._tracker.slot(name)
            if slot and (slot.wanted or slot.in_pass or slot.errors):
                self._due.wake(slot, Priority.REPAIR)

    def _pause(self, disturbance: _Disturbance, seconds: float) -> None:
        disturbance.pause.start(seconds)
        disturbance.expiry.start(seconds + _LONGEST_TRUCE)

    def reconciled(self, done: Reconciled) -> None:
        slot = done.slot
        if isinstance(slot, RouterSlot):
            slot.unwired = done.outcome.unwired
            if not (isinstance(done.job, Namespace) and done.job.vrrp):
                slot.primary = slot.primary if done.outcome.failures else None
            elif slot.primary is None and done.outcome.primary is not None:
                self._learn_role(slot, done.outcome.primary)
        for feature in self._core.features:
            feature.reconciled(done.job, done.outcome, is_check=done.is_check)
        if done.is_check and done.outcome.changes and (disturbance := self._disturbances.get(slot.name)):
            self._count_repairs(slot.name, disturbance, done.outcome.changes)

    def _count_repairs(
        self, name: NamespaceId, disturbance: _Disturbance, changes: Sequence[Difference]
    ) -> None:
        """Slow down a fight: the same repair, in pass after pass."""
        counts = disturbance.repairs = collections.Counter({c: disturbance.repairs[c] + 1 for c in changes})
        ((change, count),) = counts.most_common(1)
        if count == _FIGHT_AFTER:
            LOG.warning(
                "%s keeps undoing our work in %s (%s): repairs there now wait up to %d s",
                disturbance.program or "Something",
                name,
                change,
                _LONGEST_TRUCE,
            )
        if count >= _FIGHT_AFTER:
            self._pause(disturbance, min(2.0 ** min(count - _FIGHT_AFTER, 10), _LONGEST_TRUCE))


class ChangeLog(Observer):
    """The log of what was done to the host: one line for each pass that changed a namespace."""

    def __init__(self) -> None:
        self._logged_errors: dict[str, tuple[str, ...]] = {}
        self._logged_left_out: dict[str, set[LeftOut]] = {}

    def reconciled(self, done: Reconciled) -> None:
        name, outcome, errors = done.job.name, done.outcome, done.outcome.errors
        if outcome.changes and done.is_check:
            LOG.warning("Repaired drift in %s: %s", name, outcome.summary)
        elif outcome.changes:
            LOG.info("Programmed %s: %s", name, outcome.summary)
        if outcome.changes and LOG.isEnabledFor(logging.DEBUG):
            LOG.debug("All changes to %s: %s", name, "; ".join(map(str, outcome.changes)))
        if errors != self._logged_errors.pop(name, ()) and errors and not done.slot.set_aside:
            more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
            LOG.error("Will program %s again: %s%s", name, errors[0], more)
        if errors:
            self._logged_errors[name] = errors
        self._log_left_out(done.slot)

    def _log_left_out(self, slot: Slot) -> None:
        before, now = self._logged_left_out.pop(slot.name, set()), slot.left_out
        new = [item for item in now if item not in before]
        for item in new[:_MOST_LEFT_OUT]:
            LOG.warning("Left out of %s: %s", slot.name, item)
        if more := new[_MOST_LEFT_OUT:]:
            LOG.warning("Left out of %s: %d more, which `l3agent show` lists", slot.name, len(more))
        if now:
            self._logged_left_out[slot.name] = set(now)


class DaemonExit(Observer):
    """`check_child_processes_action = exit`: leave a dead daemon to whatever watches the agent.

    By then the pass has started the daemon again, so the router works while the agent is away.
    """

    def __init__(self, give_up: Callable[[], None]) -> None:
        self._give_up = give_up

    def reconciled(self, done: Reconciled) -> None:
        changes = done.outcome.changes
        started = [change.what for change in changes if (change.action, change.kind) == ("add", "daemon")]
        if done.is_check and started and not any(change.kind == "namespace" for change in changes):
            LOG.error(
                "%s: %s had died, and check_child_processes_action is 'exit'",
                done.job.name,
                " and ".join(started),
            )
            self._give_up()
