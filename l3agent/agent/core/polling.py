"""Polls the server for the changes that it tells no agent of, and has the routers that they touch fetched."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from l3agent.agent.core.announcements import Announcements
from l3agent.agent.core.fetch_queue import FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.tracker import Tracker
from l3agent.features.feature import Feature
from l3agent.loop import Loop, Retries, Timer
from l3agent.model import agent_modes
from l3agent.rpc.plugin_api import PluginApi

LOG = logging.getLogger(__name__)

# A host waits so many times as long as the answer took, so that many hosts cannot swamp a slow server.
_PAUSE_PER_ANSWER = 10


class Polling:
    """For one feature that has a `poll_interval`."""

    def __init__(
        self,
        loop: Loop,
        api: PluginApi,
        tracker: Tracker,
        queue: FetchQueue,
        announcements: Announcements,
        feature: Feature[Any],
        *,
        has_plugin: Callable[[], bool | None],
        resync_interval: float,
    ) -> None:
        self._loop, self._api, self._feature = loop, api, feature
        self._tracker, self._queue, self._announcements = tracker, queue, announcements
        self._has_plugin, self._resync_interval = has_plugin, resync_interval or math.inf
        self._interval = feature.poll_interval or math.inf
        self._timer = Timer(loop, self.start)
        self._failures = Retries(loop, f"Polling for the {feature.name}")
        self._answered_at = -math.inf
        self._has_warned = False

    def _is_due(self) -> bool:
        is_network_host = agent_modes.takes_scheduled(self._tracker.host.mode)
        if self._has_plugin():
            return is_network_host and self._loop.now() - self._answered_at >= self._resync_interval
        return is_network_host or bool(self._tracker.routers)

    def start(self) -> None:
        if not self._is_due():
            return self._timer.start(self._interval)
        began = self._loop.now()
        self._loop.submit(
            functools.partial(self._feature.poll, self._api),
            functools.partial(self._answered, began),
            functools.partial(self._failed, began),
        )

    def _answered(self, began: float, answer: object) -> None:
        self._failures.succeeded()
        self._answered_at = self._loop.now()
        outdated = [
            component.key
            for component in self._tracker.confirmed()
            if (data := component.info.features.get(self._feature.name)) is not None
            and self._feature.is_outdated(component.info.router, data, answer)
            and not self._announcements.outranks_answers_for(component)
        ]
        self._queue.put(outdated, FetchRequest(Priority.REPAIR, deep=True, only_for_news=True))
        pause = self._pause(began)
        if pause > self._interval and not self._has_plugin() and not self._has_warned:
            self._has_warned = True
            LOG.warning(
                "The server is slow to poll, so a change to the %s can take %d s: run the server plugin",
                self._feature.name,
                pause,
            )

    def _failed(self, began: float, error: Exception) -> None:
        self._failures.failed(error)
        self._pause(began)

    def _pause(self, began: float) -> float:
        """Set the timer for the next poll, and return its seconds."""
        seconds = max(
            self._interval, min(_PAUSE_PER_ANSWER * (self._loop.now() - began), self._resync_interval)
        )
        self._timer.start(seconds)
        return seconds
