"""`l3agent rebalance`: even out the active members of HA routers."""

import argparse
import dataclasses
import sys

from l3agent import loading
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.cli.rebalance.cluster import Cluster, hosts_with_ha_ports
from l3agent.rpc.command_client import CommandRpcClient

_DESCRIPTION = """Even out the active HA routers across the network hosts, or make one active on a named host.

It asks the agents through the broker, from any host with an agent's config, and changes nothing without
--apply. Exit status: 0 done, 1 a router did not move, 2 trouble."""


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
