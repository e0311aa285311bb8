"""The host's settings that routers are decided from."""

from typing import Literal

from l3agent.model.agent_modes import AgentMode
from l3agent.model.values import IP, Cidr, Value

FirewallVerdicts = Literal["stock", "full"]


class MetadataRedirect(Value, frozen=True):
    ipv4_address: IP
    ipv6_address: IP
    port: int
    mark: int


class HostSettings(Value, frozen=True):
    name: str
    mode: AgentMode
    # `[agent] extensions`
    extensions: tuple[str, ...] = ()
    ipv6_gateway: IP | None = None
    metadata: MetadataRedirect | None = None
    # Whether haproxy serves the redirect. Without it, requests are dropped in the router.
    metadata_proxy: bool = False
    external_ingress_mark: int = 0x2
    random_fully: bool = True
    internal_only_routers: bool = True
    max_forwarded_ports: int = 8192
    # IPv4 prefixes that do not overlap.
    trusted_external_sources: tuple[Cidr, ...] = ()
    first_conntrackd_port: int = 3780
    firewall_verdicts: FirewallVerdicts = "full"
    # A second, and at once: packets for each port, direction, family and verdict; a router's connections.
    log_rate: int = 100
    log_burst: int = 25
    # 0 is no limit.
    max_connections_per_address: int = 0
    max_new_connections_per_second: int = 0
    traffic_counters: bool = False
