"""The components that this host has, by their namespaces, and which namespaces are due for a pass."""

import dataclasses
import enum
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.agent.decider import Decision
from l3agent.errors import L3AgentError
from l3agent.loop import Loop, Timer
from l3agent.model.components import ComponentKey, ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.router import ArpUpdate, Port, RouterInfo
from l3agent.model.values import IP, Cidr, LeftOut
from l3agent.routers.distributed import external_network
from l3agent.state.dataplane import Survey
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
    """The /31 of each router's veth pair into one `fip-`. The kernel is the record, and not a file."""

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
    # The `fetched_at` of the last notification's answer, if that changed nothing.
    named_in_vain_at: float | None = None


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
        """Have a namespace fall due after a delay. Any earlier pass takes the place of this one."""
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
        """The server has answered the first heartbeat, or one after it gave us up, or one after a gap."""

    def agent_updated(self) -> None:
        """An operator has enabled or disabled this agent."""

    def protocol_changed(self) -> None:
        """The server has been found to have the plugin, or to lack it."""

    def may_remove(self, slot: Slot) -> bool:
        """A namespace is about to go. An observer that says no must wake the slot soon."""
        return True

    def reconciled(self, done: Reconciled) -> None: ...

    def ha_role_heard(self, slot: RouterSlot, changed: bool) -> None:
        """An HA member has told its role. If that is no change, it has heard a rival."""


def with_neighbour(info: RouterInfo, update: ArpUpdate, present: bool) -> RouterInfo:
    """Apply an ARP update. An address may have a new owner when its old one's removal arrives."""
    subnet, neighbour = update.arp_table.subnet_id, update.neighbour
    known = info.neighbours.get(subnet)
    if known is None or neighbour is None or update.router_id != info.router.id:
        return info
    claims = [entry for entry in known if entry.ip_address == neighbour.ip_address]
    if present and claims != [neighbour]:
        now = (*(entry for entry in known if entry.ip_address != neighbour.ip_address), neighbour)
    elif not present and neighbour in claims:
        now = tuple(entry for entry in known if entry != neighbour)
    else:
        return info
    return replace(info, neighbours=info.neighbours | {subnet: now})


class Tracker:
    """The components of this host. Each change wakes the namespaces that it concerns."""

    def __init__(self, host: HostSettings, due: DueSlots) -> None:
        self.host, self._due = host, due
        self.routers: dict[NamespaceId, RouterSlot] = {}
        self.fips: dict[NamespaceId, FipSlot] = {}
        # The last fetch's error, for each component that has one.
        self.fetch_errors: dict[ComponentKey, str] = {}
        # By resource id, so that a fanout message costs the same on a host of any size.
        self._referrers: dict[str, dict[ComponentKey, None]] = {}

    def slots(self) -> Iterator[Slot]:
        yield from self.fips.values()
        yield from self.routers.values()

    def slot(self, name: NamespaceId) -> Slot | None:
        return self.fips.get(name) or self.routers.get(name)

    def confirmed(self) -> list[TrackedComponent]:
        """The components that the server has named since the start."""
        return [s.component for s in self.routers.values() if s.component and not s.component.is_restored]

    def slots_of(self, router_id: str) -> list[RouterSlot]:
        names = (NamespaceId.qrouter(router_id), NamespaceId.snat(router_id))
        return [self.routers[name] for name in names if name in self.routers]

    def slot_of(self, key: ComponentKey) -> RouterSlot | None:
        return next((s for s in self.slots_of(key.router_id) if s.component and s.component.key == key), None)

    def info(self, key: ComponentKey) -> RouterInfo | None:
        slot = self.slot_of(key)
        return slot.component.info if slot and slot.component else None

    def info_in(self, name: NamespaceId) -> RouterInfo | None:
        slot = self.routers.get(name)
        return slot.component.info if slot and slot.component else None

    def holds(self, key: ComponentKey) -> bool:
        """Whether the host has, or may have, anything of this component."""
        return bool(self.slot_of(key)) or any(key.type in s.unanswered for s in self.slots_of(key.router_id))

    def held_keys(self) -> list[ComponentKey]:
        return [
            ComponentKey(slot.name.owner_id, queried)
            for slot in self.routers.values()
            for queried in sorted(slot.unanswered)
            or ([slot.component.type.queried_as] if slot.component else [])
        ]

    def referring_to(self, resource_id: str) -> list[ComponentKey]:
        return list(self._referrers.get(resource_id, ()))

    def wanted_devices(self) -> list[str]:
        return [port.device for slot in self.slots() if slot.wanted for port in slot.wanted.ports]

    def _fip_slot(self, name: NamespaceId) -> FipSlot:
        if name not in self.fips:
            self.fips[name] = FipSlot(name)
        return self.fips[name]

    def adopt_links(self, survey: Survey) -> None:
        for name, pairs in survey.links.items():
            self._fip_slot(name).pairs.adopt(pairs)

    def found(self, namespaces: Iterable[NamespaceId]) -> list[ComponentKey]:
        """Take note of namespaces on the host. Returns whom to ask about those that nothing explains."""
        strays = []
        for name in namespaces:
            if name.is_fip:
                self._fip_slot(name)
            elif name not in self.routers:
                self.routers[name] = RouterSlot(name, unanswered=set(name.queried_types))
                strays += [ComponentKey(name.owner_id, queried) for queried in name.queried_types]
        return strays

    def wake_unused_fips(self) -> None:
        for slot in self.fips.values():
            if not slot.members:
                self._due.wake(slot, Priority.SYNC)

    def _assign(self, slot: RouterSlot, component: TrackedComponent | None) -> None:
        if old := slot.component:
            for resource_id in old.references:
                del self._referrers[resource_id][old.key]
                if not self._referrers[resource_id]:
                    del self._referrers[resource_id]
        slot.component, network_id = component, None
        if component:
            for resource_id in component.references:
                self._referrers.setdefault(resource_id, {})[component.key] = None
            if component.type is ComponentType.DISTRIBUTED:
                network_id = external_network(component.info.router, self.host)
        fip = self._fip_slot(NamespaceId.fip(network_id)) if network_id else None
        if fip and not fip.members:
            self._due.wake(fip, Priority.SYNC)
        if slot.fip:
            del slot.fip.members[slot]
            if slot.fip is not fip and not slot.fip.members:
                self._due.wake(slot.fip, Priority.SYNC)
        slot.fip = fip
        if fip:
            fip.members[slot] = None

    def remove(
        self, key: ComponentKey, priority: Priority, request_id: str | None = None, keep: str = ""
    ) -> None:
        """Drop a component. Call this only on a complete, successful answer from the server."""
        for slot in self.slots_of(key.router_id):
            owned = slot.component is not None and slot.component.key == key
            if slot.name != keep and (owned or key.type in slot.unanswered):
                if owned:
                    self._assign(slot, None)
                slot.unanswered.discard(key.type)
                if not slot.unanswered and not slot.component:
                    self._due.wake(slot, priority, request_id)

    def update(
        self,
        component: TrackedComponent,
        priority: Priority,
        request_id: str | None = None,
        *,
        only_for_news: bool = False,
    ) -> ComponentKey | None:
        """Take in an answer. Returns the component that it displaces, if the router has a new type."""
        name = NamespaceId.of(component.router_id, component.type)
        self.remove(component.key, priority, request_id, keep=name)
        if name not in self.routers:
            self.routers[name] = RouterSlot(name)
        slot = self.routers[name]
        previous = slot.component
        self._assign(slot, component)
        slot.unanswered.clear()
        is_same = previous is not None and previous.says_the_same_as(component)
        if priority < Priority.SYNC:
            slot.named_in_vain_at = component.fetched_at if is_same else None
        if not is_same:
            self._due.wake(slot, priority, request_id)
        elif not only_for_news:
            # Its pass only looks for drift, so it gives way to the routers that have changed.
            self._due.wake(slot, max(priority, Priority.SYNC), request_id)
        self._learn_agent_gateway(slot, component)
        return previous.key if previous and previous.type is not component.type else None

    def revise(self, slot: RouterSlot, component: TrackedComponent, request_id: str | None) -> None:
        """A message has changed part of the last answer."""
        self._assign(slot, component)
        self._due.wake(slot, Priority.NOTIFIED, request_id)

    def restore(self, slot: RouterSlot, component: TrackedComponent) -> None:
        """Take in a saved component. Unlike an answer, it removes nothing and settles no query."""
        self._assign(slot, component)
        self._due.wake(slot, Priority.SYNC)
        self._learn_agent_gateway(slot, component)

    def _learn_agent_gateway(self, slot: RouterSlot, component: TrackedComponent) -> None:
        fip, port = slot.fip, component.info.agent_gateway
        if fip and port and component.serial >= fip.gateway_serial:
            fip.gateway_serial = component.serial
            if port != fip.agent_gateway:
                fip.agent_gateway = port
                for affected in (fip, *fip.members):
                    self._due.wake(affected, Priority.SYNC)

    def change_neighbour(self, update: ArpUpdate, present: bool) -> None:
        slot = self.slot_of(ComponentKey(update.router_id, ComponentType.DISTRIBUTED))
        if slot and slot.component:
            info = with_neighbour(slot.component.info, update, present)
            if info is not slot.component.info:
                slot.component = dataclasses.replace(slot.component, info=info)
                self._due.wake(slot, Priority.NOTIFIED)
