"""The versioned objects of the extensions, read from their wire format without Neutron's classes."""

import contextlib
import json
import re
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, field

from l3agent.errors import MalformedInput
from l3agent.model.parsing import MAX_NESTING, MAX_PER_ROUTER, parse, parse_list
from l3agent.model.values import IP, PortNumber, Text, Value

T = TypeVar("T")
Direction = Literal["ingress", "egress"]

# The versions that Neutron 24 to 29 all serve.
VERSIONS = {
    "PortForwarding": "1.3",
    "QosPolicy": "1.10",
    "ConntrackHelper": "1.0",
    "NDPProxy": "1.0",
    "Port": "1.9",
    "Agent": "1.1",
}
_RANGE = re.compile(r"([0-9]{1,5})(?::([0-9]{1,5}))?")
_Word = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,32}\Z")]
_Rate = Annotated[int, Meta(ge=0, le=2**40)]


def _port_range(text: str | int | None, single: int | None, name: str) -> tuple[int, int]:
    given = single if text is None else text
    match = _RANGE.fullmatch(str(given))
    if match:
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= 65535:
            return first, last
    raise ValueError(f"{name} {str(given)[:60]!r} is not a port or a range of ports")


class PortForwarding(Value, frozen=True):
    id: Text
    floatingip_id: Text
    protocol: _Word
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


class QosRule(Value, frozen=True):
    kind: Text = field(default="", name="_kind")
    direction: Text | None = None
    max_kbps: _Rate | None = None
    max_burst_kbps: _Rate | None = None


class QosPolicy(Value, frozen=True):
    id: Text
    rules: Annotated[tuple[QosRule, ...], Meta(max_length=MAX_PER_ROUTER)] = ()

    def bandwidth_limit(self, direction: Direction) -> QosRule | None:
        limits = (rule for rule in self.rules if rule.kind == "QosBandwidthLimitRule")
        return next((rule for rule in limits if (rule.direction or "egress") == direction), None)


class ConntrackHelper(Value, frozen=True):
    id: Text
    router_id: Text
    protocol: _Word
    port: PortNumber
    helper: _Word


class NdpProxy(Value, frozen=True):
    id: Text
    router_id: Text
    port_id: Text
    ip_address: IP

    def __post_init__(self) -> None:
        if self.ip_address.version != 6:
            raise ValueError(f"ip_address {self.ip_address} is not an IPv6 address")


class _Binding(Value, frozen=True):
    host: Text | None = None
    status: Text | None = None


class BoundPort(Value, frozen=True):
    id: Text
    bindings: tuple[_Binding, ...] | None = None

    @property
    def host(self) -> str | None:
        return next((b.host for b in self.bindings or () if b.status != "INACTIVE"), None)


class AgentObject(Value, frozen=True):
    host: Text
    # Versioned objects carry a dict as its JSON text.
    configurations: dict[str, Any] | str

    @property
    def mode(self) -> object:
        settings: Any = self.configurations
        with contextlib.suppress(ValueError, RecursionError):
            settings = json.loads(settings) if isinstance(settings, str) else settings
        return settings.get("agent_mode") if isinstance(settings, dict) else None


class Pushed(Value, frozen=True):
    """What any pushed object says about the routers that it concerns."""

    id: Text
    kind: Text = field(name="_kind")
    router_id: Text | None = None
    floatingip_id: Text | None = None


def _unwrap(raw: object, depth: int = 0) -> object:
    if depth > MAX_NESTING:
        raise MalformedInput(f"an object is nested deeper than {MAX_NESTING} levels")
    if isinstance(raw, list | tuple):
        return [_unwrap(item, depth + 1) for item in raw]
    if isinstance(raw, dict) and isinstance(data := raw.get("versioned_object.data"), dict):
        fields = {key: _unwrap(value, depth + 1) for key, value in data.items()}
        return fields | {"_kind": raw.get("versioned_object.name")}
    return raw


def parse_objects(raw: object, kind: type[T]) -> tuple[T, ...]:
    items = parse_list(raw, kind.__name__, MAX_PER_ROUTER)
    return tuple(parse(_unwrap(item), kind, kind.__name__) for item in items)
