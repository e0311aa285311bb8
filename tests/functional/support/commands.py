"""The `l3agent` command, run on a host as an operator would."""

import subprocess
import sys


def command(host, name, *arguments):
    return [sys.executable, "-m", "l3agent", name, "--config-file", *map(str, (host.config_file, *arguments))]


def l3agent(host, name, *arguments):
    """Returns the finished process."""
    words = command(host, name, *arguments)
    return host.call(subprocess.run, words, capture_output=True, text=True, timeout=120)
