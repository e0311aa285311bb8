"""The ML2 bindings that a sync keeps in step with a host's components. L2 agents wire only bound ports."""

import contextlib
from collections.abc import Collection, Iterator

import sqlalchemy as sa
from neutron.objects import router as router_objects
from neutron_lib import constants, exceptions
from neutron_lib.api.definitions import portbindings
from neutron_lib.db import api as db_api
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory
from oslo_log import log

from l3agent.server import placement
from l3agent.server import tables as t
from l3agent.server.agents import L3AgentRecord
from l3agent.server.port_replies import NOT_BOUND, PORT_ORDER

LOG = log.getLogger(__name__)


def bind_centralized(context: t.Context, agent: L3AgentRecord, routers: list[t.Reply]) -> bool:
    """Bind the ports that are not yet where they belong. Returns whether there were any."""
    changed = False
    for router in routers:
        ports = [router.get("gw_port"), *router.get(constants.SNAT_ROUTER_INTF_KEY, [])]
        if not router["distributed"]:
            ports += router.get(constants.INTERFACE_KEY, [])
        for port in filter(None, ports):
            if not router["ha"]:
                changed |= _bind(context, port, agent.host)
            # Once an HA router's port has a host, only state reports move it.
            elif not port[portbindings.HOST_ID] and (active := _active_host(context, router)):
                changed |= _bind(context, port, active)
        if router["ha"]:
            changed |= _bind(context, router[constants.HA_INTERFACE_KEY], agent.host)
    return changed


def _active_host(context: t.Context, router: t.Reply) -> str | None:
    if "gw_port" in router:
        host: str | None = router["gw_port_host"]
    else:
        host = directory.get_plugin(plugin_types.L3).get_active_host_for_ha_router(context, router["id"])
    return host


def bind_distributed(
    context: t.Context, agent: L3AgentRecord, router_ids: Collection[str], routers: list[t.Reply]
) -> None:
    """Bind this host's share of the interfaces of `routers`, and release that of the other `router_ids`."""
    bindings = t.distributed_bindings.c
    query = (
        sa.select(bindings.port_id, bindings.router_id, bindings.vif_type)
        .join(t.router_ports, t.router_ports.c.port_id == bindings.port_id)
        .where(bindings.host == agent.host, t.router_ports.c.router_id.in_(router_ids))
    )
    existing = {row.port_id: row for row in t.rows(context, query)}
    for router in routers:
        for port in router.get(constants.INTERFACE_KEY, []):
            row = existing.pop(port["id"], None)
            if not row or row.router_id != router["id"] or row.vif_type in NOT_BOUND:
                change = {"port": {portbindings.HOST_ID: agent.host, "device_id": router["id"]}}
                with _failing_alone(port, agent.host):
                    directory.get_plugin().update_distributed_port_binding(context, port["id"], change)
    gateways = {p["id"]: p for r in routers for p in r.get(constants.FLOATINGIP_AGENT_INTF_KEY, [])}
    for port in gateways.values():
        _bind(context, port, agent.host)
    if unused := [row.port_id for row in existing.values() if row.router_id]:
        # ML2 deletes a binding that has no router once the L2 agent reports the port down.
        release = sa.update(t.distributed_bindings).values(router_id=None)
        with db_api.CONTEXT_WRITER.using(context):
            context.session.execute(release.where(bindings.host == agent.host, bindings.port_id.in_(unused)))


def publish_interfaces(context: t.Context, router_id: str) -> None:
    """Send the L2 agents a router's interfaces, after a change of its kind.

    Neutron changes their owner in silence, and an OVS agent would wire them as its cached copy says.
    """
    recorded = t.router_ports.c
    query = sa.select(recorded.port_id).where(
        recorded.router_id == router_id, recorded.port_type.in_(constants.ROUTER_INTERFACE_OWNERS)
    )
    for port_id in t.values(context, query):
        with contextlib.suppress(exceptions.PortNotFound):
            directory.get_plugin().update_port(context, port_id, {"port": {}})


def _bind(context: t.Context, port: t.Reply, host: str) -> bool:
    if port[portbindings.HOST_ID] == host and port[portbindings.VIF_TYPE] not in NOT_BOUND:
        return False
    with _failing_alone(port, host):
        directory.get_plugin().update_port(context, port["id"], {"port": {portbindings.HOST_ID: host}})
    return True


@contextlib.contextmanager
def _failing_alone(port: t.Reply, host: str) -> Iterator[None]:
    """The router stays in the reply, since leaving it out would delete it. Its next sync tries again."""
    try:
        yield
    except exceptions.PortNotFound:
        LOG.debug("Port %s was deleted before it could be bound", port["id"])
    except Exception as error:
        LOG.error(
            "Cannot bind port %s of %s to host %s: %s",
            *(port["id"], port["device_id"], host, error),
            exc_info=not isinstance(error, exceptions.NeutronException),
        )


def routers_needing_gateway_ports(context: t.Context, agent: L3AgentRecord) -> dict[str, str]:
    """The distributed components on a host that use an `fg-` port, each with that port's network."""
    if agent.mode == constants.L3_AGENT_MODE_DVR_NO_EXTERNAL:
        return {}
    return placement.gateway_networks(context, placement.distributed_routers(context, agent))


def _gateway_ports(context: t.Context, agent: L3AgentRecord) -> dict[str, str]:
    """The network of each, by port id. Of two on one network, the one in use comes first."""
    query = sa.select(t.ports.c.id, t.ports.c.network_id).where(
        t.ports.c.device_id == agent.id, t.ports.c.device_owner == constants.DEVICE_OWNER_AGENT_GW
    )
    return {row.id: row.network_id for row in t.rows(context, query.order_by(*PORT_ORDER))}


def _delete_gateway_port(context: t.Context, agent: L3AgentRecord, port_id: str, why: str) -> None:
    with contextlib.suppress(exceptions.PortNotFound):
        directory.get_plugin().delete_port(context, port_id, l3_port_check=False)
    LOG.info("Deleted the %s agent gateway port %s of host %s", why, port_id, agent.host)


def delete_duplicate_gateway_ports(context: t.Context, agent: L3AgentRecord) -> dict[str, str]:
    """Keep one `fg-` port of the host on each network. Returns the network of each other, by port id."""
    ports = _gateway_ports(context, agent)
    kept = {network_id: port_id for port_id, network_id in reversed(ports.items())}
    duplicates = {port_id: network_id for port_id, network_id in ports.items() if kept[network_id] != port_id}
    for port_id in duplicates:
        _delete_gateway_port(context, agent, port_id, "duplicate")
    return duplicates


def delete_unused_gateway_ports(context: t.Context, agent: L3AgentRecord) -> dict[str, str]:
    """Delete the `fg-` ports that nothing on the host needs. Returns the network of each, by port id."""
    ports = _gateway_ports(context, agent)
    needed = set(routers_needing_gateway_ports(context, agent).values()) if ports else set()
    unused = {port_id: network_id for port_id, network_id in ports.items() if network_id not in needed}
    for port_id, network_id in unused.items():
        _delete_gateway_port(context, agent, port_id, "unused")
        router_objects.DvrFipGatewayPortAgentBinding.delete_objects(
            context, network_id=network_id, agent_id=agent.id
        )
    return unused
