"""Floating IP statuses, reported to the server off the programming path."""

import dataclasses
import logging
import re
import threading
import time

from l3agent.agent.events import Observer, Work
from l3agent.agent.pacing import back_off
from l3agent.errors import ServerError, ServerUnreachable
from l3agent.model.router import FloatingIP
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.dataplane import Outcome
from l3agent.state.names import owner_id
from l3agent.state.namespace import Namespace

LOG = logging.getLogger(__name__)

ACTIVE, DOWN, ERROR = "ACTIVE", "DOWN", "ERROR"
# The host that a floating IP came from may report it DOWN after we have reported it ACTIVE.
_REASSERT_AFTER = 5.0
_ADDRESS = re.compile(r"[0-9]+(?:\.[0-9]+){3}")


@dataclasses.dataclass
class _Served:
    floating_ips: dict[str, FloatingIP]
    statuses: dict[str, str]
    fetched_at: float


@dataclasses.dataclass
class _Report:
    statuses: dict[str, str]
    due: float = 0
    failures: int = 0


class FloatingStatus(Observer):
    def __init__(self, server: PluginApi) -> None:
        self._server = server
        self._served: dict[str, _Served] = {}
        # By router, and whether it is the repeat.
        self._pending: dict[tuple[str, bool], _Report] = {}
        self._changed = threading.Condition()

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        job, component = work.job, work.component
        undecided = isinstance(job, Namespace) and (component is None or job.uplink_unknown)
        if undecided or (not work.floating_ips and job.name not in self._served):
            return
        before = self._served.pop(job.name, _Served({}, {}, 0))
        failed = set(_ADDRESS.findall(" ".join(outcome.errors)))
        statuses, news, repeats = {}, {}, {}
        for ip in work.floating_ips:
            status = statuses[ip.id] = ERROR if outcome.broken or ip.floating_ip_address in failed else ACTIVE
            fresh = component is not None and component.fetched_at != before.fetched_at
            arrived = ip.id not in before.statuses and bool(outcome.changes)
            if arrived or status != before.statuses.get(ip.id, status) or (fresh and status != ip.status):
                news[ip.id] = status
            if arrived and status == ip.status == ACTIVE:
                repeats[ip.id] = status
        listed = component.facts.router.floating_ips if component else ()
        # The sibling component, or the target of the migration, speaks for these now.
        passed_on = {ip.id for ip in listed if ip.fixed_ip_address}
        passed_on |= {ip.id for ip in before.floating_ips.values() if ip.dest_host}
        news |= dict.fromkeys(before.statuses.keys() - statuses.keys() - passed_on, DOWN)
        if component and statuses:
            served = {ip.id: ip for ip in work.floating_ips}
            self._served[job.name] = _Served(served, statuses, component.fetched_at)
        self._queue(owner_id(job.name), news, repeats)

    def _queue(self, router_id: str, news: dict[str, str], repeats: dict[str, str]) -> None:
        if not news:
            return
        with self._changed:
            self._pending.setdefault((router_id, False), _Report({})).statuses.update(news)
            repeat = self._pending.pop((router_id, True), _Report({}))
            statuses = {key: value for key, value in repeat.statuses.items() if key not in news} | repeats
            if statuses:
                self._pending[router_id, True] = _Report(statuses, time.monotonic() + _REASSERT_AFTER)
            self._changed.notify()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def step(self) -> None:
        with self._changed:
            key = min(self._pending, key=lambda key: self._pending[key].due, default=None)
            if key is None or self._pending[key].due > time.monotonic():
                self._changed.wait(key and self._pending[key].due - time.monotonic())
                return
            report = self._pending[key]
            sent = dict(report.statuses)
        try:
            self._server.report_floating_ips(key[0], sent)
        except (ServerError, ServerUnreachable) as error:
            report.failures += 1
            report.due = time.monotonic() + back_off(
                report.failures, 30 if isinstance(error, ServerError) else 4
            )
            if report.failures == 1:
                LOG.warning("Will report the floating IPs of router %s again: %s", key[0], error)
            return
        with self._changed:
            report.statuses = {ip: status for ip, status in report.statuses.items() if sent.get(ip) != status}
            if not report.statuses and self._pending.get(key) is report:
                del self._pending[key]
