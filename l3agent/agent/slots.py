"""What the agent keeps for each namespace."""

import dataclasses
import time
from typing import Any

from l3agent.agent.link_pairs import LinkPairs
from l3agent.agent.pacing import Priority
from l3agent.model.router import Port
from l3agent.model.router_info import ComponentType, RouterInfo, Side
from l3agent.state.namespace import Namespace


@dataclasses.dataclass(frozen=True, eq=False)
class Component:
    """The server's last good word on one (router id, kind)."""

    kind: ComponentType
    facts: RouterInfo
    # The dict as it came, kept only while a third-party extension is loaded.
    raw: Any = None
    fetched_at: float = dataclasses.field(default_factory=time.time)

    @property
    def router_id(self) -> str:
        return self.facts.router.id


def namespace_of(router_id: str, kind: ComponentType) -> str:
    return f"snat-{router_id}" if kind is ComponentType.CENTRALIZED else f"qrouter-{router_id}"


def sides_of(namespace: str) -> set[Side]:
    """The sides whose component could live in a namespace of this name."""
    return {Side.CENTRALIZED} if namespace.startswith("snat-") else set(Side)


@dataclasses.dataclass(eq=False)
class Slot:
    name: str
    # When and how urgently it is next compared with the host. None: not until more is known.
    due: float | None = None
    priority: Priority = Priority.BACKGROUND
    request_id: str | None = None
    # The last decision that could be made, and what it was made from.
    wanted: Namespace | None = None
    decided_from: tuple[object, ...] = ()
    decision_error: str | None = None
    # What was last programmed without an error. A difference from it is drift.
    applied: Namespace | None = None
    applied_at: float | None = None
    errors: tuple[str, ...] = ()
    failures: int = 0

    def wake(self, priority: Priority, due: float = 0, request_id: str | None = None) -> None:
        self.priority = priority if self.due is None else min(self.priority, priority)
        self.due = due if self.due is None else min(self.due, due)
        self.request_id = request_id or self.request_id


@dataclasses.dataclass(eq=False)
class RouterSlot(Slot):
    component: Component | None = None
    # Found on the host, with no word yet from these sides. Until they answer, it stays as it is.
    unanswered: set[Side] = dataclasses.field(default_factory=set)
    # The `fip-` namespace that the component uses.
    floating: "FloatingSlot | None" = None
    # For an HA component, whether it is the active member. None until known.
    primary: bool | None = None


@dataclasses.dataclass(eq=False)
class FloatingSlot(Slot):
    """It is wanted while it has members."""

    members: set[RouterSlot] = dataclasses.field(default_factory=set)
    agent_gateway: Port | None = None
    # The serial of the fetch that told of the port: the newest wins.
    heard: int = 0
    pairs: LinkPairs = dataclasses.field(default_factory=LinkPairs)
