"""NAT, filtering and rate limits of one namespace."""

from l3agent.model.values import Value


class Firewall(Value, frozen=True):
    tracked: bool = True
