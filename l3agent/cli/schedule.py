"""Which agents the routers are scheduled to, read, audited and changed over the REST API."""

import collections
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from neutron_lib import constants

from l3agent.errors import L3AgentError
from l3agent.model import agent_modes, component_protocol
from l3agent.state.handover import Rejection

Resource = Any
_MOVE_TIMEOUT, _POLL = 180, 0.5
_SCHEDULED_PORTS = ("network:router_gateway", "network:router_interface", "network:router_centralized_snat")
FaultKind = Literal["forbidden", "unscheduled", "dead agent", "two active", "none active", "bound to standby"]
_FOLLOWING_THE_ACTIVE = [
    constants.DEVICE_OWNER_ROUTER_GW,
    constants.DEVICE_OWNER_HA_REPLICATED_INT,
    constants.DEVICE_OWNER_ROUTER_SNAT,
]


def l3_agents(network: Any) -> list[Resource]:
    found = sorted(network.agents(agent_type="L3 agent"), key=lambda agent: agent.host)
    if not found:
        raise L3AgentError("Neutron lists no L3 agents: this takes an administrator's credentials")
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
        self._network = network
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

    def candidates(self, router: Resource) -> list[Resource]:
        """The agents that could take the router, the least loaded first."""
        zones = router.availability_zone_hints
        candidates = [
            agent
            for agent in self.agents.values()
            if works(agent)
            and agent.id not in self.bound[router.id]
            and agent_modes.may_be_bound(mode(agent), router.is_distributed)
            and (not zones or agent.availability_zone in zones)
            and (
                router.external_gateway_info or agent.configuration.get("handle_internal_only_routers", True)
            )
        ]
        return sorted(candidates, key=lambda agent: self._load[agent.id])

    def unbind(self, router: Resource, agent: Resource) -> str:
        """Returns the server's refusal, if any."""
        if not (refusal := _refusal(self._network.delete(f"/agents/{agent.id}/l3-routers/{router.id}"))):
            self.bound[router.id].remove(agent.id)
            self._load[agent.id] -= 1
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


class Mover:
    """Moves routers that are not HA to other hosts, through the scheduler API."""

    def __init__(self, network: Any, host: str, to: str | None) -> None:
        self._network, self._schedule, self._to = network, Schedule(network), to
        by_host = {agent.host: agent for agent in self._schedule.agents.values()}
        for name in filter(None, (host, to)):
            if name not in by_host:
                raise L3AgentError(f"this cloud has no L3 agent on {name}", "check --to and --os-cloud")
        self._own = by_host[host]

    def move(self, router_ids: list[str], dry_run: bool) -> dict[str, str | Rejection]:
        """Move routers, and wait until their ports are up. Returns each one's new host, by its id."""
        results = {router_id: self._rebind(router_id, dry_run) for router_id in router_ids}
        waiting = {
            router_id: host for router_id, host in results.items() if isinstance(host, str) and not dry_run
        }
        deadline = time.monotonic() + _MOVE_TIMEOUT
        while waiting and time.monotonic() < deadline:
            time.sleep(_POLL)
            waiting = {
                router_id: host for router_id, host in waiting.items() if not self._is_up(router_id, host)
            }
        for router_id, host in waiting.items():
            results[router_id] = Rejection(
                f"it has moved to {host}, where its ports are not up", is_outage=True
            )
        return results

    def _rebind(self, router_id: str, dry_run: bool) -> str | Rejection:
        schedule = self._schedule
        if self._own.id not in schedule.bound[router_id]:
            return Rejection("the server has not scheduled it to this host")
        router = schedule.routers[router_id]
        candidates = [agent for agent in schedule.candidates(router) if self._to in (None, agent.host)]
        if not candidates:
            return Rejection(f"{self._to} cannot take it" if self._to else "no live agent can take it")
        if dry_run:
            schedule.record(router, candidates[0])
            return str(candidates[0].host)
        if refusal := schedule.unbind(router, self._own):
            return Rejection(refusal)
        taker, refusal = schedule.bind_first(router, candidates)
        # Another agent's sync may have had the server schedule it meanwhile.
        taker = taker or self._hosting(router) or schedule.bind_first(router, [self._own])[0]
        if taker is None:
            return Rejection(f"it has left this host, and no agent took it{refusal}", is_outage=True)
        return Rejection(f"no agent took it{refusal}") if taker.id == self._own.id else str(taker.host)

    def _hosting(self, router: Resource) -> Resource | None:
        return next(iter(self._network.routers_hosting_l3_agents(router)), None)

    def _is_up(self, router_id: str, host: str) -> bool:
        ports = self._network.ports(device_id=router_id)
        return all(
            (port.binding_host_id, port.status) == (host, "ACTIVE")
            for port in ports
            if port.device_owner in _SCHEDULED_PORTS and port.is_admin_state_up
        )


def has_plugin(network: Any) -> bool:
    return any(extension.alias == component_protocol.EXTENSION_ALIAS for extension in network.extensions())


def agent_state(agent: Resource) -> str:
    if not agent.is_admin_state_up:
        return "disabled"
    return "up" if agent.is_alive else "down"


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
        active = sorted(agent.host for agent in members if agent.ha_state == "active" and agent.is_alive)
        if len(active) > 1:
            yield Trouble(router, "two active", active[0], f"it is active on {' and '.join(active)}")
        elif not active:
            yield Trouble(router, "none active", "", "no live agent reports its member as active")
        else:
            for host, count in collections.Counter(port.binding_host_id for port in ports).items():
                if host != active[0]:
                    problem = f"it is active on {active[0]}, and has {count} ports on {host or 'no host'}"
                    yield Trouble(router, "bound to standby", host or "", problem)

    def troubles(self) -> Iterator[Trouble]:
        """The routers that are not served. One needs a host once it has a port, or under DVR a gateway."""
        ports = self._ports(list({*_FOLLOWING_THE_ACTIVE, *constants.ROUTER_INTERFACE_OWNERS}))
        for router in sorted(self._network.routers(), key=lambda router: router.id):
            needs_a_host = router.external_gateway_info if router.is_distributed else ports[router.id]
            agents = [self._schedule.agents[agent_id] for agent_id in self._schedule.bound[router.id]]
            if not (needs_a_host and router.is_admin_state_up):
                continue
            if not agents:
                yield Trouble(router, "unscheduled", "", "it is scheduled nowhere")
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
            (a.id, a.ha_state) for members in self._members.values() for a in members
        )
        for agent in self._schedule.agents.values():
            is_behind = plugin and component_protocol.has_yet_to_notice_plugin(agent.configuration)
            if is_behind or scheduled[agent.id] or agent_modes.takes_scheduled(mode(agent)):
                protocol = agent.configuration.get(component_protocol.PROTOCOL_KEY)
                counts = scheduled[agent.id], states[agent.id, "active"], states[agent.id, "standby"]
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
        if trouble.kind != "unscheduled":
            return False, "left: run `l3agent check` on its hosts"
        taker, refusal = self._schedule.bind_first(trouble.router, self._schedule.candidates(trouble.router))
        return (
            (True, f"scheduled to {taker.host}")
            if taker
            else (False, f"left: no live agent took it{refusal}")
        )

    def _allowed(self, router: Resource) -> list[Resource]:
        agents = (self._schedule.agents[agent_id] for agent_id in self._schedule.bound[router.id])
        return [agent for agent in agents if agent_modes.may_be_bound(mode(agent), router.is_distributed)]

    def _problems(self, router: Resource) -> list[tuple[Resource, str]]:
        allowed = self._allowed(router)
        kind = "DVR" if router.is_distributed else "legacy"
        problems = [
            (agent, f"an agent in {mode(agent)} mode cannot be bound to a {kind} router")
            for agent in (self._schedule.agents[agent_id] for agent_id in self._schedule.bound[router.id])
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
