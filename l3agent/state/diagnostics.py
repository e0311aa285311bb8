"""The operators' questions to the dataplane, and its answers."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from l3agent.errors import L3AgentError, one_line
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Mac, PortNumber, Text, Uuid, Value
from l3agent.state.feature_table import FeatureName, FilterChain, TableObject, TablePart
from l3agent.state.network import DeviceName, Hop

Protocol = Literal["icmp", "tcp", "udp"]
Verdict = Literal["leaves", "local", "dropped", "unknown"]
# "boundary", "another program", or the name of a feature's `DropReport`.
Dropper = str
# `unproven`: `check` could not test it.
Level = Literal["ok", "warning", "unproven", "error"]


class Interface(Value, frozen=True):
    namespace: NamespaceId
    device: DeviceName


class LocalNextHop(Value, frozen=True):
    """A next hop that is on this host too."""

    address: IP
    place: Interface


class TraceQuery(Value, frozen=True):
    """Where the first packet of a new connection goes."""

    arrives: Interface
    source: IP
    destination: IP
    protocol: Protocol = "icmp"
    port: PortNumber | None = None
    # The `fip-` namespace that the router's `rfp-` leads to.
    floating: NamespaceId | None = None
    neighbours: tuple[LocalNextHop, ...] = ()
    # If a feature encrypts it on its way out: how, in words.
    encrypted: Text | None = None
    # The features' tables that are named when they drop it.
    droppers: tuple[FeatureName, ...] = ()
    # It answers a connection that our rules have let through, and has been translated back.
    is_reply: bool = False
    # A feature's table that is left out, to see what lies behind it.
    without_table: FeatureName | None = None

    def __post_init__(self) -> None:
        if self.source.version != self.destination.version:
            raise ValueError("the source and the destination are not of one family")


class RuleHit(Value, frozen=True):
    """A `counted` rule of a feature's table that a traced packet matches."""

    table: str
    chain: str
    label: str
    packets: int
    incoming: str
    outgoing: str


class TraceStep(Value, frozen=True, omit_defaults=True):
    namespace: str
    kind: Literal["arrive", "dnat", "rule", "route", "limit", "filter", "snat", "drop", "leave"]
    text: str
    # The service turns it into the step's text.
    hit: RuleHit | None = None


class Trace(Value, frozen=True):
    verdict: Verdict
    reason: str
    # Where the packet ends, and as what.
    namespace: str
    device: str | None
    next_hop: str | None
    source: str
    destination: str
    port: int | None
    steps: tuple[TraceStep, ...] = ()
    # What the answer does not take into account.
    caveats: tuple[str, ...] = ()
    # What drops it, unless that is a route or an address scope.
    dropped_by: Dropper | None = None
    # Those of the caveats that only fill in what the question leaves open, such as the source port.
    assumptions: tuple[str, ...] = ()
    # What tenants' rules do with it, in the order in which it meets them.
    decisions: tuple[dict[str, Any], ...] = ()


# The lowest bit is set in a probe of full size.
ProbeMark = Annotated[int, Meta(ge=2**16, lt=2**32)]


class Probe(Value, frozen=True):
    """A question from one of a router's ports.

    | Kind | Sends | Its answer is |
    |---|---|---|
    | `neighbour` | ARP or NDP | The target's MAC |
    | `rival` | ARP that need not be answered | The same |
    | `ping` | An echo request | The MAC that the reply was sent to. Without `mac`, the target |
    | `connect` | A TCP SYN | `open` or `closed` |
    """

    place: Interface
    kind: Literal["neighbour", "rival", "ping", "connect"]
    # If it is the target, ARP is sent from no address. That changes nobody's cache, and no proxy answers.
    source: IP
    target: IP
    # Without the Ethernet header. It may not be fragmented.
    size: Annotated[int, Meta(ge=64, le=65535)] = 64
    # Where the frame goes. Without it, a ping takes the router's routes, and the switch may answer ARP.
    mac: Mac | None = None
    port: PortNumber | None = None
    # With a limit, "time exceeded" is an answer to a ping too.
    hops: Annotated[int, Meta(ge=1, le=255)] | None = None
    # By which a listener on another host knows it. Nothing waits for its answer.
    mark: ProbeMark | None = None


class Heard(Value, frozen=True):
    """Which marked probes have reached a port."""

    # ARP or NDP, which no security group drops.
    small: bool = False
    full: bool = False
    ping: bool = False
    # The port has answered ARP or NDP.
    answered: bool = False


class Watchpoint(Value, frozen=True):
    """What one namespace depends on."""

    name: NamespaceId
    ports: tuple[DeviceName, ...]
    next_hops: tuple[Hop, ...] = ()


class Finding(Value, frozen=True):
    """One result of a check: of `doctor`, of `check`, or of the sampling for the metrics."""

    check: str
    level: Level
    text: str
    remedy: str | None = None
    namespace: str | None = None
    # The router's port that it is about.
    device: str | None = None
    # Where it lies: on one host, or somewhere between two.
    hosts: tuple[str, ...] = ()

    @classmethod
    def of_error(cls, check: str, error: Exception, remedy: str | None = None) -> Self:
        """`remedy` is for an error that has none of its own."""
        if isinstance(error, L3AgentError) and error.remedy:
            return cls(check, "error", error.cause, error.remedy)
        return cls(check, "error", one_line(error), remedy)


class SwitchQuery(Value, frozen=True):
    """Whether this host's switch carries frames between one of its ports and a MAC address."""

    # Neutron's id and the MAC of the port on this host: a router's or a VM's.
    port_id: Uuid
    mac: Mac
    # Where frames from the port go. None to skip that direction.
    to_mac: Mac | None = None
    # The source of frames for the port, as they are on the wire. None to skip that direction.
    from_mac: Mac | None = None
    # The tunnel endpoint of the other host, if there is one and it is known.
    endpoint: IP | None = None
    mtu: Annotated[int, Meta(ge=64, le=65535)] | None = None


class SwitchView(Value, frozen=True):
    # Errors, the most basic first, and what could not be seen as `unproven`.
    findings: tuple[Finding, ...] = ()
    # The port's device in the host's namespace, if it has one there.
    device: str | None = None
    # The source MAC with which a frame for `to_mac` leaves the host. DVR's flows replace it.
    leaves_as: Mac | None = None
    # Whether other tunnel peers answer pings: small ones after a `tunnel` error, else those of full size.
    # None if there is none to ask.
    reaches_others: bool | None = None


# It answers no ping, or only small ones.
PeerFault = Literal["silent", "mtu"]


class TunnelSample(Value, frozen=True):
    """The state of the switch's tunnels to other hosts."""

    peers: int = 0
    faults: tuple[tuple[IP, PeerFault], ...] = ()
    # Whether the tunnel bridge passes frames both ways. None if that is not known.
    has_flows: bool | None = None


class KernelNeed(Value, frozen=True):
    """Something that a feature needs of the kernel: rules that use it, and the modules behind it."""

    check: Text
    part: TablePart
    modules: Text

    @classmethod
    def of_rule(cls, check: str, rule: str, modules: str, *objects: TableObject) -> Self:
        return cls(
            check, TablePart("", (FilterChain("try_rule", (rule,), "forward"),), objects=objects), modules
        )


class ConntrackUse(Value, frozen=True):
    total: int
    # The limit holds for each namespace on its own.
    fullest: int
    limit: int


# What the agent raises `gc_thresh3` to. It leaves room while 400 routers are being scanned at once.
HOST_NEIGHBOUR_LIMIT = 1 << 19


class NeighbourTable(Value, frozen=True):
    """The ARP or NDP table, which all namespaces of a host share."""

    version: int
    # Permanent entries count here, but not towards the limit.
    entries: int
    limit: int
    overflows: int

    @property
    def sysctl(self) -> str:
        return f"net.ipv{self.version}.neigh.default.gc_thresh3"

    @property
    def is_small(self) -> bool:
        """Whether one router could come near to filling it."""
        return self.limit < HOST_NEIGHBOUR_LIMIT // 4
