"""The log of what was done to the host: one line for each pass that changed a namespace."""

import logging

from l3agent.agent.core.observer import Observer, Reconciled

LOG = logging.getLogger(__name__)


class ChangeLog(Observer):
    def __init__(self) -> None:
        self._logged_errors: dict[str, tuple[str, ...]] = {}

    def reconciled(self, done: Reconciled) -> None:
        name, outcome, errors = done.job.name, done.outcome, done.outcome.errors
        if outcome.changes and done.is_check:
            LOG.warning("Repaired drift in %s: %s", name, outcome.summary)
        elif outcome.changes:
            LOG.info("Programmed %s: %s", name, outcome.summary)
        if outcome.changes and LOG.isEnabledFor(logging.DEBUG):
            LOG.debug("All changes to %s: %s", name, "; ".join(map(str, outcome.changes)))
        if errors != self._logged_errors.pop(name, ()) and errors:
            more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
            LOG.error("Will program %s again: %s%s", name, errors[0], more)
        if errors:
            self._logged_errors[name] = errors
