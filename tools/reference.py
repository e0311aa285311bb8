"""Writes the manual's pages of commands, options and metrics from the code: `python -m tools.reference`."""

import argparse
import contextlib
import random
import re
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from oslo_config import cfg

from l3agent import loading
from l3agent.admin import status
from l3agent.admin.metrics import Metrics
from l3agent.cli import main
from tests.unit.simulation.world import World

ROOT = Path(__file__).resolve().parents[1]
_MARK = "<!-- `python -m tools.reference` writes this page from the code. -->"
# The page explains these once.
_COMMON_FLAGS = ("--help", "--config-file", "--config-dir")
# They take the flags of oslo.config and oslo.log, which have manuals of their own.
_SERVICES = ("run", "keeper")


def _text(words: str) -> str:
    """Plain words as one line of Markdown, in which only backticks keep their meaning."""
    pieces = " ".join(words.split()).split("`")
    pieces[::2] = (re.sub(r"[<*|$]", r"\\\g<0>", piece) for piece in pieces[::2])
    return "`".join(pieces)


def _code(words: object) -> str:
    return "`{}`".format(str(words).replace("|", r"\|"))


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]]) if lines[1:] else ""


def _parser(*words: str) -> argparse.ArgumentParser:
    """The parser that would print this command's help."""
    caught = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with caught as print_help, contextlib.suppress(SystemExit):
        main.main([*words, "--help"])
    parser: argparse.ArgumentParser = print_help.call_args.args[0]
    return parser


def _argument(action: argparse.Action) -> str:
    value = str(action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper()))
    if not action.option_strings:
        return value
    flag = action.option_strings[-1]
    return flag if action.nargs == 0 else f"{flag} [{value}]" if action.nargs == "?" else f"{flag} {value}"


def _command(*words: str) -> Iterator[str]:
    yield f"{'#' * (len(words) + 1)} {' '.join(words)}"
    if words[0] in _SERVICES:
        yield f"{main.COMMANDS[words[0]].capitalize()}. It takes the stock agent's flags."
        return
    parser = _parser(*words)
    yield from map(_text, re.split(r"\n\n|\n(?=Exit status)", parser.description or ""))
    subcommands = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    if subcommands:
        for name in subcommands[0].choices:
            yield from _command(*words, name)
        return
    examples = (parser.epilog or "").removeprefix("example:").strip().splitlines()
    yield "\n".join(["```sh", *filter(None, [parser.usage]), *map(str.strip, examples), "```"])
    actions = [a for a in parser._actions if not set(a.option_strings) & set(_COMMON_FLAGS)]
    actions.sort(key=lambda action: (bool(action.option_strings), action.dest == "json"))
    yield _table(
        ("Argument", "Meaning"), ((_code(_argument(a)), _text((a.help or "") % vars(a))) for a in actions)
    )


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "A command that needs the agent's config [finds it](configuration.md#how-commands-find-the-config),\n"
        "or takes `--config-file` and `--config-dir`.\n"
        "[Results and JSON output](results.md) explains what the commands print."
    )
    yield _table(("Command", "Purpose"), ((f"[`{n}`](#{n})", _text(s)) for n, s in main.COMMANDS.items()))
    for name in main.COMMANDS:
        yield from _command(name)


def _option(opt: cfg.Opt) -> str:
    default = opt.default if opt.sample_default is None else opt.sample_default
    if isinstance(default, list):
        shown = ", ".join(map(_code, default))
    else:
        shown = (
            ""
            if default in (None, "")
            else _code(str(default).lower() if isinstance(default, bool) else default)
        )
    sentences = [opt.help]
    for choice, meaning in (getattr(opt.type, "choices", None) or {}).items():
        sentences.append(f"`{choice}`: {meaning}" if meaning else f"It can be `{choice}`.")
    if (most := getattr(opt.type, "max", None)) is not None:
        sentences.append(f"From {opt.type.min} to {most}.")
    meaning = _text(" ".join(sentences).replace("`. It can be", "` or"))
    return f"- **`{opt.name}`** ({f'default {shown}' if shown else 'unset by default'}). {meaning}"


def options() -> Iterator[str]:
    yield "# Options"
    yield (
        "Only the section `[l3agent]` is new. The stock agent ignores it, so both agents can share the\n"
        "files. The other options mean what they mean to the stock agent, with\n"
        "[a few exceptions](differences.md#options). Those of oslo.log and oslo.messaging apply too.\n"
        "[A sample file](../../etc/l3agent.conf.sample) has all that are listed here."
    )
    for group, opts in sorted(loading.list_opts(), key=lambda each: (each[0] != "l3agent", each[0])):
        yield f"## [{group}]"
        yield "\n".join(sorted(map(_option, opts)))
    yield "## Options that doctor warns of"
    idle = (each for kind in loading.settings_classes() for each in kind.without_effect.items())
    rows = ((_code(f"[{group}] {name}"), _text(why)) for (group, name), (_, why) in idle)
    yield _table(("Option", "It has no effect because"), rows)


def _families() -> Iterable[Any]:
    """The metrics of a simulated agent that has no router."""
    world = World(random.Random(0))
    world.start()
    world.loop.ask = lambda read: read()
    view = types.SimpleNamespace(settings=world.settings, loop=world.loop, agent=world.agent)
    now = status.Status(True, True, True, [], "", "", "", None, None, 0, 0, [])
    return Metrics(types.SimpleNamespace(view=view), lambda: now).registry.collect()


def metrics() -> Iterator[str]:
    yield "# Metrics and alerts"
    yield (
        "[Monitoring](monitoring.md) says how to turn these on. `/metrics` also has the usual `process_*`\n"
        "metrics. The agent samples conntrack and neighbours every 15 s, the tunnels every 30 s, and each\n"
        "router's counters and trouble every minute."
    )
    yield "## Metrics"
    rows = []
    for family in _families():
        if family.name.startswith("l3agent_"):
            labels = getattr(family, "_labelnames", None) or [n for s in family.samples[:1] for n in s.labels]
            name = family.name + "_total" * (family.type == "counter")
            shown = ", ".join(_code(label) for label in labels if label != "le")
            rows.append((_code(name), family.type, shown, _text(family.documentation)))
    yield _table(("Metric", "Type", "Labels", "Meaning"), sorted(rows))
    yield "## Alerts"
    (group,) = yaml.safe_load((ROOT / "etc/prometheus/alerts.yml").read_text())["groups"]
    yield _table(("Alert", "Severity", "Says"), map(_alert, group["rules"]))


def _alert(rule: Any) -> Sequence[str]:
    summary = (
        rule["annotations"]["summary"].replace("$labels.instance", "$labels.host").replace("$value", "$n")
    )
    summary = re.sub(r"\{\{ \$(?:labels\.)?(\w+) \}\}", lambda name: name[1].upper(), summary)
    return _code(rule["alert"]), rule["labels"]["severity"], _text(summary)


def pages() -> dict[Path, str]:
    return {
        ROOT / f"docs/reference/{page.__name__}.md": "\n\n".join(filter(None, [_MARK, *page()])) + "\n"
        for page in (commands, options, metrics)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
