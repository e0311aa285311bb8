"""`drain`, `rebalance` and `bindings` on the controller, and the faults that they must cope with."""

import contextlib
import json
import sys
import time

from lab import fabric
from lab.release import L3AGENT_VENV
from tests.fullstack.base import shared_lab


def command(name, *words):
    """For the controller, where no agent runs. It has the server's config and the administrator's cloud."""
    lab = shared_lab()
    flags = [] if name == "bindings" else ["--config-file", lab.server.config_file]
    environment = ["env", f"OS_CLIENT_CONFIG_FILE={lab.clouds_yaml}", "OS_CLOUD=lab", "no_proxy=*"]
    return [*environment, L3AGENT_VENV / "bin/l3agent", name, *flags, "--json", *words]


def on_controller(name, *words):
    began = time.monotonic()
    answer = json.loads(
        shared_lab().control.run("sh", "-c", '"$@"; [ $? -lt 2 ]', "sh", *command(name, *words))
    )
    print(f"{name} {' '.join(words)}: {time.monotonic() - began:.1f} s: {answer}", file=sys.stderr)
    return answer


def drain(host, *words):
    """By router name: the result, and its reason or else the new host."""
    rows = on_controller("drain", "--host", host, *words)["routers"]
    return {row["name"]: (row["result"], row["reason"] or row["to"]) for row in rows}


def faults(*words):
    return {
        each["name"]: (each["kind"], each["problem"]) for each in on_controller("bindings", "--audit", *words)
    }


@contextlib.contextmanager
def dead_uplink(host):
    """The host keeps its carrier, and its frames reach nobody."""
    fabric.SWITCHES.ip(f"link set {host}-ext nomaster")
    try:
        yield
    finally:
        fabric.SWITCHES.ip(f"link set {host}-ext master br-ext")


@contextlib.contextmanager
def cut_between(*hosts):
    """No tenant network works among these hosts. Each still reaches all the rest."""
    ports = [f"{name}-und" for name in hosts]
    fabric.SWITCHES.ip(*(f"link set {port} type bridge_slave isolated on" for port in ports))
    try:
        yield
    finally:
        fabric.SWITCHES.ip(*(f"link set {port} type bridge_slave isolated off" for port in ports))
