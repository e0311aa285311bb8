"""Our main table: NAT, port forwardings, address scopes and the boundary. See docs/design/nftables.md."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from l3agent.dataplane.nftables.table import (
    COUNTER,
    DEFAULT_SOURCE,
    FLOATING_SOURCES,
    FLOATING_TARGETS,
    HAIRPIN_SOURCE,
    STOCK_MARK,
    STOCK_MARKS,
    YIELD_TO_STOCK,
    Elements,
    Set,
    Table,
    scope_name,
)
from l3agent.model.values import Cidr, Version, decode_text
from l3agent.state.boundary import Boundary, DropReason, counter_name
from l3agent.state.feature_table import IP_HEADERS
from l3agent.state.nat import GATEWAY_DEVICES, Forwarding, MetadataRules, NatAndScopes
from l3agent.state.network import ROUTER_MARKS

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
# Its verdict depends on what else has been sent lately, so `trace` leaves it out.
NEIGHBOUR_CHAIN = "limit_neighbours"
_HA_DEVICES = '"ha-*"'
_TRUSTED = "trusted_sources"
# Before Linux 6.5 a map cannot be used as a set, so this repeats the keys of `floating_sources`.
_FLOATING = "floating_fixed_ips"
_IS_FIRST_PACKET = "ct status & confirmed == 0"
_IPV4 = "2"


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


def read_forwardings(table: Table) -> tuple[Forwarding, ...]:
    """Anybody may have written to the kernel, so what is no forwarding is left out."""
    found = []
    for candidate in _forwardings_in(table):
        with contextlib.suppress(msgspec.ValidationError):
            found.append(msgspec.convert(candidate, Forwarding, strict=False, dec_hook=decode_text))
    return tuple(found)


def _drop(table: Table, reason: DropReason) -> str:
    """Declare the reason's counter, and return the statements that count a packet and drop it."""
    table.objects[counter_name(reason)] = COUNTER
    return f'counter name "{counter_name(reason)}" drop'


def _add_prefixes(table: Table, name: str, version: Version, prefixes: Iterable[Cidr]) -> None:
    elements = {str(cidr if cidr.host_bits else cidr.ip): "" for cidr in prefixes}
    table.add_set(name, f"ipv{version}_addr", elements, interval=True)


def _routed_scope(wanted: NatAndScopes) -> str | None:
    """The set of the devices that the outside may route to, if there are any."""
    scope = wanted.external_scope
    return f"@{scope_name(4, scope.number)}" if scope and scope.number else None


def _from_outside(table: Table, wanted: NatAndScopes) -> None:
    """The chain for IPv4 that comes in behind SNAT and has not been translated."""
    _add_prefixes(table, _TRUSTED, 4, wanted.boundary.trusted_sources)
    rules = ["ct state related accept", "ct status expected accept", f"ip saddr @{_TRUSTED} accept"]
    rules += (f"{match} accept" for match in wanted.boundary.admitted_in)
    if routed := _routed_scope(wanted):
        rules.append(f"oifname {routed} accept")
    table.add_chain("from_outside", "", [*rules, _drop(table, "unsolicited")])


def _to_outside(table: Table, wanted: NatAndScopes) -> None:
    """The chain for IPv4 that goes out and has no translation. Only a first packet can still get one."""
    drop = _drop(table, "untranslated")
    table.add_set(_FLOATING, "ipv4_addr", {ip.fixed: "" for ip in wanted.floating})
    rules = [f"{match} accept" for match in wanted.boundary.admitted_out]
    rules.append(f"ct state invalid ip saddr @{_FLOATING} {drop}")
    if wanted.boundary.behind_snat:
        if routed := _routed_scope(wanted):
            rules.append(f"iifname {routed} accept")
        rules.append(f"ct direction reply ip daddr @{_TRUSTED} accept")
        if wanted.boundary.needs_syn:
            rules.append(f"{_IS_FIRST_PACKET} ip saddr @{_FLOATING} accept")
            rules.append(f"tcp flags & (syn | ack) != syn {drop}")
        rules += f"{_IS_FIRST_PACKET} accept", drop
    table.add_chain("to_outside", "", rules)


def _boundary_forward(table: Table, wanted: NatAndScopes) -> None:
    rules: list[str] = []
    if wanted.boundary.ha_networks:
        rules += (f"{side} {_HA_DEVICES} {_drop(table, 'ha_network')}" for side in ("iifname", "oifname"))
    if external := wanted.external_devices:
        if wanted.gateway:
            rules.append(f"iifname {external} oifname {external} {_drop(table, 'relayed')}")
        rules += "ct status snat,dnat accept", "meta nfproto ipv6 accept", YIELD_TO_STOCK
        if wanted.boundary.behind_snat:
            _from_outside(table, wanted)
            rules.append(f"iifname {external} goto from_outside")
        _to_outside(table, wanted)
        rules.append(f"oifname {external} goto to_outside")
    table.add_chain("boundary_forward", "filter hook forward priority -12", rules)


def _boundary_local(table: Table, wanted: NatAndScopes) -> None:
    """The chains for what is sent to the router itself, and by it."""
    boundary = wanted.boundary
    rules: list[str] = []
    if boundary.ha_networks:
        drop = _drop(table, "ha_network")
        _add_prefixes(table, "ha_networks", 4, boundary.ha_networks)
        table.add_set("conntrackd_port", "inet_service", {str(boundary.conntrackd_port): ""})
        rules += (f"iifname {devices} accept" for devices in (_HA_DEVICES, '"lo"'))
        rules += (f"ip {end} @ha_networks {drop}" for end in ("saddr", "daddr"))
        # conntrackd listens on every address.
        rules.append(f"udp dport @conntrackd_port {drop}")
        # An error about a packet whose source is forged would go to that address.
        errors = f"oifname {_HA_DEVICES} ip protocol icmp ct state related {drop}"
        table.add_chain("boundary_output", "filter hook output priority -12", [errors])
    if wanted.gateway and boundary.behind_snat:
        private = (own.cidr.ip for own in wanted.inner_addresses if own.device not in wanted.routed_devices)
        table.add_set("private_addresses", "ipv4_addr", dict.fromkeys(private, ""))
        rules.append(
            f"iifname {GATEWAY_DEVICES} ip daddr @private_addresses ct status ! snat,dnat goto from_outside"
        )
    table.add_chain("boundary_input", "filter hook input priority -12", rules)


def _other_groups(table: Table, boundary: Boundary) -> None:
    """Drop the multicast of the project's other HA routers, before it is tracked or wakes keepalived."""
    if boundary.vr_id:
        # An advert begins with its version and type, and the VR id.
        table.add_set("own_adverts", "inet_service", {str(v << 8 | boundary.vr_id): "" for v in (0x21, 0x31)})
        rules = [
            f"iifname {_HA_DEVICES} ip protocol 112 th sport != @own_adverts drop",
            f"iifname {_HA_DEVICES} ip daddr 224.0.0.0/4 udp dport != @conntrackd_port drop",
        ]
        table.add_chain("other_groups", "filter hook prerouting priority -310", rules)


def _limit_neighbours(table: Table, boundary: Boundary) -> None:
    """Bound the neighbour entries that a scan makes, as all namespaces of a host share one table.

    An address that has taken part in an answered connection is never held back, nor is a floating IP's.
    """
    rules: list[str] = []
    for version in sorted({subnet.version for subnet in boundary.large_subnets}):
        ip, family = IP_HEADERS[version], f"ipv{version}"
        subnets, heard = f"{family}_subnets", f"{family}_heard"
        tried = f"{family}_tried_{boundary.neighbour_limit}"
        _add_prefixes(table, subnets, version, (s for s in boundary.large_subnets if s.version == version))
        # By default each set would wake the kernel once a second.
        for name, lifetime in (
            (heard, "timeout 1h; gc-interval 10m;"),
            (tried, f"size {boundary.neighbour_limit}; timeout 10s; gc-interval 10s;"),
        ):
            table.sets[name] = Set("set", f"type {family}_addr; flags dynamic,timeout; {lifetime}")
            table.elements[name] = {}
        rules += (
            f"ct direction reply {ip} {end} @{subnets} update @{heard} {{ {ip} {end} }}"
            for end in ("saddr", "daddr")
        )
        rules.append(f"{ip} daddr @{subnets} {ip} daddr != @{heard} goto {family}_unheard")
        unheard = [
            # The router's own packets: neighbour discovery, health checks and those of its daemons.
            "ct state untracked accept",
            "ct direction original meta iif 0 accept",
            f"update @{tried} {{ {ip} daddr }} accept",
            _drop(table, "neighbour_limit"),
        ]
        table.add_chain(f"{family}_unheard", "", unheard)
    if rules:
        rules[:0] = "ct status assured accept", "ct status dnat ct direction original accept"
    table.add_chain(NEIGHBOUR_CHAIN, "filter hook postrouting priority 70", rules)


def add_boundary(table: Table, wanted: NatAndScopes) -> None:
    _boundary_forward(table, wanted)
    _boundary_local(table, wanted)
    _other_groups(table, wanted.boundary)
    _limit_neighbours(table, wanted.boundary)


def _set_mark(mark: int) -> str:
    return f"meta mark set meta mark & {0xFFFFFFFF ^ ROUTER_MARKS:#x} | {mark & ROUTER_MARKS:#x}"


def _has_mark(operator: str, mark: int) -> str:
    return f"meta mark & {ROUTER_MARKS:#x} {operator} {mark & ROUTER_MARKS:#x}"


def _requests(metadata: MetadataRules) -> list[str]:
    return [
        f"ip daddr {metadata.ipv4_address} tcp dport 80",
        f"ip6 daddr {metadata.ipv6_address} tcp dport 80",
    ]


def _arrival(table: Table, wanted: NatAndScopes) -> None:
    rules = []
    if wanted.gateway:
        rules.append(f"iifname {GATEWAY_DEVICES} {_set_mark(wanted.gateway.ingress_mark)}")
    if wanted.metadata and wanted.metadata.redirect:
        mark = _set_mark(wanted.metadata.mark)
        rules += (f'iifname "qr-*" {request} {mark}' for request in _requests(wanted.metadata))
    table.add_chain("arrival", "filter hook prerouting priority -160", rules)


def _destination_nat(table: Table, wanted: NatAndScopes, external: str | None) -> None:
    rules: list[str] = []
    if wanted.metadata and wanted.metadata.redirect:
        redirect = f"redirect to :{wanted.metadata.port}"
        rules += (f'iifname "qr-*" {request} {redirect}' for request in _requests(wanted.metadata))
    if external:
        targets: dict[str, str] = {ip.address: ip.fixed for ip in reversed(wanted.floating)}
        table.add_set(FLOATING_TARGETS, "ipv4_addr : ipv4_addr", targets)
        rules.append(YIELD_TO_STOCK)
        translate = f"dnat ip to ip daddr map @{FLOATING_TARGETS}"
        if wanted.gateway:
            rules += translate, *forwarding_rules(table, wanted)
            table.add_chain("local_destination_nat", "nat hook output priority -110", [translate])
        else:
            rules.append(f"iifname {external} {translate}")
    table.add_chain("destination_nat", "nat hook prerouting priority -110", rules)


def _source_nat(table: Table, wanted: NatAndScopes, external: str) -> None:
    flags = " fully-random" if wanted.random_fully else ""
    sources: dict[str, str] = {ip.fixed: ip.address for ip in reversed(wanted.floating)}
    table.add_set(FLOATING_SOURCES, "ipv4_addr : ipv4_addr", sources)
    rules = [
        "meta nfproto ipv6 accept",
        f"oifname != {external} ct status & dnat == 0 accept",
        YIELD_TO_STOCK,
        # It keeps the source port, so a host that has never seen the connection translates it alike.
        f"snat ip to ip saddr map @{FLOATING_SOURCES}",
    ]
    gateway = wanted.gateway
    if gateway and gateway.address:
        # A map of one element keeps the address out of the rule, so that all routers have the same rules.
        if gateway.snat:
            scope = wanted.external_scope
            if scope and scope.number:
                rules.append(f"oifname {GATEWAY_DEVICES} iifname @{scope_name(4, scope.number)} accept")
            table.add_set(DEFAULT_SOURCE, "nf_proto : ipv4_addr", {_IPV4: gateway.address})
            rules.append(f"oifname {GATEWAY_DEVICES} snat ip to meta nfproto map @{DEFAULT_SOURCE}{flags}")
        table.add_set(HAIRPIN_SOURCE, "nf_proto : ipv4_addr", {_IPV4: gateway.address})
        from_inside = _has_mark("!=", gateway.ingress_mark)
        rules.append(f"{from_inside} ct status dnat snat ip to meta nfproto map @{HAIRPIN_SOURCE}{flags}")
    table.add_chain("source_nat", "nat hook postrouting priority 90", rules)


def _scope_rules(table: Table, wanted: NatAndScopes, external: str | None) -> list[str]:
    """Sends a packet that comes from outside its next device's scope to a chain of exceptions."""
    crossing: dict[str, str] = {ip.fixed: "" for scope in wanted.scopes for ip in scope.crossing}
    outside = wanted.external_scope if crossing else None
    if outside:
        table.add_set("crossing_fixed_ips", "ipv4_addr", crossing)
    rules = []
    if wanted.gateway and wanted.gateway.snat:
        rules.append(f"meta nfproto ipv4 oifname {GATEWAY_DEVICES} accept")
    for scope in wanted.scopes:
        name = scope_name(scope.version, scope.number)
        devices = (*scope.devices, *(wanted.more_external_devices if scope.external else ()))
        table.add_set(name, "ifname", {f'"{device}"': "" for device in devices})
        rules.append(f"meta nfproto ipv{scope.version} oifname @{name} iifname != @{name} goto into_{name}")
        exceptions = [f"iifname {external} ct direction reply accept"] if external else []
        exceptions += "ct status expected accept", YIELD_TO_STOCK
        if scope is outside:
            exceptions.append("ip saddr @crossing_fixed_ips accept")
        if scope.crossing:
            table.add_set(f"{name}_floating_ips", "ipv4_addr", {ip.address: "" for ip in scope.crossing})
            # The destination that the packet had before it was translated.
            for direction in ("original", "reply"):
                exceptions.append(
                    f"ct direction {direction} ct {direction} ip daddr @{name}_floating_ips accept"
                )
            if outside:
                answer = f"iifname @{scope_name(4, outside.number)} ct direction reply"
                exceptions.append(f"{answer} ip daddr @crossing_fixed_ips accept")
        table.add_chain(f"into_{name}", "", [*exceptions, "drop"])
    return rules


def _forward(table: Table, wanted: NatAndScopes, external: str | None) -> None:
    rules = [f"{request} drop" for request in _requests(wanted.metadata)] if wanted.metadata else []
    if wanted.learns_default:
        # A standby learns the default route too, but has no route back to a tenant's address.
        rules.append(f"meta nfproto ipv6 oifname {GATEWAY_DEVICES} fib saddr oifname {GATEWAY_DEVICES} drop")
    rules += _scope_rules(table, wanted, external)
    table.add_chain("forward", "filter hook forward priority -10", rules)


def _local(table: Table, wanted: NatAndScopes) -> None:
    if wanted.gateway:
        # Every router on the external network would make a neighbour entry for each router that solicits.
        solicitations = f"iifname {GATEWAY_DEVICES} icmpv6 type 133 drop"
        table.add_chain("from_routers", "filter hook input priority -10", [solicitations])
    if wanted.metadata and wanted.metadata.redirect:
        unmarked = f"tcp dport {wanted.metadata.port} {_has_mark('!=', wanted.metadata.mark)} drop"
        table.add_chain("input", "filter hook input priority -10", [unmarked])
    if wanted.quiet_standby:
        # Multicast listener reports. Only a device without a link-local address sends them from `::`.
        reports = 'oifname != "ha-*" ip6 saddr :: icmpv6 type { 131, 132, 143 } drop'
        table.add_chain("output", "filter hook output priority -10", [reports])


def render(wanted: NatAndScopes) -> Table:
    """Forwardings that are unknown count as none."""
    table = Table()
    if not wanted.tracked:
        table.add_chain("untracked", "filter hook prerouting priority -310", ["notrack"])
        return table
    external = wanted.external_devices
    table.add_set(STOCK_MARKS, "mark", {str(STOCK_MARK): ""})
    _arrival(table, wanted)
    _destination_nat(table, wanted, external)
    _forward(table, wanted, external)
    _local(table, wanted)
    if external:
        _source_nat(table, wanted, external)
    add_boundary(table, wanted)
    return table
