"""`fwaas_v2`: firewall groups filter what a router forwards by its interfaces."""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.errors import ConfigError, L3AgentError, MalformedInput, ServerTimeout, one_line
from l3agent.features.feature import Decision, Feature, ServiceRow
from l3agent.features.firewall import hits, log, server, table
from l3agent.features.firewall.groups import NAME, Direction, Firewalls, FirewallSettings, Group, Verdicts
from l3agent.features.network_log import NetworkLogSettings
from l3agent.model import agent_modes
from l3agent.model.components import ComponentType
from l3agent.model.router import Port, Router, parse_router
from l3agent.routers import distributed
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.state.boundary import Crossing, Explanation
from l3agent.state.diagnostics import Finding, KernelNeed, Level, RuleHit
from l3agent.state.namespace import Namespace, Outcome
from l3agent.state.network import device_name
from l3agent.state.usage import Count, LiveConnection

_NOT_ENFORCED = "with [l3agent] firewall_verdicts = stock, DVR routers are not filtered"
_NO_GATEWAY = Explanation(
    "a DVR router without a gateway cannot match answers between hosts", "give it a gateway"
)
_ORDER = "Switch or upgrade all compute hosts before the host of its SNAT"
_CHANGE_THE_RULES = "have the project allow it in the group's policies"
_IF_IT_ANSWERS = "; if it is the answering half of an allowed connection, it only waits until its peer sends"


def where_verdicts_differ(router: Router, filtered_ports: Container[str]) -> str | None:
    """What `firewall_verdicts` decides for this router, if anything."""
    count = sum(port.id in filtered_ports for port in router.all_interfaces)
    if router.distributed and count:
        return "its firewall groups have no effect under stock, and are enforced under full. " + _ORDER
    if count > 1:
        return "between its filtered ports one allow is enough under stock, and both must allow under full"
    return None


def _share_a_subnet(one: Port, other: Port) -> bool:
    return not {ip.subnet_id for ip in one.fixed_ips}.isdisjoint(ip.subnet_id for ip in other.fixed_ips)


def _place(wanted: Namespace, router: Router) -> table.Place:
    prefix = "sg" if wanted.component is ComponentType.CENTRALIZED else "qr"

    def devices_for(port: Port) -> tuple[str, ...]:
        own = [port] if prefix == "qr" else (sg for sg in router.snat_interfaces if _share_a_subnet(port, sg))
        return tuple(device_name(prefix, each.id) for each in own)

    present = tuple(port.device for port in wanted.ports if port.device.startswith(prefix))
    return table.Place(prefix, {port.id: devices_for(port) for port in router.all_interfaces}, present)


def _status(group: Group, outcome: Outcome) -> str:
    if not group.has_ports:
        return str(constants.INACTIVE)
    failed = outcome.broken and any(not f.change or f.change.kind.startswith("nft") for f in outcome.failures)
    if failed or any(item.id == group.id for item in outcome.refused):
        return str(constants.ERROR)
    return str(constants.ACTIVE if group.admin_state_up else constants.DOWN)


def _refusing_group(
    groups: dict[Direction, Group], connection: LiveConnection, verdicts: Verdicts
) -> tuple[Group, Direction] | None:
    """The group whose policy stops a connection. `groups` has those of its destination and its source."""
    actions = {direction: group.action(direction, connection) for direction, group in groups.items()}
    refusing = [direction for direction, action in actions.items() if action != "allow"]
    if verdicts == "stock" and "allow" in actions.values():
        is_within = groups.get("ingress") is groups.get("egress") and actions["ingress"] == "allow"
        refusing = [] if is_within else [direction for direction in refusing if actions[direction]]
    return (groups[refusing[0]], refusing[0]) if refusing else None


class FirewallFeature(Feature[Firewalls]):
    name = NAME
    extensions = ("fwaas_v2",)
    replaces = ("neutron_fwaas", "fwaas")
    settings_classes = (FirewallSettings,)
    settings: FirewallSettings
    snapshot = server.SavedGroups()
    drop_reports = (hits.BY_A_RULE, hits.AT_A_CLOSED_PORT)
    topics = (server.CASTS, server.PLUGIN_CASTS)
    # Enabling or disabling a group sends no cast, and nor does a change to one that has no policy.
    poll_interval = 10.0
    saved_as = Firewalls

    def is_on(self) -> bool:
        return super().is_on() and self.settings.enabled

    def validate(self) -> None:
        driver = self.settings.driver
        if self.is_on() and driver.rpartition(".")[2] not in ("", "iptables_v2", "IptablesFwaasDriver"):
            raise ConfigError(
                f"[fwaas] driver: {driver} needs the stock agent", "keep that agent on this host"
            )
        if self.settings.enabled and not self.is_on() and log.EXTENSION in self.host.extensions:
            raise ConfigError(
                f"[agent] extensions: {log.EXTENSION} needs fwaas_v2", "add that, or remove this"
            )

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Firewalls | None
    ) -> Firewalls:
        """Ask for the groups port by port, as the one other call describes the whole cloud."""
        ports = tuple(port.id for port in router.all_interfaces)
        if current and current.ports == ports:
            return current
        found = Firewalls(ports)
        for group in current.groups if current else ():
            found = found.with_group(group)
        for port in ports:
            if not (current and port in current.ports) and not found.group_of(port):
                ask = functools.partial(server.group_of_port, calls, port)
                if answer := calls.once((self.name, port), ask):
                    found = found.with_group(replace(answer, ports=(port, *answer.ports)))
        return found

    def revise(self, router: Router, data: Firewalls, content: Group) -> Firewalls:
        known = {*data.ports, *content.ports}
        ports = tuple(port.id for port in router.all_interfaces if port.id in known)
        return replace(data, ports=ports).with_group(content)

    def refers_to(self, router: Router, data: Firewalls | None) -> Iterator[str]:
        yield from (port.id for port in router.all_interfaces)
        for group in data.groups if data else ():
            # A log can be for all groups of a project.
            yield from (group.id, str(group.project_id))

    def size(self, data: Firewalls) -> int:
        return sum(len(group.ingress) + len(group.egress) for group in data.groups)

    def _why_in_error(self, router: Router, group: Group) -> str | None:
        """Why a group cannot do on this router what its owner has asked for."""
        if router.distributed and self.settings.verdicts == "stock":
            return _NOT_ENFORCED
        if group.why_invalid:
            return f"its ports are closed: {group.why_invalid}"
        is_stateless = router.distributed and not router.gw_port and len(router.interfaces) > 1
        return ": ".join(_NO_GATEWAY) if is_stateless and group.admin_state_up else None

    def extend(self, wanted: Namespace, component: RouterComponent, data: Firewalls | None) -> Namespace:
        router, verdicts = component.info.router, self.settings.verdicts
        groups = [group for group in (data.groups if data else ()) if group.ports]
        wanted = wanted.leaving_out(
            group.resource.left_out(reason)
            for group in groups
            if (reason := self._why_in_error(router, group))
        )
        if router.distributed and verdicts == "stock":
            return wanted
        is_known = data is not None and all(port.id in data.ports for port in router.all_interfaces)
        needs_snat = component.type is ComponentType.DISTRIBUTED and (groups or not is_known)
        if needs_snat:
            wanted = distributed.with_marked_to_snat(wanted, router)
        if needs_snat and not router.enable_ndp_proxy:
            # Answers arrive at the gateway, and a stateful filter must see both directions.
            wanted = distributed.with_ipv6_through_snat(wanted)
        place = _place(wanted, router)
        if data is None:
            return wanted.with_feature_table(table.closed(place))
        filtered = {device for group in groups for device in place.devices_of(group)}
        redirect = table.east_west_part(wanted, router, filtered) if needs_snat else None
        logs = list(
            log.table_parts(
                place, data, component.info.features.get(log.NAME, ()), NetworkLogSettings(self.conf)
            )
        )
        rules = table.render(place, data.ports, groups, verdicts, logs, redirect)
        return (wanted.with_state(log.LogsPackets()) if logs else wanted).with_feature_table(rules)

    def statuses(self, data: Firewalls, outcome: Outcome) -> dict[str, str]:
        return {group.id: _status(group, outcome) for group in data.groups}

    def statuses_on_server(self, data: Firewalls) -> dict[str, str]:
        """The groups' statuses, but for ERROR: all hosts share one, and that may be another's."""
        return {group.id: group.status for group in data.groups if group.status != constants.ERROR}

    def report(self, api: PluginApi, router_id: str, statuses: dict[str, str]) -> None:
        for group_id, status in statuses.items():
            server.set_status(api, group_id, status)

    def poll(self, api: PluginApi) -> dict[str, Group]:
        """List all groups, by port. A network host also unlocks those whose last cast was lost."""
        groups = server.all_groups(api)
        for group in groups if agent_modes.takes_scheduled(self.host.mode) else ():
            if group.status == constants.PENDING_DELETE:
                server.confirm_deletion(api, group.id)
            elif group.status in server.PENDING and not group.has_ports:
                server.set_status(api, group.id, constants.INACTIVE)
        return server.groups_by_port(groups)

    def is_outdated(self, router: Router, data: Firewalls, answer: dict[str, Group]) -> bool:
        listed = {port: replace(answer[port], ports=()) for port in data.ports if port in answer}
        return listed != {port: replace(group, ports=()) for group in data.groups for port in group.ports}

    def refusal(
        self, wanted: Namespace, router: Router, data: Firewalls, crossing: Crossing
    ) -> Explanation | None:
        connection, incoming, outgoing = crossing
        verdicts = self.settings.verdicts
        if not data.groups or connection.is_expected or (router.distributed and verdicts == "stock"):
            return None
        is_one_way = wanted.component is ComponentType.DISTRIBUTED and not connection.is_answered
        is_east_west = incoming.startswith("qr-") and outgoing.startswith("qr-")
        if is_one_way and not is_east_west and not connection.is_translated:
            # The host that has `snat-` knows who opened it.
            return None
        place = _place(wanted, router)
        by_device = {device: group for group in data.groups for device in place.devices_of(group)}
        ends: dict[Direction, str] = {"ingress": outgoing, "egress": incoming}
        groups = {direction: by_device[device] for direction, device in ends.items() if device in by_device}
        if is_one_way and is_east_west and groups and not router.gw_port:
            return _NO_GATEWAY
        if not (found := _refusing_group(groups, connection, verdicts)):
            return None
        group, direction = found
        named = f"{group.id} ({group.name or 'no name'})"
        # Its other direction passes another host, so this may be the half that answers.
        remedy = _CHANGE_THE_RULES + (_IF_IT_ANSWERS if is_one_way and is_east_west else "")
        return Explanation(f"the {direction} policy of firewall group {named} does not allow it", remedy)

    def describe(self, data: Firewalls, outcome: Outcome) -> Iterable[ServiceRow]:
        for group in (group for group in data.groups if group.ports):
            rules = f"{len(group.ingress)} ingress and {len(group.egress)} egress rules"
            detail = (
                f"{'closed' if group.is_closed else rules} on {', '.join(port[:11] for port in group.ports)}"
            )
            yield ServiceRow(
                group.resource.kind, group.id, str(group.name or ""), _status(group, outcome), detail
            )

    def show(
        self,
        wanted: Namespace,
        component: RouterComponent,
        data: Firewalls | None,
        counters: Mapping[str, Count],
    ) -> Mapping[str, Any]:
        router = component.info.router
        if data is None or (router.distributed and self.settings.verdicts == "stock"):
            return {}
        here = filter(_place(wanted, router).devices_of, data.groups)
        return {"policies": [policy for group in here for policy in hits.policies(group, counters)]}

    def explain(
        self, wanted: Namespace, router: Router, data: Firewalls | None, hit: RuleHit, *, ends_it: bool
    ) -> Decision | None:
        return hits.decision(_place(wanted, router), data or Firewalls(), hit, ends_it=ends_it)

    def advice(self, router: Router, data: Firewalls) -> Iterable[str]:
        difference = where_verdicts_differ(router, {port for group in data.groups for port in group.ports})
        return [f"firewall_verdicts is {self.settings.verdicts}: {difference}"] if difference else []

    def kernel_needs(self) -> Iterator[KernelNeed]:
        yield KernelNeed.of_rule(
            "firewall rules", "ct mark 1 reject", "nft_reject_inet, on a kernel with conntrack marks"
        )

    def doctor(self, server: PluginApi | None) -> Iterator[Finding]:
        if server and self.is_on():
            yield from self._doctor_with(server)
        elif not server and super().is_on() and not self.settings.enabled:
            text = "[fwaas] enabled is off, so no firewall group has any effect"
            yield Finding("firewall", "warning", text, "turn it on, or remove the extension")

    def _doctor_with(self, api: PluginApi) -> Iterator[Finding]:
        try:
            filtered = {port for group in server.all_groups(api) for port in group.ports}
            routers = api.routers_for_preflight() if filtered else []
        except L3AgentError as error:
            # A large cloud may take longer over these calls than `doctor` waits.
            level: Level = "warning" if isinstance(error, ServerTimeout) else "error"
            yield Finding("firewall", level, one_line(error), "check the server's firewall_v2 plugin")
            return
        yield Finding("firewall", "ok", f"firewall_verdicts is {self.settings.verdicts}")
        for raw in routers:
            # `status` names a malformed router.
            with contextlib.suppress(MalformedInput):
                router = parse_router(raw)
                if difference := where_verdicts_differ(router, filtered):
                    text = f"router {router.id} ({router.name or 'no name'}): {difference}"
                    yield Finding(
                        "firewall", "warning", text, "tell its owner before you change firewall_verdicts"
                    )


FEATURES = (FirewallFeature, log.FirewallLogFeature)
