"""A namespace's tunnels in each pass: loaded, initiated, watched and reported."""

import collections
import contextlib
import dataclasses
import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator, Mapping

from l3agent.config.dataplane_settings import IpsecSettings
from l3agent.dataplane.change import Change, nothing
from l3agent.dataplane.daemons.strongswan import Strongswan, StrongswanDriver
from l3agent.dataplane.events.watcher import EventWatcher
from l3agent.dataplane.ipsec.charon import Charon, ChildSa, IkeSa, talking_to
from l3agent.dataplane.ipsec.connections import (
    PREFIX,
    Connection,
    bypass_connections,
    connections,
    tuning,
    tunnel_id,
)
from l3agent.dataplane.ipsec.events import REASONS, CharonEvents
from l3agent.dataplane.ipsec.loading import Loading
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.errors import DataplaneError
from l3agent.model.left_out import LeftOut
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Cidr, nested
from l3agent.state.namespace import Namespace
from l3agent.state.tunnels import Cause, Tunnel, TunnelState, TunnelUsage

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# A peer that has forgotten a half-open SA stays silent, and charon would ask it for minutes.
_STALLED_AFTER, _AFTER_ENDING = 5.0, 0.2
_USAGE_TIMEOUT = 1


@dataclasses.dataclass
class _Watched:
    pid: int | None
    algorithms: set[str]
    events: CharonEvents | None = None
    refusals: dict[Tunnel, str] = dataclasses.field(default_factory=dict)
    # A tunnel that stays down is initiated ever less often, until these change or fewer pairs lack an SA.
    wanted: frozenset[Tunnel] = frozenset()
    fewest_missing: float = math.inf
    tries: int = 0
    next_try: float = 0
    has_timer: bool = False
    # By number, when each was first seen.
    half_open: dict[str, float] = dataclasses.field(default_factory=dict)


def _installed(sas: list[IkeSa]) -> dict[str, list[ChildSa]]:
    """By tunnel id."""
    found: dict[str, list[ChildSa]] = {}
    for child in (child for sa in sas for child in sa.children if child.is_installed):
        found.setdefault(tunnel_id(child.name), []).append(child)
    return found


def _covered(prefixes: Iterable[Cidr], selectors: Iterable[Cidr]) -> dict[Cidr, list[Cidr]]:
    """By selector, the prefixes that lie inside it."""
    found = collections.defaultdict(list)
    for prefix, selector in nested(prefixes, selectors):
        found[selector].append(prefix)
    return found


def _pairs_without_sa(tunnel: Tunnel, children: list[ChildSa]) -> set[tuple[Cidr, Cidr]]:
    pairs = {pair for child in children for pair in itertools.product(child.local, child.remote)}
    local = _covered(tunnel.local_prefixes, {own for own, _ in pairs})
    peer = _covered(tunnel.peer_prefixes, {far for _, far in pairs})
    return set(tunnel.pairs).difference(*(itertools.product(local[own], peer[far]) for own, far in pairs))


def _children_to_initiate(
    connection: Connection,
    sas: list[IkeSa],
    missing: Mapping[str, set[tuple[Cidr, Cidr]]],
    *,
    all_at_once: bool,
) -> Iterator[str]:
    """A child that the peer has narrowed is not asked for again: that would only make another like it."""
    present = {child.name for sa in sas for child in sa.children}
    absent = {
        name: c for name, c in connection.children.items() if c.tunnel.initiates and name not in present
    }
    whole = {
        child.tunnel.id: name
        for name, child in absent.items()
        if all_at_once and not child.pair and len(missing[child.tunnel.id]) == len(child.tunnel.pairs)
    }
    yield from whole.values()
    yield from (n for n, c in absent.items() if c.tunnel.id not in whole and c.pair in missing[c.tunnel.id])


def _state(
    tunnel: Tunnel, missing: set[tuple[Cidr, Cidr]], failure: Cause | None, *, has_sa: bool, is_due: bool
) -> TunnelState:
    """`is_due` is whether we have yet to ask the peer for one of its children."""
    if not missing:
        return TunnelState()
    if has_sa and failure == "no_answer":
        failure = None
    cause: Cause = failure or ("negotiating" if is_due else "prefixes" if has_sa else "waiting")
    if not has_sa:
        return TunnelState(cause, REASONS[cause])
    local, peer = min(missing)
    lack = f"{len(missing)} of {len(tunnel.pairs)} pairs of prefixes have no SA, such as {local} to {peer}"
    return TunnelState(cause, f"{lack}: {REASONS[cause]}" if failure else lack)


class Tunnels:
    """One thread at a time may work on a namespace. It waits for charon, so it is none that others need."""

    def __init__(self, watcher: EventWatcher, driver: StrongswanDriver, settings: IpsecSettings) -> None:
        self._watcher, self._driver, self._settings = watcher, driver, settings
        self._watched: dict[NamespaceId, _Watched] = {}

    def has_files(self, name: NamespaceId) -> bool:
        return self._driver.of(name).namespace() == name

    def settle(self, attempt: NamespacePass, namespace: Namespace) -> None:
        name, tunnels = namespace.name, namespace.tunnels or ()
        strongswan = self._driver.of(name)
        if not strongswan.serves(name):
            # Its start has failed, and the pass has that error. The daemon that it was to replace may work.
            attempt.tunnels = None if strongswan.has_other_daemon(name) else {}
            if attempt.dry_run:
                attempt.run(Change("add", "tunnel", tunnel.id, nothing) for tunnel in tunnels)
            return
        with talking_to(strongswan.socket) as charon:
            watched = self._watch(name, strongswan, listen=not attempt.dry_run)
            wanted = self._load(attempt, namespace, strongswan, charon, watched)
            sas = charon.sas()
            if attempt.primary is False:
                # They would be taken for working ones after the next promotion.
                for sa in sas if not attempt.dry_run else ():
                    charon.terminate(sa)
                sas, watched.wanted = [], frozenset()
            installed = _installed(sas)
            missing = {
                id_: _pairs_without_sa(tunnel, installed.get(id_, []))
                for connection in wanted.values()
                for id_, tunnel in connection.tunnels.items()
            }
            if attempt.primary is not False and not attempt.dry_run:
                self._initiate(name, watched, charon, wanted, sas, missing)
        failures = watched.events.failures if watched.events else {}
        attempt.tunnels = {}
        for connection in wanted.values():
            due = set(map(tunnel_id, _children_to_initiate(connection, sas, missing, all_at_once=False)))
            for id_, tunnel in connection.tunnels.items():
                failure, has_sa = failures.get(connection.name), id_ in installed
                is_due = id_ in due or (tunnel.initiates and not has_sa)
                attempt.tunnels[id_] = _state(tunnel, missing[id_], failure, has_sa=has_sa, is_due=is_due)
            if not any(missing[id_] for id_ in connection.tunnels):
                failures.pop(connection.name, None)

    def _load(
        self,
        attempt: NamespacePass,
        namespace: Namespace,
        strongswan: Strongswan,
        charon: Charon,
        watched: _Watched,
    ) -> dict[str, Connection]:
        """Give charon the namespace's tunnels, and return the connections that it has taken."""
        tunnels = namespace.tunnels or ()
        refusals = {tunnel: watched.refusals[tunnel] for tunnel in tunnels if tunnel in watched.refusals}
        for tunnel in tunnels:
            if lacking := tunnel.needed_algorithms - watched.algorithms:
                refusals[tunnel] = f"strongSwan has no plugin for {min(lacking)}"
        if not attempt.dry_run:
            watched.refusals = refusals
        usable = [tunnel for tunnel in tunnels if tunnel not in refusals]
        if watched.events and not attempt.dry_run:
            watched.events.peers = {name: c.ike.peer_address for name, c in connections(usable).items()}
        loading = Loading(namespace.name, strongswan, charon, refusals)
        attempt.run(strongswan.plan_tuning(tuning(usable), charon.reload_settings))
        secret = strongswan.secret(create=not attempt.dry_run)
        # In userspace there are no policies to bypass, and charon would route a bypass into its device.
        bypasses = () if charon.encrypts_in_userspace() else namespace.tunnel_bypasses
        attempt.run(loading.plan(usable, bypass_connections(bypasses), secret))
        attempt.refused += tuple(LeftOut("VPN connection", t.id, reason) for t, reason in refusals.items())
        wanted = connections(tunnel for tunnel in usable if tunnel not in refusals)
        if namespace.vrrp:
            children = (item for connection in wanted.values() for item in connection.children.items())
            initiated = (name for name, child in children if child.tunnel.initiates and child.pair)
            attempt.run(strongswan.plan_hook(initiated, [*wanted, *(tunnel.id for tunnel in tunnels)]))
        return wanted

    def _initiate(
        self,
        name: NamespaceId,
        watched: _Watched,
        charon: Charon,
        wanted: Mapping[str, Connection],
        sas: list[IkeSa],
        missing: Mapping[str, set[tuple[Cidr, Cidr]]],
    ) -> None:
        now, count = time.monotonic(), sum(map(len, missing.values()))
        tunnels = frozenset(tunnel for each in wanted.values() for tunnel in each.tunnels.values())
        if (
            tunnels != watched.wanted
            or count < watched.fewest_missing
            or now > watched.next_try + _LONGEST_PAUSE
        ):
            watched.wanted, watched.fewest_missing, watched.tries, watched.next_try = tunnels, count, 0, now
        # Some peers refuse a child with several prefixes, and others one without all.
        all_at_once = watched.tries % 2 == 0
        due = {
            connection.name: children
            for connection in wanted.values()
            if (children := list(_children_to_initiate(connection, sas, missing, all_at_once=all_at_once)))
        }
        half_open = [sa for sa in sas if sa.is_half_open and sa.name in due]
        watched.half_open = {sa.number: watched.half_open.get(sa.number, now) for sa in half_open}
        stalled = [sa for sa in half_open if now > watched.half_open[sa.number] + _STALLED_AFTER]
        if stalled and now >= watched.next_try:
            for sa in stalled:
                charon.terminate(sa)
            watched.next_try = now + _AFTER_ENDING
        elif due and now >= watched.next_try:
            for connection in due.keys() - {sa.name for sa in sas if sa.is_busy}:
                for child in due[connection]:
                    charon.initiate(connection, child)
            pause = min(_FIRST_PAUSE * 2 ** min(watched.tries, 8), _LONGEST_PAUSE)
            # Two ends that keep beginning together would keep replacing each other's SA.
            watched.tries, watched.next_try = watched.tries + 1, now + pause * random.uniform(0.5, 1)

        def look_again() -> None:
            watched.has_timer = False
            if self._watched.get(name) is watched:
                self._watcher.mark_dirty(name)

        with self._watcher.lock:
            if due and not watched.has_timer:
                watched.has_timer = True
                self._watcher.later(watched.next_try - now, look_again)

    def _watch(self, name: NamespaceId, strongswan: Strongswan, *, listen: bool) -> _Watched:
        pid, watched = strongswan.charon.pid(), self._watched.get(name)
        if watched is None or watched.pid != pid:
            self.forget(name)
            watched = self._watched[name] = _Watched(pid, strongswan.algorithms())
        if listen and not (watched.events and watched.events.is_open):
            watched.events = CharonEvents(
                self._watcher, strongswan.socket, lambda: self._watcher.mark_dirty(name)
            )
        return watched

    def usage(self, name: NamespaceId) -> dict[str, TunnelUsage]:
        """By tunnel id. Any thread may ask."""
        with (
            contextlib.suppress(DataplaneError),
            talking_to(self._driver.of(name).socket, _USAGE_TIMEOUT) as charon,
        ):
            return {
                id_: TunnelUsage(
                    max(child.age for child in children),
                    sum(child.bytes_in for child in children),
                    sum(child.bytes_out for child in children),
                )
                for id_, children in _installed(charon.sas()).items()
            }
        return {}

    def forget(self, name: NamespaceId) -> None:
        if (watched := self._watched.pop(name, None)) and watched.events:
            watched.events.close()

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
                    if key.startswith(PREFIX):
                        charon.unload_key(key)

    def close(self) -> None:
        for name in list(self._watched):
            self.forget(name)
