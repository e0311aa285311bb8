"""From notifications to fetches, and from their answers to the tracker."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from l3agent.agent.events import Observer
from l3agent.agent.fetch_queue import FetchQueue, Key, Request, Ticket
from l3agent.agent.fetcher import Answer, Fetched, Fetcher
from l3agent.agent.pacing import Priority, carrying
from l3agent.agent.slots import Component
from l3agent.agent.tracker import Tracker, refers_to, with_neighbour
from l3agent.errors import L3AgentError, MalformedInput, ServerError, ServerUnreachable, one_line
from l3agent.model.neighbours import ArpUpdate
from l3agent.model.router_info import Side

LOG = logging.getLogger(__name__)


class Intake:
    """Implements `notifications.Inbox`."""

    def __init__(
        self,
        tracker: Tracker,
        queue: FetchQueue,
        fetcher: Fetcher,
        changed: threading.Condition,
        observers: Sequence[Observer],
        *,
        keep_raw: bool,
    ) -> None:
        self._tracker, self._queue, self._fetcher, self._changed = tracker, queue, fetcher, changed
        self._observers, self._keep_raw = observers, keep_raw
        self._logged: dict[Key, tuple[str, bool]] = {}
        self._postponed: set[Key] = set()
        self.on_agent_changed: Callable[[], None] = lambda: None
        # Given whether the server has just shown signs of having the plugin.
        self.on_protocol_sign: Callable[[bool], None] = lambda _: None

    def possible(self, keys: Iterable[Key]) -> list[Key]:
        """Leave out what this host's mode rules out, unless something of it is here to be removed."""
        mode = self._tracker.host.mode
        can_have = {Side.CENTRALIZED: mode in ("legacy", "dvr_snat"), Side.DISTRIBUTED: mode != "legacy"}
        return [key for key in keys if can_have[key.side] or self._tracker.holds(key)]

    def request(self, keys: Iterable[Key], request: Request) -> None:
        with self._changed:
            self._queue.put(self.possible(keys), request)
            self._changed.notify_all()

    def _keys(self, sides: Iterable[Side], router_ids: list[str]) -> list[Key]:
        sides = list(sides)
        if len(sides) == 1:
            self.on_protocol_sign(True)
        return [Key(router_id, side) for router_id in router_ids for side in sides]

    def updated(self, sides: Iterable[Side], router_ids: list[str], request_id: str | None) -> None:
        self.request(self._keys(sides, router_ids), Request(Priority.NOTIFIED, request_id=request_id))

    def removed(self, sides: Iterable[Side], router_ids: list[str], request_id: str | None) -> None:
        """A hint: the server is asked before anything is deleted. Most do not concern this host."""
        keys = self._keys(sides, router_ids)
        with self._changed:
            ours = [key for key in keys if self._tracker.holds(key) or key in self._queue]
            self.request(ours, Request(Priority.NOTIFIED, request_id=request_id))
            for key in ours:
                self._queue.distrust(key)

    def touched(self, resource_id: str, request_id: str | None) -> None:
        with self._changed:
            for ticket in self._queue.in_flight:
                ticket.touched.add(resource_id)
            keys = self._tracker.referring_to(resource_id)
            self.request(keys, Request(Priority.NOTIFIED, deep=True, request_id=request_id))

    def neighbour_changed(self, update: ArpUpdate, present: bool) -> None:
        with self._changed:
            for ticket in self._queue.in_flight:
                if Key(update.router_id, Side.DISTRIBUTED) in ticket.requests:
                    ticket.arp_updates.append((update, present))
            self._tracker.change_neighbour(update, present)
            self._changed.notify_all()

    def agent_changed(self) -> None:
        self.on_agent_changed()

    def step(self, lowest: Priority) -> None:
        """Fetch one batch, or wait a while for one."""
        with self._changed:
            ticket = self._queue.take(lowest)
            if ticket is None:
                due = self._queue.next_due(lowest)
                self._changed.wait(None if due is None else max(due - time.monotonic(), 0.001))
                return
        began = time.monotonic()
        with carrying(next((r.request_id for r in ticket.requests.values() if r.request_id), None)):
            try:
                fetched = self._fetcher.fetch(ticket)
            except Exception as error:
                LOG.exception("A fetch failed unexpectedly")
                failure = L3AgentError(one_line(error))
                fetched = Fetched(failures={key: [failure] for key in ticket.requests}, batch_failed=True)
            with self._changed:
                self._note_problems(ticket, fetched)
                self.accept(ticket, fetched)
                failures: dict[Key, Exception] = {key: errors[0] for key, errors in fetched.failures.items()}
                self._queue.finish(ticket, failures, whole=fetched.batch_failed)
                self._resume_postponed(fetched.postponed)
                self._changed.notify_all()
        if fetched.fell_back:
            self.on_protocol_sign(False)
        for observer in self._observers:
            observer.fetched(time.monotonic() - began, len(fetched.failures))

    def _resume_postponed(self, more: set[Key]) -> None:
        self._postponed |= more
        if self._postponed and not self._queue.awaits_answers():
            self.request(
                sorted(self._postponed), Request(Priority.SYNC, deep=True, awaited=True, related=True)
            )
            self._postponed.clear()

    def _note_problems(self, ticket: Ticket, fetched: Fetched) -> None:
        """Each new error is logged once, however many components and retries share it."""
        problems, alone = self._tracker.problems, len(ticket.router_ids()) == 1
        news: dict[str, tuple[L3AgentError, set[str]]] = {}
        for key in ticket.requests.keys() - ticket.superseded:
            if key not in fetched.failures:
                problems.pop(key, None)
                self._logged.pop(key, None)
                continue
            error = fetched.failures[key][0]
            problems[key] = one_line(error)
            # When a batch's error turns out to be one router's, that router is named.
            line = problems[key], alone and isinstance(error, ServerError)
            if self._logged.get(key) != line:
                self._logged[key] = line
                news.setdefault(problems[key], (error, set()))[1].add(key.router_id)
        for text, (error, ids) in news.items():
            whom = f"router {next(iter(ids))}" if len(ids) == 1 else f"{len(ids)} routers"
            if isinstance(error, MalformedInput):
                LOG.error("Keeping the last good state of %s: %s", whom, text)
            else:
                level = logging.WARNING if isinstance(error, ServerUnreachable) else logging.ERROR
                LOG.log(level, "Will fetch %s again: %s", whom, text)

    def accept(self, ticket: Ticket, fetched: Fetched) -> None:
        """The caller holds the lock."""
        # Absences first: a router that changes its kind frees its namespace before it takes it again.
        for key, answer in sorted(fetched.answers.items(), key=lambda item: item[1] is not None):
            if key in ticket.superseded:
                continue
            self._queue.distrust(key, before=ticket.serial)
            request = ticket.requests[key]
            if answer is None:
                self._tracker.remove(key, request.priority, request.request_id)
            else:
                self._track(key, answer, ticket)
        related = (Key(router_id, Side.DISTRIBUTED) for router_id in sorted(fetched.related))
        priority = min(request.priority for request in ticket.requests.values())
        unknown = [key for key in related if not self._tracker.slot_of(key) and key not in self._queue]
        self.request(unknown, Request(priority, related=True))

    def _track(self, key: Key, answer: Answer, ticket: Ticket) -> None:
        request, facts = ticket.requests[key], answer.facts
        for update, present in ticket.arp_updates:
            facts = with_neighbour(facts, update, present)
        component = Component(answer.kind, facts, answer.raw if self._keep_raw else None)
        if ousted := self._tracker.update(component, ticket.serial, request.priority, request.request_id):
            self.request([ousted], Request(request.priority))
        if ticket.touched and refers_to(facts, self._tracker.host, ticket.touched):
            self.request([key], Request(Priority.NOTIFIED, deep=True))
