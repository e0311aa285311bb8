"""Port forwardings in the NAT table: how they are written, and how they are read back while unknown."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from l3agent.dataplane.nftables.table import Elements, Table
from l3agent.model.values import decode_text
from l3agent.state.nat import Forwarding, NatAndScopes

PROTOCOLS = {"tcp": 6, "udp": 17, "dccp": 33, "sctp": 132, "udplite": 136}
# Single ports, and short shifted ranges port by port.
_PORTS = "forwarded_ports"
# Ranges that keep their ports, and ranges to one port.
_RANGES, _FUNNELS = "forwarded_ranges", "funnelled_ranges"
# Long shifted ranges. Each has a chain, and this map only records them for the next pass.
_SHIFTS = "shifted_ranges"
FORWARDING_MAPS = _PORTS, _RANGES, _FUNNELS, _SHIFTS

_PROTOCOL_NAMES = {str(number): name for name, number in PROTOCOLS.items()}
_FORWARDED = re.compile(r"(\S+) \. (\d+) \. (\d+)(?:-(\d+))? : (\S+)(?: \. (\d+))?")


def _shifting_rule(table: Table, item: Forwarding) -> str:
    """Add the chain that translates a long shifted range, and return the rule that leads there."""
    protocol = f"ip protocol {PROTOCOLS[item.protocol]}"
    chain = f"shift_{item.address}_{item.protocol}_{item.first}"
    rules = [
        f"{protocol} th dport & {mask} == {value} dnat ip to {item.target} : th dport ^ {mask}"
        for mask, value in item.xor_rules
    ]
    table.add_chain(chain, "", rules)
    return f"ip daddr {item.address} {protocol} th dport {item.first}-{item.last} goto {chain}"


def forwarding_rules(table: Table, wanted: NatAndScopes) -> list[str]:
    maps: dict[str, Elements] = {name: {} for name in FORWARDING_MAPS}
    rules = []
    for item in wanted.forwardings or ():
        service = f"{item.address} . {PROTOCOLS[item.protocol]}"
        if item.xor_rules:
            maps[_SHIFTS][f"{service} . {item.first}-{item.last}"] = f"{item.target} . {item.target_port}"
            rules.append(_shifting_rule(table, item))
        elif item.first == item.last or item.is_shifted:
            for port in range(item.first, item.last + 1):
                maps[_PORTS][f"{service} . {port}"] = f"{item.target} . {item.port_for(port)}"
        elif item.one_to_one:
            maps[_RANGES][f"{service} . {item.first}-{item.last}"] = item.target
        else:
            maps[_FUNNELS][f"{service} . {item.first}-{item.last}"] = f"{item.target} . {item.target_port}"
    # nftables 1.0.6 cannot look `meta l4proto` up in a map of ranges, hence `ip protocol`.
    with_ports = f"ip protocol {{ {', '.join(_PROTOCOL_NAMES)} }}"
    for name, elements in maps.items():
        if elements:
            target = "ipv4_addr" if name == _RANGES else "ipv4_addr . inet_service"
            kind = f"ipv4_addr . inet_proto . inet_service : {target}"
            table.add_set(name, kind, elements, interval=name != _PORTS)
        if elements and name != _SHIFTS:
            rules.append(f"{with_ports} dnat ip to ip daddr . ip protocol . th dport map @{name}")
    return rules


def _forwardings_in(table: Table) -> Iterator[dict[str, Any]]:
    for name in FORWARDING_MAPS:
        for key, value in table.elements.get(name, {}).items():
            if match := _FORWARDED.fullmatch(f"{key} : {value}"):
                address, protocol, first, last, target, port = match.groups()
                yield {
                    "address": address,
                    "protocol": _PROTOCOL_NAMES.get(protocol),
                    "first": first,
                    "last": last or first,
                    "target": target,
                    "target_port": port or first,
                    "one_to_one": name in (_RANGES, _SHIFTS),
                }


def read_back(table: Table) -> tuple[Forwarding, ...]:
    """Anybody may have written to the kernel, so what is no forwarding is left out."""
    found = []
    for candidate in _forwardings_in(table):
        with contextlib.suppress(msgspec.ValidationError):
            found.append(msgspec.convert(candidate, Forwarding, strict=False, dec_hook=decode_text))
    return tuple(found)
