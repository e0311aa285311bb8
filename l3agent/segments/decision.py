"""From NICs to the segments, and their aggregates, that a host must be on. No I/O.

The rules follow Neutron's address allocation: a host is right if binding the port there would succeed.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from l3agent.segments.model import (
    ROUTER_GATEWAY,
    Nic,
    RoutedNetwork,
    SegmentLink,
    SegmentSubnet,
    published_name,
)

# A fault's text is stored with the instance, and a network can have hundreds of segments.
_REASONS_IN_A_REFUSAL = 5
_NOT_SET_UP = "is not set up for scheduling"
# The segments of the gateway's network that each host reaches.
Reach = Mapping[str, frozenset[str]]


class LeftOut(Struct, frozen=True):
    segment_id: str
    reason: str
    # The segment would do, but Placement does not describe it.
    unpublished: bool = False

    def __str__(self) -> str:
        return f"segment {self.segment_id} {self.reason}"


class Requirement(Struct, frozen=True):
    """The host must be on at least one of `segments`. With none, no host will do."""

    nic: Nic
    segments: tuple[str, ...]
    left_out: tuple[LeftOut, ...] = ()
    aggregates: tuple[str, ...] = ()
    # Set when the NIC is at fault and not its segments.
    problem: str = ""

    @property
    def refusal(self) -> str:
        reasons = [str(entry) for entry in sorted(self.left_out, key=lambda entry: not entry.unpublished)]
        if len(reasons) > _REASONS_IN_A_REFUSAL:
            reasons[_REASONS_IN_A_REFUSAL:] = [f"and {len(reasons) - _REASONS_IN_A_REFUSAL} more"]
        return f"no segment can take {self.nic}: {self.problem or '; '.join(reasons)}"

    @property
    def public_refusal(self) -> str:
        """For the tenant, who may not see segments or how the cloud is set up."""
        reasons = {_NOT_SET_UP if entry.unpublished else entry.reason for entry in self.left_out}
        listed = "each " + ", or ".join(sorted(reasons)[:_REASONS_IN_A_REFUSAL])
        return f"no segment can take {self.nic}: {self.problem or listed}"


class SegmentDecision(Struct, frozen=True):
    """A host must meet every requirement. With none, any host will do."""

    requirements: tuple[Requirement, ...] = ()

    @property
    def segments(self) -> set[str]:
        return {segment for requirement in self.requirements for segment in requirement.segments}

    @property
    def member_of(self) -> list[tuple[str, ...]]:
        """For Placement: one aggregate out of each tuple."""
        return list(dict.fromkeys(requirement.aggregates for requirement in self.requirements))

    @property
    def refusal(self) -> str | None:
        """Why no host can do, if that is so."""
        return next((each.refusal for each in self.requirements if not each.segments), None)

    @property
    def public_refusal(self) -> str | None:
        return next((each.public_refusal for each in self.requirements if not each.segments), None)

    @property
    def unpublished(self) -> list[LeftOut]:
        left_out = (entry for requirement in self.requirements for entry in requirement.left_out)
        return list(dict.fromkeys(entry for entry in left_out if entry.unpublished))

    def unmet(self, reached: Collection[str]) -> list[Requirement]:
        """What a host on the segments `reached` lacks."""
        return [each for each in self.requirements if not any(s in reached for s in each.segments)]


def decide(
    nics: Iterable[Nic], networks: Mapping[str, RoutedNetwork], links: Mapping[str, SegmentLink] | None = None
) -> SegmentDecision:
    """Without `links` the decision stops at segments, which is all that a router needs."""
    requirements = [each for nic in nics for each in _requirements(nic, networks[nic.network_id])]
    if links is not None:
        requirements = [_with_aggregates(each, links) for each in requirements]
    return SegmentDecision(tuple(requirements))


def choose_link(segment_id: str, linked: Collection[str] | None, names: Mapping[str, str]) -> SegmentLink:
    """Pick a segment's own aggregate out of those its provider is in (None: there is no provider).

    `names` has the names of Nova's aggregates by UUID.
    """
    if linked is None:
        return SegmentLink(problem="has no resource provider in Placement")
    own = [uuid for uuid, name in names.items() if name == published_name(segment_id)]
    if own:
        if own[0] in linked:
            return SegmentLink((own[0],))
        return SegmentLink(problem="has a resource provider that is not in the segment's aggregate")
    # Without one of Neutron's name, any aggregate of the provider counts, as it does for Nova.
    others = [uuid for uuid in linked if not names.get(uuid, "").startswith(published_name(""))]
    if others:
        return SegmentLink(tuple(sorted(others)))
    return SegmentLink(problem="has no aggregate")


def fits_any_segment(nic: Nic, network: RoutedNetwork) -> bool:
    """Whether its addresses are from subnets on no segment, or can only come from those."""
    usable = {fixed.subnet_id for fixed in nic.fixed_ips}
    usable = usable or {subnet.id for subnet in network.subnets if subnet.serves(nic.device_owner)}
    return bool(usable) and usable <= {subnet.id for subnet in network.subnets if not subnet.segment_id}


def _requirements(nic: Nic, network: RoutedNetwork) -> Iterator[Requirement]:
    if not network.routed:
        return
    segments = network.subnets_by_segment()
    if nic.device_owner == ROUTER_GATEWAY and nic.fixed_ips and fits_any_segment(nic, network):
        yield Requirement(nic, tuple(sorted(segments)))
    elif nic.fixed_ips:
        yield from _for_held_addresses(nic, network)
    elif nic.requested_address:
        yield from _for_requested_address(nic, nic.requested_address, network)
    elif not nic.allocates:
        yield Requirement(nic, tuple(sorted(segments)))
    else:
        # A subnet on no segment serves the hosts of all.
        shared = [s for s in network.subnets if not s.segment_id and s.serves(nic.device_owner)]
        reasons = {id: _cannot_allocate(nic, own + shared, network) for id, own in sorted(segments.items())}
        yield Requirement(
            nic,
            tuple(id for id, reason in reasons.items() if not reason),
            tuple(LeftOut(id, reason) for id, reason in reasons.items() if reason),
        )


def _for_held_addresses(nic: Nic, network: RoutedNetwork) -> Iterator[Requirement]:
    """Neutron checks every address against the new host, so each segment is a requirement of its own."""
    subnets = {subnet.id: subnet for subnet in network.subnets}
    addresses: dict[str, str] = {}
    for fixed in nic.fixed_ips:
        if fixed.subnet_id not in subnets:
            yield Requirement(nic, (), problem=f"its subnet {fixed.subnet_id} is not on its network")
        elif segment_id := subnets[fixed.subnet_id].segment_id:
            addresses.setdefault(segment_id, fixed.ip_address)
    for segment_id, address in sorted(addresses.items()):
        yield _only(nic, segment_id, address, network)


def _for_requested_address(nic: Nic, address: str, network: RoutedNetwork) -> Iterator[Requirement]:
    subnet = next((subnet for subnet in network.subnets if subnet.holds(address)), None)
    if subnet is None:
        yield Requirement(nic, (), problem="no subnet holds that address")
    elif not subnet.serves(nic.device_owner):
        yield Requirement(nic, (), problem=f"subnet {subnet.id} serves only {_service_types([subnet])}")
    elif subnet.segment_id:
        yield _only(nic, subnet.segment_id, address, network)


def _only(nic: Nic, segment_id: str, address: str, network: RoutedNetwork) -> Requirement:
    others = sorted(network.subnets_by_segment().keys() - {segment_id})
    return Requirement(nic, (segment_id,), tuple(LeftOut(id, f"does not hold {address}") for id in others))


def _cannot_allocate(nic: Nic, subnets: Sequence[SegmentSubnet], network: RoutedNetwork) -> str | None:
    if not subnets:
        return "has no subnet"
    serving = [subnet for subnet in subnets if subnet.serves(nic.device_owner)]
    if not serving:
        return f"serves only {_service_types(subnets)}"
    # A port gets one address of each family that is offered, or Neutron refuses it.
    for version in (4, 6):
        family = [subnet for subnet in serving if subnet.ip_version == version and not subnet.stateless]
        if family and not any(network.free.get(subnet.id, 1) > 0 for subnet in family):
            return f"has no free IPv{version} address"
    return None


def _service_types(subnets: Iterable[SegmentSubnet]) -> str:
    return ", ".join(sorted({each for subnet in subnets for each in subnet.service_types}))


def _with_aggregates(requirement: Requirement, links: Mapping[str, SegmentLink]) -> Requirement:
    aggregates = {id: links[id].aggregates for id in requirement.segments if links[id].aggregates}
    lost = (LeftOut(id, links[id].problem, True) for id in requirement.segments if id not in aggregates)
    return Requirement(
        requirement.nic,
        tuple(aggregates),
        (*requirement.left_out, *lost),
        tuple(sorted(set().union(*aggregates.values()))),
        requirement.problem,
    )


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


def spread(
    domains: Sequence[Reach], hosts: Sequence[str], members: Collection[str], wanted: int
) -> list[str]:
    """Add `hosts` to an HA router's `members` until there are `wanted`, or all of them for 0.

    Each is the first of those that share the least with the others. `domains` has what each host can fail
    with, such as its segments, and the earlier ones weigh more.
    """
    chosen, others = list(members), [host for host in hosts if host not in members]

    def shared(host: str) -> list[int]:
        return [sum(not of[host].isdisjoint(of[member]) for member in chosen) for of in domains]

    while others and (not wanted or len(chosen) < wanted):
        chosen.append(min(others, key=shared))
        others.remove(chosen[-1])
    return chosen
