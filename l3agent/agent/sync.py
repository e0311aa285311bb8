"""Full syncs, and the slow resync that heals what notifications missed."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable

from l3agent.agent.fetch_queue import FetchQueue, Key, Request
from l3agent.agent.intake import Intake
from l3agent.agent.pacing import Priority
from l3agent.agent.tracker import Tracker
from l3agent.errors import MalformedInput
from l3agent.model.router import parse_router_id
from l3agent.model.router_info import Side
from l3agent.rpc.plugin_api import PluginApi

LOG = logging.getLogger(__name__)

_RESYNC_BATCH = 16
# A stock server can list routers without scheduling only by describing them all in one reply.
_CHEAP_TO_LIST, _ROUNDS_PER_COSTLY_LIST = 64, 6
_PROBE_SPACING = 10.0


def _both(router_ids: list[str]) -> list[Key]:
    return [Key(router_id, side) for router_id in router_ids for side in Side]


class Sync:
    """Listing only says whom to ask about. Nothing is removed because a list lacks it."""

    def __init__(
        self,
        server: PluginApi,
        tracker: Tracker,
        queue: FetchQueue,
        intake: Intake,
        changed: threading.Condition,
        *,
        resync_interval: float,
        base_timeout: float,
    ) -> None:
        self._server, self._tracker, self._queue, self._intake = server, tracker, queue, intake
        self._changed, self._interval, self._base_timeout = changed, resync_interval, base_timeout
        self._woken = threading.Event()
        self._full_wanted, self._catch_up_wanted = True, False
        self._next_resync = self._next_probe = math.inf
        self._last_probe = -math.inf
        self._rounds = 0
        self.protocol_known = threading.Event()
        self.listed = False
        self.on_protocol_change: Callable[[], None] = lambda: None

    def request_full(self) -> None:
        self._full_wanted = True
        self._woken.set()

    def request_catch_up(self) -> None:
        """Notifications may have been lost: resync now, at full speed."""
        self._catch_up_wanted = True
        self._woken.set()

    def protocol_sign(self, has_plugin: bool) -> None:
        if self._server.has_plugin not in (None, has_plugin):
            self._next_probe = min(self._next_probe, self._last_probe + _PROBE_SPACING)
            self._woken.set()

    def wake(self) -> None:
        self._woken.set()

    def step(self) -> None:
        self._woken.clear()
        now = time.monotonic()
        full, catch_up = self._full_wanted, self._catch_up_wanted
        self._full_wanted = self._catch_up_wanted = False
        try:
            if full:
                self._full()
            elif catch_up or now >= self._next_resync:
                self._resync(prompt=catch_up)
            elif now >= self._next_probe:
                self._catch_up_wanted |= self._detect()
            else:
                self._woken.wait(min(self._next_resync - now, self._next_probe - now, 3600))
        except Exception:
            self._full_wanted |= full
            self._catch_up_wanted |= catch_up
            raise

    def _detect(self) -> bool:
        """Returns whether the protocol has changed. A stock server is asked again only for a reason."""
        before = self._server.has_plugin
        if before is False and self._next_probe == math.inf and not self._server.lists_plugin():
            return False
        if self._server.detect_plugin() != before:
            LOG.info(
                "The server speaks the %s protocol", "per-component" if self._server.has_plugin else "classic"
            )
            self.on_protocol_change()
        self._last_probe, self._next_probe = time.monotonic(), math.inf
        self.protocol_known.set()
        return self._server.has_plugin != before

    def _listed_by_plugin(self, *, schedule: bool) -> list[Key] | None:
        ids = self._server.component_ids(schedule=schedule) if self._server.has_plugin else None
        return None if ids is None else [Key(router_id, side) for side in Side for router_id in ids[side]]

    def _with_known(self, listed: list[Key]) -> list[Key]:
        with self._changed:
            known = [*self._tracker.keys(), *self._tracker.problems]
        if not self._server.has_plugin:
            known = _both([key.router_id for key in known])
        return list(dict.fromkeys([*listed, *known]))

    def _plan_resync(self) -> None:
        if self._interval:
            self._next_resync = time.monotonic() + self._interval * random.uniform(0.75, 1.25)

    def _full(self) -> None:
        self._detect()
        listed = self._listed_by_plugin(schedule=True)
        if listed is None:
            listed = _both(self._server.schedule_and_list())
        LOG.info("Full sync of %d routers", len({key.router_id for key in listed}))
        with self._changed:
            self._queue.allow_large_batches()
            self._intake.request(self._with_known(listed), Request(Priority.SYNC, deep=True, awaited=True))
            self.listed = True
        self._plan_resync()

    def _resync(self, *, prompt: bool) -> None:
        prompt |= self._detect()
        self._rounds += 1
        listed = self._listed_by_plugin(schedule=False)
        keys = self._with_known(listed or [])
        if prompt:
            self._intake.request(keys, Request(Priority.SYNC, deep=True))
        else:
            self._spread(keys)
        count = len({key.router_id for key in keys})
        self._plan_resync()
        if listed is None and (
            prompt or count <= _CHEAP_TO_LIST or not self._rounds % _ROUNDS_PER_COSTLY_LIST
        ):
            self._discover(set(keys), self._base_timeout * (1 + count / _CHEAP_TO_LIST))

    def _spread(self, keys: list[Key]) -> None:
        """Small batches over half the interval. What the host lacks does not wait its turn."""
        with self._changed:
            held = sorted({key.router_id for key in keys if self._tracker.holds(key)})
            turns = {router_id: place // _RESYNC_BATCH for place, router_id in enumerate(held)}
            gap, now = self._interval / 2 / (len(held) // _RESYNC_BATCH + 1), time.monotonic()
            for key in keys:
                due = now + gap * turns.get(key.router_id, 0)
                self._queue.put(self._intake.possible([key]), Request(Priority.BACKGROUND, due, deep=True))
            self._changed.notify_all()

    def _discover(self, known: set[Key], timeout: float) -> None:
        ids = []
        for raw in self._server.sync_classic(None, timeout).routers:
            try:
                ids.append(parse_router_id(raw))
            except MalformedInput as error:
                LOG.error("Ignored a router of the server's list: %s", error)
        self._intake.request(
            (key for key in _both(ids) if key not in known), Request(Priority.SYNC, deep=True)
        )
