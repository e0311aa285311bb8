"""Finds the namespaces and the ports on the host that no router explains."""

import functools
import logging

from l3agent.agent.core.fetch_queue import FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.tracker import Tracker
from l3agent.errors import DataplaneError
from l3agent.loop import Loop, Retries
from l3agent.state.dataplane import Dataplane, Survey
from l3agent.state.outcome import Outcome

LOG = logging.getLogger(__name__)


class Housekeeping:
    def __init__(
        self, loop: Loop, dataplane: Dataplane, tracker: Tracker, queue: FetchQueue, interval: float
    ) -> None:
        self._loop, self._dataplane, self._tracker, self._queue = loop, dataplane, tracker, queue
        self._interval = interval
        self._census = Retries(loop, "Looking for strays", self.take_census, longest=30)

    def take_census(self) -> None:
        """Look for strays, now and again after each interval. Call it once the first sync is done."""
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
