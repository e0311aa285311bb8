"""The operator's limits on the connections that one fixed address opens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from l3agent.config.settings import Settings, option
from l3agent.features.feature import Feature, Limit, Sample, Series, ServiceRow
from l3agent.model.components import ComponentType
from l3agent.routers.component import RouterComponent
from l3agent.state.diagnostics import KernelNeed
from l3agent.state.feature_table import IP_HEADERS, Counter, FilterChain, NamedSet, TablePart
from l3agent.state.namespace import Namespace
from l3agent.state.usage import Count

REFUSED = "refused_connections"

# A distributed component sees only one direction of the other connections, and so cannot count them.
_OPENED_BY_A_VM = {
    ComponentType.LEGACY: 'iifname "qr-*"',
    ComponentType.CENTRALIZED: 'iifname "sg-*"',
    ComponentType.DISTRIBUTED: 'oifname "rfp-*"',
}
# By then an idle address's bucket is full again.
_IDLE_SECONDS = 10


class ConnectionLimitSettings(Settings):
    most: int = option(
        "l3agent",
        0,
        "Most connections that one fixed address may have opened through a router. 0 is no limit.",
        name="max_connections_per_address",
        min=0,
        max=1000000,
    )
    rate: int = option(
        "l3agent",
        0,
        "Most connections that one fixed address may open in a second. 0 is no limit.",
        name="max_new_connections_per_second",
        min=0,
        max=1000000,
    )


def table_part(rate: int, most: int, component: ComponentType) -> TablePart:
    """The rules for both limits. An element keeps its limit, so a new limit has a new set."""
    sets, rules = [], []
    refuse = f'counter name "{REFUSED}" drop'
    for version, header in IP_HEADERS.items():
        family = f"ipv{version}"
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

    settings_classes = (ConnectionLimitSettings,)
    settings: ConnectionLimitSettings

    def is_on(self) -> bool:
        return bool(self.settings.most or self.settings.rate)

    def extend(self, wanted: Namespace, component: RouterComponent, data: None) -> Namespace:
        return wanted.with_table(
            self.name,
            [table_part(self.settings.rate, self.settings.most, component.type)],
            provisional=False,
        )

    def show(
        self, wanted: Namespace, component: RouterComponent, data: None, counters: Mapping[str, Count]
    ) -> dict[str, Any]:
        limits = ((self.settings.most, "connections"), (self.settings.rate, "connections/s"))
        return {
            "limits": [Limit(None, "egress", value, unit) for value, unit in limits if value],
            "refused_connections": counters[REFUSED].packets if REFUSED in counters else None,
        }

    def metrics(self, rows: Sequence[tuple[str, ServiceRow]], samples: Sequence[Sample]) -> Iterator[Series]:
        refused = {
            (s.name.owner_id, s.name): n for s in samples if (n := s.counters.get(REFUSED, Count()).packets)
        }
        yield Series(
            "refused_connections",
            "Connections that the limits have refused.",
            ["router_id", "netns"],
            refused,
            is_counter=True,
        )

    def kernel_needs(self) -> Iterator[KernelNeed]:
        if self.settings.most:
            yield KernelNeed.of_rule("connection limits", "ct count over 1 drop", "nft_connlimit")
