"""Where a traced packet enters this host. The dataplane follows it from there."""

from l3agent.admin import show
from l3agent.admin.status import locked
from l3agent.agent.core import Agent
from l3agent.errors import L3AgentError
from l3agent.model.values import IP
from l3agent.state.diagnostics import Interface, LocalNextHop, Protocol, Trace, TraceQuery
from l3agent.state.namespace import Namespace
from l3agent.state.network import MAIN_TABLE


def _inner_device(wanted: Namespace, source: IP) -> str | None:
    """That of the source's subnet, or of the route to it."""
    routes = (*wanted.layout.routes, *(wanted.vrrp.routes if wanted.vrrp else ()))
    ways = [(address.cidr, address.device) for address in show.addresses(wanted)]
    ways += [(r.destination, r.hops[0].device) for r in routes if r.table == MAIN_TABLE]
    fitting = [(cidr.length, device) for cidr, device in ways if cidr.length and cidr.holds(source)]
    device = max(fitting, default=(0, ""))[1]
    return device if device.startswith(("qr-", "sg-")) else None


def _entrance(namespaces: list[Namespace], source: IP, destination: IP, device: str | None) -> Interface:
    places = [Interface(wanted.name, port.device) for wanted in namespaces for port in wanted.ports]
    if device is not None:
        for place in places:
            if place.device == device:
                return place
        known = ", ".join(place.device for place in places) or "none"
        raise L3AgentError(f"this router has no port {device!r} here; it has {known}")
    for wanted in namespaces:
        if inner := _inner_device(wanted, source):
            return Interface(wanted.name, inner)
    by_uplink = any(
        route.table == MAIN_TABLE and route.destination.holds(destination)
        for wanted in namespaces
        if wanted.uplink
        for route in wanted.uplink.layout.routes
    )
    for prefix in ("fg-", "qg-") if by_uplink else ("qg-", "fg-"):
        for place in places:
            if place.device.startswith(prefix):
                return place
    raise L3AgentError(
        f"{source} is on none of this router's subnets, and it has no external port on this host: "
        "name a port with --in"
    )


def trace(
    agent: Agent,
    router_id: str,
    source: IP,
    destination: IP,
    protocol: Protocol,
    port: int | None,
    device: str | None,
) -> Trace:
    if source.version != destination.version:
        raise L3AgentError(f"{source} and {destination} are not of one address family")
    namespaces = show.namespaces(agent, router_id)
    with locked(agent):
        slots = (agent.tracker.routers.get(wanted.name) for wanted in namespaces if wanted.vrrp)
        standby = {slot.name for slot in slots if slot and not slot.primary}
    arrives = _entrance(namespaces, source, destination, device)
    if arrives.namespace in standby:
        reason = "this member is a standby: trace on the active one's host"
        return Trace("dropped", reason, arrives.namespace, None, None, source, destination, port)
    question = TraceQuery(
        arrives,
        source,
        destination,
        protocol,
        port,
        next((wanted.uplink.namespace for wanted in namespaces if wanted.uplink), None),
        tuple(
            LocalNextHop(address.cidr.ip, Interface(wanted.name, address.device))
            for wanted in namespaces
            if wanted.name not in standby
            for address in show.addresses(wanted)
            if address.device.startswith("sg-")
        ),
    )
    return agent.dataplane.trace(question)
