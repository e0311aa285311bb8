"""Policy rules. docs/design/architecture.md tells which are ours."""

import functools
import struct
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from l3agent.dataplane.linux.netlink import FAMILY, VERSION, Netlink, address, attributes, number, text
from l3agent.model.values import Cidr
from l3agent.state.namespace import Change
from l3agent.state.network import (
    BYPASS_PRIORITY,
    EXIT_TABLE,
    FIRST_PRIORITY,
    FLOATING_PRIORITIES,
    MAIN_TABLE,
    ROUTER_MARKS,
    TO_SNAT_PRIORITY,
    Rule,
    selectors_of,
)

_RTM_GETRULE = 34
_RULE_HEADER = struct.Struct("=BBBBBBBBI")
_DST, _SRC, _IIFNAME, _PRIORITY, _MARK, _TABLE, _MARK_MASK = 1, 2, 3, 6, 10, 15, 16
# The kernel adds the suppress-prefix and protocol attributes to every rule.
_PLAIN = {_DST, _SRC, _IIFNAME, _PRIORITY, _MARK, _TABLE, _MARK_MASK, 14, 21}
# A namespace that version 0.1.0 built has such a rule for each pair of prefixes that goes to `snat-`.
_PAIR_PRIORITY = FIRST_PRIORITY - 1


class KernelRule(NamedTuple):
    version: int
    table: int
    priority: int
    source: str | None
    incoming: str | None
    destination: str | None = None
    mark: int | None = None

    @property
    def is_a_features(self) -> bool:
        """Whether it steers a feature's traffic. The stock agent has no such rule."""
        if (self.priority, self.table) == (BYPASS_PRIORITY, MAIN_TABLE):
            return True
        priority = TO_SNAT_PRIORITY if self.mark is not None else _PAIR_PRIORITY
        return self.priority == priority and self.table >= FIRST_PRIORITY

    @property
    def is_ours(self) -> bool:
        if self.destination or self.mark is not None or self.is_a_features:
            return self.is_a_features
        return self.priority >= FIRST_PRIORITY and self.table in (EXIT_TABLE, self.priority)

    def __str__(self) -> str:
        source = self.source or f"all (IPv{self.version})"
        return f"from {source}{selectors_of(self)} lookup {self.table} priority {self.priority}"


# The kernel's own, without which nothing is routed.
_BUILT_IN = [
    KernelRule(version, table, priority, None, None)
    for version in (4, 6)
    for table, priority in ((255, 0), (MAIN_TABLE, 32766))
] + [KernelRule(4, 253, 32767, None, None)]


def read(netlink: Netlink, incoming: str | None = None, *, may_recall: bool = False) -> list[KernelRule]:
    """Read the policy rules, without those whose selectors we never use: they belong to others."""
    found = []
    needle = incoming.encode() if incoming else b""
    for message in (netlink.recall if may_recall else netlink.dump)(_RTM_GETRULE, bytes(_RULE_HEADER.size)):
        if needle not in message or message[0] not in VERSION:
            continue
        values = attributes(message, _RULE_HEADER.size)
        if values.keys() <= _PLAIN and (
            _MARK_MASK not in values or number(values[_MARK_MASK]) == ROUTER_MARKS
        ):
            found.append(
                KernelRule(
                    VERSION[message[0]],
                    number(values.get(_TABLE)),
                    number(values.get(_PRIORITY)),
                    f"{address(values[_SRC])}/{message[2]}" if _SRC in values else None,
                    text(values.get(_IIFNAME)) or None,
                    f"{address(values[_DST])}/{message[1]}" if _DST in values else None,
                    number(values.get(_MARK)) if _MARK_MASK in values else None,
                )
            )
    return found


def _write(netlink: Netlink, command: str, rule: KernelRule) -> None:
    selectors: dict[str, Any] = {"iifname": rule.incoming} if rule.incoming else {}
    if rule.mark:
        selectors |= {"fwmark": rule.mark, "fwmask": ROUTER_MARKS}
    for end, prefix in (("src", rule.source), ("dst", rule.destination)):
        if prefix:
            first, _, length = prefix.partition("/")
            selectors |= {end: first, f"{end}_len": int(length)}
    family = FAMILY[rule.version]
    netlink.write.rule(command, family=family, table=rule.table, priority=rule.priority, **selectors)


def _addition(netlink: Netlink, rule: KernelRule) -> Change:
    run = functools.partial(_write, netlink, "add", rule)
    return Change("add", "rule", str(rule), run, rule.incoming, Cidr(rule.source) if rule.source else None)


def removal(netlink: Netlink, rule: KernelRule, *, is_used: bool = True) -> Change:
    run = functools.partial(_write, netlink, "del", rule)
    return Change("remove", "rule", str(rule), run, effect=None if is_used else "unused")


def restore_built_in(netlink: Netlink, present: list[KernelRule], versions: Iterable[int]) -> list[Change]:
    return [_addition(netlink, r) for r in _BUILT_IN if r.version in versions and r not in present]


def plan(
    netlink: Netlink,
    present: Iterable[KernelRule],
    wanted: Iterable[Rule],
    filled_tables: Container[int] | None = None,
) -> tuple[list[Change], list[Change]]:
    """Additions, and removals. A floating IP's rule keeps whatever priority it has.

    `filled_tables` are those that have a route, if that is known.
    """
    missing: set[tuple[int, int, int | None, str | None, str | None, str | None, int | None]] = {
        (r.version, r.table, r.priority, r.source, r.incoming, r.destination, r.mark) for r in wanted
    }
    taken, removals, all_wanted = set(), [], frozenset(missing)
    for rule in present:
        if not rule.is_ours:
            continue
        taken.add(rule.priority)
        floating = rule.table == EXIT_TABLE and rule.priority in FLOATING_PRIORITIES
        key = (rule.version, rule.table, None if floating else rule.priority, *rule[3:])
        if key in missing:
            missing.discard(key)
        else:
            leads_somewhere = filled_tables is None or rule.table in filled_tables
            # A wanted one is removed only as the twin of one that stays.
            removals.append(removal(netlink, rule, is_used=leads_somewhere and key not in all_wanted))
    free = (priority for priority in FLOATING_PRIORITIES if priority not in taken)
    additions = [
        _addition(netlink, KernelRule(key[0], key[1], key[2] or next(free), *key[3:]))
        for key in sorted(missing, key=str)
    ]
    return additions, removals
