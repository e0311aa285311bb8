"""For a host without Open vSwitch: each port is a veth into a bridge per network."""

import contextlib

from l3agent.dataplane.kernel import links
from l3agent.dataplane.kernel.links import Link
from l3agent.dataplane.kernel.netlink import Netlink
from l3agent.dataplane.ports.driver import Driver, Step, Work, delete_devices, make_veth, outer_name
from l3agent.dataplane.wanted.network import Port

# The alias of the bridges that we made, and so may remove.
_MADE_BY_US = "l3agent"


def bridge_name(network_id: str) -> str:
    return f"brq{network_id[:11]}"


def ensure_bridge(host: Netlink, network_id: str) -> Link:
    name = bridge_name(network_id)
    bridge = links.read(host, name)
    if bridge is None:
        host.write.link("add", ifname=name, kind="bridge", br_mcast_snooping=0)
        with contextlib.suppress(FileNotFoundError):
            host.sysctls.write(f"net/ipv6/conf/{name}/disable_ipv6", 1)
        bridge = links.read_some(host, [name])[name]
        links.update(host, bridge, ifalias=_MADE_BY_US)
    if not bridge.up:
        links.update(host, bridge, state="up")
    return bridge


class LinuxBridge(Driver):
    def fault(self, host: Netlink, port: Port, link: Link) -> tuple[Work, str] | None:
        outer = links.read(host, outer_name(port.device))
        if outer is None or outer.ifindex != link.peer:
            return Work.PLUG, "it has no end on the host"
        bridge = links.read(host, bridge_name(port.network_id))
        if bridge is None or outer.master != bridge.ifindex:
            return Work.MEND, "it is not on its bridge"
        if not outer.up or not bridge.up:
            return Work.MEND, "its end on the host is down"
        if port.mtu and outer.mtu != port.mtu:
            return Work.MEND, f"mtu {port.mtu}"
        return None

    def execute(self, host: Netlink, steps: list[Step]) -> None:
        leaving = links.read_some(host, (outer_name(s.device) for s in steps if s.work is Work.UNPLUG))
        delete_devices(host, [step for step in steps if step.work is not Work.MEND])
        for step in steps:
            if step.port is None:
                continue
            with step.alone():
                name = outer_name(step.device)
                if step.work is Work.PLUG:
                    outer = make_veth(host, step.namespace, step.port)
                else:
                    outer = links.read_some(host, [name])[name]
                master = ensure_bridge(host, step.port.network_id).ifindex
                links.update(host, outer, master=master, mtu=step.port.mtu or outer.mtu, state="up")
        bridges = [
            links.read_index(host, index) for index in {link.master for link in leaving.values()} - {0}
        ]
        ours = [bridge for bridge in bridges if bridge and bridge.alias == _MADE_BY_US]
        links.delete(host, [bridge for bridge in ours if not links.read_all(host, master=bridge.ifindex)])
