"""What all subcommands share: argument parsers, tables, JSON and colour."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence

_COLOURS = {"red": 31, "green": 32, "yellow": 33}


def parser(command: str, description: str, example: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"l3agent {command}",
        description=description,
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands other than `run`. As in oslo.config, a later file or directory wins."""
    for flag, name in (("--config-file", "FILE"), ("--config-dir", "DIR")):
        parser.add_argument(
            flag,
            metavar=name,
            dest="config",
            action="append",
            default=[],
            type=f"{flag}={{}}".format,
            help=f"a config {name.lower()} of the agent; may be repeated (default: the running agent's)",
        )


def printable(value: object) -> str:
    """Tenants choose names, so control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def paint(text: str, colour: str | None) -> str:
    if colour is None or not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\033[{_COLOURS[colour]}m{text}\033[0m"


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], colours: Mapping[str, str] | None = None
) -> None:
    """Print aligned columns. `colours` maps a cell's whole text to its colour."""
    cells = [list(headings), *([printable("-" if c in (None, "") else c) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            paint(cell, (colours or {}).get(cell)) + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(padded).rstrip())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
