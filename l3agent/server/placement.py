"""Which hosts have which components. No function here runs more statements for more routers.

A centralized component is where `RouterL3AgentBinding` says. A distributed one is computed: it is on
the hosts of the serviceable ports on its subnets, and wherever a router that leads to it is. Router A
*leads to* DVR router B if A has a port on a network where B has an interface. B's interface can only
be reached on the sender's own host, which is why B must be there.
"""

import collections
from collections.abc import Collection

import sqlalchemy as sa
from neutron.common import utils
from neutron_lib import constants
from oslo_config import cfg

from l3agent.model import agent_modes, component_protocol
from l3agent.model.components import ComponentType
from l3agent.server import agents
from l3agent.server import tables as t
from l3agent.server.agents import L3AgentRecord

Ids = Collection[str]

_IS_DVR_INTERFACE = t.router_ports.c.port_type == constants.DEVICE_OWNER_DVR_INTERFACE
_ROUTER_PORTS = t.router_ports.join(t.ports, t.ports.c.id == t.router_ports.c.port_id)
_INTERFACE_ADDRESSES = t.router_ports.join(t.allocations, t.allocations.c.port_id == t.router_ports.c.port_id)
_IS_ACTIVE = t.port_bindings.c.status == constants.ACTIVE
MAY_BE_MIGRATING = t.port_bindings.c.profile.contains("migrating_to")


def _other_serviceable_owners() -> list[str]:
    return list(utils.get_other_dvr_serviced_device_owners(cfg.CONF.host_dvr_for_dhcp))


def is_serviceable(device_owner: str) -> bool:
    return (
        device_owner.startswith(constants.DEVICE_OWNER_COMPUTE_PREFIX)
        or device_owner in _other_serviceable_owners()
    )


def migration_target(profile: str | None) -> str | None:
    target = agents.json_object(profile).get("migrating_to")
    return target if isinstance(target, str) and target else None


def is_distributed(context: t.Context, router_id: str) -> bool:
    query = sa.select(t.router_attributes.c.distributed).where(t.router_attributes.c.router_id == router_id)
    return any(t.values(context, query))


def centralized_routers(context: t.Context, agent: L3AgentRecord, among: Ids | None = None) -> set[str]:
    """The legacy routers and centralized components on a host. Bindings that its mode forbids don't count."""
    query = (
        sa.select(t.router_bindings.c.router_id, t.router_attributes.c.distributed)
        .outerjoin(t.router_attributes, t.router_attributes.c.router_id == t.router_bindings.c.router_id)
        .where(t.router_bindings.c.l3_agent_id == agent.id)
    )
    if among is not None:
        query = query.where(t.router_bindings.c.router_id.in_(among))
    rows = t.rows(context, query) if agent.enabled else []
    return {row.router_id for row in rows if agent_modes.may_be_bound(agent.mode, row.distributed)}


def distributed_routers(context: t.Context, agent: L3AgentRecord, among: Ids | None = None) -> set[str]:
    """The distributed components on a host. With `among`, only those routers' surroundings are read."""
    if not (agent.enabled and agent_modes.takes_distributed(agent.mode)):
        return set()
    sources = None if among is None else upstream(context, among)
    found = downstream(context, _routers_with_ports_on(context, agent.host, sources))
    found |= led_to_by_another(context, centralized_routers(context, agent, sources))
    return found if among is None else found.intersection(among)


def hosted(context: t.Context, component: ComponentType, agent: L3AgentRecord, among: Ids) -> set[str]:
    query = centralized_routers if component is ComponentType.CENTRALIZED else distributed_routers
    return query(context, agent, among)


def bound_agents(context: t.Context, router_ids: Ids) -> set[L3AgentRecord]:
    """The agents with a centralized component of any of these routers."""
    query = (
        sa.select(t.agents, t.router_attributes.c.distributed)
        .join(t.router_bindings, t.router_bindings.c.l3_agent_id == t.agents.c.id)
        .outerjoin(t.router_attributes, t.router_attributes.c.router_id == t.router_bindings.c.router_id)
        .where(t.router_bindings.c.router_id.in_(router_ids))
        .distinct()
    )
    bound = ((L3AgentRecord.from_row(row), row.distributed) for row in t.rows(context, query))
    return {agent for agent, distributed in bound if agent_modes.may_be_bound(agent.mode, distributed)}


def distributed_agents(context: t.Context, router_id: str) -> set[L3AgentRecord]:
    """The agents with a router's distributed component."""
    hosts = port_hosts(context, upstream(context, [router_id]))
    found = bound_agents(context, upstream(context, [router_id], steps=1) - {router_id})
    found.update(agents.on_hosts(context, hosts))
    return {agent for agent in found if agent_modes.takes_distributed(agent.mode)}


def port_hosts(context: t.Context, router_ids: Ids) -> set[str]:
    """The hosts of the serviceable ports behind these routers' distributed interfaces."""
    profile = sa.case((MAY_BE_MIGRATING, t.port_bindings.c.profile), else_="").label("profile")
    query = _serviceable(t.port_bindings.c.host, profile).where(
        _IS_ACTIVE, t.allocations.c.subnet_id.in_(_subnets_of(context, router_ids))
    )
    return {
        host for row in t.rows(context, query) for host in (row.host, migration_target(row.profile)) if host
    }


def stock_port_hosts(context: t.Context, router_ids: Ids) -> set[str]:
    """The hosts by Neutron's own rule: inactive bindings count, and migration targets do not."""
    subnets = _subnets_of(context, router_ids)
    return t.values(
        context, _serviceable(t.port_bindings.c.host).where(t.allocations.c.subnet_id.in_(subnets))
    )


def routers_on_subnets(context: t.Context, subnet_ids: Ids) -> set[str]:
    query = (
        sa.select(t.router_ports.c.router_id)
        .select_from(_INTERFACE_ADDRESSES)
        .where(_IS_DVR_INTERFACE, t.allocations.c.subnet_id.in_(subnet_ids))
    )
    return t.values(context, query)


def downstream(
    context: t.Context, router_ids: Ids, steps: int = component_protocol.RELATED_STEPS
) -> set[str]:
    """These routers, and the DVR routers that they lead to."""
    found = set(router_ids)
    for _ in range(steps):
        found |= {row.router_id for row in _attached_to(context, _networks_of(found), _IS_DVR_INTERFACE)}
    return found


def upstream(context: t.Context, router_ids: Ids, steps: int = component_protocol.RELATED_STEPS) -> set[str]:
    """These routers, and the routers of any kind that lead to them."""
    found = set(router_ids)
    for _ in range(steps):
        networks = _networks_of(found).where(_IS_DVR_INTERFACE)
        found |= {row.router_id for row in _attached_to(context, networks, sa.true())}
    return found


def led_to_by_another(context: t.Context, router_ids: Ids) -> set[str]:
    """The DVR routers that one of these routers, other than themselves, leads to."""
    sources = collections.defaultdict(set)
    for row in t.rows(context, _networks_of(router_ids).add_columns(t.router_ports.c.router_id)):
        sources[row.network_id].add(row.router_id)
    interfaces = _attached_to(context, list(sources), _IS_DVR_INTERFACE)
    return {row.router_id for row in interfaces if sources[row.network_id] != {row.router_id}}


def gateway_networks(context: t.Context, router_ids: Ids) -> dict[str, str]:
    """The external network of each of these routers that has one. BGP announces a disabled one's too."""
    query = (
        sa.select(t.routers.c.id, t.ports.c.network_id)
        .join(t.ports, t.ports.c.id == t.routers.c.gw_port_id)
        .where(t.routers.c.id.in_(router_ids))
    )
    return {row.id: row.network_id for row in t.rows(context, query)}


def _networks_of(router_ids: Ids) -> sa.Select[t.Row]:
    query = sa.select(t.ports.c.network_id).select_from(_ROUTER_PORTS)
    return query.where(t.router_ports.c.router_id.in_(router_ids)).correlate(None)


def _attached_to(
    context: t.Context, networks: sa.Select[t.Row] | Ids, kind: sa.ColumnElement[bool]
) -> list[t.Row]:
    # A list of ids lets the database use its index on network and owner, and skip the networks' VMs.
    network_ids = t.values(context, networks) if isinstance(networks, sa.Select) else networks
    query = (
        sa.select(t.router_ports.c.router_id, t.ports.c.network_id)
        .select_from(_ROUTER_PORTS)
        .where(t.ports.c.network_id.in_(network_ids), t.ports.c.device_owner.startswith("network:"), kind)
    )
    return t.rows(context, query)


def _subnets_of(context: t.Context, router_ids: Ids) -> set[str]:
    query = (
        sa.select(t.allocations.c.subnet_id)
        .select_from(_INTERFACE_ADDRESSES)
        .where(_IS_DVR_INTERFACE, t.router_ports.c.router_id.in_(router_ids))
    )
    return t.values(context, query)


def _serviceable(*columns: sa.ColumnElement[t.Row]) -> sa.Select[t.Row]:
    owner = t.ports.c.device_owner
    return (
        sa.select(*columns)
        .select_from(t.ports)
        .join(t.port_bindings, t.port_bindings.c.port_id == t.ports.c.id)
        .join(t.allocations, t.allocations.c.port_id == t.ports.c.id)
        .where(
            owner.startswith(constants.DEVICE_OWNER_COMPUTE_PREFIX) | owner.in_(_other_serviceable_owners())
        )
        .distinct()
    )


def _routers_with_ports_on(context: t.Context, host: str, among: Ids | None) -> set[str]:
    is_here = t.port_bindings.c.host == host
    profile = sa.case((is_here, ""), else_=t.port_bindings.c.profile).label("profile")
    query = _serviceable(t.allocations.c.subnet_id, is_here.label("is_here"), profile)
    query = query.where(_IS_ACTIVE, is_here | MAY_BE_MIGRATING)
    if among is not None:
        query = query.where(t.allocations.c.subnet_id.in_(_subnets_of(context, among)))
    rows = t.rows(context, query)
    subnets = {row.subnet_id for row in rows if row.is_here or migration_target(row.profile) == host}
    return routers_on_subnets(context, subnets)
