"""One pass from saved replies to the host, through the same parts as the running agent."""

import collections
import dataclasses
import functools
import random
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from oslo_config.cfg import ConfigOpts

from l3agent.agent.decider import Decider
from l3agent.agent.fetcher import Fetcher, FetchOrder, FetchResult
from l3agent.agent.pass_scheduler import PassScheduler
from l3agent.agent.tracker import DueSlots, Observer, Priority, Reconciled, Tracker
from l3agent.errors import (
    MalformedInput,
    Unknown,
    one_line,
)
from l3agent.features import registry
from l3agent.features.feature import Feature
from l3agent.loop import Loop
from l3agent.model.components import NamespaceId, both_components
from l3agent.model.host import HostSettings
from l3agent.model.router import RouterInfo, parse_router_id
from l3agent.model.values import IP, LeftOut, Value
from l3agent.routers import nat
from l3agent.routers.component import why_not_here
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.saved import SavedReplies
from l3agent.rpc.transport import Transport
from l3agent.state.boundary import EXPLANATIONS, Crossing, Explanation
from l3agent.state.dataplane import Dataplane, Events
from l3agent.state.namespace import Job, Namespace, Outcome
from l3agent.state.network import device_name
from l3agent.state.usage import LiveConnection, protocol_name

T = TypeVar("T")
_STILL_UNWIRED = "keepalived is not started, because the L2 agent has not wired the HA port"
_STILL_UNREACHABLE = "some of its addresses are not announced; `l3agent doctor` checks the host's settings"


class RefusedConnections(Value, frozen=True):
    """The open connections from one address to one service that a change would end."""

    router_id: str
    router_name: str | None
    project_id: str | None
    namespace: str
    protocol: str
    source: str
    destination: str
    # None for a protocol without ports.
    port: int | None
    count: int
    reason: str
    remedy: str


def _forwarded(wanted: Namespace, connections: Iterable[LiveConnection]) -> Iterator[Crossing]:
    """The connections that pass through the namespace, without those of the router itself."""
    own, destinations = {address.cidr.ip for address in wanted.addresses}, wanted.destinations
    default = "qg-" if wanted.nat.gateway else "rfp-"

    @functools.cache
    def device(address: IP) -> str:
        return next((name for prefix, name in destinations if prefix.holds(address)), default)

    for connection in connections:
        ends = connection.source, connection.destination
        if own.isdisjoint(ends) and not any(end.is_link_local_v6 or end.is_multicast for end in ends):
            yield Crossing(connection, *map(device, ends))


def refused_among(
    connections: Iterable[LiveConnection],
    wanted: Namespace,
    info: RouterInfo,
    features: Sequence[Feature[Any]],
) -> list[RefusedConnections]:
    router = info.router
    known = [feature for feature in features if feature.name in info.features]

    def refusal(crossing: Crossing) -> Explanation | None:
        ends = crossing.connection.source, crossing.connection.destination
        is_encrypted = any(feature.encrypts(wanted, *ends) for feature in features)
        if reason := nat.boundary_refusal(wanted, crossing, is_encrypted=is_encrypted):
            return EXPLANATIONS[reason]
        found = (feature.refusal(wanted, router, info.features[feature.name], crossing) for feature in known)
        return next(filter(None, found), None)

    counts: collections.Counter[tuple[str, str, str, int | None, Explanation]] = collections.Counter()
    for crossing in _forwarded(wanted, connections):
        if why := refusal(crossing):
            each, protocol = crossing.connection, protocol_name(crossing.connection.protocol)
            port = None if protocol.startswith("icmp") else each.destination_port or None
            counts[protocol, each.source, each.destination, port, why] += 1
    return [
        RefusedConnections(
            router.id,
            router.name,
            router.project_id,
            wanted.name,
            protocol,
            source,
            destination,
            port,
            count,
            *why,
        )
        for (protocol, source, destination, port, why), count in counts.most_common()
    ]


class _InlineLoop(Loop):
    """A loop without threads or timers: `run` does all the work."""

    def __init__(self) -> None:
        super().__init__(random.Random())
        self._posted: collections.deque[Callable[[], object]] = collections.deque()

    def now(self) -> float:
        return 0

    def wall_time(self) -> float:
        return time.time()

    def post(self, callback: Callable[[], object]) -> None:
        self._posted.append(callback)

    def submit(
        self, work: Callable[[], T], done: Callable[[T], object], failed: Callable[[Exception], object]
    ) -> None:
        self.post(lambda: done(work()))

    def run(self, advance: Callable[[], None]) -> None:
        advance()
        while self._posted:
            self._posted.popleft()()
            advance()


@dataclasses.dataclass
class Report(Observer):
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    # What is wrong with the input.
    errors: list[str] = dataclasses.field(default_factory=list)
    # What the input does not say, and so was left as it is.
    unknown: list[str] = dataclasses.field(default_factory=list)
    # By namespace.
    left_out: list[tuple[str, LeftOut]] = dataclasses.field(default_factory=list)
    # What an operator should know before a takeover, by router id.
    advice: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # In a dry run, the open connections that the changes would end.
    refused: list[RefusedConnections] = dataclasses.field(default_factory=list)
    # By router id: the names, and why a listed router gets nothing on this host.
    names: dict[str, str | None] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    # What each namespace still lacks, if only the switch or the fabric is to blame.
    _unwired: dict[NamespaceId, str | None] = dataclasses.field(default_factory=dict)

    def reconciled(self, done: Reconciled) -> None:
        self.outcomes.append(done.outcome)
        name, vrrp = done.slot.name, done.job.vrrp if isinstance(done.job, Namespace) else None
        if name not in self._unwired:
            self.left_out += [(str(name), item) for item in done.slot.left_out]
        self._unwired[name] = _STILL_UNWIRED if vrrp and vrrp.may_start and done.outcome.unwired else None
        if done.outcome.awaits_a_way_in and not done.outcome.failures:
            self._unwired[name] = _STILL_UNREACHABLE

    def unwired(self) -> dict[NamespaceId, str]:
        return {name: why for name, why in self._unwired.items() if why}

    @property
    def failed(self) -> bool:
        return bool(self.errors) or any(outcome.failures for outcome in self.outcomes)

    @property
    def differs(self) -> bool:
        return any(outcome.changes for outcome in self.outcomes)


def _listed_ids(routers: list[object], report: Report) -> list[str]:
    ids = []
    for raw in routers:
        try:
            ids.append(parse_router_id(raw))
        except MalformedInput as error:
            report.errors.append(one_line(error))
    return ids


def _track(result: FetchResult, tracker: Tracker, covered: Container[str], report: Report) -> None:
    # Absences first: a router that changes its type frees its namespace before it takes it again.
    for key, answer in sorted(result.answers.items(), key=lambda item: item[1] is not None):
        if answer:
            tracker.update(dataclasses.replace(answer, serial=1), Priority.SYNC)
        # A router without an id might be any of those that seem to be absent.
        elif key.router_id in covered or not report.errors:
            tracker.remove(key, Priority.SYNC)
    served = {key.router_id: answer.info.router for key, answer in result.answers.items() if answer}
    report.names = {router_id: router.name for router_id, router in (result.declined | served).items()}
    report.skipped = {
        id_: why_not_here(r, tracker.host) for id_, r in result.declined.items() if id_ not in served
    }
    for error in (error for errors in result.failures.values() for error in errors):
        (report.unknown if isinstance(error, Unknown) else report.errors).append(one_line(error))


def converge(
    transport: Transport,
    routers: list[object],
    host: HostSettings,
    conf: ConfigOpts,
    dataplane: Dataplane,
    *,
    prune: bool,
    dry_run: bool,
    wiring_timeout: float | None = None,
    on_waiting: Callable[[int], None] = lambda count: None,
) -> Report:
    """Make one pass from these `routers`. Others on the host are removed only with `prune`."""
    report, loop, api = Report(), _InlineLoop(), PluginApi(transport, host.name)
    features, due = registry.enabled(host, conf), DueSlots(loop)
    tracker = Tracker(host, due)
    has_plugin = transport.has_plugin if isinstance(transport, SavedReplies) else api.has_plugin()
    listed, survey = _listed_ids(routers, report), dataplane.survey()
    covered = set(listed)
    tracker.adopt_links(survey)
    strays = tracker.found(name for name in survey.namespaces if prune or name.owner_id in covered)
    if keys := dict.fromkeys([*both_components(listed), *strays]):
        _track(
            Fetcher(api, host, features).fetch(FetchOrder(list(keys), has_plugin, keys)),
            tracker,
            covered,
            report,
        )

    for info in (component.info for component in tracker.confirmed()):
        known = (feature for feature in features if feature.name in info.features)
        if lines := [line for f in known for line in f.advice(info.router, info.features[f.name])]:
            report.advice[info.router.id] = lines

    def submit(jobs: list[Job]) -> int:
        events = Events(1, tuple(dataplane.reconcile(jobs, dry_run)))
        loop.post(lambda: passes.heard(events))
        return events.process

    passes = PassScheduler(loop, tracker, due, Decider(host, features, None), submit, [report])
    passes.batches.inherited.update(survey.namespaces)
    passes.presumed_gone = tuple(
        device_name("fpr", name.owner_id)
        for name, slot in tracker.routers.items()
        if name.is_qrouter and not slot.unanswered
    )
    if prune:
        tracker.wake_unused_fips()
    loop.run(passes.advance)
    if wiring_timeout is not None and (unwired := report.unwired()):
        on_waiting(len(unwired))
        process, deadline = 0, time.monotonic() + wiring_timeout
        while (unwired := report.unwired()) and (left := deadline - time.monotonic()) > 0:
            events = dataplane.events(process, left)
            process = events.process
            for name in unwired.keys() & events.dirty.keys():
                due.wake(tracker.routers[name], Priority.SYNC)
            loop.run(passes.advance)
        report.errors += [f"{name}: {why}" for name, why in sorted(report.unwired().items())]
    for outcome in report.outcomes if dry_run else ():
        slot = tracker.routers.get(NamespaceId(outcome.namespace))
        # Where no rule changes, what is refused has been so before, and only lingers in the table.
        if slot and slot.component and slot.wanted and any(c.kind.startswith("nft") for c in outcome.changes):
            live = dataplane.live_connections(slot.name)
            report.refused += refused_among(live, slot.wanted, slot.component.info, features)
    report.errors += [slot.decision_error for slot in tracker.slots() if slot.decision_error]
    if prune and not report.errors:
        report.outcomes.append(dataplane.sweep_ports(tracker.wanted_devices(), dry_run))
    if not dry_run:
        dataplane.flush()
    report.errors, report.unknown = list(dict.fromkeys(report.errors)), list(dict.fromkeys(report.unknown))
    return report
