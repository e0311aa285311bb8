"""Policy rules. docs/architecture.md tells which are ours."""

import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from l3agent.dataplane.change import Change
from l3agent.dataplane.linux.netlink import FAMILY, VERSION, Dumper, Netlink
from l3agent.dataplane.linux.netlink_socket import address, attributes, number, text
from l3agent.model.values import Cidr
from l3agent.state.network import (
    EXIT_TABLE,
    FIRST_PRIORITY,
    FLOATING_PRIORITIES,
    MAIN_TABLE,
    VPN_PRIORITY,
    Rule,
)

_RTM_GETRULE = 34
_RULE_HEADER = struct.Struct("=BBBBBBBBI")
_DST, _SRC, _IIFNAME, _PRIORITY, _TABLE = 1, 2, 3, 6, 15
# The kernel adds the suppress-prefix and protocol attributes to every rule.
_PLAIN = {_DST, _SRC, _IIFNAME, _PRIORITY, _TABLE, 14, 21}


class KernelRule(NamedTuple):
    version: int
    table: int
    priority: int
    source: str | None
    incoming: str | None
    destination: str | None = None

    @property
    def leads_to_vpn(self) -> bool:
        return self.priority == VPN_PRIORITY and self.table >= FIRST_PRIORITY

    @property
    def is_ours(self) -> bool:
        if self.destination or self.leads_to_vpn:
            return self.leads_to_vpn
        return self.priority >= FIRST_PRIORITY and self.table in (EXIT_TABLE, self.priority)

    def __str__(self) -> str:
        destination = f" to {self.destination}" if self.destination else ""
        incoming = f" iif {self.incoming}" if self.incoming else ""
        source = self.source or f"all (IPv{self.version})"
        return f"from {source}{destination}{incoming} lookup {self.table} priority {self.priority}"


# The kernel's own, without which nothing is routed.
_BUILT_IN = [
    KernelRule(version, table, priority, None, None)
    for version in (4, 6)
    for table, priority in ((255, 0), (MAIN_TABLE, 32766))
] + [KernelRule(4, 253, 32767, None, None)]


def read(netlink: Dumper, incoming: str | None = None) -> list[KernelRule]:
    """Rules with selectors that we never use belong to others, and are left out."""
    found = []
    needle = incoming.encode() if incoming else b""
    for message in netlink.dump(_RTM_GETRULE, bytes(_RULE_HEADER.size)):
        if needle not in message or message[0] not in VERSION:
            continue
        values = attributes(message, _RULE_HEADER.size)
        if values.keys() <= _PLAIN:
            found.append(
                KernelRule(
                    VERSION[message[0]],
                    number(values.get(_TABLE)),
                    number(values.get(_PRIORITY)),
                    f"{address(values[_SRC])}/{message[2]}" if _SRC in values else None,
                    text(values.get(_IIFNAME)) or None,
                    f"{address(values[_DST])}/{message[1]}" if _DST in values else None,
                )
            )
    return found


def _write(netlink: Netlink, command: str, rule: KernelRule) -> None:
    selectors: dict[str, Any] = {"iifname": rule.incoming} if rule.incoming else {}
    for end, prefix in (("src", rule.source), ("dst", rule.destination)):
        if prefix:
            first, _, length = prefix.partition("/")
            selectors |= {end: first, f"{end}_len": int(length)}
    family = FAMILY[rule.version]
    netlink.write.rule(command, family=family, table=rule.table, priority=rule.priority, **selectors)


def _addition(netlink: Netlink, rule: KernelRule) -> Change:
    run = functools.partial(_write, netlink, "add", rule)
    return Change("add", "rule", str(rule), run, rule.incoming, Cidr(rule.source) if rule.source else None)


def removal(netlink: Netlink, rule: KernelRule) -> Change:
    return Change("remove", "rule", str(rule), functools.partial(_write, netlink, "del", rule))


def restore_built_in(netlink: Netlink, present: list[KernelRule], versions: Iterable[int]) -> list[Change]:
    return [_addition(netlink, r) for r in _BUILT_IN if r.version in versions and r not in present]


def plan(
    netlink: Netlink, present: Iterable[KernelRule], wanted: Iterable[Rule]
) -> tuple[list[Change], list[Change]]:
    """Additions, and removals. A floating IP's rule keeps whatever priority it has."""
    missing: set[tuple[int, int, int | None, str | None, str | None, str | None]] = {
        (r.version, r.table, r.priority, r.source, r.incoming, r.destination) for r in wanted
    }
    taken, removals = set(), []
    for rule in present:
        if not rule.is_ours:
            continue
        taken.add(rule.priority)
        floating = rule.table == EXIT_TABLE and rule.priority in FLOATING_PRIORITIES
        key = (
            rule.version,
            rule.table,
            None if floating else rule.priority,
            rule.source,
            rule.incoming,
            rule.destination,
        )
        if key in missing:
            missing.discard(key)
        else:
            removals.append(removal(netlink, rule))
    free = (priority for priority in FLOATING_PRIORITIES if priority not in taken)
    additions = [
        _addition(netlink, KernelRule(version, table, priority or next(free), source, incoming, destination))
        for version, table, priority, source, incoming, destination in sorted(missing, key=str)
    ]
    return additions, removals
