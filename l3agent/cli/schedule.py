"""Which agents the routers are scheduled to, read, audited and changed over the REST API."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from neutron_lib import constants

from l3agent.errors import L3AgentError
from l3agent.model import agent_modes, component_protocol, drain_report
from l3agent.segments.model import Nic

if TYPE_CHECKING:
    from l3agent.segments.snapshot import Wiring

Resource = Any
FaultKind = Literal[
    "forbidden",
    "unscheduled",
    "dead agent",
    "disabled agent",
    "two active",
    "none active",
    "bound to standby",
    "no standby",
]
_FOLLOWING_THE_ACTIVE = [
    constants.DEVICE_OWNER_ROUTER_GW,
    constants.DEVICE_OWNER_HA_REPLICATED_INT,
    constants.DEVICE_OWNER_ROUTER_SNAT,
]
SCHEDULED_PORTS = [*_FOLLOWING_THE_ACTIVE, constants.DEVICE_OWNER_ROUTER_INTF]


def l3_agents(network: Any) -> list[Resource]:
    found = sorted(network.agents(agent_type="L3 agent"), key=lambda agent: agent.host)
    if not found:
        raise L3AgentError("Neutron lists no L3 agents")
    return found


def mode(agent: Resource) -> str:
    return agent_modes.reported_in(agent.configuration)


def works(agent: Resource) -> bool:
    return bool(agent.is_alive and agent.is_admin_state_up)


def _refusal(reply: Any) -> str:
    """The SDK's own methods for these requests ignore error replies."""
    from openstack import exceptions as sdk_exceptions

    try:
        sdk_exceptions.raise_from_response(reply)
    except sdk_exceptions.HttpException as error:
        return str(error.details or error)
    return ""


class Schedule:
    def __init__(self, network: Any) -> None:
        from l3agent.segments.neutron_api import Neutron
        from l3agent.segments.rest import Rest

        self._network, self._neutron = network, Neutron(Rest("Neutron", network))
        self.agents = {agent.id: agent for agent in l3_agents(network)}
        self.routers: dict[str, Resource] = {}
        # The ids of each router's agents.
        self.bound: dict[str, list[str]] = collections.defaultdict(list)
        self._load: collections.Counter[str] = collections.Counter()
        for agent in self.agents.values():
            for router in network.agent_hosted_routers(agent):
                self.routers[router.id] = router
                self.record(router, agent)

    def record(self, router: Resource, agent: Resource) -> None:
        self.bound[router.id].append(agent.id)
        self._load[agent.id] += 1

    def forget(self, router: Resource, agent: Resource) -> None:
        self.bound[router.id].remove(agent.id)
        self._load[agent.id] -= 1

    def agents_of(self, router: Resource) -> list[Resource]:
        return [self.agents[agent_id] for agent_id in self.bound[router.id]]

    def by_load(self) -> list[Resource]:
        return sorted(self.agents.values(), key=lambda agent: self._load[agent.id])

    @functools.cached_property
    def ports(self) -> dict[str, list[Nic]]:
        """By router, the ports that are bound to the host which it is scheduled to."""
        found = collections.defaultdict(list)
        for port in self._neutron.ports(device_owner=SCHEDULED_PORTS):
            found[port.device_id].append(port.as_nic(port.device_owner))
        return found

    @functools.cached_property
    def _wiring(self) -> tuple["Wiring", dict[str, set[str]]]:
        from l3agent.segments.snapshot import read_wiring

        return read_wiring(self._neutron), self._neutron.physical_networks()

    def objections(self, router: Resource, agent: Resource) -> Iterator[str]:
        """Why the server would refuse to schedule the router to this agent, or could not wire it there."""
        from l3agent.segments.explain import why_unwired

        zones = router.availability_zone_hints
        if (state := agent_state(agent)) != "up":
            yield f"it is {state}"
        if not agent_modes.may_be_bound(mode(agent), router.is_distributed):
            yield f"its agent_mode is {mode(agent)}"
        if zones and agent.availability_zone not in zones:
            yield f"it is not in the zone {' or '.join(zones)}"
        if not (
            router.external_gateway_info or agent.configuration.get("handle_internal_only_routers", True)
        ):
            yield "it takes no router without a gateway"
        yield from why_unwired(self.ports[router.id], agent.host, *self._wiring)

    def candidates(self, router: Resource) -> list[Resource]:
        """The agents that could take the router, the least loaded first."""
        others = (agent for agent in self.by_load() if agent.id not in self.bound[router.id])
        return [agent for agent in others if not any(self.objections(router, agent))]

    def unbind(self, router: Resource, agent: Resource) -> str:
        """Returns the server's refusal, if any."""
        if not (refusal := _refusal(self._network.delete(f"/agents/{agent.id}/l3-routers/{router.id}"))):
            self.forget(router, agent)
        return refusal

    def bind_first(self, router: Resource, candidates: list[Resource]) -> tuple[Resource | None, str]:
        """Returns the agent that took it, or else the last refusal."""
        refusal = ""
        for candidate in candidates:
            reply = self._network.post(f"/agents/{candidate.id}/l3-routers", json={"router_id": router.id})
            if not (cause := _refusal(reply)):
                self.record(router, candidate)
                return candidate, ""
            refusal = f" ({candidate.host}: {cause})"
        return None, refusal


def has_plugin(network: Any) -> bool:
    return any(extension.alias == component_protocol.EXTENSION_ALIAS for extension in network.extensions())


def agent_state(agent: Resource) -> str:
    if not agent.is_admin_state_up:
        return "disabled"
    if not agent.is_alive:
        return "down"
    return "drained" if drain_report.host_is_drained(agent.configuration) else "up"


def member_state(router_id: str, agent: Resource) -> str | None:
    """An HA member's state. The server has a drained one on record as a standby."""
    if agent.ha_state == "standby" and drain_report.member_is_drained(agent.configuration, router_id):
        return "drained"
    state: str | None = agent.ha_state
    return state


class Trouble(NamedTuple):
    router: Resource
    kind: FaultKind
    host: str
    problem: str


@dataclass
class HostRow:
    host: str
    mode: str
    agent_state: str
    # None for a stock agent, and for one that has yet to ask the server.
    protocol: str | None
    has_yet_to_notice_plugin: bool
    routers: int
    active: int
    standby: int
    drained: int


class Fleet:
    """Whether each router is served, and by whom, as the server has it on record."""

    def __init__(self, network: Any, schedule: Schedule) -> None:
        self._network, self._schedule = network, schedule

    @functools.cached_property
    def _members(self) -> dict[str, list[Resource]]:
        """Each HA router's agents, with their states. The API has them only router by router."""
        routers = (router for router in self._schedule.routers.values() if router.is_ha)
        return {router.id: list(self._network.routers_hosting_l3_agents(router)) for router in routers}

    def _ports(self, owners: list[str]) -> dict[str, list[Resource]]:
        found = collections.defaultdict(list)
        for port in self._network.ports(device_owner=owners):
            found[port.device_id].append(port)
        return found

    def _of_ha(self, router: Resource, ports: list[Resource]) -> Iterator[Trouble]:
        members = self._members[router.id]
        active = sorted(agent.host for agent in members if agent.ha_state == "active" and works(agent))
        if len(active) > 1:
            yield Trouble(router, "two active", active[0], f"it is active on {' and '.join(active)}")
        elif not active:
            yield Trouble(router, "none active", "", "no live, enabled agent reports its member as active")
        else:
            for host, count in collections.Counter(port.binding_host_id for port in ports).items():
                if host != active[0]:
                    problem = f"it is active on {active[0]}, and has {count} ports on {host or 'no host'}"
                    yield Trouble(router, "bound to standby", host or "", problem)
            others = {
                agent.host: member_state(router.id, agent) if works(agent) else agent_state(agent)
                for agent in members
                if agent.host != active[0]
            }
            if "standby" not in others.values():
                why = ", ".join(f"{host} is {state or 'unknown'}" for host, state in sorted(others.items()))
                problem = f"nothing can take over: {why or 'it has one member'}"
                yield Trouble(router, "no standby", active[0], problem)

    def troubles(self) -> Iterator[Trouble]:
        """The routers that are not served. One needs a host once it has a port, or under DVR a gateway."""
        ports = self._ports(list({*_FOLLOWING_THE_ACTIVE, *constants.ROUTER_INTERFACE_OWNERS}))
        for router in sorted(self._network.routers(), key=lambda router: router.id):
            needs_a_host = router.external_gateway_info if router.is_distributed else ports[router.id]
            agents = self._schedule.agents_of(router)
            if not (needs_a_host and router.is_admin_state_up):
                continue
            if not agents:
                yield Trouble(router, "unscheduled", "", "it is scheduled nowhere")
            elif not any(agent.is_admin_state_up for agent in agents):
                problem = "all its agents are disabled" if agents[1:] else "its only agent is disabled"
                yield Trouble(router, "disabled agent", agents[0].host, problem)
            elif router.id in self._members:
                own = [port for port in ports[router.id] if port.device_owner in _FOLLOWING_THE_ACTIVE]
                yield from self._of_ha(router, own)
            elif not any(agent.is_alive for agent in agents):
                yield Trouble(router, "dead agent", agents[0].host, "its only agent is down")

    def hosts(self) -> list[HostRow]:
        """The hosts that can be scheduled to, and those that have yet to notice the plugin."""
        plugin, rows = has_plugin(self._network), []
        scheduled = collections.Counter(agent for agents in self._schedule.bound.values() for agent in agents)
        states = collections.Counter(
            (a.id, member_state(id_, a)) for id_, members in self._members.items() for a in members
        )
        for agent in self._schedule.agents.values():
            is_behind = plugin and component_protocol.has_yet_to_notice_plugin(agent.configuration)
            if is_behind or scheduled[agent.id] or agent_modes.takes_scheduled(mode(agent)):
                protocol = agent.configuration.get(component_protocol.PROTOCOL_KEY)
                counts = scheduled[agent.id], *(states[agent.id, s] for s in ("active", "standby", "drained"))
                rows.append(
                    HostRow(agent.host, mode(agent), agent_state(agent), protocol, is_behind, *counts)
                )
        return rows


@dataclass
class Fault:
    router_id: str
    name: str
    host: str
    problem: str
    repaired: bool = False
    outcome: str | None = None
    kind: FaultKind = "forbidden"


class Audit:
    """Find routers that are bound wrongly or not served, and move them, over the REST API."""

    def __init__(self, network: Any) -> None:
        self._network, self._schedule = network, Schedule(network)
        self.fleet = Fleet(network, self._schedule)

    def run(self, repair: bool) -> list[Fault]:
        faults = []
        for _, router in sorted(self._schedule.routers.items()):
            for agent, problem in self._problems(router):
                fault = Fault(router.id, router.name, agent.host, problem)
                if repair:
                    fault.repaired, fault.outcome = self._repair(router, agent)
                faults.append(fault)
        # A router that has just been moved is not active yet.
        named = {fault.router_id for fault in faults}
        for trouble in (trouble for trouble in self.fleet.troubles() if trouble.router.id not in named):
            fault = Fault(
                trouble.router.id, trouble.router.name, trouble.host, trouble.problem, kind=trouble.kind
            )
            if repair:
                fault.repaired, fault.outcome = self._serve(trouble)
            faults.append(fault)
        return faults

    def _serve(self, trouble: Trouble) -> tuple[bool, str]:
        if trouble.kind == "disabled agent":
            return False, "left: enable the agent, or schedule the router elsewhere"
        if trouble.kind == "dead agent":
            # Its routers may still be forwarding, and a second copy would use the same addresses.
            return False, "left: start the agent, or power its host off and remove the router from the agent"
        if trouble.kind == "no standby" and self._schedule.bound[trouble.router.id][1:]:
            return False, "left: bring another of its members back"
        if trouble.kind not in ("unscheduled", "no standby"):
            return False, "left: run `l3agent check` on its hosts"
        taker, refusal = self._schedule.bind_first(trouble.router, self._schedule.candidates(trouble.router))
        return (
            (True, f"scheduled to {taker.host}")
            if taker
            else (False, f"left: no live agent took it{refusal}")
        )

    def _allowed(self, router: Resource) -> list[Resource]:
        agents = self._schedule.agents_of(router)
        return [agent for agent in agents if agent_modes.may_be_bound(mode(agent), router.is_distributed)]

    def _problems(self, router: Resource) -> list[tuple[Resource, str]]:
        allowed = self._allowed(router)
        kind = "DVR" if router.is_distributed else "legacy"
        problems = [
            (agent, f"an agent in {mode(agent)} mode cannot be bound to a {kind} router")
            for agent in self._schedule.agents_of(router)
            if agent not in allowed
        ]
        if len(allowed) > 1 and not router.is_ha:
            serving = {port.binding_host_id for port in self._network.ports(device_id=router.id)}
            kept, *surplus = sorted(allowed, key=lambda each: (not works(each), each.host not in serving))
            problems += [
                (agent, f"the router is not HA, and is also bound to {kept.host}") for agent in surplus
            ]
        return problems

    def _repair(self, router: Resource, agent: Resource) -> tuple[bool, str]:
        others = [each for each in self._allowed(router) if each.id != agent.id]
        candidates = self._schedule.candidates(router) if router.is_ha or not others else []
        if not others and not candidates:
            return False, "left: no live agent can take this router"
        if not agent_modes.may_be_bound(mode(agent), distributed=False) and not has_plugin(self._network):
            return False, "left: a stock server cannot unbind from this mode; turn the plugin on"
        if refusal := self._schedule.unbind(router, agent):
            return False, f"left: {refusal}"
        taker, refusal = self._schedule.bind_first(router, candidates)
        if taker:
            return True, f"moved to {taker.host}"
        if others:
            return True, f"removed{refusal}"
        return False, f"removed, but no agent took the router{refusal}"
