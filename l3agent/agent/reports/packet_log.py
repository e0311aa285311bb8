"""Takes the packets that rules have logged from the dataplane to the log of `[network_log]`."""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.pacing import Retries
from l3agent.agent.core.tracker import Tracker
from l3agent.config.network_log import NetworkLog
from l3agent.features.feature import Feature
from l3agent.model.router_info import RouterInfo
from l3agent.state.dataplane import Dataplane, LoggedPackets

LOG = logging.getLogger(__name__)

_POLL_SECONDS, _WARNING_SPACING = 5.0, 60.0


class PacketLog:
    """It asks for more only when all is written, so a slow disk loses lines and delays no router."""

    def __init__(
        self,
        loop: Loop,
        dataplane: Dataplane,
        tracker: Tracker,
        features: Sequence[Feature[Any]],
        log: NetworkLog,
    ) -> None:
        self._loop, self._dataplane, self._tracker = loop, dataplane, tracker
        self._features, self._log = features, log
        self._retries = Retries(loop, "Logging packets", self.listen)
        self.written = self.lost = 0
        self._warned_at = -math.inf

    def listen(self) -> None:
        poll = functools.partial(self._dataplane.logged_packets, _POLL_SECONDS)
        self._loop.submit(poll, self._heard, self._retries.failed)

    def _heard(self, logged: LoggedPackets) -> None:
        slots = map(self._tracker.routers.get, {packet.namespace for packet in logged.packets})
        routers = {str(slot.name): slot.component.info for slot in slots if slot and slot.component}
        done = functools.partial(self._count, logged)
        self._loop.submit(functools.partial(self._write, logged, routers), done, self._retries.failed)

    def _write(self, logged: LoggedPackets, routers: Mapping[str, RouterInfo]) -> int:
        written = 0
        for packet in (packet for packet in logged.packets if packet.namespace in routers):
            lines = (feature.log_line(routers[packet.namespace], packet) for feature in self._features)
            if line := next(filter(None, lines), None):
                written += self._log.write(line, packet.time)
        return written

    def _count(self, logged: LoggedPackets, written: int) -> None:
        self._retries.succeeded()
        self.listen()
        lost = logged.lost + len(logged.packets) - written
        self.written, self.lost = self.written + written, self.lost + lost
        if lost and self._loop.now() > self._warned_at + _WARNING_SPACING:
            self._warned_at = self._loop.now()
            LOG.warning("The packet log has lost %d lines since the start", self.lost)
