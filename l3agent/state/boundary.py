"""A router's boundary: what may cross between its tenant, external and HA networks."""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from l3agent.model.values import Cidr, PortNumber, Value
from l3agent.state.feature_table import RuleText
from l3agent.state.usage import Count, LiveConnection

DropReason = Literal["unsolicited", "relayed", "untranslated", "ha_network", "neighbour_limit"]

# So many addresses that have not answered may be tried at once, in each family.
NEIGHBOUR_LIMIT = 1024


class Explanation(NamedTuple):
    # It completes "a packet is dropped because".
    cause: str
    remedy: str


class Crossing(NamedTuple):
    """A connection, and the devices by which its first packet came into a namespace and left it."""

    connection: LiveConnection
    incoming: str
    outgoing: str


EXPLANATIONS: dict[DropReason, Explanation] = {
    "unsolicited": Explanation(
        "it comes from outside to a private address behind SNAT",
        "use a floating IP, give the router a route back through the sender, or list the sender in "
        "[l3agent] trusted_external_sources",
    ),
    "relayed": Explanation(
        "it comes from the external network and would go back there",
        "route the sender through its own gateway",
    ),
    "untranslated": Explanation(
        "it would leave with its private address, as NAT does not know its connection",
        "open the connection again",
    ),
    "ha_network": Explanation(
        "the HA network is only for the router's members", "use an address of another network"
    ),
    "neighbour_limit": Explanation(
        "too many addresses that do not answer are being tried",
        "find the scanning host with `l3agent top`",
    ),
}


def counter_name(reason: DropReason) -> str:
    return f"boundary_{reason}"


def drops(counters: Mapping[str, Count]) -> dict[DropReason, int]:
    """The numbers of dropped packets among a namespace's counters, without those that are zero."""
    counted = {reason: counters.get(counter_name(reason), Count()).packets for reason in EXPLANATIONS}
    return {reason: packets for reason, packets in counted.items() if packets}


class Boundary(Value, frozen=True):
    """The prefixes in each field do not overlap."""

    # The router has `enable_snat`, so its IPv4 subnets outside the gateway's address scope are private.
    behind_snat: bool = False
    # IPv4 sources on the outside that may reach those subnets all the same.
    trusted_sources: tuple[Cidr, ...] = ()
    # The default SNAT takes a TCP connection only from its first packet.
    needs_syn: bool = False
    # Matches for what a feature lets cross without NAT, on its way in and out.
    admitted_in: tuple[RuleText, ...] = ()
    admitted_out: tuple[RuleText, ...] = ()
    ha_networks: tuple[Cidr, ...] = ()
    conntrackd_port: PortNumber | None = None
    vr_id: Annotated[int, Meta(ge=1, le=255)] | None = None
    # The subnets in which a scan could make more neighbour entries than the limit.
    large_subnets: tuple[Cidr, ...] = ()
    neighbour_limit: Annotated[int, Meta(ge=1, le=1 << 20)] = NEIGHBOUR_LIMIT
