"""Whether this host and its config can run the agent. No check changes the host or the server.

Whatever can stop `run` as it starts must be an error here.
"""

import contextlib
import json
import logging
import os
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import psutil
from oslo_config import cfg
from oslo_config.cfg import ConfigOpts

from l3agent import loading
from l3agent.admin import SOCKET, operations
from l3agent.admin.metrics import WebServer
from l3agent.agent import extensions
from l3agent.config import ini, journal, logs
from l3agent.config.settings import AgentSettings, host_settings
from l3agent.dataplane.linux import neighbours
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.features import registry
from l3agent.features.feature import Feature
from l3agent.host import compatibility, running
from l3agent.host.screen import refuse_linux_bridge
from l3agent.model.host import HostSettings
from l3agent.privsep import client
from l3agent.rpc.client import CommandRpcClient, RpcClient
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Method
from l3agent.state.diagnostics import HOST_NEIGHBOUR_LIMIT, ConntrackUse, Finding

_SECONDS = 60
_ADVISED_CONNTRACK = 65536
_CALL_SECONDS = 15
_FULL = 0.8


def apart(step: Callable[..., object], *arguments: object) -> None:
    """Try a step of `run`'s start in a child, before there are threads. Raises ConfigError if it fails."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        status = 1
        try:
            signal.alarm(_SECONDS)
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            step(*arguments)
            status = 0
        except BaseException as error:
            told = (error.cause, error.remedy) if isinstance(error, L3AgentError) else (one_line(error), None)
            os.write(writer, json.dumps([told[0][:1000], told[1]]).encode())
        finally:
            os._exit(status)
    os.close(writer)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    # A process that the step started may still hold the pipe.
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as pipe:
        told = json.loads(pipe.read(65536) or "[]")
    if status == -signal.SIGALRM:
        raise ConfigError(f"it did not start within {_SECONDS} s")
    if status:
        raise ConfigError(*told or [f"it ended the process, with status {status}"])


def _try_appending(path: Path) -> None:
    try:
        if path.exists():
            os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK))
        else:
            path.parent.stat()
            running.try_writing(path.parent)
    except OSError as error:
        raise ConfigError(f"cannot write to {path} ({error.strerror})") from None


def try_log(conf: ConfigOpts) -> None:
    """Set up the log without making a file, which the agent's user could then not open."""

    def look_only(handler: logging.FileHandler) -> IO[str]:
        _try_appending(Path(handler.baseFilename))
        return open(os.devnull, "w")

    logging.FileHandler._open = look_only  # type: ignore[method-assign, assignment]
    logs.set_up(conf)
    if conf.log_dir and not conf.log_file and not conf.log_config_append:
        # The file is named after the program, and we may be started under either name.
        _try_appending(Path(conf.log_dir, f"{running.STOCK_NAME}.log"))


def try_libraries(conf: ConfigOpts) -> None:
    """Have the libraries read their options, which they otherwise do only when they need them."""
    from oslo_service import service

    for group, opts in service.list_opts():
        conf.register_opts(opts, group)
    operations.set_up_guru_meditation(conf)
    RpcClient(conf)
    for name in set(conf) - {"config_file", "config_dir"}:
        loading.check_values(conf, "DEFAULT", [name])
        if isinstance(conf[name], ConfigOpts.GroupAttr):
            loading.check_values(conf, name, conf[name])


def try_extension(conf: ConfigOpts, name: str) -> None:
    extensions.load(name, conf.agent_mode, PluginApi(RpcClient(conf), conf.host), {})


def _written(files: list[str]) -> dict[tuple[str, str], str]:
    settings: dict[tuple[str, str], str] = {}
    for path in files:
        for section, values in ini.read(path).items():
            group = section if section == "DEFAULT" else section.lower()
            settings |= {(group, name): texts[-1] for name, texts in values.items()}
    return settings


def _features(conf: ConfigOpts) -> list[Feature[Any]]:
    """All features, made from the few options that they need: the others may be wrong."""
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
        apart(try_libraries, conf)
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
                apart(try_extension, conf, name)
                yield Finding("extension", "ok", f"{name} ({entry.value})")
        except ConfigError as error:
            yield Finding.of_error("extension", error, f"mend {name}, or remove it")


def _log(conf: ConfigOpts) -> Iterator[Finding]:
    try:
        apart(try_log, conf)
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
    """Warn if this user can change the config, whose paths the root helper's line pins."""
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
    """Try the host through the privileged process, which has fewer capabilities than root."""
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
        running.check(conf.state_path)
        if os.path.isdir(path / SOCKET):
            raise ConfigError(f"{path / SOCKET} is a directory, where the agent's socket must go")
    except ConfigError as error:
        yield Finding(
            "state", "error", one_line(error), "make it a directory that the agent's user can write"
        )
    else:
        yield Finding("state", "ok", str(path))
    if stock := running.stock_agent(conf.state_path):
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
    """Check that the agent can lock the file with which it names its queues."""
    try:
        if not conf["oslo_concurrency"].lock_path:
            raise FileNotFoundError(0, "it is not set")
        running.try_writing(Path(conf["oslo_concurrency"].lock_path))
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
        routers = server.routers_for_preflight() if "bridge" in conf.interface_driver.lower() else []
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
