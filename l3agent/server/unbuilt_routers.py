"""The statuses of what belongs to a router that no host builds, and that no agent therefore reports.

With the stock plugin a DVR router is always built on its SNAT host. With ours it may be built nowhere.
"""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from neutron_lib import constants
from neutron_lib.callbacks import events, registry, resources
from neutron_lib.db import api as db_api
from neutron_lib.plugins import directory

from l3agent.server import placement
from l3agent.server import tables as t

_FIREWALL_PLUGIN = "FIREWALL_V2"
_AWAITING_AN_AGENT = (constants.CREATED, constants.PENDING_CREATE, constants.PENDING_UPDATE)
# neutron-fwaas may not be installed, so its models cannot be imported.
_groups = sa.table("firewall_groups_v2", *map(sa.column, ("id", "status", "admin_state_up")))
_group_ports = sa.table(
    "firewall_group_port_associations_v2", *map(sa.column, ("firewall_group_id", "port_id"))
)


def subscribe() -> None:
    registry.subscribe(_port_updated, resources.PORT, events.AFTER_UPDATE)
    for event in (events.AFTER_CREATE, events.AFTER_UPDATE):
        registry.subscribe(_group_changed, "firewall_group", event)


def update_statuses(context: t.Context, router_ids: Collection[str]) -> None:
    """Set the statuses that no agent reports. A synced router may just have left its last host."""
    _update_interfaces(context, router_ids)
    if directory.get_plugin(_FIREWALL_PLUGIN):
        waiting = (
            sa.select(_groups.c.id)
            .join(_group_ports, _group_ports.c.firewall_group_id == _groups.c.id)
            .join(t.router_ports, t.router_ports.c.port_id == _group_ports.c.port_id)
            .where(t.router_ports.c.router_id.in_(router_ids), _groups.c.status.in_(_AWAITING_AN_AGENT))
        )
        for group_id in t.values(context, waiting):
            query = sa.select(_group_ports.c.port_id).where(_group_ports.c.firewall_group_id == group_id)
            ports = t.values(context, query)
            _update_group(context, group_id, ports, has_ports=bool(ports))


def _port_updated(resource: str, event: str, trigger: object, payload: Any) -> None:
    """ML2 calls an interface DOWN once its last host has unplugged it."""
    port = payload.latest_state
    if port["device_owner"] == constants.DEVICE_OWNER_DVR_INTERFACE:
        _update_interfaces(payload.context.elevated(), [port["device_id"]])


def _update_interfaces(context: t.Context, router_ids: Collection[str]) -> None:
    """A DVR interface that no host has is ACTIVE if it is enabled, and its router enabled and scheduled."""
    ports, bindings = t.ports.c, t.distributed_bindings.c
    is_on_a_host = sa.exists().where(
        bindings.port_id == ports.id,
        bindings.router_id.is_not(None) | (bindings.status == constants.PORT_STATUS_ACTIVE),
    )
    router_is_up = sa.exists().where(
        t.routers.c.id == ports.device_id,
        t.routers.c.admin_state_up == sa.true(),
        t.router_bindings.c.router_id == t.routers.c.id,
    )
    status = sa.case(
        ((ports.admin_state_up == sa.true()) & router_is_up, constants.PORT_STATUS_ACTIVE),
        else_=constants.PORT_STATUS_DOWN,
    )
    is_wrong = (
        ports.device_id.in_(router_ids),
        ports.device_owner == constants.DEVICE_OWNER_DVR_INTERFACE,
        ~is_on_a_host,
        ports.status != status,
    )
    # Most syncs find none, and then take no lock.
    if wrong := t.values(context, sa.select(ports.id).where(*is_wrong)):
        _write(context, sa.update(t.ports).where(ports.id.in_(wrong), *is_wrong).values(status=status))


def _group_changed(resource: str, event: str, trigger: object, payload: Any) -> None:
    if (group := payload.latest_state)["status"] in _AWAITING_AN_AGENT:
        # One that has lost its last port is on no router, so no agent that fetches would find it.
        ports = {port for state in payload.states for port in state["ports"]} if group["ports"] else ()
        _update_group(payload.context.elevated(), group["id"], ports, has_ports=bool(ports))


def _update_group(context: t.Context, group_id: str, port_ids: Collection[str], *, has_ports: bool) -> None:
    """Answer for a firewall group, unless a host has one of these ports.

    ACTIVE is true: nothing passes those ports now, and a host filters them before it lets anything pass.
    """
    query = sa.select(t.router_ports).where(t.router_ports.c.port_id.in_(port_ids))
    routers = {row.port_id: row.router_id for row in t.rows(context, query)}
    if len(routers) == len(port_ids) and not any(_is_built(context, id_) for id_ in set(routers.values())):
        enforced = sa.case((_groups.c.admin_state_up == sa.true(), constants.ACTIVE), else_=constants.DOWN)
        update = sa.update(_groups).where(_groups.c.id == group_id, _groups.c.status.in_(_AWAITING_AN_AGENT))
        _write(context, update.values(status=enforced if has_ports else constants.INACTIVE))


def _is_built(context: t.Context, router_id: str) -> bool:
    """Whether some host should have a namespace in which the router forwards."""
    query = sa.select(t.routers.c.gw_port_id).where(
        t.routers.c.id == router_id, t.routers.c.admin_state_up == sa.true()
    )
    if not (enabled := t.rows(context, query)):
        return False
    if enabled[0].gw_port_id or not placement.is_distributed(context, router_id):
        return True
    return bool(placement.distributed_agents(context, router_id))


def _write(context: t.Context, statement: sa.Executable) -> None:
    with db_api.CONTEXT_WRITER.using(context):
        context.session.flush()
        context.session.execute(statement)
