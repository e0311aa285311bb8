"""The content of our nftables table, in nft's own syntax."""

import dataclasses
from typing import NamedTuple

NAME = "l3agent"
TABLE = f"inet {NAME}"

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


@dataclasses.dataclass(slots=True)
class Table:
    """Chains and set declarations are alike for most routers. What is a router's own is in elements."""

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
        """The commands that make the table without its elements and limits."""
        objects = {name: item for name, item in self.objects.items() if item.kind != "limit"}
        return _definition(objects, self.sets, self.chains)

    def script(self) -> str:
        filled = (add_elements(name, elements) for name, elements in self.elements.items() if elements)
        return "\n".join([_definition(self.objects, self.sets, self.chains), *filled])


def _definition(objects: dict[str, Object], sets: dict[str, Set], chains: dict[str, Chain]) -> str:
    lines = [f"table {TABLE} {{"]
    lines += (f"{item.kind} {name} {{ {item.declaration} }}" for name, item in objects.items())
    lines += (f"{item.kind} {name} {{ {item.declaration} }}" for name, item in sets.items())
    for name, chain in chains.items():
        lines += f"chain {name} {{ {chain.hook}", *chain.rules, "}"
    return "\n".join([*lines, "}"])


def element_text(key: str, value: str) -> str:
    return f"{key} : {value}" if value else key


def add_elements(name: str, elements: Elements) -> str:
    listed = ", ".join([element_text(key, value) for key, value in elements.items()])
    return f"add element {TABLE} {name} {{ {listed} }}"
