"""Gather what a decision needs, with few calls."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, TypeVar

from l3agent.segments.decision import SegmentDecision, choose_link, decide
from l3agent.segments.model import Nic, RoutedNetwork, SegmentLink, SegmentSubnet
from l3agent.segments.neutron_api import Neutron
from l3agent.segments.placement_api import PlacementApi

T = TypeVar("T")

# Neutron publishes a new segment a moment after it is made, and requests should not wait long for that.
MISSING_LINK_SECONDS = 5


class _Expiring(Generic[T]):
    """Threads may share it: at worst two of them fetch the same thing."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: dict[str, tuple[float, T]] = {}

    def get(self, key: str) -> T | None:
        entry = self._entries.get(key)
        return entry[1] if entry and self._clock() < entry[0] else None

    def put(self, key: str, value: T, until: float) -> None:
        now = self._clock()
        kept = {key: entry for key, entry in self._entries.copy().items() if now < entry[0]}
        self._entries = {**kept, key: (until, value)}


class Resolver:
    """Remembers routed networks' subnets and segments' aggregates, and never ports or free addresses."""

    def __init__(self, cache_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._cache_seconds = cache_seconds
        self._clock = clock
        self._subnets = _Expiring[tuple[SegmentSubnet, ...]](clock)
        self._links = _Expiring[SegmentLink](clock)

    def decide(
        self,
        nics: Sequence[Nic],
        neutron: Neutron,
        placement: PlacementApi,
        aggregate_names: Callable[[], Mapping[str, str]],
    ) -> SegmentDecision:
        networks = {
            id: self._network(id, [nic for nic in nics if nic.network_id == id], neutron)
            for id in dict.fromkeys(nic.network_id for nic in nics)
        }
        segments = decide(nics, networks).segments
        return decide(nics, networks, self._links_of(segments, placement, aggregate_names))

    def _network(self, id: str, nics: Sequence[Nic], neutron: Neutron) -> RoutedNetwork:
        remembered = self._subnets.get(id)
        network = RoutedNetwork(id, remembered or self._read_subnets(id, neutron))
        if not network.routed:
            return network
        known = {subnet.id for subnet in network.subnets}
        if all(nic.fixed_ips for nic in nics):
            if remembered and any(ip.subnet_id not in known for nic in nics for ip in nic.fixed_ips):
                return RoutedNetwork(id, self._read_subnets(id, neutron))
            return network

        # This also names the network's subnets, at a small part of the cost of listing them.
        usage = neutron.usage(id)
        subnets = network.subnets
        if remembered and (usage is None or usage.keys() != known):
            subnets = self._read_subnets(id, neutron)
        segments = []
        if any(not nic.allocates and not nic.fixed_ips for nic in nics):
            segments = neutron.segments(network_id=id)
        return RoutedNetwork(
            id, subnets, tuple(s.id for s in segments), neutron.free_addresses(subnets, usage)
        )

    def _read_subnets(self, id: str, neutron: Neutron) -> tuple[SegmentSubnet, ...]:
        started = self._clock()
        subnets = tuple(neutron.subnets(network_id=id))
        # "Not routed" lifts every restriction, so that answer is never reused.
        self._subnets.put(
            id, subnets, started + (self._cache_seconds if RoutedNetwork(id, subnets).routed else 0)
        )
        return subnets

    def _links_of(
        self,
        segments: Collection[str],
        placement: PlacementApi,
        aggregate_names: Callable[[], Mapping[str, str]],
    ) -> dict[str, SegmentLink]:
        links = {id: link for id in segments if (link := self._links.get(id))}
        if len(links) == len(segments):
            return links
        started = self._clock()
        names = aggregate_names()
        for id in sorted(set(segments) - links.keys()):
            link = links[id] = choose_link(id, placement.aggregates_of(id), names)
            seconds = (
                self._cache_seconds if link.aggregates else min(self._cache_seconds, MISSING_LINK_SECONDS)
            )
            self._links.put(id, link, started + seconds)
        return links
