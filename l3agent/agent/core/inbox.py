"""From the server's notifications to fetches."""

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

from l3agent.agent.core.announcements import Announcements
from l3agent.agent.core.fetch_queue import FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.rechecks import AFTER_PUSH, AFTER_ROUTER_UPDATE, Rechecks
from l3agent.agent.core.sync import Sync
from l3agent.agent.core.tracker import Tracker
from l3agent.loop import Loop
from l3agent.model.components import ComponentKey, ComponentType
from l3agent.model.neighbours import ArpUpdate
from l3agent.rpc.topics import Announcement

P = ParamSpec("P")


def _posted(
    method: Callable[Concatenate["NotificationInbox", P], None],
) -> Callable[Concatenate["NotificationInbox", P], None]:
    @functools.wraps(method)
    def post(self: "NotificationInbox", /, *arguments: P.args, **keywords: P.kwargs) -> None:
        self.loop.post(lambda: method(self, *arguments, **keywords))

    return post


class NotificationInbox:
    """Implements `notifications.Inbox`. The listener's thread calls each method, and it runs on the loop."""

    def __init__(
        self,
        loop: Loop,
        tracker: Tracker,
        queue: FetchQueue,
        sync: Sync,
        rechecks: Rechecks,
        announcements: Announcements,
    ) -> None:
        self._rechecks, self._announcements = rechecks, announcements
        self.loop, self._tracker, self._queue, self._sync = loop, tracker, queue, sync

    def _keys(self, types: Sequence[ComponentType], router_ids: list[str]) -> list[ComponentKey]:
        if len(types) == 1:
            self._sync.protocol_sign(has_plugin=True)
        return [ComponentKey(router_id, queried) for router_id in router_ids for queried in types]

    @_posted
    def updated(self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None) -> None:
        keys = self._keys(types, router_ids)
        self._queue.put(keys, FetchRequest(Priority.NOTIFIED, request_id=request_id))
        # The plugin's messages name one component, and follow the commit.
        if len(types) > 1:
            self._rechecks.expect_change(keys, AFTER_ROUTER_UPDATE, deep=False)

    @_posted
    def removed(self, types: Sequence[ComponentType], router_ids: list[str], request_id: str | None) -> None:
        """A hint: the server is asked before anything is deleted. Most do not concern this host."""
        ours = [
            key for key in self._keys(types, router_ids) if self._tracker.holds(key) or key in self._queue
        ]
        self._queue.put(ours, FetchRequest(Priority.NOTIFIED, request_id=request_id))
        for key in ours:
            self._queue.supersede(key)

    @_posted
    def touched(self, resource_id: str, request_id: str | None, may_be_early: bool = False) -> None:
        self._queue.touch(resource_id, request_id)
        if may_be_early:
            self._rechecks.expect_change(self._tracker.referring_to(resource_id), AFTER_PUSH, deep=True)
        else:
            self._announcements.committed(resource_id)

    @_posted
    def announced(self, announcement: Announcement, request_id: str | None, sent_at: float | None) -> None:
        if self._announcements.is_recent(sent_at):
            return self._announcements.hear(announcement, request_id)
        for resource_id in announcement.concerns:
            self.touched(resource_id, request_id, may_be_early=True)

    @_posted
    def neighbour_changed(self, update: ArpUpdate, present: bool) -> None:
        for fetch in self._queue.in_flight:
            if ComponentKey(update.router_id, ComponentType.DISTRIBUTED) in fetch.requests:
                fetch.arp_updates.append((update, present))
        self._tracker.change_neighbour(update, present)

    @_posted
    def agent_changed(self) -> None:
        self._sync.request_full()
