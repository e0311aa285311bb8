"""Neutron's tables. They are read without the ORM, whose eager loading is what makes stock queries slow."""

from typing import Any

import sqlalchemy as sa
from neutron.db import models_v2
from neutron.db.models import (
    agent,
    allowed_address_pair,
    conntrack_helper,
    l3,
    l3_attrs,
    l3agent,
    l3ha,
    ndp_proxy,
    port_forwarding,
)
from neutron.db.qos import models as qos
from neutron.plugins.ml2 import models as ml2
from neutron_lib import constants
from neutron_lib.db import api as db_api
from neutron_lib.db import standard_attr

Context = Any
Row = Any
Reply = dict[str, Any]


def _table(model: Any) -> sa.Table:
    table: sa.Table = model.__table__
    return table


address_pairs = _table(allowed_address_pair.AllowedAddressPair)
agents = _table(agent.Agent)
allocations = _table(models_v2.IPAllocation)
conntrack_helpers = _table(conntrack_helper.ConntrackHelper)
distributed_bindings = _table(ml2.DistributedPortBinding)
floating_ip_qos = _table(qos.QosFIPPolicyBinding)
floating_ips = _table(l3.FloatingIP)
gateway_qos = _table(qos.QosRouterGatewayIPPolicyBinding)
ha_bindings = _table(l3ha.L3HARouterAgentPortBinding)
name_servers = _table(models_v2.DNSNameServer)
ndp_proxy_states = _table(ndp_proxy.RouterNDPProxyState)
network_qos = _table(qos.QosNetworkPolicyBinding)
networks = _table(models_v2.Network)
port_bindings = _table(ml2.PortBinding)
port_forwardings = _table(port_forwarding.PortForwarding)
ports = _table(models_v2.Port)
router_attributes = _table(l3_attrs.RouterExtraAttributes)
router_bindings = _table(l3agent.RouterL3AgentBinding)
router_ports = _table(l3.RouterPort)
routers = _table(l3.Router)
routes = _table(l3.RouterRoute)
standard_attributes = _table(standard_attr.StandardAttribute)
subnet_pools = _table(models_v2.SubnetPool)
subnets = _table(models_v2.Subnet)


def active_binding_of(port_id: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    return (port_bindings.c.port_id == port_id) & (port_bindings.c.status == constants.ACTIVE)


def rows(context: Context, query: sa.Executable) -> list[Row]:
    with db_api.CONTEXT_READER.using(context):
        return list(context.session.execute(query))


def values(context: Context, query: sa.Executable) -> set[Any]:
    return {row[0] for row in rows(context, query)}
