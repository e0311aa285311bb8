"""Which component of a router this host has."""

from l3agent.model.router import Router
from l3agent.model.router_info import ComponentType, HostSettings, Side


def kind_here(
    router: Router, side: Side, host: HostSettings, *, vouched: bool = False
) -> ComponentType | None:
    """The component that a router in the server's reply stands for, on one side.

    A stock reply is no proof of ownership, and does not name a side. The plugin's is `vouched` for.
    """
    if not router.admin_state_up or not (router.gw_port or host.internal_only_routers):
        return None
    if side is Side.DISTRIBUTED:
        return ComponentType.DISTRIBUTED if router.distributed and host.mode != "legacy" else None
    if router.ha and router.ha_interface is None:
        return None
    if not router.distributed:
        return ComponentType.LEGACY if host.mode in ("legacy", "dvr_snat") else None
    scheduled_here = vouched or router.gw_port_host == host.name
    if host.mode == "dvr_snat" and (router.ha or (router.gw_port and scheduled_here)):
        return ComponentType.CENTRALIZED
    return None
