"""For `plan`: the connections that are open now, and that a namespace's wanted rules would drop."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from l3agent.features.feature import Feature
from l3agent.model.router_info import RouterInfo
from l3agent.model.values import IP, Value
from l3agent.routers import boundary
from l3agent.state.boundary import EXPLANATIONS, Crossing, Explanation
from l3agent.state.namespace import Namespace
from l3agent.state.usage import LiveConnection, protocol_name


class RefusedConnections(Value, frozen=True):
    """All those from one address to one service."""

    router_id: str
    router_name: str | None
    project_id: str | None
    namespace: str
    protocol: str
    source: str
    destination: str
    # None for a protocol without ports.
    port: int | None
    count: int
    reason: str
    remedy: str


def _forwarded(wanted: Namespace, connections: Iterable[LiveConnection]) -> Iterator[Crossing]:
    """The connections that pass through the namespace, without those of the router itself."""
    own, destinations = {address.cidr.ip for address in wanted.addresses}, wanted.destinations
    default = "qg-" if wanted.nat.gateway else "rfp-"

    @functools.cache
    def device(address: IP) -> str:
        return next((name for prefix, name in destinations if prefix.holds(address)), default)

    for connection in connections:
        ends = connection.source, connection.destination
        if own.isdisjoint(ends) and not any(end.is_link_local_v6 or end.is_multicast for end in ends):
            yield Crossing(connection, *map(device, ends))


def among(
    connections: Iterable[LiveConnection],
    wanted: Namespace,
    info: RouterInfo,
    features: Sequence[Feature[Any]],
) -> list[RefusedConnections]:
    router = info.router
    known = [feature for feature in features if feature.name in info.features]

    def refusal(crossing: Crossing) -> Explanation | None:
        ends = crossing.connection.source, crossing.connection.destination
        is_encrypted = any(feature.encrypts(wanted, *ends) for feature in features)
        if reason := boundary.refusal(wanted, crossing, is_encrypted=is_encrypted):
            return EXPLANATIONS[reason]
        found = (feature.refusal(wanted, router, info.features[feature.name], crossing) for feature in known)
        return next(filter(None, found), None)

    counts: collections.Counter[tuple[str, str, str, int | None, Explanation]] = collections.Counter()
    for crossing in _forwarded(wanted, connections):
        if why := refusal(crossing):
            each, protocol = crossing.connection, protocol_name(crossing.connection.protocol)
            port = None if protocol.startswith("icmp") else each.destination_port or None
            counts[protocol, each.source, each.destination, port, why] += 1
    return [
        RefusedConnections(
            router.id,
            router.name,
            router.project_id,
            wanted.name,
            protocol,
            source,
            destination,
            port,
            count,
            *why,
        )
        for (protocol, source, destination, port, why), count in counts.most_common()
    ]
