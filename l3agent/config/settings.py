"""Settings classes, in which each option is declared once: its definition, its type and its check."""

import functools
import inspect
import os
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, TypeVar

from oslo_config import cfg
from oslo_config.cfg import ConfigOpts

from l3agent.config import options
from l3agent.errors import ConfigError, MalformedInput
from l3agent.model.host import HostSettings, MetadataRedirect
from l3agent.model.parsing import parse
from l3agent.model.values import IP, Cidr, HostDevice, Uuid, merged

S = TypeVar("S", bound="Settings")

_DRIFT_CHECK_INTERVAL, _DRIFT_CHECK_SPACING = 300, 2
_INTERFACE_DRIVERS = {
    "openvswitch": "openvswitch",
    "neutron.agent.linux.interface.OVSInterfaceDriver": "openvswitch",
    "linuxbridge": "linuxbridge",
    "neutron.agent.linux.interface.BridgeInterfaceDriver": "linuxbridge",
}
_OPT_CLASSES = {bool: cfg.BoolOpt, int: cfg.IntOpt, float: cfg.FloatOpt, list[str]: cfg.ListOpt}


class _Option:
    """An attribute that is read from the config when it is first used."""

    def __init__(
        self, group: str, convert: Callable[[Any, ConfigOpts], object] | None, spec: dict[str, Any]
    ) -> None:
        self.group, self._convert, self._spec = group, convert, spec

    def __set_name__(self, owner: type, name: str) -> None:
        hint = inspect.get_annotations(owner)[name]
        plain_type = next(iter(typing.get_args(hint))) if isinstance(hint, UnionType) else hint
        kind = self._spec.pop("kind", _OPT_CLASSES.get(plain_type, cfg.StrOpt))
        self._name = name
        self.opt: cfg.Opt = kind(self._spec.pop("name", name.lstrip("_")), **self._spec)

    def __get__(self, settings: "Settings", owner: type) -> object:
        conf = settings.conf
        value = (conf if self.group == "DEFAULT" else conf[self.group])[self.opt.dest]
        try:
            value = self._convert(value, conf) if self._convert else value
        except ValueError as error:
            raise ConfigError(f"[{self.group}] {self.opt.dest}: {error}") from None
        vars(settings)[self._name] = value
        return value


def option(
    group: str,
    default: object,
    help: str,
    convert: Callable[[Any, ConfigOpts], object] | None = None,
    **spec: Any,
) -> Any:
    """Declare an option as an annotated attribute of a `Settings` class.

    It has the attribute's name and type, unless `name` or an oslo.config class as `kind` is given. The rest
    of `spec` goes to that class. `convert` raises ValueError for a value that is of no use.
    """
    return _Option(group, convert, spec | {"default": default, "help": help})


class Settings:
    """The base of a class whose attributes are options. `overrides` take the place of the config's values."""

    # Stock options that one would expect to have an effect, by group and name: the harmless value, and why.
    without_effect: ClassVar[Mapping[tuple[str, str], tuple[str | None, str]]] = {}

    def __init__(self, conf: ConfigOpts, **overrides: object) -> None:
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


def absolute_path(value: str | None, conf: ConfigOpts) -> str:
    if not value or not value.isprintable():
        raise ValueError(f"{value!r} is not a path")
    return os.path.abspath(value)


def _optional_path(value: str | None, conf: ConfigOpts) -> str | None:
    return absolute_path(value, conf) if value else None


def daemons_path(value: str, conf: ConfigOpts) -> str:
    """A daemon's directory. With a keeper it leaves `state_path`, which may go with a container."""
    path, host = Path(absolute_path(value, conf)), DataplaneSettings(conf)
    if host.keeper_path and path.is_relative_to(host.state_path):
        return str(host.keeper_path / path.relative_to(host.state_path))
    return str(path)


def _interface_driver(name: str, conf: ConfigOpts) -> str:
    if name not in _INTERFACE_DRIVERS:
        raise ValueError(f"{name!r} is not supported; use openvswitch or linuxbridge")
    return _INTERFACE_DRIVERS[name]


def _mark(conf: ConfigOpts, name: str) -> int:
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


def _announced_networks(items: list[str]) -> tuple[tuple[str, str], ...]:
    option, found = "[l3agent] announced_networks", dict[str, str]()
    for item in filter(None, items):
        network, _, device = (part.strip() for part in item.partition(":"))
        try:
            network = parse(network.lower(), Uuid, option)
            parse(device, HostDevice, option)
        except MalformedInput:
            remedy = "write a network's id, not its name, and a device such as br-ex"
            raise ConfigError(f"{option}: {item[:80]!r} is not NETWORK_ID:DEVICE", remedy) from None
        if found.setdefault(network, device) != device:
            raise ConfigError(f"{option}: network {network} has two devices", "keep one")
    return tuple(found.items())


def host_settings(conf: ConfigOpts) -> HostSettings:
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
        announced_networks=_announced_networks(conf.l3agent.announced_networks),
    )


class OvsSettings(Settings):
    bridge: str = option("ovs", "br-int", "The bridge for all ports.", name="integration_bridge")
    connection: str = option("ovs", "tcp:127.0.0.1:6640", "Where OVSDB listens.", name="ovsdb_connection")
    timeout: int = option("ovs", 10, "Seconds to wait for OVSDB.", name="ovsdb_timeout", min=1)
    use_veth: bool = option(
        "DEFAULT", False, "Plug new ports as veth pairs, not as internal ports.", name="ovs_use_veth"
    )
    datapath_type: str = option("ovs", "system", "The bridge's datapath.", choices=["system", "netdev"])
    ssl_key_file: str | None = option("ovs", None, "The private key for an ssl: connection.")
    ssl_cert_file: str | None = option("ovs", None, "The certificate for an ssl: connection.")
    ssl_ca_cert_file: str | None = option("ovs", None, "The CA's certificate for an ssl: connection.")


class DataplaneSettings(Settings):
    """What the privileged process takes from the config files. Callers can never hand it a path or a user."""

    state_path: str = option("DEFAULT", options.STATE_PATH.default, options.STATE_HELP, absolute_path)
    external_pids: str = option(
        "DEFAULT", "$state_path/external/pids", "Where daemons' pid files are.", daemons_path
    )
    interface_driver: str = option(
        "DEFAULT",
        "openvswitch",
        "openvswitch, or linuxbridge for a single host without it. Any other stops start-up.",
        _interface_driver,
    )
    kill_scripts_path: str | None = option(
        "agent",
        "/etc/neutron/kill_scripts/",
        "Where the <daemon>-kill scripts are, for daemons that run in containers.",
    )
    keeper_path: str | None = option(
        "l3agent",
        None,
        "The directory that is shared with `l3agent keeper`, which then runs the daemons. Their files "
        "default to it, in place of state_path. If unset, the agent runs them itself.",
        _optional_path,
    )

    def __init__(self, conf: ConfigOpts, uid: int = 0, gid: int = 0) -> None:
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

    cleanup_on_shutdown: bool = option("DEFAULT", False, "Remove all routers when the agent is stopped.")
    report_interval: float = option("agent", 30, "Seconds between heartbeats. 0 sends only the first.", min=0)
    log_agent_heartbeats: bool = option("agent", False, "Have the server log each heartbeat.")
    availability_zone: str = option("agent", "nova", "This host's availability zone.", max_length=255)
    check_child_processes_interval: int = option(
        "agent",
        60,
        "0 turns check_child_processes_action=exit off. A daemon's end is noticed at once in any case.",
        min=0,
    )
    check_child_processes_action: str = option(
        "agent",
        "respawn",
        "A dead daemon is started again. With exit, the agent then ends too.",
        choices=["respawn", "exit"],
    )
    _drift_check_interval: float | None = option(
        "l3agent",
        None,
        "Most seconds between full checks of a namespace. They find what makes no event, such as a "
        "changed sysctl. If unset: 300, or 2 for each namespace of the host if that is more.",
        min=0.1,
    )
    resync_interval: float = option(
        "l3agent",
        600,
        "Mean seconds between fetches of all routers, which heal missed notifications. 0 is off.",
        min=0,
    )
    sync_batch_size: int = option("l3agent", 64, "Most routers in one call to the server.", min=1)
    agent_gateway_port_grace: float = option(
        "l3agent",
        600,
        "Seconds after which an unused fg- port is given back. Without the server plugin, only once the "
        "routers that used it have no gateway.",
        min=0,
    )
    stuck_after: float = option(
        "l3agent",
        120,
        "Seconds that one batch of routers may take to program before the live probe fails.",
        min=0.1,
    )
    metrics_port: int | None = option(
        "l3agent",
        None,
        "The port for /metrics, /live and /ready. If unset, they are off.",
        kind=cfg.PortOpt,
        min=1,
    )
    metrics_address: str = option(
        "l3agent", "127.0.0.1", "The address for metrics_port. There is no authentication.", kind=cfg.IPOpt
    )

    @property
    def state_path(self) -> str:
        return str(self.conf.state_path)

    @functools.cached_property
    def host(self) -> HostSettings:
        return host_settings(self.conf)

    @property
    def drift_check_interval(self) -> float:
        return self._drift_check_interval or _DRIFT_CHECK_INTERVAL

    @property
    def drift_check_spacing(self) -> float:
        """The interval is at least this for each namespace, so a large host checks no more often."""
        return 0 if self._drift_check_interval else _DRIFT_CHECK_SPACING

    @property
    def exit_if_a_daemon_dies(self) -> bool:
        return bool(self.check_child_processes_interval) and self.check_child_processes_action == "exit"
