"""Settings classes, in which each option is declared once: its definition, its type and its check."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from oslo_config import cfg

from l3agent.config import options
from l3agent.config.conf import Conf
from l3agent.errors import ConfigError
from l3agent.model.host import HostSettings, MetadataRedirect
from l3agent.model.values import IP, Cidr, merged

S = TypeVar("S", bound="Settings")

_DRIFT_CHECK_INTERVAL, _DRIFT_CHECK_SPACING = 300, 1
_INTERFACE_DRIVERS = {
    "openvswitch": "openvswitch",
    "neutron.agent.linux.interface.OVSInterfaceDriver": "openvswitch",
    "linuxbridge": "linuxbridge",
    "neutron.agent.linux.interface.BridgeInterfaceDriver": "linuxbridge",
}


class _Option:
    """An attribute that is read from the config when it is first used."""

    def __init__(self, opt: cfg.Opt, group: str, convert: Callable[[Any, Conf], object] | None) -> None:
        self.opt, self.group, self._convert = opt, group, convert

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, settings: "Settings", owner: type) -> object:
        conf = settings.conf
        value = (conf if self.group == "DEFAULT" else conf[self.group])[self.opt.dest]
        try:
            value = self._convert(value, conf) if self._convert else value
        except ValueError as error:
            raise ConfigError(f"[{self.group}] {self.opt.dest}: {error}") from None
        vars(settings)[self._name] = value
        return value


def option(opt: cfg.Opt, group: str = "DEFAULT", convert: Callable[[Any, Conf], object] | None = None) -> Any:
    """Declare an attribute of a `Settings` class.

    `convert` raises ValueError for a value that is of no use.
    """
    return _Option(opt, group, convert)


class Settings:
    """The base of a class whose attributes are options. `overrides` take the place of the config's values."""

    # Stock options that one would expect to have an effect, by group and name: the harmless value, and why.
    without_effect: ClassVar[Mapping[tuple[str, str], tuple[str | None, str]]] = {}

    def __init__(self, conf: Conf, **overrides: object) -> None:
        self.conf = conf
        vars(self).update(overrides)

    @classmethod
    def declared(cls) -> dict[str, tuple[str, cfg.Opt]]:
        """Each attribute's group and option."""
        return {name: (each.group, each.opt) for name, each in vars(cls).items() if isinstance(each, _Option)}

    def validate(self) -> None:
        """Raise ConfigError if an option has a value that is of no use."""
        for name in self.declared():
            getattr(self, name)


def absolute_path(value: str | None, conf: Conf) -> str:
    if not value or not value.isprintable():
        raise ValueError(f"{value!r} is not a path")
    return os.path.abspath(value)


def _optional_path(value: str | None, conf: Conf) -> str | None:
    return absolute_path(value, conf) if value else None


def daemons_path(value: str, conf: Conf) -> str:
    """A directory of a daemon's.

    With a keeper it moves out of `state_path`, which may go with a container.
    """
    path, host = Path(absolute_path(value, conf)), DataplaneSettings(conf)
    if host.keeper_path and path.is_relative_to(host.state_path):
        return str(host.keeper_path / path.relative_to(host.state_path))
    return str(path)


def _interface_driver(name: str, conf: Conf) -> str:
    if name not in _INTERFACE_DRIVERS:
        raise ValueError(f"{name!r} is not supported; use openvswitch or linuxbridge")
    return _INTERFACE_DRIVERS[name]


def _mark(conf: Conf, name: str) -> int:
    try:
        mark = int(conf[name], 0)
    except ValueError:
        mark = 0
    if not 0 < mark <= 0xFFFF:
        raise ConfigError(f"[DEFAULT] {name}: {conf[name]!r} is not a number from 0x1 to 0xffff")
    return mark


def _ipv6_gateway(text: str) -> IP | None:
    try:
        gateway = IP(text) if text else None
    except ValueError as error:
        raise ConfigError(f"[DEFAULT] ipv6_gateway: {error}") from None
    if gateway and not gateway.is_link_local_v6:
        raise ConfigError(f"[DEFAULT] ipv6_gateway: {text} is not a link-local IPv6 address")
    return gateway


def _trusted_source(text: str) -> Cidr:
    option = "[l3agent] trusted_external_sources"
    try:
        prefix = Cidr(text)
    except ValueError as error:
        raise ConfigError(f"{option}: {error}", "list IPv4 prefixes, with commas between them") from None
    if prefix.version != 4:
        raise ConfigError(f"{option}: {text} is IPv6, which is routed for every source", "remove it")
    if prefix != prefix.network:
        raise ConfigError(f"{option}: {text} has host bits", f"write {prefix.network} or {prefix.ip}")
    return prefix


def host_settings(conf: Conf) -> HostSettings:
    redirect = MetadataRedirect(
        IP(conf.l3agent.metadata_ipv4_address),
        IP(conf.l3agent.metadata_ipv6_address),
        conf.metadata_port,
        _mark(conf, "metadata_access_mark"),
    )
    return HostSettings(
        name=conf.host,
        mode=conf.agent_mode,
        extensions=tuple(filter(None, dict.fromkeys(conf.agent.extensions))),
        ipv6_gateway=_ipv6_gateway(conf.ipv6_gateway),
        # Without the proxy, requests are routed like any packet, as some clouds serve metadata upstream.
        metadata=redirect if conf.enable_metadata_proxy else None,
        metadata_proxy=conf.enable_metadata_proxy,
        external_ingress_mark=_mark(conf, "external_ingress_mark"),
        random_fully=conf.agent.use_random_fully,
        internal_only_routers=conf.handle_internal_only_routers,
        trusted_external_sources=merged(
            map(_trusted_source, filter(None, conf.l3agent.trusted_external_sources))
        ),
    )


class OvsSettings(Settings):
    bridge: str = option(
        cfg.StrOpt("integration_bridge", default="br-int", help="The bridge for all ports."), "ovs"
    )
    connection: str = option(
        cfg.StrOpt("ovsdb_connection", default="tcp:127.0.0.1:6640", help="Where OVSDB listens."), "ovs"
    )
    timeout: int = option(
        cfg.IntOpt("ovsdb_timeout", default=10, min=1, help="Seconds to wait for OVSDB."), "ovs"
    )
    use_veth: bool = option(
        cfg.BoolOpt(
            "ovs_use_veth", default=False, help="Plug new ports as veth pairs, not as internal ports."
        )
    )
    datapath_type: str = option(
        cfg.StrOpt(
            "datapath_type", default="system", choices=["system", "netdev"], help="The bridge's datapath."
        ),
        "ovs",
    )
    ssl_key_file: str | None = option(
        cfg.StrOpt("ssl_key_file", help="The private key for an ssl: connection."), "ovs"
    )
    ssl_cert_file: str | None = option(
        cfg.StrOpt("ssl_cert_file", help="The certificate for an ssl: connection."), "ovs"
    )
    ssl_ca_cert_file: str | None = option(
        cfg.StrOpt("ssl_ca_cert_file", help="The CA's certificate for an ssl: connection."), "ovs"
    )


class DataplaneSettings(Settings):
    """What the privileged process takes from the config files. Callers can never hand it a path or a user."""

    state_path: str = option(options.STATE_PATH, convert=absolute_path)
    external_pids: str = option(
        cfg.StrOpt(
            "external_pids", default="$state_path/external/pids", help="Where daemons' pid files are."
        ),
        convert=daemons_path,
    )
    interface_driver: str = option(
        cfg.StrOpt("interface_driver", default="openvswitch", help="openvswitch or linuxbridge."),
        convert=_interface_driver,
    )
    kill_scripts_path: str | None = option(
        cfg.StrOpt(
            "kill_scripts_path",
            default="/etc/neutron/kill_scripts/",
            help="Where the <daemon>-kill scripts are, for daemons that run in containers.",
        ),
        "agent",
    )
    keeper_path: str | None = option(
        cfg.StrOpt(
            "keeper_path",
            help="The directory that is shared with `l3agent keeper`, which then runs the daemons. Their "
            "files "
            "default to it, in place of state_path. If unset, the agent runs them itself.",
        ),
        "l3agent",
        convert=_optional_path,
    )

    def __init__(self, conf: Conf, uid: int = 0, gid: int = 0) -> None:
        """`uid` and `gid` are the agent's, which daemons run as unless an option names another."""
        super().__init__(conf)
        self.uid, self.gid = uid, gid
        self._others: dict[type, Any] = {}

    def of(self, kind: type[S]) -> S:
        """Other settings from the same config, such as a feature's."""
        if kind not in self._others:
            self._others[kind] = kind(self.conf)
        found: S = self._others[kind]
        return found


class AgentSettings(Settings):
    """What the service takes from the config files. Times are in seconds."""

    without_effect = {  # noqa: RUF012
        ("DEFAULT", "prefix_delegation_driver"): (None, "IPv6 prefix delegation is not supported"),
        ("DEFAULT", "pd_dhcp_driver"): (None, "IPv6 prefix delegation is not supported"),
        ("DEFAULT", "external_network_bridge"): ("", "all ports go on the integration bridge"),
        ("DEFAULT", "gateway_external_network_id"): ("", "routers of every external network are served"),
        ("DEFAULT", "ha_keepalived_state_change_server_threads"): (None, "there is no state change server"),
        ("agent", "root_helper_daemon"): ("", "the dataplane is started once, by root_helper"),
        ("agent", "debug_iptables_rules"): ("false", "rules are in nftables; `l3agent show` reports drift"),
    }

    state_path: str = option(options.STATE_PATH)
    cleanup_on_shutdown: bool = option(
        cfg.BoolOpt(
            "cleanup_on_shutdown", default=False, help="Remove all routers when the agent is stopped."
        )
    )
    report_interval: float = option(
        cfg.FloatOpt(
            "report_interval", default=30, min=0, help="Seconds between heartbeats. 0 sends only the first."
        ),
        "agent",
    )
    log_agent_heartbeats: bool = option(
        cfg.BoolOpt("log_agent_heartbeats", default=False, help="Have the server log each heartbeat."),
        "agent",
    )
    availability_zone: str = option(
        cfg.StrOpt(
            "availability_zone", default="nova", max_length=255, help="This host's availability zone."
        ),
        "agent",
    )
    check_child_processes_interval: int = option(
        cfg.IntOpt(
            "check_child_processes_interval",
            default=60,
            min=0,
            help="0 turns check_child_processes_action=exit off. A daemon's end is noticed at once in "
            "any case.",
        ),
        "agent",
    )
    check_child_processes_action: str = option(
        cfg.StrOpt(
            "check_child_processes_action",
            default="respawn",
            choices=["respawn", "exit"],
            help="A dead daemon is started again. With exit, the agent then ends too.",
        ),
        "agent",
    )
    _drift_check_interval: float | None = option(
        cfg.FloatOpt(
            "drift_check_interval",
            min=0.1,
            help="Most seconds between full checks of a namespace. They find what makes no event, such "
            "as a changed sysctl. If unset: 300, or as many as the host has namespaces if that is more.",
        ),
        "l3agent",
    )
    resync_interval: float = option(
        cfg.FloatOpt(
            "resync_interval",
            default=600,
            min=0,
            help="Mean seconds between fetches of all routers, which heal missed notifications. 0 is off.",
        ),
        "l3agent",
    )
    sync_batch_size: int = option(
        cfg.IntOpt("sync_batch_size", default=64, min=1, help="Most routers in one call to the server."),
        "l3agent",
    )
    agent_gateway_port_grace: float = option(
        cfg.FloatOpt(
            "agent_gateway_port_grace",
            default=600,
            min=0,
            help="Seconds after which an unused fg- port is given back. Without the server plugin, only "
            "once the "
            "routers that used it have no gateway.",
        ),
        "l3agent",
    )
    stuck_after: float = option(
        cfg.FloatOpt(
            "stuck_after",
            default=120,
            min=0.1,
            help="Seconds that one batch of routers may take to program before the live probe fails.",
        ),
        "l3agent",
    )
    metrics_port: int | None = option(
        cfg.PortOpt(
            "metrics_port", min=1, help="The port for /metrics, /live and /ready. If unset, they are off."
        ),
        "l3agent",
    )
    metrics_address: str = option(
        cfg.IPOpt("metrics_address", default="127.0.0.1", help="The address that they listen on."), "l3agent"
    )

    @functools.cached_property
    def host(self) -> HostSettings:
        return host_settings(self.conf)

    @functools.cached_property
    def drift_check_interval(self) -> float:
        return self._drift_check_interval or _DRIFT_CHECK_INTERVAL

    @functools.cached_property
    def drift_check_spacing(self) -> float:
        """The interval is at least this for each namespace, so a large host checks no more often."""
        return 0 if self._drift_check_interval else _DRIFT_CHECK_SPACING

    @functools.cached_property
    def exit_if_a_daemon_dies(self) -> bool:
        return bool(self.check_child_processes_interval) and self.check_child_processes_action == "exit"
