"""Routers and ports as the server describes them. Fields keep Neutron's names."""

import collections
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field
from msgspec.structs import replace
from neutron_lib import constants

from l3agent.errors import L3AgentError
from l3agent.model.parsing import (
    MAX_NEIGHBOURS,
    MAX_PER_PORT,
    MAX_PER_ROUTER,
    MAX_PORTS,
    VersionedObject,
    parse,
    parse_list,
)
from l3agent.model.values import IP, Cidr, Label, Mac, Text, Uuid, Value, Version, read_cidr

_PER_PORT = Meta(max_length=MAX_PER_PORT)
_PER_ROUTER = Meta(max_length=MAX_PER_ROUTER)
AddressKind = Literal["floating", "forwarding", "gateway", "agent gateway", "interface", "fixed"]


class Subnet(Value, frozen=True):
    id: Text
    cidr: Cidr
    gateway_ip: IP | None = None
    dns_nameservers: Annotated[tuple[Text, ...], _PER_PORT] = ()
    ipv6_ra_mode: Literal["slaac", "dhcpv6-stateless", "dhcpv6-stateful"] | None = None

    def __post_init__(self) -> None:
        if self.gateway_ip and self.gateway_ip.version != self.cidr.version:
            raise ValueError(f"gateway_ip {self.gateway_ip} is not of the family of {self.cidr}")

    @property
    def is_placeholder(self) -> bool:
        return bool(self.cidr == constants.PROVISIONAL_IPV6_PD_PREFIX)


class SubnetObject(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "Subnet"
    resource_version: ClassVar[str] = "1.1"

    id: Text
    cidr: Cidr
    segment_id: Text | None = None


class FixedIP(Value, frozen=True):
    ip_address: IP
    subnet_id: Text
    prefixlen: int | None = None

    def __post_init__(self) -> None:
        self.ip_address.with_length(self.prefixlen)


class Scopes(Value, frozen=True):
    v4: Uuid | None = field(default=None, name="4")
    v6: Uuid | None = field(default=None, name="6")


class Port(Value, frozen=True):
    id: Uuid
    network_id: Uuid
    mac_address: Mac
    fixed_ips: Annotated[tuple[FixedIP, ...], _PER_PORT]
    admin_state_up: bool = True
    status: Text = "ACTIVE"
    mtu: Annotated[int, Meta(ge=0, le=65535)] | None = None
    subnets: Annotated[tuple[Subnet, ...], _PER_PORT] = ()
    extra_subnets: Annotated[tuple[Subnet, ...], _PER_PORT] = ()
    address_scopes: Scopes = Scopes()
    host: Text | None = field(default=None, name="binding:host_id")
    # The plugin leaves it out.
    created_at: Text | None = None

    def __post_init__(self) -> None:
        versions = {subnet.id: subnet.cidr.version for subnet in self.subnets}
        for fixed in self.fixed_ips:
            if fixed.prefixlen is None and fixed.subnet_id not in versions:
                raise ValueError(f"fixed IP {fixed.ip_address} has neither a prefixlen nor a subnet")
            if versions.get(fixed.subnet_id, fixed.ip_address.version) != fixed.ip_address.version:
                raise ValueError(f"fixed IP {fixed.ip_address} is not of its subnet's family")

    def addresses_by_subnet(self) -> list[tuple[str, Cidr]]:
        """Each usable address with its prefix length, after the id of its subnet."""
        subnets = {subnet.id: subnet for subnet in self.subnets}
        found = []
        for fixed in self.fixed_ips:
            subnet = subnets.get(fixed.subnet_id)
            if subnet is None or not subnet.is_placeholder:
                length = subnet.cidr.length if subnet and fixed.prefixlen is None else fixed.prefixlen
                found.append((fixed.subnet_id, fixed.ip_address.with_length(length)))
        return found

    @property
    def addresses(self) -> list[Cidr]:
        return [address for _, address in self.addresses_by_subnet()]

    def scope(self, version: Version) -> str | None:
        return self.address_scopes.v4 if version == 4 else self.address_scopes.v6


class FloatingIP(Value, frozen=True):
    id: Text
    floating_ip_address: IP
    fixed_ip_address: IP | None = None
    fixed_ip_address_scope: Uuid | None = None
    floating_network_id: Text | None = None
    project_id: Text | None = None
    port_id: Text | None = None
    status: Text | None = None
    qos_policy_id: Text | None = None
    host: Text | None = None
    dest_host: Text | None = None
    dvr_snat_bound: bool | None = None

    def __post_init__(self) -> None:
        for address in (self.floating_ip_address, self.fixed_ip_address):
            if address and address.version != 4:
                raise ValueError(f"{address} is not an IPv4 address")


class ExtraRoute(Value, frozen=True):
    # In the tenant's notation, until `routers.screening` has been through it.
    destination: Label
    nexthop: IP

    @property
    def network(self) -> Cidr:
        return Cidr(self.destination)


class GatewayInfo(Value, frozen=True):
    qos_policy_id: Text | None = None


class Neighbour(Value, frozen=True):
    ip_address: IP
    mac_address: Mac


Ports = Annotated[tuple[Port, ...], Meta(max_length=MAX_PORTS)]
FloatingIPs = Annotated[tuple[FloatingIP, ...], _PER_ROUTER]
Neighbours = Annotated[tuple[Neighbour, ...], Meta(max_length=MAX_NEIGHBOURS)]


class Router(Value, frozen=True):
    id: Uuid
    name: Label | None = None
    project_id: Text | None = None
    revision_number: int | None = None
    admin_state_up: bool = True
    distributed: bool = False
    ha: bool = False
    ha_vr_id: Annotated[int, Meta(ge=0, le=255)] | None = None
    priority: Annotated[int, Meta(ge=1, le=254)] = 50
    enable_snat: bool = True
    enable_ndp_proxy: bool | None = None
    external_gateway_info: GatewayInfo | None = None
    gw_port: Port | None = None
    gw_port_host: Text | None = None
    routes: Annotated[tuple[ExtraRoute, ...], _PER_ROUTER] = ()
    all_interfaces: Ports = field(default=(), name=constants.INTERFACE_KEY)
    snat_interfaces: Ports = field(default=(), name=constants.SNAT_ROUTER_INTF_KEY)
    agent_gateways: Ports = field(default=(), name=constants.FLOATINGIP_AGENT_INTF_KEY)
    ha_interface: Port | None = field(default=None, name=constants.HA_INTERFACE_KEY)
    ha_state: Text | None = field(default=None, name=constants.HA_ROUTER_STATE_KEY)
    floating_ips: FloatingIPs = field(default=(), name=constants.FLOATINGIP_KEY)
    forwarding_ips: FloatingIPs = field(default=(), name=constants.PORT_FORWARDING_FLOATINGIP_KEY)
    # Only the plugin sends these, by subnet id.
    neighbours: Annotated[dict[Text, Neighbours], _PER_ROUTER] | None = field(
        default=None, name="_neighbours"
    )
    # By key, those of `Feature.router_fields` that the reply has.
    feature_fields: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)

    @property
    def interfaces(self) -> list[Port]:
        return [port for port in self.all_interfaces if port.admin_state_up]

    @property
    def replicated_ports(self) -> list[Port]:
        """The ports that every HA member has, and that the server binds to the active one."""
        inner = self.snat_interfaces if self.distributed else self.interfaces
        return [*filter(None, [self.gw_port]), *inner]

    @property
    def agent_gateway(self) -> Port | None:
        """This host's `fg-` port on the router's external network, if the reply has it."""
        network = self.gw_port.network_id if self.gw_port else None
        return next((port for port in self.agent_gateways if port.network_id == network), None)


class _Identified(Value, frozen=True):
    id: Uuid


def parse_router_id(raw: object) -> str:
    return parse(raw, _Identified, "router").id


def parse_router(raw: Any, feature_fields: Mapping[str, Any] | None = None) -> Router:
    """`feature_fields` has the type of each further key that is of use."""
    what = f"router {parse_router_id(raw)}"
    return replace(parse(raw, Router, what), feature_fields=parse_fields(raw, feature_fields or {}, what))


def parse_fields(raw: Mapping[str, Any], types: Mapping[str, Any], what: str) -> dict[str, Any]:
    return {
        key: parse(raw[key], kind, f"{what}: `{key}`")
        for key, kind in types.items()
        if raw.get(key) is not None
    }


class RouterInfo(Value, frozen=True):
    """All that the server has said of one router, for one of its components.

    The router, with what takes further calls to learn. What is missing is unknown, not empty.
    """

    router: Router
    agent_gateway: Port | None = None
    # By subnet id.
    neighbours: dict[str, tuple[Neighbour, ...]] = {}  # noqa: RUF012 (msgspec copies it)
    # By the name of the feature that fetched it.
    features: dict[str, Any] = {}  # noqa: RUF012
    # Those of the external network, if their segments matter.
    external_subnets: tuple[SubnetObject, ...] = ()

    @property
    def neighbour_count(self) -> int:
        return sum(map(len, self.neighbours.values()))

    @property
    def size(self) -> int:
        """About how many kernel objects it takes, without its features."""
        router, neighbours = self.router, self.neighbour_count
        return (
            10 * len(router.all_interfaces) + len(router.floating_ips) + len(router.routes) + neighbours // 4
        )


def find_router(names: Mapping[str, str | None], text: str, if_none: str, remedy: str | None = None) -> str:
    """The id of the one router that has this id, this name or this start of an id."""
    if text in names:
        return text
    # Tenants choose names, so a name must not hide the router whose id it resembles.
    found = sorted(id_ for id_, name in names.items() if text and (name == text or id_.startswith(text)))
    if not found:
        raise L3AgentError(f"{if_none} {text!r}", remedy)
    if len(found) > 1:
        shown = ", ".join(found[:5]) + (", ..." if len(found) > 5 else "")
        raise L3AgentError(f"{text!r} fits {len(found)} routers ({shown})", "give an id")
    return found[0]


class _FixedIP(Value, frozen=True):
    ip_address: IP
    subnet_id: Text


class CloudPort(Value, frozen=True):
    id: Text
    fixed_ips: Annotated[tuple[_FixedIP, ...], Meta(max_length=MAX_PER_PORT)] = ()
    mac_address: Mac | None = None
    name: Label | None = None
    project_id: Text | None = None
    device_id: Label | None = None
    device_owner: Label | None = None
    status: Text | None = None
    admin_state_up: bool = True
    created_at: Text | None = None
    host: Label | None = field(default=None, name="binding:host_id")
    vif_type: Text | None = field(default=None, name="binding:vif_type")

    def subnets_of(self, address: str) -> set[str]:
        return {fixed.subnet_id for fixed in self.fixed_ips if fixed.ip_address == address}


class VmPort(Value, frozen=True):
    id: str
    name: str | None
    project_id: str | None
    # For a VM, its id.
    device_id: str | None
    device_owner: str | None
    host: str | None
    created_at: str | None

    @classmethod
    def of(cls, port: CloudPort) -> "VmPort":
        return cls(**{name: getattr(port, name) or None for name in cls.__struct_fields__})  # type: ignore[arg-type]


class Whereabouts(Value, frozen=True):
    """One match of `l3agent where`. What does not apply, or is unknown, is None."""

    address: str
    kind: AddressKind
    router_id: str | None
    router_name: str | None
    project_id: str | None
    # The host that translates it, or for an address without a floating IP, the one with the gateway.
    host: str | None
    fixed_address: str | None = None
    floating_address: str | None = None
    port: VmPort | None = None


class _AddressPair(Value, frozen=True):
    ip_address: Text
    mac_address: Mac | None = None


class _SubnetPort(Value, frozen=True):
    mac_address: Mac
    device_owner: Text
    fixed_ips: Annotated[tuple[_FixedIP, ...], Meta(max_length=MAX_PER_PORT)]
    allowed_address_pairs: Annotated[tuple[_AddressPair, ...], Meta(max_length=MAX_PER_PORT)] = ()


class _ArpTable(Value, frozen=True):
    ip_address: Text
    mac_address: Mac
    subnet_id: Text


class ArpUpdate(Value, frozen=True):
    router_id: Uuid
    arp_table: _ArpTable

    @property
    def neighbour(self) -> Neighbour | None:
        address = single_host(self.arp_table.ip_address)
        return Neighbour(address, self.arp_table.mac_address) if address else None


def single_host(text: str) -> IP | None:
    """An address pair may be a range. Its hosts are found by ARP."""
    address = read_cidr(text)
    return address.ip if address and not address.host_bits else None


def parse_subnet_ports(raw: object, subnet_id: str) -> tuple[Neighbour, ...]:
    """Read a reply to `get_ports_by_subnet`. A port's own address wins over another's address pair.

    An address pair that several ports have is listed for each.
    """
    what = f"ports of subnet {subnet_id}"
    ports = parse(parse_list(raw, what, MAX_NEIGHBOURS), list[_SubnetPort], what)
    fixed: dict[IP, Mac] = {}
    paired: dict[Neighbour, None] = {}
    for port in sorted(ports, key=lambda port: port.mac_address):
        if port.device_owner in constants.ROUTER_INTERFACE_OWNERS:
            continue
        own = [ip.ip_address for ip in port.fixed_ips if ip.subnet_id == subnet_id]
        fixed.update(dict.fromkeys(own, port.mac_address))
        for pair in port.allowed_address_pairs:
            address = single_host(pair.ip_address)
            if address and own and address.version == own[0].version:
                paired[Neighbour(address, pair.mac_address or port.mac_address)] = None
    pairs = (pair for pair in paired if pair.ip_address not in fixed)
    return (*pairs, *(Neighbour(address, mac) for address, mac in fixed.items()))


def keeping_owners(now: tuple[Neighbour, ...], before: Iterable[Neighbour]) -> tuple[Neighbour, ...]:
    """A virtual IP stays with the port that the server last announced, while that port still has it."""
    claims = collections.Counter(entry.ip_address for entry in now)
    if len(claims) == len(now):
        return now
    kept = {entry for entry in before if claims[entry.ip_address] > 1}.intersection(now)
    settled = {entry.ip_address for entry in kept}
    return tuple(entry for entry in now if entry in kept or entry.ip_address not in settled)
