"""What Neutron, Nova and Placement each hold about routed networks, read once for a command."""

import ipaddress
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from keystoneauth1.exceptions import ClientException, EndpointNotFound
from openstack.exceptions import SDKException, ServiceDisabledException, ServiceDiscoveryException

from l3agent.errors import L3AgentError, one_line
from l3agent.model import agent_modes
from l3agent.segments.decision import choose_link
from l3agent.segments.model import (
    AGENT_GATEWAY,
    ROUTER_GATEWAY,
    FloatingIp,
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

    @cached_property
    def without_live_switch(self) -> set[str]:
        """The hosts whose L2 agents are all down."""
        live = {agent.host for agent in self.agents if agent.alive and agent.physical_networks is not None}
        return self.physical_networks.keys() - live

    @cached_property
    def l3_configurations(self) -> dict[str, dict[str, Any]]:
        """What each host's L3 agent reports."""
        return {agent.host: agent.configurations for agent in self.agents if agent.agent_type == "L3 agent"}

    def announces(self, host: str, network_id: str) -> bool:
        return network_id in (self.l3_configurations.get(host, {}).get("announced_networks") or ())

    def reached_by(self, host: str) -> frozenset[str]:
        names = self.physical_networks.get(host, ())
        return frozenset(id for id, segment in self.segments.items() if segment.physical_network in names)

    def hosts_on(self, segment: Segment) -> set[str]:
        return {host for host, names in self.physical_networks.items() if segment.physical_network in names}


@dataclass(frozen=True)
class FloatingIps:
    """Floating IPs of routed networks, and where they are held: at `fg-`, or at their router's `qg-`."""

    wiring: Wiring
    ips: Sequence[FloatingIp]
    # The subnets of the external ports: by router id for `qg-`, and by host and network for `fg-`.
    holders: Mapping[str | tuple[str, str], Collection[str]]
    router_hosts: Mapping[str, Sequence[str]]
    distributed_routers: Collection[str] = ()
    port_hosts: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def segment_ids(self) -> dict[str, str | None]:
        """By floating IP. One whose subnet is newer than the wiring is missing."""
        found: dict[str, str | None] = {}
        for network in self.wiring.networks.values():
            ranges = [(ipaddress.ip_network(subnet.cidr), subnet.segment_id) for subnet in network.subnets]
            for ip in (ip for ip in self.ips if ip.floating_network_id == network.id):
                address = ipaddress.ip_address(ip.floating_ip_address)
                found.update((ip.id, segment_id) for cidr, segment_id in ranges if address in cidr)
        return found

    def unserved_on(
        self, ip: FloatingIp, *, port_host: str | None = None, router_host: str | None = None
    ) -> list[str]:
        """The hosts that hold it, and neither are on its segment nor announce it.

        The keywords ask what would be if its port, or its router, were elsewhere.
        """
        wiring, network, router = self.wiring, ip.floating_network_id, ip.router_id or ""
        port_host = port_host or self.port_hosts.get(ip.port_id or "", "")
        mode = agent_modes.reported_in(wiring.l3_configurations.get(port_host, {}))
        if router in self.distributed_routers and agent_modes.has_fip_namespaces(mode):
            hosts, own = [] if router_host else [port_host], self.holders.get((port_host, network), ())
        else:
            hosts = [router_host] if router_host else list(self.router_hosts.get(router, ()))
            own = self.holders.get(router, ())
        # A port that has no address on a segment is on one that its host reaches.
        held = {s.segment_id for s in wiring.networks[network].subnets if s.id in own and s.segment_id}
        return [
            host
            for host in hosts
            if ip.id in self.segment_ids
            and (held or host in wiring.physical_networks)
            and self.segment_ids[ip.id] not in (held or wiring.reached_by(host))
            and not wiring.announces(host, network)
        ]

    def dead(self, **place: str) -> list[FloatingIp]:
        """Takes the keywords of `unserved_on`. One on no segment may have another BGP speaker."""
        return [ip for ip in self.ips if self.segment_ids.get(ip.id) and self.unserved_on(ip, **place)]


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
    floating_ips: FloatingIps | None = None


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
    return Wiring(networks, segments, neutron.agents())


def read_floating_ips(
    neutron: Neutron,
    ips: Sequence[FloatingIp],
    wiring: Wiring | None = None,
    router_hosts: Mapping[str, Sequence[str]] | None = None,
) -> FloatingIps:
    """Keeps those of routed networks. What the caller has read already is not read again."""
    wiring = wiring or read_wiring(neutron, {ip.floating_network_id for ip in ips})
    ips = [ip for ip in ips if wiring.networks[ip.floating_network_id].routed]
    holders: dict[str | tuple[str, str], set[str]] = {}
    for network_id in sorted({ip.floating_network_id for ip in ips}):
        for port in neutron.ports(network_id=network_id, device_owner=[ROUTER_GATEWAY, AGENT_GATEWAY]):
            key = port.device_id if port.device_owner == ROUTER_GATEWAY else (port.host or "", network_id)
            holders.setdefault(key, set()).update(fixed.subnet_id for fixed in port.fixed_ips)
    routers = sorted({ip.router_id for ip in ips if ip.router_id})
    distributed = neutron.distributed_routers(routers)
    return FloatingIps(
        wiring,
        sorted(ips, key=lambda ip: ip.floating_ip_address),
        holders,
        router_hosts or {id: neutron.router_hosts(id) for id in routers},
        distributed,
        neutron.port_hosts(ip.port_id for ip in ips if ip.port_id and ip.router_id in distributed),
    )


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
    router_hosts = {id: cloud.neutron.router_hosts(id) for id in sorted(router_ids)}
    external = sorted({port.network_id for port in ports if port.device_owner == ROUTER_GATEWAY})
    ips = [ip for id in external for ip in cloud.neutron.floating_ips(floating_network_id=id)]
    all_segments = None
    if network_ids is None and cloud.neutron.has_segments():
        # Read after Placement and Nova, so that a new segment's provider never looks left over.
        all_segments = {segment.id for segment in cloud.neutron.segments()}
    return Snapshot(
        wiring,
        published,
        {id for id in published.linked if cloud.placement.has_address_inventory(id)},
        ports,
        router_hosts,
        all_segments,
        found if isinstance(found, Unread) else None,
        read_floating_ips(cloud.neutron, ips, wiring, router_hosts),
    )
