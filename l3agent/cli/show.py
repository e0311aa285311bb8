"""`l3agent show`: one router's components on this host."""

from typing import Any

from l3agent.cli import output
from l3agent.cli.arguments import ROUTER_HELP, new_parser
from l3agent.cli.invocation import ControlClient
from l3agent.cli.status import ago
from l3agent.state.boundary import EXPLANATIONS

_DESCRIPTION = """Show a router's components on this host: ports, routes, NAT, limits, traffic, and any drift.

Exit status: 0 as wanted, 1 drift or an error, 2 no agent is running or other trouble."""
_FAR_SIDES = {"qr": "tenant network", "sg": "tenant network", "ha": "HA network"}
_NAT_IN_A_BOX = 6
_RULES_IN_A_TABLE = 20


def _title(component: dict[str, Any]) -> str:
    states = (output.paint(s) for s in (component["state"], component["ha_state"]) if s)
    return ", ".join([component["kind"] or "unknown kind", *states, f"synced {ago(component['synced_at'])}"])


def _print_services(component: dict[str, Any]) -> None:
    if services := component["services"]:
        keys = ("kind", "id", "name", "status", "detail")
        rows = ((*(row[key] for key in keys), row["condition"]) for row in services)
        output.print_table(("SERVICE", "ID", "NAME", "STATUS", "DETAIL", "CONDITION"), rows)


def _print_policy(policy: dict[str, Any]) -> None:
    """Of a long policy, the rules with the most hits."""
    rules = policy["rules"]
    busiest = sorted(rules, key=lambda rule: -(rule["packets"] or 0))[:_RULES_IN_A_TABLE]
    keys = ("position", "action", "match", "packets", "id", "name")
    rows = [[rule[key] for key in keys] for rule in rules if rule in busiest]
    print(output.printable(policy["title"]))
    last = [
        None,
        "deny",
        "everything" if policy["closed"] else "anything else",
        policy["packets"],
        None,
        None,
    ]
    output.print_table(("RULE", "ACTION", "MATCH", "HITS", "ID", "NAME"), [*rows, last])
    if more := len(rules) - len(rows):
        print(f"and {more} rules with no more hits than these, which --json lists")


def _print_troubles(component: dict[str, Any]) -> None:
    output.print_labelled("error", filter(None, [component["error"]]))
    left_out = ("{kind} {id}: {reason}".format(**item) for item in component["left_out"])
    output.print_labelled(output.paint("left out", "yellow"), left_out)
    output.print_labelled("drift", (f"would {line}" for line in component["drift"]))


def _print_use(component: dict[str, Any]) -> None:
    if limits := component["limits"]:
        rows = (
            (r["address"] or "each fixed address", r["direction"], f"{r['value']} {r['unit']}")
            for r in limits
        )
        output.print_table(("LIMIT OF", "DIRECTION", "AT MOST"), rows)
    if refused := component["refused_connections"]:
        print(f"the limits have refused {refused} connections")
    if drops := component["boundary_drops"]:
        causes = ((packets, EXPLANATIONS[reason].cause) for reason, packets in drops.items())
        output.print_table(("PACKETS", "EACH WAS DROPPED AT THE BOUNDARY BECAUSE"), causes)
    if traffic := component["traffic"]:
        counts = ((r["address"], *r["ingress"].values(), *r["egress"].values()) for r in traffic)
        output.print_table(("TRAFFIC OF", "BYTES IN", "PACKETS IN", "BYTES OUT", "PACKETS OUT"), counts)


def _print_tables(component: dict[str, Any]) -> None:
    print(f"\n{component['namespace'] or 'no namespace'}: {_title(component)}")
    if ports := component["ports"]:
        rows = (
            (p["device"], p["mac"], p["mtu"], p["port_id"] or p["leads_to"], " ".join(p["addresses"]))
            for p in ports
        )
        output.print_table(("DEVICE", "MAC", "MTU", "PORT", "ADDRESSES"), rows)
    if routes := component["routes"]:
        output.print_table(("ROUTE", "VIA", "DEVICE", "TABLE"), (row.values() for row in routes))
    if announcements := component["announcements"]:
        lines = ((r["prefix"], r["kind"], r["via"], "yes" if r["has_route"] else "no") for r in announcements)
        output.print_table(("TO ANNOUNCE", "KIND", "VIA", "HAS A ROUTE"), lines)
    if nat := component["nat"]:
        output.print_table(("NAT", "OUTSIDE", "INSIDE"), (row.values() for row in nat))
    _print_use(component)
    if peers := component["peers"]:
        output.print_table(("PEER", "HA ADDRESS"), (row.values() for row in peers))
    elif peers is None:
        print("the server did not name its peers")
    _print_services(component)
    # An agent that has not been restarted since an upgrade sends none.
    for policy in component.get("policies", ()):
        _print_policy(policy)
    _print_troubles(component)


def _print_box(component: dict[str, Any]) -> None:
    nat = [f"{row['kind']} {row['outside']} <-> {row['inside']}" for row in component["nat"]]
    more = [f"and {len(nat) - _NAT_IN_A_BOX} more"] if len(nat) > _NAT_IN_A_BOX else []
    role = " ".join(filter(None, (component["kind"], component["ha_state"], component["state"])))
    rows = [(text, "") for text in (component["namespace"] or "no namespace", role)]
    for port in component["ports"]:
        far = port["leads_to"] or _FAR_SIDES.get(port["device"][:2], "external network")
        first, *others = [a for a in port["addresses"] if not a.startswith("fe80:")] or [""]
        rows += [(f"{port['device']:<15}{first}", f"-- {far}"), *((" " * 15 + a, "") for a in others)]
    rows += [(text, "") for text in nat[:_NAT_IN_A_BOX] + more]
    width = max(len(text) for text, _ in rows)
    edge = f"+{'-' * (width + 2)}+"
    lines = [f"| {text:<{width}} {'+' if far else '|'}{far}" for text, far in rows]
    print("\n".join(["", edge, *lines[:2], edge, *lines[2:], edge]))
    _print_services(component)
    _print_troubles(component)


def main(argv: list[str]) -> int:
    parser = new_parser("show", _DESCRIPTION, "l3agent show --diagram web")
    parser.add_argument("router", metavar="ROUTER", help=ROUTER_HELP)
    parser.add_argument("--diagram", action="store_true", help="draw the namespaces and what they lead to")
    arguments = parser.parse_args(argv)
    if arguments.diagram and arguments.json:
        parser.error("argument --json: not allowed with argument --diagram")

    router = ControlClient(arguments.config).ask("show", router=arguments.router)
    troubled = any(component["drift"] or component["error"] for component in router["components"])
    if arguments.json:
        output.print_json(router)
        return int(troubled)
    print(output.printable(f"router {router['router_id']} ({router['name'] or 'no name'})"))
    print(output.printable(f"project {router['project_id'] or 'unknown'}"))
    for component in router["components"]:
        (_print_box if arguments.diagram else _print_tables)(component)
    if not troubled:
        print("\nno drift")
    return int(troubled)
