"""Runs a new connection's first packet through our nftables tables, as the kernel lists them."""

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any, Literal

from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.nftables.table import NAME
from l3agent.model.values import IP, Cidr

Note = Callable[[Literal["dnat", "snat", "limit"], str], None]

PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "dccp": 33, "icmpv6": 58, "sctp": 132, "udplite": 136}
_SNAT, _DNAT, _NEW, _SYN = 16, 32, 8, 2
# A client's, as the question names none.
_SOURCE_PORT = 49152
_ECHO_REQUEST = {"icmp": 8, "icmpv6": 128}
# Releases of libnftables differ in which constants they list as numbers.
_SYMBOLS = PROTOCOLS | {"ipv4": 2, "ipv6": 10, "original": 0, "reply": 1, "ipv6-icmp": 58}
_SYMBOLS |= {"expected": 1, "snat": _SNAT, "dnat": _DNAT}
_SYMBOLS |= {"invalid": 1, "established": 2, "related": 4, "new": _NEW, "syn": _SYN}
_NO_EFFECT = ("continue", "counter", "log", "notrack", "ct helper")
_RULE_LINE = re.compile(r"^\s*(.*) # handle (\d+)$", re.MULTILINE)
_REFUSING = ("_denied", "_rejected")
_DEEPEST = 16


class Dropped(Exception):
    """The text is the rule."""


class NotUnderstood(Exception):
    """A rule that we do not write could decide the packet's fate."""


class _NoMatch(Exception):
    """The rule ends here, as when a map lacks the key or the packet lacks the header."""


@dataclasses.dataclass
class Packet:
    source: IP
    destination: IP
    protocol: str
    port: int | None
    incoming: str
    outgoing: str = ""
    mark: int = 0
    status: int = 0
    redirected: bool = False
    # A VPN tunnel that is up carries it.
    tunnelled: bool = False

    def __post_init__(self) -> None:
        self.first_source, self.first_destination = self.source, self.destination

    @property
    def target(self) -> str:
        return f"{self.destination} port {self.port}" if self.port else self.destination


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


class Ruleset:
    def __init__(self, session: Session, way_back: Callable[[IP], str], note: Note) -> None:
        """`way_back` gives the device that the kernel routes an address to."""
        self._way_back, self._note = way_back, note
        self._chains: list[dict[str, Any]] = []
        # Names and handles count within a table, and this is the one that the packet is in.
        self._table = NAME
        # At this hook, which then asks no other NAT chain.
        self._translated = False
        self._rules: dict[tuple[str, str], list[dict[str, Any]]] = {}
        self._sets: dict[tuple[str, str], list[Any]] = {}
        self._texts: dict[tuple[str, int], str] = {}
        self.caveats: list[str] = []
        chains = (entry.get("chain", {}) for entry in json.loads(session.nft.list("chains"))["nftables"])
        tables = {f"{chain['family']} {chain['table']}" for chain in chains if "hook" in chain}
        ours = session.socket.our_tables()
        foreign = tables - {f"inet {name}" for name in ours}
        self.caveats += [f"the table {name} is not ours, and was not followed" for name in foreign]
        if ours.get(NAME) != 0:
            self.caveats.append(f"the table {NAME} is missing or dormant: nothing is translated or filtered")
        for table in (name for name, flags in ours.items() if not flags):
            self._read(session, table)
        self._chains.sort(key=lambda chain: chain["prio"])

    def _read(self, session: Session, table: str) -> None:
        for entry in json.loads(session.nft.list(f"table inet {table}"))["nftables"]:
            ((kind, body),) = entry.items()
            if kind == "chain" and "hook" in body:
                self._chains.append(body)
            elif kind == "rule":
                self._rules.setdefault((table, body["chain"]), []).append(body)
            elif kind in ("set", "map"):
                self._sets[table, f"@{body['name']}"] = body.get("elem", [])
        for text, handle in _RULE_LINE.findall(session.nft.list_as_text(f"table inet {table}")):
            self._texts[table, int(handle)] = text

    def run(self, hook: str, packet: Packet) -> None:
        """Changes the packet as the rules would."""
        self._translated = False
        for chain in (chain for chain in self._chains if chain["hook"] == hook):
            self._table = chain["table"]
            accepted = (self._translated and chain["type"] == "nat") or self._chain(chain["name"], packet, 0)
            if not accepted and chain.get("policy") == "drop":
                raise Dropped(f"the policy of chain {chain['name']}")

    def _chain(self, name: str, packet: Packet, depth: int) -> bool:
        """Whether a rule accepted the packet."""
        for rule in self._rules.get((self._table, name), ()):
            where = f"chain {name}: {self._texts.get((self._table, rule['handle']), '?')}"
            try:
                verdict = next(filter(None, (self._statement(s, packet, where) for s in rule["expr"])), None)
            except _NoMatch:
                continue
            except (NotUnderstood, LookupError, TypeError, ValueError, AttributeError):
                raise NotUnderstood(where) from None
            match verdict:
                case {"drop": _}:
                    raise Dropped(where)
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

    def _go_to(self, target: str, packet: Packet, depth: int, where: str) -> bool:
        try:
            return self._chain(target, packet, depth + 1)
        except Dropped as cause:
            # Many rules lead to a chain that only refuses, and the one that matched tells more.
            is_last_step = str(cause).startswith(f"chain {target}:") and target.endswith(_REFUSING)
            raise Dropped(where if is_last_step else cause) from None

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
            _, _, rate, _ = self._value(body, packet).split("_")
            self._note("limit", f"what exceeds {int(rate) * 8 // 1000} kbit/s is dropped")
            raise _NoMatch
        elif kind == "mangle" and (body["key"] == {"ct": {"key": "mark"}} or "tcp option" in body["key"]):
            pass
        elif kind not in _NO_EFFECT and (kind != "limit" or body.get("inv")):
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
            packet.port = int(port) if port else packet.port
            self._note("dnat", f"{before} becomes {packet.target}  ({where})")

    def _matches(self, body: dict[str, Any], packet: Packet) -> bool:
        value, pattern = self._value(body["left"], packet), body["right"]
        if body["op"] in ("in", "!"):
            flags = pattern if isinstance(pattern, list) else [pattern]
            found = any(value & self._value(flag, packet) for flag in flags)
            return found if body["op"] == "in" else not found
        if isinstance(pattern, str) and pattern.startswith("@"):
            pattern = {"set": self._sets[self._table, pattern]}
        return _fits(value, pattern) == {"==": True, "!=": False}[body["op"]]

    def _value(self, expression: Any, packet: Packet) -> Any:
        match expression:
            case int() | str():
                return _SYMBOLS.get(str(expression), expression)
            case {"&": [left, right]}:
                return self._value(left, packet) & self._value(right, packet)
            case {"|": [left, right]}:
                return self._value(left, packet) | self._value(right, packet)
            case {"concat": parts}:
                return [self._value(part, packet) for part in parts]
            case {"map": {"key": key, "data": str(name)}}:
                value = self._value(key, packet)
                for pattern, result in self._sets[self._table, name]:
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
                    "ipsec": packet.tunnelled,
                }[key]
            case {"payload": {"protocol": header, "field": field}}:
                return _header_field(packet, header, field)
            case {"rt": {"key": "ipsec"}}:
                return packet.tunnelled
            case {"ct": {"key": "proto-src", "dir": direction}}:
                if direction == "original":
                    self.caveats.append(f"the source port was taken to be {_SOURCE_PORT}")
                return _SOURCE_PORT if direction == "original" else packet.port
            case {"ct": {"key": key, "dir": direction}}:
                return _tracked_address(packet, key, direction)
            case {"ct": {"key": key}}:
                return {"status": packet.status, "direction": _SYMBOLS["original"], "state": _NEW, "mark": 0}[
                    key
                ]
            case {"fib": {"result": "oifname", "flags": ["saddr"] | "saddr"}}:
                return self._way_back(packet.source)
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
