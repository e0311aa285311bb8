"""Any port as the server describes it, and the neighbours that a subnet's ports make."""

import collections
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, field
from neutron_lib import constants

from l3agent.model.parsing import MAX_NEIGHBOURS, MAX_PER_PORT, parse, parse_list
from l3agent.model.router import Neighbour
from l3agent.model.values import IP, Label, Mac, Text, Uuid, Value, read_cidr

AddressKind = Literal["floating", "forwarding", "gateway", "agent gateway", "interface", "fixed"]


class _FixedIP(Value, frozen=True):
    ip_address: IP
    subnet_id: Text


class CloudPort(Value, frozen=True):
    id: Text
    fixed_ips: Annotated[tuple[_FixedIP, ...], Meta(max_length=MAX_PER_PORT)] = ()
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
