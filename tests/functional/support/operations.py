"""The operators' side of an agent that runs on threads."""

import contextlib
import importlib
import io
import json

from l3agent.cli import rebalance, snapshot
from l3agent.cli.doctor import checks
from l3agent.errors import ServerUnreachable
from l3agent.rpc import client


def operate(test, host, **keywords):
    """Start the host's agent with its control socket."""
    host.restart()
    host.start_agent(sockets=True, **keywords)
    return host.operations


def run(host, name, *arguments):
    """A command in this process, which is quicker than a new one. Returns its status and output."""
    words = ["--config-file", str(host.config_file), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        status = importlib.import_module(f"l3agent.cli.{name}").main(words)
    return status, out.getvalue()


def ask(host, name, *arguments):
    return json.loads(run(host, name, "--json", *arguments)[1])


def ha_state(host):
    return next((row["ha_state"] for row in ask(host, "status")["components"] if row["ha_state"]), None)


def server_down(name, arguments):
    """For `Neutron.before_call`."""
    raise ServerUnreachable(f"{name}: no server listens")


class Broker:
    """Stands in for a command's RPC client. It reaches the scripted server, and the agents' endpoints."""

    max_timeout = 600

    def __init__(self, cloud):
        self._cloud = cloud

    def reach_broker(self):
        return "the test"

    def call(self, method, arguments, timeout=None):
        if method.server is None:
            return self._cloud.neutron.call(method, arguments)
        host = self._cloud.hosts[method.server]
        if not host.agent:
            raise ServerUnreachable(f"{method.name}: no server listens on {method.topic}")
        (endpoint,) = host.operations.endpoints[method.topic]
        reply = host.call(getattr(endpoint, method.name), {}, **json.loads(json.dumps(arguments)))
        return json.loads(json.dumps(reply))


def use_broker(test):
    for command in (checks, client, rebalance, snapshot):
        test.patch(command, "CommandRpcClient", lambda conf: Broker(test.cloud))
