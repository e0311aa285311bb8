"""The packet's way from hook to hook, and from namespace to namespace."""

import contextlib
from typing import Any

from l3agent.dataplane.diagnostics import routing
from l3agent.dataplane.diagnostics.hooks import Hooks
from l3agent.dataplane.diagnostics.packet import Dropped, NotUnderstood, Packet
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.session import Session
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import IP
from l3agent.state.diagnostics import Dropper, Interface, Trace, TraceQuery, TraceStep, Verdict
from l3agent.state.names import device_name

_MOST_NAMESPACES = 8


class _Walk:
    def __init__(self, question: TraceQuery) -> None:
        self._question, self._place = question, question.arrives
        self._steps: list[TraceStep] = []
        self._caveats: list[str] = []
        self._assumptions: list[str] = []
        protocol = (
            "icmpv6" if (question.protocol, question.source.version) == ("icmp", 6) else question.protocol
        )
        self._packet = Packet(question.source, question.destination, protocol, question.port, "")

    def _note(self, kind: Any, text: str) -> None:
        self._steps.append(TraceStep(self._place.namespace, kind, text))

    def _end(
        self, verdict: Verdict, reason: str, next_hop: IP | None = None, by: Dropper | None = None
    ) -> Trace:
        packet = self._packet
        return Trace(
            verdict,
            reason,
            self._place.namespace,
            packet.outgoing if verdict == "leaves" else None,
            next_hop,
            packet.source,
            packet.destination,
            packet.port,
            tuple(self._steps),
            (*self._caveats, *self._assumptions),
            by,
            tuple(self._assumptions),
        )

    def run(self) -> Trace:
        for _ in range(_MOST_NAMESPACES):
            name, old = self._place.namespace, self._packet
            # A namespace starts with no mark, and tracks the connection anew.
            self._packet = Packet(old.source, old.destination, old.protocol, old.port, self._place.device)
            self._packet.is_encrypted, self._packet.is_reply = (
                bool(self._question.encrypted),
                self._question.is_reply,
            )
            self._packet.status = conntrack.SOURCE_NAT if self._question.is_reply else 0
            if not netns.exists(name):
                return self._end("dropped", f"the namespace {name} is missing")
            try:
                with (
                    netns.entered(name) as inside,
                    Netlink(inside) as netlink,
                    contextlib.closing(Session(inside)) as session,
                ):
                    next_hop = self._cross(netlink, session)
            except (Dropped, routing.Refused) as cause:
                self._note("drop", str(cause))
                return self._end("dropped", str(cause), by=cause.by if isinstance(cause, Dropped) else None)
            except NotUnderstood as rule:
                return self._end("unknown", f"a rule that l3agent did not write is in the way ({rule})")
            if next_hop is None:
                return self._end("local", "it is for the namespace itself")
            following = self._following(next_hop)
            if following is None:
                stays_inside = self._packet.outgoing.startswith(("qr-", "sg-", "fg-"))
                way = None if stays_inside else self._question.encrypted
                return self._end("leaves", way or f"by {self._packet.outgoing} to {next_hop}", next_hop)
            self._place = following
        return self._end("dropped", "it loops among this host's namespaces")

    def _cross(self, netlink: Netlink, session: Session) -> IP | None:
        """Returns the next hop, or None if the packet is delivered here."""
        packet, devices = self._packet, links.read_all(netlink)
        names = devices.names()
        self._note("arrive", f"on {packet.incoming}: {packet.protocol} {packet.source} to {packet.target}")
        if packet.incoming not in devices or not devices[packet.incoming].up:
            raise Dropped(f"the device {packet.incoming} is missing or down")

        def way_back(address: IP) -> str:
            with contextlib.suppress(routing.Refused):
                return names[routing.look_up(netlink, address).ifindex]
            return ""

        hooks = Hooks(session, self._question, way_back, self._note)
        try:
            return self._pass_hooks(netlink, devices, hooks)
        finally:
            self._caveats += (f"{self._place.namespace}: {text}" for text in dict.fromkeys(hooks.caveats))
            self._assumptions += (f"{self._place.namespace}: {text}" for text in packet.assumptions)

    def _pass_hooks(self, netlink: Netlink, devices: links.Links, hooks: Hooks) -> IP | None:
        packet = self._packet
        hooks.run("prerouting", packet)
        decision = None if packet.redirected else self._route(netlink, devices)
        if decision is None or decision.local:
            hooks.run("input", packet)
            return None
        if not routing.forwards(packet.source.version, packet.incoming):
            raise Dropped("forwarding is off")
        if packet.outgoing == packet.incoming and packet.incoming.startswith("fg-"):
            raise Dropped(f"{packet.destination} is not behind {packet.incoming} on this host")
        next_hop = packet.next_hop = decision.gateway or packet.destination
        hooks.run("forward", packet)
        hooks.run("postrouting", packet)
        self._note("leave", f"by {packet.outgoing} to {next_hop}")
        return next_hop

    def _route(self, netlink: Netlink, devices: links.Links) -> routing.RoutingDecision:
        packet = self._packet
        try:
            decision = routing.look_up(
                netlink, packet.destination, packet.source, devices[packet.incoming].ifindex, packet.mark
            )
        except routing.Refused:
            # IPv4 gives the same error for this as for a missing route.
            if not routing.forwards(packet.source.version, packet.incoming):
                raise Dropped("forwarding is off") from None
            raise
        if rule := routing.rule_for(
            netlink, decision.table, packet.source, packet.destination, packet.incoming, packet.mark
        ):
            self._note("rule", rule)
        if decision.local:
            self._note("route", f"local {decision.prefix}")
            return decision
        packet.outgoing = devices.names()[decision.ifindex]
        via = f" via {decision.gateway}" if decision.gateway else ""
        several = " (one of several next hops)" if decision.multipath else ""
        self._note(
            "route", f"{decision.prefix}{via} dev {packet.outgoing} table {decision.table_name}{several}"
        )
        return decision

    def _following(self, next_hop: IP) -> Interface | None:
        """The next of this host's namespaces on the way."""
        prefix, _, rest = self._packet.outgoing.partition("-")
        if prefix == "rfp" and self._question.floating:
            return Interface(self._question.floating, f"fpr-{rest}")
        if prefix == "fpr":
            for name in NamespaceId.among(netns.names()):
                if name.is_qrouter and device_name("fpr", name.owner_id) == self._packet.outgoing:
                    return Interface(name, f"rfp-{rest}")
        near = (neighbour.place for neighbour in self._question.neighbours if neighbour.address == next_hop)
        return next(near, None) if prefix == "qr" else None


def follow(question: TraceQuery) -> Trace:
    return _Walk(question).run()
