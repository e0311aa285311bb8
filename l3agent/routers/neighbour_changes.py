"""Revises a distributed component's wanted state for a few neighbours, without deciding on all again."""

from msgspec.structs import replace

from l3agent.model.left_out import LeftOut
from l3agent.model.sequences import gone_and_new, having, middles, without
from l3agent.model.values import IP
from l3agent.routers import boundary, screening
from l3agent.routers.distributed import DistributedDvrComponent
from l3agent.state.namespace import Namespace
from l3agent.state.network import NeighbourEntry

_FEW = 64


def _decided(
    component: DistributedDvrComponent, addresses: set[IP]
) -> tuple[tuple[NeighbourEntry, ...], list[LeftOut]]:
    """As if the subnets had no other addresses."""
    neighbours = {
        subnet: tuple(having(known, "ip_address", addresses))
        for subnet, known in component.info.neighbours.items()
    }
    router = replace(component.info.router, floating_ips=(), routes=())
    info, left_out = screening.screen(replace(component.info, router=router, neighbours=neighbours))
    return tuple(replace(component, info=info).neighbours()[0]), left_out


def revised(
    wanted: Namespace, before: DistributedDvrComponent, now: DistributedDvrComponent
) -> Namespace | None:
    """What `now` decides, but for the order of the neighbours. None if more than a few of them differ."""
    old, new = before.info.neighbours, now.info.neighbours
    if old.keys() != new.keys() or replace(before, info=replace(before.info, neighbours=new)) != now:
        return None
    changed = [entry for subnet in new for part in middles(old[subnet], new[subnet]) for entry in part]
    limit = boundary.neighbour_limit(now.info.neighbour_count)
    if len(changed) > _FEW or limit != wanted.nat.boundary.neighbour_limit:
        return None
    addresses = {entry.ip_address for entry in changed}
    (had, was_left_out), (has, is_left_out) = _decided(before, addresses), _decided(now, addresses)
    if was_left_out != is_left_out:
        return None
    gone, added = gone_and_new(had, has)
    entries = without(wanted.layout.neighbours, set(gone)) + added
    return replace(wanted, layout=replace(wanted.layout, neighbours=entries))
