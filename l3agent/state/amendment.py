"""A small change to a namespace that is known to be right, which can be written without reading it whole."""

from msgspec.structs import replace

from l3agent.model.namespace_id import NamespaceId
from l3agent.model.sequences import gone_and_new
from l3agent.model.values import Value
from l3agent.state.namespace import FipLink, Namespace
from l3agent.state.nat import FloatingNat
from l3agent.state.network import Layout, NeighbourEntry


class Amendment(Value, frozen=True):
    """New floating IPs and IPv4 routes, and neighbours that come or go. All else takes a pass."""

    name: NamespaceId
    added: Layout
    dropped: tuple[NeighbourEntry, ...] = ()
    floating: tuple[FloatingNat, ...] = ()
    # With only what is added to the router's share of `fip-`.
    fip_link: FipLink | None = None


def _frame(wanted: Namespace) -> Namespace:
    """What no amendment can change."""

    def bare(layout: Layout) -> Layout:
        return replace(layout, addresses=(), routes=(), rules=(), neighbours=())

    link = wanted.fip_link
    return replace(
        wanted,
        layout=bare(wanted.layout),
        nat=replace(wanted.nat, floating=()),
        fip_link=link and replace(link, layout=replace(link.layout, routes=()), announced=()),
    )


def between(applied: Namespace, wanted: Namespace) -> Amendment | None:
    # keepalived and strongSwan have their own part in each change.
    if wanted.vrrp or wanted.tunnels or wanted.fip_link_unknown or _frame(applied) != _frame(wanted):
        return None
    old, new = applied.layout, wanted.layout
    dropped, neighbours = gone_and_new(old.neighbours, new.neighbours)
    lost_addresses, addresses = gone_and_new(old.addresses, new.addresses)
    lost_routes, routes = gone_and_new(old.routes, new.routes)
    lost_rules, rules = gone_and_new(old.rules, new.rules)
    lost_floating, floating = gone_and_new(applied.nat.floating, wanted.nat.floating)
    share = None
    if applied.fip_link and (link := wanted.fip_link) and link != applied.fip_link:
        lost_inbound, inbound = gone_and_new(applied.fip_link.layout.routes, link.layout.routes)
        lost_announced, announced = gone_and_new(applied.fip_link.announced, link.announced)
        if lost_inbound or lost_announced:
            return None
        share = replace(link, layout=Layout(routes=inbound), announced=announced)
    if (
        any((lost_addresses, lost_routes, lost_rules, lost_floating))
        or any(address.cidr.version == 6 or address.cidr.host_bits for address in addresses)
        or any(route.destination.version == 6 for route in routes + (share.layout.routes if share else ()))
        or any(rule.version == 6 for rule in rules)
        or any(entry.mac is None for entry in dropped + neighbours)
        or not any((dropped, neighbours, addresses, routes, rules, floating, share))
    ):
        return None
    added = Layout(addresses, routes, rules, neighbours, new.open_neighbours)
    return Amendment(wanted.name, added, dropped, floating, share)
