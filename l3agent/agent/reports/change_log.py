"""The log of what was done to the host: one line for each pass that changed a namespace."""

import logging

from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.core.slots import Slot
from l3agent.model.left_out import LeftOut

LOG = logging.getLogger(__name__)

_MOST_LEFT_OUT = 20


class ChangeLog(Observer):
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
