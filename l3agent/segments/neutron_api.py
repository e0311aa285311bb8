"""Reading from Neutron's REST API."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from l3agent.errors import ConfigError, L3AgentError
from l3agent.segments.model import FloatingIp, InstancePort, Segment, SegmentSubnet
from l3agent.segments.rest import ApiError, Rest

S = TypeVar("S", bound=Struct)

_MAPPINGS = ("bridge_mappings", "interface_mappings", "device_mappings")
_OVN_MAPPINGS = "bridge-mappings"
# More would make a URL too long.
_IDS_IN_A_QUERY = 100
# Too long for Neutron's database, so no project has it, and nothing could be made for it.
_NO_PROJECT = "0" * 256


class _Id(Struct):
    id: str


class _Named(Struct):
    id: str
    name: str | None = None


class _Router(Struct):
    id: str
    distributed: bool | None = None


class _Provider(Struct, rename={"physical_network": "provider:physical_network"}):
    physical_network: str | None = None


class _Network(_Provider, kw_only=True):
    id: str
    segments: list[_Provider] = []


class _PoolUsage(Struct):
    total_ips_in_allocation_pool: int
    used_ips_in_allocation_pool: int


class SubnetUsage(Struct):
    subnet_id: str
    total_ips: int
    used_ips: int
    ip_availability_details: _PoolUsage | None = None

    @property
    def free(self) -> int:
        """Exact with the details. Without, too low by the addresses in use outside the pools."""
        if pools := self.ip_availability_details:
            return pools.total_ips_in_allocation_pool - pools.used_ips_in_allocation_pool
        return self.total_ips - self.used_ips


class _NetworkUsage(Struct):
    subnet_ip_availability: list[SubnetUsage]


class NetworkAgent(Struct, frozen=True):
    host: str
    agent_type: str
    alive: bool = True
    admin_state_up: bool = True
    configurations: dict[str, Any] = {}

    @property
    def physical_networks(self) -> set[str] | None:
        """None for an agent that does not connect hosts to physical networks."""
        if _OVN_MAPPINGS in self.configurations:
            pairs = str(self.configurations[_OVN_MAPPINGS]).split(",")
            return {pair.partition(":")[0].strip() for pair in pairs if pair}
        mappings = [self.configurations[key] for key in _MAPPINGS if key in self.configurations]
        return {name for mapping in mappings for name in mapping} if mappings else None


def _fields(kind: type[Struct]) -> list[str]:
    return [field.encode_name for field in msgspec.structs.fields(kind)]


class Neutron:
    def __init__(self, rest: Rest) -> None:
        self._rest = rest

    def _collect(self, collection: str, kind: type[S], **filters: object) -> list[S]:
        return self._rest.collect(f"/{collection}", collection, kind, fields=_fields(kind), **filters)

    def why_partial(self) -> str | None:
        """Why these credentials may not see every project's resources. None if they do.

        Neutron leaves things out of a list without a word, in two ways. Its queries keep to the caller's
        project unless it counts the caller as an administrator, and then its policy drops all that the
        token's scope does not fit.
        """
        try:
            # The one read that asks for an administrator whatever the policy and the quota driver are.
            # It then refuses the field, with status 400.
            self._rest.request("GET", f"/auto-allocated-topology/{_NO_PROJECT}", query={"fields": "id"})
        except ApiError as error:
            if error.status in (403, 404):
                return "Neutron does not take these credentials for an administrator's"
            if error.status != 400:
                raise L3AgentError(str(error).replace(_NO_PROJECT, "0...")) from None
        if not self._rest.get("/agents?fields=id&limit=1", list[_Id], "agents"):
            return (
                "Neutron shows these credentials no agent, as for a token of the system's or a domain's scope"
            )
        return None

    def has_segments(self) -> bool:
        return self._rest.find("/extensions/segment", object) is not None

    def subnets(self, **filters: object) -> list[SegmentSubnet]:
        subnets = self._rest.collect(
            "/subnets", "subnets", dict[str, Any], fields=_fields(SegmentSubnet), **filters
        )
        # Policy hides the field without an error, and every network would then look unrouted.
        if any("segment_id" not in subnet for subnet in subnets) and self.has_segments():
            raise ConfigError("Neutron hides subnets' segment_id from this user: use an administrator")
        return [self._rest.parse(subnet, SegmentSubnet, "/subnets") for subnet in subnets]

    def physical_networks(self) -> dict[str, set[str]]:
        """By network, those of which a host needs one. An overlay network is left out."""
        found = {
            n.id: [each.physical_network for each in n.segments or [n]]
            for n in self._collect("networks", _Network)
        }
        return {id: set(filter(None, names)) for id, names in found.items() if all(names)}

    def segments(self, **filters: object) -> list[Segment]:
        return self._collect("segments", Segment, **filters)

    def ports(self, **filters: object) -> list[InstancePort]:
        return self._collect("ports", InstancePort, **filters)

    def _by_id(self, collection: str, kind: type[S], ids: Iterable[str]) -> list[S]:
        wanted = sorted(set(ids))
        parts = (wanted[start : start + _IDS_IN_A_QUERY] for start in range(0, len(wanted), _IDS_IN_A_QUERY))
        return [each for part in parts for each in self._collect(collection, kind, id=part)]

    def port_hosts(self, ids: Iterable[str]) -> dict[str, str]:
        return {port.id: port.host for port in self._by_id("ports", InstancePort, ids) if port.host}

    def distributed_routers(self, among: Iterable[str]) -> set[str]:
        return {router.id for router in self._by_id("routers", _Router, among) if router.distributed}

    def floating_ips(self, **filters: object) -> list[FloatingIp]:
        """Those that are in use. Without a router plugin there are none."""
        try:
            return [ip for ip in self._collect("floatingips", FloatingIp, **filters) if ip.router_id]
        except ApiError as error:
            if error.status == 404:
                return []
            raise

    def names(self, collection: str, ids: Iterable[str]) -> dict[str, str]:
        return {each.id: each.name for each in self._by_id(collection, _Named, ids) if each.name}

    def agents(self) -> list[NetworkAgent]:
        return self._rest.collect("/agents", "agents", NetworkAgent)

    def router_hosts(self, router_id: str) -> list[str]:
        """Empty if the router is gone, or is of a backend that has no L3 agents."""
        agents = self._rest.find(f"/routers/{router_id}/l3-agents", list[NetworkAgent], "agents")
        return sorted(agent.host for agent in agents or () if agent.agent_type == "L3 agent")

    def default_networks(self, project_id: str, auto_allocate: bool) -> set[str]:
        """The networks that Nova chooses from when a boot names none."""
        ready = {"admin_state_up": True} if auto_allocate else {}
        own = self._collect("networks", _Id, project_id=project_id, shared=False, **ready)
        return {network.id for network in (*own, *self._collect("networks", _Id, shared=True))}

    def usage(self, network_id: str) -> dict[str, SubnetUsage] | None:
        """By subnet. None if the extension is off, or closed to this user."""
        try:
            path = f"/network-ip-availabilities/{network_id}"
            reply = self._rest.get(path, _NetworkUsage, "network_ip_availability")
        except ApiError as error:
            if error.status in (403, 404):
                return None
            raise
        return {usage.subnet_id: usage for usage in reply.subnet_ip_availability}

    def free_addresses(
        self, subnets: Iterable[SegmentSubnet], usage: dict[str, SubnetUsage] | None
    ) -> dict[str, int]:
        """Unused pool addresses by subnet. A zero is always exact."""
        free = {}
        for subnet in subnets:
            if not subnet.allocation_pools:
                free[subnet.id] = 0
            elif counts := (usage or {}).get(subnet.id):
                exact = counts.ip_availability_details is not None
                free[subnet.id] = counts.free if exact or counts.free > 0 else self._count_free(subnet)
        return free

    def _count_free(self, subnet: SegmentSubnet) -> int:
        ports = self.ports(fixed_ips=f"subnet_id={subnet.id}")
        used = (ip.ip_address for port in ports for ip in port.fixed_ips if ip.subnet_id == subnet.id)
        return subnet.pool_size - sum(any(pool.holds(ip) for pool in subnet.allocation_pools) for ip in used)
