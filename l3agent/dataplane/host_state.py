"""A wanted state for the whole host, made from what each router's pass wants of it."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from l3agent.dataplane.engine import Engine
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId

T = TypeVar("T")

# Seconds for which changes gather, as the routers of a batch come one after the other.
_GATHERING = 0.1
# After each write it rests so many times as long as that took, so that it cannot crowd out a sync.
_REST_PER_WRITE, _SHORTEST_REST, _LONGEST_REST = 4, 0.25, 3.0


class HostState(Generic[T]):
    """For what routers share, such as one daemon. Any thread may use it.

    `write` runs on a worker, one at a time, and brings the host in line with all that is wanted. It gets None
    for a namespace that wants nothing any more. One that it does not get has had no pass, and is unknown.
    """

    def __init__(
        self, engine: Engine, what: str, write: Callable[[Mapping[NamespaceId, T | None]], object]
    ) -> None:
        self._engine, self._what, self._write = engine, what, write
        self.wanted: dict[NamespaceId, T | None] = {}
        # The namespaces whose change has yet to be written, each with the number of the write that has it.
        self._unwritten: dict[NamespaceId, int] = {}
        self._writes = self._written = 0
        self._is_due, self._rest_until = False, 0.0
        self._timer = Timer(engine.loop, self._begin)
        engine.on_flush.append(self._begin)

    def set(self, name: NamespaceId, value: T | None) -> None:
        def note() -> None:
            self.wanted[name], self._unwritten[name] = value, self._writes + 1
            self._make_due()

        self._engine.loop.post(note)

    def refresh(self) -> None:
        """Write again, as the host may have changed."""
        self._engine.loop.post(self._make_due)

    def is_unwritten(self, name: NamespaceId) -> bool:
        return name in self._unwritten

    @property
    def is_busy(self) -> bool:
        """Whether a write is due or under way."""
        return self._is_due or self._writes != self._written

    def _make_due(self) -> None:
        self._is_due = True
        self._timer.no_later_than(max(_GATHERING, self._rest_until - self._engine.loop.now()))

    def _begin(self) -> None:
        if self._is_due and self._writes == self._written:
            self._is_due, self._writes = False, self._writes + 1
            loop, write = self._engine.loop, functools.partial(self._write, dict(self.wanted))
            ended = functools.partial(self._ended, loop.now())
            self._engine.in_turn(self._what, self._what, write).add_done_callback(lambda _: ended())

    def _ended(self, began: float) -> None:
        now, self._written = self._engine.loop.now(), self._writes
        self._rest_until = now + min(max(_REST_PER_WRITE * (now - began), _SHORTEST_REST), _LONGEST_REST)
        self._unwritten = {name: write for name, write in self._unwritten.items() if write > self._written}
        self._timer.cancel()
        if self._is_due:
            self._make_due()

    def forget(self, names: Iterable[NamespaceId]) -> None:
        """Drop the namespaces that want nothing, and of which `write` has removed everything."""
        gone = list(names)

        def drop() -> None:
            for name in gone:
                if name in self.wanted and self.wanted[name] is None:
                    del self.wanted[name]

        self._engine.loop.post(drop)
