"""One batch of namespaces: decide each one's wanted state, save what it came from, and reconcile it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from l3agent.agent.workers.saved_routers import SavedRouters
from l3agent.errors import DataplaneEnded, L3AgentError, RefusedCall, one_line
from l3agent.features.feature import Feature
from l3agent.model.host import HostSettings
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import FloatingIP, Port
from l3agent.routers import fip_namespace, neighbour_changes, screening
from l3agent.routers.component import RouterComponent
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.state import amendment
from l3agent.state.dataplane import Dataplane
from l3agent.state.namespace import Absent, Job, Namespace
from l3agent.state.outcome import Failure, Outcome


@dataclasses.dataclass(frozen=True)
class Decision:
    # A component, or for `fip-` its agent gateway port.
    source: RouterComponent | Port
    wanted: Namespace
    # Those whose status is reported from this namespace.
    floating_ips: tuple[FloatingIP, ...] = ()


@dataclasses.dataclass(frozen=True)
class PassOrder:
    name: NamespaceId
    # What to decide from. None keeps `last` up.
    source: RouterComponent | Port | Absent | None
    last: Decision | None
    # A job that is not to be tried again.
    set_aside: Job | None = None
    # What the host has, if an amendment to that may take the place of the pass.
    applied: Namespace | None = None


@dataclasses.dataclass
class PassResult:
    # The last good one, if `error` kept a new one from being made.
    decision: Decision | None
    error: Exception | None = None
    # None if there was nothing to do.
    job: Job | None = None
    outcome: Outcome | None = None
    # The dataplane's process ended while it had the job.
    crashed: bool = False
    # Only the change was written, and a pass has yet to confirm the whole.
    amended: bool = False


def decide(source: RouterComponent | Port, host: HostSettings, features: Sequence[Feature[Any]]) -> Decision:
    if isinstance(source, Port):
        wanted = fip_namespace.namespace(source, host)
        for feature in features:
            wanted = feature.extend_fip_namespace(wanted)
        return Decision(source, wanted)
    info, left_out = screening.screen(source.info)
    screened = replace(source, info=info)
    wanted, floating_ips = screened.namespace().leaving_out(left_out), source.reported_floating_ips()
    for feature in features:
        wanted = feature.extend(wanted, screened, info.features.get(feature.name))
        floating_ips += feature.floating_ips(screened)
    return Decision(source, wanted, tuple(floating_ips))


def _revise(last: Decision | None, source: RouterComponent | Port) -> Decision | None:
    if (
        last
        and isinstance(last.source, DistributedDvrComponent)
        and isinstance(source, DistributedDvrComponent)
    ):
        wanted = neighbour_changes.revised(last.wanted, last.source, source)
        return Decision(source, wanted, last.floating_ips) if wanted else None
    return None


class Programming:
    def __init__(
        self,
        dataplane: Dataplane,
        host: HostSettings,
        features: Sequence[Feature[Any]],
        saved: SavedRouters | None,
        *,
        dry_run: bool = False,
        patience: float | None = None,
    ) -> None:
        self._dataplane, self._host, self._features = dataplane, host, features
        self._saved, self._dry_run, self._patience = saved, dry_run, patience

    def run(self, orders: Sequence[PassOrder]) -> list[PassResult]:
        results = [self._prepare(order) for order in orders]
        for order, result in zip(orders, results, strict=True):
            if order.set_aside and result.job == order.set_aside:
                result.job = None
        self._amend(orders, results)
        for order, result in zip(orders, results, strict=True):
            if result.decision and result.decision is not order.last:
                self._save(order.name, result.decision, result)
        self._reconcile([(result, result.job) for result in results if result.job and not result.amended])
        return results

    def _prepare(self, order: PassOrder) -> PassResult:
        source, result = order.source, PassResult(order.last)
        if isinstance(source, Absent):
            if self._saved:
                self._saved.remove(order.name)
            for feature in self._features:
                feature.forget(order.name)
            return PassResult(None, job=source)
        if source is not None and (order.last is None or order.last.source != source):
            try:
                result.decision = _revise(order.last, source) or decide(source, self._host, self._features)
            except Exception as error:
                result.error = error
        result.job = result.decision.wanted if result.decision else None
        return result

    def _save(self, name: NamespaceId, decision: Decision, result: PassResult) -> None:
        if not self._saved or not isinstance(decision.source, RouterComponent):
            return
        is_outdated = not self._saved.save(name, decision.source.type, decision.source.info)
        if is_outdated != decision.wanted.has_outdated_file:
            wanted = replace(decision.wanted, has_outdated_file=is_outdated)
            result.decision = dataclasses.replace(decision, wanted=wanted)
            result.job, result.amended = result.job and wanted, False

    def _amend(self, orders: Sequence[PassOrder], results: Sequence[PassResult]) -> None:
        work = [
            (result, found)
            for order, result in zip(orders, results, strict=True)
            if order.applied and isinstance(result.job, Namespace) and result.decision is not order.last
            if (found := amendment.between(order.applied, result.job))
        ]
        if not work:
            return
        if self._saved:
            # A large router is slow to save. Meanwhile, no file is better than an older one.
            for _, found in work:
                self._saved.remove(found.name)
        # The pass that follows meets the same trouble, and reports it.
        with contextlib.suppress(L3AgentError):
            outcomes = self._dataplane.amend([found for _, found in work])
            for (result, _), outcome in zip(work, outcomes, strict=True):
                result.outcome, result.amended = outcome, not outcome.failures

    def _reconcile(self, work: list[tuple[PassResult, Job]]) -> None:
        jobs = [job for _, job in work]
        try:
            outcomes = self._dataplane.reconcile(jobs, self._dry_run, self._patience) if jobs else []
        except Exception as error:
            refused = isinstance(error, RefusedCall)
            for result, job in work:
                if refused and len(work) > 1:
                    # The dataplane checks a call whole, and one bad job must not take the others with it.
                    self._reconcile([(result, job)])
                else:
                    failure = Failure(one_line(error), retry=not refused)
                    result.outcome = Outcome(job.name, failures=(failure,), broken=True)
                    result.crashed = isinstance(error, DataplaneEnded)
        else:
            for (result, _), outcome in zip(work, outcomes, strict=True):
                begun = result.outcome.changes if result.outcome else ()
                result.outcome = replace(outcome, changes=begun + outcome.changes)
