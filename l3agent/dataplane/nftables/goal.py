"""The tables that a namespace is to have: without what cannot be installed, and with what is unknown kept."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from l3agent.dataplane.nftables import forwardings, rules, untranslated
from l3agent.dataplane.nftables.table import FEATURE_PREFIX, NAME, Table, of_feature
from l3agent.state.feature_table import CtHelper, FeatureTable, TablePart
from l3agent.state.nat import Forwarding, NatAndScopes

T = TypeVar("T")
# The reason for each.
Refused = dict[Forwarding | TablePart, str]

# A refused transaction takes the kernel some milliseconds to undo.
_TRIALS = 48
_REVISION_SET = "rules_revision"
# In namespace format 1 the main table did these features' work. By feature, how their sets' names begin.
_IN_FORMAT_1 = {
    "qos": ("ingress_limits", "egress_limits"),
    "conntrack_helper": ("helper_",),
    "ndp_proxy": ("ndp_",),
}


class WantedTables(NamedTuple):
    nat: NatAndScopes
    features: tuple[FeatureTable, ...] = ()

    def is_unknown(self, feature: str) -> bool:
        return any(table.provisional for table in self.features if table.feature == feature)

    @property
    def size(self) -> int:
        """About how many elements it takes."""
        ports = (item.cost if item.is_shifted else 1 for item in self.nat.forwardings or ())
        parts = [part for table in self.features for part in table.parts]
        objects = sum(len(part.objects) for part in parts)
        # A rule takes about as long as ten elements.
        rules = sum(len(chain.rules) for part in parts for chain in part.chains if not chain.hook)
        elements = sum(len(each.elements) for part in parts for each in part.sets if each.interval)
        return 2 * len(self.nat.floating) + sum(ports) + len(parts) + objects + elements + 10 * rules


@dataclasses.dataclass(slots=True)
class Goal:
    wanted: WantedTables
    nat: NatAndScopes
    tables: dict[str, Table]
    # The names of those that stay as they are.
    kept: set[str]
    refused: Refused


def _revision(digest: int, present: Table) -> int:
    """It is made of the digest, so that an HA router's members agree, and never equals the one before."""
    revision = digest % 0xFFFF + 1
    for record in present.elements.get(_REVISION_SET, ()):
        if record.startswith(f"{digest} . "):
            return int(record.rpartition(" ")[2])
        if record.endswith(f" . {revision}"):
            return revision % 0xFFFF + 1
    return revision


def _feature_table(wanted: FeatureTable, parts: list[TablePart], present: Table) -> Table:
    """No rule uses the two sets that this may add. They tell the next pass what this one had."""
    revision = 1 if wanted.digest is None else _revision(wanted.digest, present)
    table = of_feature(wanted.feature, parts, revision)
    if wanted.digest is not None:
        table.add_set(_REVISION_SET, "mark . mark", {f"{wanted.digest} . {revision}": ""})
    if wanted.untranslated:
        untranslated.record(table, wanted.untranslated)
    return table


def goal_for(wanted: WantedTables, present: Mapping[str, Table], refused: Refused | None = None) -> Goal:
    main = present.get(NAME, Table())
    complete = forwardings.read_back(main) if wanted.nat.forwardings is None else wanted.nat.forwardings
    refused = dict(refused or {})
    nat = replace(wanted.nat, forwardings=tuple(item for item in complete if item not in refused))
    for feature, prefixes in _IN_FORMAT_1.items():
        if wanted.is_unknown(feature) and any(name.startswith(prefixes) for name in main.elements):
            waiting: Refused = {
                TablePart("new tables"): f"the old one stays until the router's {feature} is known"
            }
            return Goal(wanted, nat, {}, set(present), waiting)
    goal = Goal(wanted, nat, {NAME: rules.render(nat)}, set(), refused)
    for table in wanted.features:
        name = FEATURE_PREFIX + table.feature
        if table.provisional and name in present:
            goal.kept.add(name)
        elif table.only_if_new and NAME in present:
            continue
        elif parts := [part for part in table.parts if not refused or part not in refused]:
            goal.tables[name] = _feature_table(table, parts, present.get(name, Table()))
    return goal


def missing_helpers(
    wanted: WantedTables, present: Mapping[str, Table], trial_error: Callable[[Table], str | None]
) -> Refused:
    """The parts whose conntrack helper this kernel lacks. That is known before any write is planned."""
    reasons: dict[CtHelper, str | None] = {}
    refused: Refused = {}
    for table in wanted.features:
        installed = present.get(FEATURE_PREFIX + table.feature, Table()).objects
        for part in table.parts:
            for item in (i for i in part.objects if isinstance(i, CtHelper) and i.name not in installed):
                if item not in reasons:
                    reasons[item] = trial_error(of_feature("trial", [TablePart("", objects=(item,))]))
                if reasons[item]:
                    refused[part] = f"the kernel has no helper {item.helper} for {item.protocol}"
    return refused


def refused_on_trial(goal: Goal, trial_error: Callable[[Table], str | None]) -> Refused:
    """What this kernel does not take. `trial_error` tries a table, and gives the error if any."""
    bare = NatAndScopes(gateway=goal.nat.gateway, fip_link=goal.nat.fip_link)
    trials = itertools.count()

    def search(items: Sequence[T], table_of: Callable[[Sequence[T]], Table]) -> Iterator[tuple[T, str]]:
        reason = trial_error(table_of(items)) if items else None
        if reason and (len(items) == 1 or next(trials) >= _TRIALS):
            yield from ((item, reason) for item in items)
        elif reason:
            yield from search(items[: len(items) // 2], table_of)
            yield from search(items[len(items) // 2 :], table_of)

    refused: Refused = {}
    for table in goal.wanted.features:
        refused.update(search(table.parts, lambda parts: of_feature("trial", parts)))
    refused.update(
        search(goal.nat.forwardings or (), lambda some: rules.render(replace(bare, forwardings=tuple(some))))
    )
    return refused
