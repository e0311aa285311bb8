"""Takes the events of translated connections from the dataplane to the log of `[network_log]`."""

import functools
import logging
import math
from collections.abc import Mapping

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.pacing import Retries
from l3agent.agent.core.tracker import Tracker
from l3agent.config.network_log import NetworkLog
from l3agent.model.namespace_id import NamespaceId
from l3agent.state import nat_log_lines
from l3agent.state.dataplane import Dataplane
from l3agent.state.nat_log import NatEvents

LOG = logging.getLogger(__name__)

_POLL_SECONDS, _WARNING_SPACING = 2.0, 60.0


class NatLog:
    """It asks for more only when all is written, so a slow disk loses lines and delays no router."""

    def __init__(self, loop: Loop, dataplane: Dataplane, tracker: Tracker, log: NetworkLog) -> None:
        self._loop, self._dataplane, self._tracker, self._log = loop, dataplane, tracker, log
        self._retries = Retries(loop, "Logging connections", self.listen)
        metadata = tracker.host.metadata
        # Such a request is translated too, but never leaves the router.
        self._metadata = metadata and f"{metadata.ipv4_address}:80"
        self.written = self.lost = 0
        self._warned_at = -math.inf

    def listen(self) -> None:
        poll = functools.partial(self._dataplane.nat_events, _POLL_SECONDS)
        self._loop.submit(poll, self._heard, self._retries.failed)

    def _owner(self, name: NamespaceId) -> str:
        slot = self._tracker.routers.get(name)
        project_id = slot.component.info.router.project_id if slot and slot.component else None
        return nat_log_lines.owner(project_id, name.owner_id)

    def _heard(self, news: NatEvents) -> None:
        owners = {name: self._owner(name) for name in {*news.events, *news.lost}}
        write = functools.partial(self._write, news, owners, self._loop.wall_time())
        self._loop.submit(write, self._count, self._retries.failed)

    def _write(self, news: NatEvents, owners: Mapping[NamespaceId, str], now: float) -> tuple[int, int]:
        """Returns how many lines were written, and how many are lost."""
        results = [
            self._log.write(nat_log_lines.line(event, owners[name]), event.time)
            for name, events in news.events.items()
            for event in events
            if event.original[1] != self._metadata
        ]
        for name, count in news.lost.items():
            self._log.write(nat_log_lines.loss(now, owners[name], count), now)
        return sum(results), results.count(False) + sum(news.lost.values())

    def _count(self, lines: tuple[int, int]) -> None:
        self._retries.succeeded()
        self.listen()
        self.written, self.lost = self.written + lines[0], self.lost + lines[1]
        if lines[1] and self._loop.now() > self._warned_at + _WARNING_SPACING:
            self._warned_at = self._loop.now()
            LOG.warning("The NAT log has lost %d lines since the start", self.lost)
