"""The HA routers of all network hosts, as their agents tell it."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Collection

from neutron_lib import constants

from l3agent.cli.rebalance import balance
from l3agent.errors import L3AgentError, one_line
from l3agent.model.objects import PortObject
from l3agent.model.router_names import find_router
from l3agent.rpc.ha_members import AgentApi, HaMemberInfo
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Transport
from l3agent.state.handover import Rejection

_HOSTS_AT_ONCE = 16
_ACTIVE, _STANDBY = constants.HA_ROUTER_STATE_ACTIVE, constants.HA_ROUTER_STATE_STANDBY


@dataclasses.dataclass
class Move:
    router_id: str
    name: str | None
    source: str
    to: str
    result: str = "would move"
    reason: str | None = None


def hosts_with_ha_ports(transport: Transport) -> set[str]:
    try:
        ports = PluginApi(transport, "").pull_all(
            PortObject, device_owner=[constants.DEVICE_OWNER_ROUTER_HA_INTF]
        )
    except L3AgentError as error:
        raise L3AgentError(
            f"cannot learn the network hosts: {one_line(error)}", "name each with --host"
        ) from None
    return {port.host for port in ports if port.host}


class Cluster:
    def __init__(self, transport: Transport, hosts: Collection[str]) -> None:
        self._transport = transport
        # By router id and host.
        self._members: dict[str, dict[str, HaMemberInfo]] = collections.defaultdict(dict)
        self.hosts: list[str] = []
        self.notes: list[str] = []
        with concurrent.futures.ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
            answers = {host: pool.submit(AgentApi(transport, host).members) for host in sorted(hosts)}
        for host, answer in answers.items():
            try:
                for member in answer.result():
                    self._members[member.router_id][host] = member
                self.hosts.append(host)
            except L3AgentError as error:
                self.notes.append(
                    f"{host} is left alone, as no l3agent of this version answers there ({error})"
                )
        if hosts and not self.hosts:
            raise L3AgentError(self.notes[0])

    def _with_state(self, router_id: str, *states: str) -> list[str]:
        return [host for host, member in self._members[router_id].items() if member.ha_state in states]

    def load(self) -> collections.Counter[str]:
        return collections.Counter(host for id_ in self._members for host in self._with_state(id_, _ACTIVE))

    def _move(self, router_id: str, source: str, to: str) -> Move:
        return Move(router_id, self._members[router_id][source].name, source, to)

    def plan_evenly(self) -> list[Move]:
        active = {}
        for router_id in self._members:
            if len(hosts := self._with_state(router_id, _ACTIVE)) == 1:
                active[router_id] = hosts[0]
            elif hosts:
                self.notes.append(
                    f"router {router_id} is left alone, as it is active on {' and '.join(hosts)}"
                )
        members = {router_id: self._with_state(router_id, _ACTIVE, _STANDBY) for router_id in active}
        return [self._move(id_, active[id_], host) for id_, host in balance.even_out(active, members).items()]

    def plan_one(self, router: str, to: str) -> list[Move]:
        names = {id_: next(iter(members.values())).name for id_, members in self._members.items()}
        router_id = find_router(names, router, "no agent that answers has an HA router")
        member, active = self._members[router_id].get(to), self._with_state(router_id, _ACTIVE)
        if active == [to]:
            return []
        if member is None:
            raise L3AgentError(
                f"{to} has no member of {router}", f"choose from {', '.join(self._members[router_id])}"
            )
        if len(active) != 1:
            raise L3AgentError(f"{router} is active on {' and '.join(active) or 'no host that answers'}")
        if member.ha_state != _STANDBY:
            raise L3AgentError(f"the member on {to} is {member.ha_state}, so it cannot take over")
        return [self._move(router_id, active[0], to)]

    def carry_out(self, moves: list[Move], size: int, progress: Callable[[int], None]) -> None:
        """It stops at a router that does not work on its new host."""
        by_source: dict[str, list[Move]] = collections.defaultdict(list)
        for move in moves:
            move.result, move.reason = "stays", "not tried, since an earlier move failed"
            by_source[move.source].append(move)
        done = 0
        for batch in (own[at : at + size] for own in by_source.values() for at in range(0, len(own), size)):
            self._hand_over(batch)
            progress(done := done + len(batch))
            if any(move.result == "failed" for move in batch):
                return

    def _hand_over(self, batch: list[Move]) -> None:
        successors = {move.router_id: self._members[move.router_id][move.to].port for move in batch}
        try:
            refusals = AgentApi(self._transport, batch[0].source).hand_over(successors)
        except L3AgentError as error:
            refusals = dict.fromkeys(
                successors, Rejection(f"the outcome is unknown: {error}", is_outage=True)
            )
        for move in batch:
            move.result, move.reason = "moved", None
            if refusal := refusals.get(move.router_id):
                move.result, move.reason = "failed" if refusal.is_outage else "stays", refusal.reason
