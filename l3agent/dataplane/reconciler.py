"""The dataplane itself. It runs in the privileged process, or in a command that is root already."""

import contextlib
import socket
import threading
from collections.abc import Sequence

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane import drain, fip_link
from l3agent.dataplane.diagnostics import host_checks, walk
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.linux import addresses, host_claim, links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.namespace_pass import ChangeFailed, NamespacePass
from l3agent.dataplane.namespace_removal import NamespaceRemoval
from l3agent.dataplane.namespace_update import NamespaceUpdate
from l3agent.dataplane.ports.driver import PortOperation, PortStep
from l3agent.dataplane.requirements import check_kernel
from l3agent.dataplane.stock import handback
from l3agent.errors import one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Cidr
from l3agent.state.dataplane import Events, Maintenance, Survey
from l3agent.state.diagnostics import CheckResult, ConntrackUse, Trace, TraceQuery, VrrpMember
from l3agent.state.namespace import Absent, Job, Namespace
from l3agent.state.outcome import Difference, Outcome


def our_namespaces() -> list[NamespaceId]:
    return NamespaceId.among(netns.names())


class Reconciler:
    """Implements `api.Dataplane`. Call it from threads that are in the host's network namespace."""

    def __init__(self, settings: DataplaneSettings) -> None:
        self._tools = Drivers(settings)
        self._settings = settings
        self._advert_interval = settings.vrrp.fast_advert_int or settings.vrrp.advert_int
        self._lock = threading.RLock()
        self._claim: socket.socket | None = None

    def check(self) -> None:
        with self._lock:
            check_kernel()
            self._tools.driver.check()
            self._tools.daemons.check()

    def claim_host(self) -> None:
        with self._lock:
            self._claim = self._claim or host_claim.claim()

    def survey(self) -> Survey:
        with self._lock:
            pairs: dict[NamespaceId, dict[str, Cidr]] = {}
            for name in fip_link.floating_namespaces():
                with Netlink(name) as netlink:
                    devices = links.read_all(netlink).names()
                    pairs[name] = {
                        devices[address.ifindex]: Cidr(address.cidr).network
                        for address in addresses.read(netlink)
                        if address.cidr.endswith("/31")
                        and devices.get(address.ifindex, "").startswith("fpr-")
                    }
            names = our_namespaces()
            in_service = any(netns.exists(name) for name in names if not name.is_fip)
            return Survey(
                tuple(sorted({*names, *NamespaceId.among(self._tools.daemons.leftovers())})),
                in_service,
                pairs,
            )

    def reconcile(self, jobs: list[Job], dry_run: bool) -> list[Outcome]:
        if not dry_run:
            self.claim_host()
        attempts = {job.name: NamespacePass(job.name, dry_run=dry_run) for job in jobs}
        absent = [job for job in jobs if isinstance(job, Absent)]
        # A router's share can only be built in a `fip-` namespace that is there.
        wanted = sorted((j for j in jobs if isinstance(j, Namespace)), key=lambda j: not j.name.is_fip)
        with self._lock, contextlib.ExitStack() as stack:
            host = stack.enter_context(Netlink())
            doomed = [job.name for job in absent if not job.name.is_fip]
            builds = [NamespaceUpdate(self._tools, attempts[job.name], job) for job in wanted]
            for build in builds:
                stack.callback(build.close)
                with build.attempt.going_on(breaks=True):
                    if not build.open():
                        doomed.append(NamespaceId(build.attempt.namespace))
            self._run(host, [NamespaceRemoval(self._tools, attempts[name]) for name in doomed])
            self._run(host, builds)
            shared = [job for job in absent if job.name.is_fip]
            self._run(
                host,
                [
                    NamespaceRemoval(self._tools, attempts[j.name], j.presumed_gone if dry_run else ())
                    for j in shared
                ],
            )
        return [attempts[job.name].outcome() for job in jobs]

    def _run(self, host: Netlink, tasks: Sequence[NamespaceUpdate | NamespaceRemoval]) -> None:
        """All ports are plugged in one go: a transaction with the switch costs more than a port."""
        steps: list[PortStep] = []
        begun = []
        for task in tasks:
            if not task.attempt.broken:
                with task.attempt.going_on(breaks=True):
                    steps += task.begin(host)
                    begun.append(task)
        self._plug(host, steps, {task.attempt.namespace: task.attempt for task in begun})
        for task in begun:
            with task.attempt.going_on(breaks=True):
                task.finish()
            task.close()

    def _plug(self, host: Netlink, steps: list[PortStep], attempts: dict[str, NamespacePass]) -> None:
        if steps and not any(attempt.dry_run for attempt in attempts.values()):
            try:
                self._tools.driver.execute(host, steps)
            except Exception as error:
                for step in steps:
                    step.error = step.error or one_line(error)
        for step in steps:
            attempt = attempts[step.namespace]
            change = Difference(
                step.action, "port", step.device + (f" ({step.reason})" if step.reason else ""), step.device
            )
            if step.error:
                attempt.failures.append(ChangeFailed(change, step.error).failure)
                attempt.broken = True
            else:
                attempt.changes.append(change)

    def sweep_ports(self, keep: list[str], dry_run: bool) -> Outcome:
        if not dry_run:
            self.claim_host()
        attempt = NamespacePass("", dry_run=dry_run)
        with self._lock, attempt.going_on(breaks=True), Netlink() as host:
            orphans = self._tools.driver.plugged().difference(keep)
            for name in filter(netns.exists, our_namespaces() if orphans else ()):
                with Netlink(name) as netlink:
                    orphans -= links.read_all(netlink).keys()
            self._plug(
                host,
                [PortStep(PortOperation.UNPLUG, "", device) for device in sorted(orphans)],
                {"": attempt},
            )
        return attempt.outcome()

    def release_host(self) -> tuple[list[NamespaceId], list[str]]:
        self.claim_host()
        with self._lock:
            return handback.release(
                self._tools, self._settings.state_path, list(filter(netns.exists, our_namespaces()))
            )

    def hand_back(self, names: list[NamespaceId], force: bool) -> list[NamespaceId]:
        self.claim_host()
        with self._lock:
            return [name for name in names if handback.leave(self._tools, name, force=force)]

    def maintain(self) -> Maintenance:
        self.claim_host()
        with self._lock:
            return Maintenance(tuple(self._tools.daemons.maintain()))

    def flush(self) -> None:
        with self._lock:
            self._tools.announcer.flush()
            self._tools.daemons.flush()

    def events(self, cursor: int, timeout: float) -> Events:
        cursor, roles = self._tools.ha_watch.poll(cursor, timeout)
        return Events(cursor, {NamespaceId(name): primary for name, primary in roles.items()})

    def trace(self, question: TraceQuery) -> Trace:
        with self._lock:
            return walk.follow(question)

    def examine(self) -> list[CheckResult]:
        with self._lock:
            return list(host_checks.examine(self._settings, self._tools.driver.check))

    def conntrack_use(self) -> ConntrackUse:
        return host_checks.conntrack_use(our_namespaces())

    def _set_drained(self, name: str, drained: bool) -> None:
        self.claim_host()
        with self._lock:
            self._tools.daemons.set_drained(name, drained)

    def drain(self, members: list[VrrpMember]) -> dict[str, str]:
        return drain.drain(members, self._set_drained, self._advert_interval)

    def undrain(self, name: str) -> None:
        self._set_drained(name, False)

    def drained(self) -> list[NamespaceId]:
        with self._lock:
            return NamespaceId.among(sorted(self._tools.daemons.drained()))

    def close(self) -> None:
        with self._lock:
            self._tools.close()
            if self._claim:
                self._claim.close()
                self._claim = None
