"""Whole namespaces: the units of work of the dataplane."""

from typing import Annotated, Literal

from msgspec import Meta

from l3agent.model.values import Value
from l3agent.state.daemons import RouterAdvertisement, Vrrp
from l3agent.state.names import DeviceName, NamespaceName, SysctlName
from l3agent.state.nat import NatAndScopes
from l3agent.state.network import Layout, Mtu, PluggedPort, ProxiedAddress

Flavour = Literal["legacy", "legacy-ha", "distributed", "centralized", "centralized-ha", "floating"]


class FipLink(Value, frozen=True):
    """A router's veth pair into a `fip-` namespace, and its share of that namespace."""

    namespace: NamespaceName
    device: DeviceName
    peer: DeviceName
    mtu: Mtu | None
    layout: Layout
    announced: tuple[ProxiedAddress, ...] = ()


class Namespace(Value, frozen=True, tag=True):
    name: NamespaceName
    flavour: Flavour
    ports: tuple[PluggedPort, ...]
    sysctls: tuple[tuple[SysctlName, Annotated[int, Meta(ge=0, le=1000)]], ...]
    layout: Layout
    firewall: NatAndScopes
    uplink: FipLink | None = None
    # The router needs an uplink, but its `fg-` port is unknown: whatever leads there is left as it is.
    uplink_unknown: bool = False
    vrrp: Vrrp | None = None
    adverts: tuple[RouterAdvertisement, ...] = ()
    metadata_proxy: bool = False


class Absent(Value, frozen=True, tag=True):
    """The namespace is to go, with its ports, daemons and files."""

    name: NamespaceName
    # For a dry run on `fip-`: the `fpr-` devices that the real run would have removed by then.
    presumed_gone: tuple[DeviceName, ...] = ()


Job = Namespace | Absent
