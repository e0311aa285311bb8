"""What the agent's parts can learn of each other's work."""

import dataclasses

from l3agent.agent.core.slots import RouterSlot, Slot, TrackedComponent
from l3agent.state.namespace import Job
from l3agent.state.outcome import Outcome


@dataclasses.dataclass(frozen=True)
class Reconciled:
    """One pass over a namespace."""

    slot: Slot
    job: Job
    outcome: Outcome
    # What the job was decided from. None for a removal, a `fip-` namespace, and a last good state.
    component: TrackedComponent | None
    # The same state was programmed before, so any change is a repair.
    is_check: bool
    # Its share of its batch.
    seconds: float


class Observer:
    """Status reports, extensions and metrics listen here. The methods run on the loop, and must not wait."""

    def fetched(self, seconds: float, failures: int) -> None:
        """One batch has been fetched."""

    def protocol_changed(self) -> None:
        """The server has been found to have the plugin, or to lack it."""

    def may_remove(self, slot: Slot) -> bool:
        """A namespace is about to go. An observer that says no must wake the slot soon."""
        return True

    def reconciled(self, done: Reconciled) -> None: ...

    def ha_role_heard(self, slot: RouterSlot, changed: bool) -> None:
        """Without a change, the member has heard a rival."""
