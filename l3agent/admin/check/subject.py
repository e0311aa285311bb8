"""What one component's part of a check is about, and what it leaves to probes and to other hosts."""

import collections
import contextlib
import dataclasses
import functools
from typing import NamedTuple

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.admin.check.report import Leg, Question, Stop
from l3agent.admin.inventory import INNER_DEVICES, Inventory, Place
from l3agent.admin.status import ComponentStatus
from l3agent.errors import L3AgentError
from l3agent.model.router import CloudPort, Router, Whereabouts
from l3agent.model.values import IP, Cidr
from l3agent.state.dataplane import Dataplane
from l3agent.state.diagnostics import Level
from l3agent.state.nat import Forwarding

# Of a router's floating IPs, subnets and next hops, so many are followed. Drift shows a fault in the others.
MOST_FOLLOWED = 16
# Of the VMs that one host has on one subnet, so many are asked.
_WITNESSES = 2


class Guest(NamedTuple):
    address: IP
    floating: IP | None = None
    # Otherwise any host of a subnet is meant.
    is_real: bool = True
    # If the address that was asked about leads to it this way.
    forwarding: Forwarding | None = None


class Link(NamedTuple):
    """A neighbour of the router's that is to be probed."""

    namespace: str
    device: str
    target: IP
    # `vm`, `next hop`, `gateway`, or `link` for the router's own other end.
    check: str
    # Of a failure.
    level: Level = "error"
    # The source of the pings, if not the device's address.
    speaks_as: IP | None = None
    # A TCP port that must be open.
    port: int | None = None
    # For people: what goes this way.
    note: str = ""

    @property
    def name(self) -> str:
        kind = {"vm": "VM", "link": "router's other namespace at", "peer": "far end"}.get(
            self.check, self.check
        )
        return f"the {kind} {self.target}{self.note}"


def _any_host(own: Cidr, taken: set[IP]) -> IP | None:
    first, size = own.network.ip.number, len(own.ip.packed)
    numbers = range(first + 1, min(own.last.number, first + len(taken) + 2))
    return next((ip for ip in (IP.from_bytes(n.to_bytes(size)) for n in numbers) if ip not in taken), None)


@dataclasses.dataclass
class Subject:
    inventory: Inventory
    question: Question
    # The component's namespace, and then any `fip-`.
    places: list[Place]
    rows: list[ComponentStatus]
    # None if the whole router is meant.
    match: Whereabouts | None
    # The steps fill these.
    links: list[Link] = dataclasses.field(default_factory=list)
    legs: list[Leg] = dataclasses.field(default_factory=list)
    onward: list[Stop] = dataclasses.field(default_factory=list)
    _ports: dict[IP, CloudPort | None] = dataclasses.field(default_factory=dict)

    @property
    def dataplane(self) -> Dataplane:
        return self.inventory.view.dataplane

    @property
    def here(self) -> str:
        return self.inventory.view.settings.host.name

    @property
    def place(self) -> Place:
        return self.places[0]

    @property
    def router(self) -> Router:
        assert self.place.info
        return self.place.info.router

    @property
    def is_one_vm(self) -> bool:
        match = self.match
        return bool(match and (match.fixed_address or (match.kind == "forwarding" and self.question.port)))

    @property
    def severity(self) -> Level:
        """The level of a fault that breaks one VM or subnet, and may be the tenant's wish."""
        return "error" if self.is_one_vm else "warning"

    @property
    def is_about_inbound(self) -> bool:
        """Whether the port that the operator has named is on a public address."""
        return self.match is not None and self.match.kind in ("floating", "forwarding")

    def go_on(self, host: str | None, guest: IP | None, **changed: object) -> None:
        """Have a guest's path go on to its host, or with None to the gateway's."""
        question = replace(self.question, address=guest if self.match else None, is_last=True)
        if self.is_about_inbound:
            # That host may not know the public address, whose port this is.
            question = replace(question, protocol="icmp", port=None)
        self.onward.append(Stop(host, replace(question, distributed=host is not None, **changed)))

    def _read_ports(self, **fixed_ips: list[str]) -> list[CloudPort]:
        subnets = [fixed.subnet_id for port in self.router.all_interfaces for fixed in port.fixed_ips]
        ports = self.inventory.ports(fixed_ips={"subnet_id": subnets, **fixed_ips}) if subnets else []
        self._ports.update((f.ip_address, p) for p in ports for f in p.fixed_ips if f.subnet_id in subnets)
        return ports

    def port_of(self, address: IP) -> CloudPort | None:
        """The port that has an address on the router's subnets, if the server says so."""
        if address not in self._ports:
            with contextlib.suppress(L3AgentError):
                self._read_ports(ip_address=[address])
        return self._ports.setdefault(address, None)

    def host_of(self, address: IP) -> str | None:
        port = self.port_of(address)
        known = (ip.host for ip in self.router.floating_ips if ip.fixed_ip_address == address)
        return (port.host if port else next(known, None)) or None

    @functools.cached_property
    def witnesses(self) -> dict[tuple[str, str], list[IP]]:
        """By device and host, a few VMs that run. It raises if the server is away."""
        found: dict[tuple[str, str], list[IP]] = collections.defaultdict(list)
        for port in self._read_ports():
            is_vm = not (port.device_owner or "").startswith(constants.DEVICE_OWNER_NETWORK_PREFIX)
            address = min((fixed.ip_address for fixed in port.fixed_ips), key=lambda ip: ip.version)
            if (
                is_vm
                and port.host
                and port.status == "ACTIVE"
                and (device := self.place.device_towards(address))
            ):
                found[device, port.host].append(address)
        return {key: sorted(addresses)[:_WITNESSES] for key, addresses in sorted(found.items())}

    @functools.cached_property
    def guests(self) -> list[Guest]:
        """The guests whose traffic is to be followed. A standby has none, as it must stay silent."""
        match, nat = self.match, self.place.wanted.nat
        if not self.place.is_serving:
            return []
        if match and match.fixed_address:
            floating = next((ip.address for ip in nat.floating if ip.address == match.floating_address), None)
            return [Guest(IP(match.fixed_address), floating)]
        if match:
            port, protocol = self.question.port, self.question.protocol
            return [
                Guest(item.target, forwarding=item)
                for item in nat.forwardings or ()
                if item.address == match.address
                if not port or (item.protocol == protocol and item.first <= port <= item.last)
            ][:MOST_FOLLOWED]
        ports = (*self.router.all_interfaces, *self.router.snat_interfaces)
        taken = {ip.fixed_ip_address for ip in self.router.floating_ips if ip.fixed_ip_address}
        taken.update(own.ip for port in ports for own in port.addresses)
        anyone = (_any_host(own, taken) for _, own in self.place.own_addresses(INNER_DEVICES))
        subnets = [Guest(address, is_real=False) for address in anyone if address]
        return subnets[:MOST_FOLLOWED] + [Guest(ip.fixed, ip.address) for ip in nat.floating[:MOST_FOLLOWED]]
