"""What the agent keeps for each namespace, which of them are due for a pass, and what observers learn."""

import dataclasses
import enum
import zlib
from typing import Any, Literal

from neutron_lib import constants

from l3agent.agent.decider import Decision
from l3agent.errors import L3AgentError
from l3agent.loop import Loop, Timer
from l3agent.model.components import ComponentKey, ComponentType, NamespaceId
from l3agent.model.router import Port, RouterInfo
from l3agent.model.values import IP, Cidr, LeftOut
from l3agent.state.namespace import Job, Namespace, Outcome
from l3agent.state.network import device_name

_POOL = Cidr(constants.DVR_FIP_LL_CIDR)
_PAIRS = 2**_POOL.host_bits // 2
Contact = Literal["registered", "revived", "reconnected"]


class Priority(enum.IntEnum):
    NOTIFIED = 0
    REPAIR = 1
    SYNC = 2
    BACKGROUND = 3


class LinkPairs:
    """The /31 of each router's veth pair into `fip-`. The kernel is the record: there is no file to trust.

    For one `fip-` namespace.
    """

    def __init__(self) -> None:
        self._by_device: dict[str, Cidr] = {}
        self._taken: set[Cidr] = set()

    def adopt(self, found: dict[str, Cidr]) -> None:
        for device, pair in found.items():
            if _POOL.holds(pair.ip) and pair not in self._taken and device not in self._by_device:
                self._by_device[device] = pair
                self._taken.add(pair)

    def of(self, router_id: str) -> Cidr:
        device = device_name("fpr", router_id)
        if device not in self._by_device:
            # Starting from the id gives a router the same pair again after a reboot, as a rule.
            start, first = zlib.crc32(router_id.encode()), _POOL.ip.number
            numbers = (first + (start + step) % _PAIRS * 2 for step in range(_PAIRS))
            pairs = (IP.from_bytes(number.to_bytes(4)).with_length(31) for number in numbers)
            free = next((pair for pair in pairs if pair not in self._taken), None)
            if free is None:
                raise L3AgentError(f"the external network already has {_PAIRS} routers on this host")
            self.adopt({device: free})
        return self._by_device[device]

    def release(self, router_id: str) -> bool:
        pair = self._by_device.pop(device_name("fpr", router_id), None)
        if pair:
            self._taken.discard(pair)
        return pair is not None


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


class DueSlots:
    """Which namespaces need a pass, now or later."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # In the order of their arrival.
        self.by_priority: dict[Priority, dict[Slot, None]] = {priority: {} for priority in Priority}
        self._timers: dict[Slot, Timer] = {}

    def wake(self, slot: Slot, priority: Priority, request_id: str | None = None) -> None:
        slot.request_id = request_id or slot.request_id
        if slot.due is None or priority < slot.due:
            self.remove(slot)
            slot.due = priority
            self.by_priority[priority][slot] = None

    def wake_later(self, slot: Slot, priority: Priority, delay: float) -> None:
        """Any earlier pass takes the place of this one."""
        if slot.due is None:
            self.remove(slot)
            self._timers[slot] = Timer(self._loop, lambda: self.wake(slot, priority))
            self._timers[slot].start(delay)

    def remove(self, slot: Slot) -> None:
        if slot.due is not None:
            del self.by_priority[slot.due][slot]
            slot.due = None
        if timer := self._timers.pop(slot, None):
            timer.cancel()
            # It stays on the loop's heap until its time, and must not keep the router's data alive.
            timer.callback = tuple

    def backlog(self) -> int:
        """How many wait for more than a routine check."""
        return sum(len(slots) for p, slots in self.by_priority.items() if p < Priority.BACKGROUND)


@dataclasses.dataclass(frozen=True)
class Reconciled:
    """One pass over a namespace."""

    slot: Slot
    job: Job
    outcome: Outcome
    # What the job was decided from. None for a removal, a `fip-` namespace, and a last good state.
    component: TrackedComponent | None
    # The same state was programmed before, so any change is a repair.
    is_check: bool
    # Its share of its batch.
    seconds: float


class Observer:
    """What the agent's parts can learn of each other's work.

    Status reports, extensions and metrics listen here. The methods run on the loop, and must not wait.
    """

    def fetched(self, seconds: float, failures: int) -> None:
        """One batch has been fetched."""

    def contact_made(self, contact: Contact) -> None:
        """The server has answered a heartbeat: the first, one after it gave the agent up, or one after a gap."""

    def protocol_changed(self) -> None:
        """The server has been found to have the plugin, or to lack it."""

    def may_remove(self, slot: Slot) -> bool:
        """A namespace is about to go. An observer that says no must wake the slot soon."""
        return True

    def reconciled(self, done: Reconciled) -> None: ...

    def ha_role_heard(self, slot: RouterSlot, changed: bool) -> None:
        """Without a change, the member has heard a rival."""
