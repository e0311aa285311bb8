"""Follows a traced packet through hooks and namespaces, by the kernel's own route look-ups."""

import contextlib
import errno
import socket
import struct
from typing import Any, NamedTuple

from l3agent.dataplane.diagnostics.hooks import Hooks
from l3agent.dataplane.diagnostics.ruleset import Dropped, NotUnderstood, Packet
from l3agent.dataplane.linux import links, netns, rules
from l3agent.dataplane.linux.netlink import FAMILY, Netlink, address, attribute, attributes, number
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.session import Session
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Cidr
from l3agent.state.diagnostics import Dropper, Interface, RuleHit, Trace, TraceQuery, TraceStep, Verdict
from l3agent.state.network import device_name, selectors_of

_RTM_GETROUTE = 26
_RTMSG = struct.Struct("=BBBBBBBBI")
_DST, _SRC, _IIF, _OIF, _GATEWAY, _MULTIPATH, _TABLE, _MARK = 1, 2, 3, 4, 5, 9, 15, 16
_LOOKUP_TABLE, _FIB_MATCH = 0x1000, 0x2000
_UNICAST, _LOCAL, _BROADCAST, _ANYCAST = 1, 2, 3, 4
_TABLE_NAMES = {254: "main", 255: "local"}
_REFUSALS = {
    errno.ENETUNREACH: "no route",
    errno.EHOSTUNREACH: "no route",
    errno.EXDEV: "the reverse path filter refuses this source on this device",
    errno.EACCES: "a route or rule prohibits it",
    errno.EINVAL: "a blackhole route, or a source or destination that cannot be routed from this device",
}
_MOST_NAMESPACES = 8


class Refused(Exception):
    """The kernel would not route the packet."""


class RoutingDecision(NamedTuple):
    local: bool
    table: int
    prefix: str
    ifindex: int
    gateway: IP | None
    multipath: bool

    @property
    def table_name(self) -> str:
        return _TABLE_NAMES.get(self.table, str(self.table))


def look_up(
    netlink: Netlink, destination: IP, source: IP | None = None, incoming: int = 0, mark: int = 0
) -> RoutingDecision:
    bits = len(destination.packed) * 8
    selectors = attribute(_DST, destination.packed) + attribute(_MARK, mark)
    if source:
        selectors += attribute(_SRC, source.packed) + attribute(_IIF, incoming)

    def ask(flags: int) -> bytes:
        header = _RTMSG.pack(FAMILY[destination.version], bits, bits if source else 0, 0, 0, 0, 0, 0, flags)
        try:
            reply = netlink.get(_RTM_GETROUTE, header + selectors)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            raise Refused(_REFUSALS[error.errno]) from None
        if reply is None:
            raise Refused("no route")
        return reply

    # IPv6 always names the table, and refuses the flag.
    table_flag = _LOOKUP_TABLE if destination.version == 4 else 0
    chosen = ask(table_flag)
    kind, values = chosen[7], attributes(chosen, _RTMSG.size)
    if kind not in (_UNICAST, _LOCAL, _BROADCAST, _ANYCAST):
        raise Refused("no route")
    entry = ask(table_flag | _FIB_MATCH)
    described = attributes(entry, _RTMSG.size)
    return RoutingDecision(
        kind != _UNICAST,
        number(values.get(_TABLE)),
        f"{address(described[_DST])}/{entry[1]}" if _DST in described else "default",
        number(values.get(_OIF)),
        IP.from_bytes(values[_GATEWAY]) if _GATEWAY in values else None,
        _MULTIPATH in described,
    )


def rule_for(
    netlink: Netlink, table: int, source: IP, destination: IP, incoming: str, mark: int
) -> str | None:
    """The first policy rule that leads this packet to the table, as the kernel names only that."""
    for rule in rules.read(netlink):
        if (
            (rule.version, rule.table) == (source.version, table)
            and rule.incoming in (None, incoming)
            and rule.mark in (None, mark)
            and (rule.source is None or Cidr(rule.source).holds(source))
            and (rule.destination is None or Cidr(rule.destination).holds(destination))
        ):
            selectors = f"from {rule.source or 'all'}{selectors_of(rule)}"
            return f"{rule.priority}: {selectors} lookup {_TABLE_NAMES.get(table, table)}"
    return None


def forwards(version: int, device: str) -> bool:
    """Whether the device forwards, in the namespace that this thread has entered."""
    where = f"ipv4/conf/{device}" if FAMILY[version] == socket.AF_INET else "ipv6/conf/all"
    with open(f"/proc/sys/net/{where}/forwarding") as file:
        return file.read().strip() != "0"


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

    def _note(self, kind: Any, text: str, hit: RuleHit | None = None) -> None:
        self._steps.append(TraceStep(self._place.namespace, kind, text, hit))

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
            except (Dropped, Refused) as cause:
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
            with contextlib.suppress(Refused):
                return names[look_up(netlink, address).ifindex]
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
        if not forwards(packet.source.version, packet.incoming):
            raise Dropped("forwarding is off")
        if packet.outgoing == packet.incoming and packet.incoming.startswith("fg-"):
            raise Dropped(f"{packet.destination} is not behind {packet.incoming} on this host")
        next_hop = packet.next_hop = decision.gateway or packet.destination
        hooks.run("forward", packet)
        hooks.run("postrouting", packet)
        self._note("leave", f"by {packet.outgoing} to {next_hop}")
        return next_hop

    def _route(self, netlink: Netlink, devices: links.Links) -> RoutingDecision:
        packet = self._packet
        try:
            decision = look_up(
                netlink, packet.destination, packet.source, devices[packet.incoming].ifindex, packet.mark
            )
        except Refused:
            # IPv4 gives the same error for this as for a missing route.
            if not forwards(packet.source.version, packet.incoming):
                raise Dropped("forwarding is off") from None
            raise
        if rule := rule_for(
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
