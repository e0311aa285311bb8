"""Do the gateway and the VMs answer now, also to a full-sized packet?"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from l3agent.admin.check.subject import MOST_FOLLOWED, Finding, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES, Place, fip_next_hops
from l3agent.model.components import ComponentType
from l3agent.model.values import IP
from l3agent.state.diagnostics import Interface, Level, Probe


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
            device = next(
                (d for d, own in place.own_addresses(INNER_DEVICES) if own.holds(guest.address)), None
            )
            if guest.is_real and is_near and device:
                yield from _on(place, "vm", subject.severity, device, guest.address)


def _rivals(subject: Subject) -> list[Probe]:
    asked = subject.match and (
        subject.match.floating_address or (subject.match.kind != "fixed" and subject.match.address)
    )
    return [
        Probe(Interface(place.wanted.name, address.device), "rival", address.cidr.ip, address.cidr.ip)
        for place in subject.serving
        for address in place.wanted.addresses
        if address.device.startswith(EXTERNAL_DEVICES) and address.cidr.version == 4
        if address.cidr.ip == asked or (not asked and (address.cidr.host_bits or not subject.match))
    ][:MOST_FOLLOWED]


def answers(subject: Subject) -> Iterator[Finding]:
    neighbours, rivals = [*_gateways(subject), *_vms(subject)], _rivals(subject)
    heard = subject.dataplane.probe([*(each.probe for each in neighbours), *rivals])
    remedies = {
        "gateway": "look at the external bridge, its uplink and VLAN, and the upstream router",
        "vm": "see that the VM runs and has this address, and that its port is wired",
    }
    for each, mac in zip(neighbours, heard, strict=False):
        place, how = each.probe.place, "ARP" if each.probe.target.version == 4 else "NDP"
        if mac:
            yield Finding(each.check, "ok", f"{each} answers {how}, as {mac}", None, place.namespace)
        else:
            text = f"{each} does not answer {how} on {place.device}"
            yield Finding(each.check, each.severity, text, remedies[each.check], place.namespace)
    for probe, mac in zip(rivals, heard[len(neighbours) :], strict=True):
        if mac:
            text = f"{mac} answers for {probe.target} too"
            yield Finding(
                "duplicate",
                "error",
                text,
                "find that host, and take the address from it",
                probe.place.namespace,
            )


def _routed_sources(subject: Subject, gateway: _Neighbour) -> Iterator[tuple[str, Probe]]:
    """Pings from the router's address on each subnet that is not translated, and so needs a route back."""
    probe = gateway.probe
    for place in (place for place in subject.serving if place.wanted.name == probe.place.namespace):
        nat, guests = (
            place.wanted.nat.gateway,
            [guest for guest in subject.guests(place) if not guest.floating],
        )
        for _, own in (
            place.own_addresses(INNER_DEVICES) if nat and (probe.target.version == 6 or not nat.snat) else ()
        ):
            if own.version == probe.target.version and any(own.holds(guest.address) for guest in guests):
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
        if answer:
            yield Finding(
                "mtu", "ok", f"{each} answers a ping of {each.mtu} bytes", None, each.probe.place.namespace
            )
        else:
            text = f"{each} answers a small ping, and none of {each.mtu} bytes, the network's MTU"
            remedy = "raise the MTU of the bridges, uplinks and tunnels between, or lower the network's"
            yield Finding("mtu", each.severity, text, remedy, each.probe.place.namespace)
    for (gateway, subnet, probe), answer in zip(routed, heard[len(sized) :], strict=True):
        if not answer:
            text = f"{gateway} answers {gateway.probe.source}, but has no route back to {subnet}"
            yield Finding(
                "reply",
                subject.severity,
                text,
                f"route {subnet} to {gateway.probe.source} upstream",
                probe.place.namespace,
            )
