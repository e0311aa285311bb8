"""Compares what Neutron, Nova and Placement hold, and makes the last two follow Neutron."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from l3agent.errors import L3AgentError, one_line
from l3agent.segments.decision import decide, fits_any_segment
from l3agent.segments.model import ROUTER_GATEWAY, InstancePort, RoutedNetwork, Segment, published_name
from l3agent.segments.nova_apis import Aggregate
from l3agent.segments.snapshot import Cloud, FloatingIps, Snapshot, Wiring

Severity = Literal["error", "warning", "note"]
NEARLY_FULL_PERCENT = 90
# Without these, none of the segment's other repairs makes sense.
_FOUNDATIONS = ("missing-provider", "missing-aggregate")


class SegmentFinding(Struct, frozen=True):
    # docs/reference/routed-networks.md lists them.
    kind: str
    severity: Severity
    segment_id: str | None
    # The host, port, router, floating IP or aggregate concerned.
    subject: str | None
    detail: str
    # What `sync` does about it.
    repair: str | None = None


def audit(snapshot: Snapshot, nearly_full_percent: float = NEARLY_FULL_PERCENT) -> list[SegmentFinding]:
    """A segment's findings come in the order in which they can be repaired."""
    findings: list[SegmentFinding] = []
    if unread := snapshot.unread:
        detail = f"Nova and Placement were not compared: {unread.reason}"
        findings.append(
            SegmentFinding("not-checked", "note" if unread.absent else "warning", None, None, detail)
        )
    for segment in sorted(snapshot.wiring.segments.values(), key=lambda each: (each.network_id, each.id)):
        network = snapshot.wiring.networks[segment.network_id]
        if segment.physical_network or network.subnets_by_segment().get(segment.id):
            findings += (
                _no_hosts(snapshot.wiring, segment, "error")
                if unread
                else _publication(snapshot, segment, network)
            )
            findings += _fullness(segment, network, nearly_full_percent)
    for port in snapshot.ports:
        if port.device_owner == ROUTER_GATEWAY:
            findings += _router_placement(snapshot, port)
        else:
            findings += _port_placement(snapshot.wiring, port)
    if snapshot.floating_ips:
        findings += _floating_ips(snapshot.floating_ips)
    return [*findings, *_left_overs(snapshot)]


def _publication(snapshot: Snapshot, segment: Segment, network: RoutedNetwork) -> Iterator[SegmentFinding]:
    id, published = segment.id, snapshot.published
    subnets = network.subnets_by_segment().get(id, [])
    aggregate = published.own_aggregate(id)
    linked = published.linked.get(id)
    # Only a port that wants no address can use a segment without subnets.
    severity: Severity = "error" if subnets else "note"
    if linked is None:
        detail = "Placement has no resource provider for the segment"
        if not any(subnet.ip_version == 4 for subnet in subnets):
            detail += "; Neutron makes one only for a segment with an IPv4 subnet"
        yield SegmentFinding("missing-provider", severity, id, None, detail, "create the resource provider")
    if aggregate is None:
        detail = f"Nova has no aggregate named '{published_name(id)}'"
        yield SegmentFinding("missing-aggregate", severity, id, None, detail, "create the aggregate")
    yield from _hosts(snapshot, segment, severity)
    if aggregate is None or aggregate.uuid not in (linked or ()):
        detail = "the segment's resource provider is not in its aggregate"
        yield SegmentFinding("missing-link", severity, id, None, detail, "put the provider in the aggregate")
    for uuid in sorted((linked or set()) - {aggregate.uuid if aggregate else ""}):
        if uuid not in published.aggregate_names and published.members.get(uuid, set()) <= {id}:
            detail = "the segment's resource provider is in an aggregate that is gone"
            yield SegmentFinding("dead-link", "warning", id, uuid, detail, "take the provider out of it")
        else:
            detail = "the segment's provider is also in this aggregate, which Neutron may take for its own"
            yield SegmentFinding("foreign-aggregate", "note", id, uuid, detail)
    if id not in snapshot.inventoried:
        detail = "the segment has no IPV4_ADDRESS inventory, so Neutron's updates of it fail"
        severity = "note" if severity == "note" else "warning"
        yield SegmentFinding("missing-inventory", severity, id, None, detail, "create the inventory")


def _no_hosts(wiring: Wiring, segment: Segment, missing: Severity) -> Iterator[SegmentFinding]:
    if not wiring.hosts_on(segment):
        detail = f"no host's agent maps the physical network {segment.physical_network}"
        yield SegmentFinding("no-hosts", "note" if missing == "note" else "warning", segment.id, None, detail)


def _hosts(snapshot: Snapshot, segment: Segment, missing: Severity) -> Iterator[SegmentFinding]:
    id, wiring, published = segment.id, snapshot.wiring, snapshot.published
    aggregate = published.own_aggregate(id)
    in_nova = aggregate.hosts if aggregate else frozenset()
    in_placement = published.members.get(aggregate.uuid, set()) if aggregate else set()
    mapped = wiring.hosts_on(segment)
    yield from _no_hosts(wiring, segment, missing)
    for host in sorted(mapped | in_nova | published.nodes.keys()):
        # A node that has not yet reported to Placement cannot be put in an aggregate there.
        nodes = {node for node in published.nodes.get(host, ()) if node in published.providers}
        if host in mapped and host not in published.nodes:
            detail = (
                "it reaches the segment but is no compute host, which can make Neutron's updates of Nova fail"
            )
            yield SegmentFinding("not-a-compute", "note", id, host, detail)
        elif host in mapped and host not in in_nova:
            detail = "it reaches the segment but is not in its Nova aggregate"
            yield SegmentFinding("host-missing-in-nova", missing, id, host, detail, "add it to the aggregate")
        elif host in mapped:
            if nodes - in_placement:
                detail = "it is in the segment's aggregate in Nova, but not in Placement"
                yield SegmentFinding(
                    "host-missing-in-placement", missing, id, host, detail, "add it in Placement"
                )
        elif host not in wiring.physical_networks:
            # An agent's record can be missing for a while. That is no reason to take its host away.
            if host in in_nova or nodes & in_placement:
                detail = "it is in the segment's aggregate, but no Neutron agent says what it reaches"
                yield SegmentFinding("unknown-host", "warning", id, host, detail)
        elif host in in_nova:
            detail = "it is in the segment's Nova aggregate but does not reach the segment"
            yield SegmentFinding(
                "host-extra-in-nova", "error", id, host, detail, "remove it from the aggregate"
            )
        elif nodes & in_placement:
            detail = "it is in the segment's aggregate in Placement but does not reach the segment"
            yield SegmentFinding(
                "host-extra-in-placement", "error", id, host, detail, "remove it in Placement"
            )


def _fullness(segment: Segment, network: RoutedNetwork, percent: float) -> Iterator[SegmentFinding]:
    """Subnets for different kinds of port cannot stand in for each other, so each kind is counted apart."""
    groups: dict[tuple[int, tuple[str, ...]], tuple[int, int]] = {}
    for subnet in network.subnets_by_segment().get(segment.id, []):
        if subnet.pool_size and not subnet.stateless and subnet.id in network.free:
            key = subnet.ip_version, tuple(sorted(subnet.service_types))
            total, free = groups.get(key, (0, 0))
            groups[key] = total + subnet.pool_size, free + network.free[subnet.id]
    for (version, owners), (total, free) in sorted(groups.items()):
        if (total - free) * 100 >= total * percent:
            detail = f"{free} of {total} IPv{version} addresses are free" + (
                f" for {', '.join(owners)}" * bool(owners)
            )
            yield SegmentFinding("nearly-full", "warning", segment.id, None, detail)


def _port_placement(wiring: Wiring, port: InstancePort) -> Iterator[SegmentFinding]:
    if port.fixed_ips and port.host and port.host in wiring.physical_networks:
        decision = decide([port.as_nic(port.device_owner)], wiring.networks)
        for requirement in decision.unmet(wiring.reached_by(port.host)):
            # Without segments, the port's subnet is newer than the snapshot's.
            for segment_id in requirement.segments:
                owner = f"{port.device_owner} {port.device_id}".strip() or "no device"
                detail = f"the port ({owner}) is bound to {port.host}, which does not reach the segment"
                yield SegmentFinding("misplaced-port", "error", segment_id, port.id, detail)


def _router_placement(snapshot: Snapshot, gateway: InstancePort) -> Iterator[SegmentFinding]:
    wiring, router = snapshot.wiring, gateway.device_id
    hosts = snapshot.router_hosts.get(router, ())
    if not hosts and any(agent.agent_type == "L3 agent" for agent in wiring.agents):
        yield SegmentFinding("unplaced-router", "warning", None, router, "no L3 agent hosts the router")
    nic = gateway.as_nic(ROUTER_GATEWAY)
    decision = decide([nic], wiring.networks)
    for host in hosts:
        for requirement in decision.unmet(wiring.reached_by(host)):
            if gateway.fixed_ips and fits_any_segment(nic, wiring.networks[nic.network_id]):
                detail = f"the router is on {host}, which reaches no segment of its gateway's network"
                yield SegmentFinding("misplaced-router", "error", None, router, detail)
            elif gateway.fixed_ips and requirement.segments:
                detail = f"the router is on {host}, which does not reach its gateway's segment"
                yield SegmentFinding("misplaced-router", "error", requirement.segments[0], router, detail)
            elif not gateway.fixed_ips:
                detail = (
                    f"the router is on {host}, which reaches no segment that can give its gateway an address"
                )
                yield SegmentFinding("misplaced-router", "error", None, router, detail)


def _floating_ips(floating: FloatingIps) -> Iterator[SegmentFinding]:
    for ip in floating.ips:
        if hosts := floating.unserved_on(ip):
            held = f"{ip.floating_ip_address} is held on {', '.join(hosts)}"
            if segment_id := floating.segment_ids[ip.id]:
                detail = f"{held}, off its segment, and no L3 agent there announces the network"
                yield SegmentFinding("dead-floating-ip", "error", segment_id, ip.id, detail)
            else:
                detail = f"{held}, where no L3 agent announces it, so another BGP speaker must"
                yield SegmentFinding("unannounced-floating-ip", "note", None, ip.id, detail)


def _left_overs(snapshot: Snapshot) -> Iterator[SegmentFinding]:
    """Never deleted by `sync`: they may be those of another Neutron that shares this Nova."""
    if snapshot.all_segments is None:
        return
    prefix = published_name("")
    published = snapshot.published
    for what, names in (("resource provider", published.providers), ("aggregate", published.aggregate_names)):
        for uuid, name in sorted(names.items()):
            segment_id = name.removeprefix(prefix)
            if name.startswith(prefix) and segment_id not in snapshot.all_segments:
                detail = f"this {what} is of a segment that Neutron does not have"
                yield SegmentFinding("left-over", "note", segment_id, uuid, detail)


def repair(
    cloud: Cloud, snapshot: Snapshot, findings: Iterable[SegmentFinding]
) -> Iterator[tuple[SegmentFinding, str | None]]:
    """Carry out each repair, and yield it with its error, if any. A failure stops no other segment."""
    repairer = _Repairer(cloud, snapshot)
    abandoned = set()
    for finding in findings:
        if finding.segment_id in abandoned:
            yield finding, "not tried, as the segment has no provider or aggregate"
            continue
        try:
            repairer.apply(finding)
        except L3AgentError as error:
            if finding.kind in _FOUNDATIONS:
                abandoned.add(finding.segment_id)
            yield finding, one_line(error)
        else:
            yield finding, None


def address_inventory(snapshot: Snapshot, segment_id: str) -> tuple[int, int]:
    """The total and the reserved count that Neutron would have arrived at, and goes on adjusting."""
    network = snapshot.wiring.networks[snapshot.wiring.segments[segment_id].network_id]
    subnets = [s for s in network.subnets_by_segment()[segment_id] if s.ip_version == 4 and s.pool_size]
    if not subnets:
        # Neutron needs an inventory to add a first IPv4 subnet to, and Placement a total of at least one.
        return 1, 1
    ids = {subnet.id for subnet in subnets}
    counted = (
        port for port in snapshot.ports if not port.device_owner.startswith(("compute:", "network:dhcp"))
    )
    gateways = sum(bool(subnet.gateway_ip) for subnet in subnets)
    total = gateways + sum(subnet.pool_size for subnet in subnets)
    reserved = gateways + sum(bool(subnet.enable_dhcp) for subnet in subnets)
    reserved += sum(ip.subnet_id in ids for port in counted for ip in port.fixed_ips)
    return total, min(reserved, total)


class _Repairer:
    def __init__(self, cloud: Cloud, snapshot: Snapshot) -> None:
        self._cloud = cloud
        self._snapshot = snapshot
        self._created: dict[str, Aggregate] = {}

    def apply(self, finding: SegmentFinding) -> None:
        compute, placement = self._cloud.compute, self._cloud.placement
        segment_id, subject = finding.segment_id or "", finding.subject or ""
        match finding.kind:
            case "missing-provider":
                placement.create_provider(segment_id, published_name(segment_id))
            case "missing-aggregate":
                self._created[segment_id] = compute.create_aggregate(published_name(segment_id))
            case "host-missing-in-nova":
                compute.add_host(self._aggregate(segment_id), subject)
                # Nova passes the change on to Placement too, but keeps quiet if that fails.
                self._place(subject, segment_id, member=True)
            case "host-extra-in-nova":
                compute.remove_host(self._aggregate(segment_id), subject)
                self._place(subject, segment_id, member=False)
            case "host-missing-in-placement":
                self._place(subject, segment_id, member=True)
            case "host-extra-in-placement":
                self._place(subject, segment_id, member=False)
            case "missing-link":
                self._set_membership(segment_id, self._aggregate(segment_id).uuid, member=True)
            case "dead-link":
                self._set_membership(segment_id, subject, member=False)
            case "missing-inventory":
                placement.add_address_inventory(segment_id, *address_inventory(self._snapshot, segment_id))
            case _:
                raise ValueError(f"{finding.kind} has no repair")

    def _aggregate(self, segment_id: str) -> Aggregate:
        return self._snapshot.published.own_aggregate(segment_id) or self._created[segment_id]

    def _place(self, host: str, segment_id: str, member: bool) -> None:
        published = self._snapshot.published
        for node in published.nodes.get(host, ()):
            if node in published.providers:
                self._set_membership(node, self._aggregate(segment_id).uuid, member)

    def _set_membership(self, provider: str, uuid: str, member: bool) -> None:
        self._cloud.placement.change_aggregates(
            provider, lambda now: now | {uuid} if member else now - {uuid}
        )
