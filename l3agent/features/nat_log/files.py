"""Searches the NAT log's files. As a program, it does so for the agent, whose own process must stay free."""

import bz2
import datetime
import glob
import gzip
import lzma
import os
import resource
import signal
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import msgspec

from l3agent.errors import L3AgentError, one_line
from l3agent.features.nat_log.lines import timestamp
from l3agent.features.nat_log.search import Connection, Search, Time

_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREADABLE = (".zst", ".lz4", ".zip")
_MOST_CONNECTIONS, _MOST_REMARKS, _MOST_MEMORY = 200, 10, 1 << 30


class Request(msgspec.Struct):
    address: str
    port: int | None
    at: float
    slack: float
    # Each with its rotated files. `-` is stdin.
    logs: list[str]
    # Lines for the connections that the kernel has now, which end at `STILL_OPEN`.
    live: list[str] = []


class Answer(msgspec.Struct):
    connections: list[dict[str, Any]] = []
    notes: list[str] = []
    # Why there may have been a connection that is not among these.
    gaps: list[str] = []


def _with_rotated(path: str) -> list[str]:
    found = [name for pattern in ("", ".*", "-*") for name in glob.glob(glob.escape(path) + pattern)]
    if not found:
        raise L3AgentError(f"{path} does not exist, and nor does a rotated file of it")
    return sorted(filter(os.path.isfile, found))


def _read_lines(path: str, gaps: list[str]) -> Iterator[str]:
    """What can be read of a damaged file is, and a gap tells of the rest."""
    suffix = os.path.splitext(path)[1]
    if suffix in _UNREADABLE:
        gaps.append(f"{path} was not read: unpack it, and give it with --log")
        return
    try:
        source = sys.stdin.fileno() if path == "-" else path
        with _OPENERS.get(suffix, open)(source, "rt", encoding="utf-8", errors="replace") as file:
            yield from file
    except PermissionError:
        raise L3AgentError(f"may not read {path}", "run this as root or as the agent's user") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        gaps.append(f"{path} was not read to its end: {error}")


def _row(connection: Connection) -> dict[str, Any]:
    row: dict[str, Any] = msgspec.to_builtins(connection)
    for name, time in (("start", connection.start), ("end", connection.end)):
        row[name] = time and timestamp(time.timestamp())
    return row


def search(request: Request) -> Answer:
    at, slack = Time.fromtimestamp(request.at, datetime.UTC), datetime.timedelta(seconds=request.slack)
    found, gaps = Search(request.address, request.port, at, slack), list[str]()
    paths = (path for name in request.logs for path in ([name] if name == "-" else _with_rotated(name)))
    files: Iterable[Iterator[str]] = (_read_lines(path, gaps) for path in dict.fromkeys(paths))
    found.read(files, request.live)
    notes = [f"{found.damaged} damaged lines were skipped"] * bool(found.damaged)
    notes += [f"{found.foreign} lines of other programs were skipped"] * bool(found.foreign)
    return Answer(
        list(map(_row, found.connections())), notes, [*gaps, *(found.gaps() if request.logs else ())]
    )


def _serve(seconds: int) -> None:
    """Answer the request on stdin, within bounds, and with what the agent leaves of the processor."""
    # This ends the search also if the agent has ended.
    signal.alarm(seconds)
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    request, answer = msgspec.json.decode(sys.stdin.buffer.read(), type=Request), Answer()
    try:
        answer = search(request)
    except (L3AgentError, MemoryError) as error:
        answer = search(msgspec.structs.replace(request, logs=[]))
        answer.gaps.append(f"its log was not searched: {one_line(error)}")
    gaps = answer.gaps[:_MOST_REMARKS]
    if more := len(answer.connections[_MOST_CONNECTIONS:]):
        gaps.append(f"it has {more} more connections: name a port, or run `l3agent who` there")
    sys.stdout.buffer.write(
        msgspec.json.encode(Answer(answer.connections[:_MOST_CONNECTIONS], answer.notes, gaps))
    )


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
