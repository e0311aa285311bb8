"""`l3agent bindings`: where a router's components are, and which routers are bound wrongly or not served."""

import dataclasses

from l3agent.cli import cloud, output
from l3agent.cli.arguments import new_parser
from l3agent.cli.bindings import audit, fleet, reasons

FOUND_FAULTS = 1


def main(argv: list[str]) -> int:
    parser = new_parser(
        "bindings",
        "Show which hosts have a router's components, and why; or check all stored bindings.\n"
        "--audit and --repair exit with status 1 while a fault remains.",
        "l3agent bindings router1\n  l3agent bindings --audit",
        config=False,
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("router", nargs="?", metavar="ROUTER", help="a router's name or id")
    what.add_argument(
        "--audit", action="store_true", help="list the routers that are bound wrongly, or not served"
    )
    what.add_argument(
        "--hosts", action="store_true", help="count each network host's routers and active members"
    )
    parser.add_argument("--repair", action="store_true", help="move or schedule those, where that mends them")
    cloud.add_cloud_argument(parser)
    if "--repair" in argv:
        argv = ["--audit", *argv]
    arguments = parser.parse_args(argv)
    with cloud.connect(arguments.os_cloud) as connection:
        if arguments.audit:
            cloud_audit = audit.Audit(connection.network)
            faults = cloud_audit.run(arguments.repair)
            _print_faults(faults, arguments.json, arguments.repair)
            if not arguments.json:
                print()
                _print_hosts(cloud_audit.fleet.hosts(), as_json=False)
            return 0 if all(fault.repaired for fault in faults) else FOUND_FAULTS
        if arguments.hosts:
            _print_hosts(audit.Audit(connection.network).fleet.hosts(), arguments.json)
            return 0
        _print_placement(reasons.explain(connection.network, arguments.router), arguments.json)
    return 0


def _print_placement(placement: reasons.RouterPlacement, as_json: bool) -> None:
    if as_json:
        output.print_json(placement)
        return
    print(f"router {output.printable(placement.name)} ({placement.router_id}): {placement.kind}")
    if placement.components:
        rows = [(c.host, c.component, c.agent_state, _summary(c.reasons)) for c in placement.components]
        output.print_table(("HOST", "COMPONENT", "AGENT", "WHY"), rows)
    output.print_labelled("note:", placement.notes)


def _summary(reasons: list[str]) -> str:
    more = f" (and {len(reasons) - 1} more; see --json)" if len(reasons) > 1 else ""
    return reasons[0] + more


def _print_faults(faults: list[audit.Fault], as_json: bool, repairing: bool) -> None:
    if as_json:
        output.print_json(faults)
    elif not faults:
        print("every router is bound rightly, and served")
    else:
        columns = 5 if repairing else 4
        rows = [(f.router_id, f.name, f.host, f.problem, f.outcome)[:columns] for f in faults]
        output.print_table(("ROUTER", "NAME", "HOST", "PROBLEM", "REPAIR")[:columns], rows)


def _print_hosts(hosts: list[fleet.HostRow], as_json: bool) -> None:
    if as_json:
        output.print_json(hosts)
        return
    rows = [(h.host, h.mode, h.agent_state, h.protocol, h.routers, h.active, h.standby) for h in hosts]
    output.print_table(("HOST", "MODE", "AGENT", "PROTOCOL", "ROUTERS", "ACTIVE", "STANDBY"), rows)
    for host in (host for host in hosts if host.has_yet_to_notice_plugin):
        print(f"note: the agent on {output.printable(host.host)} has yet to notice the plugin")
