"""What strongSwan is to do in a namespace, in its own words, and how each tunnel fares."""

from typing import Annotated, Literal

from msgspec import Meta

from l3agent.model.values import IP, Cidr, Label, Secret, Uuid, Value

# The feature table that keeps a VPN's traffic from leaving in the clear.
GUARD_TABLE = "vpn"
# What strongSwan decrypts in userspace arrives on this device, in place of the gateway's.
USERSPACE_DEVICE = "ipsec0"

Seconds = Annotated[int, Meta(ge=0, lt=2**31)]
Cause = Literal[
    "authentication",
    "proposal",
    "prefixes",
    "aggressive_mode",
    "kernel",
    "no_answer",
    "negotiating",
    "waiting",
]


class Proposal(Value, frozen=True):
    """The only algorithms that an SA may have."""

    text: Annotated[str, Meta(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*\Z")]
    # As charon lists them. A cipher has its key's size after a dash.
    algorithms: tuple[str, ...]
    group: str


class Ike(Value, frozen=True):
    """Tunnels in which all of this is equal share one IKE SA."""

    version: Literal[1, 2]
    local_address: IP
    peer_address: IP
    local_id: Label
    peer_id: Label
    # None in what comes from a snapshot or a saved router. Such a tunnel is planned, and never loaded.
    key: Secret | None
    proposal: Proposal
    lifetime: Seconds
    aggressive: bool
    # Both are 0 if dead peer detection is off.
    dpd_interval: Seconds
    dpd_timeout: Seconds


class Tunnel(Value, frozen=True):
    """One IPsec site connection."""

    id: Uuid
    ike: Ike
    protocol: Literal["esp", "ah"]
    proposal: Proposal
    lifetime: Seconds
    local_prefixes: tuple[Cidr, ...]
    peer_prefixes: tuple[Cidr, ...]
    initiates: bool
    dpd_action: Literal["clear", "trap", "restart"]

    @property
    def pairs(self) -> list[tuple[Cidr, Cidr]]:
        return [(a, b) for a in self.local_prefixes for b in self.peer_prefixes if a.version == b.version]

    @property
    def needed_algorithms(self) -> set[str]:
        """What charon itself must implement. The kernel does the rest."""
        return {name.partition("-")[0] for name in self.ike.proposal.algorithms} | {self.proposal.group}

    def joins(self, one: IP, other: IP) -> bool:
        return any(
            any(prefix.holds(local) for prefix in self.local_prefixes)
            and any(prefix.holds(peer) for prefix in self.peer_prefixes)
            for local, peer in ((one, other), (other, one))
        )


class Bypass(Value, frozen=True):
    """Traffic that the tunnels' policies would match, and that is not for them."""

    local: tuple[Cidr, ...]
    remote: tuple[Cidr, ...]
    # It is only for the packets that have VPN_BYPASS_MARK.
    is_marked: bool = False


class TunnelState(Value, frozen=True):
    """A tunnel that is loaded. It is up if every pair of its prefixes has an SA."""

    # Both are None while it is up.
    cause: Cause | None = None
    reason: str | None = None


class TunnelUsage(Value, frozen=True):
    """Of a tunnel's present SAs: the age of the oldest, and what they have all carried."""

    sa_age_seconds: int
    bytes_in: int
    bytes_out: int
