"""`l3agent who`: who was behind a public address and port, from the NAT log."""

import argparse
import dataclasses
import datetime
import email.utils
import functools
from typing import Any

from l3agent.cli import output
from l3agent.cli.arguments import address
from l3agent.cli.who import files
from l3agent.cli.who.search import Connection, Search, Time
from l3agent.errors import L3AgentError
from l3agent.state.nat_log_lines import timestamp

_DESCRIPTION = """Find the fixed address, router and project that were behind a public address and port at one
time. It reads this host's NAT log (the extension snat_log), with its rotated files.

Exit status: 0 found, 1 not found, 2 trouble."""
_MOST_SLACK = 86400


def _endpoint(text: str) -> tuple[str, int | None]:
    host, colon, port = text.strip().partition(":")
    if ":" in port:
        raise argparse.ArgumentTypeError("IPv6 is not translated: ask `l3agent where`")
    if colon and not (port.isdecimal() and int(port) < 65536):
        raise argparse.ArgumentTypeError(f"{port!r} is not a port")
    return address(host), int(port) if colon else None


def _time(text: str) -> Time:
    for parse in (Time.fromisoformat, email.utils.parsedate_to_datetime):
        try:
            time = parse(text.strip().replace(" UTC", "+00:00") if parse == Time.fromisoformat else text)
        except ValueError:
            continue
        if time.tzinfo is None:
            # A report is seldom from this host's zone, and an hour's error names the wrong tenant.
            raise argparse.ArgumentTypeError(f"{text!r} has no time zone: add Z, or an offset such as +02:00")
        if 1970 < time.year < 9000:
            return time
    raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2026-03-01T14:05:09Z")


def _configured_log(flags: list[str]) -> str:
    from l3agent.cli import invocation

    if path := invocation.choose(flags).network_log_path():
        return path
    raise L3AgentError(
        "[network_log] local_output_log_base is not set, so the lines are in the journal or syslog",
        "give their file with --log, or run `journalctl -o cat | l3agent who --log - ...`",
    )


def _with_ports(connections: list[Connection], flags: list[str], notes: list[str]) -> list[dict[str, Any]]:
    """The log has no port ids. One that was made after the connection is not its VM's."""
    from l3agent.cli.control_client import ControlClient

    @functools.cache
    def matches(fixed: str) -> list[dict[str, Any]]:
        try:
            answer = ControlClient(flags).ask("where", address=fixed)
        except L3AgentError as error:
            answer = {"matches": [], "notes": [f"the ports are unknown: {error.cause}"]}
        notes.extend(answer["notes"])
        return list(answer["matches"])

    rows = []
    for each in connections:
        port = next(
            (m["port"] for m in matches(each.fixed_address) if m["router_id"] == each.router_id), None
        )
        began = each.start or each.end
        if port and began and (port["created_at"] or "") > began.strftime("%Y-%m-%dT%H:%M:%SZ"):
            notes.append(f"the port that has {each.fixed_address} now is newer than that connection")
            port = None
        times = {
            name: time and timestamp(time.timestamp())
            for name, time in (("start", each.start), ("end", each.end))
        }
        rows.append(dataclasses.asdict(each) | times | {"port": port})
    return rows


def _print(row: dict[str, Any]) -> None:
    arrow, port = "to" if row["direction"] == "outbound" else "from", row["port"]
    lines = [
        "{fixed_address}:{fixed_port} as {public_address}:{public_port}, {protocol} ".format(**row)
        + f"{arrow} {row['peer_address']}:{row['peer_port']}",
        f"  project {row['project_id'] or 'unknown'}, router {row['router_id']}",
        *([f"  port {port['id']}, of {port['device_owner']} {port['device_id']}"] if port else []),
        f"  from {row['start'] or 'an unlogged start'} until {row['end'] or 'an unlogged end, or now'}",
    ]
    print(*map(output.printable, lines), sep="\n")


def main(argv: list[str]) -> int:
    parser = output.parser("who", _DESCRIPTION, "l3agent who 203.0.113.10:41822 --at 2026-03-01T14:05:09Z")
    parser.add_argument("endpoint", metavar="ADDRESS[:PORT]", type=_endpoint)
    parser.add_argument("--at", metavar="TIME", type=_time, help="with its time zone (default: now)")
    parser.add_argument(
        "--slack", metavar="SECONDS", type=float, default=2, help="how far clocks may differ (default: 2)"
    )
    parser.add_argument(
        "--log",
        metavar="FILE",
        action="append",
        help="read this, with its rotated files, or - for stdin; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    output.add_config_arguments(parser)
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.slack <= _MOST_SLACK:
        parser.error(f"--slack must be from 0 to {_MOST_SLACK}")

    (public, port), at = arguments.endpoint, arguments.at or Time.now(datetime.UTC)
    search, notes = Search(public, port, at, datetime.timedelta(seconds=arguments.slack)), list[str]()
    for given in arguments.log or [_configured_log(arguments.config)]:
        for path in [given] if given == "-" else files.with_rotated(given):
            search.read(files.lines(path, notes))
    rows = _with_ports(search.connections(), arguments.config, notes)
    notes += (
        f"{count} lines of router {router} were lost near that time" for router, count in search.lost.items()
    )
    notes += [f"{search.damaged} damaged lines were skipped"] * bool(search.damaged)
    notes += ["the log has no NAT line at all: is snat_log in [agent] extensions?"] * (
        not search.has_seen_the_log
    )
    if arguments.json:
        output.print_json(
            {"at": timestamp(at.timestamp()), "connections": rows, "notes": list(dict.fromkeys(notes))}
        )
    else:
        for row in rows:
            _print(row)
        if not rows:
            print(f"no connection in this log had it at {timestamp(at.timestamp())}")
        for note in dict.fromkeys(notes):
            print(output.paint("note:", "yellow"), output.printable(note))
    return int(not rows)
