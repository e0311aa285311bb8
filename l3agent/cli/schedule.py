"""Which agents the routers are scheduled to, read and changed over the REST API."""

import collections
from typing import Any

from l3agent.errors import L3AgentError
from l3agent.model import agent_modes

Resource = Any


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
