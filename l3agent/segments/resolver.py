"""Gather what a decision needs, with few calls."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence

from l3agent.segments.decision import SegmentDecision, choose_link, decide
from l3agent.segments.model import Nic, RoutedNetwork, SegmentLink, SegmentSubnet
from l3agent.segments.neutron_api import Neutron
from l3agent.segments.nova_apis import PlacementApi

# Neutron publishes a new segment a moment after it is made, and requests should not wait long for that.
MISSING_LINK_SECONDS = 5


class Resolver:
    """Remembers routed networks' subnets and segments' aggregates, and never ports or free addresses."""

    def __init__(self, cache_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._cache_seconds = cache_seconds
        self._clock = clock
        # Each with the time until which it holds. Threads may share them: at worst two fetch the same thing.
        self._subnets: dict[str, tuple[float, tuple[SegmentSubnet, ...]]] = {}
        self._links: dict[str, tuple[float, SegmentLink]] = {}

    def decide(
        self,
        nics: Sequence[Nic],
        neutron: Neutron,
        placement: PlacementApi,
        aggregate_names: Callable[[], Mapping[str, str]],
    ) -> SegmentDecision:
        now = self._clock()
        self._subnets = {id: entry for id, entry in self._subnets.copy().items() if now < entry[0]}
        self._links = {id: entry for id, entry in self._links.copy().items() if now < entry[0]}
        networks = {
            id: self._network(id, [nic for nic in nics if nic.network_id == id], neutron)
            for id in dict.fromkeys(nic.network_id for nic in nics)
        }
        segments = decide(nics, networks).segments
        return decide(nics, networks, self._links_of(segments, placement, aggregate_names))

    def _network(self, id: str, nics: Sequence[Nic], neutron: Neutron) -> RoutedNetwork:
        _, remembered = self._subnets.get(id, (0, ()))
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
        self._subnets[id] = (
            started + (self._cache_seconds if RoutedNetwork(id, subnets).routed else 0),
            subnets,
        )
        return subnets

    def _links_of(
        self,
        segments: Collection[str],
        placement: PlacementApi,
        aggregate_names: Callable[[], Mapping[str, str]],
    ) -> dict[str, SegmentLink]:
        links = {id: entry[1] for id in segments if (entry := self._links.get(id))}
        if len(links) == len(segments):
            return links
        started = self._clock()
        names = aggregate_names()
        for id in sorted(set(segments) - links.keys()):
            link = links[id] = choose_link(id, placement.aggregates_of(id), names)
            seconds = (
                self._cache_seconds if link.aggregates else min(self._cache_seconds, MISSING_LINK_SECONDS)
            )
            self._links[id] = started + seconds, link
        return links
