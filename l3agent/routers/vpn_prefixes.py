"""Keeps the traffic for a VPN peer's prefixes from NAT, and from leaving in the clear.

The rules go by the prefixes alone, so they hold whether or not there is a tunnel.
"""

import itertools
from collections.abc import Iterable, Iterator

from l3agent.model.router import PrefixPair
from l3agent.model.values import IP, merged
from l3agent.state.feature_table import FeatureTable, FilterChain, TablePart
from l3agent.state.nat import GATEWAY_DEVICES

TABLE = "vpn"
_BEFORE_SCOPES, _BEFORE_SOURCE_NAT = -20, 80


def matches(pairs: Iterable[PrefixPair]) -> Iterator[tuple[str, str]]:
    """For each local prefix: what goes to its peers, and what comes from them."""
    for local, same in itertools.groupby(sorted(set(pairs)), lambda pair: pair.local):
        widest = merged(pair.peer for pair in same)
        ip, far = "ip" if local.version == 4 else "ip6", f"{{ {', '.join(widest)} }}"
        yield f"{ip} saddr {local} {ip} daddr {far}", f"{ip} saddr {far} {ip} daddr {local}"


def _table(
    pairs: tuple[PrefixPair, ...], chains: Iterable[FilterChain], more: Iterable[TablePart]
) -> FeatureTable:
    parts = (TablePart("VPN prefixes", tuple(chains)), *more) if pairs else ()
    return FeatureTable(TABLE, parts, untranslated=tuple(pair for pair in pairs if pair.local.version == 4))


def at_gateway(pairs: tuple[PrefixPair, ...], own: Iterable[IP], more: Iterable[TablePart]) -> FeatureTable:
    # The default SNAT would give the router's own IKE a random port, and the peer would suspect a NAT.
    exemptions = [
        f"ip saddr {ip} udp sport {{ 500, 4500 }} snat ip to ip saddr"
        for ip in sorted(own)
        if ip.version == 4
    ]
    drops = []
    for out, back in matches(pairs):
        drops.append(f"oifname {GATEWAY_DEVICES} {out} rt ipsec missing drop")
        drops.append(f"iifname {GATEWAY_DEVICES} {back} meta ipsec missing drop")
        if out.startswith("ip "):
            # The first NAT chain that translates is the last that is asked, even if it changes nothing.
            exemptions.append(f"oifname {GATEWAY_DEVICES} {out} snat ip to ip saddr")
    chains = (
        FilterChain("only_encrypted", tuple(drops), "forward", _BEFORE_SCOPES),
        FilterChain("never_translated", tuple(exemptions), "postrouting", _BEFORE_SOURCE_NAT, "nat"),
    )
    return _table(pairs, chains, more)


def at_distributed(pairs: tuple[PrefixPair, ...]) -> FeatureTable:
    """Routing rules lead this traffic to `snat-`."""
    drops = (
        rule
        for out, back in matches(pairs)
        for rule in (f'oifname "rfp-*" {out} drop', f'iifname "rfp-*" {back} drop')
    )
    return _table(pairs, [FilterChain("only_encrypted", tuple(drops), "forward", _BEFORE_SCOPES)], ())
