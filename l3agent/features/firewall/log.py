"""`fwaas_v2_log`: a line for the packets that a firewall group accepts or drops."""

import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

from l3agent.features.feature import Context, Feature, Sample, Series, ServiceRow
from l3agent.features.firewall import groups, table
from l3agent.features.firewall.groups import Firewalls, FirewallSettings, Group
from l3agent.features.network_log import NetworkLog, NetworkLogSettings, line_counts
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.parsing import VersionedObject, parse_objects
from l3agent.model.router import Router, RouterInfo
from l3agent.model.values import FeatureValue, Resource, Tagged, Text, Value
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.transport import Topic
from l3agent.state.diagnostics import Finding, KernelNeed
from l3agent.state.feature_table import FilterChain, TablePart

_ICMP = {socket.IPPROTO_ICMP: "icmp(code={1},type={0})", socket.IPPROTO_ICMPV6: "icmpv6(code={1},type_={0})"}
_WITH_PORTS = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp", socket.IPPROTO_SCTP: "sctp", 33: "dccp"}
_IPV4, _IPV6 = struct.Struct("!BxH2xHBB2x4s4s"), struct.Struct("!4xHBB16s16s")
_FRAGMENT_OFFSET = 0x1FFF
NAME, EXTENSION = "firewall_log", "fwaas_v2_log"
# The NFLOG group that the driver reads. A reader of the stock agent's may still have 0.
LOG_GROUP = 1303


def _transport(protocol: int, rest: bytes) -> str:
    if protocol in _ICMP and len(rest) >= 2:
        return _ICMP[protocol].format(*rest)
    if protocol in _WITH_PORTS and len(rest) >= 4:
        source, destination = struct.unpack_from("!HH", rest)
        bits = f"bits={rest[13] & 0x3F}," if protocol == socket.IPPROTO_TCP and len(rest) > 13 else ""
        return f"{_WITH_PORTS[protocol]}({bits}dst_port={destination},src_port={source})"
    return ""


def describe_packet(head: bytes) -> str:
    """A packet's headers as text, under the names that the stock agent's lines have for the fields."""
    if len(head) >= _IPV4.size and head[0] >> 4 == 4:
        first, length, fragment, ttl, protocol, *ends = _IPV4.unpack_from(head)
        source, destination = map(socket.inet_ntoa, ends)
        rest = b"" if fragment & _FRAGMENT_OFFSET else head[(first & 0xF) * 4 :]
        fields = f"dst='{destination}',proto={protocol},src='{source}',total_length={length},ttl={ttl}"
        return f"ipv4({fields}){_transport(protocol, rest)}"
    if len(head) >= _IPV6.size and head[0] >> 4 == 6:
        length, protocol, hops, *ends = _IPV6.unpack_from(head)
        source, destination = (socket.inet_ntop(socket.AF_INET6, end) for end in ends)
        fields = f"dst='{destination}',hop_limit={hops},nxt={protocol},payload_length={length},src='{source}'"
        return f"ipv6({fields}){_transport(protocol, head[_IPV6.size :])}"
    return "unknown()"


class LogsPackets(FeatureValue, frozen=True):
    """Rules in the namespace log to `LOG_GROUP`."""


class LoggedPacket(Value, frozen=True):
    # The rule's.
    prefix: str
    # From the IP header on.
    head: bytes
    time: float


class LoggedPackets(FeatureValue, frozen=True):
    namespace: NamespaceId
    packets: tuple[LoggedPacket, ...]
    lost: int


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
    place: table.Place, firewalls: Firewalls, logs: Logs, settings: NetworkLogSettings
) -> Iterator[TablePart]:
    limit = f"limit rate {settings.rate}/second burst {settings.burst} packets"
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
    extensions = (EXTENSION,)
    settings_classes = (NetworkLogSettings,)
    driver = "l3agent.features.firewall.driver:PacketLogDriver"
    log: NetworkLog | None = None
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

    def is_on(self) -> bool:
        return super().is_on() and FirewallSettings(self.conf).enabled

    def start(self, context: Context) -> None:
        self._info_of = context.info_of
        self.log = NetworkLog(context.loop, "packet log", NetworkLogSettings(self.conf))

    def heard(self, message: Tagged) -> None:
        if isinstance(message, LoggedPackets) and self.log:
            info, packets = self._info_of(message.namespace), message.packets
            is_queued = info and self.log.add(((self._line(info, p), p.time) for p in packets), len(packets))
            self.log.count_lost(message.lost + (0 if is_queued else len(packets)))

    def metrics(self, rows: Sequence[tuple[str, ServiceRow]], samples: Sequence[Sample]) -> Iterator[Series]:
        yield line_counts("network_log", self.log)

    def kernel_needs(self) -> Iterator[KernelNeed]:
        yield KernelNeed.of_rule(
            "packet logs", "limit rate 1/second log group 1", "nft_log and nfnetlink_log"
        )

    def doctor(self, server: PluginApi | None) -> Iterable[Finding]:
        return NetworkLogSettings(self.conf).doctor() if self.is_on() and not server else ()

    def _line(self, info: RouterInfo, packet: LoggedPacket) -> str | None:
        action, _, port = packet.prefix.partition("_")
        group = info.features.get(groups.NAME, Firewalls()).group_of(port)
        if group is None:
            return None
        ids = [log.id for log in info.features.get(NAME, ()) if log.covers(port, group, action)]
        return (
            f"action={action}, project_id={group.project_id}, log_resource_ids={ids}, port={port}, "
            f"pkt={describe_packet(packet.head)}"
        )
