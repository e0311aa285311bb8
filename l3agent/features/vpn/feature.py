"""`vpnaas`: IPsec tunnels from the namespace that has a router's gateway."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from l3agent.errors import ConfigError
from l3agent.features.feature import Feature, Sample, Series, ServiceRow
from l3agent.features.vpn import rules, services
from l3agent.features.vpn.guard import VpnGuardFeature
from l3agent.features.vpn.prefixes import Guarded, VpnPrefixes, listed_for
from l3agent.features.vpn.services import Connection, Service, Services
from l3agent.features.vpn.state import (
    MAX_VPN_PREFIX_PAIRS,
    Tunnels,
    TunnelStates,
    UsageOfTunnels,
    VpnSettings,
    tunnels_of,
)
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.router import Router
from l3agent.model.values import IP, Value
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.transport import Method
from l3agent.state.dataplane import Dataplane
from l3agent.state.diagnostics import Finding, KernelNeed
from l3agent.state.namespace import Namespace, Outcome

_PASSING = ("negotiating", "waiting")
_REMEDY = (
    "compare the connection with the peer's settings; docs/reference/vpn.md tells how to watch a negotiation"
)


class ServiceStatus(Value, frozen=True):
    """The server takes no connection's status without its service's."""

    status: str
    # Ids and statuses.
    connections: tuple[tuple[str, str], ...] = ()


def _enabled(data: Services) -> list[Connection]:
    return [c for service in data if service.admin_state_up for c in service.connections if c.admin_state_up]


def _still_listed(connections: list[Connection], router: Router) -> list[Connection]:
    """The plugin tells of a deletion also while the VPN plugin is silent, or hides the services."""
    if (prefixes := listed_for(router)) is None:
        return connections
    listed = {Guarded.of([each]) for each in prefixes}
    return [c for c in connections if Guarded.of([VpnPrefixes(c.local_cidrs, c.peer_cidrs)]) in listed]


def _state(service: Service, connection: Connection, outcome: Outcome) -> tuple[str, str | None, str | None]:
    """A connection's status, with the cause and the reason if it is enabled and does not work."""
    if not (service.admin_state_up and connection.admin_state_up):
        return "DOWN", None, None
    if reason := next((item.reason for item in outcome.refused if item.id == connection.id), None):
        return "ERROR", "error", reason
    if (states := outcome.report(TunnelStates)) is None:
        return "UNKNOWN", None, None
    if (state := states.by_id.get(connection.id)) is None:
        return ("ERROR", "error", outcome.errors[0]) if outcome.errors else ("DOWN", None, None)
    return "DOWN" if state.cause else "ACTIVE", state.cause, state.reason


class VpnFeature(Feature[Services]):
    """Runs the tunnels. The guard hears the server's casts, and has their routers fetched."""

    name = "vpn"
    extensions = ("vpnaas",)
    replaces = ("neutron_vpnaas",)
    settings_classes = (VpnSettings,)
    driver = "l3agent.features.vpn.driver:VpnDriver"
    saved_as = Services
    status_when_gone = ServiceStatus("DOWN")

    def validate(self) -> None:
        if not (settings := VpnSettings(self.conf)).is_in_use:
            return
        for name in settings.device_drivers:
            if not name.endswith(("StrongSwanDriver", "LibreSwanDriver", "OpenSwanDriver")):
                raise ConfigError(
                    f"[vpnagent] vpn_device_driver: {name} needs the stock agent",
                    "keep that agent on this host",
                )
        if settings.names_libreswan and not settings.replace_libreswan:
            raise ConfigError(
                "[vpnagent] vpn_device_driver is libreswan's, and l3agent runs strongSwan: "
                "a takeover ends each tunnel once, and negotiates it anew",
                "to accept that, install strongSwan and set [l3agent] vpn_replace_libreswan = true",
            )

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Services | None
    ) -> Services | None:
        if component is ComponentType.DISTRIBUTED or not router.gw_port or listed_for(router) == ():
            return ()
        if current is not None:
            return current
        # A disabled agent keeps what it has.
        with contextlib.suppress(services.AgentDisabled):
            return services.of_router(calls, self.host.name, router.id)
        return None

    def without_secrets(self, data: Services) -> Services:
        def keyless(connection: Connection) -> Connection:
            return replace(
                connection, settings=connection.settings and replace(connection.settings, psk=None)
            )

        return tuple(
            replace(service, connections=tuple(map(keyless, service.connections))) for service in data
        )

    def size(self, data: Services) -> int:
        return min(sum(connection.pair_count for connection in _enabled(data)), MAX_VPN_PREFIX_PAIRS)

    def extend(self, wanted: Namespace, component: RouterComponent, data: Services | None) -> Namespace:
        router = component.info.router
        if component.type is ComponentType.DISTRIBUTED or not router.gw_port or data == ():
            return wanted
        if data is None:
            return wanted.with_table(rules.TABLE, (), provisional=True).with_state(Tunnels(None))
        addresses = {address.ip for address in router.gw_port.addresses}
        connections = _still_listed(_enabled(data), router)
        found, left_out = services.decide(connections, addresses)
        if found:
            mtus = {each.id: each.settings.mtu for each in connections if each.settings}
            wanted = rules.add_tunnels(wanted, router, found, mtus)
        return wanted.leaving_out(left_out)

    def statuses(self, data: Services, outcome: Outcome) -> dict[str, ServiceStatus]:
        """The services' statuses. Of an HA router's members, only the active one reports."""
        if outcome.primary is False or outcome.report(TunnelStates) is None:
            return {}
        found = {}
        for service in data:
            each = {c.id: _state(service, c, outcome)[0] for c in service.connections}
            running = [each[c.id] for c in service.connections if service.admin_state_up and c.admin_state_up]
            status = "DOWN" if not running else "ERROR" if set(running) == {"ERROR"} else "ACTIVE"
            found[service.id] = ServiceStatus(status, tuple(each.items()))
        return found

    def statuses_on_server(self, data: Services) -> dict[str, ServiceStatus]:
        return {s.id: ServiceStatus(s.status, tuple((c.id, c.status) for c in s.connections)) for s in data}

    def report(self, api: PluginApi, router_id: str, statuses: dict[str, ServiceStatus]) -> None:
        def entry(status: str, **more: object) -> dict[str, Any]:
            # Without the flag, a pending resource would stay so.
            return {"status": status, "updated_pending_status": True, **more}

        report = [
            entry(s.status, id=id_, ipsec_site_connections={c: entry(status) for c, status in s.connections})
            for id_, s in statuses.items()
        ]
        api.call(Method("update_status", topic=services.PLUGIN_TOPIC), status=report)

    def describe(self, data: Services, outcome: Outcome) -> Iterator[ServiceRow]:
        for service in data:
            for c in service.connections:
                status, cause, reason = _state(service, c, outcome)
                if outcome.primary is False and status == "DOWN":
                    status, cause, reason = "STANDBY", None, None
                peer = f" at {c.settings.peer_address}" if c.settings else ""
                detail = f"{', '.join(c.local_prefixes[:5])} to {', '.join(c.peer_prefixes[:5])}{peer}"
                yield ServiceRow(
                    c.resource.kind, c.id, str(c.name or ""), status, detail, cause, reason, cause in _PASSING
                )

    def add_details(self, dataplane: Dataplane, rows: Mapping[NamespaceId, list[dict[str, Any]]]) -> None:
        """Ask each charon for its SAs' age and bytes."""
        names = [name for name, own in rows.items() if any(row["kind"] == services.CONNECTION for row in own)]
        usage = UsageOfTunnels(names).put_to(dataplane) if names else {}
        for row in (row for name in names for row in rows[name] if row["id"] in usage):
            row.update(msgspec.structs.asdict(usage[row["id"]]))
            used = "its SA is {sa_age_seconds} s old, with {bytes_in} bytes in and {bytes_out} out".format(
                **row
            )
            row["condition"] = "; ".join(filter(None, [row["reason"], used]))

    def metrics(self, rows: Sequence[tuple[str, ServiceRow]], samples: Sequence[Sample]) -> Iterator[Series]:
        down = {(router, r.id, r.cause): 1 for router, r in rows if r.kind == services.CONNECTION and r.cause}
        text = "1 for each enabled VPN connection that does not work."
        yield Series("vpn_connection_down", text, ["router_id", "connection_id", "cause"], down)

    def check(
        self, wanted: Namespace, rows: Sequence[Mapping[str, Any]], peer: IP | None
    ) -> Iterator[Finding]:
        """A tunnel that is down is the cause only if the operator has named an address behind its peer."""
        asked = {
            t.id for t in tunnels_of(wanted) or () if peer and any(p.holds(peer) for p in t.peer_prefixes)
        }
        for row in (row for row in rows if row["kind"] == services.CONNECTION):
            text = f"connection {row['id']} is {row['status']}: {row['condition'] or ''}"
            if row["cause"]:
                yield Finding(
                    "VPN", "error" if row["id"] in asked else "unproven", text, _REMEDY, wanted.name
                )
            elif row["status"] == "ACTIVE":
                yield Finding("VPN", "ok", text, None, wanted.name)

    def encrypts(self, wanted: Namespace, one: IP, other: IP) -> tuple[str, str] | None:
        found = (tunnel for tunnel in tunnels_of(wanted) or () if tunnel.joins(one, other))
        return next(((tunnel.id, "encrypted, through the VPN tunnel") for tunnel in found), None)

    def kernel_needs(self) -> Iterator[KernelNeed]:
        if VpnSettings(self.conf).is_in_use:
            yield KernelNeed.of_rule("IPsec rules", "rt ipsec missing meta ipsec missing drop", "xfrm_user")


FEATURES = (VpnGuardFeature, VpnFeature)
