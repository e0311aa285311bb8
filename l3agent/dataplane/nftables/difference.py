"""The transaction that turns one table into another."""

import dataclasses

from l3agent.dataplane.nftables.listing import is_plain
from l3agent.dataplane.nftables.table import Elements, Table, element_text
from l3agent.state.namespace import Action, ObjectType

# A set with more changes than this gets one line for the rest.
_NAMED_ELEMENTS = 50
_FEW = 500

_OBJECT_TYPES: dict[str, ObjectType] = {
    "limit": "nft limit",
    "counter": "nft counter",
    "ct helper": "nft ct helper",
}
# The action, the type of object, the words for people, and the name of the set if it concerns one.
Note = tuple[Action, ObjectType, str, str | None]


@dataclasses.dataclass(slots=True)
class Transaction:
    commands: list[str] = dataclasses.field(default_factory=list)
    notes: list[Note] = dataclasses.field(default_factory=list)


def differing(have: Elements, want: Elements) -> tuple[Elements, Elements]:
    """The elements to delete, and those to add. One whose value changes is in both."""
    keys = sorted({key for key, _ in have.items() ^ want.items()})
    return {key: have[key] for key in keys if key in have}, {key: want[key] for key in keys if key in want}


def _element_notes(name: str, old: Elements, new: Elements) -> list[Note]:
    keys = list(old | new)
    notes: list[Note] = []
    for key in keys[:_NAMED_ELEMENTS]:
        if key not in new:
            notes.append(("remove", "nft element", f"{name} {element_text(key, old[key])}", name))
        elif key in old:
            notes.append(
                ("change", "nft element", f"{name} {element_text(key, new[key])}, was {old[key]}", name)
            )
        else:
            notes.append(("add", "nft element", f"{name} {element_text(key, new[key])}", name))
    if len(keys) > _NAMED_ELEMENTS:
        notes.append(("change", "nft element", f"{name}: {len(keys) - _NAMED_ELEMENTS} more", name))
    return notes


def creation(want: Table) -> Transaction:
    notes: list[Note] = [("add", "nft table", f"inet {want.name}", None)]
    for name, elements in want.elements.items():
        notes += _element_notes(name, {}, elements)
    return Transaction([want.script()], notes)


def replacement(want: Table, reasons: list[str]) -> Transaction:
    notes: list[Note] = [("change", "nft table", f"inet {want.name} {reason}", None) for reason in reasons]
    return Transaction([f"delete table inet {want.name}", want.script()], notes)


def deletion(name: str) -> Transaction:
    return Transaction([f"delete table inet {name}"], [("remove", "nft table", f"inet {name}", None)])


def _beyond_mending(have: Table, want: Table) -> list[str]:
    """The kernel cannot change a hook, a set's type or an object that is in use."""
    reasons = list(have.damage)
    for name, chain in want.chains.items():
        if have.chains.get(name, chain).hook != chain.hook:
            reasons.append(f"has a wrong hook or policy in chain {name}")
    for name, declared in want.sets.items():
        if have.sets.get(name, declared) != declared:
            reasons.append(f"has a wrong type of set {name}")
    if have.objects != want.objects:
        for name, item in want.objects.items():
            if have.objects.get(name, item) != item:
                reasons.append(f"has a wrong {item.kind} {name}")
    return reasons


def _filling(want: Table, name: str, old: Elements, new: Elements) -> list[str]:
    """nftables takes a kilobyte or more for each element that is named, so the shorter way is taken."""
    where, declared, commands = f"inet {want.name} {name}", want.sets[name], []
    if len(old) + len(new) > len(want.elements[name]) + _FEW and "interval" not in declared.declaration:
        commands, new = [f"flush {declared.kind} {where}"], want.elements[name]
    elif old:
        commands = [f"delete element {where} {{ {', '.join(old)} }}"]
    return [*commands, want.adding(name, new)] if new else commands


def between(have: Table | None, want: Table) -> Transaction:
    if have is None:
        return creation(want)
    if reasons := _beyond_mending(have, want):
        return replacement(want, reasons)
    # What is new is declared first and what is old goes last, so that nothing refers to what is missing.
    table = f"inet {want.name}"
    declare: list[str] = []
    fill: list[str] = []
    drop: list[str] = []
    notes: list[Note] = []

    for name, item in want.objects.items():
        if name not in have.objects:
            declare.append(f"add {item.kind} {table} {name} {{ {item.declaration} }}")
            notes.append(("add", _OBJECT_TYPES[item.kind], name, None))
    for name, declared in want.sets.items():
        if name not in have.sets:
            declare.append(f"add {declared.kind} {table} {name} {{ {declared.declaration} }}")
            notes.append(("add", "nft set", name, name))
        old, new = differing(have.elements.get(name, {}), want.elements[name])
        if not all(map(is_plain, old)):
            return replacement(want, [f"has a foreign element in set {name}"])
        fill += _filling(want, name, old, new)
        notes += _element_notes(name, old, new)
    for name, chain in want.chains.items():
        if have.chains.get(name) == chain:
            continue
        if name in have.chains:
            fill.append(f"flush chain {table} {name}")
        else:
            declare.append(f"add chain {table} {name}" + (chain.hook and f" {{ {chain.hook} }}"))
        fill += (f"add rule {table} {name} {rule}" for rule in chain.rules)
        notes.append(("change" if name in have.chains else "add", "nft chain", name, None))

    for name in sorted(have.chains.keys() - want.chains.keys()):
        fill.append(f"flush chain {table} {name}")
        drop.append(f"delete chain {table} {name}")
        notes.append(("remove", "nft chain", name, None))
    for name in sorted(have.sets.keys() - want.sets.keys()):
        drop.append(f"delete {have.sets[name].kind} {table} {name}")
        notes.append(("remove", "nft set", name, name))
    for name in sorted(have.objects.keys() - want.objects.keys()):
        drop.append(f"delete {have.objects[name].kind} {table} {name}")
        notes.append(("remove", _OBJECT_TYPES.get(have.objects[name].kind, "nft object"), name, None))
    return Transaction(declare + fill + drop, notes)
