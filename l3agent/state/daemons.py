"""What keepalived and radvd are to do in a namespace."""

from typing import Annotated, Literal

from msgspec import Meta

from l3agent.model.values import IP, Cidr, Value
from l3agent.state.names import DeviceName
from l3agent.state.network import Address, Mtu, Route


class Vrrp(Value, frozen=True):
    """The member that holds `primary_address` holds `addresses` and `routes` too, and a standby none."""

    device: DeviceName
    own_address: IP
    vr_id: Annotated[int, Meta(ge=1, le=255)]
    priority: Annotated[int, Meta(ge=1, le=254)]
    primary_address: Cidr
    # False until the L2 agent has wired the port: a member that cannot hear its peers would take over.
    may_start: bool
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    # The next hops that the health check pings.
    gateways: tuple[Address, ...] = ()
    # The switch itself shows that the port is not wired. The dataplane sets this.
    on_dead_vlan: bool = False


class Prefix(Value, frozen=True):
    cidr: Cidr
    mode: Literal["slaac", "dhcpv6-stateless", "dhcpv6-stateful"] | None
    dns_servers: tuple[IP, ...] = ()


class RouterAdvertisement(Value, frozen=True):
    """Router advertisements on one device."""

    device: DeviceName
    mtu: Mtu | None
    prefixes: tuple[Prefix, ...]
