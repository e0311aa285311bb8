"""Where an HA router is handed to, and why one stays. Commands import this, so it imports little."""

from typing import Literal

from l3agent.model.values import IP, Mac, Value

NO_LIVE_PEER = "no live peer"


class Rejection(Value, frozen=True):
    reason: str
    # The router has moved, and does not work there. No other should follow it.
    is_outage: bool = False
    # The router had moved, did not work there, and is back. No other should follow it either.
    was_undone: bool = False


class Fitness(Value, frozen=True):
    """Whether a standby could carry its router's traffic, by its own probes."""

    state: Literal["fit", "unfit", "unknown"] = "unknown"
    # What does not answer, or what could not be tested.
    reason: str | None = None


class Peer(Value, frozen=True):
    """Another member, by its HA port."""

    address: IP
    mac: Mac
