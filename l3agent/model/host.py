"""The host's settings that routers are decided from."""

from l3agent.model.agent_modes import AgentMode
from l3agent.model.values import IP, Cidr, Value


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
    # IPv4 prefixes that do not overlap.
    trusted_external_sources: tuple[Cidr, ...] = ()
    # The external networks whose addresses this host announces, each with the host's device on it.
    announced_networks: tuple[tuple[str, str], ...] = ()

    def announced_device(self, network_id: str) -> str | None:
        return dict(self.announced_networks).get(network_id)
