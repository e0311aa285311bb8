"""The long-lived parts of the dataplane, which every pass shares."""

import concurrent.futures
import contextlib
from collections.abc import Iterator

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.daemons.supervisor import Supervisor
from l3agent.dataplane.events.connections import ConnectionEvents
from l3agent.dataplane.events.drift import DriftDetector
from l3agent.dataplane.events.ha_roles import HaRoles
from l3agent.dataplane.events.kernel import KernelEvents
from l3agent.dataplane.events.packet_logs import PacketLogs
from l3agent.dataplane.events.ports import PortEvents
from l3agent.dataplane.events.watcher import EventWatcher
from l3agent.dataplane.ipsec.tunnels import Tunnels
from l3agent.dataplane.linux.announcer import Announcer
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.shared_dumps import SharedDumps
from l3agent.dataplane.linux.sysctls import KeptSysctls
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.dataplane.nftables.driver import Netfilter
from l3agent.dataplane.ports.driver import InterfaceDriver
from l3agent.dataplane.ports.linuxbridge import LinuxBridge
from l3agent.dataplane.ports.plugger import Plugger
from l3agent.dataplane.scheduling import SharedLock
from l3agent.dataplane.stock.nat_takeover import NatTakeover
from l3agent.dataplane.vrrp.beacons import Beacons
from l3agent.dataplane.vrrp.watchdog import Watchdog
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.daemons import Vrrp
from l3agent.state.network import ProxiedAddress
from l3agent.threads import WatchedThreads

# So many namespaces can start or stop their daemons at once.
_DAEMON_THREADS = 16


def _interface_driver(settings: DataplaneSettings) -> InterfaceDriver:
    if settings.interface_driver == "linuxbridge":
        return LinuxBridge()
    from l3agent.dataplane.ports.openvswitch import OpenVswitch

    return OpenVswitch(settings.ovs)


class Drivers:
    def __init__(self, settings: DataplaneSettings) -> None:
        self._threads = threads = WatchedThreads()
        self.watcher = EventWatcher(threads)
        self._ha_roles = HaRoles(self.watcher)
        self._drift = DriftDetector(self.watcher)
        self._sources: tuple[KernelEvents, PortEvents] | None = None
        self.interfaces = _interface_driver(settings)
        self.plugger = Plugger(self.interfaces, threads)
        self.netfilter = Netfilter(threads)
        self.nat_takeover = NatTakeover(self.netfilter)
        self.daemons = Supervisor(settings, self.watcher.on_exit, self.watcher.mark_dirty)
        self.daemon_pool = concurrent.futures.ThreadPoolExecutor(_DAEMON_THREADS, "Daemons")
        self.tunnels = Tunnels(self.watcher, self.daemons.strongswan, settings.ipsec)
        self.packet_logs, self.connection_events = PacketLogs(self.watcher), ConnectionEvents()
        self.announcer = Announcer(self.interfaces.is_wired, threads)
        self.vrrp_settings = settings.vrrp
        self.watchdog = Watchdog(self.watcher, self._ha_roles, self.daemons.ha, settings.vrrp)
        self._beacons = Beacons(self.watcher, self._ha_roles, self.announcer)
        # A `fip-` namespace's own pass would take a router's half-built share for a leftover.
        self.fip_lock = SharedLock()
        self.fip_dumps = SharedDumps()
        self._sysctls = KeptSysctls()
        # By namespace. Both only make things prompt: a sweep, or the next ARP request, does the rest.
        self.plugged: dict[str, frozenset[str]] = {}
        self.announced: dict[str, frozenset[ProxiedAddress]] = {}

    def netlink(self, namespace: str) -> Netlink:
        return Netlink.open(namespace, self._sysctls)

    def listen_in(self, name: NamespaceId) -> None:
        """A pass calls this before it reads the namespace. A dry run does not."""
        with self.watcher.lock:
            if self._sources is None:
                kernel = KernelEvents(self.watcher, self._drift)
                self._sources = kernel, PortEvents(self.watcher, self._drift, self.interfaces)
            self._sources[0].watch(name)

    @contextlib.contextmanager
    def watching(self, attempt: NamespacePass) -> Iterator[None]:
        """Events in the namespace are judged only after this."""
        if attempt.dry_run:
            yield
            return
        name = NamespaceId(attempt.namespace)
        with self.watcher.lock:
            self._drift.pass_begins(name)
        try:
            yield
        finally:
            with self.watcher.lock:
                self._drift.pass_ended(name, attempt.expected, attempt.changes, failed=attempt.broken)

    @contextlib.contextmanager
    def amending(self, name: NamespaceId) -> Iterator[None]:
        with self.watcher.lock:
            expected = self._drift.amendment_begins(name)
        if expected is None:
            raise DataplaneError("it may have changed since its last pass")
        try:
            yield
        finally:
            with self.watcher.lock:
                expected.nftables_generation = self.netfilter.generation(name)
                self._drift.pass_ended(name, expected, (), failed=False)

    def watch_member(self, name: NamespaceId, vrrp: Vrrp) -> None:
        self._beacons.watch(name, vrrp)
        self._ha_roles.watch(name, vrrp)
        self.watchdog.watch(name, vrrp.primary_address.ip)

    def forget(self, namespace: NamespaceId) -> None:
        self._sysctls.forget(namespace)
        self.fip_dumps.forget(namespace)
        self.announcer.retain(namespace, ())
        self._ha_roles.forget(namespace)
        self._beacons.forget(namespace)
        self.watchdog.forget(namespace)
        self.tunnels.forget(namespace)
        self.packet_logs.forget(namespace)
        self.connection_events.forget(namespace)
        self.netfilter.forget(namespace)
        self.nat_takeover.forget(namespace)
        self.plugged.pop(namespace, None)
        self.announced.pop(namespace, None)

    def ended_threads(self) -> list[str]:
        return self._threads.ended() + self.interfaces.ended_threads()

    def close(self) -> None:
        self.daemon_pool.shutdown()
        self.daemons.close()
        self.watcher.stop()
        for part in (
            self.watchdog,
            self.tunnels,
            self.packet_logs,
            self.connection_events,
            self.plugger,
            self.announcer,
            self.netfilter,
            self.interfaces,
            self._sysctls,
            self._ha_roles,
        ):
            part.close()
        for source in self._sources or ():
            source.close()
        self.watcher.close()
