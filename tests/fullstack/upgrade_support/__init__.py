"""An earlier release, which tools/install-released installs, and ways to compare it with the checkout."""

import json
import os
import sys
from pathlib import Path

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
