"""What one check is about, and what it finds."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from l3agent.admin.inventory import INNER_DEVICES, Inventory, Place
from l3agent.admin.status import ComponentStatus
from l3agent.model.components import ComponentType
from l3agent.model.router import Router, Whereabouts
from l3agent.model.values import IP, Cidr, Value
from l3agent.state.dataplane import Dataplane
from l3agent.state.diagnostics import Finding, Level, Protocol
from l3agent.state.nat import Forwarding

# Of a router's floating IPs and subnets, so many are followed. Drift shows a fault in the others.
MOST_FOLLOWED = 16


class Verdict(Value, frozen=True):
    router_id: str
    name: str | None
    address: str | None
    works: bool
    # The first error.
    cause: Finding | None
    findings: tuple[Finding, ...]


class Guest(NamedTuple):
    address: IP
    floating: IP | None = None
    # Otherwise any host of a subnet is meant.
    is_real: bool = True
    host: str | None = None
    # If the address that was asked about leads to it this way.
    forwarding: Forwarding | None = None


def _any_host(own: Cidr, taken: set[IP]) -> IP | None:
    first, size = own.network.ip.number, len(own.ip.packed)
    numbers = range(first + 1, min(own.last.number, first + len(taken) + 2))
    return next((ip for ip in (IP.from_bytes(n.to_bytes(size)) for n in numbers) if ip not in taken), None)


@dataclasses.dataclass
class Subject:
    inventory: Inventory
    router_id: str
    rows: list[ComponentStatus]
    # None if the whole router is meant.
    match: Whereabouts | None
    # The connection that the ticket is about, as far as the operator has said.
    peer: IP | None = None
    protocol: Protocol = "icmp"
    port: int | None = None

    @property
    def dataplane(self) -> Dataplane:
        return self.inventory.view.dataplane

    @property
    def here(self) -> str:
        return self.inventory.view.settings.host.name

    @functools.cached_property
    def places(self) -> list[Place]:
        return self.inventory.places(self.router_id)

    @property
    def serving(self) -> list[Place]:
        """The namespaces that carry traffic: not `fip-`, nor a standby, which must stay silent."""
        return [place for place in self.places if place.info and place.is_serving]

    @property
    def router(self) -> Router | None:
        return next((place.info.router for place in self.places if place.info), None)

    @property
    def severity(self) -> Level:
        """The level of a fault that breaks one VM or subnet, and may be the tenant's wish."""
        is_one_vm = self.match and (
            self.match.fixed_address or (self.match.kind == "forwarding" and self.port)
        )
        return "error" if is_one_vm else "warning"

    @property
    def is_about_inbound(self) -> bool:
        """Whether the port that the operator has named is on a public address."""
        return self.match is not None and self.match.kind in ("floating", "forwarding")

    def guests(self, place: Place) -> list[Guest]:
        """The guests whose traffic is to be followed from this namespace."""
        assert place.info
        hosts = {ip.fixed_ip_address: ip.host for ip in place.info.router.floating_ips}
        if self.match and self.match.fixed_address:
            return self._named_guest(place, self.match, hosts)
        if self.match and self.match.kind == "forwarding":
            return self._forwarded_guests(place, self.match)[:MOST_FOLLOWED]
        ports = (*place.info.router.all_interfaces, *place.info.router.snat_interfaces)
        taken = {*filter(None, hosts), *(own.ip for port in ports for own in port.addresses)}
        anyone = (_any_host(own, taken) for _, own in place.own_addresses(INNER_DEVICES))
        subnets = [Guest(address, is_real=False) for address in anyone if address]
        floating = () if self.match else place.wanted.nat.floating[:MOST_FOLLOWED]
        return subnets[:MOST_FOLLOWED] + [
            Guest(ip.fixed, ip.address, host=hosts.get(ip.fixed)) for ip in floating
        ]

    def _named_guest(
        self, place: Place, match: Whereabouts, hosts: Mapping[IP | None, str | None]
    ) -> list[Guest]:
        fixed = IP(match.fixed_address or "")
        host = (match.port.host if match.port else None) or hosts.get(fixed)
        floating = next(
            (ip.address for ip in place.wanted.nat.floating if ip.address == match.floating_address), None
        )
        if place.wanted.component is ComponentType.DISTRIBUTED:
            is_on_the_way = floating is not None or host in (None, self.here)
        else:
            is_on_the_way = floating == match.floating_address
        return [Guest(fixed, floating, host=host)] if is_on_the_way else []

    def _forwarded_guests(self, place: Place, match: Whereabouts) -> list[Guest]:
        return [
            Guest(item.target, forwarding=item)
            for item in place.wanted.nat.forwardings or ()
            if item.address == match.address
            if not self.port or (item.protocol == self.protocol and item.first <= self.port <= item.last)
        ]
