"""The log of what was done to the host: one line for each change to a namespace."""

import logging

from l3agent.agent.events import Observer, Work
from l3agent.state.dataplane import Outcome

LOG = logging.getLogger(__name__)

_LISTED = 12


def summary(outcome: Outcome) -> str:
    more = len(outcome.changes) - _LISTED
    return "; ".join(map(str, outcome.changes[:_LISTED])) + (f"; and {more} more" if more > 0 else "")


class ChangeLog(Observer):
    def __init__(self) -> None:
        self._logged_errors: dict[str, tuple[str, ...]] = {}

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        name = outcome.namespace
        if outcome.changes and work.is_check:
            LOG.warning("Repaired drift in %s: %s", name, summary(outcome))
        elif outcome.changes:
            LOG.info("Programmed %s: %s", name, summary(outcome))
        if len(outcome.changes) > _LISTED and LOG.isEnabledFor(logging.DEBUG):
            LOG.debug("All changes to %s: %s", name, "; ".join(map(str, outcome.changes)))
        if outcome.errors != self._logged_errors.pop(name, ()) and outcome.errors:
            more = f" (and {len(outcome.errors) - 1} more)" if len(outcome.errors) > 1 else ""
            LOG.error("Will program %s again: %s%s", name, outcome.errors[0], more)
        if outcome.errors:
            self._logged_errors[name] = outcome.errors
