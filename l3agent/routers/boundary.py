"""The boundary that each type of namespace wants, and its verdict on a connection that is open already."""

from collections.abc import Iterable, Sequence

import netaddr

from l3agent.model.host import HostSettings
from l3agent.model.router import Port, Router
from l3agent.model.values import Cidr, merged
from l3agent.state.boundary import NEIGHBOUR_LIMIT, Boundary, Crossing, DropReason
from l3agent.state.namespace import Namespace


def _subnets(ports: Iterable[Port]) -> list[Cidr]:
    return [address.network for port in ports for address in port.addresses]


def _external_subnets(gateway: Port) -> list[Cidr]:
    return [*_subnets([gateway]), *(subnet.cidr.network for subnet in gateway.extra_subnets)]


def _trusted_sources(router: Router, gateway: Port, host: HostSettings) -> tuple[Cidr, ...]:
    """The operator's, and each external next hop of the router's own routes with what lies behind it."""
    inner, external = _subnets(router.all_interfaces), _external_subnets(gateway)
    outward = [
        route
        for route in router.routes
        if route.nexthop.version == 4
        and any(subnet.holds(route.nexthop) for subnet in external)
        and not any(subnet.holds(route.nexthop) for subnet in inner)
    ]
    if not outward:
        return host.trusted_external_sources
    # A default route through one neighbour says nothing about the others.
    behind = netaddr.IPSet(merged(route.network for route in outward)) - netaddr.IPSet([*inner, *external])
    next_hops = (route.nexthop.with_length() for route in outward)
    return merged([*map(Cidr, map(str, behind.iter_cidrs())), *next_hops, *host.trusted_external_sources])


def _large(subnets: Sequence[Cidr]) -> tuple[Cidr, ...]:
    """The subnets of each family in which there are more addresses than may be tried at once."""
    found = merged(subnets)
    sizes = {version: sum(1 << s.host_bits for s in found if s.version == version) for version in (4, 6)}
    return tuple(subnet for subnet in found if sizes[subnet.version] > NEIGHBOUR_LIMIT)


def neighbour_limit(known_neighbours: int) -> int:
    """Neighbours with a permanent entry are tried like any other, so the limit grows to leave them room."""
    return NEIGHBOUR_LIMIT << (2 * known_neighbours // NEIGHBOUR_LIMIT).bit_length()


def decide(
    router: Router,
    host: HostSettings,
    inner: Iterable[Port],
    *,
    has_exit: bool,
    needs_syn: bool = False,
    known_neighbours: int = 0,
) -> Boundary:
    gateway = router.gw_port if has_exit else None
    behind_snat = gateway is not None and router.enable_snat
    return Boundary(
        behind_snat=behind_snat,
        trusted_sources=_trusted_sources(router, gateway, host) if gateway and behind_snat else (),
        needs_syn=needs_syn,
        large_subnets=_large([*_subnets(inner), *(_external_subnets(gateway) if gateway else ())]),
        neighbour_limit=neighbour_limit(known_neighbours),
    )


def refusal(wanted: Namespace, crossing: Crossing, *, is_encrypted: bool) -> DropReason | None:
    """Why the boundary would drop a connection, if it would."""
    connection, incoming, outgoing = crossing
    nat, boundary = wanted.nat, wanted.nat.boundary
    comes_in, goes_out = (device.startswith(("qg-", "rfp-")) for device in (incoming, outgoing))
    if "ha-" in (incoming[:3], outgoing[:3]):
        return "ha_network"
    if comes_in and goes_out:
        return "relayed" if nat.gateway else None
    if connection.source.version == 6 or connection.is_translated or not boundary.behind_snat:
        return None
    if connection.is_expected or is_encrypted:
        return None
    if comes_in and outgoing not in nat.routed_devices:
        is_trusted = any(prefix.holds(connection.source) for prefix in boundary.trusted_sources)
        return None if is_trusted else "unsolicited"
    return "untranslated" if goes_out and incoming not in nat.routed_devices else None
