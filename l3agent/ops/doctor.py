"""Whether this host and its config can run the agent. No check changes the host or the server."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from l3agent.agent import exclusion, extensions
from l3agent.config import derive, ini, options
from l3agent.dataplane import client
from l3agent.dataplane.inquiries import ConntrackUse, Finding, Level
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.ops import neighbour_tables
from l3agent.ops.visit import Visit
from l3agent.rpc.server import Server
from l3agent.rpc.transport import Method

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
    ("agent", "root_helper_daemon"): ("", "the dataplane is started once, by root_helper"),
    ("agent", "debug_iptables_rules"): ("false", "rules are in nftables; `l3agent show` reports drift"),
}


def _remedied(check: str, error: Exception, remedy: str) -> Finding:
    """Our errors end with their remedy, where they know one."""
    text, colon, own = one_line(error).rpartition(": ")
    return (
        Finding(check, "error", text, own)
        if colon and ":" in text
        else Finding(check, "error", one_line(error), remedy)
    )


def _config_files(conf: Any) -> list[str]:
    found = (file for directory in conf.config_dirs or () for file in sorted(Path(directory).glob("*.conf")))
    return [*conf.config_file, *map(str, found)]


def _written(conf: Any) -> dict[tuple[str, str], str]:
    settings: dict[tuple[str, str], str] = {}
    for path in _config_files(conf):
        sections: dict[str, dict[str, list[str]]] = {}
        ini.TolerantParser(path, sections).parse()
        for section, values in sections.items():
            group = section if section == "DEFAULT" else section.lower()
            settings |= {(group, name): texts[-1] for name, texts in values.items()}
    return settings


def _options(conf: Any) -> Iterator[Finding]:
    files = _config_files(conf)
    if files:
        yield Finding("config", "ok", ", ".join(files))
    else:
        yield Finding("config", "warning", "no config file was read", "give the agent's --config-file flags")
    ours = {opt.dest for opt in options.GROUPS["l3agent"]}
    for (group, name), value in _written(conf).items():
        harmless, why = _UNSUPPORTED.get((group, name), (value.lower(), ""))
        if value.lower() != harmless:
            yield Finding("option", "warning", f"[{group}] {name} has no effect: {why}", "do without it")
        elif group == "l3agent" and name not in ours:
            yield Finding(
                "option", "warning", f"[l3agent] {name} is unknown", "correct its name, or remove it"
            )
    for name in derive.extension_names(conf):
        try:
            built_in = name in derive.BUILT_IN_EXTENSIONS
            yield Finding("extension", "ok", name if built_in else f"{name} ({extensions.find(name).value})")
        except ConfigError as error:
            yield _remedied("extension", error, "remove it from [agent] extensions")


def _need(conf: Any, check: str) -> Level | None:
    """How bad a failure of this check of the dataplane's is. None if the config has no use for it."""
    names, central = derive.extension_names(conf), conf.agent_mode in ("legacy", "dvr_snat")
    used = {
        "keepalived": central,
        "conntrackd": central and conf.ha_conntrackd_enabled,
        "haproxy": conf.enable_metadata_proxy,
        "metadata redirect": conf.enable_metadata_proxy,
        "rate limits": "fip_qos" in names or "gateway_ip_qos" in names,
        "conntrack helpers": "conntrack_helper" in names,
    }
    if not used.get(check, True):
        return None
    # Only some routers need these.
    return "warning" if check in ("keepalived", "radvd", "learnt IPv6 routes") else "error"


def _conntrack(use: ConntrackUse) -> Finding:
    text = f"the fullest namespace has {use.fullest} of {use.limit} connections"
    if use.limit and (use.limit < _ADVISED_CONNTRACK or use.fullest > _FULL * use.limit):
        advised = max(_ADVISED_CONNTRACK, 2 * use.limit)
        return Finding("conntrack", "warning", text, f"set net.netfilter.nf_conntrack_max to {advised}")
    return Finding("conntrack", "ok", text)


def _host(conf: Any, flags: Sequence[str]) -> Iterator[Finding]:
    try:
        with client.for_command(conf, flags) as dataplane:
            findings, use = dataplane.examine(), dataplane.conntrack_use()
    except ConfigError as error:
        yield Finding("config", "error", one_line(error), "correct the option")
        return
    except L3AgentError as error:
        yield Finding("privileges", "error", one_line(error), "install the sudoers or rootwrap line")
        return
    if os.geteuid() == 0:
        yield Finding("privileges", "ok", "root; run this as the agent's user to check its root_helper")
    else:
        yield Finding("privileges", "ok", shlex.join(client.helper_command(conf, flags)))
        for path in _config_files(conf):
            if os.access(path, os.W_OK) or os.access(os.path.dirname(os.path.abspath(path)), os.W_OK):
                text = f"this user can change {path}, which the dataplane reads as root"
                yield Finding("privileges", "warning", text, "give it and its directory to root")
    for finding in findings:
        if level := _need(conf, finding.check):
            yield (
                finding
                if finding.level == "ok"
                else Finding(finding.check, level, finding.text, finding.remedy)
            )
    yield _conntrack(use)


def _state(conf: Any) -> Iterator[Finding]:
    path = Path(conf.state_path).absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK):
        yield Finding("state", "ok", str(path))
    else:
        yield Finding("state", "error", f"cannot write to {path}", "give the directory to the agent's user")
    if pid := exclusion.running_by_stock_name():
        text = f"{exclusion.STOCK_NAME} is running (process {pid})"
        yield Finding("other agent", "warning", text, "stop it just before you start l3agent")
    for table in neighbour_tables.read():
        text = f"IPv{table.version}: room for {table.limit}, {table.overflows} overflows since boot"
        if table.is_small or table.overflows:
            advised = max(neighbour_tables.ADVISED_LIMIT, 2 * table.limit)
            yield Finding("neighbours", "warning", text, f"set {table.sysctl} to {advised}")
        else:
            yield Finding("neighbours", "ok", text)


class _Brief:
    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        return self._visit.call(method, arguments, min(self._visit.timeout, _CALL_SECONDS))


def _control_plane(conf: Any) -> Iterator[Finding]:
    try:
        visit = Visit(conf)
        yield Finding("broker", "ok", visit.reach_broker())
    except L3AgentError as error:
        yield Finding("broker", "error", one_line(error), "start it, or correct [DEFAULT] transport_url")
        return
    try:
        protocol = "per-component" if Server(_Brief(visit), conf.host).detect_plugin() else "classic"
    except L3AgentError as error:
        remedy = "start Neutron's RPC workers with a router plugin, and check transport_url"
        yield Finding("server", "error", one_line(error), remedy)
    else:
        yield Finding("server", "ok", f"it speaks the {protocol} protocol")


def examine(conf: Any, flags: Sequence[str]) -> Iterator[Finding]:
    yield from _options(conf)
    try:
        derive.host(conf)
    except ConfigError as error:
        yield Finding("config", "error", one_line(error), "correct the option")
    yield from _state(conf)
    yield from _host(conf, flags)
    yield from _control_plane(conf)
