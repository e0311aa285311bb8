"""Does a packet get out, and its answer back? Each way is traced through the kernel's routes and rules."""

from collections.abc import Iterator

from l3agent.admin import tracing
from l3agent.admin.check.subject import Finding, Guest, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES, INNER_DEVICES, Place
from l3agent.model.components import ComponentType
from l3agent.model.values import IP
from l3agent.state.diagnostics import Level, Trace

# No packet is sent to them. Of each family, the first that the router has no route of its own for is taken.
_FAR = tuple(
    map(IP, ("198.51.100.1", "192.0.2.1", "203.0.113.1", "198.18.0.1", "2001:db8:ffff::1", "3fff::1"))
)
_ROUTES = (
    "see `l3agent show` for the routes, and `ip route show table all` in that namespace for others' routes"
)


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


class _Path:
    def __init__(self, subject: Subject, place: Place, guest: Guest) -> None:
        self._subject, self._place, self._guest = subject, place, guest
        self._far = _far(subject, guest.address.version)
        self._device = next(
            (d for d, own in place.own_addresses(INNER_DEVICES) if own.holds(guest.address)), None
        )
        self._who = guest.address if guest.is_real else f"a host such as {guest.address}"

    def _trace(
        self, source: IP, destination: IP, device: str | None, *, is_reply: bool = False
    ) -> Iterator[Trace]:
        """If the tenant's firewall drops it, a second trace shows what lies behind."""
        subject = self._subject
        port = None if is_reply else subject.port
        for without_firewall in (False, True):
            question = tracing.Question(
                source, destination, subject.protocol, port, device, is_reply, without_firewall
            )
            yield (trace := tracing.trace(subject.inventory.view, subject.router_id, question))
            if trace.dropped_by != "firewall":
                return

    def _judge(
        self, check: str, what: str, traces: Iterator[Trace], ends: tuple[str, ...]
    ) -> Iterator[Finding]:
        """`ends` are the devices by which it may leave."""
        for trace in traces:
            for caveat in (caveat for caveat in trace.caveats if "source port" not in caveat):
                yield Finding("rules", "warning", caveat)
            if trace.dropped_by == "firewall":
                level: Level = "error" if self._subject.port else "warning"
                text = f"the tenant's firewall drops {what} ({trace.reason})"
                yield Finding(
                    "firewall",
                    level,
                    text,
                    "ask with --tcp or --udp; the tenant can change the rules",
                    trace.namespace,
                )
            elif trace.dropped_by or trace.verdict == "unknown":
                verb = "drops" if trace.dropped_by else "may drop"
                text = f"another program's rule {verb} {what}: {trace.reason}"
                yield Finding(
                    "rules", "error", text, "delete that rule, and stop whatever writes it", trace.namespace
                )
            elif trace.verdict != "leaves" or not (trace.device or "").startswith(ends):
                fate = {"dropped": "is dropped:", "local": "goes nowhere:"}.get(
                    trace.verdict, "goes the wrong way,"
                )
                yield Finding(
                    check, self._severity(check), f"{what} {fate} {trace.reason}", _ROUTES, trace.namespace
                )
            else:
                yield Finding(check, "ok", f"{what} leaves {trace.reason}", None, trace.namespace)

    def _severity(self, check: str) -> Level:
        """A subnet that is routed, and not translated, may be kept from the outside on purpose."""
        nat = self._place.wanted.nat.gateway
        router = self._subject.router
        is_translated = self._guest.address.version == 4 and (
            self._guest.floating or (nat.snat if nat else router and router.enable_snat)
        )
        return "error" if is_translated or check == "reply" else self._subject.severity

    def findings(self) -> Iterator[Finding]:
        guest, wanted, far = self._guest, self._place.wanted, self._far
        if self._device is None:
            return
        outer: tuple[str, ...] = EXTERNAL_DEVICES
        if wanted.component is ComponentType.DISTRIBUTED and not guest.floating:
            # To the SNAT host.
            outer = (*EXTERNAL_DEVICES, self._device)
        # A tenant may send everything to an appliance of their own.
        elif any(
            not r.destination.length and r.hops[0].device.startswith(INNER_DEVICES)
            for r in self._place.routes
        ):
            outer = (*EXTERNAL_DEVICES, *INNER_DEVICES)
        yield from self._judge(
            "path",
            f"a packet from {self._who} to {far}",
            self._trace(guest.address, far, self._device),
            outer,
        )
        if guest.floating:
            yield from self._judge(
                "path",
                f"a packet from {far} to {guest.floating}",
                self._trace(far, guest.floating, None),
                (self._device,),
            )
        entrance = (
            wanted.fip_link.device
            if wanted.fip_link and guest.floating
            else next((p.device for p in wanted.ports if p.device.startswith("qg-")), None)
        )
        if entrance:
            traces = self._trace(far, guest.address, entrance, is_reply=True)
            yield from self._judge("reply", f"the reply to {self._who}", traces, (self._device,))


def both_ways(subject: Subject) -> Iterator[Finding]:
    router = subject.router
    if router and not router.gw_port:
        yield Finding(
            "path", subject.severity, "the router has no gateway", "openstack router set --external-gateway"
        )
    versions = {own.version for own in router.gw_port.addresses} if router and router.gw_port else ()
    for place in subject.serving:
        for guest in subject.guests(place):
            if guest.address.version in versions or (
                versions and subject.match and subject.match.fixed_address
            ):
                yield from _Path(subject, place, guest).findings()
