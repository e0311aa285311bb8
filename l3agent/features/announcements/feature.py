"""The service half of announced networks: what to announce, and what the operators' commands say of it."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from neutron_lib import constants
from oslo_config.cfg import ConfigOpts

from l3agent.errors import L3AgentError
from l3agent.features.announcements import wanted as decision
from l3agent.features.announcements.state import AnnouncedRoutes, Announcements, AnnouncementSettings
from l3agent.features.feature import Feature, Sample, Series, ServiceRow
from l3agent.model import agent_modes
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.parsing import PortObject, parse_objects
from l3agent.model.router import CloudPort, Router, SubnetObject
from l3agent.model.values import IP, Text
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.saved import SavedReplies, SnapshotPart
from l3agent.rpc.transport import Topic, pushes_of
from l3agent.state.diagnostics import Finding
from l3agent.state.namespace import Job, Namespace, Outcome
from l3agent.state.usage import Count

LocalPorts = tuple[CloudPort, ...]
_KIND, _HOST = "announcement", "binding:host_id"
_REMEDIES = {
    "unwired": "see that the Open vSwitch agent on this host runs, and read its log",
    "gateway_silent": "run `l3agent doctor`, which checks the host's settings",
    "no_device": "set the device up, or mend [l3agent] announced_networks",
}


class _PushedPort(PortObject, frozen=True):
    network_id: Text | None = None


class _LocalPortsSnapshot(SnapshotPart):
    by_key = ("local_ports",)

    def record(
        self, method: str, arguments: dict[str, Any], ask: Callable[[], Any], files: dict[str, Any]
    ) -> Any:
        if method != "get_ports" or _HOST not in arguments["filters"]:
            return NotImplemented
        reply = files.setdefault("local_ports", {})[arguments["filters"]["network_id"][0]] = ask()
        return reply

    def replay(self, method: str, arguments: dict[str, Any], saved: SavedReplies) -> Any:
        if method != "get_ports" or _HOST not in arguments["filters"]:
            return NotImplemented
        return saved.by_key("local_ports", arguments["filters"]["network_id"][0])


class AnnouncementFeature(Feature[LocalPorts]):
    name = "announcements"
    settings_classes = (AnnouncementSettings,)
    driver = "l3agent.features.announcements.driver:AnnouncementDriver"
    snapshot = _LocalPortsSnapshot()
    saved_as = LocalPorts

    def __init__(self, host: HostSettings, conf: ConfigOpts) -> None:
        super().__init__(host, conf)
        self.reported = {"announced_networks": [network for network, _ in host.announced_networks]}
        self._last: dict[NamespaceId, AnnouncedRoutes] = {}
        if agent_modes.has_fip_namespaces(host.mode):
            ports = pushes_of(PortObject)
            self.topics = (Topic(ports.name, ports.version, {"push": self._pushed}, ports.resource_versions),)

    def is_on(self) -> bool:
        return bool(self.host.announced_networks)

    def _pushed(self, message: dict[str, Any]) -> Iterator[str]:
        """No router's message tells a host that a VM has left. One that has come is known by its network."""
        for port in parse_objects(message.get("resource_list"), _PushedPort):
            yield port.id
            if port.host == self.host.name and port.network_id:
                yield f"ports of {port.network_id}"

    def _scoped_networks(self, router: Router) -> list[str]:
        return sorted({port.network_id for port, _, _ in decision.scoped_subnets(router)})

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: LocalPorts | None
    ) -> LocalPorts:
        is_announced = router.gw_port and self.host.announced_device(router.gw_port.network_id)
        if not is_announced or component is not ComponentType.DISTRIBUTED or not self.topics:
            return ()
        found = []
        for network in self._scoped_networks(router):
            ask = functools.partial(calls.api.ports, network_id=[network], **{_HOST: [self.host.name]})
            found += calls.once(("local ports", network), ask)
        return tuple(
            CloudPort(port.id, port.fixed_ips)
            for port in sorted(found, key=lambda port: port.id)
            if not (port.device_owner or "").startswith(constants.DEVICE_OWNER_NETWORK_PREFIX)
        )

    def refers_to(self, router: Router, data: LocalPorts | None) -> Iterable[str]:
        return [
            *(port.id for port in data or ()),
            *(f"ports of {id_}" for id_ in self._scoped_networks(router)),
        ]

    def size(self, data: LocalPorts) -> int:
        return len(data)

    def extend(self, wanted: Namespace, component: RouterComponent, data: LocalPorts | None) -> Namespace:
        gateway, agent_gateway = component.info.router.gw_port, component.info.agent_gateway
        if not gateway or not self.host.announced_device(gateway.network_id):
            return wanted
        if wanted.fip_link and agent_gateway:
            return decision.for_fip_link(wanted, component, wanted.fip_link, agent_gateway, data or ())
        return decision.for_gateway(wanted, component, gateway) if wanted.nat.gateway else wanted

    def extend_fip_namespace(self, wanted: Namespace) -> Namespace:
        (port,) = wanted.ports
        is_announced = self.host.announced_device(port.network_id)
        return decision.with_only_gateway_on_link(wanted, port.device) if is_announced else wanted

    def reconciled(self, job: Job, outcome: Outcome, *, is_check: bool) -> None:
        if report := outcome.report(AnnouncedRoutes):
            self._last[job.name] = report
        else:
            self._last.pop(job.name, None)

    def describe(self, data: LocalPorts, outcome: Outcome) -> Iterator[ServiceRow]:
        if (found := outcome.report(AnnouncedRoutes)) and (found.routes or found.missing):
            status = {None: "ACTIVE", "standby": "STANDBY", "unwired": "DOWN", "gateway_silent": "DOWN"}
            yield ServiceRow(
                _KIND,
                found.network_id,
                found.device,
                status.get(found.cause, "ERROR"),
                f"{len(found.routes)} of {len(found.routes) + len(found.missing)} routes",
                found.cause,
                found.reason,
                is_passing=found.cause in ("standby", "unwired"),
            )

    def show(
        self,
        wanted: Namespace,
        component: RouterComponent,
        data: LocalPorts | None,
        counters: Mapping[str, Count],
    ) -> Mapping[str, Any]:
        state, found = wanted.state(Announcements), self._last.get(wanted.name)
        present = set(found.routes if found else ())
        rows = [
            {
                "prefix": item.prefix,
                "kind": item.kind,
                "via": holder.address,
                "has_route": item.prefix in present,
            }
            for holder in (state.holders if state else ())
            for item in holder.announcements
        ]
        return {"announcements": rows}

    def route_to(self, name: NamespaceId, address: IP) -> str | None:
        found = self._last.get(name)
        return next((prefix for prefix in (found.routes if found else ()) if prefix.holds(address)), None)

    def metrics(self, rows: Sequence[tuple[str, ServiceRow]], samples: Sequence[Sample]) -> Iterator[Series]:
        counts = collections.Counter[tuple[str, str]]()
        for network, _ in self.host.announced_networks:
            counts.update({(network, "present"): 0, (network, "missing"): 0})
        for found in list(self._last.values()):
            counts[found.network_id, "present"] += len(found.routes)
            counts[found.network_id, "missing"] += 0 if found.cause == "standby" else len(found.missing)
        yield Series(
            "announced_routes",
            "The routes for BGP that are present or missing. A standby counts for neither.",
            ["network_id", "state"],
            counts,
        )

    def check(
        self, wanted: Namespace, rows: Sequence[Mapping[str, Any]], peer: IP | None
    ) -> Iterator[Finding]:
        for row in (row for row in rows if row["kind"] == _KIND and row["cause"] != "standby"):
            if row["cause"]:
                text = f"the host has {row['detail']} to announce: {row['reason']}"
                yield Finding(_KIND, "error", text, _REMEDIES.get(row["cause"], "read the log"), wanted.name)
            else:
                text = (
                    f"the host has {row['detail']} to announce; only its BGP daemon knows who has learnt them"
                )
                yield Finding(_KIND, "ok", text, None, wanted.name)

    def doctor(self, server: PluginApi | None) -> Iterator[Finding]:
        for network, _ in self.host.announced_networks if server else ():
            try:
                if server and not server.pull_all(SubnetObject, network_id=[network]):
                    text = f"the server knows no subnet of a network {network}"
                    yield Finding(self.name, "error", text, "mend [l3agent] announced_networks")
            except L3AgentError as error:
                yield Finding(self.name, "warning", f"network {network} was not looked up: {error.cause}")
