"""Bytes and packets, each way, for each public IPv4 address."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from l3agent.config.settings import Settings, option
from l3agent.features.feature import Feature, Sample, Series, ServiceRow
from l3agent.routers.component import RouterComponent
from l3agent.state.feature_table import Counter, FilterChain, NamedSet, TablePart
from l3agent.state.namespace import Namespace
from l3agent.state.usage import Count

DIRECTIONS = ("ingress", "egress")


class CounterSettings(Settings):
    counters: bool = option(
        "l3agent",
        False,
        "Count the bytes and packets of each floating IP and gateway.",
        name="traffic_counters",
    )
    metrics: bool = option(
        "l3agent",
        False,
        "Turn traffic_counters on, and serve four series for each address at /metrics.",
        name="traffic_metrics",
    )


def _counter(direction: str, address: str) -> str:
    return f"{direction}_{address}"


def by_address(counters: Mapping[str, Count]) -> Iterator[tuple[str, Count, Count]]:
    """From a namespace's counters: each address, with what came in and what went out."""
    for name, ingress in counters.items():
        direction, _, address = name.partition("_")
        if direction == "ingress":
            yield address, ingress, counters.get(_counter("egress", address), Count())


def table_part(addresses: list[str], external: str) -> TablePart:
    """The counters. They count outside the translation, and leave out what QoS has dropped."""
    ingress = f"iifname {external} counter name ip daddr map @ingress_counters"
    egress = f"oifname {external} counter name ip saddr map @egress_counters"
    return TablePart(
        "traffic counters",
        (
            FilterChain("count_ingress", (ingress,), "prerouting", -164),
            FilterChain("count_egress", (egress,), "postrouting", 111),
        ),
        tuple(
            NamedSet(
                f"{way}_counters",
                "ipv4_addr : counter",
                tuple((a, f'"{_counter(way, a)}"') for a in addresses),
            )
            for way in DIRECTIONS
        ),
        tuple(Counter(_counter(way, address)) for way in DIRECTIONS for address in addresses),
    )


class TrafficCountersFeature(Feature[None]):
    name = "traffic_counters"

    settings_classes = (CounterSettings,)
    settings: CounterSettings

    def is_on(self) -> bool:
        return self.settings.counters or self.settings.metrics

    def extend(self, wanted: Namespace, component: RouterComponent, data: None) -> Namespace:
        nat, router = wanted.nat, component.info.router
        addresses = [ip.address for ip in nat.floating]
        if nat.gateway:
            # Not those of the forwardings themselves, which may be unknown for a while.
            addresses += [ip.floating_ip_address for ip in router.forwarding_ips]
            addresses += filter(None, [nat.gateway.address])
        if not addresses or not nat.external_devices:
            return wanted
        part = table_part(sorted(set(map(str, addresses))), nat.external_devices)
        return wanted.with_table(self.name, [part], provisional=False)

    def show(
        self, wanted: Namespace, component: RouterComponent, data: None, counters: Mapping[str, Count]
    ) -> dict[str, Any]:
        rows = sorted(by_address(counters), key=lambda row: row[0])
        return {"traffic": [dict(zip(("address", *DIRECTIONS), row, strict=True)) for row in rows]}

    def metrics(self, rows: Sequence[tuple[str, ServiceRow]], samples: Sequence[Sample]) -> Iterator[Series]:
        # An address that moves between a router's two components is in both for a moment.
        counts = {
            (sample.name.owner_id, sample.project_id, address, direction): count
            for sample in (samples if self.settings.metrics else ())
            for address, *both in by_address(sample.counters)
            for direction, count in zip(DIRECTIONS, both, strict=True)
        }
        labels = ["router_id", "project_id", "address", "direction"]
        for unit in ("bytes", "packets"):
            values = {key: getattr(count, unit) for key, count in counts.items()}
            yield Series(
                f"address_{unit}",
                f"The {unit} of a floating IP or gateway address, with traffic_metrics.",
                labels,
                values,
                is_counter=True,
            )
