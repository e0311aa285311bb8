"""The routers and VMs that use most of this host."""

from typing import Any

import msgspec

from l3agent.admin.inventory import INNER_DEVICES, Inventory
from l3agent.state.usage import Rate


def _first(rows: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Those that are among the first by any measure."""
    measures = ("connections", *Rate.__struct_fields__)
    chosen = {
        id(row): row for by in measures for row in sorted(rows, key=lambda row: -row[by])[:count] if row[by]
    }
    return list(chosen.values())


def measure(inventory: Inventory, count: int, seconds: float) -> dict[str, Any]:
    places = {place.wanted.name: (place, place.info.router) for place in inventory.all_places() if place.info}
    inner = {
        name: tuple(own for _, own in place.own_addresses(INNER_DEVICES))
        for name, (place, _) in places.items()
    }
    routers, addresses = [], []
    for load in inventory.view.dataplane.measure_load(inner, count, seconds):
        router = places[load.name][1]
        whose = {
            "router_id": router.id,
            "name": router.name,
            "project_id": router.project_id,
            "namespace": load.name,
        }
        routers.append(whose | {"connections": load.connections} | msgspec.structs.asdict(load.traffic))
        for address in sorted({*load.connections_by_address, *load.traffic_by_address}):
            own = {"address": address, "connections": load.connections_by_address.get(address, 0)}
            addresses.append(
                whose | own | msgspec.structs.asdict(load.traffic_by_address.get(address, Rate()))
            )
    return {"routers": _first(routers, count), "addresses": _first(addresses, count)}
