"""Make Nova and Placement follow Neutron."""

from collections.abc import Iterable, Iterator

from l3agent.errors import L3AgentError, one_line
from l3agent.segments.audit import SegmentFinding
from l3agent.segments.compute_api import Aggregate
from l3agent.segments.model import published_name
from l3agent.segments.snapshot import Cloud, Snapshot

# Without these, none of the segment's other repairs makes sense.
_FOUNDATIONS = ("missing-provider", "missing-aggregate")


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
    reserved = gateways + sum(subnet.enable_dhcp for subnet in subnets)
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
