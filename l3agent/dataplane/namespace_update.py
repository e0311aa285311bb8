"""One namespace's way to its wanted state.

Creating, updating, restarting, taking over and repairing are all this one path.
"""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from msgspec.structs import replace

from l3agent.dataplane import fip_link, lo_alias
from l3agent.dataplane.change import Change
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.events.drift import Expected
from l3agent.dataplane.linux import addresses, links, netns, rules, sysctls, without_ipv6
from l3agent.dataplane.linux.links import Link, Links
from l3agent.dataplane.linux.netlink import Netlink, NoNamespace
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.dataplane.nftables.goal import WantedTables
from l3agent.dataplane.ownership import Added, FipBaseOwnership, Ownership, OwnershipWithoutFipLink
from l3agent.dataplane.scheduling import Steps, waiting_for
from l3agent.dataplane.vrrp import fence
from l3agent.errors import DataplaneError
from l3agent.state.daemons import Vrrp
from l3agent.state.names import device_name, is_port
from l3agent.state.namespace import FipLink, Namespace
from l3agent.state.network import MAIN_TABLE, Address, Layout, ProxiedAddress
from l3agent.state.tunnels import GUARD_TABLE

_READ_BACKS = 3


class NamespaceUpdate:
    def __init__(self, drivers: Drivers, attempt: NamespacePass, wanted: Namespace) -> None:
        if not attempt.dry_run and any(tunnel.ike.key is None for tunnel in wanted.tunnels or ()):
            wanted = replace(wanted, tunnels=None)
        self._drivers, self.attempt, self._wanted = drivers, attempt, wanted
        self._netlink: Netlink = NoNamespace()
        self._links = Links()
        self._tables = WantedTables(wanted.nat, wanted.tables)
        self._expected = Expected(ports=wanted.ports)
        self._adopting = False

    @property
    def _exists(self) -> bool:
        return not isinstance(self._netlink, NoNamespace)

    def open(self) -> bool:
        """Read the namespace. False if it was built for another purpose: then it is torn down first."""
        if netns.exists(self._wanted.name):
            self._connect()
            self._links = links.read_all(self._netlink)
            built_as = lo_alias.read(self._links)
            self._adopting = built_as is None
            if built_as not in (None, lo_alias.purpose(self._wanted)):
                self.close()
                self._netlink, self._links = NoNamespace(), Links()
                return False
        return True

    def _connect(self) -> None:
        if not self.attempt.dry_run:
            self._drivers.listen_in(self._wanted.name)
            self._expected.identity = netns.identity(self._wanted.name)
            self.attempt.expected = self._expected
        self._netlink = self._drivers.netlink(self._wanted.name)

    def _create(self) -> None:
        self._drivers.netfilter.forget(self._wanted.name)
        netns.create(self._wanted.name)
        self._connect()
        lo_alias.write(self._netlink, lo_alias.for_namespace(self._wanted))
        self._links = links.read_all(self._netlink)

    def _sysctls(self, *, per_device: bool) -> list[Change]:
        ipv6 = sysctls.has_ipv6()
        wanted = [
            (name, value)
            for name, value in self._wanted.sysctls
            if sysctls.is_per_device(name) == per_device and (ipv6 or not name.startswith("net/ipv6/"))
        ]
        return self._netlink.sysctls.plan(wanted, readable=self._exists)

    def run(self, host: Netlink, fip_pass: Future[None] | None) -> Steps:
        drivers, attempt, name = self._drivers, self.attempt, self._wanted.name
        self._hold_takeover()
        self._fence()
        self._prepare()
        known = {*filter(is_port, self._links), *drivers.plugged.get(name, ())}
        steps = drivers.interfaces.review(host, name, self._wanted.ports, self._links, known)
        if steps or drivers.interfaces.needs_setting_up():
            yield from attempt.plug(drivers.plugger, steps)
            self._links = links.read_all(self._netlink)
        if not attempt.dry_run and not attempt.failures:
            drivers.plugged[name] = frozenset(port.device for port in self._wanted.ports)
        yield from waiting_for([fip_pass])
        self._settle()
        self._hold_vrrp_until_wired()
        with attempt.going_on():
            yield from self._settle_daemons()
        with attempt.going_on():
            yield from self._settle_tunnels()
        if self._adopting and not attempt.failures:
            attempt.run(lo_alias.plan(self._netlink, self._links, self._wanted))
        if not attempt.dry_run and (vrrp := self._wanted.vrrp):
            drivers.watch_member(name, vrrp)
            member = drivers.daemons.ha.member(name)
            attempt.unwired = not (vrrp.may_start or member.is_drained() or member.keepalived.speaker(name))

    def _hold_takeover(self) -> None:
        """Leave a namespace of the stock agent's alone while we could not replace its firewall or its VPN."""
        if not self._adopting:
            return
        for table in self._wanted.tables:
            has_vpn = table.provisional and table.feature == GUARD_TABLE and self._stock_has_vpn()
            if has_vpn or (table.provisional and table.holds_takeover):
                raise DataplaneError(
                    f"it stays as the stock agent left it until its {table.feature} is known"
                )
        kept = (replace(table, parts=()) if table.only_if_new else table for table in self._wanted.tables)
        self._tables = self._tables._replace(features=tuple(kept))

    def _stock_has_vpn(self) -> bool:
        """An HA standby has no daemon, but it has the rules."""
        with self._netlink.entered() as inside:
            has_files = self._drivers.tunnels.has_files(self._wanted.name)
            return has_files or self._drivers.nat_takeover.has_ipsec_rules(inside)

    def _settle_daemons(self) -> Steps:
        """One that dies after the plan has found it running stays expected, so that its end brings a pass."""
        attempt, daemons = self.attempt, self._drivers.daemons
        running = self._expected.pids = daemons.pids(self._wanted)
        if changes := daemons.plan(self._wanted, attempt.primary):
            yield from attempt.aside(self._drivers.daemon_pool, attempt.run, changes)
            ends_one = any(change.action == "remove" or change.effect == "restart" for change in changes)
            self._expected.pids = tuple(sorted({*daemons.pids(self._wanted), *(() if ends_one else running)}))

    def _settle_tunnels(self) -> Steps:
        name, tunnels, driver = self._wanted.name, self._wanted.tunnels, self._drivers.tunnels
        # A dry run names the SAs that would end with a charon that is to go.
        if tunnels or (tunnels is not None and self.attempt.dry_run and driver.has_files(name)):
            yield (future := self._drivers.daemon_pool.submit(driver.settle, self.attempt, self._wanted))
            future.result()
        elif tunnels is not None:
            self.attempt.tunnels = {}
            if not self.attempt.dry_run:
                driver.forget(name)

    def _listen_to_logs(self) -> None:
        if self._wanted.logs_packets:
            with self.attempt.going_on():
                self._drivers.packet_logs.watch(self._wanted.name)
        else:
            self._drivers.packet_logs.forget(self._wanted.name)
        if self._wanted.nat_log:
            with self.attempt.going_on():
                self._drivers.connection_events.watch(self._wanted.name, self._wanted.nat_log)
        else:
            self._drivers.connection_events.forget(self._wanted.name)

    def _fence(self) -> None:
        """It comes first, because plugging may wait for the switch."""
        name, vrrp = self._wanted.name, self._wanted.vrrp
        if vrrp and self._exists:
            keepalived = self._drivers.daemons.ha.member(name).keepalived
            self.attempt.run(
                fence.plan(
                    self._netlink, name, keepalived, self._drivers.vrrp_settings, vrrp.primary_address.ip
                )
            )

    def _hold_vrrp_until_wired(self) -> None:
        """The server may call a port active that was plugged only now."""
        if vrrp := self._wanted.vrrp:
            wired = self._expected.wired[vrrp.device] = self._drivers.interfaces.is_wired(vrrp.device)
            if not wired:
                self._wanted = replace(self._wanted, vrrp=replace(vrrp, may_start=False, on_dead_vlan=True))

    def _prepare(self) -> None:
        """What a namespace must have before it gets ports."""
        attempt, netfilter = self.attempt, self._drivers.netfilter
        if not self._exists:
            attempt.require([Change("add", "namespace", self._wanted.name, self._create)])
        elif not self._adopting:
            attempt.require(lo_alias.plan(self._netlink, self._links, self._wanted))
        if not attempt.dry_run:
            self._listen_to_logs()
        with self._netlink.entered() as inside:
            tables = (
                netfilter.plan(inside, self._tables) if self._exists else netfilter.plan_fresh(self._tables)
            )
            if tables and not attempt.dry_run:
                attempt.run(self._plan_rules_for_marks())
            attempt.require(tables)
            attempt.run(self._sysctls(per_device=False))

    def _plan_rules_for_marks(self) -> list[Change]:
        """A routing rule for a mark does nothing alone, and must be there when a table begins to mark."""
        marked = [r for r in self._wanted.layout.rules if r.mark and (r.version == 4 or sysctls.has_ipv6())]
        return rules.plan(self._netlink, rules.read(self._netlink), marked)[0] if marked else []

    def _settle(self) -> None:
        drivers, attempt, name = self._drivers, self.attempt, self._wanted.name
        with self._netlink.entered() as inside, self._causes_alone():
            self._settle_devices()
            off = without_ipv6.devices(self._netlink, (port.device for port in self._wanted.ports))
            self._wanted = without_ipv6.namespace(self._wanted, off)
            with drivers.fip_lock.alone() if name.is_fip else contextlib.nullcontext():
                self._settle_network()
            if self._exists:
                with attempt.going_on():
                    attempt.run(
                        drivers.nat_takeover.plan(
                            inside,
                            self._netlink,
                            self._tables,
                            adopting=self._adopting,
                            dry_run=attempt.dry_run,
                        )
                    )
                    attempt.run(drivers.netfilter.plan_late(inside))
                attempt.refused = drivers.netfilter.left_out(name)
                self._expected.nftables_generation = drivers.netfilter.generation(name)

    def _expect(self, place: str, devices: Iterable[Link], layout: Layout) -> None:
        self._expected.links.update(((place, link.ifindex), link) for link in devices)
        self._expected.ipv6_addresses.update(
            (a.device, a.cidr) for a in layout.addresses if a.cidr.version == 6
        )

    def _settle_own(self, ownership: Ownership, layout: Layout) -> Added:
        self._expect(self._wanted.name, ownership.watched_devices(), layout)
        return ownership.settle(self.attempt, layout)

    @contextlib.contextmanager
    def _causes_alone(self) -> Iterator[None]:
        """A port that could not be plugged has its error. All that then fails on its device is noise."""
        errors, earlier = self.attempt.failures, len(self.attempt.failures)
        missing = [port.device for port in self._wanted.ports if port.device not in self._links]
        try:
            yield
        finally:
            if self.attempt.broken:
                errors[earlier:] = [
                    f for f in errors[earlier:] if not (f.change and f.change.device in missing)
                ]

    def _plan_devices(self, *, up: bool) -> list[Change]:
        changes = links.plan(self._netlink, self._links["lo"], mac=None, mtu=None) if self._links else []
        for port in self._wanted.ports:
            if link := self._links.get(port.device):
                changes += links.plan(self._netlink, link, mac=port.mac, mtu=port.mtu, up=up)
        return changes

    def _settle_devices(self) -> None:
        attempt = self.attempt
        # A device has its IPv6 sysctls only once its MTU allows IPv6, and needs them before it is up.
        if not attempt.dry_run and attempt.run(self._plan_devices(up=False)):
            self._links = links.read_all(self._netlink)
        attempt.run(self._sysctls(per_device=True))
        # A new device may ignore a first change, so each is read back.
        for _ in range(_READ_BACKS):
            if not attempt.run(self._plan_devices(up=True)):
                return
            self._links = links.read_all(self._netlink)
        if left := self._plan_devices(up=True):
            raise DataplaneError(f"the kernel does not keep the setting {left[0].what}")

    def _settle_network(self) -> None:
        wanted = self._wanted
        if wanted.vrrp:
            self._settle_virtual(wanted.vrrp)
        elif wanted.name.is_fip:
            self._drivers.fip_dumps.forget(wanted.name)
            self._settle_plain(FipBaseOwnership(self._netlink, self._links), wanted.layout)
        elif wanted.fip_link_unknown:
            self._settle_plain(OwnershipWithoutFipLink(self._netlink, self._links), wanted.layout)
        elif wanted.fip_link:
            with self._drivers.fip_lock.shared():
                self._settle_with_fip_link(wanted.fip_link)
        else:
            self._drop_fip_link()
            self._settle_plain(Ownership(self._netlink, self._links), wanted.layout)

    def _drop_fip_link(self) -> None:
        router_id = self._wanted.name.owner_id
        device = device_name("rfp", router_id)
        if device in self._links:
            fip_link.retire(self.attempt, router_id)
            if not self.attempt.dry_run:
                links.delete(self._netlink, list(links.read_some(self._netlink, [device]).values()))
                self._links = links.read_all(self._netlink)

    def _settle_plain(self, ownership: Ownership, layout: Layout) -> None:
        self._announce(layout, self._settle_own(ownership, layout))

    def _settle_with_fip_link(self, wanted: FipLink) -> None:
        attempt, layout = self.attempt, self._wanted.layout
        try:
            pair = fip_link.FipVethPair(
                self._drivers, attempt, self._wanted.name.owner_id, wanted, self._netlink
            )
        except DataplaneError:
            # East-west traffic and SNAT do not need `fip-`.
            self._settle_plain(
                OwnershipWithoutFipLink(self._netlink, self._links), _without(layout, wanted.device)
            )
            raise
        try:
            pair.connect()
            if pair.near_end:
                self._links[wanted.device] = pair.near_end
            off = pair.without_ipv6()
            layout = without_ipv6.layout(fip_link.resolve(layout, pair.near_end, pair.far_end), off)
            added = self._settle_own(Ownership(self._netlink, self._links), layout)
            share = replace(wanted, layout=without_ipv6.layout(wanted.layout, off))
            far_layout = without_ipv6.layout(
                fip_link.resolve(wanted.layout, pair.far_end, pair.near_end), off
            )
            self._expect(wanted.namespace, filter(None, [pair.far_end]), far_layout)
            self._expected.tables.update((wanted.namespace, rule.table) for rule in far_layout.rules)
            self._announce(layout, added, (share, pair.settle_share(far_layout)))
        finally:
            pair.close()

    def _settle_virtual(self, vrrp: Vrrp) -> None:
        """keepalived owns these addresses and routes. Setting them here too spares waiting for its reload."""
        attempt, plain = self.attempt, self._wanted.layout
        ownership = Ownership(self._netlink, self._links)
        present, added, earlier = ownership.read_addresses(), Added(set(), set()), len(attempt.failures)
        for rounds_left in reversed(range(_READ_BACKS)):
            del attempt.failures[earlier:]
            primary = attempt.primary = _holds(present, vrrp)
            layout = plain
            if primary:
                layout = replace(plain, addresses=plain.addresses + vrrp.addresses, routes=vrrp.routes)
            written = len(attempt.changes)
            self._expected.ipv6_addresses.clear()
            self._expect(self._wanted.name, ownership.watched_devices(), layout)
            new = ownership.settle(attempt, layout, present, Address(vrrp.device, vrrp.primary_address))
            added.addresses.update(new.addresses)
            if attempt.dry_run:
                return
            # A write fails if keepalived, reloading an older config, has just taken its address away.
            failed = len(attempt.failures) > earlier
            if failed or len(attempt.changes) > written:
                present = ownership.read_addresses()
            # It may also have changed the role.
            if _holds(present, vrrp) == primary and not (failed and rounds_left):
                return self._announce(layout if primary else Layout(), added, vrrp=vrrp)

    def _announce(
        self,
        layout: Layout,
        added: Added,
        share: tuple[FipLink, Added] | None = None,
        vrrp: Vrrp | None = None,
    ) -> None:
        if self.attempt.dry_run:
            return
        name, announcer = self._wanted.name, self._drivers.announcer
        held: set[ProxiedAddress] = set()
        if added.addresses or announcer.is_busy(name):
            own = _announceable(layout)
            held.update(own.values())
            new = [own[what] for what in added.addresses if what in own]
            if vrrp:
                # keepalived repeats them itself.
                announcer.announce(name, name, new, 1, vrrp.primary_address.ip)
            else:
                announcer.announce(name, name, new)
        if share:
            held.update(self._announce_share(*share))
        announcer.retain(name, held)

    def _announce_share(self, wanted: FipLink, added: Added) -> Iterable[ProxiedAddress]:
        name = self._wanted.name
        now = frozenset((*wanted.announced, *(wanted.layout.ndp_proxies or ())))
        # The target of a migration has its route early, and announces only when the port has arrived.
        new = set(now - self._drivers.announced.get(name, now))
        if added.routes or added.addresses:
            routes = [route for route in wanted.layout.routes if str(route) in added.routes]
            new_port = any(route.table != MAIN_TABLE for route in routes)
            routed = {route.destination.ip for route in routes}
            new |= {item for item in now if new_port or item.ip in routed or str(item) in added.addresses}
        self._drivers.announced[name] = now
        self._drivers.announcer.announce(name, wanted.namespace, new)
        return now

    def close(self) -> None:
        self._netlink.close()


def _holds(present: list[addresses.KernelAddress], vrrp: Vrrp) -> bool:
    return any(address.cidr == vrrp.primary_address for address in present)


def _announceable(layout: Layout) -> dict[str, ProxiedAddress]:
    """By the words of the change that adds it."""
    found = {str(proxy): proxy for proxy in layout.ndp_proxies or ()}
    for address in layout.addresses:
        if is_port(address.device) and not address.cidr.ip.is_link_local_v6:
            found[str(address)] = ProxiedAddress(address.device, address.cidr.ip)
    return found


def _without(layout: Layout, device: str) -> Layout:
    routes = tuple(route for route in layout.routes if route.hops[0].device != device)
    tables = {route.table for route in routes}
    return replace(
        layout,
        addresses=tuple(address for address in layout.addresses if address.device != device),
        routes=routes,
        rules=tuple(rule for rule in layout.rules if rule.table in tables),
        neighbours=tuple(entry for entry in layout.neighbours if entry.device != device),
    )
