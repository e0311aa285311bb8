"""Router schedulers, for `router_scheduler_driver`, that keep a router on its gateway's segment."""

import contextvars
from dataclasses import dataclass
from typing import Any

import msgspec
from neutron.db import models_v2
from neutron.objects import network as network_objects
from neutron.scheduler import l3_agent_scheduler
from neutron_lib import exceptions
from neutron_lib.db import api as db_api
from neutron_lib.plugins import directory
from oslo_log import log as logging

from l3agent.segments import decision as routers
from l3agent.segments.decision import SegmentDecision, decide
from l3agent.segments.model import ROUTER_GATEWAY, InstancePort, RoutedNetwork, SegmentSubnet
from l3agent.segments.neutron_api import SubnetUsage

__all__ = ["AZSegmentScheduler", "SegmentScheduler"]

LOG = logging.getLogger(__name__)

# Neutron binds through one method whether it or an operator chose the host.
_host_is_checked = contextvars.ContextVar("host_is_checked", default=False)


class HostOffSegment(exceptions.Conflict):
    message = "Host %(host)s cannot take router %(router_id)s: %(reason)s."


@dataclass(frozen=True)
class _Gateway:
    port: InstancePort
    decision: SegmentDecision
    reach: routers.Reach
    fits_any_segment: bool

    @property
    def awaits_its_segment(self) -> bool:
        """Its address will come from a segment of the host that first binds it."""
        return not self.port.fixed_ips and not self.fits_any_segment

    def reaching(self, agents: list[Any]) -> list[Any]:
        hosts = routers.reaching(self.decision, self.reach, [agent["host"] for agent in agents])
        return [agent for agent in agents if agent["host"] in hosts]

    @property
    def need(self) -> str:
        segments = (" or ".join(requirement.segments) for requirement in self.decision.requirements)
        return self.decision.refusal or f"its gateway needs segment {' and '.join(segments)}"


def _has_routed_gateway(context: Any, router_id: str) -> bool:
    """One small query, which is all that most routers' changes have to pay."""
    port, subnet = models_v2.Port, models_v2.Subnet
    with db_api.CONTEXT_READER.using(context):
        query = context.session.query(subnet.id).join(port, port.network_id == subnet.network_id)
        gateway = (port.device_id == router_id, port.device_owner == ROUTER_GATEWAY)
        return query.filter(*gateway, subnet.segment_id.isnot(None)).first() is not None


def _gateway_port(context: Any, router_id: str) -> InstancePort | None:
    filters = {"device_id": [router_id], "device_owner": [ROUTER_GATEWAY]}
    ports = directory.get_plugin().get_ports(context, filters=filters)
    return msgspec.convert(ports[0], InstancePort) if ports else None


def _free_addresses(context: Any, network_id: str, subnets: tuple[SegmentSubnet, ...]) -> dict[str, int]:
    free = {subnet.id: 0 for subnet in subnets if not subnet.allocation_pools}
    if plugin := directory.get_plugin("network-ip-availability"):
        rows = plugin.get_network_ip_availability(context, network_id)["subnet_ip_availability"]
        for usage in msgspec.convert(rows, list[SubnetUsage]):
            # Without the details, a subnet that has room can look full.
            if usage.ip_availability_details:
                free[usage.subnet_id] = usage.free
    return free


def _read_gateway(context: Any, router_id: str) -> _Gateway | None:
    """The router's gateway, if only some hosts can serve it."""
    context = context.elevated()
    port = _gateway_port(context, router_id) if _has_routed_gateway(context, router_id) else None
    if port is None:
        return None
    network_id = port.network_id
    rows = directory.get_plugin().get_subnets(context, filters={"network_id": [network_id]})
    subnets = msgspec.convert(rows, tuple[SegmentSubnet, ...])
    free = {}
    if not port.fixed_ips:
        free = _free_addresses(context, network_id, subnets)
        # This very port may just have taken the last address.
        if _gateway_port(context, router_id) != port:
            return _read_gateway(context, router_id)
    nic, network = port.as_nic(ROUTER_GATEWAY), RoutedNetwork(network_id, subnets, free=free)
    if fits_any := routers.fits_any_segment(nic, network):
        # A segment without a subnet of its own will do too.
        segments = network_objects.NetworkSegment.get_objects(
            context, network_id=network_id, is_dynamic=False
        )
        network = msgspec.structs.replace(network, segment_ids=tuple(segment.id for segment in segments))
    decision = decide([nic], {network_id: network})
    reach: dict[str, frozenset[str]] = {}
    segment_ids = list(network.subnets_by_segment())
    for mapping in network_objects.SegmentHostMapping.get_objects(context, segment_id=segment_ids):
        reach[mapping.host] = reach.get(mapping.host, frozenset()) | {mapping.segment_id}
    return _Gateway(port, decision, reach, fits_any) if decision.requirements else None


class SegmentScheduler(l3_agent_scheduler.LeastRoutersScheduler):
    """Schedules to the least loaded of the hosts that reach the gateway's segment."""

    def schedule(self, plugin: Any, context: Any, router_id: str, candidates: list[Any] | None = None) -> Any:
        """Neutron calls this on each change of a router, so a router that gets its gateway late is moved."""
        if gateway := _read_gateway(context, router_id):
            if not plugin.router_supports_scheduling(context, router_id):
                return None
            candidates = self._make_room(plugin, context.elevated(), router_id, gateway, candidates)
            if not candidates:
                return None
        token = _host_is_checked.set(True)
        try:
            return super().schedule(plugin, context, router_id, candidates=candidates)
        finally:
            _host_is_checked.reset(token)

    def bind_router(
        self,
        plugin: Any,
        context: Any,
        router_id: str,
        agent_id: str,
        is_manual_scheduling: bool = False,
        is_ha: bool = False,
    ) -> Any:
        if not _host_is_checked.get() and (gateway := _read_gateway(context, router_id)):
            agent = plugin._get_agent(context, agent_id)
            host = agent["host"]
            if not gateway.reaching([agent]):
                raise HostOffSegment(host=host, router_id=router_id, reason=gateway.need)
            if is_ha and gateway.awaits_its_segment:
                members = gateway.reaching(plugin.get_l3_agents_hosting_routers(context, [router_id]))
                if any(gateway.reach[member["host"]] != gateway.reach[host] for member in members):
                    reason = "its gateway has no address yet, and its other hosts reach different segments"
                    raise HostOffSegment(host=host, router_id=router_id, reason=reason)
        return super().bind_router(
            plugin, context, router_id, agent_id, is_manual_scheduling=is_manual_scheduling, is_ha=is_ha
        )

    def _failure_domains(self, gateway: _Gateway, agents: list[Any]) -> list[routers.Reach]:
        return [gateway.reach]

    def _choose_members(
        self, plugin: Any, context: Any, gateway: _Gateway, members: list[Any], candidates: list[Any]
    ) -> list[str]:
        """The hosts for an HA router whose gateway is not tied to one segment, or not yet."""
        ids = list({agent["id"] for agent in (*members, *candidates)})
        by_load = plugin.get_l3_agents_ordered_by_num_routers(context, ids)
        hosts, present = [agent["host"] for agent in by_load], {agent["host"] for agent in members}
        if gateway.awaits_its_segment:
            return routers.interchangeable(gateway.reach, hosts, present, self.max_ha_agents)
        # Members that were chosen before the router had its gateway may be in one rack.
        # Standbys give way until the gateway is bound.
        active = plugin.get_active_host_for_ha_router(context, gateway.port.device_id)
        return routers.spread(
            self._failure_domains(gateway, by_load),
            sorted(hosts, key=lambda host: host not in present),
            present if gateway.port.host else present & {active},
            self.max_ha_agents and max(self.max_ha_agents, len(present)),
        )

    def _make_room(
        self, plugin: Any, context: Any, router_id: str, gateway: _Gateway, offered: list[Any] | None
    ) -> list[Any]:
        """Take the router off the hosts that cannot serve it, and return the agents to schedule it among."""
        router = plugin.get_router(context, router_id)
        members = plugin.get_l3_agents_hosting_routers(context, [router_id])
        right = gateway.reaching(members)
        if members and right == members and not router.get("ha"):
            return []
        # For a router that has a host, Neutron offers candidates only if it is HA.
        candidates = gateway.reaching(
            offered or self._get_candidates(plugin, context, {**router, "ha": True})
        )
        if router.get("ha") and (gateway.awaits_its_segment or gateway.fits_any_segment):
            hosts = self._choose_members(plugin, context, gateway, right, candidates)
            right = [agent for agent in right if agent["host"] in hosts]
            candidates = [agent for agent in candidates if agent["host"] in hosts]

        staying = {agent["host"] for agent in right}
        if not right and not candidates:
            if not offered:
                LOG.warning("No live L3 agent's host can take router %s: %s", router_id, gateway.need)
            # Where the gateway is bound it may well be working. Anywhere else, the attempt
            # to bind it would fail the agent's whole batch of routers.
            if gateway.port.fixed_ips and gateway.port.host:
                staying.add(gateway.port.host)
        for agent in members:
            if agent["host"] not in staying:
                is_crowded = gateway.fits_any_segment and gateway.reaching([agent])
                reason = "its members are being spread" if is_crowded else gateway.need
                LOG.info("Taking router %s off %s: %s", router_id, agent["host"], reason)
                try:
                    plugin.remove_router_from_l3_agent(context, agent["id"], router_id)
                except exceptions.NeutronException as error:
                    # The caller may have other routers to schedule.
                    LOG.warning("Cannot take router %s off %s: %s", router_id, agent["host"], error)
        # Neutron would choose the members again, and so never fill a vacant place.
        return [agent for agent in candidates if agent["host"] not in staying]


class AZSegmentScheduler(SegmentScheduler, l3_agent_scheduler.AZLeastRoutersScheduler):
    """A `SegmentScheduler` that honours zone hints, and spreads an HA router over zones."""

    def _failure_domains(self, gateway: _Gateway, agents: list[Any]) -> list[routers.Reach]:
        return [{agent["host"]: frozenset([agent["availability_zone"]]) for agent in agents}, gateway.reach]
