"""Any port, as the server's API describes it, and the places that an address leads to."""

from typing import Annotated, Literal

from msgspec import Meta, field

from l3agent.model.parsing import MAX_PER_PORT
from l3agent.model.values import IP, Label, Text, Value


class _FixedIP(Value, frozen=True):
    ip_address: IP
    subnet_id: Text


class CloudPort(Value, frozen=True):
    id: Text
    fixed_ips: Annotated[tuple[_FixedIP, ...], Meta(max_length=MAX_PER_PORT)] = ()
    name: Label | None = None
    project_id: Text | None = None
    device_id: Label | None = None
    device_owner: Label | None = None
    status: Text | None = None
    admin_state_up: bool = True
    created_at: Text | None = None
    host: Label | None = field(default=None, name="binding:host_id")
    vif_type: Text | None = field(default=None, name="binding:vif_type")

    def subnets_of(self, address: str) -> set[str]:
        return {fixed.subnet_id for fixed in self.fixed_ips if fixed.ip_address == address}


AddressKind = Literal["floating", "forwarding", "gateway", "agent gateway", "interface", "fixed"]


class VmPort(Value, frozen=True):
    id: str
    name: str | None
    project_id: str | None
    # For a VM, its id.
    device_id: str | None
    device_owner: str | None
    host: str | None
    created_at: str | None

    @classmethod
    def of(cls, port: CloudPort) -> "VmPort":
        return cls(**{name: getattr(port, name) or None for name in cls.__struct_fields__})  # type: ignore[arg-type]


class Whereabouts(Value, frozen=True):
    """One match of `l3agent where`. What does not apply, or is unknown, is None."""

    address: str
    kind: AddressKind
    router_id: str | None
    router_name: str | None
    project_id: str | None
    # The host that translates it, or for an address without a floating IP, the one with the gateway.
    host: str | None
    fixed_address: str | None = None
    floating_address: str | None = None
    port: VmPort | None = None
