"""The parts of a router that a host can have."""

import enum
from typing import NamedTuple


class ComponentType(enum.StrEnum):
    LEGACY = "legacy"
    CENTRALIZED = "centralized"
    DISTRIBUTED = "distributed"

    @property
    def queried_as(self) -> "ComponentType":
        """Legacy routers are scheduled as centralized components are, and share their RPC methods."""
        return self if self is ComponentType.DISTRIBUTED else ComponentType.CENTRALIZED


# Those that have queries and notifications of their own.
QUERIED_TYPES = (ComponentType.CENTRALIZED, ComponentType.DISTRIBUTED)


class ComponentKey(NamedTuple):
    """What the server is asked about. `type` is one of QUERIED_TYPES."""

    router_id: str
    type: ComponentType


def both_components(router_ids: list[str]) -> list[ComponentKey]:
    return [ComponentKey(router_id, queried) for router_id in router_ids for queried in QUERIED_TYPES]
