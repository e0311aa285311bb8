"""The operators' side of an agent that runs on threads."""

import contextlib
import importlib
import io
import json

import fixtures

from l3agent.agent.core.host_events import HostEvents


def operate(test, host, **keywords):
    """Start the host's agent with its control socket."""
    host.restart()
    host.start_agent(sockets=True, **keywords)
    return host.operations


def hold_repairs(test):
    """So that damage stays for a command to show."""
    return test.useFixture(
        fixtures.MonkeyPatch(f"{HostEvents.__module__}.HostEvents._disturbed", lambda *_: None)
    )


def run(host, name, *arguments):
    """A command in this process, which is quicker than a new one. Returns its status and output."""
    words = ["--config-file", str(host.config_file), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        status = importlib.import_module(f"l3agent.cli.{name}").main(words)
    return status, out.getvalue()


def ask(host, name, *arguments):
    return json.loads(run(host, name, "--json", *arguments)[1])
