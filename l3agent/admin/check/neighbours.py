"""Do the gateway and the VMs answer now, also to a full-sized packet?"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from l3agent.admin.check.subject import MOST_FOLLOWED, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES, Place, fip_next_hops
from l3agent.model.components import ComponentType
from l3agent.model.values import IP
from l3agent.state.diagnostics import Finding, Interface, Level, Probe

_REMEDIES = {
    "gateway": "look at the external bridge, its uplink and VLAN, and the upstream router",
    "vm": "see that the VM runs and has this address, and that its port is wired",
    "duplicate": "find that host, and take the address from it",
    "mtu": "raise the MTU of the bridges, uplinks and tunnels between, or lower the network's",
}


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
    """The switch keeps a distributed interface's requests from other hosts."""
    for place in subject.serving:
        for guest in subject.guests(place):
            is_near = place.wanted.component is not ComponentType.DISTRIBUTED or guest.host == subject.here
            device = place.device_towards(guest.address)
            if guest.is_real and is_near and device:
                yield from _on(place, "vm", subject.severity, device, guest.address)


def _rivals(subject: Subject) -> list[Probe]:
    """An address without a floating IP depends on the gateway's."""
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
    """Anyone may ignore pings. So only a difference between two of them counts."""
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
