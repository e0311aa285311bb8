"""Plans and writes the nftables tables of each namespace."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

from l3agent.dataplane.change import Change, nothing
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netns import Entered
from l3agent.dataplane.nftables import conntrack, difference, listing, stale, untranslated
from l3agent.dataplane.nftables.goal import (
    Goal,
    Refused,
    WantedTables,
    goal_for,
    missing_helpers,
    refused_on_trial,
)
from l3agent.dataplane.nftables.library import Rejected
from l3agent.dataplane.nftables.session import Session, Sessions
from l3agent.dataplane.nftables.table import FEATURE_PREFIX, NAME, STOCK_MARKS, TABLE, Table
from l3agent.errors import DataplaneError
from l3agent.model.values import LeftOut
from l3agent.state.nat import Forwarding
from l3agent.threads import WatchedThreads

_NAMED_REFUSALS = 3
# So many elements take long enough to list that other routers would notice.
_LARGE = 2000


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
    """By table. `tracking` is whether the namespace has any connection."""
    if NAME in have and NAME in goal.tables:
        stale.mark(have[NAME], goal.tables[NAME], repairing=repairing, tracking=tracking)
        rewritten = {*have, *goal.tables} - goal.kept
        pairs = untranslated.recorded(have, rewritten) ^ untranslated.recorded(goal.tables, rewritten)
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
    """One thread at a time may work on a namespace. The changes run where they were planned."""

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
        """The first change is one transaction that carries out all of them."""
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
            exempt = untranslated.recorded(goal.tables, goal.tables)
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
        """The last one that holds no write of others that has not been looked at."""
        known = self._known.get(name)
        return known.generation if known else None

    def forget(self, name: str) -> None:
        self._known.pop(name, None)
        self.sessions.forget(name)

    def close(self) -> None:
        self.sessions.close()
