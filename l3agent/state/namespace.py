"""Whole namespaces: the units of work of the dataplane."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from l3agent.model.components import ComponentType
from l3agent.model.left_out import LeftOut
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Cidr, FeatureValue, Tagged, Value
from l3agent.state.feature_table import FeatureTable, TablePart
from l3agent.state.names import DeviceName, SysctlName
from l3agent.state.nat import NatAndScopes
from l3agent.state.network import MAIN_TABLE, Address, Layout, Mtu, PluggedPort, ProxiedAddress, Rule, Vrrp

V = TypeVar("V", bound=FeatureValue)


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
        """All of them, with those that only an active HA member has."""
        return (*self.layout.addresses, *(self.vrrp.addresses if self.vrrp else ()))

    @property
    def destinations(self) -> list[tuple[Cidr, str]]:
        """The subnets and the main table's routes, each with its device, the most specific first."""
        routes = (*self.layout.routes, *(self.vrrp.routes if self.vrrp else ()))
        found = [(a.cidr.network, a.device) for a in self.addresses if a.cidr.host_bits]
        found += [(r.destination, hop.device) for r in routes if r.table == MAIN_TABLE for hop in r.hops]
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
