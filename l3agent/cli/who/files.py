"""The files of the NAT log, as logrotate leaves them."""

import bz2
import glob
import gzip
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from l3agent.errors import L3AgentError

_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREADABLE = (".zst", ".lz4", ".zip")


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
