"""/metrics, /live and /ready over HTTP."""

import collections
import itertools
import socket
import socketserver
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    make_wsgi_app,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from l3agent.admin import status
from l3agent.admin.control import ServerThread
from l3agent.admin.inventory import Inventory, watchpoints
from l3agent.admin.status import AgentView
from l3agent.agent.status_reports import state_name
from l3agent.agent.tracker import Observer, Reconciled, RouterSlot
from l3agent.errors import ConfigError, L3AgentError
from l3agent.features.feature import Sample, Series
from l3agent.loop import Retries
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.state import boundary
from l3agent.state.diagnostics import ConntrackUse, Finding, NeighbourTable, TunnelSample

# A WSGI application.
Page = Callable[[Any, Any], Iterable[bytes]]
_UNAVAILABLE = "503 Service Unavailable"
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
T = TypeVar("T")
# Seconds between two looks at the host, at the tunnels, and at each router.
_HOST_SAMPLING, _TUNNEL_SAMPLING, _ROUTER_SAMPLING = 15, 30, 60


def text_page(status: str, *lines: str) -> Page:
    def page(environ: Any, start_response: Any) -> list[bytes]:
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return ["".join(f"{line}\n" for line in lines).encode()]

    return page


def probe(read_reasons: Callable[[], list[str]]) -> Page:
    """A page that fails while there are reasons, and lists them."""
    return lambda *request: (
        text_page(_UNAVAILABLE, *reasons) if (reasons := read_reasons()) else text_page("200 OK", "ok")
    )(*request)


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, as probes would fill the log."""


class WebServer(ServerThread, WSGIServer):
    def __init__(self, address: str, port: int, pages: Mapping[str, Page]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._pages, self.application = pages, self._serve
        try:
            super().__init__((address, port), _Handler)
        except OSError as error:
            raise ConfigError(
                f"[l3agent] metrics_port: cannot listen on {address} port {port} ({error.strerror})"
            ) from None

    def server_bind(self) -> None:
        """Bind without looking the host's name up in the DNS, as the base class would."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def _serve(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        page = self._pages.get(environ["PATH_INFO"]) or text_page(
            "404 Not Found", f"try {', '.join(self._pages)}"
        )
        try:
            return page(environ, start_response)
        except L3AgentError as error:
            return text_page(_UNAVAILABLE, str(error))(environ, start_response)


def _gauge(name: str, text: str, values: float | Mapping[Any, float] | None, *labels: str) -> Series:
    if not isinstance(values, Mapping):
        values = {} if values is None else {(): values}
    return Series(name, text, labels, values)


class _Sampler(Generic[T]):
    """Reads something from the dataplane again and again, so that a scrape never waits for it."""

    def __init__(
        self, view: AgentView, what: str, interval: float, prepare: Callable[[], Callable[[], T]]
    ) -> None:
        """`prepare` runs on the loop, and what it returns on a worker."""
        self._prepare = prepare
        self._interval = min(interval, view.settings.drift_check_interval)
        self._retries = Retries(view.loop, f"Sampling {what}", self.start)
        # None while it is unknown.
        self.last: T | None = None

    def start(self) -> None:
        if self._retries.failures:
            self.last = None
        self._retries.submit(self._prepare(), lambda sample: setattr(self, "last", sample), self._interval)


class Metrics(Observer, Collector):
    """Prometheus metrics. One with no value yet is still declared, as the manual is made from this list."""

    def __init__(self, source: Inventory, read_status: Callable[[], status.Status]) -> None:
        self._source, self._view, self._read_status = source, source.view, read_status
        self._host = _Sampler(source.view, "conntrack", _HOST_SAMPLING, lambda: self._read_host)
        self._routers = _Sampler(source.view, "the routers", _ROUTER_SAMPLING, self._router_reader)
        self._tunnels = _Sampler(source.view, "the tunnels", _TUNNEL_SAMPLING, self._tunnel_reader)
        self.registry = registry = CollectorRegistry(auto_describe=False)
        self.page: Page = make_wsgi_app(registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"l3agent_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"l3agent_{name}", text, buckets=_BUCKETS, registry=registry)

        self._fetch_seconds = histogram("fetch_seconds", "Time to fetch a batch of routers from the server.")
        self._apply_seconds = histogram("apply_seconds", "Time to program a namespace, without drift checks.")
        failures = counter("failures", "Failed attempts to fetch or to apply a component.", "stage")
        self._fetch_failures, self._apply_failures = failures.labels("fetch"), failures.labels("apply")
        self._repairs = counter("drift_repairs", "Checks that found and repaired a difference.")
        transitions = counter("ha_transitions", "HA state changes, by the new state.", "state")
        self._transitions = {primary: transitions.labels(state_name(primary)) for primary in (True, False)}
        self._members_seen: set[NamespaceId] = set()
        ProcessCollector(registry=registry)
        registry.register(self)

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

    def start_sampling(self) -> None:
        self._host.start()
        self._routers.start()
        self._tunnels.start()

    def _read_host(self) -> tuple[ConntrackUse, list[NeighbourTable]]:
        return self._view.dataplane.conntrack_use(), self._view.dataplane.neighbour_tables()

    def _router_reader(self) -> Callable[[], tuple[list[Finding], list[Sample]]]:
        places, dataplane = self._source.on_the_loop(), self._view.dataplane

        def read() -> tuple[list[Finding], list[Sample]]:
            projects = {p.wanted.name: p.info.router.project_id or "" for p in places if p.info}
            samples = [
                Sample(name, projects[name], each)
                for name, each in dataplane.counters(list(projects)).items()
            ]
            return dataplane.symptoms(watchpoints(places)), samples

        return read

    def _tunnel_reader(self) -> Callable[[], TunnelSample]:
        wanted = (slot.wanted for slot in self._view.agent.tracker.slots() if slot.wanted)
        mtus = {port.device: port.mtu for each in wanted for port in each.ports if port.mtu}
        return lambda: self._view.dataplane.sample_tunnels(mtus)

    def collect(self) -> Iterator[Metric]:
        for series in itertools.chain(
            self._of_agent(), self._of_routers(), self._of_tunnels(), self._of_host()
        ):
            kind = CounterMetricFamily if series.is_counter else GaugeMetricFamily
            family = kind(f"l3agent_{series.name}", series.text, labels=series.labels)
            for labels, value in series.values.items():
                family.add_metric(labels, value)
            yield family

    def _of_agent(self) -> Iterator[Series]:
        now = self._read_status()
        identity = (now.version, now.host, now.mode, now.protocol or "unknown")
        yield _gauge("info", "Always 1.", {identity: 1}, "version", "host", "mode", "protocol")
        yield _gauge("ready", "1 if the first sync is done and every router is programmed.", now.ready)
        yield _gauge("live", "0 if the agent is stuck, and needs a restart.", now.live)
        yield _gauge(
            "heartbeat_timestamp_seconds", "When the server last accepted a heartbeat.", now.reported_at or 0
        )
        counts = dict.fromkeys(
            itertools.product((*ComponentType, "floating"), typing.get_args(status.State)), 0
        )
        counts |= collections.Counter((row.kind or "unknown", row.state) for row in now.components)
        yield _gauge("components", "The components on this host, by state.", counts, "kind", "state")
        left_out = {(r.router_id or "", i["kind"], i["id"]) for r in now.components for i in r.left_out}
        by_router = collections.Counter(item[:2] for item in left_out)
        yield _gauge("left_out", "What a tenant asked for, and cannot work.", by_router, "router_id", "kind")
        services = {
            (r.router_id, i["id"]): (i["kind"], i["status"]) for r in now.components for i in r.services
        }
        by_status = collections.Counter(services.values())
        yield _gauge("services", "The services that `status` lists, by status.", by_status, "kind", "status")
        depths = {("fetch",): now.fetch_queue, ("apply",): now.apply_queue}
        yield _gauge("queue_depth", "Components that wait to be fetched or applied.", depths, "queue")
        members = [row for row in now.components if row.ha_state and row.router_id]
        active = {(str(r.router_id),): r.ha_state == "active" for r in members}
        yield _gauge("ha_active", "1 if this host's member of an HA router is active.", active, "router_id")
        tested = {(str(r.router_id),): r.fitness == "fit" for r in members if r.fitness in ("fit", "unfit")}
        yield _gauge(
            "ha_standby_fit",
            "1 if this standby could carry the traffic, 0 if not, and absent if that is unknown.",
            tested,
            "router_id",
        )
        yield _gauge("drained", "1 while the host is drained.", now.drained)
        yield _gauge(
            "ha_drained",
            "The number of drained HA members.",
            sum(row.ha_state == "drained" for row in members),
        )

    def _of_routers(self) -> Iterator[Series]:
        agent, (symptoms, samples) = self._view.agent, self._routers.last or ([], [])
        faults = ((NamespaceId(symptom.namespace or ""), symptom.check) for symptom in symptoms)
        trouble = {("" if name.is_fip else name.owner_id, name, check): 1 for name, check in faults}
        yield _gauge(
            "trouble",
            "1 while a port is off its vlan, the gateway is silent, or conntrack is 80 % full.",
            trouble,
            "router_id",
            "netns",
            "check",
        )
        drops = {
            (s.name.owner_id, s.name, why): n
            for s in samples
            for why, n in boundary.drops(s.counters).items()
        }
        labels = ["router_id", "netns", "reason"]
        yield Series(
            "boundary_dropped_packets",
            "Packets that a router's boundary has dropped.",
            labels,
            drops,
            is_counter=True,
        )
        rows = self._view.loop.ask(lambda: agent.service_rows(agent.tracker.routers))
        for feature in agent.all_features:
            yield from feature.metrics(rows, samples)

    def _of_tunnels(self) -> Iterator[Series]:
        sample = self._tunnels.last
        yield _gauge(
            "tunnel_peers",
            "The number of hosts to which the switch has a tunnel.",
            sample.peers if sample else None,
        )
        text = "1 while a tunnel endpoint is silent, or answers only pings below the mtu."
        yield _gauge(
            "tunnel_peer_trouble", text, dict.fromkeys(sample.faults, 1) if sample else None, "peer", "check"
        )
        text = "1 if the tunnel bridge passes frames, 0 if it has lost flows, and absent if that is unknown."
        yield _gauge("tunnel_flows_ok", text, sample.has_flows if sample else None)

    def _of_host(self) -> Iterator[Series]:
        use, tables = self._host.last or (None, [])
        yield _gauge("conntrack_entries", "Tracked connections in all routers.", use.total if use else None)
        text = "Tracked connections in the namespace that has most."
        yield _gauge("conntrack_fullest_entries", text, use.fullest if use else None)
        yield _gauge(
            "conntrack_limit", "nf_conntrack_max, which holds for each namespace.", use.limit if use else None
        )
        wanted = self._view.loop.ask(lambda: [s.wanted for s in self._view.agent.tracker.slots() if s.wanted])
        layouts = [*(w.layout for w in wanted), *(w.fip_link.layout for w in wanted if w.fip_link)]
        permanent = collections.Counter[int](n.ip.version for layout in layouts for n in layout.neighbours)
        by_family = {(f"ipv{table.version}",): table for table in tables}
        entries = {key: max(table.entries - permanent[table.version], 0) for key, table in by_family.items()}
        yield _gauge(
            "neighbour_entries",
            "The host's ARP or NDP entries that count towards the limit.",
            entries,
            "family",
        )
        yield _gauge(
            "neighbour_limit",
            "gc_thresh3, which all namespaces share.",
            {key: t.limit for key, t in by_family.items()},
            "family",
        )
        overflows = {key: table.overflows for key, table in by_family.items()}
        yield Series(
            "neighbour_overflows",
            "ARP or NDP entries that the kernel refused for lack of room.",
            ["family"],
            overflows,
            is_counter=True,
        )
