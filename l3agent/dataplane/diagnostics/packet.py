"""A traced packet, and the ways in which its walk can end."""

import dataclasses

from l3agent.model.values import IP
from l3agent.state.diagnostics import Dropper

PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "dccp": 33, "icmpv6": 58, "sctp": 132, "udplite": 136}


class Dropped(Exception):
    """The text is the rule."""

    def __init__(self, text: str, by: Dropper | None = None) -> None:
        super().__init__(text)
        self.by = by


class NotUnderstood(Exception):
    """A rule that we do not write could decide the packet's fate."""


@dataclasses.dataclass
class Packet:
    source: IP
    destination: IP
    protocol: str
    port: int | None
    incoming: str
    outgoing: str = ""
    next_hop: IP | None = None
    mark: int = 0
    status: int = 0
    redirected: bool = False
    # The kernel encrypts it, or has decrypted it.
    is_encrypted: bool = False
    is_reply: bool = False
    assumptions: set[str] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self.first_source, self.first_destination = self.source, self.destination

    @property
    def target(self) -> str:
        return f"{self.destination} port {self.port}" if self.port else self.destination
