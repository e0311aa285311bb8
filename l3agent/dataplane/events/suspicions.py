"""Tells drift from our own work.

Most events do not say who caused them. So each is only a suspicion, with a test. Once the namespace's pass
has ended, the latest suspicion about each object is tested against what that pass left.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator

from l3agent.dataplane.events.watcher import EventWatcher
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.links import Link
from l3agent.dataplane.ports.driver import outer_name
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.network import PluggedPort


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
        """The keys by which `Suspicions.owners` leads here."""
        yield from ((place, "device", index) for place, index in self.links)
        yield from ((place, "table", table) for place, table in self.tables)
        for port in self.ports:
            yield from (port.device, outer_name(port.device))


IsDrift = Callable[[Expected], bool]


class Suspicions:
    """Callers hold the watcher's lock."""

    def __init__(self, watcher: EventWatcher) -> None:
        self._watcher = watcher
        self.expected: dict[NamespaceId, Expected] = {}
        self.owners: dict[Hashable, NamespaceId] = {}
        self._in_pass: set[NamespaceId] = set()
        self._open: dict[NamespaceId, dict[Hashable, tuple[IsDrift, str | None]]] = {}
        # Their last pass failed, so what it left is not known. Its retry covers the events up to now.
        self._failed: set[NamespaceId] = set()
        watcher.after_turn.append(self._judge)

    def add(self, name: NamespaceId, about: Hashable, is_drift: IsDrift, program: str | None = None) -> None:
        self._open.setdefault(name, {})[about] = is_drift, program

    def pass_begins(self, name: NamespaceId) -> None:
        self._in_pass.add(name)
        self._watcher.dirty.pop(name, None)

    def amendment_begins(self, name: NamespaceId) -> Expected | None:
        """None if the namespace may not be as its last pass left it."""
        expected = self.expected.get(name)
        if expected is None or name in self._watcher.dirty or netns.identity(name) != expected.identity:
            return None
        self._in_pass.add(name)
        return expected

    def pass_ended(self, name: NamespaceId, expected: Expected | None, *, failed: bool) -> None:
        """Without `expected`, the namespace is no longer ours."""
        self._in_pass.discard(name)
        if (before := self.expected.get(name)) != expected:
            for key in before.belongings() if before else ():
                if self.owners.get(key) == name:
                    del self.owners[key]
            if expected:
                self.expected[name] = expected
                self.owners.update(dict.fromkeys(expected.belongings(), name))
            else:
                del self.expected[name]
        for pid in expected.pids if expected else ():
            self._watcher.on_exit(pid, functools.partial(self._daemon_ended, name, pid))
        if failed:
            self._failed.add(name)
        if failed or name in self._open:
            self._watcher.wake()

    def _daemon_ended(self, name: NamespaceId, pid: int) -> None:
        self.add(name, ("process", pid), lambda expected: pid in expected.pids)

    def _judge(self) -> None:
        for name in self._open.keys() - self._in_pass:
            suspicions, expected = self._open.pop(name), self.expected.get(name)
            if expected is None or name in self._failed:
                continue
            if programs := [program for is_drift, program in suspicions.values() if is_drift(expected)]:
                self._watcher.mark_dirty(name, next(filter(None, programs), None))
        self._failed.clear()
