"""What the agent's other parts can learn of its work: status reports, extensions and metrics listen here."""

import dataclasses

from l3agent.agent.slots import Component, Slot
from l3agent.model.router import FloatingIP
from l3agent.state.dataplane import Outcome
from l3agent.state.namespace import Job


@dataclasses.dataclass(frozen=True)
class Work:
    """One job, with what it was decided from."""

    slot: Slot
    job: Job
    request_id: str | None
    # None for a removal, and for a `fip-` namespace.
    component: Component | None = None
    floating_ips: tuple[FloatingIP, ...] = ()
    # The same state was programmed before, so any change is a repair.
    is_check: bool = False


class Observer:
    """The methods run on the agent's own threads, without its lock, and must return promptly."""

    def fetched(self, seconds: float, failures: int) -> None:
        """One batch has been fetched."""

    def about_to_program(self, work: Work) -> None: ...

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        """`seconds` is the job's share of its batch."""

    def ha_changed(self, component: Component, primary: bool) -> None: ...
