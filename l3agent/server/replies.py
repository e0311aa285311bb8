"""Router dicts in the stock shape, each holding what one component needs."""

import collections
from collections.abc import Collection

import sqlalchemy as sa
from neutron_lib import constants
from neutron_lib.api.definitions import portbindings
from neutron_lib.db import api as db_api
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory

from l3agent.model.components import ComponentType
from l3agent.server import advanced_services, agents, placement, port_replies
from l3agent.server import tables as t
from l3agent.server.agents import L3AgentRecord
from l3agent.server.port_replies import HeldPort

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
NEIGHBOURS_KEY = "_neighbours"
_ROUTER_FIELDS = ("id", "name", "project_id", "status", "admin_state_up", "gw_port_id", "revision_number")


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


def centralized(context: t.Context, agent: L3AgentRecord, router_ids: Collection[str]) -> list[t.Reply]:
    with db_api.CONTEXT_READER.using(context):
        hosted = placement.centralized_routers(context, agent, among=router_ids)
        routers = _build(context, agent, hosted, ComponentType.CENTRALIZED)
    advanced_services.add_prefixes(context, routers)
    # An HA router is bound first and gets its port afterwards. The agent is notified again then.
    return [router for router in routers if not router["ha"] or constants.HA_INTERFACE_KEY in router]


def distributed(context: t.Context, agent: L3AgentRecord, router_ids: Collection[str]) -> list[t.Reply]:
    with db_api.CONTEXT_READER.using(context):
        hosted = placement.distributed_routers(context, agent, among=router_ids)
        routers = _build(context, agent, hosted, ComponentType.DISTRIBUTED)
        subnets = {router["id"]: _interface_subnets(router) for router in routers}
        neighbours = port_replies.neighbours(context, set().union(*subnets.values()))
    for router in routers:
        router[NEIGHBOURS_KEY] = {subnet_id: neighbours[subnet_id] for subnet_id in subnets[router["id"]]}
    advanced_services.add_prefixes(context, routers)
    return routers


def _interface_subnets(router: t.Reply) -> list[str]:
    interfaces = router.get(constants.INTERFACE_KEY, [])
    return [fixed["subnet_id"] for port in interfaces for fixed in port["fixed_ips"]]


def _build(
    context: t.Context, agent: L3AgentRecord, router_ids: Collection[str], component: ComponentType
) -> list[t.Reply]:
    if not router_ids:
        return []
    rows = {row.id: row for row in t.rows(context, _enabled_routers(router_ids))}
    ports = collections.defaultdict(list)
    for port in port_replies.ports_held_by(context, rows, agent.id):
        ports[port.holder].append(port)
    members = collections.defaultdict(list)
    for member in t.rows(context, _members(rows)):
        members[member.router_id].append(member)

    routers = {}
    for router_id, row in rows.items():
        router = routers[router_id] = _router(row, ports[router_id], members[router_id])
        _add_ha_port(router, ports[router_id], members[router_id], agent)
        if component is ComponentType.DISTRIBUTED and "gw_port" in router:
            router[constants.FLOATINGIP_AGENT_INTF_KEY] = [port.reply for port in ports[agent.id]]
    _add_lists(context, routers, "routes", t.routes, ("destination", "nexthop"))
    if directory.get_plugin(plugin_types.CONNTRACKHELPER):
        _add_lists(context, routers, "conntrack_helpers", t.conntrack_helpers, ("protocol", "port", "helper"))
    add_floating_ips(context, routers, component, agent.host)
    add_port_forwardings(context, routers)
    return list(routers.values())


def _enabled_routers(router_ids: Collection[str]) -> sa.Executable:
    return (
        sa.select(
            t.routers,
            t.standard_attributes.c.revision_number,
            t.router_attributes.c.distributed,
            t.router_attributes.c.ha,
            t.router_attributes.c.ha_vr_id,
            t.ndp_proxy_states.c.enable_ndp_proxy,
            t.gateway_qos.c.policy_id,
            t.network_qos.c.policy_id.label("network_policy_id"),
        )
        .select_from(t.routers)
        .join(t.standard_attributes, t.standard_attributes.c.id == t.routers.c.standard_attr_id)
        .outerjoin(t.router_attributes, t.router_attributes.c.router_id == t.routers.c.id)
        .outerjoin(t.ndp_proxy_states, t.ndp_proxy_states.c.router_id == t.routers.c.id)
        .outerjoin(t.gateway_qos, t.gateway_qos.c.router_id == t.routers.c.id)
        .outerjoin(t.ports, t.ports.c.id == t.routers.c.gw_port_id)
        .outerjoin(t.network_qos, t.network_qos.c.network_id == t.ports.c.network_id)
        .where(t.routers.c.id.in_(router_ids), t.routers.c.admin_state_up == sa.true())
        .order_by(t.routers.c.id)
    )


def _members(router_ids: Collection[str]) -> sa.Executable:
    """The agents that the routers are bound to, with the HA port and state of each."""
    bindings, ha = t.router_bindings.c, t.ha_bindings.c
    return (
        sa.select(t.agents, bindings.router_id, ha.port_id, ha.state)
        .select_from(t.router_bindings)
        .join(t.agents, t.agents.c.id == bindings.l3_agent_id)
        .outerjoin(t.ha_bindings, (ha.router_id == bindings.router_id) & (ha.l3_agent_id == t.agents.c.id))
        .where(bindings.router_id.in_(router_ids))
        .order_by(bindings.binding_index)
    )


def _owned(ports: list[HeldPort], *types: str) -> list[t.Reply]:
    return [port.reply for port in ports if port.port_type in types]


def _router(row: t.Row, ports: list[HeldPort], members: list[t.Row]) -> t.Reply:
    router = {name: getattr(row, name) for name in _ROUTER_FIELDS}
    router.update(distributed=bool(row.distributed), ha=bool(row.ha), ha_vr_id=row.ha_vr_id)
    router.update(external_gateway_info=None, gw_port_host=None, enable_snat=row.enable_snat)
    if interfaces := _owned(ports, *constants.ROUTER_INTERFACE_OWNERS):
        router[constants.INTERFACE_KEY] = interfaces
    gateway = next((port.reply for port in ports if port.reply["id"] == row.gw_port_id), None)
    if gateway:
        router["gw_port"] = gateway
        router["gw_port_host"] = _gateway_host(row, gateway, members)
        router["qos_network_policy_id"] = row.network_policy_id
        router["external_gateway_info"] = {
            "network_id": gateway["network_id"],
            "enable_snat": row.enable_snat,
            "external_fixed_ips": [
                {"subnet_id": fixed["subnet_id"], "ip_address": fixed["ip_address"]}
                for fixed in gateway["fixed_ips"]
            ],
            "qos_policy_id": row.policy_id,
        }
        router[constants.SNAT_ROUTER_INTF_KEY] = _owned(ports, constants.DEVICE_OWNER_ROUTER_SNAT)
    if directory.get_plugin(plugin_types.NDPPROXY):
        router["enable_ndp_proxy"] = bool(gateway and row.enable_ndp_proxy)
    return router


def _gateway_host(row: t.Row, gateway: t.Reply, members: list[t.Row]) -> str | None:
    if row.ha:
        active = [each for each in members if each.state == constants.HA_ROUTER_STATE_ACTIVE]
        # While two members claim to be active, the one that holds the port is believed.
        members = sorted(active, key=lambda member: member.host != gateway[portbindings.HOST_ID])
    return str(members[0].host) if members else None


def _add_ha_port(router: t.Reply, ports: list[HeldPort], members: list[t.Row], agent: L3AgentRecord) -> None:
    for member in members:
        for _, _, port in ports:
            if member.id == agent.id and member.port_id == port["id"]:
                router[constants.HA_INTERFACE_KEY] = port
                router[constants.HA_ROUTER_STATE_KEY] = member.state


def _add_lists(
    context: t.Context, routers: dict[str, t.Reply], key: str, table: sa.Table, fields: tuple[str, ...]
) -> None:
    for router in routers.values():
        router[key] = []
    columns = [table.c[name] for name in fields]
    query = sa.select(table.c.router_id, *columns).where(table.c.router_id.in_(routers)).order_by(*columns)
    for router_id, *values in t.rows(context, query):
        routers[router_id][key].append(dict(zip(fields, values, strict=True)))
