"""Writes the NAT log: translated connections, whose they are, and when the log could not follow them."""

import functools
from collections.abc import Callable, Iterable, Mapping

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.reports.log_relay import LineCount, LogRelay
from l3agent.agent.reports.port_lookups import PortLookups
from l3agent.config.network_log import NetworkLog
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import Router
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state import nat_log_lines
from l3agent.state.dataplane import Dataplane
from l3agent.state.nat_log import NatEvent, NatEvents
from l3agent.state.nat_log_lines import quoted

_POLL_SECONDS = 2.0


class NatLog(LogRelay[NatEvents], Observer):
    def __init__(
        self, loop: Loop, api: PluginApi, dataplane: Dataplane, tracker: Tracker, log: NetworkLog
    ) -> None:
        super().__init__(loop, "NAT log", functools.partial(dataplane.nat_events, _POLL_SECONDS))
        self._tracker, self._log = tracker, log
        metadata = tracker.host.metadata
        # Such a request is translated too, but never leaves the router.
        self._metadata = metadata and f"{metadata.ipv4_address}:80"
        self._ports = PortLookups(loop, api, functools.partial(self._note, "port"))
        # How many workers are writing lines that are no connection's.
        self.notes_in_flight = 0

    def _where(self, name: NamespaceId) -> str:
        return quoted(host=self._tracker.host.name, router_id=name.owner_id, netns=name.partition("-")[0])

    def _note(
        self, event: str, subjects: Iterable[tuple[NamespaceId, str]], first: str | None = None
    ) -> None:
        """Write a line about each namespace, with more fields. `first` is an event of the whole host."""

        def written(_: object) -> None:
            self.notes_in_flight -= 1

        now = self._loop.wall_time()
        lines = [nat_log_lines.line(first, now, quoted(host=self._tracker.host.name))] if first else []
        lines += (nat_log_lines.line(event, now, self._where(name) + more) for name, more in subjects)
        self.notes_in_flight += 1
        self._loop.submit(lambda: [self._log.write(line, now) for line in lines], written, written)

    def started(self, namespaces: Iterable[NamespaceId]) -> None:
        """Say which routers are still here. The connections of all others are over."""
        self._note("kept", ((name, "") for name in namespaces if not name.is_fip), first="agent_start")

    def stopped(self) -> None:
        self._note("", (), first="agent_stop")

    def reconciled(self, done: Reconciled) -> None:
        """A namespace that goes takes its connections along, and the kernel tells of none."""
        actions = {change.action for change in done.outcome.changes if change.kind == "namespace"}
        if not done.job.name.is_fip and ("remove" in actions or ("add" in actions and done.is_check)):
            self._note("gone", [(done.job.name, "")])

    def _writer(self, news: NatEvents) -> Callable[[], LineCount]:
        slots = (self._tracker.routers.get(name) for name in news.events)
        routers = {slot.name: slot.component.info.router for slot in slots if slot and slot.component}
        for name, router in routers.items():
            starts = (e for e in news.events[name] if not e.is_end and e.original[1] != self._metadata)
            self._ports.ask(name, router, {fixed for event in starts for _, fixed in event.translations})
        return functools.partial(self._write, news, routers, self._loop.wall_time())

    def _lines(
        self, name: NamespaceId, router: Router | None, events: list[NatEvent]
    ) -> Iterable[tuple[str, float]]:
        whose = self._where(name) + quoted(router_project_id=router and router.project_id)
        floating = (*router.floating_ips, *router.forwarding_ips) if router else ()
        by_address = {str(ip.floating_ip_address): ip for ip in floating}
        for event in (event for event in events if event.original[1] != self._metadata):
            # A hairpin connection has two translations, and either could be asked about.
            public, fixed = event.translations[0] if len(event.translations) == 1 else ("", "")
            ip = by_address.get(public)
            # The floating IP may lead to another port by now.
            is_its = ip is not None and ip.fixed_ip_address in (fixed, None)
            owner = quoted(project_id=ip.project_id, port_id=ip.port_id) if ip and is_its else ""
            yield nat_log_lines.connection(event, whose + owner), event.time

    def _write(self, news: NatEvents, routers: Mapping[NamespaceId, Router], now: float) -> LineCount:
        results = [
            self._log.write(line, time)
            for name, events in news.events.items()
            for line, time in self._lines(name, routers.get(name), events)
        ]
        for name, count in news.lost.items():
            self._log.write(nat_log_lines.line("lost", now, self._where(name) + quoted(lines=count)), now)
        return LineCount(sum(results), results.count(False) + sum(news.lost.values()))
