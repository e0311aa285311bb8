"""The answers to `show` and `top`: what a router's components hold, and who uses most of the host."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from l3agent.admin.check.wiring import ha_peers
from l3agent.admin.inventory import INNER_DEVICES, Inventory, Place
from l3agent.admin.status import ComponentStatus, add_details
from l3agent.admin.summaries import first_by_any_measure
from l3agent.errors import L3AgentError
from l3agent.routers.component import RouterComponent
from l3agent.state import boundary
from l3agent.state.namespace import Namespace
from l3agent.state.usage import Count, Rate


def _ports(wanted: Namespace) -> list[dict[str, Any]]:
    def on(device: str) -> list[str]:
        return [address.cidr for address in wanted.addresses if address.device == device]

    ports: list[dict[str, Any]] = [
        {
            "device": p.device,
            "port_id": p.id,
            "mac": p.mac,
            "addresses": on(p.device),
            "leads_to": None,
            "mtu": p.mtu,
        }
        for p in wanted.ports
    ]
    if link := wanted.fip_link:
        plain = {"port_id": None, "mac": None, "mtu": link.mtu}
        ports.append(
            {"device": link.device, **plain, "addresses": on(link.device), "leads_to": link.namespace}
        )
    return ports


def _nat(wanted: Namespace) -> list[dict[str, str]]:
    nat, gateway = wanted.nat, wanted.nat.gateway
    rows = [("snat", gateway.address, "any")] if gateway and gateway.snat and gateway.address else []
    found: list[tuple[str, str, str]] = [
        *rows,
        *(("floating", ip.address, ip.fixed) for ip in nat.floating),
    ]
    for item in nat.forwardings or ():
        outer, inner = (
            f"{low}-{high}" if low != high else low
            for low, high in ((item.first, item.last), (item.target_port, item.port_for(item.last)))
        )
        found.append(("forwarding", f"{item.address}:{outer}/{item.protocol}", f"{item.target}:{inner}"))
    return [{"kind": kind, "outside": outside, "inside": inside} for kind, outside, inside in found]


def _routes(place: Place) -> list[dict[str, Any]]:
    return [
        {"destination": route.destination, "via": hop.via, "device": hop.device, "table": route.table}
        for route in place.wanted.routes
        for hop in route.hops
    ]


def _of_features(inventory: Inventory, wanted: Namespace, counters: Mapping[str, Count]) -> dict[str, Any]:
    agent = inventory.view.agent
    decision = inventory.view.loop.ask(
        lambda: (slot := agent.tracker.routers.get(wanted.name)) and slot.decision
    )
    found: dict[str, Any] = {}
    if decision and isinstance(component := decision.source, RouterComponent):
        for feature in agent.features:
            for key, value in feature.show(
                wanted, component, component.info.features.get(feature.name), counters
            ).items():
                found[key] = [*found.get(key, ()), *value] if isinstance(value, list) else value
    return found


def _peers(inventory: Inventory, wanted: Namespace) -> list[dict[str, Any]] | None:
    """The HA router's other members. None if the server does not say."""
    with contextlib.suppress(L3AgentError):
        peers = ha_peers(inventory, wanted.name.owner_id, wanted.vrrp.own_address) if wanted.vrrp else []
        return [{"host": host, "address": address} for host, address in peers]
    return None


def describe(inventory: Inventory, router_id: str, rows: list[ComponentStatus]) -> dict[str, Any]:
    dataplane, places = inventory.view.dataplane, {str(p.wanted.name): p for p in inventory.places(router_id)}
    outcomes = {o.namespace: o for o in dataplane.reconcile([p.wanted for p in places.values()], True)}
    counters = dataplane.counters([place.wanted.name for place in places.values()])
    own = [row for row in rows if row.router_id == router_id or row.namespace in places]
    add_details(inventory.view, own)
    components = []
    for row in sorted(own, key=lambda row: (row.router_id is None, row.namespace or "")):
        details: dict[str, Any] = {
            key: []
            for key in ("ports", "nat", "drift", "routes", "announcements", "limits", "traffic", "peers")
        }
        details |= {"policies": [], "refused_connections": None, "boundary_drops": {}}
        if place := places.get(row.namespace or ""):
            wanted, outcome = place.wanted, outcomes[place.wanted.name]
            counted = counters.get(wanted.name, {}) | dataplane.rule_hits(wanted.name)
            details |= {
                "ports": _ports(wanted),
                "nat": _nat(wanted),
                "drift": [*map(str, outcome.changes), *outcome.errors],
                "routes": _routes(place),
                **_of_features(inventory, wanted, counted),
                "peers": _peers(inventory, wanted),
                "boundary_drops": boundary.drops(counted),
            }
        components.append(vars(row) | details)
    name = next((row.name for row in own if row.name), None)
    project_id = next((place.info.router.project_id for place in places.values() if place.info), None)
    return {"router_id": router_id, "name": name, "project_id": project_id, "components": components}


def top_users(inventory: Inventory, count: int, seconds: float) -> dict[str, Any]:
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
    return {
        "routers": first_by_any_measure(routers, count),
        "addresses": first_by_any_measure(addresses, count),
    }
