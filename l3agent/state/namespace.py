"""Whole namespaces, the dataplane's units of work, and the changes that a pass makes to one."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NewType, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.values import Cidr, FeatureValue, LeftOut, Tagged, Value
from l3agent.state.feature_table import FeatureTable, TablePart
from l3agent.state.nat import NatAndScopes
from l3agent.state.network import (
    MAIN_TABLE,
    Address,
    DeviceName,
    Layout,
    Mtu,
    PluggedPort,
    ProxiedAddress,
    Route,
    Rule,
    SysctlName,
    Vrrp,
)

V = TypeVar("V", bound=FeatureValue)
_SUMMARIZED = 12
_MINOR = ("sysctl", "nft chain", "nft set", "nft counter")
Action = Literal["add", "change", "remove"]
# `restart`: a running daemon ends and another starts. `replace`: ours does the work of this stock part.
# `unused`: no packet can go by what is removed.
Effect = Literal["restart", "replace", "unused"]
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


class FipLink(Value, frozen=True):
    """A router's veth pair into a `fip-` namespace, and its share of that namespace."""

    namespace: NamespaceId
    device: DeviceName
    peer: DeviceName
    mtu: Mtu | None
    layout: Layout
    announced: tuple[ProxiedAddress, ...] = ()


class Namespace(Value, frozen=True, tag=True):
    name: NamespaceId
    # None for `fip-`.
    component: ComponentType | None
    ports: tuple[PluggedPort, ...]
    sysctls: tuple[tuple[SysctlName, Annotated[int, Meta(ge=0, le=1000)]], ...]
    layout: Layout
    nat: NatAndScopes
    fip_link: FipLink | None = None
    # The router needs that link, but its `fg-` port is unknown: whatever leads there is left as it is.
    fip_link_unknown: bool = False
    vrrp: Vrrp | None = None
    tables: tuple[FeatureTable, ...] = ()
    # What features want of their drivers.
    states: tuple[Tagged, ...] = ()
    # Its saved router info is older than this, and could not be removed. The stamp keeps that for a restart.
    has_outdated_file: bool = False
    # For operators. The dataplane does nothing with it.
    left_out: tuple[LeftOut, ...] = ()

    @property
    def addresses(self) -> tuple[Address, ...]:
        """All its addresses, with those that only an active HA member has."""
        return (*self.layout.addresses, *(self.vrrp.addresses if self.vrrp else ()))

    @property
    def routes(self) -> tuple[Route, ...]:
        """All its routes, with those that only an active HA member has."""
        return (*self.layout.routes, *(self.vrrp.routes if self.vrrp else ()))

    @property
    def destinations(self) -> list[tuple[Cidr, str]]:
        """The subnets and the main table's routes, each with its device, the most specific first."""
        found = [(a.cidr.network, a.device) for a in self.addresses if a.cidr.host_bits]
        found += [(r.destination, hop.device) for r in self.routes if r.table == MAIN_TABLE for hop in r.hops]
        usable = (item for item in found if not item[0].ip.is_link_local_v6)
        return sorted(usable, key=lambda item: -item[0].length)

    def state(self, kind: type[V]) -> V | None:
        return next((each for each in self.states if isinstance(each, kind)), None)

    def with_state(self, state: FeatureValue) -> "Namespace":
        return replace(self, states=(*self.states, state))

    def with_table(self, feature: str, parts: Iterable[TablePart], *, provisional: bool) -> "Namespace":
        return self.with_feature_table(FeatureTable(feature, tuple(parts), provisional))

    def with_feature_table(self, table: FeatureTable) -> "Namespace":
        return replace(self, tables=(*self.tables, table)) if table.parts or table.provisional else self

    def with_rules(self, more: Iterable[Rule]) -> "Namespace":
        rules = tuple(dict.fromkeys((*self.layout.rules, *more)))
        return replace(self, layout=replace(self.layout, rules=rules))

    def with_boundary(self, **changed: Any) -> "Namespace":
        return replace(self, nat=replace(self.nat, boundary=replace(self.nat.boundary, **changed)))

    def leaving_out(self, more: Iterable[LeftOut]) -> "Namespace":
        return replace(self, left_out=tuple(dict.fromkeys((*self.left_out, *more))))

    def with_addresses(self, more: Iterable[Address]) -> "Namespace":
        """Add addresses that, in an HA router, only the active member has."""
        if self.vrrp:
            addresses = tuple(dict.fromkeys((*self.vrrp.addresses, *more)))
            return replace(self, vrrp=replace(self.vrrp, addresses=addresses))
        addresses = tuple(dict.fromkeys((*self.layout.addresses, *more)))
        return replace(self, layout=replace(self.layout, addresses=addresses))


class Absent(Value, frozen=True, tag=True):
    """The namespace is to go, with its ports, daemons and files."""

    name: NamespaceId
    # For a dry run on `fip-`: the `fpr-` devices that the real run would have removed by then.
    presumed_gone: tuple[DeviceName, ...] = ()


Job = Namespace | Absent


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
    """What a pass over a namespace did. Decisions go by the typed fields: the texts are for people."""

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
    # Addresses that are in place, and to which the outside has no way through this host yet.
    unreachable: tuple[Cidr, ...] = ()

    def report(self, kind: type[V]) -> V | None:
        return next((each for each in self.reports if isinstance(each, kind)), None)

    @property
    def awaits_a_way_in(self) -> bool:
        """Whether a later pass has yet to make some addresses reachable. A standby's never are."""
        return bool(self.unreachable) and self.primary is not False

    @property
    def summary(self) -> str:
        """Some of the changes, for the log. Those that say least about the router are cut first."""
        more = len(self.changes) - _SUMMARIZED
        changes = sorted(self.changes, key=lambda change: change.kind in _MINOR)
        return "; ".join(map(str, changes[:_SUMMARIZED])) + (f"; and {more} more" if more > 0 else "")

    @property
    def errors(self) -> tuple[str, ...]:
        return tuple(failure.text for failure in self.failures)


@dataclasses.dataclass(frozen=True, slots=True)
class Change:
    """One write that a plan needs. `run` makes it, on a thread that has entered the namespace."""

    action: Action
    kind: ObjectType | FeatureObject
    what: str
    run: Callable[[], object]
    device: str | None = None
    prefix: Cidr | None = None
    feature: str | None = None
    effect: Effect | None = None

    @property
    def difference(self) -> Difference:
        return Difference(
            self.action, self.kind, self.what, self.device, self.prefix, self.feature, self.effect
        )


def nothing() -> None:
    """The `run` of a change that another step of the plan carries out, such as one transaction."""


def carry_out(changes: Iterable[Change]) -> None:
    for change in changes:
        change.run()
