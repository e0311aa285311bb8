"""Finds the forwardings, limits and helpers that cannot be installed, so that the rest can."""

import itertools
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from l3agent.dataplane.nftables.extras import PROTOCOLS
from l3agent.state.nat import Forwarding, Helper, Limit, NatAndScopes

Extra = Forwarding | Limit | Helper
# The reason for each.
Refused = dict[Extra, str]

# A refused transaction takes the kernel some milliseconds to undo.
_TRIALS = 48


def without(wanted: NatAndScopes, refused: Refused) -> NatAndScopes:
    if not refused:
        return wanted
    return replace(
        wanted,
        forwardings=tuple(item for item in wanted.forwardings or () if item not in refused),
        limits=tuple(item for item in wanted.limits or () if item not in refused),
        helpers=tuple(item for item in wanted.helpers or () if item not in refused),
    )


def impossible(wanted: NatAndScopes) -> Refused:
    """Those that no kernel would take."""
    refused: Refused = {}
    for helper in wanted.helpers or ():
        if helper.protocol not in ("tcp", "udp"):
            refused[helper] = "helpers exist only for tcp and udp"
    previous = None
    for item in sorted(wanted.forwardings or (), key=lambda item: (item.address, item.protocol, item.first)):
        if item.protocol not in PROTOCOLS:
            refused[item] = f"{item.protocol} has no ports"
        elif (
            previous
            and previous != item
            and (previous.address, previous.protocol) == (item.address, item.protocol)
            and previous.last >= item.first
        ):
            refused[item] = f"it overlaps the {previous}"
        else:
            previous = item
    return refused


def by_trial(wanted: NatAndScopes, objection: Callable[[NatAndScopes], str | None]) -> Refused:
    """Those that this kernel does not take. `objection` tries a firewall, and gives the error if any."""
    bare = NatAndScopes(gateway=wanted.gateway, fip_link=wanted.fip_link)
    trials = itertools.count()
    refused: Refused = {}

    def search(field: str, items: Sequence[Extra]) -> None:
        reason = objection(replace(bare, **{field: tuple(items)})) if items else None
        if reason is None:
            return
        if len(items) == 1 or next(trials) >= _TRIALS:
            refused.update(dict.fromkeys(items, reason))
        else:
            search(field, items[: len(items) // 2])
            search(field, items[len(items) // 2 :])

    for field in ("helpers", "forwardings", "limits"):
        search(field, getattr(wanted, field) or ())
    return refused
