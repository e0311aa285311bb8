"""What the two halves of the feature share."""

from typing import Literal

from oslo_config.cfg import ConfigOpts, ListOpt

from l3agent.config.settings import Settings, option
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Cidr, FeatureValue, Text, Uuid, Value, merged
from l3agent.state.network import DeviceName

Kind = Literal["floating IP", "gateway", "subnet", "VM"]
Cause = Literal["standby", "unwired", "gateway_silent", "no_device", "failed"]


def _prefixes(items: list[str], conf: ConfigOpts) -> tuple[Cidr, ...]:
    found = [Cidr(item) for item in items if item]
    for prefix in (prefix for prefix in found if prefix != prefix.network):
        raise ValueError(f"{prefix} has host bits; write {prefix.network} or {prefix.ip}")
    return merged(found)


class AnnouncementSettings(Settings):
    underlay: tuple[Cidr, ...] = option(
        "l3agent",
        ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"],
        "With announced_networks: the addresses of the cloud's own hosts and switches. Nothing in them is "
        "announced, and tenants cannot reach them from a routed host. The default is every private range.",
        _prefixes,
        name="underlay_prefixes",
        kind=ListOpt,
    )


class Announcement(Value, frozen=True):
    prefix: Cidr
    kind: Kind
    # Neutron's id of the floating IP, the subnet or the port.
    id: Text
    # The tenant's address that it leads to.
    fixed: IP | None = None


class Holder(Value, frozen=True):
    """The address of `qg-` or `fg-` that is the next hop for the prefixes of one family."""

    address: IP
    gateway: IP
    announcements: tuple[Announcement, ...]


class Announcements(FeatureValue, frozen=True):
    """What one component serves on an announced network."""

    network_id: Uuid
    # Where the holders are: the component's own namespace, or `fip-`.
    namespace: NamespaceId
    port: DeviceName
    holders: tuple[Holder, ...]


class AnnouncedRoutes(FeatureValue, frozen=True):
    """What a pass has left on the host."""

    network_id: str
    device: str
    routes: tuple[Cidr, ...]
    # The prefixes that should have a route and have none, and why.
    missing: tuple[Cidr, ...] = ()
    cause: Cause | None = None
    reason: str | None = None
