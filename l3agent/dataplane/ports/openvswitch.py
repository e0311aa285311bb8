"""Ports on the integration bridge, as the stock OVS agent expects them: internal ports or veth pairs."""

import array
import fcntl
import socket
import struct
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from l3agent.config.settings import OvsSettings
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.links import Link
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.ports.diagnosis import Diagnosis
from l3agent.dataplane.ports.driver import InterfaceDriver, PortOperation, PortStep, delete_devices, make_veth
from l3agent.dataplane.ports.ovsdb import Bridge, OvsdbClient, Row
from l3agent.dataplane.ports.tunnel_watch import TunnelWatch
from l3agent.errors import DataplaneError
from l3agent.state.diagnostics import SwitchQuery, SwitchView, TunnelSample
from l3agent.state.network import DEVICE, PluggedPort, outer_name

# A veth's outer name is like a VM's, so this key says that the port is ours.
_DEVICE_KEY = "l3agent-device"
_SIOCETHTOOL, _SET_RX_CHECKSUM, _SET_TX_CHECKSUM = 0x8946, 0x15, 0x17
_DEVICE_WAIT = 2.0
_LONGEST_NAME = 15


def _external_ids(port: PluggedPort) -> dict[str, str]:
    return {"iface-id": port.id, "attached-mac": str(port.mac), "iface-status": "active"}


def disable_checksum_offload(namespace: str, device: str) -> None:
    """The userspace datapath forwards packets without filling in their checksums."""
    with netns.entered(namespace), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        for request in (_SET_RX_CHECKSUM, _SET_TX_CHECKSUM):
            value = array.array("I", [request, 0])
            fcntl.ioctl(
                control, _SIOCETHTOOL, struct.pack("16sP16x", device.encode(), value.buffer_info()[0])
            )


class OpenVswitch(InterfaceDriver):
    def __init__(self, settings: OvsSettings) -> None:
        self._settings = settings
        self._changed: Callable[[str | None], None] = lambda name: None
        self._connection: tuple[OvsdbClient, Bridge] | None = None
        self._connecting = threading.Lock()
        self._tunnels = TunnelWatch(settings.bridge)

    @property
    def _bridge(self) -> Bridge:
        with self._connecting:
            if self._connection is None or self._connection[0].has_given_up:
                self.close()
                client = OvsdbClient(self._settings, lambda name: self._changed(name))
                self._connection = client, Bridge(self._settings, client)
            client, bridge = self._connection
        client.wait_for_replica()
        return bridge

    @property
    def is_connected(self) -> bool:
        return bool(self._connection and self._connection[0].replica)

    def watch(self, changed: Callable[[str | None], None]) -> None:
        self._changed = changed

    def ended_threads(self) -> list[str]:
        client = self._connection[0] if self._connection else None
        return (
            [client.thread.name] if client and not (client.has_given_up or client.thread.is_alive()) else []
        )

    def check(self) -> None:
        self._bridge.check()

    def fault(self, host: Netlink, port: PluggedPort, link: Link) -> tuple[PortOperation, str] | None:
        """A port stays the kind that it is, whatever `ovs_use_veth` says now."""
        is_veth = link.kind == "veth"
        name = outer_name(port.device) if is_veth else port.device
        row, outer = self._bridge.row(name), links.read(host, name)
        if is_veth and (outer is None or outer.ifindex != link.peer):
            return PortOperation.PLUG, "it has no end on the host"
        if not is_veth and outer is not None:
            return PortOperation.PLUG, "Open vSwitch has made another device for it"
        if row is None:
            return PortOperation.MEND if is_veth else PortOperation.PLUG, "it is not in OVSDB"
        if self._bridge.is_elsewhere(name):
            return PortOperation.PLUG, "it is on another bridge"
        if not _external_ids(port).items() <= row.external_ids.items():
            return PortOperation.MEND, "its external_ids are wrong"
        if outer and not outer.up:
            return PortOperation.MEND, "its end on the host is down"
        if outer and port.mtu and outer.mtu != port.mtu:
            return PortOperation.MEND, f"mtu {port.mtu}"
        return None

    def is_wired(self, device: str) -> bool:
        return not (
            self.is_connected and any(map(self._bridge.is_on_dead_vlan, (device, outer_name(device))))
        )

    def vlan_fault(self, device: str) -> str | None:
        names = (device, outer_name(device)) if self.is_connected else ()
        return next(filter(None, map(self._bridge.vlan_fault, names)), None) if names else None

    @property
    def _remote(self) -> str:
        connection = self._connection
        return connection[0].remote if connection else self._settings.connection

    def view(self, question: SwitchQuery) -> SwitchView:
        """With the hybrid plug, a VM's device is its `tap`, and the switch has another."""
        diagnosis = Diagnosis(self._settings.bridge, self._remote, question)
        view, device = diagnosis.run(), super().view(question).device
        if not device and diagnosis.name and len(diagnosis.name) <= _LONGEST_NAME:
            with Netlink(netns.HOST) as host:
                device = diagnosis.name if links.read(host, diagnosis.name) else None
        return replace(view, device=device)

    def sample_tunnels(self, mtus: dict[str, int]) -> TunnelSample:
        return self._tunnels.sample(self._remote, mtus)

    def plugged(self) -> set[str]:
        rows = self._bridge.rows()
        names = {
            row.name if row.type == "internal" else row.external_ids.get(_DEVICE_KEY, "") for row in rows
        }
        return {name for name in names if DEVICE.fullmatch(name)}

    def needs_setting_up(self) -> bool:
        return bool(self._connection and self._connection[0].missing_manager)

    def _spare_rows(self, steps: list[PortStep]) -> None:
        """Plugging a port again costs its row and its tag, so that waits until ovs-vswitchd can finish it."""
        again = [
            step
            for step in steps
            if step.work is PortOperation.PLUG
            and any(map(self._bridge.row, (step.device, outer_name(step.device))))
        ]
        try:
            if again:
                self._bridge.require_vswitchd()
        except DataplaneError as error:
            for step in again:
                step.error = str(error)

    def execute(self, host: Netlink, steps: list[PortStep]) -> None:
        self._bridge.add_missing_manager()
        self._spare_rows(steps)
        clearing = [step for step in steps if step.work is not PortOperation.MEND and not step.error]
        names = (name for step in clearing for name in (step.device, outer_name(step.device)))
        self._bridge.remove([name for name in names if self._bridge.row(name)])
        delete_devices(host, clearing)
        rows, internal = [], []
        for step in steps:
            if step.port and not step.error:
                with step.alone():
                    rows.append(self._prepare(host, step, step.port))
                    if step.work is PortOperation.PLUG and rows[-1].type == "internal":
                        internal.append((step, step.port))
        # Only an internal port needs ovs-vswitchd to go on. It takes in veths meanwhile, many at a time.
        self._bridge.ensure(rows, wait=bool(internal))
        deadline = time.monotonic() + _DEVICE_WAIT
        for step, port in internal:
            with step.alone():
                self._move(host, step.namespace, port, deadline)

    def _prepare(self, host: Netlink, step: PortStep, port: PluggedPort) -> Row:
        outer = links.read(host, outer_name(port.device))
        if step.work is PortOperation.PLUG and self._settings.use_veth:
            outer = make_veth(host, step.namespace, port)
            if self._settings.datapath_type == "netdev":
                disable_checksum_offload(step.namespace, port.device)
        if outer is None:
            return Row(port.device, "internal", _external_ids(port))
        for change in links.plan(host, outer, mac=None, mtu=port.mtu):
            change.run()
        return Row(outer.name, "", _external_ids(port) | {_DEVICE_KEY: port.device})

    def _move(self, host: Netlink, namespace: str, port: PluggedPort, deadline: float) -> None:
        """A new device can vanish and return under another index, so it is looked up for each try."""
        failure: Exception | None = None
        while True:
            if link := links.read(host, port.device):
                try:
                    with netns.descriptor(netns.path(namespace)) as target:
                        mtu = port.mtu or link.mtu
                        return links.update(host, link, net_ns_fd=target, address=str(port.mac), mtu=mtu)
                except Exception as error:
                    failure = error
            if time.monotonic() > deadline:
                row = self._bridge.row(port.device)
                cause = (row and row.error) or "is ovs-vswitchd running?"
                raise failure or DataplaneError(f"Open vSwitch made no device: {cause}")
            time.sleep(0.02)

    def close(self) -> None:
        if self._connection:
            self._connection[0].close()
            self._connection = None
