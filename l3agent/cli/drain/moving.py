"""Moves routers that are not HA to other hosts, through the scheduler API."""

import time
from typing import Any

from l3agent.cli.schedule import Resource, Schedule
from l3agent.errors import L3AgentError
from l3agent.state.handover import Rejection

_PATIENCE, _POLL = 180, 0.5
_SCHEDULED_PORTS = ("network:router_gateway", "network:router_interface", "network:router_centralized_snat")


class Mover:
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
        deadline = time.monotonic() + _PATIENCE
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
