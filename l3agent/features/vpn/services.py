"""VPN services, as neutron-vpnaas describes them."""

import collections
import contextlib
from typing import Annotated, Any

from msgspec import Meta, field
from neutron_lib import constants

from l3agent.errors import MalformedInput, Unknown
from l3agent.model.parsing import MAX_PER_ROUTER, MAX_ROUTERS, AgentObject, parse, parse_list
from l3agent.model.values import Cidr, Label, Resource, Secret, Text, Uuid, Value, read_cidr
from l3agent.rpc.plugin_api import BatchCalls
from l3agent.rpc.transport import Method, NotSaved

PLUGIN_TOPIC = "ipsec_driver"
# The kind of resource, in `status` and the metrics.
CONNECTION = "VPN connection"
_Prefixes = Annotated[tuple[Text, ...], Meta(max_length=MAX_PER_ROUTER)]


class AgentDisabled(Unknown):
    """The server lists no VPN service for a disabled agent, whatever its routers have."""


class Policy(Value, frozen=True):
    """An IKE policy, or an IPsec one."""

    encryption_algorithm: Text
    auth_algorithm: Text
    pfs: Text
    lifetime_value: int
    lifetime_units: Text = "seconds"
    ike_version: Text = "v1"
    phase1_negotiation_mode: Text = "main"
    transform_protocol: Text = "esp"
    encapsulation_mode: Text = "tunnel"


class _Outline(Value, frozen=True, kw_only=True):
    """What is needed of a connection even if the rest of it is of no use."""

    id: Uuid
    local_cidrs: _Prefixes
    peer_cidrs: _Prefixes
    name: Label | None = None
    status: Text = ""
    admin_state_up: bool = True


class ConnectionSettings(Value, frozen=True):
    peer_address: Label
    peer_id: Label
    ikepolicy: Policy
    ipsecpolicy: Policy
    external_ip: Label | None = None
    local_id: Label | None = None
    # None in a snapshot, and in what is saved for a restart.
    psk: Secret | None = None
    mtu: int = 1500
    initiator: Text = "bi-directional"
    dpd_action: Text = "hold"
    dpd_interval: int = 30
    dpd_timeout: int = 120


def _prefixes(texts: tuple[str, ...]) -> tuple[Cidr, ...]:
    return tuple(sorted({cidr.network for cidr in map(read_cidr, texts) if cidr}))


class Connection(_Outline, frozen=True, kw_only=True):
    # Either of these is None.
    settings: ConnectionSettings | None
    why_invalid: str | None = field(name="objection")

    @property
    def resource(self) -> Resource:
        return Resource(CONNECTION, self.id)

    @property
    def local_prefixes(self) -> tuple[Cidr, ...]:
        return _prefixes(self.local_cidrs)

    @property
    def peer_prefixes(self) -> tuple[Cidr, ...]:
        return _prefixes(self.peer_cidrs)

    @property
    def pair_count(self) -> int:
        return len(self.local_cidrs) * len(self.peer_cidrs)


class Service(Value, frozen=True):
    id: Uuid
    status: Text
    admin_state_up: bool
    connections: tuple[Connection, ...]


Services = tuple[Service, ...]


class _Located(Value, frozen=True):
    router_id: Text


class _RawService(Value, frozen=True):
    id: Uuid
    ipsec_site_connections: Annotated[list[Any], Meta(max_length=MAX_PER_ROUTER)]
    status: Text = ""
    admin_state_up: bool = True


def _connection(raw: object, what: str) -> Connection:
    outline = parse(raw, _Outline, what)
    fields = {name: getattr(outline, name) for name in outline.__struct_fields__}
    try:
        return Connection(**fields, settings=parse(raw, ConnectionSettings, "its settings"), why_invalid=None)
    except MalformedInput as error:
        return Connection(**fields, settings=None, why_invalid=str(error))


def _by_router(reply: object) -> dict[str, list[object]]:
    """Each router's services are parsed alone, so that a bad one harms no other."""
    found = collections.defaultdict(list)
    for raw in parse_list(reply, "VPN services", MAX_ROUTERS):
        found[parse(raw, _Located, "VPN service").router_id].append(raw)
    return dict(found)


def _service(raw: object) -> Service:
    found = parse(raw, _RawService, "VPN service")
    connections = (_connection(each, f"VPN service {found.id}") for each in found.ipsec_site_connections)
    return Service(
        found.id, found.status, found.admin_state_up, tuple(sorted(connections, key=lambda c: c.id))
    )


def l3_agent(calls: BatchCalls, host: str) -> AgentObject | None:
    return next(iter(calls.pull_all(AgentObject, host=[host], agent_type=[constants.AGENT_TYPE_L3])), None)


def _on_host(calls: BatchCalls, host: str) -> dict[str, list[object]]:
    method = Method("get_vpn_services_on_host", topic=PLUGIN_TOPIC)
    if found := _by_router(calls.api.call(method, host=host)):
        return found
    with contextlib.suppress(NotSaved):
        if (agent := l3_agent(calls, host)) and not agent.admin_state_up:
            raise AgentDisabled(f"the agent on {host} is disabled, so the server hides its routers' VPNs")
    # The agent may have been enabled just now.
    return _by_router(calls.api.call(method, host=host))


def of_router(calls: BatchCalls, host: str, router_id: str) -> Services:
    """The services of a router that is scheduled to this host. A batch asks once for each host."""
    found = calls.once((PLUGIN_TOPIC, host), lambda: _on_host(calls, host))
    return tuple(sorted(map(_service, found.get(router_id, ())), key=lambda each: each.id))
