"""`l3agent status`: ready or not, and the state of each component."""

import time
from typing import Any

from l3agent.cli import output
from l3agent.cli.arguments import ROUTER_HELP, new_parser
from l3agent.cli.invocation import ControlClient

_DESCRIPTION = """Show whether the agent is ready, and the state of each component on this host.

Exit status: 0 ready, 1 not ready, 2 no agent is running or other trouble."""
_LEFT_OUT_SHOWN = 5
_STANDINGS = {
    "disabled": "the agent is disabled in Neutron, which by default takes all routers from it",
    "drained": "the host is drained, and takes no new routers until `l3agent drain --undo`",
}


def ago(moment: float | None) -> str:
    if moment is None:
        return "never"
    seconds = max(time.time() - moment, 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def _is_unhealthy(row: dict[str, Any]) -> bool:
    return bool(
        row["state"] != "programmed"
        or row["ha_state"] not in (None, "active", "standby")
        or row.get("fitness") == "unfit"
        or row["left_out"]
        or any(service["status"] in ("ERROR", "DOWN") for service in row["services"])
    )


def _print(status: dict[str, Any], if_empty: str) -> None:
    verdict = output.paint("ready", "green") if status["ready"] else output.paint("not ready", "red")
    standing = [text for key, text in _STANDINGS.items() if status.get(key)]
    joint = ", but " if status["ready"] else ": "
    print(verdict + (joint + "; ".join(said) if (said := status["reasons"] + standing) else ""))
    print(
        f"host {status['host']}, mode {status['mode']}, {status['protocol'] or 'unknown'} protocol, "
        f"last heartbeat {ago(status['reported_at'])}, "
        f"{status['fetch_queue']} to fetch, {status['apply_queue']} to program\n"
    )
    unfit = {
        row["namespace"]: row["fitness_reason"]
        for row in status["components"]
        if row.get("fitness") == "unfit"
    }
    rows = [
        (
            row["router_id"][:8] if row["router_id"] else row["namespace"][:12],
            (row["name"] or "")[:40],
            row["kind"],
            row["state"],
            "unfit" if row["namespace"] in unfit else row["ha_state"],
            ago(row["synced_at"]),
            row["error"] or unfit.get(row["namespace"]),
        )
        for row in status["components"]
    ]
    if rows:
        output.print_table(("ROUTER", "NAME", "KIND", "STATE", "HA", "SYNCED", "ERROR"), rows)
    else:
        print(if_empty)
    _print_services(status["components"])
    _print_left_out(status["components"])


def _print_services(components: list[dict[str, Any]]) -> None:
    rows = dict.fromkeys(
        (
            row["router_id"][:8],
            item["kind"],
            item["id"][:8],
            item["name"][:40],
            item["status"],
            item["condition"],
        )
        for row in components
        for item in row["services"]
    )
    if rows:
        print()
        output.print_table(("ROUTER", "SERVICE", "ID", "NAME", "STATUS", "CONDITION"), rows)


def _print_left_out(components: list[dict[str, Any]]) -> None:
    """List what is left out, once for a router, though both its components may name it."""
    by_router: dict[str, dict[tuple[str, ...], None]] = {}
    for row in components:
        for item in row["left_out"]:
            by_router.setdefault(row["router_id"][:8], {})[item["kind"], item["id"], item["reason"]] = None
    rows = []
    for router, items in by_router.items():
        rows += [(router, *item) for item in list(items)[:_LEFT_OUT_SHOWN]]
        if len(items) > _LEFT_OUT_SHOWN:
            rows.append((router, "", f"and {len(items) - _LEFT_OUT_SHOWN} more", "see `l3agent show`"))
    if rows:
        print()
        output.print_table(("ROUTER", "LEFT OUT", "ID", "REASON"), rows)


def main(argv: list[str]) -> int:
    parser = new_parser("status", _DESCRIPTION, "l3agent status")
    parser.add_argument("router", metavar="ROUTER", nargs="?", help=f"only this one: {ROUTER_HELP}")
    parser.add_argument(
        "--unhealthy", action="store_true", help="list only the components that need attention"
    )
    arguments = parser.parse_args(argv)

    status = ControlClient(arguments.config).ask("status", 30, router=arguments.router)
    if arguments.unhealthy:
        status["components"] = list(filter(_is_unhealthy, status["components"]))
    if arguments.json:
        output.print_json(status)
    else:
        _print(status, "nothing is unhealthy" if arguments.unhealthy else "no routers")
    return 0 if status["ready"] else 1
