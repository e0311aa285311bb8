"""The NAT, the address scopes and the boundary that each type of namespace wants."""

from collections.abc import Iterable, Mapping, Sequence

import netaddr

from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP, Port, Router, RouterInfo
from l3agent.model.values import Cidr, Version, merged
from l3agent.state.boundary import NEIGHBOUR_LIMIT, Boundary, Crossing, DropReason
from l3agent.state.namespace import Namespace
from l3agent.state.nat import FloatingNat, GatewayNat, MetadataRules, NatAndScopes, Scope
from l3agent.state.network import Address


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


def decide_boundary(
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


def boundary_refusal(wanted: Namespace, crossing: Crossing, *, is_encrypted: bool) -> DropReason | None:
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
    if nat.fip_link and all(ip.fixed != connection.source for ip in nat.floating):
        # It is sent on to `snat-`, which translates it.
        return None
    return "untranslated" if goes_out and incoming not in nat.routed_devices else None


def _numbers(router: Router, inner: Iterable[Port], *, default_snat: bool) -> dict[str | None, int]:
    """The order in which the stock agent gives out its marks, which a hand-back has to foresee."""
    gateway = router.gw_port
    met = [None, gateway.scope(4) if gateway and default_snat else None]
    for port in (*router.all_interfaces, *inner, *([gateway] if gateway else [])):
        met += port.scope(4), port.scope(6)
    return {scope: number for number, scope in enumerate(dict.fromkeys(met))}


def address_scopes(
    router: Router,
    inner: Mapping[str, Port],
    external: str | None,
    floating_ips: Sequence[FloatingIP],
    *,
    default_snat: bool,
) -> tuple[Scope, ...]:
    """A device has a scope only in a family in which its port has an address."""
    gateway = router.gw_port if external else None
    ports = {**inner, external: gateway} if external and gateway else inner
    devices: dict[tuple[Version, str | None], list[str]] = {}
    for device, port in sorted(ports.items()):
        for version in {address.version for address in port.addresses}:
            devices.setdefault((version, port.scope(version)), []).append(device)

    crossing: dict[str | None, list[FloatingNat]] = {}
    if gateway:
        outside = gateway.scope(4)
        for ip in floating_ips:
            if ip.fixed_ip_address_scope != outside and ip.fixed_ip_address:
                pair = FloatingNat(ip.floating_ip_address, ip.fixed_ip_address)
                crossing.setdefault(ip.fixed_ip_address_scope, []).append(pair)

    numbers = _numbers(router, inner.values(), default_snat=default_snat)
    for scope in crossing:
        # A fixed IP behind a second router can be in a scope that no device here has.
        numbers.setdefault(scope, len(numbers))
        devices.setdefault((4, scope), [])
    scopes = (
        Scope(
            version,
            numbers[scope],
            tuple(names),
            external=gateway is not None and gateway.scope(version) == scope,
            crossing=tuple(crossing.get(scope, ())) if version == 4 else (),
        )
        for (version, scope), names in devices.items()
    )
    return tuple(sorted(scopes, key=lambda scope: (scope.version, scope.number)))


def _floating(floating_ips: Sequence[FloatingIP]) -> tuple[FloatingNat, ...]:
    pairs = ((ip.floating_ip_address, ip.fixed_ip_address) for ip in floating_ips)
    return tuple(FloatingNat(address, fixed) for address, fixed in pairs if fixed)


def _inner_addresses(inner: dict[str, Port]) -> tuple[Address, ...]:
    return tuple(
        Address(device, a) for device, port in inner.items() for a in port.addresses if a.version == 4
    )


def _metadata(host: HostSettings, *, served_here: bool) -> MetadataRules | None:
    if host.metadata is None:
        return None
    given = host.metadata
    redirect = served_here and host.metadata_proxy
    return MetadataRules(given.ipv4_address, given.ipv6_address, given.port, given.mark, redirect)


def for_gateway(
    info: RouterInfo,
    host: HostSettings,
    *,
    inner: dict[str, Port],
    external: str | None,
    floating_ips: Sequence[FloatingIP],
    metadata: bool,
    ha: bool,
    learns_default: bool,
) -> NatAndScopes:
    """For a legacy `qrouter-` or an `snat-` namespace. `inner` is by device; `external` is the `qg-` one."""
    router = info.router
    port = router.gw_port if external else None
    scopes = address_scopes(router, inner, external, floating_ips, default_snat=router.enable_snat)
    if port is None:
        return NatAndScopes(
            scopes=scopes,
            metadata=_metadata(host, served_here=metadata),
            boundary=decide_boundary(router, host, inner.values(), has_exit=False),
            quiet_standby=ha,
        )
    address = next((address.ip for address in port.addresses if address.version == 4), None)
    return NatAndScopes(
        gateway=GatewayNat(address, router.enable_snat, host.external_ingress_mark),
        random_fully=host.random_fully,
        floating=_floating(floating_ips),
        inner_addresses=_inner_addresses(inner),
        scopes=scopes,
        metadata=_metadata(host, served_here=metadata),
        # A switch may flood a DVR router's packet to another host, which sends it here. If SNAT took up that
        # connection in its middle, the peer's answer would reset it.
        boundary=decide_boundary(router, host, inner.values(), has_exit=True, needs_syn=router.distributed),
        quiet_standby=ha,
        learns_default=ha and learns_default,
    )


def for_distributed(
    info: RouterInfo,
    host: HostSettings,
    *,
    inner: dict[str, Port],
    external: str | None,
    floating_ips: Sequence[FloatingIP],
) -> NatAndScopes:
    """For the `qrouter-` namespace of a DVR router. `external` is the `rfp-` device."""
    router = info.router
    served = floating_ips if external else ()
    # The stock agent numbers the scopes of both namespaces together, and starts with `snat-`.
    has_snat = router.ha_interface is not None if router.ha else router.gw_port_host == host.name
    return NatAndScopes(
        fip_link=external is not None,
        random_fully=host.random_fully,
        floating=_floating(served),
        inner_addresses=_inner_addresses(inner),
        scopes=address_scopes(router, inner, external, served, default_snat=has_snat and router.enable_snat),
        metadata=_metadata(host, served_here=True),
        boundary=decide_boundary(
            router,
            host,
            inner.values(),
            has_exit=external is not None,
            known_neighbours=info.neighbour_count,
        ),
    )
