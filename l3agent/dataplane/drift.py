"""Finds drift: tells other programs' changes to a namespace from our own.

Most events do not say who caused them. So each comes with a test, and once the namespace's pass has ended,
the tests compare the events with what that pass left.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator

from l3agent.dataplane.linux.links import Link
from l3agent.errors import DataplaneError
from l3agent.model.components import NamespaceId
from l3agent.state.namespace import Difference
from l3agent.state.network import PluggedPort, outer_name

# More events than this about one object, between two comparisons, count as drift without a test.
_MOST_EVENTS = 256


@dataclasses.dataclass(slots=True)
class Expected:
    """What a pass left behind, as far as events need it."""

    # By namespace and index. A router has one device in `fip-`.
    links: dict[tuple[str, int], Link] = dataclasses.field(default_factory=dict)
    # By `fip-` namespace, the routing tables that the router has there.
    tables: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    # Device and address.
    ipv6_addresses: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    ports: tuple[PluggedPort, ...] = ()
    # The ports whose wiring matters, and whether each was wired.
    wired: dict[str, bool] = dataclasses.field(default_factory=dict)
    nftables_generation: int | None = None
    pids: tuple[int, ...] = ()
    identity: int | None = None

    def belongings(self) -> Iterator[Hashable]:
        """The subjects of the events that concern this namespace, wherever they happen."""
        yield from ((place, "device", index) for place, index in self.links)
        yield from ((place, "table", table) for place, table in self.tables)
        for port in self.ports:
            yield from (port.device, outer_name(port.device))


IsDrift = Callable[[Expected], bool]


@dataclasses.dataclass(slots=True)
class _Events:
    """The tests of the events about one object, oldest first."""

    tests: list[IsDrift] = dataclasses.field(default_factory=list)
    program: str | None = None

    def add(self, is_drift: IsDrift, program: str | None) -> None:
        self.tests.append(is_drift)
        self.program = program or self.program
        if len(self.tests) > _MOST_EVENTS:
            self.tests = [lambda _: False, lambda _: True]

    def show_drift(self, expected: Expected, *, is_written: bool) -> bool:
        """Whether an event shows drift, also one that a later one undid: a downed device loses routes.

        The exception is the way of an object that our pass has written, up to its first right state.
        """
        verdicts = [is_drift(expected) for is_drift in self.tests]
        return verdicts[-1] or any(itertools.dropwhile(bool, verdicts) if is_written else verdicts)


# By subject, such as a device, and by a detail of that, such as one of its addresses.
_BySubject = dict[Hashable, dict[Hashable, _Events]]


def _note(events: _BySubject, subject: Hashable, detail: Hashable) -> _Events:
    return events.setdefault(subject, {}).setdefault(detail, _Events())


class DriftDetector:
    """Judges the events in each namespace by what its last pass left. It runs on the loop."""

    def __init__(self, on_exit: Callable[[int, Callable[[], object]], None]) -> None:
        """`on_exit` asks for a call when a process ends."""
        self._on_exit = on_exit
        self._expected: dict[NamespaceId, Expected] = {}
        self._owners: dict[Hashable, NamespaceId] = {}
        self._in_pass: set[NamespaceId] = set()
        self._untested: dict[NamespaceId, _BySubject] = {}
        # Events about ports and parts of `fip-`, for a pass that is going on and may become their owner.
        self._unowned: _BySubject = {}
        # The devices that passes have written since their namespace's events were last tested.
        self._written: dict[NamespaceId, set[Hashable]] = {}
        # Their last pass failed, so what it left is not known. Its retry covers the events up to now.
        self._failed: set[NamespaceId] = set()

    def watched(self) -> set[NamespaceId]:
        return self._expected.keys() | self._in_pass

    def add(
        self,
        place: NamespaceId | None,
        subject: Hashable,
        is_drift: IsDrift,
        program: str | None = None,
        detail: Hashable = None,
    ) -> None:
        """Take an event that has happened in a namespace, or with None on the host itself."""
        if self._in_pass and (place is None or place.is_fip):
            _note(self._unowned, subject, detail).add(is_drift, program)
        if name := self._owners.get(subject, place):
            _note(self._untested.setdefault(name, {}), subject, detail).add(is_drift, program)

    def pass_begins(self, name: NamespaceId) -> None:
        self._in_pass.add(name)

    def events_lost(self) -> None:
        """A source has overflowed, so any namespace may have changed."""
        for name in self.watched():
            self.add(name, "lost", lambda _: True)

    def pass_ended(
        self, name: NamespaceId, expected: Expected | None, changes: Iterable[Difference], *, failed: bool
    ) -> None:
        """Note what a pass has left. Without `expected`, the namespace is no longer ours."""
        self._in_pass.discard(name)
        if (before := self._expected.pop(name, None)) != expected:
            self._change_owners(name, before, expected)
        if not self._in_pass:
            self._unowned.clear()
        if expected:
            self._expected[name] = expected
            self._note_written(name, expected, list(changes))
        if failed:
            self._failed.add(name)
        for pid in expected.pids if expected else ():
            self._on_exit(pid, functools.partial(self._daemon_ended, name, pid))

    def _change_owners(self, name: NamespaceId, before: Expected | None, now: Expected | None) -> None:
        had = set(before.belongings() if before else ())
        for subject in had:
            if self._owners.get(subject) == name:
                del self._owners[subject]
        for subject in now.belongings() if now else ():
            self._owners[subject] = name
            if subject in self._unowned and subject not in had:
                self._untested.setdefault(name, {})[subject] = self._unowned.pop(subject)

    def _note_written(self, name: NamespaceId, expected: Expected, changes: list[Difference]) -> None:
        is_new = any(change.kind == "namespace" for change in changes)
        devices = {change.device for change in changes if change.kind in ("port", "device", "address")}
        for (place, index), link in expected.links.items():
            if is_new or link.name in devices:
                self._written.setdefault(name, set()).add((place, "device", index))

    def _daemon_ended(self, name: NamespaceId, pid: int) -> None:
        self.add(name, ("process", pid), lambda expected: pid in expected.pids)

    def drifted(self) -> dict[NamespaceId, str | None]:
        """Test the new events. Returns the namespaces that need a pass, each with the program to blame."""
        found = {}
        for name in (self._untested.keys() | self._written.keys()) - self._in_pass:
            untested, written = self._untested.pop(name, {}), self._written.pop(name, ())
            expected = self._expected.get(name)
            if expected is None or name in self._failed:
                continue
            try:
                programs = [
                    events.program
                    for subject, by_detail in untested.items()
                    for events in by_detail.values()
                    if events.show_drift(expected, is_written=subject in written)
                ]
            except (OSError, DataplaneError):
                # A test that reads the host has failed. A pass will tell.
                programs = [None]
            if programs:
                found[name] = next(filter(None, programs), None)
        self._failed.clear()
        return found
