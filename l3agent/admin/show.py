"""One router's components: what they should hold, and how the host differs."""

from typing import Any

from l3agent.admin.status import ComponentStatus
from l3agent.admin.view import AgentView
from l3agent.agent.core.tracker import Tracker
from l3agent.state.namespace import Namespace


def namespaces(tracker: Tracker, router_id: str) -> list[Namespace]:
    """In the order in which a packet from a guest meets them. It runs on the loop."""
    slots = tracker.slots_of(router_id)
    return [slot.wanted for slot in (*slots, *(slot.fip for slot in slots)) if slot and slot.wanted]


def _ports(wanted: Namespace) -> list[dict[str, Any]]:
    def on(device: str) -> list[str]:
        return [address.cidr for address in wanted.addresses if address.device == device]

    ports: list[dict[str, Any]] = [
        {"device": p.device, "port_id": p.id, "mac": p.mac, "addresses": on(p.device), "leads_to": None}
        for p in wanted.ports
    ]
    if link := wanted.fip_link:
        plain = {"port_id": None, "mac": None}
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


def describe(view: AgentView, router_id: str, rows: list[ComponentStatus]) -> dict[str, Any]:
    wanted = {
        str(namespace.name): namespace
        for namespace in view.loop.ask(lambda: namespaces(view.agent.tracker, router_id))
    }
    outcomes = {o.namespace: o for o in view.dataplane.reconcile(list(wanted.values()), True, None)}
    own = [row for row in rows if row.router_id == router_id or row.namespace in wanted]
    components = []
    for row in sorted(own, key=lambda row: (row.router_id is None, row.namespace or "")):
        namespace, outcome = wanted.get(row.namespace or ""), outcomes.get(row.namespace or "")
        components.append(
            vars(row)
            | {
                "ports": _ports(namespace) if namespace else [],
                "nat": _nat(namespace) if namespace else [],
                "drift": [*map(str, outcome.changes), *outcome.errors] if outcome else [],
            }
        )
    name = next((row.name for row in own if row.name), None)
    return {"router_id": router_id, "name": name, "components": components}
