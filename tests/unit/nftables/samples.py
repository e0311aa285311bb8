"""Firewall values for the tests of the table and of its writer."""

import random

from msgspec.structs import replace

from l3agent.model.values import IP, Cidr
from l3agent.state.nat import (
    FloatingNat,
    Forwarding,
    GatewayNat,
    Helper,
    Limit,
    MetadataRules,
    NatAndScopes,
    NdpFilter,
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
    limits=(
        Limit(SHARED, "ingress", 125_000),
        Limit(SHARED, "egress", 1 << 20, 2048),
        Limit(GATEWAY, "egress", 14_000_000_000, 2**32 - 1),
    ),
    helpers=(Helper("ftp", "tcp", 21), Helper("ftp", "tcp", 2121), Helper("tftp", "udp", 69)),
    ndp=NdpFilter((Cidr("2001:db8:1::/64"), Cidr("2001:db8:1:1::/64")), (IP("2001:db8:1::5"),)),
)
UNKNOWN = replace(FULL, forwardings=None, limits=None, helpers=None, ndp=replace(FULL.ndp, published=None))


def arbitrary(rng: random.Random):
    def some(items):
        return tuple(item for item in items if rng.random() < 0.6)

    pairs = some(floating(number, rng.randrange(4)) for number in range(4))
    kind = rng.randrange(8)
    if kind == 0:
        return NatAndScopes(tracked=rng.random() < 0.5)
    if kind == 1:
        return NatAndScopes(
            fip_link=True, floating=pairs, scopes=(Scope(4, 0, (QR, RFP), True),), limits=some(FULL.limits)
        )
    first = rng.randrange(1020, 1030)
    return NatAndScopes(
        gateway=GatewayNat(rng.choice([GATEWAY, IP("203.0.113.3"), None]), rng.random() < 0.7, 2),
        random_fully=rng.random() < 0.8,
        floating=pairs,
        scopes=some(FULL.scopes),
        metadata=rng.choice([METADATA, replace(METADATA, redirect=False), None]),
        quiet_standby=rng.random() < 0.3,
        forwardings=some(
            [*FULL.forwardings[:3], Forwarding(SHARED, "udp", first, 2047, SERVER, first, True)]
        ),
        limits=some([Limit(SHARED, "ingress", rng.randrange(1, 4) * 1024), *FULL.limits[1:]]),
        helpers=some(FULL.helpers),
        ndp=rng.choice([None, NdpFilter(some(FULL.ndp.subnets), some(FULL.ndp.published))]),
    )
