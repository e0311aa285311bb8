"""The operators' side of an agent that runs on threads."""

import contextlib
import importlib
import io
import json

from l3agent.admin.operations import Operations
from l3agent.admin.systemd import SystemdNotifier


def operate(test, host, **keywords):
    """Start the host's agent with its control socket."""
    # A dataplane that already watches HA routers would tell of them before the agent knows them.
    host.restart()
    agent = host.start_agent(**keywords)
    operations = host.call(Operations, agent, SystemdNotifier())
    host.call(operations.start)
    test.addCleanup(operations.close)
    return operations


def run(host, name, *arguments):
    """A command in this process, which is quicker than a new one. Returns its status and output."""
    words = ["--config-file", str(host.config_file), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        status = importlib.import_module(f"l3agent.cli.{name}").main(words)
    return status, out.getvalue()


def ask(host, name, *arguments):
    return json.loads(run(host, name, "--json", *arguments)[1])
