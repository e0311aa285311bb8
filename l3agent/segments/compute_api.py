"""Nova's REST API."""

from typing import Any

from msgspec import Struct

from l3agent.segments.rest import Rest

# The first in which a hypervisor's id is the UUID of its resource provider.
_MICROVERSION = "2.53"


class Aggregate(Struct, frozen=True):
    id: int
    uuid: str
    name: str
    hosts: frozenset[str] = frozenset()


class Service(Struct, frozen=True):
    host: str


class Hypervisor(Struct, frozen=True):
    id: str
    service: Service
    hypervisor_type: str = ""
    state: str = "up"
    status: str = "enabled"


class Compute:
    def __init__(self, adapter: Any) -> None:
        self._rest = Rest("Nova", adapter, microversion=_MICROVERSION)

    def aggregates(self) -> list[Aggregate]:
        return self._rest.collect("/os-aggregates", "aggregates", Aggregate)

    def hypervisors(self) -> list[Hypervisor]:
        """Without bare-metal nodes, whose wiring is not that of the host that manages them."""
        hypervisors = self._rest.collect("/os-hypervisors/detail", "hypervisors", Hypervisor)
        return [hypervisor for hypervisor in hypervisors if hypervisor.hypervisor_type != "ironic"]

    def create_aggregate(self, name: str) -> Aggregate:
        reply = self._rest.request("POST", "/os-aggregates", {"aggregate": {"name": name}})
        return self._rest.parse(reply, dict[str, Aggregate], "/os-aggregates")["aggregate"]

    def add_host(self, aggregate: Aggregate, host: str) -> None:
        self._rest.request("POST", f"/os-aggregates/{aggregate.id}/action", {"add_host": {"host": host}})

    def remove_host(self, aggregate: Aggregate, host: str) -> None:
        self._rest.request("POST", f"/os-aggregates/{aggregate.id}/action", {"remove_host": {"host": host}})
