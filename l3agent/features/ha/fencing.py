"""Takes a router off a member whose keepalived has died or hangs."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from l3agent import files
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.linux import addresses, links, netns, routes
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.errors import DataplaneError, failure_means_no, one_line
from l3agent.features.ha.adverts import RESIGNING, HaPort
from l3agent.features.ha.feature import VrrpSettings
from l3agent.features.ha.keepalived import Keepalived, VrrpChild
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP
from l3agent.state.namespace import Change
from l3agent.state.network import is_port

LOG = logging.getLogger(__name__)
_SHORTEST_SWEEP, _FENCES_AT_ONCE = 1.0, 8
# How many sweeps without a pulse are a hang. A peer takes over after 3.4 intervals. A standby that computes
# or waits for the kernel harms nobody, and may be loading a huge config.
_IDLE_SWEEPS, _BUSY_PRIMARY_SWEEPS, _BUSY_STANDBY_SWEEPS = 2, 3, 30
_PULSE = re.compile(r"\nState:\s(.).*\nvoluntary_ctxt_switches:\s(\d+)", re.DOTALL)


def holds(netlink: Netlink, primary_address: IP) -> bool:
    with netlink.entered():
        return addresses.holds(primary_address)


def strip(netlink: Netlink, primary_address: IP) -> None:
    """Remove the router's addresses and routes. The primary goes first, so a pass sees the new role."""
    devices, present = links.read_all(netlink), addresses.read(netlink)
    served = links.Links((n, link) for n, link in devices.items() if is_port(n) and not n.startswith("ha-"))
    primary = [address for address in present if address.cidr.startswith(f"{primary_address}/")]
    for change in (
        *addresses.plan(netlink, devices, primary, ()),
        *routes.plan(netlink, devices, routes.read(netlink), ())[1],
        *addresses.plan(netlink, served, present, ()),
    ):
        # One removal takes others along, and the pass that follows reports what is left.
        with contextlib.suppress(OSError, DataplaneError):
            change.run()
    if holds(netlink, primary_address):
        raise DataplaneError(f"the kernel keeps {primary_address}")


def step_down(netlink: Netlink, settings: VrrpSettings, primary_address: IP) -> None:
    strip(netlink, primary_address)
    # Without its HA port it can tell nobody.
    with (
        contextlib.suppress(DataplaneError),
        contextlib.closing(HaPort.find(netlink, settings, primary_address)) as port,
    ):
        port.advertise(RESIGNING)


def plan(
    netlink: Netlink, name: str, keepalived: Keepalived, settings: VrrpSettings, primary_address: IP
) -> list[Change]:
    vrrp_child = keepalived.vrrp_child(name)
    if (vrrp_child and not programs.is_stopped(vrrp_child.pid)) or not holds(netlink, primary_address):
        return []
    why = "is stopped" if vrrp_child else "does not run"
    what = f"{primary_address} and the router's own (keepalived {why})"

    def run() -> None:
        keepalived.stepping_down(name)
        step_down(netlink, settings, primary_address)

    return [Change("remove", "address", what, run)]


class Pulse(NamedTuple):
    # How often it has gone to sleep.
    sleeps: int
    # It computes, or waits for a processor or for the kernel.
    is_busy: bool


def pulse_of(pid: int) -> Pulse | None:
    with failure_means_no():
        if found := _PULSE.search(files.read(f"/proc/{pid}/status") or ""):
            return Pulse(int(found[2]), found[1] in "RD")
    return None


def has_unread_adverts(pid: int) -> bool:
    """Whether an advert waits in any VRRP socket of the process's namespace."""
    with failure_means_no():
        rows = (line.split() for line in (files.read(f"/proc/{pid}/net/raw") or "").splitlines()[1:])
        return any(row[1].endswith((":0070", ":0033")) and not row[4].endswith(":00000000") for row in rows)
    return False


@dataclasses.dataclass
class _Watched:
    name: NamespaceId
    vrrp_child: VrrpChild
    primary_address: IP
    sleeps: int | None = None
    silent_sweeps: int = 0
    # Those in which it had the addresses. A standby whose peer is gone sleeps until it takes over.
    silent_as_primary: int = 0

    def holds_addresses(self) -> bool:
        with failure_means_no(), netns.entered(self.name):
            return addresses.holds(self.primary_address)
        return False


class Watchdog:
    """Fences a member whose keepalived has died or hangs, without waiting for a pass.

    A live keepalived goes to sleep after each advert that it sends or hears, and the kernel counts that.
    It runs on the loop. Fencing has threads of its own, so that no pass can delay it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._loop, self._settings = runtime, runtime.loop, runtime.settings.of(VrrpSettings)
        self._watched: dict[NamespaceId, _Watched] = {}
        self._next_sweep = Timer(self._loop, self._sweep)
        self._fences = concurrent.futures.ThreadPoolExecutor(_FENCES_AT_ONCE, "Fence")

    def watch(self, name: NamespaceId, vrrp_child: VrrpChild | None, primary_address: IP) -> None:
        known = self._watched.get(name)
        if vrrp_child and not (
            known and (known.vrrp_child, known.primary_address) == (vrrp_child, primary_address)
        ):
            watched = self._watched[name] = _Watched(name, vrrp_child, primary_address)
            if not self._next_sweep.is_running:
                self._next_sweep.start(0)
            self._loop.on_exit(vrrp_child.pid, lambda: self._condemn(watched, "has died"))

    def adopt(self, names: Iterable[NamespaceId]) -> None:
        """Watch the members that are there at the start, as the server may not name them for long."""

        def examine(name: NamespaceId) -> None:
            keepalived = Keepalived(name.owner_id, self._runtime)
            if address := keepalived.primary_address():
                with self._failing_alone(name), Netlink.open(name) as netlink:
                    for change in plan(netlink, name, keepalived, self._settings, address):
                        LOG.warning("%s: %s", name, change.difference)
                        change.run()
                    self._loop.post(functools.partial(self.watch, name, keepalived.vrrp_child(name), address))

        for name in filter(netns.exists, names):
            self._fences.submit(examine, name)

    def forget(self, name: NamespaceId) -> None:
        self._watched.pop(name, None)

    def _sweep(self) -> None:
        if self._watched:
            self._next_sweep.start(max(self._settings.interval, _SHORTEST_SWEEP))
        for watched in list(self._watched.values()):
            if pulse := pulse_of(watched.vrrp_child.pid):
                watched.silent_sweeps = watched.silent_sweeps + 1 if pulse.sleeps == watched.sleeps else 0
                watched.sleeps = pulse.sleeps
                is_primary = watched.silent_sweeps > 0 and watched.holds_addresses()
                watched.silent_as_primary = watched.silent_as_primary + 1 if is_primary else 0
                if watched.silent_sweeps >= _IDLE_SWEEPS and _hangs(watched, pulse):
                    self._condemn(watched, "hangs")

    def rival_heard(self, name: NamespaceId) -> None:
        """Check at once whether keepalived hangs, as a peer may take over long before the second sweep."""

        def check() -> None:
            assert watched
            # The queue first: an advert that arrives after that wakes a live keepalived.
            unread = has_unread_adverts(watched.vrrp_child.pid)
            if before and unread and not before.is_busy and pulse_of(watched.vrrp_child.pid) == before:
                self._condemn(watched, "hangs")

        if watched := self._watched.get(name):
            before = pulse_of(watched.vrrp_child.pid)
            Timer(self._loop, check).start(self._settings.interval / 4)

    def _condemn(self, watched: _Watched, why: str) -> None:
        if self._watched.get(watched.name) is watched:
            del self._watched[watched.name]
            self._fences.submit(self._fence, watched, why)

    def _fence(self, watched: _Watched, why: str) -> None:
        """The end of keepalived's parent brings the pass that starts another."""
        name = watched.name
        with self._failing_alone(name):
            try:
                if watched.holds_addresses():
                    LOG.warning("%s gives up its addresses: keepalived %s", name, why)
                    self._runtime.stepping_down(name)
                    with Netlink.open(name) as netlink:
                        step_down(netlink, self._settings, watched.primary_address)
                elif not programs.has_ended(watched.vrrp_child.pid):
                    LOG.warning("%s: keepalived %s, and is replaced", name, why)
            finally:
                Keepalived(name.owner_id, self._runtime).kill_family(watched.vrrp_child)

    @contextlib.contextmanager
    def _failing_alone(self, name: NamespaceId) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if netns.exists(name):
                LOG.error("%s could not be fenced: %s", name, one_line(error))
                self._runtime.ask_for_pass(name)

    def close(self) -> None:
        self._watched.clear()
        self._fences.shutdown()


def _hangs(watched: _Watched, pulse: Pulse) -> bool:
    """Whether a silent keepalived hangs. A standby in its fault state has no timer, and may sleep on."""
    if watched.silent_as_primary:
        return watched.silent_as_primary >= (_BUSY_PRIMARY_SWEEPS if pulse.is_busy else _IDLE_SWEEPS)
    if pulse.is_busy:
        return watched.silent_sweeps >= _BUSY_STANDBY_SWEEPS
    return programs.is_stopped(watched.vrrp_child.pid) or has_unread_adverts(watched.vrrp_child.pid)
