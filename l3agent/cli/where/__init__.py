"""`l3agent where`: the router, project, VM and host of an address."""

from typing import Any

from l3agent.cli import cloud, output
from l3agent.cli.arguments import address, new_parser
from l3agent.cli.control_client import ControlClient
from l3agent.cli.where import in_cloud

_DESCRIPTION = """Find the router, project, VM port and serving host of a floating, gateway or fixed address.
It asks this host's agent, or with --os-cloud the whole cloud.

Exit status: 0 found, 1 not found, 2 trouble."""


def _row(match: dict[str, Any]) -> tuple[object, ...]:
    port = match["port"] or {}
    other = match["floating_address"] if match["kind"] == "fixed" else match["fixed_address"]
    router = (match["router_id"] or "")[:8], (match["router_name"] or "")[:40]
    vm = port.get("id"), port.get("device_id"), port.get("host")
    return match["kind"], *router, match["project_id"], match["host"], other, *vm


def main(argv: list[str]) -> int:
    parser = new_parser("where", _DESCRIPTION, "l3agent where 203.0.113.11 --os-cloud admin")
    parser.add_argument("address", metavar="ADDRESS", type=address)
    parser.add_argument(
        "--os-cloud",
        metavar="NAME",
        nargs="?",
        const="",
        help="an entry of clouds.yaml; without a name, use OS_*",
    )
    arguments = parser.parse_args(argv)

    if arguments.os_cloud is None:
        answer = ControlClient(arguments.config).ask("where", address=arguments.address)
    else:
        with cloud.connect(arguments.os_cloud or None) as connection:
            answer = in_cloud.find(connection.network, arguments.address)
    if arguments.json:
        output.print_json(answer)
    elif answer["matches"]:
        headings = ("KIND", "ROUTER", "NAME", "PROJECT", "HOST", "TRANSLATES TO", "PORT", "VM", "VM'S HOST")
        output.print_table(headings, map(_row, answer["matches"]))
    elif arguments.os_cloud is None:
        print(f"no router on this host has {arguments.address}; --os-cloud asks the whole cloud")
    else:
        print(f"no port or floating IP that you may see has {arguments.address}")
    output.print_labelled("note:", () if arguments.json else answer["notes"])
    return int(not answer["matches"])
