"""All that the server has said of one router, for one of its components."""

from typing import Any

from l3agent.model.router import Neighbour, Port, Router
from l3agent.model.values import Value


class RouterInfo(Value, frozen=True):
    """The router, with what takes further calls to learn. What is missing is unknown, not empty."""

    router: Router
    agent_gateway: Port | None = None
    # By subnet id.
    neighbours: dict[str, tuple[Neighbour, ...]] = {}  # noqa: RUF012 (msgspec copies it)
    # By the name of the feature that fetched it.
    features: dict[str, Any] = {}  # noqa: RUF012

    @property
    def neighbour_count(self) -> int:
        return sum(map(len, self.neighbours.values()))

    @property
    def size(self) -> int:
        """About how many kernel objects it takes, without its features."""
        router, neighbours = self.router, self.neighbour_count
        return (
            10 * len(router.all_interfaces) + len(router.floating_ips) + len(router.routes) + neighbours // 4
        )
