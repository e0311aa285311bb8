"""Writes the new namespaces on its input into an empty kernel, and prints the seconds that this took.

It has no server, compares nothing, and starts no daemon. All ports go into one OVSDB transaction.
"""

import os
import subprocess
import sys
import time

import msgspec

from l3agent.dataplane import fip_link
from l3agent.dataplane.linux import addresses, links, neighbours, netns, routes, rules, sysctls
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.nftables.driver import WantedTables, goal_for
from l3agent.dataplane.nftables.library import Context
from l3agent.dataplane.ports.driver import make_veth
from l3agent.dataplane.ports.openvswitch import disable_checksum_offload
from l3agent.dataplane.requirements import raise_file_limit
from l3agent.model.values import decode_text
from l3agent.state.namespace import FipLink, Namespace
from l3agent.state.network import Layout, outer_name

# Closing one soon after its transaction would wait for the kernel.
_CONTEXTS = []


def _create(wanted: Namespace, script: str) -> Netlink:
    netns.create(wanted.name)
    with netns.entered(wanted.name) as inside:
        _CONTEXTS.append(Context())
        _CONTEXTS[-1].apply(script)
        netlink = Netlink(inside)
        netlink.write.link("set", index=1, state="up")
        for name, value in wanted.sysctls:
            if not sysctls.is_per_device(name):
                netlink.sysctls.write(name, value)
    return netlink


def _plug(all_wanted: list[Namespace], use_veth: bool) -> subprocess.Popen[bytes]:
    """ovs-vswitchd takes in veths while the rest is written."""
    host, words = Netlink(netns.HOST), ["ovs-vsctl"]
    ports = [(wanted.name, port) for wanted in all_wanted for port in wanted.ports]
    for namespace, port in ports:
        name = outer_name(port.device) if use_veth else port.device
        words += ["--", "add-port", "br-int", name, "tag=4095", "--", "set", "Interface", name]
        words += [f"external_ids:iface-id={port.id}", *([] if use_veth else ["type=internal"])]
        if use_veth:
            make_veth(host, namespace, port)
            disable_checksum_offload(namespace, port.device)
    switch = subprocess.Popen(words)
    if not use_veth:
        switch.wait()
        for namespace, port in ports:
            with netns.descriptor(netns.path(namespace)) as target:
                host.write.link("set", ifname=port.device, net_ns_fd=target, address=str(port.mac))
    return switch


def _lay_out(netlink: Netlink, devices: links.Links, layout: Layout) -> None:
    for change in (
        *addresses.plan(netlink, devices, (), layout.addresses),
        *neighbours.plan(netlink, devices, {}, layout.neighbours)[0],
        *routes.plan(netlink, devices, (), layout.routes)[0],
        *rules.plan(netlink, (), layout.rules)[0],
    ):
        change.run()


def _connect(near: Netlink, link: FipLink, layout: Layout) -> Layout:
    with netns.descriptor(netns.path(link.namespace)) as target:
        peer = {"ifname": link.peer, "net_ns_fd": target}
        near.write.link("add", ifname=link.device, kind="veth", peer=peer, state="up")
    with Netlink.open(link.namespace) as far:
        far.write.link("set", ifname=link.peer, state="up")
        devices = links.read_some(far, {hop.device for route in link.layout.routes for hop in route.hops})
        near_end, far_end = links.read(near, link.device), devices[link.peer]
        _lay_out(far, devices, fip_link.resolve(link.layout, far_end, near_end))
    return fip_link.resolve(layout, near_end, far_end)


def _configure(netlink: Netlink, wanted: Namespace) -> None:
    with netlink.entered():
        for name, value in wanted.sysctls:
            if sysctls.is_per_device(name):
                netlink.sysctls.write(name, value)
    for port in wanted.ports:
        netlink.write.link("set", ifname=port.device, state="up")
    layout = _connect(netlink, wanted.fip_link, wanted.layout) if wanted.fip_link else wanted.layout
    _lay_out(netlink, links.read_all(netlink), layout)


def main() -> None:
    raise_file_limit()
    all_wanted = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Namespace], dec_hook=decode_text)
    goals = (goal_for(WantedTables(wanted.nat, wanted.tables), {}) for wanted in all_wanted)
    scripts = ["\n".join(table.script() for table in goal.tables.values()) for goal in goals]
    began = time.perf_counter()
    netlinks = list(map(_create, all_wanted, scripts))
    switch = _plug(all_wanted, use_veth=sys.argv[1] == "True")
    for netlink, wanted in zip(netlinks, all_wanted, strict=True):
        _configure(netlink, wanted)
    status = switch.wait()
    print(time.perf_counter() - began, flush=True)
    os._exit(status)


if __name__ == "__main__":
    main()
