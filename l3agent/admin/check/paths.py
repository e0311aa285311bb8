"""Traces a packet's way out and its answer's way back, through the routes and rules of one component."""

from collections.abc import Iterator
from typing import NamedTuple

from l3agent.admin import tracing
from l3agent.admin.check import neighbours
from l3agent.admin.check.subject import MOST_FOLLOWED, Guest, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES
from l3agent.admin.tracing import TraceQuestion
from l3agent.features.feature import DropReport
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
    if (peer := subject.question.peer) and peer.version == version:
        return peer
    wanted = [place.wanted for place in subject.places]
    near = [address.cidr for each in wanted for address in each.addresses]
    near += [route.destination for each in wanted for route in each.routes if route.destination.length]
    near += subject.router.gw_port.addresses if subject.router.gw_port else ()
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
    # The level of a drop by a rule of the tenant's.
    by_choice: Level = "warning"


def _judge(way: _Way, trace: Trace, report: DropReport | None) -> Finding:
    def found(check: str, level: Level, text: str, remedy: str | None = None) -> Finding:
        return Finding(check, level, text, remedy, trace.namespace)

    if report:
        text = report.text.format(what=way.what, reason=trace.reason)
        level = way.by_choice if report.is_tenants_choice else way.severity
        is_open = report.is_tenants_choice and level == "unproven"
        return found(
            report.check, level, text, "name the port, with --tcp or --udp" if is_open else report.remedy
        )
    if trace.dropped_by == "boundary":
        return found("boundary", way.severity, f"{way.what}: {trace.reason}", _ROUTES)
    if trace.dropped_by:
        return found("rules", "error", f"another program's rule drops {way.what}: {trace.reason}", _RULES)
    if trace.verdict == "unknown":
        return found(
            "rules", "unproven", f"another program's rule may drop {way.what}: {trace.reason}", _RULES
        )
    # A packet for one of the router's own public addresses turns back.
    exits = way.exits if trace.destination == way.question.destination else (*way.exits, *INNER_DEVICES)
    if trace.verdict != "leaves" or not (trace.device or "").startswith(exits):
        fate = _FATES.get(trace.verdict, "goes the wrong way,")
        return found(way.check, way.severity, f"{way.what} {fate} {trace.reason}", _ROUTES)
    return found(way.check, "ok", f"{way.what} leaves {trace.reason}")


def _follow(subject: Subject, way: _Way, findings: list[Finding]) -> Trace | None:
    """Trace one way, and return the trace if the packet leaves. What the tenant drops is traced further."""
    trace = tracing.trace(subject.inventory, subject.question.router, way.question, subject.places)
    report = tracing.drop_reports(subject.inventory.view).get(trace.dropped_by or "")
    findings += (
        Finding("rules", "unproven", text, _RULES) for text in trace.caveats if text not in trace.assumptions
    )
    findings.append(_judge(way, trace, report))
    if report and report.is_tenants_choice and not way.question.without_table:
        behind = way._replace(question=way.question._replace(without_table=report.table))
        return _follow(subject, behind, findings)
    return trace if findings[-1].level == "ok" else None


def _ways(subject: Subject, guest: Guest, inner: str, far: IP) -> Iterator[_Way]:
    """The traces to make for a guest, the way out first. `inner` is the device of its subnet."""
    asked, wanted = subject.question, subject.place.wanted
    who = guest.address if guest.is_real else f"a host such as {guest.address}"
    # Without a port, a ping that the tenant drops says nothing of the tenant's own traffic.
    unnamed: Level = "unproven" if subject.match and not asked.port else "warning"
    outer = (*EXTERNAL_DEVICES, *wanted.nat.more_external_devices)
    # A subnet that is routed, and not translated, may be kept from the outside on purpose.
    is_translated = guest.address.version == 4 and (guest.floating or subject.router.enable_snat)
    yield _Way(
        "reply" if asked.is_reply else "path",
        f"the reply from {who} to {far}" if asked.is_reply else f"a packet from {who} to {far}",
        TraceQuestion(guest.address, far, asked.protocol, asked.port, inner, is_reply=asked.is_reply),
        INNER_DEVICES if subject.place.is_behind(far) else (*outer, inner) if asked.distributed else outer,
        "error" if is_translated else subject.severity,
        "error" if asked.port and not subject.is_about_inbound else unnamed,
    )
    if subject.place.is_behind(far):
        if not asked.distributed:
            reply = TraceQuestion(far, guest.address, asked.protocol, is_reply=True)
            yield _Way("reply", f"the reply to {who}", reply, (inner,))
        return
    inbound = guest.floating and TraceQuestion(far, guest.floating, asked.protocol, asked.port)
    if (rule := guest.forwarding) and rule.protocol in ("tcp", "udp"):
        inbound = TraceQuestion(
            far, rule.address, "tcp" if rule.protocol == "tcp" else "udp", asked.port or rule.first
        )
    if inbound:
        level: Level = "error" if asked.port else unnamed
        what = f"a packet from {far} to {inbound.destination}"
        yield _Way("path", what, inbound, (inner,), "error", level if subject.is_about_inbound else "warning")
    entrances = [port.device for port in wanted.ports if port.device.startswith("qg-")]
    for entrance in [wanted.fip_link.device] if wanted.fip_link and guest.floating else entrances:
        reply = TraceQuestion(far, guest.address, asked.protocol, None, entrance, is_reply=True)
        yield _Way("reply", f"the reply to {who}", reply, (inner,))


def _not_translated(subject: Subject) -> str | None:
    """Why the public address that was asked about leads to no guest here, though it should."""
    match, asked = subject.match, subject.question
    if not (match and subject.is_about_inbound and subject.place.is_serving):
        return None
    if match.kind == "forwarding":
        return None if subject.guests else f"{match.address} has no such forwarding"
    if subject.guests[0].floating or asked.is_last or (asked.distributed and match.host != subject.here):
        return None
    ids = {ip.id for ip in subject.router.floating_ips if ip.floating_ip_address == match.address}
    reasons = (item["reason"] for row in subject.rows for item in row.left_out if item["id"] in ids)
    return ": ".join([f"{match.address} is not translated here", *reasons])


def both_ways(subject: Subject) -> Iterator[Finding]:
    router, place = subject.router, subject.place
    if text := _not_translated(subject):
        yield Finding("path", "error", text, "see `l3agent show`")
        return
    if subject.match and len(subject.guests) == MOST_FOLLOWED:
        text = f"only the first {MOST_FOLLOWED} forwardings were followed"
        yield Finding("path", "unproven", text, "name the port, with --tcp or --udp")
    versions = {own.version for own in router.gw_port.addresses} if router.gw_port else set()
    for guest in subject.guests:
        if not (inner := place.device_towards(guest.address)):
            text = f"the router has no port on the subnet of {guest.address}"
            yield Finding("path", subject.severity, text, "see that its interface is there, and enabled")
            continue
        if subject.match:
            yield from neighbours.the_guest(subject, guest, inner)
        far = _far(subject, guest.address.version)
        if not (guest.address.version in versions or place.is_behind(far)):
            if subject.match or not router.gw_port:
                lacks = f"no IPv{guest.address.version} gateway" if router.gw_port else "no gateway"
                yield Finding(
                    "path",
                    subject.severity,
                    f"the router has {lacks}",
                    "openstack router set --external-gateway",
                )
            continue
        findings: list[Finding] = []
        trace, *_ = [_follow(subject, way, findings) for way in _ways(subject, guest, inner, far)]
        yield from findings
        if trace:
            neighbours.after_the_router(subject, guest, inner, trace, far)


def boundary_drops(subject: Subject) -> Iterator[Finding]:
    """What the router's boundary has dropped since the router came to this host."""
    names = [subject.place.wanted.name] if subject.place.is_serving else []
    for name, counted in subject.dataplane.counters(names).items():
        for reason, packets in boundary.drops(counted).items():
            cause, remedy = boundary.EXPLANATIONS[reason]
            text = f"the boundary has dropped {packets} packets, each because {cause}"
            # Every busy router sees the late packets of connections that have ended.
            if reason == "untranslated":
                yield Finding("boundary", "ok", text, None, name)
            else:
                yield Finding("boundary", "warning", text, remedy, name)
