"""What is known of routed networks. Where Neutron has a name for a field, it is used."""

import ipaddress
from collections.abc import Mapping

from msgspec import Struct

ROUTER_GATEWAY = "network:router_gateway"
AGENT_GATEWAY = "network:floatingip_agent_gateway"


def compute_owner(availability_zone: str | None) -> str:
    """The device owner of an instance's port. Without a zone it stands for the owners of all zones."""
    return f"compute:{availability_zone or ''}"


def published_name(segment_id: str) -> str:
    """What Neutron calls a segment's resource provider and its Nova aggregate."""
    return f"Neutron segment id {segment_id}"


def _number(address: str) -> int:
    return int(ipaddress.ip_address(address))


class Pool(Struct, frozen=True):
    start: str
    end: str

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError("the pool ends before it starts")

    @property
    def size(self) -> int:
        return _number(self.end) - _number(self.start) + 1

    def holds(self, address: str) -> bool:
        return _number(self.start) <= _number(address) <= _number(self.end)


class SegmentSubnet(Struct, frozen=True):
    id: str
    network_id: str
    cidr: str
    ip_version: int
    segment_id: str | None = None
    service_types: tuple[str, ...] = ()
    allocation_pools: tuple[Pool, ...] = ()
    gateway_ip: str | None = None
    enable_dhcp: bool | None = False
    ipv6_address_mode: str | None = None
    ipv6_ra_mode: str | None = None

    def __post_init__(self) -> None:
        ipaddress.ip_network(self.cidr)

    @property
    def pool_size(self) -> int:
        return sum(pool.size for pool in self.allocation_pools)

    @property
    def stateless(self) -> bool:
        """Its addresses derive from MAC addresses, so it cannot run out."""
        return bool({self.ipv6_address_mode, self.ipv6_ra_mode} & {"slaac", "dhcpv6-stateless"})

    def holds(self, address: str) -> bool:
        return ipaddress.ip_address(address) in ipaddress.ip_network(self.cidr)

    def serves(self, device_owner: str) -> bool:
        if not self.service_types:
            return True
        if device_owner == compute_owner(None):
            return any(service_type.startswith(device_owner) for service_type in self.service_types)
        return device_owner in self.service_types


class Segment(Struct, frozen=True):
    id: str
    network_id: str
    physical_network: str | None = None
    name: str | None = None


class RoutedNetwork(Struct, frozen=True):
    id: str
    subnets: tuple[SegmentSubnet, ...]
    # Needed only to learn of segments that have no subnet.
    segment_ids: tuple[str, ...] = ()
    # Unused pool addresses by subnet. A subnet that is not here is taken to have some.
    free: Mapping[str, int] = {}

    @property
    def routed(self) -> bool:
        return any(subnet.segment_id for subnet in self.subnets)

    def subnets_by_segment(self) -> dict[str, list[SegmentSubnet]]:
        segments: dict[str, list[SegmentSubnet]] = {segment_id: [] for segment_id in self.segment_ids}
        for subnet in self.subnets:
            if subnet.segment_id:
                segments.setdefault(subnet.segment_id, []).append(subnet)
        return segments


class FixedIp(Struct, frozen=True):
    subnet_id: str
    ip_address: str


class Nic(Struct, frozen=True):
    """A port that needs a host, or a request for one."""

    network_id: str
    device_owner: str
    port_id: str | None = None
    # The addresses that the port already has.
    fixed_ips: tuple[FixedIp, ...] = ()
    requested_address: str | None = None
    # Whether Neutron gives it addresses, if it has none, when it is bound.
    allocates: bool = True

    def __str__(self) -> str:
        if self.port_id:
            return f"port {self.port_id}"
        return f"network {self.network_id}" + (
            f" at {self.requested_address}" if self.requested_address else ""
        )


class InstancePort(Struct, frozen=True, rename={"host": "binding:host_id"}):
    id: str
    network_id: str
    fixed_ips: tuple[FixedIp, ...]
    device_owner: str = ""
    device_id: str = ""
    ip_allocation: str | None = None
    host: str | None = None

    def as_nic(self, device_owner: str) -> Nic:
        allocates = self.ip_allocation in (None, "deferred")
        return Nic(self.network_id, device_owner, self.id, self.fixed_ips, allocates=allocates)


class FloatingIp(Struct, frozen=True):
    id: str
    floating_ip_address: str
    floating_network_id: str
    # One with port forwardings has a router and no port.
    router_id: str | None = None
    port_id: str | None = None

    def __post_init__(self) -> None:
        ipaddress.ip_address(self.floating_ip_address)


class SegmentLink(Struct, frozen=True):
    """A segment's Placement aggregates, or why it has none that can be used."""

    aggregates: tuple[str, ...] = ()
    problem: str = ""
