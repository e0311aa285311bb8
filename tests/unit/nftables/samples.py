"""Wanted state for the tests of the tables and of their writer."""

import random

from msgspec.structs import replace

from l3agent.dataplane.nftables.driver import WantedTables
from l3agent.features import conntrack_helper, ndp_proxy, qos
from l3agent.model.values import IP, Cidr
from l3agent.state.feature_table import FeatureTable, RateLimit
from l3agent.state.nat import (
    FloatingNat,
    Forwarding,
    GatewayNat,
    MetadataRules,
    NatAndScopes,
    Scope,
)

QR, OTHER_QR, QG, RFP = "qr-00000000-01", "qr-00000000-02", "qg-00000000-03", "rfp-00000000-0"
GATEWAY, SHARED, SERVER = IP("203.0.113.2"), IP("203.0.113.9"), IP("10.0.0.9")
METADATA = MetadataRules(IP("192.0.2.254"), IP("2001:db8:ffff::fe"), 9697, 1, redirect=True)


def floating(number, fixed=None):
    fixed = number if fixed is None else fixed
    return FloatingNat(
        IP(f"198.18.{number // 250}.{number % 250 + 1}"), IP(f"10.1.{fixed // 250}.{fixed % 250 + 1}")
    )


PLAIN = NatAndScopes(
    gateway=GatewayNat(GATEWAY, True, 2),
    floating=(floating(1), floating(2)),
    scopes=(Scope(4, 0, (QG, QR), external=True),),
    metadata=METADATA,
)
FULL = replace(
    PLAIN,
    scopes=(
        Scope(4, 0, (QR,), crossing=(floating(1),)),
        Scope(4, 1, (QG, OTHER_QR), external=True),
        Scope(6, 2, (QG, QR), external=True),
    ),
    quiet_standby=True,
    learns_default=True,
    forwardings=(
        Forwarding(SHARED, "tcp", 22, 22, SERVER, 2222),
        Forwarding(SHARED, "tcp", 100, 102, SERVER, 200, one_to_one=True),
        Forwarding(SHARED, "tcp", 300, 400, SERVER, 80),
        Forwarding(SHARED, "udp", 1024, 2047, SERVER, 1024, one_to_one=True),
        Forwarding(SHARED, "sctp", 5, 5, SERVER, 6),
    ),
)


def limit(address, direction, rate, burst=0):
    return qos.table_part(
        RateLimit(f"{direction}_{address}_{rate}_{burst}", rate, burst), address, direction, '"qg-*"'
    )


LIMITS = (
    limit(SHARED, "ingress", 125_000),
    limit(SHARED, "egress", 1 << 20, 2048),
    limit(GATEWAY, "egress", 14_000_000_000, 2**32 - 1),
)
HELPERS = tuple(
    conntrack_helper.table_part(*fields)
    for fields in (("ftp", "tcp", 21), ("ftp", "tcp", 2121), ("tftp", "udp", 69))
)
SUBNETS, PUBLISHED = (Cidr("2001:db8:1::/64"), Cidr("2001:db8:1:1::/64")), (IP("2001:db8:1::5"),)


def tables(nat, **parts):
    """By feature."""
    return WantedTables(nat, tuple(FeatureTable(name, tuple(some)) for name, some in parts.items()))


def with_features(nat, helpers=HELPERS):
    return tables(
        nat, qos=LIMITS, conntrack_helper=helpers, ndp_proxy=[ndp_proxy.table_part(SUBNETS, PUBLISHED)]
    )


def unknown(nat):
    closed = FeatureTable("ndp_proxy", (ndp_proxy.table_part(SUBNETS, ()),), provisional=True)
    others = (FeatureTable(name, (), provisional=True) for name in ("qos", "conntrack_helper"))
    return WantedTables(replace(nat, forwardings=None), (*others, closed))


def arbitrary(rng: random.Random):
    def some(items):
        return tuple(item for item in items if rng.random() < 0.6)

    pairs = some(floating(number, rng.randrange(4)) for number in range(4))
    kind = rng.randrange(8)
    if kind == 0:
        return tables(NatAndScopes(tracked=rng.random() < 0.5))
    if kind == 1:
        return tables(
            NatAndScopes(fip_link=True, floating=pairs, scopes=(Scope(4, 0, (QR, RFP), True),)),
            qos=some(LIMITS),
        )
    first = rng.randrange(1020, 1030)
    nat = NatAndScopes(
        gateway=GatewayNat(rng.choice([GATEWAY, IP("203.0.113.3"), None]), rng.random() < 0.7, 2),
        random_fully=rng.random() < 0.8,
        floating=pairs,
        scopes=some(FULL.scopes),
        metadata=rng.choice([METADATA, replace(METADATA, redirect=False), None]),
        quiet_standby=rng.random() < 0.3,
        forwardings=some(
            [*FULL.forwardings[:3], Forwarding(SHARED, "udp", first, 2047, SERVER, first, True)]
        ),
    )
    return tables(
        nat,
        qos=some([limit(SHARED, "ingress", rng.randrange(1, 4) * 1024), *LIMITS[1:]]),
        conntrack_helper=some(HELPERS),
        ndp_proxy=some([ndp_proxy.table_part(some(SUBNETS), some(PUBLISHED))]),
    )
