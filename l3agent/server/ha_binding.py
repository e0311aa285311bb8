"""Keeps an HA router's ports bound to its active member, and gives every member its forwarding tables.

ML2 unbinds a port, commits, and then binds it. An OVS agent that looks in between puts the port on the dead
VLAN, which cuts the router off a second time after each failover.

l2population sends a host a network's tables when it counts one or two active ports of that host there.
A standby's `sg-` port counts only if the active member has already brought it up, and a network with
three subnets counts three. A stock host makes up for that with its `qr-` ports. A host with only the
centralized component has none, so after a failover it could reach no VM until the server noticed.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from neutron.db import l3_hamode_db
from neutron.plugins.ml2 import db as ml2_db
from neutron.plugins.ml2 import driver_context, models
from neutron_lib import constants, exceptions
from neutron_lib.api.definitions import portbindings
from neutron_lib.callbacks import events, registry, resources
from neutron_lib.db import api as db_api
from neutron_lib.plugins import directory
from neutron_lib.plugins import utils as plugin_utils
from oslo_log import log

from l3agent.server import tables as t
from l3agent.server.port_replies import NOT_BOUND

LOG = log.getLogger(__name__)
_REPLICATED = [
    constants.DEVICE_OWNER_HA_REPLICATED_INT,
    constants.DEVICE_OWNER_ROUTER_SNAT,
    constants.DEVICE_OWNER_ROUTER_GW,
]


def follow_report(l3_plugin: Any, context: t.Context, states: Mapping[str, str], host: str) -> None:
    """The loser of a split may have said `active` last. Its `standby` gives the ports to the survivor."""
    core = directory.get_plugin()
    for port in core.get_ports(context, filters={"device_id": list(states), "device_owner": _REPLICATED}):
        router_id, bound_to = port["device_id"], port[portbindings.HOST_ID]
        active: str | None = host
        if states[router_id] != constants.HA_ROUTER_STATE_ACTIVE:
            active = _active_host(l3_plugin, context, router_id) if bound_to == host else None
        if active and (bound_to != active or port[portbindings.VIF_TYPE] in NOT_BOUND):
            with contextlib.suppress(exceptions.PortNotFound, sa.orm.exc.ObjectDeletedError):
                if not _rebind(context, core, port["id"], active):
                    core.update_port(context, port["id"], {"port": {portbindings.HOST_ID: active}})


def _active_host(l3_plugin: Any, context: t.Context, router_id: str) -> str | None:
    # Neutron reports for a dead agent from inside a sync's transaction, where no port can be bound.
    if db_api.is_session_active(context.session):
        return None
    with db_api.CONTEXT_READER.using(context):
        members = l3_plugin.get_ha_router_port_bindings(context, [router_id])
        agents = (m.agent for m in members if m.state == constants.HA_ROUTER_STATE_ACTIVE and m.agent)
        return next((agent.host for agent in agents if agent.is_active), None)


def _segments(levels: list[Any]) -> list[str]:
    return [level.segment_id for level in levels]


@db_api.retry_db_errors
def _rebind(context: t.Context, core: Any, port_id: str, host: str) -> bool:
    """False if it takes ML2's own way: the port has no binding to keep, or goes to another segment."""
    with db_api.CONTEXT_READER.using(context):
        row = core._get_port(context, port_id)
        port, old = core._make_port_dict(row), _active_binding(row)
        if old.vif_type in NOT_BOUND:
            return False
        wish = models.PortBinding(
            host=host,
            vnic_type=old.vnic_type,
            profile=old.profile,
            vif_type=portbindings.VIF_TYPE_UNBOUND,
            vif_details="",
        )
        network = core.get_network(context, port["network_id"])
    bound = core._bind_port(driver_context.PortContext(core, context, dict(port), network, wish, None, port))
    if bound.vif_type in NOT_BOUND:
        LOG.warning("Port %s stays bound to its old host: it cannot be bound to %s", port_id, host)
        return True

    with db_api.CONTEXT_WRITER.using(context):
        # The revision is the row that two reports at once meet on: the later one starts again.
        row = core._get_port(context, port_id)
        before, binding = core._make_port_dict(row), _active_binding(row)
        levels = ml2_db.get_binding_level_objs(context, port_id, binding.host)
        if _segments(levels) != _segments(bound._binding_levels):
            return False
        if binding.host == host:
            return True
        change = driver_context.PortContext(core, context, dict(before), network, binding, levels, before)
        ml2_db.clear_binding_levels(context, port_id, binding.host)
        binding.host, binding.vif_type = host, bound._binding.vif_type
        binding.vif_details = bound._binding.vif_details
        ml2_db.set_binding_levels(context, bound._binding_levels)
        row.bump_revision()
        context.session.flush()
        context.session.expire(row)
        after = core._make_port_dict(row)
        change._port, change._binding = after, driver_context.InstanceSnapshot(binding)
        change._binding_levels = bound._binding_levels
        core.mechanism_manager.update_port_precommit(change)
    payload = events.DBEventPayload(
        context, resource_id=port_id, metadata={"mac_address_updated": False}, states=(before, after)
    )
    registry.publish(resources.PORT, events.AFTER_UPDATE, core, payload=payload)
    core.mechanism_manager.update_port_postcommit(change)
    core._notify_port_updated(change)
    return True


def _active_binding(row: Any) -> Any:
    return plugin_utils.get_port_binding_by_status_and_host(
        row.port_bindings, constants.ACTIVE, raise_if_not_found=True, port_id=row.id
    )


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
