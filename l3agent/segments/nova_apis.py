"""The REST APIs of Nova and Placement."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from l3agent.segments.rest import ApiError, Rest

# The first in which a hypervisor's id is the UUID of its resource provider.
_NOVA_VERSION = "2.53"
# The first that lets all of an inventory be reserved.
_PLACEMENT_VERSION = "1.26"
_IPV4_ADDRESS = "IPV4_ADDRESS"
_ATTEMPTS = 5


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
    """Nova's REST API."""

    def __init__(self, adapter: Any) -> None:
        self._rest = Rest("Nova", adapter, microversion=_NOVA_VERSION)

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


class _Provider(Struct):
    uuid: str
    name: str


class _Aggregates(Struct):
    aggregates: set[str]
    resource_provider_generation: int


class _Inventories(Struct):
    inventories: dict[str, Any]
    resource_provider_generation: int


class PlacementApi:
    """Placement's REST API."""

    def __init__(self, adapter: Any, **options: Any) -> None:
        self._rest = Rest("Placement", adapter, microversion=_PLACEMENT_VERSION, **options)

    def providers(self, **filters: object) -> dict[str, str]:
        """Names by UUID."""
        providers = self._rest.collect("/resource_providers", "resource_providers", _Provider, **filters)
        return {provider.uuid: provider.name for provider in providers}

    def aggregates_of(self, provider: str) -> set[str] | None:
        """None if there is no such provider."""
        reply = self._rest.find(f"/resource_providers/{provider}/aggregates", _Aggregates)
        return reply.aggregates if reply else None

    def has_address_inventory(self, provider: str) -> bool:
        reply = self._rest.find(f"/resource_providers/{provider}/inventories", _Inventories)
        return reply is not None and _IPV4_ADDRESS in reply.inventories

    def create_provider(self, uuid: str, name: str) -> None:
        try:
            self._rest.request("POST", "/resource_providers", {"uuid": uuid, "name": name})
        except ApiError as error:
            if error.status != 409 or self.aggregates_of(uuid) is None:
                raise

    def change_aggregates(self, provider: str, change: Callable[[set[str]], set[str]]) -> None:
        path = f"/resource_providers/{provider}/aggregates"

        def changed() -> dict[str, object] | None:
            now = self._rest.get(path, _Aggregates)
            wanted = change(now.aggregates)
            if wanted == now.aggregates:
                return None
            return {
                "aggregates": sorted(wanted),
                "resource_provider_generation": now.resource_provider_generation,
            }

        self._replace(path, changed)

    def add_address_inventory(self, provider: str, total: int, reserved: int) -> None:
        path = f"/resource_providers/{provider}/inventories"

        def changed() -> dict[str, object] | None:
            now = self._rest.get(path, _Inventories)
            if _IPV4_ADDRESS in now.inventories:
                return None
            inventory = {"total": total, "reserved": reserved, "max_unit": 1}
            return {
                "inventories": {**now.inventories, _IPV4_ADDRESS: inventory},
                "resource_provider_generation": now.resource_provider_generation,
            }

        self._replace(path, changed)

    def _replace(self, path: str, changed: Callable[[], object]) -> None:
        """Read, change and write, again if the provider's generation has moved on meanwhile."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if (body := changed()) is not None:
                    self._rest.request("PUT", path, body)
                return
            except ApiError as error:
                if error.status != 409 or not attempts_left:
                    raise
