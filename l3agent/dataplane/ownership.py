"""Which of a namespace's addresses, routes, rules and neighbours a job answers for, and how they are set."""

import dataclasses
import functools
from typing import ClassVar

from l3agent.dataplane.linux import addresses, neighbours, routes, rules, sysctls
from l3agent.dataplane.linux.links import Link, Links, read_index
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.state.namespace import Change
from l3agent.state.network import DEVICE, EXIT_TABLE, MAIN_TABLE, Address, Layout


@dataclasses.dataclass
class Ownership:
    """A router's own namespace, whole."""

    netlink: Netlink
    links: Links
    # It reads all addresses, and the routes of each table whose rules it reads.
    sees_all: ClassVar[bool] = True

    def devices(self) -> Links:
        return Links((name, link) for name, link in self.links.items() if DEVICE.fullmatch(name))

    def watched_devices(self) -> list[Link]:
        return [*self.devices().values(), *filter(None, [self.links.get("lo")])]

    def read_addresses(self) -> list[addresses.KernelAddress]:
        return addresses.read(self.netlink)

    def read_routes(self) -> list[routes.KernelRoute]:
        return routes.read(self.netlink)

    def read_rules(self) -> list[rules.KernelRule]:
        return rules.read(self.netlink)

    def read_neighbours(self) -> dict[neighbours.Key, str]:
        return neighbours.read(self.netlink)

    def plan_proxies(self, layout: Layout, present_routes: list[routes.KernelRoute]) -> list[Change]:
        if layout.ndp_proxies is None:
            return []
        present = neighbours.read_proxies(self.netlink)
        return neighbours.plan_proxies(self.netlink, self.devices(), present, layout.ndp_proxies)

    def plan_built_in_rules(self, present: list[rules.KernelRule]) -> list[Change]:
        versions = (4, 6) if sysctls.has_ipv6() else (4,)
        return rules.restore_built_in(self.netlink, present, versions) if self.links else []

    def settle(
        self,
        work: NamespacePass,
        layout: Layout,
        present_addresses: list[addresses.KernelAddress] | None = None,
        leave: Address | None = None,
    ) -> list[Change]:
        """Write the layout, and return the addresses, routes and proxies that were added.

        What is new goes in before what is old goes out, so that traffic always has a way.
        """
        netlink, devices = self.netlink, self.devices()
        if present_addresses is None:
            present_addresses = self.read_addresses()
        address_changes = addresses.plan(netlink, devices, present_addresses, layout.addresses, leave)
        work.run(address_changes)

        # These are read only now: a device takes routes and neighbours along with its addresses.
        present_routes, present_rules = self.read_routes(), self.read_rules()
        # The stock agent leaves an IPv6 route in a router without IPv6, and rules for tables that are empty.
        ipv6 = not self.sees_all or any(address.is_routable_v6 for address in present_addresses)
        tables = {route.table for route in present_routes} if self.sees_all else None
        new_routes, old_routes = routes.plan(
            netlink, self.links, present_routes, layout.routes, routes_ipv6=ipv6
        )
        if not address_changes:
            work.run(routes.restore_connected(netlink, devices, present_routes, layout.addresses))
        new_rules, old_rules = rules.plan(netlink, present_rules, layout.rules, tables)
        new_neighbours, old_neighbours = neighbours.plan(
            netlink, devices, self.read_neighbours(), layout.neighbours, layout.open_neighbours
        )
        proxies = self.plan_proxies(layout, present_routes)
        work.run([*self.plan_built_in_rules(present_rules), *new_neighbours, *new_routes, *new_rules])
        work.run([*proxies, *old_rules, *old_routes, *old_neighbours])
        return [*(change for change in (*address_changes, *proxies) if change.action == "add"), *new_routes]


class OwnershipWithoutFipLink(Ownership):
    """A distributed component whose `fg-` port is unknown: all but the way there."""

    def devices(self) -> Links:
        return Links((name, link) for name, link in super().devices().items() if not name.startswith("rfp-"))

    def read_routes(self) -> list[routes.KernelRoute]:
        to_fip = {link.ifindex for name, link in self.links.items() if name.startswith("rfp-")}
        return [route for route in super().read_routes() if to_fip.isdisjoint(dict(route.hops))]

    def read_rules(self) -> list[rules.KernelRule]:
        return [rule for rule in super().read_rules() if rule.table != EXIT_TABLE]


class FipBaseOwnership(Ownership):
    """The common part of a `fip-` namespace, and whatever routers that are gone have left in it."""

    sees_all = False

    def devices(self) -> Links:
        return Links((name, link) for name, link in self.links.items() if name.startswith("fg-"))

    def _is_live(self, rule: rules.KernelRule) -> bool:
        return rule.is_ours and rule.incoming != "lo" and rule.incoming in self.links

    def read_routes(self) -> list[routes.KernelRoute]:
        live_tables = {rule.table for rule in super().read_rules() if self._is_live(rule)}
        peers = {link.ifindex for name, link in self.links.items() if name.startswith("fpr-")}
        return [
            route
            for route in super().read_routes()
            if (
                peers.isdisjoint(dict(route.hops))
                if route.table == MAIN_TABLE
                else route.table not in live_tables
            )
        ]

    def read_rules(self) -> list[rules.KernelRule]:
        return [rule for rule in super().read_rules() if not self._is_live(rule)]

    def plan_proxies(self, layout: Layout, present_routes: list[routes.KernelRoute]) -> list[Change]:
        present = neighbours.read_proxies(self.netlink)
        routed = {route.destination for route in super().read_routes()} if present else set()
        orphans = {(index, ip) for index, ip in present if f"{ip}/128" not in routed}
        return neighbours.plan_proxies(self.netlink, self.devices(), orphans, ())


@dataclasses.dataclass
class FipShareOwnership(Ownership):
    """One router's part of a `fip-` namespace. For one pass. The kernel filters out the other routers."""

    sees_all = False

    peer: str
    layout: Layout
    # The pass has written nothing, so what an earlier pass has read through `netlink` will do. That was after
    # this one began, and any later change has its event.
    is_untouched: bool = False

    def devices(self) -> Links:
        return Links((name, link) for name, link in self.links.items() if name == self.peer)

    def read_addresses(self) -> list[addresses.KernelAddress]:
        return [
            item for link in self.devices().values() for item in addresses.read(self.netlink, link.ifindex)
        ]

    def read_routes(self) -> list[routes.KernelRoute]:
        found = []
        for link in self.devices().values():
            found += routes.read(self.netlink, table=MAIN_TABLE, ifindex=link.ifindex)
        if self.layout.ndp_proxies is None:
            found = [route for route in found if not route.destination.endswith("/128")]
        wanted = {rule.table for rule in self.layout.rules}
        former = {rule.table for rule in self.read_rules()} - wanted
        if wanted and former:
            # The stock agent can give two routers the same link pair, and so the same table. One keeps it.
            former -= {rule.table for rule in super().read_rules() if rule.incoming != self.peer}
        for table in sorted(filter(routes.is_our_table, wanted | former)):
            found += routes.read(self.netlink, table=table)
        return found

    @functools.cached_property
    def _rules(self) -> list[rules.KernelRule]:
        """The one read that the kernel cannot filter."""
        return rules.read(self.netlink, incoming=self.peer, may_recall=self.is_untouched)

    def read_rules(self) -> list[rules.KernelRule]:
        return self._rules

    def read_neighbours(self) -> dict[neighbours.Key, str]:
        peer = self.links.get(self.peer)
        return neighbours.read(self.netlink, peer.ifindex) if peer else {}

    def plan_proxies(self, layout: Layout, present_routes: list[routes.KernelRoute]) -> list[Change]:
        """A proxy entry belongs to the router that has the route to its address."""
        ours = {
            r.destination[:-4] for r in present_routes if r.table == MAIN_TABLE and "/128" in r.destination
        }
        ours |= {proxy.ip for proxy in layout.ndp_proxies or ()}
        if layout.ndp_proxies is None or not ours:
            return []
        present = {(index, ip) for index, ip in neighbours.read_proxies(self.netlink) if ip in ours}
        names = self.links.names()
        named = Links(self.links)
        for index in {index for index, _ in present} - names.keys():
            if link := read_index(self.netlink, index):
                named[link.name] = link
        return neighbours.plan_proxies(self.netlink, named, present, layout.ndp_proxies)

    def plan_built_in_rules(self, present: list[rules.KernelRule]) -> list[Change]:
        return []
