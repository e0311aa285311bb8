"""`l3agent top`: who uses most of this host, or of the cloud."""

import argparse
from typing import Any

from l3agent.admin.summaries import MEASURES, first_by_any_measure
from l3agent.cli import output
from l3agent.cli.arguments import add_whole_cloud, new_parser
from l3agent.cli.invocation import ControlClient
from l3agent.cli.main import UNPROVEN

_DESCRIPTION = """List the routers and fixed addresses with most connections and traffic now.

Exit status: 0, 2 if no agent is running or for other trouble, 3 if --cloud lacks a host."""
_LISTS = ("routers", "addresses")
# For an agent to count the connections, and for the broker.
_MORE_SECONDS = 20


def _use(row: dict[str, Any]) -> tuple[object, ...]:
    host = [row["host"]] if "host" in row else []
    return row["connections"], f"{row['bits_per_second'] / 1e6:.2f}", row["packets_per_second"], *host


def _ask_the_cloud(arguments: argparse.Namespace, **asked: object) -> dict[str, Any]:
    from l3agent.cli import cloud

    answers, missing = cloud.ask_all(arguments, "top", arguments.seconds + _MORE_SECONDS, **asked)
    merged = {
        key: [row | {"host": host} for host, top in answers.items() for row in top[key]] for key in _LISTS
    }
    return {key: first_by_any_measure(rows, arguments.count) for key, rows in merged.items()} | {
        "missing": missing
    }


def main(argv: list[str]) -> int:
    parser = new_parser("top", _DESCRIPTION, "l3agent top --by packets")
    parser.add_argument(
        "--by", choices=MEASURES, default="connections", help="the order (default: connections)"
    )
    parser.add_argument(
        "--count", type=int, default=10, help="the first so many by each measure (default: 10)"
    )
    parser.add_argument("--seconds", type=float, default=2, help="how long to measure (default: 2)")
    add_whole_cloud(parser)
    arguments = parser.parse_args(argv)
    if not (1 <= arguments.count <= 100 and 0.2 <= arguments.seconds <= 60):
        parser.error("--count must be from 1 to 100, and --seconds from 0.2 to 60")

    asked = {"count": arguments.count, "seconds": arguments.seconds / 2}
    top = (
        _ask_the_cloud(arguments, **asked)
        if arguments.cloud
        else ControlClient(arguments.config).ask("top", 180, **asked)
    )
    for key in _LISTS:
        top[key].sort(key=lambda row: -row[MEASURES[arguments.by]])
    use, missing = ("CONNECTIONS", "MBIT/S", "PACKETS/S", *["HOST"] * arguments.cloud), top.get("missing", ())
    if arguments.json:
        output.print_json(top)
    elif not top["routers"]:
        print(f"no router{' of the hosts that answered' if missing else ''} has a connection or any traffic")
    else:
        routers = (
            (r["namespace"][:16], (r["name"] or "")[:40], r["project_id"], *_use(r)) for r in top["routers"]
        )
        output.print_table(("NAMESPACE", "NAME", "PROJECT", *use), routers)
        print()
        addresses = ((r["address"], r["namespace"][:16], r["project_id"], *_use(r)) for r in top["addresses"])
        output.print_table(("ADDRESS", "NAMESPACE", "PROJECT", *use), addresses)
    output.print_missing(() if arguments.json else missing)
    return UNPROVEN if missing else 0
