"""From options to the typed settings that the components and the dataplane take."""

import logging
import os
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from l3agent.config import dataplane_settings, services
from l3agent.config.agent_settings import AgentSettings, HeartbeatSettings, NetworkLogSettings
from l3agent.config.conf import Conf
from l3agent.errors import ConfigError
from l3agent.model import agent_modes
from l3agent.model.host import HostSettings, MetadataRedirect
from l3agent.model.values import IP, Cidr, merged

LOG = logging.getLogger(__name__)
S = TypeVar("S", bound=msgspec.Struct)

_DRIFT_CHECK_INTERVAL, _DRIFT_CHECK_SPACING = 300, 1

_DRIVERS: dict[str, Literal["openvswitch", "linuxbridge"]] = {
    "openvswitch": "openvswitch",
    "neutron.agent.linux.interface.OVSInterfaceDriver": "openvswitch",
    "linuxbridge": "linuxbridge",
    "neutron.agent.linux.interface.BridgeInterfaceDriver": "linuxbridge",
}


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


def host(conf: Conf) -> HostSettings:
    redirect = MetadataRedirect(
        IP(conf.l3agent.metadata_ipv4_address),
        IP(conf.l3agent.metadata_ipv6_address),
        conf.metadata_port,
        _mark(conf, "metadata_access_mark"),
    )
    return HostSettings(
        name=conf.host,
        mode=conf.agent_mode,
        extensions=services.extensions(conf),
        ipv6_gateway=_ipv6_gateway(conf.ipv6_gateway),
        # Without the proxy, requests are routed like any packet, as some clouds serve metadata upstream.
        metadata=redirect if conf.enable_metadata_proxy else None,
        metadata_proxy=conf.enable_metadata_proxy,
        external_ingress_mark=_mark(conf, "external_ingress_mark"),
        random_fully=conf.agent.use_random_fully,
        internal_only_routers=conf.handle_internal_only_routers,
        max_forwarded_ports=conf.l3agent.max_forwarded_ports,
        trusted_external_sources=merged(
            map(_trusted_source, filter(None, conf.l3agent.trusted_external_sources))
        ),
        first_conntrackd_port=conf.ha_conntrackd_group,
        firewall_verdicts=conf.l3agent.firewall_verdicts,
        log_rate=max(conf.network_log.rate_limit, 100),
        log_burst=max(conf.network_log.burst_limit, 25),
        max_connections_per_address=conf.l3agent.max_connections_per_address,
        max_new_connections_per_second=conf.l3agent.max_new_connections_per_second,
        traffic_counters=conf.l3agent.traffic_counters or conf.l3agent.traffic_metrics,
    )


def _like_named(kind: type[S], group: Any, prefix: str = "", /, **given: Any) -> S:
    """Fill each field that is not given from the option of its name."""
    names = (field for field in kind.__struct_fields__ if field not in given)
    return kind(**{name: group[prefix + name] for name in names}, **given)


def network_log(conf: Conf) -> NetworkLogSettings | None:
    if {services.FIREWALL_LOG, services.NAT_LOG}.isdisjoint(services.extensions(conf)):
        return None
    return NetworkLogSettings(conf.network_log.local_output_log_base, conf.use_journal)


def agent(conf: Conf) -> AgentSettings:
    checks = conf.agent.check_child_processes_interval
    return _like_named(
        AgentSettings,
        conf.l3agent,
        host=host(conf),
        heartbeat=_like_named(
            HeartbeatSettings,
            conf.agent,
            interval=conf.agent.report_interval,
            interface_driver=conf.interface_driver,
        ),
        state_path=conf.state_path,
        vrrp_advert_interval=conf.l3agent.ha_vrrp_fast_advert_int or conf.ha_vrrp_advert_int,
        exit_if_a_daemon_dies=bool(checks) and conf.agent.check_child_processes_action == "exit",
        cleanup_on_shutdown=conf.cleanup_on_shutdown,
        drift_check_interval=conf.l3agent.drift_check_interval or _DRIFT_CHECK_INTERVAL,
        drift_check_spacing=0 if conf.l3agent.drift_check_interval else _DRIFT_CHECK_SPACING,
        ovs_use_veth=conf.ovs_use_veth,
        network_log=network_log(conf),
    )


def _rate_limit(group: Any) -> dataplane_settings.RateLimitSettings | None:
    if not group.rate_limit_enabled:
        return None
    if group.ip_versions not in (["4"], ["6"]):
        LOG.warning("Metadata is not rate limited: [metadata_rate_limiting] ip_versions must be 4 or 6")
        return None
    return _like_named(dataplane_settings.RateLimitSettings, group, ip_version=int(group.ip_versions[0]))


def _path(conf: Conf, name: str, group: str = "DEFAULT") -> str:
    value = conf[name] if group == "DEFAULT" else conf[group][name]
    if not value or not value.isprintable():
        raise ConfigError(f"[{group}] {name}: {value!r} is not a path")
    return str(os.path.abspath(value))


def _keeper_path(conf: Conf) -> str | None:
    return _path(conf, "keeper_path", "l3agent") if conf.l3agent.keeper_path else None


def _daemons_path(conf: Conf, name: str, group: str = "DEFAULT") -> str:
    """With a keeper, the daemons' files move out of `state_path`, which may go with the agent's container."""
    path, state, keeper = Path(_path(conf, name, group)), _path(conf, "state_path"), _keeper_path(conf)
    return str(keeper / path.relative_to(state) if keeper and path.is_relative_to(state) else path)


def dataplane(conf: Conf, uid: int, gid: int) -> dataplane_settings.DataplaneSettings:
    """`uid` and `gid` are the agent's, which daemons run as unless an option names another."""
    driver = _DRIVERS.get(conf.interface_driver)
    if driver is None:
        raise ConfigError(
            f"[DEFAULT] interface_driver: {conf.interface_driver!r} is not supported; "
            "use openvswitch or linuxbridge"
        )
    ovs = conf.ovs
    conntrackd = _like_named(dataplane_settings.ConntrackdSettings, conf, "ha_conntrackd_")
    return dataplane_settings.DataplaneSettings(
        state_path=_path(conf, "state_path"),
        external_pids=_daemons_path(conf, "external_pids"),
        interface_driver=driver,
        ovs=_like_named(
            dataplane_settings.OvsSettings,
            ovs,
            bridge=ovs.integration_bridge,
            connection=ovs.ovsdb_connection,
            timeout=ovs.ovsdb_timeout,
            use_veth=conf.ovs_use_veth,
        ),
        vrrp=_like_named(
            dataplane_settings.VrrpSettings,
            conf,
            "ha_vrrp_",
            confs_path=_daemons_path(conf, "ha_confs_path"),
            fast_advert_int=conf.l3agent.ha_vrrp_fast_advert_int,
            conntrackd=conntrackd if conf.ha_conntrackd_enabled else None,
        ),
        adverts=dataplane_settings.RadvdSettings(
            _daemons_path(conf, "ra_confs"),
            conf.radvd_user or str(uid),
            conf.min_rtr_adv_interval,
            conf.max_rtr_adv_interval,
        ),
        metadata=_like_named(
            dataplane_settings.MetadataSettings,
            conf["metadata_haproxy"],
            socket=_path(conf, "metadata_proxy_socket"),
            user=conf.metadata_proxy_user or str(uid),
            group=conf.metadata_proxy_group or str(gid),
            ipv6_address=IP(conf.l3agent.metadata_ipv6_address),
            port=conf.metadata_port,
            shards=conf.l3agent.metadata_shards,
            respawn_at_once=conf.agent.check_child_processes_action != "exit",
            rate_limit=_rate_limit(conf["metadata_rate_limiting"]),
        ),
        ipsec=dataplane_settings.IpsecSettings(
            _daemons_path(conf, "config_base_dir", "ipsec"),
            _path(conf, "default_config_area", "strongswan"),
            in_use=services.VPN in conf.agent.extensions and agent_modes.takes_scheduled(conf.agent_mode),
            replaces_libreswan=services.names_libreswan(conf),
        ),
        kill_scripts_path=conf.agent.kill_scripts_path,
        keeper_path=_keeper_path(conf),
    )
