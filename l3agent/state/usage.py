"""How much the routers and their VMs use of the host."""

from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Value

_PROTOCOLS = {
    1: "icmp",
    6: "tcp",
    17: "udp",
    33: "dccp",
    47: "gre",
    50: "esp",
    58: "icmpv6",
    132: "sctp",
    136: "udplite",
}


class Count(Value, frozen=True):
    bytes: int = 0
    packets: int = 0


class Crowd(Value, frozen=True):
    """Connections that share the ports of one public address, because they go to one place."""

    address: str
    destination: str
    connections: int


class Connections(Value, frozen=True):
    """The connections that one namespace tracks."""

    count: int
    limit: int
    # The IPv4 ones that are not closed, by the address that opened them and by the one that answers.
    opened_by: dict[str, int] = {}  # noqa: RUF012 (msgspec copies it)
    answered_by: dict[str, int] = {}  # noqa: RUF012
    largest_crowd: Crowd | None = None


class Rate(Value, frozen=True):
    """Traffic, in both directions together."""

    bits_per_second: int = 0
    packets_per_second: int = 0


class Load(Value, frozen=True):
    """What one namespace carries now."""

    name: NamespaceId
    connections: int
    traffic: Rate
    # Only for the busiest namespaces, and their busiest addresses on tenant networks.
    connections_by_address: dict[IP, int] = {}  # noqa: RUF012
    traffic_by_address: dict[IP, Rate] = {}  # noqa: RUF012


class LiveConnection(Value, frozen=True, array_like=True):
    """A tracked connection. Its ends are as the forward hook sees them, with fixed IPs."""

    protocol: int
    source: IP
    source_port: int
    destination: IP
    destination_port: int
    is_translated: bool
    is_answered: bool
    # A conntrack helper has let it in.
    is_expected: bool


def protocol_name(number: int) -> str:
    return _PROTOCOLS.get(number, str(number))
