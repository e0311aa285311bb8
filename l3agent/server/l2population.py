"""Give every member of a DVR HA router its forwarding tables.

l2population sends a host a network's tables when it counts one or two active ports of that host there.
A standby's `sg-` port counts only if the active member has already brought it up, and a network with
three subnets counts three. A stock host makes up for that with its `qr-` ports. A host with only the
centralized component has none, so after a failover it could reach no VM until the server noticed.
"""

import functools
from typing import Any

from neutron.db import l3_hamode_db
from neutron_lib import constants


def send_tables_to_standbys(core_plugin: Any) -> None:
    drivers = getattr(getattr(core_plugin, "mechanism_manager", None), "mech_drivers", {})
    if "l2population" not in drivers:
        return
    driver = drivers["l2population"].obj
    stock = driver.update_port_up

    # ML2 publishes no event when a host wires a port that is bound elsewhere: this call is the only trace.
    @functools.wraps(stock)
    def update_port_up(context: Any, refresh_tunnels: bool = False) -> None:
        owner, router_id = context.current["device_owner"], context.current["device_id"]
        if owner == constants.DEVICE_OWNER_ROUTER_SNAT and not refresh_tunnels:
            refresh_tunnels = l3_hamode_db.is_ha_router_port(context.plugin_context, owner, router_id)
        stock(context, refresh_tunnels)

    driver.update_port_up = update_port_up
