"""The list of the features. Each module has its `Feature` classes, which act in the order of this list."""

import importlib.metadata
import pkgutil
from typing import Any

from oslo_config.cfg import ConfigOpts

from l3agent.features.feature import Feature
from l3agent.model.host import HostSettings
from l3agent.rpc.saved import SnapshotPart

MODULES = [
    "l3agent.features.ha.feature",
    "l3agent.features.radvd.feature",
    "l3agent.features.metadata.feature",
    "l3agent.features.port_forwarding",
    "l3agent.features.qos",
    "l3agent.features.conntrack_helper",
    "l3agent.features.ndp_proxy",
    "l3agent.features.firewall.feature",
    "l3agent.features.vpn.feature",
    "l3agent.features.nat_log.feature",
    "l3agent.features.connection_limits",
    "l3agent.features.traffic_counters",
    # It comes last, as it announces what all the others have put in place.
    "l3agent.features.announcements.feature",
]


def feature_types() -> list[type[Feature[Any]]]:
    """The features that each module defines, or those in its `FEATURES`."""
    found: list[type[Feature[Any]]] = []
    for module in map(importlib.import_module, MODULES):
        classes = (
            each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Feature)
        )
        found += getattr(module, "FEATURES", [each for each in classes if each.__module__ == module.__name__])
    return found


def driver_types() -> list[Any]:
    """The classes of all features' privileged halves. Only the dataplane and the keeper load them."""
    return [pkgutil.resolve_name(feature.driver) for feature in feature_types() if feature.driver]


def features(host: HostSettings, conf: ConfigOpts) -> list[Feature[Any]]:
    """All of them, also those that are off."""
    return [feature(host, conf) for feature in feature_types()]


def enabled(host: HostSettings, conf: ConfigOpts) -> list[Feature[Any]]:
    return [feature for feature in features(host, conf) if feature.is_on()]


def third_party(host: HostSettings) -> list[str]:
    """The names in `[agent] extensions` that are no feature's."""
    ours = {name for feature in feature_types() for name in feature.extensions}
    return [name for name in host.extensions if name not in ours]


def router_fields() -> dict[str, Any]:
    return {key: kind for feature in feature_types() for key, kind in feature.router_fields.items()}


def snapshot_parts() -> list[SnapshotPart]:
    return [feature.snapshot for feature in feature_types() if feature.snapshot]
