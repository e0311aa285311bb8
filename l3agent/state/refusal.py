"""Why a router stays where it is. Commands import this, so it imports little."""

from l3agent.model.values import Value

NO_LIVE_PEER = "no live peer"


class Refusal(Value, frozen=True):
    reason: str
    # The router has moved, and does not work there. No other should follow it.
    is_outage: bool = False
