"""Whether this host and its config can run the agent. No check changes the host or the server.

Whatever can stop `run` as it starts must be an error here.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from oslo_config import cfg
from oslo_config.cfg import ConfigOpts

from l3agent import loading
from l3agent.admin import SOCKET
from l3agent.admin.metrics import WebServer
from l3agent.agent import extensions
from l3agent.cli.doctor import rehearsal
from l3agent.config import ini, journal
from l3agent.config.settings import AgentSettings, host_settings
from l3agent.dataplane.linux import neighbours
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.features import registry
from l3agent.features.feature import Feature
from l3agent.host import compatibility, exclusion, running
from l3agent.host.screen import refuse_linux_bridge
from l3agent.model.host import HostSettings
from l3agent.privsep import client
from l3agent.rpc.client import CommandRpcClient
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Method
from l3agent.state.diagnostics import HOST_NEIGHBOUR_LIMIT, ConntrackUse, Finding

_ADVISED_CONNTRACK = 65536
_CALL_SECONDS = 15
_FULL = 0.8


def _written(files: list[str]) -> dict[tuple[str, str], str]:
    settings: dict[tuple[str, str], str] = {}
    for path in files:
        for section, values in ini.read(path).items():
            group = section if section == "DEFAULT" else section.lower()
            settings |= {(group, name): texts[-1] for name, texts in values.items()}
    return settings


def _features(conf: ConfigOpts) -> list[Feature[Any]]:
    """All of them. They need only this much of a host whose other options may be wrong."""
    return registry.features(HostSettings(conf.host, conf.agent_mode, tuple(conf.agent.extensions)), conf)


def _options(conf: ConfigOpts, flags: Sequence[str]) -> Iterator[Finding]:
    files = loading.config_files(conf, flags)
    if files:
        yield Finding("config", "ok", ", ".join(files))
    else:
        yield Finding("config", "warning", "no config file was read", "give the agent's --config-file flags")
    yield from (Finding("config", "warning", doubt) for doubt in loading.doubts(conf, flags))
    ours = {opt.dest for opt in dict(loading.list_opts())["l3agent"]}
    idle = {key: value for kind in loading.settings_classes() for key, value in kind.without_effect.items()}
    for (group, name), value in _written(files).items():
        harmless, why = idle.get((group, name), (value.lower(), ""))
        if value.lower() != harmless:
            yield Finding("option", "warning", f"[{group}] {name} has no effect: {why}", "do without it")
        elif group == "l3agent" and name not in ours:
            yield Finding(
                "option", "warning", f"[l3agent] {name} is unknown", "correct its name, or remove it"
            )
    try:
        host_settings(conf)
        for kind in loading.settings_classes():
            kind(conf).validate()
        rehearsal.apart(rehearsal.libraries, conf)
    except ConfigError as error:
        yield Finding("config", "error", one_line(error), "correct the option")
    try:
        for feature in _features(conf):
            feature.validate()
        compatibility.check(conf)
    except ConfigError as error:
        yield Finding.of_error("compatibility", error, "keep the stock agent on this host")


def _extensions(conf: ConfigOpts) -> Iterator[Finding]:
    for name in filter(None, dict.fromkeys(conf.agent.extensions)):
        try:
            if any(name in feature.extensions for feature in registry.feature_types()):
                yield Finding("extension", "ok", name)
            else:
                entry = extensions.find(name)
                rehearsal.apart(rehearsal.extension, conf, name)
                yield Finding("extension", "ok", f"{name} ({entry.value})")
        except ConfigError as error:
            yield Finding.of_error("extension", error, f"mend {name}, or remove it")


def _log(conf: ConfigOpts) -> Iterator[Finding]:
    try:
        rehearsal.apart(rehearsal.log, conf)
    except ConfigError as error:
        yield Finding("log", "error", one_line(error), "correct the log's options, or its file's owner")
        return
    if conf.use_journal and not conf.log_config_append and not os.access(journal.SOCKET, os.W_OK):
        text = f"use_journal is on, but there is no journal at {journal.SOCKET}"
        yield Finding("log", "warning", text, "turn it off, or give the agent that socket")
    else:
        yield Finding("log", "ok", "it can be written")


def _conntrack(use: ConntrackUse) -> Finding:
    text = f"the fullest namespace has {use.fullest} of {use.limit} connections"
    if use.limit and (use.limit < _ADVISED_CONNTRACK or use.fullest > _FULL * use.limit):
        advised = max(_ADVISED_CONNTRACK, 2 * use.limit)
        return Finding("conntrack", "warning", text, f"set net.netfilter.nf_conntrack_max to {advised}")
    return Finding("conntrack", "ok", text)


def _changeable(conf: ConfigOpts, flags: Sequence[str]) -> Iterator[Finding]:
    """The root helper's line pins the config's paths, which is worth little if this user can change them."""
    for path in map(Path, (*loading.config_places(conf, flags), *loading.config_files(conf, flags))):
        for place in (*reversed(path.parents), path):
            status = place.stat()
            # In a sticky directory, such as /tmp, one cannot replace another's entry.
            guarded = status.st_mode & 0o1000 and place != path
            if status.st_uid == os.geteuid() or (os.access(place, os.W_OK) and not guarded):
                text = f"the agent's user can change {place}, and so what the dataplane does as root"
                yield Finding("privileges", "warning", text, "accept that, or give the config to root")
                return


def _host(conf: ConfigOpts, flags: Sequence[str]) -> Iterator[Finding]:
    """Also root goes through the privileged process, which has fewer capabilities than this one."""
    try:
        for kind in loading.settings_classes():
            kind(conf).validate()
    except ConfigError:
        # That has been reported.
        return
    try:
        with contextlib.closing(client.PrivilegedDataplane(conf, flags)) as dataplane:
            needs = [
                need for feature in _features(conf) if feature.is_on() for need in feature.kernel_needs()
            ]
            findings, use = dataplane.examine(needs), dataplane.conntrack_use()
            if all(finding.level != "error" for finding in findings):
                try:
                    dataplane.check()
                except L3AgentError as error:
                    findings.append(Finding.of_error("dataplane", error, "correct that"))
    except L3AgentError as error:
        yield Finding.of_error("privileges", error, "run it with all capabilities")
        return
    if os.geteuid() == 0:
        yield Finding("privileges", "ok", "root; run this as the agent's user to check its root_helper")
    else:
        yield Finding("privileges", "ok", shlex.join(client.command_for(conf, flags)))
        yield from _changeable(conf, flags)
    yield from findings
    yield _conntrack(use)


def _listens(agent: running.RunningAgent, port: int) -> bool:
    with contextlib.suppress(psutil.Error):
        sockets = psutil.Process(agent.pid).net_connections("tcp")
        return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets)
    return False


def _metrics(conf: ConfigOpts) -> Iterator[Finding]:
    address, port = AgentSettings(conf).metrics_address, AgentSettings(conf).metrics_port
    if not port:
        return
    # The running agent gives its port up when it is restarted, so only the address is tried then.
    ours = any(agent.ours and _listens(agent, port) for agent in running.agents(conf.state_path))
    try:
        WebServer(address, 0 if ours else port, {}).close()
    except ConfigError as error:
        yield Finding("metrics", "error", one_line(error), "choose another port or address")
    else:
        yield Finding("metrics", "ok", f"{address} port {port}")


def _state(conf: ConfigOpts) -> Iterator[Finding]:
    path = Path(conf.state_path).absolute()
    try:
        exclusion.check(conf.state_path)
        if os.path.isdir(path / SOCKET):
            raise ConfigError(f"{path / SOCKET} is a directory, where the agent's socket must go")
    except ConfigError as error:
        yield Finding(
            "state", "error", one_line(error), "make it a directory that the agent's user can write"
        )
    else:
        yield Finding("state", "ok", str(path))
    if stock := exclusion.stock_agent(conf.state_path):
        text = f"{running.STOCK_NAME} is running (process {stock.pid})"
        yield Finding("other agent", "warning", text, "stop it just before you start l3agent")
    for table in neighbours.read_tables():
        text = f"IPv{table.version}: room for {table.limit}, {table.overflows} overflows since boot"
        # Only the machine's first network namespace has the sysctl.
        if table.is_small and Path("/proc/sys", *table.sysctl.split(".")).exists():
            yield Finding("neighbours", "ok", f"{text}; the agent raises that to {HOST_NEIGHBOUR_LIMIT}")
        elif table.is_small:
            remedy = f"set {table.sysctl} to {HOST_NEIGHBOUR_LIMIT}, as the agent cannot here"
            yield Finding("neighbours", "warning", text, remedy)
        else:
            yield Finding("neighbours", "ok", text)


class _Brief:
    def __init__(self, rpc: CommandRpcClient) -> None:
        self._rpc = rpc

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        return self._rpc.call(method, arguments, min(self._rpc.timeout, _CALL_SECONDS))


def _queue_manager(conf: ConfigOpts) -> Iterator[Finding]:
    """The agent locks a file to name its queues. A command does without."""
    try:
        if not conf["oslo_concurrency"].lock_path:
            raise FileNotFoundError(0, "it is not set")
        exclusion.try_writing(Path(conf["oslo_concurrency"].lock_path))
    except OSError as error:
        text = f"use_queue_manager cannot use [oslo_concurrency] lock_path ({error.strerror})"
        yield Finding("config", "error", text, "set it to a directory that the agent's user can write")


def _control_plane(conf: ConfigOpts) -> Iterator[Finding]:
    try:
        rpc = CommandRpcClient(conf)
        if rpc.agent_uses_queue_manager:
            yield from _queue_manager(conf)
        yield Finding("broker", "ok", rpc.reach_broker())
    except (L3AgentError, cfg.Error) as error:
        yield Finding("broker", "error", one_line(error), "start it, or correct [DEFAULT] transport_url")
        return
    server = PluginApi(_Brief(rpc), conf.host)
    try:
        protocol = "per-component" if server.has_plugin() else "classic"
        # A host of that L2 agent has this driver. No other host is worth the costly call.
        routers = server.sync_classic(None).routers if "bridge" in conf.interface_driver.lower() else []
    except L3AgentError as error:
        remedy = "start Neutron's RPC workers with a router plugin, and check transport_url"
        yield Finding("server", "error", one_line(error), remedy)
    else:
        yield Finding("server", "ok", f"it speaks the {protocol} protocol")
        yield from (finding for feature in _features(conf) for finding in feature.doctor(server))
        try:
            refuse_linux_bridge(routers, conf.host)
        except ConfigError as error:
            yield Finding.of_error("compatibility", error)


def examine(conf: ConfigOpts, flags: Sequence[str]) -> Iterator[Finding]:
    yield from _options(conf, flags)
    yield from _extensions(conf)
    yield from dict.fromkeys(finding for feature in _features(conf) for finding in feature.doctor(None))
    yield from _log(conf)
    yield from _state(conf)
    yield from _metrics(conf)
    yield from _host(conf, flags)
    yield from _control_plane(conf)
