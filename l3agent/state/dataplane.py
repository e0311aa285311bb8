"""What the service may ask of the dataplane, and what it gets back.

The annotations of `Dataplane` are the wire format: the privileged process checks each call against them.
"""

from typing import Protocol

from l3agent.dataplane.change import Action
from l3agent.model.values import Cidr, Value
from l3agent.state.diagnostics import CheckResult, ConntrackUse, Trace, TraceQuery, VrrpMember
from l3agent.state.names import DeviceName, NamespaceName
from l3agent.state.namespace import Job


class Difference(Value, frozen=True):
    """A change that was made or, in a dry run, would be."""

    action: Action
    kind: str
    what: str

    def __str__(self) -> str:
        return f"{self.action} {self.kind} {self.what}"


class Outcome(Value, frozen=True):
    namespace: str
    changes: tuple[Difference, ...] = ()
    errors: tuple[str, ...] = ()
    # The errors concern more than single items: the namespace may not work at all.
    broken: bool = False
    # A `fip-` namespace was left in place, because a router still leads into it.
    in_use: bool = False


class Survey(Value, frozen=True):
    # Those with our names, and those that are gone but left daemons or files.
    namespaces: tuple[str, ...]
    # Whether any router's namespace really exists: after a reboot, none does.
    in_service: bool
    # By `fip-` namespace and `fpr-` device, the /31 of each veth pair.
    links: dict[str, dict[str, Cidr]]


class Dataplane(Protocol):
    def check(self) -> None:
        """Raise if this host lacks something that every router needs."""

    def claim_host(self) -> None:
        """Raise if another l3agent programs this host. Every write implies it."""

    def survey(self) -> Survey: ...

    def reconcile(self, jobs: list[Job], dry_run: bool) -> list[Outcome]:
        """Bring namespaces to their wanted state. One outcome for each job, in order."""

    def sweep_ports(self, keep: list[DeviceName], dry_run: bool) -> Outcome:
        """Remove the switch's records of our ports that are neither wanted nor in a namespace."""

    def release_host(self) -> tuple[list[str], list[str]]:
        """Prepare for the stock agent. Returns the namespaces that are still ours, and warnings."""

    def hand_back(self, names: list[NamespaceName], force: bool) -> list[str]:
        """Leave those of the namespaces that the stock agent now serves, and return them."""

    def maintain(self) -> list[str]:
        """Look after the daemons that namespaces share. Returns what had to be done."""

    def flush(self) -> None:
        """Wait for the work that is done in the background."""

    def ha_states(self, cursor: int, timeout: float) -> tuple[int, dict[str, bool]]:
        """Wait for HA news after `cursor`: the next cursor, and which namespaces are primary."""

    def trace(self, question: TraceQuery) -> Trace: ...

    def examine(self) -> list[CheckResult]:
        """Try each thing that routers need of the host."""

    def conntrack_use(self) -> ConntrackUse: ...

    def drain(self, members: list[VrrpMember]) -> dict[str, str]:
        """Take them out of their VRRP groups. Returns why each one that had to stay did."""

    def undrain(self, name: NamespaceName) -> None: ...

    def drained(self) -> list[str]: ...
