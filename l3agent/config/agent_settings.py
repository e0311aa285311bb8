"""What the agent's loop takes from the config files. Times are in seconds."""

from l3agent.model.host import HostSettings
from l3agent.model.values import Value


class HeartbeatSettings(Value, frozen=True):
    # 0 sends only the first.
    interval: float
    availability_zone: str
    interface_driver: str
    log_agent_heartbeats: bool


class NetworkLogSettings(Value, frozen=True):
    # None for the journal or syslog.
    path: str | None
    use_journal: bool


class AgentSettings(Value, frozen=True):
    host: HostSettings
    heartbeat: HeartbeatSettings
    state_path: str
    sync_batch_size: int
    # 0 is off.
    resync_interval: float
    drift_check_interval: float
    agent_gateway_port_grace: float
    vrrp_advert_interval: float
    stuck_after: float
    exit_if_a_daemon_dies: bool
    cleanup_on_shutdown: bool
    metrics_address: str
    metrics_port: int | None
    traffic_metrics: bool = False
    # The interval is at least this for each namespace, so that a large host checks no more often than that.
    drift_check_spacing: float = 0
    ovs_use_veth: bool = False
    # None if no extension writes to it.
    network_log: NetworkLogSettings | None = None
