"""Moving an HA router's active role away from this host."""

from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import IP, Mac, Value
from l3agent.state.daemons import Vrrp


class Peer(Value, frozen=True):
    """Another member, by its HA port."""

    address: IP
    mac: Mac


class Handover(Value, frozen=True):
    name: NamespaceId
    vrrp: Vrrp
    # Whether the member then stays out of its group. Otherwise it is a standby.
    drain: bool
    # None leaves the choice to VRRP.
    to: Peer | None = None
