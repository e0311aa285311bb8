"""`fwaas_v2_log`: a line for the packets that a firewall group accepts or drops."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from l3agent.config import services
from l3agent.features.feature import Feature
from l3agent.features.firewall import headers, table
from l3agent.features.firewall.groups import Firewalls, Group
from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.left_out import Resource
from l3agent.model.objects import VersionedObject, parse_objects
from l3agent.model.router import Router
from l3agent.model.router_info import RouterInfo
from l3agent.model.values import Text
from l3agent.routers.component import RouterComponent
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.topics import Topic
from l3agent.state.dataplane import LoggedPacket
from l3agent.state.feature_table import LOG_GROUP, FilterChain, TablePart
from l3agent.state.namespace import Namespace

NAME = "firewall_log"


class Log(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "Log"
    resource_version: ClassVar[str] = "1.0"

    id: Text
    project_id: Text | None = None
    resource_id: Text | None = None
    target_id: Text | None = None
    event: Literal["ACCEPT", "DROP", "ALL"] = "ALL"
    enabled: bool = True

    def covers(self, port_id: str, group: Group, action: str) -> bool:
        if self.event not in (action, "ALL"):
            return False
        if self.target_id:
            return self.target_id == port_id
        return self.resource_id == group.id if self.resource_id else self.project_id == group.project_id


Logs = tuple[Log, ...]


def _pushed(arguments: dict[str, Any]) -> list[str]:
    logs = parse_objects(arguments.get("resource_list"), Log)
    return [log.target_id or log.resource_id or str(log.project_id) for log in logs]


def table_parts(
    place: table.Place, firewalls: Firewalls, logs: Logs, host: HostSettings
) -> Iterator[TablePart]:
    limit = f"limit rate {host.log_rate}/second burst {host.log_burst} packets"
    chains = {
        "ACCEPT": ((table.LOG_ACCEPTED, "oifname"), (table.LOG_ACCEPTED, "iifname")),
        "DROP": ((table.LOG_DROPPED["ingress"], "oifname"), (table.LOG_DROPPED["egress"], "iifname")),
    }
    for group in firewalls.groups:
        for port, action in ((port, action) for port in group.ports for action in chains):
            if first := next((log for log in logs if log.covers(port, group, action)), None):
                statement = f'{limit} log prefix "{action}_{port}" group {LOG_GROUP}'
                logging = tuple(
                    FilterChain(chain, (f'{side} "{device}" meta nfproto ipv{version} {statement}',))
                    for chain, side in chains[action]
                    for device in place.devices.get(port, ())
                    for version in (4, 6)
                )
                if logging:
                    yield TablePart(f"log {first.id}", logging, resource=Resource("firewall log", first.id))


class FirewallLogFeature(Feature[Logs]):
    """The firewall puts the rules into its own table."""

    name = NAME
    extensions = (services.FIREWALL_LOG,)
    topics = (Topic("neutron-vo-Log-1.0", "1.1", {"push": _pushed}, {"Log": "1.0"}, may_be_early=True),)
    saved_as = Logs

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Logs | None
    ) -> Logs:
        """One tuple serves the whole batch. Which of the logs count can change with any cast of a group."""
        if current is not None:
            return current
        return calls.once(
            NAME,
            lambda: tuple(
                log for log in calls.pull_all(Log, resource_type=["firewall_group"]) if log.enabled
            ),
        )

    def extend(self, wanted: Namespace, component: RouterComponent, data: Logs | None) -> Namespace:
        return wanted

    def log_line(self, info: RouterInfo, packet: LoggedPacket) -> str | None:
        action, _, port = packet.prefix.partition("_")
        group = info.features.get(table.NAME, Firewalls()).group_of(port)
        if group is None:
            return None
        ids = [log.id for log in info.features.get(NAME, ()) if log.covers(port, group, action)]
        return (
            f"action={action}, project_id={group.project_id}, log_resource_ids={ids}, port={port}, "
            f"pkt={headers.describe(packet.head)}"
        )
