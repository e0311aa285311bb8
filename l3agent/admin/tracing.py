"""Starts a trace where its packet enters this host, and puts the answer in the tenant's words."""

from typing import NamedTuple

from msgspec.structs import replace

from l3agent.admin.inventory import INNER_DEVICES, Inventory, Place
from l3agent.admin.status import AgentView
from l3agent.errors import L3AgentError
from l3agent.features.feature import DropReport
from l3agent.model.values import IP
from l3agent.state.diagnostics import Interface, LocalNextHop, Protocol, Trace, TraceQuery, TraceStep
from l3agent.state.namespace import Namespace
from l3agent.state.network import MAIN_TABLE


class TraceQuestion(NamedTuple):
    source: IP
    destination: IP
    protocol: Protocol = "icmp"
    port: int | None = None
    # Where it arrives. By default that follows from the two addresses.
    device: str | None = None
    is_reply: bool = False
    without_table: str | None = None


def _entrance(namespaces: list[Namespace], source: IP, destination: IP, device: str | None) -> Interface:
    places = [Interface(wanted.name, port.device) for wanted in namespaces for port in wanted.ports]
    if device is not None:
        for place in (*places, *(Interface(w.name, w.fip_link.device) for w in namespaces if w.fip_link)):
            if place.device == device:
                return place
        known = ", ".join(place.device for place in places) or "none"
        raise L3AgentError(f"this router has no port {device!r} here; it has {known}")
    for wanted in namespaces:
        inner = next(
            (device for cidr, device in wanted.destinations if cidr.length and cidr.holds(source)), ""
        )
        if inner.startswith(INNER_DEVICES):
            return Interface(wanted.name, inner)
    by_fip_link = any(
        route.table == MAIN_TABLE and route.destination.holds(destination)
        for wanted in namespaces
        if wanted.fip_link
        for route in wanted.fip_link.layout.routes
    )
    for prefix in ("fg-", "qg-") if by_fip_link else ("qg-", "fg-"):
        for place in places:
            if place.device.startswith(prefix):
                return place
    raise L3AgentError(
        f"{source} is on none of this router's subnets, and it has no external port on this host",
        "name a port with --in",
    )


def drop_reports(view: AgentView) -> dict[str, DropReport]:
    return {report.table: report for feature in view.agent.all_features for report in feature.drop_reports}


def _explained(found: Trace, view: AgentView, places: list[Place]) -> Trace:
    """Have the features say what their counted rules stand for."""
    features = {feature.name: feature for feature in view.agent.features}
    by_name = {str(place.wanted.name): place for place in places}
    steps, decisions = [], []
    for number, step in enumerate(found.steps, 1):
        hit, place, decision = step.hit, by_name.get(step.namespace), None
        if hit and place and (info := place.info) and (feature := features.get(hit.table)):
            ends_it = found.dropped_by == hit.table and number == len(found.steps) - 1
            data = info.features.get(feature.name)
            decision = feature.explain(place.wanted, info.router, data, hit, ends_it=ends_it)
            if decision:
                decisions.append({"namespace": step.namespace} | decision.fields)
            if decision and decision.dropped_by and ends_it:
                steps.append(TraceStep(step.namespace, "drop", decision.text))
                found = replace(found, reason=decision.text, dropped_by=decision.dropped_by)
                break
        steps.append(TraceStep(step.namespace, step.kind, decision.text if decision else step.text))
    return replace(found, steps=tuple(steps), decisions=tuple(decisions))


def trace(
    inventory: Inventory, router_id: str, asked: TraceQuestion, places: list[Place] | None = None
) -> Trace:
    """With `places`, it ends where the packet leaves those namespaces."""
    source, destination, protocol, port, device, is_reply, without_table = asked
    if source.version != destination.version:
        raise L3AgentError(f"{source} and {destination} are not of one address family")
    view, places = inventory.view, places or inventory.places(router_id)
    namespaces = [place.wanted for place in places]
    standby = {place.wanted.name for place in places if not place.is_serving}
    rows = view.loop.ask(lambda: view.agent.service_rows(wanted.name for wanted in namespaces))
    up = {row.id for _, row in rows if row.status == "ACTIVE"}
    arrives = _entrance(namespaces, source, destination, device)
    if arrives.namespace in standby:
        reason = "this member is a standby: trace on the active one's host"
        return Trace("dropped", reason, arrives.namespace, None, None, source, destination, port)
    encrypting = (
        f.encrypts(wanted, source, destination) for wanted in namespaces for f in view.agent.features
    )
    question = TraceQuery(
        arrives,
        source,
        destination,
        protocol,
        port,
        next((wanted.fip_link.namespace for wanted in namespaces if wanted.fip_link), None),
        tuple(
            LocalNextHop(address.cidr.ip, Interface(wanted.name, address.device))
            for wanted in namespaces
            if wanted.name not in standby
            for address in wanted.addresses
            if address.device.startswith("sg-")
        ),
        next((way for id_, way in filter(None, encrypting) if id_ in up), None),
        tuple(drop_reports(view)),
        is_reply,
        without_table,
    )
    return _explained(view.dataplane.trace(question), view, places)
