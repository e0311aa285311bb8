"""The operators' side of an agent that runs on threads."""

import contextlib
import importlib
import io
import json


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
