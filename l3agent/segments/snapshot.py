"""What Neutron, Nova and Placement each hold about routed networks, read once for a command."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from keystoneauth1.exceptions import ClientException, EndpointNotFound
from openstack.exceptions import SDKException, ServiceDisabledException, ServiceDiscoveryException

from l3agent.errors import L3AgentError, one_line
from l3agent.segments.decision import choose_link
from l3agent.segments.model import (
    ROUTER_GATEWAY,
    InstancePort,
    RoutedNetwork,
    Segment,
    SegmentLink,
    SegmentSubnet,
    published_name,
)
from l3agent.segments.neutron_api import NetworkAgent, Neutron
from l3agent.segments.nova_apis import Aggregate, Compute, Hypervisor, PlacementApi
from l3agent.segments.rest import Rest


class Cloud:
    """The three APIs behind an openstacksdk connection. None is contacted until it is needed."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @cached_property
    def neutron(self) -> Neutron:
        return Neutron(Rest("Neutron", self._connection.network))

    @cached_property
    def compute(self) -> Compute:
        return Compute(self._connection.compute)

    @cached_property
    def placement(self) -> PlacementApi:
        return PlacementApi(self._connection.placement)


@dataclass(frozen=True)
class Wiring:
    """Neutron's side."""

    networks: Mapping[str, RoutedNetwork]
    # Those of routed networks only.
    segments: Mapping[str, Segment]
    agents: Sequence[NetworkAgent]

    @cached_property
    def physical_networks(self) -> dict[str, set[str]]:
        """By host. Of a host that is not here, Neutron cannot say what it reaches."""
        hosts: dict[str, set[str]] = {}
        for agent in self.agents:
            if (names := agent.physical_networks) is not None:
                hosts.setdefault(agent.host, set()).update(names)
        return hosts

    def reached_by(self, host: str) -> frozenset[str]:
        names = self.physical_networks.get(host, ())
        return frozenset(id for id, segment in self.segments.items() if segment.physical_network in names)

    def hosts_on(self, segment: Segment) -> set[str]:
        return {host for host, names in self.physical_networks.items() if segment.physical_network in names}


@dataclass(frozen=True)
class PublishedSegment:
    """Nova's and Placement's side."""

    hypervisors: Sequence[Hypervisor]
    aggregates: Sequence[Aggregate]
    # Names by UUID.
    providers: Mapping[str, str]
    # For each segment that has a provider, the aggregates which that is in.
    linked: Mapping[str, set[str]]
    # For each aggregate that has to do with a segment, the providers in it.
    members: Mapping[str, set[str]]

    @cached_property
    def nodes(self) -> dict[str, list[str]]:
        """The providers of each compute host."""
        nodes: dict[str, list[str]] = {}
        for hypervisor in self.hypervisors:
            nodes.setdefault(hypervisor.service.host, []).append(hypervisor.id)
        return nodes

    @cached_property
    def aggregate_names(self) -> dict[str, str]:
        return {aggregate.uuid: aggregate.name for aggregate in self.aggregates}

    def own_aggregate(self, segment_id: str) -> Aggregate | None:
        return next((each for each in self.aggregates if each.name == published_name(segment_id)), None)

    def link(self, segment_id: str) -> SegmentLink:
        return choose_link(segment_id, self.linked.get(segment_id), self.aggregate_names)


@dataclass(frozen=True)
class Unread:
    """Why Nova's and Placement's side is unknown."""

    reason: str
    # The cloud has no such service, so nothing is wrong.
    absent: bool


@dataclass(frozen=True)
class Snapshot:
    wiring: Wiring
    published: PublishedSegment
    # The segments whose provider has an IPV4_ADDRESS inventory.
    inventoried: Collection[str] = ()
    ports: Sequence[InstancePort] = ()
    router_hosts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The ids of all segments of all networks, unless only some networks were read.
    all_segments: Collection[str] | None = None
    # With this, `published` is empty and says nothing.
    unread: Unread | None = None


def read_wiring(neutron: Neutron, network_ids: Collection[str] | None = None) -> Wiring:
    """Read these networks, or else all that are routed."""
    subnets: dict[str, list[SegmentSubnet]] = {id: [] for id in network_ids or ()}
    if network_ids is None:
        for subnet in neutron.subnets():
            subnets.setdefault(subnet.network_id, []).append(subnet)
    else:
        subnets = {id: neutron.subnets(network_id=id) for id in network_ids}
    networks, segments = {}, {}
    for id, own in subnets.items():
        if RoutedNetwork(id, tuple(own)).routed:
            found = {segment.id: segment for segment in neutron.segments(network_id=id)}
            if not found:
                raise L3AgentError(
                    f"Neutron shows this user no segment of network {id}: use an administrator"
                )
            segments.update(found)
            networks[id] = RoutedNetwork(
                id, tuple(own), tuple(found), neutron.free_addresses(own, neutron.usage(id))
            )
        elif network_ids is not None:
            networks[id] = RoutedNetwork(id, tuple(own))
    agents = neutron.agents()
    if segments and not agents:
        raise L3AgentError(
            "Neutron shows this user no agents, which tell what hosts reach: use an administrator"
        )
    return Wiring(networks, segments, agents)


def read_published(cloud: Cloud, segment_ids: Collection[str]) -> PublishedSegment:
    aggregates = cloud.compute.aggregates()
    providers = cloud.placement.providers()
    found = {id: cloud.placement.aggregates_of(id) for id in segment_ids if id in providers}
    linked = {id: uuids for id, uuids in found.items() if uuids is not None}
    names = {published_name(id) for id in segment_ids}
    relevant = {each.uuid for each in aggregates if each.name in names}.union(*linked.values())
    members = {uuid: set(cloud.placement.providers(member_of=uuid)) for uuid in relevant}
    return PublishedSegment(cloud.compute.hypervisors(), aggregates, providers, linked, members)


def try_published(cloud: Cloud, segment_ids: Collection[str]) -> PublishedSegment | Unread:
    try:
        return read_published(cloud, segment_ids)
    except (EndpointNotFound, ServiceDisabledException, ServiceDiscoveryException) as error:
        return Unread(one_line(error), absent=True)
    except (L3AgentError, ClientException, SDKException) as error:
        return Unread(one_line(error), absent=isinstance(error.__cause__, EndpointNotFound))


def read_snapshot(cloud: Cloud, network_ids: Collection[str] | None = None) -> Snapshot:
    wiring = read_wiring(cloud.neutron, network_ids)
    found = try_published(cloud, wiring.segments)
    published = PublishedSegment((), (), {}, {}, {}) if isinstance(found, Unread) else found
    routed = [id for id, network in wiring.networks.items() if network.routed]
    ports = [port for id in routed for port in cloud.neutron.ports(network_id=id)]
    router_ids = {port.device_id for port in ports if port.device_owner == ROUTER_GATEWAY}
    all_segments = None
    if network_ids is None and cloud.neutron.has_segments():
        # Read after Placement and Nova, so that a new segment's provider never looks left over.
        all_segments = {segment.id for segment in cloud.neutron.segments()}
    return Snapshot(
        wiring,
        published,
        {id for id in published.linked if cloud.placement.has_address_inventory(id)},
        ports,
        {id: cloud.neutron.router_hosts(id) for id in sorted(router_ids)},
        all_segments,
        found if isinstance(found, Unread) else None,
    )
