"""What strongSwan is to do in a namespace, in its own words."""

from typing import Annotated, Literal

from msgspec import Meta

from l3agent.model.values import IP, Cidr, Label, Secret, Uuid, Value

# What strongSwan decrypts in userspace arrives on this device, in place of the gateway's.
USERSPACE_DEVICE = "ipsec0"

Proposal = Annotated[str, Meta(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*\Z")]
Seconds = Annotated[int, Meta(ge=0, lt=2**31)]
TunnelStatus = Literal["ACTIVE", "DOWN", "ERROR"]


class Ike(Value, frozen=True):
    """Tunnels in which all of this is equal share one IKE SA."""

    version: Literal[1, 2]
    local_address: IP
    peer_address: IP
    local_id: Label
    peer_id: Label
    key: Secret
    proposals: tuple[Proposal, ...]
    lifetime: Seconds
    aggressive: bool
    # 0 is off.
    dpd_interval: Seconds
    dpd_timeout: Seconds


class Tunnel(Value, frozen=True):
    """One IPsec site connection."""

    id: Uuid
    ike: Ike
    protocol: Literal["esp", "ah"]
    proposals: tuple[Proposal, ...]
    lifetime: Seconds
    local_prefixes: tuple[Cidr, ...]
    peer_prefixes: tuple[Cidr, ...]
    initiates: bool
    dpd_action: Literal["clear", "trap", "restart"]
    # What charon itself must implement, as it lists them.
    algorithms: tuple[str, ...] = ()

    def joins(self, one: IP, other: IP) -> bool:
        return any(
            any(prefix.holds(local) for prefix in self.local_prefixes)
            and any(prefix.holds(peer) for prefix in self.peer_prefixes)
            for local, peer in ((one, other), (other, one))
        )
