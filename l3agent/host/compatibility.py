"""Refuses libraries that are too old, and hosts that rely on what only an older stock agent has."""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.version import Version

from l3agent.errors import ConfigError, failure_means_no
from l3agent.host import running

# The oslo.service that Neutron 27 asks for, the first Neutron on that backend.
_THREADING_SINCE = Version("4.2.1")
if TYPE_CHECKING:
    from oslo_config.cfg import ConfigOpts


def check(conf: "ConfigOpts") -> None:
    """Raise if this host cannot run the agent. It changes nothing, and needs no privilege."""
    check_libraries()
    backend(conf)
    _check_prefix_delegation(conf)
    _check_linux_bridge_agent(conf)


def check_libraries() -> None:
    """Refuse libraries that are too old. pip does not with `--no-deps`, or if Neutron comes later."""
    for needed in map(Requirement, importlib.metadata.requires("l3agent") or ()):
        # An extra's.
        if needed.marker:
            continue
        try:
            found = importlib.metadata.version(needed.name)
        except importlib.metadata.PackageNotFoundError:
            # `backend` looks for eventlet if it is used. Some distributions ship modules without metadata.
            if needed.name == "eventlet" or importlib.util.find_spec(re.sub(r"\W", "_", needed.name)):
                continue
            raise ConfigError(f"{needed.name} is not installed in {sys.prefix}", "install it") from None
        if not needed.specifier.contains(found, prereleases=True):
            raise ConfigError(
                f"{needed.name} {found} in {sys.prefix} is too old, as l3agent needs {needed.specifier}",
                "beside a Neutron older than 26, install l3agent in a virtual environment of its own",
            )


def _obstacle(name: str) -> str | None:
    """Why that backend cannot work here."""
    if (
        name == "threading"
        and (found := Version(importlib.metadata.version("oslo.service"))) < _THREADING_SINCE
    ):
        return f"oslo.service {_THREADING_SINCE}, and {found} is installed"
    modules = ("cotyledon", "futurist") if name == "threading" else ("eventlet",)
    return next((f"{m}, which is not installed" for m in modules if not importlib.util.find_spec(m)), None)


def backend(conf: "ConfigOpts") -> str:
    """The backend of oslo.service that `run` uses."""
    chosen: str | None = conf.l3agent.backend
    for name in [chosen] if chosen else ["threading", "eventlet"]:
        if not (obstacle := _obstacle(name)):
            return name
    remedy = "remove the option" if chosen else "install it"
    raise ConfigError(f"[l3agent] backend: {name} needs {obstacle}", remedy)


def _running(conf: "ConfigOpts", program: str) -> Iterator[Path]:
    """A program's directories in /proc, also if it is a script, or rewrites its command line."""
    command = re.compile(rf"([^\0]*python[\d.]*\0(-\w+\0)*)?([^\0 ]*/)?{program}[\0 ]".encode())
    for process in running.processes(conf.state_path):
        with failure_means_no():
            if command.match((process / "cmdline").read_bytes()):
                yield process


def _check_prefix_delegation(conf: "ConfigOpts") -> None:
    """Refuse a host that delegates prefixes, as stock does up to Neutron 25."""
    from oslo_config import cfg

    refusal = "IPv6 prefix delegation is not supported"
    conf.register_opt(cfg.StrOpt("pd_confs", default="$state_path/pd"))
    with contextlib.suppress(OSError):
        for entry in sorted(os.listdir(conf["pd_confs"])):
            if match := re.fullmatch(r"([0-9a-f-]{36}):([0-9a-f-]{36}):[\w-]+", entry):
                raise ConfigError(
                    f"{refusal}, and router {match[1]} uses it for subnet {match[2]}",
                    f"move the router to "
                    f"a stock agent, or if it has left, remove {Path(conf['pd_confs'], entry)}",
                )
    # The directories may have gone with the stock agent's container.
    for process in _running(conf, "dibbler-client"):
        with contextlib.suppress(OSError):
            if found := re.search(rb"\0-w\0.*/([0-9a-f-]{36}):", (process / "cmdline").read_bytes()):
                raise ConfigError(
                    f"{refusal}, and router {found[1].decode()} uses it (dibbler-client, process "
                    f"{process.name})",
                    "move the router to a stock agent, or if it has left, end the process",
                )


def _check_linux_bridge_agent(conf: "ConfigOpts") -> None:
    """Refuse a host with the Linux bridge L2 agent, whose driver has the name of ours."""
    if "bridge" not in conf.interface_driver.lower():
        return
    for process in _running(conf, "neutron-linuxbridge-agent"):
        with failure_means_no():
            if running.is_in_this_namespace(process):
                raise linux_bridge_refusal(f"it runs on this host as process {process.name}")


def linux_bridge_refusal(evidence: str) -> ConfigError:
    return ConfigError(
        f"the Linux bridge L2 agent is not supported, and {evidence}",
        "keep the stock L3 agent here, or move the host to Open vSwitch",
    )
