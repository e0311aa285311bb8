"""`l3agent bindings`: where a router's components are and why, by the rules of `server.placement`."""

import collections
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from l3agent.cli import arguments as cloud
from l3agent.cli import output, schedule
from l3agent.cli.arguments import new_parser
from l3agent.cli.schedule import Resource, agent_state, has_plugin, l3_agents
from l3agent.errors import L3AgentError
from l3agent.model import agent_modes, component_protocol
from l3agent.model.components import ComponentType

_DVR_INTERFACE = "network:router_interface_distributed"
_ROUTER_OWNERS = (
    _DVR_INTERFACE,
    "network:router_interface",
    "network:ha_router_replicated_interface",
    "network:router_gateway",
)
# Keeps a URL well below the usual limit of 8 KB.
_IDS_PER_REQUEST = 80
FOUND_FAULTS = 1


@dataclass(frozen=True)
class HostedComponent:
    host: str
    component: str
    agent_state: str
    reasons: list[str]


@dataclass(frozen=True)
class RouterPlacement:
    router_id: str
    name: str
    kind: str
    plugin: bool
    components: list[HostedComponent]
    notes: list[str]


def explain(network: Any, name_or_id: str) -> RouterPlacement:
    router = network.find_router(name_or_id) if name_or_id else None
    if router is None:
        raise L3AgentError(f"no router has the name or id {name_or_id!r}")
    agents = {agent.host: agent for agent in l3_agents(network)}
    plugin = has_plugin(network)
    notes = [] if router.is_admin_state_up else ["the router is disabled, so no host builds it now"]
    reasons: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for agent in network.routers_hosting_l3_agents(router):
        mode = schedule.mode(agent)
        if not agent_modes.may_be_bound(mode, router.is_distributed):
            notes.append(f"it is bound to {agent.host}, which is in {mode} mode: see --audit")
            continue
        component = ComponentType.CENTRALIZED.value if router.is_distributed else "legacy"
        state = f", {schedule.member_state(router.id, agent)}" if agent.ha_state else ""
        reasons[agent.host, component].append(f"scheduled{state}")
        if router.is_distributed and not (
            plugin and component_protocol.speaks_components(agent.configuration)
        ):
            reasons[agent.host, ComponentType.DISTRIBUTED.value].append(
                "the classic protocol builds both parts"
            )
    if not reasons:
        notes.append("it is not scheduled to any agent that can serve it")
    if router.is_distributed:
        for host, reason in _distributed_reasons(network, router.id):
            if host in agents and agent_modes.takes_distributed(schedule.mode(agents[host])):
                reasons[host, ComponentType.DISTRIBUTED.value].append(reason)
    components = [
        HostedComponent(host, component, agent_state(agents[host]), why)
        for (host, component), why in sorted(reasons.items())
    ]
    notes += (
        f"the agent on {host} has yet to notice the plugin, and may have more than this"
        for host in sorted({host for host, _ in reasons})
        if plugin and component_protocol.has_yet_to_notice_plugin(agents[host].configuration)
    )
    kind = ("DVR" if router.is_distributed else "legacy") + (" HA" if router.is_ha else "")
    return RouterPlacement(router.id, router.name, kind, plugin, components, notes)


def _ports(network: Any, key: str, values: Collection[str], **filters: object) -> list[Resource]:
    ordered = sorted(values)
    batches = (
        ordered[start : start + _IDS_PER_REQUEST] for start in range(0, len(ordered), _IDS_PER_REQUEST)
    )
    found = itertools.chain.from_iterable(network.ports(**{key: batch}, **filters) for batch in batches)
    return sorted(found, key=lambda port: port.id)


def _distributed_reasons(network: Any, router_id: str) -> Iterator[tuple[str, str]]:
    """Pairs of host and reason, the most direct first."""
    seen, routers = {router_id}, {router_id}
    for step in range(component_protocol.RELATED_STEPS + 1):
        interfaces = _ports(network, "device_id", routers, device_owner=_DVR_INTERFACE)
        served_by = {fixed["subnet_id"]: port.device_id for port in interfaces for fixed in port.fixed_ips}
        ports = _ports(network, "network_id", {port.network_id for port in interfaces})
        for port in filter(_is_serviceable, ports):
            behind = [
                served_by[each["subnet_id"]] for each in port.fixed_ips if each["subnet_id"] in served_by
            ]
            if behind:
                what = f"port {port.name or port.id} ({port.device_owner})"
                what += f" behind related router {behind[0]}" if step else ""
                yield port.binding_host_id, what
                if target := (port.binding_profile or {}).get("migrating_to"):
                    yield str(target), f"{what}, migrating here"
        routers = {port.device_id for port in ports if port.device_owner in _ROUTER_OWNERS} - seen
        seen |= routers
        if step == 0:
            yield from _bound_neighbours(network, routers)


def _bound_neighbours(network: Any, router_ids: Collection[str]) -> Iterator[tuple[str, str]]:
    for router_id in sorted(router_ids):
        # A port can claim a router that does not exist.
        if router := network.find_router(router_id):
            for agent in network.routers_hosting_l3_agents(router):
                if agent_modes.may_be_bound(schedule.mode(agent), router.is_distributed):
                    yield (
                        agent.host,
                        f"shares a network with router {router.name or router.id}, scheduled here",
                    )


def _is_serviceable(port: Resource) -> bool:
    owner: str = port.device_owner
    return owner.startswith("compute:") or owner in ("trunk:subport", "network:dhcp")


def main(argv: list[str]) -> int:
    parser = new_parser(
        "bindings",
        "Show which hosts have a router's components, and why; or check all stored bindings.\n"
        "It uses the REST API, as an administrator, and works with or without the server plugin.\n"
        "Exit status: 0, 1 while --audit or --repair leaves a fault, 2 trouble.",
        "l3agent bindings router1\n  l3agent bindings --audit",
        config=False,
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("router", nargs="?", metavar="ROUTER", help="a router's name or id")
    what.add_argument(
        "--audit", action="store_true", help="list the routers that are bound wrongly, or not served"
    )
    what.add_argument(
        "--hosts", action="store_true", help="count each network host's routers and active members"
    )
    parser.add_argument("--repair", action="store_true", help="move or schedule those, where that mends them")
    cloud.add_cloud_argument(parser)
    if "--repair" in argv:
        argv = ["--audit", *argv]
    arguments = parser.parse_args(argv)
    with cloud.connect(arguments.os_cloud) as connection:
        if arguments.audit:
            cloud_audit = schedule.Audit(connection.network)
            faults = cloud_audit.run(arguments.repair)
            _print_faults(faults, arguments.json, arguments.repair)
            if not arguments.json:
                print()
                _print_hosts(cloud_audit.fleet.hosts(), as_json=False)
            return 0 if all(fault.repaired for fault in faults) else FOUND_FAULTS
        if arguments.hosts:
            _print_hosts(schedule.Audit(connection.network).fleet.hosts(), arguments.json)
            return 0
        _print_placement(explain(connection.network, arguments.router), arguments.json)
    return 0


def _print_placement(placement: RouterPlacement, as_json: bool) -> None:
    if as_json:
        output.print_json(placement)
        return
    print(f"router {output.printable(placement.name)} ({placement.router_id}): {placement.kind}")
    if placement.components:
        rows = [(c.host, c.component, c.agent_state, _summary(c.reasons)) for c in placement.components]
        output.print_table(("HOST", "COMPONENT", "AGENT", "WHY"), rows)
    output.print_labelled("note:", placement.notes)


def _summary(reasons: list[str]) -> str:
    more = f" (and {len(reasons) - 1} more; see --json)" if len(reasons) > 1 else ""
    return reasons[0] + more


def _print_faults(faults: list[schedule.Fault], as_json: bool, repairing: bool) -> None:
    if as_json:
        output.print_json(faults)
    elif not faults:
        print("every router is bound rightly, and served")
    else:
        columns = 5 if repairing else 4
        rows = [(f.router_id, f.name, f.host, f.problem, f.outcome)[:columns] for f in faults]
        output.print_table(("ROUTER", "NAME", "HOST", "PROBLEM", "REPAIR")[:columns], rows)


def _print_hosts(hosts: list[schedule.HostRow], as_json: bool) -> None:
    if as_json:
        output.print_json(hosts)
        return
    rows = [
        (h.host, h.mode, h.agent_state, h.protocol, h.routers, h.active, h.standby, h.drained) for h in hosts
    ]
    output.print_table(("HOST", "MODE", "AGENT", "PROTOCOL", "ROUTERS", "ACTIVE", "STANDBY", "DRAINED"), rows)
    for host in (host for host in hosts if host.has_yet_to_notice_plugin):
        print(f"note: the agent on {output.printable(host.host)} has yet to notice the plugin")
