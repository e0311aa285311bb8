"""Usage: surface.py TOPIC [ARGUMENT]. Prints, as JSON, what the l3agent of this Python offers."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys

from oslo_config import cfg

import l3agent


def source():
    return l3agent.__file__


def names():
    points = importlib.metadata.distribution("l3agent").entry_points
    return [f"{point.group} {point.name}" for point in points]


def _arguments(command, parser):
    found = {command: {}}
    positions = (f"argument {number}" for number in range(1, 10))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= _arguments(f"{command} {name}", inner)
            continue
        for name in action.option_strings or [next(positions)]:
            found[command][name] = {"takes_value": action.nargs != 0, "required": action.required}
    return found


def flags_of(command):
    """From the parser that answers its --help. A command may end the process, so this prints by itself."""
    from l3agent.cli import main

    def describe(parser, file=None):
        print(json.dumps(_arguments(command, parser)), flush=True)
        os._exit(0)

    argparse.ArgumentParser.print_help = describe
    main.main([command, "--help"])


def flags():
    from l3agent.cli import main

    found = {}
    for command in main.COMMANDS:
        found |= json.loads(subprocess.check_output([sys.executable, "-P", __file__, "flags_of", command]))
    return found


def _options():
    (point,) = importlib.metadata.entry_points(group="oslo.config.opts", name="l3agent")
    return [(group, option) for group, options in point.load()() for option in options]


def _other_value(option):
    """A value that the option accepts, other than its default."""
    kind = option.type
    texts = [*(getattr(kind, "choices", None) or ()), "true", "false", "0.5", "7", "8"]
    for text in (*texts, "192.0.2.7", "2001:db8::7"):
        with contextlib.suppress(ValueError):
            if kind(text) != option.default:
                return text
    raise LookupError(option.name)


def config():
    """The text of a config file that changes every option."""
    return "".join(f"[{group}]\n{option.name} = {_other_value(option)}\n" for group, option in _options())


def values(path):
    conf = cfg.ConfigOpts()
    for group, option in _options():
        conf.register_opt(option, None if group == "DEFAULT" else group)
    conf(["--config-file", path])
    return {
        f"[{group}] {option.name}": (conf if group == "DEFAULT" else conf[group])[option.dest]
        for group, option in _options()
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
