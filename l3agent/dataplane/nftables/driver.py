"""Plans and writes the firewall of each namespace."""

import dataclasses
import functools

from l3agent.dataplane.change import Change, nothing
from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables import difference, extras, listing, refusals, rules, stale
from l3agent.dataplane.nftables.library import Rejected
from l3agent.dataplane.nftables.session import Session, Sessions
from l3agent.dataplane.nftables.table import TABLE, Table
from l3agent.dataplane.stock import iptables, nat_handback, nat_takeover, policers
from l3agent.errors import DataplaneError
from l3agent.state.nat import Limit, NatAndScopes

_NAMED_REFUSALS = 3


@dataclasses.dataclass(slots=True)
class _Goal:
    wanted: NatAndScopes
    # With what is unknown filled in, and without what is refused.
    installed: NatAndScopes
    table: Table
    refused: refusals.Refused


@dataclasses.dataclass(slots=True)
class _Known:
    """What a namespace held at one generation of its ruleset. At any other, it has to be read again."""

    cookie: int | None
    generation: int | None
    stock: list[iptables.Backend]
    # None until the table is right.
    goal: _Goal | None = None
    # The kernel refused part of the goal, so the next plan tries again.
    retry: bool = False
    policers_gone: bool = False


def _goal(wanted: NatAndScopes, present: Table | None, refused: refusals.Refused | None = None) -> _Goal:
    complete = extras.completed(wanted, present or Table())
    refused = refusals.impossible(complete) | (refused or {})
    installed = refusals.without(complete, refused)
    return _Goal(wanted, installed, rules.render(installed), refused)


def _visible(notes: list[difference.Note]) -> list[difference.Note]:
    return [note for note in notes if not note[2].startswith(stale.MARKERS)]


def _report(refused: refusals.Refused) -> None:
    reasons = [f"{item}: {reason}" for item, reason in refused.items()]
    more = f"; and {len(reasons) - _NAMED_REFUSALS} more" if len(reasons) > _NAMED_REFUSALS else ""
    raise DataplaneError(f"cannot install the {'; the '.join(reasons[:_NAMED_REFUSALS])}{more}")


class Netfilter:
    """Methods that take a name run on a thread that has entered that namespace, and so do their changes."""

    def __init__(self) -> None:
        self._sessions = Sessions()
        self._translator = listing.Translator(self._sessions)
        self._known: dict[str, _Known] = {}

    def _recall(self, name: str, session: Session) -> _Known:
        cookie, generation = session.socket.cookie(), session.socket.generation()
        known = self._known.get(name)
        if known is None or cookie is None or (known.cookie, known.generation) != (cookie, generation):
            known = self._known[name] = _Known(cookie, generation, iptables.in_nft(session.socket))
        return known

    def plan(self, name: str, wanted: NatAndScopes) -> list[Change]:
        """The first change is one transaction that carries out all of them."""
        with self._sessions.open(name) as session:
            known = self._recall(name, session)
            if known.goal and known.goal.wanted == wanted and not known.retry:
                return []
            have: Table | None = known.goal.table if known.goal else None
            listed = None if known.goal else listing.read(session)
        goal = _goal(wanted, listed.table if listed else have)
        if listed:
            have = self._translate(goal, listed)
        if have:
            stale.mark(have, goal.table, distributed=wanted.fip_link, repairing=listed is not None)
        step = difference.between(have, goal.table)
        if not step.commands:
            known.goal, known.retry = goal, False
            return []
        commit = functools.partial(self._commit, name, known, have, goal, step)
        notes = _visible(step.notes) or step.notes
        return [Change(*note, nothing if index else commit) for index, note in enumerate(notes)]

    def _translate(self, goal: _Goal, listed: listing.Listing) -> Table:
        try:
            return self._translator.in_terms_of(goal.table, listed)
        except Rejected:
            refused = refusals.by_trial(goal.installed, self._objection)
            return self._translator.in_terms_of(
                rules.render(refusals.without(goal.installed, refused)), listed
            )

    def plan_fresh(self, wanted: NatAndScopes) -> list[Change]:
        """For a dry run on a namespace that does not exist."""
        return [Change(*note, nothing) for note in difference.creation(_goal(wanted, None).table).notes]

    def _objection(self, trial: NatAndScopes) -> str | None:
        with netns.scratch(), self._sessions.open("") as session:
            try:
                session.apply(rules.render(trial).script())
            except Rejected as error:
                return str(error)
        return None

    def _write(self, session: Session, known: _Known, commands: list[str]) -> None:
        session.apply("\n".join(commands))
        generation = session.socket.generation()
        # If somebody else wrote too, the next plan has to look.
        known.generation = generation if known.generation == generation - 1 else None

    def _commit(
        self, name: str, known: _Known, have: Table | None, goal: _Goal, step: difference.Transaction
    ) -> None:
        known.goal, known.retry = None, False
        with self._sessions.open(name) as session:
            try:
                self._write(session, known, step.commands)
            except Rejected:
                goal = self._salvage(session, known, have, goal)
        known.goal = goal

    def _salvage(self, session: Session, known: _Known, have: Table | None, goal: _Goal) -> _Goal:
        """Leave out what the kernel refuses. If that is not the trouble, start from an empty table."""
        if refused := refusals.by_trial(goal.installed, self._objection):
            known.retry = True
            goal = _goal(goal.wanted, have, refused)
            if have:
                stale.mark(have, goal.table, distributed=goal.wanted.fip_link, repairing=False)
            try:
                if commands := difference.between(have, goal.table).commands:
                    self._write(session, known, commands)
                return goal
            except Rejected:
                pass
        self._write(session, known, [f"add table {TABLE}", *difference.replacement(goal.table, []).commands])
        return goal

    def plan_late(self, name: str, wanted: NatAndScopes, adopting: bool) -> list[Change]:
        """What has to follow the addresses and routes. Call `plan` first.

        The last change raises if some forwarding, limit or helper could not be installed.
        """
        known = self._known.get(name)
        if known is None:
            with self._sessions.open(name) as session:
                known = self._recall(name, session)
        changes = []
        for backend in known.stock + iptables.in_legacy():
            remove = functools.partial(self._remove_chains, name, backend, wanted)
            changes.append(Change("remove", "stock chains", str(backend), remove))
        if (adopting or changes or not known.policers_gone) and wanted.limits is not None:
            found = policers.find() if wanted.gateway or wanted.fip_link else []
            known.policers_gone = not found
            for item in found:
                remove = functools.partial(self._remove_policers, name, item, wanted)
                changes.append(Change("remove", "stock policers", f"{item.qdisc} dev {item.device}", remove))
        if goal := known.goal:
            if marked := [key for marker in stale.MARKERS for key in goal.table.elements.get(marker, ())]:
                what = " ".join(marked[:10]) + (" ..." if marked[10:] else "")
                sweep = functools.partial(self._sweep, name, known, goal)
                changes.append(Change("remove", "stale connections", what, sweep))
            if goal.refused:
                what = ", ".join(map(str, list(goal.refused)[:_NAMED_REFUSALS]))
                changes.append(Change("add", "nft element", what, functools.partial(_report, goal.refused)))
        return changes

    def _in_force(self, name: str, wanted: NatAndScopes) -> _Goal:
        known = self._known.get(name)
        if known is None or known.goal is None or known.goal.wanted != wanted:
            raise DataplaneError("the stock agent's rules stay until ours are installed")
        return known.goal

    def _remove_chains(self, name: str, backend: iptables.Backend, wanted: NatAndScopes) -> None:
        installed = self._in_force(name, wanted).installed
        with self._sessions.open(name) as session:
            session.wrote = backend.kind == "nft"
            nat_takeover.remove_chains(session.socket, backend, wanted, installed)

    def _remove_policers(self, name: str, found: policers.Policers, wanted: NatAndScopes) -> None:
        if any(isinstance(item, Limit) for item in self._in_force(name, wanted).refused):
            raise DataplaneError("the stock agent's policers stay until our limits are installed")
        policers.remove(found)

    def _sweep(self, name: str, known: _Known, goal: _Goal) -> None:
        table = goal.table
        with self._sessions.open(name) as session:
            addresses, sources = (table.elements.get(marker, {}) for marker in stale.MARKERS)
            stale.sweep(session.socket, goal.installed, addresses, sources)
            markers = [marker for marker in stale.MARKERS if marker in table.sets]
            self._write(session, known, [f"delete set {TABLE} {marker}" for marker in markers])
        for marker in markers:
            del table.sets[marker], table.elements[marker]

    def forget(self, name: str) -> None:
        """The namespace is gone. Any thread may call this."""
        self._known.pop(name, None)
        self._sessions.forget(name)

    def floating_ips(self, name: str) -> dict[str, str]:
        """The fixed address of each floating IP in our table."""
        with self._sessions.open(name) as session:
            listed = listing.read(session)
        return listed.table.elements.get(rules.FLOATING_TARGETS, {}) if listed else {}

    def is_loaded(self, name: str) -> bool:
        with self._sessions.open(name) as session:
            return session.socket.table_flags() is not None

    def prepare_hand_back(self, name: str) -> None:
        """Call this before the stock agent starts, so that no packet is lost while it loads its rules."""
        with self._sessions.open(name) as session:
            nat_handback.prepare(session)

    def stock_is_ready(self, name: str) -> bool:
        with self._sessions.open(name) as session:
            return nat_handback.stock_is_ready(session)

    def hand_back(self, name: str) -> None:
        with self._sessions.open(name) as session:
            nat_handback.finish(session)
        self._known.pop(name, None)

    def close(self) -> None:
        self._sessions.close()
