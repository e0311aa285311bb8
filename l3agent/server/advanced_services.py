"""Tells agents what neutron-fwaas and neutron-vpnaas do not: each change, and a VPN's prefixes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import oslo_messaging
from neutron_lib import constants, rpc
from neutron_lib.callbacks import events, registry
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory

from l3agent.features.firewall.server import FIREWALL_TOPIC
from l3agent.model.components import ComponentType
from l3agent.server import placement
from l3agent.server import tables as t
from l3agent.server.notifier import AgentNotifier, ClientAfterCommit

KEY = "_vpn_prefixes"


def notify_of_firewall_groups() -> None:
    for event in (events.AFTER_CREATE, events.AFTER_UPDATE):
        registry.subscribe(_group_changed, "firewall_group", event)


def _group_changed(resource: str, event: str, trigger: object, payload: Any) -> None:
    """A change to a rule or a policy updates each group that has it, and so comes here too."""
    if ports := sorted({port for state in payload.states for port in state["ports"]}):
        client = ClientAfterCommit(rpc.get_client(oslo_messaging.Target(topic=FIREWALL_TOPIC, version="1.0")))
        ids = [payload.latest_state["id"], *ports]
        client.prepare(fanout=True).cast(payload.context, "firewall_group_changed", ids=ids)


def _subnets(router: t.Reply) -> dict[str, str]:
    return {s["id"]: s["cidr"] for port in router.get(constants.INTERFACE_KEY, ()) for s in port["subnets"]}


def add_prefixes(context: t.Context, replies: Iterable[t.Reply]) -> None:
    """Give each router the two sides of each of its connections. An empty list says that it has none."""
    plugin = directory.get_plugin(plugin_types.VPN)
    routers = {router["id"]: router for router in replies if "gw_port" in router}
    if not plugin or not routers:
        return
    for router in routers.values():
        router[KEY] = []
    services = {each["id"]: each for each in plugin.get_vpnservices(context, {"router_id": list(routers)})}
    connections = (
        plugin.get_ipsec_site_connections(context, {"vpnservice_id": list(services)}) if services else []
    )
    ids = [c[side] for c in connections for side in ("local_ep_group_id", "peer_ep_group_id") if c[side]]
    groups = {
        each["id"]: each["endpoints"]
        for each in (plugin.get_endpoint_groups(context, {"id": ids}) if ids else ())
    }
    cidrs = {router_id: _subnets(router) for router_id, router in routers.items()}
    for connection in sorted(connections, key=lambda each: each["id"]):
        service = services[connection["vpnservice_id"]]
        subnets = groups.get(connection["local_ep_group_id"]) or [service["subnet_id"]]
        known = cidrs[service["router_id"]]
        routers[service["router_id"]][KEY].append(
            {
                "local": [known[id_] for id_ in subnets if id_ in known],
                "peer": list(groups.get(connection["peer_ep_group_id"]) or connection["peer_cidrs"]),
            }
        )


def notify_all_components(notifier: AgentNotifier) -> None:
    """Send a VPN's changes to those that neutron-vpnaas does not: distributed components, disabled agents.

    Call it once all plugins are loaded. neutron-vpnaas publishes no event: its cast is the only trace.
    """

    def also_the_others(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def vpnservice_updated(context: t.Context, router_id: str, **more: Any) -> None:
            stock(context, router_id, **more)
            admin = context.elevated()
            for agent in placement.distributed_agents(admin, router_id):
                if agent.alive:
                    notifier.send(admin, ComponentType.DISTRIBUTED, agent, [router_id])
            for agent in placement.bound_agents(admin, [router_id]):
                if agent.alive and not agent.enabled:
                    notifier.send(admin, ComponentType.CENTRALIZED, agent, [router_id])

        return vpnservice_updated

    for driver in getattr(directory.get_plugin(plugin_types.VPN), "drivers", {}).values():
        casts = getattr(driver, "agent_rpc", None)
        if casts and not hasattr(casts.vpnservice_updated, "__wrapped__"):
            casts.vpnservice_updated = also_the_others(casts.vpnservice_updated)
