"""`l3agent rebalance`: even out the active members of HA routers."""

import argparse
import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Collection, Mapping

from neutron_lib import constants

from l3agent import loading
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.errors import L3AgentError, one_line
from l3agent.model.parsing import PortObject
from l3agent.model.router import find_router
from l3agent.rpc.client import CommandRpcClient
from l3agent.rpc.plugin_api import AgentApi, HaMemberInfo, PluginApi
from l3agent.rpc.transport import Transport
from l3agent.state.handover import Rejection

# A router, and the host that it is to go to.
_Step = tuple[str, str]
_HOSTS_AT_ONCE = 16
_ACTIVE, _STANDBY = constants.HA_ROUTER_STATE_ACTIVE, constants.HA_ROUTER_STATE_STANDBY
_DESCRIPTION = """Even out the active HA routers across the network hosts, or make one active on a named host.

It asks the agents through the broker, from any host with an agent's config, and changes nothing without
--apply. Exit status: 0 done, 1 a router did not move, 2 trouble."""


def even_out(active: Mapping[str, str], members: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Choose new hosts for routers, by router, until no move could lighten a fuller host.

    `members` has each router's hosts that could be active, its present one among them.
    """
    routers: dict[str, dict[str, None]] = {host: {} for hosts in members.values() for host in hosts}
    for router in sorted(active):
        routers[active[router]][router] = None
    place, stuck = dict(active), set[str]()
    while sources := routers.keys() - stuck:
        fullest = max(sorted(sources), key=lambda host: len(routers[host]))
        if not (chain := _relief(fullest, routers, members)):
            stuck.add(fullest)
        for router, host in chain:
            del routers[place[router]][router]
            routers[host][router], place[router] = None, host
    return {router: host for router, host in sorted(place.items()) if host != active[router]}


def _relief(
    source: str, routers: Mapping[str, Collection[str]], members: Mapping[str, Collection[str]]
) -> list[_Step]:
    """The shortest chain of moves to the emptiest host in reach, if that has at least two routers fewer."""
    chains: dict[str, list[_Step]] = {source: []}
    waiting = collections.deque([source])
    while waiting and len(chains) < len(routers):
        host = waiting.popleft()
        for router in routers[host]:
            for other in sorted(set(members[router]) - chains.keys()):
                chains[other] = [*chains[host], (router, other)]
                waiting.append(other)
            if len(chains) == len(routers):
                break
    emptiest = min(chains, key=lambda host: len(routers[host]))
    return chains[emptiest] if len(routers[emptiest]) + 2 <= len(routers[source]) else []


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
    """The HA routers of all network hosts, as their agents tell it."""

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
        return [self._move(id_, active[id_], host) for id_, host in even_out(active, members).items()]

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
        """Make the moves in batches, and stop at a router that does not work on its new host."""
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


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = new_parser(
        "rebalance", _DESCRIPTION, "l3agent rebalance --apply\n  l3agent rebalance web --to net2 --apply"
    )
    parser.add_argument("router", metavar="ROUTER", nargs="?", help="only this one: a name or an id's start")
    parser.add_argument("--to", metavar="HOST", help="where ROUTER is to be active")
    parser.add_argument("--apply", action="store_true", help="move the routers")
    parser.add_argument(
        "--host",
        action="append",
        default=[],
        help="a host that takes part; may be repeated (default: all, as the server lists them)",
    )
    parser.add_argument("--batch", type=int, default=4, metavar="N", help="routers at a time (default: 4)")
    arguments = parser.parse_args(argv)
    if arguments.batch < 1:
        parser.error("--batch must be 1 or more")
    if (arguments.router is None) != (arguments.to is None):
        parser.error("ROUTER and --to go together")
    return arguments


def main(argv: list[str]) -> int:
    arguments = _arguments(argv)

    rpc = CommandRpcClient(loading.load(invocation.choose(arguments.config).config))
    output.say(f"asking the agents through {rpc.reach_broker()}")
    cluster = Cluster(rpc, set(arguments.host) or hosts_with_ha_ports(rpc))
    moves = cluster.plan_one(arguments.router, arguments.to) if arguments.to else cluster.plan_evenly()
    before, after = cluster.load(), cluster.load()
    if arguments.apply:
        cluster.carry_out(
            moves,
            arguments.batch,
            lambda done: output.say(f"{done} of {len(moves)} routers"),
        )
    made = [move for move in moves if move.result in ("moved", "would move")]
    after.update(move.to for move in made)
    after.subtract(move.source for move in made)
    hosts = [{"host": host, "before": before[host], "after": after[host]} for host in cluster.hosts]
    if arguments.json:
        output.print_json({"hosts": hosts, "moves": moves, "notes": cluster.notes})
    else:
        output.print_table(("HOST", "ACTIVE BEFORE", "AFTER"), (list(host.values()) for host in hosts))
        print()
        if moves:
            cells = ((m.router_id[:8], m.name, m.source, m.to, m.result, m.reason) for m in moves)
            output.print_table(("ROUTER", "NAME", "FROM", "TO", "RESULT", "REASON"), cells)
        output.print_labelled("note:", cluster.notes)
        if not (moves and arguments.apply):
            print("nothing was changed: add --apply" if moves else "nothing to move")
    return 0 if len(made) == len(moves) else 1
