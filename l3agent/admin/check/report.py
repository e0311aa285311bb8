"""What a check asks of each host, what the host answers, and the verdict that follows."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from l3agent.model.router import Whereabouts
from l3agent.model.values import IP, Mac, PortNumber, Uuid, Value
from l3agent.state.diagnostics import Finding, Level, Protocol

# What a lost packet shows: `lost` is even ARP, `size` only frames of the network's MTU, and `ping` only IP.
Symptom = Literal["lost", "size", "ping"]
# The checks that send and trace no packet. Their errors can explain a loss, the first most deeply.
_INDIRECT = (
    "state",
    "binding",
    "vlan",
    "daemons",
    "drift",
    "vrrp",
    "announcement",
    "conntrack",
    "snat ports",
)
_PROBES = ("vm", "gateway", "next hop", "upstream", "tunnel")
ONE_SUBNET = "the two are on one subnet, so no router is between them that could send a probe"
GUEST = "look at its security groups and its own packet filter; --tcp PORT on its floating IP tries a port"


class Question(Value, frozen=True):
    """A question to one component of a router."""

    router: Uuid
    # None if the whole router is meant.
    address: IP | None = None
    # The connection that the ticket is about, as far as the operator has said.
    peer: IP | None = None
    protocol: Protocol = "icmp"
    port: PortNumber | None = None
    # It is for the distributed component. Otherwise it is for the one with the gateway.
    distributed: bool = False
    # Another component has led here, and covers the rest of the path.
    is_last: bool = False
    # The address only answers the peer.
    is_reply: bool = False


class Stop(Value, frozen=True):
    """A component on the path."""

    # None for the host that has the router's gateway.
    host: str | None
    question: Question


class End(Value, frozen=True):
    port_id: Uuid
    mac: Mac
    # None for the host that has the router's gateway.
    host: str | None


class Leg(Value, frozen=True):
    """A stretch through the switches, from one of the router's ports, that its host cannot judge alone."""

    device: str
    own: End
    other: End
    target: IP
    # For people, such as "the VM 10.0.0.5", and the check that fails if that does not answer.
    name: str
    check: str
    # Of a failure.
    level: Level
    mtu: int | None
    # What the host's own probes have found. None if their answers would go to another host.
    symptom: Symptom | None = None


class Part(Value, frozen=True):
    """One component's answer. Its findings are in the order in which a VM's packet meets them."""

    findings: tuple[Finding, ...] = ()
    legs: tuple[Leg, ...] = ()
    onward: tuple[Stop, ...] = ()


class Role(Value, frozen=True):
    """How a host's agent has a router's gateway."""

    # An HA state as in `status`, which is `active` without HA too, or `absent`.
    state: str
    fitness: str | None = None
    fitness_reason: str | None = None


class Verdict(Value, frozen=True):
    router_id: str | None
    name: str | None
    address: str | None
    verdict: Literal["works", "does not work", "unproven"]
    works: bool
    # The first error, or else the first thing that is unproven.
    cause: Finding | None
    # Those of the findings that are about packets, from the VM outward.
    path: tuple[Finding, ...]
    findings: tuple[Finding, ...]


def of_one_vm(matches: Iterable[Whereabouts]) -> Whereabouts | None:
    """The match that leads to VMs. Any other address of a router stands for the whole of it."""
    return next((match for match in matches if match.kind in ("floating", "forwarding", "fixed")), None)


def _is_on_the_path(finding: Finding) -> bool:
    """The boundary's counts are of other packets."""
    is_count = finding.check == "boundary" and finding.level in ("ok", "warning")
    return not is_count and finding.check not in (*_INDIRECT, "standby", "L2 agent")


def _explains(suspect: Finding, loss: Finding) -> bool:
    is_near = not suspect.hosts or not set(suspect.hosts).isdisjoint(loss.hosts)
    return (
        is_near and suspect.device in (None, loss.device) and suspect.check not in ("daemons", "snat ports")
    )


def _unconfirmed(finding: Finding) -> Finding:
    """An error that has cost no probe. A daemon carries no traffic, and the others may cost some."""
    return replace(finding, level="warning" if finding.check == "daemons" else "unproven")


def judge(
    found: Sequence[Finding], router_id: str | None, name: str | None, address: str | None, is_whole: bool
) -> Verdict:
    """An address fails only by a packet that is lost. A whole router fails by any error."""
    unique: dict[tuple[str, str, str | None], Finding] = {}
    for finding in found:
        unique.setdefault((finding.level, finding.text, finding.namespace), finding)
    findings = list(unique.values())
    errors = [finding for finding in findings if finding.level == "error"]
    suspects = [error for check in _INDIRECT for error in errors if error.check == check]
    losses = (error for error in errors if error.check not in _INDIRECT)
    # A VM that refuses a port comes first on the path, and must not hide an outage.
    loss = min(losses, key=lambda error: error.check == "service", default=None)
    # Of two active members, the one that loses packets may not be the one that gets them.
    split = next((error for error in errors if error.check == "vrrp" and len(error.hosts) > 1), None)
    if loss and not split:
        cause: Finding | None = next((suspect for suspect in suspects if _explains(suspect, loss)), loss)
    elif suspects and is_whole:
        cause = suspects[0]
    else:
        findings = [_unconfirmed(each) if each.level == "error" else each for each in findings]
        if not any(
            each.level == "unproven" or (each.level == "ok" and each.check in _PROBES) for each in findings
        ):
            findings.append(Finding("path", "unproven", "it has no gateway and no VM to send a packet to"))
        unproven = (finding for finding in findings if finding.level == "unproven")
        # What was seen tells more than a host that was not asked.
        cause = min(
            unproven, key=lambda finding: (finding.check != "vrrp", finding.check == "agent"), default=None
        )
    path = tuple(finding for finding in findings if _is_on_the_path(finding))
    if cause is None:
        return Verdict(router_id, name, address, "works", True, None, path, tuple(findings))
    verdict: Literal["does not work", "unproven"] = "does not work" if cause.level == "error" else "unproven"
    return Verdict(router_id, name, address, verdict, False, cause, path, tuple(findings))
