"""One batch of namespaces: decide each one's wanted state, save what it came from, and reconcile it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from l3agent.agent.workers.saved_routers import SavedRouters
from l3agent.errors import RefusedCall, one_line
from l3agent.features.feature import Feature
from l3agent.model.host import HostSettings
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import FloatingIP, Port
from l3agent.routers import fip_namespace
from l3agent.routers.component import RouterComponent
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


@dataclasses.dataclass
class PassResult:
    # The last good one, if `error` kept a new one from being made.
    decision: Decision | None
    error: Exception | None = None
    # None if there was nothing to do.
    job: Job | None = None
    outcome: Outcome | None = None


def decide(source: RouterComponent | Port, host: HostSettings, features: Sequence[Feature[Any]]) -> Decision:
    if isinstance(source, Port):
        wanted = fip_namespace.namespace(source, host)
        for feature in features:
            wanted = feature.extend_fip_namespace(wanted)
        return Decision(source, wanted)
    wanted, floating_ips = source.namespace(), source.reported_floating_ips()
    for feature in features:
        wanted = feature.extend(wanted, source, source.info.features.get(feature.name))
        floating_ips += feature.floating_ips(source)
    return Decision(source, wanted, tuple(floating_ips))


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
        outcomes = iter(self._reconcile([result.job for result in results if result.job]))
        for result in results:
            result.outcome = next(outcomes) if result.job else None
        return results

    def _prepare(self, order: PassOrder) -> PassResult:
        source, result = order.source, PassResult(order.last)
        if isinstance(source, Absent):
            if self._saved:
                self._saved.remove(order.name)
            return PassResult(None, job=source)
        if source is not None and (order.last is None or order.last.source != source):
            try:
                result.decision = decide(source, self._host, self._features)
            except Exception as error:
                result.error = error
            else:
                if self._saved and isinstance(source, RouterComponent):
                    self._saved.save(order.name, source.type, source.info)
        result.job = result.decision.wanted if result.decision else None
        return result

    def _reconcile(self, jobs: list[Job]) -> list[Outcome]:
        try:
            return self._dataplane.reconcile(jobs, self._dry_run, self._patience) if jobs else []
        except Exception as error:
            refused = isinstance(error, RefusedCall)
            if refused and len(jobs) > 1:
                # The dataplane checks a call whole, and one bad job must not take the others with it.
                return [outcome for job in jobs for outcome in self._reconcile([job])]
            failure = Failure(one_line(error), retry=not refused)
            return [Outcome(job.name, failures=(failure,), broken=True) for job in jobs]
