"""Fences a member whose keepalived has died or hangs, without waiting for a pass.

A live keepalived goes to sleep after each advert that it sends or hears, and the kernel counts that.
"""

import concurrent.futures
import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from l3agent.config.dataplane_settings import VrrpSettings
from l3agent.dataplane.daemons import process
from l3agent.dataplane.daemons.ha_driver import HaDriver
from l3agent.dataplane.daemons.keepalived import Speaker
from l3agent.dataplane.events.ha_roles import HaRoles
from l3agent.dataplane.events.watcher import EventWatcher
from l3agent.dataplane.linux import addresses, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.vrrp import fence
from l3agent.errors import failure_means_no, one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import IP

LOG = logging.getLogger(__name__)

_SHORTEST_SWEEP, _FENCES_AT_ONCE = 1.0, 8
# How many sweeps without a pulse are a hang. A peer takes over after 3.4 intervals. A standby that computes
# or waits for the kernel harms nobody, and may be loading a huge config.
_IDLE_SWEEPS, _BUSY_PRIMARY_SWEEPS, _BUSY_STANDBY_SWEEPS = 2, 3, 30


@dataclasses.dataclass
class _Watched:
    name: NamespaceId
    speaker: Speaker
    primary_address: IP
    sleeps: int | None = None
    silent_sweeps: int = 0
    # Those in which it had the addresses. A standby whose peer is gone sleeps until it takes over.
    silent_as_primary: int = 0

    def holds_addresses(self) -> bool:
        with failure_means_no(), netns.entered(self.name):
            return addresses.holds(self.primary_address)
        return False


class Watchdog:
    def __init__(
        self, watcher: EventWatcher, roles: HaRoles, driver: HaDriver, settings: VrrpSettings
    ) -> None:
        self._watcher, self._driver, self._settings = watcher, driver, settings
        self._watched: dict[NamespaceId, _Watched] = {}
        self._sweeping = False
        self._fences = concurrent.futures.ThreadPoolExecutor(_FENCES_AT_ONCE, "Fence")
        roles.on_rival = self._rival_heard

    def watch(self, name: NamespaceId, primary_address: IP) -> None:
        speaker = self._driver.member(name).keepalived.speaker(name)
        with self._watcher.lock:
            known = self._watched.get(name)
            if speaker is None or (
                known and (known.speaker, known.primary_address) == (speaker, primary_address)
            ):
                return
            watched = self._watched[name] = _Watched(name, speaker, primary_address)
            self._watcher.on_exit(speaker.pid, lambda: self._condemn(watched, "has died"))
            if not self._sweeping:
                self._sweeping = True
                self._watcher.post(self._sweep)

    def adopt(self) -> None:
        """At the start, the server may not say for long which routers these are."""

        def examine(name: NamespaceId) -> None:
            keepalived = self._driver.member(name).keepalived
            if address := keepalived.primary_address():
                with self._failing_alone(name), Netlink.open(name) as netlink:
                    for change in fence.plan(netlink, name, keepalived, self._settings, address):
                        LOG.warning("%s: %s", name, change.difference)
                        change.run()
                    self.watch(name, address)

        for name in filter(netns.exists, self._driver.leftovers()):
            self._fences.submit(examine, name)

    def forget(self, name: NamespaceId) -> None:
        with self._watcher.lock:
            self._watched.pop(name, None)

    def _sweep(self) -> None:
        self._sweeping = bool(self._watched)
        if self._sweeping:
            self._watcher.later(max(self._settings.interval, _SHORTEST_SWEEP), self._sweep)
        for watched in list(self._watched.values()):
            if pulse := process.pulse(watched.speaker.pid):
                watched.silent_sweeps = watched.silent_sweeps + 1 if pulse.sleeps == watched.sleeps else 0
                watched.sleeps = pulse.sleeps
                is_primary = watched.silent_sweeps > 0 and watched.holds_addresses()
                watched.silent_as_primary = watched.silent_as_primary + 1 if is_primary else 0
                if watched.silent_sweeps >= _IDLE_SWEEPS and _hangs(watched, pulse):
                    self._condemn(watched, "hangs")

    def _rival_heard(self, name: NamespaceId) -> None:
        """With short intervals, a peer takes over long before the second sweep."""

        def check() -> None:
            assert watched
            # The queue first: an advert that arrives after that wakes a live keepalived.
            unread = process.has_unread_adverts(watched.speaker.pid)
            if before and unread and not before.is_busy and process.pulse(watched.speaker.pid) == before:
                self._condemn(watched, "hangs")

        if watched := self._watched.get(name):
            before = process.pulse(watched.speaker.pid)
            self._watcher.later(self._settings.interval / 4, check)

    def _condemn(self, watched: _Watched, why: str) -> None:
        if self._watched.get(watched.name) is watched:
            del self._watched[watched.name]
            self._fences.submit(self._fence, watched, why)

    def _fence(self, watched: _Watched, why: str) -> None:
        """The end of keepalived's parent brings the pass that starts another."""
        name = watched.name
        with self._failing_alone(name):
            try:
                if watched.holds_addresses():
                    LOG.warning("%s gives up its addresses: keepalived %s", name, why)
                    with Netlink.open(name) as netlink:
                        fence.step_down(netlink, self._settings, watched.primary_address)
                elif not process.has_ended(watched.speaker.pid):
                    LOG.warning("%s: keepalived %s, and is replaced", name, why)
            finally:
                self._driver.member(name).keepalived.kill_family(watched.speaker)

    @contextlib.contextmanager
    def _failing_alone(self, name: NamespaceId) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if netns.exists(name):
                LOG.error("%s could not be fenced: %s", name, one_line(error))
                self._watcher.mark_dirty(name)

    def close(self) -> None:
        self._fences.shutdown()


def _hangs(watched: _Watched, pulse: process.Pulse) -> bool:
    """A standby that hears nothing may sleep for good: in its fault state it has no timer."""
    if watched.silent_as_primary:
        return watched.silent_as_primary >= (_BUSY_PRIMARY_SWEEPS if pulse.is_busy else _IDLE_SWEEPS)
    if pulse.is_busy:
        return watched.silent_sweeps >= _BUSY_STANDBY_SWEEPS
    return process.is_stopped(watched.speaker.pid) or process.has_unread_adverts(watched.speaker.pid)
