"""What belongs to no single namespace: shared daemons, strays and orphaned ports."""

import logging
import threading
import time

from l3agent.agent.change_log import summary
from l3agent.agent.fetch_queue import Request
from l3agent.agent.intake import Intake
from l3agent.agent.pacing import Priority
from l3agent.agent.tracker import Tracker
from l3agent.errors import DataplaneError
from l3agent.state.dataplane import Dataplane

LOG = logging.getLogger(__name__)

_MAINTENANCE_INTERVAL = 2.0


def wanted_devices(tracker: Tracker) -> list[str]:
    return [port.device for slot in tracker.slots() if slot.wanted for port in slot.wanted.ports]


class Housekeeping:
    def __init__(
        self,
        dataplane: Dataplane,
        tracker: Tracker,
        intake: Intake,
        changed: threading.Condition,
        synced: threading.Event,
        interval: float,
    ) -> None:
        self._dataplane, self._tracker, self._intake, self._changed = dataplane, tracker, intake, changed
        self._synced, self._interval = synced, interval
        self._next_census = 0.0

    def step(self, stopping: threading.Event) -> None:
        for line in self._dataplane.maintain():
            LOG.warning("%s", line)
        if self._synced.is_set() and time.monotonic() >= self._next_census:
            self._census()
            self._next_census = time.monotonic() + self._interval
        stopping.wait(min(_MAINTENANCE_INTERVAL, self._interval))

    def _census(self) -> None:
        namespaces = self._dataplane.survey().namespaces
        with self._changed:
            self._intake.request(self._tracker.found(namespaces), Request(Priority.SYNC))
            self._tracker.wake_unused_floating()
            keep = wanted_devices(self._tracker)
        outcome = self._dataplane.sweep_ports(keep, False)
        if outcome.changes:
            LOG.info("Swept ports that no router has: %s", summary(outcome))
        if outcome.errors:
            raise DataplaneError(outcome.errors[0])
