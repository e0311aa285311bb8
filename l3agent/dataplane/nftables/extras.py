"""The extensions' share of the table: how it is written, and how it is read back while it is unknown."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from l3agent.dataplane.nftables.table import Elements, Object, Table
from l3agent.model.values import IP, decode_text
from l3agent.state.nat import Forwarding, Helper, Limit, NatAndScopes

T = TypeVar("T")

# The protocols that have ports.
PROTOCOLS = {"tcp": 6, "udp": 17, "dccp": 33, "sctp": 132, "udplite": 136}
# Single ports, and shifted ranges port by port; ranges that keep their ports; ranges to one port.
_PORTS, _RANGES, _FUNNELS = FORWARDING_MAPS = "forwarded_ports", "forwarded_ranges", "funnelled_ranges"
NDP_SUBNETS = "ndp_subnets"
_NDP_PUBLISHED = "ndp_published"

_PROTOCOL_NAMES = {str(number): name for name, number in PROTOCOLS.items()}
_FORWARDED = re.compile(r"(\S+) \. (\d+) \. (\d+)(?:-(\d+))? : (\S+)(?: \. (\d+))?")
_LIMIT = re.compile(r"rate over (\d+) bytes/second burst (\d+) bytes;")
_HELPER = re.compile(r"helper_([a-z]+)_(.+)")


def forwarding_rules(table: Table, wanted: NatAndScopes) -> list[str]:
    maps: dict[str, Elements] = {name: {} for name in FORWARDING_MAPS}
    for item in wanted.forwardings or ():
        service = f"{item.address} . {PROTOCOLS[item.protocol]}"
        if item.first == item.last or (item.one_to_one and item.first != item.target_port):
            for port in range(item.first, item.last + 1):
                maps[_PORTS][f"{service} . {port}"] = f"{item.target} . {item.port_for(port)}"
        elif item.one_to_one:
            maps[_RANGES][f"{service} . {item.first}-{item.last}"] = item.target
        else:
            maps[_FUNNELS][f"{service} . {item.first}-{item.last}"] = f"{item.target} . {item.target_port}"
    rules = []
    # nftables 1.0.6 cannot look `meta l4proto` up in a map of ranges, hence `ip protocol`.
    with_ports = f"ip protocol {{ {', '.join(_PROTOCOL_NAMES)} }}"
    for name, elements in maps.items():
        if elements:
            target = "ipv4_addr" if name == _RANGES else "ipv4_addr . inet_service"
            kind = f"ipv4_addr . inet_proto . inet_service : {target}"
            table.add_set(name, kind, elements, interval=name != _PORTS)
            rules.append(f"{with_ports} dnat ip to ip daddr . ip protocol . th dport map @{name}")
    return rules


def limit_declaration(bytes_per_second: int, burst: int) -> str:
    return f"rate over {bytes_per_second} bytes/second burst {burst} bytes;"


def limit_rules(table: Table, wanted: NatAndScopes, direction: str, external: str | None) -> list[str]:
    limits = [limit for limit in wanted.limits or () if limit.direction == direction]
    if not limits or not external:
        return []
    elements: Elements = {}
    for limit in limits:
        # The kernel cannot change a limit, so another rate needs another name.
        name = f"{direction}_{limit.address}_{limit.bytes_per_second}_{limit.extra_burst}"
        table.objects[name] = Object("limit", limit_declaration(limit.bytes_per_second, limit.extra_burst))
        elements[limit.address] = f'"{name}"'
    table.add_set(f"{direction}_limits", "ipv4_addr : limit", elements)
    device, address = ("iifname", "daddr") if direction == "ingress" else ("oifname", "saddr")
    return [f"{device} {external} limit name ip {address} map @{direction}_limits drop"]


def helper_declaration(name: str, protocol: str) -> str:
    return f'type "{name}" protocol {protocol};'


def helper_rules(table: Table, wanted: NatAndScopes) -> list[str]:
    rules = []
    for helper in wanted.helpers or ():
        name = f"helper_{helper.protocol}_{helper.name}"
        if name not in table.objects:
            table.objects[name] = Object("ct helper", helper_declaration(helper.name, helper.protocol))
            table.add_set(name, "inet_service", {})
            rules.append(f'{helper.protocol} dport @{name} ct helper set "{name}"')
        table.elements[name][str(helper.port)] = ""
    return rules


def ndp_rules(table: Table, wanted: NatAndScopes, gateway: str) -> list[str]:
    if wanted.ndp is None:
        return []
    subnets = {subnet.network.removesuffix("/128"): "" for subnet in wanted.ndp.subnets}
    table.add_set(NDP_SUBNETS, "ipv6_addr", subnets, interval=True)
    table.add_set(_NDP_PUBLISHED, "ipv6_addr", dict.fromkeys(wanted.ndp.published or (), ""))
    return [f"iifname {gateway} ip6 daddr @{NDP_SUBNETS} ip6 daddr != @{_NDP_PUBLISHED} drop"]


def _valid(kind: type[T], candidates: Iterable[object]) -> tuple[T, ...]:
    """Anybody may have written to the kernel."""
    found = []
    for candidate in candidates:
        with contextlib.suppress(msgspec.ValidationError):
            found.append(msgspec.convert(candidate, kind, strict=False, dec_hook=decode_text))
    return tuple(found)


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
                    "one_to_one": port is None,
                }


def _limits_in(table: Table) -> Iterator[dict[str, Any]]:
    for direction in ("ingress", "egress"):
        for address, name in table.elements.get(f"{direction}_limits", {}).items():
            limit = table.objects.get(name.strip('"'))
            if limit and (match := _LIMIT.fullmatch(limit.declaration)):
                rates = {"bytes_per_second": match[1], "extra_burst": match[2]}
                yield {"address": str(address), "direction": direction, **rates}


def _helpers_in(table: Table) -> Iterator[dict[str, Any]]:
    for name in sorted(table.elements):
        if match := _HELPER.fullmatch(name):
            yield from ({"name": match[2], "protocol": match[1], "port": p} for p in table.elements[name])


def completed(wanted: NatAndScopes, present: Table) -> NatAndScopes:
    """Fill in what is unknown from what the kernel has."""
    if wanted.forwardings is None:
        wanted = replace(wanted, forwardings=_valid(Forwarding, _forwardings_in(present)))
    if wanted.limits is None:
        wanted = replace(wanted, limits=_valid(Limit, _limits_in(present)))
    if wanted.helpers is None:
        helpers = sorted(_valid(Helper, _helpers_in(present)), key=lambda item: (item.name, item.protocol))
        wanted = replace(wanted, helpers=tuple(helpers))
    if wanted.ndp and wanted.ndp.published is None:
        addresses = _valid(IP, map(str, present.elements.get(_NDP_PUBLISHED, ())))
        published = tuple(address for address in addresses if address.version == 6)
        wanted = replace(wanted, ndp=replace(wanted.ndp, published=published))
    return wanted
