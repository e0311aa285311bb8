"""Full syncs, and the resyncs that find what no notification has told."""

import enum
import functools
import logging
import math
import zlib

from l3agent.agent.core import Core, Part
from l3agent.agent.fetch_queue import FetchRequest
from l3agent.agent.tracker import Contact, Priority
from l3agent.errors import MalformedInput
from l3agent.loop import Retries, Timer
from l3agent.model.components import ComponentKey, ComponentType, both_components
from l3agent.model.router import parse_router_id
from l3agent.rpc.plugin_api import PluginApi

LOG = logging.getLogger(__name__)
# Routers in a fetch that is in no hurry. A notified router shares the interpreter with it.
SMALL_BATCH = 16
_CHEAP_TO_LIST, _ROUNDS_PER_COSTLY_LIST = 64, 6
# A stock server needs a call for each subnet. A resync fetches so many distributed components in full.
_IN_FULL_PER_RESYNC = 250
_PROBE_SPACING = 10.0
# Nothing tells an idle agent that the plugin has been turned on.
_LOOK_FOR_PLUGIN = (35.0, 50.0)


def list_components(api: PluginApi, *, has_plugin: bool, schedule: bool) -> list[ComponentKey] | None:
    """List this host's components. None if the server is stock, and nothing may be scheduled."""
    if has_plugin and (ids := api.component_ids(schedule=schedule)):
        return [ComponentKey(router_id, queried) for queried in ids for router_id in ids[queried]]
    return both_components(api.schedule_and_list()) if schedule else None


def list_by_describing(api: PluginApi, timeout: float) -> list[ComponentKey]:
    """List a stock server's routers without scheduling any, by having it describe them all."""
    ids = []
    for raw in api.sync_classic(None, timeout).routers:
        try:
            ids.append(parse_router_id(raw))
        except MalformedInput as error:
            LOG.error("Ignored a router of the server's list: %s", error)
    return both_components(ids)


class _Round(enum.IntEnum):
    """The kinds of sync. Each does the work of those before it."""

    # Only learn which protocol the server speaks.
    PROBE = 1
    # Fetch all routers, spread over time.
    RESYNC = 2
    # The same at full speed, as notifications may have been lost.
    CATCH_UP = 3
    # Also have routers scheduled here. The agent is not ready meanwhile.
    FULL = 4


class Sync(Part):
    """Full syncs, and the slow resync that heals what notifications missed.

    Listing only says whom to ask about. Nothing is removed because a list lacks it.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._interval = core.settings.resync_interval
        self._wanted: _Round | None = None
        self._running: _Round | None = None
        self._retries = Retries(core.loop, "Syncing")
        self._resync = Timer(core.loop, lambda: self._request(_Round.RESYNC))
        self._probe = Timer(core.loop, lambda: self._request(_Round.PROBE))
        self._look = Timer(core.loop, self._look_for_plugin)
        self._last_probe = -math.inf
        self._resyncs = 0
        self._discovery_wanted = self._discovering = False
        self._discovery_retries = Retries(core.loop, "Listing routers", longest=60)
        self.listed = False

    def _request(self, wanted: _Round) -> None:
        self._wanted = max(wanted, self._wanted or wanted)

    def request_full(self) -> None:
        self._request(_Round.FULL)

    def agent_updated(self) -> None:
        self.request_full()

    def contact_made(self, contact: Contact) -> None:
        """Sync now. Before registration, the server would have said that this agent has no routers."""
        self._request(_Round.CATCH_UP if contact == "reconnected" else _Round.FULL)

    def protocol_sign(self, *, has_plugin: bool) -> None:
        """The server has acted as one that has the plugin, or as one that lacks it."""
        if self._core.has_plugin not in (None, has_plugin):
            self._probe.no_later_than(max(self._last_probe + _PROBE_SPACING - self._loop.now(), 0))

    def _look_later(self) -> None:
        if self._core.has_plugin is False:
            self._look.start(self._loop.random.uniform(*_LOOK_FOR_PLUGIN))

    def _look_for_plugin(self) -> None:
        """Ask whether the plugin has been turned on. No answer holds up nothing."""

        def answered(is_listed: bool) -> None:
            if is_listed:
                self.protocol_sign(has_plugin=True)

        if self._core.has_plugin is False:
            self._look_later()
            self._loop.submit(self._api.has_plugin, answered, lambda error: None)

    def advance(self) -> None:
        if self._discovery_wanted and not self._discovering and not self._discovery_retries.timer.is_running:
            self._discover()
        if self._wanted and not self._running and not self._retries.timer.is_running:
            self._running, self._wanted = self._wanted, None
            self._loop.submit(self._api.has_plugin, self._detected, self._failed)

    def _failed(self, error: Exception) -> None:
        self._request(self._running or _Round.PROBE)
        self._running = None
        self._retries.failed(error)

    def _finish(self) -> None:
        self._running = None
        self._retries.succeeded()

    def _detected(self, has_plugin: bool) -> None:
        assert self._running
        self._last_probe = self._loop.now()
        self._probe.cancel()
        if has_plugin != self._core.has_plugin:
            LOG.info("The server speaks the %s protocol", "per-component" if has_plugin else "classic")
            self._core.has_plugin, self._running = has_plugin, max(self._running, _Round.CATCH_UP)
            for observer in self._core.observers:
                observer.protocol_changed()
        self._look_later()
        if self._running is _Round.PROBE:
            return self._finish()
        full = self._running is _Round.FULL
        work = functools.partial(list_components, self._api, has_plugin=has_plugin, schedule=full)
        self._loop.submit(work, self._listed, self._failed)

    def _listed(self, listed: list[ComponentKey] | None) -> None:
        # An answer that is on its way may be older than a notification that was lost.
        coming = (key for fetch in self._queue.in_flight for key in fetch.requests)
        known = [*self._tracker.held_keys(), *self._tracker.fetch_errors, *coming]
        if not self._core.has_plugin:
            known = both_components([key.router_id for key in known])
        keys = list(dict.fromkeys([*(listed or ()), *known]))
        if self._interval:
            self._resync.start(self._interval * self._loop.random.uniform(0.75, 1.25))
        if self._running is _Round.FULL:
            LOG.info("Full sync of %d routers", len({key.router_id for key in listed or ()}))
            self._queue.allow_large_batches()
            self._queue.put(keys, FetchRequest(Priority.SYNC, in_full=True, awaited=True))
            self.listed = True
        elif self._running is _Round.CATCH_UP:
            self._queue.put(keys, FetchRequest(Priority.SYNC, in_full=True))
        else:
            self._resyncs += 1
            self._spread(keys)
        count = len({key.router_id for key in keys})
        affordable = count <= _CHEAP_TO_LIST or not self._resyncs % _ROUNDS_PER_COSTLY_LIST
        if listed is None and (affordable or self._running is _Round.CATCH_UP):
            self._discovery_wanted = True
        self._finish()

    def _discover(self) -> None:
        """Look for routers that the host does not know yet. That can be slow, and holds up no round."""

        def found(keys: list[ComponentKey]) -> None:
            self._discovering = False
            self._discovery_retries.succeeded()
            new = [key for key in keys if not self._tracker.slots_of(key.router_id)]
            self._queue.put(new, FetchRequest(Priority.SYNC, in_full=True))

        def failed(error: Exception) -> None:
            self._discovering, self._discovery_wanted = False, True
            self._discovery_retries.failed(error)

        self._discovering, self._discovery_wanted = True, False
        timeout = self._core.rpc_timeout * (1 + len(self._tracker.routers) / _CHEAP_TO_LIST)
        self._loop.submit(functools.partial(list_by_describing, self._api, timeout), found, failed)

    def _spread(self, keys: list[ComponentKey]) -> None:
        """Queue a resync in small batches, over half the interval. What the host lacks goes first."""
        held = sorted({key.router_id for key in keys if self._tracker.holds(key)})
        gap = self._interval / 2 / (len(held) // SMALL_BATCH + 1)
        delays = {router_id: place // SMALL_BATCH * gap for place, router_id in enumerate(held)}
        distributed = sum(c.type is ComponentType.DISTRIBUTED for c in self._tracker.confirmed())
        turns = 1 if self._core.has_plugin else max(math.ceil(distributed / _IN_FULL_PER_RESYNC), 1)
        for key in keys:
            has_turn = (zlib.crc32(key.router_id.encode()) + self._resyncs) % turns == 0
            in_full = has_turn or key.type is not ComponentType.DISTRIBUTED
            request = FetchRequest(Priority.BACKGROUND, in_full=in_full, only_for_news=True)
            self._queue.put([key], request, delays.get(key.router_id, 0))
