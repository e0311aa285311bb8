"""Keeps a route on the host for each prefix that works. A route comes last in a pass, and goes first."""

import functools
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from l3agent import files
from l3agent.config.settings import host_settings
from l3agent.dataplane.daemons import state_files
from l3agent.dataplane.driver import Driver, Host
from l3agent.dataplane.linux import links, neighbours, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.routes import KernelRoute
from l3agent.dataplane.namespace_pass import NamespacePass, Steps
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.features.announcements import doctor, host_routes, underlay
from l3agent.features.announcements.host_routes import HANDLE, RouteWriter, owned_by
from l3agent.features.announcements.host_watch import HostWatch
from l3agent.features.announcements.state import (
    AnnouncedRoutes,
    Announcements,
    AnnouncementSettings,
    Cause,
    Holder,
)
from l3agent.features.announcements.underlay import Wiring
from l3agent.features.ha import fencing
from l3agent.features.ha.keepalived import HaPaths
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import Cidr, LeftOut, nested
from l3agent.state.damage import Damage
from l3agent.state.diagnostics import Finding
from l3agent.state.namespace import Change, Namespace, carry_out

# A pass waits so long, in turn, for a gateway's answer. A later one is found by the next pass.
_WAITS = (0.002, 0.01, 0.04, 0.1)
_SHORTEST_RETRY, _LONGEST_RETRY = 0.25, 10.0
# A gateway that has been silent for less is taken to wait for the L2 agent's flows.
_PATIENCE = 5.0


def _present(work: NamespacePass) -> list[KernelRoute]:
    if (HANDLE, 0) not in work.shared:
        work.shared[HANDLE, 0] = Netlink(netns.HOST)
    return owned_by(work.namespace, work.shared[HANDLE, 0])


def _has_answered(state: Announcements, holder: Holder) -> bool:
    """Whether the gateway has lately answered the holder's ARP or NDP. If not, it is asked again.

    A ping will not do, as its answer needs the route that it is to guard.
    """
    with failure_means_no(), Netlink.open(state.namespace) as netlink:
        index = links.read_some(netlink, [state.port])[state.port].ifindex
        if neighbours.is_reachable(netlink, index, holder.gateway):
            return True
        neighbours.resolve_anew(netlink, index, holder.gateway)
    return False


class AnnouncementDriver(Driver):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._devices = dict(host_settings(self.runtime.settings.conf).announced_networks)
        self._underlay = self.runtime.settings.of(AnnouncementSettings).underlay
        self._watch = HostWatch(host, sorted(set(self._devices.values())), self._underlay, self._drifted)
        self._writer = RouteWriter()
        # The namespaces that announce, by their routes' metric.
        self._names: dict[int, NamespaceId] = {}
        # Those that wait for a gateway: since when, and their next pass.
        self._waiting: dict[NamespaceId, tuple[float, Timer]] = {}
        self._may_have_orphans = True
        self.runtime.before_stepping_down.append(self._withdraw)

    def prepare(self, work: NamespacePass, wanted: Namespace) -> Steps:
        """Have the filter in place before any port is, and withdraw what is about to lose its NAT."""
        state = wanted.state(Announcements)
        if state:
            self._wiring(work, state)
        if netns.is_named(HANDLE) and not wanted.fip_link_unknown and not wanted.name.is_fip:
            staying = (
                {item.prefix for holder in state.holders for item in holder.announcements} if state else ()
            )
            work.run(self._writer.removals(r for r in _present(work) if r.destination not in staying))
        yield from ()

    def _wiring(self, work: NamespacePass, state: Announcements) -> Wiring:
        if state.network_id not in self._devices:
            raise DataplaneError(f"network {state.network_id} is not in [l3agent] announced_networks")
        if not work.dry_run and (metric := host_routes.metric_of(work.namespace)):
            self.loop.post(functools.partial(self._note_metric, NamespaceId(work.namespace), metric))
        return self._watch.ensure(work, (holder.gateway for holder in state.holders))

    def _note_metric(self, name: NamespaceId, metric: int) -> None:
        if self._names.get(metric) != name:
            # It may replace a namespace that another program has deleted.
            self._names[metric], self._may_have_orphans = name, True

    def _drifted(self, metric: int | None, program: str | None) -> None:
        if metric is None or metric in self._names:
            for name in self._names.values() if metric is None else [self._names[metric]]:
                self.engine.mark_dirty(name, program)
        self._may_have_orphans |= metric not in self._names

    def _fit(
        self, work: NamespacePass, wanted: Namespace, holder: Holder, on_link: tuple[Cidr, ...]
    ) -> Holder:
        """The holder with what may be announced. What is on the rack's own subnet needs no route."""
        local = dict(nested((item.prefix for item in holder.announcements), on_link))
        items = [item for item in holder.announcements if item.prefix not in local]
        prefixes = [item.prefix for item in items]
        closed = dict(nested(prefixes, self._underlay)) | {b: a for a, b in nested(self._underlay, prefixes)}
        for item in (item for item in items if item.prefix in closed):
            reason = f"{item.prefix} is not announced: it overlaps {closed[item.prefix]} of underlay_prefixes"
            work.refused += (LeftOut(item.kind, item.id, reason),)
        damage = Damage(wanted, work.failures)
        fit = (
            item for item in items if item.prefix not in closed and not damage.harms(item.prefix, item.fixed)
        )
        return replace(holder, announcements=tuple(fit))

    def settle(self, work: NamespacePass, wanted: Namespace) -> Steps:
        if (state := wanted.state(Announcements)) is None:
            work.run(self._plan_hook(wanted.name, None) if wanted.vrrp else [])
            return
        device, wiring = self._devices[state.network_id], self._wiring(work, state)
        holders = [
            self._fit(work, wanted, holder, wiring.segments.get(device, ()))
            for holder in state.holders
            if holder.address.version == 4 or state.port not in work.without_ipv6
        ]
        if wanted.vrrp:
            work.run(self._plan_hook(wanted.name, host_routes.hook(wanted.vrrp, state.port, device, holders)))
        wanted_prefixes = [item.prefix for holder in holders for item in holder.announcements]
        has_route: set[str] = set()
        if wanted.vrrp and not work.primary:
            work.run(self._writer.removals(_present(work)))
            cause: tuple[Cause, str | None] | None = ("standby", None)
        else:
            cause = yield from self._announce(work, wanted, state, holders, wiring, has_route)
        missing = tuple(prefix for prefix in wanted_prefixes if prefix not in has_route)
        work.unreachable += missing
        found = tuple(prefix for prefix in wanted_prefixes if prefix in has_route)
        why = (cause or ("failed", "the agent's log says why")) if missing else (None, None)
        work.reports.append(AnnouncedRoutes(state.network_id, device, found, missing, *why))
        if not work.dry_run:
            is_waiting = why[0] in ("unwired", "gateway_silent")
            self.loop.post(functools.partial(self._retry if is_waiting else self._stop_waiting, wanted.name))

    def _announce(
        self,
        work: NamespacePass,
        wanted: Namespace,
        state: Announcements,
        holders: list[Holder],
        wiring: Wiring,
        has_route: set[str],
    ) -> Generator[Future[Any] | None, None, tuple[Cause, str | None] | None]:
        """Write the routes, and add their prefixes to `has_route`. Returns why some have none."""
        device, name, cause = self._devices[state.network_id], wanted.name, None
        link, present = wiring.devices.get(device), {route.destination: route for route in _present(work)}
        fit = {item.prefix for holder in holders for item in holder.announcements}
        unfit = {item.prefix for holder in state.holders for item in holder.announcements} - fit
        work.run(self._writer.removals(present[prefix] for prefix in unfit & present.keys()))
        for holder in (holder for holder in holders if holder.announcements):
            way = frozenset([(link.ifindex if link else 0, holder.address)])
            prefixes = [item.prefix for item in holder.announcements]
            right = {prefix for prefix in prefixes if prefix in present and present[prefix].hops == way}
            has_route |= right
            if len(right) == len(prefixes):
                continue
            if link is None or not link.up:
                return "no_device", f"the host's device {device} is {'down' if link else 'missing'}"
            if not (right or work.dry_run or (yield from self._answers(work, state, holder))):
                cause = self._silence(name, state, holder)
                continue
            for prefix in (prefix for prefix in prefixes if prefix not in right):
                failures = len(work.failures)
                work.run([self._writer.addition(name, prefix, holder.address, device, link.ifindex)])
                has_route.update([prefix] if len(work.failures) == failures else [])
        if (
            wanted.vrrp
            and not work.dry_run
            and not fencing.holds(work.netlink, wanted.vrrp.primary_address.ip)
        ):
            # It has lost its role meanwhile, and keepalived's script may have come and gone.
            self._withdraw(name)
            has_route.clear()
            work.primary = False
            return "standby", None
        return cause

    def _answers(
        self, work: NamespacePass, state: Announcements, holder: Holder
    ) -> Generator[Future[Any] | None, None, bool]:
        if not self.host.interfaces.is_wired(state.port):
            # The wiring of a port of its own brings the next pass at once.
            work.expected.wired[state.port] = False
            return False
        for seconds in _WAITS:
            if _has_answered(state, holder):
                return True
            waited: Future[None] = Future()
            timer = Timer(self.loop, functools.partial(waited.set_result, None))
            self.loop.post(functools.partial(timer.start, seconds))
            yield waited
        return _has_answered(state, holder)

    def _silence(self, name: NamespaceId, state: Announcements, holder: Holder) -> tuple[Cause, str]:
        since = self._waiting.get(name, (self.loop.now(),))[0]
        if self.loop.now() - since < _PATIENCE or not self.host.interfaces.is_wired(state.port):
            return (
                "unwired",
                f"{state.port} waits to be wired, and for the gateway {holder.gateway} to answer",
            )
        return "gateway_silent", f"the gateway {holder.gateway} does not answer on {state.port}"

    def _retry(self, name: NamespaceId) -> None:
        since, timer = self._waiting.setdefault(
            name, (self.loop.now(), Timer(self.loop, lambda: self.engine.mark_dirty(name)))
        )
        timer.start(min(max((self.loop.now() - since) / 8, _SHORTEST_RETRY), _LONGEST_RETRY))

    def _stop_waiting(self, name: NamespaceId) -> None:
        if name in self._waiting:
            self._waiting.pop(name)[1].cancel()

    def _plan_hook(self, name: NamespaceId, text: str | None) -> list[Change]:
        path = f"{HaPaths(self.runtime.settings, name.owner_id).ha}/{host_routes.HOOK}"
        if files.read(path) == text:
            return []
        if text is None:
            return [Change("remove", "file", path, lambda: files.remove(path))]
        return [Change("add", "file", path, lambda: state_files.write(path, text))]

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        if not netns.is_named(HANDLE):
            return []
        with Netlink(netns.HOST) as netlink:
            return self._writer.removals(owned_by(name, netlink))

    def _withdraw(self, name: str) -> None:
        carry_out(self.plan_removal(NamespaceId(name)))

    def forget(self, name: NamespaceId) -> None:
        self._stop_waiting(name)
        for metric in [metric for metric, owner in self._names.items() if owner == name]:
            del self._names[metric]
        self._may_have_orphans = True

    def maintain(self) -> None:
        self._watch.poll()
        if not netns.exists(HANDLE):
            self.loop.post(self._watch.outdate)
        elif not self._devices:
            carry_out(self._writer.removals(host_routes.read_all()))
            carry_out(underlay.plan(self.host.netfilter.sessions, ""))
            netns.remove(HANDLE)
        elif self._may_have_orphans:
            self._may_have_orphans = False
            carry_out(self._writer.removals(host_routes.orphans()))

    def examine(self) -> Iterator[Finding]:
        if self._devices:
            yield from doctor.examine(sorted(set(self._devices.values())), self._underlay)

    def consequences(self) -> list[str]:
        if not netns.is_named(HANDLE):
            return []
        return [
            "the stock agent announces nothing: this host's routes are withdrawn, and their addresses stop "
            "working unless another speaker has them. "
            f"The filter `inet {underlay.TABLE}` and the namespace name {HANDLE} stay"
        ]

    def finish_release(self, name: NamespaceId) -> None:
        if netns.is_named(HANDLE):
            carry_out(self._plan_hook(name, None))
            self._withdraw(name)

    def close(self) -> None:
        for name in list(self._waiting):
            self._stop_waiting(name)
        self._watch.close()
        self._writer.close()
