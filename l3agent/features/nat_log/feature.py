"""`snat_log`: a line for the start and the end of each translated connection, and for what the log missed."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from l3agent.features.feature import Context, Feature, Sample, Series, ServiceRow
from l3agent.features.nat_log.lines import (
    EXTENSION,
    LogQuota,
    NatEvent,
    NatEvents,
    connection,
    line,
    place,
    quoted,
)
from l3agent.features.network_log import Lines, NetworkLog, NetworkLogSettings, line_counts
from l3agent.loop import Loop, Retries, Timer
from l3agent.model.components import NamespaceId
from l3agent.model.router import CloudPort, Router, VmPort
from l3agent.model.values import IP, Tagged
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.diagnostics import Finding
from l3agent.state.namespace import Job, Namespace, Outcome

# Seconds between two calls, and between two questions about one address.
_CALL_SPACING, _ADDRESS_SPACING = 1.0, 30.0
_MOST_PER_CALL = 200
# A namespace, and a fixed address behind it.
Key = tuple[NamespaceId, str]
_SYSCTLS = (
    # By default, a connection that begins while no agent listens never tells of its end.
    ("net/netfilter/nf_conntrack_events", 1),
    # So that the line for the end has the start too.
    ("net/netfilter/nf_conntrack_timestamp", 1),
)
_LINES_PER_CONNECTION = 2
# The kernel may end a minute's expired connections at once.
_SWEEP_SECONDS = 60


class PortLookups:
    """Asks the server which ports have the fixed addresses of logged connections.

    The question always follows the connection, so the answer is never that of an address's earlier owner.
    """

    def __init__(
        self, loop: Loop, api: PluginApi, write: Callable[[list[tuple[NamespaceId, str]]], None]
    ) -> None:
        """`write` gets a namespace and the fields of a line for each answer."""
        self._loop, self._api, self._write = loop, api, write
        self._timer = Timer(loop, self._call)
        self._failures = Retries(loop, "Looking up the ports for the NAT log")
        self._is_calling = False
        # Each with the id of its subnet.
        self._waiting: dict[Key, str] = {}
        self._asked_at: dict[Key, float] = {}

    def ask(self, name: NamespaceId, router: Router, addresses: Iterable[str]) -> None:
        if new := [IP(address) for address in addresses if (name, address) not in self._waiting]:
            subnets = [pair for port in router.all_interfaces for pair in port.addresses_by_subnet()]
            self._waiting.update(((name, ip), id_) for ip in new for id_, own in subnets if own.holds(ip))
            self._call_soon()

    def _call_soon(self) -> None:
        if self._waiting and not self._is_calling:
            self._timer.no_later_than(_CALL_SPACING)

    def _call(self) -> None:
        now = self._loop.now()
        self._asked_at = {key: time for key, time in self._asked_at.items() if time > now - _ADDRESS_SPACING}
        keys = list(
            itertools.islice((key for key in self._waiting if key not in self._asked_at), _MOST_PER_CALL)
        )
        if not keys:
            return self._call_soon()
        due = {key: self._waiting.pop(key) for key in keys}
        self._asked_at.update(dict.fromkeys(due, now))
        self._is_calling = True
        fixed_ips = {
            "ip_address": sorted({address for _, address in due}),
            "subnet_id": sorted(set(due.values())),
        }
        self._loop.submit(
            functools.partial(self._api.ports, fixed_ips=fixed_ips),
            functools.partial(self._answered, due),
            self._failed,
        )

    def _answered(self, due: dict[Key, str], ports: list[CloudPort]) -> None:
        self._failures.succeeded()
        found = {(fixed.subnet_id, str(fixed.ip_address)): port for port in ports for fixed in port.fixed_ips}
        lines = []
        for (name, address), subnet in due.items():
            port = found.get((subnet, address))
            fields = msgspec.structs.asdict(VmPort.of(port)) if port else {}
            lines.append(
                (name, quoted(address=address, **{f"port_{key}": value for key, value in fields.items()}))
            )
        self._write(lines)
        self._is_calling = False
        self._call_soon()

    def _failed(self, error: Exception) -> None:
        """The log stays without these ports, as a much later answer would prove nothing."""
        self._failures.failed(error)
        self._is_calling = False
        self._call_soon()


class NatLogFeature(Feature[None]):
    name = "nat_log"
    extensions = (EXTENSION,)
    settings_classes = (NetworkLogSettings,)
    driver = "l3agent.features.nat_log.driver:NatLogDriver"
    log: NetworkLog | None = None

    def extend(self, wanted: Namespace, component: RouterComponent, data: None) -> Namespace:
        if not wanted.nat.external_devices:
            return wanted
        settings = NetworkLogSettings(self.conf)
        burst = _LINES_PER_CONNECTION * settings.burst + _SWEEP_SECONDS * settings.rate
        quota = LogQuota(_LINES_PER_CONNECTION * settings.rate, burst)
        return replace(wanted, sysctls=(*wanted.sysctls, *_SYSCTLS)).with_state(quota)

    def start(self, context: Context) -> None:
        self._context = context
        self.log = NetworkLog(context.loop, "NAT log", NetworkLogSettings(self.conf))
        self._ports = PortLookups(context.loop, context.api, functools.partial(self._note, "port"))
        # Such a request is translated too, but never leaves the router.
        self._metadata = self.host.metadata and f"{self.host.metadata.ipv4_address}:80"
        # By namespace, the lost lines that the log has yet to tell of.
        self._untold: collections.Counter[NamespaceId] = collections.Counter()

    def _note(
        self, event: str, subjects: Iterable[tuple[NamespaceId, str]], first: str | None = None
    ) -> None:
        """Write a line about each namespace, with more fields. `first` is an event of the whole host."""

        now = self._context.loop.wall_time()
        texts = [line(first, now, quoted(host=self.host.name))] if first else []
        texts += (line(event, now, place(self.host.name, name) + more) for name, more in subjects)
        assert self.log
        self.log.add([(text, now) for text in texts])

    def found(self, namespaces: Sequence[NamespaceId]) -> None:
        """Say which routers are still here. The connections of all others are over."""
        self._note("kept", ((name, "") for name in namespaces if not name.is_fip), first="agent_start")

    def stop(self) -> None:
        self._tell_losses()
        self._note("", (), first="agent_stop")

    def is_busy(self) -> bool:
        return bool(self.log and self.log.waiting)

    def reconciled(self, job: Job, outcome: Outcome, *, is_check: bool) -> None:
        """Note a namespace that has gone. It takes its connections along, and the kernel tells of none."""
        actions = {change.action for change in outcome.changes if change.kind == "namespace"}
        if not job.name.is_fip and ("remove" in actions or ("add" in actions and is_check)):
            self._note("gone", [(job.name, "")])

    def heard(self, message: Tagged) -> None:
        if not (isinstance(message, NatEvents) and self.log):
            return
        lost = collections.Counter(message.lost)
        for name, events in message.events.items():
            info = self._context.info_of(name)
            if not self.log.add(self._lines(name, info.router if info else None, events), len(events)):
                lost[name] += len(events)
            elif info:
                starts = (e for e in events if not e.is_end and e.original[1] != self._metadata)
                self._ports.ask(
                    name, info.router, {fixed for event in starts for _, fixed in event.translations}
                )
        self.log.count_lost(lost.total())
        if lost and not self._untold:
            self.log.add(self._when_written())
        self._untold += lost

    def _when_written(self) -> Lines:
        """Stands in the log's queue, so that losses are told once for all the time that a slow disk takes."""
        self._context.loop.post(self._tell_losses)
        yield from ()

    def _tell_losses(self) -> None:
        untold, self._untold = self._untold, collections.Counter()
        self._note("lost", [(name, quoted(lines=count)) for name, count in untold.items()])

    def _lines(
        self, name: NamespaceId, router: Router | None, events: list[NatEvent]
    ) -> Iterable[tuple[str, float]]:
        whose = place(self.host.name, name) + quoted(router_project_id=router and router.project_id)
        floating = (*router.floating_ips, *router.forwarding_ips) if router else ()
        by_address = {str(ip.floating_ip_address): ip for ip in floating}
        for event in (event for event in events if event.original[1] != self._metadata):
            # A hairpin connection has two translations, and either could be asked about.
            public, fixed = event.translations[0] if len(event.translations) == 1 else ("", "")
            ip = by_address.get(public)
            # The floating IP may lead to another port by now.
            is_its = ip is not None and ip.fixed_ip_address in (fixed, None)
            owner = quoted(project_id=ip.project_id, port_id=ip.port_id) if ip and is_its else ""
            yield connection(event, whose + owner), event.time

    def metrics(self, rows: Sequence[tuple[str, ServiceRow]], samples: Sequence[Sample]) -> Iterator[Series]:
        yield line_counts("nat_log", self.log)

    def doctor(self, server: PluginApi | None) -> Iterable[Finding]:
        return NetworkLogSettings(self.conf).doctor() if self.is_on() and not server else ()
