"""What the service may ask of the dataplane, and what it gets back.

The annotations of `Dataplane` are the wire format: the privileged process checks each call against them.
"""

from typing import Any, ClassVar, Generic, Protocol, TypeVar

from l3agent.model.components import NamespaceId
from l3agent.model.parsing import parse
from l3agent.model.values import Cidr, FeatureValue, Mac, Tagged, Value
from l3agent.state.diagnostics import (
    ConntrackUse,
    Finding,
    Heard,
    Interface,
    KernelNeed,
    NeighbourTable,
    Probe,
    ProbeMark,
    SwitchQuery,
    SwitchView,
    Trace,
    TraceQuery,
    TunnelSample,
    Watchpoint,
)
from l3agent.state.namespace import Job, Namespace, Outcome
from l3agent.state.network import DeviceName, Mtu
from l3agent.state.usage import Connections, Count, LiveConnection, Load

A = TypeVar("A")


class Survey(Value, frozen=True):
    # Those with our names, and those that are gone but left daemons or files.
    namespaces: tuple[NamespaceId, ...]
    # Whether any router's namespace really exists: after a reboot, none does.
    in_service: bool
    # By `fip-` namespace and `fpr-` device, the /31 of each veth pair.
    links: dict[NamespaceId, dict[str, Cidr]]


class Events(Value, frozen=True):
    """What has happened in the dataplane since the last `Events`."""

    # It names the dataplane's process. A later one has a higher number.
    process: int
    # Of the jobs that were submitted.
    outcomes: tuple[Outcome, ...] = ()
    # The submitted passes that have been waiting a while for the switch or a daemon.
    waiting: tuple[NamespaceId, ...] = ()
    # Whether each HA member that has news is the active one now.
    ha_roles: dict[NamespaceId, bool] = {}  # noqa: RUF012 (msgspec copies it)
    # The namespaces that need a pass, each with the other program that wrote to it, if that is known.
    dirty: dict[NamespaceId, str | None] = {}  # noqa: RUF012
    # From the features' drivers, such as log lines.
    messages: tuple[Tagged, ...] = ()
    # The dataplane's threads that have died.
    ended_threads: tuple[str, ...] = ()


class Dataplane(Protocol):
    def check(self) -> None:
        """Raise if this host lacks something that every router needs."""

    def claim_host(self) -> None:
        """Raise if another l3agent programs this host. Every write implies it."""

    def survey(self) -> Survey: ...

    def with_outdated_file(self, names: list[NamespaceId]) -> list[NamespaceId]:
        """The namespaces whose last job had `has_outdated_file`, also before a restart."""

    def submit(self, jobs: list[Job]) -> int:
        """Begin a pass for each job, and return at once. `events` brings the outcomes.

        Returns the `Events.process` that took them. If that process ends, they have none.
        """

    def reconcile(self, jobs: list[Job], dry_run: bool) -> list[Outcome]:
        """Make a pass for each job, and wait for the outcomes, which are in the jobs' order. For commands."""

    def sweep_ports(self, keep: list[DeviceName], dry_run: bool) -> Outcome:
        """Remove the switch's records of our ports that are neither wanted nor in a namespace."""

    def hand_back_consequences(self) -> list[str]:
        """What tenants will lose under the stock agent. Nothing is changed."""

    def release_host(self) -> tuple[list[NamespaceId], list[str]]:
        """Prepare for the stock agent. Returns the namespaces that are still ours, and warnings."""

    def hand_back(self, names: list[NamespaceId], force: bool) -> list[NamespaceId]:
        """Leave those of the namespaces that the stock agent now serves, and return them."""

    def flush(self) -> None:
        """Wait for the work that is done in the background."""

    def events(self, process: int, timeout: float) -> Events:
        """Wait for news. Each is returned once. A process other than the caller expects answers at once."""

    def answer(self, question: Tagged) -> Any:
        """Put a `Question` to the driver that knows it."""

    def trace(self, question: TraceQuery) -> Trace: ...

    def probe(self, wanted: list[Probe]) -> list[str | None]:
        """Send them together. Returns each one's answer."""

    def listen(self, namespace: NamespaceId | None, device: str, mac: Mac, mark: ProbeMark) -> None:
        """Collect the probes with this mark at a port, for a few seconds. A VM's is in no namespace."""

    def heard(self, mark: ProbeMark) -> Heard: ...

    def filters_on(self, place: Interface) -> list[str]:
        """Other programs' qdiscs and netdev tables on one of a router's devices."""

    def ask_switch(self, question: SwitchQuery) -> SwitchView:
        """Read the switch's records and flows, and ping the tunnel endpoint. It takes at most 2 s."""

    def sample_tunnels(self, mtus: dict[DeviceName, Mtu]) -> TunnelSample:
        """Ping the next few tunnel peers, and try the flows. `mtus` has those of the routers' ports."""

    def symptoms(self, watchpoints: list[Watchpoint]) -> list[Finding]:
        """The faults that show without a packet being sent."""

    def stopped_daemons(self, wanted: Namespace) -> list[str]:
        """The namespace's daemons that a signal or a debugger has frozen."""

    def connections(self, name: NamespaceId, in_detail: bool) -> Connections: ...

    def live_connections(self, name: NamespaceId) -> list[LiveConnection]:
        """A namespace's open connections, of both families. A missing one has none."""

    def counters(self, names: list[NamespaceId]) -> dict[NamespaceId, dict[str, Count]]: ...

    def rule_hits(self, name: NamespaceId) -> dict[str, Count]:
        """The `counted` rules, by `hits_key`. It takes longer with each rule, so it is only for commands."""

    def measure_load(
        self, inner: dict[NamespaceId, tuple[Cidr, ...]], busiest: int, seconds: float
    ) -> list[Load]:
        """`inner` has each namespace's tenant subnets. It takes twice `seconds`."""

    def examine(self, needs: list[KernelNeed]) -> list[Finding]:
        """Try each thing that routers need of the host."""

    def conntrack_use(self) -> ConntrackUse: ...

    def neighbour_tables(self) -> list[NeighbourTable]: ...


class Question(FeatureValue, Generic[A], frozen=True):
    """The base of what a feature's service half can ask its driver."""

    answer_type: ClassVar[Any]

    def put_to(self, dataplane: Dataplane) -> A:
        answer: A = parse(dataplane.answer(self), self.answer_type, type(self).__name__)
        return answer
