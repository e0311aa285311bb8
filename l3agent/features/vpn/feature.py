"""`vpnaas`: IPsec tunnels from the namespace that has a router's gateway."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from l3agent.config.services import VPN
from l3agent.features.feature import Feature, ServiceRow
from l3agent.features.vpn import services, tunnels
from l3agent.features.vpn.services import Connection, Service, Services
from l3agent.model.components import ComponentType
from l3agent.model.left_out import LeftOut
from l3agent.model.parsing import MAX_VPN_PREFIX_PAIRS
from l3agent.model.router import Router, parse_router_id
from l3agent.model.values import Value
from l3agent.routers import vpn_prefixes
from l3agent.routers.component import RouterComponent
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.topics import Topic
from l3agent.rpc.transport import Method
from l3agent.state.feature_table import FeatureTable, FilterChain, TablePart
from l3agent.state.namespace import Namespace
from l3agent.state.outcome import Outcome

_PLUGIN_TOPIC = "ipsec_driver"
_SMALLEST_MSS = 88


class ServiceStatus(Value, frozen=True):
    """The server takes no connection's status without its service's."""

    status: str
    # Ids and statuses.
    connections: tuple[tuple[str, str], ...] = ()


def _within_limit(data: Services) -> Iterator[tuple[Service, Connection, bool]]:
    """The smallest go first, so that one huge connection pushes no other out."""
    room = MAX_VPN_PREFIX_PAIRS
    found = ((service, connection) for service in data for connection in service.connections)
    for service, connection in sorted(found, key=lambda item: item[1].pair_count):
        room -= connection.pair_count
        yield service, connection, room >= 0


def _mss_clamp(connection: Connection, mtu: int, inner: str) -> TablePart:
    rules = [f'iifname "{inner}-*" oifname "{inner}-*" accept']
    for both_ways in vpn_prefixes.matches(connection.pairs()):
        mss = min(max(mtu - (40 if both_ways[0].startswith("ip ") else 60), _SMALLEST_MSS), 65535)
        rules += (f"{match} tcp flags syn tcp option maxseg size set {mss}" for match in both_ways)
    chain = FilterChain("clamp_mss", tuple(rules), "forward", -15)
    return TablePart(f"MTU of {connection.id}", (chain,), resource=connection.resource)


def _connection_status(service: Service, connection: Connection, outcome: Outcome) -> str:
    if not (service.admin_state_up and connection.admin_state_up):
        return "DOWN"
    return (outcome.tunnels or {}).get(connection.id, "ERROR")


class VpnFeature(Feature[Services]):
    name = vpn_prefixes.TABLE
    extensions = (VPN,)
    topics = (
        Topic("ipsec_agent", "1.0", {"vpnservice_updated": lambda m: [parse_router_id(m.get("router"))]}),
    )
    saved_as = Services
    status_when_gone = ServiceStatus("DOWN")

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Services | None
    ) -> Services:
        if component is ComponentType.DISTRIBUTED or not router.gw_port:
            return ()
        if current is not None:
            return current
        method = Method("get_vpn_services_on_host", topic=_PLUGIN_TOPIC)
        found = calls.once(self.name, lambda: services.by_router(calls.api.call(method, host=calls.api.host)))
        return tuple(sorted(map(services.parse_service, found.get(router.id, ())), key=lambda each: each.id))

    def without_secrets(self, data: Services) -> Services:
        def keyless(connection: Connection) -> Connection:
            return replace(
                connection, settings=connection.settings and replace(connection.settings, psk=None)
            )

        return tuple(
            replace(service, connections=tuple(map(keyless, service.connections))) for service in data
        )

    def size(self, data: Services) -> int:
        return sum(connection.pair_count for _, connection, fits in _within_limit(data) if fits)

    def extend(self, wanted: Namespace, component: RouterComponent, data: Services | None) -> Namespace:
        gateway = component.info.router.gw_port
        if component.type is ComponentType.DISTRIBUTED or not gateway or data == ():
            return wanted
        wanted = replace(wanted, nat=replace(wanted.nat, has_tunnels=True))
        if data is None:
            unknown = FeatureTable(self.name, (), provisional=True, holds_takeover=True)
            return replace(wanted.having(unknown), tunnels=None)
        addresses = {address.ip for address in gateway.addresses}
        inner = "sg" if component.type is ComponentType.CENTRALIZED else "qr"
        pairs, clamps, found, left_out = set(), [], [], list[LeftOut]()
        for service, connection, fits in _within_limit(data):
            resource = connection.resource
            if not fits:
                left_out.append(
                    resource.left_out(f"a router can have {MAX_VPN_PREFIX_PAIRS} pairs of prefixes")
                )
                continue
            pairs.update(connection.pairs())
            if service.admin_state_up and connection.admin_state_up:
                try:
                    found.append(tunnels.tunnel(connection, addresses, strict=self.host.vpn_strict_proposals))
                except tunnels.Unusable as reason:
                    left_out.append(resource.left_out(str(reason)))
                else:
                    assert connection.settings
                    left_out += (
                        LeftOut("VPN option", connection.id, text)
                        for text in tunnels.deviations(connection.settings)
                    )
                    clamps.append(_mss_clamp(connection, connection.settings.mtu, inner))
        table = vpn_prefixes.at_gateway(tuple(sorted(pairs)), addresses, clamps)
        wanted = wanted.having(table).leaving_out(left_out)
        has_keys = all(c.settings.psk is not None for s in data for c in s.connections if c.settings)
        return replace(wanted, tunnels=tuple(found) if has_keys else None)

    def statuses(self, data: Services, outcome: Outcome) -> dict[str, ServiceStatus]:
        """Of an HA router's members, only the active one reports."""
        if outcome.primary is False or outcome.tunnels is None:
            return {}
        found = {}
        for service in data:
            each = {c.id: _connection_status(service, c, outcome) for c in service.connections}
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
        api.call(Method("update_status", topic=_PLUGIN_TOPIC), status=report)

    def describe(self, data: Services, outcome: Outcome) -> Iterator[ServiceRow]:
        for service in data:
            for c in service.connections:
                status = "UNKNOWN" if outcome.tunnels is None else _connection_status(service, c, outcome)
                status = "STANDBY" if outcome.primary is False and status == "DOWN" else status
                peer = f" at {c.settings.peer_address}" if c.settings else ""
                detail = f"{', '.join(c.local_prefixes[:5])} to {', '.join(c.peer_prefixes[:5])}{peer}"
                yield ServiceRow(c.resource.kind, c.id, str(c.name or ""), status, detail)
