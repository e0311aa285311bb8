"""Runs a traced packet through one nftables table, as the kernel lists it."""

import dataclasses
import functools
import json
import operator
import re
from collections.abc import Callable
from typing import Any, Literal, Protocol

from l3agent.dataplane.nftables.listing import own_count
from l3agent.dataplane.nftables.rules import NEIGHBOUR_CHAIN
from l3agent.dataplane.nftables.session import Session
from l3agent.model.values import IP, Cidr
from l3agent.state.boundary import EXPLANATIONS, counter_name
from l3agent.state.diagnostics import Dropper, RuleHit

PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "dccp": 33, "icmpv6": 58, "sctp": 132, "udplite": 136}
_SNAT, _DNAT, _NEW, _ESTABLISHED, _SYN = 16, 32, 8, 2, 2
# A client's, as the question names none.
_SOURCE_PORT = 49152
_ECHO_REQUEST = {"icmp": 8, "icmpv6": 128}
# Releases of libnftables differ in which constants they list as numbers.
_SYMBOLS = PROTOCOLS | {"ipv4": 2, "ipv6": 10, "original": 0, "reply": 1, "ipv6-icmp": 58}
_NO_EFFECT = ("continue", "counter", "log", "notrack", "ct helper")
_RULE_LINE = re.compile(r"^\s*(.*) # handle (\d+)$", re.MULTILINE)
_REFUSING = ("_denied", "_rejected")
_DEEPEST = 16
_BOUNDARY_CAUSES = {counter_name(reason): text.cause for reason, text in EXPLANATIONS.items()}
# Statements of other programs' rules. Of the rest, none can stop or change a packet.
_PASSING = frozenset({"accept", "return", "goto"})
_HARMLESS = frozenset({"match", "limit", "quota", "set", "accept", "return", *_NO_EFFECT})


class Note(Protocol):
    def __call__(
        self, kind: Literal["dnat", "snat", "limit", "filter"], text: str, hit: RuleHit | None = None
    ) -> None: ...


class Dropped(Exception):
    """A rule drops the traced packet. The text names the rule."""

    def __init__(self, text: str, by: Dropper | None = None) -> None:
        super().__init__(text)
        self.by = by


class NotUnderstood(Exception):
    """A rule that we do not write could decide the packet's fate."""


@dataclasses.dataclass
class Packet:
    """A traced packet, as it is on its way through one namespace."""

    source: IP
    destination: IP
    protocol: str
    port: int | None
    incoming: str
    outgoing: str = ""
    next_hop: IP | None = None
    mark: int = 0
    status: int = 0
    redirected: bool = False
    # The kernel encrypts it, or has decrypted it.
    is_encrypted: bool = False
    is_reply: bool = False
    assumptions: set[str] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self.first_source, self.first_destination = self.source, self.destination

    @property
    def target(self) -> str:
        return f"{self.destination} port {self.port}" if self.port else self.destination


_SYMBOLS |= {"expected": 1, "confirmed": 8, "snat": _SNAT, "dnat": _DNAT}


_SYMBOLS |= {"invalid": 1, "established": _ESTABLISHED, "related": 4, "new": _NEW, "syn": _SYN, "ack": 16}


class _NoMatch(Exception):
    """The rule ends here, as when a map lacks the key or the packet lacks the header."""


def _fits(value: Any, pattern: Any) -> bool:
    match pattern:
        case {"elem": {"val": inner}}:
            return _fits(value, inner)
        case {"concat": parts}:
            return all(map(_fits, value, parts))
        case {"prefix": {"addr": first, "len": length}}:
            return Cidr(f"{first}/{length}").holds(value)
        case {"range": [first, last]} if isinstance(value, IP):
            return IP(first).number <= value.number <= IP(last).number
        case {"range": [int(first), int(last)]}:
            return bool(first <= value <= last)
        case {"set": list(members)}:
            return any(_fits(value, member) for member in members)
        case str() if isinstance(value, IP):
            return value == IP(pattern)
        case str() if isinstance(value, str):
            return value.startswith(pattern[:-1]) if pattern.endswith("*") else value == pattern
        case str() if pattern in _SYMBOLS:
            return bool(value == _SYMBOLS[pattern])
        case int():
            return bool(value == pattern)
    raise NotUnderstood


class NftTable:
    """Runs a packet through one nftables table, as the kernel lists it.

    A rule that cannot be followed ends the trace in a table of ours, and is a caveat in any other.
    """

    def __init__(
        self,
        session: Session,
        name: str,
        caveats: list[str],
        *,
        is_foreign: bool,
        feature: str | None,
        way_back: Callable[[IP], str],
        note: Note,
    ) -> None:
        self._name, self._caveats, self._way_back, self._note = name, caveats, way_back, note
        self._dropper: Dropper | None = "another program" if is_foreign else feature
        self._is_foreign, self._prefix = is_foreign, f"table {name} " if is_foreign else ""
        self.base_chains: list[dict[str, Any]] = []
        self._rules: dict[str, list[dict[str, Any]]] = {}
        self._sets: dict[str, list[Any]] = {}
        # The second: an earlier rule may have let the packet past.
        self._translated = self._in_doubt = False
        large = session.has_many_rules(name.removeprefix("inet "))
        # In a child process, an unknown rule cannot crash us.
        for entry in json.loads(session.nft.list(f"table {name}", large=large or is_foreign))["nftables"]:
            ((kind, body),) = entry.items()
            if kind == "chain" and "hook" in body and (is_foreign or body["name"] != NEIGHBOUR_CHAIN):
                self.base_chains.append(body)
            elif kind == "rule":
                self._rules.setdefault(body["chain"], []).append(body)
            elif kind in ("set", "map"):
                self._sets[f"@{body['name']}"] = body.get("elem", [])
        listed = _RULE_LINE.findall(session.nft.list_as_text(f"table {name}", large=large))
        self._texts = {int(handle): text for text, handle in listed}

    def run(self, chain: dict[str, Any], packet: Packet) -> bool:
        """Returns whether the packet was translated."""
        self._translated = self._in_doubt = False
        if not self._chain(chain["name"], packet, 0) and chain.get("policy") == "drop":
            self._drop(f"the policy of {self._prefix}chain {chain['name']}")
        return self._translated

    def _drop(self, where: str) -> None:
        if not self._in_doubt:
            raise Dropped(where, self._dropper)
        self._caveats.append(f"another program's rule may drop it: {where}")

    def _boundary_cause(self, rule: dict[str, Any]) -> str | None:
        counters = (str(statement.get("counter")) for statement in rule["expr"] if not self._is_foreign)
        return next(filter(None, map(_BOUNDARY_CAUSES.get, counters)), None)

    def _doubt(self, rule: dict[str, Any], where: str) -> None:
        if not self._is_foreign:
            raise NotUnderstood(where) from None
        statements = {kind for statement in rule["expr"] for kind in statement}
        self._in_doubt |= bool(statements & _PASSING)
        if statements - _HARMLESS:
            self._caveats.append(f"another program's rule may drop or change it: {where}")

    def _chain(self, name: str, packet: Packet, depth: int) -> bool:
        """Whether a rule accepted the packet."""
        for rule in self._rules.get(name, ()):
            where = f"{self._prefix}chain {name}: {self._texts.get(rule['handle'], '?')}"
            try:
                verdict = next(filter(None, (self._statement(s, packet, where) for s in rule["expr"])), None)
            except _NoMatch:
                continue
            except (NotUnderstood, LookupError, TypeError, ValueError, AttributeError):
                self._doubt(rule, where)
                continue
            self._note_hit(rule, packet, where)
            match verdict:
                case {"drop": _} if cause := self._boundary_cause(rule):
                    raise Dropped(f"the router's boundary drops it, because {cause}", "boundary")
                case {"drop": _}:
                    self._drop(where)
                    return True
                case {"accept": _}:
                    return True
                case {"return": _}:
                    return False
                case {"goto": {"target": target}} if depth < _DEEPEST:
                    return self._go_to(target, packet, depth, where)
                case {"jump": {"target": target}} if depth < _DEEPEST:
                    if self._chain(target, packet, depth + 1):
                        return True
        return False

    def _note_hit(self, rule: dict[str, Any], packet: Packet, where: str) -> None:
        if self._dropper and not self._is_foreign and (label := rule.get("comment")):
            for count in (count for count in map(own_count, rule["expr"]) if count is not None):
                hit = RuleHit(self._dropper, rule["chain"], label, count, packet.incoming, packet.outgoing)
                self._note("filter", where, hit)

    def _go_to(self, target: str, packet: Packet, depth: int, where: str) -> bool:
        try:
            return self._chain(target, packet, depth + 1)
        except Dropped as cause:
            # Many rules lead to a chain that only refuses, and the one that matched tells more.
            is_last_step = str(cause).startswith(f"chain {target}:") and target.endswith(_REFUSING)
            raise Dropped(where if is_last_step else str(cause), cause.by) from None

    def _statement(self, statement: dict[str, Any], packet: Packet, where: str) -> dict[str, Any] | None:
        """Returns a verdict, or None to go on."""
        ((kind, body),) = statement.items()
        if kind in ("accept", "drop", "return", "goto", "jump"):
            return statement
        if kind == "reject":
            return {"drop": None}
        if kind in ("dnat", "snat", "redirect"):
            self._translate(kind, body, packet, where)
            self._translated = True
            return {"accept": None}
        if kind == "match":
            if not self._matches(body, packet):
                raise _NoMatch
        elif kind == "mangle" and body["key"] == {"meta": {"key": "mark"}}:
            packet.mark = self._value(body["value"], packet)
        elif kind == "limit" and "map" in body:
            _, _, rate, _, *in_packets = self._value(body, packet).split("_")
            amount = f"{rate} packets/s" if in_packets else f"{int(rate) * 8 // 1000} kbit/s"
            self._note("limit", f"what exceeds {amount} is dropped")
            raise _NoMatch
        elif kind == "set" and not self._is_foreign:
            self._note("limit", f"connections beyond its sender's limit are dropped  ({where})")
            raise _NoMatch
        elif kind == "mangle" and (body["key"] == {"ct": {"key": "mark"}} or "tcp option" in body["key"]):
            pass
        elif kind not in _NO_EFFECT and (kind != "limit" or body.get("inv") or self._is_foreign):
            raise NotUnderstood
        return None

    def _translate(self, kind: str, body: dict[str, Any], packet: Packet, where: str) -> None:
        if kind == "redirect":
            packet.port, packet.redirected = self._value(body["port"], packet), True
            self._note("dnat", f"to this namespace, port {packet.port}  ({where})")
            return
        target = self._value(body["addr"], packet)
        address, port = target["concat"] if isinstance(target, dict) else (target, body.get("port"))
        if IP(address).version != packet.source.version:
            raise _NoMatch
        if kind == "snat" and address == packet.source:
            self._note("snat", f"none  ({where})")
        elif kind == "snat":
            self._note("snat", f"{packet.source} becomes {address}  ({where})")
            packet.source, packet.status = IP(address), packet.status | _SNAT
        else:
            before = packet.target
            packet.destination, packet.status = IP(address), packet.status | _DNAT
            packet.port = int(self._value(port, packet)) if port else packet.port
            self._note("dnat", f"{before} becomes {packet.target}  ({where})")

    def _matches(self, body: dict[str, Any], packet: Packet) -> bool:
        value, pattern = self._value(body["left"], packet), body["right"]
        if body["op"] in ("in", "!"):
            flags = pattern if isinstance(pattern, list) else [pattern]
            found = any(value & self._value(flag, packet) for flag in flags)
            return found if body["op"] == "in" else not found
        if isinstance(pattern, str) and pattern.startswith("@"):
            pattern = {"set": self._sets[pattern]}
        return _fits(value, pattern) == {"==": True, "!=": False}[body["op"]]

    def _value(self, expression: Any, packet: Packet) -> Any:
        match expression:
            case int() | str():
                return _SYMBOLS.get(str(expression), expression)
            case {"&": [left, right]}:
                return self._value(left, packet) & self._value(right, packet)
            case {"^": [left, right]}:
                return self._value(left, packet) ^ self._value(right, packet)
            case {"|": list(flags)} | list(flags):
                return functools.reduce(operator.or_, (self._value(flag, packet) for flag in flags))
            case {"concat": parts}:
                return [self._value(part, packet) for part in parts]
            case {"map": {"key": key, "data": str(name)}}:
                value = self._value(key, packet)
                for pattern, result in self._sets[name]:
                    if _fits(value, pattern):
                        return result
                raise _NoMatch
            case {"meta": {"key": key}}:
                return {
                    "iifname": packet.incoming,
                    "oifname": packet.outgoing,
                    "mark": packet.mark,
                    "nfproto": _SYMBOLS[f"ipv{packet.source.version}"],
                    "l4proto": PROTOCOLS[packet.protocol],
                    "ipsec": packet.is_encrypted,
                }[key]
            case {"payload": {"protocol": header, "field": field}}:
                return _header_field(packet, header, field)
            case {"rt": {"key": "ipsec"}}:
                return packet.is_encrypted
            case {"ct": {"key": "proto-src", "dir": direction}}:
                if direction == "original":
                    packet.assumptions.add(f"the source port was taken to be {_SOURCE_PORT}")
                return _SOURCE_PORT if direction == "original" else packet.port
            case {"ct": {"key": key, "dir": direction}}:
                return _tracked_address(packet, key, direction)
            case {"ct": {"key": key}}:
                state = _ESTABLISHED if packet.is_reply else _NEW
                return {
                    "status": packet.status,
                    "direction": int(packet.is_reply),
                    "state": state,
                    "mark": 0,
                }[key]
            case {"fib": {"result": "oifname", "flags": ["saddr"] | "saddr"}}:
                return self._way_back(packet.source)
            case {"fib": {"result": "oifname", "flags": ["daddr"] | "daddr"}}:
                return self._way_back(packet.destination)
            case {"rt": {"key": "nexthop", "family": family}}:
                if (family == "ip") != (packet.source.version == 4):
                    raise _NoMatch
                return packet.next_hop
        raise NotUnderstood


def _header_field(packet: Packet, header: str, field: str) -> Any:
    if header in ("ip", "ip6"):
        if (header == "ip") != (packet.source.version == 4):
            raise _NoMatch
        protocol = PROTOCOLS[packet.protocol]
        fields = {"saddr": packet.source, "daddr": packet.destination}
        return (fields | {"protocol": protocol, "nexthdr": protocol})[field]
    if header != packet.protocol and (header != "th" or packet.port is None):
        raise _NoMatch
    return (
        {"type": _ECHO_REQUEST[header]}[field]
        if header in _ECHO_REQUEST
        else {"dport": packet.port, "flags": _SYN}[field]
    )


def _tracked_address(packet: Packet, key: str, direction: str) -> IP:
    family, _, field = key.rpartition(" ")
    if family and (family == "ip") != (packet.source.version == 4):
        raise _NoMatch
    return {
        ("original", "saddr"): packet.first_source,
        ("original", "daddr"): packet.first_destination,
        ("reply", "saddr"): packet.destination,
        ("reply", "daddr"): packet.source,
    }[direction, field]
