"""One router's components: what they should hold, and how the host differs."""

from typing import Any

from l3agent.admin.status import ComponentStatus, locked
from l3agent.agent.core import Agent
from l3agent.state.namespace import Namespace
from l3agent.state.network import Address


def addresses(wanted: Namespace) -> tuple[Address, ...]:
    return (*wanted.layout.addresses, *(wanted.vrrp.addresses if wanted.vrrp else ()))


def namespaces(agent: Agent, router_id: str) -> list[Namespace]:
    """In the order in which a packet from a guest meets them."""
    with locked(agent):
        slots = [agent.tracker.routers.get(f"{prefix}-{router_id}") for prefix in ("qrouter", "snat")]
        shared = slots[0].floating if slots[0] else None
        return [slot.wanted for slot in (*slots, shared) if slot and slot.wanted]


def _ports(wanted: Namespace) -> list[dict[str, Any]]:
    def on(device: str) -> list[str]:
        return [address.cidr for address in addresses(wanted) if address.device == device]

    ports: list[dict[str, Any]] = [
        {"device": p.device, "port_id": p.id, "mac": p.mac, "addresses": on(p.device), "leads_to": None}
        for p in wanted.ports
    ]
    if link := wanted.uplink:
        plain = {"port_id": None, "mac": None}
        ports.append(
            {"device": link.device, **plain, "addresses": on(link.device), "leads_to": link.namespace}
        )
    return ports


def _nat(wanted: Namespace) -> list[dict[str, str]]:
    firewall, gateway = wanted.firewall, wanted.firewall.gateway
    rows = [("snat", gateway.address, "any")] if gateway and gateway.snat and gateway.address else []
    found: list[tuple[str, str, str]] = [
        *rows,
        *(("floating", ip.address, ip.fixed) for ip in firewall.floating),
    ]
    for item in firewall.forwardings or ():
        outer, inner = (
            f"{low}-{high}" if low != high else low
            for low, high in ((item.first, item.last), (item.target_port, item.port_for(item.last)))
        )
        found.append(("forwarding", f"{item.address}:{outer}/{item.protocol}", f"{item.target}:{inner}"))
    return [{"kind": kind, "outside": outside, "inside": inside} for kind, outside, inside in found]


def describe(agent: Agent, router_id: str, rows: list[ComponentStatus]) -> dict[str, Any]:
    wanted = {namespace.name: namespace for namespace in namespaces(agent, router_id)}
    outcomes = {o.namespace: o for o in agent.dataplane.reconcile(list(wanted.values()), True)}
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
