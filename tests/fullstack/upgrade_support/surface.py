"""Usage: surface.py TOPIC [ARGUMENT]. Prints, as JSON, what the l3agent of this Python offers."""

import argparse
import contextlib
import importlib
import importlib.metadata
import inspect
import json
import os
import pkgutil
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
    from l3agent import loading

    conf = loading.load(["--config-file", path], cfg.ConfigOpts())
    return {
        f"[{group}] {option.name}": (conf if group == "DEFAULT" else conf[group])[option.dest]
        for group, option in _options()
    }


def _signature(method):
    # oslo.messaging's wrapper for expected exceptions hides it.
    return inspect.signature(inspect.getclosurevars(method).nonlocals.get("func", method))


def _methods(endpoint):
    """By name, with whether each argument is required. The first two are self and the context."""
    return {
        name: {
            each.name: each.default is each.empty and each.kind is not each.VAR_KEYWORD
            for each in list(_signature(method).parameters.values())[2:]
        }
        for name, method in inspect.getmembers(endpoint, inspect.isfunction)
        if not name.startswith("_")
    }


def _class(*places):
    """The first that exists. No module is an interface, so releases differ in where they have it."""
    for place in places:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(f"l3agent.{place}")
    raise LookupError(places)


def rpc():
    """The version and the methods of each endpoint. Pushes are Neutron's, and the lab's server sends them."""

    plugin = _class("server.endpoint:ComponentRpcCallback", "server.endpoint:ComponentEndpoint")
    targets = {
        "agent": (ClassicEndpoint, ClassicEndpoint),
        "agent, by component": (ComponentEndpoint, ComponentEndpoint),
        "plugin": (plugin, plugin.target),
    }
    return {
        name: {"namespace": target.namespace, "version": target.version, "methods": _methods(endpoint)}
        for name, (endpoint, target) in targets.items()
    }


def replies(path):
    """Call each of the plugin's methods as the host of this config file, about all its routers."""
    from l3agent import loading
    from l3agent.rpc.transport import Method

    plugin = rpc()["plugin"]
    conf = loading.load(["--config-file", path], cfg.ConfigOpts())
    broker = _class("rpc.client:RpcClient", "rpc.broker:Broker")(conf)
    ids = _class("rpc.plugin_api:PluginApi", "rpc.server:Server")(broker, conf.host).component_ids(
        schedule=False
    )
    known = {"host": conf.host, "router_ids": sorted(set().union(*ids.values())), "auto_schedule": False}
    return {
        name: broker.call(
            Method(name, plugin["version"], namespace=plugin["namespace"]),
            {argument: known[argument] for argument in arguments},
        )
        for name, arguments in plugin["methods"].items()
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
