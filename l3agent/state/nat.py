"""NAT, address scopes and the metadata redirect of one namespace."""

import functools
from typing import Annotated, Literal

from msgspec import Meta

from l3agent.model.values import IP, Cidr, PortNumber, Resource, Value, Version, Word
from l3agent.state.boundary import Boundary
from l3agent.state.network import Address, DeviceName

GATEWAY_DEVICES = '"qg-*"'

# Those that have ports.
Protocol = Literal["tcp", "udp", "dccp", "sctp", "udplite"]
Mark = Annotated[int, Meta(ge=0, le=2**32 - 1)]

# In the units of `max_forwarded_ports`. A map of ranges gets slower to load with each one that it has.
_COST_OF_A_RANGE, _COST_OF_A_RULE = 16, 4
# A shifted range up to this length always takes a map element for each port.
_SHORT_RANGE = 1024


@functools.lru_cache(64)
def addition_by_xor(offset: int) -> tuple[tuple[int, int], ...]:
    """Ways to add `offset` to a port by XOR, as nftables cannot add.

    Each is a mask and a value: if `port & mask == value`, the sum is `port ^ mask`. There is one for each
    pattern of carries, and at most 1,597.
    """
    ways = [(0, 0, offset)]
    for bit in (1 << place for place in range(16)):
        ways = [
            way
            for mask, value, rest in ways
            for way in (
                [(mask | bit, value, rest - bit), (mask | bit, value | bit, rest + bit)]
                if rest & bit
                else [(mask, value, rest)]
            )
        ]
    return tuple((mask, value) for mask, value, rest in ways if not rest)


def _require(version: Version, *addresses: IP | Cidr | None) -> None:
    for address in addresses:
        if address and address.version != version:
            raise ValueError(f"{address} is not an IPv{version} address")


class FloatingNat(Value, frozen=True):
    address: IP
    fixed: IP

    def __post_init__(self) -> None:
        if ":" in self.address or ":" in self.fixed:
            _require(4, self.address, self.fixed)


class Forwarding(Value, frozen=True):
    """Ports `first` to `last` go one to one to those from `target_port` up, or all to that one."""

    address: IP
    protocol: Protocol
    first: PortNumber
    last: PortNumber
    target: IP
    target_port: PortNumber
    one_to_one: bool = False
    # None if it was read back from the kernel.
    resource: Resource | None = None

    def __post_init__(self) -> None:
        _require(4, self.address, self.target)
        if self.first > self.last or self.port_for(self.last) > 65535:
            raise ValueError(f"{self} is not a range of ports")

    @property
    def is_shifted(self) -> bool:
        """Whether it is a range that leads to a range of other port numbers."""
        return self.one_to_one and self.first != self.target_port

    @property
    def xor_rules(self) -> tuple[tuple[int, int], ...]:
        """For a shifted range, the rules that shift it. Empty if a map element for each port costs less."""
        length = self.last - self.first + 1
        if not self.is_shifted or length <= _SHORT_RANGE:
            return ()
        rules = addition_by_xor(self.target_port - self.first)
        return rules if _COST_OF_A_RANGE + _COST_OF_A_RULE * len(rules) < length else ()

    @property
    def cost(self) -> int:
        """What it counts as towards `max_forwarded_ports`."""
        if self.is_shifted and not self.xor_rules:
            return self.last - self.first + 1
        return 1 if self.first == self.last else _COST_OF_A_RANGE + _COST_OF_A_RULE * len(self.xor_rules)

    def port_for(self, port: int) -> int:
        return self.target_port + (port - self.first if self.one_to_one else 0)

    def __str__(self) -> str:
        ports = self.first if self.first == self.last else f"{self.first}-{self.last}"
        return f"forwarding of {self.address} {self.protocol} {ports} to {self.target}:{self.target_port}"


class Scope(Value, frozen=True):
    """The devices of one address scope in one family."""

    version: Version
    # 0 is "no scope". The others count in the order in which a starting stock agent would meet them.
    number: Annotated[int, Meta(ge=0, le=16383)]
    devices: tuple[DeviceName, ...]
    # The scope of the external network.
    external: bool = False
    # Floating IPs that lead into this scope from the external one.
    crossing: tuple[FloatingNat, ...] = ()

    def __post_init__(self) -> None:
        if self.crossing and (self.version != 4 or self.external):
            raise ValueError("floating IPs cross only into an IPv4 scope that is not the external one")


class GatewayNat(Value, frozen=True):
    """A `qg-` device."""

    address: IP | None
    snat: bool
    ingress_mark: Mark

    def __post_init__(self) -> None:
        _require(4, self.address)


class MetadataRules(Value, frozen=True):
    """Requests to these addresses are never forwarded. With `redirect`, those on `qr-` go to `port`."""

    ipv4_address: IP
    ipv6_address: IP
    port: PortNumber
    mark: Mark
    redirect: bool

    def __post_init__(self) -> None:
        _require(4, self.ipv4_address)
        _require(6, self.ipv6_address)


class NatAndScopes(Value, frozen=True):
    tracked: bool = True
    gateway: GatewayNat | None = None
    # The namespace has an `rfp-` device.
    fip_link: bool = False
    random_fully: bool = True
    floating: tuple[FloatingNat, ...] = ()
    scopes: tuple[Scope, ...] = ()
    # The router's IPv4 addresses on its tenant networks.
    inner_addresses: tuple[Address, ...] = ()
    metadata: MetadataRules | None = None
    boundary: Boundary = Boundary()
    # The router can be a standby, which must send nothing.
    quiet_standby: bool = False
    learns_default: bool = False
    # Devices of a feature's daemon that belong to the gateway's address scope.
    more_external_devices: tuple[Word, ...] = ()
    # None: unknown, so keep what is there.
    forwardings: tuple[Forwarding, ...] | None = ()

    @property
    def external_devices(self) -> str | None:
        """The devices on the external side, as an nftables rule names them."""
        return GATEWAY_DEVICES if self.gateway else '"rfp-*"' if self.fip_link else None

    @property
    def external_scope(self) -> Scope | None:
        """The IPv4 scope of the external network."""
        return next((scope for scope in self.scopes if scope.external and scope.version == 4), None)

    @property
    def routed_devices(self) -> tuple[DeviceName, ...]:
        """The devices in the external network's IPv4 scope, if that is a named one. They need no SNAT."""
        scope = self.external_scope
        return scope.devices if scope and scope.number else ()

    def __post_init__(self) -> None:
        if self.gateway and self.fip_link:
            raise ValueError("a namespace has a gateway or a link to `fip-`, not both")
        if len({(scope.version, scope.number) for scope in self.scopes}) != len(self.scopes):
            raise ValueError("an address scope is listed twice")
