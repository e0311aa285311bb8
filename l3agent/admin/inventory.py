"""What the commands know of this host's routers, and which of them an address belongs to."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from l3agent.admin import status
from l3agent.admin.status import AgentView, ComponentStatus, find_router
from l3agent.agent.tracker import RouterSlot, Slot
from l3agent.errors import L3AgentError, one_line
from l3agent.model.components import ComponentType
from l3agent.model.router import AddressKind, CloudPort, FloatingIP, Router, RouterInfo, VmPort, Whereabouts
from l3agent.model.values import IP, Cidr
from l3agent.state.diagnostics import Interface, Probe, Watchpoint
from l3agent.state.namespace import Namespace
from l3agent.state.network import MAIN_TABLE, Hop, PluggedPort

_SERVER_TIMEOUT, _SERVER_REST = 5.0, 15.0
INNER_DEVICES, EXTERNAL_DEVICES = ("qr-", "sg-"), ("qg-", "fg-")


@dataclasses.dataclass(frozen=True)
class Place:
    """One namespace, as the loop had it at one moment."""

    wanted: Namespace
    # None for `fip-`.
    info: RouterInfo | None = None
    # As in `status`. None without HA.
    ha_state: str | None = None

    @property
    def is_serving(self) -> bool:
        return self.ha_state in (None, "active")

    @property
    def is_distributed(self) -> bool:
        """Whether it is a distributed component's, as `fip-` is too."""
        return self.wanted.component in (ComponentType.DISTRIBUTED, None)

    def own_addresses(self, devices: tuple[str, ...]) -> Iterator[tuple[str, Cidr]]:
        """The router's addresses on these devices, without floating IPs and link-local ones."""
        for address in self.wanted.addresses:
            if (
                address.device.startswith(devices)
                and (address.cidr.host_bits or self.wanted.name.is_fip)
                and not address.cidr.ip.is_link_local_v6
            ):
                yield address.device, address.cidr

    def is_behind(self, address: IP) -> bool:
        """Whether it is on a tenant network, or beyond an appliance there."""
        device = next((device for cidr, device in self.wanted.destinations if cidr.holds(address)), "")
        return device.startswith(INNER_DEVICES)

    def device_towards(self, address: IP) -> str | None:
        """The port on the tenant subnet that has the address."""
        return next((device for device, own in self.own_addresses(INNER_DEVICES) if own.holds(address)), None)

    def probe(self, device: str, target: IP) -> Probe | None:
        """ARP or NDP for a neighbour, if the router has an address of its family on that device."""
        own = [
            a.cidr for a in self.wanted.addresses if a.device == device and a.cidr.version == target.version
        ]
        own.sort(key=lambda cidr: (not cidr.holds(target), cidr.ip.is_link_local_v6, not cidr.host_bits))
        return Probe(Interface(self.wanted.name, device), "neighbour", own[0].ip, target) if own else None

    def port(self, device: str) -> PluggedPort | None:
        return next((port for port in self.wanted.ports if port.device == device), None)

    def next_hops(self) -> list[Hop]:
        """The external network's gateways. In `fip-`, the routers' shares have the routes."""
        defaults = (
            route
            for route in self.wanted.routes
            if not route.destination.length and route.table == MAIN_TABLE
        )
        return [
            hop
            for route in defaults
            for hop in route.hops
            if hop.via and hop.device.startswith(EXTERNAL_DEVICES)
        ]


def _place(slot: Slot, drained: Container[str]) -> Place | None:
    if slot.wanted is None or not isinstance(slot, RouterSlot):
        return Place(slot.wanted) if slot.wanted else None
    info = slot.component.info if slot.component else None
    return Place(slot.wanted, info, status.ha_state(slot, drained) if slot.wanted.vrrp else None)


def fip_next_hops(wanted: Namespace) -> list[Hop]:
    """The gateways of a distributed component's share of `fip-`."""
    routes = wanted.fip_link.layout.routes if wanted.fip_link else ()
    return [hop for route in routes if not route.destination.length for hop in route.hops if hop.via]


class Inventory:
    """Reads the agent's namespaces and the server's ports, for any thread but the loop."""

    def __init__(self, view: AgentView, drained: Container[str]) -> None:
        self.view, self._drained = view, drained
        self._server_error, self._ask_again_at = "", -math.inf

    def _places(self, slots: Iterable[Slot | None]) -> list[Place]:
        return list(filter(None, (_place(slot, self._drained) for slot in dict.fromkeys(slots) if slot)))

    def places(self, router_id: str) -> list[Place]:
        """A router's namespaces, in the order in which a packet from a guest meets them."""

        def read() -> list[Place]:
            slots = self.view.agent.tracker.slots_of(router_id)
            return self._places([*slots, *(slot.fip for slot in slots)])

        return self.view.loop.ask(read)

    def all_places(self) -> list[Place]:
        return self.view.loop.ask(self.on_the_loop)

    def on_the_loop(self) -> list[Place]:
        """`all_places`, for the loop itself."""
        return self._places(self.view.agent.tracker.slots())

    def ports(self, **filters: Any) -> list[CloudPort]:
        """Ask the server for ports. One that was silent is left alone a while, or each router waits."""
        if time.monotonic() < self._ask_again_at:
            raise L3AgentError(self._server_error)
        began = time.monotonic()
        try:
            return self.view.call(lambda api: api.ports(**filters), _SERVER_TIMEOUT)
        except L3AgentError as error:
            self._server_error = f"the server did not say ({one_line(error)})"
            if time.monotonic() - began >= _SERVER_TIMEOUT:
                self._ask_again_at = time.monotonic() + _SERVER_REST
            raise L3AgentError(self._server_error) from None


def routers_in(places: Iterable[Place]) -> dict[str, tuple[Router, list[Place]]]:
    found: dict[str, tuple[Router, list[Place]]] = {}
    for place in places:
        if place.info:
            found.setdefault(place.info.router.id, (place.info.router, []))[1].append(place)
    return found


def watchpoints(places: Iterable[Place]) -> list[Watchpoint]:
    """What each namespace depends on. Of a standby's ports, only the HA port has to be wired."""
    places = list(places)
    shared: dict[str, dict[Hop, None]] = {}
    for wanted in (place.wanted for place in places):
        if wanted.fip_link:
            shared.setdefault(wanted.fip_link.namespace, {}).update(dict.fromkeys(fip_next_hops(wanted)))
    return [
        Watchpoint(
            place.wanted.name,
            tuple(p.device for p in place.wanted.ports if place.is_serving or p.device.startswith("ha-")),
            (*place.next_hops(), *shared.get(place.wanted.name, ())) if place.is_serving else (),
        )
        for place in places
    ]


def _gateway_host(router: Router, places: list[Place], here: str) -> str | None:
    """The host that has the router's gateway. The server learns of a failover only later."""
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


def find(
    inventory: Inventory, address: IP, router_id: str | None = None
) -> tuple[list[Whereabouts], list[str]]:
    """The matches in one router or in all, and what they leave out.

    A subnet that holds the address is a match only if none has a port with it. It may be an address pair.
    """
    places = inventory.places(router_id) if router_id else inventory.all_places()
    routers, here = routers_in(places), inventory.view.settings.host.name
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


def announced(inventory: Inventory, matches: list[Whereabouts]) -> list[str]:
    """The prefixes by which this host announces the matches' addresses."""
    found = (
        feature.route_to(place.wanted.name, IP(address))
        for match in matches
        for place in (inventory.places(match.router_id) if match.router_id else ())
        for address in filter(None, (match.address, match.floating_address))
        for feature in inventory.view.agent.features
    )
    return sorted(set(filter(None, found)))


def resolve(
    inventory: Inventory, rows: list[ComponentStatus], text: str, router: str | None = None
) -> tuple[str, Whereabouts | None]:
    """The one router that has this name, id or address, and for an address its match. `router` narrows it."""
    try:
        address = IP(text)
    except ValueError:
        return find_router(rows, text), None
    found: dict[str, Whereabouts | None] = {
        m.router_id: m
        for m in reversed(find(inventory, address, router and find_router(rows, router))[0])
        if m.router_id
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
            f"{address} fits {len(found)} routers", f"name one that `l3agent where {address}` lists"
        )
    return next(iter(found.items()))
