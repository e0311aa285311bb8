"""Checks that the gateway and the VMs answer, and traces a packet's way out and its answer's way back."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from l3agent.admin import tracing
from l3agent.admin.check.subject import MOST_FOLLOWED, Guest, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES, Place, fip_next_hops
from l3agent.admin.tracing import TraceQuestion
from l3agent.features.feature import DropReport
from l3agent.model.components import ComponentType
from l3agent.model.router import Router
from l3agent.model.values import IP
from l3agent.state import boundary
from l3agent.state.diagnostics import Finding, Interface, Level, Probe, Trace

_REMEDIES = {
    "gateway": "look at the external bridge, its uplink and VLAN, and the upstream router",
    "vm": "see that the VM runs and has this address, and that its port is wired",
    "duplicate": "find that host, and take the address from it",
    "mtu": "raise the MTU of the bridges, uplinks and tunnels between, or lower the network's",
}
# No packet is sent to them. Of each family, the first that the router has no route of its own for is taken.
_FAR = tuple(
    map(IP, ("198.51.100.1", "192.0.2.1", "203.0.113.1", "198.18.0.1", "2001:db8:ffff::1", "3fff::1"))
)
_ROUTES = (
    "see `l3agent show` for the routes, and `ip route show table all` in that namespace for others' routes"
)
_RULES = "delete that rule, and stop whatever writes it"
_FATES = {"dropped": "is dropped:", "local": "goes nowhere:"}


class _Neighbour(NamedTuple):
    check: str
    severity: Level
    probe: Probe
    mtu: int | None

    def __str__(self) -> str:
        return f"the {'VM' if self.check == 'vm' else 'gateway'} {self.probe.target}"


def _on(place: Place, check: str, severity: Level, device: str, target: IP) -> Iterator[_Neighbour]:
    own = [a.cidr for a in place.wanted.addresses if a.device == device and a.cidr.version == target.version]
    source = next((cidr.ip for cidr in own if cidr.holds(target)), own[0].ip if own else None)
    mtu = next((port.mtu for port in place.wanted.ports if port.device == device), None)
    if source:
        yield _Neighbour(
            check, severity, Probe(Interface(place.wanted.name, device), "neighbour", source, target), mtu
        )


def _gateways(subject: Subject) -> Iterator[_Neighbour]:
    by_name = {place.wanted.name: place for place in subject.places}
    version = subject.match and IP(subject.match.address).version
    for place in subject.serving:
        link, guests = place.wanted.fip_link, subject.guests(place)
        # An address that goes by `snat-` does not depend on `fip-`.
        uses_fip = not subject.match or any(g.floating or g.address.version == 6 for g in guests)
        outer = by_name.get(link.namespace) if link else place
        hops = (fip_next_hops(place.wanted) if uses_fip else []) if link else place.next_hops()
        for hop in hops if guests or not subject.match else ():
            if outer and hop.via and version in (None, hop.via.version):
                yield from _on(outer, "gateway", "error", hop.device, hop.via)


def _vms(subject: Subject) -> Iterator[_Neighbour]:
    """The VMs to probe. The switch keeps a distributed interface's requests from other hosts."""
    for place in subject.serving:
        for guest in subject.guests(place):
            is_near = place.wanted.component is not ComponentType.DISTRIBUTED or guest.host == subject.here
            device = place.device_towards(guest.address)
            if guest.is_real and is_near and device:
                yield from _on(place, "vm", subject.severity, device, guest.address)


def _rivals(subject: Subject) -> list[Probe]:
    """Probes for another holder of our public addresses, the gateway's among them."""
    held = [
        (place.wanted.name, address)
        for place in subject.serving
        for address in place.wanted.addresses
        if address.device.startswith(EXTERNAL_DEVICES) and address.cidr.version == 4
    ]
    if match := subject.match:
        named = [item for item in held if item[1].cidr.ip in (match.address, match.floating_address)]
        held = named or [item for item in held if item[1].cidr.host_bits and not match.floating_address]
    return [
        Probe(Interface(name, a.device), "rival", a.cidr.ip, a.cidr.ip) for name, a in held[:MOST_FOLLOWED]
    ]


def answers(subject: Subject) -> Iterator[Finding]:
    neighbours, rivals = [*_gateways(subject), *_vms(subject)], _rivals(subject)
    heard = subject.dataplane.probe([*(each.probe for each in neighbours), *rivals])
    for each, mac in zip(neighbours, heard, strict=False):
        place, how = each.probe.place, "ARP" if each.probe.target.version == 4 else "NDP"
        if mac:
            yield Finding(each.check, "ok", f"{each} answers {how}, as {mac}", None, place.namespace)
        else:
            text = f"{each} does not answer {how} on {place.device}"
            yield Finding(each.check, each.severity, text, _REMEDIES[each.check], place.namespace)
    for probe, mac in zip(rivals, heard[len(neighbours) :], strict=True):
        if mac:
            text = f"{mac} answers for {probe.target} too"
            yield Finding("duplicate", "error", text, _REMEDIES["duplicate"], probe.place.namespace)


def _routed_sources(subject: Subject, gateway: _Neighbour) -> Iterator[tuple[str, Probe]]:
    """Pings from the router's address on each subnet that is not translated, and so needs a route back."""
    probe, version = gateway.probe, gateway.probe.target.version
    for place in subject.serving:
        nat = place.wanted.nat.gateway
        if place.wanted.name != probe.place.namespace or not nat or (version == 4 and nat.snat):
            continue
        guests = [guest for guest in subject.guests(place) if not guest.floating]
        for _, own in place.own_addresses(INNER_DEVICES):
            if own.version == version and any(own.holds(guest.address) for guest in guests):
                yield own.network, replace(probe, kind="ping", source=own.ip)


def pings(subject: Subject) -> Iterator[Finding]:
    """Check the MTU and the routes back. Anyone may ignore pings, so only a difference counts."""
    neighbours = [*_gateways(subject), *_vms(subject)]
    small = [replace(each.probe, kind="ping") for each in neighbours]
    willing = [each for each, heard in zip(neighbours, subject.dataplane.probe(small), strict=True) if heard]
    sized = [each for each in willing if each.mtu]
    routed = [(g, *found) for g in willing if g.check == "gateway" for found in _routed_sources(subject, g)]
    large = [replace(each.probe, kind="ping", size=max(each.mtu or 0, 64)) for each in sized]
    heard = subject.dataplane.probe([*large, *(probe for _, _, probe in routed)])
    for each, answer in zip(sized, heard, strict=False):
        namespace = each.probe.place.namespace
        if answer:
            yield Finding("mtu", "ok", f"{each} answers a ping of {each.mtu} bytes", None, namespace)
        else:
            text = f"{each} answers a small ping, and none of {each.mtu} bytes, the network's MTU"
            yield Finding("mtu", each.severity, text, _REMEDIES["mtu"], namespace)
    for (gateway, subnet, probe), answer in zip(routed, heard[len(sized) :], strict=True):
        if not answer:
            text = f"{gateway} answers {gateway.probe.source}, but has no route back to {subnet}"
            remedy = f"route {subnet} to {gateway.probe.source} upstream"
            yield Finding("reply", subject.severity, text, remedy, probe.place.namespace)


def _far(subject: Subject, version: int) -> IP:
    if subject.peer and subject.peer.version == version:
        return subject.peer
    near = [address.cidr for place in subject.places for address in place.wanted.addresses]
    near += [
        route.destination
        for place in subject.places
        for route in place.wanted.routes
        if route.destination.length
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
    """Trace one way. If the tenant's rule drops the packet, trace again to see what lies behind it."""
    trace = tracing.trace(subject.inventory, subject.router_id, way.question)
    report = tracing.drop_reports(subject.inventory.view).get(trace.dropped_by or "")
    yield from (Finding("rules", "warning", text) for text in trace.caveats if text not in trace.assumptions)
    yield _judge(way, trace, report)
    if report and report.is_tenants_choice and not way.question.without_table:
        yield from _follow(subject, way._replace(question=way.question._replace(without_table=report.table)))


def _ways(subject: Subject, router: Router, place: Place, guest: Guest, inner: str) -> Iterator[_Way]:
    """The traces to make for a guest. `inner` is the device of its subnet."""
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
