"""What the interface drivers have in common, the one for Linux bridges, and the plugging of ports."""

import abc
import contextlib
import dataclasses
import enum
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.links import Link, Links
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.errors import one_line
from l3agent.loop import Loop
from l3agent.state.diagnostics import SwitchQuery, SwitchView, TunnelSample
from l3agent.state.network import PluggedPort, outer_name

# A transaction with the switch costs more than a port, but a huge router must not have it to itself for long.
_STEPS_PER_ROUND = 200
# The alias of the bridges that we made, and so may remove.
_MADE_BY_US = "l3agent"


class PortOperation(enum.Enum):
    """What is to be done to a port. The value is the action of its `Difference`."""

    # Make the device anew, after clearing away what is left of an old one.
    PLUG = "add"
    # The device is fine and stays; its link to the switch is not.
    MEND = "change"
    UNPLUG = "remove"


@dataclasses.dataclass(slots=True)
class PortStep:
    """One port's part of a batch."""

    work: PortOperation
    namespace: str
    device: str
    port: PluggedPort | None = None
    reason: str = ""
    error: str | None = None

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """A failure here is this port's, not the batch's."""
        try:
            yield
        except Exception as error:
            self.error = one_line(error)


def make_veth(host: Netlink, namespace: str, port: PluggedPort) -> Link:
    """Make a port's veth pair, with the inner end in its namespace: moving it takes ten times as long."""
    outer = outer_name(port.device)
    mtu: dict[str, Any] = {"mtu": port.mtu} if port.mtu else {}
    with netns.descriptor(netns.path(namespace)) as target:
        peer = {"ifname": port.device, "net_ns_fd": target, "address": str(port.mac), **mtu}
        host.write.link("add", ifname=outer, kind="veth", peer=peer, state="up", **mtu)
    with contextlib.suppress(FileNotFoundError):
        host.sysctls.write(f"net/ipv6/conf/{outer}/disable_ipv6", 1)
    return links.read_some(host, [outer])[outer]


class InterfaceDriver(abc.ABC):
    """All methods run in the host's namespace, and `host` is its netlink.

    Only `execute` may wait for the switch, and one thread at a time calls it.
    """

    @abc.abstractmethod
    def fault(self, host: Netlink, port: PluggedPort, link: Link) -> tuple[PortOperation, str] | None:
        """What is wrong with a port whose device is in its namespace."""

    @abc.abstractmethod
    def execute(self, host: Netlink, steps: list[PortStep]) -> None:
        """Carry out a batch. Failures are left in the steps."""

    def check(self) -> None:  # noqa: B027
        """Raise if the driver cannot work on this host."""

    def needs_setting_up(self) -> bool:
        """Whether `execute` has work even without steps."""
        return False

    @property
    def is_connected(self) -> bool:
        """Whether the switch's records can be read without waiting."""
        return True

    def is_wired(self, device: str) -> bool:
        """False while the port waits for the L2 agent. Any thread may ask."""
        return True

    def vlan_fault(self, device: str) -> str | None:
        """Why the port is not on its network's VLAN, as the end of a sentence. Any thread may ask."""
        return None

    def view(self, question: SwitchQuery) -> SwitchView:
        """What the switch would do with a port's frames. Any thread may ask."""
        outer = f"tap{question.port_id[:11]}"
        with Netlink(netns.HOST) as host:
            return SwitchView(device=outer if links.read(host, outer) else None)

    def sample_tunnels(self, mtus: dict[str, int]) -> TunnelSample:
        return TunnelSample()

    def watch(self, changed: Callable[[str | None], None]) -> None:  # noqa: B027
        """`changed` gets the name of each record that changes in the switch, or None if any may have."""

    def plugged(self) -> set[str]:
        """The devices for which the switch keeps a record that outlives their namespace."""
        return set()

    def ended_threads(self) -> list[str]:
        return []

    def close(self) -> None:  # noqa: B027
        pass

    def review(
        self,
        host: Netlink,
        namespace: str,
        ports: Iterable[PluggedPort],
        present: Links,
        known: Iterable[str],
    ) -> list[PortStep]:
        """`known` are the devices that the namespace has or had."""
        wanted = {port.device: port for port in ports}
        steps = [
            PortStep(PortOperation.UNPLUG, namespace, device)
            for device in sorted(known)
            if device not in wanted
        ]
        for device, port in wanted.items():
            fault = self.fault(host, port, present[device]) if device in present else (PortOperation.PLUG, "")
            if fault:
                steps.append(PortStep(fault[0], namespace, device, port, fault[1]))
        return steps


def delete_devices(host: Netlink, steps: list[PortStep]) -> None:
    """Remove what is left of these ports' devices, in the host's namespace and in their own."""
    outer = links.read_some(host, (outer_name(step.device) for step in steps))
    links.delete(host, [link for link in outer.values() if link.kind == "veth"])
    by_namespace: dict[str, list[PortStep]] = {}
    for step in steps:
        by_namespace.setdefault(step.namespace, []).append(step)
    for namespace, own in by_namespace.items():
        if namespace and netns.exists(namespace):
            with own[0].alone(), Netlink.open(namespace) as inside:
                links.delete(inside, list(links.read_some(inside, (step.device for step in own)).values()))


@dataclasses.dataclass
class _Order:
    steps: list[PortStep]
    done: Future[None]


class Plugger:
    """Plugs many passes' ports together, a round at a time, so that they share a transaction.

    A round runs on a worker, so a switch that hangs holds up only those who need it.
    """

    def __init__(self, loop: Loop, driver: InterfaceDriver) -> None:
        self._loop, self._driver = loop, driver
        self._orders: list[_Order] = []
        self._is_busy = False
        # While another thread holds this, no port is halfway plugged.
        self.between_rounds = threading.Lock()

    def order(self, steps: list[PortStep]) -> Future[None]:
        """Queue steps for the next round, from any thread. Failures are left in the steps."""
        order = _Order(list(steps), Future())
        self._loop.post(lambda: self._orders.append(order))
        return order.done

    def begin(self) -> None:
        """Begin a round, short orders first. Call it once all that can share one is ordered."""
        if self._is_busy or not self._orders:
            return
        steps: list[PortStep] = []
        for order in sorted(self._orders, key=lambda order: len(order.steps)):
            room = _STEPS_PER_ROUND - len(steps)
            steps += order.steps[:room]
            del order.steps[:room]
        complete = [order for order in self._orders if not order.steps]
        self._orders, self._is_busy = [order for order in self._orders if order.steps], True

        def run() -> None:
            with self.between_rounds:
                self.execute(steps)

        def ended(_: object) -> None:
            self._is_busy = False
            for order in complete:
                order.done.set_result(None)
            self.begin()

        self._loop.submit(run, ended, ended)

    def execute(self, steps: list[PortStep]) -> None:
        try:
            with Netlink(netns.HOST) as host:
                self._driver.execute(host, steps)
        except BaseException as error:
            for step in steps:
                step.error = step.error or one_line(error)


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
    """For a host without Open vSwitch: each port is a veth into a bridge per network."""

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
