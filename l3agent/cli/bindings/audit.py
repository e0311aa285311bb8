"""Find stored bindings that the model forbids and move them, over the REST API."""

import collections
from dataclasses import dataclass
from typing import Any

from openstack import exceptions as sdk_exceptions

from l3agent.cli.bindings.reasons import Resource, has_plugin, l3_agents
from l3agent.model import agent_modes


@dataclass
class Fault:
    router_id: str
    name: str
    host: str
    problem: str
    repaired: bool = False
    outcome: str | None = None


def audit(network: Any, repair: bool) -> list[Fault]:
    return _Audit(network).run(repair)


def _mode(agent: Resource) -> str:
    return agent_modes.reported_in(agent.configuration)


def _works(agent: Resource) -> bool:
    return bool(agent.is_alive and agent.is_admin_state_up)


def _refusal(reply: Any) -> str:
    try:
        sdk_exceptions.raise_from_response(reply)
    except sdk_exceptions.HttpException as error:
        return str(error.details or error)
    return ""


class _Audit:
    def __init__(self, network: Any) -> None:
        self._network = network
        self._agents = {agent.id: agent for agent in l3_agents(network)}
        self._routers: dict[str, Resource] = {}
        self._bound: dict[str, list[str]] = collections.defaultdict(list)
        self._load: collections.Counter[str] = collections.Counter()
        for agent in self._agents.values():
            for router in network.agent_hosted_routers(agent):
                self._routers[router.id] = router
                self._record(router, agent)

    def _record(self, router: Resource, agent: Resource) -> None:
        self._bound[router.id].append(agent.id)
        self._load[agent.id] += 1

    def run(self, repair: bool) -> list[Fault]:
        faults = []
        for _, router in sorted(self._routers.items()):
            for agent, problem in self._problems(router):
                fault = Fault(router.id, router.name, agent.host, problem)
                if repair:
                    fault.repaired, fault.outcome = self._repair(router, agent)
                faults.append(fault)
        return faults

    def _allowed(self, router: Resource) -> list[Resource]:
        agents = (self._agents[agent_id] for agent_id in self._bound[router.id])
        return [agent for agent in agents if agent_modes.may_be_bound(_mode(agent), router.is_distributed)]

    def _problems(self, router: Resource) -> list[tuple[Resource, str]]:
        allowed = self._allowed(router)
        kind = "DVR" if router.is_distributed else "legacy"
        problems = [
            (agent, f"an agent in {_mode(agent)} mode cannot be bound to a {kind} router")
            for agent in (self._agents[agent_id] for agent_id in self._bound[router.id])
            if agent not in allowed
        ]
        if len(allowed) > 1 and not router.is_ha:
            serving = {port.binding_host_id for port in self._network.ports(device_id=router.id)}
            kept, *surplus = sorted(allowed, key=lambda each: (not _works(each), each.host not in serving))
            problems += [
                (agent, f"the router is not HA, and is also bound to {kept.host}") for agent in surplus
            ]
        return problems

    def _candidates(self, router: Resource) -> list[Resource]:
        """The agents that could take the router, the least loaded first."""
        zones = router.availability_zone_hints
        candidates = [
            agent
            for agent in self._agents.values()
            if _works(agent)
            and agent.id not in self._bound[router.id]
            and agent_modes.may_be_bound(_mode(agent), router.is_distributed)
            and (not zones or agent.availability_zone in zones)
            and (
                router.external_gateway_info or agent.configuration.get("handle_internal_only_routers", True)
            )
        ]
        return sorted(candidates, key=lambda agent: self._load[agent.id])

    def _repair(self, router: Resource, agent: Resource) -> tuple[bool, str]:
        others = [each for each in self._allowed(router) if each.id != agent.id]
        candidates = self._candidates(router) if router.is_ha or not others else []
        if not others and not candidates:
            return False, "left: no live agent can take this router"
        if not agent_modes.may_be_bound(_mode(agent), distributed=False) and not has_plugin(self._network):
            return False, "left: a stock server cannot unbind from this mode; turn the plugin on"
        # The SDK's own methods for these two requests ignore error replies.
        if refusal := _refusal(self._network.delete(f"/agents/{agent.id}/l3-routers/{router.id}")):
            return False, f"left: {refusal}"
        self._bound[router.id].remove(agent.id)
        self._load[agent.id] -= 1
        for candidate in candidates:
            reply = self._network.post(f"/agents/{candidate.id}/l3-routers", json={"router_id": router.id})
            if not (cause := _refusal(reply)):
                self._record(router, candidate)
                return True, f"moved to {candidate.host}"
            refusal = f" ({candidate.host}: {cause})"
        if others:
            return True, f"removed{refusal}"
        return False, f"removed, but no agent took the router{refusal}"
