"""What a pass over a namespace did. Decisions go by the typed fields: `what` and `text` are for people."""

from typing import Literal, NewType, TypeVar

from l3agent.model.left_out import LeftOut
from l3agent.model.values import Cidr, FeatureValue, Tagged, Value

V = TypeVar("V", bound=FeatureValue)

_SUMMARIZED = 12
_MINOR = ("sysctl", "nft chain", "nft set", "nft counter")

Action = Literal["add", "change", "remove"]
# `restart`: a running daemon ends and another starts. `replace`: ours does the work of this stock part.
Effect = Literal["restart", "replace"]
ObjectType = Literal[
    "namespace",
    "port",
    "device",
    "sysctl",
    "address",
    "route",
    "rule",
    "neighbour",
    "NDP proxy",
    "nft table",
    "nft chain",
    "nft set",
    "nft element",
    "nft limit",
    "nft counter",
    "nft ct helper",
    "nft object",
    "stale connections",
    "stock chains",
    "stock policers",
    "foreign rule",
    "daemon",
    "file",
]
# A type of object that only one feature's driver knows.
FeatureObject = NewType("FeatureObject", str)


class Difference(Value, frozen=True):
    """A change that was made, or that would be in a dry run, or that failed."""

    action: Action
    # An `ObjectType` or a `FeatureObject`.
    kind: str
    what: str
    device: str | None = None
    # An address as a single host, a route's destination, a rule's source, or a neighbour.
    prefix: Cidr | None = None
    # For what is in a feature's table.
    feature: str | None = None
    effect: Effect | None = None

    def __str__(self) -> str:
        return f"{self.action} {self.kind} {self.what}"


class Failure(Value, frozen=True):
    text: str
    # None if a step ended before it knew what to change. Then nothing is known of that step's objects.
    change: Difference | None = None
    # False if the same wanted state would only fail again.
    retry: bool = True


class Outcome(Value, frozen=True):
    # Empty for work on the switch alone.
    namespace: str
    changes: tuple[Difference, ...] = ()
    failures: tuple[Failure, ...] = ()
    # The failures concern more than single items: the namespace may not work at all.
    broken: bool = False
    # A `fip-` namespace was left in place, because a router still leads into it.
    in_use: bool = False
    # For an HA router, whether this member is the active one.
    primary: bool | None = None
    # Its keepalived waits for the L2 agent to wire the HA port.
    unwired: bool = False
    # What this kernel does not take.
    refused: tuple[LeftOut, ...] = ()
    # What features' drivers have found.
    reports: tuple[Tagged, ...] = ()

    def report(self, kind: type[V]) -> V | None:
        return next((each for each in self.reports if isinstance(each, kind)), None)

    @property
    def summary(self) -> str:
        """Some of the changes, for the log. Those that say least about the router are cut first."""
        more = len(self.changes) - _SUMMARIZED
        changes = sorted(self.changes, key=lambda change: change.kind in _MINOR)
        return "; ".join(map(str, changes[:_SUMMARIZED])) + (f"; and {more} more" if more > 0 else "")

    @property
    def errors(self) -> tuple[str, ...]:
        return tuple(failure.text for failure in self.failures)
