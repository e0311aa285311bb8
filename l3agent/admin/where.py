"""Which of this host's routers an address belongs to."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from l3agent.admin.inventory import EXTERNAL_DEVICES, Inventory, Place, routers_in
from l3agent.admin.status import ComponentStatus, find_router
from l3agent.errors import L3AgentError
from l3agent.model.ports import AddressKind, CloudPort, VmPort, Whereabouts
from l3agent.model.router import FloatingIP, Router
from l3agent.model.values import IP


def _gateway_host(router: Router, places: list[Place], here: str) -> str | None:
    """The server learns of a failover only later."""
    members = [place for place in places if place.ha_state]
    if any(place.is_serving for place in members):
        return here
    return None if members and router.gw_port_host == here else router.gw_port_host or None


def _matches(address: IP, router: Router, places: list[Place], here: str) -> Iterator[Whereabouts]:
    central = _gateway_host(router, places, here)
    if not router.distributed and not router.ha:
        central = here

    def match(
        kind: AddressKind, host: str | None, fixed: IP | None = None, floating: IP | None = None
    ) -> Whereabouts:
        return Whereabouts(address, kind, router.id, router.name, router.project_id, host, fixed, floating)

    def host_of(ip: FloatingIP) -> str | None:
        return ip.host if router.distributed and not ip.dvr_snat_bound else central

    routers = [place.info.router for place in places if place.info]
    floating_ips = {ip.id: ip for each in routers for ip in each.floating_ips if ip.fixed_ip_address}.values()
    for ip in floating_ips:
        if ip.floating_ip_address == address:
            yield match("floating", host_of(ip), ip.fixed_ip_address, address)
    if any(ip.floating_ip_address == address for each in routers for ip in each.forwarding_ips):
        yield match("forwarding", central)
    if router.gw_port and any(own.ip == address for own in router.gw_port.addresses):
        yield match("gateway", central)
    inner = [
        own
        for each in routers
        for port in (*each.all_interfaces, *each.snat_interfaces)
        for own in port.addresses
    ]
    if any(own.ip == address for own in inner):
        yield match("interface", central)
    elif any(own.holds(address) for own in inner):
        its = next((ip for ip in floating_ips if ip.fixed_ip_address == address), None)
        yield match(
            "fixed", host_of(its) if its else central, address, its.floating_ip_address if its else None
        )


def _subnets(router: Router) -> set[str]:
    return {fixed.subnet_id for port in router.all_interfaces for fixed in port.fixed_ips}


def find(inventory: Inventory, address: IP) -> tuple[list[Whereabouts], list[str]]:
    """The matches, and what they leave out.

    A subnet that holds the address is a match only if none has a port with it. It may be an address pair.
    """
    places, here = inventory.all_places(), inventory.view.settings.host.name
    routers = routers_in(places)
    matches = [match for router, own in routers.values() for match in _matches(address, router, own, here)]
    if any(
        own.ip == address
        for p in places
        if p.wanted.name.is_fip
        for _, own in p.own_addresses(EXTERNAL_DEVICES)
    ):
        matches.append(Whereabouts(address, "agent gateway", None, None, None, here))
    if not (fixed := sorted({match.fixed_address for match in matches if match.fixed_address})):
        return matches, []
    try:
        ports = inventory.ports(fixed_ips={"ip_address": fixed})
    except L3AgentError as error:
        return matches, [f"the ports are unknown: {error.cause}"]

    def port_of(match: Whereabouts) -> CloudPort | None:
        subnets = _subnets(routers[match.router_id][0]) if match.router_id else set()
        return next((port for port in ports if port.subnets_of(match.fixed_address or "") & subnets), None)

    matches = [
        replace(match, port=VmPort.of(port)) if (port := port_of(match)) else match for match in matches
    ]
    return [match for match in matches if match.port or match.kind != "fixed"] or matches, []


def resolve(inventory: Inventory, rows: list[ComponentStatus], text: str) -> tuple[str, Whereabouts | None]:
    """The one router that has this name, id or address. For an address, also its match."""
    try:
        address = IP(text)
    except ValueError:
        return find_router(rows, text), None
    found: dict[str, Whereabouts | None] = {
        m.router_id: m for m in reversed(find(inventory, address)[0]) if m.router_id
    }
    # Tenants choose names, so a name must not hide an address.
    with contextlib.suppress(L3AgentError):
        found.setdefault(find_router(rows, text), None)
    if not found:
        raise L3AgentError(
            f"no router on this host has the address {address}", "try `l3agent where --os-cloud`"
        )
    if len(found) > 1:
        raise L3AgentError(
            f"{address} fits {len(found)} routers", f"give an id from `l3agent where {address}`"
        )
    return next(iter(found.items()))
