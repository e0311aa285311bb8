"""How the commands print: tables, notes, JSON and colour."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence

from prettytable import PrettyTable

_CODES = {"red": 31, "green": 32, "yellow": 33}
# The words that have a colour, wherever one is a cell of a table or a label.
_WORDS = {
    "green": "ok yes done up programmed active ACTIVE moved rejoined leaves local",
    "red": "error no failed down ERROR stays undone dropped unfit",
    "yellow": "warning unproven note missing drift disabled DOWN pending stale unconfirmed removing "
    "drained unwired unknown",
}
_COLOURS = {word: colour for colour, words in _WORDS.items() for word in words.split()}


def printable(value: object) -> str:
    """Tenants choose names, so control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def paint(text: str, colour: str | None = None) -> str:
    """Colour the text on a terminal. By default it gets the colour of the word that it is, if any."""
    colour = colour or _COLOURS.get(text.strip(" :"))
    if colour is None or not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\033[{_CODES[colour]}m{text}\033[0m"


def print_labelled(label: str, texts: Iterable[object]) -> None:
    for text in texts:
        print(paint(label), printable(text))


def print_missing(rows: Iterable[Mapping[str, str]]) -> None:
    """The hosts that an answer for the whole cloud lacks."""
    print_labelled("missing:", (row["reason"] for row in rows))


def say(text: str) -> None:
    """Tell of progress or trouble, on stderr."""
    print(printable(text), file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    table = PrettyTable(list(headings), border=False, align="l")
    table.left_padding_width, table.right_padding_width = 0, 2
    table.add_rows([[paint(printable("-" if cell in (None, "") else cell)) for cell in row] for row in rows])
    print(*map(str.rstrip, (table.get_string() or "  ".join(headings)).splitlines()), sep="\n")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))
