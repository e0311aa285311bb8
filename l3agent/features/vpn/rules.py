"""The VPN's rules: the guard that keeps its traffic from NAT and from leaving in the clear, and the tunnels'.

They go by the prefixes alone, so they hold whether or not there is a tunnel. A connection that was opened to
a floating IP or a port forwarding is not the VPN's, whoever opened it.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from l3agent.features.vpn.prefixes import Guarded
from l3agent.features.vpn.state import (
    GUARD_TABLE,
    USERSPACE_DEVICE,
    VPN_BYPASS_MARK,
    Bypass,
    PrefixesUnknown,
    Tunnel,
    Tunnels,
)
from l3agent.model.components import ComponentType
from l3agent.model.router import Router
from l3agent.model.values import DEFAULT_ROUTE, Cidr, LeftOut, Version, merged, nested
from l3agent.routers import distributed
from l3agent.state.feature_table import (
    BEFORE_OTHER_MARKS,
    IP_HEADERS,
    FeatureTable,
    FilterChain,
    NamedSet,
    PrefixSets,
    TablePart,
)
from l3agent.state.namespace import Namespace
from l3agent.state.nat import GATEWAY_DEVICES
from l3agent.state.network import BYPASS_PRIORITY, MAIN_TABLE, ROUTER_MARKS, TO_SNAT_MARK, Rule

# Neighbour discovery uses these, and no router forwards them.
ON_LINK_IPV6 = Cidr("fe80::/10"), Cidr("ff00::/8")
IS_TO_PUBLIC_ADDRESS = "ct status dnat"
_BEFORE_SCOPES, _BEFORE_SOURCE_NAT = -20, 80
_FIP_LINK = '"rfp-*"'
_CLOSED = "the router's VPN has changed, and the server does not say how, so only tunnels and answers get out"
TABLE = "vpn_tunnels"
_AFTER_DESTINATION_NAT, _CLAMPING = -95, -15
_HEADERS_SIZE, _SMALLEST_MSS = {4: 40, 6: 60}, 88


class Match(NamedTuple):
    """Two sets of a table, and the expressions that match the packets between them."""

    version: Version
    sets: tuple[NamedSet, ...]
    outbound: str
    inbound: str

    @classmethod
    def of(cls, prefixes: PrefixSets) -> "Match":
        version, digest = prefixes.local[0].version, hashlib.sha256(repr(prefixes).encode()).hexdigest()[:16]
        ip, local, peer = IP_HEADERS[version], f"local_{digest}", f"peer_{digest}"
        return cls(
            version,
            (
                NamedSet.of_prefixes(local, version, prefixes.local),
                NamedSet.of_prefixes(peer, version, prefixes.peer),
            ),
            f"{ip} saddr @{local} {ip} daddr @{peer}",
            f"{ip} saddr @{peer} {ip} daddr @{local}",
        )


def own_networks(router: Router, peers: Collection[Cidr]) -> tuple[Cidr, ...]:
    """The router's networks that overlap a peer's prefix, and stay local all the same.

    A route to an appliance is one of them, unless a peer's prefix is as specific.
    """
    subnets = [address.network for port in router.interfaces for address in port.addresses]
    via = nested((route.nexthop.with_length() for route in router.routes), subnets)
    inner_hops = {hop.ip for hop, _ in via}
    routes = {route.network for route in router.routes if route.nexthop in inner_hops}
    routes -= {route for _, route in nested(peers, routes)}
    ha = router.ha_interface.addresses if router.ha_interface else ()
    own = [*subnets, *routes, *(address.network for address in ha), *ON_LINK_IPV6]
    return merged([*(net for net, _ in nested(own, peers)), *(net for _, net in nested(peers, own))])


def own_sets(own: Collection[Cidr]) -> dict[str, NamedSet]:
    """A set for each family of `own_networks`, by the expression that matches the packets for it."""
    return {
        f"{IP_HEADERS[version]} daddr @own_ipv{version}": NamedSet.of_prefixes(
            f"own_ipv{version}", version, own
        )
        for version in sorted({prefix.version for prefix in own})
    }


def _closing(way_out: str) -> TablePart:
    """For prefixes that are unknown: only what is encrypted, and answers from public addresses, get out."""
    rules = (
        f"{IS_TO_PUBLIC_ADDRESS} accept",
        f"oifname {way_out} rt ipsec missing drop"
        if way_out == GATEWAY_DEVICES
        else f"oifname {way_out} drop",
    )
    return TablePart("way out", (FilterChain("unknown_prefixes", rules, "forward", _BEFORE_SCOPES),))


def _filters(matches: list[Match], way_out: str, passed: list[str], in_clear: str) -> Iterator[FilterChain]:
    """`passed` match what may go to a peer's prefix, and `in_clear` what may not come from one."""
    outbound = (*(f"{match} accept" for match in passed), *(f"{m.outbound} drop" for m in matches))
    yield FilterChain("only_encrypted", outbound)
    inbound = (f"iifname {way_out} {m.inbound} {in_clear}drop" for m in matches)
    forward = (f"{IS_TO_PUBLIC_ADDRESS} accept", *inbound, "jump only_encrypted")
    yield FilterChain("guard_forward", forward, "forward", _BEFORE_SCOPES)
    yield FilterChain("guard_output", ("jump only_encrypted",), "output", _BEFORE_SCOPES)


def _at_gateway(router: Router, matches: list[Match], to_own: Collection[str]) -> Iterator[FilterChain]:
    passed = ["rt ipsec exists", f'oifname "{USERSPACE_DEVICE}"']
    passed += (f"oifname != {GATEWAY_DEVICES} {match}" for match in to_own)
    yield from _filters(matches, GATEWAY_DEVICES, passed, "meta ipsec missing ")
    # The default SNAT would give the router's own IKE and ESP another port, or another of its addresses.
    addresses = router.gw_port.addresses if router.gw_port else ()
    exempt = [f"ip saddr {address.ip}" for address in sorted(addresses) if address.version == 4]
    exempt += (f"oifname {GATEWAY_DEVICES} {m.outbound}" for m in matches if m.version == 4)
    # The first NAT chain that translates is the last that is asked, even if it changes nothing.
    rules = tuple(f"{match} snat ip to ip saddr" for match in exempt)
    yield FilterChain("never_translated", rules, "postrouting", _BEFORE_SOURCE_NAT, "nat")


def _at_distributed(matches: list[Match], to_own: Collection[str]) -> Iterator[FilterChain]:
    yield from _filters(matches, _FIP_LINK, [f"oifname != {_FIP_LINK}"], "")
    passed = (f"{match} accept" for match in ('iifname != "qr-*"', IS_TO_PUBLIC_ADDRESS, *to_own))
    marks = (f"{m.outbound} meta mark set {TO_SNAT_MARK:#x}" for m in matches)
    yield FilterChain("mark_for_snat", (*passed, *marks), "prerouting", BEFORE_OTHER_MARKS)


def _bypass_rules(matches: list[Match], own: Collection[Cidr]) -> Iterator[Rule]:
    """strongSwan's table routes all that is for a peer's prefix, so what is for no tunnel must skip it."""
    for version in sorted({match.version for match in matches}):
        yield Rule(version, MAIN_TABLE, BYPASS_PRIORITY, mark=VPN_BYPASS_MARK)
    yield from (Rule(net.version, MAIN_TABLE, BYPASS_PRIORITY, destination=net) for net in own)


def add_guard(wanted: Namespace, router: Router, guarded: Guarded | None) -> Namespace:
    """Add the guard to a namespace that has a way out. With None, nothing is known of the router's VPN."""
    is_distributed = wanted.component is ComponentType.DISTRIBUTED
    way_out = _FIP_LINK if is_distributed else GATEWAY_DEVICES
    if is_distributed:
        wanted = distributed.with_marked_to_snat(wanted, router)
    else:
        wanted = replace(wanted, nat=replace(wanted.nat, more_external_devices=(USERSPACE_DEVICE,)))
        wanted = wanted.with_boundary(admitted_in=("meta ipsec exists",), admitted_out=("rt ipsec exists",))
    if guarded is None:
        closed = FeatureTable(GUARD_TABLE, (_closing(way_out),), True, only_if_new=True)
        return wanted.with_feature_table(closed).with_state(PrefixesUnknown())
    parts, prefixes = [], guarded.prefix_sets()
    if matches := list(map(Match.of, prefixes)):
        own = own_networks(router, [peer for sets in prefixes for peer in sets.peer])
        to_own = own_sets(own)
        chains = _at_distributed(matches, to_own) if is_distributed else _at_gateway(router, matches, to_own)
        sets = (*to_own.values(), *(each for match in matches for each in match.sets))
        parts.append(TablePart("VPN prefixes", tuple(chains), sets))
        wanted = wanted if is_distributed else wanted.with_rules(_bypass_rules(matches, own))
    if guarded.is_outdated:
        parts.append(_closing(way_out))
        wanted = wanted.leaving_out([LeftOut("way out", router.id, _CLOSED)])
    untranslated = tuple(sets for sets in prefixes if sets.local[0].version == 4)
    return wanted.with_feature_table(FeatureTable(GUARD_TABLE, tuple(parts), untranslated=untranslated))


def _bypasses(router: Router, tunnels: Sequence[Tunnel], own: Sequence[Cidr]) -> Iterator[Bypass]:
    """The kernel's policies take all that fits the prefixes, and drop it while there is no SA."""
    has_ipv4 = router.gw_port and any(address.version == 4 for address in router.gw_port.addresses)
    # Only IPv4 has floating IPs. A bypass for all of IPv6 would hide the route to a peer's ::/0.
    if remote := merged([*own, *([DEFAULT_ROUTE[4]] if has_ipv4 else [])]):
        yield Bypass(tuple(DEFAULT_ROUTE.values()), remote, is_marked=True)
    # What the router itself sends and receives has no mark.
    local = {prefix for tunnel in tunnels for prefix in tunnel.local_prefixes}
    for prefix in merged(prefix for prefix, _ in nested(local, own)):
        yield Bypass((prefix,), (prefix,))
    if on_link := tuple(prefix for prefix in ON_LINK_IPV6 if prefix in own):
        yield Bypass(merged(prefix for prefix in local if prefix.version == 6), on_link)


def add_tunnels(
    wanted: Namespace, router: Router, tunnels: Sequence[Tunnel], mtus: Mapping[str, int]
) -> Namespace:
    """Add the tunnels to the namespace, with their rules. `mtus` is by tunnel id, with 0 for none."""
    inner = '"sg-*"' if wanted.component is ComponentType.CENTRALIZED else '"qr-*"'
    own = own_networks(router, [prefix for tunnel in tunnels for prefix in tunnel.peer_prefixes])
    to_own = own_sets(own)
    matches = {t.id: Match.of(PrefixSets(t.local_prefixes, t.peer_prefixes)) for t in tunnels}
    clamps = [f"iifname {inner} oifname {inner} accept", f"{IS_TO_PUBLIC_ADDRESS} accept"]
    for id_, match in matches.items():
        if mtus[id_] > 0:
            mss = min(max(mtus[id_] - _HEADERS_SIZE[match.version], _SMALLEST_MSS), 65535)
            ways = (match.outbound, match.inbound)
            clamps += (f"{way} tcp flags syn tcp option maxseg size set {mss}" for way in ways)
    marking = (
        f"iifname != {inner} accept",
        # A metadata request has a mark of its own.
        f"meta mark & {ROUTER_MARKS:#x} != 0 accept",
        *(f"{match} goto bypass_tunnels" for match in (IS_TO_PUBLIC_ADDRESS, *to_own)),
        *(f"{match.outbound} accept" for match in matches.values()),
        "goto bypass_tunnels",
    )
    chains = (
        FilterChain("bypass_tunnels", (f"meta mark set meta mark | {VPN_BYPASS_MARK:#x}",)),
        FilterChain("choose_way", marking, "prerouting", _AFTER_DESTINATION_NAT),
        FilterChain("clamp_mss", tuple(clamps), "forward", _CLAMPING),
    )
    sets = (*to_own.values(), *(each for match in matches.values() for each in match.sets))
    wanted = wanted.with_table(TABLE, [TablePart("VPN tunnels", chains, sets)], provisional=False)
    return wanted.with_state(Tunnels(tuple(tunnels), tuple(_bypasses(router, tunnels, own))))
