"""What the agent keeps for each namespace."""

import dataclasses
from typing import Any

from l3agent.agent.core.link_pairs import LinkPairs
from l3agent.agent.core.pacing import Priority
from l3agent.agent.workers.decider import Decision
from l3agent.model.components import ComponentKey, ComponentType
from l3agent.model.left_out import LeftOut
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import Port
from l3agent.model.router_info import RouterInfo
from l3agent.state.namespace import Job, Namespace


@dataclasses.dataclass(frozen=True, eq=False)
class TrackedComponent:
    """The server's last good answer for one component of a router."""

    type: ComponentType
    info: RouterInfo
    # The ids whose messages have it fetched again.
    references: frozenset[str] = frozenset()
    # The dict as it came, kept only while a third-party extension is loaded.
    raw: Any = None
    # Of the fetch that brought it. 0 if it was restored from a file.
    serial: int = 0
    fetched_at: float | None = None
    # About how many objects the host needs for it.
    size: int = 0

    @property
    def router_id(self) -> str:
        return self.info.router.id

    @property
    def key(self) -> ComponentKey:
        return ComponentKey(self.router_id, self.type.queried_as)

    @property
    def is_restored(self) -> bool:
        return not self.serial

    def says_the_same_as(self, later: "TrackedComponent") -> bool:
        is_same = self.type is later.type and self.info == later.info and self.raw == later.raw
        return is_same and not self.is_restored


@dataclasses.dataclass(eq=False)
class Slot:
    name: NamespaceId
    # How urgently it needs a pass now. None if it does not.
    due: Priority | None = None
    request_id: str | None = None
    in_pass: bool = False
    # The last decision that could be made, and why a later one could not.
    decision: Decision | None = None
    decision_error: str | None = None
    # What was last programmed without a failure. A difference from it is drift.
    applied: Namespace | None = None
    applied_at: float | None = None
    errors: tuple[str, ...] = ()
    failed_passes: int = 0
    # What the kernel did not take in the last pass.
    refused: tuple[LeftOut, ...] = ()
    # In how many passes in a row the dataplane's process has ended, and the job that is blamed for it.
    crashes: int = 0
    set_aside: Job | None = None

    @property
    def wanted(self) -> Namespace | None:
        return self.decision.wanted if self.decision else None

    @property
    def left_out(self) -> tuple[LeftOut, ...]:
        return (*(self.wanted.left_out if self.wanted else ()), *self.refused)


@dataclasses.dataclass(eq=False)
class RouterSlot(Slot):
    component: TrackedComponent | None = None
    # It was found on the host, and these queries have yet to be answered. Until then it stays as it is.
    unanswered: set[ComponentType] = dataclasses.field(default_factory=set)
    fip: "FipSlot | None" = None
    # Whether the namespace is an HA router's active member. None until known.
    primary: bool | None = None
    # Its keepalived waits for the L2 agent to wire the HA port.
    unwired: bool = False


@dataclasses.dataclass(eq=False)
class FipSlot(Slot):
    """A `fip-` namespace. It is wanted while it has members."""

    members: dict[RouterSlot, None] = dataclasses.field(default_factory=dict)
    agent_gateway: Port | None = None
    # The serial of the fetch that told of the port: the newest wins.
    gateway_serial: int = 0
    pairs: LinkPairs = dataclasses.field(default_factory=LinkPairs)
