"""What the operators' commands know of this host's routers: the agent's own state, and the server's ports."""

import dataclasses
import math
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any

from l3agent.admin import status
from l3agent.admin.status import AgentView
from l3agent.agent.slots import RouterSlot, Slot
from l3agent.errors import L3AgentError, one_line
from l3agent.model.ports import CloudPort
from l3agent.model.router import Router, RouterInfo
from l3agent.model.values import IP, Cidr
from l3agent.state.diagnostics import Watchpoint
from l3agent.state.namespace import Namespace
from l3agent.state.network import MAIN_TABLE, Hop, Route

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
    def routes(self) -> tuple[Route, ...]:
        return (*self.wanted.layout.routes, *(self.wanted.vrrp.routes if self.wanted.vrrp else ()))

    def own_addresses(self, devices: tuple[str, ...]) -> Iterator[tuple[str, Cidr]]:
        """With their devices, and without floating IPs and link-local addresses."""
        for address in self.wanted.addresses:
            if (
                address.device.startswith(devices)
                and address.cidr.host_bits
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

    def next_hops(self) -> list[Hop]:
        """The external network's gateways. In `fip-`, the routers' shares have the routes."""
        defaults = (
            route for route in self.routes if not route.destination.length and route.table == MAIN_TABLE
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
    """Any thread but the loop may use it."""

    def __init__(self, view: AgentView, drained: Container[str]) -> None:
        self.view, self._drained = view, drained
        self._server_error, self._ask_again_at = "", -math.inf

    def _places(self, slots: Iterable[Slot | None]) -> list[Place]:
        return list(filter(None, (_place(slot, self._drained) for slot in dict.fromkeys(slots) if slot)))

    def places(self, router_id: str) -> list[Place]:
        """In the order in which a packet from a guest meets them."""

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
        """A server that has not answered is left alone for a while, or each router would wait for it."""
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
    """Only a standby's HA port has to be wired."""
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
