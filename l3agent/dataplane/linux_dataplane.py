"""The dataplane itself. It runs in the privileged process, or in a command that is root already."""

import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from l3agent import ending, runtime_tuning
from l3agent.config.settings import DataplaneSettings, OvsSettings
from l3agent.dataplane import fip_link, handback, lo_alias, requirements
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.diagnostics import host_checks, probes, symptoms, usage, walk
from l3agent.dataplane.drift import DriftDetector
from l3agent.dataplane.driver import Driver, Host
from l3agent.dataplane.engine import Engine, Task
from l3agent.dataplane.event_loop import EventLoop
from l3agent.dataplane.garp import Garp
from l3agent.dataplane.kernel_events import KernelEvents, PortEvents
from l3agent.dataplane.linux import links, neighbours, netns
from l3agent.dataplane.linux.netlink import open_each
from l3agent.dataplane.namespace_pass import NamespacePass, Steps
from l3agent.dataplane.namespace_update import run_pass
from l3agent.dataplane.nftables.driver import Netfilter
from l3agent.dataplane.ports.driver import InterfaceDriver, LinuxBridge, Plugger, PortOperation, PortStep
from l3agent.dataplane.requirements import check_kernel
from l3agent.dataplane.stock.nat_takeover import NatTakeover
from l3agent.errors import DataplaneError, RefusedCall
from l3agent.loop import Retries
from l3agent.model.components import NamespaceId
from l3agent.model.parsing import plain
from l3agent.model.values import Tagged
from l3agent.state.dataplane import Events, Survey
from l3agent.state.diagnostics import (
    ConntrackUse,
    Finding,
    KernelNeed,
    SwitchQuery,
    SwitchView,
    TunnelSample,
    Watchpoint,
)
from l3agent.state.namespace import Job, Namespace, Outcome
from l3agent.threads import WatchedThreads

# Each leaves some garbage with cycles.
_CHANGES_PER_TRIM = 1000
_MAINTENANCE_INTERVAL = 2.0
T = TypeVar("T")


def our_namespaces() -> list[NamespaceId]:
    return NamespaceId.among(netns.names())


def _interface_driver(settings: DataplaneSettings) -> InterfaceDriver:
    if settings.interface_driver == "linuxbridge":
        return LinuxBridge()
    from l3agent.dataplane.ports.openvswitch import OpenVswitch

    return OpenVswitch(settings.of(OvsSettings))


class LinuxDataplane:
    """Implements `Dataplane`, on an engine with its own loop.

    Any thread in the host's namespace may call it.
    """

    def __init__(
        self,
        settings: DataplaneSettings,
        drivers: Sequence[type[Driver]],
        on_fault: Callable[[], object] = lambda: ending.now(ending.TROUBLE),
    ) -> None:
        """`on_fault` ends the process, after an unexpected error on the loop."""
        self._threads = WatchedThreads()
        self.loop = loop = EventLoop(self._threads, on_fault)
        interfaces, netfilter = _interface_driver(settings), Netfilter(self._threads)
        plugger = Plugger(loop, interfaces)
        drift = DriftDetector(lambda pid, ended: loop.post(lambda: loop.on_exit(pid, ended)))
        self.engine = engine = Engine(loop, drift, self._run_pass, plugger.begin)
        runtime = Runtime(
            settings, loop, engine, [program for driver in drivers for program in driver.programs]
        )
        garp = Garp(engine, interfaces.is_wired)
        self.host = Host(
            runtime, interfaces, plugger, netfilter, NatTakeover(netfilter), garp, self._listen_in
        )
        self.host.drivers += (driver(self.host) for driver in drivers)
        self._listeners = probes.Listeners()
        self.listen, self.heard = self._listeners.listen, self._listeners.heard
        self._maintenance = Retries(loop, "Looking after the daemons", self._keep_maintaining)
        self._is_maintained, self._changes_since_trim = False, 0
        # It guards these two, which a dry run does without.
        self._lock = threading.Lock()
        self._claim: socket.socket | None = None
        self._sources: tuple[KernelEvents, PortEvents] | None = None
        self._thread = loop.start(engine.advance)

    def _on_loop(self, function: Callable[[], T]) -> T:
        return self.loop.result_of(self.loop.call(function))

    def _run_pass(self, task: Task) -> Steps:
        yield from run_pass(self.host, task)
        self._changes_since_trim += len(task.work.changes)

    def _listen_in(self, name: NamespaceId) -> None:
        with self._lock:
            if self._sources is None:
                loop, drift = self.loop, self.engine.drift
                self._sources = KernelEvents(loop, drift), PortEvents(loop, drift, self.host.interfaces)
            self._sources[0].watch(name)

    def check(self) -> None:
        check_kernel()
        self.host.interfaces.check()
        self.host.runtime.refuse_second_daemons()

    def claim_host(self) -> None:
        with self._lock:
            if self._claim is None:
                self._claim = requirements.claim()
                neighbours.make_room()

    def survey(self) -> Survey:
        floating = open_each(fip_link.floating_namespaces())
        pairs = {name: fip_link.link_pairs(netlink, "fpr-") for name, netlink in floating}
        names = our_namespaces()
        in_service = any(netns.exists(name) for name in names if not name.is_fip)
        leftovers = (name for driver in self.host.drivers for name in driver.leftovers())
        return Survey(tuple(sorted({*names, *leftovers})), in_service, pairs)

    def with_outdated_file(self, names: list[NamespaceId]) -> list[NamespaceId]:
        return [
            name
            for name, netlink in open_each(names)
            if lo_alias.has_outdated_file(links.read_some(netlink, ["lo"]))
        ]

    def submit(self, jobs: list[Job]) -> int:
        self.claim_host()
        self.loop.post(lambda: self.engine.submit(jobs))
        return self.engine.process

    def reconcile(self, jobs: list[Job], dry_run: bool) -> list[Outcome]:
        if not dry_run:
            self.claim_host()
        passes = self._on_loop(lambda: self.engine.start(jobs, dry_run=dry_run))
        return list(map(self.loop.result_of, passes))

    def events(self, process: int, timeout: float) -> Events:
        """The first call also sets the maintenance going: only a running agent listens."""
        if not self._is_maintained:
            self.claim_host()
            self._is_maintained = True
            self.loop.post(self._keep_maintaining)
        events = self.loop.result_of(self._on_loop(lambda: self.engine.poll(process, timeout)))
        return replace(events, ended_threads=(*self._threads.ended(), *self.host.interfaces.ended_threads()))

    def answer(self, question: Tagged) -> Any:
        self.claim_host()
        for driver in self.host.drivers:
            if (answer := driver.answer(question)) is not NotImplemented:
                return plain(answer)
        raise RefusedCall(f"no driver answers a {type(question).__name__}")

    def sweep_ports(self, keep: list[str], dry_run: bool) -> Outcome:
        if not dry_run:
            self.claim_host()
        work, plugger = NamespacePass("", dry_run=dry_run), self.host.plugger
        with work.going_on(breaks=True), plugger.between_rounds:
            orphans = self.host.interfaces.plugged().difference(keep)
            for _, netlink in open_each(our_namespaces() if orphans else ()):
                orphans -= links.read_all(netlink).keys()
            steps = [PortStep(PortOperation.UNPLUG, "", device) for device in sorted(orphans)]
            if steps and not dry_run:
                plugger.execute(steps)
            work.note_ports(steps)
        return work.outcome()

    def hand_back_consequences(self) -> list[str]:
        return handback.consequences(self.host, list(filter(netns.exists, our_namespaces())))

    def release_host(self) -> tuple[list[NamespaceId], list[str]]:
        self.claim_host()
        names = list(filter(netns.exists, our_namespaces()))
        return handback.release(self.host, names)

    def hand_back(self, names: list[NamespaceId], force: bool) -> list[NamespaceId]:
        self.claim_host()
        return [name for name in names if handback.leave(self.host, name, force=force)]

    def maintain(self) -> None:
        """Look after what belongs to no single pass."""
        if self._changes_since_trim >= _CHANGES_PER_TRIM:
            self._changes_since_trim = 0
            runtime_tuning.return_free_memory()
        self._listeners.expire()
        has_new_keeper = self.host.runtime.has_new_keeper()
        for driver in self.host.drivers:
            driver.maintain()
            # Their passes failed while no keeper ran, and must not wait for their retries.
            for name in driver.leftovers() if has_new_keeper else ():
                self.host.runtime.ask_for_pass(name)

    def _keep_maintaining(self) -> None:
        self._maintenance.submit(self.maintain, interval=_MAINTENANCE_INTERVAL)

    def flush(self) -> None:
        if failures := self.loop.result_of(self._on_loop(self.engine.flush)):
            raise DataplaneError("; ".join(failures))

    # These only read the kernel, and need nothing of the engine.
    trace = staticmethod(walk.follow)
    probe = staticmethod(probes.send)
    filters_on = staticmethod(symptoms.filters_on)
    connections = staticmethod(usage.connections)
    live_connections = staticmethod(usage.live_connections)
    counters = staticmethod(usage.counters)
    rule_hits = staticmethod(usage.rule_hits)
    measure_load = staticmethod(usage.measure)
    neighbour_tables = staticmethod(neighbours.read_tables)

    def ask_switch(self, question: SwitchQuery) -> SwitchView:
        return self.host.interfaces.view(question)

    def sample_tunnels(self, mtus: dict[str, int]) -> TunnelSample:
        return self.host.interfaces.sample_tunnels(mtus)

    def symptoms(self, watchpoints: list[Watchpoint]) -> list[Finding]:
        return symptoms.find_symptoms(self.host.interfaces, watchpoints)

    def stopped_daemons(self, wanted: Namespace) -> list[str]:
        return symptoms.stopped_among(
            pid for driver in self.host.drivers for pid in driver.pids(wanted) if pid
        )

    def examine(self, needs: list[KernelNeed]) -> list[Finding]:
        return list(host_checks.examine(self.host, needs))

    def conntrack_use(self) -> ConntrackUse:
        return host_checks.conntrack_use(our_namespaces())

    def close(self) -> None:
        """Finish the work that has begun, and leave the daemons running."""

        def close_parts() -> None:
            host.garp.close()
            for driver in host.drivers:
                driver.close()
            if self._sources:
                self._sources[0].close()
                self._sources[1].close()

        host = self.host
        if self._thread.is_alive():
            self.loop.result_of(self._on_loop(self.engine.flush))
            self._on_loop(close_parts)
            self.loop.close()
            self._thread.join()
            host.runtime.pool.shutdown()
            host.netfilter.close()
            host.interfaces.close()
            self.loop.release()
        self.give_up_claim()

    def give_up_claim(self) -> None:
        if claim := self._claim:
            self._claim = None
            claim.close()
