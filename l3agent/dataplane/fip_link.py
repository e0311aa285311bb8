"""The veth pair between a distributed component and its `fip-` namespace."""

import functools
from typing import Any

from msgspec.structs import replace

from l3agent.dataplane.linux import addresses, links, netns, without_ipv6
from l3agent.dataplane.linux.links import Link, Links
from l3agent.dataplane.linux.netlink import Netlink, NoNamespace, open_each
from l3agent.dataplane.namespace_pass import ChangeFailed, NamespacePass
from l3agent.dataplane.ownership import FipShareOwnership
from l3agent.model.components import NamespaceId
from l3agent.model.values import Cidr, Mac
from l3agent.state.namespace import Change, Difference, FipLink
from l3agent.state.network import Address, Hop, Layout, device_name

_IPV6_MIN_MTU = 1280


def floating_namespaces() -> list[NamespaceId]:
    named = NamespaceId.among(name for name in netns.names() if name.startswith("fip-"))
    return list(filter(netns.exists, named))


def link_pairs(netlink: Netlink, prefix: str) -> dict[str, Cidr]:
    """The /31 of each veth pair into `fip-`, by its end in this namespace, whose name has the prefix."""
    devices = links.read_all(netlink).names()
    found = ((devices.get(item.ifindex, ""), Cidr(item.cidr)) for item in addresses.read(netlink))
    return {name: cidr.network for name, cidr in found if name.startswith(prefix) and cidr.length == 31}


def _deletion(netlink: Netlink, link: Link) -> Change:
    return Change("remove", "device", link.name, functools.partial(links.delete, netlink, [link]))


def retire(work: NamespacePass, router_id: str, keep: str | None = None) -> None:
    """Take a router out of every `fip-` namespace but `keep`. Its `rfp-` goes with the other end."""
    peer = device_name("fpr", router_id)
    for _, far in open_each(name for name in floating_namespaces() if name != keep):
        present = links.read_some(far, [peer])
        FipShareOwnership(far, present, peer, Layout()).settle(work, Layout(), present_addresses=[])
        work.require(_deletion(far, link) for link in present.values())


def resolve(layout: Layout, own: Link | None, other: Link | None) -> Layout:
    """Fill in what follows from the pair's MACs, which are random."""
    if own is None or other is None:
        return layout
    mac = Mac(other.mac)
    link_local = Address(own.name, Mac(own.mac).link_local.with_length(64))
    to_peer = (Hop(own.name, mac.link_local),)
    return replace(
        layout,
        addresses=(*layout.addresses, link_local) if own.mtu >= _IPV6_MIN_MTU else layout.addresses,
        routes=tuple(replace(r, hops=to_peer) if r.hops[0].to_peer else r for r in layout.routes),
        neighbours=tuple(entry if entry.mac else replace(entry, mac=mac) for entry in layout.neighbours),
    )


class FipVethPair:
    def __init__(self, work: NamespacePass, router_id: str, wanted: FipLink, near: Netlink) -> None:
        self._work, self._router_id, self._wanted, self._near = work, router_id, wanted, near
        if inode := netns.identity(wanted.namespace):
            # Its sysctls and rules take longer to find with each router in it, so a batch finds them once.
            if (wanted.namespace, inode) not in work.shared:
                work.shared[wanted.namespace, inode] = Netlink.open(wanted.namespace)
            self._far = work.shared[wanted.namespace, inode]
        elif work.dry_run:
            self._far = NoNamespace()
        else:
            link = Difference("add", "device", wanted.device, wanted.device)
            raise ChangeFailed(link, f"namespace {wanted.namespace} is missing")
        self._read()

    def _read(self) -> None:
        self.near_end = links.read(self._near, self._wanted.device)
        self.far_end = links.read(self._far, self._wanted.peer)

    def _create(self) -> None:
        mtu: dict[str, Any] = {"mtu": self._wanted.mtu} if self._wanted.mtu else {}
        with netns.descriptor(netns.path(self._wanted.namespace)) as target:
            peer = {"ifname": self._wanted.peer, "net_ns_fd": target, **mtu}
            self._near.write.link("add", ifname=self._wanted.device, kind="veth", peer=peer, **mtu)

    def connect(self) -> None:
        work, wanted, near, far = self._work, self._wanted, self.near_end, self.far_end
        if not (near and far and (near.peer, far.peer) == (far.ifindex, near.ifindex)):
            # The router has changed its external network, or one end lives on in a deleted namespace.
            retire(work, self._router_id, keep=wanted.namespace)
            work.require([_deletion(self._far, far)] if far else [])
            work.require(
                _deletion(self._near, end) for end in links.read_some(self._near, [wanted.device]).values()
            )
            what = f"{wanted.device} to {wanted.namespace}"
            work.require([Change("add", "device", what, self._create, wanted.device)])
            self._read()
        for netlink, end in ((self._near, self.near_end), (self._far, self.far_end)):
            if end:
                with netlink.entered():
                    work.run(netlink.sysctls.plan([(f"net/ipv4/conf/{end.name}/forwarding", 1)]))
                if work.run(links.plan(netlink, end, mac=None, mtu=wanted.mtu)):
                    self._read()

    def _far_devices(self) -> set[str]:
        layout = self._wanted.layout
        devices = {hop.device for route in layout.routes for hop in route.hops}
        return devices | {proxy.device for proxy in layout.ndp_proxies or ()} | {self._wanted.peer}

    def without_ipv6(self) -> set[str]:
        """All devices on the way out, if one of them has no IPv6. That then takes the SNAT redirect."""
        near, far = {self._wanted.device}, self._far_devices()
        cut = without_ipv6.devices(self._near, near) or without_ipv6.devices(self._far, far)
        return near | far if cut else set()

    def settle_share(self, layout: Layout) -> list[Change]:
        present = Links(links.read_some(self._far, self._far_devices()))
        share = FipShareOwnership(self._far, present, self._wanted.peer, layout, not self._work.changes)
        return share.settle(self._work, layout)
