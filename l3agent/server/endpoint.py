"""The RPC methods of the `l3_components` namespace, and its mark among the stock ones."""

import oslo_messaging
from neutron.api.rpc.handlers import l3_rpc
from neutron_lib import context as neutron_context
from neutron_lib import exceptions
from neutron_lib.db import api as db_api
from neutron_lib.exceptions import agent as agent_exceptions
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory
from oslo_config import cfg

from l3agent.model import component_protocol
from l3agent.server import agents, placement, port_binding, replies, unbuilt_routers
from l3agent.server import tables as t
from l3agent.server.notifier import AgentNotifier

_refusals = oslo_messaging.expected_exceptions(
    agent_exceptions.AgentNotFoundByTypeHost, exceptions.InvalidInput
)


def _admin_and_agent(host: object) -> tuple[t.Context, agents.L3AgentRecord]:
    if not isinstance(host, str):
        raise exceptions.InvalidInput(error_message=f"host must be a string, not {host!r:.80}")
    admin = neutron_context.get_admin_context()
    return admin, agents.on_host(admin, host)


def _id_set(router_ids: object) -> set[str]:
    if not isinstance(router_ids, list) or not all(isinstance(each, str) for each in router_ids):
        raise exceptions.InvalidInput(
            error_message=f"router_ids must be a list of ids, not {router_ids!r:.80}"
        )
    return set(router_ids)


class StockEndpoint(l3_rpc.L3RpcCallback):
    def get_service_plugin_list(self, context: t.Context, **kwargs: object) -> list[str]:
        """An agent can look for us here without drawing an error from a stock server."""
        return [*super().get_service_plugin_list(context, **kwargs), component_protocol.RPC_NAMESPACE]


class ComponentRpcCallback:
    target = oslo_messaging.Target(
        namespace=component_protocol.RPC_NAMESPACE, version=component_protocol.RPC_VERSION
    )

    def __init__(self, notifier: AgentNotifier) -> None:
        self._notifier = notifier

    def get_capabilities(self, context: t.Context) -> t.Reply:
        return {"version": component_protocol.RPC_VERSION, "features": list(component_protocol.FEATURES)}

    @_refusals
    @db_api.retry_db_errors
    def get_centralized_router_ids(
        self, context: t.Context, host: str, auto_schedule: bool = False
    ) -> list[str]:
        admin, agent = _admin_and_agent(host)
        if auto_schedule and cfg.CONF.router_auto_schedule:
            directory.get_plugin(plugin_types.L3).auto_schedule_routers(admin, host)
        return sorted(placement.centralized_routers(admin, agent))

    @_refusals
    @db_api.retry_db_errors
    def get_distributed_router_ids(self, context: t.Context, host: str) -> list[str]:
        admin, agent = _admin_and_agent(host)
        with db_api.CONTEXT_READER.using(admin):
            return sorted(placement.distributed_routers(admin, agent))

    @_refusals
    @db_api.retry_db_errors
    def sync_centralized_routers(self, context: t.Context, host: str, router_ids: list[str]) -> list[t.Reply]:
        asked = _id_set(router_ids)
        admin, agent = _admin_and_agent(host)
        unbuilt_routers.update_statuses(admin, asked)
        routers = replies.centralized(admin, agent, asked)
        if port_binding.bind_centralized(admin, agent, routers):
            # Binding changes a port's status, and on a routed network gives it its address.
            routers = replies.centralized(admin, agent, [router["id"] for router in routers])
        return routers

    @_refusals
    @db_api.retry_db_errors
    def sync_distributed_routers(self, context: t.Context, host: str, router_ids: list[str]) -> list[t.Reply]:
        asked = _id_set(router_ids)
        admin, agent = _admin_and_agent(host)
        routers = replies.distributed(admin, agent, asked)
        port_binding.bind_distributed(admin, agent, asked, routers)
        if gone := asked - {router["id"] for router in routers}:
            unbuilt_routers.update_statuses(admin, gone)
        return routers

    @_refusals
    @db_api.retry_db_errors
    def release_agent_gateway_ports(self, context: t.Context, host: str) -> list[str]:
        admin, agent = _admin_and_agent(host)
        deleted = port_binding.delete_duplicate_gateway_ports(admin, agent)
        deleted |= port_binding.delete_unused_gateway_ports(admin, agent)
        if deleted:
            self._notifier.gateway_ports_deleted(admin, agent, deleted.values())
        return sorted(deleted)
