"""The options that the code reads by name, with their types. A test holds them to `options`.

mypy lets any name pass on oslo.config's own object.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

from l3agent.model.agent_modes import AgentMode
from l3agent.model.host import FirewallVerdicts


class AgentGroup(Protocol):
    check_child_processes_action: Literal["respawn", "exit"]
    check_child_processes_interval: int
    extensions: list[str]
    kill_scripts_path: str
    report_interval: float
    root_helper: str
    use_random_fully: bool


class OwnGroup(Protocol):
    max_forwarded_ports: int
    max_connections_per_address: int
    max_new_connections_per_second: int
    traffic_counters: bool
    traffic_metrics: bool
    backend: str | None
    drift_check_interval: float | None
    trusted_external_sources: list[str]
    firewall_verdicts: FirewallVerdicts
    ha_vrrp_fast_advert_int: float | None
    keeper_path: str | None
    metadata_ipv4_address: str
    metadata_ipv6_address: str
    metadata_shards: int
    metrics_address: str
    metrics_port: int | None
    vpn_replace_libreswan: bool


class FwaasGroup(Protocol):
    driver: str
    enabled: bool


class NetworkLogGroup(Protocol):
    burst_limit: int
    local_output_log_base: str | None
    rate_limit: int


class VpnAgentGroup(Protocol):
    vpn_device_driver: list[str]


class OvsGroup(Protocol):
    integration_bridge: str
    ovsdb_connection: str
    ovsdb_timeout: int


class Conf(Protocol):
    agent: AgentGroup
    l3agent: OwnGroup
    ovs: OvsGroup
    fwaas: FwaasGroup
    network_log: NetworkLogGroup
    vpnagent: VpnAgentGroup

    agent_mode: AgentMode
    cleanup_on_shutdown: bool
    enable_metadata_proxy: bool
    ha_conntrackd_enabled: bool
    ha_conntrackd_group: int
    ha_vrrp_advert_int: int
    handle_internal_only_routers: bool
    host: str
    interface_driver: str
    ipv6_gateway: str
    max_rtr_adv_interval: int
    metadata_port: int
    metadata_proxy_group: str
    metadata_proxy_user: str
    min_rtr_adv_interval: int
    ovs_use_veth: bool
    radvd_user: str
    rpc_response_max_timeout: int
    state_path: str

    # Those of the libraries.
    default_config_dirs: list[str]
    default_config_files: list[str]
    log_config_append: str | None
    log_dir: str | None
    log_file: str | None
    rpc_response_timeout: int
    use_journal: bool

    mutate_config_files: Callable[[], object]

    def __getitem__(self, name: str) -> Any: ...

    def __iter__(self) -> Iterator[str]: ...


def for_library(conf: Conf) -> Any:
    """The object as oslo.config's, to hand to a library or to register options on."""
    return conf
