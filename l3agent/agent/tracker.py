"""The components that this host has, by the namespace that each is in."""

import dataclasses
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from l3agent.agent.slots import DueSlots, FipSlot, Priority, RouterSlot, Slot, TrackedComponent
from l3agent.model.components import ComponentKey, ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.ports import ArpUpdate
from l3agent.model.router import RouterInfo
from l3agent.routers.distributed import external_network
from l3agent.state.dataplane import Survey


def with_neighbour(info: RouterInfo, update: ArpUpdate, present: bool) -> RouterInfo:
    """An address may have a new owner by the time that its old one's removal arrives."""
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
    """Each change wakes the namespaces that it concerns."""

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
        """Call this only on a complete, successful answer from the server."""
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
        """Returns the component that had to give up its namespace, if the router has changed its type."""
        name = NamespaceId.of(component.router_id, component.type)
        self.remove(component.key, priority, request_id, keep=name)
        if name not in self.routers:
            self.routers[name] = RouterSlot(name)
        slot = self.routers[name]
        previous = slot.component
        self._assign(slot, component)
        slot.unanswered.clear()
        if not (previous and previous.says_the_same_as(component)):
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
        """Unlike an answer, a saved component removes nothing, and leaves the slot's queries open."""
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
