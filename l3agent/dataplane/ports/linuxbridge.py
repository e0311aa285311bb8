"""For a host without Open vSwitch: each port is a veth into a bridge per network."""

import contextlib

from l3agent.dataplane.linux import links
from l3agent.dataplane.linux.links import Link
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.ports.driver import InterfaceDriver, PortOperation, PortStep, delete_devices, make_veth
from l3agent.state.names import outer_name
from l3agent.state.network import PluggedPort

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


class LinuxBridge(InterfaceDriver):
    def fault(self, host: Netlink, port: PluggedPort, link: Link) -> tuple[PortOperation, str] | None:
        outer = links.read(host, outer_name(port.device))
        if outer is None or outer.ifindex != link.peer:
            return PortOperation.PLUG, "it has no end on the host"
        bridge = links.read(host, bridge_name(port.network_id))
        if bridge is None or outer.master != bridge.ifindex:
            return PortOperation.MEND, "it is not on its bridge"
        if not outer.up or not bridge.up:
            return PortOperation.MEND, "its end on the host is down"
        if port.mtu and outer.mtu != port.mtu:
            return PortOperation.MEND, f"mtu {port.mtu}"
        return None

    def execute(self, host: Netlink, steps: list[PortStep]) -> None:
        leaving = links.read_some(
            host, (outer_name(s.device) for s in steps if s.work is PortOperation.UNPLUG)
        )
        delete_devices(host, [step for step in steps if step.work is not PortOperation.MEND])
        for step in steps:
            if step.port is None:
                continue
            with step.alone():
                name = outer_name(step.device)
                if step.work is PortOperation.PLUG:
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
