"""The operator's limits on the connections that one fixed address opens."""

from collections.abc import Iterator

from l3agent.features.feature import Feature, Limit
from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.routers.component import RouterComponent
from l3agent.state.feature_table import Counter, FilterChain, NamedSet, TablePart
from l3agent.state.namespace import Namespace

REFUSED = "refused_connections"

# A distributed component sees only one direction of the other connections, and so cannot count them.
_OPENED_BY_A_VM = {
    ComponentType.LEGACY: 'iifname "qr-*"',
    ComponentType.CENTRALIZED: 'iifname "sg-*"',
    ComponentType.DISTRIBUTED: 'oifname "rfp-*"',
}
_FAMILIES = {"ipv4": "ip", "ipv6": "ip6"}
# By then an idle address's bucket is full again.
_IDLE_SECONDS = 10


def table_part(host: HostSettings, component: ComponentType) -> TablePart:
    """An element keeps the limit that it was made with, so another limit needs another set."""
    rate, most = host.max_new_connections_per_second, host.max_connections_per_address
    sets, rules = [], []
    refuse = f'counter name "{REFUSED}" drop'
    for family, header in _FAMILIES.items():
        if rate:
            name = f"rate_{family}_{rate}"
            sets.append(NamedSet(name, f"{family}_addr", (), dynamic=True, timeout_seconds=_IDLE_SECONDS))
            limit = f"limit rate over {rate}/second burst {rate} packets"
            rules.append(f"update @{name} {{ {header} saddr {limit} }} {refuse}")
        if most:
            name = f"open_{family}_{most}"
            sets.append(NamedSet(name, f"{family}_addr", (), dynamic=True))
            rules.append(f"add @{name} {{ {header} saddr ct count over {most} }} {refuse}")
    # Not `ct state new`, which every packet of a flow has until it is answered.
    first_packet = f"ct status & confirmed == 0 {_OPENED_BY_A_VM[component]} goto new_connection"
    chains = (
        FilterChain("limit_connections", (first_packet,), "forward", 10),
        FilterChain("new_connection", tuple(rules)),
    )
    return TablePart("connection limits", chains, tuple(sets), (Counter(REFUSED),))


class ConnectionLimitsFeature(Feature[None]):
    name = "connection_limits"

    @classmethod
    def is_on(cls, host: HostSettings) -> bool:
        return bool(host.max_connections_per_address or host.max_new_connections_per_second)

    def extend(self, wanted: Namespace, component: RouterComponent, data: None) -> Namespace:
        return wanted.with_table(self.name, [table_part(self.host, component.type)], provisional=False)

    def limits(self, wanted: Namespace, component: RouterComponent, data: None) -> Iterator[Limit]:
        for value, unit in (
            (self.host.max_connections_per_address, "connections"),
            (self.host.max_new_connections_per_second, "connections/s"),
        ):
            if value:
                yield Limit(None, "egress", value, unit)
