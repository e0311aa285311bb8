"""Traces a packet's way out and its answer's way back, and notes the neighbours and hosts on those ways."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from l3agent.admin import tracing
from l3agent.admin.check.report import End, Leg
from l3agent.admin.check.subject import MOST_FOLLOWED, Guest, Link, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES, fip_next_hops
from l3agent.admin.tracing import TraceQuestion
from l3agent.errors import L3AgentError
from l3agent.features.feature import DropReport
from l3agent.model.values import IP
from l3agent.state import boundary
from l3agent.state.diagnostics import Finding, Level, Trace
from l3agent.state.network import MAIN_TABLE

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


def _reach(subject: Subject, link: Link) -> None:
    """Have a neighbour on a tenant network probed. From another host, its answer never reaches `qr-`."""
    own, port = subject.place.port(link.device), subject.port_of(link.target)
    host = subject.host_of(link.target)
    if not subject.question.distributed or host == subject.here:
        subject.links.append(link)
    elif own and port and port.mac_address and host:
        ends = End(own.id, own.mac, subject.here), End(port.id, port.mac_address, host)
        subject.legs.append(Leg(link.device, *ends, link.target, link.name, link.check, link.level, own.mtu))
    elif port or any(entry.ip == link.target for entry in subject.place.wanted.layout.neighbours):
        subject.links.append(link._replace(level="unproven", note=f"{link.note}, whose host is not known,"))
    else:
        subject.links.append(link)


def _to_snat(subject: Subject, guest: Guest, device: str, next_hop: IP) -> bool:
    """If the next hop is the router's own `sg-`, have the path go on there."""
    port = next(
        (p for p in subject.router.snat_interfaces for own in p.addresses if own.ip == next_hop), None
    )
    if not (port and (own := subject.place.port(device))):
        return False
    ends = End(own.id, own.mac, subject.here), End(port.id, port.mac_address, None)
    subject.legs.append(
        Leg(device, *ends, next_hop, f"the router's SNAT port {next_hop}", "link", "error", own.mtu)
    )
    if not subject.question.is_last:
        subject.go_on(None, guest.address)
    return True


def _leave(subject: Subject, guest: Guest, inner: str, trace: Trace, far: IP) -> None:
    """Note what a packet meets after the router."""
    asked, wanted = subject.question, subject.place.wanted
    device, next_hop, source = trace.device or "", IP(trace.next_hop or ""), IP(trace.source)
    if wanted.fip_link and trace.namespace != wanted.name:
        other_end = wanted.fip_link.layout.addresses[0].cidr.ip
        subject.links.append(Link(wanted.name, wanted.fip_link.device, other_end, "link"))
    if all(trace.namespace != place.wanted.name for place in subject.places):
        # It has gone through `fip-` to another router, whose ports are not this check's to use.
        return
    if device.startswith(INNER_DEVICES):
        if asked.distributed and _to_snat(subject, guest, device, next_hop):
            return
        is_vm = next_hop == trace.destination
        port = trace.port if is_vm and asked.protocol == "tcp" and not subject.is_about_inbound else None
        speaks_as = next(
            (own.ip for d, own in subject.place.own_addresses((inner,)) if own.holds(source)), None
        )
        is_seen_from_afar = is_vm and not device.startswith("sg-")
        link = Link(trace.namespace, device, next_hop, "vm" if is_vm else "next hop", port=port)
        _reach(subject, link._replace(speaks_as=speaks_as if is_seen_from_afar else None))
        host = subject.host_of(next_hop) if is_vm and subject.match and subject.router.distributed else None
        if host and not asked.is_reply:
            subject.go_on(host, next_hop, peer=source, port=port, is_reply=True)
        return
    source = guest.forwarding.address if guest.forwarding else source
    is_translated = source != guest.address
    features = subject.inventory.view.agent.features
    if any(feature.encrypts(wanted, guest.address, far) for feature in features):
        hops = (
            Link(wanted.name, hop.device, hop.via, "gateway") for hop in subject.place.next_hops() if hop.via
        )
        subject.links += Link(wanted.name, inner, far, "peer", "unproven"), *itertools.islice(hops, 1)
        return
    if is_translated:
        subject.links.append(Link(trace.namespace, device, next_hop, "gateway", speaks_as=source))
        return
    elif not asked.distributed or any(feature.route_to(wanted.name, source) for feature in features):
        own = subject.place.probe(inner, source)
        speaks_as = source if guest.is_real or not own else own.source
        subject.links.append(Link(trace.namespace, device, next_hop, "gateway", subject.severity, speaks_as))
    elif not asked.is_last:
        # It leaves by `fip-` as it is, and the outside routes the answer to the gateway port.
        subject.go_on(None, guest.address)
    subject.links.append(Link(trace.namespace, device, next_hop, "gateway"))


def _come_in(subject: Subject, guest: Guest, inner: str) -> Iterator[Finding]:
    """Have the guest itself probed, with a source that makes it use its default route."""
    asked, router, rule = subject.question, subject.router, guest.forwarding
    public = [own.ip for own in (router.gw_port.addresses if router.gw_port else ())]
    public[:0] = (
        own.ip
        for _, own in subject.place.own_addresses(INNER_DEVICES)
        if asked.peer and own.holds(asked.peer)
    )
    outside = next((ip for ip in public if ip.version == guest.address.version), None)
    port = asked.port if asked.protocol == "tcp" and (subject.is_about_inbound or asked.is_reply) else None
    if rule:
        port = rule.port_for(asked.port or rule.first) if rule.protocol == "tcp" else None
    level: Level = "error" if subject.is_one_vm else "unproven"
    # From `sg-`, such an answer would go through the VM's own host, whose part that is.
    speaks_as = None if inner.startswith("sg-") else outside
    _reach(subject, Link(subject.place.wanted.name, inner, guest.address, "vm", level, speaks_as, port))
    host = subject.host_of(guest.address)
    if router.distributed and not asked.distributed and not asked.is_last:
        if not host:
            text = f"it is not known which host has {guest.address}, and routes its packets first"
            yield Finding("path", "unproven", text)
        else:
            subject.go_on(host, guest.address)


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
    versions = {own.version for own in router.gw_port.addresses} if router.gw_port else set()
    for guest in subject.guests:
        if not (inner := place.device_towards(guest.address)):
            text = f"the router has no port on the subnet of {guest.address}"
            yield Finding("path", subject.severity, text, "see that its interface is there, and enabled")
            continue
        if subject.match:
            yield from _come_in(subject, guest, inner)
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
            _leave(subject, guest, inner, trace, far)


def next_hops(subject: Subject) -> None:
    """Unless a peer is named, have the other gateways probed, and the next hops of the router's routes."""
    place, asked = subject.place, subject.question
    if not place.is_serving or asked.peer:
        return
    version = asked.address.version if subject.match and asked.address else None
    link = place.wanted.fip_link
    outer = link.namespace if link else place.wanted.name
    if not subject.match or any(each.check == "gateway" for each in subject.links):
        for hop in fip_next_hops(place.wanted) if link else place.next_hops():
            if hop.via and version in (None, hop.via.version):
                subject.links.append(Link(outer, hop.device, hop.via, "gateway"))
    routes = [(place.wanted.name, route) for route in place.wanted.routes if route.table == MAIN_TABLE]
    routes += [(outer, route) for route in (link.layout.routes if link else ())]
    hops = {
        (name, hop.device, hop.via): route.destination
        for name, route in reversed(routes)
        for hop in route.hops
        if hop.via and route.destination.length and version in (None, hop.via.version)
        if hop.device.startswith((*INNER_DEVICES, *EXTERNAL_DEVICES))
    }
    for (name, device, via), prefix in list(hops.items())[:MOST_FOLLOWED]:
        each = Link(name, device, via, "next hop", "unproven", note=f" of the route to {prefix}")
        if device.startswith(INNER_DEVICES):
            _reach(subject, each)
        else:
            subject.links.append(each)


def witnesses(subject: Subject) -> Iterator[Finding]:
    """For a whole router: have a few VMs probed on each host, and lead on to those hosts."""
    asked, place = subject.question, subject.place
    if subject.match or not place.is_serving:
        return
    try:
        groups = list(subject.witnesses.items())
    except L3AgentError as error:
        yield Finding("vm", "unproven", f"the VMs are unknown: {error.cause}")
        return
    # With one network, nothing is routed from one VM's host to another's.
    if asked.distributed and len(subject.router.interfaces) < 2:
        groups = [group for group in groups if group[0][1] == subject.here]
    if more := groups[MOST_FOLLOWED:]:
        text = f"the VMs on {len({host for (_, host), _ in more})} more hosts were not asked"
        yield Finding("vm", "unproven", text, "name one VM's address")
    for (device, host), addresses in groups[:MOST_FOLLOWED]:
        for address in addresses[: 1 if asked.distributed and host != subject.here else None]:
            _reach(subject, Link(place.wanted.name, device, address, "vm", "unproven"))
        if subject.router.distributed and not asked.distributed:
            subject.go_on(host, None)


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
