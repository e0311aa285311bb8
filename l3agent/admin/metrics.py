"""Prometheus metrics. docs/monitoring.md lists them."""

import collections
import itertools
import typing
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from l3agent.admin import status
from l3agent.admin.view import AgentView
from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.core.pacing import Retries
from l3agent.agent.core.slots import RouterSlot
from l3agent.agent.reports.ha_states import state_name
from l3agent.model.components import ComponentType
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.diagnostics import ConntrackUse, NeighbourTable

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
_SAMPLE_SECONDS = 15


def _gauge(name: str, text: str, values: float | Mapping[tuple[str, ...], float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"l3agent_{name}", text, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(key, value)
    return family


class Metrics(Observer, Collector):
    def __init__(self, view: AgentView, read_status: Callable[[], status.Status], routers: Collector) -> None:
        self._view, self._read_status = view, read_status
        self._sampling = Retries(view.loop, "Sampling conntrack", self.sample)
        self._conntrack: ConntrackUse | None = None
        self._neighbour_tables: list[NeighbourTable] = []
        self._registry = registry = CollectorRegistry(auto_describe=False)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"l3agent_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"l3agent_{name}", text, buckets=_BUCKETS, registry=registry)

        self._fetch_seconds = histogram("fetch_seconds", "Time to fetch a batch of routers.")
        self._apply_seconds = histogram("apply_seconds", "Time to program a namespace, without drift checks.")
        failures = counter("failures", "Failed attempts at a component.", "stage")
        self._fetch_failures, self._apply_failures = failures.labels("fetch"), failures.labels("apply")
        self._repairs = counter("drift_repairs", "Checks that found and repaired a difference.")
        transitions = counter("ha_transitions", "HA state changes, by the new state.", "state")
        self._transitions = {primary: transitions.labels(state_name(primary)) for primary in (True, False)}
        self._members_seen: set[NamespaceId] = set()
        ProcessCollector(registry=registry)
        registry.register(self)
        registry.register(routers)

    def fetched(self, seconds: float, failures: int) -> None:
        self._fetch_seconds.observe(seconds)
        self._fetch_failures.inc(failures)

    def reconciled(self, done: Reconciled) -> None:
        if not done.is_check:
            self._apply_seconds.observe(done.seconds)
        elif done.outcome.changes:
            self._repairs.inc()
        self._apply_failures.inc(bool(done.outcome.failures))
        if not (isinstance(done.slot, RouterSlot) and done.slot.primary is not None):
            self._members_seen.discard(done.slot.name)

    def ha_role_heard(self, slot: RouterSlot, changed: bool) -> None:
        # The first word on a member is its state, not a change.
        if changed and slot.name in self._members_seen:
            self._transitions[bool(slot.primary)].inc()
        self._members_seen.add(slot.name)

    def sample(self) -> None:
        """It repeats on the loop, so that a scrape never waits for the dataplane."""
        dataplane = self._view.dataplane
        self._view.loop.submit(
            lambda: (dataplane.conntrack_use(), dataplane.neighbour_tables()),
            self._sampled,
            self._not_sampled,
        )

    def _sampled(self, sample: tuple[ConntrackUse, list[NeighbourTable]]) -> None:
        self._conntrack, self._neighbour_tables = sample
        self._sampling.succeeded()
        self._sampling.timer.start(min(_SAMPLE_SECONDS, self._view.settings.drift_check_interval))

    def _not_sampled(self, error: Exception) -> None:
        self._conntrack, self._neighbour_tables = None, []
        self._sampling.failed(error)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        now = self._read_status()
        identity = (now.version, now.host, now.mode, now.protocol or "unknown")
        yield _gauge("info", "Always 1.", {identity: 1}, "version", "host", "mode", "protocol")
        yield _gauge("ready", "1 if every router is programmed.", now.ready)
        yield _gauge("live", "0 if a worker is stuck.", now.live)
        yield _gauge("heartbeat_timestamp_seconds", "The last accepted state report.", now.reported_at or 0)
        counts = dict.fromkeys(
            itertools.product((*ComponentType, "floating"), typing.get_args(status.State)), 0
        )
        counts |= collections.Counter((row.kind or "unknown", row.state) for row in now.components)
        yield _gauge("components", "Components on this host.", dict(counts.items()), "kind", "state")
        left_out = {(r.router_id or "", i["kind"], i["id"]) for r in now.components for i in r.left_out}
        by_router: dict[tuple[str, ...], float] = dict(collections.Counter(item[:2] for item in left_out))
        yield _gauge("left_out", "Resources that a router does without.", by_router, "router_id", "kind")
        services = {
            (r.router_id, i["id"]): (i["kind"], i["status"]) for r in now.components for i in r.services
        }
        by_status: dict[tuple[str, ...], float] = dict(collections.Counter(services.values()).items())
        yield _gauge("services", "Firewall groups and VPN connections.", by_status, "kind", "status")
        down: dict[tuple[str, ...], float] = {
            (row.router_id or "", item["id"], item["cause"]): 1
            for row in now.components
            for item in row.services
            if item["kind"] == "VPN connection" and item["cause"]
        }
        text = "1 for each enabled VPN connection that does not work."
        yield _gauge("vpn_connection_down", text, down, "router_id", "connection_id", "cause")
        agent = self._view.agent
        for name, log in (("network_log", agent.packet_log), ("nat_log", agent.nat_log)):
            lines = CounterMetricFamily(f"l3agent_{name}_lines", "Lines of that log.", labels=["fate"])
            lines.add_metric(["written"], log.written if log else 0)
            lines.add_metric(["lost"], log.lost if log else 0)
            yield lines
        depths: dict[tuple[str, ...], float] = {("fetch",): now.fetch_queue, ("apply",): now.apply_queue}
        yield _gauge("queue_depth", "Components that wait.", depths, "queue")
        members = [row for row in now.components if row.ha_state and row.router_id]
        active: dict[tuple[str, ...], float] = {(str(r.router_id),): r.ha_state == "active" for r in members}
        yield _gauge("ha_active", "1 if this host's member of an HA router is active.", active, "router_id")
        yield _gauge("ha_drained", "Drained HA members.", sum(row.ha_state == "drained" for row in members))
        if use := self._conntrack:
            yield _gauge("conntrack_entries", "Tracked connections in all routers.", use.total)
            yield _gauge("conntrack_fullest_entries", "Those of the namespace that has most.", use.fullest)
            yield _gauge("conntrack_limit", "nf_conntrack_max, which holds for each namespace.", use.limit)
        yield from self._neighbours(self._neighbour_tables)

    def _neighbours(self, tables: list[NeighbourTable]) -> Iterator[Metric]:
        wanted = self._view.loop.ask(lambda: [s.wanted for s in self._view.agent.tracker.slots() if s.wanted])
        layouts = [*(w.layout for w in wanted), *(w.fip_link.layout for w in wanted if w.fip_link)]
        permanent = collections.Counter(n.ip.version for layout in layouts for n in layout.neighbours)
        entries = GaugeMetricFamily(
            "l3agent_neighbour_entries", "The host's, without our permanent ones.", labels=["family"]
        )
        limit = GaugeMetricFamily("l3agent_neighbour_limit", "gc_thresh3.", labels=["family"])
        overflows = CounterMetricFamily(
            "l3agent_neighbour_overflows", "Entries refused for lack of room.", labels=["family"]
        )
        for table in tables:
            family = [f"ipv{table.version}"]
            entries.add_metric(family, max(table.entries - permanent[4 if table.version == 4 else 6], 0))
            limit.add_metric(family, table.limit)
            overflows.add_metric(family, table.overflows)
        yield from (entries, limit, overflows)
