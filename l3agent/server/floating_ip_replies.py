"""The floating IPs in a sync reply, and which component serves each."""

import sqlalchemy as sa
from neutron_lib import constants
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory

from l3agent.model.components import ComponentType
from l3agent.server import agents, placement
from l3agent.server import tables as t

_FIELDS = (
    "id",
    "project_id",
    "router_id",
    "floating_ip_address",
    "floating_network_id",
    "fixed_ip_address",
    "status",
)

_FLOATING_IPS = (
    sa.select(
        *(t.floating_ips.c[name] for name in _FIELDS),
        t.floating_ips.c.fixed_port_id,
        t.floating_ip_qos.c.policy_id.label("qos_policy_id"),
        t.network_qos.c.policy_id.label("qos_network_policy_id"),
    )
    .select_from(t.floating_ips)
    .outerjoin(t.floating_ip_qos, t.floating_ip_qos.c.fip_id == t.floating_ips.c.id)
    .outerjoin(t.network_qos, t.network_qos.c.network_id == t.floating_ips.c.floating_network_id)
    .order_by(t.floating_ips.c.id)
)


def _floating_ip(row: t.Row) -> t.Reply:
    fields = (*_FIELDS, "qos_policy_id", "qos_network_policy_id")
    return {"port_id": row.fixed_port_id, **{name: getattr(row, name) for name in fields}}


def is_served_centrally(port_host: str | None, agent_mode: str | None) -> bool:
    """Whether a DVR floating IP lives in `snat-`, given its port's host and the mode of the agent there."""
    return not port_host or agent_mode == constants.L3_AGENT_MODE_DVR_NO_EXTERNAL


def add_floating_ips(
    context: t.Context, routers: dict[str, t.Reply], component: ComponentType, host: str
) -> None:
    subnet_of_address = (t.allocations.c.port_id == t.floating_ips.c.fixed_port_id) & (
        t.allocations.c.ip_address == t.floating_ips.c.fixed_ip_address
    )
    query = (
        _FLOATING_IPS.add_columns(
            t.port_bindings.c.host, t.port_bindings.c.profile, t.subnet_pools.c.address_scope_id
        )
        .outerjoin(t.port_bindings, t.active_binding_of(t.floating_ips.c.fixed_port_id))
        .outerjoin(t.allocations, subnet_of_address)
        .outerjoin(t.subnets, t.subnets.c.id == t.allocations.c.subnet_id)
        .outerjoin(t.subnet_pools, t.subnet_pools.c.id == t.subnets.c.subnetpool_id)
        .where(t.floating_ips.c.router_id.in_(routers), t.floating_ips.c.fixed_port_id.is_not(None))
    )
    if component is ComponentType.DISTRIBUTED:
        query = query.where((t.port_bindings.c.host == host) | placement.MAY_BE_MIGRATING)
    rows = t.rows(context, query)
    port_hosts = {row.host for row in rows if row.host}
    modes = {agent.host: agent.mode for agent in agents.on_hosts(context, port_hosts)}
    for row in rows:
        router = routers[row.router_id]
        place = _place(row, component, host, modes.get(row.host)) if router["distributed"] else {}
        if place is not None:
            floating_ip = {**_floating_ip(row), "fixed_ip_address_scope": row.address_scope_id, **place}
            router.setdefault(constants.FLOATINGIP_KEY, []).append(floating_ip)


def _place(row: t.Row, component: ComponentType, host: str, port_host_mode: str | None) -> t.Reply | None:
    """The keys that say where a DVR floating IP is; None if this component has nothing to do for it."""
    central = is_served_centrally(row.host, port_host_mode)
    if component is ComponentType.CENTRALIZED:
        marked = {"host": constants.FLOATING_IP_HOST_NEEDS_BINDING, constants.DVR_SNAT_BOUND: True}
        return marked if central else None
    target = placement.migration_target(row.profile)
    if (row.host == host and not central) or (row.host and target == host):
        return {"host": row.host, "dest_host": target}
    return None


def add_port_forwardings(context: t.Context, routers: dict[str, t.Reply]) -> None:
    if not directory.get_plugin(plugin_types.PORTFORWARDING):
        return
    forwards = sa.exists().where(t.port_forwardings.c.floatingip_id == t.floating_ips.c.id)
    for row in t.rows(context, _FLOATING_IPS.where(t.floating_ips.c.router_id.in_(routers), forwards)):
        router = routers[row.router_id]
        router.setdefault("_pf_floatingips", []).append(_floating_ip(row))
        router.setdefault("port_forwardings_fip_set", []).append(f"{row.floating_ip_address}/32")
        router.setdefault("fip_managed_by_port_forwardings", []).append(row.id)
