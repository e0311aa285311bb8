"""`fwaas_v2`: firewall groups filter what a router forwards by its interfaces."""

import functools
from collections.abc import Container, Iterable, Iterator

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.config import services
from l3agent.features.feature import Feature, ServiceRow
from l3agent.features.firewall import log, server, table
from l3agent.features.firewall.groups import Firewalls, Group
from l3agent.model.components import ComponentType
from l3agent.model.router import Port, Router
from l3agent.routers import distributed
from l3agent.routers.component import RouterComponent
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.names import device_name
from l3agent.state.namespace import Namespace
from l3agent.state.outcome import Outcome

_NOT_ENFORCED = "with [l3agent] firewall_verdicts = stock, DVR routers are not filtered"


def where_verdicts_differ(router: Router, filtered_ports: Container[str]) -> str | None:
    """What `firewall_verdicts` decides for this router, if anything."""
    count = sum(port.id in filtered_ports for port in router.all_interfaces)
    if router.distributed and count:
        return "its firewall groups have no effect under stock, and filter north-south under full"
    if count > 1:
        return "between its filtered ports one allow is enough under stock, and both must allow under full"
    return None


def _share_a_subnet(one: Port, other: Port) -> bool:
    return not {ip.subnet_id for ip in one.fixed_ips}.isdisjoint(ip.subnet_id for ip in other.fixed_ips)


def _place(wanted: Namespace, router: Router) -> table.Place:
    if wanted.component is ComponentType.CENTRALIZED:
        prefix, devices = (
            "sg",
            {
                port.id: tuple(
                    device_name("sg", sg.id) for sg in router.snat_interfaces if _share_a_subnet(port, sg)
                )
                for port in router.all_interfaces
            },
        )
    else:
        prefix, devices = "qr", {port.id: (device_name("qr", port.id),) for port in router.all_interfaces}
    present = tuple(port.device for port in wanted.ports if port.device.startswith(prefix))
    return table.Place(prefix, router.distributed, devices, present)


def _status(group: Group, outcome: Outcome) -> str:
    if not group.has_ports:
        return str(constants.INACTIVE)
    failed = outcome.broken and any(not f.change or f.change.kind.startswith("nft") for f in outcome.failures)
    if group.objection or failed or any(item.id == group.id for item in outcome.refused):
        return str(constants.ERROR)
    return str(constants.ACTIVE if group.admin_state_up else constants.DOWN)


class FirewallFeature(Feature[Firewalls]):
    name = table.NAME
    extensions = (services.FIREWALL,)
    topics = (server.CASTS,)
    saved_as = Firewalls

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Firewalls | None
    ) -> Firewalls:
        """It asks port by port: the one other call describes every group of the cloud."""
        ports = tuple(port.id for port in router.all_interfaces)
        if current and current.ports == ports:
            return current
        found = Firewalls(ports)
        for group in current.groups if current else ():
            found = found.with_group(group)
        for port in ports:
            if not (current and port in current.ports) and not found.group_of(port):
                ask = functools.partial(server.group_of_port, calls.api, port)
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

    def extend(self, wanted: Namespace, component: RouterComponent, data: Firewalls | None) -> Namespace:
        router, verdicts = component.info.router, self.host.firewall_verdicts
        groups = [group for group in (data.groups if data else ()) if group.ports]
        if router.distributed and verdicts == "stock":
            return wanted.leaving_out(group.resource.left_out(_NOT_ENFORCED) for group in groups)
        is_known = data is not None and all(port.id in data.ports for port in router.all_interfaces)
        if (groups or not is_known) and not router.enable_ndp_proxy:
            # Answers arrive at the gateway, and a stateful filter must see both directions.
            wanted = distributed.with_ipv6_through_snat(wanted)
        place = _place(wanted, router)
        if data is None:
            return wanted.having(table.closed(place))
        logs = list(log.table_parts(place, data, component.info.features.get(log.NAME, ()), self.host))
        wanted = wanted.leaving_out(
            group.resource.left_out(f"its ports are closed: {group.objection}")
            for group in groups
            if group.objection
        )
        rules = table.render(place, data.ports, groups, verdicts, logs)
        return replace(wanted.having(rules), logs_packets=bool(logs))

    def statuses(self, data: Firewalls, outcome: Outcome) -> dict[str, str]:
        return {group.id: _status(group, outcome) for group in data.groups}

    def statuses_on_server(self, data: Firewalls) -> dict[str, str]:
        return {group.id: group.status for group in data.groups}

    def report(self, api: PluginApi, router_id: str, statuses: dict[str, str]) -> None:
        for group_id, status in statuses.items():
            server.set_status(api, group_id, status)

    def tend(self, api: PluginApi) -> None:
        """A group whose last cast was lost is on no router, and would stay locked for good."""
        for group in server.all_groups(api):
            if group.status == constants.PENDING_DELETE:
                server.confirm_deletion(api, group.id)
            elif group.status in server.PENDING and not group.has_ports:
                server.set_status(api, group.id, constants.INACTIVE)

    def describe(self, data: Firewalls, outcome: Outcome) -> Iterable[ServiceRow]:
        for group in (group for group in data.groups if group.ports):
            rules = f"{len(group.ingress)} ingress and {len(group.egress)} egress rules"
            detail = (
                f"{'closed' if group.is_closed else rules} on {', '.join(port[:11] for port in group.ports)}"
            )
            yield ServiceRow(
                group.resource.kind, group.id, str(group.name or ""), _status(group, outcome), detail
            )

    def advice(self, router: Router, data: Firewalls) -> Iterable[str]:
        difference = where_verdicts_differ(router, {port for group in data.groups for port in group.ports})
        return [f"firewall_verdicts is {self.host.firewall_verdicts}: {difference}"] if difference else []
