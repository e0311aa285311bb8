"""FRR and BIRD on the lab's machines."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from lab.namespaces import FAVOURED, Machine
from lab.waiting import LabError, wait_for

Daemon = Literal["frr", "bird"]
DAEMONS: tuple[Daemon, ...] = ("frr", "bird")

SHIPPED = Path(__file__).resolve().parent.parent / "etc" / "bgp"

_FRR = Path("/usr/lib/frr")
# The daemons leave files there, named after their process ids.
_FRR_SCRATCH = "/var/tmp/frr"
# Only later versions have mgmtd.
_FRR_DAEMONS = ("mgmtd", "zebra", "bfdd", "bgpd")


def shipped_config(daemon: Daemon, values: Mapping[str, str | None]) -> str:
    """The file of etc/bgp, with a host's values for its examples. None leaves out the example's line."""
    text = (SHIPPED / f"{daemon}.conf").read_text()
    for example, value in values.items():
        if text.count(example) != 1:
            raise LabError(f"{SHIPPED}/{daemon}.conf must name {example} once")
        if value is None:
            text = re.sub(rf".*{re.escape(example)}.*\n", "", text)
        else:
            text = text.replace(example, value)
    return text


def start(machine: Machine, daemon: Daemon, config: str) -> None:
    """The daemons are favoured, or BFD would take a busy machine for a dead link."""
    path = machine.directory / "etc" / f"{machine.name}-{daemon}.conf"
    path.write_text(config)
    if daemon == "bird":
        machine.run("bird", "-p", "-c", path)
        machine.run("mkdir", "-p", "/run/bird")
        machine.service("bird").start([*FAVOURED, "bird", "-f", "-c", path])
        return
    machine.run("install", "-d", "-o", "frr", "-g", "frr", "/run/frr", "/var/lib/frr", _FRR_SCRATCH)
    machine.run("mount", "--bind", "/var/lib/frr", _FRR_SCRATCH)
    for name in _FRR_DAEMONS:
        if name != "mgmtd" or (_FRR / name).exists():
            _start_frr_daemon(machine, name)
    machine.run("vtysh", "--inputfile", path)


def _start_frr_daemon(machine: Machine, name: str) -> None:
    service, socket = machine.service(name), machine.path(f"/run/frr/{name}.vty")
    socket.unlink(missing_ok=True)
    # Debian's unit gives zebra this buffer for the kernel's events.
    buffer = ["--nl-bufsize", "90000000"] if name == "zebra" else []
    service.start([*FAVOURED, _FRR / name, "-P", "0", "-f", "/dev/null", "--log", "stdout", *buffer])
    wait_for(lambda: service.check() and socket.exists(), f"{service.name} to listen")


def stop(machine: Machine) -> None:
    for name in ("bird", *reversed(_FRR_DAEMONS)):
        machine.service(name).stop()


def show(machine: Machine, what: str) -> Any:
    """FRR's answer to `show WHAT json`."""
    return json.loads(machine.run("vtysh", "-c", f"show {what} json"))
