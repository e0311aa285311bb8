"""What the privileged process takes from the config files. Callers can never hand it a path or a user."""

from typing import Literal

from l3agent.model.values import IP, Value


class OvsSettings(Value, frozen=True):
    bridge: str = "br-int"
    connection: str = "tcp:127.0.0.1:6640"
    timeout: int = 10
    use_veth: bool = False
    datapath_type: str = "system"
    ssl_key_file: str | None = None
    ssl_cert_file: str | None = None
    ssl_ca_cert_file: str | None = None


class ConntrackdSettings(Value, frozen=True):
    ipv4_mcast_addr: str = "225.0.0.50"
    group: int = 3780
    hashsize: int = 32768
    hashlimit: int = 131072
    unix_backlog: int = 20
    socketbuffersize: int = 262142
    socketbuffersize_max_grown: int = 655355
    sndsocketbuffer: int = 24985600
    rcvsocketbuffer: int = 24985600


class VrrpSettings(Value, frozen=True):
    confs_path: str
    auth_type: Literal["PASS", "AH"] = "PASS"
    auth_password: str | None = None
    advert_int: int = 2
    # Seconds, below 1. It needs VRRP version 3, which a stock member does not speak.
    fast_advert_int: float | None = None
    health_check_interval: int = 0
    conntrackd: ConntrackdSettings | None = None

    @property
    def interval(self) -> float:
        """Seconds between adverts. Version 3 counts in hundredths."""
        return max(round(self.fast_advert_int, 2), 0.01) if self.fast_advert_int else self.advert_int


class RadvdSettings(Value, frozen=True):
    confs_path: str
    user: str
    min_interval: int = 30
    max_interval: int = 100


class RateLimitSettings(Value, frozen=True):
    ip_version: Literal[4, 6] = 4
    base_window_duration: int = 10
    base_query_rate_limit: int = 10
    burst_window_duration: int = 10
    burst_query_rate_limit: int = 10


class MetadataSettings(Value, frozen=True):
    socket: str
    user: str
    group: str
    ipv6_address: IP
    port: int = 9697
    shards: int = 8
    # False leaves a dead shard to its routers' next check, which the agent then learns of.
    respawn_at_once: bool = True
    rate_limit: RateLimitSettings | None = None
    timeout_connect: int = 30
    timeout_http_request: int = 30
    timeout_http_keep_alive: int = 30
    timeout_client: int = 32
    timeout_server: int = 32


class IpsecSettings(Value, frozen=True):
    confs_path: str
    # strongSwan's own settings, which each router gets a copy of.
    default_config_area: str = "/etc/strongswan.d"
    in_use: bool = False
    # The stock agent ran that, and would again.
    replaces_libreswan: bool = False


class DataplaneSettings(Value, frozen=True):
    """Users and groups are names or numbers."""

    state_path: str
    external_pids: str
    interface_driver: Literal["openvswitch", "linuxbridge"]
    ovs: OvsSettings
    vrrp: VrrpSettings
    adverts: RadvdSettings
    metadata: MetadataSettings
    ipsec: IpsecSettings
    kill_scripts_path: str | None = None
    keeper_path: str | None = None

    @property
    def own_path(self) -> str:
        """Where those of the daemons' files are that the stock agent does not know."""
        return f"{self.keeper_path or self.state_path}/l3agent"


def under(state_path: str, *, user: str = "root", group: str = "root") -> DataplaneSettings:
    """The stock defaults for a host without Open vSwitch, as the demo and tests use."""
    return DataplaneSettings(
        state_path=state_path,
        external_pids=f"{state_path}/external/pids",
        interface_driver="linuxbridge",
        ovs=OvsSettings(),
        vrrp=VrrpSettings(f"{state_path}/ha_confs"),
        adverts=RadvdSettings(f"{state_path}/ra", user),
        metadata=MetadataSettings(f"{state_path}/metadata_proxy", user, group, IP("fe80::a9fe:a9fe")),
        ipsec=IpsecSettings(f"{state_path}/ipsec"),
    )
