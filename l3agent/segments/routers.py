"""Which hosts may hold a router whose gateway is on a routed network. No I/O."""

from collections.abc import Collection, Mapping, Sequence

from l3agent.segments.decision import SegmentDecision

# The segments of the gateway's network that each host reaches.
Reach = Mapping[str, frozenset[str]]


def reaching(decision: SegmentDecision, reach: Reach, hosts: Sequence[str]) -> list[str]:
    return [host for host in hosts if not decision.unmet(reach.get(host, ()))]


def interchangeable(reach: Reach, hosts: Sequence[str], members: Collection[str], wanted: int) -> list[str]:
    """Narrow `hosts`, the least loaded first, for an HA router whose gateway has no address yet.

    The address will come from any segment of whichever member is active first, and all others must reach it.
    So members must reach exactly the same segments. `wanted` is the most members to have, 0 for no limit.
    """
    groups: dict[frozenset[str], list[str]] = {}
    for host in hosts:
        groups.setdefault(reach.get(host, frozenset()), []).append(host)

    def merit(group: list[str]) -> tuple[int, int]:
        return min(len(group), wanted or len(group)), sum(host in members for host in group)

    return max(groups.values(), key=merit, default=[])
