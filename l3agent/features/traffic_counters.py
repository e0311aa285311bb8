"""Bytes and packets, each way, for each public IPv4 address."""

from collections.abc import Iterator, Mapping

from l3agent.features.feature import Feature
from l3agent.model.host import HostSettings
from l3agent.routers.component import RouterComponent
from l3agent.state.feature_table import Counter, FilterChain, NamedSet, TablePart
from l3agent.state.namespace import Namespace
from l3agent.state.usage import Count

DIRECTIONS = ("ingress", "egress")


def _counter(direction: str, address: str) -> str:
    return f"{direction}_{address}"


def by_address(counters: Mapping[str, Count]) -> Iterator[tuple[str, Count, Count]]:
    """From a namespace's counters: each address, with what came in and what went out."""
    for name, ingress in counters.items():
        direction, _, address = name.partition("_")
        if direction == "ingress":
            yield address, ingress, counters.get(_counter("egress", address), Count())


def table_part(addresses: list[str], external: str) -> TablePart:
    """They count outside the translation, and leave out what a QoS limit has dropped."""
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

    @classmethod
    def is_on(cls, host: HostSettings) -> bool:
        return host.traffic_counters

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
