"""Reads the `console` blocks of the guide, and compares their output with a command's."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
GUIDE = ROOT / "docs/guide"

_PARTS = re.compile(r"(?ms)^#+ (?P<heading>[^\n]*)|^ *```(?P<kind>\w*)\n(?P<block>.*?)^ *```")
_PROMPT = re.compile(r"(?m)^ *root@(\w+)# (.*)\n")
# What differs from run to run, and what stands for it. Neutron's own choices are in the upper half of a /24.
_CHANCE = {
    r"\b[0-9a-f]{8}(-[0-9a-f]+)*\b|\b[0-9a-f]{32}\b": "ID",
    r"\b[0-9a-f]{2}(:[0-9a-f]{2}){5}\b": "MAC",
    r"\d{4}-\d\d-\d\dT[\d:.]+Z": "TIME",
    r"\b\d+(\.\d+)? (ms|s|min)\b": "DURATION",
    r"(?<=\d)\.(12[89]|1[3-9]\d|2\d\d)\b(?!\.)": ".N",
    r"(process|hits:) \d+": r"\1 N",
    r"(?<![\d.])\d+\.\d+\.\d+(?![\d.])": "VERSION",
    r"\(\d+ now\)": "(N now)",
    r"\s+": " ",
    # The measures of `top`, and the router that `rebalance` picks.
    r" \d+ \d+\.\d\d \d+ ": " MEASURES ",
    r"(web|mail)(?= net2 net1 moved)": "NAME",
}


class Step(NamedTuple):
    heading: str
    host: str
    command: str
    output: str


def steps(page):
    """A page's commands, each with the host of its prompt."""
    found, heading = [], ""
    for part in _PARTS.finditer((GUIDE / f"{page}.md").read_text()):
        heading = part["heading"] or heading
        if part["kind"] == "console":
            _, *pieces = _PROMPT.split(part["block"])
            found += (Step(heading, *pieces[n : n + 3]) for n in range(0, len(pieces), 3))
    return found


def _lines(text):
    for line in text.splitlines():
        for pattern, stand_in in _CHANCE.items():
            line = re.sub(pattern, stand_in, line)
        if line.strip():
            yield line.strip()


def differences(shown, printed):
    """The lines that only one has. Rows are sorted by random ids, so order does not count.

    In what is shown, `...` stands for any lines, or at the end of a line for its rest.
    """
    shown, printed = list(_lines(shown)), list(_lines(printed))

    def same(ours, real):
        return ours == real or (ours.endswith(" ...") and real.startswith(ours.removesuffix("...")))

    missing = [f"- {ours}" for ours in shown if ours != "..." and not any(same(ours, r) for r in printed)]
    more = [f"+ {real}" for real in printed if not any(same(ours, real) for ours in shown)]
    return missing + (more if missing or "..." not in shown else [])
