"""A namespace's tunnels in each pass: loaded, initiated, watched and reported."""

import contextlib
import dataclasses
import random
import socket
import time
from collections.abc import Mapping

from vici.protocol import Packet, Transport

from l3agent import unix_sockets
from l3agent.config.dataplane_settings import IpsecSettings
from l3agent.dataplane.change import Change, nothing
from l3agent.dataplane.daemons.strongswan import Strongswan, StrongswanDriver
from l3agent.dataplane.events.watcher import EventWatcher
from l3agent.dataplane.ipsec.charon import PATIENCE, Charon, IkeSa, talking_to
from l3agent.dataplane.ipsec.connections import IKE_PREFIX, Connection, connections, tunnel_id
from l3agent.dataplane.ipsec.loading import Loading
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.errors import DataplaneError
from l3agent.model.left_out import LeftOut
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.tunnels import Tunnel, TunnelStatus

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# A peer that has forgotten a half-open SA stays silent, and charon would ask it for three minutes.
_STALLED_AFTER, _AFTER_ENDING = 5.0, 0.2


@dataclasses.dataclass
class _Watched:
    pid: int | None
    algorithms: set[str]
    # Any event on it makes the namespace dirty.
    events: socket.socket | None = None
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    # A tunnel that stays down is initiated ever less often.
    wanted: frozenset[str] = frozenset()
    pause: float = _FIRST_PAUSE
    next_try: float = 0
    has_timer: bool = False
    # By number, when each was first seen.
    half_open: dict[str, float] = dataclasses.field(default_factory=dict)


def _missing_children(wanted: Mapping[str, Connection], sas: list[IkeSa]) -> list[tuple[str, str]]:
    """The stock agent's one child stands for the first of ours."""
    present = {child.name for sa in sas for child in sa.children}
    return [
        (name, child)
        for name, connection in wanted.items()
        for child, tunnel in connection.children.items()
        if tunnel.initiates and child not in present and not (child.endswith("_0") and tunnel.id in present)
    ]


class Tunnels:
    """One thread at a time may work on a namespace. It waits for charon, so it is none that others need."""

    def __init__(self, watcher: EventWatcher, driver: StrongswanDriver, settings: IpsecSettings) -> None:
        self._watcher, self._driver, self._settings = watcher, driver, settings
        self._watched: dict[NamespaceId, _Watched] = {}

    def settle(
        self, attempt: NamespacePass, name: NamespaceId, tunnels: tuple[Tunnel, ...], *, is_ha: bool
    ) -> None:
        strongswan, wanted = self._driver.of(name), connections(tunnels)
        attempt.tunnels = {}
        if not strongswan.serves(name):
            # Otherwise its start has failed, and the pass has that error.
            if attempt.dry_run:
                attempt.run(Change("add", "tunnel", tunnel.id, nothing) for tunnel in tunnels)
            return
        with talking_to(strongswan.socket) as charon:
            watched = self._watch(name, strongswan, charon, listen=not attempt.dry_run)
            attempt.run(Loading(name, strongswan, charon, watched.refusals).plan(wanted))
            wanted = {n: c for n, c in wanted.items() if not c.children.keys() <= watched.refusals.keys()}
            if is_ha:
                initiated = (child for _, child in _missing_children(wanted, []))
                attempt.run(strongswan.plan_hook(initiated, [*wanted, *(tunnel.id for tunnel in tunnels)]))
            sas = charon.sas()
            if attempt.primary is False:
                # They would be taken for working ones after the next promotion.
                for sa in sas if not attempt.dry_run else ():
                    charon.terminate(sa)
                sas, watched.wanted = [], frozenset()
            elif not attempt.dry_run:
                self._initiate(name, watched, charon, wanted, sas)
        self._note_statuses(attempt, watched, tunnels, wanted, sas)

    def _note_statuses(
        self,
        attempt: NamespacePass,
        watched: _Watched,
        tunnels: tuple[Tunnel, ...],
        loaded: Mapping[str, Connection],
        sas: list[IkeSa],
    ) -> None:
        up = {tunnel_id(child.name) for sa in sas for child in sa.children if child.is_installed}
        known = {tunnel.id for connection in loaded.values() for tunnel in connection.children.values()}
        statuses: dict[str, TunnelStatus] = {id_: "ACTIVE" if id_ in up else "DOWN" for id_ in known}
        reasons = {tunnel_id(child): reason for child, reason in watched.refusals.items()}
        for tunnel in tunnels:
            if tunnel.id not in known:
                attempt.refused += (LeftOut("VPN connection", tunnel.id, reasons[tunnel.id]),)
            elif lacking := [name for name in tunnel.algorithms if name not in watched.algorithms]:
                attempt.refused += (
                    LeftOut("VPN option", tunnel.id, f"strongSwan has no plugin for {lacking[0]}"),
                )
        attempt.tunnels = statuses

    def _initiate(
        self,
        name: NamespaceId,
        watched: _Watched,
        charon: Charon,
        wanted: Mapping[str, Connection],
        sas: list[IkeSa],
    ) -> None:
        now, missing = time.monotonic(), _missing_children(wanted, sas)
        children = frozenset(child for connection in wanted.values() for child in connection.children)
        if children != watched.wanted or now > watched.next_try + _LONGEST_PAUSE:
            watched.wanted, watched.pause, watched.next_try = children, _FIRST_PAUSE, now
        half_open = [sa for sa in sas if sa.is_half_open and sa.name in dict(missing)]
        watched.half_open = {sa.number: watched.half_open.get(sa.number, now) for sa in half_open}
        stalled = [sa for sa in half_open if now > watched.half_open[sa.number] + _STALLED_AFTER]
        if stalled and now >= watched.next_try:
            for sa in stalled:
                charon.terminate(sa)
            watched.next_try = now + _AFTER_ENDING
        elif missing and now >= watched.next_try:
            busy = {sa.name for sa in sas if sa.is_busy}
            for connection, child in missing:
                if connection not in busy:
                    charon.initiate(connection, child)
            # Two ends that keep beginning together would keep replacing each other's SA.
            watched.next_try = now + watched.pause * random.uniform(0.5, 1)
            watched.pause = min(2 * watched.pause, _LONGEST_PAUSE)

        def look_again() -> None:
            watched.has_timer = False
            if self._watched.get(name) is watched:
                self._watcher.mark_dirty(name)

        with self._watcher.lock:
            if missing and not watched.has_timer:
                watched.has_timer = True
                self._watcher.later(watched.next_try - now, look_again)

    def _watch(self, name: NamespaceId, strongswan: Strongswan, charon: Charon, *, listen: bool) -> _Watched:
        pid, watched = strongswan.charon.pid(), self._watched.get(name)
        if watched is None or watched.pid != pid:
            self.forget(name)
            watched = self._watched[name] = _Watched(pid, charon.algorithms())
        if listen and watched.events is None:
            self._listen(name, watched, strongswan.socket)
        return watched

    def _listen(self, name: NamespaceId, watched: _Watched, path: str) -> None:
        def read() -> None:
            heard = b""
            with contextlib.suppress(ConnectionError):
                heard = events.recv(1 << 16)
            if not heard:
                self._stop_listening(watched)
            self._watcher.mark_dirty(name)

        with contextlib.ExitStack() as on_failure:
            events = on_failure.enter_context(high_socket(socket.AF_UNIX, socket.SOCK_STREAM))
            events.settimeout(PATIENCE)
            with unix_sockets.address(path) as address:
                events.connect(address)
            transport = Transport(events)
            transport.send(Packet.register_event("child-updown"))
            transport.receive()
            on_failure.pop_all()
        with self._watcher.lock:
            watched.events = events
            self._watcher.add_reader(events.fileno(), read)

    def _stop_listening(self, watched: _Watched) -> None:
        with self._watcher.lock:
            if events := watched.events:
                watched.events = None
                self._watcher.remove_reader(events.fileno())
                events.close()

    def forget(self, name: NamespaceId) -> None:
        if watched := self._watched.pop(name, None):
            self._stop_listening(watched)

    def release(self) -> list[str]:
        """The stock agent adopts a charon that has an SA and a starter. It could load into no other."""
        lines = []
        for name in self._driver.leftovers():
            strongswan, has_sa = self._driver.of(name), False
            # Otherwise the stock agent has it already.
            if strongswan.has_stock_config():
                continue
            with contextlib.suppress(DataplaneError), talking_to(strongswan.socket) as charon:
                has_sa = any(child.is_installed for sa in charon.sas() for child in sa.children)
                if has_sa and strongswan.starter.pid() and not self._settings.replaces_libreswan:
                    for connection in charon.loaded():
                        charon.unload(connection)
                    continue
            strongswan.discard(name)
            lines += [f"{name}: its tunnels are down until the stock agent negotiates them"] if has_sa else []
        return lines

    def finish_release(self, name: NamespaceId) -> None:
        """Until now, an SA that was renewed needed our copy of its key."""
        if (strongswan := self._driver.of(name)).serves(name):
            with contextlib.suppress(DataplaneError), talking_to(strongswan.socket) as charon:
                for key in charon.key_names():
                    if key.startswith(IKE_PREFIX):
                        charon.unload_key(key)

    def close(self) -> None:
        for name in list(self._watched):
            self.forget(name)
