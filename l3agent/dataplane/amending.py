"""Writes an amendment. It reads only what that names, and leaves every doubt to a pass."""

from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.linux import addresses, links, neighbours, routes, rules, without_ipv6
from l3agent.dataplane.linux.links import Links
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.state.amendment import Amendment
from l3agent.state.namespace import FipLink
from l3agent.state.network import Layout, NeighbourEntry, ProxiedAddress


def _devices(netlink: Netlink, layout: Layout, dropped: tuple[NeighbourEntry, ...] = ()) -> Links:
    names = {address.device for address in layout.addresses}
    names.update(entry.device for entry in layout.neighbours + dropped)
    names.update(hop.device for route in layout.routes for hop in route.hops)
    return links.read_some(netlink, names)


def _settle_neighbours(
    attempt: NamespacePass, netlink: Netlink, devices: Links, amendment: Amendment
) -> None:
    named = amendment.added.neighbours + amendment.dropped
    off = without_ipv6.devices(netlink, devices) if any(entry.ip.version == 6 for entry in named) else set()
    present = neighbours.read_some(netlink, ((devices[entry.device].ifindex, entry.ip) for entry in named))
    wanted = without_ipv6.layout(amendment.added, off)
    for changes in neighbours.plan(netlink, devices, present, wanted.neighbours, wanted.open_neighbours):
        attempt.require(changes)


def _add_to_share(drivers: Drivers, attempt: NamespacePass, share: FipLink) -> None:
    with drivers.fip_lock.shared(), drivers.netlink(share.namespace) as far:
        attempt.require(routes.plan(far, _devices(far, share.layout), (), share.layout.routes)[0])
    name = attempt.namespace
    drivers.announced[name] = drivers.announced.get(name, frozenset()).union(share.announced)
    drivers.announcer.announce(name, share.namespace, share.announced)


def amend(drivers: Drivers, attempt: NamespacePass, amendment: Amendment) -> None:
    """In the order of a pass: NAT, the way to it, and then the connections that began without."""
    name, added, netfilter = amendment.name, amendment.added, drivers.netfilter
    with drivers.netlink(name) as netlink, netlink.entered() as inside:
        devices = _devices(netlink, added, amendment.dropped)
        if amendment.floating:
            attempt.require(netfilter.plan_more(inside, amendment.floating))
        attempt.require(addresses.plan(netlink, devices, (), added.addresses))
        _settle_neighbours(attempt, netlink, devices, amendment)
        attempt.require(routes.plan(netlink, devices, (), added.routes)[0])
        if added.rules:
            attempt.require(rules.plan(netlink, rules.read(netlink), added.rules)[0])
        if amendment.fip_link:
            _add_to_share(drivers, attempt, amendment.fip_link)
        drivers.announcer.announce(name, name, [ProxiedAddress(a.device, a.cidr.ip) for a in added.addresses])
        if amendment.floating:
            attempt.require(netfilter.plan_late(inside))
    attempt.refused = netfilter.left_out(name)
