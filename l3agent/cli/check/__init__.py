"""`l3agent check`: does a router or an address work, and if not, why."""

import argparse
import collections
import concurrent.futures
import contextlib
import ipaddress
from typing import Any

from l3agent.cli import output
from l3agent.cli.arguments import ROUTER_HELP, add_protocol, add_whole_cloud, address, new_parser, protocol
from l3agent.cli.invocation import ControlClient, NotRunning
from l3agent.cli.main import UNPROVEN
from l3agent.errors import L3AgentError

_DESCRIPTION = """Check that an address or a router works, and name the first thing that is broken. With
--cloud, the agents of all hosts on its path test it. Without, what lies on other hosts is unproven. It sends
probes to the router's neighbours, and changes nothing.

Exit status: 0 it works, 1 it does not, 3 it is unproven, 2 trouble."""
_AT_ONCE = 6
# By verdict, the worst first: the exit status and the colour.
_VERDICTS = {"does not work": (1, "red"), "unproven": (UNPROVEN, "yellow"), "works": (0, "green")}


def _print(verdict: dict[str, Any], shown: list[dict[str, Any]], *, with_hosts: bool) -> None:
    router = verdict["router_id"] and f"router {verdict['router_id']} ({verdict['name'] or 'no name'})"
    what = ", on ".join(filter(None, (verdict["address"], router)))
    print(f"{output.printable(what)}: {output.paint(verdict['verdict'], _VERDICTS[verdict['verdict']][1])}")
    if cause := verdict["cause"]:
        print("cause: " if cause["level"] == "error" else "unseen:", output.printable(cause["text"]))
        if with_hosts and cause["hosts"]:
            print("host:  ", output.printable(" or ".join(cause["hosts"])))
        print("remedy:", output.printable(cause["remedy"] or "none is known"))
    hosts = [output.printable(",".join(finding["hosts"]) or "-") if with_hosts else "" for finding in shown]
    width = max(map(len, hosts), default=0) + with_hosts
    for finding, host in zip(shown, hosts, strict=True):
        level = output.paint(f"{finding['level']:<8}")
        print(f"  {level} {host:<{width}}{finding['check']:<11} {output.printable(finding['text'])}")
        # Further losses on the path mostly follow from the cause.
        follows = cause and finding["level"] == "error" and finding in verdict["path"]
        if finding["remedy"] and finding != cause and not follows:
            print(f"{'':{23 + width}}remedy: {output.printable(finding['remedy'])}")


def _ask_this_host(arguments: argparse.Namespace) -> list[Any]:
    agent = ControlClient(arguments.config)

    def check(target: str) -> Any:
        return agent.ask(
            "check", 120, target=target, router=arguments.router, peer=arguments.peer, **protocol(arguments)
        )

    def routers() -> list[str]:
        rows = agent.ask("status", router=None)["components"]
        return list(dict.fromkeys(row["router_id"] for row in rows if row["router_id"]))

    def check_unless_gone(router_id: str) -> Any:
        try:
            return check(router_id)
        except L3AgentError as error:
            if isinstance(error, NotRunning) or router_id in routers():
                raise

    if arguments.target is not None:
        return [check(arguments.target)]
    with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(filter(None, pool.map(check_unless_gone, routers())))


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = new_parser("check", _DESCRIPTION, "l3agent check 203.0.113.11 --tcp 443 --cloud")
    parser.add_argument(
        "target",
        metavar="ROUTER|ADDRESS",
        nargs="?",
        help=f"{ROUTER_HELP} (default: all routers of this host)",
    )
    parser.add_argument("other", metavar="OTHER", nargs="?", type=address, help="another VM, as with --peer")
    parser.add_argument(
        "--peer", metavar="ADDRESS", type=address, help="the far end (default: any on the internet)"
    )
    parser.add_argument("--router", metavar="ROUTER", help="its router, if several tenants have the address")
    add_protocol(parser)
    add_whole_cloud(parser)
    arguments = parser.parse_args(argv)
    if arguments.other and arguments.peer:
        parser.error("give a second address or --peer, not both")
    if arguments.target is None and (arguments.cloud or arguments.router):
        parser.error("name an address; `l3agent status --cloud` surveys the whole cloud")
    arguments.peer = arguments.peer or arguments.other
    with contextlib.suppress(ValueError):
        if len({ipaddress.ip_address(each).version for each in (arguments.target, arguments.peer)}) > 1:
            parser.error(f"{arguments.target} and {arguments.peer} are not of one address family")
    return arguments


def main(argv: list[str]) -> int:
    arguments = _arguments(argv)
    if arguments.cloud:
        from l3agent.cli.check import whole_path

        verdicts = whole_path.check(arguments)
    else:
        verdicts = _ask_this_host(arguments)
    counts = collections.Counter(verdict["verdict"] for verdict in verdicts)
    worst = next((word for word in _VERDICTS if counts[word]), "works")
    if arguments.json:
        output.print_json({"verdict": worst, "works": worst == "works", "routers": verdicts})
    elif arguments.target is None:
        for verdict in sorted(verdicts, key=lambda verdict: list(_VERDICTS).index(verdict["verdict"])):
            if shown := [finding for finding in verdict["findings"] if finding["level"] != "ok"]:
                _print(verdict, shown, with_hosts=False)
        unproven = f", and {counts['unproven']} are unproven" if counts["unproven"] else ""
        print(f"{counts['works']} of {len(verdicts)} routers work{unproven}")
    else:
        for verdict in verdicts:
            beside = [each for each in verdict["findings"] if each not in verdict["path"]]
            shown = [
                each
                for each in beside
                if not arguments.cloud or each["level"] != "ok" or each["check"] == "standby"
            ]
            _print(verdict, [*verdict["path"], *shown], with_hosts=arguments.cloud)
    return _VERDICTS[worst][0]
