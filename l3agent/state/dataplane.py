"""What the service may ask of the dataplane, and what it gets back.

The annotations of `Dataplane` are the wire format: the privileged process checks each call against them.
"""

from typing import Protocol

from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Cidr, Value
from l3agent.state.amendment import Amendment
from l3agent.state.diagnostics import (
    CheckResult,
    ConntrackUse,
    NeighbourTable,
    Probe,
    Symptom,
    Trace,
    TraceQuery,
    VrrpMember,
    Watchpoint,
)
from l3agent.state.handover import Handover
from l3agent.state.names import DeviceName
from l3agent.state.namespace import Job, Namespace
from l3agent.state.nat_log import NatEvents
from l3agent.state.outcome import Outcome
from l3agent.state.refusal import Refusal
from l3agent.state.tunnels import TunnelUsage
from l3agent.state.usage import Connections, Count, LiveConnection, Load


class Survey(Value, frozen=True):
    # Those with our names, and those that are gone but left daemons or files.
    namespaces: tuple[NamespaceId, ...]
    # Whether any router's namespace really exists: after a reboot, none does.
    in_service: bool
    # By `fip-` namespace and `fpr-` device, the /31 of each veth pair.
    links: dict[NamespaceId, dict[str, Cidr]]


class Events(Value, frozen=True):
    """What has happened on the host since an earlier call."""

    cursor: int
    # Whether each HA member that has news is the active one now.
    ha_roles: dict[NamespaceId, bool] = {}  # noqa: RUF012 (msgspec copies it)
    # The namespaces that need a pass, each with the other program that wrote to it, if that is known.
    dirty: dict[NamespaceId, str | None] = {}  # noqa: RUF012
    # Those whose pending pass has ended.
    finished: tuple[NamespaceId, ...] = ()


class LoggedPacket(Value, frozen=True):
    namespace: NamespaceId
    # The rule's.
    prefix: str
    # From the IP header on.
    head: bytes
    time: float


class LoggedPackets(Value, frozen=True):
    packets: tuple[LoggedPacket, ...] = ()
    # For lack of room, in the kernel or the dataplane.
    lost: int = 0


class Maintenance(Value, frozen=True):
    # What had to be done, for the log.
    notes: tuple[str, ...] = ()
    # The dataplane's threads that have died.
    ended_threads: tuple[str, ...] = ()


class Dataplane(Protocol):
    def check(self) -> None:
        """Raise if this host lacks something that every router needs."""

    def claim_host(self) -> None:
        """Raise if another l3agent programs this host. Every write implies it."""

    def survey(self) -> Survey: ...

    def with_outdated_file(self, names: list[NamespaceId]) -> list[NamespaceId]:
        """Those of the namespaces whose last job had `has_outdated_file`, also before a restart."""

    def reconcile(self, jobs: list[Job], dry_run: bool, patience: float | None) -> list[Outcome]:
        """Bring namespaces to their wanted state. One outcome for each job, in order.

        What still waits for the switch or a daemon after `patience` seconds is pending. Calls may overlap.
        """

    def amend(self, amendments: list[Amendment]) -> list[Outcome]:
        """Each must start from its namespace's last job. One that has failures needs a pass instead."""

    def sweep_ports(self, keep: list[DeviceName], dry_run: bool) -> Outcome:
        """Remove the switch's records of our ports that are neither wanted nor in a namespace."""

    def hand_back_consequences(self) -> list[str]:
        """What tenants will lose under the stock agent. Nothing is changed."""

    def release_host(self) -> tuple[list[NamespaceId], list[str]]:
        """Prepare for the stock agent. Returns the namespaces that are still ours, and warnings."""

    def hand_back(self, names: list[NamespaceId], force: bool) -> list[NamespaceId]:
        """Leave those of the namespaces that the stock agent now serves, and return them."""

    def maintain(self) -> Maintenance:
        """Look after the daemons that namespaces share."""

    def flush(self) -> None:
        """Wait for the work that is done in the background."""

    def events(self, cursor: int, timeout: float) -> Events:
        """Wait for news after `cursor`, which is 0 at first."""

    def logged_packets(self, timeout: float) -> LoggedPackets:
        """Wait for some. Each is returned once."""

    def nat_events(self, timeout: float) -> NatEvents:
        """Likewise."""

    def trace(self, question: TraceQuery) -> Trace: ...

    def probe(self, wanted: list[Probe]) -> list[str | None]:
        """Send them together. For each, who answered: a MAC, or for a ping the target."""

    def symptoms(self, watchpoints: list[Watchpoint]) -> list[Symptom]:
        """What shows without a packet being sent."""

    def stopped_daemons(self, wanted: Namespace) -> list[str]:
        """Those that are there, and frozen by a signal or a debugger."""

    def connections(self, name: NamespaceId, in_detail: bool) -> Connections: ...

    def live_connections(self, name: NamespaceId) -> list[LiveConnection]:
        """Those of both families that are not closed. A namespace that is missing has none."""

    def counters(self, names: list[NamespaceId]) -> dict[NamespaceId, dict[str, Count]]: ...

    def tunnel_usage(self, names: list[NamespaceId]) -> dict[str, TunnelUsage]:
        """By connection id. A charon that does not answer is left out."""

    def measure_load(
        self, inner: dict[NamespaceId, tuple[Cidr, ...]], busiest: int, seconds: float
    ) -> list[Load]:
        """`inner` has each namespace's tenant subnets. It takes twice `seconds`."""

    def examine(self) -> list[CheckResult]:
        """Try each thing that routers need of the host."""

    def conntrack_use(self) -> ConntrackUse: ...

    def neighbour_tables(self) -> list[NeighbourTable]: ...

    def with_live_peer(self, members: list[VrrpMember]) -> list[NamespaceId]: ...

    def hand_over(self, orders: list[Handover]) -> dict[NamespaceId, Refusal]:
        """All at once. It returns when the peers forward."""

    def undrain(self, name: NamespaceId) -> bool:
        """Returns whether its keepalived runs now."""

    def drained(self) -> list[NamespaceId]: ...
