"""`check_child_processes_action = exit`: leave a dead daemon to whatever watches the agent."""

import logging
from collections.abc import Callable

from l3agent.agent.core.observer import Observer, Reconciled

LOG = logging.getLogger(__name__)


class DaemonExit(Observer):
    """By then the pass has started the daemon again, so the router works while the agent is away."""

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
