"""Chooses the neighbours that are to be probed, and the hosts on which a path goes on."""

import itertools
from collections.abc import Iterator

from l3agent.admin.check.report import End, Leg
from l3agent.admin.check.subject import MOST_FOLLOWED, Guest, Link, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES, fip_next_hops
from l3agent.errors import L3AgentError
from l3agent.model.values import IP
from l3agent.state.diagnostics import Finding, Level, Trace
from l3agent.state.network import MAIN_TABLE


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


def after_the_router(subject: Subject, guest: Guest, inner: str, trace: Trace, far: IP) -> None:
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
    if not asked.distributed or any(feature.route_to(wanted.name, source) for feature in features):
        own = subject.place.probe(inner, source)
        speaks_as = source if guest.is_real or not own else own.source
        subject.links.append(Link(trace.namespace, device, next_hop, "gateway", subject.severity, speaks_as))
    elif not asked.is_last:
        # It leaves by `fip-` as it is, and the outside routes the answer to the gateway port.
        subject.go_on(None, guest.address)
    subject.links.append(Link(trace.namespace, device, next_hop, "gateway"))


def the_guest(subject: Subject, guest: Guest, inner: str) -> Iterator[Finding]:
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
