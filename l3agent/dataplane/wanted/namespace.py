"""Whole namespaces: the units of work of the dataplane."""

from typing import Annotated, Literal

from msgspec import Meta

from l3agent.dataplane.wanted.daemons import Advert, Vrrp
from l3agent.dataplane.wanted.firewall import Firewall
from l3agent.dataplane.wanted.names import DeviceName, NamespaceName, SysctlName
from l3agent.dataplane.wanted.network import Layout, Mtu, Port, Published
from l3agent.model.values import Value

Flavour = Literal["legacy", "legacy-ha", "distributed", "centralized", "centralized-ha", "floating"]


class Uplink(Value, frozen=True):
    """A router's veth pair into a `fip-` namespace, and its share of that namespace."""

    namespace: NamespaceName
    device: DeviceName
    peer: DeviceName
    mtu: Mtu | None
    layout: Layout
    announced: tuple[Published, ...] = ()


class Namespace(Value, frozen=True, tag=True):
    name: NamespaceName
    flavour: Flavour
    ports: tuple[Port, ...]
    sysctls: tuple[tuple[SysctlName, Annotated[int, Meta(ge=0, le=1000)]], ...]
    layout: Layout
    firewall: Firewall
    uplink: Uplink | None = None
    # The router needs an uplink, but its `fg-` port is unknown: whatever leads there is left as it is.
    uplink_unknown: bool = False
    vrrp: Vrrp | None = None
    adverts: tuple[Advert, ...] = ()
    metadata_proxy: bool = False


class Absent(Value, frozen=True, tag=True):
    """The namespace is to go, with its ports, daemons and files."""

    name: NamespaceName
    # For a dry run on `fip-`: the `fpr-` devices that the real run would have removed by then.
    presumed_gone: tuple[DeviceName, ...] = ()


Job = Namespace | Absent
