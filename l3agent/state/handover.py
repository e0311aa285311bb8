"""Where an HA router is handed to, and why one stays. Commands import this, so it imports little."""

from l3agent.model.values import IP, Mac, Value

NO_LIVE_PEER = "no live peer"


class Rejection(Value, frozen=True):
    reason: str
    # The router has moved, and does not work there. No other should follow it.
    is_outage: bool = False


class Peer(Value, frozen=True):
    """Another member, by its HA port."""

    address: IP
    mac: Mac
