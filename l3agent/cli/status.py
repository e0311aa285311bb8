"""`l3agent status`: ready or not, and the state of each component."""

import argparse
import time
from typing import Any

from l3agent.admin.summaries import is_unhealthy
from l3agent.cli import output
from l3agent.cli.arguments import ROUTER_HELP, add_whole_cloud, new_parser
from l3agent.cli.invocation import ControlClient
from l3agent.cli.main import UNPROVEN

_DESCRIPTION = """Show whether the agent is ready, and the state of each component on this host.
--cloud gives a row for each host, and lists what is unhealthy.

Exit status: 0 ready, 1 not ready, 2 no agent is running or other trouble, 3 --cloud lacks a host."""
_LEFT_OUT_SHOWN, _CLOUD_SECONDS = 5, 10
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
    _print_components(status["components"], if_empty)


def _print_components(components: list[dict[str, Any]], if_empty: str = "") -> None:
    unfit = {row["namespace"]: row["fitness_reason"] for row in components if row.get("fitness") == "unfit"}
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
        for row in components
    ]
    if rows:
        output.print_table(("ROUTER", "NAME", "KIND", "STATE", "HA", "SYNCED", "ERROR"), rows)
    else:
        print(if_empty)
    _print_services(components)
    _print_left_out(components)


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


def _print_hosts(hosts: list[dict[str, Any]]) -> None:
    rows = (
        (
            *(host[key] for key in ("host", "mode", "version")),
            "yes" if host["ready"] else "no",
            *(host[key] for key in ("routers", "active", "standby", "unhealthy")),
            ago(host["reported_at"]),
            "; ".join([*host["reasons"], *(key for key in _STANDINGS if host[key])]),
        )
        for host in hosts
    )
    counts = ("ROUTERS", "ACTIVE", "STANDBY", "UNHEALTHY")
    output.print_table(("HOST", "MODE", "VERSION", "READY", *counts, "HEARTBEAT", "NOTE"), rows)
    for host in (host for host in hosts if host["unhealthy"]):
        print(f"\nunhealthy on {output.printable(host['host'])}:")
        _print_components(host["components"])
        if more := host["unhealthy"] - len(host["components"]):
            print(f"and {more} more, which `l3agent status --unhealthy` lists on that host")


def _of_the_cloud(arguments: argparse.Namespace) -> int:
    from l3agent.cli import cloud

    answers, missing = cloud.ask_all(arguments, "summary", _CLOUD_SECONDS)
    hosts = [
        host for host in answers.values() if not arguments.unhealthy or host["unhealthy"] or not host["ready"]
    ]
    if arguments.json:
        output.print_json({"hosts": hosts, "missing": missing})
    else:
        _print_hosts(hosts)
        output.print_missing(missing)
    return 1 if not all(host["ready"] for host in hosts) else UNPROVEN if missing else 0


def main(argv: list[str]) -> int:
    parser = new_parser("status", _DESCRIPTION, "l3agent status")
    parser.add_argument("router", metavar="ROUTER", nargs="?", help=f"only this one: {ROUTER_HELP}")
    parser.add_argument(
        "--unhealthy", action="store_true", help="list only the components that need attention"
    )
    add_whole_cloud(parser)
    arguments = parser.parse_args(argv)
    if arguments.cloud:
        if arguments.router is not None:
            parser.error(
                "--cloud takes no router: for one, use `l3agent check --cloud` or `l3agent bindings`"
            )
        return _of_the_cloud(arguments)

    status = ControlClient(arguments.config).ask("status", 30, router=arguments.router)
    if arguments.unhealthy:
        status["components"] = list(filter(is_unhealthy, status["components"]))
    if arguments.json:
        output.print_json(status)
    else:
        _print(status, "nothing is unhealthy" if arguments.unhealthy else "no routers")
    return 0 if status["ready"] else 1
