"""What a router's tunnels need beside strongSwan's connections: the MSS clamp, and a way around them."""

from collections.abc import Iterator, Mapping, Sequence

from l3agent.features.vpn.guard_rules import IS_TO_PUBLIC_ADDRESS, ON_LINK_IPV6, Match, own_networks, own_sets
from l3agent.features.vpn.state import VPN_BYPASS_MARK, Bypass, Tunnel, Tunnels
from l3agent.model.components import ComponentType
from l3agent.model.router import Router
from l3agent.model.values import DEFAULT_ROUTE, Cidr, merged, nested
from l3agent.state.feature_table import FilterChain, PrefixSets, TablePart
from l3agent.state.namespace import Namespace
from l3agent.state.network import ROUTER_MARKS

TABLE = "vpn_tunnels"
_AFTER_DESTINATION_NAT, _BEFORE_SCOPES = -95, -15
_HEADERS_SIZE, _SMALLEST_MSS = {4: 40, 6: 60}, 88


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


def add(wanted: Namespace, router: Router, tunnels: Sequence[Tunnel], mtus: Mapping[str, int]) -> Namespace:
    """Add the tunnels to the namespace, with their rules.

    `mtus` is by tunnel id. The API takes 0 for none.
    """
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
        FilterChain("clamp_mss", tuple(clamps), "forward", _BEFORE_SCOPES),
    )
    sets = (*to_own.values(), *(each for match in matches.values() for each in match.sets))
    wanted = wanted.with_table(TABLE, [TablePart("VPN tunnels", chains, sets)], provisional=False)
    return wanted.with_state(Tunnels(tuple(tunnels), tuple(_bypasses(router, tunnels, own))))
