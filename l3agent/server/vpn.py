"""Tells distributed components which prefixes belong in a tunnel. neutron-vpnaas tells only the gateway."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from neutron_lib import constants
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory

from l3agent.model.components import ComponentType
from l3agent.model.parsing import MAX_VPN_PREFIX_PAIRS
from l3agent.model.values import read_cidr
from l3agent.server import placement
from l3agent.server import tables as t
from l3agent.server.notifier import AgentNotifier

KEY = "_vpn_prefixes"


def _subnets(router: t.Reply) -> dict[str, str]:
    return {s["id"]: s["cidr"] for port in router.get(constants.INTERFACE_KEY, ()) for s in port["subnets"]}


def add_prefixes(context: t.Context, routers: Mapping[str, t.Reply]) -> None:
    plugin = directory.get_plugin(plugin_types.VPN)
    if not plugin or not routers:
        return
    services = {each["id"]: each for each in plugin.get_vpnservices(context, {"router_id": list(routers)})}
    connections = (
        plugin.get_ipsec_site_connections(context, {"vpnservice_id": list(services)}) if services else []
    )
    ids = [c[side] for c in connections for side in ("local_ep_group_id", "peer_ep_group_id") if c[side]]
    groups = {
        each["id"]: each["endpoints"]
        for each in (plugin.get_endpoint_groups(context, {"id": ids}) if ids else ())
    }
    found = []
    for connection in connections:
        service = services[connection["vpnservice_id"]]
        subnets = groups.get(connection["local_ep_group_id"]) or [service["subnet_id"]]
        peers = groups.get(connection["peer_ep_group_id"]) or connection["peer_cidrs"]
        found.append((len(subnets) * len(peers), connection["id"], service["router_id"], subnets, peers))
    # As the agent chooses them.
    room = dict.fromkeys(routers, MAX_VPN_PREFIX_PAIRS)
    for count, _, router_id, subnets, peers in sorted(found):
        room[router_id] -= count
        if room[router_id] >= 0:
            cidrs = _subnets(routers[router_id])
            routers[router_id].setdefault(KEY, []).extend(
                {"local": str(local.network), "peer": str(peer.network)}
                for local in filter(None, (read_cidr(cidrs[id_]) for id_ in subnets if id_ in cidrs))
                for peer in filter(None, map(read_cidr, peers))
                if local.version == peer.version
            )


def notify_distributed_components(notifier: AgentNotifier) -> None:
    """Call it once all plugins are loaded. neutron-vpnaas publishes no event: its cast is the only trace."""

    def also_distributed(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def vpnservice_updated(context: t.Context, router_id: str, **more: Any) -> None:
            stock(context, router_id, **more)
            admin = context.elevated()
            for agent in placement.distributed_agents(admin, router_id):
                if agent.reachable:
                    notifier.send(admin, ComponentType.DISTRIBUTED, agent, [router_id])

        return vpnservice_updated

    for driver in getattr(directory.get_plugin(plugin_types.VPN), "drivers", {}).values():
        casts = getattr(driver, "agent_rpc", None)
        if casts and not hasattr(casts.vpnservice_updated, "__wrapped__"):
            casts.vpnservice_updated = also_distributed(casts.vpnservice_updated)
