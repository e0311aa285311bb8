"""The hosts on a subnet, which a distributed component must know without asking by ARP."""

from typing import Annotated

from msgspec import Meta
from neutron_lib import constants

from l3agent.model.parsing import MAX_NEIGHBOURS, MAX_PER_PORT, parse, parse_list
from l3agent.model.router import Neighbour
from l3agent.model.values import IP, Cidr, Mac, Text, Uuid, Value


class _FixedIP(Value, frozen=True):
    ip_address: IP
    subnet_id: Text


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
        address = _single_host(self.arp_table.ip_address)
        return Neighbour(address, self.arp_table.mac_address) if address else None


def _single_host(text: str) -> IP | None:
    """Tenants write address pairs: one may be a range, or in a notation that only netaddr reads."""
    try:
        address = Cidr(text)
    except ValueError:
        return None
    return None if address.host_bits else address.ip


def parse_subnet_ports(raw: object, subnet_id: str) -> tuple[Neighbour, ...]:
    """Read a reply to `get_ports_by_subnet`. A port's own address wins over another's address pair."""
    what = f"ports of subnet {subnet_id}"
    ports = parse(parse_list(raw, what, MAX_NEIGHBOURS), list[_SubnetPort], what)
    fixed: dict[IP, Mac] = {}
    paired: dict[IP, Mac] = {}
    for port in sorted(ports, key=lambda port: port.mac_address):
        if port.device_owner in constants.ROUTER_INTERFACE_OWNERS:
            continue
        own = [ip.ip_address for ip in port.fixed_ips if ip.subnet_id == subnet_id]
        fixed.update(dict.fromkeys(own, port.mac_address))
        for pair in port.allowed_address_pairs:
            address = _single_host(pair.ip_address)
            if address and own and address.version == own[0].version:
                paired[address] = pair.mac_address or port.mac_address
    return tuple(Neighbour(address, mac) for address, mac in (paired | fixed).items())


def parse_arp_update(raw: object) -> ArpUpdate:
    return parse(raw, ArpUpdate, "ARP update")
