"""`l3agent check`: does a router or an address work, and if not, why."""

import concurrent.futures
from typing import Any

from l3agent.cli import output
from l3agent.cli.arguments import ROUTER_HELP, add_protocol, address, new_parser, protocol
from l3agent.cli.invocation import ControlClient, NotRunning
from l3agent.errors import L3AgentError

_DESCRIPTION = """Check that a router, or one address behind it, works on this host. It names the first thing
that is broken. It sends ARP, NDP and pings to the gateway and the VMs, and changes nothing.

Exit status: 0 it works, 1 it does not, 2 no agent is running or other trouble."""
_AT_ONCE = 6


def _print(verdict: dict[str, Any], levels: tuple[str, ...]) -> None:
    what = f"{verdict['address']}, on router" if verdict["address"] else "router"
    result = output.paint("works", "green") if verdict["works"] else output.paint("does not work", "red")
    print(f"{what} {verdict['router_id']} ({output.printable(verdict['name'] or 'no name')}): {result}")
    if cause := verdict["cause"]:
        print("cause: ", output.printable(cause["text"]))
        print("remedy:", output.printable(cause["remedy"] or "none is known"))
    for finding in (finding for finding in verdict["findings"] if finding["level"] in levels):
        level = output.paint(f"{finding['level']:<8}")
        print(f"  {level} {finding['check']:<11} {output.printable(finding['text'])}")
        if finding["remedy"] and finding != cause:
            print(f"{'':23}remedy: {output.printable(finding['remedy'])}")


def main(argv: list[str]) -> int:
    parser = new_parser("check", _DESCRIPTION, "l3agent check 203.0.113.11 --tcp 443")
    parser.add_argument(
        "target", metavar="ROUTER|ADDRESS", nargs="?", help=f"{ROUTER_HELP} (default: all routers)"
    )
    parser.add_argument(
        "--peer", metavar="ADDRESS", type=address, help="the far end (default: any on the internet)"
    )
    add_protocol(parser)
    arguments = parser.parse_args(argv)

    agent = ControlClient(arguments.config)

    def check(target: str) -> Any:
        return agent.ask("check", 120, target=target, peer=arguments.peer, **protocol(arguments))

    def routers() -> list[str]:
        rows = agent.ask("status", router=None)["components"]
        return list(dict.fromkeys(row["router_id"] for row in rows if row["router_id"]))

    def check_unless_gone(router_id: str) -> Any:
        try:
            return check(router_id)
        except L3AgentError as error:
            if isinstance(error, NotRunning) or router_id in routers():
                raise

    if arguments.target is None:
        with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            verdicts = list(filter(None, pool.map(check_unless_gone, routers())))
    else:
        verdicts = [check(arguments.target)]
    broken = sum(not verdict["works"] for verdict in verdicts)
    if arguments.json:
        output.print_json({"works": not broken, "routers": verdicts})
    elif arguments.target is None:
        for verdict in sorted(verdicts, key=lambda verdict: verdict["works"]):
            if any(finding["level"] != "ok" for finding in verdict["findings"]):
                _print(verdict, ("warning", "error"))
        print(f"{len(verdicts) - broken} of {len(verdicts)} routers work")
    else:
        _print(verdicts[0], ("ok", "warning", "error"))
    return int(bool(broken))
