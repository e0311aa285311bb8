"""`check_child_processes_action = exit`: leave a dead daemon to whatever watches the agent."""

import logging
from collections.abc import Callable

from l3agent.agent.events import Observer, Work
from l3agent.state.dataplane import Outcome

LOG = logging.getLogger(__name__)


class DaemonExit(Observer):
    """By then the check has started the daemon again, so the router works while the agent is away."""

    def __init__(self, give_up: Callable[[], None]) -> None:
        self._give_up = give_up

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        started = [c.what for c in outcome.changes if (c.action, c.kind) == ("add", "daemon")]
        rebuilt = any(change.kind == "namespace" for change in outcome.changes)
        if work.is_check and started and not rebuilt:
            LOG.error(
                "%s: %s had died, and check_child_processes_action is 'exit'",
                outcome.namespace,
                " and ".join(started),
            )
            self._give_up()
