"""`l3agent top`: who uses most of this host."""

from typing import Any

from l3agent.cli import output
from l3agent.cli.arguments import new_parser
from l3agent.cli.invocation import ControlClient

_DESCRIPTION = """List the routers and fixed addresses with most connections and traffic now.

Exit status: 0, or 2 if no agent is running or for other trouble."""
_MEASURES = {"connections": "connections", "bits": "bits_per_second", "packets": "packets_per_second"}


def _use(row: dict[str, Any]) -> tuple[object, ...]:
    return row["connections"], f"{row['bits_per_second'] / 1e6:.2f}", row["packets_per_second"]


def main(argv: list[str]) -> int:
    parser = new_parser("top", _DESCRIPTION, "l3agent top --by packets")
    parser.add_argument(
        "--by", choices=_MEASURES, default="connections", help="the order (default: connections)"
    )
    parser.add_argument(
        "--count", type=int, default=10, help="the first so many by each measure (default: 10)"
    )
    parser.add_argument("--seconds", type=float, default=2, help="how long to measure (default: 2)")
    arguments = parser.parse_args(argv)
    if not (1 <= arguments.count <= 100 and 0.2 <= arguments.seconds <= 60):
        parser.error("--count must be from 1 to 100, and --seconds from 0.2 to 60")

    top = ControlClient(arguments.config).ask(
        "top", 180, count=arguments.count, seconds=arguments.seconds / 2
    )
    for rows in top.values():
        rows.sort(key=lambda row: -row[_MEASURES[arguments.by]])
    use = ("CONNECTIONS", "MBIT/S", "PACKETS/S")
    if arguments.json:
        output.print_json(top)
    elif not top["routers"]:
        print("no router has a connection or any traffic")
    else:
        routers = (
            (r["namespace"][:16], (r["name"] or "")[:40], r["project_id"], *_use(r)) for r in top["routers"]
        )
        output.print_table(("NAMESPACE", "NAME", "PROJECT", *use), routers)
        print()
        addresses = ((r["address"], r["namespace"][:16], r["project_id"], *_use(r)) for r in top["addresses"])
        output.print_table(("ADDRESS", "NAMESPACE", "PROJECT", *use), addresses)
    return 0
