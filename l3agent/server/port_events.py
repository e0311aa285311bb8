"""Tell component agents about ports that arrive, migrate and leave."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from neutron.db import l3_dvrscheduler_db
from neutron_lib.api.definitions import portbindings
from neutron_lib.callbacks import events, registry, resources

from l3agent.model.components import ComponentType
from l3agent.server import agents, placement, replies
from l3agent.server import tables as t
from l3agent.server.notifier import AgentNotifier, classic_agents_only

Port = t.Reply

# These cannot tell components apart, and send nothing when a SNAT host loses its last port.
_STOCK_HANDLERS: dict[str, Callable[..., None]] = {
    events.AFTER_CREATE: l3_dvrscheduler_db._notify_l3_agent_new_port,
    events.AFTER_UPDATE: l3_dvrscheduler_db._notify_l3_agent_port_update,
    events.AFTER_DELETE: l3_dvrscheduler_db._notify_port_delete,
}


def _host(port: Port) -> str:
    return port.get(portbindings.HOST_ID) or ""


def _whereabouts(port: Port) -> tuple[str, str]:
    """The port's host, and the one that it is migrating to."""
    target = (port.get(portbindings.PROFILE) or {}).get("migrating_to")
    return _host(port), target if isinstance(target, str) else ""


def _hosts(port: Port) -> set[str]:
    return set(_whereabouts(port)) - {""}


def _subnets_served(port: Port, host: str) -> set[str]:
    """The subnets whose routers the port draws to this host."""
    if host in _hosts(port) and placement.is_serviceable(port["device_owner"]):
        return {fixed["subnet_id"] for fixed in port["fixed_ips"]}
    return set()


class PortEvents:
    def __init__(self, plugin: Any, notifier: AgentNotifier) -> None:
        self._plugin = plugin
        self._notifier = notifier

    def subscribe(self) -> None:
        for event, stock_handler in _STOCK_HANDLERS.items():
            registry.unsubscribe(stock_handler, resources.PORT, event)
            registry.subscribe(self._on_event, resources.PORT, event)

    def _on_event(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        before = {} if event == events.AFTER_CREATE else payload.states[0]
        after = {} if event == events.AFTER_DELETE else payload.latest_state
        # The stock handler makes a migration target's `fg-` port. An agent told first asks for one too.
        try:
            with classic_agents_only():
                _STOCK_HANDLERS[event](resource, event, trigger, payload)
        finally:
            self._port_changed(payload.context.elevated(), before or {}, after or {})

    def _port_changed(self, context: t.Context, before: Port, after: Port) -> None:
        hosts = _hosts(before) | _hosts(after)
        moved = bool(before and after) and _whereabouts(before) != _whereabouts(after)
        if not moved and all(_subnets_served(before, host) == _subnets_served(after, host) for host in hosts):
            return
        # A new port has no floating IP, and deleting one that has updates its whole router.
        floating = _routers_of_floating_ips(context, after["id"]) if moved else set()
        involved = {agent.host: agent for agent in agents.on_hosts(context, hosts)}
        for agent in involved.values():
            if agent.speaks_components:
                changed = self._arriving_or_leaving(context, agent, before, after)
                if floating:
                    changed |= placement.distributed_routers(context, agent, among=floating)
                self._notifier.announce(context, ComponentType.DISTRIBUTED, agent, changed)

        def served_centrally(port: Port) -> bool:
            agent = involved.get(_host(port))
            return replies.is_served_centrally(_host(port), agent.mode if agent else None)

        if served_centrally(before) != served_centrally(after):
            for router_id in floating:
                for agent in placement.bound_agents(context, [router_id]):
                    self._notifier.send(context, ComponentType.CENTRALIZED, agent, [router_id])
        if moved and _host(before) and not _host(after):
            # An unbound port is nobody's neighbour.
            self._plugin.delete_arp_entry_for_dvr_service_port(context, before)

    def _arriving_or_leaving(
        self, context: t.Context, agent: agents.L3AgentRecord, before: Port, after: Port
    ) -> set[str]:
        old, new = _subnets_served(before, agent.host), _subnets_served(after, agent.host)
        changed = set()
        if new - old:
            changed |= placement.downstream(context, placement.routers_on_subnets(context, new - old))
        if old - new and (served := placement.routers_on_subnets(context, old - new)):
            reached = placement.downstream(context, served)
            changed |= reached - placement.distributed_routers(context, agent, among=reached)
        return changed


def _routers_of_floating_ips(context: t.Context, port_id: str) -> set[str]:
    query = (
        sa.select(t.floating_ips.c.router_id)
        .join(t.router_attributes, t.router_attributes.c.router_id == t.floating_ips.c.router_id)
        .where(t.floating_ips.c.fixed_port_id == port_id, t.router_attributes.c.distributed == sa.true())
    )
    return t.values(context, query)
