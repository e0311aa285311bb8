"""`l3agent drain`: hand this host's routers to others."""

import argparse
import contextlib

from l3agent.cli import cloud, output
from l3agent.cli.arguments import new_parser
from l3agent.cli.control_client import ControlClient

_DESCRIPTION = """Hand every active HA router to a live peer, and keep the standbys from taking over.

It needs no server. A router without a live peer stays, and is listed. A drain lasts across restarts,
until --undo. Exit status: 0 done, 1 some routers stay, 2 no agent is running or other trouble."""


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = new_parser("drain", _DESCRIPTION, "l3agent drain && reboot")
    parser.add_argument("router", metavar="ROUTER", nargs="?", help="only this one: a name or an id's start")
    parser.add_argument("--undo", action="store_true", help="let the routers rejoin, as standbys")
    parser.add_argument("--dry-run", action="store_true", help="change nothing, and show what would happen")
    parser.add_argument("--move", action="store_true", help="also schedule the routers without HA elsewhere")
    parser.add_argument("--to", metavar="HOST", help="where --move puts them (default: the least loaded)")
    parser.add_argument(
        "--batch", type=int, default=4, metavar="N", help="active routers at a time (default: 4)"
    )
    cloud.add_cloud_argument(parser)
    arguments = parser.parse_args(argv)
    if arguments.batch < 1:
        parser.error("--batch must be 1 or more")
    if arguments.move and arguments.undo:
        parser.error("--undo moves no router back, so it takes no --move")
    if arguments.to and not arguments.move:
        parser.error("--to needs --move; for an HA router, see `l3agent rebalance --to`")
    return arguments


def main(argv: list[str]) -> int:
    arguments = _arguments(argv)

    from l3agent.cli.drain.draining import Draining

    draining = Draining(ControlClient(arguments.config), arguments.router, arguments.batch, arguments.dry_run)
    with contextlib.ExitStack() as stack:
        if arguments.undo:
            rows = draining.undo()
        elif arguments.move:
            from l3agent.cli.drain.moving import Mover

            network = stack.enter_context(cloud.connect(arguments.os_cloud)).network
            rows = draining.drain(Mover(network, draining.host, arguments.to).move)
        else:
            rows = draining.drain(None)
    if arguments.json:
        output.print_json({"routers": [row.as_json() for row in rows]})
    elif rows:
        cells = (
            (r.router_id[:8], r.name, r.was, r.result, r.reason or (r.to and f"to {r.to}")) for r in rows
        )
        output.print_table(("ROUTER", "NAME", "WAS", "RESULT", "REASON"), cells)
    else:
        print("nothing is drained" if arguments.undo else "no router is scheduled to this host")
    return 1 if any(row.result in ("stays", "failed") for row in rows) else 0
