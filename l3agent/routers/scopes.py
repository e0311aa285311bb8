"""Address scopes: which devices may exchange traffic, and which floating IPs cross between them."""

from collections.abc import Iterable, Mapping, Sequence

from l3agent.model.router import FloatingIP, Port, Router
from l3agent.model.values import Version
from l3agent.state.nat import FloatingNat, Scope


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
