"""Does a packet get out, and its answer back? Each way is traced through the kernel's routes and rules."""

from collections.abc import Iterator
from typing import NamedTuple

from l3agent.admin import tracing
from l3agent.admin.check.subject import Guest, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES, Place
from l3agent.admin.tracing import TraceQuestion
from l3agent.features.feature import DropReport
from l3agent.model.components import ComponentType
from l3agent.model.router import Router
from l3agent.model.values import IP
from l3agent.state import boundary
from l3agent.state.diagnostics import Finding, Level, Trace

# No packet is sent to them. Of each family, the first that the router has no route of its own for is taken.
_FAR = tuple(
    map(IP, ("198.51.100.1", "192.0.2.1", "203.0.113.1", "198.18.0.1", "2001:db8:ffff::1", "3fff::1"))
)
_ROUTES = (
    "see `l3agent show` for the routes, and `ip route show table all` in that namespace for others' routes"
)
_RULES = "delete that rule, and stop whatever writes it"
_FATES = {"dropped": "is dropped:", "local": "goes nowhere:"}


def _far(subject: Subject, version: int) -> IP:
    if subject.peer and subject.peer.version == version:
        return subject.peer
    near = [address.cidr for place in subject.places for address in place.wanted.addresses]
    near += [
        route.destination for place in subject.places for route in place.routes if route.destination.length
    ]
    candidates = [address for address in _FAR if address.version == version]
    return next(
        (address for address in candidates if not any(cidr.holds(address) for cidr in near)), candidates[0]
    )


class _Way(NamedTuple):
    check: str
    # For people, such as "the reply to 10.0.0.5".
    what: str
    question: TraceQuestion
    # How the names of the devices begin by which it may leave.
    exits: tuple[str, ...]
    severity: Level = "error"
    # The operator has named its port, so a rule of the tenant's counts as a cause.
    is_asked: bool = False


def _judge(way: _Way, trace: Trace, report: DropReport | None) -> Finding:
    def found(check: str, level: Level, text: str, remedy: str | None = None) -> Finding:
        return Finding(check, level, text, remedy, trace.namespace)

    if report:
        tenants: Level = "error" if way.is_asked else "warning"
        text = report.text.format(what=way.what, reason=trace.reason)
        return found(report.check, tenants if report.is_tenants_choice else way.severity, text, report.remedy)
    if trace.dropped_by == "boundary":
        return found("boundary", way.severity, f"{way.what}: {trace.reason}", _ROUTES)
    if trace.dropped_by or trace.verdict == "unknown":
        verb = "drops" if trace.dropped_by else "may drop"
        return found("rules", "error", f"another program's rule {verb} {way.what}: {trace.reason}", _RULES)
    if trace.verdict != "leaves" or not (trace.device or "").startswith(way.exits):
        fate = _FATES.get(trace.verdict, "goes the wrong way,")
        return found(way.check, way.severity, f"{way.what} {fate} {trace.reason}", _ROUTES)
    return found(way.check, "ok", f"{way.what} leaves {trace.reason}")


def _follow(subject: Subject, way: _Way) -> Iterator[Finding]:
    """Trace one way.

    If a rule of the tenant's drops the packet, a second trace shows what lies behind that.
    """
    trace = tracing.trace(subject.inventory, subject.router_id, way.question)
    report = tracing.drop_reports(subject.inventory.view).get(trace.dropped_by or "")
    yield from (Finding("rules", "warning", text) for text in trace.caveats if text not in trace.assumptions)
    yield _judge(way, trace, report)
    if report and report.is_tenants_choice and not way.question.without_table:
        yield from _follow(subject, way._replace(question=way.question._replace(without_table=report.table)))


def _ways(subject: Subject, router: Router, place: Place, guest: Guest, inner: str) -> Iterator[_Way]:
    """`inner` is the device of the guest's subnet."""
    wanted, far = place.wanted, _far(subject, guest.address.version)
    who = guest.address if guest.is_real else f"a host such as {guest.address}"
    is_east_west = place.is_behind(far)
    exits = INNER_DEVICES if is_east_west else (*EXTERNAL_DEVICES, *wanted.nat.more_external_devices)
    # A distributed component sends the rest to the SNAT host.
    via_snat = (inner,) if wanted.component is ComponentType.DISTRIBUTED and not guest.floating else ()
    # A subnet that is routed, and not translated, may be kept from the outside on purpose.
    is_translated = guest.address.version == 4 and (guest.floating or router.enable_snat)
    yield _Way(
        "path",
        f"a packet from {who} to {far}",
        TraceQuestion(guest.address, far, subject.protocol, subject.port, inner),
        (*exits, *via_snat),
        "error" if is_translated else subject.severity,
        bool(subject.port) and not subject.is_about_inbound,
    )
    if is_east_west:
        return
    inbound = guest.floating and TraceQuestion(far, guest.floating, subject.protocol, subject.port)
    if (rule := guest.forwarding) and rule.protocol in ("tcp", "udp"):
        inbound = TraceQuestion(
            far, rule.address, "tcp" if rule.protocol == "tcp" else "udp", subject.port or rule.first
        )
    if inbound:
        is_asked = bool(subject.port) and subject.is_about_inbound
        yield _Way(
            "path", f"a packet from {far} to {inbound.destination}", inbound, (inner,), "error", is_asked
        )
    entrances = [port.device for port in wanted.ports if port.device.startswith("qg-")]
    for entrance in [wanted.fip_link.device] if wanted.fip_link and guest.floating else entrances:
        reply = TraceQuestion(far, guest.address, subject.protocol, None, entrance, is_reply=True)
        yield _Way("reply", f"the reply to {who}", reply, (inner,))


def both_ways(subject: Subject) -> Iterator[Finding]:
    router, match = subject.router, subject.match
    if router is None:
        return
    if not router.gw_port:
        yield Finding(
            "path", subject.severity, "the router has no gateway", "openstack router set --external-gateway"
        )
        return
    versions = {own.version for own in router.gw_port.addresses}
    for place in subject.serving:
        guests = subject.guests(place)
        if match and match.kind == "forwarding" and place.wanted.nat.gateway and not guests:
            yield Finding("path", "error", f"{match.address} has no such forwarding", "see `l3agent show`")
        for guest in (g for g in guests if g.address.version in versions or (match and match.fixed_address)):
            if inner := place.device_towards(guest.address):
                for way in _ways(subject, router, place, guest, inner):
                    yield from _follow(subject, way)


def boundary_drops(subject: Subject) -> Iterator[Finding]:
    """What the router's boundary has dropped since the router came to this host."""
    counters = subject.dataplane.counters([place.wanted.name for place in subject.serving])
    for name, counted in counters.items():
        for reason, packets in boundary.drops(counted).items():
            cause, remedy = boundary.EXPLANATIONS[reason]
            text = f"the boundary has dropped {packets} packets, each because {cause}"
            # Every busy router sees the late packets of connections that have ended.
            if reason == "untranslated":
                yield Finding("boundary", "ok", text, None, name)
            else:
                yield Finding("boundary", "warning", text, remedy, name)
