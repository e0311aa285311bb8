"""Plans and writes the nftables tables of each namespace.

Its goal leaves out what the kernel does not take, and keeps what is unknown.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netns import Entered
from l3agent.dataplane.nftables import conntrack, difference, listing, rules, stale
from l3agent.dataplane.nftables import rules as forwardings
from l3agent.dataplane.nftables.library import Rejected
from l3agent.dataplane.nftables.session import Session, Sessions
from l3agent.dataplane.nftables.table import FEATURE_PREFIX, NAME, STOCK_MARKS, TABLE, Table, of_feature
from l3agent.errors import DataplaneError
from l3agent.model.values import LeftOut
from l3agent.state.feature_table import CtHelper, FeatureTable, TablePart
from l3agent.state.namespace import Change, nothing
from l3agent.state.nat import Forwarding, NatAndScopes
from l3agent.threads import WatchedThreads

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
_NAMED_REFUSALS = 3
# So many elements take long enough to list that other routers would notice.
_LARGE = 2000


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
    """A table's revision. It comes from the digest, so HA members agree, and differs from the last."""
    revision = digest % 0xFFFF + 1
    for record in present.elements.get(_REVISION_SET, ()):
        if record.startswith(f"{digest} . "):
            return int(record.rpartition(" ")[2])
        if record.endswith(f" . {revision}"):
            return revision % 0xFFFF + 1
    return revision


def _feature_table(wanted: FeatureTable, parts: list[TablePart], present: Table) -> Table:
    """Render a feature's table. The two sets that no rule uses are a record for the next pass."""
    revision = 1 if wanted.digest is None else _revision(wanted.digest, present)
    table = of_feature(wanted.feature, parts, revision)
    if wanted.digest is not None:
        table.add_set(_REVISION_SET, "mark . mark", {f"{wanted.digest} . {revision}": ""})
    if wanted.untranslated:
        stale.record_untranslated(table, wanted.untranslated)
    return table


def goal_for(wanted: WantedTables, present: Mapping[str, Table], refused: Refused | None = None) -> Goal:
    main = present.get(NAME, Table())
    complete = (
        forwardings.read_forwardings(main) if wanted.nat.forwardings is None else wanted.nat.forwardings
    )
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


@dataclasses.dataclass(slots=True)
class _Known:
    """What a namespace held at one generation of its ruleset. At any other, it has to be read again."""

    cookie: int | None
    generation: int | None
    has_iptables: bool
    # None until the tables are right.
    goal: Goal | None = None
    # The kernel refused part of the goal, so the next plan tries again.
    retry: bool = False


def _steps(
    have: Mapping[str, Table], goal: Goal, *, repairing: bool = False, tracking: bool = False
) -> dict[str, difference.Transaction]:
    """The transaction for each table. `tracking` is whether the namespace has any connection."""
    if NAME in have and NAME in goal.tables:
        stale.mark(have[NAME], goal.tables[NAME], repairing=repairing, tracking=tracking)
        rewritten = {*have, *goal.tables} - goal.kept
        pairs = stale.recorded_untranslated(have, rewritten) ^ stale.recorded_untranslated(
            goal.tables, rewritten
        )
        stale.mark_pairs(have[NAME], goal.tables[NAME], pairs, tracking=tracking)
    steps = {name: difference.between(have.get(name), table) for name, table in goal.tables.items()}
    return steps | {name: difference.deletion(name) for name in have if name not in {*steps, *goal.kept}}


def _commands(steps: dict[str, difference.Transaction]) -> list[str]:
    return [command for step in steps.values() for command in step.commands]


def _changes(steps: dict[str, difference.Transaction]) -> list[Change]:
    """The changes to report. Those to the markers of stale connections count only if there are no others."""
    notes = [(name, *note) for name, step in steps.items() for note in step.notes]
    return [
        Change(
            action, kind, what, nothing, feature=None if name == NAME else name.removeprefix(FEATURE_PREFIX)
        )
        for name, action, kind, what, _ in [note for note in notes if note[-1] not in stale.MARKERS] or notes
    ]


def _refusal(feature: str | None, refused: Refused) -> Change:
    """A change that fails, and so reports what was left out."""
    named = list(refused)[:_NAMED_REFUSALS]

    def fail() -> None:
        more = f"; and {len(refused) - len(named)} more" if len(refused) > len(named) else ""
        reasons = (f"{item}: {refused[item]}" for item in named)
        raise DataplaneError(f"cannot install the {'; the '.join(reasons)}{more}")

    return Change("add", "nft element", ", ".join(map(str, named)), fail, feature=feature)


class Netfilter:
    """Plans and writes nftables, for one thread at a time in each namespace."""

    def __init__(self, threads: WatchedThreads) -> None:
        self.sessions = Sessions(threads)
        self._translator = listing.Translator(self.sessions)
        self._known: dict[str, _Known] = {}

    def _recall(self, session: Session) -> _Known:
        cookie, generation = session.socket.cookie(), session.socket.generation()
        known = self._known.get(session.inside.name)
        if known is None or cookie is None or (known.cookie, known.generation) != (cookie, generation):
            known = self._known[session.inside.name] = _Known(
                cookie, generation, session.socket.has_iptables()
            )
        return known

    def plan(self, inside: Entered, wanted: WantedTables) -> list[Change]:
        """Plan the tables. The first change is one transaction that carries out all of them."""
        with self.sessions.open(inside) as session:
            known = self._recall(session)
            if known.goal and known.goal.wanted == wanted and not known.retry:
                return []
            written = known.goal.tables if known.goal and not known.goal.kept else None
            listed = {} if written else listing.read_all(session, large=wanted.size > _LARGE)
            tracking = wanted.nat.tracked and conntrack.count(session.socket) > 0
        have = written or {name: found.table for name, found in listed.items()}
        goal = goal_for(wanted, have, missing_helpers(wanted, have, self._trial_error))
        try:
            self._translate(listed, goal)
        except Rejected:
            self._translate(listed, goal_for(wanted, have, refused_on_trial(goal, self._trial_error)))
        steps = _steps(have, goal, repairing=not written, tracking=tracking)
        if not (changes := _changes(steps)):
            known.goal, known.retry = goal, bool(goal.refused)
            return []
        commit = functools.partial(self._commit, inside, known, have, goal, _commands(steps))
        return [dataclasses.replace(changes[0], run=commit), *changes[1:]]

    def _translate(self, listed: dict[str, listing.Listing], goal: Goal) -> None:
        for name in listed.keys() & goal.tables.keys():
            self._translator.put_in_terms_of(goal.tables[name], listed[name])

    def plan_fresh(self, wanted: WantedTables) -> list[Change]:
        """For a dry run on a namespace that does not exist."""
        return _changes(_steps({}, goal_for(wanted, {})))

    def _trial_error(self, trial: Table) -> str | None:
        with netns.scratch() as inside, self.sessions.open(inside) as session:
            try:
                session.apply(trial.script())
            except Rejected as error:
                return str(error)
        return None

    def _write(self, session: Session, known: _Known, commands: list[str]) -> None:
        session.apply("\n".join(commands))
        generation = session.socket.generation()
        # If somebody else wrote too, the next plan has to look.
        known.generation = generation if known.generation == generation - 1 else None

    def _commit(
        self, inside: Entered, known: _Known, have: dict[str, Table], goal: Goal, commands: list[str]
    ) -> None:
        known.goal, known.retry = None, bool(goal.refused)
        with self.sessions.open(inside) as session:
            try:
                self._write(session, known, commands)
            except Rejected:
                goal = self._salvage(session, known, have, goal)
        known.goal = goal

    def _salvage(self, session: Session, known: _Known, have: dict[str, Table], goal: Goal) -> Goal:
        """Leave out what the kernel refuses. If that is not the trouble, start from empty tables."""
        if refused := refused_on_trial(goal, self._trial_error):
            known.retry = True
            goal = goal_for(goal.wanted, have, refused | goal.refused)
            try:
                if commands := _commands(_steps(have, goal, tracking=True)):
                    self._write(session, known, commands)
                return goal
            except Rejected:
                pass
        names = {*have, *goal.tables} - goal.kept
        clearing = [f"{verb} table inet {name}" for name in names for verb in ("add", "delete")]
        self._write(session, known, [*clearing, *(table.script() for table in goal.tables.values())])
        return goal

    def plan_late(self, inside: Entered) -> list[Change]:
        """What has to follow the addresses and routes. Call `plan` first."""
        known = self._known[inside.name]
        if (goal := known.goal) is None:
            return []
        changes, elements = [], goal.tables.get(NAME, Table()).elements
        if marked := [key for marker in stale.MARKERS for key in elements.get(marker, ())]:
            what = " ".join(marked[:10]) + (" ..." if marked[10:] else "")
            changes.append(
                Change("remove", "stale connections", what, lambda: self._sweep(inside, known, goal))
            )
        if failed := {item: reason for item, reason in goal.refused.items() if not item.resource}:
            features: dict[object, str] = {part: t.feature for t in goal.wanted.features for part in t.parts}
            by_feature: dict[str | None, Refused] = {}
            for item, reason in failed.items():
                feature = "port_forwarding" if isinstance(item, Forwarding) else features.get(item)
                by_feature.setdefault(feature, {})[item] = reason
            changes += (_refusal(feature, refused) for feature, refused in by_feature.items())
        return changes

    def _sweep(self, inside: Entered, known: _Known, goal: Goal) -> None:
        table = goal.tables[NAME]
        with self.sessions.open(inside) as session:
            addresses, sources, pairs = (table.elements.get(marker, {}) for marker in stale.MARKERS)
            exempt = stale.recorded_untranslated(goal.tables, goal.tables)
            stale.sweep(session.socket, goal.nat, addresses, sources, exempt)
            stale.sweep_pairs(session.socket, goal.nat, pairs, exempt)
            markers = [marker for marker in stale.MARKERS if marker in table.sets]
            self._write(session, known, [f"delete set {TABLE} {marker}" for marker in markers])
        for marker in markers:
            del table.sets[marker], table.elements[marker]

    @contextlib.contextmanager
    def not_yielding(self, session: Session, main: Table) -> Iterator[None]:
        """Have our rules serve every packet, while the stock agent's rules are being removed."""
        known, marks = self._known[session.inside.name], main.elements.get(STOCK_MARKS)
        if marks:
            self._write(session, known, [f"flush set {TABLE} {STOCK_MARKS}"])
        try:
            yield
        finally:
            if marks:
                self._write(session, known, [main.adding(STOCK_MARKS, marks)])

    def left_out(self, name: str) -> tuple[LeftOut, ...]:
        refused = goal.refused if (goal := self._known[name].goal) else {}
        return tuple(item.resource.left_out(reason) for item, reason in refused.items() if item.resource)

    def in_force(self, name: str) -> Goal | None:
        return self._known[name].goal

    def has_iptables(self, name: str) -> bool:
        return self._known[name].has_iptables

    def generation(self, name: str) -> int | None:
        """The last generation of the ruleset up to which all writes of others have been looked at."""
        known = self._known.get(name)
        return known.generation if known else None

    def forget(self, name: str) -> None:
        self._known.pop(name, None)
        self.sessions.forget(name)

    def close(self) -> None:
        self.sessions.close()
