"""What one check is about, and what it finds."""

import dataclasses
import functools
from typing import NamedTuple

from l3agent.admin.inventory import INNER_DEVICES, Inventory, Place
from l3agent.admin.status import ComponentStatus
from l3agent.model.cloud_port import Whereabouts
from l3agent.model.components import ComponentType
from l3agent.model.router import Router
from l3agent.model.values import IP, Cidr, Value
from l3agent.state.dataplane import Dataplane
from l3agent.state.diagnostics import Level, Protocol

# Of a router's floating IPs and subnets, so many are followed. Drift shows a fault in the others.
MOST_FOLLOWED = 16


class Finding(Value, frozen=True):
    check: str
    level: Level
    text: str
    remedy: str | None = None
    namespace: str | None = None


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
        """Without `fip-`, and without a standby, which must stay silent."""
        return [place for place in self.places if place.info and place.is_serving]

    @property
    def router(self) -> Router | None:
        return next((place.info.router for place in self.places if place.info), None)

    @property
    def severity(self) -> Level:
        """For what breaks one VM or subnet, and may be the tenant's wish."""
        return "error" if self.match and self.match.fixed_address else "warning"

    def guests(self, place: Place) -> list[Guest]:
        """Those whose traffic is to be followed from this namespace."""
        assert place.info
        translated = {ip.fixed: ip.address for ip in reversed(place.wanted.nat.floating)}
        hosts = {ip.fixed_ip_address: ip.host for ip in place.info.router.floating_ips}
        is_distributed = place.wanted.component is ComponentType.DISTRIBUTED
        if self.match and self.match.fixed_address:
            fixed, host = IP(self.match.fixed_address), self.match.port.host if self.match.port else None
            floating = IP(self.match.floating_address) if self.match.floating_address else None
            if floating and floating not in {ip.address for ip in place.wanted.nat.floating}:
                # The other component has it, and this one at most passes its traffic on.
                is_ours = is_distributed and host == self.here
                return [Guest(fixed, None, True, host)] if is_ours else []
            is_elsewhere = is_distributed and not floating and host not in (None, self.here)
            return [] if is_elsewhere else [Guest(fixed, floating, True, host or hosts.get(fixed))]
        ports = (*place.info.router.all_interfaces, *place.info.router.snat_interfaces)
        taken = {*filter(None, hosts), *(own.ip for port in ports for own in port.addresses)}
        anyone = (_any_host(own, taken) for _, own in place.own_addresses(INNER_DEVICES))
        subnets = [Guest(address, is_real=False) for address in anyone if address]
        floating_ips = [
            Guest(fixed, address, True, hosts.get(fixed)) for fixed, address in translated.items()
        ]
        return subnets[:MOST_FOLLOWED] + ([] if self.match else floating_ips[:MOST_FOLLOWED])
