"""`l3agent who`: who was behind a public address and port, from the NAT log."""

import argparse
import bz2
import contextlib
import datetime
import email.utils
import glob
import gzip
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec

from l3agent.cli import invocation, output
from l3agent.cli.arguments import address, new_parser
from l3agent.errors import L3AgentError
from l3agent.features.nat_log.lines import timestamp
from l3agent.features.nat_log.search import Connection, Search, Time
from l3agent.features.network_log import NetworkLogSettings

_TIME_AND_ZONE = re.compile(
    r"(?P<time>.*[ T_][0-9]{1,2}:?[0-9]{2}(?::?[0-9]{2}(?:[.,][0-9]+)?)?) *"
    r"(?P<name>[A-Za-z]+)? *(?:(?P<sign>[+-])(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-5][0-9]))?)?"
    # As in a mail's header, where the offset counts and the name is a comment.
    r"(?: *\([A-Za-z ]+\))?"
)
_UTC = ("", "Z", "UT", "UTC", "GMT")
_ADD_AN_OFFSET = "give Z, or an offset such as +02:00"
_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREADABLE = (".zst", ".lz4", ".zip")
_DESCRIPTION = """Find the fixed address, port and project that were behind a public address and port at one
time. It reads this host's NAT log (the extension snat_log), with its rotated files.

Exit status: 0 found, 1 not found, 2 trouble."""
_MOST_SLACK = 86400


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
    time = _without_zone(found["time"]) if found else None
    if not found or not time or time.tzinfo or not 1970 < time.year < 9000 or int(found["hours"] or 0) > 14:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2026-03-01T14:05:09Z")
    if (found["name"] or "").upper() not in _UTC:
        raise argparse.ArgumentTypeError(
            f"{found['name']} in {text!r} can mean several things: {_ADD_AN_OFFSET}"
        )
    if not found["name"] and not found["sign"]:
        raise argparse.ArgumentTypeError(f"{text!r} has no time zone: {_ADD_AN_OFFSET}")
    offset = datetime.timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
    return time.replace(tzinfo=datetime.timezone(-offset if found["sign"] == "-" else offset))


def with_rotated(path: str) -> list[str]:
    found = [name for pattern in ("", ".*", "-*") for name in glob.glob(glob.escape(path) + pattern)]
    if not found:
        raise L3AgentError(f"{path} does not exist, and nor does a rotated file of it")
    return sorted(filter(os.path.isfile, found))


def read_lines(path: str, notes: list[str]) -> Iterator[str]:
    """What can be read of a damaged file is, and a note tells of the rest."""
    suffix = os.path.splitext(path)[1]
    if suffix in _UNREADABLE:
        notes.append(f"{path} was not read: unpack it, and give it with --log")
        return
    try:
        source = sys.stdin.fileno() if path == "-" else path
        with _OPENERS.get(suffix, open)(source, "rt", encoding="utf-8", errors="replace") as file:
            yield from file
    except PermissionError:
        raise L3AgentError(f"may not read {path}", "run this as root or as the agent's user") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        notes.append(f"{path} was not read to its end: {error}")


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


def _row(connection: Connection) -> dict[str, Any]:
    row: dict[str, Any] = msgspec.to_builtins(connection)
    for name, time in (("start", connection.start), ("end", connection.end)):
        row[name] = time and timestamp(time.timestamp())
    return row


def _print(row: dict[str, Any]) -> None:
    arrow, port = "to" if row["direction"] == "outbound" else "from", row["port"]
    device = f", of {port['device_owner']} {port['device_id']}" if port and port["device_id"] else ""
    lines = [
        "{fixed_address}:{fixed_port} as {public_address}:{public_port}, {protocol} ".format(**row)
        + f"{arrow} {row['peer_address']}:{row['peer_port']}",
        f"  project {row['project_id'] or 'unknown'}, port {port['id'] if port else 'unknown'}{device}",
        f"  through router {row['router_id']} of project {row['router_project_id'] or 'unknown'}",
        f"  from {row['start'] or 'an unlogged start'} until {row['end'] or 'an unlogged end, or now'}",
        *([f"  not proven: {row['doubt']}"] if row["doubt"] else []),
    ]
    print(*map(output.printable, lines), sep="\n")


def main(argv: list[str]) -> int:
    parser = new_parser("who", _DESCRIPTION, "l3agent who 203.0.113.10:41822 --at 2026-03-01T14:05:09Z")
    parser.add_argument("endpoint", metavar="ADDRESS[:PORT]", type=_endpoint)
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
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.slack <= _MOST_SLACK:
        parser.error(f"--slack must be from 0 to {_MOST_SLACK}")

    (public, port), at = arguments.endpoint, arguments.at or Time.now(datetime.UTC)
    search, notes = Search(public, port, at, datetime.timedelta(seconds=arguments.slack)), list[str]()
    given = arguments.log or [_configured_log(arguments.config)]
    paths = (path for name in given for path in ([name] if name == "-" else with_rotated(name)))
    search.read(read_lines(path, notes) for path in dict.fromkeys(paths))
    rows = list(map(_row, search.connections()))
    notes += (
        f"{count} lines of router {router} were lost near that time" for router, count in search.lost.items()
    )
    notes += [f"{search.damaged} damaged lines were skipped"] * bool(search.damaged)
    notes += [f"{search.foreign} lines of other programs were skipped"] * bool(search.foreign)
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
        output.print_labelled("note:", dict.fromkeys(notes))
    return int(not rows)
