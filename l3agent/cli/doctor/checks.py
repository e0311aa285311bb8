"""Whether this host and its config can run the agent. No check changes the host or the server.

Whatever can stop `run` as it starts must be an error here.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oslo_config import cfg

from l3agent.admin.control_protocol import SOCKET
from l3agent.admin.web import WebServer
from l3agent.agent import extensions
from l3agent.cli.doctor import rehearsal, services
from l3agent.config import derive, ini, journal, options
from l3agent.config import flags as command_line
from l3agent.config.conf import Conf
from l3agent.dataplane.linux import neighbour_tables
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.features import registry
from l3agent.host import compatibility, exclusion, running
from l3agent.model import agent_modes
from l3agent.privsep import client
from l3agent.rpc.command_client import CommandRpcClient
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Method
from l3agent.state.diagnostics import HOST_NEIGHBOUR_LIMIT, CheckResult, ConntrackUse, Level

_ADVISED_CONNTRACK = 65536
_CALL_SECONDS = 15
_FULL = 0.8
# Stock options that have no effect here, though one would expect it: the harmless value, and why.
_UNSUPPORTED = {
    ("DEFAULT", "prefix_delegation_driver"): (None, "IPv6 prefix delegation is not supported"),
    ("DEFAULT", "pd_dhcp_driver"): (None, "IPv6 prefix delegation is not supported"),
    ("DEFAULT", "external_network_bridge"): ("", "all ports go on the integration bridge"),
    ("DEFAULT", "gateway_external_network_id"): ("", "routers of every external network are served"),
    ("DEFAULT", "ha_keepalived_state_change_server_threads"): (None, "there is no state change server"),
    **{
        ("strongswan", f"{name}_template"): (None, "tunnels are loaded through VICI; see default_config_area")
        for name in ("ipsec_config", "strongswan_config", "ipsec_secret")
    },
    ("agent", "root_helper_daemon"): ("", "the dataplane is started once, by root_helper"),
    ("agent", "debug_iptables_rules"): ("false", "rules are in nftables; `l3agent show` reports drift"),
}


def _config_places(conf: Conf, flags: Sequence[str]) -> list[str]:
    """The files and directories, in the order in which they are read."""
    config = command_line.of_config(flags)
    return [
        *(() if "--config-file" in config else conf.default_config_files),
        *(() if "--config-dir" in config else conf.default_config_dirs),
        *(path for flag, path in zip(config[::2], config[1::2], strict=True) if flag != "--state_path"),
    ]


def _config_files(conf: Conf, flags: Sequence[str]) -> list[str]:
    places = map(Path, _config_places(conf, flags))
    return [str(file) for at in places for file in (sorted(at.glob("[!.]*.conf")) if at.is_dir() else [at])]


def _written(files: list[str]) -> dict[tuple[str, str], str]:
    settings: dict[tuple[str, str], str] = {}
    for path in files:
        for section, values in ini.read(path).items():
            group = section if section == "DEFAULT" else section.lower()
            settings |= {(group, name): texts[-1] for name, texts in values.items()}
    return settings


def _options(conf: Conf, flags: Sequence[str]) -> Iterator[CheckResult]:
    files = _config_files(conf, flags)
    if files:
        yield CheckResult("config", "ok", ", ".join(files))
    else:
        yield CheckResult(
            "config", "warning", "no config file was read", "give the agent's --config-file flags"
        )
    ours = {opt.dest for opt in options.GROUPS["l3agent"]}
    for (group, name), value in _written(files).items():
        harmless, why = _UNSUPPORTED.get((group, name), (value.lower(), ""))
        if value.lower() != harmless:
            yield CheckResult("option", "warning", f"[{group}] {name} has no effect: {why}", "do without it")
        elif group == "l3agent" and name not in ours:
            yield CheckResult(
                "option", "warning", f"[l3agent] {name} is unknown", "correct its name, or remove it"
            )
    try:
        derive.host(conf)
        derive.dataplane(conf, os.getuid(), os.getgid())
        rehearsal.apart(rehearsal.libraries, conf)
    except ConfigError as error:
        yield CheckResult("config", "error", one_line(error), "correct the option")
    try:
        compatibility.check(conf)
    except ConfigError as error:
        yield CheckResult.of_error("compatibility", error, "keep the stock agent on this host")


def _extensions(conf: Conf) -> Iterator[CheckResult]:
    for name in filter(None, dict.fromkeys(conf.agent.extensions)):
        try:
            if any(name in feature.extensions for feature in registry.BUILT_IN):
                yield CheckResult("extension", "ok", name)
            else:
                entry = extensions.find(name)
                rehearsal.apart(rehearsal.extension, conf, name)
                yield CheckResult("extension", "ok", f"{name} ({entry.value})")
        except ConfigError as error:
            yield CheckResult.of_error("extension", error, f"mend {name}, or remove it")


def _log(conf: Conf) -> Iterator[CheckResult]:
    try:
        rehearsal.apart(rehearsal.log, conf)
    except ConfigError as error:
        yield CheckResult("log", "error", one_line(error), "correct the log's options, or its file's owner")
        return
    if conf.use_journal and not conf.log_config_append and not os.access(journal.SOCKET, os.W_OK):
        text = f"use_journal is on, but there is no journal at {journal.SOCKET}"
        yield CheckResult("log", "warning", text, "turn it off, or give the agent that socket")
    else:
        yield CheckResult("log", "ok", "it can be written")


def _level(conf: Conf, finding: CheckResult) -> Level | None:
    """How bad a finding of the dataplane's is with this config. None if the config has no use for it."""
    names, central = conf.agent.extensions, agent_modes.takes_scheduled(conf.agent_mode)
    used = {
        "keepalived": central,
        "conntrackd": central and conf.ha_conntrackd_enabled,
        "haproxy": conf.enable_metadata_proxy,
        "metadata redirect": conf.enable_metadata_proxy,
        "rate limits": "fip_qos" in names or "gateway_ip_qos" in names,
        "conntrack helpers": "conntrack_helper" in names,
        "firewall rules": "fwaas_v2" in names,
        "packet logs": "fwaas_v2_log" in names,
        "connection limits": bool(conf.l3agent.max_connections_per_address),
        "IPsec rules": central and "vpnaas" in names,
    }
    if not used.get(finding.check, True):
        return None
    if finding.level == "warning" and finding.check in ("keepalived", "conntrackd", "haproxy", "charon"):
        # It is not installed. Without radvd, which no option asks for, a cloud may well do.
        return "error"
    if finding.level == "error" and finding.check == "learnt IPv6 routes":
        return "warning"
    return finding.level


def _conntrack(use: ConntrackUse) -> CheckResult:
    text = f"the fullest namespace has {use.fullest} of {use.limit} connections"
    if use.limit and (use.limit < _ADVISED_CONNTRACK or use.fullest > _FULL * use.limit):
        advised = max(_ADVISED_CONNTRACK, 2 * use.limit)
        return CheckResult("conntrack", "warning", text, f"set net.netfilter.nf_conntrack_max to {advised}")
    return CheckResult("conntrack", "ok", text)


def _changeable(conf: Conf, flags: Sequence[str]) -> Iterator[CheckResult]:
    """The root helper's line pins the config's paths, which is worth little if this user can change them."""
    for path in map(Path, (*_config_places(conf, flags), *_config_files(conf, flags))):
        for place in (*reversed(path.parents), path):
            status = place.stat()
            # In a sticky directory, such as /tmp, one cannot replace another's entry.
            guarded = status.st_mode & 0o1000 and place != path
            if status.st_uid == os.geteuid() or (os.access(place, os.W_OK) and not guarded):
                text = f"the agent's user can change {place}, and so what the dataplane does as root"
                yield CheckResult("privileges", "warning", text, "accept that, or give the config to root")
                return


def _host(conf: Conf, flags: Sequence[str]) -> Iterator[CheckResult]:
    """Also root goes through the privileged process, which has fewer capabilities than this one."""
    try:
        derive.dataplane(conf, os.getuid(), os.getgid())
    except ConfigError:
        # That has been reported.
        return
    try:
        with contextlib.closing(client.PrivilegedDataplane(conf, flags)) as dataplane:
            findings, use = dataplane.examine(), dataplane.conntrack_use()
            findings = [
                CheckResult(finding.check, level, finding.text, finding.remedy)
                for finding in findings
                if (level := _level(conf, finding))
            ]
            if all(finding.level != "error" for finding in findings):
                try:
                    dataplane.check()
                except L3AgentError as error:
                    findings.append(CheckResult.of_error("dataplane", error, "correct that"))
    except L3AgentError as error:
        yield CheckResult.of_error("privileges", error, "run it with all capabilities")
        return
    if os.geteuid() == 0:
        yield CheckResult("privileges", "ok", "root; run this as the agent's user to check its root_helper")
    else:
        yield CheckResult("privileges", "ok", shlex.join(client.command_for(conf, flags)))
        yield from _changeable(conf, flags)
    yield from findings
    yield _conntrack(use)


def _listens(agent: running.RunningAgent, port: int) -> bool:
    with contextlib.suppress(OSError):
        held = {os.path.basename(os.path.realpath(link)) for link in Path(f"/proc/{agent.pid}/fd").iterdir()}
        for table in Path("/proc/thread-self/net").glob("tcp*"):
            for row in map(str.split, table.read_text().splitlines()[1:]):
                if row[1].endswith(f":{port:04X}") and row[3] == "0A" and f"socket:[{row[9]}]" in held:
                    return True
    return False


def _metrics(conf: Conf) -> Iterator[CheckResult]:
    address, port = conf.l3agent.metrics_address, conf.l3agent.metrics_port
    if not port:
        return
    # The running agent gives its port up when it is restarted, so only the address is tried then.
    ours = any(agent.ours and _listens(agent, port) for agent in running.agents(conf.state_path))
    try:
        WebServer(address, 0 if ours else port, {}).close()
    except ConfigError as error:
        yield CheckResult("metrics", "error", one_line(error), "choose another port or address")
    else:
        yield CheckResult("metrics", "ok", f"{address} port {port}")


def _state(conf: Conf) -> Iterator[CheckResult]:
    path = Path(conf.state_path).absolute()
    try:
        exclusion.check(conf.state_path)
        if os.path.isdir(path / SOCKET):
            raise ConfigError(f"{path / SOCKET} is a directory, where the agent's socket must go")
    except ConfigError as error:
        yield CheckResult(
            "state", "error", one_line(error), "make it a directory that the agent's user can write"
        )
    else:
        yield CheckResult("state", "ok", str(path))
    if stock := exclusion.stock_agent(conf.state_path):
        text = f"{running.STOCK_NAME} is running (process {stock.pid})"
        yield CheckResult("other agent", "warning", text, "stop it just before you start l3agent")
    for table in neighbour_tables.read():
        text = f"IPv{table.version}: room for {table.limit}, {table.overflows} overflows since boot"
        # Only the machine's first network namespace has the sysctl.
        if table.is_small and Path("/proc/sys", *table.sysctl.split(".")).exists():
            yield CheckResult("neighbours", "ok", f"{text}; the agent raises that to {HOST_NEIGHBOUR_LIMIT}")
        elif table.is_small:
            remedy = f"set {table.sysctl} to {HOST_NEIGHBOUR_LIMIT}, as the agent cannot here"
            yield CheckResult("neighbours", "warning", text, remedy)
        else:
            yield CheckResult("neighbours", "ok", text)


class _Brief:
    def __init__(self, rpc: CommandRpcClient) -> None:
        self._rpc = rpc

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        return self._rpc.call(method, arguments, min(self._rpc.timeout, _CALL_SECONDS))


def _queue_manager(conf: Conf) -> Iterator[CheckResult]:
    """The agent locks a file to name its queues. A command does without."""
    try:
        if not conf["oslo_concurrency"].lock_path:
            raise FileNotFoundError(0, "it is not set")
        exclusion.try_writing(Path(conf["oslo_concurrency"].lock_path))
    except OSError as error:
        text = f"use_queue_manager cannot use [oslo_concurrency] lock_path ({error.strerror})"
        yield CheckResult("config", "error", text, "set it to a directory that the agent's user can write")


def _bound_to_linux_bridge(host: str, routers: list[Any]) -> Iterator[CheckResult]:
    """The agent ends at the first such reply."""
    for router in routers:
        # `status` names a malformed router.
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            for port in (router.get("gw_port"), router.get("_ha_interface"), *router.get("_interfaces", ())):
                if port and (port.get("binding:vif_type"), port.get("binding:host_id")) == ("bridge", host):
                    refusal = compatibility.linux_bridge_refusal(f"Neutron has bound port {port['id']} to it")
                    yield CheckResult.of_error("compatibility", refusal)
                    return


def _control_plane(conf: Conf) -> Iterator[CheckResult]:
    try:
        rpc = CommandRpcClient(conf)
        if rpc.agent_uses_queue_manager:
            yield from _queue_manager(conf)
        yield CheckResult("broker", "ok", rpc.reach_broker())
    except (L3AgentError, cfg.Error) as error:
        yield CheckResult("broker", "error", one_line(error), "start it, or correct [DEFAULT] transport_url")
        return
    server = PluginApi(_Brief(rpc), conf.host)
    try:
        protocol = "per-component" if server.has_plugin() else "classic"
        # A host of that L2 agent has this driver. No other host is worth the costly call.
        routers = server.sync_classic(None).routers if "bridge" in conf.interface_driver.lower() else []
    except L3AgentError as error:
        remedy = "start Neutron's RPC workers with a router plugin, and check transport_url"
        yield CheckResult("server", "error", one_line(error), remedy)
    else:
        yield CheckResult("server", "ok", f"it speaks the {protocol} protocol")
        yield from services.of_server(conf, server)
        yield from _bound_to_linux_bridge(conf.host, routers)


def examine(conf: Conf, flags: Sequence[str]) -> Iterator[CheckResult]:
    yield from _options(conf, flags)
    yield from _extensions(conf)
    yield from services.of_config(conf)
    yield from _log(conf)
    yield from _state(conf)
    yield from _metrics(conf)
    yield from _host(conf, flags)
    yield from _control_plane(conf)
