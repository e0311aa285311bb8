"""What `drain` and `rebalance` say has become of a router."""

import dataclasses

from l3agent.state.handover import Rejection


@dataclasses.dataclass(frozen=True)
class Moved:
    result: str
    reason: str | None = None
    to: str | None = None

    @classmethod
    def of_rejection(cls, rejection: Rejection) -> "Moved":
        """Only a router that never left `stays`."""
        result = "failed" if rejection.is_outage else "undone" if rejection.was_undone else "stays"
        return cls(result, rejection.reason)

    @property
    def stops_the_rest(self) -> bool:
        return self.result in ("undone", "failed")


NOT_TRIED = Moved("stays", "not tried, since an earlier move failed")
# The results that make the exit status 1.
NOT_DONE = ("stays", "undone", "failed")
