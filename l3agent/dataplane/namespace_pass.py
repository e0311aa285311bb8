"""One pass over one namespace: it carries out planned changes, or only notes them, and keeps the record.

A pass is a generator. It yields a future whenever it has to wait, for the switch, a daemon or another pass,
and the other passes of its batch go on meanwhile. It must not yield inside a namespace.
"""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

from l3agent.dataplane.drift import Expected
from l3agent.dataplane.linux.netlink import Netlink, NoNamespace
from l3agent.dataplane.ports.driver import Plugger, PortStep
from l3agent.errors import DataplaneError, L3AgentError, one_line
from l3agent.model.values import Cidr, FeatureValue, LeftOut
from l3agent.state.namespace import Change, Difference, Failure, Outcome

LOG = logging.getLogger(__name__)
Steps = Generator[Future[Any] | None, None, None]
# The `fip-` namespaces, by name and inode, that the passes of one turn on a worker have opened.
SharedNamespaces = dict[tuple[str, int], Netlink]


def waiting_for(futures: Iterable[Future[Any] | None]) -> Steps:
    yield from (future for future in futures if future and not future.done())


def awaiting(future: Future[Any]) -> Steps:
    """Wait for work on another thread, and raise what it raised."""
    yield future
    future.result()


class ChangeFailed(DataplaneError):
    def __init__(self, change: Difference, cause: str, *, retry: bool = True) -> None:
        self.failure = Failure(f"cannot {change}: {cause}", change, retry)
        super().__init__(self.failure.text)


class TakeoverHeld(DataplaneError):
    def __init__(self, feature: str) -> None:
        super().__init__(f"it stays as the stock agent left it until its {feature} is known")


class NamespacePass:
    def __init__(self, namespace: str, *, dry_run: bool) -> None:
        self.namespace = namespace
        self.dry_run = dry_run
        self.netlink: Netlink = NoNamespace()
        self.shared: SharedNamespaces = {}
        # The stock agent built the namespace, and this pass takes it over.
        self.is_takeover = False
        # Its devices on which the host has turned IPv6 off.
        self.without_ipv6: set[str] = set()
        self.changes: list[Difference] = []
        self.failures: list[Failure] = []
        self.primary: bool | None = None
        self.broken = False
        self.in_use = False
        self.unwired = False
        self.refused: tuple[LeftOut, ...] = ()
        self.unreachable: tuple[Cidr, ...] = ()
        self.reports: list[FeatureValue] = []
        # What it leaves behind. Events are judged by that only if the namespace `is_watched`.
        self.expected = Expected()
        self.is_watched = False

    def run(self, changes: Iterable[Change]) -> bool:
        """Carry out the changes, also after a failure. Returns whether the host was written to."""
        written = False
        for change in changes:
            written = not self.dry_run
            with self.going_on():
                self._write(change)
        return written

    def require(self, changes: Iterable[Change]) -> None:
        """Carry out the changes, and raise at the first failure."""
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
            what = step.device + (f" ({step.reason})" if step.reason else "")
            change = Difference(step.work.value, "port", what, step.device)
            if step.error:
                self.failures.append(ChangeFailed(change, step.error).failure)
                self.broken = True
            else:
                self.changes.append(change)

    def in_thread(
        self, pool: Executor, write: Callable[[list[Change]], object], changes: list[Change]
    ) -> Steps:
        """Have another thread do `run` or `require`, for changes that run programs."""
        if changes and not self.dry_run:
            yield from awaiting(pool.submit(write, changes))
        else:
            write(changes)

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
            self.refused,
            tuple(self.reports),
            self.unreachable,
        )
