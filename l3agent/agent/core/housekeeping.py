"""What belongs to no single namespace: shared daemons, strays and orphaned ports."""

import functools
import logging

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.fetch_queue import FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority, Retries
from l3agent.agent.core.tracker import Tracker
from l3agent.errors import DataplaneError
from l3agent.state.dataplane import Dataplane, Maintenance, Survey
from l3agent.state.outcome import Outcome

LOG = logging.getLogger(__name__)

_MAINTENANCE_INTERVAL = 2.0


class Housekeeping:
    def __init__(
        self, loop: Loop, dataplane: Dataplane, tracker: Tracker, queue: FetchQueue, interval: float
    ) -> None:
        self._loop, self._dataplane, self._tracker, self._queue = loop, dataplane, tracker, queue
        self._interval = interval
        self._maintenance = Retries(loop, "Looking after the daemons", self.maintain)
        self._census = Retries(loop, "Looking for strays", self.take_census, longest=30)
        self.ended_threads: tuple[str, ...] = ()

    def maintain(self) -> None:
        self._loop.submit(self._dataplane.maintain, self._maintained, self._maintenance.failed)

    def _maintained(self, maintenance: Maintenance) -> None:
        for line in maintenance.notes:
            LOG.warning("%s", line)
        self.ended_threads = maintenance.ended_threads
        self._maintenance.succeeded()
        self._maintenance.timer.start(min(_MAINTENANCE_INTERVAL, self._interval))

    def take_census(self) -> None:
        """Call it once the first sync is done. It then repeats."""
        self._loop.submit(self._dataplane.survey, self._surveyed, self._census.failed)

    def _surveyed(self, survey: Survey) -> None:
        self._queue.put(self._tracker.found(survey.namespaces), FetchRequest(Priority.SYNC))
        self._tracker.wake_unused_fips()
        sweep = functools.partial(self._dataplane.sweep_ports, self._tracker.wanted_devices(), False)
        self._loop.submit(sweep, self._swept, self._census.failed)

    def _swept(self, outcome: Outcome) -> None:
        if outcome.changes:
            LOG.info("Swept ports that no router has: %s", outcome.summary)
        if outcome.failures:
            return self._census.failed(DataplaneError(outcome.errors[0]))
        self._census.succeeded()
        self._census.timer.start(self._interval)
