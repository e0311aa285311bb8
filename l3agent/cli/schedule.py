"""Which agents the routers are scheduled to, read and changed over the REST API."""

import collections
import time
from typing import Any

from l3agent.errors import L3AgentError
from l3agent.model import agent_modes, component_protocol
from l3agent.state.handover import Rejection

Resource = Any
_MOVE_TIMEOUT, _POLL = 180, 0.5
_SCHEDULED_PORTS = ("network:router_gateway", "network:router_interface", "network:router_centralized_snat")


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
        """By router id: its new host, once all its ports are up there."""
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
