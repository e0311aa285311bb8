"""Runs a traced packet through a namespace's chains, ours and other programs', in the kernel's order."""

import functools
import itertools
import re
import shlex
import socket
from collections.abc import Callable, Iterator

from l3agent.dataplane.diagnostics.ruleset import PROTOCOLS, Dropped, NftTable, Note, Packet
from l3agent.dataplane.nftables.session import INET, NETDEV, Session
from l3agent.dataplane.nftables.table import FEATURE_PREFIX, NAME, is_ours
from l3agent.dataplane.stock import iptables
from l3agent.dataplane.stock.iptables import Backend, Saved
from l3agent.errors import DataplaneError
from l3agent.model.values import IP, read_cidr
from l3agent.state.diagnostics import TraceQuery

PRIORITIES = {"raw": -300, "mangle": -150, "filter": 0, "security": 50, "nat": -100}
_SOURCE_NAT_PRIORITY = 100
_HOOKS = ("PREROUTING", "INPUT", "FORWARD", "POSTROUTING")
_HARMLESS = ("", "LOG", "NFLOG", "TCPMSS", "TRACE", "CHECKSUM", "CONNMARK", "DSCP", "TOS")
_DEEPEST = 16
_FAMILIES = {4: (socket.AF_INET, "ip"), 6: (socket.AF_INET6, "ip6")}
_DORMANT = 1
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
# It returns whether it has translated the packet.
Chain = Callable[[Packet], object]


def _has_port(port: int, ranges: str) -> bool:
    ends = (part.split(":") for part in ranges.split(","))
    return any(int(pair[0]) <= port <= int(pair[-1]) for pair in ends)


def _holds(option: str, value: str, packet: Packet) -> bool | None:
    """Whether one match of an iptables rule holds for the packet. None if that is not known."""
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
    """Runs a packet through other programs' iptables rules, as far as their matches are common ones.

    `caveats` gets each rule that may matter, and that cannot be followed.
    """

    def __init__(self, backend: Backend, name: str, saved: Saved, caveats: list[str]) -> None:
        self.name, self._label, self._saved, self._caveats = name, f"{backend} -t {name}", saved, caveats
        rules = itertools.groupby(saved.rules, lambda rule: rule.partition(" ")[0])
        self._rules = {chain: list(own) for chain, own in rules}
        # An earlier rule may have let the packet past.
        self._in_doubt = False

    def hooks(self) -> Iterator[tuple[str, int]]:
        """The table's hooks, each with its priority."""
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


class Hooks:
    """A namespace's netfilter chains, ours and other programs', in the order in which they see a packet."""

    def __init__(
        self, session: Session, question: TraceQuery, way_back: Callable[[IP], str], note: Note
    ) -> None:
        """`way_back` gives the device that the kernel routes an address to."""
        self._session, self._question = session, question
        self._table = functools.partial(NftTable, session, way_back=way_back, note=note)
        self.caveats: list[str] = []
        # The hook, the priority, whether it is a NAT chain, and the chain.
        self._chains: list[tuple[str, int, bool, Chain]] = []
        number, family = _FAMILIES[question.source.version]
        inet, own_family = session.socket.tables(INET), session.socket.tables(number)
        if inet.get(NAME) != 0:
            self.caveats.append(f"the table {NAME} is missing or dormant: nothing is translated or filtered")
        if iptables.legacy_tables(question.source.version):
            self._add_iptables(iptables.Backend(question.source.version, "legacy"))
        if own_family.keys() & PRIORITIES.keys():
            for name in self._add_iptables(iptables.Backend(question.source.version, "nft")):
                own_family.pop(name, None)
        for kind, tables in (("inet", inet), (family, own_family), ("netdev", session.socket.tables(NETDEV))):
            for name, flags in tables.items():
                self._add_nftables(kind, name, flags)
        self._chains.sort(key=lambda chain: chain[1])

    def _add_iptables(self, backend: iptables.Backend) -> list[str]:
        """Returns the names of its tables."""
        try:
            saved = iptables.save(self._session.inside, backend)
        except DataplaneError as error:
            # Without the program, those of the other backend are read as nftables' own.
            self.caveats += [f"{backend} was not followed: {error.cause}"] if backend.kind == "legacy" else []
            return []
        for table in (IptablesTable(backend, name, rules, self.caveats) for name, rules in saved.items()):
            for hook, priority in table.hooks():
                self._chains.append((hook, priority, table.name == "nat", functools.partial(table.run, hook)))
        return list(saved)

    def _add_nftables(self, family: str, name: str, flags: int) -> None:
        is_foreign = family != "inet" or not is_ours(name)
        feature = name.removeprefix(FEATURE_PREFIX)
        is_skipped = self._question.is_reply or feature == self._question.without_table
        if flags & _DORMANT or (is_skipped and not is_foreign):
            return
        # Some releases of libnftables crash when they list a table that has flags.
        if flags or family == "netdev" or not _PLAIN_NAME.fullmatch(name):
            self.caveats.append(f"the table {family} {name} is not ours, and was not followed")
            return
        dropper = feature if feature in self._question.droppers else None
        table = self._table(f"{family} {name}", self.caveats, is_foreign=is_foreign, feature=dropper)
        for chain in table.base_chains:
            self._chains.append(
                (chain["hook"], chain["prio"], chain["type"] == "nat", functools.partial(table.run, chain))
            )

    def run(self, hook: str, packet: Packet) -> None:
        """Changes the packet as the rules would. Once one NAT chain has translated it, no other is asked."""
        is_translated = packet.is_reply
        for _, _, is_nat, chain in (chain for chain in self._chains if chain[0] == hook):
            if not (is_nat and is_translated):
                is_translated |= bool(chain(packet))
