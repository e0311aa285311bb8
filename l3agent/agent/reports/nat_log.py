"""Takes the events of translated connections from the dataplane to the log of `[network_log]`."""

import functools
from collections.abc import Callable, Mapping

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.reports.log_relay import LineCount, LogRelay
from l3agent.config.network_log import NetworkLog
from l3agent.model.namespace_id import NamespaceId
from l3agent.state import nat_log_lines
from l3agent.state.dataplane import Dataplane
from l3agent.state.nat_log import NatEvents

_POLL_SECONDS = 2.0


class NatLog(LogRelay[NatEvents]):
    def __init__(self, loop: Loop, dataplane: Dataplane, tracker: Tracker, log: NetworkLog) -> None:
        super().__init__(loop, "NAT log", functools.partial(dataplane.nat_events, _POLL_SECONDS))
        self._tracker, self._log = tracker, log
        metadata = tracker.host.metadata
        # Such a request is translated too, but never leaves the router.
        self._metadata = metadata and f"{metadata.ipv4_address}:80"

    def _owner(self, name: NamespaceId) -> str:
        slot = self._tracker.routers.get(name)
        project_id = slot.component.info.router.project_id if slot and slot.component else None
        return nat_log_lines.owner(project_id, name.owner_id)

    def _writer(self, news: NatEvents) -> Callable[[], LineCount]:
        owners = {name: self._owner(name) for name in {*news.events, *news.lost}}
        return functools.partial(self._write, news, owners, self._loop.wall_time())

    def _write(self, news: NatEvents, owners: Mapping[NamespaceId, str], now: float) -> LineCount:
        results = [
            self._log.write(nat_log_lines.line(event, owners[name]), event.time)
            for name, events in news.events.items()
            for event in events
            if event.original[1] != self._metadata
        ]
        for name, count in news.lost.items():
            self._log.write(nat_log_lines.loss(now, owners[name], count), now)
        return LineCount(sum(results), results.count(False) + sum(news.lost.values()))
