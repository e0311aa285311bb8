"""Which hosts can take an instance or a router, and why each other cannot. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from l3agent.model import agent_modes
from l3agent.segments.decision import Requirement, SegmentDecision, decide
from l3agent.segments.model import Nic
from l3agent.segments.neutron_api import NetworkAgent
from l3agent.segments.nova_apis import Hypervisor
from l3agent.segments.snapshot import PublishedSegment, Wiring

_SYNC = "run `l3agent segments sync`"


class Verdict(Struct, frozen=True):
    host: str
    # Empty if the host will do.
    reasons: tuple[str, ...]


class Explanation(Struct, frozen=True):
    decision: SegmentDecision
    verdicts: tuple[Verdict, ...]


def explain_instance(nics: Sequence[Nic], wiring: Wiring, published: PublishedSegment) -> Explanation:
    decision = decide(nics, wiring.networks, {id: published.link(id) for id in wiring.segments})
    verdicts = (
        Verdict(node.service.host, tuple(dict.fromkeys(_against_compute(node, decision, wiring, published))))
        for node in sorted(published.hypervisors, key=lambda node: node.service.host)
    )
    return Explanation(decision, tuple(verdicts))


def explain_by_wiring(nics: Sequence[Nic], wiring: Wiring) -> Explanation:
    """Without Nova: which of the hosts that Neutron knows reach the right segments."""
    decision, verdicts = decide(nics, wiring.networks), []
    for host in sorted(wiring.physical_networks):
        reached = wiring.reached_by(host)
        verdicts.append(Verdict(host, tuple(_why_unmet(each, reached) for each in decision.unmet(reached))))
    return Explanation(decision, tuple(verdicts))


def explain_router(gateways: Sequence[Nic], distributed: bool, wiring: Wiring) -> Explanation:
    decision = decide(gateways, wiring.networks)
    verdicts = (
        Verdict(agent.host, tuple(_against_agent(agent, distributed, decision, wiring)))
        for agent in sorted(wiring.agents, key=lambda agent: agent.host)
        if agent.agent_type == "L3 agent"
    )
    return Explanation(decision, tuple(verdicts))


def why_unwired(
    nics: Sequence[Nic], host: str, wiring: Wiring, needs: Mapping[str, set[str]]
) -> Iterator[str]:
    """Why Neutron could not bind these ports on a host. `needs` has each network's physical networks."""
    if host in wiring.without_live_switch:
        yield "its L2 agent is down"
    reached = wiring.reached_by(host)
    for requirement in decide((n for n in nics if n.network_id in wiring.networks), wiring.networks).unmet(
        reached
    ):
        yield _why_unmet(requirement, reached)
    for nic in nics if host in wiring.physical_networks else ():
        if (names := needs.get(nic.network_id)) and names.isdisjoint(wiring.physical_networks[host]):
            yield f"{nic}: it lacks the physical network {' or '.join(sorted(names))}"


def _against_compute(
    node: Hypervisor, decision: SegmentDecision, wiring: Wiring, published: PublishedSegment
) -> Iterator[str]:
    if node.state != "up":
        yield "its compute service is down"
    if node.status != "enabled":
        yield "its compute service is disabled"
    reached = wiring.reached_by(node.service.host)
    for requirement in decision.requirements:
        offered = any(node.id in published.members.get(uuid, ()) for uuid in requirement.aggregates)
        on = [segment for segment in requirement.segments if segment in reached]
        if on and not offered:
            yield f"it reaches segment {on[0]} but is not in its aggregate: {_SYNC}"
        elif not on:
            drift = f"; Nova may choose it all the same: {_SYNC}" if offered else ""
            yield _why_unmet(requirement, reached) + drift


def _against_agent(
    agent: NetworkAgent, distributed: bool, decision: SegmentDecision, wiring: Wiring
) -> Iterator[str]:
    mode = agent_modes.reported_in(agent.configurations)
    if not agent_modes.may_be_bound(mode, distributed):
        yield f"its agent_mode is {mode}"
    if not agent.alive:
        yield "its L3 agent is down"
    if not agent.admin_state_up:
        yield "its L3 agent is disabled"
    reached = wiring.reached_by(agent.host)
    for requirement in decision.unmet(reached):
        yield _why_unmet(requirement, reached)


def _why_unmet(requirement: Requirement, reached: Collection[str]) -> str:
    if requirement.problem:
        return f"{requirement.nic}: {requirement.problem}"
    if own := [f"its {entry}" for entry in requirement.left_out if entry.segment_id in reached]:
        return f"{requirement.nic}: {', '.join(own)}"
    return f"{requirement.nic}: it reaches no segment of the network"
