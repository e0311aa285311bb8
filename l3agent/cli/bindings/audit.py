"""Find routers that are bound wrongly or not served, and move them, over the REST API."""

from dataclasses import dataclass
from typing import Any

from l3agent.cli.bindings.fleet import FaultKind, Fleet, Trouble
from l3agent.cli.bindings.reasons import has_plugin
from l3agent.cli.schedule import Resource, Schedule, mode, works
from l3agent.model import agent_modes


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
