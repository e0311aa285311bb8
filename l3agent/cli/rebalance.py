"""`l3agent rebalance`: even out the active members of HA routers, and if asked the other routers."""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

from neutron_lib import constants

from l3agent import loading
from l3agent.cli import arguments as cloud
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.cli.drain_results import NOT_DONE, NOT_TRIED, Moved
from l3agent.cli.moves import Mover
from l3agent.cli.schedule import mode, works
from l3agent.errors import L3AgentError, one_line
from l3agent.model import agent_modes
from l3agent.model.parsing import PortObject
from l3agent.model.router import find_router
from l3agent.rpc.client import CommandRpcClient
from l3agent.rpc.plugin_api import AgentApi, HaMemberInfo, PluginApi
from l3agent.rpc.transport import Transport

# A router, and the host that it is to go to.
_Step = tuple[str, str]
_HOSTS_AT_ONCE = 16
_ACTIVE, _STANDBY = constants.HA_ROUTER_STATE_ACTIVE, constants.HA_ROUTER_STATE_STANDBY
_DESCRIPTION = """Even out the active HA routers across the network hosts, or make one active on a named host.

It asks the agents through the broker, from any host with an agent's config, and changes nothing without
--apply. --move also takes an administrator's credentials.
Exit status: 0 done, 1 a router did not move, 2 trouble."""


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

    def settle(self, outcome: Moved) -> None:
        self.result, self.reason = outcome.result, outcome.reason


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
    """The HA routers of all network hosts, as their agents tell it. With a `mover`, the other routers too."""

    def __init__(self, transport: Transport, hosts: Collection[str], mover: Mover | None) -> None:
        self._transport, self._mover = transport, mover
        # By router id and host.
        self._members: dict[str, dict[str, HaMemberInfo]] = collections.defaultdict(dict)
        self.hosts: list[str] = []
        self.notes: list[str] = []
        # By host, why one of its standbys is unfit.
        self._unfit: dict[str, str | None] = {}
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
        # The host of each router that is not HA.
        self._single: dict[str, str] = {}
        for router in mover.schedule.routers.values() if mover else ():
            own = [agent.host for agent in self._moving.schedule.agents_of(router)]
            if router.is_admin_state_up and not router.is_ha and len(own) == 1 and own[0] in self.hosts:
                self._single[router.id] = own[0]

    @property
    def _moving(self) -> Mover:
        assert self._mover
        return self._mover

    def _with_state(self, router_id: str, *states: str) -> list[str]:
        return [host for host, member in self._members[router_id].items() if member.ha_state in states]

    def load(self) -> collections.Counter[str]:
        active = (host for id_ in self._members for host in self._with_state(id_, _ACTIVE))
        return collections.Counter([*active, *self._single.values()])

    def _name(self, router_id: str) -> str | None:
        if router_id in self._single:
            return str(self._moving.schedule.routers[router_id].name)
        return next(iter(self._members[router_id].values())).name

    def _move(self, router_id: str, source: str, to: str) -> Move:
        move = Move(router_id, self._name(router_id), source, to)
        if router_id in self._single:
            move.settle(self._moving.foresee(router_id, source, to))
        elif (fitness := self._members[router_id][to].fitness).state != "fit":
            move.settle(Moved("would try", f"{to} is untested: {fitness.reason or 'its agent does not say'}"))
        return move

    def _successors(self, router_id: str) -> list[str]:
        members = self._members[router_id]
        standbys = self._with_state(router_id, _STANDBY)
        for host in (host for host in standbys if members[host].fitness.state == "unfit"):
            self._unfit.setdefault(host, members[host].fitness.reason)
        return [h for h in standbys if members[h].fitness.state != "unfit" and not members[h].host_is_drained]

    def plan_evenly(self) -> list[Move]:
        active = {}
        for router_id in self._members:
            if len(hosts := self._with_state(router_id, _ACTIVE)) == 1:
                active[router_id] = hosts[0]
            elif hosts:
                self.notes.append(
                    f"router {router_id} is left alone, as it is active on {' and '.join(hosts)}"
                )
        members = {router_id: [host, *self._successors(router_id)] for router_id, host in active.items()}
        self.notes += (
            f"the unfit standbys on {host} get no router ({why})" for host, why in self._unfit.items()
        )
        # A handover costs no outage, so the HA routers do all that they can first.
        before = active | self._single
        after = before | even_out(before, members | {id_: [host] for id_, host in self._single.items()})
        for router_id, source in self._single.items():
            others = (to for to in self.hosts if to != source)
            members[router_id] = [
                source,
                *(to for to in others if self._moving.foresee(router_id, source, to).to),
            ]
        after |= even_out(after, members)
        return [
            self._move(id_, host, after[id_]) for id_, host in sorted(before.items()) if after[id_] != host
        ]

    def plan_one(self, router: str, to: str) -> list[Move]:
        names = {router_id: self._name(router_id) for router_id in (*self._members, *self._single)}
        kind, remedy = ("a", None) if self._mover else ("an HA", "for one without HA, add --move")
        router_id = find_router(names, router, f"no agent that answers has {kind} router", remedy)
        if source := self._single.get(router_id):
            return [] if source == to else [self._move(router_id, source, to)]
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
        if member.fitness.state == "unfit":
            raise L3AgentError(f"the member on {to} is unfit to take over: {member.fitness.reason}")
        return [self._move(router_id, active[0], to)]

    def carry_out(self, moves: list[Move], size: int, progress: Callable[[int], None]) -> None:
        """Make the moves in batches, HA routers first, and stop at one that does not work on its new host."""
        groups: dict[tuple[bool, str], list[Move]] = collections.defaultdict(list)
        for move in moves:
            move.settle(NOT_TRIED)
            groups[move.router_id in self._single, move.source].append(move)
        done = 0
        for (is_single, source), own in sorted(groups.items()):
            for batch in (own[at : at + size] for at in range(0, len(own), size)):
                targets = {move.router_id: move.to for move in batch}
                results = (
                    self._moving.move(source, targets, False)
                    if is_single
                    else self._hand_over(source, targets)
                )
                for move in batch:
                    move.settle(results.get(move.router_id, NOT_TRIED))
                progress(done := done + len(batch))
                if any(result.stops_the_rest for result in results.values()):
                    return

    def _hand_over(self, source: str, targets: dict[str, str]) -> dict[str, Moved]:
        successors = {router_id: self._members[router_id][to].port for router_id, to in targets.items()}
        try:
            refusals = AgentApi(self._transport, source).hand_over(successors)
        except L3AgentError as error:
            return dict.fromkeys(targets, Moved("failed", f"the outcome is unknown: {error}"))
        return {
            id_: Moved.of_rejection(refusals[id_]) if id_ in refusals else Moved("moved") for id_ in targets
        }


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
    cloud.add_move_arguments(parser)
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
    with contextlib.ExitStack() as stack:
        names, mover = set(arguments.host), None
        if arguments.move:
            network = stack.enter_context(cloud.connect(arguments.os_cloud)).network
            mover = Mover(network, functools.partial(AgentApi, rpc), arguments.wait)
            agents = filter(works, mover.schedule.agents.values())
            names = names or {agent.host for agent in agents if agent_modes.takes_scheduled(mode(agent))}
        cluster = Cluster(rpc, names or hosts_with_ha_ports(rpc), mover)
        moves = cluster.plan_one(arguments.router, arguments.to) if arguments.to else cluster.plan_evenly()
        before, after = cluster.load(), cluster.load()
        if arguments.apply:
            cluster.carry_out(
                moves, arguments.batch, lambda done: output.say(f"{done} of {len(moves)} routers")
            )
    made = [move for move in moves if move.result not in NOT_DONE]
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
