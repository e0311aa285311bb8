"""The privileged half of HA routers: their daemons, roles, fencing and handovers."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from msgspec.structs import replace

from l3agent import files
from l3agent.dataplane.daemons import programs, state_files, trial
from l3agent.dataplane.driver import DaemonTrial, Driver, Host
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import Netlink, NoNamespace
from l3agent.dataplane.namespace_pass import NamespacePass, Steps, awaiting
from l3agent.errors import DataplaneError, one_line
from l3agent.features.ha import fencing, keepalived_config
from l3agent.features.ha.adverts import HaPort
from l3agent.features.ha.feature import (
    ConntrackdSettings,
    Drained,
    HandOver,
    Handover,
    Rehearse,
    Undrain,
    VrrpSettings,
    WithLivePeer,
)
from l3agent.features.ha.fencing import Watchdog
from l3agent.features.ha.fitness import Successor
from l3agent.features.ha.handover import MemberHandover, choose
from l3agent.features.ha.keepalived import (
    CONNTRACKD,
    KEEPALIVED,
    STATE_MONITOR,
    Keepalived,
    RunHealthCheck,
    VrrpChild,
)
from l3agent.features.ha.live_peers import with_live_peer
from l3agent.features.ha.member import Conntrackd, HaMember
from l3agent.features.ha.roles import HaRoles
from l3agent.model import agent_modes
from l3agent.model.components import NamespaceId
from l3agent.model.values import Cidr, Tagged
from l3agent.state.handover import Peer, Rejection
from l3agent.state.namespace import Change, Namespace, carry_out
from l3agent.state.network import Address, Vrrp

_TRIAL_VRRP = Vrrp(
    trial.NEAR,
    trial.ADDRESS.cidr.ip,
    vr_id=1,
    priority=50,
    primary_address=Cidr("198.51.100.1/24"),
    may_start=True,
    addresses=(Address(trial.FAR, Cidr("203.0.113.1/24")),),
    gateways=(trial.ADDRESS,),
)
# With the configured timers, the trial's promotion would take several seconds.
_QUICK_ADVERTS = 0.05


class HaDriver(Driver):
    label, programs = "keepalived", (KEEPALIVED, CONNTRACKD, STATE_MONITOR)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._settings = self.runtime.settings.of(VrrpSettings)
        self._watchdog = Watchdog(self.runtime)
        self._roles = HaRoles(self.runtime, host.garp, self._watchdog.rival_heard, self._priority_changed)
        self._has_adopted = False
        # As last planned, so that the end of a drain need not wait for the next pass.
        self._planned: dict[NamespaceId, Vrrp] = {}

    def member(self, name: NamespaceId) -> HaMember:
        return HaMember(name.owner_id, self.runtime)

    def prepare(self, work: NamespacePass, wanted: Namespace) -> Steps:
        """Fence a member whose keepalived is gone. That comes first, as plugging may wait for the switch."""
        if wanted.vrrp and not isinstance(work.netlink, NoNamespace):
            keepalived, address = self.member(wanted.name).keepalived, wanted.vrrp.primary_address.ip
            work.run(fencing.plan(work.netlink, wanted.name, keepalived, self._settings, address))
        yield from ()

    def plan(self, work: NamespacePass, wanted: Namespace) -> list[Change]:
        if not wanted.vrrp:
            return self.plan_removal(wanted.name)
        if not work.dry_run:
            self._planned[wanted.name] = wanted.vrrp
        return self.member(wanted.name).plan(wanted.name, self._ranked(wanted.name, wanted.vrrp))

    def _ranked(self, name: NamespaceId, vrrp: Vrrp) -> Vrrp:
        """With the priority that it is to have. An active member keeps what an earlier agent raised."""
        priority, keepalived = self._roles.priority(name, vrrp.priority), self.member(name).keepalived
        if priority == vrrp.priority and (kept := keepalived.priority()) > priority:
            priority = kept if keepalived.is_primary(name) else priority
        return replace(vrrp, priority=priority)

    def _priority_changed(self, name: NamespaceId) -> None:
        def reload() -> None:
            if (vrrp := self._planned.get(name)) and not member.is_drained():
                ranked = self._ranked(name, vrrp)
                if ranked.priority != member.keepalived.priority():
                    member.keepalived.reconfigure(name, ranked)

        member = self.member(name)
        self.engine.in_turn(name, f"priority of {name}", reload)

    def settle(self, work: NamespacePass, wanted: Namespace) -> Steps:
        if not (vrrp := wanted.vrrp):
            return (yield from super().settle(work, wanted))
        # The server may call a port active that was plugged only now.
        is_wired = work.expected.wired[vrrp.device] = self.host.interfaces.is_wired(vrrp.device)
        if not is_wired:
            vrrp = replace(vrrp, may_start=False, on_dead_vlan=True)
        with work.going_on():
            yield from super().settle(work, replace(wanted, vrrp=vrrp))
        if not work.dry_run:
            member = self.member(wanted.name)
            vrrp_child = member.keepalived.vrrp_child(wanted.name)
            work.unwired = not (vrrp.may_start or member.is_drained() or vrrp_child)
            yield from awaiting(self.loop.call(functools.partial(self._watch, wanted.name, vrrp, vrrp_child)))

    def _watch(self, name: NamespaceId, vrrp: Vrrp, vrrp_child: VrrpChild | None) -> None:
        self._watchdog.watch(name, vrrp_child, vrrp.primary_address.ip)
        self._roles.watch(name, vrrp, is_in_group=vrrp_child is not None)

    def forget(self, name: NamespaceId) -> None:
        self._planned.pop(name, None)
        self._roles.forget(name)
        self._watchdog.forget(name)

    def maintain(self) -> None:
        if not self._has_adopted:
            self._watchdog.adopt(self.leftovers())
            self._has_adopted = True

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        return self.member(name).plan_removal(name)

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        return self.member(wanted.name).pids() if wanted.vrrp else ()

    def leftovers(self) -> list[NamespaceId]:
        entries = state_files.listing(self._settings.confs_path)
        routers = NamespaceId.among({NamespaceId.qrouter(entry.partition(".")[0]) for entry in entries})
        return [name for router in routers if (name := self.member(router).namespace())]

    def set_drained(self, name: NamespaceId, drained: bool) -> None:
        """A drained member leaves its VRRP group, until further notice and across restarts."""
        member = self.member(name)
        if member.namespace() != name:
            raise DataplaneError(f"{name} is not the namespace of an HA router on this host")
        if drained:
            return member.drain(name)
        member.undrain()
        if (vrrp := self._planned.get(name)) and netns.exists(name):
            carry_out(member.keepalived.plan(name, self._ranked(name, vrrp), drained=False))

    def answer(self, question: Tagged) -> object:
        match question:
            case WithLivePeer(members):
                return [member.place.namespace for member in with_live_peer(members)]
            case HandOver(orders):
                with concurrent.futures.ThreadPoolExecutor(len(orders) or 1, "Handover") as pool:
                    results = zip(orders, pool.map(self._hand_over, orders), strict=True)
                    return {order.name: rejection for order, rejection in results if rejection}
            case Rehearse(orders):
                tests = [(order, self._test_standbys(order)) for order in orders if self._is_active(order)]
                return {order.name: choose(test.result(), order.to)[1] for order, test in tests}
            case Undrain(name):
                with self._changing_member(name):
                    self.set_drained(name, False)
                    return self.member(name).keepalived.vrrp_child(name) is not None
            case Drained():
                return sorted(name for name in self.leftovers() if self.member(name).is_drained())
        return NotImplemented

    def _is_active(self, order: Handover) -> bool:
        return self.member(order.name).keepalived.is_primary(order.name)

    def _test_standbys(self, order: Handover) -> Future[list[Successor]]:
        return self._roles.ask_standbys(order.name, order.to.address if order.to else None)

    def _hand_over(self, order: Handover) -> Rejection | None:
        try:
            to: Peer | None = order.to
            if is_active := self._is_active(order):
                to, fitness = choose(self._test_standbys(order).result(), to)
                if fitness.state == "unfit":
                    return Rejection(fitness.reason or "its standby is unfit")
            with self._changing_member(order.name), contextlib.closing(self._port(order)) as port:
                name, rejoin = order.name, functools.partial(self.set_drained, order.name, False)
                handover = MemberHandover(self.member(name), port, self._settings, order, rejoin)
                self.loop.call(lambda: self._watchdog.forget(name)).result()
                if self._is_active(order) != is_active:
                    return Rejection("its role has just changed")
                if is_active:
                    witnesses = self.loop.call(lambda: self._roles.witnesses(name)).result()
                    return handover.hand_over(to, witnesses, self._roles.priority(name, order.vrrp.priority))
                return handover.leave_as_standby() if order.drain else None
        except Exception as error:
            return Rejection(one_line(error))

    def _port(self, order: Handover) -> HaPort:
        with Netlink.open(order.name) as netlink:
            return HaPort.find(netlink, self._settings, order.vrrp.primary_address.ip)

    @contextlib.contextmanager
    def _changing_member(self, name: NamespaceId) -> Iterator[None]:
        """Hold the namespace's turn. A pass follows, so that its keepalived is watched again."""
        done: Future[None] = Future()
        try:
            if before := self.loop.call(lambda: self.engine.take_turn(name, done)).result():
                before.result()
            yield
        finally:
            done.set_result(None)
            self.runtime.ask_for_pass(name)

    def trials(self, name: NamespaceId) -> Iterator[DaemonTrial]:
        conntrackd = Conntrackd(name.owner_id, self.runtime)
        settings = self.runtime.settings.of(ConntrackdSettings)

        def try_conntrackd() -> str:
            carry_out(conntrackd.plan_start(name, _TRIAL_VRRP, settings))
            return "started and answered"

        def loss() -> str | None:
            return None if conntrackd.is_wanted(settings) else "a failover ends SNAT connections"

        if agent_modes.takes_scheduled(self._settings.conf.agent_mode):
            yield DaemonTrial(KEEPALIVED, lambda: self._try_keepalived(name))
            if settings.enabled is not False:
                yield DaemonTrial(CONNTRACKD, try_conntrackd, loss)

    def _try_keepalived(self, name: NamespaceId) -> str:
        quick = VrrpSettings(self._settings.conf, fast_advert_int=_QUICK_ADVERTS)
        keepalived = Keepalived(name.owner_id, self.runtime, quick)
        # For the options that the quick timer leaves out.
        keepalived_config.config(_TRIAL_VRRP, self._settings, keepalived.directory)
        carry_out(keepalived.plan(name, _TRIAL_VRRP, drained=False))
        if not programs.until(
            lambda: files.read(f"{keepalived.directory}/state") == "primary", trial.TIMEOUT
        ):
            raise DataplaneError(
                "keepalived does not run its notify script, or that finds no `ip`; see the system log"
                if keepalived.is_primary(name)
                else "keepalived starts, but does not become primary; see the system log"
            )
        if self._settings.health_check_interval:
            check = RunHealthCheck(name, _TRIAL_VRRP.vr_id)
            self.runtime.launcher.require(check, "keepalived's health check cannot ping")
        return "became primary and ran its scripts"

    def clear_trial(self, name: NamespaceId) -> None:
        self.member(name).discard()

    def consequences(self) -> Iterator[str]:
        members = [self.member(name) for name in self.leftovers()]
        if members and self._settings.fast_advert_int:
            option = "[l3agent] ha_vrrp_fast_advert_int"
            yield f"HA routers will be active on two hosts, unless you first unset {option} on all hosts"
        if any(member.loses_conntrackd() for member in members):
            option = "[DEFAULT] ha_conntrackd_enabled"
            yield f"SNAT connections will no longer survive a failover, unless you set {option}"

    def release(self) -> list[str]:
        lines = []
        for name in self.leftovers():
            try:
                lines += self.member(name).release(name)
            except DataplaneError as error:
                lines.append(f"{name}: {error}")
        return lines

    def finish_release(self, name: NamespaceId) -> None:
        if (member := self.member(name)).namespace() == name:
            member.forget()

    def is_released(self, name: NamespaceId) -> bool:
        member = self.member(name)
        return member.namespace() != name or member.released()

    def close(self) -> None:
        self._watchdog.close()
        self._roles.close()
