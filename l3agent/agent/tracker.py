"""The components that this host has, each by (router id, kind). The caller holds the agent's lock."""

import dataclasses
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from l3agent.agent.details import policy_ids
from l3agent.agent.fetch_queue import Key
from l3agent.agent.pacing import Priority
from l3agent.agent.slots import Component, FloatingSlot, RouterSlot, Slot, namespace_of, sides_of
from l3agent.model.neighbours import ArpUpdate
from l3agent.model.router_info import ComponentType, HostSettings, RouterInfo, Side
from l3agent.routers.distributed import external_network
from l3agent.state.dataplane import Survey
from l3agent.state.names import owner_id


def with_neighbour(facts: RouterInfo, update: ArpUpdate, present: bool) -> RouterInfo:
    """An address may have a new owner by the time that its old one's removal arrives."""
    subnet, neighbour = update.arp_table.subnet_id, update.neighbour
    known = facts.neighbours.get(subnet)
    if (
        known is None
        or neighbour is None
        or update.router_id != facts.router.id
        or (neighbour in known) == present
    ):
        return facts
    others = tuple(entry for entry in known if entry.ip_address != neighbour.ip_address)
    return replace(facts, neighbours=facts.neighbours | {subnet: (*others, neighbour) if present else others})


def refers_to(facts: RouterInfo, host: HostSettings, resource_ids: set[str]) -> bool:
    router = facts.router
    ports = (*router.all_interfaces, *router.snat_interfaces, router.gw_port, router.ha_interface)
    return not resource_ids.isdisjoint(
        (
            router.id,
            *(port.network_id for port in ports if port),
            *(ip.id for ip in router.forwarding_ips),
            *policy_ids(router, host),
        )
    )


class Tracker:
    def __init__(self, host: HostSettings) -> None:
        self.host = host
        self.routers: dict[str, RouterSlot] = {}
        self.floating: dict[str, FloatingSlot] = {}
        # The last fetch's error, for each component that has one.
        self.problems: dict[Key, str] = {}

    def slots(self) -> Iterator[Slot]:
        yield from self.floating.values()
        yield from self.routers.values()

    def components(self) -> dict[tuple[str, ComponentType], Component]:
        tracked = (slot.component for slot in self.routers.values() if slot.component)
        return {(component.router_id, component.kind): component for component in tracked}

    def _candidates(self, router_id: str) -> list[RouterSlot]:
        names = (f"qrouter-{router_id}", f"snat-{router_id}")
        return [self.routers[name] for name in names if name in self.routers]

    def slot_of(self, key: Key) -> RouterSlot | None:
        slots = self._candidates(key.router_id)
        return next((slot for slot in slots if slot.component and slot.component.kind.side is key.side), None)

    def facts(self, key: Key) -> RouterInfo | None:
        slot = self.slot_of(key)
        return slot.component.facts if slot and slot.component else None

    def holds(self, key: Key) -> bool:
        """Whether the host has, or may have, anything of this component."""
        return bool(self.slot_of(key)) or any(
            key.side in s.unanswered for s in self._candidates(key.router_id)
        )

    def keys(self) -> list[Key]:
        return [
            Key(owner_id(slot.name), side)
            for slot in self.routers.values()
            for side in ([slot.component.kind.side] if slot.component else sorted(slot.unanswered))
        ]

    def anchors(self, keys: list[Key]) -> list[str]:
        """The routers scheduled here that one of these distributed components may be here for."""
        if not keys:
            return []
        known = [self.facts(key) for key in keys]
        networks = {port.network_id for facts in known if facts for port in facts.router.all_interfaces}
        # If its networks are unknown: it is of use here only to a router that has a route through it.
        return [
            router_id
            for (router_id, kind), component in self.components().items()
            if kind is not ComponentType.DISTRIBUTED
            and (
                (None in known and component.facts.router.routes)
                or refers_to(component.facts, self.host, networks)
            )
        ]

    def _floating_slot(self, name: str) -> FloatingSlot:
        if name not in self.floating:
            self.floating[name] = FloatingSlot(name)
        return self.floating[name]

    def adopt_links(self, survey: Survey) -> None:
        for name, pairs in survey.links.items():
            self._floating_slot(name).pairs.adopt(pairs)

    def found(self, namespaces: Iterable[str]) -> list[Key]:
        """Take note of namespaces on the host. Returns whom to ask about those that nothing explains."""
        strays = []
        for name in namespaces:
            if name.startswith("fip-"):
                self._floating_slot(name)
            elif name not in self.routers:
                self.routers[name] = RouterSlot(name, unanswered=sides_of(name))
                strays += [Key(owner_id(name), side) for side in sorted(sides_of(name))]
        return strays

    def wake_unused_floating(self) -> None:
        for slot in self.floating.values():
            if not slot.members:
                slot.wake(Priority.SYNC)

    def _join(self, slot: RouterSlot, network_id: str | None) -> None:
        if slot.floating:
            slot.floating.members.discard(slot)
        slot.floating = self._floating_slot(f"fip-{network_id}") if network_id else None
        if slot.floating:
            slot.floating.members.add(slot)

    def remove(self, key: Key, priority: Priority, request_id: str | None = None, keep: str = "") -> None:
        """Call this only on a complete, successful answer from the server."""
        for slot in self._candidates(key.router_id):
            owned = slot.component is not None and slot.component.kind.side is key.side
            if slot.name != keep and (owned or key.side in slot.unanswered):
                slot.component = slot.primary = None
                slot.unanswered.discard(key.side)
                self._join(slot, None)
                if not slot.unanswered:
                    slot.wake(priority, request_id=request_id)

    def update(
        self, component: Component, serial: int, priority: Priority, request_id: str | None
    ) -> Key | None:
        """Returns the component that had to give up its namespace, if the router has changed its kind."""
        router = component.facts.router
        name = namespace_of(router.id, component.kind)
        self.remove(Key(router.id, component.kind.side), priority, request_id, keep=name)
        if name not in self.routers:
            self.routers[name] = RouterSlot(name)
        slot = self.routers[name]
        previous, slot.component = slot.component, component
        slot.unanswered.clear()
        if not router.ha or component.kind is ComponentType.DISTRIBUTED:
            slot.primary = None
        slot.wake(priority, request_id=request_id)
        self._join(
            slot, external_network(router, self.host) if component.kind is ComponentType.DISTRIBUTED else None
        )
        shared, port = slot.floating, component.facts.agent_gateway
        if shared and port and serial >= shared.heard:
            shared.heard = serial
            if port != shared.agent_gateway:
                shared.agent_gateway = port
                for affected in (shared, *shared.members):
                    affected.wake(Priority.SYNC)
        return (
            Key(router.id, previous.kind.side) if previous and previous.kind is not component.kind else None
        )

    def change_neighbour(self, update: ArpUpdate, present: bool) -> None:
        slot = self.slot_of(Key(update.router_id, Side.DISTRIBUTED))
        if slot and slot.component:
            facts = with_neighbour(slot.component.facts, update, present)
            if facts is not slot.component.facts:
                slot.component = dataclasses.replace(slot.component, facts=facts)
                slot.wake(Priority.NOTIFIED)

    def referring_to(self, resource_id: str) -> list[Key]:
        return [
            Key(router_id, kind.side)
            for (router_id, kind), component in self.components().items()
            if refers_to(component.facts, self.host, {resource_id})
        ]
