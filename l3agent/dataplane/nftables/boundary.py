"""Renders a router's boundary as chains of the main table. docs/boundary.md says what it lets through."""

from collections.abc import Iterable

from l3agent.dataplane.nftables.table import (
    COUNTER,
    YIELD_TO_STOCK,
    Set,
    Table,
    scope_name,
)
from l3agent.model.values import Cidr, Version
from l3agent.state.boundary import Boundary, DropReason, counter_name
from l3agent.state.nat import GATEWAY_DEVICES, NatAndScopes

# Its verdict depends on what else has been sent lately, so `trace` leaves it out.
NEIGHBOUR_CHAIN = "limit_neighbours"

_HA_DEVICES = '"ha-*"'
_TRUSTED = "trusted_sources"
# Before Linux 6.5 a map cannot be used as a set, so this repeats the keys of `floating_sources`.
_FLOATING = "floating_fixed_ips"
_IS_FIRST_PACKET = "ct status & confirmed == 0"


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


def _forward(table: Table, wanted: NatAndScopes) -> None:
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


def _local(table: Table, wanted: NatAndScopes) -> None:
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


def _limit_neighbours(table: Table, boundary: Boundary) -> None:
    """Bound the neighbour entries that a scan makes, as all namespaces of a host share one table.

    An address that has taken part in an answered connection is never held back, nor is a floating IP's.
    """
    rules: list[str] = []
    for version in sorted({subnet.version for subnet in boundary.large_subnets}):
        ip, family = "ip" if version == 4 else "ip6", f"ipv{version}"
        subnets, heard, tried = (
            f"{family}_subnets",
            f"{family}_heard",
            f"{family}_tried_{boundary.neighbour_limit}",
        )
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


def add_to(table: Table, wanted: NatAndScopes) -> None:
    _forward(table, wanted)
    _local(table, wanted)
    _limit_neighbours(table, wanted.boundary)
