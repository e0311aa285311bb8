"""The metrics that are read from each router's namespace: signs of trouble, and traffic."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from l3agent.admin import inventory
from l3agent.agent.core.pacing import Retries
from l3agent.features import traffic_counters
from l3agent.features.connection_limits import REFUSED
from l3agent.model.namespace_id import NamespaceId
from l3agent.state import boundary
from l3agent.state.diagnostics import Symptom
from l3agent.state.usage import Count

_SAMPLE_SECONDS = 60

# With each namespace's project.
_Sample = tuple[list[Symptom], dict[NamespaceId, dict[str, Count]], dict[NamespaceId, str]]


class RouterMetrics(Collector):
    def __init__(self, source: inventory.Inventory) -> None:
        self._source, self._view = source, source.view
        self._sampling = Retries(self._view.loop, "Sampling the routers", self.sample)
        self._sample: _Sample = [], {}, {}

    def sample(self) -> None:
        """It repeats on the loop, so that a scrape never waits for the dataplane."""
        places, dataplane = self._source.on_the_loop(), self._view.dataplane

        def read() -> _Sample:
            projects = {p.wanted.name: p.info.router.project_id or "" for p in places if p.info}
            counters = dataplane.counters(list(projects))
            return dataplane.symptoms(inventory.watchpoints(places)), counters, projects

        self._view.loop.submit(read, self._sampled, self._not_sampled)

    def _sampled(self, sample: _Sample) -> None:
        self._sample = sample
        self._sampling.succeeded()
        self._sampling.timer.start(min(_SAMPLE_SECONDS, self._view.settings.drift_check_interval))

    def _not_sampled(self, error: Exception) -> None:
        self._sample = [], {}, {}
        self._sampling.failed(error)

    def collect(self) -> Iterator[Metric]:
        symptoms, counters, projects = self._sample
        trouble = GaugeMetricFamily(
            "l3agent_trouble", "1 while a check fails.", labels=["router_id", "netns", "check"]
        )
        for name, check in sorted({(symptom.name, symptom.check) for symptom in symptoms}):
            trouble.add_metric(["" if name.is_fip else name.owner_id, name, check], 1)
        refused = CounterMetricFamily(
            "l3agent_refused_connections", "By the limits.", labels=["router_id", "netns"]
        )
        dropped = CounterMetricFamily(
            "l3agent_boundary_dropped_packets",
            "At a router's boundary.",
            labels=["router_id", "netns", "reason"],
        )
        labels = ["router_id", "project_id", "address", "direction"]
        sizes = CounterMetricFamily("l3agent_address_bytes", "Of a floating IP or gateway.", labels=labels)
        packets = CounterMetricFamily(
            "l3agent_address_packets", "Of a floating IP or gateway.", labels=labels
        )
        # An address that moves between a router's two components is in both for a moment.
        counts: dict[tuple[str, ...], Count] = {}
        for name, counted in counters.items():
            if REFUSED in counted and counted[REFUSED].packets:
                refused.add_metric([name.owner_id, name], counted[REFUSED].packets)
            for reason, number in boundary.drops(counted).items():
                dropped.add_metric([name.owner_id, name, reason], number)
            for address, *both in (
                traffic_counters.by_address(counted) if self._view.settings.traffic_metrics else ()
            ):
                for direction, count in zip(traffic_counters.DIRECTIONS, both, strict=True):
                    counts[name.owner_id, projects[name], address, direction] = count
        for key, count in counts.items():
            sizes.add_metric(key, count.bytes)
            packets.add_metric(key, count.packets)
        yield from (trouble, refused, dropped, sizes, packets)
