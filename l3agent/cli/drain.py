"""`l3agent drain`: hand this host's HA routers to their peers."""

import sys
from typing import Any

from l3agent.cli import output
from l3agent.errors import L3AgentError

_DESCRIPTION = """Hand every active HA router to a live peer, and keep the standbys from taking over.

A router without a live peer stays, and is listed. A drain lasts across restarts, until --undo.
Exit status: 0 done, 1 some routers stay, 2 no agent is running or other trouble."""
# Standbys carry no traffic.
_STANDBYS_AT_ONCE = 32
_PATIENCE = 900
_COLOURS = {"drained": "green", "rejoined": "green", "stays": "red", "failed": "red"}


def _batches(rows: list[dict[str, Any]], size: int) -> list[list[dict[str, Any]]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def main(argv: list[str]) -> int:
    parser = output.parser("drain", _DESCRIPTION, "l3agent drain && reboot")
    parser.add_argument("router", metavar="ROUTER", nargs="?", help="only this one: a name or an id's start")
    parser.add_argument("--undo", action="store_true", help="let the routers rejoin, as standbys")
    parser.add_argument(
        "--batch", type=int, default=4, metavar="N", help="active routers at a time (default: 4)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    output.add_config_arguments(parser)
    arguments = parser.parse_args(argv)
    if arguments.batch < 1:
        parser.error("--batch must be 1 or more")

    from l3agent.cli.control_client import ControlClient

    client = ControlClient(arguments.config)
    status = client.ask("status", router=arguments.router)
    if not status["synced"]:
        raise L3AgentError("the agent does not know all its routers yet: wait for its first sync")
    rows = [row for row in status["components"] if row["kind"] in ("legacy", "centralized")]
    if arguments.undo:
        rows = [row for row in rows if row["ha_state"] == "drained"]
        batches, reasons = _batches(rows, _STANDBYS_AT_ONCE), {}
    else:
        reasons = {row["namespace"]: "it is not an HA router" for row in rows if not row["ha_state"]}
        batches = _batches([r for r in rows if r["ha_state"] in ("active", "unknown")], arguments.batch)
        batches += _batches([r for r in rows if r["ha_state"] == "standby"], _STANDBYS_AT_ONCE)
    done, total = 0, sum(map(len, batches))
    for batch in batches:
        names = [row["namespace"] for row in batch]
        reasons |= client.ask("undrain" if arguments.undo else "drain", _PATIENCE, namespaces=names)
        done += len(batch)
        print(f"{done} of {total} HA routers", file=sys.stderr, flush=True)

    good, bad = ("rejoined", "failed") if arguments.undo else ("drained", "stays")
    results = [
        {
            "router_id": row["router_id"],
            "name": row["name"],
            "was": row["ha_state"],
            "result": bad if row["namespace"] in reasons else good,
            "reason": reasons.get(row["namespace"]),
        }
        for row in rows
    ]
    if arguments.json:
        output.print_json({"routers": results})
    elif results:
        cells = ((r["router_id"][:8], r["name"], r["was"], r["result"], r["reason"]) for r in results)
        output.print_table(("ROUTER", "NAME", "WAS", "RESULT", "REASON"), cells, _COLOURS)
    else:
        print("nothing is drained" if arguments.undo else "no router is scheduled to this host")
    return 1 if reasons else 0
