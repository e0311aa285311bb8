"""Takes a message's content as the new state. A fetch that is ahead of the commit must not undo it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from l3agent.agent.core.fetch_queue import FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.slots import TrackedComponent
from l3agent.agent.core.tracker import Tracker
from l3agent.features.feature import Feature
from l3agent.loop import Loop, Timer
from l3agent.model.components import ComponentKey
from l3agent.rpc.topics import Announcement

# For this many seconds it outranks what the server answers. Then the server is asked, in case of a rollback.
HOLD = 15.0
# How far a message's time may be from this host's, for its content to count as new.
_MAX_AGE = 5.0


class Announcements:
    def __init__(
        self, loop: Loop, tracker: Tracker, queue: FetchQueue, features: Sequence[Feature[Any]]
    ) -> None:
        self._loop, self._tracker, self._queue = loop, tracker, queue
        self._features = {feature.name: feature for feature in features}
        # By resource, oldest first, each with the end of its hold.
        self._held: dict[str, tuple[Announcement, float]] = {}
        self._started_at = loop.wall_time()

    def _concerned(self, news: Announcement) -> list[ComponentKey]:
        return list(dict.fromkeys(key for id_ in news.concerns for key in self._tracker.referring_to(id_)))

    def is_recent(self, sent_at: float | None) -> bool:
        """Whether a message can be trusted to be the latest. A stream queue repeats old ones at a start."""
        if sent_at is None:
            return False
        return sent_at >= self._started_at and abs(self._loop.wall_time() - sent_at) <= _MAX_AGE

    def committed(self, resource_id: str) -> None:
        """The server has committed a change to the resource, so its answers count again."""
        if held := self._held.get(resource_id):
            self._held[resource_id] = held[0], min(held[1], self._loop.now())

    def outranks_answers_for(self, component: TrackedComponent) -> bool:
        held = (news for news, until in self._held.values() if until > self._loop.now())
        return any(not component.references.isdisjoint(news.concerns) for news in held)

    def hear(self, news: Announcement, request_id: str | None) -> None:
        self._held.pop(news.resource_id, None)
        self._held[news.resource_id] = news, self._loop.now() + HOLD
        Timer(self._loop, lambda: self._verify(news)).start(HOLD)
        for slot in filter(None, map(self._tracker.slot_of, self._concerned(news))):
            assert slot.component
            self._tracker.revise(slot, self._revised(slot.component, news), request_id)

    def applied_to(self, component: TrackedComponent, fetch_began: float) -> TrackedComponent:
        for news, until in self._held.values():
            if fetch_began < until and not component.references.isdisjoint(news.concerns):
                component = self._revised(component, news)
        return component

    def _revised(self, component: TrackedComponent, news: Announcement) -> TrackedComponent:
        feature, info = self._features[news.feature], component.info
        if (old := info.features.get(feature.name)) is None:
            return component
        new = feature.revise(info.router, old, news.content)
        return dataclasses.replace(
            component,
            info=replace(info, features=info.features | {feature.name: new}),
            references=component.references.union(feature.refers_to(info.router, new)),
            size=component.size + feature.size(new) - feature.size(old),
        )

    def _verify(self, news: Announcement) -> None:
        # A later message has its own timer.
        if self._held.get(news.resource_id, (news,))[0] is news:
            self._queue.put(self._concerned(news), FetchRequest(Priority.SYNC, deep=True))
        oldest = min((fetch.began for fetch in self._queue.in_flight), default=self._loop.now())
        self._held = {id_: held for id_, held in self._held.items() if held[1] > oldest}
