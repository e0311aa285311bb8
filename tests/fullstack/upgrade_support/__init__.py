"""An earlier release, which tools/install-released installs, and ways to compare it with the checkout."""

import json
import os
import sys
from pathlib import Path

from oslo_config import cfg

from l3agent import loading
from l3agent.rpc.client import RpcClient
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Method
from lab.namespaces import run

TODAY = Path(sys.prefix)
# tools/parts.sh names the commit.
RELEASED = Path(__file__).resolve().parents[3] / f".tox/released-{os.environ.get('L3AGENT_RELEASE')}"


def inspect(venv, *arguments):
    """What surface.py finds when it is run by this environment's Python."""
    script = Path(__file__).with_name("surface.py")
    return json.loads(run(venv / "bin/python", "-P", "-W", "ignore", script, *arguments))


def shape(value, path=""):
    """The path of each key in a JSON value, and the type of each value that is not null."""
    found = {path} if value is None else {path, f"{path}: {type(value).__name__}"}
    if isinstance(value, dict):
        return found.union(*(shape(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(shape(item, f"{path}[]") for item in value))
    return found


# The RPC methods of the release, with whether each argument is required.
RELEASED_RPC = json.loads(Path(__file__).with_name("released_rpc.json").read_text())


def plugin_replies(config_file):
    """Call each of the plugin's released methods as the host of this config file, about all its routers."""
    plugin = RELEASED_RPC["plugin"]
    conf = loading.load(["--config-file", str(config_file)], cfg.ConfigOpts())
    client = RpcClient(conf)
    ids = PluginApi(client, conf.host).component_ids(schedule=False)
    known = {"host": conf.host, "router_ids": sorted(set().union(*ids.values())), "auto_schedule": False}
    return {
        name: client.call(
            Method(name, plugin["version"], namespace=plugin["namespace"]),
            {argument: known[argument] for argument in arguments},
        )
        for name, arguments in plugin["methods"].items()
    }
