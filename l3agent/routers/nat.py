"""The NAT and address scopes that each type of namespace wants."""

from collections.abc import Sequence

from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP, Port
from l3agent.model.router_info import RouterInfo
from l3agent.routers import boundary
from l3agent.routers.scopes import address_scopes
from l3agent.state.nat import FloatingNat, GatewayNat, MetadataRules, NatAndScopes
from l3agent.state.network import Address


def _floating(floating_ips: Sequence[FloatingIP]) -> tuple[FloatingNat, ...]:
    return tuple(
        [
            FloatingNat(ip.floating_ip_address, ip.fixed_ip_address)
            for ip in floating_ips
            if ip.fixed_ip_address
        ]
    )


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
            boundary=boundary.decide(router, host, inner.values(), has_exit=False),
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
        boundary=boundary.decide(router, host, inner.values(), has_exit=True, needs_syn=router.distributed),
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
        boundary=boundary.decide(
            router,
            host,
            inner.values(),
            has_exit=external is not None,
            known_neighbours=info.neighbour_count,
        ),
    )


def for_floating() -> NatAndScopes:
    """For a `fip-` namespace, which only routes."""
    return NatAndScopes(tracked=False)
