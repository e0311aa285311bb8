"""Sends the statuses of one type of resource to the server, router by router."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from l3agent.loop import Loop, Retries


@dataclasses.dataclass
class _Report:
    retries: Retries
    statuses: dict[str, Any] = dataclasses.field(default_factory=dict)


class StatusSender:
    """One call is made at a time, so that the server hears of changes in their order."""

    def __init__(self, loop: Loop, resources: str, send: Callable[[str, dict[str, Any]], None]) -> None:
        """`send` takes a router's id and statuses by id, and runs on a worker."""
        self._loop, self._resources, self._send = loop, resources, send
        self.pending: dict[str, _Report] = {}
        # The routers whose report is not waiting for a retry, in their order.
        self._ready: dict[str, None] = {}
        # By resource: the router in whose report its latest status is.
        self._routers: dict[str, str] = {}
        self._sending = False

    def put(self, router_id: str, statuses: Mapping[str, Any]) -> None:
        if statuses and router_id not in self.pending:
            task = f"Reporting the {self._resources} of router {router_id}"
            self.pending[router_id] = _Report(
                Retries(self._loop, task, lambda: self._make_ready(router_id), 30)
            )
            self._ready[router_id] = None
        for resource_id, status in statuses.items():
            if earlier := self._routers.get(resource_id):
                del self.pending[earlier].statuses[resource_id]
            self.pending[router_id].statuses[resource_id] = status
            self._routers[resource_id] = router_id
        self._send_next()

    def hurry(self) -> None:
        """The server is back."""
        for report in self.pending.values():
            if report.retries.timer.is_running:
                report.retries.timer.start(0)

    def _make_ready(self, router_id: str) -> None:
        self._ready[router_id] = None
        self._send_next()

    def _send_next(self) -> None:
        while self._ready and not self._sending:
            router_id = next(iter(self._ready))
            del self._ready[router_id]
            if sent := dict(self.pending[router_id].statuses):
                self._sending = True
                finish = functools.partial(self._finished, router_id, sent)
                self._loop.submit(functools.partial(self._send, router_id, sent), finish, finish)
            else:
                del self.pending[router_id]

    def _finished(self, router_id: str, sent: dict[str, Any], error: Exception | None) -> None:
        self._sending, report = False, self.pending[router_id]
        if error:
            report.retries.failed(error)
        else:
            for resource_id, status in sent.items():
                if report.statuses.get(resource_id) == status:
                    del report.statuses[resource_id], self._routers[resource_id]
            self._ready[router_id] = None
        self._send_next()
