"""One pass over one namespace: it carries out planned changes, or only notes them, and keeps the record."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor

from l3agent.dataplane.change import Change
from l3agent.dataplane.events.drift import Expected
from l3agent.dataplane.ports.driver import PortStep
from l3agent.dataplane.ports.plugger import Plugger
from l3agent.dataplane.scheduling import Steps
from l3agent.errors import DataplaneError, L3AgentError, one_line
from l3agent.model.left_out import LeftOut
from l3agent.state.outcome import Difference, Failure, Outcome
from l3agent.state.tunnels import TunnelState

LOG = logging.getLogger(__name__)


class ChangeFailed(DataplaneError):
    def __init__(self, change: Difference, cause: str, *, retry: bool = True) -> None:
        self.failure = Failure(f"cannot {change}: {cause}", change, retry)
        super().__init__(self.failure.text)


class NamespacePass:
    def __init__(self, namespace: str, *, dry_run: bool) -> None:
        self.namespace = namespace
        self.dry_run = dry_run
        # From this moment of the monotonic clock on, an event is not lost.
        self.began = math.inf
        self.changes: list[Difference] = []
        self.failures: list[Failure] = []
        self.primary: bool | None = None
        self.broken = False
        self.in_use = False
        self.unwired = False
        self.refused: tuple[LeftOut, ...] = ()
        self.tunnels: dict[str, TunnelState] | None = None
        # None while the namespace is not one that events are to be watched in.
        self.expected: Expected | None = None

    def run(self, changes: Iterable[Change]) -> bool:
        """A change that fails does not stop the next. Returns whether the host was written to."""
        written = False
        for change in changes:
            written = not self.dry_run
            with self.going_on():
                self._write(change)
        return written

    def require(self, changes: Iterable[Change]) -> None:
        """Like `run`, but the first failure is raised."""
        for change in changes:
            self._write(change)

    def _write(self, change: Change) -> None:
        difference = change.difference
        if not self.dry_run:
            try:
                change.run()
            except Exception as error:
                raise ChangeFailed(difference, one_line(error)) from error
        self.changes.append(difference)

    def plug(self, plugger: Plugger, steps: list[PortStep]) -> Steps:
        if not self.dry_run:
            yield plugger.order(steps)
        self.note_ports(steps)

    def note_ports(self, steps: list[PortStep]) -> None:
        for step in steps:
            change = Difference(
                step.action, "port", step.device + (f" ({step.reason})" if step.reason else ""), step.device
            )
            if step.error:
                self.failures.append(ChangeFailed(change, step.error).failure)
                self.broken = True
            else:
                self.changes.append(change)

    def aside(
        self, pool: Executor, carry_out: Callable[[list[Change]], object], changes: list[Change]
    ) -> Steps:
        """For changes that run programs: another thread does `run` or `require`."""
        if changes and not self.dry_run:
            yield (future := pool.submit(carry_out, changes))
            future.result()
        else:
            carry_out(changes)

    @contextlib.contextmanager
    def going_on(self, *, breaks: bool = False) -> Iterator[None]:
        """Record a failure instead of raising it."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, L3AgentError | OSError):
                LOG.exception("Unexpected failure in %s", self.namespace)
            self.failures.append(
                error.failure if isinstance(error, ChangeFailed) else Failure(one_line(error))
            )
            self.broken |= breaks

    def outcome(self) -> Outcome:
        return Outcome(
            self.namespace,
            tuple(self.changes),
            tuple(self.failures),
            self.broken,
            self.in_use,
            self.primary,
            self.unwired,
            refused=self.refused,
            tunnels=self.tunnels,
        )
