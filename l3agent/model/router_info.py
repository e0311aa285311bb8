"""Everything that a component decides from: the host's settings, and the server's data for one router."""

import enum
from typing import Literal

from l3agent.model.objects import ConntrackHelper, PortForwarding, QosPolicy
from l3agent.model.router import Neighbour, Port, Router
from l3agent.model.values import IP, Value

AgentMode = Literal["legacy", "dvr", "dvr_snat", "dvr_no_external"]


class ComponentType(enum.StrEnum):
    LEGACY = "legacy"
    CENTRALIZED = "centralized"
    DISTRIBUTED = "distributed"

    @property
    def side(self) -> "Side":
        return Side.DISTRIBUTED if self is ComponentType.DISTRIBUTED else Side.CENTRALIZED


class Side(enum.StrEnum):
    """How the server is asked: legacy routers count as centralized."""

    CENTRALIZED = "centralized"
    DISTRIBUTED = "distributed"


class MetadataRedirect(Value, frozen=True):
    ipv4_address: IP
    ipv6_address: IP
    port: int
    mark: int


class HostSettings(Value, frozen=True):
    name: str
    mode: AgentMode
    extensions: frozenset[str] = frozenset()
    ipv6_gateway: IP | None = None
    metadata: MetadataRedirect | None = None
    # Whether haproxy serves the redirect. Without it, requests are dropped in the router.
    metadata_proxy: bool = False
    external_ingress_mark: int = 0x2
    random_fully: bool = True
    internal_only_routers: bool = True


class PublishedAddress(Value, frozen=True):
    """An NDP proxy, with the place of its port."""

    ip_address: IP
    host: str | None
    host_has_external: bool


class RouterInfo(Value, frozen=True):
    """One router, with what takes further calls to learn. None means unknown: keep what the host has."""

    router: Router
    agent_gateway: Port | None = None
    # By subnet id. A subnet that is not listed is unknown.
    neighbours: dict[str, tuple[Neighbour, ...]] = {}  # noqa: RUF012 (msgspec copies it)
    port_forwardings: tuple[PortForwarding, ...] | None = ()
    qos_policies: tuple[QosPolicy, ...] | None = ()
    conntrack_helpers: tuple[ConntrackHelper, ...] | None = ()
    ndp_proxies: tuple[PublishedAddress, ...] | None = ()
