"""The parts of a router that a host can have, and their namespaces. The names are the stock agent's."""

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple, Self

_QROUTER, _SNAT, _FIP = "qrouter-", "snat-", "fip-"
PATTERN = re.compile(rf"(?:{_QROUTER}|{_SNAT}|{_FIP})[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}")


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


class NamespaceId(str):
    """The names of our network namespaces. They are the stock agent's.

    Made from text, it is checked. The named constructors take an id that has been.
    """

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        if not PATTERN.fullmatch(text):
            raise ValueError(f"{text[:60]!r} is not the name of a router's namespace")
        return str.__new__(cls, text)

    @classmethod
    def qrouter(cls, router_id: str) -> Self:
        return str.__new__(cls, _QROUTER + router_id)

    @classmethod
    def snat(cls, router_id: str) -> Self:
        return str.__new__(cls, _SNAT + router_id)

    @classmethod
    def fip(cls, network_id: str) -> Self:
        return str.__new__(cls, _FIP + network_id)

    @classmethod
    def of(cls, router_id: str, component: ComponentType) -> Self:
        return cls.snat(router_id) if component is ComponentType.CENTRALIZED else cls.qrouter(router_id)

    @classmethod
    def among(cls, names: Iterable[str]) -> list[Self]:
        """The names among these that are of our namespaces."""
        return [str.__new__(cls, name) for name in names if PATTERN.fullmatch(name)]

    @property
    def owner_id(self) -> str:
        """The router's id, or for `fip-` the external network's."""
        return self.partition("-")[2]

    @property
    def is_qrouter(self) -> bool:
        return self.startswith(_QROUTER)

    @property
    def is_fip(self) -> bool:
        return self.startswith(_FIP)

    @property
    def queried_types(self) -> tuple[ComponentType, ...]:
        """The queries whose answer can put a component into a router's namespace of this name."""
        return QUERIED_TYPES if self.is_qrouter else (ComponentType.CENTRALIZED,)
