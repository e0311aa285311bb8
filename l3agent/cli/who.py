"""`l3agent who`: who was behind a public address and port, from the NAT log."""

import argparse
import contextlib
import datetime
import email.utils
import re
import time
from typing import Any

from l3agent.cli import invocation, output
from l3agent.cli.arguments import add_whole_cloud, address, new_parser
from l3agent.cli.main import UNPROVEN
from l3agent.errors import L3AgentError
from l3agent.features.nat_log import files
from l3agent.features.nat_log.lines import timestamp
from l3agent.features.network_log import NetworkLogSettings

_TIME_AND_ZONE = re.compile(
    r"(?P<time>.*[ T_][0-9]{1,2}:?[0-9]{2}(?::?[0-9]{2}(?:[.,][0-9]+)?)?) *"
    r"(?P<name>[A-Za-z]+)? *(?:(?P<sign>[+-])(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-5][0-9]))?)?"
    # As in a mail's header, where the offset counts and the name is a comment.
    r"(?: *\([A-Za-z ]+\))?"
)
_UTC = ("", "Z", "UT", "UTC", "GMT")
_ADD_AN_OFFSET = "give Z, or an offset such as +02:00"
_DESCRIPTION = """Find the fixed address, port and project that were behind a public address and port at one
time. It reads this host's NAT log (the extension snat_log), with its rotated files. With --cloud, every
host's agent searches its own log, and the connections that are open now.

Exit status: 0 found, 1 not found, 2 trouble, 3 not found while a host could not say."""
_MOST_SLACK, _LONGEST_WAIT = 86400, 300
# For an agent to read the kernel, and for the broker.
_MORE_SECONDS = 10


def _without_zone(text: str) -> datetime.datetime | None:
    """A mail's date has the month's name."""
    read = (
        email.utils.parsedate_to_datetime
        if re.search("[A-Za-z]{3}", text)
        else datetime.datetime.fromisoformat
    )
    with contextlib.suppress(ValueError):
        return read(text)
    return None


def parse_time(text: str) -> datetime.datetime:
    """ISO 8601, or the form of a mail's `Date` header."""
    found = _TIME_AND_ZONE.fullmatch(" ".join(text.split()))
    read = _without_zone(found["time"]) if found else None
    if not found or not read or read.tzinfo or not 1970 < read.year < 9000 or int(found["hours"] or 0) > 14:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2026-03-01T14:05:09Z")
    if (found["name"] or "").upper() not in _UTC:
        raise argparse.ArgumentTypeError(
            f"{found['name']} in {text!r} can mean several things: {_ADD_AN_OFFSET}"
        )
    if not found["name"] and not found["sign"]:
        raise argparse.ArgumentTypeError(f"{text!r} has no time zone: {_ADD_AN_OFFSET}")
    offset = datetime.timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
    return read.replace(tzinfo=datetime.timezone(-offset if found["sign"] == "-" else offset))


def _endpoint(text: str) -> tuple[str, int | None]:
    host, colon, port = text.strip().partition(":")
    if ":" in port:
        raise argparse.ArgumentTypeError("IPv6 is not translated: ask `l3agent where`")
    if colon and not (port.isdecimal() and int(port) < 65536):
        raise argparse.ArgumentTypeError(f"{port!r} is not a port")
    return address(host), int(port) if colon else None


def _configured_log(flags: list[str]) -> str:
    if path := invocation.choose(flags).path(
        lambda conf: NetworkLogSettings(conf).path, NetworkLogSettings.declared().values()
    ):
        return path
    raise L3AgentError(
        "[network_log] local_output_log_base is not set, so the lines are in the journal or syslog",
        "give their file with --log, or run `journalctl | l3agent who --log - ...`",
    )


def _print(row: dict[str, Any]) -> None:
    arrow, port = "to" if row["direction"] == "outbound" else "from", row["port"]
    device = f", of {port['device_owner']} {port['device_id']}" if port and port["device_id"] else ""
    lines = [
        "{fixed_address}:{fixed_port} as {public_address}:{public_port}, {protocol} ".format(**row)
        + f"{arrow} {row['peer_address']}:{row['peer_port']}",
        f"  project {row['project_id'] or 'unknown'}, port {port['id'] if port else 'unknown'}{device}",
        f"  through router {row['router_id']} of project {row['router_project_id'] or 'unknown'}"
        + (f", seen on {row['host']}" if row["host"] else ""),
        f"  from {row['start'] or 'an unlogged start'} until {row['end'] or 'an unlogged end, or now'}",
        *([f"  not proven: {row['doubt']}"] if row["doubt"] else []),
    ]
    print(*map(output.printable, lines), sep="\n")


def _search_here(arguments: argparse.Namespace, at: float) -> dict[str, Any]:
    logs = arguments.log or [_configured_log(arguments.config)]
    public, port = arguments.endpoint
    found = files.search(files.Request(public, port, at, arguments.slack, logs))
    return {"connections": found.connections, "notes": list(dict.fromkeys(found.gaps + found.notes))}


def _search_the_cloud(arguments: argparse.Namespace, at: float) -> dict[str, Any]:
    from l3agent.cli import cloud

    (public, port), wait = arguments.endpoint, arguments.wait
    answers, missing = cloud.ask_all(
        arguments,
        "who",
        wait + _MORE_SECONDS,
        address=public,
        port=port,
        at=at,
        slack=arguments.slack,
        wait=wait,
    )
    missing += (
        {"host": host, "reason": f"{host}: {gap}"} for host, own in answers.items() for gap in own["gaps"]
    )
    return {
        "connections": [row | {"host": host} for host, own in answers.items() for row in own["connections"]],
        "notes": [f"{host}: {note}" for host, own in answers.items() for note in own["notes"]],
        "missing": sorted(missing, key=lambda row: row["host"]),
    }


def main(argv: list[str]) -> int:
    parser = new_parser("who", _DESCRIPTION, "l3agent who 203.0.113.10:41822 --at 2026-03-01T14:05:09Z")
    parser.add_argument(
        "endpoint",
        metavar="ADDRESS[:PORT]",
        type=_endpoint,
        help="the public end; without a port, all of the address's connections",
    )
    parser.add_argument("--at", metavar="TIME", type=parse_time, help="with its time zone (default: now)")
    parser.add_argument(
        "--slack", metavar="SECONDS", type=float, default=2, help="how far clocks may differ (default: 2)"
    )
    parser.add_argument(
        "--log",
        metavar="FILE",
        action="append",
        help="read this, with its rotated files, or - for stdin; may be repeated",
    )
    add_whole_cloud(parser)
    parser.add_argument(
        "--wait",
        metavar="SECONDS",
        type=int,
        default=20,
        help="with --cloud: how long a host may search (default: 20)",
    )
    arguments = parser.parse_args(argv)
    if not (0 <= arguments.slack <= _MOST_SLACK and 1 <= arguments.wait <= _LONGEST_WAIT):
        parser.error(f"--slack must be from 0 to {_MOST_SLACK}, and --wait from 1 to {_LONGEST_WAIT}")
    if arguments.cloud and arguments.log:
        parser.error("--log names files of this host, so it does not go with --cloud")

    at = arguments.at.timestamp() if arguments.at else time.time()
    answer = (_search_the_cloud if arguments.cloud else _search_here)(arguments, at)
    rows, missing = answer["connections"], answer.get("missing", ())
    if arguments.json:
        output.print_json({"at": timestamp(at), **answer})
    else:
        for row in rows:
            _print(row)
        if not rows and missing:
            print(f"unproven: no connection was found at {timestamp(at)}, but not every host could say")
        elif not rows:
            print(
                f"no connection in {'the cloud' if arguments.cloud else 'this log'} had it at {timestamp(at)}"
            )
        output.print_labelled("note:", answer["notes"])
        output.print_missing(missing)
    return 0 if rows else UNPROVEN if missing else 1
