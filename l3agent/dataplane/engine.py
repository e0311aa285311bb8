"""The dataplane's engine: jobs come in, and outcomes and events go out as one stream.

It runs on the loop, and does no I/O, so it also runs in simulated time. The passes' steps run on workers.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from l3agent.dataplane.drift import DriftDetector
from l3agent.dataplane.namespace_pass import NamespacePass, SharedNamespaces, Steps
from l3agent.errors import one_line
from l3agent.loop import Loop, Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import FeatureValue
from l3agent.state.dataplane import Events
from l3agent.state.namespace import Absent, Job, Namespace, Outcome, nothing

LOG = logging.getLogger(__name__)
# A batch that has had nothing to do but wait for this many seconds is reported as waiting.
_SLOW_WAIT = 0.5
# The features' messages that may wait for a service which does not ask for them.
_MOST_MESSAGES = 500
T = TypeVar("T")
# Seconds for which changes gather, as the routers of a batch come one after the other.
_GATHERING = 0.1
# After each write it rests so many times as long as that took, so that it cannot crowd out a sync.
_REST_PER_WRITE, _SHORTEST_REST, _LONGEST_REST = 4, 0.25, 3.0


@dataclasses.dataclass(eq=False)
class Task:
    """A job, its pass, and the other passes that it depends on."""

    job: Job
    work: NamespacePass
    # Those of its batch, with itself.
    batch: dict[NamespaceId, "Task"]
    done: Future[Outcome] = dataclasses.field(default_factory=Future)
    # Whatever was to be removed first has been.
    cleared: Future[None] = dataclasses.field(default_factory=Future)
    # The work on the `fip-` namespace that it leads into.
    fip: Future[Any] | None = None


@dataclasses.dataclass(eq=False)
class _Batch:
    """Passes that take turns on one worker."""

    slow: Timer
    # What each pass waits for, and the steps of those that have begun.
    waiting: dict[Task, Future[Any] | None] = dataclasses.field(default_factory=dict)
    steps: dict[Task, Steps] = dataclasses.field(default_factory=dict)
    is_running: bool = False
    # The seconds for which no pass could go on, and since when none can.
    idle: float = 0
    idle_since: float | None = None


def _place_in_batch(job: Job) -> int:
    """A `fip-` namespace is built before the routers in it, and removed after them."""
    return 1 if not job.name.is_fip else 2 if isinstance(job, Absent) else 0


def _step_each(ready: dict[Task, Steps]) -> dict[Task, Future[Any] | None]:
    """Run each pass until it has to wait, and return what those that have not ended wait for."""
    waiting = {}
    shared: SharedNamespaces = {}
    for task, steps in ready.items():
        task.work.shared = shared
        with contextlib.suppress(StopIteration):
            waiting[task] = next(steps)
    while shared:
        shared.popitem()[1].close()
    return waiting


class Engine:
    """Runs passes, and gathers the news. Only `later` and `is_delayed` may be called off the loop."""

    def __init__(
        self,
        loop: Loop,
        drift: DriftDetector,
        run_pass: Callable[[Task], Steps],
        on_waiting: Callable[[], None] = nothing,
    ) -> None:
        """`on_waiting` is called when the passes of a batch have all asked for what they need next."""
        self.loop, self.drift = loop, drift
        self._run_pass, self._on_waiting = run_pass, on_waiting
        self.process = int(loop.now() * 1e6) + 1
        # By namespace, or by the name of a host's state: the last work that has been asked for.
        self._last: dict[str, Future[Any]] = {}
        # By what it does: work that waits for its time, and why the last such work failed.
        self._delayed: dict[str, Timer] = {}
        self._failures: dict[str, str] = {}
        # They begin at once what would otherwise wait for more to gather.
        self.on_flush: list[Callable[[], None]] = []
        self._flushes: list[Future[list[str]]] = []
        # The news since the last poll.
        self._outcomes: list[Outcome] = []
        self._slow: list[NamespaceId] = []
        self._roles: dict[NamespaceId, bool] = {}
        self._dirty: dict[NamespaceId, str | None] = {}
        self._messages: list[FeatureValue] = []
        self._poll: Future[Events] | None = None
        self._poll_timeout = Timer(loop, self._answer_poll)

    def take_turn(self, name: str, done: Future[Any]) -> Future[Any] | None:
        """Queue work in a namespace, behind all earlier work there. Returns what it has to wait for."""

        def forget() -> None:
            if self._last.get(name) is done:
                del self._last[name]

        before, self._last[name] = self._last.get(name), done
        self._when_done(done, forget)
        return before

    def _when_done(self, future: Future[Any] | None, callback: Callable[[], object]) -> None:
        if future:
            future.add_done_callback(lambda _: self.loop.post(callback))
        else:
            callback()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Begin the passes, and put their outcomes into the stream."""
        for done in self.start(jobs, dry_run=False, on_slow=self._slow.extend):
            done.add_done_callback(lambda ended: self._outcomes.append(ended.result()))

    def start(
        self, jobs: Sequence[Job], *, dry_run: bool, on_slow: Callable[[list[NamespaceId]], object] = len
    ) -> list[Future[Outcome]]:
        """Begin a batch of passes. Returns their outcomes, in the order of the jobs."""
        batch = _Batch(Timer(self.loop, lambda: on_slow([task.job.name for task in batch.waiting])))
        tasks: dict[NamespaceId, Task] = {}
        for job in sorted(jobs, key=_place_in_batch):
            task = tasks[job.name] = Task(job, NamespacePass(job.name, dry_run=dry_run), tasks)
            batch.waiting[task] = self.take_turn(job.name, task.done)
            if isinstance(job, Namespace) and job.fip_link:
                task.fip = self._last.get(job.fip_link.namespace)
        self._wait(batch, list(batch.waiting.values()))
        return [tasks[job.name].done for job in jobs]

    def _wait(self, batch: _Batch, futures: Iterable[Future[Any] | None]) -> None:
        for future in filter(None, futures):
            self._when_done(future, functools.partial(self._run_ready, batch))
        self._run_ready(batch)

    def _run_ready(self, batch: _Batch) -> None:
        if batch.is_running or not batch.waiting:
            return
        ready = [task for task, future in batch.waiting.items() if future is None or future.done()]
        if ready:
            batch.slow.cancel()
            batch.idle += 0 if batch.idle_since is None else self.loop.now() - batch.idle_since
            batch.is_running, batch.idle_since = True, None
            self.loop.submit(
                functools.partial(_step_each, {task: self._steps_of(batch, task) for task in ready}),
                functools.partial(self._stepped, batch, ready),
                functools.partial(self._failed, batch, ready),
            )
        elif batch.idle_since is None:
            self._on_waiting()
            batch.idle_since = self.loop.now()
            batch.slow.start(max(_SLOW_WAIT - batch.idle, 0))

    def _steps_of(self, batch: _Batch, task: Task) -> Steps:
        def steps() -> Steps:
            with task.work.going_on(breaks=True):
                yield from self._run_pass(task)

        if task not in batch.steps:
            batch.steps[task] = steps()
            if not task.work.dry_run:
                self.drift.pass_begins(task.job.name)
                self._dirty.pop(task.job.name, None)
        return batch.steps[task]

    def _failed(self, batch: _Batch, ran: list[Task], error: Exception) -> None:
        for task in ran:
            with task.work.going_on(breaks=True):
                raise error
        self._stepped(batch, ran, {})

    def _stepped(self, batch: _Batch, ran: list[Task], waiting: dict[Task, Future[Any] | None]) -> None:
        batch.is_running = False
        batch.waiting.update(waiting)
        for task in (task for task in ran if task not in waiting):
            del batch.waiting[task], batch.steps[task]
            work = task.work
            if not task.cleared.done():
                task.cleared.set_result(None)
            task.done.set_result(work.outcome())
            if not work.dry_run:
                expected = work.expected if work.is_watched else None
                self.drift.pass_ended(task.job.name, expected, work.changes, failed=work.broken)
        self._wait(batch, waiting.values())

    def in_turn(self, name: str, what: str, work: Callable[[], object]) -> Future[None]:
        """Have a worker do something in a namespace's turn. A failure is logged, and kept for `flush`."""
        done: Future[None] = Future()

        def ended(error: Exception | None) -> None:
            before = self._failures.pop(what, None)
            if error:
                self._failures[what] = f"{what}: {one_line(error)}"
                if before != self._failures[what]:
                    LOG.warning("%s", self._failures[what])
            done.set_result(None)

        self._when_done(
            self.take_turn(name, done), lambda: self.loop.submit(work, lambda _: ended(None), ended)
        )
        return done

    def later(self, name: str, what: str, delay: float, work: Callable[[], object]) -> None:
        """`in_turn` after a delay. If the same `what` is waiting already, that keeps its time."""

        def begin() -> None:
            self.in_turn(name, what, work)
            del self._delayed[what]

        def schedule() -> None:
            if what not in self._delayed:
                self._delayed[what] = Timer(self.loop, begin)
                self._delayed[what].start(delay)

        self.loop.post(schedule)

    def is_delayed(self, what: str) -> bool:
        return what in self._delayed

    def flush(self) -> Future[list[str]]:
        """Done when no work is left. Its result says what has failed in the background."""
        self._flushes.append(Future())
        return self._flushes[-1]

    def mark_dirty(self, name: NamespaceId, program: str | None = None) -> None:
        """Ask the service for a pass."""
        self._dirty[name] = program or self._dirty.get(name)

    def tell_role(self, name: NamespaceId, primary: bool | None) -> None:
        """Tell the service an HA member's role. None takes back what it has not heard yet."""
        self._roles.pop(name, None)
        if primary is not None:
            self._roles[name] = primary

    def publish(self, message: FeatureValue) -> bool:
        """Send a message to a feature's service half. False if there is no room for it."""
        if has_room := len(self._messages) < _MOST_MESSAGES:
            self._messages.append(message)
        return has_room

    def poll(self, process: int, timeout: float) -> Future[Events]:
        """The next news, as `Dataplane.events` returns it."""
        if self._poll:
            self._poll.set_result(Events(self.process))
        self._poll = Future()
        self._poll_timeout.start(timeout if process == self.process else 0)
        return self._poll

    def _answer_poll(self) -> None:
        if poll := self._poll:
            self._poll_timeout.cancel()
            outcomes, slow, messages = tuple(self._outcomes), tuple(self._slow), tuple(self._messages)
            events = Events(self.process, outcomes, slow, self._roles, self._dirty, messages)
            self._poll, self._roles, self._dirty = None, {}, {}
            for sent in (self._outcomes, self._slow, self._messages):
                sent.clear()
            poll.set_result(events)

    def advance(self) -> None:
        for name, program in self.drift.drifted().items():
            self.mark_dirty(name, program)
        if self._outcomes or self._slow or self._roles or self._dirty or self._messages:
            self._answer_poll()
        if self._flushes:
            for hurry in self.on_flush:
                hurry()
            if not (self._last or self._delayed):
                failures, self._failures = list(self._failures.values()), {}
                while self._flushes:
                    self._flushes.pop().set_result(failures)


class HostState(Generic[T]):
    """A wanted state for the whole host, such as one daemon that routers share. Any thread may use it.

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
