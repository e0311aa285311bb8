"""The VPN's privileged half: each namespace's charon, and the loading and watching of its tunnels."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import random
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from l3agent.dataplane.daemons import programs, state_files, trial
from l3agent.dataplane.driver import DaemonTrial, Driver, Host
from l3agent.dataplane.linux import netns
from l3agent.dataplane.namespace_pass import NamespacePass, Steps, TakeoverHeld, awaiting
from l3agent.errors import DataplaneError
from l3agent.features.vpn.charon import REASONS, Charon, CharonEvents, ChildSa, IkeSa, talking_to
from l3agent.features.vpn.connections import (
    PREFIX,
    Connection,
    bypass_connections,
    connections,
    tuning,
    tunnel_id,
)
from l3agent.features.vpn.loading import TUNNEL, Loading
from l3agent.features.vpn.services import CONNECTION
from l3agent.features.vpn.state import (
    GUARD_TABLE,
    Cause,
    PrefixesUnknown,
    Tunnel,
    Tunnels,
    TunnelState,
    TunnelStates,
    TunnelUsage,
    UsageOfTunnels,
    VpnSettings,
    tunnels_of,
)
from l3agent.features.vpn.strongswan import CHARON, PLUTO, STARTER, Strongswan
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import Cidr, LeftOut, Tagged, nested
from l3agent.state.namespace import Change, Namespace, carry_out, nothing

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# A peer that has forgotten a half-open SA stays silent, and charon would ask it for minutes.
_STALLED_AFTER, _AFTER_ENDING = 5.0, 0.2
_USAGE_TIMEOUT = 1
# For so many seconds one trial of charon serves all routers.
_TRIAL_HOLDS = 10


@dataclasses.dataclass
class _Watched:
    next_pass: Timer
    pid: int | None
    algorithms: set[str]
    events: CharonEvents | None = None
    refusals: dict[Tunnel, str] = dataclasses.field(default_factory=dict)
    # A tunnel that stays down is initiated ever less often, until these change or fewer pairs lack an SA.
    wanted: frozenset[Tunnel] = frozenset()
    fewest_missing: float = math.inf
    tries: int = 0
    next_try: float = 0
    # By number, when each was first seen.
    half_open: dict[str, float] = dataclasses.field(default_factory=dict)


def _installed(sas: list[IkeSa]) -> dict[str, list[ChildSa]]:
    """The installed child SAs, by tunnel id."""
    found: dict[str, list[ChildSa]] = {}
    for child in (child for sa in sas for child in sa.children if child.is_installed):
        found.setdefault(tunnel_id(child.name), []).append(child)
    return found


def _covered(prefixes: Iterable[Cidr], selectors: Iterable[Cidr]) -> dict[Cidr, list[Cidr]]:
    """The prefixes that lie inside each selector."""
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
    """The children to ask for. One that the peer has narrowed would only come the same again."""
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


class VpnDriver(Driver):
    label, programs = "charon", (CHARON, STARTER, PLUTO)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._settings = self.runtime.settings.of(VpnSettings)
        self._watched: dict[NamespaceId, _Watched] = {}
        self._trial_lock = threading.Lock()
        # When the last trial ended, and the algorithms that it found or its error.
        self._tried_at, self._trial = -math.inf, cast(set[str] | str, "")

    def _of(self, name: NamespaceId) -> Strongswan:
        return Strongswan(name.owner_id, self.runtime)

    def _has_files(self, name: NamespaceId) -> bool:
        return (
            os.path.exists(f"{self._settings.confs_path}/{name.owner_id}")
            and self._of(name).namespace() == name
        )

    def prepare(self, work: NamespacePass, wanted: Namespace) -> Steps:
        if work.is_takeover and wanted.state(PrefixesUnknown):
            with work.netlink.entered() as inside:
                # An HA standby has no daemon, but it has the rules.
                if self._has_files(wanted.name) or self.host.nat_takeover.has_ipsec_rules(inside):
                    raise TakeoverHeld(GUARD_TABLE)
        yield from ()

    def plan(self, work: NamespacePass, wanted: Namespace) -> list[Change]:
        if tunnels := tunnels_of(wanted):
            return self._of(wanted.name).plan(
                wanted.name, functools.partial(self._require_successor, tunnels)
            )
        return self.plan_removal(wanted.name)

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        discard = Change("remove", "daemon", "charon", lambda: self._of(name).discard(name))
        return [discard] if self._has_files(name) else []

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        return [self._of(wanted.name).charon.pid()] if tunnels_of(wanted) else ()

    def settle(self, work: NamespacePass, wanted: Namespace) -> Steps:
        name, tunnels = wanted.name, tunnels_of(wanted)
        if tunnels is None or (not work.dry_run and any(tunnel.ike.key is None for tunnel in tunnels)):
            return
        with work.going_on():
            yield from super().settle(work, wanted)
        # A dry run names the SAs that would end with a charon that is to go.
        if tunnels or (work.dry_run and self._has_files(name)):
            yield from awaiting(self.runtime.pool.submit(self._load_and_report, work, wanted))
        else:
            work.reports.append(TunnelStates({}))
            if name in self._watched and not work.dry_run:
                self.loop.post(lambda: self.forget(name))

    def answer(self, question: Tagged) -> object:
        if not isinstance(question, UsageOfTunnels):
            return NotImplemented
        found = self.runtime.pool.map(self._usage, question.names)
        return {id_: used for each in found for id_, used in each.items()}

    def trials(self, name: NamespaceId) -> Iterator[DaemonTrial]:
        def run() -> str:
            self._try_charon(name)
            if not shutil.which("swanctl", path=programs.search_path()) and not self.runtime.keeper:
                raise DataplaneError("swanctl is not installed, and an HA router's tunnels need it")
            return "answered" + (
                "" if self._of(name).starter.pid() else "; without starter, a hand-back ends its tunnels"
            )

        if self._settings.is_in_use:
            yield DaemonTrial(CHARON, run)

    def _try_charon(self, name: NamespaceId) -> set[str]:
        """Start one in a trial's namespace, and return the algorithms that it has."""
        carry_out(self._of(name).plan(name))
        return self._of(name).algorithms()

    def clear_trial(self, name: NamespaceId) -> None:
        self._of(name).discard(None)

    def _require_successor(self, tunnels: Iterable[Tunnel]) -> None:
        """Raise unless a charon, started in a namespace of its own, could run these tunnels."""
        with self._trial_lock:
            if time.monotonic() > self._tried_at + _TRIAL_HOLDS:
                netns.create(name := trial.name_of(0))
                try:
                    self._trial = self._try_charon(name)
                except DataplaneError as error:
                    self._trial = str(error)
                finally:
                    self.clear_trial(name)
                    netns.remove(name)
                self._tried_at = time.monotonic()
            found = self._trial
        if isinstance(found, set) and (lacking := {a for t in tunnels for a in t.needed_algorithms} - found):
            found = f"strongSwan has no plugin for {min(lacking)}"
        if isinstance(found, str):
            raise DataplaneError(f"the daemon that runs is left alone, because a new one would fail: {found}")

    def leftovers(self) -> list[NamespaceId]:
        routers = NamespaceId.among(map(NamespaceId.qrouter, state_files.listing(self._settings.confs_path)))
        return [name for router in routers if (name := self._of(router).namespace())]

    def _load_and_report(self, work: NamespacePass, namespace: Namespace) -> None:
        """Load the tunnels, and report their states. It waits for charon, on a daemon's thread."""
        name, tunnels = namespace.name, tunnels_of(namespace) or ()
        strongswan = self._of(name)
        if not strongswan.serves(name):
            # Its start has failed, and the pass has that error. The daemon that it was to replace may work.
            work.reports += [] if strongswan.has_other_daemon(name) else [TunnelStates({})]
            if work.dry_run:
                work.run(Change("add", TUNNEL, tunnel.id, nothing) for tunnel in tunnels)
            return
        with talking_to(strongswan.socket) as charon:
            watched = self._watch(name, strongswan, listen=not work.dry_run)
            wanted = self._load(work, namespace, strongswan, charon, watched)
            sas = charon.sas()
            if work.primary is False:
                # They would be taken for working ones after the next promotion.
                for sa in sas if not work.dry_run else ():
                    charon.terminate(sa)
                sas, watched.wanted = [], frozenset()
            installed = _installed(sas)
            missing = {
                id_: _pairs_without_sa(tunnel, installed.get(id_, []))
                for connection in wanted.values()
                for id_, tunnel in connection.tunnels.items()
            }
            if work.primary is not False and not work.dry_run:
                self._initiate(name, watched, charon, wanted, sas, missing)
        failures = watched.events.failures if watched.events else {}
        states = {}
        for connection in wanted.values():
            due = set(map(tunnel_id, _children_to_initiate(connection, sas, missing, all_at_once=False)))
            for id_, tunnel in connection.tunnels.items():
                failure, has_sa = failures.get(connection.name), id_ in installed
                is_due = id_ in due or (tunnel.initiates and not has_sa)
                states[id_] = _state(tunnel, missing[id_], failure, has_sa=has_sa, is_due=is_due)
            if not any(missing[id_] for id_ in connection.tunnels):
                failures.pop(connection.name, None)
        work.reports.append(TunnelStates(states))

    def _load(
        self,
        work: NamespacePass,
        namespace: Namespace,
        strongswan: Strongswan,
        charon: Charon,
        watched: _Watched,
    ) -> dict[str, Connection]:
        """Give charon the namespace's tunnels, and return the connections that it has taken."""
        state = namespace.state(Tunnels) or Tunnels(())
        tunnels = state.each or ()
        refusals = {tunnel: watched.refusals[tunnel] for tunnel in tunnels if tunnel in watched.refusals}
        for tunnel in tunnels:
            if lacking := tunnel.needed_algorithms - watched.algorithms:
                refusals[tunnel] = f"strongSwan has no plugin for {min(lacking)}"
        if not work.dry_run:
            watched.refusals = refusals
        usable = [tunnel for tunnel in tunnels if tunnel not in refusals]
        if watched.events and not work.dry_run:
            watched.events.peers = {name: c.ike.peer_address for name, c in connections(usable).items()}
        loading = Loading(namespace.name, strongswan, charon, refusals)
        work.run(strongswan.plan_tuning(tuning(usable), charon.reload_settings))
        secret = strongswan.secret(create=not work.dry_run)
        # In userspace there are no policies to bypass, and charon would route a bypass into its device.
        bypasses = () if charon.encrypts_in_userspace() else state.bypasses
        work.run(loading.plan(usable, bypass_connections(bypasses), secret))
        work.refused += tuple(LeftOut(CONNECTION, t.id, reason) for t, reason in refusals.items())
        wanted = connections(tunnel for tunnel in usable if tunnel not in refusals)
        if namespace.vrrp:
            children = (item for connection in wanted.values() for item in connection.children.items())
            initiated = (name for name, child in children if child.tunnel.initiates and child.pair)
            work.run(strongswan.plan_hook(initiated, [*wanted, *(tunnel.id for tunnel in tunnels)]))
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

        if due:
            self.loop.post(functools.partial(watched.next_pass.by, watched.next_try))

    def _watch(self, name: NamespaceId, strongswan: Strongswan, *, listen: bool) -> _Watched:
        pid, watched = strongswan.charon.pid(), self._watched.get(name)
        if watched is None or watched.pid != pid:
            self.loop.call(lambda: self.forget(name)).result()
            timer = Timer(self.loop, lambda: self.engine.mark_dirty(name))
            watched = self._watched[name] = _Watched(timer, pid, strongswan.algorithms())
        if listen and not (watched.events and watched.events.is_open):
            watched.events = CharonEvents(self.loop, strongswan.socket, lambda: self.engine.mark_dirty(name))
        return watched

    def _usage(self, name: NamespaceId) -> dict[str, TunnelUsage]:
        """What each tunnel has carried, by its id."""
        with (
            contextlib.suppress(DataplaneError),
            talking_to(self._of(name).socket, _USAGE_TIMEOUT) as charon,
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
        if watched := self._watched.pop(name, None):
            watched.next_pass.cancel()
            if watched.events:
                watched.events.close()

    def release(self) -> list[str]:
        """The stock agent adopts a charon that has an SA and a starter. It could load into no other."""
        lines = []
        for name in self.leftovers():
            strongswan, has_sa = self._of(name), False
            # Otherwise the stock agent has it already.
            if strongswan.has_stock_config():
                continue
            with contextlib.suppress(DataplaneError), talking_to(strongswan.socket) as charon:
                has_sa = any(child.is_installed for sa in charon.sas() for child in sa.children)
                if has_sa and strongswan.starter.pid() and not self._settings.names_libreswan:
                    for connection in charon.loaded():
                        charon.unload(connection)
                    continue
            strongswan.discard(name)
            lines += [f"{name}: its tunnels are down until the stock agent negotiates them"] if has_sa else []
        return lines

    def finish_release(self, name: NamespaceId) -> None:
        """Take our keys from charon. Until now, an SA that was renewed needed them."""
        if (strongswan := self._of(name)).serves(name):
            with contextlib.suppress(DataplaneError), talking_to(strongswan.socket) as charon:
                for key in charon.key_names():
                    if key.startswith(PREFIX):
                        charon.unload_key(key)
        if strongswan.namespace() == name:
            strongswan.forget()

    def close(self) -> None:
        for name in list(self._watched):
            self.forget(name)
