"""The passes of one call, and what each has to wait for."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import Future

from l3agent.dataplane import namespace_removal
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.dataplane.namespace_update import NamespaceUpdate
from l3agent.dataplane.scheduling import Interleaving, Steps, Turns, waiting_for
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.namespace import Absent, Job, Namespace


@dataclasses.dataclass
class Task:
    job: Job
    attempt: NamespacePass
    # The namespace's previous work, and this pass.
    before: Future[None] | None
    done: Future[None]
    # Whatever was to be removed first has been.
    cleared: Future[None] = dataclasses.field(default_factory=Future)
    # The work on the `fip-` namespace that it leads into.
    fip: Future[None] | None = None


def _place_in_batch(job: Job) -> int:
    """A `fip-` namespace is built before the routers in it, and removed after them."""
    return 1 if not job.name.is_fip else 2 if isinstance(job, Absent) else 0


class BatchOfPasses:
    def __init__(self, drivers: Drivers, turns: Turns, jobs: Sequence[Job], *, dry_run: bool) -> None:
        self._drivers = drivers
        self._host = Netlink(netns.HOST)
        self.tasks: dict[NamespaceId, Task] = {}
        with turns.lock:
            for job in sorted(jobs, key=_place_in_batch):
                attempt = NamespacePass(job.name, dry_run=dry_run)
                task = self.tasks[job.name] = Task(job, attempt, *turns.take(job.name))
                if isinstance(job, Namespace) and job.fip_link:
                    task.fip = turns.last(job.fip_link.namespace)
        self._interleaving = Interleaving(map(self._pass, self.tasks.values()), drivers.plugger.begin)

    def run(self, patience: float | None = None) -> bool:
        """If it returns False, call it again."""
        ended = True
        try:
            ended = self._interleaving.run(patience)
        finally:
            if ended:
                self._host.close()
                for task in self.tasks.values():
                    if not task.done.done():
                        task.done.set_result(None)
        return ended

    def _pass(self, task: Task) -> Steps:
        yield from waiting_for([task.before])
        with self._drivers.watching(task.attempt), task.attempt.going_on(breaks=True):
            task.attempt.began = time.monotonic()
            # The others begin too, before this one reads what they can share.
            yield None
            if isinstance(task.job, Namespace):
                yield from self._update(task, task.job)
            else:
                if task.job.name.is_fip:
                    yield from waiting_for(t.done for name, t in self.tasks.items() if not name.is_fip)
                departing = task.job.presumed_gone if task.attempt.dry_run else ()
                yield from namespace_removal.remove(
                    self._drivers, self._host, task.attempt, task.job.name, departing
                )
        if not task.cleared.done():
            task.cleared.set_result(None)
        task.done.set_result(None)

    def _update(self, task: Task, wanted: Namespace) -> Steps:
        with contextlib.closing(NamespaceUpdate(self._drivers, task.attempt, wanted)) as update:
            if not update.open():
                yield from namespace_removal.remove(self._drivers, self._host, task.attempt, wanted.name)
            task.cleared.set_result(None)
            # When a router changes its type, ports and daemons pass from one of its namespaces to the other.
            both = (NamespaceId.qrouter(wanted.name.owner_id), NamespaceId.snat(wanted.name.owner_id))
            yield from waiting_for(self.tasks[name].cleared for name in both if name in self.tasks)
            if not task.attempt.broken:
                yield from update.run(self._host, task.fip)
