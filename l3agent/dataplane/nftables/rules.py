"""Renders NAT and address scopes as our main table. docs/netfilter.md explains the order of the rules."""

from l3agent.dataplane.nftables import boundary, forwardings
from l3agent.dataplane.nftables.table import (
    DEFAULT_SOURCE,
    FLOATING_SOURCES,
    FLOATING_TARGETS,
    HAIRPIN_SOURCE,
    STOCK_MARK,
    STOCK_MARKS,
    YIELD_TO_STOCK,
    Table,
    scope_name,
)
from l3agent.state.nat import GATEWAY_DEVICES, MetadataRules, NatAndScopes
from l3agent.state.network import ROUTER_MARKS

_IPV4 = "2"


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
            rules += translate, *forwardings.forwarding_rules(table, wanted)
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
    boundary.add_to(table, wanted)
    return table
