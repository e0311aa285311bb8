"""The hosts on a subnet, which a distributed component must know without asking by ARP."""

import collections
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta
from neutron_lib import constants

from l3agent.model.parsing import MAX_NEIGHBOURS, MAX_PER_PORT, parse, parse_list
from l3agent.model.router import Neighbour
from l3agent.model.values import IP, Mac, Text, Uuid, Value, read_cidr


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
