"""The content of one of our nftables tables, in nft's own syntax."""

import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from l3agent.state.feature_table import (
    REVISION,
    Counter,
    CtHelper,
    NamedSet,
    PacketRateLimit,
    TableObject,
    TablePart,
)

NAME = "l3agent"
TABLE = f"inet {NAME}"
FEATURE_PREFIX = f"{NAME}-feature-"

# The maps of the main table.
FLOATING_TARGETS = "floating_targets"
FLOATING_SOURCES = "floating_sources"
DEFAULT_SOURCE = "default_source"
HAIRPIN_SOURCE = "hairpin_source"

# The stock agent gives each packet a scope mark from 0x04000000 to 0x07ff0000. If it is started without a
# hand-back, our rules are out of date, and leave such packets to its rules. While one ruleset replaces the
# other in good order, the set is empty.
STOCK_MARKS, STOCK_MARK = "stock_marks", 0x04000000
YIELD_TO_STOCK = f"meta mark & 0xfc000000 @{STOCK_MARKS} accept"

# By key. The elements of a plain set have the value "".
Elements = dict[str, str]


class Chain(NamedTuple):
    # Empty for a chain that is only jumped to.
    hook: str
    rules: tuple[str, ...]


class Set(NamedTuple):
    kind: str
    declaration: str


class Object(NamedTuple):
    kind: str
    declaration: str


COUNTER = Object("counter", "")
# Only the sets that rules fill have a size.
DYNAMIC_SIZE = 65535


@dataclasses.dataclass(slots=True)
class Table:
    """Chains and set declarations are alike for most routers. What is a router's own is in elements."""

    name: str = NAME
    chains: dict[str, Chain] = dataclasses.field(default_factory=dict)
    sets: dict[str, Set] = dataclasses.field(default_factory=dict)
    objects: dict[str, Object] = dataclasses.field(default_factory=dict)
    elements: dict[str, Elements] = dataclasses.field(default_factory=dict)
    # What is wrong in a way that only replacing the table mends.
    damage: list[str] = dataclasses.field(default_factory=list)

    def add_chain(self, name: str, hook: str, rules: list[str]) -> None:
        """A hook without rules would only cost time."""
        if rules:
            self.chains[name] = Chain(hook and f"type {hook}; policy accept;", tuple(rules))

    def add_set(self, name: str, kind: str, elements: Elements, *, interval: bool = False) -> None:
        flags = " flags interval;" if interval else ""
        self.sets[name] = Set("map" if " : " in kind else "set", f"type {kind};{flags}")
        self.elements[name] = elements

    def skeleton(self) -> str:
        """The commands that make the table without its elements, and the objects that only they name."""
        rules = " ".join(rule for chain in self.chains.values() for rule in chain.rules)
        named = set(re.findall(r'"([^"]*)"', rules))
        return self._definition(
            {name: item for name, item in self.objects.items() if item.kind == "ct helper" or name in named}
        )

    def script(self) -> str:
        filled = (self.adding(name, elements) for name, elements in self.elements.items() if elements)
        return "\n".join([self._definition(self.objects), *filled])

    def _definition(self, objects: dict[str, Object]) -> str:
        lines = [f"table inet {self.name} {{"]
        lines += (f"{item.kind} {name} {{ {item.declaration} }}" for name, item in objects.items())
        lines += (f"{item.kind} {name} {{ {item.declaration} }}" for name, item in self.sets.items())
        for name, chain in self.chains.items():
            lines += f"chain {name} {{ {chain.hook}", *chain.rules, "}"
        return "\n".join([*lines, "}"])

    def adding(self, name: str, elements: Elements) -> str:
        listed = ", ".join([element_text(key, value) for key, value in elements.items()])
        return f"add element inet {self.name} {name} {{ {listed} }}"


def element_text(key: str, value: str) -> str:
    return f"{key} : {value}" if value else key


def scope_name(version: int, number: int) -> str:
    return f"ipv{version}_scope_{number}"


def is_ours(table_name: str) -> bool:
    return re.fullmatch(rf"{NAME}|{FEATURE_PREFIX}[a-z0-9_]+", table_name) is not None


def limit_object(bytes_per_second: int, burst: int) -> Object:
    return Object("limit", f"rate over {bytes_per_second} bytes/second burst {burst} bytes;")


def packet_limit_object(packets_per_second: int, burst: int) -> Object:
    return Object("limit", f"rate over {packets_per_second}/second burst {burst} packets;")


def helper_object(helper: str, protocol: str) -> Object:
    return Object("ct helper", f'type "{helper}" protocol {protocol};')


def _object(item: TableObject) -> Object:
    if isinstance(item, Counter):
        return COUNTER
    if isinstance(item, CtHelper):
        return helper_object(item.helper, item.protocol)
    if isinstance(item, PacketRateLimit):
        return packet_limit_object(item.packets_per_second, item.burst)
    return limit_object(item.bytes_per_second, item.extra_burst)


def _dynamic_set(named: NamedSet) -> Set:
    timeout = f",timeout; timeout {named.timeout_seconds}s" if named.timeout_seconds else ""
    return Set("set", f"type {named.type}; size {DYNAMIC_SIZE}; flags dynamic{timeout};")


def of_feature(feature: str, parts: Iterable[TablePart], revision: int = 1) -> Table:
    table = Table(FEATURE_PREFIX + feature)
    rules: dict[str, dict[str, None]] = {}
    hooks = {}
    for part in parts:
        table.objects.update((item.name, _object(item)) for item in part.objects)
        for named in part.sets:
            if named.name not in table.sets:
                table.add_set(named.name, named.type, {}, interval=named.interval)
            if named.dynamic:
                table.sets[named.name] = _dynamic_set(named)
            table.elements[named.name].update(named.elements)
        for chain in part.chains:
            hooks[chain.name] = (
                f"{chain.type} hook {chain.hook} priority {chain.priority}" if chain.hook else ""
            )
            rules.setdefault(chain.name, {}).update(dict.fromkeys(chain.rules))
    for name, hook in hooks.items():
        table.add_chain(name, hook, [rule.replace(REVISION, str(revision)) for rule in rules[name]])
    return table
