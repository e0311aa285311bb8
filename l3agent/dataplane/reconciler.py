"""The dataplane itself. It runs in the privileged process, or in a command that is root already."""

import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import Iterator

from l3agent import runtime_tuning
from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane import amending, fip_link, handback, lo_alias
from l3agent.dataplane.batch import BatchOfPasses, Task
from l3agent.dataplane.diagnostics import host_checks, probes, symptoms, usage, walk
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.handover import MemberHandover
from l3agent.dataplane.linux import addresses, host_claim, links, neighbour_tables, netns
from l3agent.dataplane.linux.netlink import open_each
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.dataplane.ports.driver import PortOperation, PortStep
from l3agent.dataplane.requirements import check_kernel
from l3agent.dataplane.scheduling import Turns
from l3agent.dataplane.vrrp import peers
from l3agent.errors import DataplaneError, one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Cidr
from l3agent.state.amendment import Amendment
from l3agent.state.dataplane import Events, LoggedPackets, Maintenance, Survey
from l3agent.state.diagnostics import (
    CheckResult,
    ConntrackUse,
    NeighbourTable,
    Probe,
    Symptom,
    Trace,
    TraceQuery,
    VrrpMember,
    Watchpoint,
)
from l3agent.state.handover import Handover
from l3agent.state.namespace import Job, Namespace
from l3agent.state.nat_log import NatEvents
from l3agent.state.outcome import Outcome
from l3agent.state.refusal import Refusal
from l3agent.state.tunnels import TunnelUsage
from l3agent.state.usage import Connections, Count, LiveConnection, Load

# Each leaves some garbage with cycles.
_CHANGES_PER_TRIM = 1000


def our_namespaces() -> list[NamespaceId]:
    return NamespaceId.among(netns.names())


class Reconciler:
    """Implements `Dataplane`. Any threads in the host's network namespace may call it at once."""

    def __init__(self, settings: DataplaneSettings) -> None:
        self._drivers, self._settings = Drivers(settings), settings
        self._has_adopted = False
        self._changes_since_trim = 0
        self._turns = Turns()
        # The passes that outlasted their call, until the next call for their namespace.
        self._pending: dict[NamespaceId, Task] = {}
        self._claiming = threading.Lock()
        self._claim: socket.socket | None = None

    def check(self) -> None:
        check_kernel()
        self._drivers.interfaces.check()
        self._drivers.daemons.check()

    def claim_host(self) -> None:
        with self._claiming:
            if self._claim is None:
                self._claim = host_claim.claim()
                neighbour_tables.make_room()

    def survey(self) -> Survey:
        pairs: dict[NamespaceId, dict[str, Cidr]] = {}
        for name, netlink in open_each(fip_link.floating_namespaces()):
            devices = links.read_all(netlink).names()
            pairs[name] = {
                devices[address.ifindex]: Cidr(address.cidr).network
                for address in addresses.read(netlink)
                if address.cidr.endswith("/31") and devices.get(address.ifindex, "").startswith("fpr-")
            }
        names = our_namespaces()
        in_service = any(netns.exists(name) for name in names if not name.is_fip)
        return Survey(tuple(sorted({*names, *self._drivers.daemons.leftovers()})), in_service, pairs)

    def with_outdated_file(self, names: list[NamespaceId]) -> list[NamespaceId]:
        return [
            name
            for name, netlink in open_each(names)
            if lo_alias.has_outdated_file(links.read_some(netlink, ["lo"]))
        ]

    def reconcile(self, jobs: list[Job], dry_run: bool, patience: float | None) -> list[Outcome]:
        if not dry_run:
            self.claim_host()
        earlier = {
            job.name: self._pending[job.name] for job in jobs if not dry_run and job.name in self._pending
        }
        outcomes = {job.name: found for job in jobs if job.name in earlier and (found := self._collect(job))}
        batch = BatchOfPasses(
            self._drivers, self._turns, [j for j in jobs if j.name not in outcomes], dry_run=dry_run
        )
        for name in earlier.keys() & batch.tasks.keys():
            batch.tasks[name].attempt.changes += earlier[name].attempt.changes
        if not batch.run(None if dry_run else patience):
            for task in batch.tasks.values():
                if not task.done.done():
                    outcomes[task.job.name] = self._leave_pending(task)
            threading.Thread(target=batch.run, name="Pending passes", daemon=True).start()
        ordered = [outcomes.get(job.name) or batch.tasks[job.name].attempt.outcome() for job in jobs]
        self._changes_since_trim += sum(len(outcome.changes) for outcome in ordered)
        return ordered

    def _leave_pending(self, task: Task) -> Outcome:
        name, watcher = task.job.name, self._drivers.watcher

        def finished(_: object) -> None:
            with watcher.lock:
                if self._pending.get(name) is task:
                    watcher.finished[name] = watcher.stamp()

        self._pending[name] = task
        task.done.add_done_callback(finished)
        return Outcome(name, pending=True)

    def _collect(self, job: Job) -> Outcome | None:
        """The outcome of the namespace's pending pass, unless this job needs one more."""
        task, watcher = self._pending[job.name], self._drivers.watcher
        if not task.done.done():
            return Outcome(job.name, pending=True)
        with watcher.lock:
            del self._pending[job.name]
            watcher.finished.pop(job.name, None)
            is_current = task.job == job and (task.attempt.broken or job.name not in watcher.dirty)
        return task.attempt.outcome() if is_current else None

    def amend(self, amendments: list[Amendment]) -> list[Outcome]:
        self.claim_host()
        return list(map(self._amend, amendments))

    def _amend(self, amendment: Amendment) -> Outcome:
        name = amendment.name
        attempt = NamespacePass(name, dry_run=False)
        with attempt.going_on():
            if self._turns.last(name) or name in self._pending:
                raise DataplaneError("other work is going on in it")
            with self._turns.holding(name), self._drivers.amending(name):
                amending.amend(self._drivers, attempt, amendment)
        return attempt.outcome()

    def sweep_ports(self, keep: list[str], dry_run: bool) -> Outcome:
        if not dry_run:
            self.claim_host()
        attempt, plugger = NamespacePass("", dry_run=dry_run), self._drivers.plugger
        with attempt.going_on(breaks=True), plugger.between_rounds:
            orphans = self._drivers.interfaces.plugged().difference(keep)
            for _, netlink in open_each(our_namespaces() if orphans else ()):
                orphans -= links.read_all(netlink).keys()
            steps = [PortStep(PortOperation.UNPLUG, "", device) for device in sorted(orphans)]
            if steps and not dry_run:
                plugger.execute(steps)
            attempt.note_ports(steps)
        return attempt.outcome()

    def hand_back_consequences(self) -> list[str]:
        return handback.consequences(self._drivers, list(filter(netns.exists, our_namespaces())))

    def release_host(self) -> tuple[list[NamespaceId], list[str]]:
        self.claim_host()
        names = list(filter(netns.exists, our_namespaces()))
        return handback.release(self._drivers, self._settings.state_path, names)

    def hand_back(self, names: list[NamespaceId], force: bool) -> list[NamespaceId]:
        self.claim_host()
        return [name for name in names if handback.leave(self._drivers, name, force=force)]

    def maintain(self) -> Maintenance:
        self.claim_host()
        if not self._has_adopted:
            self._has_adopted = True
            self._drivers.watchdog.adopt()
        if self._changes_since_trim >= _CHANGES_PER_TRIM:
            self._changes_since_trim = 0
            runtime_tuning.return_free_memory()
        return Maintenance(tuple(self._drivers.daemons.maintain()), tuple(self._drivers.ended_threads()))

    def flush(self) -> None:
        self._turns.wait_for_all()
        self._drivers.announcer.flush()
        self._drivers.daemons.flush()

    def events(self, cursor: int, timeout: float) -> Events:
        return self._drivers.watcher.poll(cursor, timeout)

    def logged_packets(self, timeout: float) -> LoggedPackets:
        return self._drivers.packet_logs.take(timeout)

    def nat_events(self, timeout: float) -> NatEvents:
        return self._drivers.connection_events.take(timeout)

    def trace(self, question: TraceQuery) -> Trace:
        return walk.follow(question)

    def probe(self, wanted: list[Probe]) -> list[str | None]:
        return probes.send(wanted)

    def symptoms(self, watchpoints: list[Watchpoint]) -> list[Symptom]:
        return symptoms.find(self._drivers.interfaces, watchpoints)

    def stopped_daemons(self, wanted: Namespace) -> list[str]:
        return symptoms.stopped(self._drivers.daemons.pids(wanted))

    def connections(self, name: NamespaceId, in_detail: bool) -> Connections:
        return usage.connections(name, in_detail=in_detail)

    def live_connections(self, name: NamespaceId) -> list[LiveConnection]:
        return usage.live_connections(name)

    def counters(self, names: list[NamespaceId]) -> dict[NamespaceId, dict[str, Count]]:
        return usage.counters(names)

    def tunnel_usage(self, names: list[NamespaceId]) -> dict[str, TunnelUsage]:
        found = self._drivers.daemon_pool.map(self._drivers.tunnels.usage, names)
        return {id_: used for each in found for id_, used in each.items()}

    def measure_load(
        self, inner: dict[NamespaceId, tuple[Cidr, ...]], busiest: int, seconds: float
    ) -> list[Load]:
        return usage.measure(inner, busiest, seconds)

    def examine(self) -> list[CheckResult]:
        return list(host_checks.examine(self._settings, self._drivers.interfaces.check))

    def conntrack_use(self) -> ConntrackUse:
        return host_checks.conntrack_use(our_namespaces())

    def neighbour_tables(self) -> list[NeighbourTable]:
        return neighbour_tables.read()

    def with_live_peer(self, members: list[VrrpMember]) -> list[NamespaceId]:
        return [member.place.namespace for member in peers.with_live_peer(members)]

    def hand_over(self, orders: list[Handover]) -> dict[NamespaceId, Refusal]:
        def carry_out(order: Handover) -> Refusal | None:
            try:
                with self._changing_member(order.name):
                    return MemberHandover(self._drivers, self._settings.vrrp, order).run()
            except Exception as error:
                return Refusal(one_line(error))

        with concurrent.futures.ThreadPoolExecutor(len(orders) or 1, "Handover") as pool:
            refusals = zip(orders, pool.map(carry_out, orders), strict=True)
            return {order.name: refusal for order, refusal in refusals if refusal}

    def undrain(self, name: NamespaceId) -> bool:
        with self._changing_member(name):
            self._drivers.daemons.ha.set_drained(name, False)
            return self._drivers.daemons.ha.member(name).keepalived.speaker(name) is not None

    @contextlib.contextmanager
    def _changing_member(self, name: NamespaceId) -> Iterator[None]:
        self.claim_host()
        try:
            with self._turns.holding(name):
                yield
        finally:
            # So that its keepalived is watched again.
            self._drivers.watcher.mark_dirty(name)

    def drained(self) -> list[NamespaceId]:
        return sorted(self._drivers.daemons.ha.drained())

    def close(self) -> None:
        self._turns.wait_for_all()
        self._drivers.close()
        self.give_up_claim()

    def give_up_claim(self) -> None:
        if claim := self._claim:
            self._claim = None
            claim.close()
