"""Runs a packet through other programs' iptables rules, as far as their matches are common ones."""

import itertools
import shlex
from collections.abc import Iterator

from l3agent.dataplane.diagnostics.packet import PROTOCOLS, Dropped, Packet
from l3agent.dataplane.stock.iptables import Backend, Saved
from l3agent.model.values import read_cidr

PRIORITIES = {"raw": -300, "mangle": -150, "filter": 0, "security": 50, "nat": -100}
_SOURCE_NAT_PRIORITY = 100
_HOOKS = ("PREROUTING", "INPUT", "FORWARD", "POSTROUTING")
_HARMLESS = ("", "LOG", "NFLOG", "TCPMSS", "TRACE", "CHECKSUM", "CONNMARK", "DSCP", "TOS")
_DEEPEST = 16


def _has_port(port: int, ranges: str) -> bool:
    ends = (part.split(":") for part in ranges.split(","))
    return any(int(pair[0]) <= port <= int(pair[-1]) for pair in ends)


def _holds(option: str, value: str, packet: Packet) -> bool | None:
    """None if that is not known."""
    match option:
        case "-s" | "-d" if prefix := read_cidr(value):
            return prefix.holds(packet.source if option == "-s" else packet.destination)
        case "-i" | "-o":
            device = packet.incoming if option == "-i" else packet.outgoing
            return device.startswith(value[:-1]) if value.endswith("+") else device == value
        case "-p":
            return value.replace("ipv6-icmp", "icmpv6") in (packet.protocol, str(PROTOCOLS[packet.protocol]))
        case "--dport" | "--dports" if packet.port:
            return _has_port(packet.port, value)
        case "--ctstate" | "--state" if "NAT" not in value:
            return ("ESTABLISHED" if packet.is_reply else "NEW") in value.split(",")
        case "-m" | "--comment":
            return True
    return None


def _judge(words: list[str], packet: Packet) -> tuple[bool | None, str]:
    """Whether the rule matches, and its target."""
    results: list[bool | None] = []
    negated, target, rest = False, "", iter(words)
    for word in rest:
        if word in ("-j", "-g"):
            target = next(rest, "")
            break
        if word.startswith("-"):
            held = (
                _holds(word, "", packet) if word in ("-f", "--syn") else _holds(word, next(rest, ""), packet)
            )
            results.append(None if held is None else held != negated)
        negated = word == "!"
    return False if False in results else None if None in results else True, target


class IptablesTable:
    """`caveats` gets each rule that may matter, and that cannot be followed."""

    def __init__(self, backend: Backend, name: str, saved: Saved, caveats: list[str]) -> None:
        self.name, self._label, self._saved, self._caveats = name, f"{backend} -t {name}", saved, caveats
        rules = itertools.groupby(saved.rules, lambda rule: rule.partition(" ")[0])
        self._rules = {chain: list(own) for chain, own in rules}
        # An earlier rule may have let the packet past.
        self._in_doubt = False

    def hooks(self) -> Iterator[tuple[str, int]]:
        """With their priorities."""
        for chain in (chain for chain in _HOOKS if chain in self._saved.chains):
            is_source_nat = self.name == "nat" and chain != "PREROUTING"
            yield chain.lower(), _SOURCE_NAT_PRIORITY if is_source_nat else PRIORITIES.get(self.name, 0)

    def run(self, hook: str, packet: Packet) -> None:
        chain, self._in_doubt = hook.upper(), False
        if not self._accepts(chain, packet, 0, is_sure=True) and chain in self._saved.dropping:
            self._drop(f"{self._label} -P {chain} DROP", is_sure=True)

    def _drop(self, rule: str, *, is_sure: bool) -> None:
        if is_sure and not self._in_doubt:
            raise Dropped(rule, "another program")
        self._caveats.append(f"another program's rule may drop it: {rule}")

    def _accepts(self, chain: str, packet: Packet, depth: int, *, is_sure: bool) -> bool:
        for rule in self._rules.get(chain, ()) if depth < _DEEPEST else ():
            matches, target = _judge(shlex.split(rule)[1:], packet)
            if matches is False or target in _HARMLESS:
                continue
            where, certain = f"{self._label} -A {rule}", is_sure and bool(matches)
            if target in ("DROP", "REJECT"):
                self._drop(where, is_sure=certain)
            elif target in ("ACCEPT", "RETURN"):
                self._in_doubt |= not matches or (target == "ACCEPT" and not certain)
                if matches:
                    return target == "ACCEPT" and certain
            elif target not in self._saved.chains:
                self._caveats.append(f"another program's rule may change it: {where}")
            elif self._accepts(target, packet, depth + 1, is_sure=certain):
                return True
            elif f" -g {target}" in rule:
                self._in_doubt = True
        return False
