"""The list of the features."""

from collections.abc import Iterable
from typing import Any

from l3agent.features.connection_limits import ConnectionLimitsFeature
from l3agent.features.conntrack_helper import ConntrackHelperFeature
from l3agent.features.feature import Feature
from l3agent.features.firewall.feature import FirewallFeature
from l3agent.features.firewall.log import FirewallLogFeature
from l3agent.features.nat_log import NatLogFeature
from l3agent.features.ndp_proxy import NdpProxyFeature
from l3agent.features.port_forwarding import PortForwardingFeature
from l3agent.features.qos import QosFeature
from l3agent.features.traffic_counters import TrafficCountersFeature
from l3agent.features.vpn.feature import VpnFeature
from l3agent.features.vpn.guard import VpnGuardFeature
from l3agent.model.host import HostSettings

FeatureTypes = Iterable[type[Feature[Any]]]

BUILT_IN: FeatureTypes = (
    PortForwardingFeature,
    QosFeature,
    ConntrackHelperFeature,
    NdpProxyFeature,
    FirewallFeature,
    FirewallLogFeature,
    VpnGuardFeature,
    VpnFeature,
    NatLogFeature,
    ConnectionLimitsFeature,
    TrafficCountersFeature,
)


def enabled(host: HostSettings, known: FeatureTypes = BUILT_IN) -> tuple[Feature[Any], ...]:
    return tuple(feature(host) for feature in known if feature.is_on(host))


def third_party(host: HostSettings, known: FeatureTypes = BUILT_IN) -> list[str]:
    """The names in `[agent] extensions` that are no feature's."""
    return [name for name in host.extensions if all(name not in feature.extensions for feature in known)]
