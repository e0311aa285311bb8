"""What this host's routers reach, as asked before and after the move of a router that is not HA."""

import collections
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from l3agent.admin import status
from l3agent.admin.inventory import Inventory, Place
from l3agent.model.values import IP, Uuid
from l3agent.rpc.plugin_api import Reached
from l3agent.state.diagnostics import Probe
from l3agent.state.handover import Fitness

# Of the routers on one external network, so many ask its gateway.
_WITNESSES = 3


def _gateway_probes(place: Place) -> list[Probe]:
    return [probe for hop in place.next_hops() if hop.via and (probe := place.probe(hop.device, hop.via))]


def _is_scheduled(place: Place) -> bool:
    return place.info is not None and not place.is_distributed


class Reach:
    """Sends ARP, NDP and pings from this host's routers. For any thread but the loop."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._view = inventory, inventory.view

    def uplinks(self) -> dict[str, Fitness]:
        """By external network: whether this host reaches it, as far as its routers there can tell."""
        places: dict[str, list[Place]] = collections.defaultdict(list)
        for place in filter(_is_scheduled, self._inventory.all_places()):
            if place.info and (gateway := place.info.router.gw_port):
                places[gateway.network_id].append(place)
        probes = [
            (network, probe)
            for network, own in places.items()
            for place in [each for each in own if each.is_serving][:_WITNESSES]
            for probe in _gateway_probes(place)
        ]
        verdicts: dict[str, list[Fitness]] = self._view.loop.ask(
            lambda: {
                network: [
                    status.fitness(self._view.agent, p.wanted.name) for p in own if p.ha_state == "standby"
                ]
                for network, own in places.items()
            }
        )
        heard = self._view.dataplane.probe([probe for _, probe in probes])
        for (network, probe), answer in zip(probes, heard, strict=True):
            silent = Fitness("unfit", f"the gateway {probe.target} does not answer")
            verdicts[network].append(Fitness("fit") if answer else silent)
        # One router's trouble may be its own, so the best verdict counts.
        order = ("fit", "unfit", "unknown")
        return {
            network: min(own, key=lambda each: order.index(each.state), default=Fitness())
            for network, own in verdicts.items()
        }

    def reached(self, guests: dict[Uuid, Annotated[list[IP], Meta(max_length=64)]]) -> dict[str, Reached]:
        """By router: which of its gateways and of these guests answer it. Unbuilt ones are left out."""
        probes: list[tuple[str, bool, Probe]] = []

        def built() -> set[str]:
            slots = (slot for id_ in guests for slot in self._view.agent.tracker.slots_of(id_))
            return {slot.name for slot in slots if slot.applied_at is not None}

        names, routers = self._view.loop.ask(built), []
        for router_id, addresses in guests.items():
            for place in self._inventory.places(router_id):
                if _is_scheduled(place) and place.is_serving and place.wanted.name in names:
                    routers.append(router_id)
                    probes += ((router_id, True, probe) for probe in _gateway_probes(place))
                    for address in addresses:
                        if probe := place.probe(place.device_towards(address) or "", address):
                            probes += (
                                (router_id, False, probe),
                                (router_id, False, replace(probe, kind="ping")),
                            )
        heard = self._view.dataplane.probe([probe for *_, probe in probes])
        answered = [each for each, answer in zip(probes, heard, strict=True) if answer]

        def targets(*key: object) -> list[IP]:
            return [
                probe.target for id_, is_gateway, probe in answered if (id_, is_gateway, probe.kind) == key
            ]

        return {
            id_: Reached(
                targets(id_, True, "neighbour"), targets(id_, False, "neighbour"), targets(id_, False, "ping")
            )
            for id_ in routers
        }
