"""Run `l3agent segments` against the test stack."""

import contextlib
import io
import json
import warnings

import fixtures

from l3agent.cli.main import main


def run(clouds_yaml, *arguments):
    """The exit status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with (
        fixtures.EnvironmentVariable("OS_CLIENT_CONFIG_FILE", str(clouds_yaml)),
        fixtures.EnvironmentVariable("no_proxy", "*"),
        # The command shows none, but a test runner turns them on.
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = main(["segments", *arguments, "--os-cloud", "lab"])
    return status, out.getvalue(), err.getvalue()


def run_json(clouds_yaml, *arguments):
    status, out, err = run(clouds_yaml, *arguments, "--json")
    assert out, err
    return status, json.loads(out)


def reasons(explanation):
    """Why not, by host. Empty for a host that will do."""
    return {each["host"]: "; ".join(each["reasons"]) for each in explanation["hosts"]}


def eligible(explanation):
    return [each["host"] for each in explanation["hosts"] if each["eligible"]]
