"""Trying each daemon for `doctor`: started as for a router, in a throwaway namespace, until it serves."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from l3agent.dataplane.daemons import trial
from l3agent.dataplane.daemons.keeper_protocol import KeeperClient
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.driver import DaemonTrial, Host
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.diagnostics import Finding
from l3agent.state.names import TRIAL_NAMESPACE


def _finding(host: Host, daemon: DaemonTrial) -> Finding:
    name = daemon.program.name
    try:
        installed = host.runtime.launcher.find(daemon.program)
        if installed.path is None:
            return Finding(
                name,
                "error" if daemon.is_needed else "warning",
                f"{name} is not installed",
                f"install {name}",
            )
        installed.require(daemon.program)
        return Finding(name, "ok", f"{installed}: {daemon.run()}")
    except (DataplaneError, OSError) as error:
        return Finding(name, "error", one_line(error), f"routers that need {name} fail until it works")


def _clear(host: Host, name: NamespaceId) -> None:
    try:
        for driver in host.drivers:
            driver.clear_trial(name)
    finally:
        netns.remove(name)


@contextlib.contextmanager
def _leaving_no_directory(used: Iterable[str]) -> Iterator[None]:
    """Remove the directories that a trial has made. One of root's would be in the way of the agent's user."""
    missing = {place for path in map(Path, used) for place in (path, *path.parents) if not place.exists()}
    try:
        yield
    finally:
        for place in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                place.rmdir()


def _keeper(keeper: KeeperClient, runtime: Runtime) -> Finding:
    try:
        runtime.refuse_second_daemons()
        greeting = keeper.greet()
    except DataplaneError as error:
        return Finding.of_error("keeper", error)
    if not greeting.sees_metadata_socket:
        socket_path = runtime.settings.conf["metadata_proxy_socket"]
        text = f"it does not see the metadata agent's socket {socket_path}"
        return Finding("keeper", "warning", text, "start that agent, and share its directory with the keeper")
    return Finding("keeper", "ok", f"version {greeting.release}, in {runtime.settings.keeper_path}")


def try_daemons(host: Host) -> list[Finding]:
    runtime = host.runtime
    findings = [_keeper(runtime.keeper, runtime)] if runtime.keeper else []
    if findings and findings[0].level == "error":
        return findings
    # Each trial is named after its thread, so those that were cut short can be told.
    for name in filter(TRIAL_NAMESPACE.fullmatch, netns.names()):
        if not os.path.exists(f"/proc/{(number := int(name.rpartition('-')[2]))}"):
            _clear(host, trial.name_of(number))
    name = trial.name_of(threading.get_native_id())
    with _leaving_no_directory(runtime.directories.values()):
        try:
            trial.build(name)
            return findings + [
                _finding(host, each) for driver in host.drivers for each in driver.trials(name)
            ]
        finally:
            _clear(host, name)
