"""Where a host learns a router's VPN prefixes with a stock server, which tells only the gateway's agent."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from neutron_lib import constants

from l3agent.errors import L3AgentError, Unknown, one_line
from l3agent.features.vpn import known_prefixes, services
from l3agent.features.vpn.known_prefixes import Guarded, VpnPrefixes
from l3agent.model.components import ComponentType
from l3agent.model.parsing import parse, plain
from l3agent.model.router import Router
from l3agent.model.values import Uuid
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.saved import SavedReplies, SnapshotPart
from l3agent.rpc.transport import Method, NotSaved

# The agents' own topic. One that listens on it says so in its heartbeat, under this key.
TOPIC, VERSION, SHARES_KEY = "l3agent_vpn", "1.0", "shares_vpn_prefixes"
_AGENT_TIMEOUT, _MOST_ASKED = 3, 3
_SERVICES, _PLUGINS = "get_vpn_services_on_host", "get_service_plugin_list"


def from_server(calls: BatchCalls, host: str, router_id: str) -> Guarded:
    """Ask the VPN plugin about a host's routers, and keep nothing but this one's prefixes."""
    found = services.of_router(calls, host, router_id)
    return Guarded.of(VpnPrefixes(c.local_cidrs, c.peer_cidrs) for each in found for c in each.connections)


def shares_prefixes(calls: BatchCalls, host: str) -> bool:
    agent = services.l3_agent(calls, host)
    return bool(agent and agent.reported.get(SHARES_KEY))


def _from_agent(calls: BatchCalls, host: str, router_id: str) -> Guarded:
    def ask() -> dict[str, Guarded]:
        method = Method("get_vpn_prefixes", VERSION, TOPIC, server=host)
        try:
            reply = calls.api.call(method, _AGENT_TIMEOUT, router_ids=calls.router_ids)
        except L3AgentError as error:
            raise Unknown(f"the agent on {host} does not answer ({one_line(error)})") from None
        return parse(reply, dict[Uuid, Guarded], f"the VPN prefixes of {host}")

    if (found := calls.once((TOPIC, host), ask).get(router_id)) is None:
        raise Unknown(f"the agent on {host} does not know the router's VPN prefixes yet")
    return found


def from_gateway(calls: BatchCalls, router: Router) -> Guarded:
    """Ask the agent that has the router's gateway. Only if that is one that cannot tell, ask the server."""
    if not (host := router.gw_port_host):
        raise Unknown("no host has the router's gateway, so none knows its VPN prefixes")
    return (_from_agent if shares_prefixes(calls, host) else from_server)(calls, host, router.id)


def from_other_agents(calls: BatchCalls, router: Router, *, only_members: bool) -> Guarded | None:
    """Ask an HA router's other members, and unless `only_members` some hosts that have its VMs."""
    hosts: list[str | None] = []
    with contextlib.suppress(L3AgentError):
        if router.ha:
            owners = [constants.DEVICE_OWNER_ROUTER_HA_INTF]
            hosts += (port.host for port in calls.api.ports(device_id=[router.id], device_owner=owners))
        if not only_members and (networks := [port.network_id for port in router.interfaces]):
            hosts += (port.host for port in calls.api.ports(network_id=networks))
    others = [host for host in dict.fromkeys(hosts) if host and host != calls.api.host]
    for host in others[:_MOST_ASKED]:
        with contextlib.suppress(L3AgentError):
            # A disabled agent is told of no change.
            if (agent := services.l3_agent(calls, host)) and agent.admin_state_up:
                found = _from_agent(calls, host, router.id)
                if not found.is_outdated:
                    return found
    return None


def announce(api: PluginApi, router_id: str, guarded: Guarded) -> None:
    method = Method("vpn_prefixes_changed", VERSION, TOPIC, fanout=True)
    api.call(method, _AGENT_TIMEOUT, router_id=router_id, guarded=plain(guarded))


def of_stock_gateways(api: PluginApi, gateways: Iterable[tuple[str, str]]) -> dict[str, Guarded]:
    """The prefixes of those routers whose gateway's agent announces nothing. Each is given with that host."""
    calls, found = BatchCalls(api, []), {}
    for router_id, host in gateways:
        # One host's trouble must not hide another's news.
        with contextlib.suppress(L3AgentError):
            if not shares_prefixes(calls, host):
                found[router_id] = from_server(calls, host, router_id)
    return found


class SavedServices(SnapshotPart):
    """A snapshot has this host's services. Of another host's it has only the prefixes, with their router."""

    lists = (_SERVICES, _PLUGINS)

    def record(
        self, method: str, arguments: dict[str, Any], ask: Callable[[], Any], files: dict[str, Any]
    ) -> Any:
        if method == _PLUGINS or (method == _SERVICES and arguments["host"] == files["snapshot"]["host"]):
            files[method] = ask()
            return files[method]
        return NotImplemented

    def annotate(
        self, raw: dict[str, Any], component: ComponentType, data: Guarded, *, has_exit: bool
    ) -> None:
        if component is ComponentType.DISTRIBUTED and has_exit:
            raw[known_prefixes.KEY] = plain(data.connections)

    def replay(self, method: str, arguments: dict[str, Any], saved: SavedReplies) -> Any:
        if method == _PLUGINS:
            return saved.files.get(method, ["VPN"] * (_SERVICES in saved.files))
        if method != _SERVICES:
            return NotImplemented
        if saved.host not in (None, arguments["host"]):
            raise NotSaved(f"the VPN services of {arguments['host']} are not saved")
        if method not in saved.files:
            raise NotSaved(f"there is no {method}.json")
        return saved.files[method]
