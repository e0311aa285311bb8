"""Port forwarding: single ports, or ranges, of a floating IP lead to fixed IPs."""

import bisect
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar, cast, get_args

from msgspec.structs import replace

from l3agent.config.settings import Settings, option
from l3agent.features.feature import Feature
from l3agent.model.components import ComponentType
from l3agent.model.parsing import VersionedObject
from l3agent.model.router import FloatingIP, Router
from l3agent.model.values import IP, Label, LeftOut, Resource, Text
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls
from l3agent.rpc.transport import pushes_of
from l3agent.state.namespace import Namespace
from l3agent.state.nat import Forwarding, Protocol
from l3agent.state.network import Address, device_name

_RANGE = re.compile(r"([0-9]{1,5})(?::([0-9]{1,5}))?")


class PortForwardingSettings(Settings):
    max_ports: int = option(
        "l3agent",
        8192,
        "How much port forwarding one router may have. A single port counts as 1, a range as 16, and a "
        "range that leads to other port numbers as its length, but at most 6,404. "
        "What does not fit is left out.",
        name="max_forwarded_ports",
        min=1,
    )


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
    protocol: Label
    internal_ip_address: IP
    external_port_range: Text | int | None = None
    internal_port_range: Text | int | None = None
    external_port: int | None = None
    internal_port: int | None = None

    def __post_init__(self) -> None:
        _ = self.external_ports, self.internal_ports

    @property
    def external_ports(self) -> tuple[int, int]:
        return _port_range(self.external_port_range, self.external_port, "external_port_range")

    @property
    def internal_ports(self) -> tuple[int, int]:
        return _port_range(self.internal_port_range, self.internal_port, "internal_port_range")

    @property
    def resource(self) -> Resource:
        return Resource("port forwarding", self.id, self.floatingip_id)

    @property
    def why_invalid(self) -> str | None:
        """An update is checked less than a creation, and can leave any of these."""
        (first, last), (inner_first, inner_last) = self.external_ports, self.internal_ports
        if self.protocol.lower() not in get_args(Protocol):
            return f"{self.protocol} has no ports"
        if self.internal_ip_address.version != 4:
            return f"{self.internal_ip_address} is not an IPv4 address"
        if 0 < inner_last - inner_first < last - first:
            return "it has more external ports than internal ones"
        return None

    def on(self, address: IP) -> Forwarding:
        """Internal ports beyond the number of external ones go unused."""
        (first, last), (inner_first, inner_last) = self.external_ports, self.internal_ports
        target, protocol = self.internal_ip_address, cast(Protocol, self.protocol.lower())
        one_to_one = first != last and inner_first != inner_last
        return Forwarding(address, protocol, first, last, target, inner_first, one_to_one, self.resource)


PortForwardings = tuple[PortForwarding, ...]


def _choose(
    rules: Iterable[PortForwarding], addresses: Mapping[str, IP], budget: int
) -> tuple[tuple[Forwarding, ...], list[LeftOut]]:
    """The cheapest go first, so that one huge range pushes no other forwarding out."""
    left_out, candidates = [], []
    for rule in sorted((rule for rule in rules if rule.floatingip_id in addresses), key=lambda rule: rule.id):
        if why_invalid := rule.why_invalid:
            left_out.append(rule.resource.left_out(why_invalid))
        else:
            candidates.append((rule.resource, rule.on(addresses[rule.floatingip_id])))
    chosen: dict[tuple[IP, str], list[Forwarding]] = {}
    room = budget
    for resource, item in sorted(candidates, key=lambda candidate: candidate[1].cost):
        same = chosen.setdefault((item.address, item.protocol), [])
        place = bisect.bisect(same, item.last, key=lambda other: other.first)
        if place and same[place - 1].last >= item.first:
            left_out.append(resource.left_out(f"it overlaps the {same[place - 1]}"))
        elif item.cost > room:
            reason = f"it counts as {item.cost} ports, and the router has room for {budget} in all"
            hint = ": use the same ports inside and outside" if item.is_shifted else ""
            left_out.append(resource.left_out(reason + hint))
        else:
            same.insert(place, item)
            room -= item.cost
    return tuple(item for key in sorted(chosen) for item in chosen[key]), left_out


class PortForwardingFeature(Feature[PortForwardings]):
    name = "port_forwarding"
    extensions = ("port_forwarding",)
    # A port's deletion pushes that of its forwardings from inside its transaction.
    topics = (pushes_of(PortForwarding, may_be_early=True),)
    saved_as = PortForwardings
    settings_classes = (PortForwardingSettings,)
    settings: PortForwardingSettings

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: PortForwardings | None
    ) -> PortForwardings:
        if component is ComponentType.DISTRIBUTED or not router.forwarding_ips:
            return ()
        return calls.pull_all(PortForwarding, floatingip_id=[ip.id for ip in router.forwarding_ips])

    def refers_to(self, router: Router, data: PortForwardings | None) -> Iterable[str]:
        return (ip.id for ip in router.forwarding_ips)

    def size(self, data: PortForwardings) -> int:
        costs = (rule.on(rule.internal_ip_address).cost for rule in data if not rule.why_invalid)
        return min(sum(costs), self.settings.max_ports)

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
            forwardings, left_out = _choose(data, addresses, self.settings.max_ports)
            wanted = wanted.leaving_out(left_out)
        device = device_name("qg", gateway.id)
        wanted = wanted.with_addresses(Address(device, ip.with_length()) for ip in addresses.values())
        return replace(wanted, nat=replace(wanted.nat, forwardings=forwardings))
