"""One namespace's way to its wanted state, or its removal.

Creating, updating, restarting, taking over and repairing are all this one path.
"""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from l3agent.dataplane import fip_link, lo_alias
from l3agent.dataplane.driver import Host
from l3agent.dataplane.engine import Task
from l3agent.dataplane.linux import addresses, links, netns, rules, sysctls, without_ipv6
from l3agent.dataplane.linux.links import Link, Links
from l3agent.dataplane.linux.netlink import Netlink, NoNamespace
from l3agent.dataplane.namespace_pass import NamespacePass, Steps, TakeoverHeld, awaiting, waiting_for
from l3agent.dataplane.nftables.driver import WantedTables
from l3agent.dataplane.ownership import FipBaseOwnership, Ownership, OwnershipWithoutFipLink
from l3agent.errors import DataplaneError
from l3agent.model.components import NamespaceId
from l3agent.state.namespace import Absent, Change, FipLink, Namespace
from l3agent.state.network import MAIN_TABLE, Address, Layout, ProxiedAddress, Vrrp, device_name, is_port

_READ_BACKS = 3


class NamespaceUpdate:
    def __init__(self, host: Host, work: NamespacePass, wanted: Namespace) -> None:
        self._host, self.work, self._wanted = host, work, wanted
        self._links = Links()
        self._tables = WantedTables(wanted.nat, wanted.tables)
        self._expected = work.expected
        self._expected.ports = wanted.ports

    @property
    def _exists(self) -> bool:
        return not isinstance(self.work.netlink, NoNamespace)

    def open(self) -> bool:
        """Read the namespace. False if it was built for another purpose: then it is torn down first."""
        if netns.exists(self._wanted.name):
            self._connect()
            self._links = links.read_all(self.work.netlink)
            built_as = lo_alias.read(self._links)
            self.work.is_takeover = built_as is None
            if built_as not in (None, lo_alias.purpose(self._wanted)):
                self.close()
                self.work.netlink, self._links = NoNamespace(), Links()
                return False
        return True

    def _connect(self) -> None:
        if not self.work.dry_run:
            self._host.listen_in(self._wanted.name)
            self._expected.identity = netns.identity(self._wanted.name)
            self.work.is_watched = True
        self.work.netlink = Netlink.open(self._wanted.name)

    def _create(self) -> None:
        self._host.netfilter.forget(self._wanted.name)
        netns.create(self._wanted.name)
        self._connect()
        lo_alias.write(self.work.netlink, lo_alias.for_namespace(self._wanted))
        self._links = links.read_all(self.work.netlink)

    def _sysctls(self, *, per_device: bool) -> list[Change]:
        ipv6 = sysctls.has_ipv6()
        wanted = [
            (name, value)
            for name, value in self._wanted.sysctls
            if sysctls.is_per_device(name) == per_device and (ipv6 or not name.startswith("net/ipv6/"))
        ]
        return self.work.netlink.sysctls.plan(wanted, readable=self._exists)

    def run(self, outside: Netlink, fip_pass: Future[Any] | None) -> Steps:
        """`outside` is the host's own namespace."""
        host, work, name = self._host, self.work, self._wanted.name
        self._hold_takeover()
        if not self._exists:
            work.require([Change("add", "namespace", name, self._create)])
        elif not work.is_takeover:
            work.require(lo_alias.plan(work.netlink, self._links, self._wanted))
        for driver in host.drivers:
            yield from driver.prepare(work, self._wanted)
        self._prepare()
        known = {*filter(is_port, self._links), *host.plugged.get(name, ())}
        steps = host.interfaces.review(outside, name, self._wanted.ports, self._links, known)
        if steps or host.interfaces.needs_setting_up():
            yield from work.plug(host.plugger, steps)
            self._links = links.read_all(work.netlink)
        if not work.dry_run and not work.failures:
            host.plugged[name] = frozenset(port.device for port in self._wanted.ports)
        yield from waiting_for([fip_pass])
        self._settle()
        for driver in host.drivers:
            with work.going_on():
                yield from driver.settle(work, self._wanted)
        if work.is_takeover and not work.failures:
            work.run(lo_alias.plan(work.netlink, self._links, self._wanted))

    def _hold_takeover(self) -> None:
        """Leave a namespace of the stock agent's alone while a feature's data is unknown."""
        if not self.work.is_takeover:
            return
        for table in self._wanted.tables:
            if table.provisional and table.holds_takeover:
                raise TakeoverHeld(table.feature)
        kept = (replace(table, parts=()) if table.only_if_new else table for table in self._wanted.tables)
        self._tables = self._tables._replace(features=tuple(kept))

    def _prepare(self) -> None:
        """What a namespace must have before it gets ports."""
        work, netfilter = self.work, self._host.netfilter
        with self.work.netlink.entered() as inside:
            tables = (
                netfilter.plan(inside, self._tables) if self._exists else netfilter.plan_fresh(self._tables)
            )
            if tables and not work.dry_run:
                work.run(self._plan_rules_for_marks())
            work.require(tables)
            work.run(self._sysctls(per_device=False))

    def _plan_rules_for_marks(self) -> list[Change]:
        """A routing rule for a mark does nothing alone, and must be there when a table begins to mark."""
        marked = [r for r in self._wanted.layout.rules if r.mark and (r.version == 4 or sysctls.has_ipv6())]
        return rules.plan(self.work.netlink, rules.read(self.work.netlink), marked)[0] if marked else []

    def _settle(self) -> None:
        host, work, name = self._host, self.work, self._wanted.name
        with self.work.netlink.entered() as inside, self._causes_alone():
            self._settle_devices()
            off = without_ipv6.devices(self.work.netlink, (port.device for port in self._wanted.ports))
            self._wanted, work.without_ipv6 = without_ipv6.namespace(self._wanted, off), off
            with host.fip_lock.alone() if name.is_fip else contextlib.nullcontext():
                self._settle_network()
            if self._exists:
                with work.going_on():
                    work.run(
                        host.nat_takeover.plan(
                            inside,
                            self.work.netlink,
                            self._tables,
                            adopting=self.work.is_takeover,
                            dry_run=work.dry_run,
                        )
                    )
                    work.run(host.netfilter.plan_late(inside))
                work.refused = host.netfilter.left_out(name)
                self._expected.nftables_generation = host.netfilter.generation(name)

    def _expect(self, place: str, devices: Iterable[Link], layout: Layout) -> None:
        self._expected.links.update(((place, link.ifindex), link) for link in devices)
        self._expected.ipv6_addresses.update(
            (a.device, a.cidr) for a in layout.addresses if a.cidr.version == 6
        )

    def _settle_own(self, ownership: Ownership, layout: Layout) -> list[Change]:
        self._expect(self._wanted.name, ownership.watched_devices(), layout)
        return ownership.settle(self.work, layout)

    @contextlib.contextmanager
    def _causes_alone(self) -> Iterator[None]:
        """A port that could not be plugged has its error. All that then fails on its device is noise."""
        errors, earlier = self.work.failures, len(self.work.failures)
        missing = [port.device for port in self._wanted.ports if port.device not in self._links]
        try:
            yield
        finally:
            if self.work.broken:
                errors[earlier:] = [
                    f for f in errors[earlier:] if not (f.change and f.change.device in missing)
                ]

    def _plan_devices(self, *, up: bool) -> list[Change]:
        changes = links.plan(self.work.netlink, self._links["lo"], mac=None, mtu=None) if self._links else []
        for port in self._wanted.ports:
            if link := self._links.get(port.device):
                changes += links.plan(self.work.netlink, link, mac=port.mac, mtu=port.mtu, up=up)
        return changes

    def _settle_devices(self) -> None:
        work = self.work
        # A device has its IPv6 sysctls only once its MTU allows IPv6, and needs them before it is up.
        if not work.dry_run and work.run(self._plan_devices(up=False)):
            self._links = links.read_all(self.work.netlink)
        work.run(self._sysctls(per_device=True))
        # A new device may ignore a first change, so each is read back.
        for _ in range(_READ_BACKS):
            if not work.run(self._plan_devices(up=True)):
                return
            self._links = links.read_all(self.work.netlink)
        if left := self._plan_devices(up=True):
            raise DataplaneError(f"the kernel does not keep the setting {left[0].what}")

    def _settle_network(self) -> None:
        wanted = self._wanted
        if wanted.vrrp:
            self._settle_virtual(wanted.vrrp)
        elif wanted.name.is_fip:
            self._settle_plain(FipBaseOwnership(self.work.netlink, self._links), wanted.layout)
        elif wanted.fip_link_unknown:
            self._settle_plain(OwnershipWithoutFipLink(self.work.netlink, self._links), wanted.layout)
        elif wanted.fip_link:
            with self._host.fip_lock.shared():
                self._settle_with_fip_link(wanted.fip_link)
        else:
            self._drop_fip_link()
            self._settle_plain(Ownership(self.work.netlink, self._links), wanted.layout)

    def _drop_fip_link(self) -> None:
        router_id = self._wanted.name.owner_id
        device = device_name("rfp", router_id)
        if device in self._links:
            fip_link.retire(self.work, router_id)
            if not self.work.dry_run:
                links.delete(self.work.netlink, list(links.read_some(self.work.netlink, [device]).values()))
                self._links = links.read_all(self.work.netlink)

    def _settle_plain(self, ownership: Ownership, layout: Layout) -> None:
        self._send_garp(layout, self._settle_own(ownership, layout))

    def _settle_with_fip_link(self, wanted: FipLink) -> None:
        work, layout = self.work, self._wanted.layout
        try:
            pair = fip_link.FipVethPair(work, self._wanted.name.owner_id, wanted, work.netlink)
        except DataplaneError:
            # East-west traffic and SNAT do not need `fip-`.
            self._settle_plain(
                OwnershipWithoutFipLink(self.work.netlink, self._links), _without(layout, wanted.device)
            )
            raise
        pair.connect()
        if pair.near_end:
            self._links[wanted.device] = pair.near_end
        off = pair.without_ipv6()
        layout = without_ipv6.layout(fip_link.resolve(layout, pair.near_end, pair.far_end), off)
        added = self._settle_own(Ownership(self.work.netlink, self._links), layout)
        share = replace(wanted, layout=without_ipv6.layout(wanted.layout, off))
        far_layout = without_ipv6.layout(fip_link.resolve(wanted.layout, pair.far_end, pair.near_end), off)
        self._expect(wanted.namespace, filter(None, [pair.far_end]), far_layout)
        self._expected.tables.update((wanted.namespace, rule.table) for rule in far_layout.rules)
        self._send_garp(layout, added, (share, pair.settle_share(far_layout)))

    def _settle_virtual(self, vrrp: Vrrp) -> None:
        """keepalived owns these addresses and routes. Setting them here too spares waiting for its reload."""
        work, plain = self.work, self._wanted.layout
        ownership = Ownership(self.work.netlink, self._links)
        present, earlier = ownership.read_addresses(), len(work.failures)
        added: list[Change] = []
        for rounds_left in reversed(range(_READ_BACKS)):
            del work.failures[earlier:]
            primary = work.primary = _holds(present, vrrp)
            layout = plain
            if primary:
                layout = replace(plain, addresses=plain.addresses + vrrp.addresses, routes=vrrp.routes)
            written = len(work.changes)
            self._expected.ipv6_addresses.clear()
            self._expect(self._wanted.name, ownership.watched_devices(), layout)
            added += ownership.settle(work, layout, present, Address(vrrp.device, vrrp.primary_address))
            if work.dry_run:
                return
            # A write fails if keepalived, reloading an older config, has just taken its address away.
            failed = len(work.failures) > earlier
            if failed or len(work.changes) > written:
                present = ownership.read_addresses()
            # It may also have changed the role.
            if _holds(present, vrrp) == primary and not (failed and rounds_left):
                return self._send_garp(layout if primary else Layout(), added, vrrp=vrrp)

    def _send_garp(
        self,
        layout: Layout,
        added: list[Change],
        share: tuple[FipLink, list[Change]] | None = None,
        vrrp: Vrrp | None = None,
    ) -> None:
        """Tell the neighbours of the new addresses, and stop repeating that for those that are gone."""
        if self.work.dry_run:
            return
        name, garp = self._wanted.name, self._host.garp
        fresh = _new_addresses(added)
        held = _advertisable(layout) if fresh or garp.is_busy(name) else set()
        if vrrp:
            # keepalived repeats them itself.
            garp.send(name, name, fresh & held, 1, vrrp.primary_address.ip)
        else:
            garp.send(name, name, fresh & held)
        if share:
            held.update(self._send_garp_for_share(*share))
        garp.retain(name, held)

    def _send_garp_for_share(self, wanted: FipLink, added: list[Change]) -> Iterable[ProxiedAddress]:
        name = self._wanted.name
        now = frozenset((*wanted.announced, *(wanted.layout.ndp_proxies or ())))
        # The target of a migration has its route early, and speaks only when the port has arrived.
        new = set(now - self._host.advertised.get(name, now)) | (now & _new_addresses(added))
        if routed := {change.prefix for change in added if change.kind == "route"}:
            is_new_port = any(r.table != MAIN_TABLE and r.destination in routed for r in wanted.layout.routes)
            new |= {item for item in now if is_new_port or item.ip.with_length() in routed}
        self._host.advertised[name] = now
        self._host.garp.send(name, wanted.namespace, new)
        return now

    def close(self) -> None:
        self.work.netlink.close()


def _holds(present: list[addresses.KernelAddress], vrrp: Vrrp) -> bool:
    return any(address.cidr == vrrp.primary_address for address in present)


def _new_addresses(added: list[Change]) -> set[ProxiedAddress]:
    return {
        ProxiedAddress(c.device, c.prefix.ip) for c in added if c.kind != "route" and c.device and c.prefix
    }


def _advertisable(layout: Layout) -> set[ProxiedAddress]:
    own = (a for a in layout.addresses if is_port(a.device) and not a.cidr.ip.is_link_local_v6)
    return {*(layout.ndp_proxies or ()), *(ProxiedAddress(a.device, a.cidr.ip) for a in own)}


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


def remove(
    host: Host, outside: Netlink, work: NamespacePass, name: NamespaceId, departing: Container[str] = ()
) -> Steps:
    """Remove a namespace with its daemons and ports.

    Devices go before the name does: any open socket would keep a namespace alive and answering.

    `departing` are the `fpr-` devices that a dry run counts as gone.
    """
    present = links.Links()
    if netns.exists(name):
        with Netlink.open(name) as netlink:
            present = links.read_all(netlink)
    # A router that the service cannot parse keeps its last good state, and so its way out.
    work.in_use = any(device.startswith("fpr-") and device not in departing for device in present)
    if work.in_use:
        return
    # keepalived resigns as it stops, so that a peer takes over at once.
    daemons = [change for driver in host.drivers for change in driver.plan_removal(name)]
    yield from work.in_thread(host.runtime.pool, work.require, daemons)
    if name.is_qrouter:
        with host.fip_lock.shared():
            fip_link.retire(work, name.owner_id)
    known = {*filter(is_port, present), *host.plugged.get(name, ())}
    if steps := host.interfaces.review(outside, name, (), present, known):
        yield from work.plug(host.plugger, steps)
    if work.failures:
        return
    if not work.dry_run:
        yield from awaiting(host.forget(name))
    if netns.is_named(name):
        work.require([Change("remove", "namespace", name, functools.partial(netns.remove, name))])


def run_pass(host: Host, task: Task) -> Steps:
    """The steps of one job."""
    work, job = task.work, task.job
    with Netlink(netns.HOST) as outside:
        if isinstance(job, Absent):
            if job.name.is_fip:
                yield from waiting_for(other.done for name, other in task.batch.items() if not name.is_fip)
            yield from remove(host, outside, work, job.name, job.presumed_gone if work.dry_run else ())
            return
        with contextlib.closing(NamespaceUpdate(host, work, job)) as update:
            if not update.open():
                yield from remove(host, outside, work, job.name)
            task.cleared.set_result(None)
            # When a router changes its type, ports and daemons pass from one of its namespaces to the other.
            both = (NamespaceId.qrouter(job.name.owner_id), NamespaceId.snat(job.name.owner_id))
            yield from waiting_for(task.batch[name].cleared for name in both if name in task.batch)
            if not work.broken:
                yield from update.run(outside, task.fip)
