"""The ports and neighbours in a sync reply."""

import collections
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa
from neutron_lib import constants
from neutron_lib.api.definitions import portbindings

from l3agent.model.router import single_host
from l3agent.server import tables as t

NOT_BOUND = (portbindings.VIF_TYPE_UNBOUND, portbindings.VIF_TYPE_BINDING_FAILED)

_PORT_FIELDS = ("id", "network_id", "mac_address", "admin_state_up", "status", "device_id", "device_owner")
_SUBNET_FIELDS = ("id", "cidr", "gateway_ip", "ipv6_ra_mode", "subnetpool_id")

_IS_WIRED_AGENT_GATEWAY = (t.ports.c.device_owner == constants.DEVICE_OWNER_AGENT_GW) & (
    t.ports.c.status == constants.PORT_STATUS_ACTIVE
)
# Ports go by age. But a race in Neutron can give a host two `fg-` ports on one network, and the one in use
# must come first. That is a wired one, and of those a stock server has listed the lowest id first.
PORT_ORDER = (sa.case((_IS_WIRED_AGENT_GATEWAY, t.ports.c.id), else_="z"), t.ports.c.standard_attr_id)


class HeldPort(NamedTuple):
    # A router's id, or for an `fg-` port the agent's.
    holder: str
    port_type: str
    reply: t.Reply


def ports_held_by(context: t.Context, router_ids: Collection[str], agent_id: str) -> list[HeldPort]:
    """Port dicts with their addresses, subnets, scopes and MTU.

    A router's ports are those that Neutron has recorded for it, whatever their device_owner says.
    """
    gateways = sa.select(t.ports.c.id.label("port_id"), t.ports.c.device_id, t.ports.c.device_owner).where(
        t.ports.c.device_id == agent_id, t.ports.c.device_owner == constants.DEVICE_OWNER_AGENT_GW
    )
    recorded = t.router_ports.c
    routers = sa.select(recorded.port_id, recorded.router_id, recorded.port_type)
    held = sa.union_all(routers.where(recorded.router_id.in_(router_ids)), gateways).subquery()
    query = (
        sa.select(
            *(t.ports.c[name] for name in _PORT_FIELDS),
            held.c.router_id.label("holder"),
            held.c.port_type,
            t.networks.c.mtu,
            t.port_bindings.c.host,
            t.port_bindings.c.vif_type,
            t.allocations.c.ip_address,
            t.allocations.c.subnet_id,
        )
        .select_from(held)
        .join(t.ports, (t.ports.c.id == held.c.port_id) & (t.ports.c.device_id == held.c.router_id))
        .join(t.networks, t.networks.c.id == t.ports.c.network_id)
        .outerjoin(t.port_bindings, t.active_binding_of(t.ports.c.id))
        .outerjoin(t.allocations, t.allocations.c.port_id == t.ports.c.id)
        .order_by(*PORT_ORDER, t.allocations.c.ip_address, t.allocations.c.subnet_id)
    )
    ports: dict[str, t.Reply] = {}
    found = []
    for row in t.rows(context, query):
        if row.id not in ports:
            ports[row.id] = _port(row)
            found.append(HeldPort(row.holder, row.port_type, ports[row.id]))
        if row.ip_address:
            ports[row.id]["fixed_ips"].append({"ip_address": row.ip_address, "subnet_id": row.subnet_id})
            ports[row.id]["mtu"] = row.mtu
    subnets = _subnets_by_network(context, {port["network_id"] for port in ports.values()})
    for port in ports.values():
        if port["fixed_ips"]:
            _add_subnets(port, subnets[port["network_id"]])
    return found


def _port(row: t.Row) -> t.Reply:
    distributed = row.device_owner == constants.DEVICE_OWNER_DVR_INTERFACE
    vif_type = portbindings.VIF_TYPE_DISTRIBUTED if distributed else row.vif_type
    return {
        **{name: getattr(row, name) for name in _PORT_FIELDS},
        portbindings.HOST_ID: "" if distributed else row.host or "",
        portbindings.VIF_TYPE: vif_type or portbindings.VIF_TYPE_UNBOUND,
        "fixed_ips": [],
    }


Subnets = list[tuple[t.Row, t.Reply]]


def _subnets_by_network(context: t.Context, network_ids: Collection[str]) -> dict[str, Subnets]:
    query = (
        sa.select(t.subnets, t.subnet_pools.c.address_scope_id, t.name_servers.c.address.label("name_server"))
        .select_from(t.subnets)
        .outerjoin(t.subnet_pools, t.subnet_pools.c.id == t.subnets.c.subnetpool_id)
        .outerjoin(t.name_servers, t.name_servers.c.subnet_id == t.subnets.c.id)
        .where(t.subnets.c.network_id.in_(network_ids))
        .order_by(t.subnets.c.id, t.name_servers.c.order)
    )
    found: dict[str, Subnets] = collections.defaultdict(list)
    for row in t.rows(context, query):
        subnets = found[row.network_id]
        if not subnets or subnets[-1][0].id != row.id:
            subnets.append((row, {name: getattr(row, name) for name in _SUBNET_FIELDS}))
        name_servers = subnets[-1][1].setdefault("dns_nameservers", [])
        if row.name_server:
            name_servers.append(row.name_server)
    return found


def _add_subnets(port: t.Reply, subnets: Subnets) -> None:
    rows = {row.id: row for row, _ in subnets}
    own = [rows[fixed["subnet_id"]] for fixed in port["fixed_ips"]]
    for fixed, row in zip(port["fixed_ips"], own, strict=True):
        fixed["prefixlen"] = int(row.cidr.rpartition("/")[2])
    own_ids = {row.id for row in own}
    port["subnets"] = [subnet for row, subnet in subnets if row.id in own_ids]
    port["extra_subnets"] = [
        subnet for row, subnet in subnets if row.id not in own_ids and _is_on_link(port, own, row)
    ]
    scopes = {str(row.ip_version): row.address_scope_id for row, _ in subnets}
    port["address_scopes"] = {"4": None, "6": None, **scopes}


def _is_on_link(port: t.Reply, own_subnets: list[t.Row], subnet: t.Row) -> bool:
    """On a routed network, subnets of other segments, and of none, are reached through the gateway."""
    if port["device_owner"] == constants.DEVICE_OWNER_ROUTER_GW:
        return bool(subnet.segment_id == own_subnets[0].segment_id)
    if port["device_owner"] == constants.DEVICE_OWNER_AGENT_GW:
        return subnet.segment_id in ({own.segment_id for own in own_subnets} - {None} or {None})
    return True


def neighbours(context: t.Context, subnet_ids: Collection[str]) -> dict[str, list[t.Reply]]:
    """For each subnet, the addresses of its ports that have a host, and their single-host address pairs.

    A port is unbound for a moment at each step of a migration, and no message follows its binding.
    """
    query = (
        sa.select(
            t.allocations.c.subnet_id,
            t.allocations.c.ip_address,
            t.ports.c.mac_address,
            t.address_pairs.c.ip_address.label("pair_address"),
            t.address_pairs.c.mac_address.label("pair_mac"),
        )
        .select_from(t.allocations)
        .join(t.ports, t.ports.c.id == t.allocations.c.port_id)
        .join(t.port_bindings, t.active_binding_of(t.ports.c.id))
        .outerjoin(t.address_pairs, t.address_pairs.c.port_id == t.ports.c.id)
        .where(
            t.allocations.c.subnet_id.in_(subnet_ids),
            t.ports.c.device_owner.not_in(constants.ROUTER_INTERFACE_OWNERS),
            t.port_bindings.c.host != "",
            t.port_bindings.c.vif_type != portbindings.VIF_TYPE_BINDING_FAILED,
        )
    )
    found: dict[str, set[tuple[str, str]]] = {subnet_id: set() for subnet_id in subnet_ids}
    rows = t.rows(context, query)
    fixed = {(row.subnet_id, row.ip_address) for row in rows}
    for subnet_id, address, mac, pair_address, pair_mac in rows:
        found[subnet_id].add((address, mac))
        pair = pair_address and (":" in pair_address) == (":" in address) and single_host(pair_address)
        # A port's own address wins over another's address pair.
        if pair and (subnet_id, pair) not in fixed:
            found[subnet_id].add((str(pair), pair_mac))
    return {
        subnet_id: [{"ip_address": address, "mac_address": mac} for address, mac in sorted(found[subnet_id])]
        for subnet_id in subnet_ids
    }
