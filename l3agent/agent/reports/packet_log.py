"""Takes the packets that rules have logged from the dataplane to the log of `[network_log]`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.reports.log_relay import LineCount, LogRelay
from l3agent.config.network_log import NetworkLog
from l3agent.features.feature import Feature
from l3agent.model.router_info import RouterInfo
from l3agent.state.dataplane import Dataplane, LoggedPackets

_POLL_SECONDS = 5.0


class PacketLog(LogRelay[LoggedPackets]):
    def __init__(
        self,
        loop: Loop,
        dataplane: Dataplane,
        tracker: Tracker,
        features: Sequence[Feature[Any]],
        log: NetworkLog,
    ) -> None:
        super().__init__(loop, "packet log", functools.partial(dataplane.logged_packets, _POLL_SECONDS))
        self._tracker, self._features, self._log = tracker, features, log

    def _writer(self, news: LoggedPackets) -> Callable[[], LineCount]:
        slots = map(self._tracker.routers.get, {packet.namespace for packet in news.packets})
        routers = {str(slot.name): slot.component.info for slot in slots if slot and slot.component}
        return functools.partial(self._write, news, routers)

    def _write(self, logged: LoggedPackets, routers: Mapping[str, RouterInfo]) -> LineCount:
        written = 0
        for packet in (packet for packet in logged.packets if packet.namespace in routers):
            lines = (feature.log_line(routers[packet.namespace], packet) for feature in self._features)
            if line := next(filter(None, lines), None):
                written += self._log.write(line, packet.time)
        return LineCount(written, logged.lost + len(logged.packets) - written)
