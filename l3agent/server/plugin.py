"""The `l3agent-router` service plugin: Neutron's L3 plugin, with each DVR component bound by itself.

The port forwarding and conntrack helper plugins require `router` by name. Neutron would then build a
stock L3 plugin as well, and whichever is built last silently wins.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from neutron import manager
from neutron.api import extensions as api_extensions
from neutron.extensions import l3
from neutron.objects import l3agent as binding_objects
from neutron.services.l3_router import l3_router_plugin
from neutron_lib import constants, rpc
from neutron_lib.agent import topics
from neutron_lib.api.definitions import portbindings
from neutron_lib.callbacks import events, registry, resources
from neutron_lib.db import api as db_api
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory
from oslo_config import cfg
from oslo_log import log

from l3agent.errors import ConfigError
from l3agent.model import agent_modes, component_protocol
from l3agent.model.components import ComponentType
from l3agent.server import (
    advanced_services,
    agents,
    extensions,
    ha_binding,
    placement,
    port_binding,
    unbuilt_routers,
)
from l3agent.server import tables as t
from l3agent.server.endpoint import ComponentRpcCallback, StockEndpoint
from l3agent.server.notifier import AgentNotifier, SchedulingNotifier
from l3agent.server.port_events import PortEvents

_STOCK_NAME = "router"
LOG = log.getLogger(__name__)
_KIND_FIELDS = {"distributed", "ha"}
_REWIRING_FIELDS = {"external_gateway_info", *_KIND_FIELDS}


def _refuse(problem: str) -> ConfigError:
    return ConfigError(
        f"service_plugins: {problem}. List l3agent-router first, in place of {_STOCK_NAME}"
        f" (it is now: {','.join(cfg.CONF.service_plugins)})"
    )


def claim_l3_service(plugin_class: type) -> None:
    """Refuse a second L3 plugin, and keep Neutron from building one. Call it before building ours."""
    listed: dict[str, Any] = {
        name: manager.NeutronManager.load_class_for_provider("neutron.service_plugins", name)
        for name in cfg.CONF.service_plugins
        if name
    }
    for name, other in listed.items():
        if issubclass(other, l3.RouterPluginBase) and other is not plugin_class:
            raise _refuse(f"{name} is a second L3 plugin")
    if directory.get_plugin(plugin_types.L3):
        raise _refuse("a plugin listed before l3agent-router has loaded the stock L3 plugin")
    for loaded in directory.get_plugins().values():
        if vars(loaded).get("l3_plugin", ...) is None:
            raise _refuse(f"{loaded.__class__.__name__} needs the L3 plugin but is listed before it")
    for other in listed.values():
        if _STOCK_NAME in getattr(other, "required_service_plugins", ()):
            other.required_service_plugins = [n for n in other.required_service_plugins if n != _STOCK_NAME]


def check_l3_service(plugin: object) -> None:
    """Refuse a plugin that has replaced ours. Call it once all plugins are loaded."""
    if not isinstance(directory.get_plugin(plugin_types.L3), type(plugin)):
        raise _refuse("another plugin has replaced l3agent-router")


@dataclass(frozen=True)
class _Surroundings:
    """Where a router is, and the routers that it draws there with it."""

    bound: set[agents.L3AgentRecord]
    distributed: set[agents.L3AgentRecord]
    related: set[str]

    @classmethod
    def of(cls, context: t.Context, router_id: str) -> "_Surroundings":
        with db_api.CONTEXT_READER.using(context):
            return cls(
                placement.bound_agents(context, [router_id]),
                placement.distributed_agents(context, router_id),
                placement.downstream(context, [router_id]) - {router_id},
            )


class ComponentRouterPlugin(l3_router_plugin.L3RouterPlugin):
    _supported_extension_aliases = [  # noqa: RUF012
        *l3_router_plugin.L3RouterPlugin._supported_extension_aliases,
        component_protocol.EXTENSION_ALIAS,
    ]

    # Neutron looks these up under the name of the plugin's own class.
    __native_pagination_support = True
    __native_sorting_support = True
    # Up to Neutron 28, one plugin without it turns filter validation off for the whole API.
    __filter_validation_support = True

    def __init__(self) -> None:
        claim_l3_service(type(self))
        super().__init__()
        api_extensions.append_api_extensions_path(list(extensions.__path__))
        self._l3_rpc_notifier = AgentNotifier()
        self.agent_notifiers[constants.AGENT_TYPE_L3] = SchedulingNotifier()
        registry.subscribe(self._l3_rpc_notifier.forwarding_deleted, "port_forwarding", events.AFTER_DELETE)
        advanced_services.notify_of_firewall_groups()
        unbuilt_routers.subscribe()
        if "dvr" in self.supported_extension_aliases:
            PortEvents(self, self._l3_rpc_notifier).subscribe()
            ha_binding.send_tables_to_standbys(directory.get_plugin())
        registry.subscribe(self._all_plugins_loaded, resources.PROCESS, events.BEFORE_SPAWN)

    def _all_plugins_loaded(self, *_: object, payload: object = None) -> None:
        advanced_services.notify_all_components(self._l3_rpc_notifier)

    def get_plugin_description(self) -> str:
        return "L3 routing, with the centralized and distributed components of DVR routers bound separately"

    def start_rpc_listeners(self) -> Any:
        check_l3_service(self)
        # One consumer serves both namespaces: a second one would take stock calls from the shared queue.
        self.topic = topics.L3PLUGIN
        self.conn = rpc.Connection()
        self.endpoints = [StockEndpoint(), ComponentRpcCallback(self._l3_rpc_notifier)]
        self.conn.create_consumer(self.topic, self.endpoints, fanout=False)
        return self.conn.consume_in_threads()

    def get_hosts_to_notify(self, context: t.Context, router_id: str) -> list[str]:
        """The stock audience. It must not grow: a stock agent deletes what it is told of and cannot fetch."""
        with db_api.CONTEXT_READER.using(context):
            audience = placement.bound_agents(context, [router_id])
            if placement.is_distributed(context, router_id):
                routers = placement.downstream(context, [router_id], steps=1)
                audience.update(agents.on_hosts(context, placement.stock_port_hosts(context, routers)))
        return sorted(agent.host for agent in audience if agent.reachable)

    def get_dvr_routers_to_remove(
        self, context: t.Context, port: t.Reply, get_related_hosts_info: bool = True
    ) -> Any:
        # The stock method also unbinds interfaces, of related routers that the host still needs too.
        if agents.component_agent(context, port.get(portbindings.HOST_ID)):
            return []
        return super().get_dvr_routers_to_remove(context, port, get_related_hosts_info)

    def create_fip_agent_gw_port_if_not_exists(self, context: t.Context, network_id: str, host: str) -> Any:
        agent = agents.component_agent(context, host)
        if agent and network_id not in port_binding.routers_needing_gateway_ports(context, agent).values():
            LOG.debug("No distributed component on host %s needs a port on network %s", host, network_id)
            return None
        port = super().create_fip_agent_gw_port_if_not_exists(context, network_id, host)
        # Neutron lets two requests at once make a port each. Ports cannot be deleted inside a transaction.
        if agent and not db_api.is_session_active(context.session):
            admin = context.elevated()
            if deleted := port_binding.delete_duplicate_gateway_ports(admin, agent):
                self._l3_rpc_notifier.gateway_ports_deleted(admin, agent, deleted.values())
                return super().create_fip_agent_gw_port_if_not_exists(context, network_id, host)
        return port

    def _update_router_port_bindings(self, context: t.Context, states: dict[str, str], host: str) -> None:
        ha_binding.follow_report(self, context.elevated(), states, host)

    def remove_router_from_l3_agent(self, context: t.Context, agent_id: str, router_id: str) -> None:
        self._unschedule(context, agent_id, router_id)
        unbuilt_routers.update_statuses(context.elevated(), [router_id])

    def _unschedule(self, context: t.Context, agent_id: str, router_id: str) -> None:
        """Unbind a router, also from an agent that is now in a compute mode, which stock refuses."""
        agent = self._get_agent(context, agent_id)
        stranded = not agent_modes.may_be_bound(self._get_agent_mode(agent), distributed=False)
        binding = {"router_id": router_id, "l3_agent_id": agent_id}
        if not (stranded and binding_objects.RouterL3AgentBinding.objects_exist(context, **binding)):
            super().remove_router_from_l3_agent(context, agent_id, router_id)
            return
        self._unbind_router(context, router_id, agent_id)
        self.delete_ha_interfaces_on_host(context, router_id, agent.host)
        notifier = self.agent_notifiers[constants.AGENT_TYPE_L3]
        notifier.routers_updated_on_host(context, [router_id], agent.host)

    def schedule_routers(self, context: t.Context, routers: list[str]) -> None:
        for router_id in routers:
            before = placement.bound_agents(context, [router_id])
            super().schedule_routers(context, [router_id])
            for agent in placement.bound_agents(context, [router_id]) - before:
                self._l3_rpc_notifier.send_related(context, agent, [router_id])

    def add_router_interface(self, context: t.Context, router_id: str, interface_info: Any = None) -> Any:
        with self._rewiring(context, router_id):
            return super().add_router_interface(context, router_id, interface_info)

    def remove_router_interface(self, context: t.Context, router_id: str, interface_info: Any) -> Any:
        with self._rewiring(context, router_id):
            return super().remove_router_interface(context, router_id, interface_info)

    def update_router(self, context: t.Context, id: str, router: t.Reply) -> Any:
        rewires = _REWIRING_FIELDS.intersection(router["router"])
        with self._rewiring(context, id) if rewires else contextlib.nullcontext():
            updated = super().update_router(context, id, router)
        if rewires & _KIND_FIELDS:
            port_binding.publish_interfaces(context.elevated(), id)
        return updated

    def delete_router(self, context: t.Context, id: str) -> None:
        with self._rewiring(context, id):
            super().delete_router(context, id)

    @contextlib.contextmanager
    def _rewiring(self, context: t.Context, router_id: str) -> Iterator[None]:
        """Add what Neutron's notification leaves out: the hosts that the router left, and related routers.

        Stock agents learn of related routers from replies that hold more than they asked for.
        """
        before = _Surroundings.of(context, router_id)
        yield
        after = _Surroundings.of(context, router_id)
        announce = self._l3_rpc_notifier.announce
        for agent in before.bound - after.bound:
            announce(context, ComponentType.CENTRALIZED, agent, [router_id])
        for agent in before.bound | before.distributed | after.bound | after.distributed:
            if agent.reachable and agent_modes.takes_distributed(agent.mode):
                left = {router_id} if agent in before.distributed - after.distributed else set()
                announce(context, ComponentType.DISTRIBUTED, agent, before.related | after.related | left)
