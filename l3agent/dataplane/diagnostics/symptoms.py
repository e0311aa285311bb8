"""Reads the signs of faults that need no packet."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from l3agent import files
from l3agent.dataplane.daemons.programs import is_stopped
from l3agent.dataplane.linux import links, neighbours, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.ports.driver import InterfaceDriver
from l3agent.errors import failure_means_no
from l3agent.state.diagnostics import Finding, Interface, Watchpoint

_NEARLY_FULL = 0.8


def _inside(point: Watchpoint) -> Iterator[Finding]:
    found = functools.partial(Finding, level="error", namespace=point.name)
    with netns.entered(point.name) as inside, Netlink(inside) as netlink:
        count, limit = conntrack.count_and_limit()
        silent = [
            hop
            for hop in point.next_hops
            if hop.via
            and (link := links.read(netlink, hop.device))
            and neighbours.is_unanswered(netlink, link.ifindex, hop.via)
        ]
    if count > _NEARLY_FULL * limit:
        yield found("conntrack", text=f"conntrack holds {count} of {limit} connections")
    for hop in silent:
        yield found("gateway", text=f"the gateway {hop.via} has not answered on {hop.device}")


def find_symptoms(switch: InterfaceDriver, watchpoints: Iterable[Watchpoint]) -> list[Finding]:
    found = []
    for point in watchpoints:
        faults = ((device, switch.vlan_fault(device)) for device in point.ports)
        found += [
            Finding("vlan", "error", f"{device} {fault}", None, point.name, device)
            for device, fault in faults
            if fault
        ]
        # It may have gone, or be yet to come.
        with failure_means_no():
            found += _inside(point)
    return found


def filters_on(place: Interface) -> list[str]:
    with netns.entered(place.namespace) as inside, Netlink(inside) as netlink:
        link = links.read(netlink, place.device)
        found = [
            f"{kind} qdisc"
            for index, kind, *_ in links.added_qdiscs(netlink)
            if link and index == link.ifindex
        ]
        with contextlib.closing(Session(inside)) as session:
            return [
                *found,
                *(f"nftables table netdev {name}" for name in session.socket.tables_on(place.device)),
            ]


def stopped_among(pids: Iterable[int]) -> list[str]:
    return [
        f"{(files.read(f'/proc/{pid}/comm') or '').strip()} (process {pid})"
        for pid in pids
        if is_stopped(pid)
    ]
