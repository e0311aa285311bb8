"""Port forwarding: single ports, or ranges, of a floating IP lead to fixed IPs."""

import re
from collections.abc import Iterable
from typing import ClassVar

from msgspec.structs import replace

from l3agent.features.feature import Feature
from l3agent.model.components import ComponentType
from l3agent.model.objects import VersionedObject
from l3agent.model.router import FloatingIP, Router
from l3agent.model.values import IP, Text, Word
from l3agent.routers.component import RouterComponent
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.topics import pushes_of
from l3agent.state.names import device_name
from l3agent.state.namespace import Namespace
from l3agent.state.nat import Forwarding
from l3agent.state.network import Address

_RANGE = re.compile(r"([0-9]{1,5})(?::([0-9]{1,5}))?")


def _port_range(text: str | int | None, single: int | None, name: str) -> tuple[int, int]:
    given = single if text is None else text
    match = _RANGE.fullmatch(str(given))
    if match:
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= 65535:
            return first, last
    raise ValueError(f"{name} {str(given)[:60]!r} is not a port or a range of ports")


class PortForwarding(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "PortForwarding"
    resource_version: ClassVar[str] = "1.3"

    id: Text
    floatingip_id: Text
    protocol: Word
    internal_ip_address: IP
    external_port_range: Text | int | None = None
    internal_port_range: Text | int | None = None
    external_port: int | None = None
    internal_port: int | None = None

    def __post_init__(self) -> None:
        (first, last), (inner_first, inner_last) = self.external_ports, self.internal_ports
        if inner_last - inner_first not in (0, last - first):
            raise ValueError("internal_port_range must be one port, or as long as external_port_range")
        if self.internal_ip_address.version != 4:
            raise ValueError(f"internal_ip_address {self.internal_ip_address} is not an IPv4 address")

    @property
    def external_ports(self) -> tuple[int, int]:
        return _port_range(self.external_port_range, self.external_port, "external_port_range")

    @property
    def internal_ports(self) -> tuple[int, int]:
        return _port_range(self.internal_port_range, self.internal_port, "internal_port_range")

    def on(self, address: IP) -> Forwarding:
        (first, last), (inner_first, inner_last) = self.external_ports, self.internal_ports
        target, protocol = self.internal_ip_address, self.protocol.lower()
        return Forwarding(address, protocol, first, last, target, inner_first, inner_first != inner_last)


PortForwardings = tuple[PortForwarding, ...]


class PortForwardingFeature(Feature[PortForwardings]):
    name = "port_forwarding"
    extensions = ("port_forwarding",)
    topics = (pushes_of(PortForwarding),)
    saved_as = PortForwardings

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: PortForwardings | None
    ) -> PortForwardings:
        if component is ComponentType.DISTRIBUTED or not router.forwarding_ips:
            return ()
        return calls.pull_all(PortForwarding, floatingip_id=[ip.id for ip in router.forwarding_ips])

    def refers_to(self, router: Router, data: PortForwardings | None) -> Iterable[str]:
        return (ip.id for ip in router.forwarding_ips)

    def floating_ips(self, component: RouterComponent) -> list[FloatingIP]:
        router = component.info.router
        if component.type is ComponentType.DISTRIBUTED or not router.gw_port:
            return []
        return sorted(router.forwarding_ips, key=lambda ip: ip.floating_ip_address)

    def extend(
        self, wanted: Namespace, component: RouterComponent, data: PortForwardings | None
    ) -> Namespace:
        gateway = component.info.router.gw_port
        addresses = {ip.id: ip.floating_ip_address for ip in self.floating_ips(component)}
        if not gateway or not addresses:
            return wanted
        forwardings = None
        if data is not None:
            rules = sorted((rule for rule in data if rule.floatingip_id in addresses), key=lambda r: r.id)
            forwardings = tuple(rule.on(addresses[rule.floatingip_id]) for rule in rules)
        device = device_name("qg", gateway.id)
        wanted = wanted.with_addresses(Address(device, ip.with_length()) for ip in addresses.values())
        return replace(wanted, nat=replace(wanted.nat, forwardings=forwardings))
